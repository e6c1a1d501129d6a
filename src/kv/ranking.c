/* Memory is paid for by the page. So a list's slots are sorted by score and cut into pages, and these compete
 * by their mean scores. A list always keeps one, with the sinks and the newest slots. */
#include "kv/ranking.h"

#include <math.h>

#include "formats/half.h"
#include "kv/leverage.h"

#define HIGHEST_SCORE 1e30f

/* A score in the high half and what it is for in the low, so that integers order as both do. */
typedef uint64_t ranked;

typedef struct ranked_list {
    ranked *candidates; /* the slots that are not protected, best first */
    int32_t n_candidates;
    int32_t n_won; /* pages of them */
} ranked_list;

typedef struct ranking {
    const kv_eviction *eviction;
    const kv_sequence *sequence;
    kv_text text;
    int32_t n_pages, shift;
    ranked_list *lists;
    page_buffer buffer;
    arena *memory;
} ranking;

static ranked rank(float score, uint32_t item) {
    const uint32_t bits = float_to_bits(fminf(fmaxf(score, -HIGHEST_SCORE), HIGHEST_SCORE) + 0.0f);
    return (uint64_t)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | item;
}

static float score_of(ranked r) {
    const uint32_t bits = (uint32_t)(r >> 32);
    return float_from_bits(bits >> 31 ? bits & INT32_MAX : ~bits);
}

static void sift_down(ranked *heap, size_t n, size_t parent) {
    const ranked moving = heap[parent];
    for (size_t child; (child = 2 * parent + 1) < n; parent = child) {
        child += child + 1 < n && heap[child + 1] < heap[child];
        if (heap[child] >= moving)
            break;
        heap[parent] = heap[child];
    }
    heap[parent] = moving;
}

/* A heapsort, since qsort would allocate behind the host's back. */
static void sort_best_first(ranked *items, size_t n) {
    for (size_t i = n / 2; i-- > 0;)
        sift_down(items, n, i);
    while (n > 1) {
        const ranked worst = items[0];
        items[0] = items[--n];
        items[n] = worst;
        sift_down(items, n, 0);
    }
}

/* ---- What a policy sees ---- */

static int32_t most_slots(const kv_sequence *s, int32_t layer) {
    int32_t most = 0;
    for (int32_t head = 0; head < s->store->caches[layer].n_heads; head++)
        most = s->by_layer[layer][head].end_slot > most ? s->by_layer[layer][head].end_slot : most;
    return most;
}

static float *take_by_query_head(const kv_sequence *s, int32_t layer, arena *memory) {
    const cache_spec *cache = &s->store->caches[layer];
    return infer_arena_alloc(memory, (size_t)cache->n_heads * (size_t)cache->group_size,
                             (size_t)most_slots(s, layer) * sizeof(float));
}

/* The part of a tally that is about these heads, which share a device. */
static bool tally_heads(attention_tally job, const list_state *first, int32_t n_heads, page_pool *pool) {
    const backend *device = first->device->backend;
    cache_spec cache = *job.cache;
    cache.n_heads = n_heads;
    job.cache = &cache;
    job.lists += first->head;
    job.out += (size_t)first->head * (size_t)cache.group_size * (size_t)job.max_slots;
    job.workspace = device->allocate(device, device->tally_bytes(&job), false);
    if (!job.workspace)
        return false;
    if ((pool->fault = device->tally(device, &job)))
        pool->failed_device = first->device;
    device->release(device, job.workspace);
    return !pool->fault;
}

bool infer_tally_layer(attention_tally *tally, const kv_sequence *s, int32_t layer, arena *memory) {
    page_pool *pool = &s->store->pool;
    tally->cache = &s->store->caches[layer];
    tally->lists = s->by_layer[layer];
    tally->page_memory = pool->memory;
    tally->n_pages = (int32_t)pool->n_pages;
    tally->max_slots = most_slots(s, layer);
    tally->out = take_by_query_head(s, layer, memory);
    const list_state *states = &s->states[first_list_of(s, layer)];
    for (int32_t first = 0, end = 0; first < tally->cache->n_heads; first = end) {
        while (end < tally->cache->n_heads && states[end].device == states[first].device)
            end++;
        if (!tally->out || !tally_heads(*tally, &states[first], end - first, pool))
            return false;
    }
    return true;
}

