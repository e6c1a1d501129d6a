/* What the parts of OP_ATTENTION share. */
#ifndef INFER_CPU_OPS_ATTENTION_H
#define INFER_CPU_OPS_ATTENTION_H

#include "cpu/worker.h"

/* The op's rows that belong to one segment: all that it has, or the selected ones. */
typedef struct row_run {
    const batch_segment *segment;
    int32_t first_row, n_rows;
} row_run;

typedef struct attention_layer {
    const op *node;
    const cache_spec *cache;
    page_layout layout;
    int32_t group_size; /* query heads per KV head */
    row_run *runs;
    int32_t n_runs;
    float *heads;     /* scratch: [group_size] keys, or a value */
    uint8_t *records; /* scratch: [PAGE_SLOTS] */
} attention_layer;

/* Some of the query heads that one KV head serves. */
typedef struct head_slice {
    int32_t head;
    int32_t first, n_queries; /* in its group */
} head_slice;

/* A row of the op, in the list of one KV head. With a choice, slots count the chosen pages alone. */
typedef struct listed_row {
    const page_list *list;
    const int32_t *chosen;
    int32_t row, slot;
    int32_t step_end; /* the slot after its segment's last */
} listed_row;

static inline head_slice whole_group(const attention_layer *layer, int32_t head) {
    return (head_slice){head, 0, layer->group_size};
}

static inline const page_list *list_of(const attention_layer *layer, const row_run *run, int32_t head) {
    return &run->segment->lists[cache_layer(layer->node)][head];
}

static inline int32_t *chosen_pages(const cache_spec *cache, page_choice *choice) {
    return (int32_t *)((char *)choice + chosen_pages_offset(cache));
}

static inline uint8_t *page_of(const worker *w, const listed_row *r, int32_t slot) {
    const int32_t index = (slot - r->list->first_slot) / PAGE_SLOTS;
    return w->batch->page_memory[r->list->pages[r->chosen ? r->chosen[index] : index]];
}

static inline int32_t row_position(const worker *w, const attention_layer *layer, int32_t row) {
    return w->batch->positions[step_row(layer->node, w->batch, row)];
}

/* ---- heads.c ---- */

/* [n_queries][layout.keys.size]: normalized, turned by RoPE, scaled and in the keys' basis. */
void infer_cpu_prepare_queries(float *out, const worker *w, const attention_layer *layer, int32_t row,
                               head_slice slice);

/* The same, and then padded and turned as stored keys are. */
void infer_cpu_load_queries(float *out, const worker *w, const attention_layer *layer, int32_t row,
                            head_slice slice);

/* Leaves in the row's list its key and value, a sketch if they fill a page, and its queries if watched. */
void infer_cpu_store_row(const worker *w, const attention_layer *layer, const listed_row *r, int32_t head);

/* Overwrites `total`, the attention of one query head over all its slots. */
void infer_cpu_write_output(const worker *w, const attention_layer *layer, int32_t row, int32_t query_head,
                            partial_attention *total);

/* ---- sparse.c ---- */

/* Brings the step's page_choices up to date, in a phase of its own. Like an op, it first takes
 * its scratch. */
void infer_cpu_choose_pages(worker *w, const attention_layer *layer);

#endif
