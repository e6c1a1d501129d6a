/* What OP_LINEAR and OP_LINEAR_BY_HEAD build around their products. */
#include "integers.h"
#include "reference.h"

enum {
    N_COLS = 256
};

/* ---- Linear ---- */

static product_step add_product(rig *r, const type_info *type, int32_t n_rows, bool has_bias,
                                activation function) {
    const op_weight *matrix = add_matrix(r, (matrix_spec){type, n_rows, N_COLS});
    return (product_step){matrix, has_bias ? add_floats(r, n_rows, 1, -1, 1) : NULL, function};
}

static void every_mix_of_steps(rig *r) {
    const type_info *type = NULL;
    for (int32_t mix = 0; mix < 96; mix++) {
        const bool has_bias = mix & 1, is_gated = mix & 2, has_residual = mix & 4;
        const int32_t bits = mix & 8 ? 16 : 8, norm = mix / 16 % 3, n_rows = 37;
        const activation function = (activation)(mix % N_ACTIVATIONS);
        begin_scenario(r, mix < 48 ? 2 : 7, "mix %d, %s", mix, cycle(&type)->name);
        r->options.activation_bits = bits;
        op node = {OP_LINEAR, .linear = {.n_products = 1 + is_gated, .is_gated = is_gated}};
        node.linear.products[0] = add_product(r, type, n_rows, has_bias, function);
        if (is_gated)
            node.linear.products[1] = add_product(r, cycle(&type), n_rows, has_bias, ACTIVATION_NONE);
        if (mix % 5 < 2)
            node.linear.products[mix % 5 * is_gated].scales = add_floats(r, 1, 1, -2, 2);
        if (norm)
            node.linear.norm = add_norm(r, N_COLS, norm == 2);
        node.inputs[0] = add_lossless_value(r, N_COLS);
        node.inputs[1] = has_residual ? add_random_value(r, n_rows, 4) : 0;
        node.outputs[0] = add_value(r, n_rows);
        check_linear(r, &node, norm ? INPUT_ANY : INPUT_LOSSLESS);
        expect_reproducible(r, &node);
    }
}

static void several_outputs_of_mixed_types(rig *r) {
    static const int32_t widths[MAX_OP_VALUES] = {65, 1, 16, 31}, token_counts[] = {1, 2, 3, 4, 9, 257};
    const type_info *type = NULL;
    for (size_t t = 0; t < COUNT(token_counts); t++) {
        for (int32_t n_products = 2; n_products <= MAX_OP_VALUES; n_products++) {
            begin_scenario(r, token_counts[t], "%d products", n_products);
            op node = {OP_LINEAR, .inputs = {add_lossless_value(r, N_COLS)}, .linear.n_products = n_products};
            for (int32_t i = 0; i < n_products; i++) {
                cycle(&type), cycle(&type); /* every third type, to span the families */
                node.linear.products[i] = add_product(r, cycle(&type), widths[i], i % 2, (activation)i);
                node.outputs[i] = add_value(r, widths[i]);
            }
            check_linear(r, &node, INPUT_LOSSLESS);
            expect_reproducible(r, &node);
        }
    }
}

/* Of four products, the first and last see their input alike, though their types may differ. The second has
 * another map and the third none. */
static void products_see_their_input_through_their_maps(rig *r) {
    static const int32_t widths[] = {0, 4, 8, 16};
    int32_t mix = 0;
    for (const type_info *type = next_type(NULL); type; type = next_type(type)) {
        for (int n = type_is_own(type) ? (r->gpu ? 12 : 8) : 1; n > 0; n--, mix++) {
            const type_info *other = type;
            if (mix % 3)
                cycle(&other);
            const int32_t block = type->block_size > other->block_size ? type->block_size : other->block_size;
            const int32_t n_cols = (int32_t)align_up(547, (size_t)block);
            static const int32_t gpu_counts[] = {1, 5, 66};
            const int32_t n_tokens = r->gpu ? gpu_counts[mix / 4 % 3] : mix / 4 % 2 ? 2 : 5;
            begin_scenario(r, n_tokens, "maps, %s, mix %d", type->name, mix);
            r->options.activation_bits = widths[mix % 4];
            const op_weight *shared = add_map(r, n_cols),
                            *maps[] = {shared, add_map(r, n_cols), NULL, shared};
            op node = {OP_LINEAR, .inputs = {add_random_value(r, n_cols, 1)}, .linear.n_products = 4};
            repeat_rows(r, node.inputs[0]);
            if (mix % 5 < 3)
                node.linear.norm = add_norm(r, n_cols, mix % 5 == 2);
            for (int32_t i = 0; i < 4; i++) {
                const op_weight *matrix = add_matrix(r, (matrix_spec){i == 3 ? other : type, 9, n_cols});
                node.linear.products[i] = (product_step){matrix, .map = maps[i]};
                node.outputs[i] = add_value(r, 9);
            }
            check_linear(r, &node, INPUT_ANY);
            expect_reproducible(r, &node);
        }
    }
}