static const float *find_recent(const ranking *r, int32_t layer, arena *memory) {
    const kv_eviction *e = r->eviction;
    const int32_t length = r->sequence->history.length;
    if (e->n_recent_rows == 0)
        return take_by_query_head(r->sequence, layer, memory);
    attention_tally tally = {.n_rows = e->n_recent_rows < length ? e->n_recent_rows : length,
                             .n_threads = e->n_threads};
    if (!infer_tally_layer(&tally, r->sequence, layer, memory))
        return NULL;
    const size_t n_query_heads = (size_t)tally.cache->n_heads * (size_t)tally.cache->group_size;
    for (size_t i = 0; i < n_query_heads * (size_t)tally.max_slots; i++)
        tally.out[i] /= (float)tally.n_rows;
    return tally.out;
}

static bool read_positions(int32_t *positions, uint8_t *classes, const ranking *r, size_t i) {
    const kv_sequence *s = r->sequence;
    const int32_t record_bytes = record_layout_of(s->states[i].cache).n_bytes;
    const bool is_whole = s->lists[i].end_slot == s->history.length;
    for (int32_t slot = 0; slot < s->lists[i].end_slot; slot++) {
        if (!is_whole && slot % PAGE_SLOTS == 0 && !infer_list_read(&r->buffer, s, i, slot / PAGE_SLOTS))
            return false;
        positions[slot] =
            is_whole ? slot : record_position(r->buffer.records + slot % PAGE_SLOTS * record_bytes);
        const int32_t index = slot < N_SINKS ? slot : positions[slot] + s->history.shift;
        const bool has_token =
            slot > 0 && index < s->history.length; /* a forged file may give any position */
        classes[slot] = has_token ? r->eviction->token_classes[r->text.tokens[index]] : TOKEN_SPECIAL;
    }
    return true;
}

static bool view_head(head_view *out, const ranking *r, size_t i, const float *recent, arena *memory) {
    const kv_sequence *s = r->sequence;
    const list_state *state = &s->states[i];
    const size_t n = (size_t)s->lists[i].end_slot;
    int32_t *positions = infer_arena_alloc(memory, n, sizeof *positions);
    uint8_t *classes = infer_arena_alloc(memory, n, 1);
    float *floats = infer_arena_alloc(memory, 5 * n, sizeof *floats);
    if (!positions || !classes || !floats || !read_positions(positions, classes, r, i))
        return false;
    float *tallies = floats, *leverages = floats + n, *value_norms = floats + 2 * n;
    if (state->tallies_capacity >= n)
        memcpy(tallies, state->tallies, n * sizeof *tallies);
    *out = (head_view){(int32_t)n, positions,   classes,        recent,        tallies,
                       leverages,  value_norms, floats + 3 * n, floats + 4 * n};
    return !(r->eviction->policy->needs & NEEDS_LEVERAGE) ||
           infer_list_measure(leverages, value_norms, s, i, &r->buffer);
}

/* ---- From scores to survivors ---- */

/* The newest slots are protected from here on. */
static int32_t end_of_candidates(int32_t n_slots) {
    return n_slots - n_slots % PAGE_SLOTS - (PAGE_SLOTS - N_SINKS);
}

static bool sort_slots(ranked_list *out, const ranking *r, const head_view *head) {
    if (!(out->candidates = infer_arena_alloc(r->memory, (size_t)head->n_slots, sizeof(ranked))))
        return false;
    for (int32_t slot = N_SINKS; slot < end_of_candidates(head->n_slots); slot++)
        if (head->positions[slot] - r->shift >= N_SINKS)
            out->candidates[out->n_candidates++] = rank(head->scores[slot], (uint32_t)slot);
    sort_best_first(out->candidates, (size_t)out->n_candidates);
    return true;
}

