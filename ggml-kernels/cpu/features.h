/* What the processor and the operating system let this process execute. */
#ifndef INFER_CPU_FEATURES_H
#define INFER_CPU_FEATURES_H

#include <stdbool.h>
#include <stdint.h>

enum {
    CPU_AVX2 = 1 << 0, /* with FMA and F16C */
    CPU_AVX_VNNI = 1 << 1,
    CPU_AVX512 = 1 << 2, /* F, BW, VL and DQ */
    CPU_AVX512_VNNI = 1 << 3,
    CPU_AVX512_BF16 = 1 << 4,
    CPU_AVX512_VBMI = 1 << 5, /* with VBMI2 */
    CPU_AMX = 1 << 6,         /* tiles of int8 and bf16, which need infer_cpu_request_tiles too */
    CPU_DOTPROD = 1 << 7,
    CPU_I8MM = 1 << 8
};

uint32_t infer_cpu_features(void);

/* Asks Linux to save tile registers for this process, for good. It refuses if a thread has a signal stack too
 * small for them, and from then on refuses such stacks, so only a layer that will use tiles should ask. */
bool infer_cpu_request_tiles(void);

/* The words of CPUID, by leaf and subleaf, and the register that tells which state the system saves. */
typedef struct x86_report {
    uint32_t leaf1_ecx, leaf7_ebx, leaf7_ecx, leaf7_edx, leaf7_1_eax;
    uint32_t xcr0;
} x86_report;

uint32_t infer_cpu_x86_features(x86_report report);

#endif
