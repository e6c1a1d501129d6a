/* Tensor types as GGUF files store them. Data is little-endian and may have any alignment. */
#ifndef INFER_FORMATS_H
#define INFER_FORMATS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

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
    TYPE_IQ2_XXS = 16,
    TYPE_IQ2_XS = 17,
    TYPE_IQ3_XXS = 18,
    TYPE_IQ1_S = 19,
    TYPE_IQ4_NL = 20,
    TYPE_IQ3_S = 21,
    TYPE_IQ2_S = 22,
    TYPE_IQ4_XS = 23,
    TYPE_IQ1_M = 29,
    TYPE_BF16 = 30,
    TYPE_TQ1_0 = 34,
    TYPE_TQ2_0 = 35,
    TYPE_I2_S = 36, /* of Microsoft's BitNet files; ggml has retired the id */
    TYPE_MXFP4 = 39,
    TYPE_NVFP4 = 40,
    TYPE_Q1_0 = 41,
    TYPE_Q2_0 = 42,
    TYPE_F8_E4M3 = 43,
    /* infer's own, which llama.cpp does not know */
    TYPE_W4A8 = 65536,
    TYPE_W4A4 = 65537,
    TYPE_NF4 = 65538,
    TYPE_HIGGS4 = 65539,
    TYPE_HIGGS3 = 65540,
    TYPE_HIGGS2 = 65541,
    LAST_SPARSE_TYPE = 0x3FFFF /* their ids are  | kind + 1 : 8 | twin : 8 | capacity : 8 |  */
} tensor_type;

enum {
    MAX_BLOCK_SIZE = 256,
    MAX_SUB_BLOCKS = 16,
    MAX_BLOCK_ENTRIES = MAX_BLOCK_SIZE / 4
};

typedef enum scale_kind {
    SCALE_F16,
    SCALE_E8M0, /* `scale` is a byte that stands for 2^(scale - 127) */
    SCALE_E4M3, /* no `scale`; each sub-scale is a float of 7 bits, without a sign or a NaN */
    SCALE_ROW   /* `scale` and `offset` count as 1, and the float that starts the row multiplies all of it */
} scale_kind;

typedef enum sign_kind {
    SIGNS_NONE,
    SIGNS_PER_WEIGHT,
    SIGNS_EVEN,  /* per weight, and each 8 weights have an even number set */
    SIGNS_PER_8, /* 8 weights share theirs */
    SIGNS_PER_32
} sign_kind;

/* Instead of its codes, a block may store indexes into a book of them. An entry gives the low 3 bits of
 * several codes, and a weight's sign bit is bit 3 of its code. Sub-scales are odd and below 32. */
typedef struct codebook {
    /* Byte i of an entry is  | code i + 4 : 4 | code i : 4 |  */
    const uint32_t *entries;
    int32_t n_entries;
    uint8_t index_bits; /* 8 or more */
    uint8_t entry_size; /* 4 or 8 codes */
    sign_kind signs;
} codebook;

static inline uint32_t entry_code(uint32_t entry, int i) {
    return entry >> (i % 4 * 8 + i / 4 * 4) & 7;
}

/* How a quantized type turns integer codes into weights. Weight i of a block, in sub-block s, is
 *
 *     scale / 2^scale_shift * sub_scales[s] * (codes[i] - zero) + offset * sub_offsets[s]
 *
 * A type without sub-blocks has neither array, and both factors are 1. */
typedef struct code_format {
    uint8_t bits;           /* of a code; 0 for a float type */
    uint8_t zero;           /* the code that means 0 */
    uint8_t sub_block_size; /* 0 without sub-blocks */
    bool has_offset;
    const int8_t *levels; /* if not NULL, 16 of them, and levels[code] stands for code - zero */
    uint8_t scale_shift;
    scale_kind scales;
    const codebook *book; /* may be NULL */
    bool shares_step;     /* sub-blocks are of 4, and their sub-scales differ in sign alone */
    /* For the encoder alone. */
    uint8_t sub_scale_bits; /* and of a sub-offset. Sub-scales are signed if there is no offset. */
    bool is_symmetric;      /* a level whose negative has no code is left unused */
} code_format;

/* One block with its bit fields taken apart. Fields that the type lacks are left unset. */
typedef struct block_codes {
    union {
        uint8_t codes[MAX_BLOCK_SIZE];
        struct { /* with a codebook */
            uint16_t indexes[MAX_BLOCK_ENTRIES];
            uint8_t signs[MAX_BLOCK_SIZE / 8]; /* bit i of byte j is that of weight 8j + i, shared or not */
        };
    };
    int8_t sub_scales[MAX_SUB_BLOCKS];
    int8_t sub_offsets[MAX_SUB_BLOCKS];
    uint16_t scale, offset; /* the bits of floats */
} block_codes;

enum {
    SPARSE_GROUP_COLS = 32,
    FULL_CAPACITY = 32
};

typedef enum sparse_kind {
    SPARSE_NONE,
    SPARSE_BITMASK,
    SPARSE_BLOCKS
} sparse_kind;

