/* OP_CONVOLVE feeding OP_DELTA_SCAN, which share one page of state, as in a model. */
#include "reference.h"
#include "sequences.h"

enum {
    MAX_SIZE = 128
};

typedef struct recurrent_case {
    int32_t n_key_heads, n_heads, key_size, value_size, n_taps;
    activation function;
} recurrent_case;

static void expect_convolution(rig *r, const op *node, int32_t first_row, int32_t n_rows) {
    const int32_t width = r->cache.conv_channels, n_taps = r->cache.conv_taps;
    const float *taps = weight_of(node->convolution.taps)->floats;
    estimate *expected = take_memory(r, (size_t)width, sizeof *expected);
    for (int32_t row = first_row; row < first_row + n_rows; row++) {
        for (int32_t c = 0; c < width; c++) {
            expected[c] = exactly(0);
            for (int32_t age = n_taps - 1; age >= 0; age--)
                if (row - age >= first_row)
                    expected[c] = plus(expected[c], times(exactly(row_of(r, node->inputs[0], row - age)[c]),
                                                          exactly(taps[c * n_taps + n_taps - 1 - age])));
            expected[c] = activated(expected[c], node->convolution.function);
        }
        expect_row(r, node->outputs[0], row, expected);
    }
}

/* ---- The delta rule ---- */

typedef struct token_terms {
    estimate q[MAX_SIZE], k[MAX_SIZE], decay, beta;
    const float *v;
} token_terms;

static void scale_to_length(estimate *out, const float *x, int32_t n, double length, float epsilon) {
    for (int32_t i = 0; i < n; i++)
        out[i] = exactly(x[i]);
    estimate factor =
        times(rounded(exactly(length), 2), inverse_root(plus(dot(out, out, 1, n), exactly(epsilon))));
    for (int32_t i = 0; i < n; i++)
        out[i] = times(out[i], factor);
}

static void read_terms(token_terms *t, const rig *r, const op *node, int32_t row, int32_t head) {
    const int32_t size = r->cache.key_size, n_key_heads = node->scan.n_key_heads;
    const float *qkv = row_of(r, node->inputs[0], row);
    scale_to_length(t->q, qkv + head % n_key_heads * size, size, 1 / sqrt(size), node->scan.epsilon);
    scale_to_length(t->k, qkv + (n_key_heads + head % n_key_heads) * size, size, 1, node->scan.epsilon);
    t->v = qkv + 2 * n_key_heads * size + head * r->cache.value_size;
    t->beta = activated(exactly(row_of(r, node->inputs[2], row)[head]), ACTIVATION_SIGMOID);

    /* Softplus has a slope below 1, and an exponential or a logarithm counts as 4 roundings. */
    estimate alpha = plus(exactly(row_of(r, node->inputs[1], row)[head]),
                          exactly(weight_of(node->scan.alpha_bias)->floats[head]));
    estimate softplus = rounded((estimate){log1p(exp(alpha.value)), alpha.error}, 8);
    estimate exponent = times(softplus, exactly(weight_of(node->scan.decay_rate)->floats[head]));
    t->decay = rounded((estimate){exp(exponent.value), exp(exponent.value) * expm1(exponent.error)}, 4);
}

/* Takes one column of the state through a token. Bounds on single cells would double with each token, so
 * `drift` bounds the length of the column's whole error instead, which the rule can only shorten. */
static estimate step_column(estimate *column, double *drift, const token_terms *t, float v, int32_t size) {
    for (int32_t i = 0; i < size; i++)
        column[i] = times(exactly(column[i].value), t->decay);
    estimate correction = times(t->beta, minus(exactly(v), dot(column, t->k, 1, size)));
    double squared_error = 0;
    for (int32_t i = 0; i < size; i++) {
        column[i] = plus(column[i], times(t->k[i], correction));
        squared_error += column[i].error * column[i].error;
    }
    estimate out = dot(column, t->q, 1, size);
    out.error += *drift * t->decay.value / sqrt(size);
    *drift = *drift * t->decay.value + sqrt(squared_error);
    return out;
}

static void expect_scan(rig *r, const op *node, int32_t first_row, int32_t n_rows) {
    const int32_t size = r->cache.key_size, value_size = r->cache.value_size;
    const size_t n_columns = (size_t)r->cache.n_heads * (size_t)value_size,
                 n_cells = n_columns * (size_t)size;
    estimate *state = memset(take_memory(r, n_cells, sizeof *state), 0, n_cells * sizeof *state);
    double *drifts = memset(take_memory(r, n_columns, sizeof *drifts), 0, n_columns * sizeof *drifts);
    estimate *expected = take_memory(r, n_columns, sizeof *expected);
    for (int32_t row = first_row; row < first_row + n_rows; row++) {
        for (int32_t head = 0, c = 0; head < r->cache.n_heads; head++) {
            token_terms terms = {0};
            read_terms(&terms, r, node, row, head);
            for (int32_t dim = 0; dim < value_size; dim++, c++)
                expected[c] = step_column(state + c * size, drifts + c, &terms, terms.v[dim], size);
        }
        expect_row(r, node->outputs[0], row, expected);
    }
}

/* ---- Cases ---- */

