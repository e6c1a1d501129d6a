/* How far each key of a list lies from the others: its leverage among the keys before RoPE, found in a random
 * sketch of them, as Compactor does (Chari and Van Durme, 2025). */
#ifndef INFER_KV_LEVERAGE_H
#define INFER_KV_LEVERAGE_H

#include "kv/lists.h"

/* Fills both arrays, by slot. False if memory ran out or the pool has a fault. */
bool infer_list_measure(float *leverages, float *value_norms, const kv_sequence *s, size_t i,
                        const page_buffer *buffer);

#endif
