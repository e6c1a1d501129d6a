/* Transposing small matrices, in vectors of 16 bytes, which any processor has. */
#ifndef INFER_CPU_WEAVE_H
#define INFER_CPU_WEAVE_H

#include <stdbool.h>
#include <string.h>

#include "cpu/loops.h"

enum {
    PIECE_BYTES = 16
};

typedef uint32_t piece __attribute__((vector_size(PIECE_BYTES)));
typedef uint16_t piece_of_halves __attribute__((vector_size(PIECE_BYTES)));
typedef uint8_t piece_of_bytes __attribute__((vector_size(PIECE_BYTES)));

#ifdef __clang__
#define SHUFFLE(type, a, b, ...) ((piece)__builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__))
#else
#define SHUFFLE(type, a, b, ...) ((piece)__builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__}))
#endif

static inline piece load_piece(const void *bytes) {
    piece p;
    memcpy(&p, bytes, sizeof p);
    return p;
}

static inline void store_piece(void *out, piece p) {
    memcpy(out, &p, sizeof p);
}

/* The items of the low or high halves of two vectors, by turns. */
static ALWAYS_INLINE piece weave(piece a, piece b, int item_bytes, bool is_high) {
    if (item_bytes == 4)
        return is_high ? SHUFFLE(piece, a, b, 2, 6, 3, 7) : SHUFFLE(piece, a, b, 0, 4, 1, 5);
    if (item_bytes == 2)
        return is_high ? SHUFFLE(piece_of_halves, a, b, 4, 12, 5, 13, 6, 14, 7, 15)
                       : SHUFFLE(piece_of_halves, a, b, 0, 8, 1, 9, 2, 10, 3, 11);
    return is_high
               ? SHUFFLE(piece_of_bytes, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
               : SHUFFLE(piece_of_bytes, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

/* Takes the pieces as a matrix of `n_rows`, a power of two, and transposes it. Each round rotates the bits of
 * every item's index to the left. */
static ALWAYS_INLINE void transpose_pieces(piece *pieces, int n_pieces, int item_bytes, int n_rows) {
    unrolled_for (int round = 0; round < __builtin_ctz((unsigned)n_rows); round++) {
        piece woven[PIECE_BYTES];
        unrolled_for (int i = 0; i < n_pieces; i++)
            woven[i] = weave(pieces[i / 2], pieces[(n_pieces + i) / 2], item_bytes, i % 2);
        unrolled_for (int i = 0; i < n_pieces; i++)
            pieces[i] = woven[i];
    }
}

#endif
