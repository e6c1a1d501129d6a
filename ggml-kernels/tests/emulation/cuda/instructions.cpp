/* The instructions behind builtins.h and cuda/ptx.cuh, after the PTX manual. In fragments, a lane's group is
 * g = lane / 4 and its place in the group is t = lane % 4. */
#ifdef __F16C__
#include <immintrin.h>
#endif

#include <vector>

#include "runtime.h"

extern "C" {
#include "formats/half.h"
}

namespace emulation {
namespace {

using four_floats [[gnu::vector_size(16)]] = float;
using four_ints [[gnu::vector_size(16)]] = int32_t;
using eight_floats [[gnu::vector_size(32)]] = float;

/* Pairs stand in the first two of four elements. */
#ifdef __F16C__
four_floats widen(uint32_t pair) {
    return _mm_cvtph_ps(_mm_cvtsi32_si128((int)pair));
}

uint32_t narrow(four_floats floats) {
    return (uint32_t)_mm_cvtsi128_si32(_mm_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
}
#else
four_floats widen(uint32_t pair) {
    return four_floats{f16_to_float((uint16_t)pair), f16_to_float((uint16_t)(pair >> 16))};
}

uint32_t narrow(four_floats floats) {
    return f16_from_float(floats[0]) | (uint32_t)f16_from_float(floats[1]) << 16;
}
#endif

template <class Operands> Operands &of_lane(void *const operands[N_LANES], int lane) {
    if (!operands[lane])
        fault("lane %d is missing from an instruction of the whole warp", lane);
    return *static_cast<Operands *>(operands[lane]);
}

void widen_bf16(float *out, const void *halves, size_t count) {
    for (size_t i = 0; i < count; i++)
        out[i] = bf16_to_float(static_cast<const uint16_t *>(halves)[i]);
}

/* m16n8k16. Half i of a is at row g + 8 * (i / 2 % 2) and column 2t + i % 2 + 8 * (i / 4). Half i of b is at
 * row 2t + i % 2 + 8 * (i / 2) and column g. Sum i is at row g + 8 * (i / 2) and column 2t + i % 2. */
template <auto WIDEN> void mma_16_bits(void *const operands[N_LANES]) {
    float a[N_LANES][8];
    uint16_t b_halves[16][8];
    for (int lane = 0; lane < N_LANES; lane++) {
        const mma_operands &mine = of_lane<mma_operands>(operands, lane);
        WIDEN(a[lane], mine.a, 8);
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
            b_halves[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] = (uint16_t)(mine.b[i / 2] >> i % 2 * 16);
    }
    eight_floats b[16];
    WIDEN((float *)b, b_halves, 16 * 8);

    for (int g = 0; g < 8; g++) {
        eight_floats parts[2][2] = {}; /* [lower row][odd depth] */
#pragma GCC unroll 32
        for (int j = 0; j < 32; j++) {
            const int t = j / 8, i = j % 8;
            parts[i / 2 % 2][i % 2] += a[4 * g + t][i] * b[2 * t + i % 2 + i / 4 * 8];
        }
        const eight_floats upper = parts[0][0] + parts[0][1], lower = parts[1][0] + parts[1][1];
#pragma GCC unroll 4
        for (int t = 0; t < 4; t++) {
            void *place = static_cast<mma_operands *>(operands[4 * g + t])->sums;
            four_floats sums;
            memcpy(&sums, place, sizeof sums);
            sums += four_floats{upper[2 * t], upper[2 * t + 1], lower[2 * t], lower[2 * t + 1]};
            memcpy(place, &sums, sizeof sums);
        }
    }
}

/* m16n8k32 for bytes and m16n8k64 for nibbles, of which a word has n, the first lowest. Word i of a is at row
 * g + 8 * (i % 2), from column n * (t + 4 * (i / 2)). Word i of b is at column g, from row n * (t + 4i). */
template <int BITS> void mma_integers(void *const operands[N_LANES]) {
    constexpr int N = 32 / BITS, DEPTH = 8 * N;
    const auto spread = [](int8_t *out, uint32_t word) {
        for (int i = 0; i < N; i++)
            out[i] = (int8_t)((int32_t)(word << (32 - BITS * (i + 1))) >> (32 - BITS));
    };
    int8_t a[16][DEPTH], b[8][DEPTH];
    for (int lane = 0; lane < N_LANES; lane++) {
        const mma_operands &mine = of_lane<mma_operands>(operands, lane);
        for (int i = 0; i < 4; i++)
            spread(&a[lane / 4 + i % 2 * 8][N * (lane % 4 + i / 2 * 4)], mine.a[i]);
        for (int i = 0; i < 2; i++)
            spread(&b[lane / 4][N * (lane % 4 + i * 4)], mine.b[i]);
    }
    for (int lane = 0; lane < N_LANES; lane++) {
        for (int i = 0; i < 4; i++) {
            int32_t sum = 0;
            for (int k = 0; k < DEPTH; k++)
                sum += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
            static_cast<uint32_t *>(of_lane<mma_operands>(operands, lane).sums)[i] += (uint32_t)sum;
        }
    }
}

void read_matrices(uint16_t (&matrices)[4][8][8], void *const operands[N_LANES]) {
    for (int lane = 0; lane < N_LANES; lane++) {
        const void *row = of_lane<ldmatrix_operands>(operands, lane).row;
        check_shared(row, 16, 16);
        memcpy(matrices[lane / 8][lane % 8], row, 16);
    }
}

struct pending_copy {
    uint8_t bytes[16];
    void *shared;
    int group;
};

struct copy_queue {
    std::vector<pending_copy> copies;
    int n_groups;
};

copy_queue copy_queues[N_RESIDENTS][MAX_THREADS];

copy_queue &queue_of(unsigned thread) {
    return copy_queues[resident_index()][thread];
}

} // namespace

/* ---- F16 ---- */

void widen_halves(float *out, const void *halves, size_t count) {
    const uint8_t *bytes = static_cast<const uint8_t *>(halves);
    size_t i = 0;
#ifdef __F16C__
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(bytes + 2 * i))));
#endif
    for (; i < count; i++)
        out[i] = f16_to_float((uint16_t)(bytes[2 * i] | bytes[2 * i + 1] << 8));
}

