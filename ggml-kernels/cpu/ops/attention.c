/* OP_ATTENTION over paged keys and values; kernels.h has the layout of a page.
 *
 * The unit of work is a tile: the rows of a step that fall into one page of one KV head, with all the query
 * heads that it serves. A tile first stores its keys and values, so every query reads its own back rounded,
 * as later ones will. It then attends split by split and merges the results in order. When tiles are too few
 * to keep the threads busy, each split becomes work of its own; the merge, and so the result, is the same. */
#include <math.h>
#include <string.h>

#include "cpu/worker.h"

enum {
    MIN_TILES_PER_THREAD = 4,
    SPREAD_RESULTS_BYTES = 8 << 20 /* for the results of splits that were spread over the threads */
};

typedef struct attention_work {
    const op *node;
    const cache_spec *cache;
    int32_t n_sharing; /* query heads per KV head */
    size_t result_bytes;
    int32_t n_row_tiles; /* per head */
    float *queries;      /* [row of the tile][n_sharing][key_size] */
    char *merged;        /* a partial_attention per query */
    char *fresh;         /* MAX_SPLIT_QUERIES more */
    float *key;
    uint16_t *halves;
    char *spread;
} attention_work;

typedef struct row_tile {
    const page_list *list;
    int32_t head;
    int32_t first_row, n_rows;
    int32_t first_slot; /* of its first row */
} row_tile;

static size_t positions_offset(const cache_spec *cache) {
    return ((size_t)cache->key_size + align_up((size_t)cache->value_size, STRIP)) * PAGE_SLOTS *
           sizeof(uint16_t);
}

size_t infer_cpu_kv_page_bytes(const cache_spec *cache) {
    return positions_offset(cache) + PAGE_SLOTS * sizeof(int32_t);
}

static void *page_of(const worker *w, const page_list *list, int32_t slot) {
    return w->batch->page_memory[list->pages[(slot - list->first_slot) / PAGE_SLOTS]];
}

static int32_t *position_of(const worker *w, const attention_work *work, const page_list *list,
                            int32_t slot) {
    return (int32_t *)((char *)page_of(w, list, slot) + positions_offset(work->cache)) + slot % PAGE_SLOTS;
}

/* ---- Tiles ---- */

static int32_t count_row_tiles(const batch_segment *segment, const page_list *list) {
    return divide_up(list->end_slot % PAGE_SLOTS + segment->n_rows, PAGE_SLOTS);
}

/* Tiles are numbered head by head, and within a sequence from the last, which has the most to read. */
static row_tile find_tile(const worker *w, const attention_work *work, int64_t index) {
    int32_t head = (int32_t)(index / work->n_row_tiles), rest = (int32_t)(index % work->n_row_tiles);
    for (const batch_segment *segment = w->batch->segments;; segment++) {
        const page_list *list = &segment->lists[work->node->layer][head];
        rest -= count_row_tiles(segment, list);
        if (rest >= 0)
            continue;
        int32_t page_start = (list->end_slot / PAGE_SLOTS - 1 - rest) * PAGE_SLOTS;
        int32_t first = max_i32(page_start, list->end_slot);
        int32_t end = min_i32(page_start + PAGE_SLOTS, list->end_slot + segment->n_rows);
        return (row_tile){list, head, segment->first_row + first - list->end_slot, end - first, first};
    }
}

/* The splits that a tile's list has pages in. */
static slot_range splits_of(const row_tile *tile) {
    return (slot_range){tile->list->first_slot / SPLIT_SLOTS, tile->first_slot / SPLIT_SLOTS + 1};
}

static void prepare_head(const worker *w, const op *node, float *out, const float *head,
                         const norm_step *norm, int32_t size, int32_t row) {
    if (norm->gain)
        w->kernels->normalize(out, head, norm, size);
    else
        memcpy(out, head, (size_t)size * sizeof *out);
    if (node->attention.rope.n_pairs)
        infer_cpu_rotate_head(out, &node->attention.rope, value_row(w, node->inputs[3], row));
}

static void store_tile(const worker *w, const attention_work *work, const row_tile *tile) {
    const op *node = work->node;
    const int32_t key_size = work->cache->key_size, value_size = work->cache->value_size;
    uint16_t *page = page_of(w, tile->list, tile->first_slot), *values = page + key_size * PAGE_SLOTS;
    if (tile->first_slot % PAGE_SLOTS == 0) /* kernels read whole strips */
        memset(page, 0, infer_cpu_kv_page_bytes(work->cache));

    for (int32_t i = 0; i < tile->n_rows; i++) {
        int32_t row = tile->first_row + i, slot = tile->first_slot % PAGE_SLOTS + i;
        prepare_head(w, node, work->key, value_row(w, node->inputs[1], row) + tile->head * key_size,
                     &node->attention.key_norm, key_size, row);
        w->kernels->to_halves(work->halves, work->key, key_size);
        uint16_t *column = page + slot / STRIP * STRIP * key_size + slot % STRIP;
        for (int32_t dim = 0; dim < key_size; dim++)
            column[dim * STRIP] = work->halves[dim];

        const float *value = value_row(w, node->inputs[2], row) + tile->head * value_size;
        for (int32_t dim = 0; dim < value_size; dim += STRIP)
            w->kernels->to_halves(values + dim * PAGE_SLOTS + slot * STRIP, value + dim,
                                  min_i32(STRIP, value_size - dim));
        *position_of(w, work, tile->list, tile->first_slot + i) = w->batch->positions[row];
    }
}

