/* A sublayer's score is the Frobenius norm of the sum, over its query heads, of Wqᵀ Wk. With the query heads
 * of each key head added up as Q, that is the norm of Qᵀ K, whose square is the sum of Q Qᵀ ∘ K Kᵀ. */
#include <math.h>
#include <omp.h>

#include "quantize/algebra.h"
#include "quantize/drop.h"

enum {
    TILE_ROWS = 64
};

typedef struct coupling {
    const staged_model *model;
    int32_t n_rows, n_cols, head_size;
    float *queries, *keys; /* [n_rows][n_cols] */
    arena memory;
} coupling;

/* NULL unless nothing but RoPE comes between a product and the attention. */
static const product_step *find_product(const staged_model *model, int32_t id) {
    const op *maker = infer_stage_maker(model, id);
    if (maker->kind == OP_ROPE)
        return find_product(model, maker->inputs[0]);
    for (int32_t i = 0; maker->kind == OP_LINEAR && i < maker->linear.n_products; i++)
        if (maker->outputs[i] == id)
            return &maker->linear.products[i];
    return NULL;
}

/* Each head of `sums` is the sum of consecutive heads of the product. */
static infer_status sum_heads(float **sums, coupling *c, const product_step *product, infer_error *error) {
    const size_t n_cols = (size_t)c->n_cols;
    float *weights = infer_arena_alloc(&c->memory, n_cols, sizeof *weights);
    *sums = infer_arena_alloc(&c->memory, (size_t)c->n_rows * n_cols, sizeof **sums);
    if (!weights || !*sums)
        return FAIL_MEMORY(error, "the queries and keys of a layer");
    const int32_t n_rows = product->matrix->rows.n_rows, group_rows = n_rows / c->n_rows * c->head_size;
    const float scale = infer_stage_scale(product);
    for (int32_t row = 0; row < n_rows; row++) {
        TRY(infer_stage_read_row(weights, c->model, product->matrix, row, error));
        float *sum = *sums + (size_t)(row / group_rows * c->head_size + row % c->head_size) * n_cols;
        for (size_t col = 0; col < n_cols; col++)
            sum[col] += scale * weights[col];
    }
    c->model->source->discard(c->model->source, infer_stage_tensor_of(c->model, product->matrix));
    return INFER_OK;
}

static infer_status measure_coupling(double *out, coupling *c, infer_error *error) {
    const size_t tile_floats = TILE_ROWS * (size_t)c->n_rows;
    float *scratch =
        infer_arena_alloc(&c->memory, 2 * (size_t)c->model->n_threads, tile_floats * sizeof(float));
    if (!scratch)
        return FAIL_MEMORY(error, "the queries and keys of a layer");
    double total = 0;
#pragma omp parallel for ordered schedule(static, 1) num_threads(c->model->n_threads)
    for (int32_t first = 0; first < c->n_rows; first += TILE_ROWS) {
        const int32_t n_rows = c->n_rows - first < TILE_ROWS ? c->n_rows - first : TILE_ROWS;
        const size_t start = (size_t)first * (size_t)c->n_cols;
        float *qq = scratch + 2 * (size_t)omp_get_thread_num() * tile_floats, *kk = qq + tile_floats;
        infer_algebra_multiply(qq, c->queries + start, n_rows, c->queries, c->n_rows, c->n_cols, c->n_cols);
        infer_algebra_multiply(kk, c->keys + start, n_rows, c->keys, c->n_rows, c->n_cols, c->n_cols);
        double sum = 0;
        for (size_t i = 0; i < (size_t)n_rows * (size_t)c->n_rows; i++)
            sum += (double)qq[i] * kk[i];
#pragma omp ordered
        total += sum;
    }
    *out = sqrt(fmax(total, 0));
    return INFER_OK;
}

static infer_status score_sublayer(double *out, const staged_model *model, const sublayer *s,
                                   infer_error *error) {
    if (s->lends_cache)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "--drop-attention cannot rank layers that share their keys; use --drop-kl");
    const op *node = model->graph->ops + s->first_op;
    while (node->kind != OP_ATTENTION && node->kind != OP_DELTA_SCAN)
        node++;
    const bool is_normalized =
        node->kind == OP_DELTA_SCAN || node->attention.query_norm.gain || node->attention.key_norm.gain;
    const product_step *q = find_product(model, node->inputs[0]), *k = find_product(model, node->inputs[1]);
    if (is_normalized || !q || !k)
        return FAIL(
            error, INFER_ERROR_UNSUPPORTED,
            "--drop-attention ranks by the size of the query and key weights, which says nothing in this "
            "model, as it normalizes queries and keys or has latent ones; use --drop-kl");
    coupling c = {model, k->matrix->rows.n_rows, k->matrix->rows.n_cols,
                  model->graph->caches[s->layer].key_size};
    infer_status status = sum_heads(&c.queries, &c, q, error);
    if (status == INFER_OK)
        status = sum_heads(&c.keys, &c, k, error);
    if (status == INFER_OK)
        status = measure_coupling(out, &c, error);
    infer_arena_release(&c.memory);
    return status;
}

static bool is_candidate(const sublayer *s) {
    return s->kind == SUBLAYER_ATTENTION && !s->is_dropped;
}

infer_status infer_drop_by_gate_norm(sublayer_list *list, const staged_model *model, int32_t count,
                                     const convert_options *options, infer_error *error) {
    if (count >= infer_drop_count_attention(list))
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "--drop-attention %d: the model has %d attention sublayers, and one must stay", count,
                    infer_drop_count_attention(list));
    TRY(infer_algebra_start(error));
    double scores[MAX_LAYERS] = {0};
    for (size_t i = 0; i < list->n_items; i++) {
        if (is_candidate(&list->items[i]))
            TRY(score_sublayer(&scores[list->items[i].layer], model, &list->items[i], error));
        if (options->progress)
            options->progress(options->user, (float)(i + 1) / (float)list->n_items);
    }
    while (count-- > 0) {
        size_t best = list->n_items;
        for (size_t i = 0; i < list->n_items; i++)
            if (is_candidate(&list->items[i]) &&
                (best == list->n_items || scores[list->items[i].layer] <= scores[list->items[best].layer]))
                best = i;
        sublayer *s = &list->items[best];
        s->is_dropped = true;
        infer_convert_inform(options, "dropping attn.%d, whose Gate-Norm is %.6g", s->layer,
                             scores[s->layer]);
    }
    return INFER_OK;
}
