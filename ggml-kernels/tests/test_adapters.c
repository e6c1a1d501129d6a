/* What adapters add to OP_LINEAR and OP_EMBED. */
#include "integers.h"
#include "low_rank.h"
#include "reference.h"

enum {
    N_ADAPTERS = 3,
    N_MIXES = 6
};

/* ---- Random adapters for one op ---- */

typedef struct test_adapter {
    adapter_part part;
    low_rank terms[MAX_OP_VALUES];
    const estimate *a[MAX_OP_VALUES], *b[MAX_OP_VALUES]; /* row by row */
} test_adapter;

static const void *on_device(rig *r, const void *bytes, size_t n_bytes) {
    void *copy = take_device_memory(r, n_bytes);
    expect_no_fault(r, r->device->copy(r->device, copy, bytes, n_bytes));
    return copy;
}

static const uint16_t *add_strips(const estimate **values, rig *r, int32_t n_rows, int32_t n_cols) {
    const size_t n_bytes = strips_bytes(n_rows, n_cols);
    uint16_t *strips = memset(take_memory(r, n_bytes, 1), 0, n_bytes);
    estimate *exact = take_memory(r, (size_t)n_rows * (size_t)n_cols, sizeof *exact);
    for (int32_t i = 0; i < n_rows * n_cols; i++) {
        const uint16_t half = f16_from_float(random_between(r, -2, 2) / sqrtf((float)n_cols));
        strips[strip_index(i / n_cols, i % n_cols, n_cols)] = half;
        exact[i] = exactly(f16_to_float(half));
    }
    *values = exact;
    return on_device(r, strips, n_bytes);
}

/* A table counts as a matrix whose columns are its entries. */
static tensor_rows shape_of(const op *node, int32_t product) {
    if (node->kind == OP_LINEAR)
        return node->linear.products[product].matrix->rows;
    return (tensor_rows){.n_cols = node->embed.table->rows.n_rows, node->embed.table->rows.n_cols};
}

static test_adapter *add_adapter(rig *r, const op *node, const int32_t *ranks) {
    test_adapter *t = memset(take_memory(r, 1, sizeof *t), 0, sizeof *t);
    for (int32_t i = 0; i < count_adaptable(node); i++)
        if (ranks[i] > 0) {
            t->terms[i] = (low_rank){.rank = ranks[i], random_between(r, 0.5f, 1.5f)};
            t->terms[i].a = add_strips(&t->a[i], r, ranks[i], shape_of(node, i).n_cols);
            t->terms[i].b = add_strips(&t->b[i], r, shape_of(node, i).n_rows, ranks[i]);
        }
    t->part = (adapter_part){t->terms, on_device(r, t->terms, sizeof t->terms)};
    return t;
}

/* The first is empty, and two differ only in their scale. */
static const adapter_mix *add_mixes(rig *r, const op *node) {
    static const int32_t ranks[N_ADAPTERS][MAX_OP_VALUES] = {{16, 16, 16, 16}, {3, 0, 40, 1}, {0, 33, 8, 0}};
    const adapter_part *parts[N_ADAPTERS];
    for (int32_t i = 0; i < N_ADAPTERS; i++)
        parts[i] = &add_adapter(r, node, ranks[i])->part;
    const adapter_mix mixes[N_MIXES] = {{0},
                                        {1, {parts[0]}, {1}},
                                        {1, {parts[1]}, {2}},
                                        {1, {parts[0]}, {-0.5f}},
                                        {3, {parts[1], parts[2], parts[0]}, {1, 0.75f, -1}},
                                        {1, {parts[2]}, {1}}};
    return memcpy(take_memory(r, N_MIXES, sizeof *mixes), mixes, sizeof mixes);
}

/* Segments of `length` rows take the mixes in turn, from `first_mix` on. */
static step_batch cut_batch(rig *r, const adapter_mix *mixes, int32_t first_mix, int32_t length) {
    const int32_t n_rows = r->options.max_rows, n_segments = divide_up(n_rows, length);
    batch_segment *segments = take_memory(r, (size_t)n_segments, sizeof *segments);
    for (int32_t i = 0; i < n_segments; i++) {
        const adapter_mix *mix = &mixes[(first_mix + i) % N_MIXES];
        segments[i] =
            (batch_segment){i * length, min_i32(length, n_rows - i * length), NULL, mix->count ? mix : NULL};
    }
    return (step_batch){.n_rows = n_rows, .segments = segments, n_segments, .is_sparse = r->is_sparse};
}

static const adapter_mix *mix_of(const step_batch *batch, int32_t row) {
    return batch->segments[row / batch->segments[0].n_rows].adapters;
}

/* ---- The reference ---- */

