/* Moves the slots that survive an eviction together, and frees the pages behind them. */
#ifndef INFER_KV_COMPACTION_H
#define INFER_KV_COMPACTION_H

#include "base/memory.h"
#include "kv/lists.h"

typedef struct kv_survivors {
    const bool **stays; /* [list][slot]; NULL for a list that loses none. Each loses whole pages' worth. */
    int32_t shift;      /* by which positions fall, except those of the sinks in full layers */
} kv_survivors;

/* What copying the shared pages may take from the pool. */
uint64_t infer_compaction_bytes(const kv_sequence *s, bool may_shift);

/* If memory runs out, the contents are unchanged. */
bool infer_compact(kv_sequence *s, const kv_survivors *survivors, arena *memory);

#endif
