/* Moves slots between pages and records, and from the layout of keys to that of values. */
#include "cpu/page.h"

#include "cpu/weave.h"

/* Where a slot's code for dimension i of a group is, counted in codes from the group's first block. */
static ALWAYS_INLINE int32_t code_index(bool is_key, int32_t slot, int32_t i) {
    const int32_t across = is_key ? slot : i, run = is_key ? i : slot;
    return across / STRIP * BLOCK_CODES + run * STRIP + across % STRIP;
}

static ALWAYS_INLINE int32_t nibble_byte(int32_t index) {
    return index / BLOCK_CODES * (BLOCK_CODES / 2) + index % (BLOCK_CODES / 2);
}

static ALWAYS_INLINE int32_t nibble_shift(int32_t index) {
    return index / (BLOCK_CODES / 2) % 2 * 4;
}

static ALWAYS_INLINE int32_t half_offset(const page_part *part, bool is_key, int32_t slot, int32_t dim) {
    return part->offset + 2 * (is_key ? (slot / STRIP * part->size + dim) * STRIP + slot % STRIP
                                      : (dim / STRIP * PAGE_SLOTS + slot) * STRIP + dim % STRIP);
}

/* A record's nibbles count up from -8, and a page's are two's complement. */
static ALWAYS_INLINE void put_group(uint8_t *group, row_type type, bool is_key, int32_t slot,
                                    const uint8_t *block) {
    uint8_t *codes = group + GROUP_SCALES_BYTES;
    memcpy(group + 2 * slot, block, 2);
    for (int32_t i = 0; type == ROW_Q8 && i < ROW_GROUP; i++)
        codes[code_index(is_key, slot, i)] = block[2 + i];
    for (int32_t i = 0; type == ROW_Q4 && i < ROW_GROUP; i++) {
        const int32_t index = code_index(is_key, slot, i), shift = nibble_shift(index);
        const int32_t code = (block[2 + i % 16] >> i / 16 * 4 & 15) ^ 8;
        codes[nibble_byte(index)] = (uint8_t)((codes[nibble_byte(index)] & ~(15 << shift)) | code << shift);
    }
}

static ALWAYS_INLINE void get_group(uint8_t *block, row_type type, bool is_key, int32_t slot,
                                    const uint8_t *group) {
    const uint8_t *codes = group + GROUP_SCALES_BYTES;
    memcpy(block, group + 2 * slot, 2);
    for (int32_t i = 0; type == ROW_Q8 && i < ROW_GROUP; i++)
        block[2 + i] = codes[code_index(is_key, slot, i)];
    for (int32_t i = 0; type == ROW_Q4 && i < ROW_GROUP / 2; i++) {
        const int32_t low = code_index(is_key, slot, i), high = code_index(is_key, slot, i + 16);
        block[2 + i] = (uint8_t)(((codes[nibble_byte(low)] >> nibble_shift(low) & 15) |
                                  codes[nibble_byte(high)] >> nibble_shift(high) << 4) ^
                                 0x88);
    }
}

static ALWAYS_INLINE void put_row(uint8_t *page, page_part part, bool is_key, int32_t slot,
                                  const uint8_t *row) {
    for (int32_t dim = 0, n; part.type == ROW_F16 && dim < part.size; dim += n) {
        n = is_key ? 1 : min_i32(STRIP, part.size - dim);
        memcpy(page + half_offset(&part, is_key, slot, dim), row + 2 * dim, 2 * (size_t)n);
    }
    for (int32_t g = 0; part.type != ROW_F16 && g < part.size / ROW_GROUP; g++)
        put_group(page + part.offset + g * part.group_bytes, part.type, is_key, slot,
                  row + g * stored_bytes(part.type, ROW_GROUP));
}

static ALWAYS_INLINE void get_row(uint8_t *row, page_part part, bool is_key, int32_t slot,
                                  const uint8_t *page) {
    for (int32_t dim = 0, n; part.type == ROW_F16 && dim < part.size; dim += n) {
        n = is_key ? 1 : min_i32(STRIP, part.size - dim);
        memcpy(row + 2 * dim, page + half_offset(&part, is_key, slot, dim), 2 * (size_t)n);
    }
    for (int32_t g = 0; part.type != ROW_F16 && g < part.size / ROW_GROUP; g++)
        get_group(row + g * stored_bytes(part.type, ROW_GROUP), part.type, is_key, slot,
                  page + part.offset + g * part.group_bytes);
}

void infer_cpu_put_slot(uint8_t *page, const cache_spec *cache, int32_t slot, const uint8_t *record) {
    const page_layout layout = page_layout_of(cache);
    const record_layout fields = record_layout_of(cache);
    slot = (int32_t)((uint32_t)slot % PAGE_SLOTS);
    memcpy(page + layout.positions_offset + 4 * slot, record, 4);
    put_row(page, layout.keys, true, slot, record + fields.key_offset);
    if (!cache->is_latent)
        put_row(page, layout.values, false, slot, record + fields.value_offset);
}

