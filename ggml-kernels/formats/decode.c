/* From any supported type to floats. One formula, that of code_format, serves every quantized type. */
#include "formats/blocks.h"
#include "formats/half.h"

void infer_decode_codes(float *restrict out, const type_info *type, const block_codes *restrict block) {
    code_format format = type->codes;
    int group_size = format.sub_block_size ? format.sub_block_size : type->block_size;
    for (int s = 0, first = 0; first < type->block_size; s++, first += group_size) {
        float scale = f16_to_float(block->scale) * (float)(format.sub_block_size ? block->sub_scales[s] : 1);
        float offset = -0.0f; /* the one addend that changes nothing, not even the sign of a zero */
        if (format.has_offset)
            offset = f16_to_float(block->offset) * (float)(format.sub_block_size ? block->sub_offsets[s] : 1);
        for (int i = first; i < first + group_size; i++)
            out[i] = scale * (float)(format.levels ? format.levels[block->codes[i]]
                                                   : block->codes[i] - format.zero) +
                     offset;
    }
}

void infer_decode_row(float *out, const type_info *type, const void *row, size_t n) {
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
    default:
        for (size_t i = 0; i < n; i += (size_t)type->block_size, bytes += type->block_bytes) {
            block_codes block;
            type->unpack(&block, bytes, 1);
            infer_decode_codes(out + i, type, &block);
        }
    }
}
