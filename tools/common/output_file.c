#include "common/output_file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/str.h"

enum {
    MAX_LINKS = 40,
    MAX_NAME_ATTEMPTS = 100,
    MAX_STEM_BYTES = 200, /* of the target's name in its temporary's */
    BUFFER_BYTES = 1 << 16
};

struct output_file {
    output_file *_Atomic next;
    FILE *stream;
    bool has_failed;
    char target[PATH_MAX];    /* the path with its links followed */
    char temporary[PATH_MAX]; /* empty while there is no such file */
    char buffer[BUFFER_BYTES];
    char path[]; /* as the user gave it */
};

/* ---- Sudden ends ---- */

/* These are ours only while a file is open, and only if they would have ended the process. */
static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE};
static bool is_taken[COUNT(signals)];
static output_file *_Atomic open_files;

static void remove_temporaries(void) {
    for (const output_file *file = open_files; file; file = file->next)
        unlink(file->temporary);
}

static void end_by_signal(int number) {
    remove_temporaries();
    signal(number, SIG_DFL);
    raise(number);
}

static void watch(output_file *file) {
    static bool watches_exit; /* OpenMP calls exit() if it cannot start a thread */
    watches_exit = watches_exit || atexit(remove_temporaries) == 0;
    for (size_t i = 0; !open_files && i < COUNT(signals); i++) {
        struct sigaction old, ours = {.sa_handler = end_by_signal};
        is_taken[i] = sigaction(signals[i], NULL, &old) == 0 && old.sa_handler == SIG_DFL &&
                      sigaction(signals[i], &ours, NULL) == 0;
    }
    file->next = open_files;
    open_files = file;
}

static void unwatch(const output_file *file) {
    output_file *_Atomic *link = &open_files;
    while (*link != file)
        link = &(*link)->next;
    *link = file->next;
    for (size_t i = 0; !open_files && i < COUNT(signals); i++)
        if (is_taken[i])
            signal(signals[i], SIG_DFL);
}

/* ---- Opening. These helpers report through errno. ---- */

static bool fail_with(int cause) {
    errno = cause;
    return false;
}

/* Includes the last slash. */
static int folder_length(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash + 1 - path) : 0;
}

typedef struct folder_path {
    char text[PATH_MAX + 1];
} folder_path;

static folder_path folder_of(const char *path) {
    folder_path folder;
    snprintf(folder.text, sizeof folder.text, "%.*s.", folder_length(path), path);
    return folder;
}

/* Unlike realpath, this follows a link to a file that does not exist yet. */
static bool follow_links(char target[PATH_MAX], const char *path) {
    if (snprintf(target, PATH_MAX, "%s", path) >= PATH_MAX)
        return fail_with(ENAMETOOLONG);
    for (int i = 0; i < MAX_LINKS; i++) {
        char link[PATH_MAX];
        ssize_t length = readlink(target, link, sizeof link);
        if (length <= 0)
            return true;
        int kept = link[0] == '/' ? 0 : folder_length(target);
        if (kept + length >= PATH_MAX)
            return fail_with(ENAMETOOLONG);
        memcpy(target + kept, link, (size_t)length);
        target[kept + length] = '\0';
    }
    return fail_with(ELOOP);
}

/* Whether `name` is TARGET.PID-N.partial. */
static bool is_temporary_of(const char *name, const char *target) {
    const char *stem = base_name(target);
    const size_t n_stem = strnlen(stem, MAX_STEM_BYTES);
    int n_matched = 0;
    if (strncmp(name, stem, n_stem) == 0)
        sscanf(name + n_stem, ".%*[0-9]-%*[0-9].partial%n", &n_matched);
    return n_matched > 0 && name[n_stem + (size_t)n_matched] == '\0';
}

/* A writer locks its temporary, so one without a lock was left by SIGKILL or a crash. Where the file system
 * has no locks, none is removed. */
static void remove_orphans(const char *target) {
    DIR *folder = opendir(folder_of(target).text);
    if (!folder)
        return;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (!is_temporary_of(entry->d_name, target))
            continue;
        const int orphan =
            openat(dirfd(folder), entry->d_name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
        if (orphan < 0)
            continue;
        if (flock(orphan, LOCK_SH | LOCK_NB) == 0)
            unlinkat(dirfd(folder), entry->d_name, 0);
        close(orphan);
    }
    closedir(folder);
}

/* NULL with EEXIST if the name is in use, or if another process took the file for an orphan first. */
static FILE *create_locked(const char *name) {
    FILE *stream = fopen(name, "wbxe");
    struct stat status;
    if (stream && flock(fileno(stream), LOCK_EX) == 0 && fstat(fileno(stream), &status) == 0 &&
        status.st_nlink == 0) {
        fclose(stream);
        errno = EEXIST;
        return NULL;
    }
    return stream;
}

