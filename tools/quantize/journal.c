#include "quantize/journal.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    TENSOR_ALIGNMENT = 64,
    PIECE_BYTES = 1 << 20
};

typedef struct record {
    uint64_t offset; /* of the column map if there is one, and else of the data */
    uint32_t type;
    uint16_t is_present, has_map;
} record;

/* The state file is this, a record for each tensor, each stream's values, and the hash of all that. A value
 * is a byte that says whether it is alive, and then its floats if it is. */
typedef struct header {
    uint64_t fingerprint;
    uint64_t next_op;
    uint64_t tensors_bytes, tensors_hash;
} header;

struct journal {
    char folder[PATH_MAX];
    int folder_fd, tensors_fd;
    const staged_model *model;
    stream *streams;
    size_t n_streams;
    header header;
    record records[]; /* by tensor */
};

uint64_t infer_journal_hash(uint64_t seed, const void *bytes, size_t n_bytes) {
    uint64_t hash = seed;
    for (size_t i = 0; i < n_bytes; i += sizeof hash) {
        uint64_t word = 0;
        if (n_bytes - i >= sizeof word)
            memcpy(&word, (const char *)bytes + i, sizeof word);
        else
            memcpy(&word, (const char *)bytes + i, n_bytes - i);
        hash = (hash + word + 1) * 0x9E3779B97F4A7C15u;
        hash ^= hash >> 32;
    }
    return hash;
}

static infer_status fail_system(const journal *j, const char *action, infer_error *error) {
    return FAIL(error, INFER_ERROR_IO, "%s: cannot %s: %s", j->folder, action, strerror(errno));
}

/* ---- Reading and writing, with a hash of all that passes ---- */

typedef struct channel {
    int fd;
    bool writes, has_failed;
    uint64_t hash;
} channel;

static void transfer(channel *c, void *bytes, size_t n_bytes) {
    for (size_t done = 0; done < n_bytes && !c->has_failed;) {
        char *at = (char *)bytes + done;
        const ssize_t n = c->writes ? write(c->fd, at, n_bytes - done) : read(c->fd, at, n_bytes - done);
        c->has_failed = n == 0 || (n < 0 && errno != EINTR);
        done += n > 0 ? (size_t)n : 0;
    }
    if (!c->has_failed)
        c->hash = infer_journal_hash(c->hash, bytes, n_bytes);
}

static infer_status transfer_stream(channel *c, stream *s, const staged_model *model, infer_error *error) {
    for (int32_t id = 1; (size_t)id < model->graph->n_values; id++) {
        uint8_t is_alive = s->values[id] != NULL;
        transfer(c, &is_alive, 1);
        if (is_alive && !c->has_failed) {
            TRY(infer_stream_allocate(s, model, id, error));
            transfer(c, s->values[id], infer_stream_value_bytes(s, model, id));
        }
    }
    return INFER_OK;
}

/* All of the state that follows its header. A hash that differs counts as a failure of the channel. */
static infer_status transfer_state(channel *c, journal *j, infer_error *error) {
    transfer(c, j->records, j->model->source->n_tensors * sizeof(record));
    for (size_t i = 0; i < j->n_streams; i++)
        TRY(transfer_stream(c, &j->streams[i], j->model, error));
    const uint64_t hash = c->hash;
    uint64_t stored = hash;
    transfer(c, &stored, sizeof stored);
    c->has_failed |= stored != hash;
    return INFER_OK;
}

/* ---- Tensors ---- */

/* Padded, so that the hash of the file is the same however it is cut at multiples of the alignment. */
static void append(channel *c, journal *j, const void *bytes, size_t n_bytes) {
    const size_t n_whole = n_bytes / TENSOR_ALIGNMENT * TENSOR_ALIGNMENT;
    char last[TENSOR_ALIGNMENT] = {0};
    memcpy(last, (const char *)bytes + n_whole, n_bytes - n_whole);
    transfer(c, (void *)bytes, n_whole);
    transfer(c, last, n_bytes > n_whole ? sizeof last : 0);
    j->header.tensors_bytes += align_up(n_bytes, TENSOR_ALIGNMENT);
}

