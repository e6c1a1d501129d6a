/* OP_ATTENTION over paged keys and values; page.h has the layout of a page.
 *
 * The unit of work is a tile: some rows of one KV head, with all the query heads that it serves. They are the
 * rows of a prompt that fall into one page, or a pack: the lone rows of sequences that start with the same
 * pages, which are then read once for all of them.
 *
 * A tile first stores its keys and values, so every query reads its own back rounded, as later ones will. It
 * then attends split by split and merges the results in order. When tiles are too few to keep the threads
 * busy, each split becomes work of its own; the merge, and so the result, is the same. */
#include "cpu/ops/attention.h"

#include <math.h>

enum {
    MIN_TILES_PER_THREAD = 4,
    SPREAD_RESULTS_BYTES = 8 << 20 /* for the results of splits that were spread over the threads */
};

/* A tile of any head. */
typedef struct tile_plan {
    int32_t first, n_segments; /* in attention_work.order */
    int32_t skipped, n_rows;   /* of each segment's rows */
} tile_plan;

typedef struct attention_work {
    attention_layer layer;
    size_t result_bytes;
    const batch_segment **order; /* those that share pages are neighbours */
    tile_plan *plans;
    int32_t n_plans;
    float *queries;   /* [row of the tile][group_size][layout.keys.size] */
    char *merged;     /* a partial_attention per query */
    char *fresh;      /* MAX_SPLIT_QUERIES more */
    float *heads;     /* [group_size] keys, or a value */
    uint8_t *records; /* [PAGE_SLOTS] */
    char *spread;
} attention_work;

/* With a choice, slots count the chosen pages alone. */
typedef struct tile_row {
    const page_list *list;
    const int32_t *chosen;
    int32_t row, slot;
} tile_row;

typedef struct row_tile {
    int32_t head, n_rows;
    slot_range splits; /* that its lists have pages in */
    tile_row rows[PAGE_SLOTS];
} row_tile;

static uint8_t *page_of(const worker *w, const tile_row *r, int32_t slot) {
    const int32_t index = (slot - r->list->first_slot) / PAGE_SLOTS;
    return w->batch->page_memory[r->list->pages[r->chosen ? r->chosen[index] : index]];
}

/* ---- Planning tiles. Each thread does all of it, by the first head's lists. ---- */

/* The splits at the start of two lists that have the same pages. Pages are shared from the start on, so the
 * last of a split stands for it. */
static int32_t count_shared_splits(const page_list *a, const page_list *b) {
    const int32_t n_full = (min_i32(a->end_slot, b->end_slot) - a->first_slot) / SPLIT_SLOTS;
    int32_t n = 0;
    while (a->first_slot == b->first_slot && !a->choice && !b->choice && n < n_full &&
           a->pages[(n + 1) * SPLIT_PAGES - 1] == b->pages[(n + 1) * SPLIT_PAGES - 1])
        n++;
    return n;
}

static int32_t count_shared(const attention_work *work, const batch_segment *a, const batch_segment *b) {
    return a->n_rows > 1 || b->n_rows > 1
               ? 0
               : count_shared_splits(list_of(&work->layer, a, 0), list_of(&work->layer, b, 0));
}

/* Puts each segment after the last of those that it shares most with. */
static void order_segments(const worker *w, const attention_work *work) {
    for (int32_t n = 0; n < w->batch->n_segments; n++) {
        const batch_segment *segment = &w->batch->segments[n];
        int32_t place = n;
        for (int32_t i = 0, most = 1; i < n; i++) {
            const int32_t n_shared = count_shared(work, work->order[i], segment);
            place = n_shared >= most ? i + 1 : place;
            most = max_i32(most, n_shared);
        }
        memmove(work->order + place + 1, work->order + place, (size_t)(n - place) * sizeof(batch_segment *));
        work->order[place] = segment;
    }
}

/* A prompt's tiles start from the last, which has the most to read. Returns whether any segment has two. */
static bool plan_tiles(const worker *w, attention_work *work, int32_t max_pack) {
    bool has_two = false;
    work->n_plans = 0;
    for (int32_t i = 0; i < w->batch->n_segments; i++) {
        const batch_segment *segment = work->order[i];
        if (i > 0 && work->plans[work->n_plans - 1].n_segments < max_pack &&
            count_shared(work, work->order[i - 1], segment) > 0) {
            work->plans[work->n_plans - 1].n_segments++;
            continue;
        }
        const int32_t n_before = list_of(&work->layer, segment, 0)->end_slot % PAGE_SLOTS;
        for (int32_t end = segment->n_rows, first; end > 0; end = first) {
            first = max_i32(0, (n_before + end - 1) / PAGE_SLOTS * PAGE_SLOTS - n_before);
            work->plans[work->n_plans++] = (tile_plan){i, 1, first, end - first};
            has_two |= first > 0;
        }
    }
    return has_two;
}

