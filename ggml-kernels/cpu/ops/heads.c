/* Attention's heads on their way in and out: queries, the keys and values to be stored, and outputs. */
#include <math.h>

#include "cpu/ops/attention.h"
#include "rope.h"

static const float *basis_of(const attention_layer *layer, int32_t head) {
    return basis_of_head(layer->cache->key_basis, layer->cache->key_size, head);
}

static void prepare_head(float *out, const worker *w, const attention_layer *layer, const float *head,
                         const norm_step *norm, int32_t row) {
    const op *node = layer->node;
    if (norm->gain)
        w->kernels->normalize(out, head, norm, layer->cache->key_size);
    else
        memcpy(out, head, (size_t)layer->cache->key_size * sizeof *out);
    if (node->attention.rope.n_pairs)
        rope_turn_head(out, &node->attention.rope, value_row(w, node->inputs[3], row));
}

/* ---- Queries ---- */

/* Makes a score an exponent of 2. */
static float query_scale(const worker *w, const attention_layer *layer, int32_t row) {
    const score_step *scores = &layer->node->attention.scores;
    const float scale = scores->scale * (float)M_LOG2E;
    if (scores->growth_period == 0)
        return scale;
    const int32_t n_periods = row_position(w, layer, row) / scores->growth_period;
    return scale * (1 + scores->growth * log1pf((float)n_periods));
}

static void prepare_query(float *out, const worker *w, const attention_layer *layer, int32_t row,
                          int32_t query_head) {
    const int32_t size = layer->cache->key_size;
    prepare_head(out, w, layer, value_row(w, layer->node->inputs[0], row) + query_head * size,
                 &layer->node->attention.query_norm, row);
    w->kernels->scale(out, out, query_scale(w, layer, row), NULL, size);
}

void infer_cpu_prepare_queries(float *out, const worker *w, const attention_layer *layer, int32_t row,
                               head_slice slice) {
    const int32_t size = layer->cache->key_size;
    const float *basis = basis_of(layer, slice.head);
    for (int32_t q = 0; q < slice.n_queries; q++, out += layer->layout.keys.size) {
        prepare_query(out, w, layer, row, slice.head * layer->group_size + slice.first + q);
        for (int32_t i = 0; basis && i < size; i++)
            out[i] /= basis[size + i];
    }
}

void infer_cpu_load_queries(float *out, const worker *w, const attention_layer *layer, int32_t row,
                            head_slice slice) {
    infer_cpu_prepare_queries(out, w, layer, row, slice);
    for (int32_t q = 0; q < slice.n_queries && layer->cache->key_type != ROW_F16; q++)
        infer_row_turn(out + q * layer->layout.keys.size, layer->cache->key_type, layer->cache->key_size);
}

/* ---- Keys and values ---- */

static void round_row(uint8_t *out, const worker *w, row_type type, float *x, int32_t size,
                      const float *basis) {
    if (type == ROW_F16)
        w->kernels->to_halves((uint16_t *)out, x, size);
    else
        infer_row_store(out, type, x, size, basis);
}

static void make_record(const worker *w, const attention_layer *layer, int32_t row, int32_t head) {
    const op *node = layer->node;
    const cache_spec *cache = layer->cache;
    const record_layout fields = record_layout_of(cache);
    memcpy(layer->records, &w->batch->positions[row], sizeof(int32_t));
    prepare_head(layer->heads, w, layer, value_row(w, node->inputs[1], row) + head * cache->key_size,
                 &node->attention.key_norm, row);
    round_row(layer->records + fields.key_offset, w, cache->key_type, layer->heads, cache->key_size,
              basis_of(layer, head));
    if (cache->is_latent)
        return;
    memcpy(layer->heads, value_row(w, node->inputs[2], row) + head * cache->value_size,
           (size_t)cache->value_size * sizeof(float));
    round_row(layer->records + fields.value_offset, w, cache->value_type, layer->heads, cache->value_size,
              NULL);
}

/* Rows that a later one of the step would overwrite are left out, since their tiles may run in any order. */
static void watch_row(const worker *w, const attention_layer *layer, const listed_row *r, int32_t head) {
    const int32_t n_later = r->step_end - r->slot - 1, n_watched = layer->cache->n_watched;
    const int32_t n_floats = layer->group_size * layer->layout.keys.size;
    if (n_later >= n_watched)
        return;
    const int32_t slot = r->chosen ? r->list->end_slot : r->slot;
    infer_cpu_load_queries(layer->heads, w, layer, r->row, whole_group(layer, head));
    w->kernels->to_halves(r->list->queries + slot % n_watched * n_floats, layer->heads, n_floats);
}

void infer_cpu_store_row(const worker *w, const attention_layer *layer, const listed_row *r, int32_t head) {
    uint8_t *page = page_of(w, r, r->slot);
    if (r->slot % PAGE_SLOTS == 0)
        memset(page, 0, (size_t)layer->layout.n_bytes);
    make_record(w, layer, r->row, head);
    infer_cpu_put_slot(page, layer->cache, r->slot, layer->records);
    if (r->slot % PAGE_SLOTS == PAGE_SLOTS - 1 && layer->layout.sketch_size > 0) {
        infer_cpu_unpack_page(layer->records, layer->cache, page);
        infer_row_sketch_keys(page + layer->layout.sketch_offset, layer->cache, layer->records);
    }
    if (r->list->queries)
        watch_row(w, layer, r, head);
}

/* ---- Outputs ---- */

/* In units of log2, and lowered as the keys' centres have lowered the query's scores. */
static float sink_score(const worker *w, const attention_layer *layer, int32_t row, int32_t query_head) {
    const float *sinks = layer->node->attention.scores.sinks->packed;
    const float *centres = basis_of(layer, query_head / layer->group_size);
    float lowering = 0;
    if (centres) {
        prepare_query(layer->heads, w, layer, row, query_head);
        for (int32_t i = 0; i < layer->cache->key_size; i++)
            lowering += layer->heads[i] * centres[i];
    }
    return sinks[query_head] * (float)M_LOG2E - lowering;
}

/* From the weighted sum of a latent cache's stored keys to that of its values. */
static const float *restore_latent(const attention_layer *layer, int32_t head,
                                   const partial_attention *total) {
    const cache_spec *cache = layer->cache;
    const int32_t size = cache->key_size, n_skipped = first_value_dim(cache);
    const float *basis = basis_of(layer, head);
    float *key = memset(layer->heads, 0, (size_t)n_skipped * sizeof *key);
    memcpy(key + n_skipped, total->values, (size_t)layer->layout.values.size * sizeof *key);
    infer_row_turn(key, cache->key_type, layer->layout.keys.size);
    for (int32_t i = size - cache->value_size; basis && i < size; i++)
        key[i] = key[i] / basis[size + i] + basis[i] * total->sum;
    return key + size - cache->value_size;
}

void infer_cpu_write_output(const worker *w, const attention_layer *layer, int32_t row, int32_t query_head,
                            partial_attention *total) {
    float sum = total->sum;
    if (layer->node->attention.scores.sinks)
        sum += exp2f(sink_score(w, layer, row, query_head) - total->max);
    const float *values = total->values;
    if (layer->cache->is_latent)
        values = restore_latent(layer, query_head / layer->group_size, total);
    else
        infer_row_turn(total->values, layer->layout.values.type, layer->layout.values.size);
    const int32_t size = layer->cache->value_size;
    w->kernels->scale(value_row(w, layer->node->outputs[0], row) + query_head * size, values, 1 / sum, NULL,
                      size);
}
