#include "bandwidth.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "measure.h"

enum {
    LINE_BYTES = 64,
    SLICE_BYTES = 2 << 20, /* a huge page, and the unit that threads share out */
    MIN_SLICES = 128,
    MAX_SLICES = 512,
    MAX_STREAMS = 16,
    N_REPEATS = 3
};

static size_t count_slices(void) {
    long cache_bytes = sysconf(_SC_LEVEL3_CACHE_SIZE);
    long n_slices = cache_bytes > 0 ? 4 * (cache_bytes / SLICE_BYTES) : MAX_SLICES;
    return (size_t)(n_slices < MIN_SLICES ? MIN_SLICES : n_slices > MAX_SLICES ? MAX_SLICES : n_slices);
}

/* One load fetches a whole cache line, so no vector code is needed to saturate the memory. One sequential
 * stream seldom does, because the prefetcher runs only so far ahead of each. */
static void read_slice(const volatile uint8_t *slice, size_t n_streams) {
    size_t stream_bytes = SLICE_BYTES / n_streams;
    for (size_t at = 0; at < stream_bytes; at += LINE_BYTES)
        for (size_t stream = 0; stream < n_streams; stream++)
            (void)slice[stream * stream_bytes + at];
}

infer_status bandwidth_measure(double *bytes_per_second, int32_t n_threads, infer_error *error) {
    size_t n_slices = count_slices(), n_bytes = n_slices * SLICE_BYTES;
    uint8_t *buffer = infer_alloc_aligned(NULL, n_bytes, SLICE_BYTES);
    if (!buffer)
        return FAIL_MEMORY(error, "measuring the memory bandwidth");
    madvise(buffer, n_bytes, MADV_HUGEPAGE);

    /* Each thread writes the slices that it will read, which puts them on its own NUMA node. */
#pragma omp parallel for schedule(static) num_threads(n_threads)
    for (size_t i = 0; i < n_slices; i++)
        memset(buffer + i * SLICE_BYTES, 1, SLICE_BYTES);

    *bytes_per_second = 0;
    for (int repeat = 0; repeat < N_REPEATS; repeat++)
        for (size_t n_streams = 1; n_streams <= MAX_STREAMS; n_streams *= 2) {
            double start = seconds_now();
#pragma omp parallel for schedule(static) num_threads(n_threads)
            for (size_t i = 0; i < n_slices; i++)
                read_slice(buffer + i * SLICE_BYTES, n_streams);
            *bytes_per_second = fmax(*bytes_per_second, (double)n_bytes / (seconds_now() - start));
        }
    infer_release(NULL, buffer);
    return INFER_OK;
}
