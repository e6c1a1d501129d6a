/* The model of the tile instructions, and what only it can show of the amx layer. */
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../weights.h"
#include "amx.h"
#include "cpu/kernels.h"
#include "layers.h"

enum {
    ROW_BYTES = 16, /* where a configuration has those of tile 0 */
    N_ROWS = 48
};

/* Tile 0 = tile 1 times tile 2: one word of sums from two words of each. */
static const uint8_t small_config[64] = {1, [ROW_BYTES] = 4, 0, 8, 0, 4, 0, [N_ROWS] = 1, 1, 2};
static const uint8_t released[64];

static void multiply_words(void (*product)(int, int, int), void *sum, const void *a, const void *b) {
    model_tileloadd(0, sum, 0);
    model_tileloadd(1, a, 0);
    model_tileloadd(2, b, 4);
    product(0, 1, 2);
    model_tilestored(0, sum, 0);
}

/* ---- The model ---- */

static void bytes_are_signed_as_the_name_says(void **state) {
    (void)state;
    const int8_t a[8] = {-128, 127, 1, 0, 0, 0, 0, -2}, b[8] = {-1, 2, 3, 9, 9, 9, 9, -128};
    int32_t both_signed = 1000, mixed = 1000;
    model_ldtilecfg(small_config);
    multiply_words(model_tdpbssd, &both_signed, a, b);
    multiply_words(model_tdpbsud, &mixed, a, b);
    assert_int_equal(both_signed, 1000 + 128 + 254 + 3 + 256);
    assert_int_equal(mixed, 1000 - 128 * 255 + 254 + 3 - 256);
}

static void bf16_rounds_and_flushes_at_each_step(void **state) {
    (void)state;
    static const struct {
        float sum, a[4], b[4], by_tile, by_vector;
    } cases[] = {
        {1, {2, 3, 5, 7}, {1, 10, 100, -1}, 526, 526},
        {0x1p24f, {1, 1}, {1, 1}, 0x1p24f + 2, 0x1p24f},     /* only a tile adds the two before it rounds */
        {0x1p24f, {1, 2}, {1, 1}, 0x1p24f + 4, 0x1p24f + 4}, /* the even product first would give + 2 */
        {0, {0x1p-127f}, {0x1p100f}, 0, 0},
        {0, {0x1p-100f}, {0x1p-27f}, 0, 0},
        {0x1p-127f, {0x1p-126f}, {1}, 0x1p-126f, 0x1p-126f},
    };
    model_ldtilecfg(small_config);
    for (size_t i = 0; i < COUNT(cases); i++) {
        uint16_t a[34] = {0}, b[34] = {0};
        for (int k = 0; k < 4; k++) {
            a[k] = bf16_from_float(cases[i].a[k]);
            b[k] = bf16_from_float(cases[i].b[k]);
        }
        float by_tile = cases[i].sum, by_vector[16] = {cases[i].sum};
        multiply_words(model_tdpbf16ps, &by_tile, a, b);
        model_vdpbf16ps(by_vector, a, b);
        model_vdpbf16ps(by_vector, a + 2, b + 2);
        assert_int_equal(float_to_bits(by_tile), float_to_bits(cases[i].by_tile));
        assert_int_equal(float_to_bits(by_vector[0]), float_to_bits(cases[i].by_vector));
    }

    const float low[16] = {0x1.01p0f, 0x1.03p0f, -0x1p-127f, NAN}, high[16] = {0x1.FFp127f};
    uint16_t found[32];
    model_vcvtne2ps2bf16(found, high, low);
    assert_memory_equal(found, ((uint16_t[32]){0x3F80, 0x3F82, 0x8000, 0x7FC0, [16] = 0x7F80}), sizeof found);
}

