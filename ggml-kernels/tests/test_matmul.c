/* One matrix times a batch, for every type and every width of activations. */
#include "formats/rotation.h"
#include "reference.h"

/* Batches that take different kernels on some layer. The second is two tiles of AMX, which overlap. */
enum {
    FEW_TOKENS = 6,
    MANY_TOKENS = 17,
    WGMMA_TOKENS = 66
};

typedef struct product_case {
    const type_info *type;
    int32_t bits;
} product_case;

/* BF16 is the only float type that may round activations. */
static bool has_two_widths(const rig *r, const type_info *type) {
    return r->gpu ? has_integer_kernel(type) && has_family(r, FAMILY_INT8)
                  : type->unpack || type->type == TYPE_BF16;
}

static bool has_four_bits(const rig *r, const type_info *type) {
    return type->type == TYPE_Q4_0 || (type->type == TYPE_W4A4 && has_two_widths(r, type));
}

/* Steps through the cases, starting from zeros. The families of sm_90 add nothing for types without tiles. */
static bool next_case(const rig *r, product_case *c) {
    if (c->bits == 4 || (c->bits == 8 && has_two_widths(r, c->type))) {
        c->bits *= 2;
        return true;
    }
    do
        *c = (product_case){next_type(c->type), 8};
    while (c->type && has_family(r, FAMILY_WGMMA) && !is_tiled(c->type));
    c->bits = c->type && has_four_bits(r, c->type) ? 4 : 8;
    return c->type;
}

static int32_t whole_blocks(product_case c, int32_t n_cols) {
    return (int32_t)align_up((size_t)n_cols, (size_t)c.type->block_size);
}

/* Begins a scenario whose input is lossless, until the caller changes it. */
static op begin_product(rig *r, product_case c, int32_t n_tokens, matrix_spec spec) {
    spec.type = c.type;
    spec.n_cols = whole_blocks(c, spec.n_cols);
    begin_scenario(r, n_tokens, "%s [%d][%d], %d bits", c.type->name, spec.n_rows, spec.n_cols, c.bits);
    r->options.activation_bits = c.bits;
    op node = {OP_LINEAR, .linear = {.products = {{add_matrix(r, spec)}}, .n_products = 1}};
    node.inputs[0] = add_lossless_value(r, spec.n_cols);
    node.outputs[0] = add_value(r, spec.n_rows);
    return node;
}

static void check_shape(rig *r, product_case c, int32_t n_tokens, matrix_spec spec) {
    op node = begin_product(r, c, n_tokens, spec);
    check_linear(r, &node, INPUT_LOSSLESS);
    expect_reproducible(r, &node);
}

/* ---- Shapes ---- */

static void rows_around_panels_and_tiles(rig *r) {
    static const int32_t counts[] = {1, 15, 16, 17, 127, 128, 129};
    for (product_case c = {0}; next_case(r, &c);)
        for (size_t i = 0; i < COUNT(counts); i++)
            check_shape(r, c, 5, (matrix_spec){.n_rows = counts[i], .n_cols = 64});
}

/* On several threads, tiles grow only when there are many for each. */
static void enough_rows_for_the_largest_tiles(rig *r) {
    for (product_case c = {0}; next_case(r, &c);)
        check_shape(r, c, 4, (matrix_spec){.n_rows = 17 * 128 + (int32_t)c.type->type % 3 - 1, .n_cols = 32});
}

static void columns_around_blocks_and_chunks(rig *r) {
    static const int32_t edges[] = {32, 256, 512, 1024, 2048};
    for (product_case c = {0}; next_case(r, &c);) {
        const int32_t block = c.type->block_size;
        for (size_t i = 0; i < COUNT(edges); i++)
            for (int32_t n_cols = edges[i] - block; n_cols <= edges[i] + block; n_cols += block)
                if (n_cols > 0 && n_cols % block == 0)
                    check_shape(r, c, 5, (matrix_spec){.n_rows = 17, .n_cols = n_cols});
    }
}

