/* SUPER panels with a codebook, which VBMI's byte permutes look up 64 indexes at a time, in place of gathers.
 * They give the operands of vector/super.h, and so its bits.
 *
 * The codes of an entry fit in 16 bits, so the book becomes two planes with a byte for each entry:
 *
 *     8 codes of 2 bits    | code 3 | code 2 | code 1 | code 0 |     | code 7 | code 6 | code 5 | code 4 |
 *     4 codes of 3 bits    |     code 1      |     code 0      |     |     code 3      |     code 2      |
 *
 * Each code that is found moves into a byte of its own, above its sign and two others. One more permute turns
 * that byte into the operand. */
#ifndef INFER_CPU_LAYERS_BOOKS_H
#define INFER_CPU_LAYERS_BOOKS_H

#include "cpu/vector/super.h"

enum {
    PAGE_BITS = 7, /* one permute of two vectors looks up a page of entries */
    MAX_PLANE_BITS = 11,
    SIGN_PLACES = 3,    /* below a code, in the 6 bits that a permute of one vector reads */
    GROUPS_AT_ONCE = 2, /* which share each load of a page */
    MAX_INDEX_QUADS = 2 * GROUPS_AT_ONCE
};

/* What a kernel knows of a type at compile time. */
typedef struct book_form {
    shape_id id;
    int index_bits, entry_size, n_sub_blocks;
    sign_kind signs;
} book_form;

/* clang-format off */
static const book_form iq1_s_form   = {SUPER_BOOK_5, 11, 8,  8, SIGNS_PER_32},
                       iq1_m_form   = {SUPER_BOOK_6, 11, 8, 16, SIGNS_PER_8},
                       iq2_xxs_form = {SUPER_BOOK_7,  8, 8,  8, SIGNS_EVEN},
                       iq2_xs_form  = {SUPER_BOOK_7,  9, 8, 16, SIGNS_EVEN},
                       iq2_s_form   = {SUPER_BOOK_7, 10, 8, 16, SIGNS_PER_WEIGHT},
                       iq3_xxs_form = {SUPER_BOOK_6,  8, 4,  8, SIGNS_EVEN},
                       iq3_s_form   = {SUPER_BOOK_5,  9, 4,  8, SIGNS_PER_WEIGHT},
                       tq1_0_form   = {SUPER_BOOK_5, 13, 8,  0, SIGNS_NONE};

/* Calls function(arguments..., form) with a form that the compiler can see. */
#define WITH_BOOK_FORM(type, function, ...)                                                                  \
    switch (type) {                                                                                          \
    case TYPE_IQ1_S:   function(__VA_ARGS__, &iq1_s_form);   break;                                          \
    case TYPE_IQ1_M:   function(__VA_ARGS__, &iq1_m_form);   break;                                          \
    case TYPE_IQ2_XXS: function(__VA_ARGS__, &iq2_xxs_form); break;                                          \
    case TYPE_IQ2_XS:  function(__VA_ARGS__, &iq2_xs_form);  break;                                          \
    case TYPE_IQ2_S:   function(__VA_ARGS__, &iq2_s_form);   break;                                          \
    case TYPE_IQ3_XXS: function(__VA_ARGS__, &iq3_xxs_form); break;                                          \
    case TYPE_IQ3_S:   function(__VA_ARGS__, &iq3_s_form);   break;                                          \
    case TYPE_TQ1_0:   function(__VA_ARGS__, &tq1_0_form);   break;                                          \
    default: break;                                                                                          \
    }
/* clang-format on */

/* ---- Tables ---- */

typedef struct book_tables {
    uvec planes[2][(1 << MAX_PLANE_BITS) / sizeof(uvec)];
    uvec operands[SIGN_PLACES]; /* by the place of the sign that counts */
} book_tables;

/* A dot product shifts four codes to their places. Of a book that is too long, it takes one page. */
static void make_plane(uint8_t *out, const codebook *book, int plane) {
    typedef uint8_t lane_bytes __attribute__((vector_size(LANES)));
    static const int8_t of_eight[4] = {1, 4, 16, 64}, of_four[2][4] = {{1, 16, 0, 0}, {0, 0, 1, 16}};
    const int8_t *places = book->entry_size == 8 ? of_eight : of_four[plane];
    const int32_t n_entries = book->index_bits > MAX_PLANE_BITS ? 1 << PAGE_BITS : book->n_entries;
    const int nibble = book->entry_size == 8 ? plane : 0;
    for (int32_t first = 0; first < n_entries; first += LANES) {
        const uvec codes = move_bits(load_bytes(book->entries + first), 4 * nibble, 0, 3);
        const lane_bytes bytes = __builtin_convertvector(add_dot((uvec){0}, codes, places, 0), lane_bytes);
        memcpy(out + first, &bytes, sizeof bytes);
    }
}

