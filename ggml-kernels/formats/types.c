/* The table of tensor types. */
#include "formats/book_blocks.h"
#include "formats/own_blocks.h"
#include "formats/sparse.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Files are read in place, which needs a little-endian host"
#endif

static const int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

/* Fractions are scaled to integers, which a type's scale_shift undoes. */
static const int8_t e2m1_levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
static const int8_t iq1_levels[16] = {-7, 1, 9, [8] = -9, -1, 7};
static const int8_t iq2_levels[16] = {8, 25, 43, [8] = -8, -25, -43};
static const int8_t iq3_xxs_levels[16] = {2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31};
static const int8_t iq3_s_levels[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};
static const int8_t ternary_levels[16] = {-1, 0, 1};
static const int8_t nf4_levels[16] = {-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127};
static const int8_t binary_levels[16] = {-1, 1};

/* From tests/make_higgs_levels.py. */
static const int8_t higgs4_levels[16] = {-31, -23, -18, -14, -11, -8, -5, -2, 1, 3, 6, 9, 12, 16, 20, 26};
static const int8_t higgs3_levels[16] = {-30, -17, -10, -4, 1, 7, 13, 22};
static const int8_t higgs2_levels[16] = {-27, -9, 3, 16};

/* clang-format off */
/* entries and their number, bits of an index, codes in an entry, signs */
static const codebook iq1_s_book   = {infer_iq1_entries,     2048, 11, 8, SIGNS_PER_32};
static const codebook iq1_m_book   = {infer_iq1_entries,     2048, 11, 8, SIGNS_PER_8};
static const codebook iq2_xxs_book = {infer_iq2_xxs_entries, 256,  8,  8, SIGNS_EVEN};
static const codebook iq2_xs_book  = {infer_iq2_xs_entries,  512,  9,  8, SIGNS_EVEN};
static const codebook iq2_s_book   = {infer_iq2_s_entries,   1024, 10, 8, SIGNS_PER_WEIGHT};
static const codebook iq3_xxs_book = {infer_iq3_xxs_entries, 256,  8,  4, SIGNS_EVEN};
static const codebook iq3_s_book   = {infer_iq3_s_entries,   512,  9,  4, SIGNS_PER_WEIGHT};
static const codebook tq1_0_book   = {infer_tq1_0_entries,   6561, 13, 8, SIGNS_NONE};

