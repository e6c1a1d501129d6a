/* What OP_LINEAR and OP_EXPERTS build around their products. */
#include "reference.h"

enum {
    N_COLS = 256,
    MAX_TEST_EXPERTS = 300
};

/* Steps through the types without end, so that neighbouring products differ. */
static const type_info *cycle(const type_info **type) {
    *type = next_type(*type) ? next_type(*type) : next_type(NULL);
    return *type;
}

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
        const activation function = (activation)(mix % 7 % (ACTIVATION_TANH + 1));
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

/* ---- Experts ---- */

/* An expert is used if fewer than n_used beat it; the lower index wins a tie. Others get a share of 0. */
static void route(estimate *shares, const op *node, const float *logits, int32_t n_experts) {
    double total = 0, lowest = INFINITY, highest = -INFINITY;
    for (int32_t e = 0; e < n_experts; e++) {
        lowest = fmin(lowest, logits[e]);
        highest = fmax(highest, logits[e]);
    }
    for (int32_t e = 0; e < n_experts; e++) {
        int32_t rank = 0;
        for (int32_t other = 0; other < n_experts; other++)
            rank += logits[other] > logits[e] || (logits[other] == logits[e] && other < e);
        shares[e] = exactly(rank < node->experts.routing.n_used ? exp(logits[e] - highest) : 0);
        total += node->experts.routing.renormalizes ? shares[e].value : exp(logits[e] - highest);
    }
    /* Above and below the line: an exponential, whose argument was rounded. Then a sum and a division. */
    for (int32_t e = 0; e < n_experts; e++)
        shares[e] = rounded(exactly(shares[e].value / total), 2 * (4 + highest - lowest) + n_experts);
}

static void check_experts(rig *r, const op *node) {
    const int32_t width = r->values[node->inputs[0]].width, n_experts = r->values[node->inputs[2]].width;
    const int32_t n_hidden = node->experts.up.matrix->rows.n_rows;
    const estimate *x = read_value(r, node->inputs[0]);
    estimate shares[MAX_TEST_EXPERTS], hidden[N_COLS], up[N_COLS], down[N_COLS], expected[N_COLS];
    run_op(r, node);
    for (int32_t row = 0; row < r->options.max_rows; row++, x += width) {
        for (int32_t i = 0; i < width; i++)
            expected[i] = exactly(node->inputs[1] ? row_of(r, node->inputs[1], row)[i] : 0);
        route(shares, node, row_of(r, node->inputs[2], row), n_experts);
        for (int32_t e = 0; e < n_experts; e++) {
            if (shares[e].value == 0)
                continue;
            multiply(hidden, r, &node->experts.gate, e, x, INPUT_LOSSLESS);
            multiply(up, r, &node->experts.up, e, x, INPUT_LOSSLESS);
            for (int32_t i = 0; i < n_hidden; i++)
                hidden[i] = times(hidden[i], up[i]);
            multiply(down, r, &node->experts.down, e, hidden, INPUT_ANY);
            for (int32_t i = 0; i < width; i++)
                expected[i] = plus(expected[i], times(down[i], shares[e]));
        }
        expect_row(r, node->outputs[0], row, expected);
    }
    expect_reproducible(r, node);
}

typedef struct experts_case {
    const type_info *gate, *up, *down;
    int32_t width, n_hidden, n_experts, n_used;
} experts_case;

static op add_experts(rig *r, experts_case c) {
    op node = {OP_EXPERTS, .experts = {.gate.function = ACTIVATION_SILU, .routing.n_used = c.n_used}};
    node.experts.gate.matrix = add_matrix(r, (matrix_spec){c.gate, c.n_hidden, c.width, c.n_experts});
    /* Sliced, as from a file that keeps each expert's gate and up together. */
    node.experts.up.matrix =
        add_matrix(r, (matrix_spec){c.up, c.n_hidden, c.width, c.n_experts, c.n_hidden, 2 * c.n_hidden});
    node.experts.down.matrix = add_matrix(r, (matrix_spec){c.down, c.width, c.n_hidden, c.n_experts});
    node.inputs[0] = add_lossless_value(r, c.width);
    node.inputs[2] = add_random_value(r, c.n_experts, 2);
    node.outputs[0] = add_value(r, c.width);
    return node;
}

/* A float `down` rounds no activations, which keeps the bound tight. */
static op add_small_experts(rig *r, int32_t n_experts, int32_t n_used) {
    return add_experts(r, (experts_case){infer_type_info(TYPE_Q4_0), infer_type_info(TYPE_F16),
                                         infer_type_info(TYPE_F32), 32, 19, n_experts, n_used});
}

static void experts_of_every_type(rig *r) {
    for (const type_info *type = next_type(NULL); type; type = next_type(type)) {
        const type_info *other = type;
        begin_scenario(r, 7, "%s experts", type->name);
        cycle(&other);
        const int32_t size = type->block_size > 32 || other->block_size > 32 ? N_COLS : 96;
        op node = add_experts(r, (experts_case){type, other, type, size, size, 3, 2});
        check_experts(r, &node);
        r->options.activation_bits = 16;
        if (!r->gpu)
            check_experts(r, &node);
    }
}

static void experts_of_sparse_types(rig *r) {
    for (int32_t n_tokens = 1; n_tokens < 30; n_tokens += 20) {
        begin_scenario(r, n_tokens, "sparse experts");
        const type_info *blocks = infer_type_named("Q4_0_BLOCKS20");
        op node =
            add_experts(r, (experts_case){blocks, blocks, infer_type_named("Q8_0_MASK16"), 96, 64, 3, 2});
        check_experts(r, &node);
    }
}

