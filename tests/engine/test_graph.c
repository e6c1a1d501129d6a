/* Building, fusing and placing graphs of random weights. */
#include <math.h>

#include "engine/model.h"
#include "graph/compiled.h"
#include "graph/executor.h"
#include "kv/sequence.h"
#include "support/support.h"

enum {
    WIDTH = 64,
    HEAD = 32,
    N_LAYERS = 2,
    N_ROWS = 5,
    N_SELECTED = 2
};

static const cache_spec caches[N_LAYERS] = {{CACHE_FULL, WIDTH / HEAD, HEAD, HEAD},
                                            {CACHE_WINDOW, WIDTH / HEAD, HEAD, HEAD, 3}};
static float numbers[1 << 15];
static uint64_t seed;

static int32_t draw(int32_t n) {
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    return (int32_t)((seed >> 33) % (uint64_t)n);
}

static weight tensor(int32_t n_cols, int32_t n_rows, int32_t n_matrices) {
    return infer_weight_whole("w", infer_type_info(TYPE_F32), numbers + draw(1 << 14), n_cols, n_rows,
                              n_matrices);
}

static weight vector(int32_t length) {
    return tensor(1, length, 1);
}

static value linear(graph *g, value x) {
    weight matrix = tensor(WIDTH, WIDTH, 1);
    return infer_op_linear(g, x, matrix, draw(2) ? vector(WIDTH) : NO_WEIGHT);
}

static value norm(graph *g, value x, int32_t length) {
    return infer_op_rms_norm(g, x, vector(length), 1e-5f);
}

static value rope(graph *g, value x, rope_pairing pairing) {
    return infer_op_rope(g, x, &(rope_spec){pairing, HEAD, HEAD / 2, numbers, 1});
}

static value experts(graph *g, value x, value routed_by) {
    experts_spec spec = {{tensor(WIDTH, HEAD, 3), .function = ACTIVATION_SILU},
                         {tensor(WIDTH, HEAD, 3)},
                         {tensor(HEAD, WIDTH, 3)},
                         {2}};
    return infer_op_experts(g, x, infer_op_linear(g, routed_by, tensor(WIDTH, 3, 1), NO_WEIGHT), &spec);
}

static value attend(graph *g, value q, value k, value v) {
    return infer_op_attention(g, &(attention_spec){q, k, v, .scores.scale = 1});
}

static graph *begin(value *embedded) {
    graph *g;
    assert_int_equal(infer_graph_create(&g, caches, N_LAYERS, NULL, NULL), INFER_OK);
    *embedded = infer_op_embed(g, tensor(WIDTH, WIDTH, 1), BY_TOKEN);
    return g;
}

static void finish(graph *g, value logits) {
    infer_error error;
    assert_ok(infer_graph_finish(g, logits, &error), error);
}

/* ---- What fuses ---- */

static value llama_layer(graph *g, value x) {
    value h = norm(g, x, WIDTH);
    value q = rope(g, norm(g, linear(g, h), HEAD), ROPE_HALVES);
    value k = rope(g, norm(g, linear(g, h), HEAD), ROPE_HALVES);
    x = infer_op_add(g, x, linear(g, attend(g, q, k, linear(g, h))));
    h = norm(g, x, WIDTH);
    value gate = infer_op_activate(g, linear(g, h), ACTIVATION_SILU);
    return infer_op_add(g, x, linear(g, infer_op_mul(g, gate, linear(g, h))));
}

/* Its output gate lies between the other products of the same input. */
static value gated_layer(graph *g, value x) {
    value h = norm(g, x, WIDTH), q = linear(g, h);
    value gate = infer_op_activate(g, linear(g, h), ACTIVATION_SIGMOID), k = linear(g, h);
    return infer_op_mul(g, gate, attend(g, q, k, linear(g, h)));
}

static value stack(graph *g, value x, value (*layer)(graph *, value)) {
    for (int32_t i = 0; i < N_LAYERS; i++) {
        infer_graph_begin_layer(g, i);
        x = layer(g, x);
    }
    return x;
}

static void assert_layers_become(value (*layer)(graph *, value), const op_kind *kinds, size_t n_kinds) {
    value x;
    graph *g = begin(&x);
    finish(g, stack(g, x, layer));
    size_t n_seen = 0;
    for (const op *node = g->ops; node < g->ops + g->n_ops; node++) {
        if (node->kind == OP_EMBED || node->kind == OP_ROPE_ANGLES || node->kind == OP_SELECT)
            continue;
        assert_int_equal(node->kind, kinds[n_seen++ % n_kinds]);
        assert_int_equal(node->on_selected_rows, n_seen > n_kinds + 2); /* after the last attention */
    }
    assert_int_equal(n_seen, N_LAYERS * n_kinds);
    infer_graph_free(g);
}

