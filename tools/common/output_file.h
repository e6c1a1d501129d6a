/* A file that appears whole or not at all. It is written under a temporary name in the same folder, synced
 * and renamed. The temporary is removed on failure, and when SIGINT, SIGTERM or SIGHUP ends the process.
 * After SIGKILL, the next writer of that path removes it. Open, commit and close on one thread. */
#ifndef INFER_TOOLS_OUTPUT_FILE_H
#define INFER_TOOLS_OUTPUT_FILE_H

#include <stdbool.h>

#include "infer.h"

typedef struct output_file output_file;

/* A symbolic link is followed, and a file that is replaced passes on its permissions. A pipe or a device,
 * such as /dev/stdout, cannot be replaced and is written directly. Messages start with the path. */
infer_status infer_output_open(output_file **out, const char *path, infer_error *error);

/* Buffered. `file` is an output_file; the signature is that of a gguf_sink_fn. */
infer_status infer_output_write(void *file, const void *bytes, size_t n_bytes, infer_error *error);

/* Puts the file in place. Close it afterwards all the same. */
infer_status infer_output_commit(output_file *file, infer_error *error);

/* Without a successful commit, this leaves the path as it was. Accepts NULL. */
void infer_output_close(output_file *file);

/* Where the file will be put, with links followed. NULL if it is written directly. */
const char *infer_output_target(const output_file *file);

/* Whether two open files would be put in one place, which need not exist yet. */
bool infer_output_same_target(const output_file *a, const output_file *b);

/* Whether both paths exist and lead to one file, through any kind of link. */
bool infer_same_file(const char *a, const char *b);

#endif