/* Unlike mkstemp, this leaves the permissions to the umask. */
static bool create_temporary(output_file *file) {
    remove_orphans(file->target);
    for (int attempt = 0; !file->stream && attempt < MAX_NAME_ATTEMPTS; attempt++) {
        char name[PATH_MAX];
        if (snprintf(name, sizeof name, "%.*s%.*s.%ld-%d.partial", folder_length(file->target), file->target,
                     MAX_STEM_BYTES, base_name(file->target), (long)getpid(), attempt) >= PATH_MAX)
            return fail_with(ENAMETOOLONG);
        memcpy(file->temporary, name, sizeof name); /* first, so that no signal finds it unrecorded */
        file->stream = create_locked(name);
        if (!file->stream)
            file->temporary[0] = '\0';
        if (!file->stream && errno != EEXIST)
            break;
    }
    return file->stream != NULL;
}

/* Whoever holds the descriptor would not see a file that was renamed over it. */
static bool names_descriptor(const char *path) {
    const char *const starts[] = {"/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/"};
    for (size_t i = 0; i < COUNT(starts); i++)
        if (strncmp(path, starts[i], strlen(starts[i])) == 0)
            return true;
    return false;
}

static bool open_stream(output_file *file) {
    struct stat old;
    bool exists = stat(file->path, &old) == 0;
    if (!exists && (errno != ENOENT || file->path[0] == '\0'))
        return false;
    if (exists && (!S_ISREG(old.st_mode) || names_descriptor(file->path))) {
        file->stream = fopen(file->path, S_ISREG(old.st_mode) ? "abe" : "wbe");
        return file->stream != NULL;
    }
    /* A rename would get around the protection of a read-only file. */
    if ((exists && access(file->path, W_OK) != 0) || !follow_links(file->target, file->path) ||
        !create_temporary(file))
        return false;
    if (exists)
        fchmod(fileno(file->stream), old.st_mode & 0777); /* some file systems have no permissions */
    return true;
}

static infer_status fail_system(output_file *file, const char *action, infer_error *error) {
    file->has_failed = true;
    return FAIL(error, INFER_ERROR_IO, "%s: cannot %s: %s", file->path, action, strerror(errno));
}

infer_status infer_output_open(output_file **out, const char *path, infer_error *error) {
    size_t path_bytes = strlen(path) + 1;
    output_file *file = infer_alloc(NULL, 1, sizeof *file + path_bytes);
    *out = NULL;
    if (!file)
        return FAIL_MEMORY(error, "an output file");
    memcpy(file->path, path, path_bytes);
    watch(file);
    if (!open_stream(file)) {
        infer_status status = fail_system(file, "create", error);
        infer_output_close(file);
        return status;
    }
    setvbuf(file->stream, file->buffer, _IOFBF, sizeof file->buffer);
    *out = file;
    return INFER_OK;
}

/* ---- Writing ---- */

infer_status infer_output_write(void *file, const void *bytes, size_t n_bytes, infer_error *error) {
    output_file *self = file;
    if (n_bytes > 0 && fwrite(bytes, 1, n_bytes, self->stream) != n_bytes)
        return fail_system(self, "write", error);
    return INFER_OK;
}

/* Makes the rename survive a crash. The file is whole either way, so a failure here is none of ours. */
static void sync_folder(const char *path) {
    int descriptor = open(folder_of(path).text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0) {
        fsync(descriptor);
        close(descriptor);
    }
}

infer_status infer_output_commit(output_file *file, infer_error *error) {
    if (file->has_failed)
        return FAIL(error, INFER_ERROR_IO, "%s: an earlier write failed", file->path);
    bool is_direct = file->temporary[0] == '\0';
    if (fflush(file->stream) != 0 || (!is_direct && fsync(fileno(file->stream)) != 0 && errno != EINVAL))
        return fail_system(file, "write", error);
    if (!is_direct) { /* before closing, which gives up the lock */
        if (rename(file->temporary, file->target) != 0)
            return fail_system(file, "create", error);
        file->temporary[0] = '\0';
        sync_folder(file->target);
    }
    int closed = fclose(file->stream);
    file->stream = NULL;
    return closed == 0 ? INFER_OK : fail_system(file, "write", error);
}

void infer_output_close(output_file *file) {
    if (!file)
        return;
    if (file->stream)
        fclose(file->stream);
    if (file->temporary[0] != '\0')
        unlink(file->temporary);
    unwatch(file);
    infer_release(NULL, file);
}

const char *infer_output_target(const output_file *file) {
    return file->target[0] ? file->target : NULL;
}

bool infer_output_same_target(const output_file *a, const output_file *b) {
    return infer_same_file(a->path, b->path) ||
           (a->temporary[0] && strcmp(base_name(a->target), base_name(b->target)) == 0 &&
            infer_same_file(folder_of(a->target).text, folder_of(b->target).text));
}

bool infer_same_file(const char *a, const char *b) {
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}