static void a_common_layer_becomes_five_ops(void **state) {
    (void)state;
    assert_layers_become(llama_layer, (op_kind[]){OP_LINEAR, OP_ATTENTION, OP_LINEAR, OP_LINEAR, OP_LINEAR},
                         5);
}

static void products_of_one_input_fuse_across_an_activation(void **state) {
    (void)state;
    assert_layers_become(gated_layer, (op_kind[]){OP_LINEAR, OP_ATTENTION, OP_MUL}, 3);
}

static void a_convolution_absorbs_one_activation(void **state) {
    (void)state;
    const cache_spec cache = {CACHE_RECURRENT, 1, HEAD, HEAD, .conv_channels = WIDTH, .conv_taps = 4};
    graph *g;
    assert_int_equal(infer_graph_create(&g, &cache, 1, NULL, NULL), INFER_OK);
    value x = infer_op_embed(g, tensor(WIDTH, WIDTH, 1), BY_TOKEN);
    infer_graph_begin_layer(g, 0);
    x = infer_op_activate(g, infer_op_convolve(g, x, tensor(4, WIDTH, 1)), ACTIVATION_SILU);
    finish(g, infer_op_activate(g, x, ACTIVATION_TANH));
    assert_int_equal(g->ops[1].kind, OP_CONVOLVE);
    assert_int_equal(g->ops[1].convolution.function, ACTIVATION_SILU);
    assert_int_equal(g->ops[2].kind, OP_SELECT);
    assert_int_equal(g->ops[3].function, ACTIVATION_TANH);
    assert_int_equal(g->n_ops, 4);
    infer_graph_free(g);
}

/* ---- Faults ---- */

static value make_fault(graph *g, value x, size_t which) {
    value narrow = infer_op_linear(g, x, tensor(WIDTH, HEAD, 1), NO_WEIGHT);
    switch (which) {
    case 0: return infer_op_linear(g, narrow, tensor(WIDTH, WIDTH, 1), NO_WEIGHT);
    case 1: return infer_op_linear(g, x, tensor(WIDTH, WIDTH, 1), vector(HEAD));
    case 2: return infer_op_rms_norm(g, x, NO_WEIGHT, 0);
    case 3: return norm(g, x, 48);
    case 4: return infer_op_add(g, x, narrow);
    case 5: return infer_op_rope(g, x, &(rope_spec){ROPE_HALVES, 0, 1, numbers, 1});
    case 6: return attend(g, x, narrow, x);
    case 7: return infer_op_convolve(g, x, tensor(4, WIDTH, 1));
    case 8: return infer_op_experts(g, x, narrow, &(experts_spec){.routing.n_used = HEAD + 1});
    case 9:
        return infer_op_linear(g, x, infer_weight_slice(g, tensor(WIDTH, WIDTH, 1), 40, 32, 64), NO_WEIGHT);
    case 10: return infer_op_slice(g, x, 40, 32);
    case 11: return infer_op_join_heads(g, x, narrow, 3);
    case 12: return infer_op_linear_by_head(g, x, tensor(HEAD, HEAD, 4));
    case 13: return attend(g, x, NO_VALUE, NO_VALUE);
    case 14: return infer_op_experts(g, x, narrow, &(experts_spec){.routing = {9, .n_groups = 4, 1, 1}});
    default: infer_graph_begin_layer(g, N_LAYERS); return attend(g, x, x, x);
    }
}

static void the_first_shape_fault_is_reported(void **state) {
    (void)state;
    static const char *const messages[] = {"w: expected [32, 64, 1], found [64, 64, 1]",
                                           "w: expected [1, 64, 1], found [1, 32, 1]",
                                           "a tensor is missing",
                                           "48 does not divide 64",
                                           "cannot combine widths 64 and 32",
                                           "1 pairs in heads of 0",
                                           "widths 64, 32 and 64 do not fit 2 KV heads",
                                           "cache is of the wrong kind",
                                           "cannot use 33 of 32 experts",
                                           "cannot take 32 of every 64 rows",
                                           "cannot take 32 of 64 values",
                                           "cannot join widths 64 and 32 in 3 heads",
                                           "w: expected [16, 32, 4], found [32, 32, 4]",
                                           "do not fit the cache of layer 0",
                                           "cannot choose 9 of 32 experts from 1 of 4 groups",
                                           "there is no layer 2"};
    for (size_t i = 0; i < COUNT(messages); i++) {
        value x;
        graph *g = begin(&x);
        x = make_fault(g, x, i);
        if (x.id == 0)
            x = stack(g, x, llama_layer);
        infer_error error;
        assert_int_equal(infer_graph_finish(g, x, &error), INFER_ERROR_FORMAT);
        assert_contains(error.message, messages[i]);
        infer_graph_free(g);
    }
}