static void make_book_tables(void *room, const panel_layout *layout) {
    book_tables *out = room;
    const codebook *book = layout->type->codes.book;
    for (int plane = 0; plane < 2; plane++)
        make_plane((uint8_t *)out->planes[plane], book, plane);

    const uvec by_code = load_tables(layout, &block_shapes[layout->id]).of_digit[0];
    bvec all_indexes;
    for (int i = 0; i < LINE_BYTES; i++)
        all_indexes[i] = (uint8_t)i;
    const uvec codes = move_bits((uvec)all_indexes, SIGN_PLACES, 0, book->entry_size == 8 ? 2 : 3);
    for (int place = 0; place < SIGN_PLACES; place++)
        out->operands[place] = look_up_bytes(by_code, codes | move_bits((uvec)all_indexes, place, 3, 1));
}

/* ---- Looking up ---- */

/* Four indexes of each row. The permutes read 7 bits of each, and the others choose the page. */
typedef struct index_quad {
    __m512i low_bytes;
    __mmask64 page_bits[MAX_PLANE_BITS - PAGE_BITS];
} index_quad;

typedef struct found_planes {
    uvec of[2][MAX_INDEX_QUADS];
} found_planes;

static ALWAYS_INLINE index_quad load_indexes(const uint8_t *lines, int quad, int index_bits) {
    const int high_bits = index_bits - 8;
    lines += quad / GROUP_QUADS * index_bits * LINE_BYTES;
    quad %= GROUP_QUADS;
    index_quad indexes = {(__m512i)load_line(lines, quad, 0)};
    indexes.page_bits[0] = _mm512_movepi8_mask(indexes.low_bytes);
    unrolled_for (int bit = 0; bit < high_bits; bit++) {
        const plane_place place = place_in_plane(high_bits, bit < (high_bits & 2) ? 2 : 1, quad);
        const __m512i wanted = _mm512_set1_epi8((char)(1 << (place.bit_in_line + bit - place.bit_in_code)));
        indexes.page_bits[1 + bit] =
            _mm512_test_epi8_mask((__m512i)load_line(lines, 8 + place.line, 0), wanted);
    }
    return indexes;
}

/* Every page is looked up, and the results meet in a tournament. Each round is played as soon as it can be,
 * so that only one result waits at each. */
static ALWAYS_INLINE void look_up_plane(uvec *out, const uvec *plane, const index_quad *indexes, int n_quads,
                                        int n_rounds) {
    __m512i waiting[MAX_INDEX_QUADS][MAX_PLANE_BITS - PAGE_BITS + 1];
    unrolled_for (int page = 0; page < 1 << n_rounds; page++) {
        const __m512i low = (__m512i)held(plane[2 * page]), high = (__m512i)held(plane[2 * page + 1]);
        const int n_played = __builtin_ctz(~(unsigned)page);
        unrolled_for (int q = 0; q < n_quads; q++) {
            __m512i found = _mm512_permutex2var_epi8(low, indexes[q].low_bytes, high);
            unrolled_for (int round = 0; round < n_played; round++)
                found = _mm512_mask_blend_epi8(indexes[q].page_bits[round], waiting[q][round], found);
            waiting[q][n_played] = found;
        }
    }
    unrolled_for (int q = 0; q < n_quads; q++)
        out[q] = (uvec)waiting[q][n_rounds];
}

static ALWAYS_INLINE void look_up_entries(found_planes *out, const book_tables *tables, const uint8_t *lines,
                                          int first_quad, int n_quads, int index_bits) {
    index_quad indexes[MAX_INDEX_QUADS];
    unrolled_for (int q = 0; q < n_quads; q++)
        indexes[q] = load_indexes(lines, first_quad + q, index_bits);
    if (index_bits > 8)
        disturb(tables); /* or the compiler copies the planes to the stack, in the hope of holding them */
    unrolled_for (int plane = 0; plane < 2; plane++)
        look_up_plane(out->of[plane], tables->planes[plane], indexes, n_quads, index_bits - PAGE_BITS);
}

/* TQ1_0's book is too long for planes. But an index is its codes as a number in base 3, so its remainder and
 * its quotient by 81 each find four of them in the first page. */
