/* Neuron masks, and the matrices that are packed so that quiet neurons can be skipped. */
#include "cpu/kernels.h"
#include "reference.h"

static const int32_t token_counts[] = {1, 2, 3, 4, 5, 8, 9, 19, 70};
static const tensor_type four_bit_types[] = {TYPE_Q4_0, TYPE_Q4_1, TYPE_IQ4_NL, TYPE_Q4_K, TYPE_IQ4_XS};

/* ---- Gate and up ---- */

typedef struct masked_case {
    const type_info *type;
    int32_t n_neurons, n_cols;
    neuron_mask mask;
    bool is_gated, has_biases;
    const type_info *gate_type; /* if it differs */
} masked_case;

/* Every third row is left dense. */
static op add_masked_linear(rig *r, masked_case c) {
    op node = {OP_LINEAR, .linear = {.n_products = 1 + c.is_gated, .is_gated = c.is_gated, .mask = c.mask}};
    for (int32_t i = 0; i < node.linear.n_products; i++) {
        const matrix_spec spec = {i == 0 && c.gate_type ? c.gate_type : c.type, c.n_neurons, c.n_cols,
                                  .skips = i ? SKIPS_ROWS : SKIPS_NOTHING};
        node.linear.products[i] =
            (product_step){add_matrix(r, spec), c.has_biases ? add_floats(r, c.n_neurons, 1, -1, 1) : NULL,
                           i ? ACTIVATION_NONE : ACTIVATION_SILU};
    }
    node.inputs[0] = add_lossless_value(r, c.n_cols);
    node.outputs[0] = add_value(r, c.n_neurons);
    repeat_rows(r, node.inputs[0]);
    bool *is_sparse = take_memory(r, (size_t)r->options.max_rows, sizeof *is_sparse);
    for (int32_t row = 0; row < r->options.max_rows; row++)
        is_sparse[row] = row % 3 != 2;
    r->is_sparse = is_sparse;
    return node;
}

/* Rounding may decide between neurons that are about as loud, so the zeros are checked against the bounds. */
static void expect_quietest(const rig *r, neuron_mask mask, const float *found, const estimate *gates,
                            int32_t n) {
    double loudest_zero = 0, quietest_kept = INFINITY;
    int32_t n_zeros = 0;
    for (int32_t i = 0; i < n; i++) {
        n_zeros += found[i] == 0;
        if (found[i] == 0)
            loudest_zero = fmax(loudest_zero, fabs(gates[i].value) - gates[i].error);
        else
            quietest_kept = fmin(quietest_kept, fabs(gates[i].value) + gates[i].error);
    }
    const bool is_right = mask.threshold > 0
                              ? loudest_zero < mask.threshold && quietest_kept >= mask.threshold
                              : loudest_zero <= quietest_kept && n_zeros == lround((double)mask.share * n);
    if (!is_right)
        fail_msg("%s: %d of %d neurons are zero, up to %g, and the rest start at %g", r->label, n_zeros, n,
                 loudest_zero, quietest_kept);
}

static void check_masked_linear(rig *r, const op *node) {
    const int32_t out = node->outputs[0], width = r->values[out].width,
                  n_cols = r->values[node->inputs[0]].width;
    const estimate *x = read_value(r, node->inputs[0]);
    estimate *gates = take_memory(r, TOKEN_PERIOD * (size_t)width, sizeof *gates);
    estimate *ups = take_memory(r, TOKEN_PERIOD * (size_t)width, sizeof *ups);
    estimate *expected = take_memory(r, (size_t)width, sizeof *expected);
    run_op(r, node);
    for (int32_t row = 0; row < r->options.max_rows; row++) {
        estimate *gate = gates + row % TOKEN_PERIOD * width, *up = ups + row % TOKEN_PERIOD * width;
        for (int32_t i = 0; i < node->linear.n_products && row < TOKEN_PERIOD; i++)
            multiply(i ? up : gate, r, &node->linear.products[i], 0, x + row * n_cols, INPUT_LOSSLESS);
        const float *found = row_of(r, out, row);
        for (int32_t first = 0; first < width && r->is_sparse[row]; first += MASK_GROUP)
            expect_quietest(r, node->linear.mask, found + first, gate + first,
                            min_i32(MASK_GROUP, width - first));
        for (int32_t i = 0; i < width; i++)
            expected[i] = r->is_sparse[row] && found[i] == 0 ? exactly(0)
                          : node->linear.is_gated            ? times(gate[i], up[i])
                                                             : gate[i];
        expect_row(r, out, row, expected);
    }
    if (!r->gpu) /* whose other kernels may break a near tie differently */
        expect_reproducible(r, node);
}

static int32_t whole_blocks(const type_info *type, int32_t n_cols) {
    return (int32_t)align_up((size_t)n_cols, (size_t)type->block_size);
}

static void masks_on_every_type(rig *r) {
    int32_t mix = 0;
    for (const type_info *type = next_type(NULL); type; type = next_type(type), mix++) {
        begin_scenario(r, token_counts[mix % 7], "%s", type->name);
        const neuron_mask mask = {0.4f, mix % 3 ? 0 : 0.2f};
        const op node =
            add_masked_linear(r, (masked_case){type, 150, whole_blocks(type, 64), mask, mix % 4 > 0, true});
        check_masked_linear(r, &node);
    }
}

