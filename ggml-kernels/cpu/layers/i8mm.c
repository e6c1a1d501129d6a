/* NEON with smmla, which multiplies 2 rows by 2 tokens over 8 columns: Neoverse V1 and N2, Apple M2, and
 * later cores. A lone token still takes sdot. */
#define LAYER_NAME      "i8mm"
#define HAS_DOT_PRODUCT 1
#define DOT_IS_SIGNED   1
#define HAS_TILE_PRODUCT

enum {
    TILE_TOKENS = 4 /* 16 chains, 4 vectors of codes and 4 of activations */
};

#include "cpu/layers/neon.h"

/* Two quads of 4 rows become the 8 columns of rows 0 and 1, then those of rows 2 and 3. */
static ALWAYS_INLINE void arrange_for_tiles(uvec *first, uvec *second) {
    const uvec upper_rows = vzip1q_u32(*first, *second);
    *second = vzip2q_u32(*first, *second);
    *first = upper_rows;
}

static inline int32x4_t low_halves(int32x4_t a, int32x4_t b) {
    return (int32x4_t)vzip1q_s64((int64x2_t)a, (int64x2_t)b);
}

static inline int32x4_t high_halves(int32x4_t a, int32x4_t b) {
    return (int32x4_t)vzip2q_s64((int64x2_t)a, (int64x2_t)b);
}

/* A square is  | first token, 2 rows | second token, the same rows |.  An odd token pairs with itself. */
static ALWAYS_INLINE void add_tile_dots(uvec (*chains)[STRIP_VECS], const uvec *quads,
                                        const int8_t *const *rows, intptr_t codes_at, int first_quad,
                                        int end_quad, int n_tokens) {
    const int n_pairs = (n_tokens + 1) / 2, to_second = n_tokens > 1;
    int32x4_t squares[TILE_TOKENS / 2][STRIP_VECS][2];
    unrolled_for (int p = 0; p < n_pairs; p++) {
        const int32x4_t centres = low_halves((ivec)chains[2 * p][0], (ivec)chains[2 * p + to_second][0]);
        unrolled_for (int part = 0; part < STRIP_VECS; part++)
            squares[p][part][0] = squares[p][part][1] = centres;
    }
    unrolled_for (int quad = first_quad; quad < end_quad; quad += 2) {
        unrolled_for (int p = 0; p < n_pairs; p++) {
            const int8x16_t tokens = vcombine_s8(vld1_s8(rows[2 * p] + codes_at + 4 * quad),
                                                 vld1_s8(rows[2 * p + to_second] + codes_at + 4 * quad));
            unrolled_for (int part = 0; part < STRIP_VECS; part++)
                unrolled_for (int i = 0; i < 2; i++)
                    squares[p][part][i] = vmmlaq_s32(squares[p][part][i], tokens,
                                                     (int8x16_t)quads[(quad + i) * STRIP_VECS + part]);
        }
    }
    unrolled_for (int t = 0; t < n_tokens; t++) {
        unrolled_for (int part = 0; part < STRIP_VECS; part++) {
            const int32x4_t *pair = squares[t / 2][part];
            chains[t][part] = (uvec)(t % 2 ? high_halves(pair[0], pair[1]) : low_halves(pair[0], pair[1]));
        }
    }
}

#include "cpu/vector/all.h"

void infer_cpu_layer_i8mm(cpu_kernels *table) {
    install_vector_kernels(table);
}
