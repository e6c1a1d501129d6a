/* formats/rotation.h for a warp, in which consecutive lanes have consecutive octets from the start of a span.
 * All lanes take part, those past the row's end with zeros. The floats are the CPU's, bit for bit. */
#ifndef INFER_CUDA_PRODUCTS_ROTATION_CUH
#define INFER_CUDA_PRODUCTS_ROTATION_CUH

#include "cuda/products/input.cuh"

#define restrict __restrict__
extern "C" {
#include "formats/rotation.h"
}
#undef restrict

namespace infer {

struct rotation_place {
    int col; /* in the span */
    bool is_in_long_span;

    DEVICE rotation_place(int32_t row_col, int32_t n_cols)
        : col(row_col % MAX_ROTATION_SPAN), is_in_long_span(row_col - col + MAX_ROTATION_SPAN <= n_cols) {}

    /* The product is rounded on its own, never fused with the sum that follows. */
    DEVICE void apply_signs_and_gain(octet &o) const {
        constexpr uint32_t WORDS[] = {ROTATION_SIGN_WORDS(uint32_t)};
        constexpr uint64_t FRONT = (uint64_t)WORDS[1] << 32 | WORDS[0],
                           BACK = (uint64_t)WORDS[3] << 32 | WORDS[2];
        const uint32_t signs = (uint32_t)((col < 64 ? FRONT : BACK) >> col % 64);
        const float gain = is_in_long_span ? (float)(M_SQRT1_2 / 8) : 1.0f / 8;
#pragma unroll
        for (int i = 0; i < 8; i++)
            o.values[i] = __fmul_rn(o.values[i], signs >> i & 1 ? -gain : gain);
    }

    DEVICE void apply_hadamard(octet &o) const {
#pragma unroll
        for (int distance = 1; distance < 8; distance *= 2) {
            const octet before = o;
#pragma unroll
            for (int i = 0; i < 8; i++)
                o.values[i] =
                    before.values[i ^ distance] + (i & distance ? -before.values[i] : before.values[i]);
        }
#pragma unroll
        for (int distance = 8; distance < MAX_ROTATION_SPAN; distance *= 2) {
#pragma unroll
            for (float &value : o.values) {
                const float other = __shfl_xor_sync(ALL_LANES, value, distance / 8);
                if (distance < MIN_ROTATION_SPAN || is_in_long_span)
                    value = other + (col & distance ? -value : value);
            }
        }
    }
};

DEVICE void rotate(octet &o, int32_t col, int32_t n_cols) {
    const rotation_place place(col, n_cols);
    place.apply_signs_and_gain(o);
    place.apply_hadamard(o);
}

DEVICE void undo_rotation(octet &o, int32_t col, int32_t n_cols) {
    const rotation_place place(col, n_cols);
    place.apply_hadamard(o);
    place.apply_signs_and_gain(o);
}

} // namespace infer

#endif
