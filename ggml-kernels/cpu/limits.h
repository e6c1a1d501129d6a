/* What the processor and its memory can do at best, found by trying. */
#ifndef INFER_CPU_LIMITS_H
#define INFER_CPU_LIMITS_H

#include "cpu/kernels.h"
#include "cpu/numa.h"

/* The backend table's measure_limits. */
bool infer_cpu_measure_limits(device_limits *out, const backend *cpu, const cpu_kernels *kernels,
                              const numa_nodes *nodes, int32_t n_threads);

#endif
