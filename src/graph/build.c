/* The ops of graph.h. Every shape is checked here, so that kernels can trust their arguments. */
#include "graph/compiled.h"

#include <string.h>

enum {
    MAX_WIDTH = 1 << 24
};

static bool is_sound(const graph *g) {
    return g->error.status == INFER_OK;
}

/* Keeps the first fault only. True if there has been none. */
#define REQUIRE(g, condition, ...)                                                                           \
    (is_sound(g) && ((condition) || (infer_error_set(&(g)->error, INFER_ERROR_FORMAT, __VA_ARGS__), false)))

static bool is_width(graph *g, int64_t width) {
    return REQUIRE(g, width > 0 && width <= MAX_WIDTH, "layer %d: a width of %lld is out of range", g->layer,
                   (long long)width);
}

static value emit(graph *g, op node, int64_t width) {
    if (!is_width(g, width))
        return NO_VALUE;
    node.layer = g->layer;
    node.outputs[0] = infer_graph_new_value(g, (int32_t)width);
    if (!is_sound(g) || !infer_graph_insert(g, g->n_ops, &node))
        return NO_VALUE;
    return (value){node.outputs[0], (int32_t)width};
}

/* ---- Weights ---- */

weight infer_weight_whole(const char *name, const type_info *type, const void *data, int32_t n_cols,
                          int32_t n_rows, int32_t n_matrices) {
    return (weight){name, {type, data, n_cols, n_rows, n_matrices, n_rows, n_rows}};
}

weight infer_weight_slice(graph *g, weight whole, int32_t first, int32_t count, int32_t period) {
    tensor_rows *rows = &whole.rows;
    if (!weight_present(whole) ||
        !REQUIRE(g,
                 first >= 0 && count > 0 && period >= count && first <= period - count &&
                     rows->n_rows % period == 0 && rows->run_rows == rows->period_rows,
                 "%s: cannot take %d of every %d rows from its %d", whole.name, count, period, rows->n_rows))
        return NO_WEIGHT;
    rows->data = tensor_row(rows, (size_t)first);
    rows->n_rows = rows->n_rows / period * count;
    rows->run_rows = count;
    rows->period_rows = period;
    return whole;
}

/* A vector of the graph's own, for the caller to fill. NULL after a fault. */
static float *new_vector(weight *out, graph *g, const char *name, int64_t length) {
    *out = NO_WEIGHT;
    if (!is_width(g, length))
        return NULL;
    float *values = infer_arena_alloc(&g->arena, (size_t)length, sizeof *values);
    if (values)
        *out = infer_weight_whole(name, infer_type_info(TYPE_F32), values, 1, (int32_t)length, 1);
    else
        (void)FAIL_MEMORY(&g->error, "the graph");
    return values;
}

weight infer_weight_ones(graph *g, int32_t length) {
    weight ones;
    float *values = new_vector(&ones, g, "ones", length);
    for (int32_t i = 0; values && i < length; i++)
        values[i] = 1;
    return ones;
}

/* Registers a weight of the given shape. One that is used twice, as a tied embedding is, is held once. */
static const op_weight *use_weight(graph *g, weight w, weight_use use, int32_t n_cols, int32_t n_rows,
                                   int32_t n_matrices) {
    const tensor_rows *rows = &w.rows;
    if (!REQUIRE(g, weight_present(w), "layer %d: a tensor is missing", g->layer) ||
        !REQUIRE(g,
                 rows->n_cols == n_cols && rows->n_rows == n_rows && rows->n_matrices == n_matrices &&
                     n_cols > 0 && n_rows > 0 && n_matrices > 0,
                 "%s: expected [%d, %d, %d], found [%d, %d, %d]", w.name, n_cols, n_rows, n_matrices,
                 rows->n_cols, rows->n_rows, rows->n_matrices) ||
        !REQUIRE(g, rows->type->is_supported && n_cols % rows->type->block_size == 0,
                 "%s: this tensor cannot be of type %s", w.name, rows->type->name))
        return NULL;

    for (size_t i = 0; i < g->n_weights; i++) {
        op_weight *known = g->weights[i];
        if (same_rows(&known->rows, rows) && (known->use == WEIGHT_FLOATS) == (use == WEIGHT_FLOATS)) {
            known->use = use == WEIGHT_MATRIX ? use : known->use;
            return known;
        }
    }
    op_weight *added = infer_arena_alloc(&g->arena, 1, sizeof *added);
    if (!added || !infer_reserve(g->arena.allocator, &g->weights, &g->weights_capacity, g->n_weights + 1,
                                 sizeof(op_weight *))) {
        (void)FAIL_MEMORY(&g->error, "the graph");
        return NULL;
    }
    *added = (op_weight){.rows = *rows, .use = use};
    return g->weights[g->n_weights++] = added;
}

