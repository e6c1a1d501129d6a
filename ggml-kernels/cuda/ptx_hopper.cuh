/* The instructions of sm_90a, for code under `#if HAS_WGMMA`, and a barrier that every GPU has. */
#ifndef INFER_CUDA_PTX_HOPPER_CUH
#define INFER_CUDA_PTX_HOPPER_CUH

#include "cuda/ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WGMMA 1
#else
#define HAS_WGMMA 0
#endif

namespace infer {

/* ---- Warpgroups: four warps, from a multiple of 4 ---- */

DEVICE void sync_warpgroup() {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory");
}

/* A warpgroup hands registers to its block, or waits to get them, until each thread has N. */
template <int N> DEVICE void lower_registers_to() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}

template <int N> DEVICE void raise_registers_to() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}

/* ---- Barriers in shared memory. A phase ends once all its arrivals and expected bytes are in. ---- */

using mbarrier = uint64_t;

/* The block then needs a __syncthreads. */
DEVICE void init_barrier(mbarrier *barrier, int n_arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(
                     shared_address(barrier)),
                 "r"(n_arrivals)
                 : "memory");
}

DEVICE void arrive(mbarrier *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DEVICE void arrive_expecting(mbarrier *barrier, int n_bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(n_bytes)
                 : "memory");
}

/* Until the current phase has the other parity. The first is phase 0. */
DEVICE void wait_for_phase(mbarrier *barrier, int parity) {
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
                 "@!done bra again;}" ::"r"(shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

/* Starts a copy, whose bytes count toward the barrier. Addresses and size are multiples of 16. */
DEVICE void copy_bulk(void *shared, const void *global, int n_bytes, mbarrier *barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(shared)),
        "l"(global), "r"(n_bytes), "r"(shared_address(barrier))
        : "memory");
}

DEVICE void prefetch_bulk_to_l2(const void *global, int n_bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(n_bytes));
}

/* ---- Products of a warpgroup ----
 *
 * Each warp has 16 rows of `a` and of the sums, laid out as for mma; sums[4i] to sums[4i + 3] are those of
 * columns 8i to 8i + 7. `b` describes a matrix in shared memory. The products run in the background, and
 * their registers must be left alone until they have been waited for. */

/* Comes between writing registers and the products that read them. */
DEVICE void begin_wgmmas() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void commit_wgmmas() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Until at most N_PENDING of the committed groups are unfinished. */
template <int N_PENDING> DEVICE void wait_for_wgmmas() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N_PENDING) : "memory");
}

/* Keeps the compiler from moving what reads or writes these registers across this point. */
template <class T, int N> DEVICE void pin_registers(T (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) {
        if constexpr (T(0.5) != 0)
            asm volatile("" : "+f"(values[i])::"memory");
        else
            asm volatile("" : "+r"(values[i])::"memory");
    }
}

#define EIGHT_SUMS(kind, i)                                                                                  \
    kind(sums[i]), kind(sums[(i) + 1]), kind(sums[(i) + 2]), kind(sums[(i) + 3]), kind(sums[(i) + 4]),       \
        kind(sums[(i) + 5]), kind(sums[(i) + 6]), kind(sums[(i) + 7])
#define SUMS_FROM(kind, i)                                                                                   \
    EIGHT_SUMS(kind, i), EIGHT_SUMS(kind, (i) + 8), EIGHT_SUMS(kind, (i) + 16), EIGHT_SUMS(kind, (i) + 24)
#define OPERANDS_TO_31                                                                                       \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, "   \
    "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPERANDS_TO_63                                                                                       \
    OPERANDS_TO_31                                                                                           \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, " \
    "%52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

/* sums[64][64] += a[64][16] · b[16][64] */
DEVICE void wgmma_f16(float (&sums)[32], const half_pair (&a)[4], uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" OPERANDS_TO_31
                 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                 : SUMS_FROM("+f", 0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

/* sums[64][128] += a[64][16] · b[16][128] */
DEVICE void wgmma_f16(float (&sums)[64], const half_pair (&a)[4], uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" OPERANDS_TO_63
                 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
                 : SUMS_FROM("+f", 0), SUMS_FROM("+f", 32)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

/* sums[64][128] = a[64][32] · b[32][128], plus what they were if `adds`. */
DEVICE void wgmma_int8(int32_t (&sums)[64], const uint32_t (&a)[4], uint64_t b, bool adds) {
    asm volatile("{.reg .pred adds; setp.ne.b32 adds, %69, 0; "
                 "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" OPERANDS_TO_63
                 "}, {%64, %65, %66, %67}, %68, adds;}"
                 : SUMS_FROM("+r", 0), SUMS_FROM("+r", 32)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)adds));
}

#undef EIGHT_SUMS
#undef SUMS_FROM
#undef OPERANDS_TO_31
#undef OPERANDS_TO_63

} // namespace infer

#endif