static void load_queries(const worker *w, const attention_work *work, const row_tile *tile) {
    const op *node = work->node;
    const int32_t size = work->cache->key_size;
    float *query = work->queries;
    for (int32_t row = tile->first_row; row < tile->first_row + tile->n_rows; row++) {
        const float *head = value_row(w, node->inputs[0], row) + tile->head * work->n_sharing * size;
        for (int32_t i = 0; i < work->n_sharing; i++, head += size, query += size) {
            prepare_head(w, node, query, head, &node->attention.query_norm, size, row);
            w->kernels->scale(query, query, node->attention.scale * (float)M_LOG2E, NULL, size);
        }
    }
}

/* ---- Splits ---- */

/* The slots of a split that row `i` of the tile sees, counted from the split's start. */
static slot_range visible_slots(const worker *w, const attention_work *work, const row_tile *tile, int32_t i,
                                int32_t split) {
    const int32_t start = split * SPLIT_SLOTS;
    int32_t first = max_i32(start, tile->list->first_slot);
    const int32_t end = min_i32(start + SPLIT_SLOTS, tile->first_slot + i + 1);
    if (work->cache->kind == CACHE_WINDOW) {
        int32_t too_old = w->batch->positions[tile->first_row + i] - work->cache->window;
        for (int32_t high = end, middle = first; first < high; middle = (first + high) / 2) {
            if (*position_of(w, work, tile->list, middle) <= too_old)
                first = middle + 1;
            else
                high = middle;
        }
    }
    return (slot_range){first - start, end - start};
}

static void merge(const worker *w, const attention_work *work, int32_t query, const void *result) {
    partial_attention *total = (partial_attention *)(work->merged + (size_t)query * work->result_bytes);
    const partial_attention *part = result;
    if (part->sum == 0)
        return;
    if (total->sum == 0) {
        memcpy(total, part, work->result_bytes);
        return;
    }
    bool is_higher = part->max > total->max;
    float factor = exp2f(-fabsf(part->max - total->max));
    float total_factor = is_higher ? factor : 1, part_factor = is_higher ? 1 : factor;
    total->max = is_higher ? part->max : total->max;
    total->sum = total->sum * total_factor + part->sum * part_factor;
    w->kernels->blend(total->values, total_factor, part->values, part_factor, work->cache->value_size);
}

static void find_pages(const uint16_t **pages, const worker *w, const row_tile *tile, int32_t split) {
    for (int32_t p = 0, slot = split * SPLIT_SLOTS; p < SPLIT_PAGES; p++, slot += PAGE_SLOTS)
        pages[p] =
            slot >= tile->list->first_slot && slot <= tile->first_slot ? page_of(w, tile->list, slot) : NULL;
}

/* Keeps the result of each query in `results`, or merges it at once if that is NULL. */
static void attend_split(const worker *w, const attention_work *work, const row_tile *tile, int32_t index,
                         char *results) {
    attention_split split = {work->cache->key_size, work->cache->value_size};
    const uint16_t *next_pages[SPLIT_PAGES];
    find_pages(split.pages, w, tile, index);
    find_pages(next_pages, w, tile, index + 1);
    slot_range visible[PAGE_SLOTS];
    for (int32_t i = 0; i < tile->n_rows; i++)
        visible[i] = visible_slots(w, work, tile, i, index);

    const int32_t n_queries = tile->n_rows * work->n_sharing;
    const int32_t step = divide_up(n_queries, divide_up(n_queries, w->kernels->max_queries));
    for (int32_t first = 0; first < n_queries; first += step) {
        split.n_queries = min_i32(step, n_queries - first);
        split.next_pages = first == 0 ? next_pages : NULL;
        split.queries = work->queries + (size_t)first * (size_t)split.key_size;
        split.results = results ? results + (size_t)first * work->result_bytes : work->fresh;
        for (int32_t q = 0; q < split.n_queries; q++)
            split.visible[q] = visible[(first + q) / work->n_sharing];
        w->kernels->attend(&split);
        for (int32_t q = 0; q < split.n_queries && !results; q++)
            merge(w, work, first + q, work->fresh + (size_t)q * work->result_bytes);
    }
}

static void begin_merging(const attention_work *work, const row_tile *tile) {
    memset(work->merged, 0, (size_t)tile->n_rows * (size_t)work->n_sharing * work->result_bytes);
}

static void write_outputs(const worker *w, const attention_work *work, const row_tile *tile) {
    const int32_t size = work->cache->value_size;
    const char *next = work->merged;
    for (int32_t row = tile->first_row; row < tile->first_row + tile->n_rows; row++) {
        float *out = value_row(w, work->node->outputs[0], row) + tile->head * work->n_sharing * size;
        for (int32_t i = 0; i < work->n_sharing; i++, out += size, next += work->result_bytes) {
            const partial_attention *total = (const partial_attention *)next;
            w->kernels->scale(out, total->values, 1 / total->sum, NULL, size);
        }
    }
}

