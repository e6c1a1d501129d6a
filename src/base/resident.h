/* Keeping memory out of swap. */
#ifndef INFER_BASE_RESIDENT_H
#define INFER_BASE_RESIDENT_H

#include "infer.h"

infer_status infer_memory_lock(const void *memory, size_t n_bytes, infer_error *error);
void infer_memory_unlock(const void *memory, size_t n_bytes);

#endif