/* How a type leaves out zeros of its dense twin; see sparse.h. */
typedef struct sparse_format {
    sparse_kind kind;
    tensor_type twin;
    uint8_t capacity; /* in 32nds of the units */
    uint8_t unit_bytes, scale_bytes;
} sparse_format;

static inline size_t sparse_units(const sparse_format *format, size_t n_cols) {
    return format->kind == SPARSE_BLOCKS ? n_cols / SPARSE_GROUP_COLS : n_cols;
}

static inline size_t sparse_mask_bytes(const sparse_format *format, size_t n_cols) {
    return (sparse_units(format, n_cols) + 31) / 32 * sizeof(uint32_t);
}

static inline size_t sparse_room_offset(const sparse_format *format, size_t n_cols) {
    return sparse_mask_bytes(format, n_cols) + n_cols / SPARSE_GROUP_COLS * format->scale_bytes;
}

/* The units that a row can keep. */
static inline size_t sparse_room(const sparse_format *format, size_t n_cols) {
    const size_t n_units = sparse_units(format, n_cols);
    return n_units / FULL_CAPACITY * format->capacity +
           (n_units % FULL_CAPACITY * format->capacity + FULL_CAPACITY - 1) / FULL_CAPACITY;
}

typedef struct type_info {
    const char *name;
    tensor_type type;
    int32_t block_size; /* weights in a block; a row is a whole number of blocks */
    int32_t block_bytes;
    bool is_supported; /* else only its name and size are known, and the rest is zero */
    bool is_read_only; /* there is no encoder */
    bool is_rotated;   /* the blocks hold the row as rotation.h turns it */
    code_format codes;
    /* Takes `n_blocks` consecutive blocks apart. NULL for a float type. */
    void (*unpack)(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks);
    /* The inverse, for one block whose fields are all in range. */
    void (*pack)(uint8_t *restrict block, const block_codes *restrict fields);
    /* A sparse type's block is a group, with the bytes that it has in the twin. Only the twin has codes. */
    sparse_format sparse;
} type_info;

/* Every type of mainline llama.cpp is known, and I2_S, and infer's own. NULL for any other id or name; names
 * match in any case. */
const type_info *infer_type_info(uint32_t id);
const type_info *infer_type_named(const char *name);

/* The supported dense types in turn: the first after NULL, and NULL after the last. */
const type_info *infer_type_next(const type_info *type);

static inline bool type_is_own(const type_info *type) {
    return type->type >= TYPE_W4A8;
}

static inline bool type_is_sparse(const type_info *type) {
    return type->sparse.kind != SPARSE_NONE;
}

/* Its twin, or else the type itself. */
static inline const type_info *type_dense(const type_info *type) {
    return type_is_sparse(type) ? infer_type_info(type->sparse.twin) : type;
}

/* What a row holds before its blocks. */
static inline size_t type_header_bytes(const type_info *type) {
    return type->codes.scales == SCALE_ROW ? sizeof(float) : 0;
}

/* The size of one row, and so also where in a longer dense row the block of column `n_cols` starts. */
static inline size_t type_row_bytes(const type_info *type, size_t n_cols) {
    if (type_is_sparse(type))
        return sparse_room_offset(&type->sparse, n_cols) +
               sparse_room(&type->sparse, n_cols) * type->sparse.unit_bytes;
    return type_header_bytes(type) + n_cols / (size_t)type->block_size * (size_t)type->block_bytes;
}

/* 1 for a type without a header. A damaged file may hold any float here. */
static inline float type_row_scale(const type_info *type, const void *row) {
    float scale = 1;
    memcpy(&scale, row, type_header_bytes(type));
    return scale;
}

/* What a whole tensor holds after its rows: a float that multiplies them all, which decoding leaves out. */
static inline size_t type_trailer_bytes(const type_info *type) {
    return type->type == TYPE_I2_S ? sizeof(float) : 0;
}

static inline bool type_can_encode(const type_info *type) {
    return type->is_supported && !type->is_read_only;
}

/* What multiplies the levels of a sub-block, or of sub-block 0 if the type has none, and what is then added.
 */
float infer_decode_scale(const code_format *format, const block_codes *block, int sub_block);
float infer_decode_offset(const code_format *format, const block_codes *block, int sub_block);

/* The weights of one block of a quantized type, as stored: still rotated, and without the row's scale. */
void infer_decode_codes(float *restrict out, const type_info *type, const block_codes *restrict block);

/* For supported types; `n` is a multiple of the block size. The floats are the true weights, never rotated
 * ones. A type with a header, a rotation or a mask takes exactly one whole row; other types' rows may be
 * joined or cut. Encoding needs finite values, and type_can_encode. */
void infer_decode_row(float *out, const type_info *type, const void *row, size_t n);
void infer_encode_row(void *out, const type_info *type, const float *values, size_t n);

/* The squared error of values[i] counts importance[i] times, which is finite and not negative. Only ratios
 * matter. NULL gives infer_encode_row, and float types and rotated ones ignore it. */
void infer_encode_weighted_row(void *out, const type_info *type, const float *values, const float *importance,
                               size_t n);

#endif
