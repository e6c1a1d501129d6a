/* The backend table's `tally`. */
#ifndef INFER_CPU_TALLY_H
#define INFER_CPU_TALLY_H

#include "cpu/kernels.h"
#include "cpu/numa.h"

size_t infer_cpu_tally_bytes(const attention_tally *job);
void infer_cpu_tally(const attention_tally *job, const cpu_kernels *kernels, const numa_nodes *nodes);

#endif
