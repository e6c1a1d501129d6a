/* Reads the rows of an imported tensor, by its recipe. */
#include <math.h>

#include "common/import/recipe.h"

enum {
    MXFP4_BLOCK_SIZE = 32
};

static int64_t regrouped(const regrouping *order, int64_t index) {
    if (!order->run || index < order->first)
        return index;
    int64_t run = (index - order->first) / order->run, in_group = run % (order->a * order->b);
    int64_t source_run = run - in_group + in_group % order->a * order->b + in_group / order->a;
    return index + (source_run - run) * order->run;
}

static int64_t source_index(const source_axis *axis, int64_t index) {
    return axis->first + regrouped(&axis->order, index) * axis->step;
}

/* How many from `index` on are neighbours in the source too, of `length` in all. */
static int64_t run_length(const source_axis *axis, int64_t index, int64_t length) {
    const regrouping *order = &axis->order;
    return axis->step > 1 ? 1 : !order->run ? length : index < order->first ? order->first : order->run;
}

typedef struct row_origin {
    int64_t source, row;
} row_origin;

static row_origin trace_row(const gguf_tensor *tensor, const tensor_recipe *recipe, int64_t row) {
    int64_t matrix = row / tensor->shape[1], in_matrix = source_index(&recipe->rows, row % tensor->shape[1]);
    return recipe->n_sources > 1 ? (row_origin){matrix, in_matrix}
                                 : (row_origin){0, matrix * recipe->rows.length + in_matrix};
}

/* A checkpoint has each block's exponent in a tensor apart, and neighbouring codes in one byte, the low half
 * first. */
static void unpack_mxfp4(block_codes *out, const tensor_recipe *recipe, int64_t row, int64_t first_col) {
    const int64_t block = (row * recipe->cols.length + first_col) / MXFP4_BLOCK_SIZE;
    const uint8_t *bytes = (const uint8_t *)recipe->sources[0]->data + block * (MXFP4_BLOCK_SIZE / 2);
    out->scale = ((const uint8_t *)recipe->mxfp4_scales->data)[block];
    for (int i = 0; i < MXFP4_BLOCK_SIZE; i++)
        out->codes[i] = bytes[i / 2] >> i % 2 * 4 & 15;
}

/* By their place in one source, and within one of its rows. */
static infer_status read_floats(float *out, const tensor_recipe *recipe, int64_t source, int64_t first,
                                int64_t count, infer_error *error) {
    return recipe->fp8 && recipe->fp8[source].values
               ? infer_fp8_read(out, &recipe->fp8[source], first, count, error)
               : infer_safetensors_read(out, recipe->sources[source], first, count, error);
}

static infer_status read_run(float *out, const tensor_recipe *recipe, row_origin from, int64_t first_col,
                             int64_t count, infer_error *error) {
    if (recipe->packed && recipe->packed[from.source].codes) {
        infer_packed_read(out, &recipe->packed[from.source], from.row, first_col, count);
        return INFER_OK;
    }
    if (recipe->mxfp4_scales) {
        block_codes block;
        for (int64_t col = 0; col < count; col += MXFP4_BLOCK_SIZE) {
            unpack_mxfp4(&block, recipe, from.row, first_col + col);
            infer_decode_codes(out + col, infer_type_info(TYPE_MXFP4), &block);
        }
        return INFER_OK;
    }
    if (recipe->ternary.source)
        return infer_ternary_read(out, &recipe->ternary, from.row, first_col, count, error);
    return read_floats(out, recipe, from.source, from.row * recipe->cols.length + first_col, count, error);
}

static infer_status read_row(float *out, const gguf_tensor *tensor, const tensor_recipe *recipe, int64_t row,
                             infer_error *error) {
    const int64_t n_cols = tensor->shape[0];
    const row_origin from = trace_row(tensor, recipe, row);
    for (int64_t col = 0, count; col < n_cols; col += count) {
        count = run_length(&recipe->cols, col, n_cols);
        TRY(read_run(out + col, recipe, from, source_index(&recipe->cols, col), count, error));
    }
    if (recipe->transforms & (ADD_ONE | NEGATE_EXP))
        for (int64_t col = 0; col < n_cols; col++)
            out[col] = recipe->transforms & ADD_ONE ? out[col] + 1 : -expf(out[col]);
    return INFER_OK;
}