static void check_sequences(rig *r, recurrent_case c, sequence_set set, const schedule *others,
                            size_t n_others) {
    const int32_t width = 2 * c.n_key_heads * c.key_size + c.n_heads * c.value_size;
    begin_scenario(r, count_rows(&set), "%d key heads of %d, %d value heads of %d, %d taps, function %d",
                   c.n_key_heads, c.key_size, c.n_heads, c.value_size, c.n_taps, c.function);
    r->cache = (cache_spec){CACHE_RECURRENT, c.n_heads, c.key_size, c.value_size, 0, width, c.n_taps};

    op ops[] = {{OP_CONVOLVE, .convolution = {add_floats(r, width, c.n_taps, -1, 1), c.function}},
                {OP_DELTA_SCAN, .scan = {.n_key_heads = c.n_key_heads, .epsilon = 1e-3f}}};
    op *scan = &ops[1];
    ops[0].inputs[0] = add_random_value(r, width, 1);
    ops[0].outputs[0] = scan->inputs[0] = add_value(r, width);
    scan->inputs[1] = add_random_value(r, c.n_heads, 3);
    scan->inputs[2] = add_random_value(r, c.n_heads, 4);
    scan->outputs[0] = add_value(r, c.n_heads * c.value_size);
    scan->scan.alpha_bias = add_floats(r, c.n_heads, 1, -1, 1);
    scan->scan.decay_rate = add_floats(r, c.n_heads, 1, -0.05f, -0.01f);

    /* A key of zeros, and gates whose exponentials overflow a float. */
    memset(row_of(r, ops[0].inputs[0], 0), 0, (size_t)width * sizeof(float));
    row_of(r, scan->inputs[1], 5)[0] = row_of(r, scan->inputs[2], 6)[0] = 100;
    row_of(r, scan->inputs[1], 7)[0] = row_of(r, scan->inputs[2], 8)[0] = -100;

    run_sequences(r, ops, 2, &set, (schedule){count_rows(&set), 1});
    for (int32_t s = 0, row = 0; s < MAX_SEQUENCES; row += set.lengths[s++]) {
        expect_convolution(r, &ops[0], row, set.lengths[s]);
        expect_scan(r, scan, row, set.lengths[s]);
    }
    expect_same_on_schedules(r, ops, 2, &set, others, n_others);
}

static void check_case(rig *r, recurrent_case c) {
    static const schedule others[] = {{1, 1}, {2, 3}, {3, 1}, {4, 1}, {8, 11}};
    check_sequences(r, c, (sequence_set){{21, 1, 2, 9}}, others, COUNT(others));
}

static void tap_counts(rig *r) {
    for (int32_t n_taps = 1; n_taps <= 5; n_taps++)
        check_case(r, (recurrent_case){1, 2, 8, 8, n_taps});
}

static void functions_of_the_convolution(rig *r) {
    check_case(r, (recurrent_case){1, 2, 8, 9, 4, ACTIVATION_SILU});
    check_case(r, (recurrent_case){1, 2, 8, 9, 3, ACTIVATION_GELU});
}

static void head_sizes(rig *r) {
    static const int32_t sizes[][2] = {{1, 1}, {15, 17}, {16, 16}, {17, 15}, {7, 40}, {128, 128}};
    for (size_t i = 0; i < COUNT(sizes); i++)
        check_case(r, (recurrent_case){1, 2, sizes[i][0], sizes[i][1], 4});
}

static void value_heads_share_key_heads(rig *r) {
    check_case(r, (recurrent_case){2, 6, 8, 12, 4});
    check_case(r, (recurrent_case){3, 3, 8, 12, 4});
}

static void channels_around_a_piece_of_work(rig *r) {
    for (int32_t width = 255; width <= 257; width++)
        check_case(r, (recurrent_case){1, 1, 100, width - 200, 4});
}

/* With more threads than heads, each takes some strips of a state, alone or in pairs. */
static void columns_around_a_slice_of_a_head(rig *r) {
    static const int32_t sizes[] = {31, 32, 33, 48, 49, 65, 100};
    for (size_t i = 0; i < COUNT(sizes); i++)
        check_case(r, (recurrent_case){1, 4, 5, sizes[i], 4});
}

/* Both backends take 32 tokens at a time. */
static void steps_around_a_tile_of_tokens(rig *r) {
    static const schedule others[] = {{1, 2}, {31, 1}, {32, 3}, {33, 7}, {64, 2, .n_decoded = 3}};
    check_sequences(r, (recurrent_case){1, 2, 19, 40, 4, ACTIVATION_SILU},
                    (sequence_set){{97, 31, 32, 33, 65}}, others, COUNT(others));
}

static void many_sequences_in_the_shape_of_a_model(rig *r) {
    static const schedule others[] = {{1, 2}, {2, 9}};
    sequence_set set = {{9}};
    for (int32_t s = 1; s < 8; s++)
        set.lengths[s] = 9 - s;
    check_sequences(r, (recurrent_case){2, 4, 128, 128, 4, ACTIVATION_SILU}, set, others, COUNT(others));
}

int main(void) {
    const kernel_case cases[] = {
        KERNEL_CASE(tap_counts),
        KERNEL_CASE(functions_of_the_convolution),
        KERNEL_CASE(head_sizes),
        KERNEL_CASE(value_heads_share_key_heads),
        KERNEL_CASE(channels_around_a_piece_of_work),
        KERNEL_CASE(columns_around_a_slice_of_a_head),
        KERNEL_CASE(steps_around_a_tile_of_tokens),
        KERNEL_CASE(many_sequences_in_the_shape_of_a_model),
    };
    return run_on_every_device(cases, COUNT(cases));
}
