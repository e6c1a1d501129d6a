/* Preloaded into a program, this counts the calls that change files, and spoils one of them.
 *
 *     SABOTAGE_LOG=PATH   appends each call's name
 *     SABOTAGE_AT=N       the Nth call, from 0, and all later ones find the disk full
 *     SABOTAGE_SIGNAL=S   or else the Nth raises this signal
 *
 * A series of write() to one file is one call, spoiled partway, since a download arrives in any number of
 * pieces. The programs write their files on one thread. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define EXPORTED   __attribute__((visibility("default")))
#define REAL(name) (__extension__(__typeof__(name) *) dlsym(RTLD_NEXT, #name))

static int last_written = -1; /* by the last call, if that was a write() */

static bool fails(const char *name) {
    static long n_calls;
    last_written = -1;
    const char *log = getenv("SABOTAGE_LOG"), *at = getenv("SABOTAGE_AT"), *sent = getenv("SABOTAGE_SIGNAL");
    if (log) {
        const int descriptor = open(log, O_WRONLY | O_CREAT | O_APPEND, 0600);
        dprintf(descriptor, "%s\n", name);
        close(descriptor);
    }
    if (!at || n_calls++ < strtol(at, NULL, 10))
        return false;
    if (sent)
        raise((int)strtol(sent, NULL, 10));
    errno = ENOSPC;
    return true;
}

static bool is_file(int descriptor) {
    struct stat status;
    return fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved */
EXPORTED ssize_t write(int descriptor, const void *bytes, size_t n_bytes) {
    if (!is_file(descriptor) || descriptor == last_written)
        return REAL(write)(descriptor, bytes, n_bytes);
    const ssize_t n_written = REAL(write)(descriptor, bytes, (n_bytes + 1) / 2);
    if (fails("write"))
        return -1;
    last_written = descriptor;
    return n_written;
}

EXPORTED size_t fwrite(const void *items, size_t size, size_t n_items, FILE *file) {
    return is_file(fileno(file)) && fails("fwrite") ? 0 : REAL(fwrite)(items, size, n_items, file);
}

EXPORTED int fsync(int descriptor) {
    (void)descriptor; /* no test cuts the power, so none need wait for the disk */
    return fails("fsync") ? -1 : 0;
}

EXPORTED int rename(const char *from, const char *to) {
    return fails("rename") ? -1 : REAL(rename)(from, to);
}

EXPORTED int renameat(int from_folder, const char *from, int to_folder, const char *to) {
    return fails("renameat") ? -1 : REAL(renameat)(from_folder, from, to_folder, to);
}

EXPORTED int symlink(const char *target, const char *path) {
    return fails("symlink") ? -1 : REAL(symlink)(target, path);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
