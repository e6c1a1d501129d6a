#include "formats/sparse.h"

static size_t group_units(const sparse_format *format) {
    return format->kind == SPARSE_BITMASK ? SPARSE_GROUP_COLS : 1;
}

/* ---- Writing ---- */

/* Rows of the twin that share a mask. */
typedef struct tile {
    const type_info *twin;
    const uint8_t *rows;
    size_t n_rows, row_bytes;
} tile;

static tile tile_at(const type_info *type, const void *rows, size_t row, size_t n_rows, size_t n_cols) {
    const type_info *twin = type_dense(type);
    const size_t height = type->sparse.kind == SPARSE_BLOCKS ? SPARSE_TILE_ROWS : 1;
    const size_t row_bytes = type_row_bytes(twin, n_cols);
    return (tile){twin, (const uint8_t *)rows + row * row_bytes,
                  n_rows - row < height ? n_rows - row : height, row_bytes};
}

/* A bit for each unit of the group. */
static uint32_t find_kept(const type_info *type, const tile *t, size_t group) {
    uint32_t kept = 0;
    for (size_t r = 0; r < t->n_rows && !kept; r++) {
        float weights[SPARSE_GROUP_COLS];
        infer_decode_row(weights, t->twin, t->rows + r * t->row_bytes + group * (size_t)type->block_bytes,
                         SPARSE_GROUP_COLS);
        for (int i = 0; i < SPARSE_GROUP_COLS; i++)
            kept |= (uint32_t)(weights[i] != 0) << i;
    }
    return type->sparse.kind == SPARSE_BITMASK ? kept : kept != 0;
}

static bool compact_tile(uint8_t *out, const type_info *type, const tile *t, size_t n_cols) {
    const sparse_format *format = &type->sparse;
    const size_t row_bytes = type_row_bytes(type, n_cols), room = sparse_room(format, n_cols);
    const size_t scales_at = sparse_mask_bytes(format, n_cols), units_at = sparse_room_offset(format, n_cols);
    memset(out, 0, t->n_rows * row_bytes);
    for (size_t group = 0, n_before = 0; group < n_cols / SPARSE_GROUP_COLS; group++) {
        const uint32_t kept = find_kept(type, t, group);
        const size_t n_kept = (size_t)__builtin_popcount(kept);
        if (n_kept > room - n_before)
            return false;
        for (size_t r = 0; r < t->n_rows; r++) {
            const uint8_t *source = t->rows + r * t->row_bytes + group * (size_t)type->block_bytes;
            uint8_t *row = out + r * row_bytes, *next = row + units_at + n_before * format->unit_bytes;
            memcpy(row + scales_at + group * format->scale_bytes, source, format->scale_bytes);
            for (uint32_t left = kept; left; left &= left - 1, next += format->unit_bytes) {
                const size_t i = (size_t)__builtin_ctz(left), unit = group * group_units(format) + i;
                row[unit / 8] |= (uint8_t)(1 << unit % 8);
                memcpy(next, source + format->scale_bytes + i * format->unit_bytes, format->unit_bytes);
            }
        }
        n_before += n_kept;
    }
    return true;
}

bool infer_sparse_compact(void *out, const type_info *type, const void *rows, size_t n_rows, size_t n_cols) {
    for (size_t row = 0; row < n_rows;) {
        const tile t = tile_at(type, rows, row, n_rows, n_cols);
        if (!compact_tile((uint8_t *)out + row * type_row_bytes(type, n_cols), type, &t, n_cols))
            return false;
        row += t.n_rows;
    }
    return true;
}

/* ---- Reading ---- */

static size_t count_set_bits(const uint8_t *mask, size_t n_bits) {
    size_t n_set = 0;
    for (size_t bit = 0; bit < n_bits; bit += 32) {
        uint32_t word;
        memcpy(&word, mask + bit / 8, sizeof word);
        n_set += (size_t)__builtin_popcount(n_bits - bit < 32 ? word & ((1u << (n_bits - bit)) - 1) : word);
    }
    return n_set;
}

sparse_reader infer_sparse_open(const type_info *type, const void *row, size_t n_cols, size_t first_group) {
    const sparse_format *format = &type->sparse;
    const uint8_t *mask = row;
    const size_t first_unit = first_group * group_units(format), room = sparse_room(format, n_cols);
    const size_t n_set = count_set_bits(mask, first_unit), n_skipped = n_set < room ? n_set : room;
    return (sparse_reader){
        .type = type,
        .mask = mask,
        .scales = mask + sparse_mask_bytes(format, n_cols) + first_group * format->scale_bytes,
        .units = mask + sparse_room_offset(format, n_cols) + n_skipped * format->unit_bytes,
        .next_unit = first_unit,
        .room_left = room - n_skipped};
}

sparse_group infer_sparse_take(sparse_reader *reader) {
    const sparse_format *format = &reader->type->sparse;
    sparse_group group = {.units = reader->units};
    if (format->kind == SPARSE_BLOCKS)
        group.kept = sparse_mask_has(reader->mask, reader->next_unit);
    else
        memcpy(&group.kept, reader->mask + reader->next_unit / 8, sizeof group.kept);
    if (format->scale_bytes)
        memcpy(&group.scale, reader->scales, sizeof group.scale);

    size_t n_kept = (size_t)__builtin_popcount(group.kept);
    for (; n_kept > reader->room_left; n_kept--)
        group.kept ^= 0x80000000u >> __builtin_clz(group.kept);
    reader->next_unit += group_units(format);
    reader->scales += format->scale_bytes;
    reader->units += n_kept * format->unit_bytes;
    reader->room_left -= n_kept;
    return group;
}

static inline void spread_units(uint8_t *out, sparse_group group, size_t size) {
    for (; group.kept; group.kept &= group.kept - 1, group.units += size)
        memcpy(out + (size_t)__builtin_ctz(group.kept) * size, group.units, size);
}

void infer_sparse_read(void *out, sparse_reader *reader, size_t n_groups) {
    const sparse_format format = reader->type->sparse;
    const size_t group_bytes = (size_t)reader->type->block_bytes;
    for (uint8_t *block = memset(out, 0, n_groups * group_bytes); n_groups > 0;
         n_groups--, block += group_bytes) {
        const sparse_group group = infer_sparse_take(reader);
        if (format.kind == SPARSE_BLOCKS) {
            spread_units(block, group, group_bytes);
        } else if (format.scale_bytes) {
            memcpy(block, &group.scale, sizeof group.scale);
            spread_units(block + sizeof group.scale, group, sizeof(int8_t));
        } else {
            spread_units(block, group, sizeof(uint16_t));
        }
    }
}

void infer_sparse_spread(void *out, const type_info *type, const void *row, size_t n_cols) {
    sparse_reader reader = infer_sparse_open(type, row, n_cols, 0);
    infer_sparse_read(out, &reader, n_cols / SPARSE_GROUP_COLS);
}