static void rows_are_skipped_in_batches_of_any_size(rig *r) {
    static const neuron_mask masks[] = {{0.5f}, {0.25f},  {0.5f, 0.25f}, {0.875f},
                                        {1},    {0.001f}, {0.5f, 1e9f}};
    for (size_t mix = 0; mix < COUNT(four_bit_types) * COUNT(token_counts); mix += r->gpu ? 2 : 1) {
        const type_info *type = infer_type_info(four_bit_types[mix % COUNT(four_bit_types)]);
        begin_scenario(r, token_counts[mix % COUNT(token_counts)], "%s, mix %zu", type->name, mix);
        r->options.activation_bits = mix % 8 == 7 ? 16 : 8;
        const op node = add_masked_linear(r, (masked_case){type, mix % 2 ? 301 : 256, whole_blocks(type, 288),
                                                           masks[mix % COUNT(masks)], true, true});
        check_masked_linear(r, &node);
    }
}

/* Rings of tiles wrap round, and rotated inputs are arranged first. */
static void long_rows_on_a_gpu(rig *r) {
    static const tensor_type types[] = {TYPE_Q4_0, TYPE_Q4_K, TYPE_HIGGS4, TYPE_W4A8};
    for (size_t i = 0; i < COUNT(types); i++) {
        const type_info *type = infer_type_info(types[i]);
        const int32_t n_cols = is_real_gpu(r) ? 8192 : 1280;
        begin_scenario(r, 1 + (int32_t)i, "%s", type->name);
        op node = add_masked_linear(r, (masked_case){type, 140, n_cols, {0.5f}, true, true});
        check_masked_linear(r, &node);
    }
}

static void a_gate_of_another_type_before_many_neurons(rig *r) {
    static const char *const names[] = {"Q8_0", "Q8_0_MASK16", "F16"};
    for (size_t i = 0; i < COUNT(names); i++) {
        begin_scenario(r, 2, "%s", names[i]);
        const op node = add_masked_linear(
            r, (masked_case){
                   infer_type_info(TYPE_Q4_0), 1100, 64, {0.875f}, true, true, infer_type_named(names[i])});
        check_masked_linear(r, &node);
    }
}

/* The gates are their biases alone. */
static void later_neurons_lose_ties_and_a_nan_is_loud(rig *r) {
    begin_scenario(r, 1, "ties");
    op node = add_masked_linear(r, (masked_case){infer_type_info(TYPE_Q4_0), 100, 32, {0.5f}, true, true});
    memset(row_of(r, node.inputs[0], 0), 0, 32 * sizeof(float));
    node.linear.products[0].bias = add_floats(r, 100, 1, 1, 1);
    run_op(r, &node);
    for (int32_t i = 0; i < 100; i++)
        assert_int_equal(row_of(r, node.outputs[0], 0)[i] != 0, i < 50);

    row_of(r, node.inputs[0], 0)[3] = NAN;
    run_op(r, &node);
    assert_true(isnan(row_of(r, node.outputs[0], 0)[0]));
}

static void selected_rows_keep_their_marks(rig *r) {
    begin_scenario(r, 3, "selected");
    op node = add_masked_linear(r, (masked_case){infer_type_info(TYPE_Q4_0), 128, 64, {0.5f}, true, true});
    node.on_selected_rows = true;
    const program p = build_program(r, &node, 1);
    run_program(
        r, &p,
        &(step_batch){
            .n_rows = 3, .selected_rows = (int32_t[]){1, 2}, .n_selected = 2, .is_sparse = r->is_sparse});
    for (int32_t row = 0; row < 2; row++) {
        int32_t n_zeros = 0;
        for (int32_t i = 0; i < 128; i++)
            n_zeros += row_of(r, node.outputs[0], row)[i] == 0;
        assert_int_equal(n_zeros, row == 0 ? 64 : 0);
    }
}

/* ---- Down ---- */

/* Its groups of 32 keep from none to all of their values, and the largest if any, so that they stay lossless.
 */
static int32_t add_thinned_value(rig *r, int32_t width) {
    const int32_t id = add_lossless_value(r, width);
    float *x = row_of(r, id, 0);
    for (size_t first = 0; first < count_floats(r, id); first += 32) {
        const uint32_t n_kept = random_below(r, 9) * 4;
        for (size_t i = first; i < first + 32; i++)
            if (random_below(r, 32) >= n_kept && (n_kept == 0 || fabsf(x[i]) != 127.0f / 64))
                x[i] = 0;
    }
    repeat_rows(r, id);
    return id;
}

