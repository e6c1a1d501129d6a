/* The ops that need neither a product nor a cache. */
#include <float.h>

#include "reference.h"

/* Around vectors of 4, 8 and 16 lanes, and around a piece of elementwise work. */
static const int32_t widths[] = {1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 100, 4095, 4096, 4097};

static void check_rows(rig *r, const op *node, const estimate *expected) {
    run_op(r, node);
    for (int32_t row = 0; row < r->options.max_rows; row++)
        expect_row(r, node->outputs[0], row, expected + row * r->values[node->outputs[0]].width);
    expect_reproducible(r, node);
}

static void check_lookups(rig *r, op node, int32_t n_threads) {
    static const int32_t tokens[] = {0, 15, 16, 34, 15, 7}, positions[] = {1, 2, 31, 32, 33, 0},
                         types[] = {0, 0, 1, 1, 0, 1};
    const int32_t *const rows[] = {[BY_TOKEN] = tokens, [BY_POSITION] = positions, [BY_TOKEN_TYPE] = types};
    const size_t width = (size_t)node.embed.table->rows.n_cols;
    r->options.n_threads = n_threads;
    program p = build_program(r, &node, 1);
    run_program(r, &p, &(step_batch){tokens, positions, COUNT(tokens), .token_types = types});
    for (size_t row = 0; row < COUNT(tokens); row++) {
        size_t index = (size_t)rows[node.embed.index][row];
        expect_same_bits(r, node.embed.table->packed ? "packed" : "unpacked",
                         row_of(r, node.outputs[0], (int32_t)row),
                         weight_of(node.embed.table)->floats + index * width, width);
    }
}

static void embeddings_are_the_decoded_rows(rig *r) {
    for (const type_info *type = next_type(NULL); type; type = next_type(type)) {
        for (int32_t mix = 0; mix < 4; mix++) {
            matrix_spec spec = {type,
                                35,
                                type->unpack ? 9 * type->block_size : 45,
                                1,
                                7,
                                9,
                                .is_extreme = mix & 1,
                                .is_table = mix & 2};
            begin_scenario(r, 8, "%s, mix %d", type->name, mix);
            op node = {OP_EMBED, .outputs = {add_value(r, spec.n_cols)}, .embed = {add_matrix(r, spec)}};
            check_lookups(r, node, 1);
            use_packed_matrices(r, false);
            node.embed.index = mix % 3 ? BY_POSITION : BY_TOKEN_TYPE;
            check_lookups(r, node, 3);
        }
    }
}

static void later_ops_run_on_the_selected_rows(rig *r) {
    static const int32_t selected[] = {6, 0, 3};
    begin_scenario(r, 7, "selection");
    r->options.max_selected = COUNT(selected);
    r->options.n_threads = 3;
    const int32_t width = 21, x = add_random_value(r, width, 1), kept = add_value(r, width),
                  out = add_value(r, 5);
    const op ops[] = {
        {OP_SELECT, .on_selected_rows = true, .inputs = {x}, .outputs = {kept}},
        {OP_LINEAR, .on_selected_rows = true, .inputs = {kept}, .outputs = {out},
         .linear = {.products = {{add_matrix(r, (matrix_spec){infer_type_info(TYPE_F16), 5, width})}},
                    .n_products = 1}},
    };
    const estimate *inputs = read_value(r, x);
    program p = build_program(r, ops, COUNT(ops));
    for (int32_t n = 0; n <= r->options.max_selected; n++) {
        run_program(r, &p, &(step_batch){.n_rows = 7, .selected_rows = selected, .n_selected = n});
        for (int32_t row = 0; row < n; row++) {
            estimate expected[5];
            expect_row(r, kept, row, inputs + selected[row] * width);
            multiply(expected, r, &ops[1].linear.products[0], 0, inputs + selected[row] * width, INPUT_ANY);
            expect_row(r, out, row, expected);
        }
    }
}