static ALWAYS_INLINE void look_up_trits(found_planes *out, const book_tables *tables, const uint8_t *lines,
                                        int first_quad, int n_quads, int index_bits) {
    const __m512i reciprocal = _mm512_set1_epi16((1 << 20) / 81 + 1); /* exact for all 3^8 indexes */
    unrolled_for (int q = 0; q < n_quads; q++) {
        const uvec low = load_codes(lines, first_quad + q, 0, 8),
                   high = load_codes(lines + 8 * LINE_BYTES, first_quad + q, 0, index_bits - 8);
        usvec halves[2] = {0};
        unrolled_for (int is_odd = 0; is_odd < 2; is_odd++) {
            const usvec indexes = (usvec)pair_bytes(low, high, is_odd);
            const usvec quotients = (usvec)_mm512_mulhi_epi16((__m512i)indexes, reciprocal) >> 4;
            halves[0] |= (indexes - quotients * 81) << 8 * is_odd;
            halves[1] |= quotients << 8 * is_odd;
        }
        unrolled_for (int i = 0; i < 2; i++)
            out->of[i][q] = (uvec)_mm512_permutex2var_epi8((__m512i)tables->planes[0][0], (__m512i)halves[i],
                                                           (__m512i)tables->planes[0][1]);
    }
}

/* Four codes of each lane, from `first_bit` on, go to bit SIGN_PLACES of its bytes. Their neighbours come
 * along. */
static ALWAYS_INLINE uvec spread_codes(uvec codes, int first_bit, int code_bits) {
    uint64_t places = 0;
    unrolled_for (int i = 0; i < 8; i++)
        places |= (uint64_t)((i / 4 * 32 + first_bit + i % 4 * code_bits - SIGN_PLACES) & 63) << 8 * i;
    return (uvec)_mm512_multishift_epi64_epi8(_mm512_set1_epi64((int64_t)places), (__m512i)codes);
}

/* `first` and `second` are what the two planes gave for the group's indexes. */
static ALWAYS_INLINE uvec find_quad_codes(const uvec *first, const uvec *second, int quad, int entry_size) {
    if (entry_size == 8)
        return spread_codes(quad % 2 ? *second : *first, quad / 2 * 8, 2);
    const uvec entries = pair_bytes(first[quad / 4], second[quad / 4], quad % 2);
    return spread_codes(entries, quad % 4 / 2 * 16, 4);
}

static ALWAYS_INLINE uvec look_up_operands(const book_tables *tables, uvec codes, uvec signs, int quad) {
    const int sign_bit = quad % 2 * 4 + quad / 2, place = sign_bit % SIGN_PLACES;
    const uvec sign_bits = held((uvec){0} + ((1u << SIGN_PLACES) - 1) * EVERY_BYTE);
    const uvec indexes = codes ^ ((codes ^ signs >> (sign_bit - place)) & sign_bits);
    return (uvec)_mm512_permutexvar_epi8((__m512i)indexes, (__m512i)tables->operands[place]);
}

/* GROUPS_AT_ONCE of a block, from `g` on. */
static ALWAYS_INLINE void look_up_groups(expanded_group *out, const panel_layout *layout,
                                         const uint8_t *block, const super_block *opened, int g,
                                         const book_form *form) {
    const book_tables *tables = layout->tables;
    const int group_quads = GROUP_QUADS / form->entry_size, n_quads = GROUPS_AT_ONCE * group_quads;
    /* An eighth of the largest block with such entries. */
    const int most_group_bytes = form->entry_size == 8 ? 3 * LINE_BYTES : 7 * LINE_BYTES / 2;
    prefetch_for_gemv(block + g * most_group_bytes, GROUPS_AT_ONCE * most_group_bytes);
    const uint8_t *lines = block + layout->header_bytes;
    found_planes found;
    if (form->index_bits > MAX_PLANE_BITS)
        look_up_trits(&found, tables, lines, g * group_quads, n_quads, form->index_bits);
    else
        look_up_entries(&found, tables, lines, g * group_quads, n_quads, form->index_bits);
    unrolled_for (int i = 0; i < GROUPS_AT_ONCE; i++)
        unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++) {
            const uvec codes = find_quad_codes(found.of[0] + i * group_quads, found.of[1] + i * group_quads,
                                               quad, form->entry_size);
            out[i].quads[quad][0] = look_up_operands(tables, codes, opened->signs[g + i][0], quad);
        }
}

static ALWAYS_INLINE void open_all_but_indexes(super_block *out, const panel_layout *layout,
                                               const uint8_t *block, const book_form *form) {
    const int index_bytes = SUPER_GROUPS / form->entry_size * form->index_bits * LINE_BYTES;
    open_header(out, layout, block, form->n_sub_blocks, &block_shapes[form->id]);
    unpack_signs(out, block + layout->header_bytes + index_bytes, form->signs, 0);
}

/* ---- A few tokens ---- */

