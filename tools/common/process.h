/* What the programs want of the process that they run in. */
#ifndef INFER_TOOLS_PROCESS_H
#define INFER_TOOLS_PROCESS_H

#include "infer.h"

/* Call it before any file is opened. A write past the limit on file sizes is then an error like any other,
 * and no file takes the place of a closed stdin, stdout or stderr. */
void infer_process_start(void);

/* Reports any failure of the writes so far. A reader that has gone, as `head` does, gives
 * INFER_ERROR_CANCELLED, on which a program ends quietly. */
infer_status infer_flush_stdout(infer_error *error);

/* The machine's memory in bytes, or its container's if that is less. UINT64_MAX if it is unknown. */
uint64_t infer_process_memory_limit(void);

#endif
