#include "common/import/packed.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "base/error.h"
#include "base/str.h"
#include "formats/half.h"
#include "models/tensors.h"

/* ---- Single values ---- */

static uint32_t word_at(const safetensor *tensor, int64_t index) {
    uint32_t word;
    memcpy(&word, (const uint8_t *)tensor->data + (size_t)index * sizeof word, sizeof word);
    return word;
}

static float float_at(const safetensor *tensor, int64_t index) {
    float value;
    size_t n_skipped = (size_t)index * (size_t)tensor->type->block_bytes;
    infer_decode_row(&value, tensor->type, (const uint8_t *)tensor->data + n_skipped, 1);
    return value;
}

static int32_t max_code(const packed_matrix *m) {
    return (1 << m->bits) - 1;
}

static int64_t count_words(const packed_matrix *m, int64_t n_values) {
    return (n_values * m->bits + 31) / 32;
}

/* Value `index` of a packed axis, out of the word that holds it. */
static int32_t field_of(const packed_matrix *m, uint32_t word, int64_t index) {
    int64_t place = m->packing == PACKING_AWQ_GEMM ? index % 2 * 4 + index % 8 / 2 : index;
    return (int32_t)(word >> (place * m->bits % 32) & (uint32_t)max_code(m));
}

static uint32_t word_of_row(const packed_matrix *m, const safetensor *tensor, int64_t line, int64_t row) {
    return word_at(tensor, line * count_words(m, m->n_rows) + row * m->bits / 32);
}

static int32_t code_at(const packed_matrix *m, int64_t row, int64_t col) {
    if (m->packing == PACKING_AWQ_GEMM)
        return field_of(m, word_of_row(m, m->codes, col, row), row);
    return field_of(m, word_at(m->codes, col * m->bits / 32 * m->n_rows + row), col);
}

static int32_t zero_at(const packed_matrix *m, int64_t group, int64_t row) {
    uint32_t word = word_of_row(m, m->zeros, group, row);
    if (m->packing == PACKING_GPTQ_V1_BORROWED)
        word += m->bits == 4 ? 0x11111111u : 0x01010101u;
    return (field_of(m, word, row) + (m->packing == PACKING_GPTQ_V1)) & max_code(m);
}

static float scale_at(const packed_matrix *m, int64_t group, int64_t row) {
    return float_at(m->scales, group * m->n_rows + row);
}

static int64_t group_at(const packed_matrix *m, int64_t col) {
    return m->groups ? (int32_t)word_at(m->groups, col) : col / m->group_size;
}

/* ---- Opening ---- */

static str module_of(const safetensor *codes) {
    return (str){codes->name, strlen(codes->name) - strlen(PACKED_SUFFIX)};
}

static infer_status fail_missing(const packed_matrix *m, const char *part, infer_error *error) {
    return FAIL(error, INFER_ERROR_FORMAT, "%.*s.%s: this tensor is missing", STR_ARGS(module_of(m->codes)),
                part);
}

static infer_status check_shape(const safetensor *tensor, const int64_t *shape, int32_t n_dims,
                                infer_error *error) {
    if (tensor->n_dims != n_dims || memcmp(tensor->shape, shape, (size_t)n_dims * sizeof *shape) != 0)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "%s: expected %s by config.json and the quantization settings, found %s", tensor->name,
                    infer_models_shape_text(shape, n_dims).text,
                    infer_models_shape_text(tensor->shape, tensor->n_dims).text);
    return INFER_OK;
}

static infer_status check_words(const safetensor *tensor, const int64_t *shape, int32_t n_dims,
                                infer_error *error) {
    if (strcmp(tensor->dtype, "I32") != 0)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s: has the dtype %s, but only I32 is read; use the original checkpoint, or a GGUF file",
                    tensor->name, tensor->dtype);
    TRY(check_shape(tensor, shape, n_dims, error));
    if (tensor->n_bytes % 4 != 0 || tensor->n_bytes / 4 != (uint64_t)tensor->n_values)
        return FAIL(error, INFER_ERROR_FORMAT, "%s has %zu bytes, which are not %" PRId64 " values of I32",
                    tensor->name, tensor->n_bytes, tensor->n_values);
    return INFER_OK;
}

