/* Asks a policy for its scores, and decides which slots survive. False means that memory ran out, or that the
 * pool has a fault. Results are in `memory`. */
#ifndef INFER_KV_RANKING_H
#define INFER_KV_RANKING_H

#include "kv/compaction.h"
#include "kv/eviction.h"

/* Runs a tally of which the caller has set the rows, their kind and the threads. */
bool infer_tally_layer(attention_tally *tally, const kv_sequence *s, int32_t layer, arena *memory);

/* Lists keep `n_pages` whole pages on average. Slots that out->shift would push onto the sinks never stay. */
bool infer_rank_slots(kv_survivors *out, const kv_eviction *e, const kv_sequence *s, kv_text text,
                      int32_t n_pages, arena *memory);

#endif
