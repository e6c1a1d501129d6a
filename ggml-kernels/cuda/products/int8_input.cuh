/* Arranges a large batch of inputs and rounds it to integer codes, in slabs. */
#ifndef INFER_CUDA_PRODUCTS_INT8_INPUT_CUH
#define INFER_CUDA_PRODUCTS_INT8_INPUT_CUH

#include "cuda/products/arranging.cuh"
#include "cuda/products/patches.cuh"

namespace infer {

enum class input_coding {
    BY_TILE,      /* 8 bits, with a scale for each token and tile */
    BY_TOKEN,     /* 8 bits, with the token's unit as their only scale */
    W4A4_BYTES,   /* by tile, with 4 bits where ops.h says so, though they still take a byte */
    W4A4_NIBBLES, /* the same, with those of 4 bits packed */
};

/* ---- Slabs ----
 *
 * A slab is a line for each token, and then any scales, with a lane's four of each 16 side by side. The two
 * chunks of a group have the first and the second words of its four octets.
 *
 * Packed codes fill only the first half of the lines. An octet is one word, and a group one chunk. */

constexpr int BYTE_RUN = 128, SCALES_START = BYTE_RUN * LINE_BYTES;
static_assert(W4A4_GROUP_COLUMNS == TILE_COLS);

template <input_coding CODING>
constexpr int BYTE_SLAB_BYTES = SCALES_START +
                                (CODING == input_coding::BY_TOKEN ? 0 : BYTE_RUN * (int)sizeof(float));

DEVICE int scale_place(int token) {
    return token / 16 * 16 + token % 8 / 2 * 4 + token % 16 / 8 * 2 + token % 2;
}

DEVICE int packed_chunk_offset(int token, int group) {
    return chunk_offset(token % (BYTE_RUN / 2), token / (BYTE_RUN / 2) * TILE_GROUPS + group);
}

/* ---- Codes ---- */

struct octet_codes {
    int32_t codes[8];

    DEVICE octet_codes(const octet &o, float factor, int32_t highest) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            codes[i] = smaller(__float2int_rn(o.values[i] * factor), highest);
    }

    /* In the order of the stepped weights' nibbles. */
    DEVICE uint32_t nibbles() const {
        uint32_t word = 0;
#pragma unroll
        for (int i = 0; i < 8; i++)
            word |= (codes[i] & 15u) << nibble_shift<stepped_layout>(i);
        return word;
    }

    /* Stepped weights become bytes by masks: first the low nibble of each byte, and then the high. */
    template <bool MEETS_STEPS> DEVICE uint2 bytes() const {
        uint32_t words[2] = {};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int nibble = nibble_shift<stepped_layout>(i) / 4;
            words[MEETS_STEPS ? nibble % 2 : i / 4] |= (codes[i] & 255u)
                                                       << 8 * (MEETS_STEPS ? nibble / 2 : i % 4);
        }
        return {words[0], words[1]};
    }
};

/* A block for each token. */
template <input_coding CODING>
__global__ void __launch_bounds__(1024) prepare_codes(const __grid_constant__ patch_job p) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const product_job &job = p.job;
    const int32_t token = (int32_t)blockIdx.x, n_cols = p.plan.n_tiles * TILE_COLS, line = token % BYTE_RUN;
    const scaled_input input =
        normalized_input(input_of(job, smaller(token, job.n_tokens - 1)), whole_groups(job.n_cols), job.norm);
    constexpr bool BY_TOKEN = CODING == input_coding::BY_TOKEN;
    const float row_peak = BY_TOKEN ? find_row_peak(job, input) : 0;
    if (threadIdx.x == 0)
        p.token_units[token] = BY_TOKEN ? row_peak / INT8_MAX : 1;

    uint8_t *const run = p.slabs + (size_t)(token / BYTE_RUN * p.plan.n_tiles) * BYTE_SLAB_BYTES<CODING>;
    const int t = lane_index() % 4, is_odd = t % 2;
    for_each_arranged(job, input, n_cols, [&](const octet &o, int32_t col) {
        const int32_t tile = col / TILE_COLS, group = col % TILE_COLS / GROUP_COLS;
        const bool has_four_bits = CODING >= input_coding::W4A4_BYTES && tile >= p.n_wide_tiles;
        const float extreme = BY_TOKEN ? row_peak : find_extreme<TILE_COLS>(o);
        const float its_code = has_four_bits ? -8 : copysignf(INT8_MAX, extreme);
        const octet_codes codes(o, its_code / extreme, has_four_bits ? 7 : INT8_MAX);
        const uint2 mine = codes.bytes<CODING != input_coding::BY_TILE>();
        const uint32_t got = __shfl_xor_sync(ALL_LANES, is_odd ? mine.x : mine.y, 1);
        if (col >= n_cols)
            return;
        uint8_t *slab = run + (size_t)tile * BYTE_SLAB_BYTES<CODING>;
        if (CODING == input_coding::W4A4_NIBBLES && has_four_bits)
            ((uint32_t *)(slab + packed_chunk_offset(line, group)))[t] = codes.nibbles();
        else
            ((uint2 *)(slab + chunk_offset(line, 2 * group + is_odd)))[t / 2] =
                is_odd ? uint2{got, mine.y} : uint2{mine.x, got};
        if (!BY_TOKEN && col % TILE_COLS == 0)
            ((float *)(slab + SCALES_START))[scale_place(line)] = extreme / its_code;
    });
}

} // namespace infer

#endif