static void check_down(rig *r, matrix_spec spec, bool has_extras) {
    spec.skips = SKIPS_COLUMNS;
    op node = {OP_LINEAR, .inputs = {add_thinned_value(r, spec.n_cols)},
               .outputs = {add_value(r, spec.n_rows)}, .linear.n_products = 1};
    node.linear.products[0].matrix = add_matrix(r, spec);
    if (has_extras) {
        node.linear.products[0].bias = add_floats(r, spec.n_rows, 1, -1, 1);
        node.inputs[1] = add_random_value(r, spec.n_rows, 1);
    }
    check_linear(r, &node, r->options.activation_bits == 4 ? INPUT_ANY : INPUT_LOSSLESS);
    expect_reproducible(r, &node);
}

static void zeros_meet_every_type(rig *r) {
    for (const type_info *type = next_type(NULL); type; type = next_type(type)) {
        begin_scenario(r, 2, "%s", type->name);
        check_down(r, (matrix_spec){type, 20, whole_blocks(type, 64)}, true);
    }
}

static void columns_are_skipped_in_batches_of_any_size(rig *r) {
    static const int32_t heights[] = {128, 37, 300, 129};
    for (size_t mix = 0; mix < COUNT(four_bit_types) * COUNT(token_counts); mix += r->gpu ? 2 : 1) {
        const type_info *type = infer_type_info(four_bit_types[mix % COUNT(four_bit_types)]);
        begin_scenario(r, token_counts[mix % COUNT(token_counts)], "%s, mix %zu", type->name, mix);
        r->options.activation_bits = mix % 7 == 6 ? 16 : mix % 7 == 3 ? 4 : 8;
        check_down(r, (matrix_spec){type, heights[mix % COUNT(heights)], whole_blocks(type, 544)}, mix % 2);
    }
}

/* A block's stripe then spans several bands, or a part of one. */
static void columns_are_skipped_in_stripes(rig *r) {
    static const int32_t shapes[][2] = {{1100, 416}, {130, 2592}};
    for (size_t i = 0; i < COUNT(shapes); i++) {
        begin_scenario(r, 3, "[%d][%d]", shapes[i][0], shapes[i][1]);
        check_down(r, (matrix_spec){infer_type_info(TYPE_Q4_0), shapes[i][0], shapes[i][1]}, true);
    }
}

static void extreme_columns_in_several_strips(rig *r) {
    for (size_t i = 0; i < COUNT(four_bit_types); i++) {
        const type_info *type = infer_type_info(four_bit_types[i]);
        begin_scenario(r, 2, "%s", type->name);
        check_down(r, (matrix_spec){type, 1024 + 200, whole_blocks(type, 64), .is_extreme = true}, false);
    }
}

/* ---- That anything is skipped at all ---- */

static struct {
    cpu_kernels sound;
    int32_t n_rows, n_columns;
} seen;

static void count_rows(const row_product *job) {
    seen.n_rows += PANEL_ROWS;
    seen.sound.multiply_by_row(job);
}

static void count_columns(const column_product *job) {
    seen.sound.multiply_by_column(job);
    seen.n_columns += job->lists[0].groups[job->n_blocks].first;
}

static void install_counters(cpu_kernels *table) {
    *table = seen.sound;
    table->multiply_by_row = count_rows;
    table->multiply_by_column = count_columns;
}

static void a_token_meets_only_its_loud_weights(rig *given) {
    const type_info *type = infer_type_info(TYPE_Q4_0);
    memset(&seen, 0, sizeof seen);
    runnable_layer(given->device->name)->install(&seen.sound);
    rig r = {infer_cpu_open(&(cpu_layer){"counting", install_counters}, system_memory())};
    begin_scenario(&r, 1, "counted");
    const op neurons = add_masked_linear(&r, (masked_case){type, 512, 64, {0.75f}, true});
    op down = {OP_LINEAR, .inputs = {neurons.outputs[0]}, .outputs = {add_value(&r, 128)},
               .linear.n_products = 1};
    down.linear.products[0].matrix = add_matrix(&r, (matrix_spec){type, 128, 512, .skips = SKIPS_COLUMNS});
    run_op(&r, &neurons);
    run_op(&r, &down);
    assert_int_equal(seen.n_rows, 128);
    assert_in_range(seen.n_columns, 1, 128 + 3 * 512 / GROUP_COLS); /* each group's are padded to a quad */
    end_scenario(&r);
    r.device->close(r.device);
}

int main(void) {
    const kernel_case cases[] = {
        KERNEL_CASE(masks_on_every_type),
        KERNEL_CASE(rows_are_skipped_in_batches_of_any_size),
        KERNEL_CASE_ON(ON_GPU, long_rows_on_a_gpu),
        KERNEL_CASE(a_gate_of_another_type_before_many_neurons),
        KERNEL_CASE(later_neurons_lose_ties_and_a_nan_is_loud),
        KERNEL_CASE(selected_rows_keep_their_marks),
        KERNEL_CASE(zeros_meet_every_type),
        KERNEL_CASE(columns_are_skipped_in_batches_of_any_size),
        KERNEL_CASE_ON(ON_GPU, columns_are_skipped_in_stripes),
        KERNEL_CASE(extreme_columns_in_several_strips),
        KERNEL_CASE_ON(ON_CPU, a_token_meets_only_its_loud_weights),
    };
    return run_on_every_device(cases, COUNT(cases));
}
