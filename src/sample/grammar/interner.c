#include "sample/grammar/interner.h"

#include "base/hash.h"
#include "base/str.h"

/* The slot that holds the record, or else the free one where it belongs. */
static uint32_t *find_slot(const interner *set, str record, uint32_t hash) {
    for (size_t at = hash;; at++) {
        uint32_t *slot = &set->slots[at & (set->n_slots - 1)];
        if (*slot == 0)
            return slot;
        const interned *held = &set->records[*slot - 1];
        if (held->hash == hash && str_equal((str){held->data, held->n_bytes}, record))
            return slot;
    }
}

static bool grow_slots(interner *set) {
    const size_t n_slots = set->n_slots ? 2 * set->n_slots : 64;
    uint32_t *slots = infer_alloc(set->memory.allocator, n_slots, sizeof *slots);
    if (!slots)
        return false;
    for (size_t i = 0; i < set->n_records; i++) {
        size_t at = set->records[i].hash;
        while (slots[at & (n_slots - 1)])
            at++;
        slots[at & (n_slots - 1)] = (uint32_t)i + 1;
    }
    infer_release(set->memory.allocator, set->slots);
    set->slots = slots;
    set->n_slots = n_slots;
    return true;
}

int32_t infer_intern(interner *set, const void *bytes, size_t n_bytes) {
    if (2 * set->n_records >= set->n_slots && !grow_slots(set))
        return -1;
    const uint32_t hash = (uint32_t)infer_hash(0, bytes, n_bytes);
    uint32_t *slot = find_slot(set, (str){bytes, n_bytes}, hash);
    if (*slot)
        return (int32_t)*slot - 1;
    void *copy = infer_arena_alloc(&set->memory, n_bytes, 1);
    if (!copy || !infer_reserve(set->memory.allocator, &set->records, &set->capacity, set->n_records + 1,
                                sizeof *set->records))
        return -1;
    if (n_bytes > 0)
        memcpy(copy, bytes, n_bytes);
    set->records[set->n_records++] = (interned){copy, (uint32_t)n_bytes, hash, -1};
    *slot = (uint32_t)set->n_records;
    return (int32_t)*slot - 1;
}

void infer_interner_release(interner *set) {
    const infer_allocator *allocator = set->memory.allocator;
    infer_arena_release(&set->memory);
    infer_release(allocator, set->records);
    infer_release(allocator, set->slots);
    *set = (interner){.memory.allocator = allocator};
}
