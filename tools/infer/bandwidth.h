/* How fast this machine reads memory, which is what bounds decoding. */
#ifndef INFER_TOOL_BANDWIDTH_H
#define INFER_TOOL_BANDWIDTH_H

#include "infer.h"

/* The best rate that `n_threads` reach in a buffer several times the size of the caches. */
infer_status bandwidth_measure(double *bytes_per_second, int32_t n_threads, infer_error *error);

#endif