static void float_rows_of_any_length(rig *r) {
    for (product_case c = {0}; next_case(r, &c);)
        for (int32_t n_cols = 1; n_cols <= 17 && !c.type->unpack; n_cols++)
            check_shape(r, c, 4, (matrix_spec){.n_rows = 3, .n_cols = n_cols});
}

static void tokens_around_tiles(rig *r) {
    static const int32_t counts[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 13, 255, 256, 257, 258};
    for (product_case c = {0}; next_case(r, &c);)
        for (size_t i = 0; i < COUNT(counts); i++)
            check_shape(r, c, counts[i], (matrix_spec){.n_rows = 17, .n_cols = counts[i] < 16 ? 288 : 32});
}

/* AMX takes 16 or 32 tokens at a time, and each of its kernels has its own way with a ragged end. */
static void tokens_around_matrix_tiles(rig *r) {
    static const int32_t counts[] = {15, 16, 17, 31, 32, 33, 47, 48, 49};
    for (product_case c = {0}; next_case(r, &c);)
        for (size_t i = 0; i < COUNT(counts) && c.bits <= 8; i++)
            check_shape(r, c, counts[i], (matrix_spec){.n_rows = 9, .n_cols = 96});
}

static void many_tokens_across_panels_and_chunks(rig *r) {
    for (product_case c = {0}; next_case(r, &c);)
        if (c.bits <= 8)
            check_shape(r, c, 33, (matrix_spec){.n_rows = 17, .n_cols = 531});
}

/* Expert 1 gets every `period`th token and expert 0 the rest, so their rows are evenly spaced or not. Each
 * token must get the bits that it gets alone; test_linear.c checks that those are right. */
static void check_scattered_tokens(rig *r, product_case c, int32_t period) {
    const int32_t n_tokens = 34, width = whole_blocks(c, 531), n_hidden = 16;
    begin_scenario(r, n_tokens, "%s experts, %d bits, period %d", c.type->name, c.bits, period);
    r->options.activation_bits = c.bits;
    op node = {OP_EXPERTS, .experts.routing.n_used = 1};
    node.experts.gate.matrix = node.experts.up.matrix =
        add_matrix(r, (matrix_spec){c.type, n_hidden, width, 2});
    node.experts.down.matrix = add_matrix(r, (matrix_spec){infer_type_info(TYPE_F32), width, n_hidden, 2});
    node.inputs[0] = add_random_value(r, width, 1);
    node.inputs[2] = add_random_value(r, 2, 1);
    const int32_t together = node.outputs[0] = add_value(r, width);
    for (int32_t token = 0; token < n_tokens; token++)
        row_of(r, node.inputs[2], token)[token % period == 1] = 2;
    run_op(r, &node);

    node.outputs[0] = add_value(r, width);
    r->options.max_rows = 1;
    const program alone = build_program(r, &node, 1);
    for (int32_t token = 0; token < n_tokens; token++) {
        memmove(row_of(r, node.inputs[0], 0), row_of(r, node.inputs[0], token),
                (size_t)width * sizeof(float));
        memmove(row_of(r, node.inputs[2], 0), row_of(r, node.inputs[2], token), 2 * sizeof(float));
        run_program(r, &alone, &(step_batch){.n_rows = 1});
        assert_true(isfinite(*row_of(r, together, token)));
        expect_same_bits(r, "alone", row_of(r, node.outputs[0], 0), row_of(r, together, token),
                         (size_t)width);
    }
}

static void an_experts_tokens_may_lie_anywhere(rig *r) {
    for (product_case c = {0}; next_case(r, &c);)
        for (int32_t period = 2; period <= 3 && c.bits <= 8; period++)
            check_scattered_tokens(r, c, period);
}

