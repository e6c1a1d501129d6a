/* Choosing a layer, the check at start-up, and what the layers have in common. */
#include <stdio.h>

#include "cpu/kernels.h"
#include "weights.h"

enum {
    MAX_LAYERS = 16
};

/* ---- Features and choice ---- */

/* Bit numbers from Intel's manual. */
static const x86_report everything = {
    .leaf1_ecx = 1 << 12 | 1 << 27 | 1 << 28 | 1 << 29,
    .leaf7_ebx = 1 << 5 | 1 << 16 | 1 << 17 | 1 << 30 | 1u << 31,
    .leaf7_ecx = 1 << 1 | 1 << 6 | 1 << 11,
    .leaf7_edx = 1 << 22 | 1 << 24 | 1 << 25,
    .leaf7_1_eax = 1 << 4 | 1 << 5,
    .xcr0 = 0x600E7,
};

enum {
    ALL_512 = CPU_AVX512 | CPU_AVX512_VNNI | CPU_AVX512_BF16 | CPU_AVX512_VBMI,
    ALL_X86 = CPU_AVX2 | CPU_AVX_VNNI | ALL_512 | CPU_AMX
};

static void a_feature_needs_its_instructions_and_its_saved_state(void **state) {
    (void)state;
    x86_report r = everything;
    const struct {
        uint32_t *word, bit, lost;
    } losses[] = {
        {&r.leaf1_ecx, 12, ALL_X86},
        {&r.leaf1_ecx, 28, ALL_X86},
        {&r.leaf1_ecx, 29, ALL_X86},
        {&r.leaf7_ebx, 5, ALL_X86},
        {&r.leaf7_ebx, 16, ALL_512},
        {&r.leaf7_ebx, 17, ALL_512},
        {&r.leaf7_ebx, 30, ALL_512},
        {&r.leaf7_ebx, 31, ALL_512},
        {&r.leaf7_ecx, 1, CPU_AVX512_VBMI},
        {&r.leaf7_ecx, 6, CPU_AVX512_VBMI},
        {&r.leaf7_ecx, 11, CPU_AVX512_VNNI},
        {&r.leaf7_edx, 22, CPU_AMX},
        {&r.leaf7_edx, 24, CPU_AMX},
        {&r.leaf7_edx, 25, CPU_AMX},
        {&r.leaf7_1_eax, 4, CPU_AVX_VNNI},
        {&r.leaf7_1_eax, 5, CPU_AVX512_BF16},
        {&r.xcr0, 2, ALL_X86},
        {&r.xcr0, 5, ALL_512},
        {&r.xcr0, 6, ALL_512},
        {&r.xcr0, 7, ALL_512},
        {&r.xcr0, 17, CPU_AMX},
        {&r.xcr0, 18, CPU_AMX},
    };
    assert_int_equal(infer_cpu_x86_features(r), ALL_X86);
    for (size_t i = 0; i < COUNT(losses); i++) {
        r = everything;
        *losses[i].word &= ~(1u << losses[i].bit);
        assert_int_equal(infer_cpu_x86_features(r), ALL_X86 & ~losses[i].lost);
    }
}

static void each_processor_gets_its_best_layer_under_the_cap(void **state) {
    (void)state;
    static const struct {
        uint32_t features;
        const char *cap, *not_built, *expected;
    } choices[] = {
#if defined(__x86_64__)
        {0, NULL, NULL, "generic"},
        {CPU_AVX2, NULL, NULL, "avx2"},
        {CPU_AVX2 | CPU_AVX_VNNI, NULL, NULL, "avxvnni"},
        {CPU_AVX2 | CPU_AVX512, NULL, NULL, "avx512bw"},
        {CPU_AVX2 | CPU_AVX512 | CPU_AVX512_VNNI, NULL, NULL, "avx512vnni"},
        {CPU_AVX2 | ALL_512, NULL, NULL, "avx512"},
        {ALL_X86, NULL, NULL, "amx"},
        {ALL_X86 & ~CPU_AVX512_VBMI, NULL, NULL, "avx512vnni"},
        {ALL_X86 & ~ALL_512, NULL, NULL, "avxvnni"},
        {ALL_X86, "avx512", NULL, "avx512"},
        {ALL_X86, "avx512", "avx512", "avx512vnni"},
        {CPU_AVX2 | ALL_512, "avxvnni", NULL, "avx2"},
        {CPU_AVX2, "amx", NULL, "avx2"},
#elif defined(__aarch64__)
        {0, NULL, NULL, "neon"},
        {CPU_DOTPROD, NULL, NULL, "dotprod"},
        {CPU_DOTPROD | CPU_I8MM, NULL, NULL, "i8mm"},
        {CPU_DOTPROD | CPU_I8MM, NULL, "i8mm", "dotprod"},
        {CPU_DOTPROD | CPU_I8MM, "neon", NULL, "neon"},
        {0, "i8mm", NULL, "neon"},
#endif
        {UINT32_MAX, "generic", NULL, "generic"},
    };
    for (size_t c = 0; c < COUNT(choices); c++) {
        cpu_layer layers[MAX_LAYERS] = {0};
        for (size_t i = 0; infer_cpu_layers()[i].name; i++) {
            layers[i] = infer_cpu_layers()[i];
            const bool is_built = !choices[c].not_built || strcmp(layers[i].name, choices[c].not_built) != 0;
            layers[i].install = is_built ? layers[0].install : NULL;
        }
        const cpu_layer *chosen = infer_cpu_choose_layer(layers, choices[c].features, choices[c].cap);
        assert_string_equal(chosen->name, choices[c].expected);
    }
    assert_null(cpu_best_layer("z80"));
    assert_null(cpu_best_layer(""));
}

