/* Each limit is the best of a few trials, since whatever disturbs a trial can only slow it. */
#include "cuda/backend.cuh"
#include "cuda/ptx_hopper.cuh"

namespace infer {
namespace {

constexpr int N_THREADS = 256, BLOCKS_PER_MULTIPROCESSOR = 4, N_TRIALS = 5;
constexpr double MIN_TRIAL_SECONDS = 0.004;

struct trial {
    uint4 *buffer;
    size_t n_items;
    int32_t n_rounds;
    bool keeps_result; /* never set, but the compiler cannot know */
};

/* A round reads the whole buffer. */
__global__ void __launch_bounds__(N_THREADS) read_memory(trial t) {
    wait_for_previous_kernel();
    uint32_t sum = 0;
    for (int32_t round = 0; round < t.n_rounds; round++) {
#pragma unroll 8
        for (size_t i = blockIdx.x * N_THREADS + threadIdx.x; i < t.n_items; i += gridDim.x * N_THREADS) {
            const uint4 item = __ldcg(t.buffer + i);
            sum += item.x ^ item.y ^ item.z ^ item.w;
        }
    }
    if (t.keeps_result)
        t.buffer->x = sum;
}

constexpr int N_CHAINS = 8; /* of products that do not wait for each other; a round is one of each */

DEVICE void multiply_add(float (&sums)[4], const uint32_t (&a)[4]) {
    mma_f16(sums, a, a[0], a[1]);
}

DEVICE void multiply_add(int32_t (&sums)[4], const uint32_t (&a)[4]) {
    mma_int8(sums, a, a[0], a[1]);
}

/* Two finite F16 numbers or four bytes. Zeros would draw less power, and so run faster. */
DEVICE uint32_t noise(uint32_t seed) {
    return (seed + 1) * 0x9E3779B9 & 0xB7FFB7FF;
}

template <class Sum> __global__ void __launch_bounds__(N_THREADS) multiply_by_warps(trial t) {
    wait_for_previous_kernel();
    const uint32_t a[4] = {noise(threadIdx.x), noise(threadIdx.x + 1), noise(threadIdx.x + 2),
                           noise(threadIdx.x + 3)};
    Sum sums[N_CHAINS][4], total = 0;
#pragma unroll
    for (int i = 0; i < 4 * N_CHAINS; i++)
        sums[i / 4][i % 4] = (Sum)i;
    for (int32_t round = 0; round < t.n_rounds; round++) {
#pragma unroll
        for (int i = 0; i < N_CHAINS; i++)
            multiply_add(sums[i], a);
    }
#pragma unroll
    for (int i = 0; i < N_CHAINS; i++)
        total = larger(total, sums[i][0]);
    if (t.keeps_result)
        t.buffer->x = (uint32_t)total;
}

/* On sm_90, only wgmma reaches the peak. A round is N_WGMMAS products. */
constexpr int N_WGMMAS = 4, WGMMA_COLS = 128, WGMMA_BYTES = 32 * WGMMA_COLS;

template <class Sum>
__global__ void __launch_bounds__(N_THREADS) multiply_by_warpgroups([[maybe_unused]] trial t) {
    wait_for_previous_kernel();
#if HAS_WGMMA
    uint32_t *words = (uint32_t *)shared_memory();
    for (uint32_t i = threadIdx.x; i < WGMMA_BYTES / sizeof *words; i += N_THREADS)
        words[i] = noise(i);
    __syncthreads();
    /* Blocks of 8 columns and 16 bytes, without a swizzle. The strides count in 16 bytes. */
    const uint64_t b = 16ull << 32 | 8 << 16 | shared_address(words) % (1 << 18) / 16;
    const uint32_t a[4] = {words[threadIdx.x], words[threadIdx.x + 1], words[threadIdx.x + 2],
                           words[threadIdx.x + 3]};
    Sum sums[WGMMA_COLS / 2] = {};
    pin_registers(sums);
    for (int32_t round = 0; round < t.n_rounds; round++) {
        begin_wgmmas();
#pragma unroll
        for (int i = 0; i < N_WGMMAS; i++) {
            if constexpr (Sum(0.5) != 0)
                wgmma_f16(sums, a, b);
            else
                wgmma_int8(sums, a, b, true);
        }
        commit_wgmmas();
        wait_for_wgmmas<0>();
        pin_registers(sums);
    }
    if (t.keeps_result)
        t.buffer->x = (uint32_t)sums[0];
#endif
}

struct stopwatch {
    step s;
    cudaEvent_t start, stop;
    int32_t n_blocks;

