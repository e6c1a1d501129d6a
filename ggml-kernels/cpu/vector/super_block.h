/* Opening a SUPER block: its sub-block factors and, if it has a codebook, its indexes and signs. After that,
 * all blocks look alike to the kernels. */
#ifndef INFER_CPU_VECTOR_SUPER_BLOCK_H
#define INFER_CPU_VECTOR_SUPER_BLOCK_H

#include "cpu/vector/codes.h"

typedef struct super_block {
    _Alignas(64) uint32_t indexes[MAX_BLOCK_ENTRIES][PANEL_ROWS];
    uvec signs[SUPER_GROUPS][STRIP_VECS];
    vec scales[STRIP_VECS], offsets[STRIP_VECS];
    int8_t factors[2 * MAX_SUB_BLOCKS][PANEL_ROWS]; /* the sub-scale of each run, then any sub-offsets */
} super_block;

static inline ivec load_factor(const super_block *block, intptr_t index, int part) {
    return vec_load_i8(block->factors[index] + part * LANES);
}

/* ---- Factors. Their arrays are one run of bytes, so a vector may span several. ---- */

/* The low nibbles, then the high ones. Odd numbers are stored without their last bit. */
static ALWAYS_INLINE void split_nibbles(int8_t *out, const uint8_t *packed, size_t n_bytes, bool is_odd) {
    for (size_t i = 0; i < n_bytes; i += sizeof(uvec))
        unrolled_for (int half = 0; half < 2; half++)
            store_bytes(out + half * n_bytes + i,
                        move_bits(load_bytes(packed + i), 4 * half, is_odd, 4) | is_odd * EVERY_BYTE);
}

static ALWAYS_INLINE void unpack_six_bit_factors(int8_t *out, const uint8_t *packed) {
    const size_t third = N_SIX_BIT_ARRAYS / 3 * PANEL_ROWS;
    unrolled_for (size_t i = 0; i < third; i += sizeof(uvec)) {
        uvec guests = {0};
        unrolled_for (int pair = 0; pair < 3; pair++) {
            uvec bytes = load_bytes(packed + pair * third + i);
            store_bytes(out + pair * third + i, move_bits(bytes, 0, 0, 6));
            guests |= move_bits(bytes, 6, 2 * pair, 2);
        }
        store_bytes(out + 3 * third + i, guests);
    }
}

static ALWAYS_INLINE void unpack_book_factors(super_block *out, const uint8_t *packed, int n_stored,
                                              const block_shape *shape) {
    const int n_runs = count_block_runs(shape);
    split_nibbles((int8_t *)out->factors, packed, (size_t)n_stored / 2 * PANEL_ROWS, true);
    if (2 * n_stored == n_runs)
        unrolled_for (int run = n_runs - 1; run > 0; run--)
            memcpy(out->factors[run], out->factors[run / 2], PANEL_ROWS);
}

static ALWAYS_INLINE void unpack_factors(super_block *out, const uint8_t *packed, int n_sub_blocks,
                                         const block_shape *shape) {
    const size_t n_bytes = (size_t)count_block_runs(shape) * PANEL_ROWS;
    if (n_sub_blocks == 0)
        memset(out->factors, 1, n_bytes);
    else if (shape->has_book)
        unpack_book_factors(out, packed, n_sub_blocks, shape);
    else if (!shape->has_offset)
        memcpy(out->factors, packed, n_bytes);
    else if (shape->run_cols == 16)
        split_nibbles((int8_t *)out->factors, packed, n_bytes, false);
    else
        unpack_six_bit_factors((int8_t *)out->factors, packed);
}

/* ---- Codebooks ---- */

/* The even or the odd bytes of `low`, each under that of `high`. */
static ALWAYS_INLINE uvec pair_bytes(uvec low, uvec high, bool is_odd) {
    return (uvec)(is_odd ? (usvec)low >> 8 | ((usvec)high & 0xFF00) : ((usvec)low & 0xFF) | (usvec)high << 8);
}

static ALWAYS_INLINE void unpack_index_group(uint32_t (*out)[PANEL_ROWS], const uint8_t *lines,
                                             int high_bits) {
#pragma GCC unroll 1
    for (int part = 0; part < STRIP_VECS; part++) {
        unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++) {
            const uvec low = load_codes(lines, quad, part, 8);
            const uvec high = load_codes(lines + 8 * LINE_BYTES, quad, part, high_bits);
            unrolled_for (int col = 0; col < 4; col++)
                store_bytes(out[4 * quad + col] + part * LANES,
                            pair_bytes(low, high, col % 2) >> col / 2 * 16 & 0xFFFF);
        }
    }
}

/* Fills the top nibble so that all eight have even parity. */
static inline uvec complete_signs(uvec stored) {
    const uvec known = stored & 0x0FFFFFFF;
    uvec parity = known ^ known << 16;
    parity ^= parity << 8;
    parity ^= parity << 4;
    return known | (parity & 0xF0000000);
}

