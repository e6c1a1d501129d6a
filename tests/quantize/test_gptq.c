/* GPTQ onto every type, judged by the error of a matrix's outputs in double precision. */
#include <math.h>

#include "quantize/gptq.h"
#include "support/support.h"

enum {
    N_COLS = 512, /* two tiles of the algebra */
    N_ROWS = 70,  /* two runs */
    N_TOKENS = 1024
};

static float weights[N_ROWS][N_COLS], stored[N_ROWS][N_COLS], inputs[N_TOKENS][N_COLS];
static float squares[N_COLS][N_COLS];
static double exact_squares[N_COLS][N_COLS];
static uint8_t encoded[N_ROWS * N_COLS * 2];

static float gaussian(uint64_t *state) {
    float sum = -6;
    for (int i = 0; i < 12; i++) {
        *state = *state * 6364136223846793005u + 1442695040888963407u;
        sum += (float)(*state >> 40) * 0x1p-24f;
    }
    return sum;
}

/* Neighbouring inputs are correlated, and a few are far larger than the rest. */
static int make_problem(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int row = 0; row < N_ROWS; row++)
        for (int col = 0; col < N_COLS; col++)
            weights[row][col] = 0.05f * gaussian(&seed);
    for (int token = 0; token < N_TOKENS; token++) {
        float drift = 0;
        for (int col = 0; col < N_COLS; col++) {
            drift = 0.9f * drift + gaussian(&seed);
            inputs[token][col] = drift * (col % 100 == 7 ? 4.0f : 1.0f);
        }
        for (int i = 0; i < N_COLS; i++)
            for (int j = 0; j <= i; j++)
                exact_squares[i][j] += (double)inputs[token][i] * inputs[token][j];
    }
    for (int i = 0; i < N_COLS; i++)
        for (int j = 0; j <= i; j++)
            squares[i][j] = (float)(exact_squares[j][i] = exact_squares[i][j]);
    return 0;
}

static const float (*given_rows)[N_COLS];

static infer_status read_rows(float *out, const model_source *source, size_t tensor, int64_t first_row,
                              int64_t n_rows, infer_error *error) {
    (void)source, (void)tensor, (void)error;
    memcpy(out, given_rows[first_row], (size_t)n_rows * sizeof *given_rows);
    return INFER_OK;
}

static void discard(const model_source *source, size_t tensor) {
    (void)source, (void)tensor;
}

static void decode(const type_info *type, int n_rows) {
    for (int row = 0; row < n_rows; row++)
        infer_decode_row(stored[row], type, encoded + (size_t)row * type_row_bytes(type, N_COLS), N_COLS);
}

/* A sparse type loses half of each row. */
static void calibrate(const type_info *type, void *rows, int n_rows, const input_moments *moments,
                      int32_t n_threads) {
    const gguf_tensor tensor = {.name = "matrix", .shape = {N_COLS, n_rows, 1, 1}};
    const model_source source = {
        .tensors = &tensor, .n_tensors = 1, .read_rows = read_rows, .discard = discard};
    const gptq_job job = {
        &source,           .n_rows = n_rows,      .row_step = 1, .type = type, .pruning = {PRUNE_ROWS, 0.5f},
        .inputs = moments, .n_threads = n_threads};
    infer_error error;
    given_rows = rows;
    assert_ok(infer_gptq_encode(encoded, &job, &error), error);
    decode(type, n_rows);
}

static const input_moments plain_moments = {N_COLS, .n_tokens = N_TOKENS, .squares = squares[0]};

/* Of `stored` against `factor` times the weights, as a share of the outputs' squares. */
static double output_error(double factor, int n_rows) {
    double lost = 0, whole = 0;
    for (int row = 0; row < n_rows; row++) {
        for (int i = 0; i < N_COLS; i++) {
            double met_by_errors = 0, met_by_weights = 0;
            for (int j = 0; j < N_COLS; j++) {
                met_by_errors += exact_squares[i][j] * (factor * weights[row][j] - stored[row][j]);
                met_by_weights += exact_squares[i][j] * factor * weights[row][j];
            }
            lost += met_by_errors * (factor * weights[row][i] - stored[row][i]);
            whole += met_by_weights * factor * weights[row][i];
        }
    }
    return lost / whole;
}

static const type_info *next_quantized(const type_info *type) {
    do
        type = infer_type_next(type);
    while (type && !(type_can_encode(type) && type->codes.bits > 0));
    return type;
}

