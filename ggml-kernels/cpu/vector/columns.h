/* What a row of activations may go through before it meets a matrix: its column map, then the rotation. */
#include "formats/rotation.h"

/* The hardware cannot fetch ahead of a permutation, so this fetches the row after `x`, which mostly comes
 * next. */
static void map_columns(float *restrict out, const float *restrict x, column_map map, int32_t n) {
    uint32_t sources[MAX_BLOCK_SIZE]; /* made a run ahead, since a store is slow to reach a narrower load */
    int32_t col = 0;
    while (n - col >= LANES) {
        const int32_t n_run = min_i32(n - col, MAX_BLOCK_SIZE) / LANES * LANES;
        for (int32_t i = 0; i < n_run; i += LANES)
            store_bytes(sources + i, (uvec) __builtin_convertvector(vec_load(map.sources + col + i), ivec));
        for (int32_t i = 0; i < n_run; i += LANES, col += LANES) {
            __builtin_prefetch(x + n + col, 0, 2);
            vec_store(out + col,
                      (vec)gather_words((const any_word *)x, sources + i) * vec_load(map.factors + col));
        }
    }
    for (; col < n; col++)
        out[col] = x[(int32_t)map.sources[col]] * map.factors[col];
}

/* ---- The rotation, with the very floats of rotate_row ---- */

enum {
    LEAF_VECS = MIN_ROTATION_SPAN / LANES
};

_Static_assert(MAX_ROTATION_SPAN == 2 * MIN_ROTATION_SPAN, "one pass joins a span's leaves");

/* One pass, at a distance within the vector. */
static ALWAYS_INLINE vec butterfly_lanes(vec v, int distance) {
    ivec lanes;
    vec partners;
    unrolled_for (int lane = 0; lane < LANES; lane++)
        lanes[lane] = lane;
#ifdef __clang__
    unrolled_for (int lane = 0; lane < LANES; lane++)
        partners[lane] = v[lane ^ distance];
#else
    partners = __builtin_shuffle(v, lanes ^ distance);
#endif
    return vec_madd(v, vec_select((lanes & distance) != 0, vec_splat(-1), vec_splat(1)), partners);
}

/* All passes at the distances between `n` vectors. */
static ALWAYS_INLINE void butterfly_vectors(vec *v, int n) {
    unrolled_for (int pass = 0; pass < 4; pass++) {
        const int distance = 1 << pass;
        unrolled_for (int i = 0; i < n; i++) {
            if (distance < n && !(i & distance)) {
                const vec difference = v[i] - v[i + distance];
                v[i] += v[i + distance];
                v[i + distance] = difference;
            }
        }
    }
}

/* The passes within 64 columns. */
static ALWAYS_INLINE void rotate_leaf(float *out, const float *x, const float *signs, float gain) {
    vec v[LEAF_VECS];
    unrolled_for (int i = 0; i < LEAF_VECS; i++) {
        v[i] = vec_load(x + i * LANES) * (vec_load(signs + i * LANES) * gain);
        unrolled_for (int pass = 0; pass < 4; pass++)
            if (1 << pass < LANES)
                v[i] = butterfly_lanes(v[i], 1 << pass);
    }
    butterfly_vectors(v, LEAF_VECS);
    unrolled_for (int i = 0; i < LEAF_VECS; i++)
        vec_store(out + i * LANES, v[i]);
}

static void rotate_columns(float *out, const float *x, int32_t n) {
    for (size_t first = 0, span; first < (size_t)n; first += span) {
        span = rotation_span((size_t)n - first);
        for (size_t col = 0; col < span; col += MIN_ROTATION_SPAN)
            rotate_leaf(out + first + col, x + first + col, infer_rotation_signs + col, rotation_gain(span));
        for (size_t col = first; col < first + span - MIN_ROTATION_SPAN; col += LANES) {
            vec pair[2] = {vec_load(out + col), vec_load(out + col + MIN_ROTATION_SPAN)};
            butterfly_vectors(pair, 2);
            vec_store(out + col, pair[0]);
            vec_store(out + col + MIN_ROTATION_SPAN, pair[1]);
        }
    }
}
