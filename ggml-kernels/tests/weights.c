#include "weights.h"

#include <stdlib.h>

#include "formats/sparse.h"

enum {
    MAX_BLOCK_BYTES = 2 * MAX_BLOCK_SIZE,
    N_SMALL_E4M3 = 32 /* those below 1/8 */
};

const type_info *next_type(const type_info *type) {
    do
        type = infer_type_next(type);
    while (type && !is_chosen("INFER_TEST_TYPE", type->name));
    return type;
}

/* ---- Rows in the file's layout ---- */

/* The lowest or highest sub-scale and sub-offset that the type can store, found by trying every byte. */
static void set_extreme_factors(block_codes *fields, const type_info *type, bool is_high_scale,
                                bool is_high_offset) {
    int8_t scale = 0, offset = 0;
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        uint8_t bytes[MAX_BLOCK_BYTES];
        block_codes probe = {0};
        type->unpack(&probe, memset(bytes, byte, sizeof bytes), 1);
        if (byte == 0 || (probe.sub_scales[0] > scale) == is_high_scale)
            scale = probe.sub_scales[0];
        offset = (probe.sub_offsets[0] > offset) == is_high_offset ? probe.sub_offsets[0] : offset;
    }
    memset(fields->sub_scales, scale, sizeof fields->sub_scales);
    memset(fields->sub_offsets, offset, sizeof fields->sub_offsets);
}

/* Gives all weights the same code, or all entries the same index. `choice` counts the ways to do so. */
static void set_uniform_codes(block_codes *fields, const codebook *book, int32_t choice) {
    if (!book) {
        memset(fields->codes, choice, sizeof fields->codes);
        return;
    }
    for (size_t i = 0; i < COUNT(fields->indexes); i++)
        fields->indexes[i] = (uint16_t)(choice % book->n_entries);
    memset(fields->signs, choice < book->n_entries ? 0 : 0xFF, sizeof fields->signs);
}

static int sum_of_levels(const code_format *format, int32_t choice) {
    const codebook *book = format->book;
    if (!book)
        return format->levels ? format->levels[choice] : choice;
    const uint32_t entry = book->entries[choice % book->n_entries], sign = choice < book->n_entries ? 0 : 8;
    int sum = 0;
    for (int i = 0; i < book->entry_size; i++)
        sum += format->levels[entry_code(entry, i) | sign];
    return sum;
}

static void set_extreme_codes(block_codes *fields, const code_format *format, bool is_high) {
    const codebook *book = format->book;
    const int32_t n_choices =
        book ? book->n_entries * (book->signs == SIGNS_NONE ? 1 : 2) : 1 << format->bits;
    int32_t best = 0;
    int best_sum = sum_of_levels(format, best);
    for (int32_t choice = 1; choice < n_choices; choice++) {
        const int sum = sum_of_levels(format, choice);
        if ((sum > best_sum) == is_high) {
            best = choice;
            best_sum = sum;
        }
    }
    set_uniform_codes(fields, book, best);
}

/* The nearest that the type can store. An E8M0 scale has neither a sign nor a 0, and backends flush its two
 * subnormals. */
static uint16_t scale_bits(const type_info *type, float scale) {
    return type->codes.scales == SCALE_E8M0 ? (uint16_t)(float_to_bits(fmaxf(fabsf(scale), 0x1p-125f)) >> 23)
                                            : f16_from_float(scale);
}

static void write_extreme_row(uint8_t *out, const type_info *type, int32_t n_cols, size_t row) {
    static const float scales[] = {F16_MAX, 0, -0x1p-24f};
    block_codes fields = {.scale = scale_bits(type, scales[row / 8 % 3]),
                          .offset = f16_from_float(scales[row / 8 % 3] * (row & 4 ? 1.0f : -1.0f))};
    set_extreme_codes(&fields, &type->codes, row & 1);
    set_extreme_factors(&fields, type, row & 2, (row & 6) != 2);
    if (type->codes.scales == SCALE_E4M3 && row >= 8) /* without a scale to vary, show every exponent */
        for (size_t s = 0; s < MAX_SUB_BLOCKS; s++)
            fields.sub_scales[s] = (int8_t)(row % 16 * 8 + (row + s) % 8);
    memcpy(out, &scales[row / 8 % 3], type_header_bytes(type));
    for (int32_t col = 0; col < n_cols; col += type->block_size)
        type->pack(out + type_row_bytes(type, (size_t)col), &fields);
}

/* The span of a type's levels, as a power of 2. */
static float count_levels(const type_info *type) {
    const int8_t *levels = type->codes.levels;
    int span = levels ? 2 : 1 << type->codes.bits;
    for (int code = 0; levels && code < 16; code++)
        while (span <= 2 * abs(levels[code]))
            span *= 2;
    return (float)span;
}