infer_status infer_journal_add(journal *j, size_t tensor, const encoded_tensor *encoded, infer_error *error) {
    const gguf_tensor *shape = &j->model->source->tensors[tensor];
    channel c = {j->tensors_fd, .writes = true, .hash = j->header.tensors_hash};
    j->records[tensor] =
        (record){j->header.tensors_bytes, encoded->type->type, true, encoded->column_map != NULL};
    if (encoded->column_map)
        append(&c, j, encoded->column_map, column_map_bytes(shape));
    append(&c, j, encoded->data, tensor_bytes_as(shape, encoded->type));
    j->header.tensors_hash = c.hash;
    return c.has_failed ? fail_system(j, "write the calibrated tensors", error) : INFER_OK;
}

infer_status infer_journal_map(encoded_tensor *tensors, mapped_file *file, const journal *j,
                               infer_error *error) {
    char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/tensors", j->folder);
    const infer_status status = infer_file_map(file, path, error);
    if (status != INFER_OK) {
        infer_error_prefix(error, "%s", path);
        return status;
    }
    for (size_t i = 0; i < j->model->source->n_tensors; i++) {
        const record *r = &j->records[i];
        if (!r->is_present)
            continue;
        const gguf_tensor *shape = &j->model->source->tensors[i];
        const type_info *type = infer_type_info(r->type);
        const uint64_t start =
            r->offset + (r->has_map ? align_up(column_map_bytes(shape), TENSOR_ALIGNMENT) : 0);
        if (!type || r->offset > file->n_bytes || start + tensor_bytes_as(shape, type) > file->n_bytes)
            return FAIL(error, INFER_ERROR_FORMAT, "%s: was damaged while in use; calibrate again", path);
        tensors[i] = (encoded_tensor){type, file->data + start,
                                      r->has_map ? (const float *)(file->data + r->offset) : NULL, file};
    }
    return INFER_OK;
}

/* ---- Saving and resuming ---- */

infer_status infer_journal_save(journal *j, size_t next_op, infer_error *error) {
    channel c = {openat(j->folder_fd, "state.new", O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666),
                 .writes = true};
    if (c.fd < 0)
        return fail_system(j, "save the calibration", error);
    j->header.next_op = next_op;
    transfer(&c, &j->header, sizeof j->header);
    infer_status status = transfer_state(&c, j, error);
    if (status == INFER_OK && (c.has_failed || fsync(j->tensors_fd) != 0 || fsync(c.fd) != 0 ||
                               renameat(j->folder_fd, "state.new", j->folder_fd, "state") != 0))
        status = fail_system(j, "save the calibration", error);
    close(c.fd);
    return status;
}

/* Leaves the file's position after them. */
static infer_status check_tensors(bool *are_whole, const journal *j, infer_error *error) {
    char *piece = infer_alloc(NULL, PIECE_BYTES, 1);
    if (!piece)
        return FAIL_MEMORY(error, "calibration");
    channel c = {j->tensors_fd};
    for (uint64_t done = 0; done < j->header.tensors_bytes && !c.has_failed; done += PIECE_BYTES) {
        const uint64_t n_left = j->header.tensors_bytes - done;
        transfer(&c, piece, n_left < PIECE_BYTES ? n_left : PIECE_BYTES);
    }
    infer_release(NULL, piece);
    *are_whole = !c.has_failed && c.hash == j->header.tensors_hash;
    return INFER_OK;
}

static infer_status read_state(journal_finding *finding, journal *j, int fd, infer_error *error) {
    const uint64_t fingerprint = j->header.fingerprint;
    channel c = {fd};
    transfer(&c, &j->header, sizeof j->header);
    if (!c.has_failed && j->header.fingerprint != fingerprint) {
        *finding = JOURNAL_FOREIGN;
        return INFER_OK;
    }
    bool is_whole = false;
    TRY(transfer_state(&c, j, error));
    if (!c.has_failed && j->header.next_op <= j->model->graph->n_ops)
        TRY(check_tensors(&is_whole, j, error));
    *finding = is_whole ? JOURNAL_RESUMED : JOURNAL_DAMAGED;
    return INFER_OK;
}

