#include "reference.h"

#include <assert.h>
#include <stdlib.h>

#include "formats/rotation.h"

enum {
    INT8_BLOCK = 128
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
    case ACTIVATION_RELU_SQUARED: return fmax(x, 0) * fmax(x, 0);
    case ACTIVATION_CAPPED_SWISH: return fmin(x, 7) / (1 + exp(-1.702 * fmin(x, 7)));
    case ACTIVATION_CLAMPED_PLUS_ONE: return 1 + fmax(-7, fmin(x, 7));
    case ACTIVATION_NONE: break;
    }
    return x;
}

/* Most functions are x, 1 or 2 times a factor between 0 and 1. That factor may be off by 8 roundings: 4 for
 * an exponential or a polynomial, and 4 for the steps around it. Only the square has a slope above 1.13. */
estimate activated(estimate x, activation function) {
    const double value = apply(x.value, function);
    double size = fabs(x.value) + x.error;
    switch (function) {
    case ACTIVATION_NONE: return x;
    case ACTIVATION_RELU_SQUARED:
        return rounded((estimate){value, apply(x.value + x.error, function) - value}, 1);
    case ACTIVATION_CLAMPED_PLUS_ONE: return rounded((estimate){value, x.error}, 1);
    case ACTIVATION_CAPPED_SWISH: size = fabs(fmin(x.value, 7)) + x.error; break;
    case ACTIVATION_SIGMOID: size = 1; break;
    case ACTIVATION_TANH: size = 2; break;
    default: break;
    }
    return (estimate){value, 1.13 * x.error + 8 * ROUNDOFF * size};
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

/* The entry of a Hadamard matrix is -1 if its row and column have an odd number of bits in common. A term is
 * rounded in its gain, by it, and in each pass. */
static void rotate_span(estimate *x, int32_t span) {
    estimate terms[MAX_ROTATION_SPAN];
    double error = 0;
    for (int32_t j = 0; j < span; j++) {
        terms[j] = rounded(times(x[j], exactly(infer_rotation_signs[j] / sqrt(span))), 1 + log2(span));
        error += terms[j].error;
    }
    for (int32_t i = 0; i < span; i++) {
        x[i] = (estimate){0, error};
        for (int32_t j = 0; j < span; j++)
            x[i].value += __builtin_parity((unsigned)(i & j)) ? -terms[j].value : terms[j].value;
    }
}

/* The activations that meet the stored weights. */
static void map_and_rotate(estimate *out, const product_step *step, const estimate *x) {
    const int32_t n = step->matrix->rows.n_cols;
    const float *map = step->map ? weight_of(step->map)->floats : NULL;
    for (int32_t i = 0; i < n; i++)
        out[i] = map ? times(x[(int32_t)map[i]], exactly(map[n + i])) : x[i];
    for (int32_t first = 0, span; first < n && step->matrix->rows.type->is_rotated; first += span) {
        span = (int32_t)rotation_span((size_t)(n - first));
        rotate_span(out + first, span);
    }
}

/* How far a device may move the operands of a product before it multiplies them, and how it adds. */
typedef struct product_arithmetic {
    double of_input, of_largest_input; /* shares of an activation's size, and of the token's largest */
    int32_t code_block;                /* if not 0, activations become bytes in blocks of this size */
    double of_weight, of_reach;        /* shares of a weight's size and of its reach */
    double of_largest_reach;           /* in its row */
    double n_roundings;                /* of each term's reach */
    double n_tensor_roundings;         /* of each term's size */
    int32_t n_four_bit_cols;           /* at the row's end, whose codes have 4 bits instead */
    bool always_rounds; /* to those very codes, so the reference does too, and needs no bound for that */
} product_arithmetic;

static product_arithmetic arithmetic_on_cpu(const rig *r, const tensor_rows *rows) {
    /* A term is rounded once per column of its group of 32, twice per group, and in 8 steps of scaling. */
    product_arithmetic a = {.n_roundings = fmin(rows->n_cols, 32) + rows->n_cols / 16.0 + 8};
    const int32_t asked = r->options.activation_bits;
    const type_info *dense = type_dense(rows->type);
    const tensor_type type = dense->type;
    if (asked == 16)
        return a;
    if (dense->unpack)
        a.code_block = dense->is_rotated ? W4A4_GROUP_COLUMNS : dense->block_size;
    if (type == TYPE_W4A4 && asked != 8)
        a.n_four_bit_cols = rows->n_cols - w4a4_wide_columns(rows->n_cols);
    if (type == TYPE_Q4_0 && asked == 4)
        a.n_four_bit_cols = rows->n_cols;
    a.always_rounds = rows->type->is_rotated || a.n_four_bit_cols > 0;
    /* Some layers round to the 8 significant bits of BF16, which moves a value by half a step at most. */
    if (type == TYPE_BF16)
        a.of_input = 0x1p-8;
    return a;
}

/* The worst of the families that may get the product, in this batch or a smaller one that rounds alike. The
 * plainest kernels work in floats. */
static product_arithmetic arithmetic_on_gpu(const rig *r, const tensor_rows *rows) {
    const type_info *type = type_dense(rows->type);
    const bool is_routed = rows->n_matrices > 1;
    const bool is_decoded_in_f16 =
        type->type != TYPE_F32 && has_family(r, is_tiled(rows->type) ? TILE_FAMILIES : FAMILY_MMA);
    product_arithmetic a = {.n_roundings = fmin(rows->n_cols, 32) + rows->n_cols / 16.0 + 8};
    if (takes_exact_integers(r, rows)) {
        const bool has_four_bits = product_bits(type, r->options.activation_bits, 16) == 4;
        a.code_block = has_four_bits ? W4A4_GROUP_COLUMNS : rows->n_cols;
        a.n_four_bit_cols = has_four_bits ? rows->n_cols - w4a4_wide_columns(rows->n_cols) : 0;
        a.always_rounds = true;
        return a;
    }
    if (type->type == TYPE_Q4_0 && r->options.activation_bits == 4) {
        a.code_block = type->block_size;
        a.n_four_bit_cols = rows->n_cols;
        a.always_rounds = true;
    }
    if (!is_decoded_in_f16 && (is_routed || !has_family(r, FAMILY_BLAS)))
        return a;
    a.n_tensor_roundings = tensor_roundings(rows->n_cols);
    if (type->type == TYPE_F32)
        return a;

    /* A token's largest value is at least 2^14 of the unit in which it is rounded. */
    a.of_input = type->type == TYPE_BF16 ? 0x1p-8 : F16_ROUNDOFF;
    a.of_largest_input = F16_UNDERFLOW * 0x1p-14;
    if (!type->unpack)
        return a;

    /* A weight is rounded as it is formed in F16, and except for cuBLAS so are its sub-block's scale and
     * offset. A row has a unit as a token has, and a scale that underflows in it is multiplied by two bytes
     * at most. */
    a.of_weight = F16_ROUNDOFF;
    a.of_reach = is_decoded_in_f16 && type->codes.sub_block_size ? F16_ROUNDOFF : 0;
    a.of_largest_reach = F16_UNDERFLOW * 0x1p-14 * (1 + 128 * 128);
    if (is_routed || !has_integer_kernel(rows->type) || !has_family(r, FAMILY_INT8) ||
        product_bits(type, r->options.activation_bits, 16) != 8 || r->options.max_rows < MIN_INT8_TOKENS)
        return a;

    /* A row's weights become bytes that count up to 127 of its largest, by way of one more F16 factor. Levels
     * without an offset are centred, and so have half their reach. */
    a.code_block = INT8_BLOCK;
    a.of_largest_reach += (type->codes.has_offset ? 1 : 0.5) / INT8_MAX / 2;
    a.of_weight += F16_ROUNDOFF;
    return a;
}

/* Fills in how far each activation may move. Codes move it by half a step at most, and the scale of a short
 * block may itself be rounded up, to 15 bits of the row's. */
static void find_input_shifts(double *shifts, const estimate *x, int32_t n, const product_arithmetic *a) {
    const double largest = largest_magnitude(x, n);
    for (int32_t i = 0; i < n; i++)
        shifts[i] = a->of_input * (fabs(x[i].value) + x[i].error) + a->of_largest_input * largest;
    const double slack = a->code_block < MAX_BLOCK_SIZE ? largest / INT16_MAX : 0;
    for (int32_t first = 0; a->code_block && !a->always_rounds && first < n; first += a->code_block) {
        const int32_t end = first + a->code_block < n ? first + a->code_block : n;
        const double n_steps = first < n - a->n_four_bit_cols ? INT8_MAX : 4; /* W4A4 may clamp one of 8 */
        const double step = (largest_magnitude(x + first, end - first) + slack) / n_steps;
        for (int32_t i = first; i < end; i++)
            shifts[i] += step / 2;
    }
}

/* Each value becomes a code times the step. Where its error leaves the code in doubt, it spans the choices.
 */
static void round_to_codes(estimate *x, int32_t n, estimate step, double lowest, double highest) {
    const double doubt = step.error / (fabs(step.value) - step.error) + 4 * ROUNDOFF;
    for (int32_t i = 0; i < n; i++) {
        const double ratio = x[i].value / step.value;
        const double margin = fabs(ratio) * doubt + x[i].error / fabs(step.value) * (1 + doubt);
        const double low = fmax(lowest, ceil(ratio - margin - 0.5)),
                     high = fmin(highest, floor(ratio + margin + 0.5));
        x[i] = times((estimate){(fmin(low, highest) + high) / 2, fmax(0, high - low) / 2}, step);
    }
}

/* `slack` is what rounding the scale up may add to the largest magnitude. */
static void round_block(estimate *x, int32_t n, double slack, double extreme_code) {
    double above = 0, below = 0, error = 0;
    for (int32_t i = 0; i < n; i++) {
        above = fmax(above, x[i].value);
        below = fmax(below, -x[i].value);
        error = fmax(error, x[i].error);
    }
    const double largest = fmax(above, below), top = fabs(extreme_code);
    const bool is_signed = extreme_code < 0;
    if (largest <= 2 * error + slack || (is_signed && fabs(above - below) <= 2 * error)) {
        for (int32_t i = 0; i < n; i++) /* the scale or its sign is in doubt */
            x[i].error += (largest + error + slack) / top;
        return;
    }
    const double sign = is_signed && above > below ? -1 : 1;
    const estimate step = {sign * (largest + slack / 2) / top, (error + slack / 2) / top};
    round_to_codes(x, n, rounded(step, 4), -top, top - is_signed);
}

static void round_inputs(estimate *x, const tensor_rows *rows, const product_arithmetic *a) {
    const int32_t n = rows->n_cols;
    const bool is_plain = type_dense(rows->type)->type == TYPE_Q4_0;
    const double slack = is_plain ? largest_magnitude(x, n) / INT16_MAX : 0;
    for (int32_t first = 0; first < n; first += a->code_block)
        round_block(x + first, n - first < a->code_block ? n - first : a->code_block, slack,
                    first < n - a->n_four_bit_cols ? INT8_MAX
                    : is_plain                     ? 7
                                                   : -8);
}

/* Moving the operands changes each term by a bounded amount. With random weights these changes are
 * independent and unbiased, so by Hoeffding's inequality their sum exceeds 8 times the root of their squared
 * bounds less than once in 10^13. Only that keeps the bound of a long row below the size of its terms. */
static estimate multiply_row(const weight *matrix, size_t row, const estimate *x, const double *shifts,
                             const product_arithmetic *a) {
    const size_t n = (size_t)matrix->base.rows.n_cols;
    const float *w = matrix->stored + row * n, *reach = matrix->reach + row * n;
    const double row_shift = a->of_largest_reach * matrix->largest_reach[row];
    double sum = 0, inherited = 0, moved = 0, squared_moves = 0, total_size = 0, total_reach = 0;
    for (size_t i = 0; i < n; i++) {
        const double w_size = fabsf(w[i]), x_size = fabs(x[i].value) + x[i].error + shifts[i];
        const double w_shift = a->of_weight * w_size + a->of_reach * reach[i] + row_shift;
        const double move = w_size * shifts[i] + w_shift * x_size;
        sum += w[i] * x[i].value;
        inherited += w_size * x[i].error;
        moved += move;
        squared_moves += move * move;
        total_size += w_size * x_size;
        total_reach += reach[i] * x_size;
    }
    const double adding =
        (a->n_roundings * total_reach + a->n_tensor_roundings * (total_size + moved)) * ROUNDOFF;
    return (estimate){sum, inherited + adding +
                               (matrix->is_extreme ? moved : fmin(moved, 8 * sqrt(squared_moves)))};
}

void multiply(estimate *out, const rig *r, const product_step *step, int32_t matrix, const estimate *x,
              input_kind kind) {
    const tensor_rows *rows = &step->matrix->rows;
    const product_arithmetic a = r->gpu ? arithmetic_on_gpu(r, rows) : arithmetic_on_cpu(r, rows);
    double *shifts = calloc((size_t)rows->n_cols, sizeof *shifts);
    assert_non_null(shifts);
    estimate *seen = calloc((size_t)rows->n_cols, sizeof *seen);
    assert_non_null(seen);
    map_and_rotate(seen, step, x);
    if (a.always_rounds)
        round_inputs(seen, rows, &a);
    if (kind == INPUT_ANY || step->map || rows->type->is_rotated || a.n_four_bit_cols > 0)
        find_input_shifts(shifts, seen, rows->n_cols, &a);
    for (int32_t row = 0; row < rows->n_rows; row++) {
        const size_t index = (size_t)matrix * (size_t)rows->n_rows + (size_t)row;
        estimate sum = multiply_row(weight_of(step->matrix), index, seen, shifts, &a);
        if (step->scales)
            sum = times(sum, exactly(weight_of(step->scales)->floats[matrix]));
        if (step->bias)
            sum = plus(sum, exactly(weight_of(step->bias)->floats[index]));
        out[row] = activated(sum, step->function);
    }
    free(seen);
    free(shifts);
}

/* ---- Checks ---- */

void repeat_rows(const rig *r, int32_t id) {
    for (int32_t row = TOKEN_PERIOD; row < r->options.max_rows; row++)
        memcpy(row_of(r, id, row), row_of(r, id, row - TOKEN_PERIOD),
               (size_t)r->values[id].width * sizeof(float));
}

void check_linear(rig *r, const op *node, input_kind kind) {
    const int32_t input = node->inputs[0], n_cols = r->values[input].width;
    const int32_t width = r->values[node->outputs[0]].width, n_products = node->linear.n_products;
    const bool is_gated = node->linear.is_gated;
    assert(n_products >= (is_gated ? 2 : 1));
    run_op(r, node);
    estimate *x = take_memory(r, (size_t)n_cols, sizeof *x),
             *first = take_memory(r, (size_t)width, sizeof *x);
    estimate *recent[MAX_OP_VALUES] = {0}; /* [row % TOKEN_PERIOD][the product's width] */
    for (int32_t i = 0; i < n_products; i++)
        recent[i] =
            take_memory(r, TOKEN_PERIOD * (size_t)node->linear.products[i].matrix->rows.n_rows, sizeof *x);

    for (int32_t row = 0; row < r->options.max_rows; row++) {
        const estimate *results[MAX_OP_VALUES] = {0};
        const bool is_new =
            row < TOKEN_PERIOD || memcmp(row_of(r, input, row), row_of(r, input, row - TOKEN_PERIOD),
                                         (size_t)n_cols * sizeof(float)) != 0;
        for (int32_t i = 0; i < n_cols && is_new; i++)
            x[i] = exactly(row_of(r, input, row)[i]);
        if (is_new)
            normalize(x, &node->linear.norm, n_cols);
        for (int32_t i = 0; i < n_products; i++) {
            const product_step *step = &node->linear.products[i];
            estimate *sums = recent[i] + row % TOKEN_PERIOD * step->matrix->rows.n_rows;
            if (is_new)
                multiply(sums, r, step, 0, x, kind);
            results[i] = sums;
        }
        for (int32_t i = 0; i < width; i++) {
            first[i] = is_gated ? times(results[0][i], results[1][i]) : results[0][i];
            if (node->inputs[1])
                first[i] = plus(first[i], exactly(row_of(r, node->inputs[1], row)[i]));
        }
        for (int32_t i = 0; i < MAX_OP_VALUES && node->outputs[i]; i++)
            expect_row(r, node->outputs[i], row, i == 0 ? first : results[i]);
    }
}