/* Random bytes reach every code and factor, which an encoder would not. */
static void write_random_block(rig *r, uint8_t *out, const type_info *type, float magnitude) {
    for (int32_t i = 0; i < type->block_bytes; i++)
        out[i] = (uint8_t)random_below(r, 256);
    block_codes fields;
    type->unpack(&fields, out, 1);
    magnitude /= type->codes.sub_block_size ? 32 : 1;
    const float step = magnitude * (float)(1 << type->codes.scale_shift) / count_levels(type);
    fields.scale = scale_bits(type, random_between(r, -4, 4) * step);
    fields.offset = f16_from_float(random_between(r, -1, 1) * magnitude);
    for (int s = 0; type->codes.scales == SCALE_E4M3 && s < MAX_SUB_BLOCKS; s++)
        fields.sub_scales[s] = (int8_t)random_below(r, N_SMALL_E4M3);
    type->pack(out, &fields);
}

static void write_random_row(rig *r, uint8_t *out, const type_info *type, int32_t n_cols, float magnitude) {
    if (type_header_bytes(type) > 0) {
        const float largest_step = type->codes.levels ? 127 : 16;
        const float scale = random_between(r, -4, 4) * magnitude / count_levels(type) / largest_step;
        memcpy(out, &scale, sizeof scale);
    }
    for (int32_t col = 0; col < n_cols; col += type->block_size)
        write_random_block(r, out + type_row_bytes(type, (size_t)col), type, magnitude);
}

static void write_random_floats(rig *r, uint8_t *out, const type_info *type, size_t n, float low,
                                float high) {
    for (size_t i = 0; i < n; i++)
        infer_encode_row(out + type_row_bytes(type, i), type, &(float){random_between(r, low, high)}, 1);
}

static void write_row(rig *r, uint8_t *out, const matrix_spec *spec, size_t row) {
    const type_info *type = spec->type;
    const float magnitude = 1 / sqrtf((float)spec->n_cols);
    if (type->type == TYPE_F8_E4M3)
        for (int32_t col = 0; col < spec->n_cols; col++)
            out[col] =
                (uint8_t)(random_below(r, spec->is_extreme ? 0x7F : N_SMALL_E4M3) | random_below(r, 2) << 7);
    else if (!type->unpack)
        write_random_floats(r, out, type, (size_t)spec->n_cols, -magnitude, magnitude);
    else if (spec->is_extreme)
        write_extreme_row(out, type, spec->n_cols, row);
    else
        write_random_row(r, out, type, spec->n_cols, magnitude);
}

static void write_mask(rig *r, uint8_t *out, const matrix_spec *spec, size_t tile) {
    const uint32_t capacity = spec->type->sparse.capacity;
    const uint32_t densities[] = {capacity, FULL_CAPACITY, capacity / 2, 0, capacity};
    const size_t n_bytes = sparse_mask_bytes(&spec->type->sparse, (size_t)spec->n_cols);
    memset(out, 0, n_bytes);
    for (size_t bit = 0; bit < 8 * n_bytes; bit++)
        if (!spec->is_in_pairs || tile == 1)
            out[bit / 8] |= (random_below(r, FULL_CAPACITY) < densities[tile % COUNT(densities)]) << bit % 8;
        else if (bit % 2)
            out[bit / 8] |= 1 << ((bit & 4) + random_below(r, 4));
}

/* The scales and the first units of a twin's row go under a random mask. `row` counts through all matrices.
 */
static void write_sparse_row(rig *r, uint8_t *out, uint8_t *twin_row, const tensor_rows *rows,
                             matrix_spec spec, size_t row) {
    const sparse_format *format = &rows->type->sparse;
    const size_t n_cols = (size_t)spec.n_cols, mask_bytes = sparse_mask_bytes(format, n_cols);
    const size_t in_matrix = row % (size_t)spec.n_rows, in_tile = in_matrix % SPARSE_TILE_ROWS;
    if (format->kind == SPARSE_BLOCKS && in_tile > 0)
        memcpy(out, tensor_row(rows, row - in_tile), mask_bytes);
    else
        write_mask(r, out, &spec, in_matrix / SPARSE_TILE_ROWS);

    spec.type = type_dense(spec.type);
    write_row(r, twin_row, &spec, row);
    const size_t group_bytes = (size_t)rows->type->block_bytes,
                 units_bytes = group_bytes - format->scale_bytes;
    for (size_t g = 0; g < n_cols / SPARSE_GROUP_COLS; g++)
        memcpy(out + mask_bytes + g * format->scale_bytes, twin_row + g * group_bytes, format->scale_bytes);
    for (size_t i = 0; i < sparse_room(format, n_cols) * format->unit_bytes; i++)
        out[sparse_room_offset(format, n_cols) + i] =
            twin_row[i / units_bytes * group_bytes + format->scale_bytes + i % units_bytes];
}