static void start_anew(journal *j, uint64_t fingerprint) {
    unlinkat(j->folder_fd, "state", 0);
    j->header = (header){fingerprint};
    memset(j->records, 0, j->model->source->n_tensors * sizeof(record));
    for (stream *s = j->streams; s < j->streams + j->n_streams; s++) {
        for (size_t id = 0; id < j->model->graph->n_values; id++) {
            infer_release(NULL, s->values[id]);
            s->values[id] = NULL;
        }
    }
}

infer_status infer_journal_resume(journal_finding *finding, size_t *next_op, journal *j, uint64_t fingerprint,
                                  stream *streams, size_t n_streams, infer_error *error) {
    j->header.fingerprint = fingerprint;
    j->streams = streams;
    j->n_streams = n_streams;
    const int fd = openat(j->folder_fd, "state", O_RDONLY | O_CLOEXEC);
    *finding = JOURNAL_EMPTY;
    if (fd >= 0) {
        const infer_status status = read_state(finding, j, fd, error);
        close(fd);
        TRY(status);
    }
    if (*finding != JOURNAL_RESUMED)
        start_anew(j, fingerprint);
    *next_op = j->header.next_op;
    const off_t end = (off_t)j->header.tensors_bytes;
    if (ftruncate(j->tensors_fd, end) != 0 || lseek(j->tensors_fd, end, SEEK_SET) != end)
        return fail_system(j, "write the calibrated tensors", error);
    return INFER_OK;
}

/* ---- The folder ---- */

static infer_status take_folder(journal *j, const char *folder, infer_error *error) {
    if ((size_t)snprintf(j->folder, sizeof j->folder, "%s", folder) >= sizeof j->folder)
        return FAIL(error, INFER_ERROR_IO, "the output's path is too long");
    if (mkdir(folder, 0777) != 0 && errno != EEXIST)
        return fail_system(j, "make this folder for the calibration", error);
    j->folder_fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (j->folder_fd < 0)
        return fail_system(j, "use this as the calibration's folder", error);
    /* Some network file systems have no locks, which is no reason to stop. */
    if (flock(j->folder_fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return FAIL(error, INFER_ERROR_IO, "%s: another quantize is calibrating for this output", folder);
    j->tensors_fd = openat(j->folder_fd, "tensors", O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    return j->tensors_fd < 0 ? fail_system(j, "write the calibrated tensors", error) : INFER_OK;
}

infer_status infer_journal_open(journal **out, const char *folder, const staged_model *model,
                                infer_error *error) {
    journal *j = infer_alloc(NULL, 1, sizeof *j + model->source->n_tensors * sizeof(record));
    if (!j)
        return FAIL_MEMORY(error, "calibration");
    *j = (journal){"", -1, -1, model};
    const infer_status status = take_folder(j, folder, error);
    if (status != INFER_OK)
        infer_journal_close(j, false);
    *out = status == INFER_OK ? j : NULL;
    return status;
}

const char *infer_journal_folder(const journal *j) {
    return j->folder;
}

void infer_journal_close(journal *j, bool is_used_up) {
    if (!j)
        return;
    if (j->tensors_fd >= 0) { /* and so the folder is ours */
        close(j->tensors_fd);
        unlinkat(j->folder_fd, "state.new", 0);
        if (is_used_up || faccessat(j->folder_fd, "state", F_OK, 0) != 0) {
            unlinkat(j->folder_fd, "state", 0);
            unlinkat(j->folder_fd, "tensors", 0);
            rmdir(j->folder);
        }
    }
    if (j->folder_fd >= 0)
        close(j->folder_fd);
    infer_release(NULL, j);
}
