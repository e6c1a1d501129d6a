/* The table of tensor types. */
#include "formats/blocks.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Files are read in place, which needs a little-endian host"
#endif

static const int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

/* clang-format off */
static const type_info types[] = {
    /* name, id, weights and bytes of a block, supported */
    {"F32",  TYPE_F32,  1, 4, true},
    {"F16",  TYPE_F16,  1, 2, true},
    {"BF16", TYPE_BF16, 1, 2, true},

    /* ..., read only, {bits, zero, sub-block size, has offset, levels} */
    {"Q4_0",   TYPE_Q4_0,   32,  sizeof(block_q4_0),   true, false, {4, 8,   0,  false},
     infer_unpack_q4_0, infer_pack_q4_0},
    {"Q4_1",   TYPE_Q4_1,   32,  sizeof(block_q4_1),   true, false, {4, 0,   0,  true},
     infer_unpack_q4_1, infer_pack_q4_1},
    {"Q5_0",   TYPE_Q5_0,   32,  sizeof(block_q5_0),   true, false, {5, 16,  0,  false},
     infer_unpack_q5_0, infer_pack_q5_0},
    {"Q5_1",   TYPE_Q5_1,   32,  sizeof(block_q5_1),   true, false, {5, 0,   0,  true},
     infer_unpack_q5_1, infer_pack_q5_1},
    {"Q8_0",   TYPE_Q8_0,   32,  sizeof(block_q8_0),   true, false, {8, 128, 0,  false},
     infer_unpack_q8_0, infer_pack_q8_0},
    {"Q2_K",   TYPE_Q2_K,   256, sizeof(block_q2_k),   true, true,  {2, 0,   16, true},
     infer_unpack_q2_k, infer_pack_q2_k},
    {"Q3_K",   TYPE_Q3_K,   256, sizeof(block_q3_k),   true, true,  {3, 4,   16, false},
     infer_unpack_q3_k, infer_pack_q3_k},
    {"Q4_K",   TYPE_Q4_K,   256, sizeof(block_q4_k),   true, false, {4, 0,   32, true},
     infer_unpack_q4_k, infer_pack_q4_k},
    {"Q5_K",   TYPE_Q5_K,   256, sizeof(block_q5_k),   true, false, {5, 0,   32, true},
     infer_unpack_q5_k, infer_pack_q5_k},
    {"Q6_K",   TYPE_Q6_K,   256, sizeof(block_q6_k),   true, false, {6, 32,  16, false},
     infer_unpack_q6_k, infer_pack_q6_k},
    {"IQ4_NL", TYPE_IQ4_NL, 32,  sizeof(block_q4_0),   true, true,  {4, 0,   0,  false, iq4_levels},
     infer_unpack_q4_0, infer_pack_q4_0},
    {"IQ4_XS", TYPE_IQ4_XS, 256, sizeof(block_iq4_xs), true, true,  {4, 0,   32, false, iq4_levels},
     infer_unpack_iq4_xs, infer_pack_iq4_xs},

    /* Known by name and size alone. */
    {"Q8_1",    9,  32,  36},
    {"Q8_K",    15, 256, 292},
    {"IQ2_XXS", 16, 256, 66},
    {"IQ2_XS",  17, 256, 74},
    {"IQ3_XXS", 18, 256, 98},
    {"IQ1_S",   19, 256, 50},
    {"IQ3_S",   21, 256, 110},
    {"IQ2_S",   22, 256, 82},
    {"I8",      24, 1,   1},
    {"I16",     25, 1,   2},
    {"I32",     26, 1,   4},
    {"I64",     27, 1,   8},
    {"F64",     28, 1,   8},
    {"IQ1_M",   29, 256, 56},
    {"TQ1_0",   34, 256, 54},
    {"TQ2_0",   35, 256, 66},
    {"MXFP4",   39, 32,  17},
    {"NVFP4",   40, 64,  36},
    {"Q1_0",    41, 128, 18},
    {"Q2_0",    42, 64,  18},
    {"F8_E4M3", 43, 1,   1},
    {NULL},
};
/* clang-format on */

const type_info *infer_type_info(uint32_t id) {
    for (const type_info *type = types; type->name; type++)
        if ((uint32_t)type->type == id)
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
