/* OP_ATTENTION over paged keys and values; page.h has the layout of a page.
 *
 * The unit of work is a tile: some rows of one KV head, with all the query heads that it serves, or a slice
 * of them if they are many. They are the rows of a prompt that fall into one page, or a pack: the lone rows
 * of sequences that start with the same pages, which are then read once for all of them.
 *
 * A tile first stores its keys and values, so every query reads its own back rounded, as later ones will. It
 * then attends split by split and merges the results in order. When tiles are too few to keep the threads
 * busy, each split becomes work of its own, and slices get thinner; the merge, and so the result, is the
 * same.
 */
#include "cpu/ops/attention.h"

#include <math.h>

enum {
    MIN_TILES_PER_THREAD = 4,
    SPREAD_RESULTS_BYTES = 8 << 20, /* for the results of splits that were spread over the threads */
    /* Of a row's queries and outputs in a slice. A thinner one is not worth a barrier. */
    MIN_SLICE_FLOATS = 2 << 10,
    MAX_SLICE_FLOATS = 20 << 10
};

/* A tile of any head and slice. */
typedef struct tile_plan {
    int32_t first, n_runs;
    int32_t skipped, n_rows; /* of each run's rows */
} tile_plan;

typedef struct attention_work {
    attention_layer layer;
    size_t result_bytes;
    tile_plan *plans;
    int32_t n_plans;
    int32_t n_slices;       /* of a group */
    bool is_stored;         /* the step's keys and values are in their pages */
    float *queries;         /* [row of the tile][query of the slice][layout.keys.size] */
    char *merged;           /* a partial_attention per query */
    char *fresh;            /* MAX_SPLIT_QUERIES more */
    uint8_t *latent_values; /* [SPLIT_PAGES][layout.latent_bytes] */
    char *spread;
} attention_work;

typedef struct row_tile {
    head_slice slice;
    int32_t n_rows;
    slot_range splits; /* that its lists have pages in */
    listed_row rows[PAGE_SLOTS];
} row_tile;