static void add_mix(estimate *sums, const adapter_mix *mix, const op *node, int32_t product,
                    const estimate *x) {
    const tensor_rows shape = shape_of(node, product);
    for (int32_t i = 0; mix && i < mix->count; i++) {
        const test_adapter *t = (const test_adapter *)mix->parts[i];
        const low_rank term = t->terms[product];
        estimate reduced[MAX_TOTAL_RANK];
        for (int32_t k = 0; k < term.rank; k++)
            reduced[k] = times(dot(t->a[product] + k * shape.n_cols, x, 1, shape.n_cols),
                               times(exactly(mix->scales[i]), exactly(term.factor)));
        /* Each group of 32 may join the total on its own. */
        for (int32_t row = 0; term.rank > 0 && row < shape.n_rows; row++)
            sums[row] = rounded(plus(sums[row], dot(t->b[product] + row * term.rank, reduced, 1, term.rank)),
                                divide_up(term.rank, 32));
    }
}

static void check_row(rig *r, const op *node, const step_batch *batch, int32_t row, estimate *x) {
    const int32_t width = r->values[node->outputs[0]].width;
    estimate *results[MAX_OP_VALUES] = {0};
    normalize(x, &node->linear.norm, r->values[node->inputs[0]].width);
    for (int32_t i = 0; i < node->linear.n_products; i++) {
        product_step bare = node->linear.products[i];
        bare.function = ACTIVATION_NONE;
        results[i] = take_memory(r, (size_t)bare.matrix->rows.n_rows, sizeof(estimate));
        multiply(results[i], r, &bare, 0, x, node->linear.norm.gain ? INPUT_ANY : INPUT_LOSSLESS);
        add_mix(results[i], mix_of(batch, step_row(node, batch, row)), node, i, x);
        for (int32_t j = 0; j < bare.matrix->rows.n_rows; j++)
            results[i][j] = activated(results[i][j], node->linear.products[i].function);
    }
    int32_t n_quiet = 0;
    for (int32_t j = 0; results[0] && j < width; j++) {
        const estimate gate = results[0][j];
        const bool is_quiet = is_masked(node, batch, row) && row_of(r, node->outputs[0], row)[j] == 0;
        if (is_masked(node, batch, row)) /* rounding may decide only near the threshold */
            assert_true((fabs(gate.value) - node->linear.mask.threshold) * (is_quiet ? 1 : -1) <= gate.error);
        n_quiet += is_quiet;
        results[0][j] = is_quiet                              ? exactly(0)
                        : results[1] && node->linear.is_gated ? times(gate, results[1][j])
                                                              : gate;
        if (node->inputs[1])
            results[0][j] = plus(results[0][j], exactly(row_of(r, node->inputs[1], row)[j]));
    }
    assert_true(!is_masked(node, batch, row) || (n_quiet > 0 && n_quiet < width));
    for (int32_t i = 0; i < MAX_OP_VALUES && node->outputs[i]; i++)
        expect_row(r, node->outputs[i], row, results[i]);
}

static void check_batch(rig *r, const program *p, const step_batch *batch) {
    const op *node = p->ops;
    run_program(r, p, batch);
    estimate *x = read_value(r, node->inputs[0]);
    for (int32_t row = 0; row < op_rows(node, batch); row++)
        check_row(r, node, batch, row, x + row * r->values[node->inputs[0]].width);
}

/* After check_batch, on the CPU. Alone, a row without adapters takes the path of a step that has none. */
static void expect_same_alone_and_on_threads(rig *r, const op *node, const step_batch *batch) {
    rig again = fork_scenario(r);
    again.options.n_threads = 3;
    for (int32_t id = 1; id < r->n_values; id++)
        memcpy(row_of(&again, add_value(&again, r->values[id].width), 0), row_of(r, id, 0),
               count_floats(r, id) * sizeof(float));
    const program p = build_program(&again, node, 1);
    const int32_t out = node->outputs[node->linear.is_gated ? 0 : node->linear.n_products - 1];
    run_program(&again, &p, batch);
    expect_same_bits(r, "on threads", row_of(&again, out, 0), row_of(r, out, 0), count_floats(r, out));
    for (int32_t row = 0; row < batch->n_rows; row += 1 + row / 8) {
        for (int32_t id = 1; id < r->n_values; id++)
            memcpy(row_of(&again, id, 0), row_of(r, id, row), (size_t)r->values[id].width * sizeof(float));
        const batch_segment segment = {0, 1, NULL, mix_of(batch, row)};
        run_program(
            &again, &p,
            &(step_batch){
                .n_rows = 1, .segments = &segment, 1, .is_sparse = r->is_sparse ? r->is_sparse + row : NULL});
        expect_same_bits(r, "alone", row_of(&again, out, 0), row_of(r, out, row),
                         (size_t)r->values[out].width);
    }
    end_scenario(&again);
}