/* The wanted rows are nearby columns of the source, so a strip of them is read from each of its rows. */
static infer_status read_transposed(float *out, const gguf_tensor *tensor, const tensor_recipe *recipe,
                                    int64_t first_row, int64_t n_rows, infer_error *error) {
    float strip[128];
    const source_axis *rows = &recipe->rows, *cols = &recipe->cols;
    const int64_t n_cols = tensor->shape[0], per_strip = (int64_t)COUNT(strip) / rows->step;
    for (int64_t done = 0, count; done < n_rows; done += count) {
        const int64_t matrix = (first_row + done) / tensor->shape[1],
                      row = (first_row + done) % tensor->shape[1];
        count = n_rows - done < per_strip ? n_rows - done : per_strip;
        count = tensor->shape[1] - row < count ? tensor->shape[1] - row : count;
        for (int64_t col = 0; col < n_cols; col++) {
            const int64_t first =
                (matrix * cols->length + source_index(cols, col)) * rows->length + source_index(rows, row);
            TRY(read_floats(strip, recipe, 0, first, (count - 1) * rows->step + 1, error));
            for (int64_t i = 0; i < count; i++)
                out[(done + i) * n_cols + col] = strip[i * rows->step];
        }
    }
    return INFER_OK;
}

infer_status infer_import_read_rows(float *out, const tensor_import *self, size_t tensor, int64_t first_row,
                                    int64_t n_rows, infer_error *error) {
    const gguf_tensor *wanted = &self->tensors[tensor];
    const tensor_recipe *recipe = &self->recipes[tensor];
    if (recipe->computed) {
        memcpy(out, recipe->computed, (size_t)(n_rows * wanted->shape[0]) * sizeof *out);
        return INFER_OK;
    }
    if (recipe->transforms & TRANSPOSE)
        return read_transposed(out, wanted, recipe, first_row, n_rows, error);
    for (int64_t i = 0; i < n_rows; i++)
        TRY(read_row(out + i * wanted->shape[0], wanted, recipe, first_row + i, error));
    return INFER_OK;
}

/* Scales and zero points lie beside their codes, and so go with them. */
void infer_import_discard(const tensor_import *self, size_t tensor) {
    const tensor_recipe *recipe = &self->recipes[tensor];
    for (int64_t i = 0; i < recipe->n_sources; i++)
        if (i == 0 || recipe->sources[i]->shard != recipe->sources[i - 1]->shard)
            infer_safetensors_discard(self->checkpoint, recipe->sources[i]);
}

bool infer_import_is_packed(uint32_t *traits, const tensor_import *self, size_t tensor) {
    *traits = self->recipes[tensor].traits;
    return self->recipes[tensor].packed != NULL;
}

bool infer_import_keeps_codes(const tensor_import *self, size_t tensor, const type_info *type) {
    const tensor_recipe *recipe = &self->recipes[tensor];
    return recipe->packed ? infer_packed_fits(recipe->traits, type)
                          : recipe->mxfp4_scales && type->type == TYPE_MXFP4;
}

/* In GPTQ and AWQ neighbouring rows share cache lines, so the inner loop is over rows. */
void infer_import_read_blocks(uint8_t *out, const type_info *type, const tensor_import *self, size_t tensor,
                              int64_t first_row, int64_t n_rows) {
    const gguf_tensor *wanted = &self->tensors[tensor];
    const tensor_recipe *recipe = &self->recipes[tensor];
    size_t row_bytes = type_row_bytes(type, (size_t)wanted->shape[0]);
    for (int64_t col = 0; col < wanted->shape[0]; col += type->block_size, out += type->block_bytes) {
        int64_t source_col = source_index(&recipe->cols, col);
        for (int64_t i = 0; i < n_rows; i++) {
            const row_origin from = trace_row(wanted, recipe, first_row + i);
            block_codes block;
            if (recipe->packed)
                infer_packed_read_block(&block, type, &recipe->packed[from.source], from.row, source_col);
            else
                unpack_mxfp4(&block, recipe, from.row, source_col);
            type->pack(out + (size_t)i * row_bytes, &block);
        }
    }
}