static tile_row find_row(const attention_layer *layer, const batch_segment *segment, int32_t head,
                         int32_t i) {
    const page_list *list = list_of(layer, segment, head);
    if (!list->choice)
        return (tile_row){list, NULL, segment->first_row + i, list->end_slot + i};
    return (tile_row){list, chosen_pages(layer->cache, list->choice), segment->first_row,
                      (list->choice->n_chosen - 1) * PAGE_SLOTS + list->end_slot % PAGE_SLOTS};
}

/* Tiles are numbered head by head. */
static void find_tile(row_tile *tile, const attention_work *work, int64_t index) {
    const tile_plan *plan = &work->plans[index % work->n_plans];
    tile->head = (int32_t)(index / work->n_plans);
    tile->n_rows = plan->n_segments * plan->n_rows;
    tile->splits = (slot_range){INT32_MAX, 0};
    for (int32_t i = 0; i < tile->n_rows; i++) {
        const tile_row r = tile->rows[i] = find_row(&work->layer, work->order[plan->first + i / plan->n_rows],
                                                    tile->head, plan->skipped + i % plan->n_rows);
        tile->splits.first = min_i32(tile->splits.first, r.list->first_slot / SPLIT_SLOTS);
        tile->splits.end = max_i32(tile->splits.end, r.slot / SPLIT_SLOTS + 1);
    }
}

/* ---- Heads on their way in ---- */

static void prepare_head(const worker *w, const op *node, float *out, const float *head,
                         const norm_step *norm, int32_t size, int32_t row) {
    if (norm->gain)
        w->kernels->normalize(out, head, norm, size);
    else
        memcpy(out, head, (size_t)size * sizeof *out);
    if (node->attention.rope.n_pairs)
        infer_cpu_rotate_head(out, &node->attention.rope, value_row(w, node->inputs[3], row));
}

void infer_cpu_prepare_queries(float *out, const worker *w, const attention_layer *layer, int32_t row,
                               int32_t head) {
    const op *node = layer->node;
    const int32_t size = layer->cache->key_size;
    const float *basis = basis_of_head(layer->cache->key_basis, size, head);
    const float *query = value_row(w, node->inputs[0], row) + head * layer->group_size * size;
    for (int32_t g = 0; g < layer->group_size; g++, query += size, out += layer->layout.keys.size) {
        prepare_head(w, node, out, query, &node->attention.query_norm, size, row);
        w->kernels->scale(out, out, node->attention.scores.scale * (float)M_LOG2E, NULL, size);
        for (int32_t i = 0; basis && i < size; i++)
            out[i] /= basis[size + i];
    }
}

static void load_row_queries(float *out, const worker *w, const attention_layer *layer, int32_t row,
                             int32_t head) {
    infer_cpu_prepare_queries(out, w, layer, row, head);
    for (int32_t g = 0; g < layer->group_size && layer->cache->key_type != ROW_F16; g++)
        infer_row_turn(out + g * layer->layout.keys.size, layer->cache->key_type, layer->cache->key_size);
}

static void load_queries(const worker *w, const attention_work *work, const row_tile *tile) {
    const int32_t n_floats = work->layer.group_size * work->layer.layout.keys.size;
    for (int32_t i = 0; i < tile->n_rows; i++)
        load_row_queries(work->queries + i * n_floats, w, &work->layer, tile->rows[i].row, tile->head);
}

static void round_row(uint8_t *out, const worker *w, row_type type, float *x, int32_t size,
                      const float *basis) {
    if (type == ROW_F16)
        w->kernels->to_halves((uint16_t *)out, x, size);
    else
        infer_row_store(out, type, x, size, basis);
}

