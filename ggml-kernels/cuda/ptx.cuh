/* The instructions that kernels need beyond CUDA C++. All PTX is here and in ptx_hopper.cuh, so the tests can
 * put a model of it in their place and run the same kernels on the host. */
#ifndef INFER_CUDA_PTX_CUH
#define INFER_CUDA_PTX_CUH

#include <stdint.h>

#define DEVICE __device__ __forceinline__

namespace infer {

/* ---- Pairs of F16, the first in the low half of a word ---- */

using half_pair = uint32_t;

DEVICE half_pair pair_of(float low, float high) {
    half_pair pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

DEVICE uint32_t bf16_pair_of(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

DEVICE float2 floats_of(half_pair pair) {
    float2 floats;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(floats.x), "=f"(floats.y)
        : "r"(pair));
    return floats;
}

/* Both halves get the low or the high one. Free where the result feeds arithmetic. */
DEVICE half_pair spread_half(half_pair pair, bool is_high) {
    half_pair both;
    if (is_high)
        asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(both) : "r"(pair));
    else
        asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(both) : "r"(pair));
    return both;
}

DEVICE half_pair pair_subtract(half_pair a, half_pair b) {
    half_pair result;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

DEVICE half_pair pair_multiply(half_pair a, half_pair b) {
    half_pair result;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

DEVICE half_pair pair_multiply_add(half_pair a, half_pair b, half_pair c) {
    half_pair result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

/* (word & mask) | bits, in one instruction even when both are constants. */
DEVICE uint32_t mask_or(uint32_t word, uint32_t mask, uint32_t bits) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
    return result;
}

DEVICE float fast_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

/* ---- Tensor cores. With g = lane / 4 and t = lane % 4, sums[i] is at row g + 8 * (i / 2) and column
 * 2t + i % 2. ---- */

/* sums[16][8] += a[16][16] · b[16][8]. a[i] is at row g + 8 * (i % 2), columns 2t + 8 * (i / 2) and the next.
 * b0 is at column g, rows 2t and the next, and b1 is 8 rows below. */
DEVICE void mma_f16(float (&sums)[4], const half_pair (&a)[4], half_pair b0, half_pair b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* The same with a depth of 32: a word is four signed bytes, from 4t + 16 * (i / 2). */
DEVICE void mma_int8(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* With a depth of 64: a word is eight signed nibbles, from 8t + 32 * (i / 2). */
DEVICE void mma_int4(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k64.row.col.s32.s4.s4.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* ---- Shared memory ---- */

/* The block's dynamic share. */
DEVICE uint8_t *shared_memory() {
    extern __shared__ __align__(128) uint8_t dynamic_bytes[];
    return dynamic_bytes;
}

DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Four 8 x 8 matrices of halves. Lane 8i + r points at row r of matrix i; out[i] gets row g, columns 2t and
 * the next. */
DEVICE void load_matrices(half_pair (&out)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* out[i] gets column g, rows 2t and the next. */
DEVICE void load_matrices_transposed(half_pair (&out)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* Starts to copy 16 aligned bytes from global memory. */
DEVICE void copy_async(void *shared, const void *global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global)
                 : "memory");
}

/* Unless `is_wanted`, it reads nothing and writes zeros. */
DEVICE void copy_async_or_zero(void *shared, const void *global, bool is_wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
                 "r"(is_wanted ? 16 : 0)
                 : "memory");
}

/* Closes a group of this thread's copies, which may be empty. */
DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Until at most N_PENDING of this thread's groups are unfinished. */
template <int N_PENDING> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(N_PENDING) : "memory");
}

/* A hint, for the line that holds this address. */
DEVICE void prefetch_to_l2(const void *global) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

/* Adds 1 and returns the count before. It releases what this thread wrote, or saw written before a barrier,
 * and acquires the same from those that came earlier. */
DEVICE int32_t count_arrival(int32_t *counter) {
    int32_t n_before;
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(n_before) : "l"(counter) : "memory");
    return n_before;
}

/* ---- Dependent launch ----
 *
 * A kernel may start while earlier ones still run. Until a thread has waited, it may read weights and the
 * batch, but no activation or scratch, and may write no global memory. Every kernel must wait, even one with
 * nothing to do, or its successor could overtake its predecessor. Pointers to activations are never
 * __restrict__, which would let a load move above the wait. */

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* What the runtime knows a kernel by. */
template <class Arguments> const void *kernel_handle(void (*kernel)(Arguments)) {
    return reinterpret_cast<const void *>(kernel);
}

} // namespace infer

#endif
