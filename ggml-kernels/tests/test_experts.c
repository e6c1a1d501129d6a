/* OP_EXPERTS: its routing, and what it builds around its products. */
#include "reference.h"

enum {
    N_COLS = 256,
    MAX_TEST_EXPERTS = 300
};

/* ---- The reference ---- */

/* How many beat this one; the lower index wins a tie. */
static int32_t rank_of(const double *merits, int32_t n, int32_t index) {
    int32_t rank = 0;
    for (int32_t other = 0; other < n; other++)
        rank += merits[other] > merits[index] || (merits[other] == merits[index] && other < index);
    return rank;
}

static void close_lesser_groups(double *merits, const routing_step *step, int32_t n_experts) {
    const int32_t size = n_experts / step->n_groups;
    double worths[MAX_TEST_EXPERTS] = {0};
    for (int32_t group = 0; group < step->n_groups; group++)
        for (int32_t i = 0; i < size; i++)
            if (rank_of(merits + group * size, size, i) < step->n_voters)
                worths[group] += merits[group * size + i];
    for (int32_t group = 0; group < step->n_groups; group++)
        for (int32_t i = 0; i < size; i++)
            if (rank_of(worths, step->n_groups, group) >= step->n_groups_used)
                merits[group * size + i] = -INFINITY;
}

/* Those that are not used get a share of 0. */
static void route(estimate *shares, const routing_step *step, const float *logits, int32_t n_experts) {
    double scores[MAX_TEST_EXPERTS], merits[MAX_TEST_EXPERTS] = {0};
    double total = 0, used_total = 0, lowest = INFINITY, highest = -INFINITY;
    for (int32_t e = 0; e < n_experts; e++) {
        lowest = fmin(lowest, logits[e]);
        highest = fmax(highest, logits[e]);
    }
    for (int32_t e = 0; e < n_experts; e++)
        total += exp(logits[e] - highest);
    for (int32_t e = 0; e < n_experts; e++) {
        scores[e] = step->is_sigmoid ? 1 / (1 + exp(-(double)logits[e])) : exp(logits[e] - highest) / total;
        merits[e] = scores[e] + (step->bias ? weight_of(step->bias)->floats[e] : 0);
    }
    if (step->n_groups)
        close_lesser_groups(merits, step, n_experts);
    for (int32_t e = 0; e < n_experts; e++) {
        scores[e] = rank_of(merits, n_experts, e) < step->n_used ? scores[e] : 0;
        used_total += scores[e];
    }
    /* Above and below the line: an exponential, whose argument was rounded, and for a sigmoid a sum and a
     * division. Then a sum, a division and the factor. */
    const double n_roundings =
        2 * (4 + (step->is_sigmoid ? 2 : highest - lowest)) + n_experts + (step->factor != 0);
    const double factor = (step->factor ? step->factor : 1) / (step->renormalizes ? used_total : 1);
    for (int32_t e = 0; e < n_experts; e++)
        shares[e] = rounded(exactly(scores[e] * factor), n_roundings);
}