#define SPARSE_TYPE(n, twin, suffix, kind, group_bytes, ...)                                                 \
    {#twin suffix #n, ((kind) + 1) << 16 | TYPE_##twin << 8 | (n), SPARSE_GROUP_COLS, group_bytes, true, true,   \
     .sparse = {kind, TYPE_##twin, n, __VA_ARGS__}}
#define FOUR_CAPACITIES(a, b, c, d, ...)                                                                     \
    SPARSE_TYPE(a, __VA_ARGS__), SPARSE_TYPE(b, __VA_ARGS__), SPARSE_TYPE(c, __VA_ARGS__), SPARSE_TYPE(d, __VA_ARGS__)
#define ALL_CAPACITIES(...)                                                                                  \
    FOUR_CAPACITIES(1,  2,  3,  4,  __VA_ARGS__), FOUR_CAPACITIES(5,  6,  7,  8,  __VA_ARGS__),              \
    FOUR_CAPACITIES(9,  10, 11, 12, __VA_ARGS__), FOUR_CAPACITIES(13, 14, 15, 16, __VA_ARGS__),              \
    FOUR_CAPACITIES(17, 18, 19, 20, __VA_ARGS__), FOUR_CAPACITIES(21, 22, 23, 24, __VA_ARGS__),              \
    FOUR_CAPACITIES(25, 26, 27, 28, __VA_ARGS__), FOUR_CAPACITIES(29, 30, 31, 32, __VA_ARGS__)

static const type_info types[] = {
    /* name, id, weights and bytes of a block, supported */
    {"F32",  TYPE_F32,  1, 4, true},
    {"F16",  TYPE_F16,  1, 2, true},
    {"BF16", TYPE_BF16, 1, 2, true},
    {"F8_E4M3", TYPE_F8_E4M3, 1, 1, true, .is_read_only = true},

    /* ..., read only, rotated, {bits, zero, sub-block size, has offset, levels} */
    {"Q4_0",   TYPE_Q4_0,   32,  sizeof(block_q4_0),   true, false, false, {4, 8,   0,  false},
     infer_unpack_q4_0, infer_pack_q4_0},
    {"Q4_1",   TYPE_Q4_1,   32,  sizeof(block_q4_1),   true, false, false, {4, 0,   0,  true},
     infer_unpack_q4_1, infer_pack_q4_1},
    {"Q5_0",   TYPE_Q5_0,   32,  sizeof(block_q5_0),   true, false, false, {5, 16,  0,  false},
     infer_unpack_q5_0, infer_pack_q5_0},
    {"Q5_1",   TYPE_Q5_1,   32,  sizeof(block_q5_1),   true, false, false, {5, 0,   0,  true},
     infer_unpack_q5_1, infer_pack_q5_1},
    {"Q8_0",   TYPE_Q8_0,   32,  sizeof(block_q8_0),   true, false, false, {8, 128, 0,  false, .is_symmetric = true},
     infer_unpack_q8_0, infer_pack_q8_0}, /* ggml's kernels negate levels, which -128 does not survive */
    {"Q2_K",   TYPE_Q2_K,   256, sizeof(block_q2_k),   true, false, false, {2, 0,   16, true,  .sub_scale_bits = 4},
     infer_unpack_q2_k, infer_pack_q2_k},
    {"Q3_K",   TYPE_Q3_K,   256, sizeof(block_q3_k),   true, false, false, {3, 4,   16, false, .sub_scale_bits = 6},
     infer_unpack_q3_k, infer_pack_q3_k},
    {"Q4_K",   TYPE_Q4_K,   256, sizeof(block_q4_k),   true, false, false, {4, 0,   32, true,  .sub_scale_bits = 6},
     infer_unpack_q4_k, infer_pack_q4_k},
    {"Q5_K",   TYPE_Q5_K,   256, sizeof(block_q5_k),   true, false, false, {5, 0,   32, true,  .sub_scale_bits = 6},
     infer_unpack_q5_k, infer_pack_q5_k},
    {"Q6_K",   TYPE_Q6_K,   256, sizeof(block_q6_k),   true, false, false, {6, 32,  16, false, .sub_scale_bits = 8},
     infer_unpack_q6_k, infer_pack_q6_k},
    {"IQ4_NL", TYPE_IQ4_NL, 32,  sizeof(block_q4_0),   true, false, false, {4, 0,   0,  false, iq4_levels},
     infer_unpack_q4_0, infer_pack_q4_0},
    {"IQ4_XS", TYPE_IQ4_XS, 256, sizeof(block_iq4_xs), true, false, false,
     {4, 0, 32, false, iq4_levels, .sub_scale_bits = 6}, infer_unpack_iq4_xs, infer_pack_iq4_xs},
    {"Q1_0",   TYPE_Q1_0,   128, sizeof(block_q1_0),   true, true,  false, {1, 0,   0,  false, binary_levels},
     infer_unpack_q1_0, infer_pack_q1_0},
    {"Q2_0",   TYPE_Q2_0,   64,  sizeof(block_q2_0),   true, true,  false, {2, 1,   0,  false},
     infer_unpack_q2_0, infer_pack_q2_0},
    {"TQ2_0",  TYPE_TQ2_0,  256, sizeof(block_tq2_0),  true, false, false, {2, 1,   0,  false, .is_symmetric = true},
     infer_unpack_tq2_0, infer_pack_tq2_0},
    {"I2_S",   TYPE_I2_S,   256, sizeof(block_i2_s),   true, true,  false, {2, 1,   0,  false},
     infer_unpack_i2_s, infer_pack_i2_s},

    /* ..., {..., scale shift, kind of scales, codebook} */
    {"MXFP4",   TYPE_MXFP4,   32,  sizeof(block_mxfp4),   true, false, false,
     {4, 0, 0, false, e2m1_levels, 1, SCALE_E8M0}, infer_unpack_mxfp4, infer_pack_mxfp4},
    {"NVFP4",   TYPE_NVFP4,   64,  sizeof(block_nvfp4),   true, true, false,
     {4, 0, 16, false, e2m1_levels, 1, SCALE_E4M3}, infer_unpack_nvfp4, infer_pack_nvfp4},
    {"IQ1_S",   TYPE_IQ1_S,   256, sizeof(block_iq1_s),   true, true, false,
     {4, 0, 32, false, iq1_levels, 3, SCALE_F16, &iq1_s_book}, infer_unpack_iq1_s, infer_pack_iq1_s},
    {"IQ1_M",   TYPE_IQ1_M,   256, sizeof(block_iq1_m),   true, true, false,
     {4, 0, 16, false, iq1_levels, 3, SCALE_F16, &iq1_m_book}, infer_unpack_iq1_m, infer_pack_iq1_m},
    {"IQ2_XXS", TYPE_IQ2_XXS, 256, sizeof(block_iq2_xxs), true, true, false,
     {4, 0, 32, false, iq2_levels, 3, SCALE_F16, &iq2_xxs_book}, infer_unpack_iq2_xxs, infer_pack_iq2_xxs},
    {"IQ2_XS",  TYPE_IQ2_XS,  256, sizeof(block_iq2_xs),  true, true, false,
     {4, 0, 16, false, iq2_levels, 3, SCALE_F16, &iq2_xs_book}, infer_unpack_iq2_xs, infer_pack_iq2_xs},
    {"IQ2_S",   TYPE_IQ2_S,   256, sizeof(block_iq2_s),   true, true, false,
     {4, 0, 16, false, iq2_levels, 3, SCALE_F16, &iq2_s_book}, infer_unpack_iq2_s, infer_pack_iq2_s},
    {"IQ3_XXS", TYPE_IQ3_XXS, 256, sizeof(block_iq3_xxs), true, true, false,
     {4, 0, 32, false, iq3_xxs_levels, 1, SCALE_F16, &iq3_xxs_book}, infer_unpack_iq3_xxs, infer_pack_iq3_xxs},
    {"IQ3_S",   TYPE_IQ3_S,   256, sizeof(block_iq3_s),   true, true, false,
     {4, 0, 32, false, iq3_s_levels, 0, SCALE_F16, &iq3_s_book}, infer_unpack_iq3_s, infer_pack_iq3_s},
    {"TQ1_0",   TYPE_TQ1_0,   256, sizeof(block_tq1_0),   true, true, false,
     {4, 0, 0, false, ternary_levels, 0, SCALE_F16, &tq1_0_book}, infer_unpack_tq1_0, infer_pack_tq1_0},

    /* infer's own */
    {"W4A8", TYPE_W4A8, 64, sizeof(block_w4a8), true, false, true, {4, 8, 64, true, .scales = SCALE_ROW},
     infer_unpack_w4a8, infer_pack_w4a8},
    {"W4A4", TYPE_W4A4, 64, sizeof(block_w4a4), true, false, true, {4, 8, 64, false, .scales = SCALE_ROW},
     infer_unpack_w4a4, infer_pack_w4a4},
    {"NF4",  TYPE_NF4,  64, sizeof(block_nf4),  true, false, false, {4, 0, 0, false, nf4_levels},
     infer_unpack_nf4, infer_pack_nf4},
    {"HIGGS4", TYPE_HIGGS4, 64, sizeof(block_higgs4), true, false, true,
     {4, 0, 4, false, higgs4_levels, 0, SCALE_ROW, .shares_step = true},
     infer_unpack_higgs4, infer_pack_higgs4},
    {"HIGGS3", TYPE_HIGGS3, 64, sizeof(block_higgs3), true, false, true,
     {3, 0, 4, false, higgs3_levels, 0, SCALE_ROW, .shares_step = true},
     infer_unpack_higgs3, infer_pack_higgs3},
    {"HIGGS2", TYPE_HIGGS2, 64, sizeof(block_higgs2), true, false, true,
     {2, 0, 4, false, higgs2_levels, 0, SCALE_ROW, .shares_step = true},
     infer_unpack_higgs2, infer_pack_higgs2},

    /* Named like Q8_0_MASK16.        bytes of: a group in the twin, a unit, a group's scale */
    ALL_CAPACITIES(Q8_0, "_MASK",   SPARSE_BITMASK, sizeof(block_q8_0), 1, 2),
    ALL_CAPACITIES(F16,  "_MASK",   SPARSE_BITMASK, 64,                 2, 0),
    ALL_CAPACITIES(BF16, "_MASK",   SPARSE_BITMASK, 64,                 2, 0),
    ALL_CAPACITIES(Q4_0, "_BLOCKS", SPARSE_BLOCKS,  sizeof(block_q4_0), sizeof(block_q4_0), 0),
    ALL_CAPACITIES(Q8_0, "_BLOCKS", SPARSE_BLOCKS,  sizeof(block_q8_0), sizeof(block_q8_0), 0),

    /* Known by name and size alone. No model has weights of these types. */
    {"Q8_1", 9,  32,  36},
    {"Q8_K", 15, 256, 292},
    {"I8",   24, 1,   1},
    {"I16",  25, 1,   2},
    {"I32",  26, 1,   4},
    {"I64",  27, 1,   8},
    {"F64",  28, 1,   8},
    {NULL},
};
/* clang-format on */

const type_info *infer_type_info(uint32_t id) {
    for (const type_info *type = types; type->name; type++)
        if ((uint32_t)type->type == id)
            return type;
    return NULL;
}

const type_info *infer_type_next(const type_info *type) {
    type = type ? type + 1 : types;
    return type_is_sparse(type) ? NULL : type; /* they come next, and then the unsupported ones */
}

const type_info *infer_sparse_type(sparse_kind kind, const type_info *twin, int32_t capacity) {
    for (const type_info *type = types; type->name; type++)
        if (type_is_sparse(type) && type->sparse.kind == kind && type->sparse.twin == twin->type &&
            type->sparse.capacity == capacity)
            return type;
    return NULL;
}

/* Unlike strcasecmp, this does not depend on the locale. */
static bool matches_upper_case(const char *name, const char *upper) {
    for (; *name; name++, upper++)
        if ((*name >= 'a' && *name <= 'z' ? *name - 'a' + 'A' : *name) != *upper)
            return false;
    return *upper == '\0';
}

const type_info *infer_type_named(const char *name) {
    for (const type_info *type = types; type->name; type++)
        if (matches_upper_case(name, type->name))
            return type;
    return NULL;
}
