/* A product as kernels see it: matrices of one type and one map that read one input, and what becomes of
 * their sums. */
#ifndef INFER_CUDA_PRODUCTS_JOB_CUH
#define INFER_CUDA_PRODUCTS_JOB_CUH

#include "cuda/step.cuh"

namespace infer {

/* Every type is stored as whole panels of this many rows, each in one piece, matrix after matrix. */
constexpr int PANEL_ROWS = 16;

struct product {
    const uint8_t *panels;
    int32_t n_rows; /* of one matrix, and the width of `out` */
    activation function;
    const float *scales, *bias; /* as in product_step */
    float *out;
};

/* Consecutive tokens that go through the same matrix. */
struct token_group {
    int32_t matrix, first_token, n_tokens;
};

/* For a stack of matrices, with the tokens in order of matrix; zeroed otherwise. */
struct routing {
    /* For experts, an earlier kernel writes these. */
    const int32_t *input_rows; /* [n_tokens]; if NULL, token t reads row t */
    const int32_t *matrices;   /* [n_tokens] */
    const token_group *groups;
    const int32_t *n_groups;

    int32_t max_groups;
    int32_t group_tokens; /* at most; for experts, NARROW_GROUP or WIDE_GROUP */
    int32_t max_matrix_tokens;
    /* Heads need no lists, since each has max_matrix_tokens. Their input and output are [token][head]. */
    int32_t n_heads;
};

constexpr int NARROW_GROUP = 16, WIDE_GROUP = 64;

/* More tokens than this have hardly a quiet neuron in common. */
constexpr int MAX_SKIPPING_TOKENS = 8;

/* out = function(rotate(map(norm(input))) · matrixᵀ * scale + bias) * factors + residual, for each product.
 * If gated, the first is multiplied by the second instead, which has no `out`. */
struct product_job {
    const type_info *type; /* for the host only */
    const op *masked_op;   /* likewise; NULL unless the kernel itself is to apply its mask */
    size_t panel_bytes;
    const float *input;
    int32_t n_cols, n_tokens;
    row_norm norm;
    column_map map;     /* zeroed for none */
    bool is_rotated;    /* like a map, this is gone once arrange_input has done it */
    bool is_transposed; /* the only matrix; see transposed.cuh */
    product products[MAX_OP_VALUES];
    int32_t n_products;
    bool is_gated;
    /* Shaped like `out`, which `factors` may be. Either may be NULL, and heads have neither. */
    const float *factors, *residual;
    routing routes;
};

ANYWHERE int32_t count_panels(const product &p) {
    return divide_up(p.n_rows, PANEL_ROWS);
}

ANYWHERE int32_t count_panels(const product_job &job) {
    int32_t n_panels = 0;
    for (int i = 0; i < job.n_products; i++)
        n_panels += count_panels(job.products[i]);
    return n_panels;
}

struct panel_place {
    int32_t product, panel;
};

/* A job's panels are numbered product by product; but if it is gated, 2i and 2i + 1 are partners. */
DEVICE panel_place find_panel(const product_job &job, int32_t index) {
    if (job.is_gated)
        return {index & 1, index >> 1};
    int32_t i = 0;
    for (; i + 1 < job.n_products && index >= count_panels(job.products[i]); i++)
        index -= count_panels(job.products[i]);
    return {i, index};
}

DEVICE const uint8_t *panel_data(const product_job &job, panel_place place, int32_t matrix) {
    const product &p = job.products[place.product];
    return p.panels + (size_t)(matrix * count_panels(p) + place.panel) * job.panel_bytes;
}

/* ---- Tokens. What reads a routing's lists must have waited for them. ---- */

ANYWHERE bool is_routed(const product_job &job) {
    return job.routes.max_groups > 0;
}

DEVICE int32_t matrix_of(const product_job &job, int32_t token) {
    const routing &r = job.routes;
    return r.matrices ? r.matrices[token] : r.n_heads ? token / r.max_matrix_tokens : 0;
}

/* The token's row of the output. */
DEVICE int32_t place_of(const product_job &job, int32_t matrix, int32_t token) {
    const routing &r = job.routes;
    return r.n_heads ? (token - matrix * r.max_matrix_tokens) * r.n_heads + matrix : token;
}

DEVICE const float *input_of(const product_job &job, int32_t token) {
    const routing &r = job.routes;
    const int32_t row = r.input_rows ? r.input_rows[token]
                        : r.n_heads  ? place_of(job, matrix_of(job, token), token)
                                     : token;
    return job.input + (size_t)row * job.n_cols;
}

DEVICE int32_t count_groups(const routing &r) {
    return r.n_groups ? *r.n_groups : r.max_groups;
}

DEVICE token_group group_at(const routing &r, int32_t index) {
    if (r.groups)
        return r.groups[index];
    const int32_t head = index % r.n_heads, first = index / r.n_heads * r.group_tokens;
    return {head, head * r.max_matrix_tokens + first, smaller(r.group_tokens, r.max_matrix_tokens - first)};
}

/* ---- The two halves of an epilogue. A gate is applied between them. ---- */

DEVICE float finish_sum(const product &p, int32_t matrix, int32_t row, float sum) {
    if (p.scales)
        sum *= p.scales[matrix];
    return activate(p.bias ? sum + p.bias[matrix * p.n_rows + row] : sum, p.function);
}

/* No load moves above a store that might overlap it, so a kernel that has many results fetches several of
 * these before it stores the first. */
struct result_terms {
    float factor, addend;
};

DEVICE result_terms fetch_terms(const product_job &job, const product &p, int32_t token, int32_t row) {
    const size_t index = (size_t)token * p.n_rows + row;
    return {job.factors ? job.factors[index] : 1, job.residual ? job.residual[index] : -0.0f};
}

/* A quiet neuron is zero whatever its partner is. */
DEVICE float apply_factor(float result, float factor) {
    return factor == 0 ? 0 : result * factor;
}

DEVICE void store_result(const product &p, int32_t token, int32_t row, float result, result_terms terms) {
    p.out[(size_t)token * p.n_rows + row] = apply_factor(result, terms.factor) + terms.addend;
}

DEVICE void store_result(const product_job &job, const product &p, int32_t token, int32_t row, float result) {
    store_result(p, token, row, result, fetch_terms(job, p, token, row));
}

/* ---- Launching ---- */

/* Runs products of any types: `common` has all that does not come from `steps`. */
void run_products(step &s, product_job common, const product_step *steps, float *const *outputs,
                  int32_t n_products);

/* Whether a routed job loses little if each token reads its matrix anew. Each is then in its own place too.
 */
inline bool seldom_shares_matrices(const product_job &job) {
    return job.routes.max_matrix_tokens == 1 || (job.n_tokens <= NARROW_GROUP && !job.routes.n_heads);
}

bool share_a_job(const gpu &device, const product_step &a, const product_step &b);

inline bool skips_neurons(const gpu &device) {
    return (device.families & FAMILY_SKIPPING) && (device.families & FAMILY_MMA);
}

/* The families. All but the first take only what products/choose.cu gives them. */
void multiply_plainly(step &s, const product_job &job);
void multiply_by_blas(step &s, const product_job &job);      /* not routed */
void multiply_by_gemv(step &s, const product_job &job);      /* tiles; each token on its own */
void multiply_by_mma(step &s, const product_job &job);       /* tiles, transposed or not */
void multiply_by_wgmma(step &s, const product_job &job);     /* tiles, not routed */
void multiply_by_int8(step &s, const product_job &job);      /* tiles, not routed */
void multiply_w4a4_by_int8(step &s, const product_job &job); /* not routed; inputs have 4 bits in either */
void multiply_w4a4_by_int4(step &s, const product_job &job);

bool suits_int8(const product_job &job);
bool gemv_has_room(const gpu &device, const type_info &type, int32_t n_cols);

product_kernel describe_products(const gpu &device, const op_weight &matrix, const run_options &options);

} // namespace infer

#endif
