/* OP_LINEAR. The tiles of all its products form one pool of work. */
#include <string.h>

#include "cpu/adapters.h"
#include "cpu/ops/linear.h"

enum {
    MIN_TILES_PER_THREAD = 4,
    MIN_BLOCK_TOKENS = 32 /* fewer do not repay unpacking the weights once more */
};

void infer_cpu_write_outputs(const worker *w, const op *node, float *sums, const tile_range *range,
                             int32_t first_token, int32_t index) {
    const bool is_gated = node->linear.is_gated, is_last = !is_gated || index == 1;
    for (int32_t t = first_token; t < first_token + range->n_tokens; t++, sums += SUMS_STRIDE) {
        float *out = value_row(w, node->outputs[is_gated ? 0 : index], t) + range->first_row;
        if (index == 0 && is_masked(node, w->batch, t))
            w->kernels->silence(sums, node->linear.mask, range->n_rows);
        if (is_gated && is_last)
            (has_mask(node) ? w->kernels->gate : w->kernels->multiply)(sums, out, sums, range->n_rows);
        if (node->inputs[1] && is_last)
            w->kernels->add(out, sums, value_row(w, node->inputs[1], t) + range->first_row, range->n_rows);
        else
            memcpy(out, sums, (size_t)range->n_rows * sizeof *out);
    }
}

/* How the outputs of an op are cut into tiles. A gate and its partner share theirs, so that one thread has
 * both factors. */
typedef struct tiling {
    int32_t n_token_blocks, block_tokens;
    int32_t tile_rows;
    int32_t first_tile[MAX_OP_VALUES + 1]; /* of each output, then the end */
    int32_t n_tiles;                       /* per block of tokens */
} tiling;

/* A mask chooses within a whole group, and a band is unpacked whole. */
static bool needs_full_tiles(const op *node, const product *products) {
    bool is_by_column = false;
    for (int32_t i = 0; i < node->linear.n_products; i++)
        is_by_column |= products[i].order == BY_COLUMN;
    return is_by_column || has_mask(node);
}

static tiling plan_tiles(const worker *w, const op *node, const product *products) {
    int32_t n_panels = 0, n_blocks = divide_up(w->n_rows, MAX_TILE_TOKENS);
    for (int i = 0; i < MAX_OP_VALUES; i++)
        n_panels += count_panels(value_width(w, node->outputs[i]));
    tiling t = {.tile_rows = infer_cpu_tile_rows(w, (int64_t)n_panels * n_blocks)};
    if (needs_full_tiles(node, products)) { /* then the threads get their shares by tokens */
        const int32_t n_wanted =
            divide_up(MIN_TILES_PER_THREAD * w->team.n_threads * MAX_TILE_PANELS, n_panels);
        n_blocks = max_i32(n_blocks, min_i32(n_wanted, w->n_rows / MIN_BLOCK_TOKENS));
        t.tile_rows = MAX_TILE_PANELS * PANEL_ROWS;
    }
    t.block_tokens = (int32_t)align_up((size_t)divide_up(w->n_rows, n_blocks), TOKEN_MULTIPLE);
    t.n_token_blocks = divide_up(w->n_rows, t.block_tokens);
    for (int i = 0; i < MAX_OP_VALUES; i++)
        t.first_tile[i + 1] = t.first_tile[i] + divide_up(value_width(w, node->outputs[i]), t.tile_rows);
    t.n_tiles = t.first_tile[MAX_OP_VALUES];
    return t;
}

void infer_cpu_linear(worker *w, const op *node) {
    const int32_t n_products = node->linear.n_products;
    product products[MAX_OP_VALUES];
    for (int32_t i = 0; i < n_products; i++)
        products[i] = infer_cpu_product(w, &node->linear.products[i]);
    tile_scratch memory = infer_cpu_take_tile(w, products, n_products);
    adapted_op adapted;
    const uint32_t phase = w->team.phase;
    const bool has_adapters = infer_cpu_reduce_inputs(&adapted, w, node, products);
    input_set inputs = infer_cpu_prepare_value(w, products, n_products, node->inputs[0], &node->linear.norm);
    if (has_adapters && w->team.phase == phase) /* so few rows were prepared without a barrier */
        infer_team_barrier(&w->team);
    if (infer_cpu_skip_quiet_neurons(w, node, &inputs, &memory) || is_measuring(w))
        return;

    const tiling t = plan_tiles(w, node, products);
    for (int64_t item; infer_team_next(&w->team, &item, (int64_t)t.n_tiles * t.n_token_blocks);) {
        int32_t first_token = (int32_t)(item / t.n_tiles) * t.block_tokens,
                tile = (int32_t)(item % t.n_tiles);
        for (int32_t i = 0; i < n_products; i++) {
            int32_t output = node->linear.is_gated ? 0 : i;
            if (tile < t.first_tile[output] || tile >= t.first_tile[output + 1])
                continue;
            int32_t first_row = (tile - t.first_tile[output]) * t.tile_rows;
            tile_range range = {0,
                                first_row,
                                min_i32(t.tile_rows, products[i].rows->n_rows - first_row),
                                inputs.rows[i] + first_token,
                                min_i32(t.block_tokens, w->n_rows - first_token),
                                .first_token = first_token};
            infer_cpu_multiply_tile(w, &memory, &products[i], &range);
            infer_cpu_write_outputs(w, node, memory.sums, &range, first_token, i);
        }
    }
}