static const op_weight *use_vector(graph *g, weight w, int32_t length) {
    return use_weight(g, w, WEIGHT_FLOATS, 1, length, 1);
}

static const op_weight *use_bias(graph *g, weight w, int32_t length) {
    return weight_present(w) ? use_vector(g, w, length) : NULL;
}

/* A file repeats a map for each matrix that reads one input. Backends know equal maps by their address. */
static const op_weight *use_map(graph *g, weight map, int32_t n_cols) {
    const size_t n_bytes = COLUMN_MAP_ROWS * (size_t)n_cols * sizeof(float);
    for (size_t i = 0; i < g->n_weights && map.rows.n_cols == n_cols; i++) {
        const tensor_rows *known = &g->weights[i]->rows;
        tensor_rows moved = map.rows;
        moved.data = known->data;
        if (same_rows(known, &moved) && memcmp(known->data, map.rows.data, n_bytes) == 0) {
            map.rows = moved;
            break;
        }
    }
    return use_weight(g, map, WEIGHT_FLOATS, n_cols, COLUMN_MAP_ROWS, 1);
}

static product_step use_product(graph *g, weight w, int32_t n_cols, int32_t n_rows, int32_t n_matrices) {
    product_step step = {use_weight(g, w, WEIGHT_MATRIX, n_cols, n_rows, n_matrices)};
    if (w.scales.data)
        step.scales = use_vector(g, (weight){w.name, w.scales}, n_matrices);
    if (w.map.data)
        step.map = use_map(g, (weight){w.name, w.map}, n_cols);
    return step;
}

/* ---- Ops on each row alone ---- */

value infer_op_embed(graph *g, weight table, table_index index) {
    const op_weight *rows = use_weight(g, table, WEIGHT_TABLE, table.rows.n_cols, table.rows.n_rows, 1);
    return emit(g, (op){OP_EMBED, .embed = {rows, index}}, table.rows.n_cols);
}

static value norm(graph *g, value x, weight gain, weight bias, float epsilon, bool subtracts_mean) {
    int32_t length = gain.rows.n_rows;
    norm_step step = {use_vector(g, gain, length), use_bias(g, bias, length), epsilon, subtracts_mean};
    if (!REQUIRE(g, x.width % length == 0, "%s: its length %d does not divide %d", gain.name, length,
                 x.width))
        return NO_VALUE;
    return emit(g, (op){OP_NORM, .inputs = {x.id}, .norm = step}, x.width);
}

value infer_op_rms_norm(graph *g, value x, weight gain, float epsilon) {
    return norm(g, x, gain, NO_WEIGHT, epsilon, false);
}

value infer_op_layer_norm(graph *g, value x, weight gain, weight bias, float epsilon) {
    return norm(g, x, gain, bias, epsilon, true);
}

value infer_op_linear(graph *g, value x, weight matrix, weight bias) {
    int32_t width = matrix.rows.n_rows;
    product_step product = use_product(g, matrix, x.width, width, 1);
    product.bias = use_bias(g, bias, width);
    return emit(g, (op){OP_LINEAR, .inputs = {x.id}, .linear = {.products = {product}, .n_products = 1}},
                width);
}

