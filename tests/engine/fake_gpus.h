/* A plug-in whose GPUs compute with the CPU backend, so that any placement must give the CPU's bits. A GPU's
 * memory can be touched only during calls to that GPU. The linker hands it to the library in place of the
 * real one; it serves one thread. */
#ifndef INFER_TESTS_FAKE_GPUS_H
#define INFER_TESTS_FAKE_GPUS_H

#include "cuda/plugin.h"

#define FAKE_ISA "generic" /* their kernel layer */

enum {
    MAX_FAKE_GPUS = 3,
    FAKE_MAX_TOP = 128
};

typedef struct fake_machine {
    /* A test sets these. */
    int32_t n_gpus;
    uint64_t memory_bytes; /* of each */
    size_t fail_at;        /* from this call on, counted from 1, all that can fault do */

    size_t n_calls;
    int32_t n_open, n_checked, n_prepared;
    uint64_t used_bytes[MAX_FAKE_GPUS];
    uint64_t bytes_to_host;
    int32_t n_allocations;
    int32_t activation_bits; /* of the last program */
} fake_machine;

extern fake_machine fake_gpus;

/* Fails the test if anything is still held, and starts afresh. */
void fake_gpus_reset(int32_t n_gpus, uint64_t memory_bytes);

#endif