/* The slot after the last that a row sees. */
static int32_t end_of_sight(const attention_layer *layer, const listed_row *r) {
    return layer->cache->is_mutual ? r->step_end : r->slot + 1;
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

static int32_t count_shared(const attention_layer *layer, const row_run *a, const row_run *b) {
    return a->segment->n_rows > 1 || b->segment->n_rows > 1
               ? 0
               : count_shared_splits(list_of(layer, a, 0), list_of(layer, b, 0));
}

/* Puts it after the last of those that it shares most with. */
static void add_run(attention_layer *layer, row_run run) {
    int32_t place = layer->n_runs;
    for (int32_t i = 0, most = 1; i < layer->n_runs && run.n_rows == 1; i++) {
        const int32_t n_shared = count_shared(layer, &layer->runs[i], &run);
        place = n_shared >= most ? i + 1 : place;
        most = max_i32(most, n_shared);
    }
    memmove(layer->runs + place + 1, layer->runs + place, (size_t)(layer->n_runs++ - place) * sizeof run);
    layer->runs[place] = run;
}

static void find_runs(const worker *w, attention_layer *layer) {
    for (int32_t i = 0, row = 0; i < w->batch->n_segments; i++) {
        const batch_segment *segment = &w->batch->segments[i];
        const int32_t first = row, end = segment->first_row + segment->n_rows;
        while (row < w->n_rows && step_row(layer->node, w->batch, row) < end)
            row++;
        if (row > first)
            add_run(layer, (row_run){segment, first, row - first});
    }
}

/* Of the run's `i`th row. */
static int32_t find_slot(const worker *w, const attention_layer *layer, const row_run *run,
                         const page_list *list, int32_t i) {
    return list->end_slot + step_row(layer->node, w->batch, run->first_row + i) - run->segment->first_row;
}

/* A prompt's tiles start from the last, which has the most to read. Returns whether any run has two. */
static bool plan_tiles(const worker *w, attention_work *work, int32_t max_pack) {
    const attention_layer *layer = &work->layer;
    bool has_two = false;
    work->n_plans = 0;
    for (int32_t i = 0; i < layer->n_runs; i++) {
        const row_run *run = &layer->runs[i];
        if (i > 0 && work->plans[work->n_plans - 1].n_runs < max_pack &&
            count_shared(layer, run - 1, run) > 0) {
            work->plans[work->n_plans - 1].n_runs++;
            continue;
        }
        const page_list *list = list_of(layer, run, 0);
        for (int32_t end = run->n_rows, first; end > 0; end = first) {
            const int32_t page_start = find_slot(w, layer, run, list, end - 1) / PAGE_SLOTS * PAGE_SLOTS;
            for (first = end - 1; first > 0 && find_slot(w, layer, run, list, first - 1) >= page_start;)
                first--;
            work->plans[work->n_plans++] = (tile_plan){i, 1, first, end - first};
            has_two |= first > 0;
        }
    }
    return has_two;
}

static listed_row find_row(const worker *w, const attention_layer *layer, const row_run *run, int32_t head,
                           int32_t i) {
    const page_list *list = list_of(layer, run, head);
    if (!list->choice)
        return (listed_row){list, NULL, run->first_row + i, find_slot(w, layer, run, list, i),
                            list->end_slot + run->segment->n_rows};
    const int32_t slot = (list->choice->n_chosen - 1) * PAGE_SLOTS + list->end_slot % PAGE_SLOTS;
    return (listed_row){list, chosen_pages(layer->cache, list->choice), run->first_row, slot, slot + 1};
}

static int64_t count_tiles(const attention_work *work) {
    return (int64_t)work->layer.cache->n_heads * work->n_plans * work->n_slices;
}

/* Tiles are numbered as [head][plan][slice]. */
static void find_tile(row_tile *tile, const worker *w, const attention_work *work, int64_t index) {
    const attention_layer *layer = &work->layer;
    const tile_plan *plan = &work->plans[index / work->n_slices % work->n_plans];
    const int32_t head = (int32_t)(index / work->n_slices / work->n_plans);
    const int64_t slice = index % work->n_slices;
    const int32_t first = (int32_t)(layer->group_size * slice / work->n_slices);
    tile->slice =
        (head_slice){head, first, (int32_t)(layer->group_size * (slice + 1) / work->n_slices) - first};
    tile->n_rows = plan->n_runs * plan->n_rows;
    tile->splits = (slot_range){INT32_MAX, 0};
    for (int32_t i = 0; i < tile->n_rows; i++) {
        const listed_row r = tile->rows[i] = find_row(w, layer, &layer->runs[plan->first + i / plan->n_rows],
                                                      head, plan->skipped + i % plan->n_rows);
        tile->splits.first = min_i32(tile->splits.first, r.list->first_slot / SPLIT_SLOTS);
        tile->splits.end = max_i32(tile->splits.end, divide_up(end_of_sight(layer, &r), SPLIT_SLOTS));
    }
}

/* ---- A tile's heads ---- */

static int32_t count_queries(const row_tile *tile) {
    return tile->n_rows * tile->slice.n_queries;
}

static void load_queries(const worker *w, const attention_work *work, const row_tile *tile) {
    const int32_t n_floats = tile->slice.n_queries * work->layer.layout.keys.size;
    for (int32_t i = 0; i < tile->n_rows; i++)
        infer_cpu_load_queries(work->queries + i * n_floats, w, &work->layer, tile->rows[i].row, tile->slice);
}

static void store_tile(const worker *w, const attention_work *work, const row_tile *tile) {
    for (int32_t i = 0; i < tile->n_rows; i++)
        infer_cpu_store_row(w, &work->layer, &tile->rows[i], tile->slice.head);
}

static partial_attention *total_of(const attention_work *work, int32_t query) {
    return (partial_attention *)(work->merged + (size_t)query * work->result_bytes);
}

static void merge(const worker *w, const attention_work *work, int32_t query, const void *result) {
    partial_attention *total = total_of(work, query);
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

static void write_outputs(const worker *w, const attention_work *work, const row_tile *tile) {
    const head_slice slice = tile->slice;
    for (int32_t i = 0; i < tile->n_rows; i++)
        for (int32_t q = 0; q < slice.n_queries; q++)
            infer_cpu_write_output(w, &work->layer, tile->rows[i].row,
                                   slice.head * work->layer.group_size + slice.first + q,
                                   total_of(work, i * slice.n_queries + q));
}

/* ---- Splits ---- */

/* The slots of a split that a row sees, counted from the split's start. */
static slot_range visible_slots(const worker *w, const attention_layer *layer, const listed_row *r,
                                int32_t split) {
    const int32_t start = split * SPLIT_SLOTS;
    int32_t first = max_i32(start, r->list->first_slot);
    const int32_t end = min_i32(start + SPLIT_SLOTS, end_of_sight(layer, r));
    if (layer->cache->kind == CACHE_WINDOW) {
        int32_t too_old = row_position(w, layer, r->row) - layer->cache->window;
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

static void find_pages(const uint8_t **pages, const worker *w, const attention_layer *layer,
                       const listed_row *r, int32_t split) {
    const int32_t end = end_of_sight(layer, r);
    for (int32_t p = 0, slot = split * SPLIT_SLOTS; p < SPLIT_PAGES; p++, slot += PAGE_SLOTS)
        pages[p] = slot >= r->list->first_slot && slot < end ? page_of(w, r, slot) : NULL;
}

static bool has_pages(const worker *w, const attention_layer *layer, const listed_row *r, int32_t split,
                      const uint8_t *const *pages) {
    const uint8_t *own[SPLIT_PAGES];
    find_pages(own, w, layer, r, split);
    return memcmp(own, pages, sizeof own) == 0;
}

/* A latent cache has so many queries for each key that this costs little beside their products. */
static void extract_values(const uint8_t **out, const attention_work *work, const uint8_t *const *pages) {
    const page_layout *layout = &work->layer.layout;
    for (int32_t p = 0; p < SPLIT_PAGES; p++) {
        uint8_t *values = work->latent_values + p * layout->latent_bytes;
        if (pages[p])
            infer_cpu_extract_values(values, layout, pages[p]);
        out[p] = values;
    }
}

/* Attends with the tile's rows from `first_row` on, for as long as they have the same pages, and returns
 * where that ends. Keeps the result of each query in `results`, or merges it at once if that is NULL. */
static int32_t attend_rows(const worker *w, const attention_work *work, const row_tile *tile,
                           int32_t first_row, int32_t index, char *results) {
    const attention_layer *layer = &work->layer;
    const listed_row *rows = tile->rows;
    attention_split split = {layer->layout, .cap = layer->node->attention.scores.cap * (float)M_LOG2E};
    const uint8_t *next_pages[SPLIT_PAGES], *value_pages[SPLIT_PAGES];
    find_pages(split.pages, w, layer, &rows[first_row], index);
    find_pages(next_pages, w, layer, &rows[first_row], index + 1);
    if (layer->cache->is_latent)
        extract_values(value_pages, work, split.pages);
    split.value_pages = layer->cache->is_latent ? value_pages : split.pages;
    slot_range visible[PAGE_SLOTS];
    int32_t end_row = first_row;
    do
        visible[end_row] = visible_slots(w, layer, &rows[end_row], index);
    while (++end_row < tile->n_rows && (rows[end_row].list == rows[first_row].list ||
                                        has_pages(w, layer, &rows[end_row], index, split.pages)));

    const int32_t start = first_row * tile->slice.n_queries, end = end_row * tile->slice.n_queries;
    const int32_t step = divide_up(end - start, divide_up(end - start, w->kernels->max_queries));
    for (int32_t first = start; first < end; first += step) {
        split.n_queries = min_i32(step, end - first);
        split.next_pages = first == start ? next_pages : NULL;
        split.queries = work->queries + (size_t)first * (size_t)layer->layout.keys.size;
        split.results = results ? results + (size_t)first * work->result_bytes : work->fresh;
        for (int32_t q = 0; q < split.n_queries; q++)
            split.visible[q] = visible[(first + q) / tile->slice.n_queries];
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

/* ---- Two ways to divide the work ---- */

static void attend_by_tiles(worker *w, const attention_work *work) {
    row_tile tile;
    for (int64_t index; infer_team_next(&w->team, &index, count_tiles(work));) {
        find_tile(&tile, w, work, index);
        if (!work->is_stored)
            store_tile(w, work, &tile);
        load_queries(w, work, &tile);
        for (int32_t split = tile.splits.first; split < tile.splits.end; split++)
            attend_split(w, work, &tile, split, split == tile.splits.first ? work->merged : NULL);
        write_outputs(w, work, &tile);
    }
}

/* work->spread is [tile][max_splits], with `split_bytes` for each. */
typedef struct spreading {
    int32_t max_splits;
    size_t split_bytes;
} spreading;

static void attend_by_splits(worker *w, const attention_work *work, spreading plan) {
    row_tile tile;
    for (int64_t item, loaded = -1; infer_team_next(&w->team, &item, count_tiles(work) * plan.max_splits);) {
        find_tile(&tile, w, work, item / plan.max_splits);
        const int32_t split = tile.splits.first + (int32_t)(item % plan.max_splits);
        if (split >= tile.splits.end)
            continue;
        for (int32_t i = 0; i < tile.n_rows && !work->is_stored; i++)
            if (tile.rows[i].slot / SPLIT_SLOTS == split)
                infer_cpu_store_row(w, &work->layer, &tile.rows[i], tile.slice.head);
        if (loaded != item / plan.max_splits)
            load_queries(w, work, &tile);
        loaded = item / plan.max_splits;
        attend_split(w, work, &tile, split, work->spread + (size_t)item * plan.split_bytes);
    }
    infer_team_barrier(&w->team);
    for (int64_t index; infer_team_next(&w->team, &index, count_tiles(work));) {
        find_tile(&tile, w, work, index);
        const char *results = work->spread + (size_t)(index * plan.max_splits) * plan.split_bytes;
        memcpy(work->merged, results, (size_t)count_queries(&tile) * work->result_bytes);
        for (int32_t split = tile.splits.first + 1; split < tile.splits.end; split++) {
            results += plan.split_bytes;
            for (int32_t query = 0; query < count_queries(&tile); query++)
                merge(w, work, query, results + (size_t)query * work->result_bytes);
        }
        write_outputs(w, work, &tile);
    }
}

static int64_t count_wanted_items(const worker *w) {
    return w->team.n_threads == 1 ? 1 : (int64_t)MIN_TILES_PER_THREAD * w->team.n_threads;
}

/* max_splits is 0 if tiles are enough for the threads, or too many for the memory. */
static spreading plan_spreading(const worker *w, const attention_work *work) {
    if (count_tiles(work) >= count_wanted_items(w))
        return (spreading){0};
    int32_t max_splits = 0, max_queries = 0;
    row_tile tile;
    for (int64_t index = 0; index < count_tiles(work); index++) {
        find_tile(&tile, w, work, index);
        max_splits = max_i32(max_splits, tile.splits.end - tile.splits.first);
        max_queries = max_i32(max_queries, count_queries(&tile));
    }
    const size_t split_bytes = align_up((size_t)max_queries * work->result_bytes, BACKEND_ALIGNMENT);
    const bool fits = (size_t)(count_tiles(work) * max_splits) * split_bytes <= SPREAD_RESULTS_BYTES;
    return (spreading){max_splits > 1 && fits ? max_splits : 0, split_bytes};
}

static int32_t count_head_floats(const attention_layer *layer) {
    return layer->layout.keys.size + layer->layout.values.size;
}

/* Doubles the slices while threads lack work, and the halves would still fill most of a kernel's call. */
static spreading thin_slices(const worker *w, attention_work *work, spreading spread) {
    const int32_t min_queries = max_i32(w->kernels->max_queries / 2 + 1,
                                        divide_up(MIN_SLICE_FLOATS, count_head_floats(&work->layer)));
    while (2 * count_tiles(work) * max_i32(spread.max_splits, 1) < count_wanted_items(w) &&
           work->layer.group_size / (2 * work->n_slices) >= min_queries) {
        work->n_slices *= 2;
        spread = plan_spreading(w, work);
    }
    return spread;
}

static void store_tiles(worker *w, attention_work *work) {
    row_tile tile;
    for (int64_t index; infer_team_next(&w->team, &index, count_tiles(work) / work->n_slices);) {
        find_tile(&tile, w, work, index * work->n_slices);
        store_tile(w, work, &tile);
    }
    infer_team_barrier(&w->team);
    work->is_stored = true;
}

static void take_scratch(worker *w, attention_work *work) {
    attention_layer *layer = &work->layer;
    const size_t key_size = (size_t)layer->layout.keys.size, n_rows = (size_t)w->n_rows;
    const size_t max_queries =
        (size_t)min_i32(w->n_rows, PAGE_SLOTS) * (size_t)divide_up(layer->group_size, work->n_slices);
    layer->runs = scratch_take(&w->own, n_rows, sizeof *layer->runs);
    layer->heads = scratch_take(
        &w->own, (size_t)layer->group_size * key_size + (size_t)layer->layout.values.size, sizeof(float));
    layer->records = scratch_take(&w->own, PAGE_SLOTS, (size_t)record_layout_of(layer->cache).n_bytes);
    work->plans = scratch_take(&w->own, n_rows, sizeof *work->plans);
    work->queries = scratch_take(&w->own, max_queries * key_size, sizeof(float));
    work->merged = scratch_take(&w->own, max_queries, work->result_bytes);
    work->fresh = scratch_take(&w->own, MAX_SPLIT_QUERIES, work->result_bytes);
    work->latent_values = scratch_take(&w->own, SPLIT_PAGES, (size_t)layer->layout.latent_bytes);
    work->spread = scratch_take(&w->shared, 1, SPREAD_RESULTS_BYTES);
}

void infer_cpu_attention(worker *w, const op *node) {
    const cache_spec *cache = &w->program->caches[cache_layer(node)];
    const int32_t group_size = value_width(w, node->inputs[0]) / (cache->n_heads * cache->key_size);
    attention_work work = {{node, cache, page_layout_of(cache), group_size}};
    work.result_bytes = partial_attention_bytes(work.layer.layout.values.size);
    work.n_slices = divide_up(group_size, max_i32(MAX_SLICE_FLOATS / count_head_floats(&work.layer), 1));
    work.is_stored = borrows_cache(node);
    take_scratch(w, &work);
    if (!is_measuring(w))
        find_runs(w, &work.layer);
    infer_cpu_choose_pages(w, &work.layer);
    if (is_measuring(w))
        return;

    const bool has_two_tiles = plan_tiles(w, &work, PAGE_SLOTS);
    spreading spread = plan_spreading(w, &work);
    if (spread.max_splits == 0 &&
        count_tiles(&work) < w->team.n_threads) { /* smaller packs, for all threads */
        const int32_t n_lists = work.layer.n_runs * cache->n_heads;
        plan_tiles(w, &work, min_i32(n_lists / w->team.n_threads, PAGE_SLOTS));
        spread = plan_spreading(w, &work);
    }
    if (work.n_plans == 0)
        return;
    spread = thin_slices(w, &work, spread);
    /* If no list has two tiles, as in most decoding, none reads what another stores, which saves a barrier.
     */
    if (!work.is_stored && (has_two_tiles || work.n_slices > 1))
        store_tiles(w, &work);
    if (spread.max_splits > 0)
        attend_by_splits(w, &work, spread);
    else
        attend_by_tiles(w, &work);
}
