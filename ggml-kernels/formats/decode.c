/* From any supported type to floats. One formula, that of code_format, serves every quantized type. */
#include <math.h>

#include "formats/blocks.h"
#include "formats/half.h"
#include "formats/rotation.h"
#include "formats/sparse.h"

float infer_decode_scale(const code_format *format, const block_codes *block, int sub_block) {
    const int8_t sub_scale = format->sub_block_size ? block->sub_scales[sub_block] : (int8_t)1;
    const float unit = 1 / (float)(1 << format->scale_shift);
    switch (format->scales) {
    case SCALE_E8M0: return ldexpf(unit * (float)sub_scale, block->scale - 127);
    case SCALE_E4M3: return unit * e4m3_magnitude((uint8_t)sub_scale);
    case SCALE_ROW: return (float)sub_scale;
    default: return unit * f16_to_float(block->scale) * (float)sub_scale;
    }
}

float infer_decode_offset(const code_format *format, const block_codes *block, int sub_block) {
    if (!format->has_offset)
        return -0.0f; /* the one addend that changes nothing, not even the sign of a zero */
    const float unit = format->scales == SCALE_ROW ? 1 : f16_to_float(block->offset);
    return unit * (float)(format->sub_block_size ? block->sub_offsets[sub_block] : 1);
}

static void apply_factors(float *restrict out, const type_info *type, const block_codes *restrict block,
                          const uint8_t *restrict codes) {
    code_format format = type->codes;
    int group_size = format.sub_block_size ? format.sub_block_size : type->block_size;
    for (int s = 0, first = 0; first < type->block_size; s++, first += group_size) {
        float scale = infer_decode_scale(&format, block, s), offset = infer_decode_offset(&format, block, s);
        for (int i = first; i < first + group_size; i++)
            out[i] =
                scale * (float)(format.levels ? format.levels[codes[i]] : codes[i] - format.zero) + offset;
    }
}

void infer_decode_codes(float *restrict out, const type_info *type, const block_codes *restrict block) {
    const codebook *book = type->codes.book;
    if (!book) {
        apply_factors(out, type, block, block->codes);
        return;
    }
    uint8_t codes[MAX_BLOCK_SIZE] = {0};
    for (int e = 0, first = 0; first < type->block_size; e++, first += book->entry_size) {
        const uint32_t entry = book->entries[block->indexes[e]], signs = block->signs[first / 8] >> first % 8;
        for (int i = 0; i < book->entry_size; i++)
            codes[first + i] = (uint8_t)(entry_code(entry, i) | (signs >> i & 1) << 3);
    }
    apply_factors(out, type, block, codes);
}

static void decode_blocks(float *out, const type_info *type, const uint8_t *row, size_t n) {
    const uint8_t *bytes = row + type_header_bytes(type);
    for (size_t i = 0; i < n; i += (size_t)type->block_size, bytes += type->block_bytes) {
        block_codes block;
        type->unpack(&block, bytes, 1);
        infer_decode_codes(out + i, type, &block);
    }
    if (type->is_rotated) /* while they are whole numbers, whose sums are exact */
        infer_rotation_undo(out, n);
    if (type->codes.scales == SCALE_ROW) {
        const float scale = type_row_scale(type, row);
        for (size_t i = 0; i < n; i++)
            out[i] *= scale;
    }
}

static void decode_dense(float *out, const type_info *type, const void *row, size_t n) {
    const uint8_t *bytes = row;
    switch (type->type) {
    case TYPE_F32: memcpy(out, bytes, n * sizeof *out); break;
    case TYPE_F16:
        for (size_t i = 0; i < n; i++)
            out[i] = f16_to_float(load_u16(bytes + 2 * i));
        break;
    case TYPE_BF16:
        for (size_t i = 0; i < n; i++)
            out[i] = bf16_to_float(load_u16(bytes + 2 * i));
        break;
    case TYPE_F8_E4M3:
        for (size_t i = 0; i < n; i++)
            out[i] = e4m3_to_float(bytes[i]);
        break;
    default: decode_blocks(out, type, bytes, n);
    }
}

void infer_decode_row(float *out, const type_info *type, const void *row, size_t n) {
    if (!type_is_sparse(type)) {
        decode_dense(out, type, row, n);
        return;
    }
    const type_info *twin = type_dense(type);
    sparse_reader reader = infer_sparse_open(type, row, n, 0);
    for (size_t col = 0; col < n; col += SPARSE_GROUP_COLS) {
        uint8_t group[SPARSE_GROUP_COLS * sizeof(float)]; /* enough for any type */
        infer_sparse_read(group, &reader, 1);
        decode_dense(out + col, twin, group, SPARSE_GROUP_COLS);
    }
}
