/* A model of the AMX and AVX-512 BF16 instructions, after Intel's manual. Each thread has its own tiles. What
 * would fault on a processor prints the reason and aborts. */
#ifndef INFER_KERNEL_TESTS_EMULATION_AMX_H
#define INFER_KERNEL_TESTS_EMULATION_AMX_H

#include <stdint.h>

void model_ldtilecfg(const void *config);
void model_sttilecfg(void *config);
void model_tilezero(int index);
void model_tileloadd(int index, const void *base, intptr_t stride);
void model_tilestored(int index, void *base, intptr_t stride);
void model_tdpbssd(int sums, int a, int b);
void model_tdpbsud(int sums, int a, int b);
void model_tdpbf16ps(int sums, int a, int b);

void model_vdpbf16ps(float sums[16], const uint16_t a[32], const uint16_t b[32]);
void model_vcvtne2ps2bf16(uint16_t out[32], const float high[16], const float low[16]);

/* How many tile products this thread has run, so that a test can tell what it reached. */
typedef struct tile_counts {
    int64_t signed_bytes[17]; /* by the rows of the second operand */
    int64_t mixed_bytes, bf16;
} tile_counts;

tile_counts *model_tile_counts(void);

#endif
