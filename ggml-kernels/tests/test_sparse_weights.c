/* Products and look-ups with the sparse types, against the reference and against their twins. */
#include "formats/sparse.h"
#include "reference.h"

typedef struct sparse_case {
    const char *name;
    int32_t bits;
    bool is_in_pairs;
} sparse_case;

/* clang-format off */
static const sparse_case sparse_cases[] = {
    {"Q8_0_MASK16", 8},   {"Q8_0_MASK16", 8, true},  {"Q8_0_MASK16", 16, true}, {"Q8_0_MASK11", 4, true},
    {"Q8_0_MASK1", 16},   {"Q8_0_MASK32", 8},        {"F16_MASK13", 8},         {"BF16_MASK16", 8, true},
    {"BF16_MASK32", 16},  {"Q4_0_BLOCKS8", 8},       {"Q4_0_BLOCKS1", 8},       {"Q4_0_BLOCKS32", 4},
    {"Q4_0_BLOCKS20", 16}, {"Q8_0_BLOCKS24", 8},     {"Q8_0_BLOCKS5", 16},
};
/* clang-format on */

static const sparse_case *const end_of_cases = sparse_cases + COUNT(sparse_cases);

static matrix_spec begin_case(rig *r, const sparse_case *c, int32_t n_tokens, int32_t n_rows,
                              int32_t n_cols) {
    begin_scenario(r, n_tokens, "%s%s [%d][%d], %d bits", c->name, c->is_in_pairs ? " in pairs" : "", n_rows,
                   n_cols, c->bits);
    r->options.activation_bits = c->bits;
    return (matrix_spec){infer_type_named(c->name), n_rows, n_cols, .is_in_pairs = c->is_in_pairs};
}

/* After run_op. `steps` are the op's own. */
static void expect_bits_of_twins(rig *r, op *node, product_step *const *steps, size_t n_steps) {
    if (r->gpu)
        return;
    const size_t n = count_floats(r, node->outputs[0]);
    float *found =
        memcpy(take_memory(r, n, sizeof *found), row_of(r, node->outputs[0], 0), n * sizeof *found);
    for (size_t i = 0; i < n_steps; i++)
        steps[i]->matrix = add_twin(r, steps[i]->matrix);
    run_op(r, node);
    expect_same_bits(r, "twins", found, row_of(r, node->outputs[0], 0), n);
}

static void check_product(rig *r, matrix_spec spec, const int32_t *batches, size_t n_batches) {
    op node = {OP_LINEAR, .linear = {.products = {{add_matrix(r, spec)}}, .n_products = 1}};
    node.inputs[0] = add_lossless_value(r, spec.n_cols);
    node.outputs[0] = add_value(r, spec.n_rows);
    repeat_rows(r, node.inputs[0]);
    check_linear(r, &node, INPUT_LOSSLESS);
    expect_same_in_batches(r, &node, batches, n_batches);
    expect_reproducible(r, &node);
    run_op(r, &node);
    expect_bits_of_twins(r, &node, (product_step *[]){node.linear.products}, 1);
}

/* Rows have several chunks, even of kept blocks alone, and a mask of blocks has two words. */
static void every_kernel_gives_the_twins_bits(rig *r) {
    static const int32_t batches[] = {2, 3, 4, 7, 16};
    for (const sparse_case *c = sparse_cases; c < end_of_cases; c++)
        check_product(r, begin_case(r, c, 18, 35, 35 * 32), batches, r->gpu ? 2 : COUNT(batches));
}

static void shapes_around_panels_and_chunks(rig *r) {
    static const int32_t shapes[][2] = {{1, 32}, {15, 64}, {16, 256}, {17, 576}, {145, 96}};
    for (const sparse_case *c = sparse_cases; c < end_of_cases; c++)
        for (size_t i = 0; i < COUNT(shapes); i++)
            check_product(r, begin_case(r, c, 2, shapes[i][0], shapes[i][1]), NULL, 0);
}

/* Up to 128 tokens take one of two kernels, and more have the weights expanded for cuBLAS. */
static void batches_around_the_kernels_of_a_gpu(rig *r) {
    static const int32_t batches[] = {8, 9, 33};
    for (const sparse_case *c = sparse_cases; c < end_of_cases; c += is_real_gpu(r) ? 1 : 2)
        check_product(r, begin_case(r, c, 130, 35, 288), batches, COUNT(batches));
}

/* A level of -128 meets codes of ±127. */
static void extreme_levels_do_not_overflow(rig *r) {
    for (const sparse_case *c = sparse_cases; c < end_of_cases; c++) {
        matrix_spec spec = begin_case(r, c, 2, N_EXTREME_ROWS, 64);
        spec.is_extreme = true;
        op node = {OP_LINEAR, .linear = {.products = {{add_matrix(r, spec)}}, .n_products = 1}};
        node.inputs[0] = add_value(r, spec.n_cols);
        node.outputs[0] = add_value(r, spec.n_rows);
        for (int32_t i = 0; i < 2 * spec.n_cols; i++)
            row_of(r, node.inputs[0], 0)[i] = (i < spec.n_cols ? 127.0f : -127.0f) / 64;
        check_linear(r, &node, INPUT_LOSSLESS);
        expect_reproducible(r, &node);
    }
}