static bool score_layer(const ranking *r, int32_t layer, arena *memory) {
    const kv_sequence *s = r->sequence;
    const cache_spec *cache = &s->store->caches[layer];
    head_view *heads = infer_arena_alloc(memory, (size_t)cache->n_heads, sizeof *heads);
    const float *recent = heads ? find_recent(r, layer, memory) : NULL;
    const layer_view view = {layer,
                             cache->n_heads,
                             cache->group_size,
                             most_slots(s, layer),
                             r->n_pages * PAGE_SLOTS + s->history.length % PAGE_SLOTS,
                             heads};
    const size_t first = first_list_of(s, layer), head_floats = (size_t)view.group_size * (size_t)view.stride;
    for (size_t h = 0; h < (size_t)cache->n_heads; h++)
        if (!recent || !view_head(&heads[h], r, first + h, recent + h * head_floats, memory))
            return false;
    r->eviction->policy->score(&view);
    for (size_t h = 0; h < (size_t)cache->n_heads; h++)
        if (!sort_slots(&r->lists[first + h], r, &heads[h]))
            return false;
    return true;
}

static float page_worth(const ranked_list *list, int32_t page) {
    float sum = 0;
    for (int32_t slot = page * PAGE_SLOTS; slot < (page + 1) * PAGE_SLOTS; slot++)
        sum += score_of(list->candidates[slot]);
    return sum / PAGE_SLOTS;
}

/* Shares the budget of `n_lists` among them. Of pages that are worth the same, a list's earlier ones win. */
static bool share_budget(const ranking *r, ranked_list *lists, size_t n_lists) {
    const int32_t n_assured = (int32_t)(r->eviction->policy->least_share * (float)r->n_pages) - 1;
    size_t n_offered = 0, n_granted = 0;
    for (const ranked_list *list = lists; list < lists + n_lists; list++) {
        n_offered += (size_t)list->n_candidates / PAGE_SLOTS;
        n_granted += list->candidates ? (size_t)r->n_pages - 1 : 0;
    }
    ranked *pages = infer_arena_alloc(r->memory, n_offered, sizeof *pages), *next = pages;
    if (!pages)
        return false;
    for (size_t i = 0; i < n_lists; i++)
        for (int32_t page = 0; lists[i].candidates && page < lists[i].n_candidates / PAGE_SLOTS; page++)
            *next++ = rank(page < n_assured ? HIGHEST_SCORE : page_worth(&lists[i], page),
                           ~(uint32_t)((size_t)page * n_lists + i));
    sort_best_first(pages, n_offered);
    for (size_t i = 0; i < n_granted && i < n_offered; i++)
        lists[~(uint32_t)pages[i] % n_lists].n_won++;
    return true;
}

static const bool *mark_survivors(const ranking *r, size_t i) {
    const int32_t n_slots = r->sequence->lists[i].end_slot;
    bool *stays = infer_arena_alloc(r->memory, (size_t)n_slots, sizeof *stays);
    for (int32_t slot = 0; stays && slot < n_slots; slot++)
        stays[slot] = slot < N_SINKS || slot >= end_of_candidates(n_slots);
    for (int32_t k = 0; stays && k < r->lists[i].n_won * PAGE_SLOTS; k++)
        stays[(uint32_t)r->lists[i].candidates[k]] = true;
    return stays;
}

bool infer_rank_slots(kv_survivors *out, const kv_eviction *e, const kv_sequence *s, kv_text text,
                      int32_t n_pages, arena *memory) {
    ranking r = {e,
                 s,
                 text,
                 n_pages,
                 out->shift,
                 infer_arena_alloc(memory, s->n_lists, sizeof(ranked_list)),
                 .memory = memory};
    out->stays = infer_arena_alloc(memory, s->n_lists, sizeof(bool *));
    bool is_done = r.lists && out->stays && infer_page_buffer_create(&r.buffer, s->store, memory);
    for (int32_t layer = 0; layer < s->store->n_layers && is_done; layer++) {
        arena of_layer = {memory->allocator};
        is_done = s->store->caches[layer].kind != CACHE_FULL || score_layer(&r, layer, &of_layer);
        infer_arena_release(&of_layer);
    }
    for (size_t i = 0, n; i < s->n_lists && is_done; i += n) {
        const cache_spec *cache = s->states[i].cache;
        n = e->policy->scope == SCOPE_MODEL                                ? s->n_lists
            : e->policy->scope == SCOPE_LAYER && cache->kind == CACHE_FULL ? (size_t)cache->n_heads
                                                                           : 1;
        is_done = share_budget(&r, r.lists + i, n);
    }
    for (size_t i = 0; i < s->n_lists && is_done; i++)
        is_done = !r.lists[i].candidates || (out->stays[i] = mark_survivors(&r, i));
    return is_done;
}