value infer_op_linear_by_head(graph *g, value x, weight matrices) {
    const int32_t n_heads = matrices.rows.n_matrices, n_rows = matrices.rows.n_rows;
    if (!REQUIRE(g, n_heads > 0 && x.width % n_heads == 0, "layer %d: cannot divide %d values among %d heads",
                 g->layer, x.width, n_heads))
        return NO_VALUE;
    const product_step product = use_product(g, matrices, x.width / n_heads, n_rows, n_heads);
    return emit(g, (op){OP_LINEAR_BY_HEAD, .inputs = {x.id}, .by_head = product}, (int64_t)n_heads * n_rows);
}

static value gather(graph *g, value a, value b, weight sources) {
    const int32_t width = sources.rows.n_rows;
    return emit(g, (op){OP_GATHER, .inputs = {a.id, b.id}, .sources = use_vector(g, sources, width)}, width);
}

value infer_op_slice(graph *g, value x, int32_t first, int32_t count) {
    if (!REQUIRE(g, first >= 0 && count > 0 && first <= x.width - count,
                 "layer %d: cannot take %d of %d values from value %d on", g->layer, count, x.width, first))
        return NO_VALUE;
    weight list;
    float *sources = new_vector(&list, g, "slice", count);
    for (int32_t i = 0; sources && i < count; i++)
        sources[i] = (float)(first + i);
    return gather(g, x, NO_VALUE, list);
}

value infer_op_repeat(graph *g, value x, int32_t n_times) {
    weight list;
    float *sources = new_vector(&list, g, "repeat", (int64_t)x.width * n_times);
    for (int32_t i = 0; sources && i < list.rows.n_rows; i++)
        sources[i] = (float)(i % x.width);
    return gather(g, x, NO_VALUE, list);
}

value infer_op_join_heads(graph *g, value a, value b, int32_t n_heads) {
    if (!REQUIRE(g, n_heads > 0 && a.width % n_heads == 0 && b.width % n_heads == 0,
                 "layer %d: cannot join widths %d and %d in %d heads", g->layer, a.width, b.width, n_heads))
        return NO_VALUE;
    const int32_t a_size = a.width / n_heads, b_size = b.width / n_heads;
    weight list;
    float *sources = new_vector(&list, g, "join", (int64_t)a.width + b.width);
    for (int32_t head = 0; sources && head < n_heads; head++) {
        for (int32_t i = 0; i < a_size; i++)
            *sources++ = (float)(head * a_size + i);
        for (int32_t i = 0; i < b_size; i++)
            *sources++ = (float)(a.width + head * b_size + i);
    }
    return gather(g, a, b, list);
}

static value binary(graph *g, op_kind kind, value a, value b) {
    if (!REQUIRE(g, a.width == b.width, "layer %d: cannot combine widths %d and %d", g->layer, a.width,
                 b.width))
        return NO_VALUE;
    return emit(g, (op){kind, .inputs = {a.id, b.id}}, a.width);
}

value infer_op_add(graph *g, value a, value b) {
    return binary(g, OP_ADD, a, b);
}

value infer_op_mul(graph *g, value a, value b) {
    return binary(g, OP_MUL, a, b);
}

value infer_op_scale(graph *g, value x, float factor) {
    return emit(g, (op){OP_SCALE, .inputs = {x.id}, .factor = factor}, x.width);
}

value infer_op_activate(graph *g, value x, activation function) {
    return emit(g, (op){OP_ACTIVATE, .inputs = {x.id}, .function = function}, x.width);
}

/* Layers that turn alike share one table of angles, which a step then computes once. */
static int32_t rope_angles(graph *g, const rope_spec *rope) {
    size_t n_bytes = (size_t)rope->n_pairs * sizeof(float);
    for (const op *node = g->ops; node < g->ops + g->n_ops; node++)
        if (node->kind == OP_ROPE_ANGLES && node->angles.magnitude == rope->magnitude &&
            node->angles.frequencies->rows.n_rows == rope->n_pairs &&
            memcmp(node->angles.frequencies->rows.data, rope->frequencies, n_bytes) == 0)
            return node->outputs[0];

    weight frequencies;
    float *copy = new_vector(&frequencies, g, "RoPE", rope->n_pairs);
    if (!copy)
        return 0;
    memcpy(copy, rope->frequencies, n_bytes);
    op node = {OP_ROPE_ANGLES, .angles = {use_vector(g, frequencies, rope->n_pairs), rope->magnitude}};
    return emit(g, node, 2 * (int64_t)rope->n_pairs).id;
}

