/* Layers of a decoder, in which each op overwrites a buffer that the one before it read. A GPU starts a
 * kernel before the last has ended and replays whole steps, and none of that may change a bit. */
#include "sequences.h"
#include "weights.h"

enum {
    N_LAYERS = 3,
    OPS_PER_LAYER = 7,
    HEAD_SIZE = 64,
    N_EXPERTS = 4
};

typedef struct decoder {
    tensor_type type, down_type;
    int32_t width;
} decoder;

static op linear_op(rig *r, tensor_type type, int32_t input, int32_t residual, const int32_t *outputs,
                    int32_t n_products) {
    const int32_t n_cols = r->values[input].width;
    op node = {OP_LINEAR, .inputs = {input, residual}, .linear.n_products = n_products};
    if (!residual)
        node.linear.norm = add_norm(r, n_cols, false);
    for (int32_t i = 0; i < n_products; i++) {
        const matrix_spec spec = {infer_type_info(type), r->values[outputs[i]].width, n_cols};
        node.linear.products[i].matrix = add_matrix(r, spec);
        node.outputs[i] = outputs[i];
    }
    return node;
}

static product_step expert_step(rig *r, tensor_type type, int32_t width, activation function) {
    return (product_step){add_matrix(r, (matrix_spec){infer_type_info(type), width, width, N_EXPERTS}), NULL,
                          function};
}

/* The rig has a cache for one layer, so all of them write the same slots. */
static void add_layers(rig *r, op *ops, decoder d) {
    r->cache = (cache_spec){CACHE_FULL, 2, HEAD_SIZE, HEAD_SIZE};
    const int32_t input = add_random_value(r, d.width, 1), x = add_value(r, d.width),
                  a = add_value(r, d.width), b = add_value(r, d.width), k = add_value(r, 2 * HEAD_SIZE),
                  v = add_value(r, 2 * HEAD_SIZE), router = add_value(r, N_EXPERTS);
    ops[0] = linear_op(r, d.type, x, 0, (int32_t[]){a, k, v}, 3);
    ops[1] = (op){OP_ATTENTION, .inputs = {a, k, v}, .outputs = {b}, .attention.scores.scale = 0.125f};
    ops[2] = linear_op(r, d.type, b, x, &a, 1);
    ops[3] = linear_op(r, d.type, a, 0, (int32_t[]){x, x}, 2);
    ops[3].linear.is_gated = true, ops[3].outputs[1] = 0;
    ops[3].linear.products[0].function = ACTIVATION_TANH;
    ops[4] = linear_op(r, d.down_type, x, a, &b, 1);
    ops[5] = linear_op(r, TYPE_F32, b, 0, &router, 1);
    ops[6] = (op){OP_EXPERTS, .inputs = {b, b, router}, .outputs = {x}, .experts.routing.n_used = 2};
    ops[6].experts.gate = expert_step(r, d.type, d.width, ACTIVATION_TANH);
    ops[6].experts.up = expert_step(r, d.type, d.width, ACTIVATION_NONE);
    ops[6].experts.down = expert_step(r, d.down_type, d.width, ACTIVATION_NONE);
    for (int32_t i = OPS_PER_LAYER; i < N_LAYERS * OPS_PER_LAYER; i++)
        ops[i] = ops[i - OPS_PER_LAYER];
    ops[0].inputs[0] = ops[2].inputs[1] = input;
}

static void check_decoder(rig *r, decoder d, sequence_set set, schedule plan, int32_t bits) {
    begin_scenario(r, count_rows(&set), "a decoder of %s, width %d, chunks of %d, %d bits",
                   infer_type_info(d.type)->name, d.width, plan.chunk_rows, bits);
    r->options.activation_bits = bits;
    op ops[N_LAYERS * OPS_PER_LAYER];
    add_layers(r, ops, d);
    const int32_t out = ops[COUNT(ops) - 1].outputs[0];
    const size_t n = count_floats(r, out);
    const int32_t n_ops = is_real_gpu(r) ? COUNT(ops) : OPS_PER_LAYER;

    plan.is_op_by_op = true;
    run_sequences(r, ops, n_ops, &set, plan);
    const float *expected = memcpy(take_memory(r, n, sizeof(float)), row_of(r, out, 0), n * sizeof(float));
    for (size_t i = 0; i < n; i++)
        assert_true(isfinite(expected[i]));
    plan.is_op_by_op = false;
    for (int n_left = is_real_gpu(r) ? 12 : 1; n_left > 0; n_left--) {
        run_sequences(r, ops, n_ops, &set, plan);
        expect_same_bits(r, "in one run", row_of(r, out, 0), expected, n);
    }
}

static void check_decoders(rig *r, sequence_set set, schedule plan, int32_t bits) {
    static const decoder decoders[] = {
        {TYPE_Q4_K, TYPE_Q6_K, 256}, {TYPE_Q4_0, TYPE_Q4_0, 1024}, {TYPE_F16, TYPE_Q2_K, 512}};
    for (size_t i = 0; i < (is_real_gpu(r) ? COUNT(decoders) : 1); i++)
        check_decoder(r, decoders[i], set, plan, bits);
}

static void one_sequence_decodes(rig *r) {
    check_decoders(r, (sequence_set){{is_real_gpu(r) ? 44 : 9}},
                   (schedule){28, 1, .n_decoded = is_real_gpu(r) ? 16 : 5}, 16);
}

static void several_sequences_decode(rig *r) {
    check_decoders(r, (sequence_set){{9, 8, 7, 6, 5}}, (schedule){1, 1}, 16);
}

static void prompts_come_in_chunks(rig *r) {
    const sequence_set set = is_real_gpu(r) ? (sequence_set){{330, 150}} : (sequence_set){{70}};
    for (int32_t bits = has_family(r, FAMILY_INT8) ? 8 : 16; bits <= 16; bits += 8)
        check_decoders(r, set, (schedule){150, 1}, bits);
}

int main(void) {
    const kernel_case cases[] = {
        KERNEL_CASE(one_sequence_decodes),
        KERNEL_CASE(several_sequences_decode),
        KERNEL_CASE(prompts_come_in_chunks),
    };
    return run_on_every_device(cases, COUNT(cases));
}
