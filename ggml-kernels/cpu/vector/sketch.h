/* Queries against a page's sketch. A score is  query · lows + (query * steps) · codes,  and the second
 * product is one of bytes, with a lane for each slot. */
#include "cpu/vector/chains.h"
#include "cpu/vector/math.h"

enum {
    SKETCH_TILE_QUERIES = 4,
    SKETCH_WORD_DIMS = 16
};

/* score = offset + scale * the sum of bytes */
typedef struct rounded_query {
    float offset, scale;
} rounded_query;

static ALWAYS_INLINE rounded_query round_query(const page_estimate *job, int32_t query) {
    const int32_t size = job->size;
    const uint16_t *lows = (const uint16_t *)job->sketch, *steps = lows + size;
    vec offsets = {0}, largest = vec_splat(0x1p-60f);
    for (int32_t i = 0; i < size; i += LANES) {
        const vec x = vec_load(job->queries + query * size + i), scaled = x * vec_load_f16(steps + i);
        offsets = vec_madd(x, vec_load_f16(lows + i), offsets);
        largest = vec_max(vec_abs(scaled), largest);
        vec_store(job->scaled + i, scaled);
    }
    /* Half of a lane adds up size / 2 products with codes of at most 3. */
    const float highest_byte = (float)min_i32(INT8_MAX, INT16_MAX / 3 / (size / 2));
    const float scale = vec_largest(largest) / highest_byte;
    for (int32_t i = 0; i < size; i += ROW_GROUP)
        round_group(job->rounded + query * size + i, job->scaled + i, 1 / scale);
    return (rounded_query){vec_sum(offsets), scale};
}

static ALWAYS_INLINE uvec add_sketch_quad(uvec sums, uvec codes, const int8_t *bytes, int quad) {
#if HAS_DOT_PRODUCT
    return add_dot(sums, codes, bytes, quad);
#else
    return add_halves(sums, multiply_bytes(codes, broadcast_word(bytes + 4 * quad)));
#endif
}

static ALWAYS_INLINE void estimate_tile(const page_estimate *job, int32_t first, int n_queries) {
    const int32_t size = job->size;
    rounded_query queries[SKETCH_TILE_QUERIES];
    vec highest[SKETCH_TILE_QUERIES];
    unrolled_for (int q = 0; q < n_queries; q++) {
        queries[q] = round_query(job, first + q);
        highest[q] = vec_splat(-INFINITY);
    }
    for (int32_t slot = 0; slot < PAGE_SLOTS; slot += STRIP) {
        uvec sums[SKETCH_TILE_QUERIES][STRIP_VECS] = {0};
        for (int32_t dim = 0; dim < size; dim += SKETCH_WORD_DIMS) {
            const int32_t line = 4 * (size + dim / SKETCH_WORD_DIMS * PAGE_SLOTS + slot);
            __builtin_prefetch(job->upcoming + line);
            __builtin_prefetch(job->upcoming + 4 * dim);
            unrolled_for (int quad = 0; quad < SKETCH_WORD_DIMS / 4; quad++)
                unrolled_for (int v = 0; v < STRIP_VECS; v++) {
                    const uvec codes =
                        load_bytes(job->sketch + line + 4 * v * LANES) >> 2 * quad & 3 * EVERY_BYTE;
                    unrolled_for (int q = 0; q < n_queries; q++)
                        sums[q][v] = pinned(add_sketch_quad(sums[q][v], codes,
                                                            job->rounded + (first + q) * size + dim, quad));
                }
        }
        unrolled_for (int q = 0; q < n_queries; q++)
            unrolled_for (int v = 0; v < STRIP_VECS; v++) {
                const uvec total =
                    HAS_DOT_PRODUCT ? sums[q][v] : multiply_pairs(sums[q][v], (uvec){0} + 0x10001);
                highest[q] = vec_max(vec_from_ints((ivec)total), highest[q]);
            }
    }
    unrolled_for (int q = 0; q < n_queries; q++)
        job->out[(first + q) * job->out_stride] =
            queries[q].offset + queries[q].scale * vec_largest(highest[q]);
}

static void estimate_page(const page_estimate *given) {
    const page_estimate job = *given; /* which stores of bytes cannot alias */
    FOR_EACH_TILE(first, size, job.n_queries, SKETCH_TILE_QUERIES, estimate_tile(&job, first, size))
}
