#include "cpu/features.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

/* The bits are spelt out, since compilers' headers disagree on the names of the newer ones. */
enum {
    LEAF1_FMA = 1 << 12,
    LEAF1_OSXSAVE = 1 << 27,
    LEAF1_AVX = 1 << 28,
    LEAF1_F16C = 1 << 29,
    XCR0_YMM = 3 << 1,
    XCR0_ZMM = 7 << 5,
    XCR0_TILES = 3 << 17
};

static bool has_all(uint32_t word, uint32_t bits) {
    return (word & bits) == bits;
}

uint32_t infer_cpu_x86_features(x86_report r) {
    const uint32_t avx2 = 1 << 5, avx512_f_dq_bw_vl = 1 << 16 | 1 << 17 | 1 << 30 | 1u << 31;
    const uint32_t avx_vnni = 1 << 4, avx512_bf16 = 1 << 5, avx512_vnni = 1 << 11,
                   avx512_vbmi_1_2 = 1 << 1 | 1 << 6;
    const uint32_t amx_bf16_tile_int8 = 1 << 22 | 1 << 24 | 1 << 25;
    if (!has_all(r.leaf1_ecx, LEAF1_AVX | LEAF1_FMA | LEAF1_F16C) || !has_all(r.leaf7_ebx, avx2) ||
        !has_all(r.xcr0, XCR0_YMM))
        return 0;
    uint32_t features = CPU_AVX2 | (r.leaf7_1_eax & avx_vnni ? CPU_AVX_VNNI : 0);
    if (has_all(r.leaf7_ebx, avx512_f_dq_bw_vl) && has_all(r.xcr0, XCR0_ZMM))
        features |= CPU_AVX512 | (r.leaf7_ecx & avx512_vnni ? CPU_AVX512_VNNI : 0) |
                    (r.leaf7_1_eax & avx512_bf16 ? CPU_AVX512_BF16 : 0) |
                    (has_all(r.leaf7_ecx, avx512_vbmi_1_2) ? CPU_AVX512_VBMI : 0);
    if (has_all(r.leaf7_edx, amx_bf16_tile_int8) && has_all(r.xcr0, XCR0_TILES))
        features |= CPU_AMX;
    return features;
}

uint32_t infer_cpu_features(void) {
#if defined(__x86_64__)
    x86_report r = {0};
    uint32_t last_subleaf = 0, eax, ebx, ecx, edx;
    __get_cpuid(1, &eax, &ebx, &r.leaf1_ecx, &edx);
    __get_cpuid_count(7, 0, &last_subleaf, &r.leaf7_ebx, &r.leaf7_ecx, &r.leaf7_edx);
    if (last_subleaf >= 1)
        __get_cpuid_count(7, 1, &r.leaf7_1_eax, &ebx, &ecx, &edx);
    if (r.leaf1_ecx & LEAF1_OSXSAVE)
        __asm__ volatile("xgetbv" : "=a"(r.xcr0), "=d"(edx) : "c"(0));
    return infer_cpu_x86_features(r);
#elif defined(__aarch64__)
    const unsigned long hwcap_dotprod = 1 << 20, hwcap2_i8mm = 1 << 13;
    return (getauxval(AT_HWCAP) & hwcap_dotprod ? CPU_DOTPROD : 0) |
           (getauxval(AT_HWCAP2) & hwcap2_i8mm ? CPU_I8MM : 0);
#else
    return 0;
#endif
}

bool infer_cpu_request_tiles(void) {
#if defined(__x86_64__)
    const long request_permission = 0x1023, tile_data = 18;
    return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
    return false;
#endif
}
