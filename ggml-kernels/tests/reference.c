#include "reference.h"

#include <float.h>

enum {
    MAX_COLS = 4096
};

estimate dot(const estimate *a, const estimate *b, int32_t b_stride, int32_t n) {
    estimate sum = {0};
    for (int32_t i = 0; i < n; i++) {
        estimate term = rounded(times(a[i], b[i * b_stride]), n - 1);
        sum = (estimate){sum.value + term.value, sum.error + term.error};
    }
    return sum;
}

estimate inverse_root(estimate x) {
    return rounded((estimate){1 / sqrt(x.value), 1 / sqrt(x.value - x.error) - 1 / sqrt(x.value)}, 2);
}

static double apply(double x, activation function) {
    switch (function) {
    case ACTIVATION_SILU: return x / (1 + exp(-x));
    case ACTIVATION_GELU: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case ACTIVATION_GELU_ERF: return x / 2 * erfc(-x / M_SQRT2);
    case ACTIVATION_SIGMOID: return 1 / (1 + exp(-x));
    case ACTIVATION_TANH: return tanh(x);
    case ACTIVATION_NONE: break;
    }
    return x;
}

/* Each function is x, 1 or 2 times a factor between 0 and 1. That factor may be off by 8 roundings: 4 for an
 * exponential or a polynomial, and 4 for the steps around it. No function has a slope above 1.13. */
estimate activated(estimate x, activation function) {
    if (function == ACTIVATION_NONE)
        return x;
    double size = function == ACTIVATION_SIGMOID ? 1
                  : function == ACTIVATION_TANH  ? 2
                                                 : fabs(x.value) + x.error;
    return (estimate){apply(x.value, function), 1.13 * x.error + 8 * ROUNDOFF * size};
}

estimate *read_value(rig *r, int32_t id) {
    const size_t n = count_floats(r, id);
    estimate *x = take_memory(r, n, sizeof *x);
    for (size_t i = 0; i < n; i++)
        x[i] = exactly(r->values[id].data[i]);
    return x;
}

void normalize(estimate *x, const norm_step *norm, int32_t width) {
    if (!norm->gain)
        return;
    const int32_t n = norm->gain->rows.n_rows;
    const estimate share = exactly(1.0 / n);
    for (estimate *end = x + width; x < end; x += n) {
        estimate mean = dot(x, &share, 0, n);
        for (int32_t i = 0; i < n && norm->subtracts_mean; i++)
            x[i] = minus(x[i], mean);
        estimate factor = inverse_root(plus(times(dot(x, x, 1, n), share), exactly(norm->epsilon)));
        for (int32_t i = 0; i < n; i++) {
            x[i] = times(times(x[i], factor), exactly(weight_of(norm->gain)->floats[i]));
            if (norm->bias)
                x[i] = plus(x[i], exactly(weight_of(norm->bias)->floats[i]));
        }
    }
}

void rotate(estimate *x, const rope_step *rope, const float *angles, int32_t width) {
    for (int32_t i = 0; i < rope->n_pairs; i++) {
        const estimate cosine = exactly(angles[i]), sine = exactly(angles[rope->n_pairs + i]);
        for (estimate *head = x; head < x + width; head += rope->head_size) {
            estimate *a = head + (rope->pairing == ROPE_ADJACENT ? 2 * i : i);
            estimate *b = head + (rope->pairing == ROPE_ADJACENT ? 2 * i + 1 : i + rope->n_pairs);
            estimate turned = minus(times(*a, cosine), times(*b, sine));
            *b = plus(times(*a, sine), times(*b, cosine));
            *a = turned;
        }
    }
}

/* ---- Products ---- */

static double largest_magnitude(const estimate *x, int32_t n) {
    double largest = 0;
    for (int32_t i = 0; i < n; i++)
        largest = fmax(largest, fabs(x[i].value) + x[i].error);
    return largest;
}

/* Activations get 8-bit codes in blocks as long as those of the weights, and move by half a step at most.
 * The scale of a short block may itself be rounded up, to 15 bits of the row's. */
