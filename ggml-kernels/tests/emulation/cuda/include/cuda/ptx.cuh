/* Takes the place of ggml-kernels/cuda/ptx.cuh, which says what each of these does. */
#ifndef INFER_CUDA_PTX_CUH
#define INFER_CUDA_PTX_CUH

#include "builtins.h"

#define DEVICE inline

namespace infer {

/* ---- Pairs of F16 ---- */

using half_pair = uint32_t;

DEVICE half_pair pair_of(float low, float high) {
    return emulation::narrow_pair(low, high);
}

DEVICE uint32_t bf16_pair_of(float low, float high) {
    return emulation::narrow_bf16_pair(low, high);
}

DEVICE float2 floats_of(half_pair pair) {
    return {emulation::widen_half((uint16_t)pair), emulation::widen_half((uint16_t)(pair >> 16))};
}

DEVICE half_pair spread_half(half_pair pair, bool is_high) {
    return (is_high ? pair >> 16 : pair & 0xFFFF) * 0x10001;
}

using emulation::pair_multiply, emulation::pair_multiply_add, emulation::pair_subtract;

DEVICE uint32_t mask_or(uint32_t word, uint32_t mask, uint32_t bits) {
    return (word & mask) | bits;
}

DEVICE float fast_exp2(float x) {
    return x < -126 ? 0 : exp2f(x);
}

/* ---- Tensor cores ---- */

DEVICE void mma_f16(float (&sums)[4], const half_pair (&a)[4], half_pair b0, half_pair b1) {
    emulation::mma_operands operands = {sums, a, {b0, b1}};
    emulation::meet(emulation::mma_f16, &operands);
}

DEVICE void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulation::mma_operands operands = {sums, a, {b0, b1}};
    emulation::meet(emulation::mma_bf16, &operands);
}

DEVICE void mma_int8(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulation::mma_operands operands = {sums, a, {b0, b1}};
    emulation::meet(emulation::mma_int8, &operands);
}

DEVICE void mma_int4(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulation::mma_operands operands = {sums, a, {b0, b1}};
    emulation::meet(emulation::mma_int4, &operands);
}

/* ---- Shared memory ---- */

DEVICE uint8_t *shared_memory() {
    return emulation::dynamic_shared_memory();
}

DEVICE uint32_t shared_address(const void *pointer) {
    return emulation::shared_offset(pointer);
}

DEVICE void load_matrices(half_pair (&out)[4], const void *row) {
    emulation::ldmatrix_operands operands = {out, row};
    emulation::meet(emulation::ldmatrix, &operands);
}

DEVICE void load_matrices_transposed(half_pair (&out)[4], const void *row) {
    emulation::ldmatrix_operands operands = {out, row};
    emulation::meet(emulation::ldmatrix_transposed, &operands);
}

DEVICE void copy_async_or_zero(void *shared, const void *global, bool is_wanted) {
    emulation::copy_async(shared, global, is_wanted);
}

DEVICE void copy_async(void *shared, const void *global) {
    emulation::copy_async(shared, global, true);
}

using emulation::commit_copies;

template <int N_PENDING> DEVICE void wait_for_copies() {
    emulation::wait_for_copies(N_PENDING);
}

DEVICE void prefetch_to_l2(const void *) {}

DEVICE int32_t count_arrival(int32_t *counter) {
    return atomicAdd(counter, 1);
}

/* ---- Dependent launch ---- */

DEVICE void let_next_kernel_start() {}

using emulation::wait_for_previous_kernel;

template <class Arguments> const void *kernel_handle(void (*kernel)(Arguments)) {
    const auto call = [](const void *function, const void *arguments) {
        emulation::bit_cast<void (*)(Arguments)>(function)(*static_cast<const Arguments *>(arguments));
    };
    return emulation::register_kernel(reinterpret_cast<const void *>(kernel),
                                      {__PRETTY_FUNCTION__, sizeof(Arguments), call});
}

} // namespace infer

#endif
