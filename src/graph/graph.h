/* The ops from which a model builds its forward pass, once, at load.
 *
 * A value is a matrix of floats with one row per token of a step. Ops check their shapes. After the first
 * fault the graph keeps that error and every op returns NO_VALUE, so a model needs no checks of its own. */
#ifndef INFER_GRAPH_H
#define INFER_GRAPH_H

#include "base/error.h"
#include "ops.h"

enum {
    MAX_HEAD_SIZE = 4096,
    MAX_CONV_TAPS = 64
};

typedef struct graph graph;

typedef struct value {
    int32_t id;
    int32_t width;
} value;

#define NO_VALUE ((value){0, 0})

/* A tensor of the model's file, or some of its rows. A vector counts as rows of one column. The name and the
 * data must outlive the graph. A zeroed weight is an absent one. */
typedef struct weight {
    const char *name;
    tensor_rows rows;
    /* Only products apply these, and each may be zeroed. */
    tensor_rows scales; /* a vector with a factor for each matrix */
    tensor_rows map;    /* a column_map in F32, whose values the caller has checked */
} weight;

#define NO_WEIGHT ((weight){0})

static inline bool weight_present(weight w) {
    return w.rows.data != NULL;
}

/* A whole tensor: `n_matrices` (experts, else 1) of `n_rows` rows of `n_cols` weights. */
weight infer_weight_whole(const char *name, const type_info *type, const void *data, int32_t n_cols,
                          int32_t n_rows, int32_t n_matrices);

/* Of every `period` rows of a whole tensor, the `count` rows from `first` on. This splits fused tensors at no
 * cost: with the period of a matrix it takes Q, K or V, and with that of a head, a query or its gate. An
 * absent weight stays absent. */
weight infer_weight_slice(graph *g, weight whole, int32_t first, int32_t count, int32_t period);

/* A vector of `length` ones, as the gain of a norm that has learned none. */
weight infer_weight_ones(graph *g, int32_t length);

/* `caches` is [n_layers], and is copied. */
infer_status infer_graph_create(graph **out, const cache_spec *caches, int32_t n_layers,
                                const infer_allocator *allocator, infer_error *error);
void infer_graph_free(graph *g);

/* The ops that follow belong to this layer and use its cache. */
void infer_graph_begin_layer(graph *g, int32_t layer);

/* Names the result, which is most often logits, and optimizes the graph; or returns the first fault. */
infer_status infer_graph_finish(graph *g, value logits, infer_error *error);

/* The table's row for each token, or for its position or type. Positions limit the context to the table's
 * rows. */
value infer_op_embed(graph *g, weight table, table_index index);

/* Each run of x that is as long as `gain` is normalized alone, so a short gain gives a norm per head. */
value infer_op_rms_norm(graph *g, value x, weight gain, float epsilon);
value infer_op_layer_norm(graph *g, value x, weight gain, weight bias, float epsilon);

/* x · matrixᵀ + bias. Any bias may be absent. */
value infer_op_linear(graph *g, value x, weight matrix, weight bias);

/* Each head of x meets a matrix of its own. */
value infer_op_linear_by_head(graph *g, value x, weight matrices);

/* The `count` values of x from `first` on. */
value infer_op_slice(graph *g, value x, int32_t first, int32_t count);

/* x, `n_times` over. */
value infer_op_repeat(graph *g, value x, int32_t n_times);

/* For each of `n_heads`, that head of `a` and then that of `b`. */
value infer_op_join_heads(graph *g, value a, value b, int32_t n_heads);

value infer_op_add(graph *g, value a, value b);
value infer_op_mul(graph *g, value a, value b);
value infer_op_scale(graph *g, value x, float factor);
value infer_op_activate(graph *g, value x, activation function);

typedef struct rope_spec {
    rope_pairing pairing;
    int32_t head_size;
    int32_t n_pairs;          /* the first 2 * n_pairs values of each head turn; the rest pass */
    const float *frequencies; /* [n_pairs] radians per position, with all scaling applied; copied */
    float magnitude;          /* multiplies sine and cosine */
} rope_spec;

value infer_op_rope(graph *g, value x, const rope_spec *rope);

typedef struct attention_spec {
    value q, k, v;     /* A latent cache takes no v. With no k either, the lender's cache is read. */
    int32_t lender;    /* an earlier layer */
    score_step scores; /* but for the sinks */
    weight sinks;
} attention_spec;

/* Appends k and v to the layer's cache and attends over it. Head sizes, the window and causality are the
 * cache's, and each KV head serves a run of consecutive query heads. */
value infer_op_attention(graph *g, const attention_spec *attention);

typedef struct expert_matrices {
    weight matrices, biases; /* a matrix for each expert, and perhaps a row of biases */
    activation function;
} expert_matrices;

typedef struct experts_spec {
    expert_matrices gate, up, down;
    routing_step routing; /* but for the bias */
    weight routing_bias;
} experts_spec;

/* The sum, over the experts e that the router's logits choose, of share[e] * down[e](gate[e](x) * up[e](x)).
 */
value infer_op_experts(graph *g, value x, value router, const experts_spec *experts);

/* A causal convolution of each channel, with its history in the layer's recurrent cache. `taps` has a row
 * per channel, oldest tap first. */
value infer_op_convolve(graph *g, value x, weight taps);

typedef struct delta_scan_spec {
    value qkv;         /* all query heads, all key heads, all value heads */
    value alpha, beta; /* one per value head, before softplus and sigmoid */
    weight alpha_bias;
    weight decay_rate; /* negative */
    int32_t n_key_heads;
    float epsilon; /* of the L2 norm of queries and keys */
} delta_scan_spec;

/* The gated delta rule over the layer's recurrent cache; see OP_DELTA_SCAN. */
value infer_op_delta_scan(graph *g, const delta_scan_spec *scan);

#endif
