/* A matrix that is packed by column (cpu/by_column.h), times 8-bit activations of which many are zero.
 *
 * A group's other columns are taken four at a time, as if they were neighbours. The chains that they make are
 * exact, so they end as those of the whole group would, and the panels' own arithmetic takes them from there.
 */
#include "cpu/by_column.h"
#include "cpu/vector/plain.h"
#include "cpu/vector/super.h"

enum {
    OFFSET_UNIT = 8 /* bytes, which an address can scale by for free */
};

/* ---- Listing the columns ---- */

static ALWAYS_INLINE int32_t list_group(const column_list *out, int32_t first, const int8_t *codes,
                                        uint32_t offset, uint32_t step) {
    int8_t *listed_codes = out->codes;
    uint32_t *offsets = out->offsets;
    intptr_t end = first;
    unrolled_for (int i = 0; i < GROUP_COLS; i++, offset += step) {
        const int8_t code = codes[i];
        listed_codes[end] = code;
        offsets[end] = offset;
        end += code != 0;
    }
    memset(listed_codes + end, 0, GROUP_COLS);
    unrolled_for (int i = 0; i < 3; i++)
        offsets[end + i] = offsets[end - (end > first)];
    return (int32_t)align_up((size_t)end, 4);
}

static ALWAYS_INLINE void list_columns(const column_list *out, const column_product *job, const int8_t *input,
                                       const block_shape *shape) {
    const size_t input_bytes = shape->family == PANEL_SUPER ? sizeof(super_input) : sizeof(plain_input);
    const uint32_t step = (uint32_t)(job->place.column_bytes / OFFSET_UNIT);
    listed_group *group = out->groups;
    int32_t end = 0;
    for (size_t b = 0; b < (size_t)job->n_blocks; b++, input += input_bytes)
        for (uint32_t col = 0; col < (uint32_t)shape->block_cols; col += GROUP_COLS, group++) {
            group->first = end;
            end = list_group(out, end, input + col,
                             (uint32_t)(b * job->place.block_bytes / OFFSET_UNIT) + col * step, step);
            group->centre = centre_of(sum_quads(out->codes + group->first, GROUP_QUADS), shape);
        }
    group->first = end;
    memset(out->offsets + end, 0, COLUMNS_AHEAD * sizeof *out->offsets);
}

/* ---- Multiplying ---- */

/* One part of the chains of a band's panels. */
typedef struct band_chains {
    uvec of[MAX_DIGITS][BAND_PANELS];
} band_chains;

/* The parts take turns at fetching the band's lines of later columns, since a burst of requests would stall.
 */
static ALWAYS_INLINE void run_band_chains(band_chains *chains, const column_product *job,
                                          const column_list *list, intptr_t g, intptr_t band, int part,
                                          const operand_tables *tables, const block_shape *shape) {
    const uint8_t *lines = job->matrix + job->place.lines + band * LINE_BYTES + part * sizeof(uvec);
    const uint32_t *offsets = list->offsets, *later = offsets + COLUMNS_AHEAD + part * (4 / STRIP_VECS);
    const int8_t *codes = list->codes;
    const listed_group *group = list->groups + g;
    unrolled_for (int digit = 0; digit < count_digits(shape); digit++) {
        unrolled_for (int p = 0; p < BAND_PANELS; p++)
            chains->of[digit][p] =
                digit == 0 && operand_zero(shape) ? broadcast_word(&group->centre) : (uvec){0};
        for (intptr_t i = group->first, end = group[1].first; i < end; i += 4) {
            uvec quads[4];
            unrolled_for (int c = 0; c < 4; c++)
                quads[c] = load_bytes(lines + (size_t)offsets[i + c] * OFFSET_UNIT);
            unrolled_for (int c = 0; c < 4 / STRIP_VECS; c++)
                if (digit == 0)
                    __builtin_prefetch(lines + (size_t)later[i + c] * OFFSET_UNIT);
            weave_twice(quads, 1);
            unrolled_for (int p = 0; p < BAND_PANELS; p += STRIP_VECS) {
                uvec operands[STRIP_VECS];
                unrolled_for (int k = 0; k < STRIP_VECS; k++)
                    operands[k] = code_operand(move_bits(quads[(p + k) / 2], (p + k) % 2 * 4, 0, 4), tables,
                                               digit, shape);
                extend_chains(chains->of[digit] + p, operands, codes + i, 0);
            }
        }
    }
}

/* As the first token's, for the panels' own arithmetic. */
static ALWAYS_INLINE void take_chain(chain_tile *out, const band_chains *chains, int panel, int part,
                                     const block_shape *shape) {
    unrolled_for (int digit = 0; digit < count_digits(shape); digit++)
        out->of[digit][0][part] = chains->of[digit][panel];
}

