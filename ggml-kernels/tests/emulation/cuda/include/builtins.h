/* The keywords, types and device functions of CUDA C++, as far as the kernels use them. */
#ifndef INFER_EMULATION_BUILTINS_H
#define INFER_EMULATION_BUILTINS_H

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "block.h"

// NOLINTBEGIN(bugprone-reserved-identifier)

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__
#define __align__(n) __attribute__((aligned(n)))
/* The tag ends up in the name of the variable's section, by which shared.ld collects them. */
#define __shared__ static __attribute__((abi_tag("shared")))

/* ---- Vectors. Their alignment is checked at each access. ---- */

namespace emulation {

template <class T> struct alignas(2 * sizeof(T)) vector2 { T x, y; };

template <class T> struct alignas(4 * sizeof(T)) vector4 { T x, y, z, w; };

template <class To, class From> To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

} // namespace emulation

using float2 = emulation::vector2<float>;
using float4 = emulation::vector4<float>;
using int2 = emulation::vector2<int32_t>;
using int4 = emulation::vector4<int32_t>;
using uint2 = emulation::vector2<uint32_t>;
using uint4 = emulation::vector4<uint32_t>;

inline float2 make_float2(float x, float y) {
    return {x, y};
}
inline float4 make_float4(float x, float y, float z, float w) {
    return {x, y, z, w};
}
inline int2 make_int2(int x, int y) {
    return {x, y};
}
inline int4 make_int4(int x, int y, int z, int w) {
    return {x, y, z, w};
}
inline uint2 make_uint2(uint32_t x, uint32_t y) {
    return {x, y};
}
inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
    return {x, y, z, w};
}

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern __attribute__((visibility("hidden"))) dim3 threadIdx, blockIdx, blockDim, gridDim;

/* ---- Blocks and warps ---- */

inline void __syncthreads(int line = __builtin_LINE()) {
    emulation::synchronize_block(line);
}

inline void __syncwarp(uint32_t mask = 0xFFFFFFFF) {
    emulation::meet(emulation::synchronize_warp, nullptr, mask);
}

inline void __threadfence() {}

[[noreturn]] inline void __trap() {
    emulation::fault("trap");
}

template <class T> T __shfl_sync(uint32_t mask, T value, int source, int width = 32) {
    static_assert(sizeof value == 4 || sizeof value == 8);
    emulation::shuffle_operands operands = {0, ((int)threadIdx.x % 32 & -width) | (source & (width - 1))};
    memcpy(&operands.bits, &value, sizeof value);
    emulation::meet(emulation::shuffle, &operands, mask);
    return emulation::bit_cast<T>(operands.bits);
}

template <class T> T __shfl_xor_sync(uint32_t mask, T value, int distance, int width = 32) {
    const int lane = (int)threadIdx.x % 32, source = lane ^ distance;
    return __shfl_sync(mask, value, source > (lane | (width - 1)) ? lane : source);
}

template <class T> T __shfl_up_sync(uint32_t mask, T value, unsigned distance, int width = 32) {
    const int lane = (int)threadIdx.x % 32, source = lane - (int)distance;
    return __shfl_sync(mask, value, source < (lane & -width) ? lane : source);
}

template <class T> T __shfl_down_sync(uint32_t mask, T value, unsigned distance, int width = 32) {
    const int lane = (int)threadIdx.x % 32, source = lane + (int)distance;
    return __shfl_sync(mask, value, source > (lane | (width - 1)) ? lane : source);
}

inline uint32_t __ballot_sync(uint32_t mask, int predicate) {
    uint32_t votes = predicate != 0;
    emulation::meet(emulation::ballot, &votes, mask);
    return votes;
}

inline int __any_sync(uint32_t mask, int predicate) {
    return __ballot_sync(mask, predicate) != 0;
}

inline int __all_sync(uint32_t mask, int predicate) {
    return __ballot_sync(mask, !predicate) == 0;
}

/* ---- Memory. Nothing else runs between a thread's load and its store. ---- */

template <class T> T __ldg(const T *address) {
    return *address;
}
template <class T> T __ldcg(const T *address) {
    return *address;
}
template <class T> T __ldcs(const T *address) {
    return *address;
}
template <class T> void __stcg(T *address, T value) {
    *address = value;
}

template <class T, class U> T atomicExch(T *address, U value) {
    const T old = *address;
    *address = (T)value;
    return old;
}

template <class T, class U> T atomicAdd(T *address, U value) {
    return __atomic_fetch_add(address, (T)value, __ATOMIC_RELAXED);
}

template <class T, class U> T atomicOr(T *address, U value) {
    return atomicExch(address, *address | (T)value);
}

template <class T, class U> T atomicMax(T *address, U value) {
    return atomicExch(address, *address < (T)value ? (T)value : *address);
}

template <class T, class U> T atomicMin(T *address, U value) {
    return atomicExch(address, *address > (T)value ? (T)value : *address);
}

/* ---- Integers ---- */

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    const uint64_t bytes = (uint64_t)high << 32 | low;
    const auto byte = [=](int i) { return (uint32_t)(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i; };
    return byte(0) | byte(1) | byte(2) | byte(3);
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
    return (uint32_t)(((uint64_t)high << 32 | low) >> shift % 32);
}

inline int __popc(uint32_t x) {
    return __builtin_popcount(x);
}
inline int __ffs(int x) {
    return __builtin_ffs(x);
}
inline int __clz(int x) {
    return x ? __builtin_clz((uint32_t)x) : 32;
}

template <class T, class U> auto min(T a, U b) -> decltype(a + b) {
    return b < a ? b : a;
}
template <class T, class U> auto max(T a, U b) -> decltype(a + b) {
    return a < b ? b : a;
}

/* ---- Floats ---- */

inline uint32_t __float_as_uint(float x) {
    return emulation::bit_cast<uint32_t>(x);
}
inline int32_t __float_as_int(float x) {
    return emulation::bit_cast<int32_t>(x);
}
inline float __uint_as_float(uint32_t x) {
    return emulation::bit_cast<float>(x);
}
inline float __int_as_float(int32_t x) {
    return emulation::bit_cast<float>(x);
}

inline int32_t __float2int_rn(float x) {
    return isnan(x) ? 0 : x >= 0x1p31f ? INT32_MAX : x < -0x1p31f ? INT32_MIN : (int32_t)rintf(x);
}

inline float __fadd_rn(float a, float b) {
    return a + b;
}
inline float __fmul_rn(float a, float b) {
    return a * b;
}
inline float __fmaf_rn(float a, float b, float c) {
    return fmaf(a, b, c);
}

inline float __fdividef(float a, float b) {
    return fabsf(b) > 0x1p126f ? a * copysignf(0, b) : a / b;
}

/* glibc declares the plain names for itself. */
#define __expf    expf
#define rsqrtf(x) (1 / sqrtf(x))

// NOLINTEND(bugprone-reserved-identifier)

#endif