static void check_experts(rig *r, const op *node) {
    const int32_t width = r->values[node->inputs[0]].width, n_experts = r->values[node->inputs[2]].width;
    const int32_t n_hidden = node->experts.up.matrix->rows.n_rows;
    const estimate *x = read_value(r, node->inputs[0]);
    estimate shares[MAX_TEST_EXPERTS];
    estimate *hidden = take_memory(r, 2 * (size_t)n_hidden, sizeof *x), *up = hidden + n_hidden;
    estimate *down = take_memory(r, 2 * (size_t)width, sizeof *x), *expected = down + width;
    run_op(r, node);
    for (int32_t row = 0; row < r->options.max_rows; row++, x += width) {
        for (int32_t i = 0; i < width; i++)
            expected[i] = exactly(node->inputs[1] ? row_of(r, node->inputs[1], row)[i] : 0);
        route(shares, &node->experts.routing, row_of(r, node->inputs[2], row), n_experts);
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

/* ---- Products ---- */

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

/* As gpt-oss has them. The biases reach past the functions' limits. */
static void add_biases_and_limits(rig *r, op *node) {
    product_step *steps[] = {&node->experts.gate, &node->experts.up, &node->experts.down};
    for (size_t i = 0; i < COUNT(steps); i++) {
        const tensor_rows *rows = &steps[i]->matrix->rows;
        steps[i]->bias = add_floats(r, rows->n_matrices, rows->n_rows, -9, 9);
    }
    node->experts.gate.function = ACTIVATION_CAPPED_SWISH;
    node->experts.up.function = ACTIVATION_CLAMPED_PLUS_ONE;
}

/* A GPU joins gate and up only if they are of one type. */
static void each_expert_has_its_own_biases(rig *r) {
    static const tensor_type types[] = {TYPE_MXFP4, TYPE_Q8_0, TYPE_F16, TYPE_F32};
    static const int32_t counts[] = {1, 9, 70};
    for (size_t i = 0; i < 2 * COUNT(types) * COUNT(counts); i++) {
        const type_info *type = infer_type_info(types[i / 2 % COUNT(types)]);
        const type_info *up = i % 2 ? infer_type_info(TYPE_Q4_0) : type;
        begin_scenario(r, counts[i % COUNT(counts)], "biased %s and %s experts", type->name, up->name);
        r->options.activation_bits = i % 4 < 2 ? 16 : 8;
        op node = add_experts(r, (experts_case){type, up, type, 160, 96, 3, 2});
        add_biases_and_limits(r, &node);
        node.experts.down.scales = i % 5 == 0 ? add_floats(r, 3, 1, -3, 3) : NULL;
        check_experts(r, &node);
    }
}

/* 2880 is 45 x 64, and so ends in a part of most tiles. */
static void experts_as_wide_as_those_of_gpt_oss(rig *r) {
    const type_info *type = infer_type_info(TYPE_MXFP4);
    for (int mix = 0; mix < 4; mix++) {
        const int32_t width = mix % 2 ? 2880 : 64, n_hidden = mix % 2 ? 64 : 2880;
        begin_scenario(r, mix < 2 ? 1 : 18, "experts of %d x %d", n_hidden, width);
        op node = add_experts(r, (experts_case){type, type, type, width, n_hidden, 2, 1});
        add_biases_and_limits(r, &node);
        check_experts(r, &node);
    }
}

/* ---- Routing ---- */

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

/* The counts are of experts, those used, groups and those used. The last two rows are DeepSeek V2's and V3's.
 */
static void experts_are_chosen_by_score_bias_and_group(rig *r) {
    static const int32_t counts[][4] = {{5, 2},           {70, 9},        {4, 2, 2, 1},  {6, 3, 3, 3},
                                        {150, 4, 75, 33}, {160, 6, 8, 3}, {256, 8, 8, 4}};
    for (size_t i = 0; i < 8 * COUNT(counts); i++) {
        const int32_t *c = counts[i / 8];
        begin_scenario(r, i % 5 ? 6 : 1, "%d of %d experts in %d of %d groups, mix %zu", c[1], c[0], c[3],
                       c[2], i % 8);
        op node = add_small_experts(r, c[0], c[1]);
        const bool is_sigmoid = i & 1;
        const float reach = is_sigmoid ? 1 : 3.0f / (float)c[0]; /* as large as the scores */
        node.experts.routing = (routing_step){c[1],
                                              .renormalizes = i % 3,
                                              .is_sigmoid = is_sigmoid,
                                              .factor = i % 7 < 3 ? 2.5f : 0,
                                              .bias = i & 2 ? add_floats(r, c[0], 1, -reach, reach) : NULL,
                                              .n_groups = c[2],
                                              .n_groups_used = c[3],
                                              .n_voters = i & 4 ? 2 : 1};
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

static void the_lower_group_wins_a_tie(rig *r) {
    for (int32_t n_voters = 1; n_voters <= 2; n_voters++) {
        begin_scenario(r, 24, "ties of groups with %d voters", n_voters);
        op node = add_small_experts(r, 12, 3);
        node.experts.routing = (routing_step){3, true, true, .n_groups = 4, 2, n_voters};
        for (size_t i = 0; i < count_floats(r, node.inputs[2]); i++)
            row_of(r, node.inputs[2], 0)[i] = random_below(r, 3) == 0;
        check_experts(r, &node);
    }
}

static void sigmoids_that_underflow_share_nothing(rig *r) {
    begin_scenario(r, 1, "underflow");
    op node = add_small_experts(r, 4, 2);
    node.experts.routing = (routing_step){2, true, true};
    for (int32_t e = 0; e < 4; e++)
        row_of(r, node.inputs[2], 0)[e] = -200;
    run_op(r, &node);
    for (int32_t i = 0; i < 32; i++)
        assert_true(row_of(r, node.outputs[0], 0)[i] == 0);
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
    for (int32_t mix = 0; mix < 4 * 6; mix++) {
        begin_scenario(r, 3, "a NaN logit, mix %d", mix);
        op node = add_small_experts(r, 6, 2);
        const bool is_sigmoid = mix / 6 % 2;
        node.experts.routing =
            mix < 12
                ? (routing_step){2, !is_sigmoid, is_sigmoid}
                : (routing_step){2, true, is_sigmoid, 0, add_floats(r, 6, 1, -1, 1), 3, 1, 1 + is_sigmoid};
        row_of(r, node.inputs[2], 1)[mix % 6] = NAN;
        run_op(r, &node);
        for (int32_t i = 0; i < 3 * 32; i++)
            assert_true((bool)isnan(row_of(r, node.outputs[0], 0)[i]) == (i / 32 == 1));
        expect_reproducible(r, &node);
    }
}

int main(void) {
    const kernel_case cases[] = {
        KERNEL_CASE(experts_of_every_type),
        KERNEL_CASE(experts_of_sparse_types),
        KERNEL_CASE(experts_see_their_inputs_through_maps),
        KERNEL_CASE_ON(ON_GPU, experts_in_groups_of_any_size),
        KERNEL_CASE(each_expert_has_its_own_scales),
        KERNEL_CASE(each_expert_has_its_own_biases),
        KERNEL_CASE(experts_as_wide_as_those_of_gpt_oss),
        KERNEL_CASE(experts_share_by_softmax),
        KERNEL_CASE(experts_are_chosen_by_score_bias_and_group),
        KERNEL_CASE(the_lower_expert_wins_a_tie),
        KERNEL_CASE(the_lower_group_wins_a_tie),
        KERNEL_CASE(sigmoids_that_underflow_share_nothing),
        KERNEL_CASE(one_expert_takes_more_than_a_tile_of_tokens),
        KERNEL_CASE(a_nan_in_the_router_spoils_its_token_alone),
    };
    return run_on_every_device(cases, COUNT(cases));
}
