/* Looking up a codebook by VBMI's byte permutes, 64 indexes at a time, in place of gathers.
 *
 * The codes of an entry fit in 16 bits, so the book becomes two planes with a byte for each entry. Bytes 0
 * and 1 of an entry share the first plane, and bytes 2 and 3 the second:
 *
 *     8 codes of 2 bits    | code 5 | code 4 | code 1 | code 0 |     | code 7 | code 6 | code 3 | code 2 |
 *     4 codes of 3 bits    |     code 1      |     code 0      |     |     code 3      |     code 2      |
 *
 * One permute looks up 128 entries by an index's low bits. Its other bits then choose among the results. */
#ifndef INFER_CPU_LAYERS_BOOK_PLANES_H
#define INFER_CPU_LAYERS_BOOK_PLANES_H

#define HAS_BOOK_PLANES

#include "cpu/vector/codes.h"

enum {
    PERMUTE_BITS = 7,
    MAX_PLANE_BITS = 11
};

typedef struct book_planes {
    uvec of[2][(1 << MAX_PLANE_BITS) / sizeof(uvec)];
} book_planes;

/* Of an entry's second byte, in its plane. */
static inline int second_byte_shift(int entry_size) {
    return 16 / entry_size;
}

static void make_planes(book_planes *out, const codebook *book) {
    const int shift = 8 - second_byte_shift(book->entry_size);
    bvec picks; /* from two vectors of entries, their 32 bytes of the first plane and then of the second */
    for (int i = 0; i < LINE_BYTES; i++)
        picks[i] = (uint8_t)(i % 32 * 4 + i / 32 * 2);
    for (intptr_t first = 0; first < book->n_entries; first += 2 * LANES) {
        const uvec a = load_bytes(book->entries + first), b = load_bytes(book->entries + first + LANES);
        const __m512i halves =
            _mm512_permutex2var_epi8((__m512i)(a | a >> shift), (__m512i)picks, (__m512i)(b | b >> shift));
        _mm256_storeu_si256((__m256i *)((char *)out->of[0] + first), _mm512_castsi512_si256(halves));
        _mm256_storeu_si256((__m256i *)((char *)out->of[1] + first), _mm512_extracti64x4_epi64(halves, 1));
    }
}

/* `choices` are the bits of the indexes from PERMUTE_BITS up. */
static ALWAYS_INLINE __m512i look_up_plane(const uvec *plane, __m512i low_bytes, const __mmask64 *choices,
                                           int n_choices) {
    __m512i found[1 << (MAX_PLANE_BITS - PERMUTE_BITS)];
    unrolled_for (int i = 0; i < 1 << n_choices; i++)
        found[i] = _mm512_permutex2var_epi8((__m512i)plane[2 * i], low_bytes, (__m512i)plane[2 * i + 1]);
    unrolled_for (int bit = 0; bit < n_choices; bit++)
        unrolled_for (int i = 0; i < 1 << (n_choices - bit - 1); i++)
            found[i] = _mm512_mask_blend_epi8(choices[bit], found[2 * i], found[2 * i + 1]);
    return found[0];
}

/* The entries whose bytes of the two planes are in column `col` of each lane. */
static ALWAYS_INLINE uvec spread_entries(__m512i first, __m512i second, int col, int entry_size) {
    const uint64_t lane_places =
        8 * (uint64_t)col * EVERY_BYTE + 0x01000100u * (uint64_t)second_byte_shift(entry_size);
    const __m512i places =
        _mm512_set1_epi64((int64_t)(lane_places | (lane_places + 32 * (uint64_t)EVERY_BYTE) << 32));
    const __m512i bytes = _mm512_mask_multishift_epi64_epi8(_mm512_multishift_epi64_epi8(places, first),
                                                            0xCCCCCCCCCCCCCCCCu, places, second);
    return (uvec)bytes & (entry_size == 8 ? 0x33 : 0x07) * EVERY_BYTE;
}

static ALWAYS_INLINE void look_up_quads(uint32_t (*out)[PANEL_ROWS], const book_planes *planes,
                                        const uint8_t *lines, int high_bits, int entry_size) {
    unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++) {
        const __m512i low = (__m512i)load_codes(lines, quad, 0, 8);
        const __m512i high = (__m512i)load_codes(lines + 8 * LINE_BYTES, quad, 0, high_bits);
        __mmask64 choices[MAX_PLANE_BITS - PERMUTE_BITS] = {_mm512_movepi8_mask(low)};
        unrolled_for (int bit = 0; bit < high_bits; bit++)
            choices[1 + bit] = _mm512_test_epi8_mask(high, _mm512_set1_epi8((char)(1 << bit)));
        const __m512i first = look_up_plane(planes->of[0], low, choices, 1 + high_bits);
        const __m512i second = look_up_plane(planes->of[1], low, choices, 1 + high_bits);
        unrolled_for (int col = 0; col < 4; col++)
            store_bytes(out[4 * quad + col], spread_entries(first, second, col, entry_size));
        if (high_bits > 1)
            disturb(planes); /* or the compiler copies them to the stack, in the hope of holding them */
    }
}

/* The entries of 32 indexes of each row. */
static void look_up_index_group(uint32_t (*out)[PANEL_ROWS], const book_planes *planes, const uint8_t *lines,
                                const codebook *book) {
    const int high_bits = book->index_bits - 8;
    if (book->entry_size == 4 && high_bits == 0)
        look_up_quads(out, planes, lines, 0, 4);
    else if (book->entry_size == 4)
        look_up_quads(out, planes, lines, 1, 4);
    else if (high_bits == 0)
        look_up_quads(out, planes, lines, 0, 8);
    else if (high_bits == 1)
        look_up_quads(out, planes, lines, 1, 8);
    else if (high_bits == 2)
        look_up_quads(out, planes, lines, 2, 8);
    else
        look_up_quads(out, planes, lines, 3, 8);
}

#endif