static void rows_sliced_from_a_larger_tensor(rig *r) {
    for (product_case c = {0}; next_case(r, &c);) {
        check_shape(r, c, 5, (matrix_spec){.n_rows = 35, .n_cols = 64, .run_rows = 5, .period_rows = 12});
        check_shape(r, c, 5, (matrix_spec){.n_rows = 72, .n_cols = 64, .run_rows = 24, .period_rows = 48});
    }
}

/* ---- Shapes for a GPU ---- */

static void check_large_shape(rig *r, product_case c, int32_t n_tokens, int32_t n_rows, int32_t n_cols) {
    op node = begin_product(r, c, n_tokens, (matrix_spec){.n_rows = n_rows, .n_cols = n_cols});
    repeat_rows(r, node.inputs[0]);
    check_linear(r, &node, INPUT_LOSSLESS);
    expect_reproducible(r, &node);
}

/* There is time for every shape and every type, but for every pair only with tiles on a real GPU. */
static bool is_in_sample(const rig *r, product_case c, size_t shape, size_t period) {
    if (is_real_gpu(r) && is_tiled(c.type) && has_family(r, TILE_FAMILIES))
        return true;
    return c.type->type == TYPE_Q4_0 || (c.type->type == TYPE_W4A4 && c.bits <= 8) ||
           (c.type->type + shape) % period == 0;
}

static void tokens_around_the_tiles_of_a_gpu(rig *r) {
    static const int32_t counts[] = {1,  2,  7,   8,   9,   15,  16,  17,  31,  32,  33,  63,
                                     64, 65, 127, 128, 129, 255, 256, 257, 385, 515, 1160};
    for (product_case c = {0}; next_case(r, &c);)
        for (size_t i = 0; i < COUNT(counts); i++)
            if (is_in_sample(r, c, i, 5))
                check_large_shape(r, c, counts[i], 41, 288);
}

/* Each count of tokens takes another family, or another size of tile. */
static void check_shapes(rig *r, const int32_t (*shapes)[2], size_t n_shapes, size_t period) {
    static const int32_t counts[] = {1, 3, 20, 70, 260};
    for (product_case c = {0}; next_case(r, &c);)
        for (size_t i = 0; i < n_shapes * COUNT(counts); i++)
            if (is_in_sample(r, c, i, period) && (is_real_gpu(r) || counts[i % COUNT(counts)] < 256))
                check_large_shape(r, c, counts[i % COUNT(counts)], shapes[i / COUNT(counts)][0],
                                  shapes[i / COUNT(counts)][1]);
}

static void rows_around_the_bands_of_a_gpu(rig *r) {
    static const int32_t shapes[][2] = {{63, 160}, {64, 128}, {129, 96}, {255, 32}, {257, 384}, {530, 256}};
    check_shapes(r, shapes, COUNT(shapes), 7);
}

static void long_rows_are_split_among_blocks(rig *r) {
    static const int32_t shapes[][2] = {{5, 4096}, {33, 2080}, {16, 14368}};
    check_shapes(r, shapes, COUNT(shapes) - !is_real_gpu(r), 7);
}

/* Blocks take several items, or several panels, one after another. */
static void more_rows_than_a_gpu_takes_at_once(rig *r) {
    const int32_t n_rows = is_real_gpu(r) ? 70001 : 4101;
    for (product_case c = {0}; next_case(r, &c);)
        for (int32_t n_tokens = 1; n_tokens < 100 && c.type->type == TYPE_Q4_0; n_tokens = 8 * n_tokens + 1)
            check_large_shape(r, c, n_tokens, n_rows, 32);
}

