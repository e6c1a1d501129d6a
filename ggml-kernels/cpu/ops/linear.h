/* What the two ways of running an OP_LINEAR share. */
#ifndef INFER_CPU_OPS_LINEAR_H
#define INFER_CPU_OPS_LINEAR_H

#include "cpu/matmul.h"

/* Takes the finished sums of product `index` through the mask, the gate and the residual. */
void infer_cpu_write_outputs(const worker *w, const op *node, float *sums, const tile_range *range,
                             int32_t first_token, int32_t index);

/* Runs the op without reading the weights of quiet neurons, to the same bits. False, with nothing done, if
 * its matrices do not allow that or if it has so many rows that little could be skipped. */
bool infer_cpu_skip_quiet_neurons(worker *w, const op *node, const input_set *inputs,
                                  const tile_scratch *memory);

#endif
