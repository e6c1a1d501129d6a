/* The primitives that the AArch64 layers share. All but add_dot need only the baseline. */
#ifndef INFER_CPU_LAYERS_NEON_H
#define INFER_CPU_LAYERS_NEON_H

#include <arm_neon.h>

enum {
    LANES = 4,
    TILE_ROWS = 5 /* 20 sums, 4 weights and the factors */
};

#include "cpu/vector/types.h"
#include "cpu/weave.h"

static inline vec vec_madd(vec a, vec b, vec c) {
    return vfmaq_f32(c, a, b);
}

/* fmax and fmaxnm each treat a NaN in another way. */
static inline vec vec_max(vec a, vec b) {
    return vec_select(a > b, a, b);
}

static inline vec vec_min(vec a, vec b) {
    return vec_select(a < b, a, b);
}

static inline vec vec_load_f16(const uint16_t *halves) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
}

static inline void vec_store_f16(uint16_t *halves, vec v) {
    vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(v)));
}

static inline ivec vec_load_i8(const int8_t *bytes) {
    uint32_t quad;
    memcpy(&quad, bytes, sizeof quad);
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(quad))));
}

static inline void round_group(int8_t codes[32], const float *x, float factor) {
    for (int half = 0; half < 32; half += 16) {
        int16x8_t words[4];
        for (int i = 0; i < 4; i++)
            words[i] = (int16x8_t)vcvtnq_s32_f32(vec_load(x + half + i * LANES) * factor);
        vst1q_s8(codes + half, vuzp1q_s8((int8x16_t)vuzp1q_s16(words[0], words[1]),
                                         (int8x16_t)vuzp1q_s16(words[2], words[3])));
    }
}

static inline uvec multiply_signed(uvec levels, uvec codes) {
    const int8x16_t w = (int8x16_t)levels, a = (int8x16_t)codes;
    return (uvec)vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(a)), vmull_high_s8(w, a));
}

static inline uvec multiply_pairs(uvec a, uvec b) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return (uvec)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

static inline uvec look_up_bytes(uvec table, uvec indexes) {
    return (uvec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indexes);
}

static ALWAYS_INLINE uvec weave_items(uvec a, uvec b, int item_bytes, bool is_high) {
    return weave(a, b, item_bytes, is_high);
}

static inline uvec gather_pieces(const uint8_t *const *rows, size_t at) {
    return load_bytes(rows[0] + at);
}

static inline uvec select_by_bit(uvec v, int bit, uvec yes, uvec no) {
    return vbslq_u32(vtstq_u32(v, vdupq_n_u32(1u << bit)), yes, no);
}

static ALWAYS_INLINE uvec look_up_windows(const lane_window *window) {
    const uint64x2_t indexes = vcombine_u64(vld1_u64(window->low_indexes), vld1_u64(window->high_indexes));
    return look_up_bytes(load_bytes(window->bytes), (uvec)indexes);
}

static inline uvec gather_words(const any_word *table, const uint32_t *indexes) {
    return (uvec){table[indexes[0]], table[indexes[1]], table[indexes[2]], table[indexes[3]]};
}

#if HAS_DOT_PRODUCT
/* The lane must be a literal, even before inlining. */
static ALWAYS_INLINE uvec add_dot(uvec sums, uvec codes, const int8_t *activations, int quad) {
    const int8x16_t w = (int8x16_t)codes, a = vld1q_s8(activations);
    switch (quad) {
    case 0: return (uvec)vdotq_laneq_s32((ivec)sums, w, a, 0);
    case 1: return (uvec)vdotq_laneq_s32((ivec)sums, w, a, 1);
    case 2: return (uvec)vdotq_laneq_s32((ivec)sums, w, a, 2);
    default: return (uvec)vdotq_laneq_s32((ivec)sums, w, a, 3);
    }
}
#endif

#endif
