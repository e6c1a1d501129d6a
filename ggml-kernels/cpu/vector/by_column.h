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
    memset(out->offsets + end, 0, MAX_COLUMNS_AHEAD * sizeof *out->offsets);
}

/* ---- Multiplying ---- */

/* One block of one band, for one token. */
typedef struct band_block {
    float *sums;
    const uint8_t *headers;
    const uint8_t *lines; /* of the strip's first block, from which offsets count */
    const column_list *list;
    const int8_t *input; /* the token's whole row */
    intptr_t index;
} band_block;

/* One digit and part of the chain of each of a band's panels. The parts take turns at fetching the band's
 * lines of a later block, since a burst of requests would stall them. */
static ALWAYS_INLINE void run_band_chains(uvec chains[BAND_PANELS], const band_block *b,
                                          const listed_group *group, const operand_tables *tables, int digit,
                                          intptr_t part, const block_shape *shape) {
    const uint8_t *lines = b->lines + part * sizeof(uvec);
    const uint32_t *offsets = b->list->offsets,
                   *later = offsets + shape->block_cols + part * (4 / STRIP_VECS);
    const int8_t *codes = b->list->codes;
    unrolled_for (int p = 0; p < BAND_PANELS; p++)
        chains[p] = digit == 0 && operand_zero(shape) ? broadcast_word(&group->centre) : (uvec){0};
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
                operands[k] =
                    code_operand(move_bits(quads[(p + k) / 2], (p + k) % 2 * 4, 0, 4), tables, digit, shape);
            extend_chains(chains + p, operands, codes + i, 0);
        }
    }
}

static ALWAYS_INLINE void multiply_band_group(chain_tile out[BAND_PANELS], const band_block *b, intptr_t g,
                                              const operand_tables *tables, const block_shape *shape) {
    const listed_group *group = b->list->groups + b->index * count_groups(shape) + g;
    unrolled_for (int digit = 0; digit < count_digits(shape); digit++)
        unrolled_for (int part = 0; part < STRIP_VECS; part++) {
            uvec chains[BAND_PANELS];
            run_band_chains(chains, b, group, tables, digit, part, shape);
            unrolled_for (int p = 0; p < BAND_PANELS; p++)
                out[p].of[digit][0][part] = chains[p];
        }
}

static ALWAYS_INLINE void multiply_plain_band(const band_block *b, const panel_layout *layout,
                                              const operand_tables *tables, const block_shape *shape) {
    chain_tile chains[BAND_PANELS];
    multiply_band_group(chains, b, 0, tables, shape);
    const plain_input x = ((const plain_input *)b->input)[b->index];
    const intptr_t header_bytes = layout->header_bytes;
    unrolled_for (int p = 0; p < BAND_PANELS; p++) {
        plain_factors factors;
        load_plain_factors(&factors, b->headers + p * header_bytes, 0, shape);
        add_plain_run(b->sums + p * PANEL_ROWS, &chains[p], 0, factors.scales, &factors, &x, shape);
    }
}

static ALWAYS_INLINE void multiply_super_band(const band_block *b, const panel_layout *layout,
                                              const operand_tables *tables, const block_shape *shape) {
    chain_tile chains[SUPER_GROUPS][BAND_PANELS];
#pragma GCC unroll 1
    for (intptr_t g = 0; g < SUPER_GROUPS; g++)
        multiply_band_group(chains[g], b, g, tables, shape);
#pragma GCC unroll 1
    for (intptr_t p = 0; p < BAND_PANELS; p++) {
        super_block opened;
        open_block(&opened, layout, b->headers + p * layout->header_bytes, shape);
        uvec totals[STRIP_VECS] = {0};
        unrolled_for (int g = 0; g < SUPER_GROUPS; g++)
            unrolled_for (int part = 0; part < STRIP_VECS; part++)
                totals[part] +=
                    widen_chain(&chains[g][p], 0, part, as_multiplier(load_factor(&opened, g, part)), shape);
        block_factors factors;
        load_block_factors(&factors, &opened, shape);
        finish_block(b->sums + p * PANEL_ROWS, totals, &factors, (const super_input *)b->input + b->index,
                     shape);
    }
}

/* Tokens take turns at each block, so that columns which they share come from memory once. */
static ALWAYS_INLINE void column_product_of(const column_product *job, const block_shape *shape) {
    const panel_layout *layout = job->layout;
    const operand_tables tables = load_tables(layout, shape);
    const intptr_t header_bytes = BAND_PANELS * layout->header_bytes;
    for (int32_t t = 0; t < job->n_tokens; t++)
        list_columns(&job->lists[t], job, job->inputs[t].blocks, shape);
    for (int32_t b = 0; b < job->n_blocks; b++)
        for (int32_t t = 0; t < job->n_tokens; t++)
            for (intptr_t band = 0; band < job->n_bands; band++) {
                const uint8_t *headers = job->matrix + (size_t)b * job->place.block_bytes +
                                         job->place.headers + band * header_bytes;
                const band_block work = {job->sums + (band * job->n_tokens + t) * SUMS_STRIDE,
                                         headers,
                                         job->matrix + job->place.lines + band * LINE_BYTES,
                                         &job->lists[t],
                                         job->inputs[t].blocks,
                                         b};
                for (intptr_t i = 0; i < header_bytes; i += LINE_BYTES)
                    __builtin_prefetch(headers + job->place.block_bytes + i);
                if (shape->family == PANEL_SUPER)
                    multiply_super_band(&work, layout, &tables, shape);
                else
                    multiply_plain_band(&work, layout, &tables, shape);
            }
}