static ALWAYS_INLINE void unpack_signs(super_block *out, const uint8_t *lines, sign_kind kind, int part) {
    uvec last = {0};
    unrolled_for (int g = 0; g < SUPER_GROUPS; g++) {
        uvec signs = {0};
        if (kind == SIGNS_PER_WEIGHT) {
            signs = load_line(lines, g, part);
        } else if (kind == SIGNS_EVEN) {
            const uvec stored = g < SUPER_GROUPS - 1 ? load_line(lines, g, part) : last;
            last |= stored >> 28 << 4 * g;
            signs = complete_signs(stored);
        } else if (kind == SIGNS_PER_8) {
            signs = (load_line(lines, 0, part) >> 4 * g & 15) * EVERY_NIBBLE;
        } else if (kind == SIGNS_PER_32) {
            signs = -((uvec)vec_load_i8((const int8_t *)lines + part * LANES) >> g & 1);
        }
        out->signs[g][part] = signs;
    }
}

static void open_book(super_block *out, const uint8_t *lines, const codebook *book) {
    for (int g = 0; g < count_index_groups(book); g++, lines += book->index_bits * LINE_BYTES) {
        uint32_t(*indexes)[PANEL_ROWS] = out->indexes + g * GROUP_COLS;
        switch (book->index_bits - 8) {
        case 0: unpack_index_group(indexes, lines, 0); break;
        case 1: unpack_index_group(indexes, lines, 1); break;
        case 2: unpack_index_group(indexes, lines, 2); break;
        case 3: unpack_index_group(indexes, lines, 3); break;
        default: unpack_index_group(indexes, lines, 5); break;
        }
    }
    for (int part = 0; part < STRIP_VECS; part++) {
        switch (book->signs) {
        case SIGNS_NONE: unpack_signs(out, lines, SIGNS_NONE, part); break;
        case SIGNS_PER_WEIGHT: unpack_signs(out, lines, SIGNS_PER_WEIGHT, part); break;
        case SIGNS_EVEN: unpack_signs(out, lines, SIGNS_EVEN, part); break;
        case SIGNS_PER_8: unpack_signs(out, lines, SIGNS_PER_8, part); break;
        case SIGNS_PER_32: unpack_signs(out, lines, SIGNS_PER_32, part); break;
        }
    }
}

static ALWAYS_INLINE void spell_lines(spelled_group *out, const super_block *block, const codebook *book,
                                      intptr_t g, int entries_per_line) {
    const uint32_t *entries = book->entries;
    unrolled_for (int line = 0; line < 4; line++) {
        unrolled_for (int part = 0; part < STRIP_VECS; part++) {
            uvec codes = block->signs[g][part] << (3 - line) & 8 * EVERY_NIBBLE;
            unrolled_for (int i = 0; i < entries_per_line; i++) {
                const uint32_t *indexes =
                    block->indexes[(4 * g + line) * entries_per_line + i] + part * LANES;
                codes |= gather_words(entries, indexes) << 4 * i;
            }
            out->lines[line][part] = codes;
        }
    }
}

static ALWAYS_INLINE void spell_group(spelled_group *out, const super_block *block, const codebook *book,
                                      intptr_t g) {
    if (book->entry_size == 8)
        spell_lines(out, block, book, g, 1);
    else
        spell_lines(out, block, book, g, 2);
}

/* ---- Blocks ---- */

static ALWAYS_INLINE void open_header(super_block *out, const panel_layout *layout, const uint8_t *block,
                                      int n_sub_blocks, const block_shape *shape) {
    const code_format *format = &layout->type->codes;
    prefetch_next_chunk(block, 2 * SCALES_BYTES + count_block_runs(shape) * PANEL_ROWS, shape);
    unrolled_for (int part = 0; part < STRIP_VECS; part++) {
        out->scales[part] = load_scales(block, 0, part, shape);
        if (shape->has_book)
            out->scales[part] *= 1.0f / (float)(1 << format->scale_shift);
        if (shape->has_offset)
            out->offsets[part] = load_offsets(block, part);
    }
    unpack_factors(out, block + (1 + shape->has_offset) * SCALES_BYTES, n_sub_blocks, shape);
}

static ALWAYS_INLINE void open_block(super_block *out, const panel_layout *layout, const uint8_t *block,
                                     const block_shape *shape) {
    open_header(out, layout, block, count_sub_blocks(&layout->type->codes), shape);
    if (shape->has_book)
        open_book(out, block + layout->header_bytes, layout->type->codes.book);
}

/* The codes of group `g`: in the block, or spelled into `room`. `n_tokens` meet them at once; 0 if they are
 * expanded. */
static ALWAYS_INLINE const uint8_t *find_group(spelled_group *room, const super_block *opened,
                                               const panel_layout *layout, const uint8_t *block, intptr_t g,
                                               int n_tokens, const block_shape *shape) {
    const uint8_t *progress = block + g * (layout->block_bytes / SUPER_GROUPS);
    if (shape->has_book) {
        prefetch_ahead(progress, group_bytes(shape));
        spell_group(room, opened, layout->type->codes.book, g);
        return (const uint8_t *)room;
    }
    const uint8_t *group = block + layout->header_bytes + g * group_bytes(shape);
    if (takes_streams(n_tokens) && shape->bits >= 4) /* narrower codes do not wait for memory */
        prefetch_streams(progress, group_bytes(shape) + LINE_BYTES);
    else if (PREFETCHES_FAR && n_tokens > 0)
        prefetch_for_gemv(progress, group_bytes(shape) + LINE_BYTES);
    else
        prefetch_next_chunk(group, group_bytes(shape), shape);
    return group;
}

#endif