/* ---- Random graphs ---- */

static value perhaps_norm_and_rope(graph *g, value x, rope_pairing pairing) {
    for (int32_t n_steps = draw(4); n_steps > 0; n_steps--)
        x = draw(2) ? rope(g, x, draw(8) ? pairing : ROPE_HALVES) : norm(g, x, draw(4) ? HEAD : WIDTH);
    return x;
}

static value random_op(graph *g, value a, value b) {
    switch (draw(12)) {
    case 0: return norm(g, a, draw(2) ? WIDTH : HEAD);
    case 1: return infer_op_layer_norm(g, a, vector(WIDTH), vector(WIDTH), 1e-5f);
    case 2:
    case 3: return infer_op_activate(g, a, (activation)(1 + draw(ACTIVATION_TANH)));
    case 4:
    case 5: return infer_op_add(g, a, b);
    case 6: return infer_op_mul(g, a, b);
    case 7: return infer_op_mul(g, infer_op_activate(g, linear(g, a), ACTIVATION_SIGMOID), linear(g, a));
    case 8:
        return infer_op_scale(g, experts(g, a, b), 0.5f); /* scaled, so that no residual joins their sum */
    default: return linear(g, a);
    }
}

/* Ops read recent values, so that some have no reader, some one and some several. */
static value random_layer(graph *g, value x) {
    value recent[3] = {x, x, x};
    for (int32_t i = 0, attention_at = draw(14); i < 14; i++) {
        value a = recent[draw(2) ? 0 : draw(3)], b = recent[draw(3)], made;
        if (i == attention_at) {
            rope_pairing pairing = (rope_pairing)draw(2);
            value q = perhaps_norm_and_rope(g, a, pairing), k = perhaps_norm_and_rope(g, b, pairing);
            made = attend(g, q, k, recent[0]);
        } else {
            made = random_op(g, a, b);
        }
        memmove(recent + 1, recent, 2 * sizeof *recent);
        recent[0] = made;
    }
    return infer_op_add(g, x, recent[0]);
}

static const char *end_of(const program *p, const op *maker, int32_t id) {
    int32_t n_rows = maker->on_selected_rows ? p->options.max_selected : p->options.max_rows;
    return (const char *)(p->values[id].data + (size_t)n_rows * (size_t)p->values[id].width);
}

static bool is_read_from(const program *p, const op *first, int32_t id) {
    for (const op *node = first; node < p->ops + p->n_ops; node++)
        for (int i = 0; i < MAX_OP_VALUES; i++)
            if (node->inputs[i] == id)
                return true;
    return false;
}

static void assert_no_live_value_is_overwritten(const program *p, const op *writer, int32_t written) {
    assert_true(end_of(p, writer, written) <= (const char *)p->workspace);
    for (const op *maker = p->ops; maker <= writer; maker++)
        for (const int32_t *id = maker->outputs; id < maker->outputs + MAX_OP_VALUES && *id; id++)
            if (*id != written && (maker == writer || is_read_from(p, writer, *id)))
                assert_true(end_of(p, maker, *id) <= (const char *)p->values[written].data ||
                            end_of(p, writer, written) <= (const char *)p->values[*id].data);
}

static device_fault (*cpu_prepare)(const backend *, program *);

static device_fault check_buffers_and_prepare(const backend *device, program *p) {
    for (const op *node = p->ops; node < p->ops + p->n_ops; node++)
        for (int i = 0; i < MAX_OP_VALUES && node->outputs[i]; i++)
            assert_no_live_value_is_overwritten(p, node, node->outputs[i]);
    return cpu_prepare(device, p);
}

