#include "common/hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <nettle/sha2.h>
#include <stdio.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/error.h"
#include "common/progress.h"

/* A blob's unfinished file. `hash` covers the sink.n_bytes that it holds. */
typedef struct partial {
    const hub_file *file;
    hub_location path;
    int fd;
    struct sha256_ctx hash;
    hub_sink sink;
    progress_bar bar;
} partial;

static void finish_hash(char *out, size_t size, struct sha256_ctx *hash) {
    uint8_t digest[SHA256_DIGEST_SIZE];
    sha256_digest(hash, sizeof digest, digest);
    size_t at = 0;
    for (; at + 1 < size && at < HUB_SHA256_DIGITS; at++)
        out[at] = "0123456789abcdef"[at % 2 ? digest[at / 2] & 15 : digest[at / 2] >> 4];
    out[at] = '\0';
}

void infer_hub_digest(char *out, size_t size, const char *text) {
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, strlen(text), (const uint8_t *)text);
    finish_hash(out, size, &hash);
}

static infer_status fail_on_disk(const partial *p, infer_error *error) {
    bool is_full = errno == ENOSPC || errno == EDQUOT || errno == EFBIG;
    return FAIL(error, INFER_ERROR_IO, "cannot write %s: %s%s", p->path.text, strerror(errno),
                is_full ? "; make room and run again to resume, or set HF_HUB_CACHE" : "");
}

static void count_bytes(partial *p, const char *bytes, size_t n_bytes) {
    sha256_update(&p->hash, n_bytes, (const uint8_t *)bytes);
    infer_progress_update(&p->bar, (uint64_t)p->sink.n_bytes + n_bytes,
                          p->sink.total > 0 ? p->sink.total : 0);
}

static infer_status append(void *user, const char *bytes, size_t n_bytes, infer_error *error) {
    partial *p = user;
    for (size_t done = 0; done < n_bytes;) {
        ssize_t n_written = write(p->fd, bytes + done, n_bytes - done);
        if (n_written < 0 && errno != EINTR)
            return fail_on_disk(p, error);
        done += n_written > 0 ? (size_t)n_written : 0;
    }
    count_bytes(p, bytes, n_bytes);
    return INFER_OK;
}

static infer_status clear(void *user, infer_error *error) {
    partial *p = user;
    p->sink.n_bytes = 0;
    sha256_init(&p->hash);
    return ftruncate(p->fd, 0) == 0 ? INFER_OK : fail_on_disk(p, error);
}

/* Takes over what an earlier run left. */
static infer_status read_back(partial *p, infer_error *error) {
    char block[1 << 16];
    ssize_t n_read;
    sha256_init(&p->hash);
    while ((n_read = read(p->fd, block, sizeof block)) > 0) {
        count_bytes(p, block, (size_t)n_read);
        p->sink.n_bytes += n_read;
    }
    infer_progress_end(&p->bar); /* the rate shown from here on is the network's */
    bool is_too_long = p->sink.total >= 0 && p->sink.n_bytes > p->sink.total;
    return n_read < 0 || is_too_long ? clear(p, error) : INFER_OK;
}

static infer_status check_room(const partial *p, const hub_cache *cache, infer_error *error) {
    struct statvfs disk;
    if (p->sink.total <= p->sink.n_bytes || fstatvfs(p->fd, &disk) != 0 || disk.f_blocks == 0)
        return INFER_OK;
    uint64_t needed = (uint64_t)(p->sink.total - p->sink.n_bytes);
    uint64_t available = (uint64_t)disk.f_bavail * disk.f_frsize;
    if (needed <= available)
        return INFER_OK;
    return FAIL(error, INFER_ERROR_IO, "needs %s, but %s has %s free; make room, or set HF_HUB_CACHE",
                infer_size_text(needed).text, cache->root, infer_size_text(available).text);
}

static bool is_intact(partial *p) {
    char digest[sizeof p->file->blob];
    finish_hash(digest, sizeof digest, &p->hash);
    return !p->file->blob_is_sha256 || strcmp(digest, p->file->blob) == 0;
}

static infer_status complete(partial *p, hub_client *client, const char *url, const hub_cache *cache,
                             infer_error *error) {
    TRY(read_back(p, error));
    /* If the whole proves wrong, inherited bytes are the likely cause, and a fresh start is worth a try. */
    for (int n_tries = p->sink.n_bytes > 0 ? 2 : 1; n_tries > 0; n_tries--) {
        hub_response response;
        TRY(check_room(p, cache, error));
        if (p->sink.n_bytes != p->sink.total)
            TRY(infer_hub_request(&response, client, url, &p->sink, error));
        if (is_intact(p))
            return fsync(p->fd) == 0 ? INFER_OK : fail_on_disk(p, error);
        TRY(clear(p, error));
    }
    return FAIL(error, INFER_ERROR_IO,
                "the download does not match its SHA-256 and was discarded; try again");
}

static infer_status download_blob(const char *blob_path, hub_client *client, const char *url,
                                  const hub_cache *cache, const hub_file *file, infer_error *error) {
    partial p = {
        .file = file,
        .path = infer_hub_location("%s.downloadInProgress", blob_path),
        .sink = {.write = append, .clear = clear, .user = &p, .is_file = true, .total = file->n_bytes},
        .bar = {.label = file->path, .counts_bytes = true},
    };
    TRY(infer_hub_make_parents(p.path.text, error));
    /* huggingface_hub calls a repository without this folder corrupt, and then cannot clean it up. */
    TRY(infer_hub_make_parents(infer_hub_snapshot_path(cache, &(hub_commit){""}, "").text, error));
    p.fd = open(p.path.text, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (p.fd < 0)
        return fail_on_disk(&p, error);
    infer_status status = complete(&p, client, url, cache, error);
    infer_progress_end(&p.bar);
    close(p.fd);
    if (status == INFER_OK && rename(p.path.text, blob_path) != 0)
        return fail_on_disk(&p, error);
    if (status != INFER_OK && infer_hub_file_bytes(p.path.text) == 0)
        unlink(p.path.text);
    return status;
}

static bool is_whole(const char *path, const hub_file *file) {
    int64_t n_bytes = infer_hub_file_bytes(path);
    return n_bytes >= 0 && (file->n_bytes < 0 || n_bytes == file->n_bytes);
}

infer_status infer_hub_download(hub_client *client, const char *url, const hub_cache *cache,
                                const hub_commit *commit, const hub_file *file, infer_error *error) {
    hub_location snapshot = infer_hub_snapshot_path(cache, commit, file->path);
    hub_location blob = infer_hub_blob_path(cache, file->blob);
    if (is_whole(snapshot.text, file))
        return INFER_OK;
    int lock;
    TRY(infer_hub_lock(&lock, cache, file->blob, file->path, error));
    infer_status status = INFER_OK;
    if (!is_whole(snapshot.text, file)) { /* else the lock's last holder did the work */
        if (!is_whole(blob.text, file))
            status = download_blob(blob.text, client, url, cache, file, error);
        if (status == INFER_OK)
            status = infer_hub_link(cache, commit, file->path, file->blob, error);
    }
    close(lock);
    return status;
}