/* One matrix serves batches of all sizes, since making it takes longer than they do. */
static void matrices_of_real_models(rig *r) {
    static const int32_t shapes[][2] = {{4096, 2048}, {1024, 8192}, {11008, 768}, {256, 28672}};
    static const int32_t counts[] = {512, 1, 4, 16, 48, 130, 300};
    static const tensor_type types[] = {TYPE_Q4_0, TYPE_Q4_K, TYPE_Q6_K, TYPE_IQ4_NL};
    for (size_t i = 0; i < COUNT(shapes); i++) {
        const bool is_dense = i == 0 && !has_family(r, TILE_FAMILIES);
        const product_case c = {infer_type_info(is_dense ? TYPE_F16 : types[i]), 16};
        if (!is_chosen("INFER_TEST_TYPE", c.type->name))
            continue;
        op node =
            begin_product(r, c, counts[0], (matrix_spec){.n_rows = shapes[i][0], .n_cols = shapes[i][1]});
        repeat_rows(r, node.inputs[0]);
        for (; r->options.activation_bits >= (has_two_widths(r, c.type) ? 8 : 16);
             r->options.activation_bits -= 8) {
            check_linear(r, &node, INPUT_LOSSLESS);
            expect_same_in_batches(r, &node, counts, COUNT(counts));
        }
    }
}

/* ---- Numbers ---- */

static int32_t count_tokens(const rig *r, int32_t bits, size_t turn) {
    if ((has_family(r, FAMILY_WGMMA) || (has_family(r, FAMILY_INT8) && bits <= 8)) && turn < 2)
        return WGMMA_TOKENS;
    return bits <= 8 ? MANY_TOKENS : FEW_TOKENS;
}

/* With one term in each sum, the bound is far below one step of a code. */
static void each_weight_alone(rig *r) {
    for (product_case c = {0}; next_case(r, &c);) {
        const int32_t n = whole_blocks(c, r->gpu ? 160 : 64);
        op node = begin_product(r, c, n, (matrix_spec){.n_rows = 16, .n_cols = n});
        for (int32_t token = 0; token < n; token++)
            for (int32_t i = 0; i < n; i++)
                row_of(r, node.inputs[0], token)[i] = i == token ? -3 : 0;
        check_linear(r, &node, INPUT_LOSSLESS);
    }
}

/* The reference rotates the activations, as kernels do. This holds both to the weights that the file means.
 */
static void a_rotated_type_multiplies_its_decoded_rows(rig *r) {
    const int32_t n_rows = 16, n_cols = 448;
    for (product_case c = {0}; next_case(r, &c);) {
        if (!c.type->is_rotated || (c.bits != 16 && has_two_widths(r, c.type)))
            continue;
        op node = begin_product(r, c, 1, (matrix_spec){.n_rows = n_rows, .n_cols = n_cols});
        const product_step *step = node.linear.products;
        const estimate *x = read_value(r, node.inputs[0]);
        estimate *expected = take_memory(r, (size_t)n_rows, sizeof *expected);
        multiply(expected, r, step, 0, x, INPUT_ANY);
        for (int32_t row = 0; row < n_rows; row++) {
            expected[row].value = 0;
            for (int32_t i = 0; i < n_cols; i++) {
                const double term = weight_of(step->matrix)->floats[row * n_cols + i] * x[i].value;
                expected[row].value += term;
                expected[row].error += 3 * ROUNDOFF * fabs(term); /* of decoding */
            }
        }
        run_op(r, &node);
        expect_row(r, node.outputs[0], 0, expected);
    }
}

/* With one term in each sum, the bound tells rounding an activation to BF16 or F16 from cutting it off. */
static void each_activation_alone(rig *r) {
    const int32_t n = r->gpu ? 96 : 64;
    for (product_case c = {0}; next_case(r, &c);) {
        if (c.type->type != TYPE_BF16 && !(r->gpu && c.type->block_size <= 32))
            continue;
        op node = begin_product(r, c, n, (matrix_spec){.n_rows = 16, .n_cols = n});
        for (int32_t token = 0; token < n; token++)
            for (int32_t i = 0; i < n; i++)
                row_of(r, node.inputs[0], token)[i] = i == token ? random_between(r, -2, 2) : 0;
        check_linear(r, &node, INPUT_ANY);
        if (r->gpu)
            expect_reproducible(r, &node);
    }
}

/* On tiles, the weights' errors would hide that difference. But an input a little short of a lossless one
 * must round to it, as F16 and as bytes, and so give the same bits. */
