/* OP_LINEAR. The tiles of all its products form one pool of work. */
#include <string.h>

#include "cpu/matmul.h"

static void write_outputs(const worker *w, const op *node, const tile_scratch *memory,
                          const tile_range *range, int32_t first_token, int32_t index) {
    bool is_gated = node->linear.is_gated, is_last = !is_gated || index == 1;
    for (int32_t t = 0; t < range->n_tokens; t++) {
        float *out = value_row(w, node->outputs[is_gated ? 0 : index], first_token + t) + range->first_row;
        float *sums = memory->sums + t * SUMS_STRIDE;
        if (is_gated && is_last)
            w->kernels->multiply(sums, sums, out, range->n_rows);
        if (node->inputs[1] && is_last)
            w->kernels->add(out, sums, value_row(w, node->inputs[1], first_token + t) + range->first_row,
                            range->n_rows);
        else
            memcpy(out, sums, (size_t)range->n_rows * sizeof *out);
    }
}

void infer_cpu_linear(worker *w, const op *node) {
    const int32_t n_products = node->linear.n_products;
    product products[MAX_OP_VALUES];
    for (int32_t i = 0; i < n_products; i++)
        products[i] = infer_cpu_product(w, &node->linear.products[i]);
    tile_scratch memory = infer_cpu_take_tile(w, products, n_products);
    input_set inputs = infer_cpu_prepare_value(w, products, n_products, node->inputs[0], &node->linear.norm);
    if (is_measuring(w))
        return;

    /* A gate and its partner share their tiles, so that one thread has both factors. */
    const int32_t n_outputs = node->linear.is_gated ? 1 : n_products,
                  products_per_tile = n_products / n_outputs;
    const int32_t n_token_blocks = divide_up(w->n_rows, MAX_TILE_TOKENS);
    const int32_t block_tokens = (int32_t)align_up((size_t)divide_up(w->n_rows, n_token_blocks), 4);
    int32_t n_panels = 0, n_tiles = 0;
    for (int32_t i = 0; i < n_outputs; i++)
        n_panels += count_panels(products[i].rows->n_rows);
    const int32_t tile_rows = infer_cpu_tile_rows(w, (int64_t)n_panels * n_token_blocks);
    for (int32_t i = 0; i < n_outputs; i++)
        n_tiles += divide_up(products[i].rows->n_rows, tile_rows);

    for (int64_t item; infer_team_next(&w->team, &item, (int64_t)n_tiles * n_token_blocks);) {
        int32_t first_token = (int32_t)(item / n_tiles) * block_tokens, tile = (int32_t)(item % n_tiles);
        int32_t output = 0;
        for (; tile >= divide_up(products[output].rows->n_rows, tile_rows); output++)
            tile -= divide_up(products[output].rows->n_rows, tile_rows);

        tile_range range = {.first_row = tile * tile_rows,
                            .n_rows = min_i32(tile_rows, products[output].rows->n_rows - tile * tile_rows),
                            .n_tokens = min_i32(block_tokens, w->n_rows - first_token)};
        for (int32_t i = output; i < output + products_per_tile; i++) {
            range.inputs = inputs.rows[products[i].kernel->input] + first_token;
            infer_cpu_multiply_tile(w, &memory, &products[i], &range);
            write_outputs(w, node, &memory, &range, first_token, i);
        }
    }
}
