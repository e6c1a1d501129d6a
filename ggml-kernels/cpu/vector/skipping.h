/* The products that skip rows or columns, for the shapes that allow it. */
#include "cpu/vector/by_column.h"

static ALWAYS_INLINE void row_tile(const row_product *job, int32_t first_token, int n_tokens,
                                   const block_shape *shape) {
    float *sums = job->sums + first_token * SUMS_STRIDE;
    const input_row *inputs = job->inputs + first_token;
    row_walk walk = {job};
    if (shape->family == PANEL_SUPER)
        super_thin_tile(sums, job->layout, job->headers, &walk, inputs, 0, job->n_blocks, n_tokens, shape);
    else
        plain_thin_tile(sums, job->layout, job->headers, &walk, inputs, 0, job->n_blocks, n_tokens, shape);
}

static ALWAYS_INLINE void row_product_of(const row_product *job, const block_shape *shape) {
    FOR_EACH_THIN_TILE(t, size, job->n_tokens, thin_tile_tokens(shape), row_tile(job, t, size, shape))
}

static void multiply_by_row(const row_product *job) {
    WITH_SKIPPING_SHAPE(job->layout->id, row_product_of, job)
}

static void multiply_by_column(const column_product *job) {
    WITH_SKIPPING_SHAPE(job->layout->id, column_product_of, job)
}