/* ---- Two ways to divide the work ---- */

static void attend_by_tiles(worker *w, const attention_work *work, int64_t n_tiles, bool is_stored) {
    for (int64_t index; infer_team_next(&w->team, &index, n_tiles);) {
        row_tile tile = find_tile(w, work, index);
        if (!is_stored)
            store_tile(w, work, &tile);
        load_queries(w, work, &tile);
        begin_merging(work, &tile);
        for (int32_t split = splits_of(&tile).first; split < splits_of(&tile).end; split++)
            attend_split(w, work, &tile, split, NULL);
        write_outputs(w, work, &tile);
    }
}

/* work->spread is [tile][max_splits], with `split_bytes` for each. */
static void attend_by_splits(worker *w, const attention_work *work, int64_t n_tiles, int32_t max_splits,
                             size_t split_bytes, bool is_stored) {
    for (int64_t item, loaded = -1; infer_team_next(&w->team, &item, n_tiles * max_splits);) {
        row_tile tile = find_tile(w, work, item / max_splits);
        int32_t split = splits_of(&tile).first + (int32_t)(item % max_splits);
        if (split >= splits_of(&tile).end)
            continue;
        if (!is_stored && split == splits_of(&tile).end - 1)
            store_tile(w, work, &tile);
        if (loaded != item / max_splits)
            load_queries(w, work, &tile);
        loaded = item / max_splits;
        attend_split(w, work, &tile, split, work->spread + (size_t)item * split_bytes);
    }
    infer_team_barrier(&w->team);
    for (int64_t index; infer_team_next(&w->team, &index, n_tiles);) {
        row_tile tile = find_tile(w, work, index);
        const char *results = work->spread + (size_t)(index * max_splits) * split_bytes;
        begin_merging(work, &tile);
        for (int32_t split = splits_of(&tile).first; split < splits_of(&tile).end;
             split++, results += split_bytes)
            for (int32_t query = 0; query < tile.n_rows * work->n_sharing; query++)
                merge(w, work, query, results + (size_t)query * work->result_bytes);
        write_outputs(w, work, &tile);
    }
}

void infer_cpu_attention(worker *w, const op *node) {
    const cache_spec *cache = &w->program->caches[node->layer];
    attention_work work = {node, cache, value_width(w, node->inputs[0]) / value_width(w, node->inputs[1]),
                           partial_attention_bytes(cache->value_size)};
    size_t max_queries = (size_t)min_i32(w->n_rows, PAGE_SLOTS) * (size_t)work.n_sharing;
    work.queries = scratch_take(&w->own, max_queries * (size_t)cache->key_size, sizeof(float));
    work.merged = scratch_take(&w->own, max_queries, work.result_bytes);
    work.fresh = scratch_take(&w->own, MAX_SPLIT_QUERIES, work.result_bytes);
    work.key = scratch_take(&w->own, (size_t)cache->key_size, sizeof(float));
    work.halves = scratch_take(&w->own, (size_t)cache->key_size, sizeof(uint16_t));
    work.spread = scratch_take(&w->shared, 1, SPREAD_RESULTS_BYTES);
    if (is_measuring(w))
        return;

    int32_t max_splits = 0;
    for (const batch_segment *s = w->batch->segments; s < w->batch->segments + w->batch->n_segments; s++) {
        const page_list *list = s->lists[node->layer]; /* the heads' lists are equally long */
        work.n_row_tiles += count_row_tiles(s, list);
        max_splits = max_i32(max_splits, divide_up(list->end_slot + s->n_rows, SPLIT_SLOTS) -
                                             list->first_slot / SPLIT_SLOTS);
    }
    if (work.n_row_tiles == 0)
        return;
    const int64_t n_tiles = (int64_t)work.n_row_tiles * cache->n_heads;

    /* If no sequence has two tiles, as in decoding, none reads what another stores, which saves a barrier. */
    const bool is_stored = work.n_row_tiles > w->batch->n_segments;
    if (is_stored) {
        for (int64_t index; infer_team_next(&w->team, &index, n_tiles);) {
            row_tile tile = find_tile(w, &work, index);
            store_tile(w, &work, &tile);
        }
        infer_team_barrier(&w->team);
    }

    const size_t split_bytes = align_up(max_queries * work.result_bytes, BACKEND_ALIGNMENT);
    const int32_t n_threads = w->team.n_threads;
    if (max_splits > 1 && n_threads > 1 && n_tiles < (int64_t)MIN_TILES_PER_THREAD * n_threads &&
        (size_t)(n_tiles * max_splits) <= SPREAD_RESULTS_BYTES / split_bytes)
        attend_by_splits(w, &work, n_tiles, max_splits, split_bytes, is_stored);
    else
        attend_by_tiles(w, &work, n_tiles, is_stored);
}