/* Each op goes to one of `n_devices` CPUs at random. */
static void run(float logits[N_SELECTED * WIDTH], graph *g, int32_t n_devices) {
    device_set cpus = {0};
    while (cpus.count < n_devices) {
        assert_int_equal(infer_devices_open_cpu(&cpus, &(infer_model_options){0}, NULL, NULL), INFER_OK);
        backend *device = cpus.all[cpus.count - 1].backend;
        cpu_prepare = device->prepare;
        device->prepare = n_devices == 1 ? check_buffers_and_prepare : cpu_prepare;
    }
    uint8_t op_devices[256];
    assert_true(g->n_ops <= COUNT(op_devices));
    for (size_t i = 0; i < g->n_ops; i++)
        op_devices[i] =
            (uint8_t)(g->ops[i].kind == OP_ATTENTION ? g->ops[i].layer % n_devices : draw(n_devices));
    split_graph split;
    assert_int_equal(infer_graph_split(&split, g, cpus.all, n_devices, op_devices, NULL), INFER_OK);
    weight_storage weights = {0};
    const infer_model_options unpacked = {.flags = INFER_MODEL_NO_REPACK, .n_threads = 1};
    assert_int_equal(infer_weights_load(&weights, &split, &(gguf_file){0}, &unpacked, NULL), INFER_OK);
    executor *e;
    run_options options = {N_ROWS, N_SELECTED, 1, 16};
    assert_int_equal(infer_executor_create(&e, &split, caches, &options, NULL), INFER_OK);
    kv_store store = {{NULL}, caches, split.cache_devices, N_LAYERS};
    kv_sequence *sequence = infer_kv_create(&store);
    assert_true(infer_kv_reserve(sequence, N_ROWS));

    const int32_t tokens[N_ROWS] = {9, 0, 63, 9, 31}, positions[N_ROWS] = {0, 1, 2, 3, 4};
    const int32_t selected[N_SELECTED] = {1, 4};
    const batch_segment segment = {0, N_ROWS, infer_kv_lists(sequence)};
    const step_batch batch = {tokens,     positions, N_ROWS, selected,
                              N_SELECTED, &segment,  1,      store.pool.memory};
    const float *made;
    assert_int_equal(infer_executor_run(&made, e, &batch, NULL), INFER_OK);
    memcpy(logits, made, sizeof(float[N_SELECTED * WIDTH]));

    infer_kv_free(sequence);
    infer_pool_release(&store.pool);
    infer_executor_free(e);
    infer_weights_release(&weights, &split);
    infer_split_release(&split);
    infer_devices_close(&cpus);
    infer_graph_free(g);
}

static void fusion_and_splits_change_no_result_and_buffers_never_overlap(void **state) {
    (void)state;
    size_t n_fused_away = 0;
    for (uint64_t trial = 0; trial < 200; trial++) {
        value (*layer)(graph *, value) = trial == 0 ? llama_layer : trial == 1 ? gated_layer : random_layer;
        value x;
        seed = trial;
        graph *fused = begin(&x);
        finish(fused, stack(fused, x, layer));
        seed = trial;
        graph *unfused = begin(&x);
        unfused->logits = stack(unfused, x, layer).id;
        infer_graph_select_rows(unfused);
        n_fused_away += unfused->n_ops - fused->n_ops;

        float found[N_SELECTED * WIDTH], expected[N_SELECTED * WIDTH];
        run(found, fused, 1 + (int32_t)(trial % 4));
        run(expected, unfused, 1);
        for (size_t i = 0; i < COUNT(found); i++)
            if (!isfinite(found[i]) || found[i] != expected[i])
                fail_msg("graph %d: %a is not %a", (int)trial, (double)found[i], (double)expected[i]);
    }
    assert_true(n_fused_away > 1000);
}

/* The residual starts the experts' sum instead of ending it. That moves three roundings of terms below 1. */
static void experts_absorb_a_residual(void **state) {
    (void)state;
    float logits[2][N_SELECTED * WIDTH];
    size_t n_ops[2];
    for (int fuses = 0; fuses <= 1; fuses++) {
        value x;
        seed = 1;
        graph *g = begin(&x);
        value sum = experts(g, x, x);
        finish(g, infer_op_add(g, x, fuses ? sum : infer_op_scale(g, sum, 1)));
        n_ops[fuses] = g->n_ops;
        run(logits[fuses], g, 1);
    }
    assert_int_equal(n_ops[1], n_ops[0] - 2);
    for (size_t i = 0; i < COUNT(logits[0]); i++)
        assert_true(fabsf(logits[1][i] - logits[0][i]) <= 3 * 0x1p-24f);
}

int main(void) {
    for (size_t i = 0; i < COUNT(numbers); i++)
        numbers[i] = (float)(draw(2001) - 1000) / 4000;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_common_layer_becomes_five_ops),
        cmocka_unit_test(products_of_one_input_fuse_across_an_activation),
        cmocka_unit_test(a_convolution_absorbs_one_activation),
        cmocka_unit_test(the_first_shape_fault_is_reported),
        cmocka_unit_test(experts_absorb_a_residual),
        cmocka_unit_test(fusion_and_splits_change_no_result_and_buffers_never_overlap),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