static ALWAYS_INLINE void book_thin_tile(float *sums, const panel_layout *layout, const uint8_t *block,
                                         const input_row *inputs, int32_t first_block, int32_t n_blocks,
                                         int n_tokens, const book_form *form) {
    const block_shape *shape = &block_shapes[form->id];
    for (int32_t b = first_block; b < first_block + n_blocks; b++, block += layout->block_bytes) {
        const int8_t *rows[MAX_GEMV_TOKENS];
        find_rows(rows, inputs, (size_t)b * sizeof(super_input), n_tokens);
        super_block opened;
        open_all_but_indexes(&opened, layout, block, form);
        uvec totals[MAX_GEMV_TOKENS][STRIP_VECS] = {0};
        unrolled_for (int first = 0; first < SUPER_GROUPS; first += GROUPS_AT_ONCE) {
            expanded_group operands[GROUPS_AT_ONCE];
            look_up_groups(operands, layout, block, &opened, first, form);
            unrolled_for (int i = 0; i < GROUPS_AT_ONCE; i++) {
                run_multipliers multipliers[2];
                load_multipliers(multipliers, &opened, first + i, shape);
                multiply_super_group(totals, expanded_source(operands + i, 1), (const uvec *)multipliers,
                                     rows, first + i, n_tokens, shape);
                unrolled_for (int t = 0; t < n_tokens; t++)
                    pinned(totals[t][0]);
            }
        }
        finish_thin_block(sums, totals, &opened, rows, n_tokens, shape);
    }
}

static ALWAYS_INLINE void book_gemv(float *sums, const panel_layout *layout, const void *blocks,
                                    const input_row *inputs, int32_t n_tokens, int32_t first_block,
                                    int32_t n_blocks, const book_form *form) {
    FOR_EACH_THIN_TILE(
        t, size, n_tokens, MAX_GEMV_TOKENS,
        book_thin_tile(sums + t * SUMS_STRIDE, layout, blocks, inputs + t, first_block, n_blocks, size, form))
}

static void gemv_book_q8(float *sums, const panel_layout *layout, const void *blocks, const input_row *inputs,
                         int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    WITH_BOOK_FORM(layout->type->type, book_gemv, sums, layout, blocks, inputs, n_tokens, first_block,
                   n_blocks)
}

/* ---- Many tokens ---- */

static ALWAYS_INLINE void book_expand(expanded_super *out, const panel_layout *layout, const uint8_t *block,
                                      int32_t n_blocks, const book_form *form) {
    const block_shape *shape = &block_shapes[form->id];
    for (; n_blocks > 0; n_blocks--, block += layout->block_bytes, out++) {
        super_block opened;
        open_all_but_indexes(&opened, layout, block, form);
        unrolled_for (int first = 0; first < SUPER_GROUPS; first += GROUPS_AT_ONCE)
            look_up_groups(out->digits + first, layout, block, &opened, first, form);
        for (int g = 0; g < SUPER_GROUPS; g++)
            load_multipliers(out->multipliers + g * count_runs(shape), &opened, g, shape);
        load_block_factors(&out->factors, &opened, shape);
    }
}

static void expand_book_q8(void *expanded, const panel_layout *layout, const uint8_t *blocks,
                           int32_t n_blocks) {
    WITH_BOOK_FORM(layout->type->type, book_expand, expanded, layout, blocks, n_blocks)
}

/* Once expanded, books differ only in the length of their runs. */
static ALWAYS_INLINE void book_gemm(float *sums, const panel_layout *layout, const void *expanded,
                                    const input_row *inputs, int32_t n_tokens, int32_t first_block,
                                    int32_t n_blocks, int n_panels) {
    if (layout->id == SUPER_BOOK_5)
        super_gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, n_panels,
                   &block_shapes[SUPER_BOOK_5]);
    else
        super_gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, n_panels,
                   &block_shapes[SUPER_BOOK_6]);
}

static void gemm_book_q8(float *sums, const panel_layout *layout, const void *expanded,
                         const input_row *inputs, int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    book_gemm(sums, layout, expanded, inputs, n_tokens, first_block, n_blocks, 1);
}

static void paired_gemm_book_q8(float *sums, const panel_layout *layout, const void *expanded,
                                const input_row *inputs, int32_t n_tokens, int32_t first_block,
                                int32_t n_blocks) {
    book_gemm(sums, layout, expanded, inputs, n_tokens, first_block, n_blocks, 2);
}

static const matmul_kernel book_q8 = {.name = "book_q8_" LAYER_NAME,
                                      .arithmetic = ARITHMETIC_INTEGER,
                                      .input_cols = SUPER_COLS,
                                      .input_bytes = sizeof(super_input),
                                      .chunk_cols = INTEGER_CHUNK_COLS,
                                      .prepare = prepare_super,
                                      .gemv = gemv_book_q8,
                                      .is_thin_for_all = true,
                                      .expand = expand_book_q8,
                                      .gemm = gemm_book_q8,
                                      .paired_gemm = paired_gemm_book_q8,
                                      .table_bytes = sizeof(book_tables),
                                      .make_tables = make_book_tables};

#endif
