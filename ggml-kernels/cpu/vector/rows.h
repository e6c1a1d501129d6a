/* Kernels over one row of floats. */
#include "cpu/vector/math.h"
#include "formats/half.h"

static void add_rows(float *out, const float *a, const float *b, int32_t n) {
    for (int32_t i = 0; i < n; i += LANES)
        vec_store_upto(out + i, vec_load_upto(a + i, n - i) + vec_load_upto(b + i, n - i), n - i);
}

static void multiply_rows(float *out, const float *a, const float *b, int32_t n) {
    for (int32_t i = 0; i < n; i += LANES)
        vec_store_upto(out + i, vec_load_upto(a + i, n - i) * vec_load_upto(b + i, n - i), n - i);
}

static void scale_row(float *out, const float *x, float factor, const float *bias, int32_t n) {
    for (int32_t i = 0; i < n; i += LANES) {
        vec scaled = vec_load_upto(x + i, n - i) * factor;
        vec_store_upto(out + i, bias ? scaled + vec_load_upto(bias + i, n - i) : scaled, n - i);
    }
}

static void blend_rows(float *out, float out_factor, const float *x, float x_factor, int32_t n) {
    for (int32_t i = 0; i < n; i += LANES) {
        vec kept = vec_load_upto(out + i, n - i) * out_factor;
        vec_store_upto(out + i, vec_madd(vec_load_upto(x + i, n - i), vec_splat(x_factor), kept), n - i);
    }
}

static ALWAYS_INLINE vec activated(vec x, activation function) {
    switch (function) {
    case ACTIVATION_SILU: return vec_times_sigmoid(x, x);
    /* (1 + tanh u) / 2 = sigmoid 2u, with u = sqrt(2 / pi) (x + 0.044715 x^3) */
    case ACTIVATION_GELU:
        return vec_times_sigmoid(x, x * vec_madd(x * x, vec_splat(0.0713548163f), vec_splat(1.59576912f)));
    case ACTIVATION_GELU_ERF: return x * vec_normal_cdf(x);
    case ACTIVATION_SIGMOID: return vec_times_sigmoid(vec_splat(1), x);
    case ACTIVATION_TANH: return vec_times_sigmoid(vec_splat(2), x + x) - 1.0f;
    case ACTIVATION_RELU_SQUARED: return vec_max(vec_splat(0), x) * vec_max(vec_splat(0), x);
    case ACTIVATION_CAPPED_SWISH:
        x = vec_min(vec_splat(GLU_LIMIT), x);
        return vec_times_sigmoid(x, x * SWISH_SLOPE);
    case ACTIVATION_CLAMPED_PLUS_ONE:
        return vec_max(vec_splat(-GLU_LIMIT), vec_min(vec_splat(GLU_LIMIT), x)) + 1.0f;
    case ACTIVATION_NONE: break;
    }
    return x;
}

enum {
    SILU_VECS =
        4 /* each is one long chain of operations, so the commonest function takes some side by side */
};

static void activate_row(float *out, const float *x, activation function, int32_t n) {
    int32_t i = 0;
    for (; function == ACTIVATION_SILU && n - i >= SILU_VECS * LANES; i += SILU_VECS * LANES) {
        vec results[SILU_VECS];
        unrolled_for (int v = 0; v < SILU_VECS; v++)
            results[v] = activated(vec_load(x + i + v * LANES), ACTIVATION_SILU);
        unrolled_for (int v = 0; v < SILU_VECS; v++)
            vec_store(out + i + v * LANES, results[v]);
    }
    for (; i < n; i += LANES)
        vec_store_upto(out + i, activated(vec_load_upto(x + i, n - i), function), n - i);
}

static float sum_squares(const float *x, int32_t n) {
    vec sums = {0};
    for (int32_t i = 0; i < n; i += LANES) {
        vec v = vec_load_upto(x + i, n - i);
        sums = vec_madd(v, v, sums);
    }
    return vec_sum(sums);
}

static void subtract_mean(float *out, const float *x, int32_t n) {
    vec sums = {0};
    for (int32_t i = 0; i < n; i += LANES)
        sums += vec_load_upto(x + i, n - i);
    float mean = vec_sum(sums) / (float)n;
    for (int32_t i = 0; i < n; i += LANES)
        vec_store_upto(out + i, vec_load_upto(x + i, n - i) - mean, n - i);
}

static void normalize_row(float *out, const float *x, const norm_step *norm, int32_t n) {
    if (norm->subtracts_mean) {
        subtract_mean(out, x, n);
        x = out;
    }
    float factor = 1 / sqrtf(sum_squares(x, n) / (float)n + norm->epsilon);
    const float *gain = norm->gain->packed;
    for (int32_t i = 0; i < n; i += LANES)
        vec_store_upto(out + i, vec_load_upto(x + i, n - i) * factor * vec_load_upto(gain + i, n - i), n - i);
    if (norm->bias)
        add_rows(out, out, norm->bias->packed, n);
}

static void row_to_halves(uint16_t *out, const float *x, int32_t n) {
    for (int32_t i = 0; i < n; i += LANES) {
        vec v = vec_max(vec_splat(-F16_MAX), vec_min(vec_splat(F16_MAX), vec_load_upto(x + i, n - i)));
        uint16_t tail[LANES];
        vec_store_f16(n - i < LANES ? tail : out + i, v);
        if (n - i < LANES)
            memcpy(out + i, tail, (size_t)(n - i) * sizeof *out);
    }
}

static void install_row_kernels(cpu_kernels *table) {
    table->add = add_rows;
    table->multiply = multiply_rows;
    table->scale = scale_row;
    table->blend = blend_rows;
    table->activate = activate_row;
    table->sum_squares = sum_squares;
    table->normalize = normalize_row;
    table->to_halves = row_to_halves;
}
