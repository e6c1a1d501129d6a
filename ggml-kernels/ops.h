/* What a backend computes: the ops, their weights and the shapes of their caches. */
#ifndef INFER_OPS_H
#define INFER_OPS_H

#include "formats/formats.h"

/* Rows of a tensor in the file's layout: runs of `run_rows` consecutive rows, one every `period_rows`. The
 * rows of all matrices are numbered through. */
typedef struct tensor_rows {
    const type_info *type;
    const uint8_t *data;
    int32_t n_cols;
    int32_t n_rows; /* of one matrix */
    int32_t n_matrices;
    int32_t run_rows, period_rows;
} tensor_rows;

static inline const uint8_t *tensor_row(const tensor_rows *t, size_t row) {
    size_t stored_row = row / (size_t)t->run_rows * (size_t)t->period_rows + row % (size_t)t->run_rows;
    return t->data + stored_row * type_row_bytes(t->type, (size_t)t->n_cols);
}

typedef enum activation {
    ACTIVATION_NONE,
    ACTIVATION_SILU,
    ACTIVATION_GELU,     /* the tanh form */
    ACTIVATION_GELU_ERF, /* the exact form */
    ACTIVATION_SIGMOID,
    ACTIVATION_TANH,
    ACTIVATION_RELU_SQUARED,
    /* gpt-oss's gate and its partner: */
    ACTIVATION_CAPPED_SWISH,    /* g * sigmoid(SWISH_SLOPE * g), with g = min(x, GLU_LIMIT) */
    ACTIVATION_CLAMPED_PLUS_ONE /* 1 + x, with x clamped to ±GLU_LIMIT */
} activation;

#define SWISH_SLOPE 1.702f
#define GLU_LIMIT   7.0f

typedef enum rope_pairing {
    ROPE_ADJACENT, /* (2i, 2i + 1) */
    ROPE_HALVES    /* (i, i + n_pairs) */
} rope_pairing;

typedef enum cache_kind {
    CACHE_NONE,
    CACHE_FULL,     /* keys and values of every position */
    CACHE_WINDOW,   /* those at a distance below `window` */
    CACHE_RECURRENT /* a matrix [key_size, value_size] per head, and a convolution's last inputs */
} cache_kind;

/* How keys or values are kept; see cache_rows.h. */
typedef enum row_type {
    ROW_F16,
    ROW_Q8,
    ROW_Q4
} row_type;

/* What one layer remembers of a sequence. */
typedef struct cache_spec {
    cache_kind kind;
    int32_t n_heads; /* KV heads, or value heads of a recurrent layer */
    int32_t key_size, value_size;
    int32_t window;
    int32_t conv_channels, conv_taps;
    /* A value is the last value_size numbers of its key, which RoPE does not turn, and is not stored again.
     */
    bool is_latent;
    /* Of a full cache: a row sees the later rows of its segment too, so a sequence must come in one step. */
    bool is_mutual;

    /* An engine's choices, which a model leaves 0. */
    bool is_lent; /* other layers read it with their own queries, so no page_choice stands */
    row_type key_type, value_type;
    const float *key_basis; /* for quantized keys: [n_heads][2][key_size] in the backend's memory, or NULL */
    int32_t group_size;     /* query heads for each KV head */
    int32_t n_watched;      /* the rows that page_list.queries holds */
    float sparsity;         /* the share of pages that a page_choice skips. Above 0, pages have sketches. */
    int32_t max_pages;      /* of a list, with sparsity */
} cache_spec;

typedef enum weight_use {
    WEIGHT_FLOATS, /* gains, biases and the like, read as an array of floats */
    WEIGHT_TABLE,  /* only its rows are looked up */
    WEIGHT_MATRIX  /* multiplied, and perhaps looked up too */
} weight_use;

/* What a product can often leave unread, so that a backend may pack the matrix to suit. No result depends on
 * it. Such a weight is a single matrix, and is never looked up. */
typedef enum weight_skips {
    SKIPS_NOTHING,
    SKIPS_ROWS,   /* of quiet neurons: it is the partner of a gate that has a neuron_mask */
    SKIPS_COLUMNS /* that meet zeros: its input comes from such a mask */
} weight_skips;