/* Also fetches those of the next block. */
static ALWAYS_INLINE const uint8_t *find_headers(const column_product *job, intptr_t b, intptr_t band) {
    const intptr_t n_bytes = BAND_PANELS * job->layout->header_bytes;
    const uint8_t *headers =
        job->matrix + job->place.headers + (size_t)b * job->place.block_bytes + band * n_bytes;
    for (intptr_t i = 0; i < n_bytes; i += LINE_BYTES)
        __builtin_prefetch(headers + job->place.block_bytes + i);
    return headers;
}

static inline float *find_sums(const column_product *job, intptr_t token, intptr_t band) {
    return job->sums + (band * job->n_tokens + token) * SUMS_STRIDE;
}

static ALWAYS_INLINE void multiply_plain_columns(const column_product *job, intptr_t token, intptr_t b,
                                                 const operand_tables *tables, const block_shape *shape) {
    const plain_input x = ((const plain_input *)job->inputs[token].blocks)[b];
    const intptr_t header_bytes = job->layout->header_bytes;
    for (intptr_t band = 0; band < job->n_bands; band++) {
        const uint8_t *headers = find_headers(job, b, band);
        vec *sums = (vec *)find_sums(job, token, band);
        unrolled_for (int part = 0; part < STRIP_VECS; part++) {
            band_chains chains;
            run_band_chains(&chains, job, &job->lists[token], b, band, part, tables, shape);
            unrolled_for (int p = 0; p < BAND_PANELS; p++) {
                plain_factors w;
                load_plain_factors(&w, headers + p * header_bytes, 0, shape);
                chain_tile chain;
                take_chain(&chain, &chains, p, part, shape);
                vec *sum = sums + p * STRIP_VECS + part;
                *sum = add_plain_run(*sum, &chain, 0, part, w.scales[part], &w, &x, shape);
            }
        }
    }
}

/* A panel's SUPER block, while the groups of a whole strip go by. */
typedef struct running_block {
    uvec totals[STRIP_VECS];
    int8_t sub_scales[SUPER_GROUPS][PANEL_ROWS];
    block_factors factors;
} running_block;

_Static_assert(sizeof(running_block[STRIP_BANDS][BAND_PANELS]) <= COLUMN_ROOM_BYTES, "a strip's must fit");

static ALWAYS_INLINE void multiply_super_columns(const column_product *job, intptr_t token, intptr_t b,
                                                 const operand_tables *tables, const block_shape *shape) {
    running_block(*running)[BAND_PANELS] = job->room;
    for (intptr_t band = 0; band < job->n_bands; band++) {
        const uint8_t *headers = find_headers(job, b, band);
#pragma GCC unroll 1
        for (intptr_t p = 0; p < BAND_PANELS; p++) {
            super_block opened;
            open_block(&opened, job->layout, headers + p * job->layout->header_bytes, shape);
            load_block_factors(&running[band][p].factors, &opened, shape);
            memset(running[band][p].totals, 0, sizeof running[band][p].totals);
            memcpy(running[band][p].sub_scales, opened.factors, sizeof running[band][p].sub_scales);
        }
    }
#pragma GCC unroll 1
    for (intptr_t g = 0; g < SUPER_GROUPS; g++)
        for (intptr_t band = 0; band < job->n_bands; band++)
            unrolled_for (int part = 0; part < STRIP_VECS; part++) {
                band_chains chains;
                run_band_chains(&chains, job, &job->lists[token], b * SUPER_GROUPS + g, band, part, tables,
                                shape);
                unrolled_for (int p = 0; p < BAND_PANELS; p++) {
                    running_block *block = &running[band][p];
                    const uvec multiplier = as_multiplier(vec_load_i8(block->sub_scales[g] + part * LANES));
                    chain_tile chain;
                    take_chain(&chain, &chains, p, part, shape);
                    block->totals[part] += widen_chain(&chain, 0, part, multiplier, shape);
                }
            }
    for (intptr_t band = 0; band < job->n_bands; band++)
#pragma GCC unroll 1
        for (intptr_t p = 0; p < BAND_PANELS; p++)
            finish_block(find_sums(job, token, band) + p * PANEL_ROWS, running[band][p].totals,
                         &running[band][p].factors, (const super_input *)job->inputs[token].blocks + b,
                         shape);
}

/* Tokens take turns at each block, so that columns which they share come from memory once. */
static ALWAYS_INLINE void column_product_of(const column_product *job, const block_shape *shape) {
    const operand_tables tables = load_tables(job->layout, shape);
    for (int32_t t = 0; t < job->n_tokens; t++)
        list_columns(&job->lists[t], job, job->inputs[t].blocks, shape);
    for (int32_t b = 0; b < job->n_blocks; b++)
        for (int32_t t = 0; t < job->n_tokens; t++)
            if (shape->family == PANEL_SUPER)
                multiply_super_columns(job, t, b, &tables, shape);
            else
                multiply_plain_columns(job, t, b, &tables, shape);
}