/* Of a product under small_config with one byte changed. */
static bool faults(int byte, uint8_t value) {
    const pid_t child = fork();
    if (child == 0) {
        uint8_t config[64], words[128] = {0};
        memcpy(config, small_config, sizeof config);
        config[byte] = value;
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        close(STDERR_FILENO);
        model_ldtilecfg(config);
        multiply_words(model_tdpbssd, words, words, words);
        _exit(0);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
}

static void a_wrong_configuration_faults(void **state) {
    (void)state;
    static const uint8_t changes[][2] = {{0, 0},
                                         {0, 2},
                                         {1, 1},
                                         {2, 1},
                                         {32, 4},
                                         {56, 1},
                                         {ROW_BYTES, 8},
                                         {ROW_BYTES + 1, 1},
                                         {ROW_BYTES + 2, 9},
                                         {ROW_BYTES + 6, 4},
                                         {N_ROWS, 2},
                                         {N_ROWS, 17},
                                         {N_ROWS + 2, 1},
                                         {N_ROWS + 3, 1}};
    assert_false(faults(0, 1));
    for (size_t i = 0; i < COUNT(changes); i++)
        if (!faults(changes[i][0], changes[i][1]))
            fail_msg("byte %d may not be %d", changes[i][0], changes[i][1]);
}

/* ---- The layer ---- */

static const cpu_layer *emulated_amx(void) {
    const cpu_layer *layer = emulated_layers;
    while (strcmp(layer->name, "amx") != 0)
        layer++;
    return layer;
}

static void expect_config(const uint8_t *expected) {
    uint8_t found[64];
    model_sttilecfg(found);
    assert_memory_equal(found, expected, sizeof found);
}

static bool has_used_tiles(void) {
    const tile_counts *n = model_tile_counts();
    return n->signed_bytes[4] || n->signed_bytes[8] || n->signed_bytes[16] || n->mixed_bytes || n->bf16;
}

static void products_take_tiles_and_leave_the_hosts_configuration(void **state) {
    (void)state;
    rig r = {infer_cpu_open(emulated_amx(), system_memory())};
    assert_non_null(r.device);
    for (const type_info *type = next_type(NULL); type; type = next_type(type)) {
        for (int i = 0; i < 8; i++) {
            const int32_t n_tokens = i & 1 ? 16 : 15, bits = i & 2 ? 16 : 8;
            const uint8_t *hosts = i & 4 ? small_config : released;
            begin_scenario(&r, n_tokens, "%s, %d bits", type->name, bits);
            r.options.activation_bits = bits;
            const op_weight *matrix = add_matrix(&r, (matrix_spec){type, 1, 256});
            op node = {OP_LINEAR, .linear = {.products = {{matrix}}, .n_products = 1}};
            node.inputs[0] = add_random_value(&r, 256, 1);
            node.outputs[0] = add_value(&r, 1);
            model_ldtilecfg(hosts);
            *model_tile_counts() = (tile_counts){0};
            run_op(&r, &node);
            expect_config(hosts);
            if (has_used_tiles() != (bits == 8 && (type->unpack ? n_tokens >= 16 : type->type == TYPE_BF16)))
                fail_msg("%s: took the wrong kernel", r.label);
        }
    }
    end_scenario(&r);
    r.device->close(r.device);
}

static void the_peak_counts_what_it_runs(void **state) {
    (void)state;
    cpu_kernels table = {0};
    emulated_amx()->install(&table);
    model_ldtilecfg(released);
    *model_tile_counts() = (tile_counts){0};
    const int64_t n_macs = table.peak_integer(3);
    assert_true(n_macs > 0);
    assert_int_equal(n_macs, model_tile_counts()->signed_bytes[16] * 16 * 16 * 64);
    expect_config(released);
}

static void the_self_check_reaches_every_kind_of_tile(void **state) {
    (void)state;
    backend *tested = infer_cpu_open(emulated_amx(), system_memory());
    backend *trusted = infer_cpu_open(infer_cpu_layers(), system_memory());
    *model_tile_counts() = (tile_counts){0};
    const check_verdict verdict = infer_cpu_compare_backends(tested, trusted, system_memory());
    tested->close(tested);
    trusted->close(trusted);
    assert_true(check_passed(&verdict));
    const tile_counts *n = model_tile_counts();
    assert_true(n->signed_bytes[4] && n->signed_bytes[8] && n->signed_bytes[16] && n->mixed_bytes && n->bf16);
}

int main(void) {
    if (!(infer_cpu_features() & CPU_AVX2)) {
        puts("skipped, as the emulation needs AVX2");
        return 77;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_are_signed_as_the_name_says),
        cmocka_unit_test(bf16_rounds_and_flushes_at_each_step),
        cmocka_unit_test(a_wrong_configuration_faults),
        cmocka_unit_test(products_take_tiles_and_leave_the_hosts_configuration),
        cmocka_unit_test(the_peak_counts_what_it_runs),
        cmocka_unit_test(the_self_check_reaches_every_kind_of_tile),
    };
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
