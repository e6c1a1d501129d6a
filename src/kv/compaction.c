#include "kv/compaction.h"

#include "kv/keys.h"
#include "kv/policies/policy.h"

typedef struct compaction {
    kv_sequence *sequence;
    const kv_survivors *survivors;
    page_buffer from, to;
    float *key, *angles;
} compaction;

static bool may_change(const list_state *state, bool shifts) {
    return state->cache->kind == CACHE_FULL || (shifts && state->cache->kind == CACHE_WINDOW);
}

uint64_t infer_compaction_bytes(const kv_sequence *s, bool may_shift) {
    uint64_t n_bytes = 0;
    for (size_t i = 0; i < s->n_lists; i++)
        for (int32_t p = 0; may_change(&s->states[i], may_shift) && p < s->states[i].n_pages; p++)
            n_bytes +=
                infer_pool_is_shared(&s->store->pool, s->lists[i].pages[p]) ? s->states[i].page_bytes : 0;
    return n_bytes;
}

static int32_t count_slots(const page_list *list) {
    return list->end_slot - list->first_slot;
}

static bool stays(const compaction *c, size_t i, int32_t slot) {
    return !c->survivors->stays[i] || c->survivors->stays[i][slot];
}

static int32_t count_survivors(const compaction *c, size_t i) {
    int32_t n = 0;
    for (int32_t slot = 0; slot < count_slots(&c->sequence->lists[i]); slot++)
        n += stays(c, i, slot);
    return n;
}

/* Pages before it stay as they are, and stay shared. */
static int32_t first_changed_page(const compaction *c, size_t i) {
    const int32_t n_slots = count_slots(&c->sequence->lists[i]);
    int32_t slot = 0;
    while (c->survivors->shift == 0 && slot < n_slots && stays(c, i, slot))
        slot++;
    return slot < n_slots ? slot / PAGE_SLOTS : c->sequence->states[i].n_pages;
}

static bool own_pages(const compaction *c, size_t i) {
    const int32_t n_pages = count_pages(c->sequence->states[i].cache, count_survivors(c, i));
    for (int32_t p = first_changed_page(c, i); p < n_pages; p++)
        if (!infer_list_own_page(c->sequence, i, p))
            return false;
    return true;
}

static void renumber(const compaction *c, size_t i, uint8_t *record) {
    const kv_sequence *s = c->sequence;
    const int32_t position = record_position(record) - c->survivors->shift;
    memcpy(record, &position, sizeof position);
    const key_format *format = &s->store->keys[s->states[i].layer];
    if (format->rope.n_pairs == 0)
        return;
    infer_key_load(c->key, s, i, record);
    rope_turn_head(c->key, &format->rope, c->angles);
    infer_key_store(record, s, i, c->key);
}

/* In place: a page is written only once all of it has been read. */
static bool compact_list(const compaction *c, size_t i) {
    kv_sequence *s = c->sequence;
    list_state *state = &s->states[i];
    const size_t record_bytes = (size_t)record_layout_of(state->cache).n_bytes;
    const int32_t n_slots = count_slots(&s->lists[i]), n_left = count_survivors(c, i);
    const int32_t first = first_changed_page(c, i) * PAGE_SLOTS, shift = c->survivors->shift;
    infer_key_angles(c->angles, &s->store->keys[state->layer], -shift);
    for (int32_t slot = first, place = first, loaded = -1; slot < n_slots; slot++) {
        if (!stays(c, i, slot))
            continue;
        if (loaded != slot / PAGE_SLOTS && !infer_list_read(&c->from, s, i, slot / PAGE_SLOTS))
            return false;
        loaded = slot / PAGE_SLOTS;
        uint8_t *record = c->to.records + (size_t)(place % PAGE_SLOTS) * record_bytes;
        memcpy(record, c->from.records + (size_t)(slot % PAGE_SLOTS) * record_bytes, record_bytes);
        if (shift > 0 && (slot >= N_SINKS || state->cache->kind != CACHE_FULL))
            renumber(c, i, record);
        if ((size_t)slot < state->tallies_capacity)
            state->tallies[place] = state->tallies[slot];
        const bool ends_page = place % PAGE_SLOTS == PAGE_SLOTS - 1 || place == n_left - 1;
        if (ends_page && !infer_list_write(s, i, place / PAGE_SLOTS, &c->to, place % PAGE_SLOTS + 1))
            return false;
        place++;
    }
    s->lists[i].end_slot -= n_slots - n_left;
    infer_list_keep_pages(s, i, pages_after(s, i, 0));
    return true;
}

static bool visit_lists(const compaction *c, bool (*visit)(const compaction *, size_t)) {
    for (size_t i = 0; i < c->sequence->n_lists; i++)
        if (may_change(&c->sequence->states[i], c->survivors->shift > 0) && !visit(c, i))
            return false;
    return true;
}

bool infer_compact(kv_sequence *s, const kv_survivors *survivors, arena *memory) {
    size_t max_size = 0;
    for (const list_state *state = s->states; state < s->states + s->n_lists; state++)
        max_size = (size_t)state->cache->key_size > max_size ? (size_t)state->cache->key_size : max_size;
    compaction c = {s, survivors, .key = infer_arena_alloc(memory, max_size + ROW_GROUP, sizeof(float)),
                    .angles = infer_arena_alloc(memory, max_size, sizeof(float))};
    const bool is_done = c.key && c.angles && infer_page_buffer_create(&c.from, s->store, memory) &&
                         infer_page_buffer_create(&c.to, s->store, memory) && visit_lists(&c, own_pages) &&
                         visit_lists(&c, compact_list);
    s->history.shift += is_done ? survivors->shift : 0;
    return is_done;
}
