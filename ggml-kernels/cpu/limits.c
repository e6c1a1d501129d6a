/* Each limit is the best of many short trials, since whatever disturbs a trial can only slow it. */
#include "cpu/limits.h"

#include <math.h>
#include <omp.h>
#include <string.h>

enum {
    SLICE_BYTES = HUGE_PAGE_BYTES, /* the unit that threads share out */
    MIN_SLICES = 128,
    MAX_SLICES = 1024,
    SLICES_PER_THREAD = 8, /* many cores bring many caches */
    /* Streams a power of two apart would compete for cache sets and memory banks. */
    STREAM_SKEW_BYTES = 5 * BACKEND_ALIGNMENT,
    MAX_LEAD_BYTES = 8192
};

static const double MEMORY_SECONDS = 0.75, ARITHMETIC_SECONDS = 0.125, MIN_TRIAL_SECONDS = 0.004;

/* ---- Memory ---- */

typedef struct memory_trial {
    uint8_t *buffer;
    size_t n_slices, n_streams, prefetch_bytes;
} memory_trial;

static size_t count_slices(int32_t n_threads) {
    size_t n_slices = 4 * (infer_cpu_cache_bytes() / SLICE_BYTES) + (size_t)n_threads * SLICES_PER_THREAD;
    n_slices = n_slices < MIN_SLICES ? MIN_SLICES : n_slices > MAX_SLICES ? MAX_SLICES : n_slices;
    return align_up(n_slices, (size_t)n_threads);
}

static uint8_t *first_slice(const memory_trial *trial, int32_t thread, int32_t n_threads) {
    return trial->buffer + trial->n_slices * (size_t)thread / (size_t)n_threads * SLICE_BYTES;
}

/* Each thread writes the slices that it will read, which puts them on its own NUMA node. */
static void write_slices(void *trial, int32_t thread, int32_t n_threads) {
    uint8_t *first = first_slice(trial, thread, n_threads);
    memset(first, 1, (size_t)(first_slice(trial, thread + 1, n_threads) - first));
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

static void read_slices(void *context, int32_t thread, int32_t n_threads) {
    const memory_trial *trial = context;
    const uint8_t *end = first_slice(trial, thread + 1, n_threads);
    for (const uint8_t *slice = first_slice(trial, thread, n_threads); slice < end; slice += SLICE_BYTES)
        read_slice(slice, trial->n_streams, trial->prefetch_bytes);
}

/* 0 if memory ran out. */
static double measure_bandwidth(const backend *cpu, const numa_nodes *nodes, int32_t n_threads) {
    /* Streams, the likeliest first in case time runs out. */
    static const size_t patterns[] = {4, 8, 2, 16, 1};
    /* Of prefetching. On Zen 3 the second gains a little; Zen 5 wants the third. */
    static const size_t leads[] = {0, 512, MAX_LEAD_BYTES};
    const size_t n_patterns = sizeof patterns / sizeof patterns[0], n_leads = sizeof leads / sizeof leads[0];
    memory_trial trial = {.n_slices = count_slices(n_threads)};
    const size_t room = (size_t)(cpu->free_bytes(cpu) / 2 / SLICE_BYTES); /* the host must survive this */
    if (room < MIN_SLICES)
        return 0;
    trial.n_slices = trial.n_slices < room ? trial.n_slices : room;
    trial.buffer = cpu->allocate(cpu, trial.n_slices * SLICE_BYTES + MAX_LEAD_BYTES, true);
    if (!trial.buffer)
        return 0;
    infer_numa_run(nodes, n_threads, write_slices, &trial);

    double best = 0, now = omp_get_wtime();
    const double end = now + MEMORY_SECONDS;
    for (size_t i = 0; now < end; i++) {
        trial.n_streams = patterns[i / n_leads % n_patterns];
        trial.prefetch_bytes = leads[i % n_leads];
        const double start = now;
        infer_numa_run(nodes, n_threads, read_slices, &trial);
        now = omp_get_wtime();
        best = fmax(best, (double)(trial.n_slices * trial.n_streams * stream_bytes(trial.n_streams)) /
                              (now - start));
    }
    cpu->release(cpu, trial.buffer);
    return best;
}

/* ---- Arithmetic ---- */

typedef struct arithmetic_trial {
    int64_t (*peak)(int32_t n_rounds);
    int32_t n_rounds;
    _Atomic int64_t n_macs;
} arithmetic_trial;

static void multiply_and_add(void *context, int32_t thread, int32_t n_threads) {
    (void)thread, (void)n_threads;
    arithmetic_trial *trial = context;
    trial->n_macs += trial->peak(trial->n_rounds);
}

/* Trials grow until starting the threads is a small part of one. */
static double measure_arithmetic(int64_t (*peak)(int32_t), const numa_nodes *nodes, int32_t n_threads) {
    double best = 0, now = omp_get_wtime();
    const double end = now + ARITHMETIC_SECONDS;
    for (int32_t n_rounds = 1024; now < end;) {
        arithmetic_trial trial = {peak, n_rounds};
        const double start = now;
        infer_numa_run(nodes, n_threads, multiply_and_add, &trial);
        now = omp_get_wtime();
        best = fmax(best, (double)trial.n_macs / (now - start));
        if (now - start < MIN_TRIAL_SECONDS && n_rounds <= INT32_MAX / 2)
            n_rounds *= 2;
    }
    return best;
}

bool infer_cpu_measure_limits(device_limits *out, const backend *cpu, const cpu_kernels *kernels,
                              const numa_nodes *nodes, int32_t n_threads) {
    out->bytes_per_second = measure_bandwidth(cpu, nodes, n_threads);
    out->macs_per_second[ARITHMETIC_FLOAT] = measure_arithmetic(kernels->peak_float, nodes, n_threads);
    out->macs_per_second[ARITHMETIC_INTEGER] = measure_arithmetic(kernels->peak_integer, nodes, n_threads);
    return out->bytes_per_second > 0;
}