static void every_type_loses_less_than_with_importance_alone(void **state) {
    (void)state;
    enum {
        FEW_ROWS = 12
    };
    float importance[N_COLS];
    for (int col = 0; col < N_COLS; col++)
        importance[col] = squares[col][col];
    for (const type_info *type = NULL; (type = next_quantized(type));) {
        for (int row = 0; row < FEW_ROWS; row++)
            infer_encode_weighted_row(encoded + (size_t)row * type_row_bytes(type, N_COLS), type,
                                      weights[row], importance, N_COLS);
        decode(type, FEW_ROWS);
        const double plain = output_error(1, FEW_ROWS);
        calibrate(type, weights, FEW_ROWS, &plain_moments, 1);
        if (!(output_error(1, FEW_ROWS) < 0.75 * plain))
            fail_msg("%s: %g against %g", type->name, output_error(1, FEW_ROWS), plain);
    }
}

/* ---- The paper's algorithm, with an explicit inverse ---- */

static double inverse[N_COLS][N_COLS];

static void invert_damped_squares(void) {
    double damping = 0;
    for (int i = 0; i < N_COLS; i++)
        damping += 0.01 * exact_squares[i][i] / N_COLS;
    memcpy(inverse, exact_squares, sizeof inverse);
    for (int i = 0; i < N_COLS; i++)
        inverse[i][i] += damping;
    for (int k = 0; k < N_COLS; k++) { /* Gauss-Jordan, in place */
        const double pivot = inverse[k][k];
        inverse[k][k] = 1;
        for (int j = 0; j < N_COLS; j++)
            inverse[k][j] /= pivot;
        for (int i = 0; i < N_COLS; i++) {
            const double factor = i == k ? 0 : inverse[i][k];
            inverse[i][k] -= factor;
            for (int j = 0; j < N_COLS; j++)
                inverse[i][j] -= factor * inverse[k][j];
        }
    }
}

static float q4_0_step(const float *block) {
    float extreme = 0;
    for (int i = 0; i < 32; i++)
        extreme = fabsf(block[i]) > fabsf(extreme) ? block[i] : extreme;
    return extreme / -8;
}

static float round_to_q4_0(const float *w, int row, int k) {
    static float steps[N_ROWS];
    steps[row] = k % 32 == 0 ? q4_0_step(w + k) : steps[row];
    return steps[row] * fminf(fmaxf(roundf(w[k] / steps[row]), -8), 7);
}

static void round_by_the_paper(float (*round_weight)(const float *w, int row, int k)) {
    invert_damped_squares();
    memcpy(stored, weights, sizeof stored);
    for (int k = 0; k < N_COLS; k++) {
        for (int row = 0; row < N_ROWS; row++) {
            float *w = stored[row];
            const float rounded = round_weight(w, row, k);
            for (int j = k + 1; j < N_COLS; j++)
                w[j] -= (float)((w[k] - rounded) * inverse[k][j] / inverse[k][k]);
            w[k] = rounded;
        }
        for (int i = k + 1; i < N_COLS; i++)
            for (int j = k + 1; j < N_COLS; j++)
                inverse[i][j] -= inverse[i][k] * inverse[k][j] / inverse[k][k];
    }
}

static void q4_0_loses_less_than_by_the_paper(void **state) {
    (void)state;
    round_by_the_paper(round_to_q4_0);
    const double by_the_paper = output_error(1, N_ROWS);
    assert_true(by_the_paper < 0.004); /* half of what plain rounding loses */
    calibrate(infer_type_info(TYPE_Q4_0), weights, N_ROWS, &plain_moments, 1);
    assert_true(output_error(1, N_ROWS) < by_the_paper);
}

/* SparseGPT: at the start of each 128 columns, the half of them that would cost least is chosen. */
static float prune_half(const float *w, int row, int k) {
    enum {
        SPAN = 128
    };
    static double costs[N_ROWS][SPAN];
    for (int j = 0; j < SPAN && k % SPAN == 0; j++)
        costs[row][j] = (double)w[k + j] * w[k + j] / inverse[k + j][k + j];
    int n_cheaper = 0;
    for (int j = 0; j < SPAN; j++)
        n_cheaper += costs[row][j] < costs[row][k % SPAN];
    return n_cheaper < SPAN / 2 ? 0 : w[k];
}

static void pruning_loses_less_than_by_the_paper(void **state) {
    (void)state;
    round_by_the_paper(prune_half);
    const double by_the_paper = output_error(1, N_ROWS);
    const tensor_type twins[] = {TYPE_F16, TYPE_BF16, TYPE_Q8_0};
    for (size_t i = 0; i < COUNT(twins); i++) {
        calibrate(infer_sparse_type(SPARSE_BITMASK, infer_type_info(twins[i]), FULL_CAPACITY / 2), weights,
                  N_ROWS, &plain_moments, 1);
        assert_true(output_error(1, N_ROWS) < by_the_paper);
    }
}