static infer_status check_layout(const packed_matrix *m, infer_error *error) {
    const int64_t by_rows[] = {m->n_cols, count_words(m, m->n_rows)};
    const int64_t by_cols[] = {count_words(m, m->n_cols), m->n_rows};
    TRY(check_words(m->codes, m->packing == PACKING_AWQ_GEMM ? by_rows : by_cols, 2, error));
    TRY(check_words(m->zeros, (const int64_t[]){m->n_groups, count_words(m, m->n_rows)}, 2, error));
    if (!m->scales->type)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s: unsupported dtype %s; scales must be F32, F16 or BF16", m->scales->name,
                    m->scales->dtype);
    TRY(check_shape(m->scales, (const int64_t[]){m->n_groups, m->n_rows}, 2, error));
    return m->groups ? check_words(m->groups, &m->n_cols, 1, error) : INFER_OK;
}

/* The settings choose the exceptions by regular expressions of Python's, but the shapes tell as much. */
static infer_status take_sizes_from_shapes(packed_matrix *m, infer_error *error) {
    if (m->codes->n_dims != 2 || m->scales->n_dims != 2 || m->codes->shape[0] > m->n_cols)
        return INFER_OK; /* check_layout says what is wrong */
    m->n_groups = m->scales->shape[0];
    m->bits = (int32_t)(m->codes->shape[0] * 32 / m->n_cols);
    if (m->bits != 4 && m->bits != 8)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s: has %d bits, but only 4 and 8 are read; use the original checkpoint, or a GGUF file",
                    m->codes->name, m->bits);
    return INFER_OK;
}

static infer_status survey_columns(packed_matrix *m, infer_error *error) {
    if (m->n_cols % PACKED_BLOCK_SIZE != 0)
        m->traits |= PACKED_SPLITS_BLOCKS;
    for (int64_t col = 0; col < m->n_cols; col++) {
        int64_t group = group_at(m, col);
        if (m->groups && (group < 0 || group >= m->n_groups))
            return FAIL(error, INFER_ERROR_FORMAT,
                        "%s: puts column %" PRId64 " in group %" PRId64 ", but there are %" PRId64 " groups",
                        m->groups->name, col, group, m->n_groups);
        if (group != group_at(m, col - col % PACKED_BLOCK_SIZE))
            m->traits |= PACKED_SPLITS_BLOCKS;
    }
    return INFER_OK;
}

static infer_status survey_group(packed_matrix *m, int64_t group, bool is_symmetric, infer_error *error) {
    int32_t middle = 1 << (m->bits - 1);
    for (int64_t row = 0; row < m->n_rows; row++) {
        float scale = scale_at(m, group, row);
        int32_t zero = zero_at(m, group, row);
        if (!(fabsf(scale) * (float)max_code(m) <= F16_MAX))
            return FAIL(error, INFER_ERROR_FORMAT,
                        "%s has the scale %g for row %" PRId64 "; the weights are damaged", m->scales->name,
                        scale, row);
        /* The mark of one version's zero points under the other's name, which would shift every weight. */
        if (is_symmetric && zero != middle)
            return FAIL(error, INFER_ERROR_FORMAT,
                        "%s: has the zero point %d, but sym is true, which means %d; correct sym or "
                        "checkpoint_format (gptq or gptq_v2) in the quantization settings",
                        m->zeros->name, zero, middle);
        if (zero != middle)
            m->traits |= PACKED_ASYMMETRIC;
        if (zero == 0 && m->packing == PACKING_GPTQ_V1)
            m->traits |= PACKED_WRAPPED_ZEROS;
        if (f16_to_float(f16_from_float(scale)) != scale)
            m->traits |= PACKED_FINE_SCALES;
    }
    return INFER_OK;
}

static bool is_all_zero(const safetensor *tensor) {
    for (int64_t i = 0; tensor->type && i < tensor->n_values; i++)
        if (float_at(tensor, i) != 0)
            return false;
    return tensor->type != NULL;
}

