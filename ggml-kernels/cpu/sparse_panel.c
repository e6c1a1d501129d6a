#include "cpu/sparse_panel.h"

#include "backend.h"
#include "formats/sparse.h"

_Static_assert((int)SPARSE_TILE_ROWS == PANEL_ROWS && (int)SPARSE_GROUP_COLS == GROUP_COLS,
               "a tile is a block of a panel");

enum {
    LISTED_AT_ONCE = 8
};

/* ---- Tables. Multiplying by a word of ones gives each of its fields the sum of those up to it. ---- */

#define BYTE_ONES         0x0101010101010101u
#define HALF_ONES         0x0001000100010001u
#define BITS_AS_BYTES(m)  ((((m)*BYTE_ONES & 0x8040201008040201u) + 0x7F * BYTE_ONES) >> 7 & BYTE_ONES)
#define BITS_AS_HALVES(m) (((m)&15) * 0x0000200040008001u & HALF_ONES)
#define N_SET(m)          (BITS_AS_BYTES(m) * BYTE_ONES >> 56)
#define BYTES_FROM(at, m) (((BITS_AS_BYTES(m) << 8) + (at)) * BYTE_ONES | (BITS_AS_BYTES(m) ^ BYTE_ONES) << 7)
#define HALVES_FROM(at, m)                                                                                   \
    ((((BITS_AS_HALVES(m) << 16) + (at)) * 0x0202 + 0x0100) * HALF_ONES |                                    \
     (BITS_AS_HALVES(m) ^ HALF_ONES) * 0x8080)

#define LOW_BYTES(m)  BYTES_FROM(8 - N_SET(m), m)
#define HIGH_BYTES(m) BYTES_FROM(8, m)
#define HALVES(m)                                                                                            \
    { HALVES_FROM(0, m), HALVES_FROM(N_SET((m)&15), (m) >> 4) }

#define FOR_4(entry, m)  entry(m), entry((m) + 1), entry((m) + 2), entry((m) + 3)
#define FOR_16(entry, m) FOR_4(entry, m), FOR_4(entry, (m) + 4), FOR_4(entry, (m) + 8), FOR_4(entry, (m) + 12)
#define FOR_64(entry, m)                                                                                     \
    FOR_16(entry, m), FOR_16(entry, (m) + 16), FOR_16(entry, (m) + 32), FOR_16(entry, (m) + 48)
#define FOR_256(entry) FOR_64(entry, 0ull), FOR_64(entry, 64ull), FOR_64(entry, 128ull), FOR_64(entry, 192ull)

const spread_tables infer_spread_tables = {
    {FOR_256(LOW_BYTES)}, {FOR_256(HIGH_BYTES)}, {FOR_256(HALVES)}, {FOR_256(N_SET)}};

/* ---- Sizes ---- */

static size_t sparse_panel_bytes(const panel_layout *layout, const tensor_rows *rows) {
    const sparse_format *format = &rows->type->sparse;
    const size_t room = sparse_room(format, (size_t)rows->n_cols),
                 n_groups = (size_t)rows->n_cols / GROUP_COLS;
    if (format->kind == SPARSE_BLOCKS)
        return sparse_head_bytes(room) + room * (size_t)layout->block_bytes;
    return align_up(sparse_head_bytes(n_groups) + n_groups * (size_t)(layout->header_bytes + LINE_BYTES + 1) +
                        PANEL_ROWS * room * format->unit_bytes + WINDOW_BYTES,
                    LINE_BYTES / 2);
}

size_t infer_sparse_panel_offset(const panel_layout *layout, const tensor_rows *rows, int32_t matrix,
                                 int32_t panel) {
    const size_t index = (size_t)matrix * (size_t)count_panels(rows->n_rows) + (size_t)panel;
    return index * sparse_panel_bytes(layout, rows);
}

/* ---- Packing ---- */

typedef struct sparse_source {
    const sparse_format *format;
    sparse_reader rows[PANEL_ROWS];
    int32_t n_rows, n_groups;
} sparse_source;

/* The kept blocks of some rows, side by side, are a narrower matrix of the twin. */
static void pack_list(listed_panel *out, const panel_layout *layout, const sparse_source *source) {
    sparse_reader first_row = source->rows[0];
    out->n_blocks = 0;
    for (int32_t g = 0; g < source->n_groups; g++)
        if (infer_sparse_take(&first_row).kept)
            out->places[out->n_blocks++] = g;

    for (int32_t first = 0; first < out->n_blocks; first += LISTED_AT_ONCE) {
        uint8_t blocks[PANEL_ROWS * LISTED_AT_ONCE * MAX_SPARSE_GROUP_BYTES];
        const int32_t n_blocks = min_i32(LISTED_AT_ONCE, out->n_blocks - first);
        const size_t size = (size_t)layout->type->block_bytes, row_bytes = (size_t)n_blocks * size;
        for (size_t r = 0; r < (size_t)source->n_rows; r++)
            memcpy(blocks + r * row_bytes, source->rows[r].units + (size_t)first * size, row_bytes);
        const tensor_rows kept = {layout->type, blocks, n_blocks * GROUP_COLS, source->n_rows, 1, 1, 1};
        infer_panel_pack((uint8_t *)listed_block(out, layout, first), layout, &kept, 0, 0, 0, n_blocks);
    }
}

/* Zero bytes in the file are codes of 0, except in Q8_0, whose levels are signed there. */
void infer_sparse_panel_blank(uint8_t *block, const panel_layout *layout) {
    memset(block, layout->id == PLAIN_8 ? 0x80 : 0, (size_t)layout->block_bytes);
    memset(block, 0, SCALES_BYTES);
}

