/* Numbers records in the order that they are first seen, so that equal records have equal numbers. */
#ifndef INFER_SAMPLE_INTERNER_H
#define INFER_SAMPLE_INTERNER_H

#include "base/memory.h"

typedef struct interned {
    void *data; /* a copy, which never moves */
    uint32_t n_bytes, hash;
    int32_t value; /* the owner's; -1 at first */
} interned;

/* Start from {.memory.allocator = ...}. */
typedef struct interner {
    arena memory;
    interned *records;
    size_t n_records, capacity;
    uint32_t *slots; /* [n_slots]: a record's number plus 1, or 0 */
    size_t n_slots;
} interner;

/* -1 if memory ran out. */
int32_t infer_intern(interner *set, const void *bytes, size_t n_bytes);

/* Leaves it empty, and ready for use. */
void infer_interner_release(interner *set);

static inline size_t interner_bytes(const interner *set) {
    return set->memory.n_bytes + set->capacity * sizeof *set->records + set->n_slots * sizeof *set->slots;
}

#endif