static void make_record(const worker *w, const attention_work *work, int32_t row, int32_t head) {
    const op *node = work->layer.node;
    const cache_spec *cache = work->layer.cache;
    const record_layout fields = record_layout_of(cache);
    memcpy(work->records, &w->batch->positions[row], sizeof(int32_t));
    prepare_head(w, node, work->heads, value_row(w, node->inputs[1], row) + head * cache->key_size,
                 &node->attention.key_norm, cache->key_size, row);
    round_row(work->records + fields.key_offset, w, cache->key_type, work->heads, cache->key_size,
              basis_of_head(cache->key_basis, cache->key_size, head));
    memcpy(work->heads, value_row(w, node->inputs[2], row) + head * cache->value_size,
           (size_t)cache->value_size * sizeof(float));
    round_row(work->records + fields.value_offset, w, cache->value_type, work->heads, cache->value_size,
              NULL);
}

/* Rows that a later one of the step would overwrite are left out, since their tiles may run in any order. */
static void watch_row(const worker *w, const attention_work *work, const tile_row *r, int32_t head) {
    const attention_layer *layer = &work->layer;
    const batch_segment *segment = w->batch->segments;
    while (segment->first_row + segment->n_rows <= r->row)
        segment++;
    const int32_t i = r->row - segment->first_row, n_watched = layer->cache->n_watched;
    const int32_t n_floats = layer->group_size * layer->layout.keys.size;
    if (segment->n_rows - i > n_watched)
        return;
    load_row_queries(work->heads, w, layer, r->row, head);
    w->kernels->to_halves(r->list->queries + (r->list->end_slot + i) % n_watched * n_floats, work->heads,
                          n_floats);
}

static void store_row(const worker *w, const attention_work *work, const tile_row *r, int32_t head) {
    const attention_layer *layer = &work->layer;
    uint8_t *page = page_of(w, r, r->slot);
    if (r->slot % PAGE_SLOTS == 0)
        memset(page, 0, (size_t)layer->layout.n_bytes);
    make_record(w, work, r->row, head);
    infer_cpu_put_slot(page, layer->cache, r->slot, work->records);
    if (r->slot % PAGE_SLOTS == PAGE_SLOTS - 1 && layer->layout.sketch_size > 0) {
        infer_cpu_unpack_page(work->records, layer->cache, page);
        infer_row_sketch_keys(page + layer->layout.sketch_offset, layer->cache, work->records);
    }
    if (r->list->queries)
        watch_row(w, work, r, head);
}

static void store_tile(const worker *w, const attention_work *work, const row_tile *tile) {
    for (int32_t i = 0; i < tile->n_rows; i++)
        store_row(w, work, &tile->rows[i], tile->head);
}

/* ---- Splits ---- */

