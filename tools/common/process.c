#include "common/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "cpu/machine.h"

void infer_process_start(void) {
    signal(SIGXFSZ, SIG_IGN);
    /* After 2>&-, the first file to be opened would receive our warnings. Its stand-in faces the wrong way,
     * so using it still fails. */
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++)
        if (fcntl(descriptor, F_GETFD) < 0)
            open("/dev/null", descriptor == STDIN_FILENO ? O_WRONLY : O_RDONLY);
}

infer_status infer_flush_stdout(infer_error *error) {
    if (fflush(stdout) == 0 && !ferror(stdout))
        return INFER_OK;
    infer_status status = errno == EPIPE ? INFER_ERROR_CANCELLED : INFER_ERROR_IO;
    return FAIL(error, status, "cannot write to stdout: %s", strerror(errno));
}

uint64_t infer_process_memory_limit(void) {
    const machine here = infer_machine_here();
    return infer_machine_total_bytes(&here);
}
