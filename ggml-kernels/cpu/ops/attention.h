/* What the parts of OP_ATTENTION share. */
#ifndef INFER_CPU_OPS_ATTENTION_H
#define INFER_CPU_OPS_ATTENTION_H

#include "cpu/worker.h"

typedef struct attention_layer {
    const op *node;
    const cache_spec *cache;
    page_layout layout;
    int32_t group_size; /* query heads per KV head */
} attention_layer;

static inline const page_list *list_of(const attention_layer *layer, const batch_segment *segment,
                                       int32_t head) {
    return &segment->lists[layer->node->layer][head];
}

static inline int32_t *chosen_pages(const cache_spec *cache, page_choice *choice) {
    return (int32_t *)((char *)choice + chosen_pages_offset(cache));
}

/* [group_size][layout.keys.size]: normalized, turned by RoPE, scaled and in the keys' basis, but not yet
 * padded or turned by infer_row_turn. */
void infer_cpu_prepare_queries(float *out, const worker *w, const attention_layer *layer, int32_t row,
                               int32_t head);

/* Brings the step's page_choices up to date, in a phase of its own. Like an op, it first takes
 * its scratch. */
void infer_cpu_choose_pages(worker *w, const attention_layer *layer);

#endif