/* ---- Goals ---- */

/* Damping holds the weights back a little. Unmoved ones would lose 1/9. */
static void weights_make_up_for_shrunken_inputs(void **state) {
    (void)state;
    static float with_goal[N_COLS * N_COLS];
    input_moments moments = {N_COLS, N_COLS, N_TOKENS, GOAL_INPUTS, squares[0], with_goal};
    for (int i = 0; i < N_COLS; i++)
        for (int j = 0; j < N_COLS; j++)
            with_goal[i * N_COLS + j] = (float)(1.5 * exact_squares[i][j]);
    calibrate(infer_type_info(TYPE_Q8_0), weights, N_ROWS, &moments, 1);
    assert_true(output_error(1.5, N_ROWS) < 0.01);

    moments.goal = GOAL_OUTPUTS;
    moments.goal_cols = N_ROWS;
    for (int i = 0; i < N_COLS; i++) {
        for (int row = 0; row < N_ROWS; row++) {
            double sum = 0;
            for (int j = 0; j < N_COLS; j++)
                sum += 1.5 * exact_squares[i][j] * weights[row][j];
            with_goal[i * N_ROWS + row] = (float)sum;
        }
    }
    calibrate(infer_type_info(TYPE_Q8_0), weights, N_ROWS, &moments, 1);
    assert_true(output_error(1.5, N_ROWS) < 0.01);
}

/* ---- Edges ---- */

static double weight_error(const float *found, const float *wanted) {
    double lost = 0;
    for (int col = 0; col < N_COLS; col++)
        lost += ((double)found[col] - wanted[col]) * ((double)found[col] - wanted[col]);
    return lost;
}

/* The moments of an expert that never fired, and of a text of one token. */
static void odd_rows_and_inputs_give_sensible_blocks(void **state) {
    (void)state;
    static float none[N_COLS][N_COLS], single[N_COLS][N_COLS], rows[4][N_COLS];
    const float *zeros = none[0];
    for (int i = 0; i < N_COLS; i++) {
        rows[1][i] = 1e-30f * weights[0][i];
        rows[2][i] = i == 5 ? 60000 : weights[0][i];
        rows[3][i] = weights[0][i];
        for (int j = 0; j <= i; j++)
            single[i][j] = 1e6f * inputs[0][i] * inputs[0][j];
    }
    const input_moments cases[] = {{N_COLS, .squares = none[0]},
                                   {N_COLS, .n_tokens = 1, .squares = single[0]}};
    for (const type_info *type = NULL; (type = next_quantized(type));) {
        infer_encode_row(encoded, type, rows[3], N_COLS);
        decode(type, 1);
        const double plain = weight_error(stored[0], rows[3]);
        for (size_t i = 0; i < COUNT(cases); i++) {
            calibrate(type, rows, COUNT(rows), &cases[i], 1);
            if (!(weight_error(stored[0], zeros) == 0 && weight_error(stored[1], zeros) < 1e-12 &&
                  weight_error(stored[2], rows[2]) < weight_error(zeros, rows[2]) &&
                  weight_error(stored[3], rows[3]) < 1.25 * plain))
                fail_msg("%s with %d tokens", type->name, (int)i);
        }
    }
}

static void the_bytes_do_not_depend_on_the_threads(void **state) {
    (void)state;
    static uint8_t first[sizeof encoded];
    calibrate(infer_type_info(TYPE_Q4_K), weights, N_ROWS, &plain_moments, 1);
    memcpy(first, encoded, sizeof first);
    memset(encoded, 0, N_ROWS * type_row_bytes(infer_type_info(TYPE_Q4_K), N_COLS));
    calibrate(infer_type_info(TYPE_Q4_K), weights, N_ROWS, &plain_moments, 3);
    assert_memory_equal(encoded, first, sizeof first);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_loses_less_than_with_importance_alone),
        cmocka_unit_test(q4_0_loses_less_than_by_the_paper),
        cmocka_unit_test(pruning_loses_less_than_by_the_paper),
        cmocka_unit_test(weights_make_up_for_shrunken_inputs),
        cmocka_unit_test(odd_rows_and_inputs_give_sensible_blocks),
        cmocka_unit_test(the_bytes_do_not_depend_on_the_threads),
    };
    return cmocka_run_group_tests(tests, make_problem, NULL);
}