value infer_op_rope(graph *g, value x, const rope_spec *rope) {
    if (!REQUIRE(
            g, rope->n_pairs > 0 && rope->n_pairs <= rope->head_size / 2 && x.width % rope->head_size == 0,
            "layer %d: RoPE cannot turn %d pairs in heads of %d", g->layer, rope->n_pairs, rope->head_size))
        return NO_VALUE;
    rope_step step = {rope->pairing, rope->head_size, rope->n_pairs};
    return emit(g, (op){OP_ROPE, .inputs = {x.id, rope_angles(g, rope)}, .rope = step}, x.width);
}

static product_step use_experts(graph *g, const expert_matrices *e, int32_t n_cols, int32_t n_rows,
                                int32_t n_experts) {
    product_step step = use_product(g, e->matrices, n_cols, n_rows, n_experts);
    if (weight_present(e->biases))
        step.bias = use_weight(g, e->biases, WEIGHT_FLOATS, n_rows, n_experts, 1);
    step.function = e->function;
    return step;
}

static bool has_sound_groups(const routing_step *r, int32_t n_experts) {
    if (r->n_groups <= 0)
        return r->n_groups == 0;
    const int32_t size = n_experts / r->n_groups;
    return n_experts % r->n_groups == 0 && r->n_groups_used > 0 && r->n_groups_used <= r->n_groups &&
           r->n_groups_used * size >= r->n_used && (r->n_voters == 1 || r->n_voters == 2) &&
           r->n_voters <= size;
}

value infer_op_experts(graph *g, value x, value router, const experts_spec *experts) {
    const int32_t n_experts = router.width, hidden = experts->gate.matrices.rows.n_rows;
    routing_step routing = experts->routing;
    if (!REQUIRE(g, routing.n_used > 0 && routing.n_used <= n_experts && n_experts <= MAX_EXPERTS,
                 "layer %d: cannot use %d of %d experts", g->layer, routing.n_used, n_experts) ||
        !REQUIRE(g, has_sound_groups(&routing, n_experts),
                 "layer %d: cannot choose %d of %d experts from %d of %d groups", g->layer, routing.n_used,
                 n_experts, routing.n_groups_used, routing.n_groups) ||
        !REQUIRE(g, hidden <= MAX_WIDTH, "layer %d: experts of width %d are too wide", g->layer, hidden))
        return NO_VALUE;
    routing.bias = use_bias(g, experts->routing_bias, n_experts);
    op node = {OP_EXPERTS, .inputs = {x.id, 0, router.id}, .experts.routing = routing};
    node.experts.gate = use_experts(g, &experts->gate, x.width, hidden, n_experts);
    node.experts.up = use_experts(g, &experts->up, x.width, hidden, n_experts);
    node.experts.down = use_experts(g, &experts->down, hidden, x.width, n_experts);
    return emit(g, node, x.width);
}

/* ---- Ops with a cache ---- */

/* A layer's cache, or NULL after a fault. */
static const cache_spec *use_cache(graph *g, int32_t layer, bool is_recurrent) {
    if (!REQUIRE(g, layer >= 0 && layer < g->n_layers, "there is no layer %d", layer))
        return NULL;
    const cache_spec *cache = &g->caches[layer];
    bool is_attention =
        cache->kind == CACHE_FULL || (cache->kind == CACHE_WINDOW && cache->window > 0 && !cache->is_mutual);
    if (!REQUIRE(g, is_recurrent ? cache->kind == CACHE_RECURRENT : is_attention,
                 "layer %d: its cache is of the wrong kind", layer) ||
        !REQUIRE(g,
                 cache->n_heads > 0 && cache->key_size > 0 && cache->key_size <= MAX_HEAD_SIZE &&
                     cache->value_size > 0 &&
                     cache->value_size <= (cache->is_latent ? cache->key_size : MAX_HEAD_SIZE),
                 "layer %d: %d heads of sizes %d and %d are out of range", layer, cache->n_heads,
                 cache->key_size, cache->value_size))
        return NULL;
    return cache;
}