/* ---- Yielding ---- */

static char warnings[512];

static void note_warning(const void *user, const char *message) {
    (void)user;
    snprintf(warnings + strlen(warnings), sizeof warnings - strlen(warnings), "%s\n", message);
}

static backend *open_checked(const cpu_layer *layers, const char *cap, host_memory memory) {
    warnings[0] = '\0';
    const layer_request request = {layers, 0, infer_cpu_choose_layer(layers, 0, cap), note_warning};
    return infer_cpu_open_checked(&request, memory);
}

static void expect_opened(const cpu_layer *layers, const char *cap, const char *name, const char *warned) {
    backend *device = open_checked(layers, cap, system_memory());
    assert_non_null(device);
    const char *opened = device->name;
    device->close(device);
    assert_string_equal(warnings, warned);
    assert_string_equal(opened, name);
}

static void every_layer_passes_its_check(rig *r) {
    const cpu_layer layers[] = {
        *infer_cpu_layers(), {"tested", runnable_layer(r->device->name)->install, 0, true}, {NULL}};
    expect_opened(layers, NULL, "tested", "");
}

static int n_requests;

static bool refuse(void) {
    n_requests++;
    return false;
}

static void permission_is_asked_only_for_the_chosen_layer(void **state) {
    (void)state;
    const cpu_layer generic = *infer_cpu_layers();
    const cpu_layer layers[] = {generic,
                                {"wide", generic.install, 0, true},
                                {"absent", generic.install, CPU_AMX, true, refuse},
                                {"tiled", generic.install, 0, true, refuse},
                                {NULL}};
    expect_opened(layers, "absent", "wide", "");
    assert_int_equal(n_requests, 0);
    expect_opened(layers, NULL, "wide", "the tiled kernels yield to wide: the system does not permit them\n");
    assert_int_equal(n_requests, 1);
}

/* A layer that is the generic one, but for one small fault. */
static struct {
    cpu_kernels sound;
    matmul_kernel faulty;
    panel_layout layout;
} broken;

static const matmul_kernel *sound_kernel(void) {
    return choose_matmul(&broken.sound, &broken.layout, 0).kernel;
}

static void gemv_with_a_row_astray(float *sums, const panel_layout *layout, const void *blocks,
                                   const input_row *inputs, int32_t n_tokens, int32_t first_block,
                                   int32_t n_blocks) {
    sound_kernel()->gemv(sums, layout, blocks, inputs, n_tokens, first_block, n_blocks);
    sums[PANEL_ROWS - 1] = sums[0];
}

static void gemm_without_the_last_of_many(float *sums, const panel_layout *layout, const void *expanded,
                                          const input_row *inputs, int32_t n_tokens, int32_t first_block,
                                          int32_t n_blocks) {
    sound_kernel()->gemm(sums, layout, expanded, inputs, n_tokens - (n_tokens > 32), first_block, n_blocks);
}

/* The codes lead a block of activations. */
static float prepare_with_a_code_off_by_one(void *out, const panel_layout *layout, const float *x,
                                            int32_t n) {
    const float scale = sound_kernel()->prepare(out, layout, x, n);
    *(int8_t *)out ^= 1;
    return scale;
}

static void attend_to_nan(const attention_split *split) {
    broken.sound.attend(split);
    ((partial_attention *)split->results)->values[3] = NAN;
}

static void install_faulty_product(cpu_kernels *table) {
    *table = broken.sound;
    table->rounded_matmul[broken.layout.id] = table->four_bit_matmul[broken.layout.id] = &broken.faulty;
}

static void install_faulty_attention(cpu_kernels *table) {
    *table = broken.sound;
    table->attend = attend_to_nan;
}