/* With floats for `down` the hidden values are not rounded, and at 16 bits none are. */
static void experts_see_their_inputs_through_maps(rig *r) {
    for (const type_info *type = next_type(NULL); type; type = next_type(type)) {
        for (int mix = 0; mix < 3 && (type_is_own(type) || type->type == TYPE_Q4_0); mix++) {
            begin_scenario(r, r->gpu && mix == 2 ? 20 : 7, "mapped %s experts, mix %d", type->name, mix);
            r->options.activation_bits = mix == 1 ? 16 : 0;
            op node = add_experts(
                r, (experts_case){type, type, mix ? type : infer_type_info(TYPE_F32), 192, 64, 3, 2});
            node.experts.gate.map = add_map(r, 192);
            node.experts.up.map = mix == 1 ? add_map(r, 192) : node.experts.gate.map;
            node.experts.down.map = add_map(r, 64);
            check_experts(r, &node);
        }
    }
}

/* Few tokens go one by one, and more in narrow or wide groups, some of which stay empty. */
static void experts_in_groups_of_any_size(rig *r) {
    static const int32_t shapes[][3] = {{1, 16, 4}, {3, 8, 2},  {9, 16, 4},
                                        {40, 8, 2}, {70, 2, 2}, {150, 4, 2}};
    size_t turn = 0;
    for (const type_info *type = next_type(NULL); type; type = next_type(type)) {
        if (!has_family(r, FAMILY_MMA) && type->type > TYPE_Q8_0)
            break;
        for (int n = is_real_gpu(r) && is_tiled(type) ? 3 : 1; n > 0; n--) {
            const int32_t *shape = shapes[turn++ % COUNT(shapes)];
            const bool is_wide = type->block_size > 32;
            begin_scenario(r, shape[0], "%s, %d of %d experts", type->name, shape[2], shape[1]);
            op node = add_experts(r, (experts_case){type, type, is_wide ? infer_type_info(TYPE_Q4_0) : type,
                                                    is_wide ? 256 : 160, 96, shape[1], shape[2]});
            node.inputs[1] = turn % 2 ? add_random_value(r, r->values[node.inputs[0]].width, 1) : 0;
            check_experts(r, &node);
        }
    }
}

static void each_expert_has_its_own_scales(rig *r) {
    for (int32_t n_tokens = 1; n_tokens <= 30; n_tokens *= 30) {
        begin_scenario(r, n_tokens, "scaled experts");
        op node = add_small_experts(r, 5, 2);
        node.experts.gate.scales = add_floats(r, 5, 1, -3, 3);
        node.experts.up.scales = add_floats(r, 5, 1, -3, 3);
        node.experts.down.scales = add_floats(r, 5, 1, -3, 3);
        check_experts(r, &node);
    }
}

static void experts_share_by_softmax(rig *r) {
    static const int32_t counts[][2] = {{1, 1}, {4, 1}, {4, 4}, {9, 2}, {64, 8}, {MAX_TEST_EXPERTS, 9}};
    for (size_t i = 0; i < 4 * COUNT(counts); i++) {
        begin_scenario(r, i % 3 ? 9 : 1, "%d of %d experts, mix %zu", counts[i / 4][1], counts[i / 4][0],
                       i % 4);
        op node = add_small_experts(r, counts[i / 4][0], counts[i / 4][1]);
        node.experts.routing.renormalizes = i & 1;
        node.inputs[1] = i & 2 ? add_random_value(r, 32, 1) : 0;
        check_experts(r, &node);
    }
}

/* The logits are large too, so that their exponentials overflow unless the largest is taken off. */
static void the_lower_expert_wins_a_tie(rig *r) {
    begin_scenario(r, 24, "ties");
    op node = add_small_experts(r, 8, 3);
    float *logits = row_of(r, node.inputs[2], 0);
    for (size_t i = 0; i < count_floats(r, node.inputs[2]); i++)
        logits[i] = i < 8 ? 0 : 500 + (float)random_below(r, 3);
    check_experts(r, &node);
}

static void one_expert_takes_more_than_a_tile_of_tokens(rig *r) {
    static const int32_t counts[] = {255, 256, 257, 515};
    for (size_t i = 0; i < COUNT(counts); i++) {
        begin_scenario(r, counts[i], "one favourite");
        op node = add_small_experts(r, 5, 2);
        for (int32_t row = 0; row < counts[i]; row++) {
            row_of(r, node.inputs[2], row)[1] = -9;
            row_of(r, node.inputs[2], row)[3] = 3;
        }
        check_experts(r, &node);
    }
}

static void a_nan_in_the_router_spoils_its_token_alone(rig *r) {
    for (int32_t e = 0; e < 6; e++) {
        begin_scenario(r, 3, "a NaN logit for expert %d", e);
        op node = add_small_experts(r, 6, 2);
        node.experts.routing.renormalizes = true;
        row_of(r, node.inputs[2], 1)[e] = NAN;
        run_op(r, &node);
        for (int32_t i = 0; i < 3 * 32; i++)
            assert_true((bool)isnan(row_of(r, node.outputs[0], 0)[i]) == (i / 32 == 1));
        expect_reproducible(r, &node);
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
        KERNEL_CASE(experts_of_every_type),
        KERNEL_CASE(experts_of_sparse_types),
        KERNEL_CASE(experts_see_their_inputs_through_maps),
        KERNEL_CASE_ON(ON_GPU, experts_in_groups_of_any_size),
        KERNEL_CASE(each_expert_has_its_own_scales),
        KERNEL_CASE(experts_share_by_softmax),
        KERNEL_CASE(the_lower_expert_wins_a_tie),
        KERNEL_CASE(one_expert_takes_more_than_a_tile_of_tokens),
        KERNEL_CASE(a_nan_in_the_router_spoils_its_token_alone),
    };
    return run_on_every_device(cases, COUNT(cases));
}
