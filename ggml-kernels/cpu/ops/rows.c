/* The ops that need neither a product nor a cache. */
#include <math.h>
#include <string.h>

#include "cpu/adapters.h"
#include "formats/rotation.h"
#include "integers.h"
#include "rope.h"

/* The block that the twin of a sparse table has in one panel. */
static const uint8_t *find_twin_block(uint8_t *room, const worker *w, const op_weight *table,
                                      const panel_layout *layout, int32_t panel, int32_t index) {
    const void *stored = find_sparse_panel(table, layout, 0, panel);
    if (table->rows.type->sparse.kind == SPARSE_BITMASK) {
        w->kernels->spread_bitmask(room, layout, stored, index, 1);
        return room;
    }
    const listed_panel *list = stored;
    for (int32_t i = 0; i < list->n_blocks; i++)
        if (list->places[i] == index)
            return listed_block(list, layout, i);
    infer_sparse_panel_blank(room, layout);
    return room;
}

static void look_up(const worker *w, float *out, const op_weight *table, int32_t row) {
    const tensor_rows *rows = &table->rows;
    if (!table->packed) {
        infer_decode_row(out, rows->type, tensor_row(rows, (size_t)row), (size_t)rows->n_cols);
        return;
    }
    const panel_layout layout = infer_panel_layout(rows->type);
    const bool is_sparse = type_is_sparse(rows->type);
    const uint8_t *panel =
        (const uint8_t *)table->packed + (is_sparse ? 0 : panel_offset(&layout, rows, 0, row / PANEL_ROWS));
    for (int32_t b = 0, first = 0; first < rows->n_cols; b++, first += layout.block_cols) {
        _Alignas(BACKEND_ALIGNMENT) uint8_t room[MAX_TWIN_BLOCK_BYTES];
        const uint8_t *block = is_sparse ? find_twin_block(room, w, table, &layout, row / PANEL_ROWS, b)
                                         : panel + block_offset(&layout, b);
        _Alignas(BACKEND_ALIGNMENT) float columns[MAX_BLOCK_SIZE][PANEL_ROWS];
        w->kernels->exact_matmul[layout.id]->expand(columns, &layout, block, 1);
        for (int32_t col = 0; col < min_i32(layout.block_cols, rows->n_cols - first); col++)
            out[first + col] = columns[col][row % PANEL_ROWS];
    }
    if (rows->type->is_rotated)
        infer_rotation_undo(out, (size_t)rows->n_cols);
    if (has_row_scales(&layout))
        w->kernels->scale(out, out, ((const float *)panel)[row % PANEL_ROWS], NULL, rows->n_cols);
}

static void compute_angles(float *out, const op *node, int32_t position) {
    const float *frequencies = node->angles.frequencies->packed;
    const int32_t n_pairs = node->angles.frequencies->rows.n_rows;
    for (int32_t i = 0; i < n_pairs; i++) {
        float angle = (float)position * frequencies[i]; /* rounded to a float, as in training */
        out[i] = cosf(angle) * node->angles.magnitude;
        out[n_pairs + i] = sinf(angle) * node->angles.magnitude;
    }
}

static void compute_row(const worker *w, const op *node, int64_t row) {
    const step_batch *batch = w->batch;
    const int32_t width = value_width(w, node->outputs[0]);
    float *out = value_row(w, node->outputs[0], row);
    switch (node->kind) {
    case OP_EMBED:
        look_up(w, out, node->embed.table, table_rows(node, batch)[row]);
        infer_cpu_adapt_embedding(w, node, (int32_t)row);
        break;
    case OP_ROPE_ANGLES: compute_angles(out, node, batch->positions[row]); break;
    case OP_SELECT:
        memcpy(out, value_row(w, node->inputs[0], batch->selected_rows[row]), (size_t)width * sizeof *out);
        break;
    case OP_NORM:
        for (int32_t length = node->norm.gain->rows.n_rows, i = 0; i < width; i += length)
            w->kernels->normalize(out + i, value_row(w, node->inputs[0], row) + i, &node->norm, length);
        break;
    default: /* OP_ROPE */
        memcpy(out, value_row(w, node->inputs[0], row), (size_t)width * sizeof *out);
        for (int32_t i = 0; i < width; i += node->rope.head_size)
            rope_turn_head(out + i, &node->rope, value_row(w, node->inputs[1], row));
    }
}

void infer_cpu_rowwise(worker *w, const op *node) {
    for (int64_t row; !is_measuring(w) && infer_team_next(&w->team, &row, w->n_rows);)
        compute_row(w, node, row);
}

void infer_cpu_elementwise(worker *w, const op *node) {
    const int64_t piece = 4096, total = (int64_t)w->n_rows * value_width(w, node->outputs[0]);
    for (int64_t item; !is_measuring(w) && infer_team_next(&w->team, &item, (total + piece - 1) / piece);) {
        int64_t first = item * piece;
        int32_t n = (int32_t)(total - first < piece ? total - first : piece);
        float *out = value_row(w, node->outputs[0], 0) + first;
        const float *x = value_row(w, node->inputs[0], 0) + first;
        switch (node->kind) {
        case OP_ADD: w->kernels->add(out, x, value_row(w, node->inputs[1], 0) + first, n); break;
        case OP_MUL: w->kernels->multiply(out, x, value_row(w, node->inputs[1], 0) + first, n); break;
        case OP_SCALE: w->kernels->scale(out, x, node->factor, NULL, n); break;
        default: w->kernels->activate(out, x, node->function, n); /* OP_ACTIVATE */
        }
    }
}

/* Sources come in runs, which are found once for a block of rows. */
static void gather_block(const worker *w, const op *node, int32_t first_row, int32_t end_row, int32_t col,
                         int32_t end_col) {
    const float *sources = node->sources->packed;
    const int32_t border = value_width(w, node->inputs[0]);
    for (int32_t length; col < end_col; col += length) {
        const int32_t source = (int32_t)sources[col];
        const bool is_second = source >= border;
        const int32_t max_length = is_second ? end_col - col : min_i32(end_col - col, border - source);
        for (length = 1; length < max_length && (int32_t)sources[col + length] == source + length;)
            length++;
        for (int32_t row = first_row; row < end_row; row++)
            memcpy(value_row(w, node->outputs[0], row) + col,
                   value_row(w, node->inputs[is_second], row) + (is_second ? source - border : source),
                   (size_t)length * sizeof(float));
    }
}

void infer_cpu_gather(worker *w, const op *node) {
    const int32_t block_rows = 16, block_cols = 2048, width = value_width(w, node->outputs[0]);
    const int32_t n_across = divide_up(width, block_cols);
    const int64_t n_blocks = (int64_t)divide_up(w->n_rows, block_rows) * n_across;
    for (int64_t item; !is_measuring(w) && infer_team_next(&w->team, &item, n_blocks);) {
        const int32_t row = (int32_t)(item / n_across) * block_rows,
                      col = (int32_t)(item % n_across) * block_cols;
        gather_block(w, node, row, min_i32(row + block_rows, w->n_rows), col,
                     min_i32(col + block_cols, width));
    }
}