/* The two matrices are slices of a fused one, and of different types. */
static void a_gated_product_with_all_its_steps(rig *r) {
    const int32_t n_rows = 48, n_cols = 192;
    for (const sparse_case *c = sparse_cases; c < end_of_cases; c++) {
        matrix_spec spec = begin_case(r, c, 5, n_rows, n_cols);
        spec.run_rows = SPARSE_TILE_ROWS;
        spec.period_rows = 3 * SPARSE_TILE_ROWS;
        op node = {OP_LINEAR, .linear = {.n_products = 2, .is_gated = true}};
        product_step *gate = node.linear.products, *up = gate + 1;
        *gate = (product_step){add_matrix(r, spec), add_floats(r, n_rows, 1, -1, 1), ACTIVATION_SILU};
        spec.type = infer_type_named(sparse_cases[end_of_cases - 1 - c].name);
        *up = (product_step){add_matrix(r, spec), .map = add_map(r, n_cols)};
        node.linear.norm = add_norm(r, n_cols, false);
        node.inputs[0] = add_random_value(r, n_cols, 1);
        node.inputs[1] = add_random_value(r, n_rows, 1);
        node.outputs[0] = add_value(r, n_rows);
        check_linear(r, &node, INPUT_ANY);
        expect_reproducible(r, &node);
        run_op(r, &node);
        expect_bits_of_twins(r, &node, (product_step *[]){gate, up}, 2);
    }
}

/* Each expert gets a tile of tokens that are not evenly spaced. */
static void experts_give_the_twins_bits(rig *r) {
    const int32_t width = 544, n_hidden = 32, n_experts = 2;
    for (const sparse_case *c = sparse_cases; c < end_of_cases; c++) {
        matrix_spec spec = begin_case(r, c, 36, n_hidden, width);
        spec.n_matrices = n_experts;
        op node = {OP_EXPERTS, .experts = {.gate.function = ACTIVATION_SILU, .routing.n_used = 1}};
        node.experts.gate.matrix = add_matrix(r, spec);
        node.experts.up.matrix = add_matrix(r, spec);
        spec.n_rows = width;
        spec.n_cols = n_hidden;
        node.experts.down.matrix = add_matrix(r, spec);
        node.inputs[0] = add_random_value(r, width, 1);
        node.inputs[2] = add_random_value(r, n_experts, 2);
        node.outputs[0] = add_value(r, width);
        run_op(r, &node);
        expect_bits_of_twins(r, &node,
                             (product_step *[]){&node.experts.gate, &node.experts.up, &node.experts.down}, 3);
    }
}

static void embeddings_are_the_decoded_rows(rig *r) {
    static const int32_t tokens[] = {0, 15, 16, 34, 7}, positions[COUNT(tokens)] = {0};
    for (size_t i = 0; i < 2 * COUNT(sparse_cases); i++) {
        matrix_spec spec = begin_case(r, &sparse_cases[i / 2], COUNT(tokens), 35, 576);
        spec.is_table = i % 2;
        const op node = {OP_EMBED, .outputs = {add_value(r, spec.n_cols)}, .embed = {add_matrix(r, spec)}};
        const program p = build_program(r, &node, 1);
        run_program(r, &p, &(step_batch){tokens, positions, COUNT(tokens)});
        for (size_t t = 0; t < COUNT(tokens); t++)
            expect_same_bits(r, spec.is_table ? "table" : "matrix", row_of(r, node.outputs[0], (int32_t)t),
                             weight_of(node.embed.table)->floats + tokens[t] * spec.n_cols,
                             (size_t)spec.n_cols);
    }
}

/* With a few bytes for each group of a panel, and whatever a mask of neurons would like to skip. */
static void packed_weights_are_about_as_small_as_the_file(rig *r) {
    for (const sparse_case *c = sparse_cases; c < end_of_cases; c++) {
        const matrix_spec spec = begin_case(r, c, 1, 16, 4096);
        const size_t file_bytes = 16 * type_row_bytes(spec.type, 4096);
        for (weight_skips skips = SKIPS_NOTHING; skips <= SKIPS_COLUMNS; skips++) {
            const op_weight matrix = {{spec.type, NULL, 4096, 16, 1, 16, 16}, WEIGHT_MATRIX, .skips = skips};
            assert_true(r->device->packed_bytes(r->device, &matrix) <= file_bytes + 5 * 4096 / 32 + 64);
        }
    }
}

int main(void) {
    const kernel_case cases[] = {
        KERNEL_CASE(every_kernel_gives_the_twins_bits),
        KERNEL_CASE(shapes_around_panels_and_chunks),
        KERNEL_CASE_ON(ON_GPU, batches_around_the_kernels_of_a_gpu),
        KERNEL_CASE(extreme_levels_do_not_overflow),
        KERNEL_CASE(a_gated_product_with_all_its_steps),
        KERNEL_CASE_ON(ON_CPU, experts_give_the_twins_bits),
        KERNEL_CASE(embeddings_are_the_decoded_rows),
        KERNEL_CASE_ON(ON_CPU, packed_weights_are_about_as_small_as_the_file),
    };
    return run_on_every_device(cases, COUNT(cases));
}