static void tiles_take_activations_rounded_to_nearest(rig *r) {
    static const int32_t counts[] = {1, MANY_TOKENS, WGMMA_TOKENS};
    for (product_case c = {0}; next_case(r, &c);) {
        const bool can_be_lossless = is_tiled(c.type) && !c.type->is_rotated && c.bits > 4;
        for (size_t i = 0; i < COUNT(counts) && can_be_lossless && has_family(r, FAMILY_MMA); i++) {
            op node = begin_product(r, c, counts[i], (matrix_spec){.n_rows = 16, .n_cols = 256});
            run_op(r, &node);
            const int32_t lossless = node.outputs[0];
            float *x = row_of(r, node.inputs[0], 0);
            for (size_t j = 0; j < count_floats(r, node.inputs[0]); j++)
                x[j] *= fabsf(x[j]) < 127.0f / 64 ? 1 - 0x1p-13f : 1;
            node.outputs[0] = add_value(r, 16);
            run_op(r, &node);
            expect_same_bits(r, "nudged", row_of(r, node.outputs[0], 0), row_of(r, lossless, 0),
                             count_floats(r, lossless));
        }
    }
}

/* The largest sums that a chain of 16-bit additions can meet. The sign changes every 2^k columns, or never.
 */
static void extreme_codes_do_not_overflow(rig *r) {
    static const int32_t sign_bits[] = {0, 1, 2, 4, 16, 32};
    for (product_case c = {0}; next_case(r, &c);) {
        for (size_t i = 0; i < COUNT(sign_bits); i++) {
            const int32_t n_tokens = count_tokens(r, i == 0 ? c.bits : 16, i);
            op node = begin_product(
                r, c, n_tokens, (matrix_spec){.n_rows = N_EXTREME_ROWS, .n_cols = 512, .is_extreme = true});
            for (int32_t token = 0; token < n_tokens; token++)
                for (int32_t col = 0; col < 512; col++)
                    row_of(r, node.inputs[0], token)[col] =
                        ((col & sign_bits[i]) != 0) == (token + i) % 2 ? 127 : -127;
            for (int32_t token = 0; token < n_tokens && c.type->is_rotated; token++)
                infer_rotation_undo(row_of(r, node.inputs[0], token), 512);
            check_linear(r, &node, INPUT_LOSSLESS);
            expect_reproducible(r, &node);
        }
    }
}

static void activations_of_any_size(rig *r) {
    static const float magnitudes[] = {1, 0, 1e-20f, 1e20f, 1, 1, 1, 1};
    const int32_t n_cols = 768, n_kinds = COUNT(magnitudes);
    for (product_case c = {0}; next_case(r, &c);) {
        const int32_t n_tokens = count_tokens(r, c.bits, 0) == WGMMA_TOKENS ? 9 * n_kinds
                                 : c.bits <= 8                              ? 2 * n_kinds
                                                                            : n_kinds;
        op node = begin_product(r, c, n_tokens, (matrix_spec){.n_rows = 33, .n_cols = n_cols});
        const int32_t x = node.inputs[0];
        for (int32_t token = 0; token < n_tokens; token++)
            for (int32_t i = 0; i < n_cols; i++)
                row_of(r, x, token)[i] = random_between(r, -1, 1) * magnitudes[token % n_kinds];
        row_of(r, x, 4)[300] = 3e4f;
        row_of(r, x, 5)[n_cols - 1] = -1e12f;
        memset(row_of(r, x, 6) + 224, 0, 288 * sizeof(float));
        for (int32_t i = 0; i < n_cols; i++)
            row_of(r, x, 7)[i] *= ldexpf(1, -(i / 32 % 12));
        check_linear(r, &node, INPUT_ANY);
        expect_reproducible(r, &node);
    }
}

