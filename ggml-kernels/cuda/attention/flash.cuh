/* The arithmetic of flash attention: one warp's online softmax on tensor cores, and the merging of records.
 *
 * SIZE is the head size that a kernel is compiled for. In shared memory, a page is the strips of its keys and
 * then those of its values, each padded to SIZE with zeros; a query is a row of F16. */
#ifndef INFER_CUDA_ATTENTION_FLASH_CUH
#define INFER_CUDA_ATTENTION_FLASH_CUH

#include <float.h>

#include "cuda/attention/plan.cuh"

namespace infer {

constexpr int MMA_QUERIES = 16;

ANYWHERE constexpr int keys_bytes(int size) {
    return size / STRIP_DIMS * STRIP_BYTES;
}

ANYWHERE constexpr int shared_page_bytes(int size) {
    return 2 * keys_bytes(size);
}

/* The padding spreads the rows of an ldmatrix over the banks. */
ANYWHERE constexpr int query_bytes(int size) {
    return 2 * size + COPY_BYTES;
}

inline int32_t flash_size(const attention_job &job) {
    const int32_t size = larger(job.key_size, job.value_size);
    return size <= 64 ? 64 : size <= 96 ? 96 : size <= 128 ? 128 : MAX_FLASH_SIZE;
}

/* Starts to copy the keys or the values of a page, shared among N_WARPS warps of which this is `warp`. Slots
 * from `n_slots` on become zeros, since a weight of 0 would not cancel a stale NaN. */
template <int SIZE, int N_WARPS>
DEVICE void copy_strips(uint8_t *shared, const uint8_t *global, int32_t n_strips, int32_t n_slots, int warp) {
    using strip = uint4[PAGE_SLOTS];
    strip *to = reinterpret_cast<strip *>(shared + lane_index() * COPY_BYTES) + warp;
    const strip *from = reinterpret_cast<const strip *>(global + lane_index() * COPY_BYTES) + warp;
    const int32_t n_wanted = lane_index() < n_slots ? n_strips - warp : 0;
#pragma unroll
    for (int i = 0; i < SIZE / STRIP_DIMS; i += N_WARPS)
        copy_async_or_zero(to + i, from + i, i < n_wanted);
}

/* A lane's slot of one strip of quantized keys or values, as F16. */
DEVICE uint4 dequantize_strip(const uint8_t *part, row_type type, int strip) {
    constexpr int GROUP_STRIPS = ROW_GROUP / STRIP_DIMS;
    constexpr half_pair BIAS = 0x64006400; /* 1024, whose last bit is 1 */
    const group_place place = place_of_group(type, strip / GROUP_STRIPS, lane_index());
    const bool is_wide = type == ROW_Q8;
    const uint2 codes = reinterpret_cast<const uint2 *>(part + place.codes)[strip % (is_wide ? 4 : 2)];
    const half_pair scale = spread_half(*reinterpret_cast<const uint16_t *>(part + place.scale), false);
    const half_pair zero = BIAS | (is_wide ? 0x00800080 : 0x00080008);
    const auto pair = [&](uint32_t word, uint32_t selector) {
        const uint32_t unsigned_codes = is_wide ? word ^ 0x80808080 : word >> (strip & 2) * 2 & 0x0F0F0F0F;
        return pair_multiply(pair_subtract(__byte_perm(unsigned_codes, BIAS, selector), zero), scale);
    };
    return {pair(codes.x, 0x5150), pair(codes.x, 0x5352), pair(codes.y, 0x5150), pair(codes.y, 0x5352)};
}

/* As copy_strips, for a kernel whose pages may be quantized. Those are copied at once. */
template <int SIZE, int N_WARPS, bool IS_STORED>
DEVICE void fetch_strips(uint8_t *shared, const uint8_t *global, row_type type, int32_t n_strips,
                         int32_t n_slots, int warp) {
    if (!IS_STORED || type == ROW_F16) {
        copy_strips<SIZE, N_WARPS>(shared, global, n_strips, n_slots, warp);
    } else {
#pragma unroll 2
        for (int strip = warp; strip < SIZE / STRIP_DIMS; strip += N_WARPS)
            *reinterpret_cast<uint4 *>(shared + strip_offset(strip, lane_index())) =
                strip < n_strips && lane_index() < n_slots ? dequantize_strip(global, type, strip) : uint4{};
    }
}

template <int SIZE, int N_WARPS, bool IS_STORED>
DEVICE void fetch_keys(uint8_t *buffer, const flash_job &job, const uint8_t *page, int32_t n_slots,
                       int warp) {
    fetch_strips<SIZE, N_WARPS, IS_STORED>(buffer, page, job.page.key_type, job.page.n_key_strips, n_slots,
                                           warp);
}

template <int SIZE, int N_WARPS, bool IS_STORED>
DEVICE void fetch_values(uint8_t *buffer, const flash_job &job, const uint8_t *page, int32_t n_slots,
                         int warp) {
    fetch_strips<SIZE, N_WARPS, IS_STORED>(buffer + keys_bytes(SIZE), page + job.page.values_offset,
                                           job.page.value_type, job.page.n_value_strips, n_slots, warp);
}

/* Where a query's result goes: to a head of the op's output, or to a record. */
struct query_target {
    float *values;
    int32_t n_dims;
    bool is_record;
    float *log_total;
    float sink;