/* Runs of sources go on over the border between the inputs, and over the ends of blocks of work. */
static void gathered_values_are_copies(rig *r) {
    static const int32_t longest_runs[] = {1, 70, 5000};
    for (size_t i = 0; i < 2 * COUNT(widths); i++) {
        const int32_t width = widths[i / 2], a_width = 1 + width / 3, b_width = i % 2 ? 1 + width / 2 : 0;
        begin_scenario(r, i % 4 < 2 ? 18 : 1, "%d of %d and %d", width, a_width, b_width);
        const int32_t a = add_random_value(r, a_width, 9), b = b_width ? add_random_value(r, b_width, 9) : 0;
        float *sources = take_memory(r, (size_t)width, sizeof *sources);
        for (int32_t col = 0, source = 0; col < width; col++, source++) {
            if (source == a_width + b_width || random_below(r, (uint32_t)longest_runs[i % 3]) == 0)
                source = (int32_t)random_below(r, (uint32_t)(a_width + b_width));
            sources[col] = (float)source;
        }
        const op node = {OP_GATHER, .inputs = {a, b}, .outputs = {add_value(r, width)},
                         .sources = add_given_floats(r, sources, width, 1)};
        estimate *expected = read_value(r, node.outputs[0]), *next = expected;
        for (int32_t row = 0; row < r->options.max_rows; row++)
            for (int32_t col = 0; col < width; col++) {
                const int32_t source = (int32_t)sources[col];
                *next++ = exactly(source < a_width ? row_of(r, a, row)[source]
                                                   : row_of(r, b, row)[source - a_width]);
            }
        check_rows(r, &node, expected);
    }
}

static void sums_products_and_scaling(rig *r) {
    static const op_kind kinds[] = {OP_ADD, OP_MUL, OP_SCALE};
    for (size_t i = 0; i < COUNT(kinds) * COUNT(widths); i++) {
        const int32_t width = widths[i / COUNT(kinds)];
        op node = {kinds[i % COUNT(kinds)], .factor = -0.3f};
        begin_scenario(r, 3, "op %d, width %d", node.kind, width);
        const int32_t a = add_random_value(r, width, 9), b = add_random_value(r, width, 9);
        node.inputs[0] = a;
        node.inputs[1] = node.kind == OP_SCALE ? 0 : b;
        node.outputs[0] = add_value(r, width);
        estimate *x = read_value(r, a);
        for (size_t j = 0; j < count_floats(r, a); j++) {
            estimate y = exactly(node.kind == OP_SCALE ? node.factor : r->values[b].data[j]);
            x[j] = node.kind == OP_ADD ? plus(x[j], y) : times(x[j], y);
        }
        check_rows(r, &node, x);
    }
}

/* One row walks from -20 to 20, and two go through every size of either sign that does not overflow. */
static void activations_match_libm(rig *r) {
    const int32_t width = 4001;
    for (activation function = ACTIVATION_NONE; (int)function < N_ACTIVATIONS; function++) {
        begin_scenario(r, 3, "activation %d", function);
        const int32_t x = add_value(r, width), out = add_value(r, width);
        for (int32_t i = 0; i < width; i++) {
            row_of(r, x, 0)[i] = (float)(i - 2000) / 100;
            row_of(r, x, 1)[i] =
                powf(10, (float)(i - 2000) / (function == ACTIVATION_RELU_SQUARED ? 110 : 55));
            row_of(r, x, 2)[i] = -row_of(r, x, 1)[i];
        }
        row_of(r, x, 2)[0] = -FLT_MAX;
        estimate *expected = read_value(r, x);
        for (size_t i = 0; i < count_floats(r, x); i++)
            expected[i] = activated(expected[i], function);
        const op node = {OP_ACTIVATE, .inputs = {x}, .outputs = {out}, .function = function};
        check_rows(r, &node, expected);
        assert_true(row_of(r, out, 2)[0] == expected[2 * width].value);

        row_of(r, x, 0)[0] = row_of(r, x, 2)[width - 1] = NAN;
        run_op(r, &node);
        assert_true(isnan(row_of(r, out, 0)[0]) && isnan(row_of(r, out, 2)[width - 1]));
    }
}

