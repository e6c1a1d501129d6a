/* OP_LINEAR_BY_HEAD. Work goes head by head, and a head's input is short, so a thread prepares what it needs
 * for itself and none waits for another. */
#include <string.h>

#include "cpu/matmul.h"

void infer_cpu_linear_by_head(worker *w, const op *node) {
    const product p = infer_cpu_product(w, &node->by_head);
    const tile_scratch memory = infer_cpu_take_tile(w, &p, 1);
    const input_set inputs =
        infer_cpu_take_inputs(w, &w->own, &p, 1, (size_t)min_i32(w->n_rows, MAX_TILE_TOKENS));
    if (is_measuring(w))
        return;

    /* A piece is one head of a block of tokens. */
    const int32_t n_blocks = divide_up(w->n_rows, MAX_TILE_TOKENS), height = p.rows->n_rows;
    const int32_t block_tokens = (int32_t)align_up((size_t)divide_up(w->n_rows, n_blocks), TOKEN_MULTIPLE);
    const int64_t n_pieces = (int64_t)p.rows->n_matrices * n_blocks;
    const int32_t tile_rows = infer_cpu_tile_rows(w, n_pieces * count_panels(height));
    const int32_t n_tiles = divide_up(height, tile_rows);
    for (int64_t item, prepared = -1; infer_team_next(&w->team, &item, n_pieces * n_tiles);) {
        const int64_t piece = item / n_tiles;
        const int32_t head = (int32_t)(piece / n_blocks),
                      first_token = (int32_t)(piece % n_blocks) * block_tokens;
        const int32_t first_row = (int32_t)(item % n_tiles) * tile_rows;
        const tile_range range = {head, first_row, min_i32(tile_rows, height - first_row), inputs.rows[0],
                                  min_i32(block_tokens, w->n_rows - first_token)};
        for (int32_t t = 0; piece != prepared && t < range.n_tokens; t++)
            infer_cpu_prepare_input(w, &inputs, t,
                                    value_row(w, node->inputs[0], first_token + t) + head * p.rows->n_cols);
        prepared = piece;
        infer_cpu_multiply_tile(w, &memory, &p, &range);
        for (int32_t t = 0; t < range.n_tokens; t++)
            memcpy(value_row(w, node->outputs[0], first_token + t) + head * height + first_row,
                   memory.sums + t * SUMS_STRIDE, (size_t)range.n_rows * sizeof(float));
    }
}
