/* Fits the basis in which quantized keys lose least (cache_rows.h) to a sample of keys and queries. */
#ifndef INFER_KV_BASIS_H
#define INFER_KV_BASIS_H

#include "kv/sequence.h"

/* Fills [n_heads][2][key_size] for a full layer of F16 keys, whose lists hold the queries of all their slots.
 * False if memory ran out or the pool has a fault. */
bool infer_kv_fit_basis(float *out, const kv_sequence *sample, int32_t layer);

#endif
