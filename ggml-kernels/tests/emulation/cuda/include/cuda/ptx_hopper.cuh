/* Takes the place of ggml-kernels/cuda/ptx_hopper.cuh, which says what each of these does. */
#ifndef INFER_CUDA_PTX_HOPPER_CUH
#define INFER_CUDA_PTX_HOPPER_CUH

#include "cuda/ptx.cuh"

#define HAS_WGMMA 1

namespace emulation {

void init_barrier(uint64_t *barrier, int n_arrivals);
void arrive_expecting(uint64_t *barrier, int n_bytes);
void wait_for_phase(uint64_t *barrier, int parity);
void copy_bulk(void *shared, const void *global, int n_bytes, uint64_t *barrier);

struct wgmma_form {
    int n_cols;
    bool is_int8, adds;
};

void begin_wgmmas();
void start_wgmma(void *sums, const uint32_t (&a)[4], uint64_t descriptor, wgmma_form form);
void commit_wgmmas();
void wait_for_wgmmas(int n_pending);

} // namespace emulation

namespace infer {

DEVICE void sync_warpgroup() {
    emulation::barrier(1 + (int)threadIdx.x / 128, 128);
}

template <int N> DEVICE void lower_registers_to() {}
template <int N> DEVICE void raise_registers_to() {}

using mbarrier = uint64_t;
using emulation::arrive_expecting, emulation::copy_bulk, emulation::init_barrier, emulation::wait_for_phase;

DEVICE void arrive(mbarrier *barrier) {
    arrive_expecting(barrier, 0);
}

DEVICE void prefetch_bulk_to_l2(const void *global, int n_bytes) {
    emulation::check_global(global, (size_t)n_bytes, 16);
}

using emulation::begin_wgmmas, emulation::commit_wgmmas;

template <int N_PENDING> DEVICE void wait_for_wgmmas() {
    emulation::wait_for_wgmmas(N_PENDING);
}

template <class T, int N> DEVICE void pin_registers(T (&)[N]) {}

template <int N> DEVICE void wgmma_f16(float (&sums)[N], const half_pair (&a)[4], uint64_t b) {
    emulation::start_wgmma(sums, a, b, {2 * N, false, true});
}

DEVICE void wgmma_int8(int32_t (&sums)[64], const uint32_t (&a)[4], uint64_t b, bool adds) {
    emulation::start_wgmma(sums, a, b, {128, true, adds});
}

} // namespace infer

#endif
