/* The CPU backend. */
#ifndef INFER_CPU_H
#define INFER_CPU_H

#include "cpu/features.h"
#include "cpu/layers.h"

/* The best layer for this machine, up to the one named `cap`, which may be NULL. NULL for an unknown name. */
static inline const cpu_layer *cpu_best_layer(const char *cap) {
    return infer_cpu_choose_layer(infer_cpu_layers(), infer_cpu_features(), cap);
}

/* Opens the layer as it is, without permission or check; infer_cpu_open_checked sees to those. NULL if memory
 * ran out. */
backend *infer_cpu_open(const cpu_layer *layer, host_memory memory);

/* One per physical core that this process may use, within its CPU quota. */
int32_t infer_cpu_default_threads(void);

/* Starts the calling thread's workers, and returns how many of `n_threads` to use.
 * - No more than can run at once, unless OMP_DYNAMIC is false. The rest would add a switch to every barrier,
 *   or spend a CPU quota on waiting.
 * - No more than the system allows. */
int32_t infer_cpu_start_threads(int32_t n_threads);

#endif