/* The rows: ordinary, zero, small beside epsilon, far from a mean of zero, and large. */
static void norms_of_rows_and_of_heads(rig *r) {
    static const float scales[] = {1, 0, 0.01f, 1, 1e12f}, shifts[] = {0, 0, 0, 30, 0};
    for (size_t i = 0; i < 2 * COUNT(widths); i++) {
        const int32_t length = widths[i / 2], width = length < 100 ? 3 * length : length;
        const bool is_layer_norm = i % 2;
        if (is_layer_norm && length == 1)
            continue; /* nothing is left but rounding errors */
        begin_scenario(r, COUNT(scales), "%s norm of %d", is_layer_norm ? "layer" : "RMS", length);
        const int32_t x = add_random_value(r, width, 2), out = add_value(r, width);
        const op node = {OP_NORM, .inputs = {x}, .outputs = {out},
                         .norm = add_norm(r, length, is_layer_norm)};
        for (int32_t row = 0; row < r->options.max_rows; row++)
            for (int32_t j = 0; j < width; j++)
                row_of(r, x, row)[j] = row_of(r, x, row)[j] * scales[row] + shifts[row];
        estimate *expected = read_value(r, x);
        normalize(expected, &node.norm, r->options.max_rows * width);
        check_rows(r, &node, expected);
    }
}

static void angles_follow_positions(rig *r) {
    static const int32_t positions[] = {0, 1, 2, 4095, 131071, 10000000};
    enum {
        N_PAIRS = 13
    };
    begin_scenario(r, COUNT(positions), "angles");
    const op node = {OP_ROPE_ANGLES, .outputs = {add_value(r, 2 * N_PAIRS)},
                     .angles = {add_floats(r, N_PAIRS, 1, 0, 1), 1.25f}};
    program p = build_program(r, &node, 1);
    run_program(r, &p, &(step_batch){.positions = positions, .n_rows = COUNT(positions)});
    for (int32_t row = 0; row < r->options.max_rows; row++) {
        estimate expected[2 * N_PAIRS];
        for (int32_t i = 0; i < N_PAIRS; i++) {
            double angle =
                (float)positions[row] * weight_of(node.angles.frequencies)->floats[i]; /* a float product */
            expected[i] = rounded(exactly(cos(angle) * node.angles.magnitude), 5);
            expected[N_PAIRS + i] = rounded(exactly(sin(angle) * node.angles.magnitude), 5);
        }
        expect_row(r, node.outputs[0], row, expected);
    }
}

static void whole_and_partial_rotations(rig *r) {
    static const int32_t shapes[][2] = {{2, 1}, {64, 32}, {64, 8}, {22, 11}, {21, 5}};
    for (size_t i = 0; i < 2 * COUNT(shapes); i++) {
        const rope_step rope = {i % 2 ? ROPE_HALVES : ROPE_ADJACENT, shapes[i / 2][0], shapes[i / 2][1]};
        const int32_t width = 3 * rope.head_size;
        begin_scenario(r, 4, "pairing %d, %d pairs in %d", rope.pairing, rope.n_pairs, rope.head_size);
        const int32_t x = add_random_value(r, width, 2), angles = add_random_value(r, 2 * rope.n_pairs, 1);
        const op node = {OP_ROPE, .inputs = {x, angles}, .outputs = {add_value(r, width)}, .rope = rope};
        estimate *expected = read_value(r, x);
        for (int32_t row = 0; row < r->options.max_rows; row++)
            rotate(expected + row * width, &rope, row_of(r, angles, row), width);
        check_rows(r, &node, expected);
    }
}

int main(void) {
    const kernel_case cases[] = {
        KERNEL_CASE(embeddings_are_the_decoded_rows), KERNEL_CASE(later_ops_run_on_the_selected_rows),
        KERNEL_CASE(sums_products_and_scaling),       KERNEL_CASE(activations_match_libm),
        KERNEL_CASE(norms_of_rows_and_of_heads),      KERNEL_CASE(angles_follow_positions),
        KERNEL_CASE(whole_and_partial_rotations),     KERNEL_CASE(gathered_values_are_copies),
    };
    return run_on_every_device(cases, COUNT(cases));
}