    /* What the weighted sum of values is to be multiplied by. One thread of the query `is_first`. */
    DEVICE float close_softmax(float peak, float total, bool is_first) const {
        if (is_record) {
            if (is_first)
                *reinterpret_cast<float2 *>(values + n_dims) = {peak, total};
            return 1;
        }
        total += fast_exp2(sink - peak);
        if (log_total && is_first)
            *log_total = peak + log2f(total);
        return __fdividef(1, total);
    }
};

DEVICE query_target to_output(const flash_job &job, int32_t row, int32_t query_head) {
    return {output_head(job, row, query_head), job.value_size, false, log_total_of(job, row, query_head),
            job.scores.sink(query_head)};
}

DEVICE query_target to_output(const flash_job &job, const work_item &work, int query) {
    return to_output(job, work.row_of(job, query), work.query_head_of(job, query));
}

DEVICE query_target to_record(float *records, int query, int size) {
    return {records + query * record_floats(size), size, true};
}

/* For a block that is done with its part. */
DEVICE query_target target_of_part(const flash_job &job, const work_item &work, int query, int size) {
    return work.n_parts == 1 ? to_output(job, work, query)
                             : to_record(work.records_of(job, work.part, size), query, size);
}

/* A warp's state for N_TILES * MMA_QUERIES queries, which meet N_PAGES pages at a time. A lane has part of
 * the queries query_of(0), query_of(1)..., in the layouts of mma_f16. */
template <int SIZE, int N_TILES, int N_PAGES> struct online_attention {
    static constexpr int N_QUERIES = 2 * N_TILES, N_OCTETS = N_PAGES * PAGE_SLOTS / 8;
    /* A weight is 2^(scale * score - peak). The peak moves only when a weight would pass 2^LAG, which F16
     * holds as well as 1; after the first pages, that is rare. */
    static constexpr float LAG = 8;

    float scores[N_TILES][N_OCTETS][4];
    float blend[N_TILES][SIZE / STRIP_DIMS][4];
    float peak[N_QUERIES], total[N_QUERIES]; /* the total is of this lane's slots, until `finish` */

    DEVICE static int query_of(int q) {
        return 8 * q + lane_index() / 4;
    }
    DEVICE float &score(int q, int octet, int i) {
        return scores[q / 2][octet][q % 2 * 2 + i];
    }
    DEVICE float &blended(int q, int strip, int i) {
        return blend[q / 2][strip][q % 2 * 2 + i];
    }

    DEVICE void begin() {
#pragma unroll
        for (int q = 0; q < N_QUERIES; q++) {
            peak[q] = -FLT_MAX; /* finite, so that a query may have seen nothing yet */
            total[q] = 0;
#pragma unroll
            for (int strip = 0; strip < SIZE / STRIP_DIMS; strip++)
                blended(q, strip, 0) = blended(q, strip, 1) = 0;
        }
    }

    /* `query` points at query lane % 16 of the first tile. */
    DEVICE void compute_scores(const uint8_t *query, const uint8_t *pages) {
        const int lane = lane_index();
        query += lane / 16 * COPY_BYTES;
        pages += strip_offset(lane / 8 % 2, lane / 16 * 8 + lane % 8);
#pragma unroll
        for (int q = 0; q < N_QUERIES; q++)
#pragma unroll
            for (int octet = 0; octet < N_OCTETS; octet++)
                score(q, octet, 0) = score(q, octet, 1) = 0;
#pragma unroll
        for (int strip = 0; strip < SIZE / STRIP_DIMS; strip += 2) {
            half_pair queries[N_TILES][4], keys[4];
#pragma unroll
            for (int tile = 0; tile < N_TILES; tile++)
                load_matrices(queries[tile],
                              query + tile * MMA_QUERIES * query_bytes(SIZE) + strip * COPY_BYTES);
#pragma unroll
            for (int octet = 0; octet < N_OCTETS; octet += 2) {
                load_matrices(keys, pages + offset_of(strip, octet));
#pragma unroll
                for (int tile = 0; tile < N_TILES; tile++) {
                    mma_f16(scores[tile][octet], queries[tile], keys[0], keys[1]);
                    mma_f16(scores[tile][octet + 1], queries[tile], keys[2], keys[3]);
                }
            }
        }
    }

    DEVICE void cap(const score_rule &rule) {
        if (rule.cap == 0)
            return;
#pragma unroll
        for (int q = 0; q < N_QUERIES; q++)
#pragma unroll
            for (int i = 0; i < 2 * N_OCTETS; i++)
                score(q, i / 2, i % 2) = rule.capped(score(q, i / 2, i % 2));
    }

    /* Hides all other slots from query q. The pages start at `first_slot`. */
    DEVICE void mask(int q, slot_range visible, int32_t first_slot) {
        const int32_t own = first_slot + lane_index() % 4 * 2;
        const int32_t first = visible.first - own, end = visible.end - own;
#pragma unroll
        for (int i = 0; i < 2 * N_OCTETS; i++)
            if (i / 2 * 8 + i % 2 < first || i / 2 * 8 + i % 2 >= end)
                score(q, i / 2, i % 2) = -INFINITY;
    }

    /* Turns the scores into weights. */
    DEVICE void weigh(float scale) {
        float highest[N_QUERIES];
        bool overshoots = false;
#pragma unroll
        for (int q = 0; q < N_QUERIES; q++) {
            highest[q] = fmaxf(score(q, 0, 0), score(q, 0, 1));
#pragma unroll
            for (int octet = 1; octet < N_OCTETS; octet++)
                highest[q] = fmaxf(highest[q], fmaxf(score(q, octet, 0), score(q, octet, 1)));
            highest[q] *= scale;
            overshoots |= highest[q] > peak[q] + LAG;
        }
        if (__ballot_sync(ALL_LANES, overshoots)) {
#pragma unroll
            for (int q = 0; q < N_QUERIES; q++)
                raise_peak(q, highest[q]);
        }
#pragma unroll
        for (int q = 0; q < N_QUERIES; q++)
#pragma unroll
            for (int i = 0; i < 2 * N_OCTETS; i++) {
                float &weight = score(q, i / 2, i % 2);
                weight = fast_exp2(fmaf(weight, scale, -peak[q]));
                total[q] += weight;
            }
    }

    /* `strips` are those of the first page's values. */
    DEVICE void add_values(const uint8_t *strips) {
        strips += strip_offset(lane_index() / 16, lane_index() % 16);
#pragma unroll
        for (int octet = 0; octet < N_OCTETS; octet += 2) {
            half_pair weights[N_TILES][4], values[4];
#pragma unroll
            for (int q = 0; q < N_QUERIES; q++)
#pragma unroll
                for (int i = 0; i < 2; i++)
                    weights[q / 2][q % 2 + 2 * i] = pair_of(score(q, octet + i, 0), score(q, octet + i, 1));
#pragma unroll
            for (int strip = 0; strip < SIZE / STRIP_DIMS; strip += 2) {
                load_matrices_transposed(values, strips + offset_of(strip, octet));
#pragma unroll
                for (int tile = 0; tile < N_TILES; tile++) {
                    mma_f16(blend[tile][strip], weights[tile], values[0], values[1]);
                    mma_f16(blend[tile][strip + 1], weights[tile], values[2], values[3]);
                }
            }
        }
    }

    DEVICE void finish() {
#pragma unroll
        for (int q = 0; q < N_QUERIES; q++)
            total[q] = team_sum<4>(total[q]);
    }

    /* The warp has the target's dimensions from `first_dim` on. */
    DEVICE void write(int q, const query_target &target, int first_dim = 0) {
        const int own = first_dim + lane_index() % 4 * 2;
        const float factor = target.close_softmax(peak[q], total[q], own == 0);
#pragma unroll
        for (int strip = 0; strip < SIZE / STRIP_DIMS; strip++)
            if (strip * STRIP_DIMS < target.n_dims - own)
                *reinterpret_cast<float2 *>(target.values + own + strip * STRIP_DIMS) = {
                    blended(q, strip, 0) * factor, blended(q, strip, 1) * factor};
    }

  private:
    DEVICE static int offset_of(int strip, int octet) {
        return octet * 8 / PAGE_SLOTS * shared_page_bytes(SIZE) + strip_offset(strip, octet * 8);
    }

    DEVICE void raise_peak(int q, float highest) {
        highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 1));
        highest = fmaxf(fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 2)), peak[q]);
        const float fading = fast_exp2(peak[q] - highest);
        peak[q] = highest;
        total[q] *= fading;