/* ---- Weights ---- */

/* One block, as it is stored. */
static void decode_block(float *values, float *reaches, const type_info *type, const uint8_t *block,
                         float row_scale) {
    const code_format format = type->codes;
    block_codes fields = {.sub_scales = {1}, .sub_offsets = {1}};
    type->unpack(&fields, block, 1);
    const int32_t run = format.sub_block_size ? format.sub_block_size : type->block_size;
    const float n_levels = count_levels(type);
    for (int32_t s = 0; s < type->block_size / run; s++) {
        const float reach = fabsf(infer_decode_scale(&format, &fields, s)) * n_levels +
                            fabsf(infer_decode_offset(&format, &fields, s));
        for (int32_t i = 0; i < run; i++)
            *reaches++ = reach * fabsf(row_scale);
    }
    if (!type->is_rotated)
        return;
    infer_decode_codes(values, type, &fields);
    for (int32_t i = 0; i < type->block_size; i++)
        values[i] *= row_scale;
}

/* From the bytes of its twin, if it has one. */
static void decode_row(weight *w, size_t row, const uint8_t *bytes) {
    const type_info *type = type_dense(w->base.rows.type);
    const size_t n_cols = (size_t)w->base.rows.n_cols;
    infer_decode_row(w->floats + row * n_cols, type, bytes, n_cols);
    for (size_t i = row * n_cols; i < (row + 1) * n_cols; i += (size_t)type->block_size) {
        if (type->unpack)
            decode_block(w->stored + i, w->reach + i, type, bytes + type_row_bytes(type, i - row * n_cols),
                         type_row_scale(type, bytes));
        else
            w->reach[i] = fabsf(w->floats[i]);
    }
    float largest = 0;
    for (size_t i = row * n_cols; i < (row + 1) * n_cols; i++)
        largest = w->reach[i] > largest ? w->reach[i] : largest;
    w->largest_reach[row] = largest;
}

/* In pieces, from the last, so that one which spills into its successor is caught. */
static void pack_weight(rig *r, weight *w) {
    const tensor_rows *rows = &w->base.rows;
    const size_t n_bytes = r->device->packed_bytes(r->device, &w->base);
    if (n_bytes == 0)
        return;
    w->packed = w->base.packed = take_device_memory(r, n_bytes);
    const int32_t piece_rows = PACK_ROW_MULTIPLE * (r->gpu ? rows->n_rows / 256 + 1 : 1);
    for (int32_t matrix = rows->n_matrices - 1; matrix >= 0; matrix--) {
        for (int32_t end = rows->n_rows, first; end > 0; end = first) {
            first = (end - 1) / piece_rows * piece_rows;
            expect_no_fault(r,
                            r->device->pack(r->device, &w->base, matrix, first, end - first, r->gpu ? 1 : 3));
        }
    }
}

static weight *add_weight(rig *r, tensor_rows rows, weight_use use) {
    const size_t n = (size_t)rows.n_matrices * (size_t)rows.n_rows * (size_t)rows.n_cols;
    weight *w = take_memory(r, 1, sizeof *w);
    *w = (weight){{rows, use},
                  take_memory(r, n, sizeof(float)),
                  take_memory(r, n, sizeof(float)),
                  take_memory(r, n / (size_t)rows.n_cols, sizeof(float)),
                  .next = r->weights};
    w->stored = rows.type->is_rotated ? take_memory(r, n, sizeof(float)) : w->floats;
    return r->weights = w;
}

static uint8_t *take_unaligned(rig *r, size_t n_bytes) {
    return (uint8_t *)take_memory(r, n_bytes + 1, 1) + 1;
}