infer_status infer_packed_open(packed_matrix *out, const safetensors *checkpoint, const safetensor *codes,
                               const quant_scheme *scheme, int64_t n_rows, int64_t n_cols,
                               infer_error *error) {
    if (!is_gptq_or_awq(scheme->packing))
        return FAIL(error, INFER_ERROR_FORMAT,
                    "%s: is quantized, but nothing says how; restore quantization_config in config.json, "
                    "or " GPTQ_SETTINGS_FILE,
                    codes->name);
    const str module = module_of(codes);
    const safetensor *bias = infer_safetensors_find_part(checkpoint, module, ".bias");
    int64_t group_size = scheme->group_size > 0 ? scheme->group_size : n_cols;
    *out = (packed_matrix){
        .codes = codes,
        .zeros = infer_safetensors_find_part(checkpoint, module, ".qzeros"),
        .scales = infer_safetensors_find_part(checkpoint, module, ".scales"),
        .groups = infer_safetensors_find_part(checkpoint, module, ".g_idx"),
        .zero_bias = bias && is_all_zero(bias) ? bias : NULL,
        .packing = scheme->packing,
        .bits = scheme->bits,
        .n_rows = n_rows,
        .n_cols = n_cols,
        .n_groups = (n_cols + group_size - 1) / group_size,
        .group_size = group_size,
    };
    if (!out->zeros || !out->scales)
        return fail_missing(out, out->zeros ? "scales" : "qzeros", error);
    if (!out->groups && (scheme->is_act_order || scheme->varies))
        return fail_missing(out, "g_idx", error);
    if (scheme->varies)
        TRY(take_sizes_from_shapes(out, error));
    TRY(check_layout(out, error));

    out->traits = out->bits == 8 ? PACKED_8_BITS : 0;
    TRY(survey_columns(out, error));
    for (int64_t group = 0; group < out->n_groups; group++)
        TRY(survey_group(out, group, scheme->is_symmetric && !scheme->varies, error));
    return INFER_OK;
}

/* ---- Reading ---- */

bool infer_packed_fits(uint32_t traits, const type_info *type) {
    if (traits & PACKED_SPLITS_BLOCKS)
        return false;
    bool is_narrow = !(traits & PACKED_8_BITS), is_symmetric = !(traits & PACKED_ASYMMETRIC);
    switch (type->type) {
    case TYPE_Q4_0: return is_narrow && is_symmetric;
    case TYPE_Q4_1:
    case TYPE_Q5_0: /* code - zero is within 15 of 0 */
    case TYPE_Q5_1: return is_narrow;
    case TYPE_Q8_0: return is_narrow || is_symmetric;
    default: return false;
    }
}

const type_info *infer_packed_type(uint32_t traits) {
    static const tensor_type by_size[] = {TYPE_Q4_0, TYPE_Q4_1, TYPE_Q8_0};
    for (size_t i = 0; i < COUNT(by_size); i++)
        if (infer_packed_fits(traits, infer_type_info(by_size[i])))
            return infer_type_info(by_size[i]);
    return NULL;
}

void infer_packed_read(float *out, const packed_matrix *matrix, int64_t row, int64_t first_col,
                       int64_t count) {
    int64_t group = -1;
    int32_t zero = 0;
    float scale = 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t next_group = group_at(matrix, first_col + i);
        if (next_group != group) {
            group = next_group;
            zero = zero_at(matrix, group, row);
            scale = scale_at(matrix, group, row);
        }
        out[i] = scale * (float)(code_at(matrix, row, first_col + i) - zero);
    }
}

/* The zero point goes into the offset, where it is rounded, or else moves the codes. */
void infer_packed_read_block(block_codes *out, const type_info *type, const packed_matrix *matrix,
                             int64_t row, int64_t first_col) {
    int64_t group = group_at(matrix, first_col);
    int32_t zero = zero_at(matrix, group, row), shift = type->codes.has_offset ? 0 : type->codes.zero - zero;
    out->scale = f16_from_float(scale_at(matrix, group, row));
    out->offset = f16_from_float(-(float)zero * f16_to_float(out->scale));
    for (int64_t i = 0; i < PACKED_BLOCK_SIZE; i++)
        out->codes[i] = (uint8_t)(code_at(matrix, row, first_col + i) + shift);
}