float widen_half(uint16_t half) {
    return widen(half)[0];
}

uint32_t narrow_pair(float low, float high) {
    return narrow(four_floats{low, high});
}

uint32_t narrow_bf16_pair(float low, float high) {
    return bf16_from_float(low) | (uint32_t)bf16_from_float(high) << 16;
}

/* A float is wide enough that rounding twice does no harm to a sum or a product. */
uint32_t pair_subtract(uint32_t a, uint32_t b) {
    return narrow(widen(a) - widen(b));
}

uint32_t pair_multiply(uint32_t a, uint32_t b) {
    return narrow(widen(a) * widen(b));
}

/* Here it would, so an inexact sum is first rounded to odd. The product is exact. */
uint32_t pair_multiply_add(uint32_t a, uint32_t b, uint32_t c) {
    const four_floats product = widen(a) * widen(b), addend = widen(c), sum = product + addend;
    const four_floats added = sum - product, error = (product - (sum - added)) + (addend - added);
    const four_ints is_inexact = (error < 0) | (error > 0), was_rounded_away = (error < 0) ^ (sum < 0);
    return narrow((four_floats)(((four_ints)sum + (is_inexact & was_rounded_away)) | (is_inexact & 1)));
}

/* ---- Warps ---- */

void synchronize_warp(void *const *) {}

void shuffle(void *const operands[N_LANES]) {
    uint64_t bits[N_LANES];
    for (int lane = 0; lane < N_LANES; lane++)
        bits[lane] = operands[lane] ? static_cast<shuffle_operands *>(operands[lane])->bits : GARBAGE;
    for (int lane = 0; lane < N_LANES; lane++)
        if (auto *mine = static_cast<shuffle_operands *>(operands[lane]))
            mine->bits = bits[mine->source];
}

void ballot(void *const operands[N_LANES]) {
    uint32_t votes = 0;
    for (int lane = 0; lane < N_LANES; lane++)
        votes |= operands[lane] ? *static_cast<uint32_t *>(operands[lane]) << lane : 0;
    for (int lane = 0; lane < N_LANES; lane++)
        if (operands[lane])
            *static_cast<uint32_t *>(operands[lane]) = votes;
}

void mma_f16(void *const operands[N_LANES]) {
    mma_16_bits<widen_halves>(operands);
}

void mma_bf16(void *const operands[N_LANES]) {
    mma_16_bits<widen_bf16>(operands);
}

void mma_int8(void *const operands[N_LANES]) {
    mma_integers<8>(operands);
}

void mma_int4(void *const operands[N_LANES]) {
    mma_integers<4>(operands);
}

void ldmatrix(void *const operands[N_LANES]) {
    uint16_t matrices[4][8][8];
    read_matrices(matrices, operands);
    for (int lane = 0; lane < N_LANES; lane++) {
        uint32_t *out = of_lane<ldmatrix_operands>(operands, lane).out;
        for (int i = 0; i < 4; i++)
            memcpy(out + i, &matrices[i][lane / 4][lane % 4 * 2], 4);
    }
}

void ldmatrix_transposed(void *const operands[N_LANES]) {
    uint16_t matrices[4][8][8];
    read_matrices(matrices, operands);
    for (int lane = 0; lane < N_LANES; lane++) {
        uint32_t *out = of_lane<ldmatrix_operands>(operands, lane).out;
        const int g = lane / 4, t = lane % 4;
        for (int i = 0; i < 4; i++)
            out[i] = matrices[i][2 * t][g] | (uint32_t)matrices[i][2 * t + 1][g] << 16;
    }
}

/* ---- Asynchronous copies. The old contents are gone at once, and the new come as late as they may. ---- */

void copy_async(void *shared, const void *global, bool is_wanted) {
    copy_queue &queue = queue_of(threadIdx.x);
    pending_copy &copy = queue.copies.emplace_back();
    copy.shared = shared;
    copy.group = queue.n_groups;
    check_shared(shared, sizeof copy.bytes, sizeof copy.bytes);
    if (is_wanted) {
        check_global(global, sizeof copy.bytes, sizeof copy.bytes);
        memcpy(copy.bytes, global, sizeof copy.bytes);
        infer_emulation_counts.n_copied_bytes += sizeof copy.bytes;
    }
    *static_cast<uint4 *>(shared) = {GARBAGE, GARBAGE, GARBAGE, GARBAGE};
}

void commit_copies() {
    queue_of(threadIdx.x).n_groups++;
}

void wait_for_copies(int n_pending) {
    copy_queue &queue = queue_of(threadIdx.x);
    auto copy = queue.copies.begin();
    for (; copy != queue.copies.end() && copy->group < queue.n_groups - n_pending; ++copy)
        memcpy(copy->shared, copy->bytes, sizeof copy->bytes);
    queue.copies.erase(queue.copies.begin(), copy);
}

void forget_copies(int n_threads) {
    for (int thread = 0; thread < n_threads; thread++) {
        queue_of(thread).copies.clear();
        queue_of(thread).n_groups = 0;
    }
}

} // namespace emulation
