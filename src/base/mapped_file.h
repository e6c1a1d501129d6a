/* A whole file as read-only memory. */
#ifndef INFER_BASE_MAPPED_FILE_H
#define INFER_BASE_MAPPED_FILE_H

#include <stdbool.h>

#include "infer.h"

typedef struct mapped_file {
    const uint8_t *data; /* NULL for an empty file */
    size_t n_bytes;
    bool is_mapping; /* else a copy, from `allocator` */
    const infer_allocator *allocator;
} mapped_file;

/* Both take regular files only, and leave `*out` zeroed on failure. Messages do not name the path. */
infer_status infer_file_map(mapped_file *out, const char *path, infer_error *error);
infer_status infer_file_read(mapped_file *out, const char *path, const infer_allocator *allocator,
                             infer_error *error);

/* Accepts a zeroed struct. */
void infer_file_close(mapped_file *file);

/* Gives back the memory of the whole pages that lie in both the range and the file. Mapped bytes stay
 * readable, at the cost of a page fault. Those of a copy are lost. */
void infer_file_discard(const mapped_file *file, const void *data, size_t n_bytes);

/* Also gives back the neighbours that the system may have mapped as the range was read. A copy is left alone.
 */
void infer_file_discard_around(const mapped_file *file, const void *data, size_t n_bytes);

#endif