/* The loud block meets weights of zero, so that the bound is that of the quiet one alone. */
static void a_quiet_block_beside_a_loud_one_keeps_its_precision(rig *r) {
    for (product_case c = {0}; next_case(r, &c);) {
        const int32_t block = whole_blocks(c, 32), n_tokens = 20;
        op node = begin_product(r, c, n_tokens,
                                (matrix_spec){.n_rows = 16, .n_cols = 2 * block, .n_zero_cols = block});
        for (int32_t token = 0; token < n_tokens; token++)
            for (int32_t i = block; i < 2 * block; i++)
                row_of(r, node.inputs[0], token)[i] = ldexpf(random_between(r, -1, 1), -token);
        check_linear(r, &node, INPUT_ANY);
    }
}

static void a_value_that_is_not_finite_spoils_its_token_alone(rig *r) {
    static const float poisons[] = {NAN, INFINITY, -INFINITY};
    const int32_t n_rows = N_EXTREME_ROWS;
    for (product_case c = {0}; next_case(r, &c);) {
        for (int32_t i = 0; i < 3; i++) {
            const int32_t n_tokens = count_tokens(r, c.bits, (size_t)i);
            op node = begin_product(r, c, n_tokens,
                                    (matrix_spec){.n_rows = n_rows, .n_cols = 512, .is_extreme = i == 1});
            run_op(r, &node);
            const float *clean = row_of(r, node.outputs[0], 0);
            const int32_t out = node.outputs[0] = add_value(r, n_rows);
            row_of(r, node.inputs[0], 0)[255 * i] = row_of(r, node.inputs[0], n_tokens - 1)[511 - 255 * i] =
                poisons[i];
            run_op(r, &node);
            expect_same_bits(r, "beside a spoilt token", row_of(r, out, 1), clean + n_rows,
                             (size_t)(n_tokens - 2) * (size_t)n_rows);
            for (int32_t row = 0; row < n_rows; row++)
                if (isfinite(row_of(r, out, 0)[row]) || isfinite(row_of(r, out, n_tokens - 1)[row]))
                    fail_msg("%s: %g left output %d finite", r->label, poisons[i], row);
            expect_reproducible(r, &node);
        }
    }
}

int main(void) {
    const kernel_case cases[] = {
        KERNEL_CASE(rows_around_panels_and_tiles),
        KERNEL_CASE_ON(ON_CPU, enough_rows_for_the_largest_tiles),
        KERNEL_CASE(columns_around_blocks_and_chunks),
        KERNEL_CASE(float_rows_of_any_length),
        KERNEL_CASE_ON(ON_CPU, tokens_around_tiles),
        KERNEL_CASE_ON(ON_CPU, tokens_around_matrix_tiles),
        KERNEL_CASE(many_tokens_across_panels_and_chunks),
        KERNEL_CASE_ON(ON_CPU, an_experts_tokens_may_lie_anywhere),
        KERNEL_CASE(rows_sliced_from_a_larger_tensor),
        KERNEL_CASE_ON(ON_GPU, tokens_around_the_tiles_of_a_gpu),
        KERNEL_CASE_ON(ON_GPU, rows_around_the_bands_of_a_gpu),
        KERNEL_CASE_ON(ON_GPU, long_rows_are_split_among_blocks),
        KERNEL_CASE_ON(ON_GPU, more_rows_than_a_gpu_takes_at_once),
        KERNEL_CASE_ON(ON_REAL_GPU, matrices_of_real_models),
        KERNEL_CASE(each_weight_alone),
        KERNEL_CASE(a_rotated_type_multiplies_its_decoded_rows),
        KERNEL_CASE(each_activation_alone),
        KERNEL_CASE_ON(ON_GPU, tiles_take_activations_rounded_to_nearest),
        KERNEL_CASE(extreme_codes_do_not_overflow),
        KERNEL_CASE(activations_of_any_size),
        KERNEL_CASE(a_quiet_block_beside_a_loud_one_keeps_its_precision),
        KERNEL_CASE(a_value_that_is_not_finite_spoils_its_token_alone),
    };
    return run_on_every_device(cases, COUNT(cases));
}