static void expect_to_yield(const char *type_name) {
    const cpu_layer generic = *infer_cpu_layers();
    const cpu_layer layers[] = {generic,
                                {"sound", generic.install, 0, true},
                                {"wide", install_faulty_attention, 0, true},
                                {"wider", install_faulty_product, 0, true},
                                {NULL}};
    char expected[sizeof warnings];
    snprintf(expected, sizeof expected,
             "the wider kernels yield to wide: they failed their self-check on %s\n"
             "the wide kernels yield to sound: they failed their self-check on attention\n",
             type_name);
    expect_opened(layers, NULL, "sound", expected);
}

static void a_broken_layer_yields_to_the_next_with_a_warning(void **state) {
    (void)state;
    static const char *const names[] = {"Q4_0",  "Q8_0", "IQ4_NL", "Q4_K", "Q6_K",
                                        "IQ2_S", "F16",  "BF16",   "W4A4", "HIGGS4"};
    infer_cpu_layers()->install(&broken.sound);
    for (size_t i = 0; i < COUNT(names); i++) {
        const type_info *type = infer_type_named(names[i]);
        broken.layout = infer_panel_layout(type);
        for (int fault = 0; fault < (type->unpack ? 3 : 2); fault++) {
            broken.faulty = *sound_kernel();
            if (fault == 0)
                broken.faulty.gemv = gemv_with_a_row_astray;
            else if (fault == 1)
                broken.faulty.gemm = gemm_without_the_last_of_many;
            else
                broken.faulty.prepare = prepare_with_a_code_off_by_one;
            expect_to_yield(type->name);
        }
    }
}

/* ---- Memory ---- */

static void a_check_without_memory_fails_cleanly_and_blames_no_layer(void **state) {
    (void)state;
    const cpu_layer layers[] = {*infer_cpu_layers(), {"wide", infer_cpu_layers()->install, 0, true}, {NULL}};
    backend *device = NULL;
    for (int call = 0; !device; call++) {
        failing_memory memory = {.failing_call = call};
        device = open_checked(layers, NULL, memory_that_fails(&memory));
        assert_true((device != NULL) == (memory.n_calls <= call));
        if (device)
            device->close(device);
        assert_int_equal(memory.n_held, 0);
        assert_string_equal(warnings, "");
    }
}

/* ---- Equal bits ---- */

static const float *multiply_on(rig *r, backend *device, const type_info *type, int32_t n_tokens) {
    r->device = device;
    begin_scenario(r, n_tokens, "%s", type->name);
    r->options.activation_bits = 0;
    const int32_t n_rows = 40, n_cols = type->is_rotated ? 704 : 768;
    op node = {OP_LINEAR, .linear = {.products = {{add_matrix(r, (matrix_spec){type, n_rows, n_cols})}},
                                     .n_products = 1}};
    node.inputs[0] = add_random_value(r, n_cols, 3);
    node.outputs[0] = add_value(r, n_rows);
    run_op(r, &node);
    return row_of(r, node.outputs[0], 0);
}

/* Integer sums are exact and the float steps are the same, so however unlike their instructions, the layers
 * that fuse multiply and add agree with the first of them. */
static void integer_products_have_the_same_bits_on_every_fused_layer(rig *r) {
    const cpu_layer *layers = infer_cpu_layers();
    const char *name = r->device->name;
    if (strcmp(name, layers[0].name) == 0 || strcmp(name, layers[1].name) == 0)
        skip();
    backend *first = infer_cpu_open(runnable_layer(layers[1].name), system_memory());
    assert_non_null(first);
    rig other = {0};
    for (const type_info *type = next_type(NULL); type; type = next_type(type)) {
        for (int32_t n_tokens = 1; n_tokens <= 39 && type->unpack; n_tokens += 38) {
            const float *found = multiply_on(r, r->device, type, n_tokens);
            const float *expected = multiply_on(&other, first, type, n_tokens);
            expect_same_bits(r, layers[1].name, found, expected, count_floats(r, r->n_values - 1));
        }
    }
    end_scenario(&other);
    first->close(first);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_feature_needs_its_instructions_and_its_saved_state),
        cmocka_unit_test(each_processor_gets_its_best_layer_under_the_cap),
        cmocka_unit_test(permission_is_asked_only_for_the_chosen_layer),
        cmocka_unit_test(a_broken_layer_yields_to_the_next_with_a_warning),
        cmocka_unit_test(a_check_without_memory_fails_cleanly_and_blames_no_layer),
    };
    const kernel_case cases[] = {
        KERNEL_CASE(every_layer_passes_its_check),
        KERNEL_CASE(integer_products_have_the_same_bits_on_every_fused_layer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL) ? 1 : run_on_every_layer(cases, COUNT(cases));
}