    double time(void (*kernel)(trial), const trial &t) {
        float milliseconds = 0;
        s.follows_kernel = false;
        s.check(cudaEventRecord(start, s.stream));
        launch(s, kernel, {dim3(n_blocks), N_THREADS, WGMMA_BYTES}, t);
        s.check(cudaEventRecord(stop, s.stream));
        s.check(cudaStreamSynchronize(s.stream));
        s.check(cudaEventElapsedTime(&milliseconds, start, stop));
        return 1e-3 * milliseconds;
    }

    double rounds_per_second(void (*kernel)(trial), trial t) {
        double best = 0;
        t.n_rounds = 1;
        for (int n_trials = 0; n_trials < N_TRIALS && !s.fault;) {
            const double seconds = time(kernel, t);
            if (seconds < MIN_TRIAL_SECONDS && t.n_rounds < 1 << 24) {
                t.n_rounds *= 2;
            } else {
                best = larger(best, t.n_rounds / seconds);
                n_trials++;
            }
        }
        return best;
    }
};

template <class Sum> double measure_macs(stopwatch &watch, const trial &t, int depth) {
    const double macs_per_col = 16.0 * depth * watch.n_blocks * N_THREADS / WARP_LANES;
    if (watch.s.has(FAMILY_WGMMA))
        return watch.rounds_per_second(multiply_by_warpgroups<Sum>, t) * N_WGMMAS * WGMMA_COLS * macs_per_col;
    return watch.rounds_per_second(multiply_by_warps<Sum>, t) * N_CHAINS * 8 * macs_per_col;
}

void run_trials(device_limits &out, stopwatch &watch, const trial &t) {
    out.bytes_per_second = watch.rounds_per_second(read_memory, t) * (double)(t.n_items * sizeof(uint4));
    out.macs_per_second[ARITHMETIC_FLOAT] = measure_macs<float>(watch, t, 16);
    out.macs_per_second[ARITHMETIC_INTEGER] = measure_macs<int32_t>(watch, t, 32);
}

} // namespace

bool measure_limits(const backend *self, device_limits *out, int32_t) {
    const cuda_backend &cuda = cuda_of(self);
    const size_t n_bytes = 8 * (size_t)cuda.cache_bytes;
    const trial t = {(uint4 *)self->allocate(self, n_bytes, true), n_bytes / sizeof(uint4)};
    const device_scope scope(self);
    stopwatch watch = {
        {&cuda.device}, nullptr, nullptr, BLOCKS_PER_MULTIPROCESSOR * cuda.device.n_multiprocessors};
    step &s = watch.s;
    s.fault = scope.fault;
    s.check(cudaStreamCreateWithFlags(&s.stream, cudaStreamNonBlocking));
    s.check(cudaEventCreate(&watch.start));
    s.check(cudaEventCreate(&watch.stop));
    if (t.buffer && !s.fault) {
        s.check(cudaMemsetAsync(t.buffer, 0x5A, n_bytes, s.stream));
        run_trials(*out, watch, t);
        s.check(cudaStreamSynchronize(s.stream));
    }
    if (watch.start)
        s.check(cudaEventDestroy(watch.start));
    if (watch.stop)
        s.check(cudaEventDestroy(watch.stop));
    if (s.stream)
        s.check(cudaStreamDestroy(s.stream));
    self->release(self, t.buffer);
    return t.buffer && !s.fault;
}

} // namespace infer
