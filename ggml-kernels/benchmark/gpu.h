/* The first GPU, for benchmarks. */
#ifndef INFER_BENCHMARK_GPU_H
#define INFER_BENCHMARK_GPU_H

#include "backend.h"

/* With all its kernel families, and unchecked. Ends the program if it cannot. */
backend *open_gpu(const char *plugin_path);

#endif
