/* Chooses the pages that sparse attention reads, as backend.h describes it. */
#include <math.h>

#include "cpu/ops/attention.h"
#include "formats/half.h"

enum {
    PAGES_AHEAD = 4 /* whose sketches are being fetched */
};

typedef struct choice_work {
    const attention_layer *layer;
    float *queries;  /* [group_size][layout.keys.size] */
    float *padded;   /* [group_size][layout.sketch_size], and one more for the kernel */
    int8_t *rounded; /* likewise */
    uint32_t *merit; /* [max_pages] */
} choice_work;

static float *choosing_queries(page_choice *choice) {
    return (float *)(choice + 1);
}

static float *estimates_of(const cache_spec *cache, page_choice *choice) {
    return (float *)(chosen_pages(cache, choice) + cache->max_pages);
}

static bool has_drifted(const choice_work *work, page_choice *choice) {
    const attention_layer *layer = work->layer;
    const int32_t size = layer->cache->key_size;
    float cosines = 0;
    for (int32_t g = 0; g < layer->group_size; g++) {
        const float *now = work->queries + g * layer->layout.keys.size;
        const float *then = choosing_queries(choice) + g * size;
        float product = 0, now_squares = 0, then_squares = 0;
        for (int32_t i = 0; i < size; i++) {
            product += now[i] * then[i];
            now_squares += now[i] * now[i];
            then_squares += then[i] * then[i];
        }
        cosines += product / sqrtf(now_squares * then_squares);
    }
    return !(cosines >= MIN_CHOICE_COSINE * (float)layer->group_size);
}

/* Returns the list of that number if it needs a new choice, and then leaves its queries in `work`. */
static const page_list *find_stale_list(const worker *w, const choice_work *work, int64_t index) {
    const attention_layer *layer = work->layer;
    const row_run *run = &layer->runs[index / layer->cache->n_heads];
    const int32_t head = (int32_t)(index % layer->cache->n_heads);
    const page_list *list = list_of(layer, run, head);
    if (!list->choice)
        return NULL;
    infer_cpu_prepare_queries(work->queries, w, layer, run->first_row, whole_group(layer, head));
    const bool stands = !layer->cache->is_lent && list->choice->n_chosen > 0 &&
                        list->choice->n_pages == list->end_slot / PAGE_SLOTS + 1 &&
                        !has_drifted(work, list->choice);
    return stands ? NULL : list;
}

static void copy_queries(float *out, int32_t out_stride, const choice_work *work) {
    const attention_layer *layer = work->layer;
    memset(out, 0, (size_t)(layer->group_size * out_stride) * sizeof *out);
    for (int32_t g = 0; g < layer->group_size; g++)
        memcpy(out + g * out_stride, work->queries + g * layer->layout.keys.size,
               (size_t)layer->cache->key_size * sizeof *out);
}

/* For one of `n_parts` of the list's full pages. */
static void estimate_pages(const worker *w, const choice_work *work, const page_list *list, int64_t part,
                           int32_t n_parts) {
    const attention_layer *layer = work->layer;
    const int32_t size = layer->layout.sketch_size, offset = layer->layout.sketch_offset;
    const int32_t n_full = list->end_slot / PAGE_SLOTS;
    const int32_t first = (int32_t)(n_full * part / n_parts), end = (int32_t)(n_full * (part + 1) / n_parts);
    copy_queries(work->padded, size, work);
    page_estimate job = {.size = size,
                         layer->group_size,
                         work->padded,
                         work->padded + layer->group_size * size,
                         work->rounded,
                         estimates_of(layer->cache, list->choice) + first,
                         n_full};
    for (int32_t p = first; p < end; p++, job.out++) {
        job.sketch = (uint8_t *)w->batch->page_memory[list->pages[p]] + offset;
        job.upcoming =
            (uint8_t *)w->batch->page_memory[list->pages[min_i32(p + PAGES_AHEAD, end - 1)]] + offset;
        w->kernels->estimate_page(&job);
    }
}

