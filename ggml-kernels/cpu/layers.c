/* Which kernel layers exist, and which of them this machine runs. Only this file tests for features. */
#include <string.h>

#include "cpu/cpu.h"
#include "cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    const unsigned companions = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C, sse_and_avx_state = 6;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & companions) != companions)
        return false;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0)); /* does the system save the registers? */
    return (eax & sse_and_avx_state) == sse_and_avx_state &&
           __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_AVX2);
}
#endif

typedef struct cpu_layer {
    const char *name;
    bool (*is_usable)(void);
    void (*install)(cpu_kernels *table);
} cpu_layer;

/* Each builds on the one before. */
static const cpu_layer layers[] = {
    {"generic", NULL, infer_cpu_layer_generic},
#if defined(__x86_64__)
    {"avx2", has_avx2, infer_cpu_layer_avx2},
#endif
};

/* Instruction sets above all those layers. */
static const char *const higher_sets[] = {
#if defined(__x86_64__)
    "avxvnni",
    "avx512",
    "amx",
#else
    "neon",
    "dotprod",
    "i8mm",
#endif
};

enum {
    N_LAYERS = sizeof layers / sizeof layers[0]
};

const char *infer_cpu_layer_name(int32_t index) {
    return index < N_LAYERS ? layers[index].name : NULL;
}

static int32_t highest_allowed(const char *cap) {
    for (int32_t i = 0; i < N_LAYERS; i++)
        if (strcmp(cap, layers[i].name) == 0)
            return i;
    for (size_t i = 0; i < sizeof higher_sets / sizeof higher_sets[0]; i++)
        if (strcmp(cap, higher_sets[i]) == 0)
            return N_LAYERS - 1;
    return -1;
}

int32_t infer_cpu_choose_layer(const char *cap) {
    int32_t layer = cap ? highest_allowed(cap) : N_LAYERS - 1;
    while (layer > 0 && !layers[layer].is_usable())
        layer--;
    return layer;
}

void infer_cpu_fill_kernels(cpu_kernels *table, int32_t layer) {
    *table = (cpu_kernels){0};
    for (int32_t i = 0; i <= layer; i++)
        layers[i].install(table);
}

const char *infer_cpu_kernel_name(int32_t layer, const type_info *type, int32_t activation_bits) {
    cpu_kernels table;
    infer_cpu_fill_kernels(&table, layer);
    return choose_matmul(&table, infer_panel_layout(type).family, activation_bits)->name;
}
