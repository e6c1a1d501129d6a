/* Memory on a device that the host cannot touch. It starts as NaN and lasts until the mirror is cleared.
 *
 * Calls into a driver are slow, so blocks are cut from one allocation, with guards between them. A tool that
 * checks accesses knows only allocations, so with $INFER_TEST_EXACT each block is one, without guards. */
#ifndef INFER_KERNEL_TESTS_MIRROR_H
#define INFER_KERNEL_TESTS_MIRROR_H

#include "backend.h"

enum {
    GUARD_BYTES = 256,
    NAN_FILL = 0xFF
};

typedef struct mirror mirror;

mirror *open_mirror(const backend *device);
void close_mirror(mirror *m);

void *mirror_take(mirror *m, size_t n_bytes);
void mirror_copy(const mirror *m, void *to, const void *from, size_t n_bytes);
void mirror_fill_with_nan(const mirror *m, void *memory, size_t n_bytes);

/* Returns whether all guards were intact. */
bool clear_mirror(mirror *m);

bool is_filled(const void *memory, uint8_t fill, size_t n_bytes);

#endif
