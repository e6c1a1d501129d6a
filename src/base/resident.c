#include "base/resident.h"

#include <sys/mman.h>

#include "base/error.h"

infer_status infer_memory_lock(const void *memory, size_t n_bytes, infer_error *error) {
    if (mlock(memory, n_bytes) != 0)
        return FAIL(error, INFER_ERROR_MEMORY, "cannot lock %zu MB in memory; `ulimit -l` sets the limit",
                    (n_bytes + 999999) / 1000000);
    return INFER_OK;
}

void infer_memory_unlock(const void *memory, size_t n_bytes) {
    munlock(memory, n_bytes);
}
