/* What the emulated plug-in tells tests about itself: it exports one of these as EMULATION_COUNTS_SYMBOL. */
#ifndef INFER_EMULATION_COUNTS_H
#define INFER_EMULATION_COUNTS_H

#include <stdint.h>

#define EMULATION_COUNTS_SYMBOL "infer_emulation_counts"

typedef struct emulation_counts {
    int64_t n_calls;    /* to the runtime and cuBLAS, of those that can fail */
    int64_t n_failures; /* that INFER_EMULATED_FAIL caused */
    int64_t n_launches; /* of kernels, whether run or captured */
    int64_t n_graph_launches;
    int64_t n_copied_bytes; /* by cp.async */
    int64_t n_live_objects; /* allocations, streams, events, graphs and cuBLAS handles */
} emulation_counts;

#endif