static void check_adapted(rig *r, const op *node, int32_t first_mix, int32_t segment_rows) {
    const step_batch batch = cut_batch(r, add_mixes(r, node), first_mix, segment_rows);
    const program p = build_program(r, node, 1);
    check_batch(r, &p, &batch);
    if (!r->gpu)
        expect_same_alone_and_on_threads(r, node, &batch);
}

/* ---- Cases ---- */

static op add_linear(rig *r, const type_info *type, const int32_t *widths, int32_t n_cols, bool is_gated) {
    op node = {OP_LINEAR, .inputs = {add_lossless_value(r, n_cols)}, .linear.is_gated = is_gated};
    for (int32_t i = 0; i < MAX_OP_VALUES && widths[i]; i++, node.linear.n_products++) {
        node.linear.products[i].matrix = add_matrix(r, (matrix_spec){type, widths[i], n_cols});
        node.outputs[i] = is_gated && i > 0 ? 0 : add_value(r, widths[i]);
    }
    return node;
}

static void every_mix_of_steps(rig *r) {
    static const int32_t widths[][MAX_OP_VALUES] = {{37, 37}, {37}, {20, 1, 17, 16}};
    static const int32_t batches[][2] = {{1, 1}, {2, 1}, {7, 1}, {19, 5}}; /* rows, and those of a segment */
    static const tensor_type types[] = {TYPE_Q4_0, TYPE_F16, TYPE_W4A8, TYPE_Q8_0, TYPE_BF16};
    for (int32_t mix = 0; mix < 24; mix++) {
        const type_info *type = infer_type_info(types[mix % COUNT(types)]);
        const int32_t shape = mix % 3, n_cols = type->block_size == 1 ? 147 : 192;
        begin_scenario(r, batches[mix % 4][0], "mix %d, %s", mix, type->name);
        r->options.activation_bits = mix / 12 ? 16 : 8;
        op node = add_linear(r, type, widths[shape], n_cols, shape == 0);
        product_step *first = &node.linear.products[0], *last = first + node.linear.n_products - 1;
        first->function = (activation)(mix % N_ACTIVATIONS);
        first->bias = mix % 2 ? add_floats(r, widths[shape][0], 1, -1, 1) : NULL;
        last->scales = mix % 7 < 2 ? add_floats(r, 1, 1, 2, 3) : NULL;
        last->map = mix % 7 > 4 ? add_map(r, n_cols) : NULL;
        if (mix / 3 % 3)
            node.linear.norm = add_norm(r, n_cols, mix / 3 % 3 == 2);
        node.inputs[1] = shape < 2 && mix / 6 % 2 ? add_random_value(r, widths[shape][0], 4) : 0;
        check_adapted(r, &node, 1 + mix % 5, batches[mix % 4][1]);
    }
}

static void many_rows_outputs_and_columns(rig *r) {
    static const struct {
        int32_t n_rows, segment_rows, width, n_cols;
    } shapes[] = {{270, 23, 20, 32}, {70, 1, 20, 32}, {3, 1, 4 * 128 + 5, 32}, {2, 1, 20, 1312}};
    for (size_t i = 0; i < COUNT(shapes); i++) {
        begin_scenario(r, shapes[i].n_rows, "shape %zu", i);
        const int32_t widths[MAX_OP_VALUES] = {shapes[i].width, 18};
        const op node = add_linear(r, infer_type_info(TYPE_Q4_0), widths, shapes[i].n_cols, false);
        check_adapted(r, &node, 3, shapes[i].segment_rows);
    }
}

static void the_most_adapters_with_the_highest_ranks(rig *r) {
    begin_scenario(r, 2, "the limits");
    const op node = add_linear(r, infer_type_info(TYPE_F16), (int32_t[]){20, 0}, 32, false);
    adapter_mix mixes[N_MIXES] = {{1, {&add_adapter(r, &node, &(int32_t){MAX_TOTAL_RANK})->part}, {1}},
                                  {MAX_ADAPTERS}};
    for (int32_t i = 0; i < MAX_ADAPTERS; i++) {
        mixes[1].parts[i] = &add_adapter(r, &node, &(int32_t){MAX_TOTAL_RANK / MAX_ADAPTERS - i})->part;
        mixes[1].scales[i] = 0.5f;
    }
    const step_batch batch = cut_batch(r, mixes, 0, 1);
    const program p = build_program(r, &node, 1);
    check_batch(r, &p, &batch);
}