void infer_cpu_unpack_page(uint8_t *records, const cache_spec *cache, const void *page) {
    const page_layout layout = page_layout_of(cache);
    const record_layout fields = record_layout_of(cache);
    for (int32_t slot = 0; slot < PAGE_SLOTS; slot++, records += fields.n_bytes) {
        memset(records + fields.n_bytes - 4, 0, 4); /* any padding */
        memcpy(records, (const uint8_t *)page + layout.positions_offset + 4 * slot, 4);
        get_row(records + fields.key_offset, layout.keys, true, slot, page);
        if (!cache->is_latent)
            get_row(records + fields.value_offset, layout.values, false, slot, page);
    }
}

void infer_cpu_pack_page(void *page, const cache_spec *cache, const uint8_t *records) {
    const page_layout layout = page_layout_of(cache);
    memset(page, 0, (size_t)layout.n_bytes);
    for (int32_t slot = 0; slot < PAGE_SLOTS; slot++)
        infer_cpu_put_slot(page, cache, slot, records + slot * record_layout_of(cache).n_bytes);
    infer_row_sketch_keys((uint8_t *)page + layout.sketch_offset, cache, records);
}

/* ---- The values of a latent page ---- */

enum {
    PIECE_HALVES = PIECE_BYTES / 2
};

/* Of STRIP slots and PIECE_HALVES dimensions, of which only the first `n_dims` exist. */
static ALWAYS_INLINE void transpose_halves(uint8_t *values, const uint8_t *keys, int32_t n_dims) {
    unrolled_for (int slot = 0; slot < STRIP; slot += PIECE_HALVES) {
        piece pieces[PIECE_HALVES];
        unrolled_for (int i = 0; i < PIECE_HALVES; i++)
            pieces[i] = i < n_dims ? load_piece(keys + 2 * (i * STRIP + slot)) : (piece){0};
        transpose_pieces(pieces, PIECE_HALVES, 2, PIECE_HALVES);
        unrolled_for (int i = 0; i < PIECE_HALVES; i++)
            store_piece(values + 2 * (slot + i) * STRIP, pieces[i]);
    }
}

static void extract_halves(uint8_t *values, const page_layout *layout, const uint8_t *page) {
    const page_part from = layout->keys, to = layout->values;
    for (int32_t slot = 0; slot < PAGE_SLOTS; slot += STRIP) {
        const uint8_t *keys = page + half_offset(&from, true, slot, from.size - to.size);
        int32_t dim = 0;
        for (; dim + PIECE_HALVES <= to.size; dim += PIECE_HALVES, keys += 2 * PIECE_HALVES * STRIP)
            transpose_halves(values + half_offset(&to, false, slot, dim), keys, PIECE_HALVES);
        for (; dim < to.size || dim % STRIP != 0; dim += PIECE_HALVES)
            transpose_halves(values + half_offset(&to, false, slot, dim), keys, to.size - dim);
    }
}

/* STRIP runs of STRIP bytes. */
static void transpose_runs(uint8_t *out, const uint8_t *runs) {
    piece pieces[STRIP];
    unrolled_for (int i = 0; i < STRIP; i++)
        pieces[i] = load_piece(runs + i * STRIP);
    transpose_pieces(pieces, STRIP, 1, STRIP);
    unrolled_for (int i = 0; i < STRIP; i++)
        store_piece(out + i * STRIP, pieces[i]);
}

/* A group's codes are two by two squares: [half of the slots][strip] for keys, and the reverse for values.
 * With 4 bits, the second index picks a nibble. */
static void transpose_codes(uint8_t *values, const uint8_t *keys, row_type type) {
    enum {
        SQUARE = STRIP * STRIP
    };
    if (type == ROW_Q8) {
        for (int i = 0; i < 4; i++)
            transpose_runs(values + (i % 2 * 2 + i / 2) * SQUARE, keys + i * SQUARE);
        return;
    }
    transpose_runs(values, keys);
    transpose_runs(values + SQUARE, keys + SQUARE);
    for (int i = 0; i < SQUARE; i += PIECE_BYTES) {
        const piece first = load_piece(values + i), second = load_piece(values + SQUARE + i);
        const piece differences = (first >> 4 ^ second) & 0x0F0F0F0F;
        store_piece(values + i, first ^ differences << 4);
        store_piece(values + SQUARE + i, second ^ differences);
    }
}

void infer_cpu_extract_values(uint8_t *values, const page_layout *layout, const uint8_t *page) {
    const page_part keys = layout->keys;
    if (keys.type == ROW_F16) {
        extract_halves(values, layout, page);
        return;
    }
    for (int32_t dim = keys.size - layout->values.size; dim < keys.size;
         dim += ROW_GROUP, values += keys.group_bytes) {
        const uint8_t *group = page + dim / ROW_GROUP * keys.group_bytes;
        memcpy(values, group, GROUP_SCALES_BYTES);
        transpose_codes(values + GROUP_SCALES_BYTES, group + GROUP_SCALES_BYTES, keys.type);
    }
}
