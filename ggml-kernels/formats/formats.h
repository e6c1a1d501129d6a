/* Tensor types as GGUF files store them. Data is little-endian and may have any alignment. */
#ifndef INFER_FORMATS_H
#define INFER_FORMATS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The values are the ids in the file. */
typedef enum tensor_type {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q4_0 = 2,
    TYPE_Q4_1 = 3,
    TYPE_Q5_0 = 6,
    TYPE_Q5_1 = 7,
    TYPE_Q8_0 = 8,
    TYPE_Q2_K = 10,
    TYPE_Q3_K = 11,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_IQ4_NL = 20,
    TYPE_IQ4_XS = 23,
    TYPE_BF16 = 30
} tensor_type;

enum {
    MAX_BLOCK_SIZE = 256,
    MAX_SUB_BLOCKS = 16
};

/* How a quantized type turns integer codes into weights. Weight i of a block, in sub-block s, is
 *
 *     scale * sub_scales[s] * (codes[i] - zero) + offset * sub_offsets[s]
 *
 * A type without sub-blocks has neither array, and both factors are 1. */
typedef struct code_format {
    uint8_t bits;           /* of a code; 0 for a float type */
    uint8_t zero;           /* the code that means 0 */
    uint8_t sub_block_size; /* 0 without sub-blocks */
    bool has_offset;
    const int8_t *levels; /* if not NULL, levels[code] stands for code - zero */
} code_format;

/* One block with its bit fields taken apart. Fields that the type lacks are left unset. */
typedef struct block_codes {
    uint8_t codes[MAX_BLOCK_SIZE];
    int8_t sub_scales[MAX_SUB_BLOCKS];
    int8_t sub_offsets[MAX_SUB_BLOCKS];
    uint16_t scale, offset; /* F16 bits */
} block_codes;

typedef struct type_info {
    const char *name;
    tensor_type type;
    int32_t block_size; /* weights in a block; a row is a whole number of blocks */
    int32_t block_bytes;
    bool is_supported; /* else only its name and size are known, and the rest is zero */
    bool is_read_only; /* there is no encoder */
    code_format codes;
    /* Takes `n_blocks` consecutive blocks apart. NULL for a float type. */
    void (*unpack)(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks);
    /* The inverse, for one block whose fields are all in range.  */
    void (*pack)(uint8_t *restrict block, const block_codes *restrict fields);

} type_info;

/* Every type of mainline llama.cpp is known. NULL for any other id or name; names match in any case. */
const type_info *infer_type_info(uint32_t id);
const type_info *infer_type_named(const char *name);

static inline size_t type_row_bytes(const type_info *type, size_t n_cols) {
    return n_cols / (size_t)type->block_size * (size_t)type->block_bytes;
}

static inline bool type_can_encode(const type_info *type) {
    return type->is_supported && !type->is_read_only;
}

/* The weights of one block of a quantized type. */
void infer_decode_codes(float *restrict out, const type_info *type, const block_codes *restrict block);

/* For supported types; `n` is a multiple of the block size. Encoding needs finite values, and
 * type_can_encode. */
void infer_decode_row(float *out, const type_info *type, const void *row, size_t n);
void infer_encode_row(void *out, const type_info *type, const float *values, size_t n);

#endif