static void selected_rows_keep_their_adapters(rig *r) {
    begin_scenario(r, 21, "selected rows");
    op node = add_linear(r, infer_type_info(TYPE_Q8_0), (int32_t[]){33, 0}, 64, false);
    node.on_selected_rows = true;
    step_batch batch = cut_batch(r, add_mixes(r, &node), 0, 4);
    batch.selected_rows = (int32_t[]){3, 7, 12, 13, 15, 19};
    batch.n_selected = 6;
    const program p = build_program(r, &node, 1);
    check_batch(r, &p, &batch);
}

/* A GPU replays a step whose shape returns, and some of these differ in nothing but their adapters. */
static void adapters_change_from_step_to_step(rig *r) {
    begin_scenario(r, 1, "steps");
    const op node = add_linear(r, infer_type_info(TYPE_Q4_0), (int32_t[]){20, 20, 0}, 64, true);
    const adapter_mix *mixes = add_mixes(r, &node);
    const program p = build_program(r, &node, 1);
    for (int32_t step = 0; step < 3 * N_MIXES; step++) {
        const step_batch batch = cut_batch(r, mixes, step, 1);
        check_batch(r, &p, &batch);
    }
}

static void masks_and_the_layouts_that_skip(rig *r) {
    const type_info *type = infer_type_info(TYPE_Q4_0);
    static const int32_t row_counts[] = {1, 4, 11};
    for (size_t i = 0; i < 3 * COUNT(row_counts); i++) {
        const int32_t n_rows = row_counts[i / 3], n_products = i % 3 == 0 ? 2 : 1;
        const bool is_down = i % 3 == 2;
        begin_scenario(r, n_rows, "masks, %zu", i);
        op node = {OP_LINEAR, .inputs = {add_lossless_value(r, 128)}, .outputs = {add_value(r, 150)},
                   .linear = {.n_products = n_products, .is_gated = n_products == 2}};
        for (int32_t j = 0; j < n_products; j++) {
            const weight_skips skips = is_down ? SKIPS_COLUMNS : j ? SKIPS_ROWS : SKIPS_NOTHING;
            node.linear.products[j] =
                (product_step){add_matrix(r, (matrix_spec){type, 150, 128, .skips = skips}), NULL,
                               is_down || j ? ACTIVATION_NONE : ACTIVATION_SILU};
        }
        node.linear.mask = is_down ? (neuron_mask){0} : (neuron_mask){0.5f, 0.2f};
        bool *is_sparse = take_memory(r, (size_t)n_rows, sizeof *is_sparse);
        for (int32_t row = 0; row < n_rows; row++)
            is_sparse[row] = row % 3 != 2;
        r->is_sparse = is_sparse;
        check_adapted(r, &node, 4, 1);
    }
}

static void tables(rig *r) {
    const int32_t n_entries = 21, width = 300;
    for (int32_t segment_rows = 1; segment_rows <= 5; segment_rows += 4) {
        begin_scenario(r, 6 * segment_rows, "a table");
        const op_weight *table =
            add_matrix(r, (matrix_spec){infer_type_info(TYPE_F32), n_entries, width, .is_table = true});
        const op node = {OP_EMBED, .outputs = {add_value(r, width)}, .embed = {table, BY_TOKEN}};
        step_batch batch = cut_batch(r, add_mixes(r, &node), 0, segment_rows);
        int32_t *tokens = take_memory(r, (size_t)batch.n_rows, sizeof *tokens);
        for (int32_t row = 0; row < batch.n_rows; row++)
            tokens[row] = (int32_t)random_below(r, (uint32_t)n_entries);
        batch.tokens = tokens;
        const program p = build_program(r, &node, 1);
        run_program(r, &p, &batch);
        estimate *x = take_memory(r, (size_t)n_entries, sizeof *x),
                 *sums = take_memory(r, (size_t)width, sizeof *sums);
        for (int32_t row = 0; row < batch.n_rows; row++) {
            for (int32_t i = 0; i < n_entries; i++)
                x[i] = exactly(i == tokens[row]);
            for (int32_t i = 0; i < width; i++)
                sums[i] = exactly(weight_of(table)->floats[tokens[row] * width + i]);
            add_mix(sums, mix_of(&batch, row), &node, 0, x);
            expect_row(r, node.outputs[0], row, sums);
        }
    }
}

int main(void) {
    const kernel_case cases[] = {
        KERNEL_CASE(every_mix_of_steps),
        KERNEL_CASE(many_rows_outputs_and_columns),
        KERNEL_CASE(the_most_adapters_with_the_highest_ranks),
        KERNEL_CASE(selected_rows_keep_their_adapters),
        KERNEL_CASE(adapters_change_from_step_to_step),
        KERNEL_CASE(masks_and_the_layouts_that_skip),
        KERNEL_CASE(tables),
    };
    return run_on_every_device(cases, COUNT(cases));
}
