/* The CPU backend. */
#ifndef INFER_CPU_H
#define INFER_CPU_H

#include "backend.h"

/* The names of the kernel layers that are built in, plainest first. NULL past the last. */
const char *infer_cpu_layer_name(int32_t index);

/* The best layer that this machine runs, no higher than the one named `cap`, which may be NULL. A cap that
 * names an instruction set without a layer here allows the layers below it. -1 for an unknown name. */
int32_t infer_cpu_choose_layer(const char *cap);

const char *infer_cpu_kernel_name(int32_t layer, const type_info *type, int32_t activation_bits);

/* NULL if memory ran out. */
backend *infer_cpu_open(int32_t layer, host_memory memory);

/* One per physical core that this process may use, within its CPU quota. */
int32_t infer_cpu_default_threads(void);

/* Starts the calling thread's workers, and returns how many of `n_threads` the system allows. OpenMP would
 * end the process at a refusal, so it is only asked for threads that could just be had. */
int32_t infer_cpu_start_threads(int32_t n_threads);

#endif