#pragma unroll
        for (int strip = 0; strip < SIZE / STRIP_DIMS; strip++) {
            blended(q, strip, 0) *= fading;
            blended(q, strip, 1) *= fading;
        }
    }
};

DEVICE float4 scaled(float4 x, float factor, float4 plus = {}) {
    return {fmaf(x.x, factor, plus.x), fmaf(x.y, factor, plus.y), fmaf(x.z, factor, plus.z),
            fmaf(x.w, factor, plus.w)};
}

/* Several sets of records for a tile's queries. */
struct record_sets {
    const float *first;
    int32_t n_sets, set_floats;
};

DEVICE record_sets records_of_parts(const flash_job &job, const work_item &work, int size) {
    return {work.records_of(job, 0, size), work.n_parts,
            job.n_heads * job.tile_queries * record_floats(size)};
}

/* The block merges the sets in order, each query into `target_of(query)`. A thread
 * has N_QUADS * 4 dimensions of a query, and loads them from N_AT_ONCE sets before it uses any. */
template <int SIZE, int N_QUADS, int N_AT_ONCE, class Targets>
DEVICE void merge_records(record_sets sets, int32_t n_queries, Targets target_of) {
    constexpr uint32_t STRIDE = SIZE / N_QUADS, QUERY_THREADS = STRIDE / 4;
#pragma unroll 1
    for (uint32_t item = threadIdx.x; item < n_queries * QUERY_THREADS; item += blockDim.x) {
        const int query = item / QUERY_THREADS, dim = item % QUERY_THREADS * 4;
        float4 blend[N_QUADS] = {};
        float peak = -FLT_MAX, total = 0;
        int32_t first = 0;
#pragma unroll 1
        do {
            float4 blends[N_AT_ONCE][N_QUADS];
            float2 levels[N_AT_ONCE]; /* the peak and the total */
            float new_peak = peak;
#pragma unroll
            for (int i = 0; i < N_AT_ONCE; i++) {
                const int32_t set = smaller(first + i, sets.n_sets - 1);
                const float *record = sets.first + set * sets.set_floats + query * record_floats(SIZE);
                levels[i] = *reinterpret_cast<const float2 *>(record + SIZE);
                new_peak = fmaxf(new_peak, levels[i].x);
#pragma unroll
                for (int quad = 0; quad < N_QUADS; quad++)
                    blends[i][quad] = *reinterpret_cast<const float4 *>(record + dim + quad * STRIDE);
            }
            const float fading = fast_exp2(peak - new_peak);
            peak = new_peak;
            total *= fading;
#pragma unroll
            for (int quad = 0; quad < N_QUADS; quad++)
                blend[quad] = scaled(blend[quad], fading);
#pragma unroll
            for (int i = 0; i < N_AT_ONCE; i++) {
                const float weight = first + i < sets.n_sets ? fast_exp2(levels[i].x - peak) : 0;
                total = fmaf(levels[i].y, weight, total);
#pragma unroll
                for (int quad = 0; quad < N_QUADS; quad++)
                    blend[quad] = scaled(blends[i][quad], weight, blend[quad]);
            }
            first += N_AT_ONCE;
        } while (first < sets.n_sets);

        const query_target target = target_of(query);
        const float factor = target.close_softmax(peak, total, dim == 0);
#pragma unroll
        for (int quad = 0; quad < N_QUADS; quad++)
            if (dim + quad * (int)STRIDE < target.n_dims)
                *reinterpret_cast<float4 *>(target.values + dim + quad * STRIDE) =
                    scaled(blend[quad], factor);
    }
}

} // namespace infer

#endif