typedef struct op_weight {
    tensor_rows rows;
    weight_use use;
    weight_skips skips;
    void *packed; /* the backend's copy; if NULL, it works from `rows` */
} op_weight;

/* Normalizes each run of gain->rows.n_rows values. Without a gain there is no norm. */
typedef struct norm_step {
    const op_weight *gain, *bias;
    float epsilon;
    bool subtracts_mean;
} norm_step;

/* Turns the first 2 * n_pairs values of each head. Without pairs there is no rotation. */
typedef struct rope_step {
    rope_pairing pairing;
    int32_t head_size, n_pairs;
} rope_step;

/* A matrix may store its columns in another order, and scaled. Its map is WEIGHT_FLOATS of two rows as long
 * as its own: stored column c meets x[sources[c]] * factors[c], before any rotation. The sources are a
 * permutation, and floats hold them exactly. */
typedef struct column_map {
    const float *sources, *factors;
} column_map;

enum {
    COLUMN_MAP_ROWS = 2
};

/* In the backend's memory. Zeroed for NULL. */
static inline column_map packed_column_map(const op_weight *map) {
    column_map rows = {NULL, NULL};
    if (map) {
        rows.sources = (const float *)map->packed;
        rows.factors = rows.sources + map->rows.n_cols;
    }
    return rows;
}

/* W4A4 rounds rotated activations in groups of 128 columns, or 64 at a row's end, with a float scale each.
 * Those of the leading columns keep 8 bits, and a map puts the outliers there. In the other groups the scale
 * is -1/8 of the value of largest magnitude, sign included, and the codes are clamped to -8..7. */
enum {
    W4A4_GROUP_COLUMNS = 128
};

static inline int32_t w4a4_wide_columns(int32_t n_cols) {
    return n_cols / 4 / W4A4_GROUP_COLUMNS * W4A4_GROUP_COLUMNS;
}

/* function(map(x) · matrixᵀ * scale + bias) */
typedef struct product_step {
    const op_weight *matrix, *bias; /* the bias is [n_matrices][n_rows] */
    activation function;
    const op_weight *scales; /* one for each of the weight's matrices; NULL stands for 1 */
    /* NULL, or one column_map for all of the weight's matrices. Equal maps of a graph are one weight, so
     * products can share a prepared input if these pointers are equal. */
    const op_weight *map;
} product_step;

/* Makes the quiet neurons of an MLP exactly zero, in the rows that a step marks as sparse. A neuron is an
 * output of a linear's first product, after its function. It is quiet if its magnitude is below `threshold`.
 * Without a threshold, each MASK_GROUP consecutive neurons have count_quiet: those of least magnitude, and
 * the later ones on ties. A NaN is the loudest. */
typedef struct neuron_mask {
    float share; /* 0: there is no mask */
    float threshold;
} neuron_mask;

enum {
    MASK_GROUP = 128
};

static inline int32_t count_quiet(float share, int32_t n_neurons) {
    return ((int32_t)(2 * share * (float)n_neurons) + 1) / 2; /* the nearest, and halves go up */
}

/* How a token chooses its experts. Each has a score: the softmax of the router's logits, or the sigmoid of
 * its own. The n_used highest of score + bias win, and the lower index on a tie. Their scores are their
 * shares. */
typedef struct routing_step {
    int32_t n_used;
    bool renormalizes; /* the shares are scaled to sum to 1 */
    bool is_sigmoid;
    float factor;          /* then multiplies them; 0 stands for 1 */
    const op_weight *bias; /* NULL, or one for each expert */
    /* With groups, of consecutive experts, only those of the n_groups_used best can win. A group is worth the
     * sum of its n_voters highest score + bias, which is 1 or 2. */
    int32_t n_groups, n_groups_used, n_voters;
} routing_step;

/* From the product of a query and a key to a logit of the softmax. */
typedef struct score_step {
    float scale;
    float cap; /* above 0, the scaled product s becomes cap * tanh(s / cap) */
    /* With a period, the scale is multiplied by 1 + growth * ln(1 + floor(the query's position / period)). */
    float growth;
    int32_t growth_period;
    const op_weight *sinks; /* NULL, or a further logit for each query head, whose value is zero */
} score_step;

