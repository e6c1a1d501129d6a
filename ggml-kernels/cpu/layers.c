#include "cpu/layers.h"

#include <stdio.h>
#include <string.h>

#include "cpu/cpu.h"
#include "cpu/kernels.h"

enum {
    WITH_AVX512 = CPU_AVX2 | CPU_AVX512,
    WITH_VNNI = WITH_AVX512 | CPU_AVX512_VNNI,
    WITH_ALL_512 = WITH_VNNI | CPU_AVX512_BF16 | CPU_AVX512_VBMI
};

/* The build sets HAS_ for each layer, to 0 if it leaves that one out. */
static const cpu_layer all_layers[] = {
    {"generic", infer_cpu_layer_generic},
#if defined(__x86_64__)
    {"avx2", HAS_AVX2 ? infer_cpu_layer_avx2 : NULL, CPU_AVX2},
    {"avxvnni", HAS_AVXVNNI ? infer_cpu_layer_avxvnni : NULL, CPU_AVX2 | CPU_AVX_VNNI, true},
    {"avx512bw", HAS_AVX512BW ? infer_cpu_layer_avx512bw : NULL, WITH_AVX512, true},
    {"avx512vnni", HAS_AVX512VNNI ? infer_cpu_layer_avx512vnni : NULL, WITH_VNNI, true},
    {"avx512", HAS_AVX512 ? infer_cpu_layer_avx512 : NULL, WITH_ALL_512, true},
    {"amx", HAS_AMX ? infer_cpu_layer_amx : NULL, WITH_ALL_512 | CPU_AMX, true, infer_cpu_request_tiles},
#elif defined(__aarch64__)
    {"neon", HAS_NEON ? infer_cpu_layer_neon : NULL},
    {"dotprod", HAS_DOTPROD ? infer_cpu_layer_dotprod : NULL, CPU_DOTPROD, true},
    {"i8mm", HAS_I8MM ? infer_cpu_layer_i8mm : NULL, CPU_DOTPROD | CPU_I8MM, true},
#endif
    {NULL},
};

const cpu_layer *infer_cpu_layers(void) {
    return all_layers;
}

/* The generic layer ends the search. */
static const cpu_layer *usable_from(const cpu_layer *layer, uint32_t features) {
    while (!layer->install || layer->features & ~features)
        layer--;
    return layer;
}

const cpu_layer *infer_cpu_choose_layer(const cpu_layer *layers, uint32_t features, const char *cap) {
    for (const cpu_layer *layer = layers; layer->name; layer++)
        if (cap ? strcmp(cap, layer->name) == 0 : !layer[1].name)
            return usable_from(layer, features);
    return NULL;
}

check_verdict infer_cpu_compare_backends(const backend *tested, const backend *trusted, host_memory memory) {
    static const tensor_type rounded[] = {TYPE_Q4_0,  TYPE_Q4_1, TYPE_Q8_0, TYPE_IQ4_NL,
                                          TYPE_NVFP4, TYPE_Q2_K, TYPE_Q4_K, TYPE_Q6_K,
                                          TYPE_IQ2_S, TYPE_F16,  TYPE_BF16};
    static const tensor_type own[] = {TYPE_W4A8, TYPE_W4A4, TYPE_HIGGS4, TYPE_HIGGS3};
    static const tensor_type exact = TYPE_Q5_K;
    static const tensor_type sparse[] = {HALF_FULL(SPARSE_BITMASK, TYPE_Q8_0),
                                         HALF_FULL(SPARSE_BITMASK, TYPE_BF16),
                                         HALF_FULL(SPARSE_BLOCKS, TYPE_Q4_0)};
    const int32_t n_tokens = 32 + 4 + 2 + 1; /* the largest tile of tokens, and the smaller ones after it */
    const int32_t n_rows = 3 * PANEL_ROWS;   /* a pair of panels, and a lone one */
    const float tolerance = 1e-4f;           /* layers round differently, by a hundredth of this */
    const check_problem problems[] = {
        {PROBLEM_PRODUCTS,
         rounded,
         sizeof rounded / sizeof *rounded,
         MAX_BLOCK_SIZE,
         8,
         tolerance,
         {1, n_tokens},
         n_rows},
        {PROBLEM_PRODUCTS, own, sizeof own / sizeof *own, 128 + 64, 0, tolerance, {1, n_tokens}, n_rows},
        {PROBLEM_PRODUCTS, sparse, sizeof sparse / sizeof *sparse, 128, 8, tolerance, {1, n_tokens}},
        {PROBLEM_PRODUCTS, &exact, 1, MAX_BLOCK_SIZE, 16, tolerance, {1, n_tokens}},
        {PROBLEM_MASKED_MLP, rounded, 1, 2 * GROUP_COLS, 8, tolerance, {1}, MASK_GROUP},
        {PROBLEM_ATTENTION, NULL, 0, 16, 8, tolerance, {n_tokens}}};
    return infer_compare_backends(tested, trusted, problems, sizeof problems / sizeof *problems, memory);
}

static check_verdict check_layer(const backend *tested, const cpu_layer *generic, host_memory memory) {
    backend *trusted = infer_cpu_open(generic, memory);
    if (!trusted)
        return (check_verdict){.lacks_memory = true};
    const check_verdict verdict = infer_cpu_compare_backends(tested, trusted, memory);
    trusted->close(trusted);
    return verdict;
}

backend *infer_cpu_open_checked(const layer_request *request, host_memory memory) {
    for (const cpu_layer *layer = request->first_choice;;) {
        char reason[64] = "the system does not permit them";
        if (!layer->request_permission || layer->request_permission()) {
            backend *device = infer_cpu_open(layer, memory);
            if (!device || !layer->needs_check)
                return device;
            const check_verdict verdict = check_layer(device, request->layers, memory);
            if (check_passed(&verdict))
                return device;
            device->close(device);
            if (!verdict.mismatch)
                return NULL;
            snprintf(reason, sizeof reason, "they failed their self-check on %s", verdict.mismatch);
        }
        const cpu_layer *next = usable_from(layer - 1, request->features);
        char message[160];
        snprintf(message, sizeof message, "the %s kernels yield to %s: %s", layer->name, next->name, reason);
        request->warn(request->user, message);
        layer = next;
    }
}

const char *infer_cpu_kernel_name(const cpu_layer *layer, const type_info *type, int32_t activation_bits) {
    cpu_kernels table = {0};
    layer->install(&table);
    const panel_layout layout = infer_panel_layout(type);
    return matmul_name(choose_matmul(&table, &layout, activation_bits));
}