static void gate_bias_and_residual_across_large_tiles(rig *r) {
    const int32_t n_rows = 17 * 128 + 5, n_cols = 32;
    for (int32_t n_tokens = 3; n_tokens <= 300; n_tokens *= 100) {
        begin_scenario(r, n_tokens, "gated");
        const int32_t width = n_tokens == 3 ? n_rows : n_rows / 8;
        op node = {OP_LINEAR, .linear = {.n_products = 2, .is_gated = true}};
        for (int i = 0; i < 2; i++) {
            product_step *step = &node.linear.products[i];
            step->matrix =
                add_matrix(r, (matrix_spec){infer_type_info(i ? TYPE_F16 : TYPE_Q4_0), width, n_cols});
            step->bias = add_floats(r, width, 1, -1, 1);
            step->function = i ? ACTIVATION_NONE : ACTIVATION_SILU;
        }
        node.inputs[0] = add_lossless_value(r, n_cols);
        node.inputs[1] = add_random_value(r, width, 1);
        node.outputs[0] = add_value(r, width);
        check_linear(r, &node, INPUT_LOSSLESS);
        expect_reproducible(r, &node);
    }
}

/* Products of one type are one job on a GPU, whose bands of rows then hold the ends of several matrices. */
static void check_one_job(rig *r, const type_info *type, int32_t n_tokens, int32_t mix) {
    static const int32_t widths[][MAX_OP_VALUES] = {
        {137, 137}, {256, 256}, {130, 17, 33}, {128, 64, 64, 1}, {150}};
    const int32_t shape = mix % (int32_t)COUNT(widths), norm = mix % 3;
    const int32_t n_cols = type->block_size > 32 ? 512 : 416;
    begin_scenario(r, n_tokens, "one job of %s, mix %d", type->name, mix);
    r->options.activation_bits = mix % 2 ? 8 : 16;
    op node = {OP_LINEAR, .inputs = {add_lossless_value(r, n_cols)}, .linear.is_gated = shape < 2};
    repeat_rows(r, node.inputs[0]);
    if (norm)
        node.linear.norm = add_norm(r, n_cols, norm == 2);
    for (int32_t i = 0; i < MAX_OP_VALUES && widths[shape][i]; i++, node.linear.n_products++) {
        const int32_t width = widths[shape][i];
        node.linear.products[i] = (product_step){add_matrix(r, (matrix_spec){type, width, n_cols}),
                                                 (mix + i) % 4 < 2 ? add_floats(r, width, 1, -1, 1) : NULL,
                                                 i == 0 ? (activation)(mix % 4) : ACTIVATION_NONE,
                                                 (mix + i) % 7 == 0 ? add_floats(r, 1, 1, -2, 2) : NULL};
        node.outputs[i] = node.linear.is_gated && i > 0 ? 0 : add_value(r, width);
    }
    if (!node.outputs[1] && shape != 1)
        node.inputs[1] = add_random_value(r, widths[shape][0], 1);
    check_linear(r, &node, norm ? INPUT_ANY : INPUT_LOSSLESS);
    expect_reproducible(r, &node);
}

static void products_of_one_type_share_a_job(rig *r) {
    static const int32_t counts[] = {2, 13, 40, 66, 66, 131, 270};
    int32_t mix = 0;
    for (const type_info *type = next_type(NULL); type; type = next_type(type)) {
        const bool is_main = is_tiled(type) ? has_family(r, TILE_FAMILIES) : type->type == TYPE_F16;
        for (int32_t n = (is_main ? 7 : 1) * (is_real_gpu(r) ? 3 : 1); n > 0; n--, mix++)
            check_one_job(r, type, counts[(size_t)mix % (COUNT(counts) - !is_real_gpu(r))], mix);
    }
}

/* There are more sums than cuBLAS is given room for, which is 768 KB for each multiprocessor. */
static void a_large_product_is_cut_into_slices(rig *r) {
    const int32_t n_rows = is_real_gpu(r) ? 52001 : 1301, n_cols = 64;
    for (int i = 0; i < 2; i++) {
        const type_info *type = infer_type_info(i ? TYPE_Q2_0 : TYPE_BF16);
        begin_scenario(r, 260, "gated %s", type->name);
        op node = {OP_LINEAR, .inputs = {add_lossless_value(r, n_cols)}, .outputs = {add_value(r, n_rows)},
                   .linear = {.n_products = 2, .is_gated = true}};
        repeat_rows(r, node.inputs[0]);
        for (int side = 0; side < 2; side++)
            node.linear.products[side] = (product_step){add_matrix(r, (matrix_spec){type, n_rows, n_cols}),
                                                        add_floats(r, n_rows, 1, -1, 1)};
        check_linear(r, &node, INPUT_LOSSLESS);
    }
}