/* The lender must have filled its cache by now, for queries in the same groups. */
static bool lends_to(const graph *g, int32_t lender, value q) {
    for (const op *node = g->ops; node < g->ops + g->n_ops; node++)
        if (node->kind == OP_ATTENTION && node->layer == lender && !borrows_cache(node))
            return g->widths[node->inputs[0]] == q.width;
    return false;
}

value infer_op_attention(graph *g, const attention_spec *attention) {
    const value q = attention->q, k = attention->k, v = attention->v;
    const cache_spec *cache = use_cache(g, k.id ? g->layer : attention->lender, false);
    if (!cache)
        return NO_VALUE;
    const int64_t keys_width = (int64_t)cache->n_heads * cache->key_size;
    const int64_t values_width = (int64_t)cache->n_heads * cache->value_size;
    if (!REQUIRE(g, k.id || lends_to(g, attention->lender, q),
                 "layer %d: its queries do not fit the cache of layer %d", g->layer, attention->lender) ||
        !REQUIRE(g,
                 k.width == (k.id ? keys_width : 0) &&
                     v.width == (k.id && !cache->is_latent ? values_width : 0) && q.width % keys_width == 0,
                 "layer %d: Q, K and V of widths %d, %d and %d do not fit %d KV heads", g->layer, q.width,
                 k.width, v.width, cache->n_heads))
        return NO_VALUE;
    op node = {OP_ATTENTION, .inputs = {q.id, k.id, v.id},
               .attention = {.scores = attention->scores, .lender = attention->lender}};
    node.attention.scores.sinks = use_bias(g, attention->sinks, q.width / cache->key_size);
    return emit(g, node, q.width / keys_width * values_width);
}

value infer_op_convolve(graph *g, value x, weight taps) {
    const cache_spec *cache = use_cache(g, g->layer, true);
    if (!cache || !REQUIRE(g, x.width == cache->conv_channels && cache->conv_taps <= MAX_CONV_TAPS,
                           "layer %d: cannot convolve %d channels of %d with %d taps", g->layer, x.width,
                           cache->conv_channels, cache->conv_taps))
        return NO_VALUE;
    const op_weight *weights = use_weight(g, taps, WEIGHT_FLOATS, cache->conv_taps, x.width, 1);
    return emit(g, (op){OP_CONVOLVE, .inputs = {x.id}, .convolution.taps = weights}, x.width);
}

value infer_op_delta_scan(graph *g, const delta_scan_spec *scan) {
    const cache_spec *cache = use_cache(g, g->layer, true);
    if (!cache)
        return NO_VALUE;
    int64_t keys_width = (int64_t)scan->n_key_heads * cache->key_size;
    int64_t values_width = (int64_t)cache->n_heads * cache->value_size;
    if (!REQUIRE(g,
                 scan->n_key_heads > 0 && scan->qkv.width == 2 * keys_width + values_width &&
                     scan->alpha.width == cache->n_heads && scan->beta.width == cache->n_heads,
                 "layer %d: the inputs of the delta rule do not fit %d key heads and %d value heads",
                 g->layer, scan->n_key_heads, cache->n_heads))
        return NO_VALUE;
    op node = {OP_DELTA_SCAN, .inputs = {scan->qkv.id, scan->alpha.id, scan->beta.id},
               .scan = {.n_key_heads = scan->n_key_heads, .epsilon = scan->epsilon}};
    node.scan.alpha_bias = use_vector(g, scan->alpha_bias, cache->n_heads);
    node.scan.decay_rate = use_vector(g, scan->decay_rate, cache->n_heads);
    return emit(g, node, values_width);
}