static bool fits_pairs(const sparse_source *source) {
    if (source->format->twin != TYPE_Q8_0 || source->format->capacity < FULL_CAPACITY / 2)
        return false;
    for (int32_t r = 0; r < source->n_rows; r++)
        for (int32_t g = 0; g < source->n_groups; g++) {
            uint32_t a;
            memcpy(&a, source->rows[r].mask + g * sizeof a, sizeof a);
            const uint32_t b = a >> 1, c = a >> 2, d = a >> 3;
            if (((a & b & (c | d)) | (c & d & (a | b))) & EVERY_NIBBLE) /* three of a quad's four */
                return false;
        }
    return true;
}

/* These two start at a group's second field, and return its end. */

static uint8_t *write_pairs(uint8_t *columns, const sparse_group groups[PANEL_ROWS]) {
    uint8_t *levels = columns + LINE_BYTES;
    memset(columns, 0, (1 + PAIRED_LINES) * LINE_BYTES);
    for (int r = 0; r < PANEL_ROWS; r++) {
        const uint8_t *next = groups[r].units;
        int last_quad = -1;
        for (uint32_t left = groups[r].kept; left; left &= left - 1) {
            const int col = __builtin_ctz(left), quad = col / 4, line = quad / 2;
            const int byte = 4 * r + quad % 2 * 2 + (quad == last_quad);
            columns[byte] |= (uint8_t)(col % 4 << 2 * line);
            levels[line * LINE_BYTES + byte] = *next++;
            last_quad = quad;
        }
    }
    return levels + PAIRED_LINES * LINE_BYTES;
}

/* In the twin's block, rows take turns with `turn` values of `size` bytes. Whole turns are copied and then
 * overwritten in part, which spares a branch that no one could predict. */
static ALWAYS_INLINE uint8_t *write_values(uint8_t *mask, const sparse_group groups[PANEL_ROWS], int turn,
                                           size_t size) {
    uint8_t values[PANEL_ROWS][MAX_SPARSE_GROUP_BYTES + sizeof(uint32_t)] = {0}, *out = mask + LINE_BYTES;
    size_t n_taken[PANEL_ROWS] = {0};
    for (int r = 0; r < PANEL_ROWS; r++)
        if (groups[r].kept)
            memcpy(values[r], groups[r].units, (size_t)__builtin_popcount(groups[r].kept) * size);
    for (int col = 0; col < GROUP_COLS; col += turn, mask += turn * PANEL_ROWS / 8) {
        uint64_t bits = 0;
        unrolled_for (int r = 0; r < PANEL_ROWS; r++) {
            const uint32_t kept = groups[r].kept >> col & ((1u << turn) - 1);
            const size_t n_bytes = infer_spread_tables.n_set[kept] * size;
            memcpy(out, values[r] + n_taken[r], turn * size);
            out += n_bytes;
            n_taken[r] += n_bytes;
            bits |= (uint64_t)kept << r * turn;
        }
        memcpy(mask, &bits, (size_t)turn * PANEL_ROWS / 8);
    }
    return out;
}

static void pack_bitmask(bitmask_panel *panel, const panel_layout *layout, sparse_source *source) {
    panel->is_paired = fits_pairs(source);
    uint8_t *out = (uint8_t *)panel + sparse_head_bytes((size_t)source->n_groups);
    for (int32_t g = 0; g < source->n_groups; g++) {
        panel->starts[g] = (uint32_t)(out - (uint8_t *)panel);
        sparse_group groups[PANEL_ROWS] = {0};
        for (int32_t r = 0; r < source->n_rows; r++)
            groups[r] = infer_sparse_take(&source->rows[r]);
        for (int32_t r = 0; layout->id == PLAIN_8 && r < PANEL_ROWS; r++, out += sizeof groups[r].scale)
            memcpy(out, &groups[r].scale, sizeof groups[r].scale);
        switch (layout->id) {
        case FLOAT_16: out = write_values(out, groups, 1, sizeof(uint16_t)); break;
        case FLOAT_B16: out = write_values(out, groups, 2, sizeof(uint16_t)); break;
        default: out = panel->is_paired ? write_pairs(out, groups) : write_values(out, groups, 4, 1); break;
        }
        if ((uintptr_t)out % 2) /* the next scales must be aligned */
            *out++ = 0;
    }
    memset(out, 0, WINDOW_BYTES);
}

void infer_sparse_panel_pack(void *packed, const panel_layout *layout, const tensor_rows *rows,
                             int32_t matrix, int32_t panel) {
    sparse_source source = {.format = &rows->type->sparse,
                            .n_rows = min_i32(PANEL_ROWS, rows->n_rows - panel * PANEL_ROWS),
                            .n_groups = rows->n_cols / GROUP_COLS};
    const size_t first_row = (size_t)matrix * (size_t)rows->n_rows + (size_t)panel * PANEL_ROWS;
    for (int32_t r = 0; r < source.n_rows; r++)
        source.rows[r] =
            infer_sparse_open(rows->type, tensor_row(rows, first_row + (size_t)r), (size_t)rows->n_cols, 0);
    void *out = (uint8_t *)packed + infer_sparse_panel_offset(layout, rows, matrix, panel);
    if (source.format->kind == SPARSE_BLOCKS)
        pack_list(out, layout, &source);
    else
        pack_bitmask(out, layout, &source);
}
