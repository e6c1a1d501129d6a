/* Each limit is the best of many short trials, since whatever disturbs a trial can only slow it. */
#include "cpu/limits.h"

#include <math.h>
#include <omp.h>
#include <string.h>

#include "cpu/system.h"

enum {
    SLICE_BYTES = HUGE_PAGE_BYTES, /* the unit that threads share out */
    MIN_SLICES = 128,
    MAX_SLICES = 1024,
    SLICES_PER_THREAD = 8, /* many cores bring many caches */
    MAX_STREAMS = 16,
    /* Streams a power of two apart would compete for cache sets and memory banks. */
    STREAM_SKEW_BYTES = 5 * BACKEND_ALIGNMENT,
    STREAM_PREFETCH_BYTES = 512, /* on Zen 3 this gains a little, and 2048 loses a fifth */
    N_MEMORY_TRIALS = 4
};

/* ---- Memory ---- */

static size_t count_slices(int32_t n_threads) {
    size_t n_slices = 4 * (infer_cpu_cache_bytes() / SLICE_BYTES) + (size_t)n_threads * SLICES_PER_THREAD;
    n_slices = n_slices < MIN_SLICES ? MIN_SLICES : n_slices > MAX_SLICES ? MAX_SLICES : n_slices;
    return align_up(n_slices, (size_t)n_threads);
}

static size_t stream_bytes(size_t n_streams) {
    return SLICE_BYTES / n_streams - STREAM_SKEW_BYTES;
}

/* One load fetches a whole cache line, so wider loads add nothing. One stream seldom saturates the memory,
 * because the processor's prefetcher runs only so far ahead of each. */
static void read_slice(const volatile uint8_t *slice, size_t n_streams, size_t prefetch_bytes) {
    const size_t stride = stream_bytes(n_streams);
    for (const volatile uint8_t *first = slice; first < slice + stride; first += BACKEND_ALIGNMENT) {
        for (size_t at = 0; at < n_streams * stride; at += stride) {
            if (prefetch_bytes)
                __builtin_prefetch((const uint8_t *)first + at + prefetch_bytes);
            (void)first[at];
        }
    }
}

static double time_reading(const uint8_t *buffer, size_t n_slices, size_t n_streams, size_t prefetch_bytes,
                           int32_t n_threads) {
    double start = omp_get_wtime();
#pragma omp parallel for schedule(static) num_threads(n_threads)
    for (size_t i = 0; i < n_slices; i++)
        read_slice(buffer + i * SLICE_BYTES, n_streams, prefetch_bytes);
    return (double)(n_slices * n_streams * stream_bytes(n_streams)) / (omp_get_wtime() - start);
}

/* 0 if memory ran out. */
static double measure_bandwidth(const backend *cpu, int32_t n_threads) {
    const size_t n_slices = count_slices(n_threads);
    uint8_t *buffer =
        cpu->allocate(cpu, (n_slices + 1) * SLICE_BYTES, true); /* one for prefetches to reach */
    if (!buffer)
        return 0;
        /* Each thread writes the slices that it will read, which puts them on its own NUMA node. */
#pragma omp parallel for schedule(static) num_threads(n_threads)
    for (size_t i = 0; i < n_slices; i++)
        memset(buffer + i * SLICE_BYTES, 1, SLICE_BYTES);

    double best = 0;
    for (int trial = 0; trial < N_MEMORY_TRIALS; trial++)
        for (size_t n_streams = 1; n_streams <= MAX_STREAMS; n_streams *= 2)
            for (size_t ahead = 0; ahead <= STREAM_PREFETCH_BYTES; ahead += STREAM_PREFETCH_BYTES)
                best = fmax(best, time_reading(buffer, n_slices, n_streams, ahead, n_threads));
    cpu->release(cpu, buffer);
    return best;
}

bool infer_cpu_measure_limits(device_limits *out, const backend *cpu, const cpu_kernels *kernels,
                              int32_t n_threads) {
    (void)kernels;
    *out = (device_limits){measure_bandwidth(cpu, n_threads)};
    return out->bytes_per_second > 0;
}