static void add_code_errors(estimate *x, int32_t n, int32_t block_size) {
    const double slack = block_size < MAX_BLOCK_SIZE ? largest_magnitude(x, n) / INT16_MAX : 0;
    for (estimate *end = x + n; x < end; x += block_size) {
        double step = (largest_magnitude(x, block_size) + slack) / INT8_MAX;
        for (int32_t i = 0; i < block_size; i++)
            x[i].error += step / 2;
    }
}

void multiply(estimate *out, const rig *r, const product_step *step, int32_t matrix, const estimate *x,
              input_kind kind) {
    const tensor_rows *rows = &step->matrix->rows;
    const int32_t n_cols = rows->n_cols;
    estimate input[MAX_COLS];
    assert_true(n_cols <= MAX_COLS);
    memcpy(input, x, (size_t)n_cols * sizeof *x);
    if (kind == INPUT_ANY && rows->type->unpack && r->options.activation_bits == 8)
        add_code_errors(input, n_cols, rows->type->block_size);
    /* Some layers round to the 8 significant bits of BF16, which moves a value by half a step at most. */
    if (kind == INPUT_ANY && rows->type->type == TYPE_BF16 && r->options.activation_bits == 8)
        for (int32_t i = 0; i < n_cols; i++)
            input[i].error += 0x1p-8 * (fabs(input[i].value) + input[i].error);

    /* A term is rounded once per column of its group of 32, twice per group, and in 8 steps of scaling. */
    const double relative_error = (fmin(n_cols, 32) + n_cols / 16.0 + 8) * ROUNDOFF;
    for (int32_t row = 0; row < rows->n_rows; row++) {
        const size_t first = ((size_t)matrix * (size_t)rows->n_rows + (size_t)row) * (size_t)n_cols;
        const float *w = weight_of(step->matrix)->floats + first,
                    *reach = weight_of(step->matrix)->reach + first;
        estimate sum = {0};
        for (int32_t i = 0; i < n_cols; i++) {
            sum.value += w[i] * input[i].value;
            sum.error += fabsf(w[i]) * input[i].error +
                         relative_error * reach[i] * (fabs(input[i].value) + input[i].error);
        }
        if (step->scales)
            sum = times(sum, exactly(weight_of(step->scales)->floats[matrix]));
        if (step->bias)
            sum = plus(sum, exactly(weight_of(step->bias)->floats[row]));
        out[row] = activated(sum, step->function);
    }
}

/* ---- Checks ---- */

void expect_row(const rig *r, int32_t id, int32_t row, const estimate *expected) {
    const float *found = row_of(r, id, row);
    for (int32_t i = 0; i < r->values[id].width; i++) {
        double bound = expected[i].error + FLT_MIN; /* a subnormal result may be flushed to zero */
        if (!(fabs(found[i] - expected[i].value) <= bound && isfinite(bound)))
            fail_msg("%s: value %d [%d][%d] is %.9g, not %.9g within %.3g", r->label, id, row, i, found[i],
                     expected[i].value, bound);
    }
}

void check_linear(rig *r, const op *node, input_kind kind) {
    const int32_t n_cols = r->values[node->inputs[0]].width, n_products = node->linear.n_products;
    estimate *x = read_value(r, node->inputs[0]), *results[MAX_OP_VALUES] = {0};
    run_op(r, node);
    for (int32_t i = 0; i < MAX_OP_VALUES; i++)
        results[i] = take_memory(r, i < n_products ? (size_t)node->linear.products[i].matrix->rows.n_rows : 0,
                                 sizeof *x);

    for (int32_t row = 0; row < r->options.max_rows; row++, x += n_cols) {
        normalize(x, &node->linear.norm, n_cols);
        for (int32_t i = 0; i < n_products; i++)
            multiply(results[i], r, &node->linear.products[i], 0, x, kind);
        for (int32_t i = 0; i < r->values[node->outputs[0]].width; i++) {
            if (node->linear.is_gated)
                results[0][i] = times(results[0][i], results[1][i]);
            if (node->inputs[1])
                results[0][i] = plus(results[0][i], exactly(row_of(r, node->inputs[1], row)[i]));
        }
        for (int32_t i = 0; i < MAX_OP_VALUES && node->outputs[i]; i++)
            expect_row(r, node->outputs[i], row, results[i]);
    }
}
