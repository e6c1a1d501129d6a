/* A thread takes one query head at a time and adds its rows in order, so threads change no sum. */
#include "cpu/tally.h"

#include <math.h>

#include "cpu/system.h"
#include "formats/half.h"

typedef struct tally_work {
    const attention_tally *job;
    const cpu_kernels *kernels;
    page_layout layout;
    size_t result_bytes;
    float *queries;                                   /* [MAX_SPLIT_QUERIES][layout.keys.size] */
    char *results;                                    /* [split][MAX_SPLIT_QUERIES] partial_attention */
    float (*weights)[MAX_SPLIT_QUERIES][SPLIT_SLOTS]; /* by split */
} tally_work;

/* A thread's part of the workspace is  weights | queries | results. */
typedef struct thread_memory {
    size_t queries_offset, results_offset, n_bytes;
} thread_memory;

static thread_memory plan_memory(const attention_tally *job) {
    const page_layout layout = page_layout_of(job->cache);
    const size_t n_results = (size_t)divide_up(job->max_slots, SPLIT_SLOTS) * MAX_SPLIT_QUERIES;
    const size_t queries = n_results * SPLIT_SLOTS * sizeof(float);
    const size_t results = queries + MAX_SPLIT_QUERIES * (size_t)layout.keys.size * sizeof(float);
    const size_t end = results + n_results * partial_attention_bytes(layout.values.size);
    return (thread_memory){queries, results, align_up(end, BACKEND_ALIGNMENT)};
}

size_t infer_cpu_tally_bytes(const attention_tally *job) {
    return (size_t)job->n_threads * plan_memory(job).n_bytes;
}

static partial_attention *result_of(const tally_work *work, int32_t split, int32_t query) {
    return (partial_attention *)(work->results +
                                 (size_t)(split * MAX_SPLIT_QUERIES + query) * work->result_bytes);
}

static slot_range slots_seen(const attention_tally *job, const page_list *list, int32_t slot) {
    return job->is_mutual ? (slot_range){list->end_slot - job->n_rows, list->end_slot}
                          : (slot_range){0, slot + 1};
}

static slot_range within_split(slot_range slots, int32_t split) {
    const int32_t start = split * SPLIT_SLOTS;
    return (slot_range){max_i32(slots.first - start, 0), min_i32(slots.end - start, SPLIT_SLOTS)};
}

static slot_range splits_of(slot_range slots) {
    return (slot_range){slots.first / SPLIT_SLOTS, divide_up(slots.end, SPLIT_SLOTS)};
}

/* For `n_rows` from `first_slot` on. */
static void find_weights(const tally_work *work, const page_list *list, int32_t in_group, int32_t first_slot,
                         int32_t n_rows) {
    const attention_tally *job = work->job;
    const int32_t size = work->layout.keys.size;
    for (int32_t q = 0; q < n_rows; q++) {
        const int32_t index = (first_slot + q) % job->cache->n_watched * job->cache->group_size + in_group;
        for (int32_t i = 0; i < size; i++)
            work->queries[q * size + i] = f16_to_float(list->queries[index * size + i]);
    }
    const slot_range splits = splits_of(slots_seen(job, list, first_slot + n_rows - 1));
    for (int32_t index = splits.first; index < splits.end; index++) {
        attention_split split = {work->layout, .n_queries = n_rows, .queries = work->queries,
                                 .results = result_of(work, index, 0), .weights = work->weights[index]};
        for (int32_t p = 0; p < SPLIT_PAGES && (index * SPLIT_PAGES + p) * PAGE_SLOTS < list->end_slot; p++)
            split.pages[p] = job->page_memory[list->pages[index * SPLIT_PAGES + p]];
        for (int32_t q = 0; q < n_rows; q++)
            split.visible[q] = within_split(slots_seen(job, list, first_slot + q), index);
        work->kernels->attend(&split);
    }
}

static void add_row(float *out, const tally_work *work, int32_t query, slot_range slots) {
    const slot_range splits = splits_of(slots);
    float max = -INFINITY, total = 0;
    for (int32_t split = splits.first; split < splits.end; split++)
        max = fmaxf(max, result_of(work, split, query)->max);
    for (int32_t split = splits.first; split < splits.end; split++)
        total += result_of(work, split, query)->sum * exp2f(result_of(work, split, query)->max - max);
    for (int32_t split = splits.first; split < splits.end; split++) {
        const float factor = exp2f(result_of(work, split, query)->max - max) / total;
        const slot_range seen = within_split(slots, split);
        const float *restrict weights = work->weights[split][query] + seen.first;
        float *restrict sums = out + split * SPLIT_SLOTS + seen.first;
        if (!work->job->takes_max)
            work->kernels->blend(sums, 1, weights, factor, seen.end - seen.first);
        else
            for (int32_t i = 0; i < seen.end - seen.first; i++)
                sums[i] = weights[i] * factor > sums[i] ? weights[i] * factor : sums[i];
    }
}

static void run_thread(void *context, int32_t thread, int32_t n_threads) {
    tally_work work = *(const tally_work *)context;
    const attention_tally *job = work.job;
    const int32_t group_size = job->cache->group_size;
    const thread_memory plan = plan_memory(job);
    char *memory = (char *)job->workspace + (size_t)thread * plan.n_bytes;
    work.weights = (void *)memory;
    work.queries = (float *)(memory + plan.queries_offset);
    work.results = memory + plan.results_offset;
    const uint64_t host_mode = infer_cpu_enter_float_mode();
    for (int32_t head = thread; head < job->cache->n_heads * group_size; head += n_threads) {
        const page_list *list = &job->lists[head / group_size];
        float *out = job->out + (size_t)head * (size_t)job->max_slots;
        memset(out, 0, (size_t)job->max_slots * sizeof *out);
        for (int32_t slot = list->end_slot - job->n_rows, n_rows; slot < list->end_slot; slot += n_rows) {
            n_rows = min_i32(work.kernels->max_queries, list->end_slot - slot);
            find_weights(&work, list, head % group_size, slot, n_rows);
            for (int32_t q = 0; q < n_rows; q++)
                add_row(out, &work, q, slots_seen(job, list, slot + q));
        }
    }
    infer_cpu_leave_float_mode(host_mode);
}

void infer_cpu_tally(const attention_tally *job, const cpu_kernels *kernels, const numa_nodes *nodes) {
    const page_layout layout = page_layout_of(job->cache);
    tally_work work = {job, kernels, layout, partial_attention_bytes(layout.values.size)};
    infer_numa_run(nodes, job->n_threads, run_thread, &work);
}