/* The slots of a split that a row sees, counted from the split's start. */
static slot_range visible_slots(const worker *w, const attention_layer *layer, const tile_row *r,
                                int32_t split) {
    const int32_t start = split * SPLIT_SLOTS;
    int32_t first = max_i32(start, r->list->first_slot);
    const int32_t end = min_i32(start + SPLIT_SLOTS, r->slot + 1);
    if (layer->cache->kind == CACHE_WINDOW) {
        int32_t too_old = w->batch->positions[r->row] - layer->cache->window;
        for (int32_t high = end, middle = first; first < high; middle = (first + high) / 2) {
            const int32_t *positions = (int32_t *)(page_of(w, r, middle) + layer->layout.positions_offset);
            if (positions[middle % PAGE_SLOTS] <= too_old)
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
    w->kernels->blend(total->values, total_factor, part->values, part_factor, work->layer.layout.values.size);
}

static void find_pages(const uint8_t **pages, const worker *w, const tile_row *r, int32_t split) {
    for (int32_t p = 0, slot = split * SPLIT_SLOTS; p < SPLIT_PAGES; p++, slot += PAGE_SLOTS)
        pages[p] = slot >= r->list->first_slot && slot <= r->slot ? page_of(w, r, slot) : NULL;
}

static bool has_pages(const worker *w, const tile_row *r, int32_t split, const uint8_t *const *pages) {
    const uint8_t *own[SPLIT_PAGES];
    find_pages(own, w, r, split);
    return memcmp(own, pages, sizeof own) == 0;
}

/* Attends with the tile's rows from `first_row` on, for as long as they have the same pages, and returns
 * where that ends. Keeps the result of each query in `results`, or merges it at once if that is NULL. */
static int32_t attend_rows(const worker *w, const attention_work *work, const row_tile *tile,
                           int32_t first_row, int32_t index, char *results) {
    const attention_layer *layer = &work->layer;
    const tile_row *rows = tile->rows;
    attention_split split = {layer->layout};
    const uint8_t *next_pages[SPLIT_PAGES];
    find_pages(split.pages, w, &rows[first_row], index);
    find_pages(next_pages, w, &rows[first_row], index + 1);
    slot_range visible[PAGE_SLOTS];
    int32_t end_row = first_row;
    do
        visible[end_row] = visible_slots(w, layer, &rows[end_row], index);
    while (++end_row < tile->n_rows &&
           (rows[end_row].list == rows[first_row].list || has_pages(w, &rows[end_row], index, split.pages)));

    const int32_t start = first_row * layer->group_size, end = end_row * layer->group_size;
    const int32_t step = divide_up(end - start, divide_up(end - start, w->kernels->max_queries));
    for (int32_t first = start; first < end; first += step) {
        split.n_queries = min_i32(step, end - first);
        split.next_pages = first == start ? next_pages : NULL;
        split.queries = work->queries + (size_t)first * (size_t)layer->layout.keys.size;
        split.results = results ? results + (size_t)first * work->result_bytes : work->fresh;
        for (int32_t q = 0; q < split.n_queries; q++)
            split.visible[q] = visible[(first + q) / layer->group_size];
        w->kernels->attend(&split);
        for (int32_t q = 0; q < split.n_queries && !results; q++)
            merge(w, work, first + q, work->fresh + (size_t)q * work->result_bytes);
    }
    return end_row;
}

static void attend_split(const worker *w, const attention_work *work, const row_tile *tile, int32_t index,
                         char *results) {
    for (int32_t row = 0; row < tile->n_rows;)
        row = attend_rows(w, work, tile, row, index, results);
}

static void begin_merging(const attention_work *work, const row_tile *tile) {
    memset(work->merged, 0, (size_t)tile->n_rows * (size_t)work->layer.group_size * work->result_bytes);
}

static void write_outputs(const worker *w, const attention_work *work, const row_tile *tile) {
    const attention_layer *layer = &work->layer;
    const page_part *values = &layer->layout.values;
    const int32_t size = layer->cache->value_size;
    char *next = work->merged;
    for (const tile_row *r = tile->rows; r < tile->rows + tile->n_rows; r++) {
        float *out = value_row(w, layer->node->outputs[0], r->row) + tile->head * layer->group_size * size;
        for (int32_t i = 0; i < layer->group_size; i++, out += size, next += work->result_bytes) {
            partial_attention *total = (partial_attention *)next;
            infer_row_turn(total->values, values->type, values->size);
            w->kernels->scale(out, total->values, 1 / total->sum, NULL, size);
        }
    }
}

/* ---- Two ways to divide the work ---- */

static int64_t count_tiles(const attention_work *work) {
    return (int64_t)work->n_plans * work->layer.cache->n_heads;
}

static void attend_by_tiles(worker *w, const attention_work *work, bool is_stored) {
    row_tile tile;
    for (int64_t index; infer_team_next(&w->team, &index, count_tiles(work));) {
        find_tile(&tile, work, index);
        if (!is_stored)
            store_tile(w, work, &tile);
        load_queries(w, work, &tile);
        begin_merging(work, &tile);
        for (int32_t split = tile.splits.first; split < tile.splits.end; split++)
            attend_split(w, work, &tile, split, NULL);
        write_outputs(w, work, &tile);
    }
}

/* work->spread is [tile][max_splits], with `split_bytes` for each. */
typedef struct spreading {
    int32_t max_splits;
    size_t split_bytes;
} spreading;

static void attend_by_splits(worker *w, const attention_work *work, spreading plan, bool is_stored) {
    row_tile tile;
    for (int64_t item, loaded = -1; infer_team_next(&w->team, &item, count_tiles(work) * plan.max_splits);) {
        find_tile(&tile, work, item / plan.max_splits);
        const int32_t split = tile.splits.first + (int32_t)(item % plan.max_splits);
        if (split >= tile.splits.end)
            continue;
        for (int32_t i = 0; i < tile.n_rows && !is_stored; i++)
            if (tile.rows[i].slot / SPLIT_SLOTS == split)
                store_row(w, work, &tile.rows[i], tile.head);
        if (loaded != item / plan.max_splits)
            load_queries(w, work, &tile);
        loaded = item / plan.max_splits;
        attend_split(w, work, &tile, split, work->spread + (size_t)item * plan.split_bytes);
    }
    infer_team_barrier(&w->team);
    for (int64_t index; infer_team_next(&w->team, &index, count_tiles(work));) {
        find_tile(&tile, work, index);
        const char *results = work->spread + (size_t)(index * plan.max_splits) * plan.split_bytes;
        begin_merging(work, &tile);
        for (int32_t split = tile.splits.first; split < tile.splits.end; split++, results += plan.split_bytes)
            for (int32_t query = 0; query < tile.n_rows * work->layer.group_size; query++)
                merge(w, work, query, results + (size_t)query * work->result_bytes);
        write_outputs(w, work, &tile);
    }
}

/* max_splits is 0 if tiles are enough for the threads, or too many for the memory. */
static spreading plan_spreading(const worker *w, const attention_work *work) {
    const int32_t n_threads = w->team.n_threads;
    if (n_threads == 1 || count_tiles(work) >= (int64_t)MIN_TILES_PER_THREAD * n_threads)
        return (spreading){0};
    int32_t max_splits = 0, max_rows = 0;
    row_tile tile;
    for (int64_t index = 0; index < count_tiles(work); index++) {
        find_tile(&tile, work, index);
        max_splits = max_i32(max_splits, tile.splits.end - tile.splits.first);
        max_rows = max_i32(max_rows, tile.n_rows);
    }
    const size_t split_bytes =
        align_up((size_t)(max_rows * work->layer.group_size) * work->result_bytes, BACKEND_ALIGNMENT);
    const bool fits = (size_t)(count_tiles(work) * max_splits) * split_bytes <= SPREAD_RESULTS_BYTES;
    return (spreading){max_splits > 1 && fits ? max_splits : 0, split_bytes};
}

static void take_scratch(worker *w, attention_work *work) {
    const attention_layer *layer = &work->layer;
    const size_t group_floats = (size_t)layer->group_size * (size_t)layer->layout.keys.size;
    const size_t max_rows = (size_t)min_i32(w->n_rows, PAGE_SLOTS);
    work->order = scratch_take(&w->own, (size_t)w->n_rows, sizeof(batch_segment *));
    work->plans = scratch_take(&w->own, (size_t)w->n_rows, sizeof *work->plans);
    work->queries = scratch_take(&w->own, max_rows * group_floats, sizeof(float));
    work->merged = scratch_take(&w->own, max_rows * (size_t)layer->group_size, work->result_bytes);
    work->fresh = scratch_take(&w->own, MAX_SPLIT_QUERIES, work->result_bytes);
    work->heads = scratch_take(&w->own, group_floats + (size_t)layer->layout.values.size, sizeof(float));
    work->records = scratch_take(&w->own, PAGE_SLOTS, (size_t)record_layout_of(layer->cache).n_bytes);
    work->spread = scratch_take(&w->shared, 1, SPREAD_RESULTS_BYTES);
}

void infer_cpu_attention(worker *w, const op *node) {
    const cache_spec *cache = &w->program->caches[node->layer];
    const int32_t group_size = value_width(w, node->inputs[0]) / value_width(w, node->inputs[1]);
    attention_work work = {{node, cache, page_layout_of(cache), group_size}};
    work.result_bytes = partial_attention_bytes(work.layer.layout.values.size);
    take_scratch(w, &work);
    infer_cpu_choose_pages(w, &work.layer);
    if (is_measuring(w))
        return;

    order_segments(w, &work);
    /* If no sequence has two tiles, as in decoding, none reads what another stores, which saves a barrier. */
    const bool is_stored = plan_tiles(w, &work, PAGE_SLOTS);
    spreading spread = plan_spreading(w, &work);
    if (spread.max_splits == 0 &&
        count_tiles(&work) < w->team.n_threads) { /* smaller packs, for all threads */
        const int32_t n_lists = w->batch->n_segments * cache->n_heads;
        plan_tiles(w, &work, min_i32(n_lists / w->team.n_threads, PAGE_SLOTS));
        spread = plan_spreading(w, &work);
    }
    if (work.n_plans == 0)
        return;
    if (is_stored) {
        row_tile tile;
        for (int64_t index; infer_team_next(&w->team, &index, count_tiles(&work));) {
            find_tile(&tile, &work, index);
            store_tile(w, &work, &tile);
        }
        infer_team_barrier(&w->team);
    }
    if (spread.max_splits > 0)
        attend_by_splits(w, &work, spread, is_stored);
    else
        attend_by_tiles(w, &work, is_stored);
}