/* A page's merit is how close it comes to the best page of any query, as bits that order like it. */
static void find_merits(const choice_work *work, const float *estimates, int32_t n_full) {
    memset(work->merit, 0, (size_t)n_full * sizeof *work->merit);
    for (int32_t g = 0; g < work->layer->group_size; g++) {
        const float *scores = estimates + g * n_full;
        float best = scores[0];
        for (int32_t p = 1; p < n_full; p++)
            best = scores[p] > best ? scores[p] : best;
        for (int32_t p = 0; p < n_full; p++) {
            const uint32_t merit = INT32_MAX - (float_to_bits(best - scores[p]) & INT32_MAX);
            work->merit[p] = merit > work->merit[p] ? merit : work->merit[p];
        }
    }
}

static int32_t count_reaching(const uint32_t *merit, int32_t n_pages, uint32_t threshold) {
    int32_t n = 0;
    for (int32_t p = 0; p < n_pages; p++)
        n += merit[p] >= threshold;
    return n;
}

/* Among equals, the newer pages win. */
static void list_best_pages(int32_t *chosen, int32_t n_chosen, const uint32_t *merit, int32_t n_pages) {
    uint32_t threshold = 0;
    for (uint32_t bit = 1u << 31; bit > 0; bit /= 2)
        if (count_reaching(merit, n_pages, threshold | bit) >= n_chosen)
            threshold |= bit;
    int32_t n_spare = count_reaching(merit, n_pages, threshold) - n_chosen;
    for (int32_t p = 0; p < n_pages; p++)
        if (merit[p] > threshold || (merit[p] == threshold && n_spare-- <= 0))
            *chosen++ = p;
}

/* From the estimates. */
static void choose(const choice_work *work, const page_list *list) {
    const cache_spec *cache = work->layer->cache;
    page_choice *choice = list->choice;
    const int32_t n_full = list->end_slot / PAGE_SLOTS, n_pages = n_full + 1;
    *choice = (page_choice){count_chosen_pages(cache->sparsity, n_pages), n_pages};
    copy_queries(choosing_queries(choice), cache->key_size, work);
    if (n_full > 0)
        find_merits(work, estimates_of(cache, choice), n_full);
    work->merit[0] = UINT32_MAX;
    for (int32_t p = max_i32(0, n_pages - N_NEWEST_PAGES); p < n_pages; p++)
        work->merit[p] = UINT32_MAX;
    list_best_pages(chosen_pages(cache, choice), choice->n_chosen, work->merit, n_pages);
}

void infer_cpu_choose_pages(worker *w, const attention_layer *layer) {
    const cache_spec *cache = layer->cache;
    if (cache->sparsity == 0)
        return;
    const size_t group_size = (size_t)layer->group_size;
    choice_work work = {layer};
    work.queries = scratch_take(&w->own, group_size * (size_t)layer->layout.keys.size, sizeof(float));
    work.padded = scratch_take(&w->own, (group_size + 1) * (size_t)layer->layout.sketch_size, sizeof(float));
    work.rounded = scratch_take(&w->own, group_size, (size_t)layer->layout.sketch_size);
    work.merit = scratch_take(&w->own, (size_t)cache->max_pages, sizeof(uint32_t));
    if (is_measuring(w) || layer->n_runs == 0)
        return;

    /* Threads that outnumber the lists share their pages, and one of them chooses after a barrier. */
    const int64_t n_lists = (int64_t)layer->n_runs * cache->n_heads;
    const int32_t n_parts = n_lists < w->team.n_threads ? w->team.n_threads / (int32_t)n_lists : 1;
    for (int64_t item; infer_team_next(&w->team, &item, n_lists * n_parts);) {
        const page_list *list = find_stale_list(w, &work, item / n_parts);
        if (list)
            estimate_pages(w, &work, list, item % n_parts, n_parts);
        if (list && n_parts == 1)
            choose(&work, list);
    }
    infer_team_barrier(&w->team);
    if (n_parts == 1)
        return;
    for (int64_t index; infer_team_next(&w->team, &index, n_lists);) {
        const page_list *list = find_stale_list(w, &work, index);
        if (list)
            choose(&work, list);
    }
    infer_team_barrier(&w->team);
}