/* ---- By head ---- */

static op add_heads(rig *r, matrix_spec spec) {
    const op node = {OP_LINEAR_BY_HEAD, .inputs = {add_lossless_value(r, spec.n_matrices * spec.n_cols)},
                     .outputs = {add_value(r, spec.n_matrices * spec.n_rows)},
                     .by_head = {add_matrix(r, spec)}};
    repeat_rows(r, node.inputs[0]);
    return node;
}

static void check_heads(rig *r, const op *node) {
    const tensor_rows *m = &node->by_head.matrix->rows;
    const estimate *x = read_value(r, node->inputs[0]);
    estimate *expected = read_value(r, node->outputs[0]);
    for (int32_t i = 0; i < min_i32(r->options.max_rows, TOKEN_PERIOD) * m->n_matrices; i++)
        multiply(expected + i * m->n_rows, r, &node->by_head, i % m->n_matrices, x + i * m->n_cols,
                 m->n_cols % 32 ? INPUT_ANY : INPUT_LOSSLESS);
    run_op(r, node);
    for (int32_t row = 0; row < r->options.max_rows; row++)
        expect_row(r, node->outputs[0], row, expected + row % TOKEN_PERIOD * m->n_matrices * m->n_rows);
    expect_reproducible(r, node);
}

/* Every other stack is sliced, as from a file that keeps each head's keys and values together. */
static void heads_of_every_type(rig *r) {
    static const int32_t counts[] = {1, 3, 20, 2, 70};
    size_t mix = 0;
    for (const type_info *type = next_type(NULL); type; type = next_type(type)) {
        for (int n = 0; n < 2; n++, mix++) {
            const int32_t n_cols = (int32_t)align_up(type->unpack ? 96 : 45, (size_t)type->block_size);
            const int32_t n_tokens = counts[mix % COUNT(counts)], n_heads = n_tokens < 3 ? 19 : 3;
            begin_scenario(r, n_tokens, "%s heads, mix %zu", type->name, mix);
            r->options.activation_bits = mix % 4 == 3 ? 16 : 0;
            op node = add_heads(r, (matrix_spec){type, 37, n_cols, n_heads, 37 * n, 50 * n});
            node.by_head.scales = mix % 3 == 0 ? add_floats(r, n_heads, 1, -3, 3) : NULL;
            node.by_head.map = mix % 3 == 1 ? add_map(r, n_cols) : NULL;
            check_heads(r, &node);
        }
    }
}

static void heads_of_sparse_types(rig *r) {
    for (int mix = 0; mix < 4; mix++) {
        const type_info *type = infer_type_named(mix % 2 ? "Q4_0_BLOCKS20" : "Q8_0_MASK16");
        begin_scenario(r, mix < 2 ? 1 : 21, "%s heads", type->name);
        const op node = add_heads(r, (matrix_spec){type, 64, 96, 3});
        check_heads(r, &node);
    }
}

static void heads_in_the_shapes_of_latent_attention(rig *r) {
    static const tensor_type types[] = {TYPE_Q8_0, TYPE_Q4_K, TYPE_Q5_0, TYPE_Q8_0};
    static const int32_t counts[] = {1, 5, 260};
    for (size_t i = 0; i < COUNT(types) * COUNT(counts); i++) {
        const type_info *type = infer_type_info(types[i % COUNT(types)]);
        const int32_t n_tokens = counts[i % COUNT(counts)], n_cols = i % 2 ? 512 : 128;
        if (r->gpu && !is_real_gpu(r) && n_tokens > 5 && (i % 4 != 1 || !has_family(r, FAMILY_MMA)))
            continue;
        begin_scenario(r, n_tokens, "%s heads of %d columns", type->name, n_cols);
        const op node = add_heads(r, (matrix_spec){type, 640 - n_cols, n_cols, is_real_gpu(r) ? 16 : 2});
        check_heads(r, &node);
    }
}

int main(void) {
    const kernel_case cases[] = {
        KERNEL_CASE(every_mix_of_steps),
        KERNEL_CASE(several_outputs_of_mixed_types),
        KERNEL_CASE(products_see_their_input_through_their_maps),
        KERNEL_CASE(gate_bias_and_residual_across_large_tiles),
        KERNEL_CASE_ON(ON_GPU, products_of_one_type_share_a_job),
        KERNEL_CASE_ON(ON_GPU, a_large_product_is_cut_into_slices),
        KERNEL_CASE(heads_of_every_type),
        KERNEL_CASE(heads_of_sparse_types),
        KERNEL_CASE(heads_in_the_shapes_of_latent_attention),
    };
    return run_on_every_device(cases, COUNT(cases));
}