typedef enum table_index {
    BY_TOKEN,
    BY_POSITION,
    BY_TOKEN_TYPE
} table_index;

/* Values are named by id, and 0 is none. In the comments, in0 is inputs[0] and out is outputs[0]. */
typedef enum op_kind {
    OP_EMBED,       /* out = the table's row for each token, position or token type */
    OP_ROPE_ANGLES, /* out = the cosines of position * frequencies, then the sines, all times magnitude */
    OP_SELECT,      /* out = the rows of in0 whose logits are wanted */
    OP_NORM,
    OP_ROPE, /* in1 holds the angles */
    OP_ADD,
    OP_MUL,
    OP_SCALE,
    OP_ACTIVATE,
    /* out[c] = the sources[c]th value of in0 followed by in1, if there is one. It cuts, joins and repeats. */
    OP_GATHER,
    /* outputs[i] = products[i](norm(in0)). If gated, out = products[0] * products[1] instead. With a single
     * output, in1 is added to it. */
    OP_LINEAR,
    /* Each head of out = by_head's matrix of that number, with its scale, times that head of in0. */
    OP_LINEAR_BY_HEAD,
    /* out = in1 + the sum over chosen experts of share * down(gate(in0) * up(in0)); in2 is the router. */
    OP_EXPERTS,
    /* in0, in1, in2 = queries, keys, values; in3 = angles. Queries and keys are normalized, then turned.
     * A latent cache takes no values. Without keys too, the op stores nothing and reads the cache of an
     * earlier layer, the lender, which already holds the step's rows. Only then may it run on the selected
     * rows. */
    OP_ATTENTION,
    OP_CONVOLVE, /* out = function(each channel of in0 under its own taps, which run from old to new) */
    /* in0, in1, in2 = qkv, alpha, beta. Value head h uses query and key head h % n_key_heads, both scaled to
     * unit length. For each token, with S the head's state:
     *     S *= exp(decay_rate * softplus(alpha + alpha_bias))
     *     S += k (sigmoid(beta) * (v - Sᵀk))ᵀ
     *     out = Sᵀq / sqrt(key_size) */
    OP_DELTA_SCAN
} op_kind;

enum {
    MAX_OP_VALUES = 4,
    MAX_EXPERTS = 4096
};

typedef struct op {
    op_kind kind;
    int32_t layer;
    bool on_selected_rows; /* it runs on the rows whose logits are wanted, not on all */
    int32_t inputs[MAX_OP_VALUES], outputs[MAX_OP_VALUES];
    union {
        struct {
            const op_weight *table;
            table_index index;
        } embed;
        struct {
            const op_weight *frequencies;
            float magnitude;
        } angles;
        norm_step norm;
        rope_step rope;
        float factor;
        activation function;
        const op_weight *sources; /* WEIGHT_FLOATS, which hold them exactly */
        struct {
            norm_step norm;
            product_step products[MAX_OP_VALUES];
            int32_t n_products;
            bool is_gated;
            neuron_mask mask; /* only with a single output, and no in1 */
        } linear;
        product_step by_head; /* without a bias or a function */
        struct {
            product_step gate, up, down; /* down has no function */
            routing_step routing;
        } experts;
        struct {
            norm_step query_norm, key_norm;
            rope_step rope;
            score_step scores;
            int32_t lender;
        } attention;
        struct {
            const op_weight *taps;
            activation function;
        } convolution;
        struct {
            const op_weight *alpha_bias, *decay_rate;
            int32_t n_key_heads;
            float epsilon;
        } scan;
    };
} op;

static inline bool borrows_cache(const op *node) {
    return node->kind == OP_ATTENTION && !node->inputs[1];
}

/* The layer whose cache an op uses. */
static inline int32_t cache_layer(const op *node) {
    return borrows_cache(node) ? node->attention.lender : node->layer;
}

static inline bool uses_cache(const op *node) {
    return node->kind == OP_ATTENTION || node->kind == OP_CONVOLVE || node->kind == OP_DELTA_SCAN;
}

static inline bool has_mask(const op *node) {
    return node->kind == OP_LINEAR && node->linear.mask.share > 0;
}

#endif