const op_weight *add_matrix(rig *r, matrix_spec spec) {
    const size_t n_matrices = spec.n_matrices ? (size_t)spec.n_matrices : 1,
                 n_rows = n_matrices * (size_t)spec.n_rows;
    const size_t run = spec.run_rows ? (size_t)spec.run_rows : n_rows;
    const size_t gap = spec.run_rows ? (size_t)spec.period_rows - run : 0;
    const size_t row_bytes = type_row_bytes(spec.type, (size_t)spec.n_cols);
    uint8_t *data = take_unaligned(r, (n_rows + (n_rows - 1) / run * gap) * row_bytes);
    weight *w = add_weight(r,
                           (tensor_rows){spec.type, data, spec.n_cols, spec.n_rows, (int32_t)n_matrices,
                                         (int32_t)run, (int32_t)(run + gap)},
                           spec.is_table ? WEIGHT_TABLE : WEIGHT_MATRIX);
    w->is_extreme = spec.is_extreme;
    w->base.skips = spec.skips;
    uint8_t *twin_row = take_memory(r, (size_t)spec.n_cols, type_is_sparse(spec.type) * sizeof(uint16_t));
    for (size_t row = 0; row < n_rows; row++) {
        uint8_t *bytes = data + (row + row / run * gap) * row_bytes;
        if (type_is_sparse(spec.type)) {
            write_sparse_row(r, bytes, twin_row, &w->base.rows, spec, row);
            infer_sparse_spread(twin_row, spec.type, bytes, (size_t)spec.n_cols);
            decode_row(w, row, twin_row);
            continue;
        }
        write_row(r, bytes, &spec, row);
        if (!spec.type->is_rotated)
            memset(bytes, 0, type_row_bytes(spec.type, (size_t)spec.n_zero_cols));
        decode_row(w, row, bytes);
    }
    pack_weight(r, w);
    return &w->base;
}

const op_weight *add_twin(rig *r, const op_weight *sparse) {
    tensor_rows rows = sparse->rows;
    rows.type = type_dense(rows.type);
    rows.run_rows = rows.period_rows = rows.n_rows * rows.n_matrices;
    const size_t row_bytes = type_row_bytes(rows.type, (size_t)rows.n_cols);
    uint8_t *data = take_unaligned(r, (size_t)rows.run_rows * row_bytes);
    rows.data = data;
    weight *w = add_weight(r, rows, sparse->use);
    for (size_t row = 0; row < (size_t)rows.run_rows; row++, data += row_bytes) {
        infer_sparse_spread(data, sparse->rows.type, tensor_row(&sparse->rows, row), (size_t)rows.n_cols);
        decode_row(w, row, data);
    }
    pack_weight(r, w);
    return &w->base;
}

const op_weight *add_floats(rig *r, int32_t n_rows, int32_t n_cols, float low, float high) {
    static const tensor_type types[] = {TYPE_F32, TYPE_F16, TYPE_BF16};
    const type_info *type = infer_type_info(types[random_below(r, COUNT(types))]);
    const size_t n = (size_t)n_rows * (size_t)n_cols;
    uint8_t *data = take_unaligned(r, type_row_bytes(type, n));
    write_random_floats(r, data, type, n, low, high);
    weight *w = add_weight(r, (tensor_rows){type, data, n_cols, n_rows, 1, n_rows, n_rows}, WEIGHT_FLOATS);
    infer_decode_row(w->floats, type, data, n);
    pack_weight(r, w);
    return &w->base;
}

const op_weight *add_given_floats(rig *r, const float *data, int32_t n_rows, int32_t n_cols) {
    const tensor_rows rows = {
        infer_type_info(TYPE_F32), (const uint8_t *)data, n_cols, n_rows, 1, n_rows, n_rows};
    weight *w = add_weight(r, rows, WEIGHT_FLOATS);
    memcpy(w->floats, data, (size_t)n_rows * (size_t)n_cols * sizeof *data);
    pack_weight(r, w);
    return &w->base;
}

const op_weight *add_map(rig *r, int32_t n_cols) {
    float *data = take_memory(r, 2 * (size_t)n_cols, sizeof *data);
    for (int32_t col = 0; col < n_cols; col++) {
        const uint32_t other = random_below(r, (uint32_t)col + 1);
        data[col] = data[other];
        data[other] = (float)col;
        data[n_cols + col] = random_between(r, 0.25f, 2) * (random_below(r, 2) ? 1.0f : -1.0f);
    }
    return add_given_floats(r, data, 2, n_cols);
}

norm_step add_norm(rig *r, int32_t length, bool is_layer_norm) {
    const op_weight *gain = add_floats(r, length, 1, -2, 2);
    return (norm_step){gain, is_layer_norm ? add_floats(r, length, 1, -1, 1) : NULL, 1e-3f, is_layer_norm};
}

bool use_packed_matrices(rig *r, bool is_packed) {
    bool has_matrix = false;
    r->is_unpacked = !is_packed;
    for (weight *w = r->weights; w && !r->gpu; w = w->next) {
        if (w->base.use == WEIGHT_MATRIX) {
            w->base.packed = is_packed ? w->packed : NULL;
            has_matrix = true;
        }
    }
    return has_matrix;
}
