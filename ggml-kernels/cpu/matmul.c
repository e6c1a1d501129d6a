#include "cpu/matmul.h"

#include <string.h>

#include "cpu/adapters.h"
#include "cpu/supply.h"

enum {
    MAX_THIN_TOKENS = 16, /* up to here, reading the weights takes a good part of the time */
    THIN_CHUNK_COLS = 256,
    TILES_PER_THREAD = 16,   /* enough that the last one to finish wastes little */
    MIN_PAIRS_PER_THREAD = 4 /* from here on, what kernels gain by pairs of panels outweighs that */
};

product infer_cpu_product(worker *w, const product_step *step) {
    panel_layout layout = infer_panel_layout(step->matrix->rows.type);
    const matmul_choice choice = choose_matmul(w->kernels, &layout, w->program->options.activation_bits);
    void *tables = scratch_take(&w->own, 1, choice.kernel->table_bytes);
    if (choice.kernel->make_tables && !is_measuring(w)) {
        choice.kernel->make_tables(tables, &layout);
        layout.tables = tables;
    }
    return (product){step,
                     &step->matrix->rows,
                     layout,
                     choice.kernel,
                     choice.batch_kernel,
                     step->matrix->packed ? order_of(step->matrix, &layout) : IN_PANELS,
                     w->kernels};
}

static const matmul_kernel *kernel_for(const product *p, int32_t n_tokens) {
    return p->batch_kernel && n_tokens >= p->batch_kernel->min_tokens ? p->batch_kernel : p->kernel;
}

tile_scratch infer_cpu_take_tile(worker *w, const product *products, int32_t n_products) {
    const int32_t n_tokens = min_i32(w->n_rows, MAX_TILE_TOKENS);
    size_t largest_chunk = 0;
    for (const product *p = products; p < products + n_products; p++) {
        const matmul_kernel *kernel = kernel_for(p, n_tokens);
        const int32_t gathered_cols = p->order == AS_LIST ? p->rows->n_cols : kernel->chunk_cols;
        if (kernel->needs_even_inputs && input_stride(kernel, gathered_cols) > largest_chunk)
            largest_chunk = input_stride(kernel, gathered_cols);
    }
    tile_scratch memory;
    memory.expanded = scratch_take(&w->own, 2, MAX_EXPANDED_BYTES);
    memory.sums = scratch_take(&w->own, (size_t)n_tokens, SUMS_STRIDE * sizeof(float));
    memory.panel = infer_cpu_take_panel_room(w, products, n_products);
    memory.gathered = scratch_take(&w->own, (size_t)n_tokens, largest_chunk);
    return memory;
}

int32_t infer_cpu_tile_rows(const worker *w, int64_t n_panels) {
    const int64_t per_thread = n_panels / w->team.n_threads;
    if (w->team.n_threads == 1 || per_thread >= TILES_PER_THREAD * MAX_TILE_PANELS)
        return MAX_TILE_PANELS * PANEL_ROWS;
    if (per_thread < 2 * MIN_PAIRS_PER_THREAD)
        return PANEL_ROWS;
    return max_i32(1, (int32_t)per_thread / (2 * TILES_PER_THREAD)) * 2 * PANEL_ROWS;
}

/* Two rounds of a full gemv cost less than expanding, and so do three of a lone token, unless each has to
 * look up a codebook. */
static bool takes_gemv(const product *p, const matmul_kernel *kernel, int32_t n_tokens) {
    const block_shape *shape = &block_shapes[p->layout.id];
    const int32_t at_once = count_gemv_tokens(shape, kernel->is_thin_for_all);
    return kernel->gemv && n_tokens <= (shape->has_book ? at_once : max_i32(3, 2 * at_once));
}

static bool has_bitmask_gemv(const product *p) {
    return p->order == AS_BITMASK && p->layout.id == PLAIN_8;
}

/* In one call of multiply_chunk. */
static int32_t count_chunk_panels(const product *p, const tile_range *range, int32_t row) {
    const matmul_kernel *kernel = kernel_for(p, range->n_tokens);
    const bool takes_pairs = kernel->paired_gemm && !takes_gemv(p, kernel, range->n_tokens);
    return takes_pairs && range->n_rows - row > PANEL_ROWS ? 2 : 1;
}

/* The blocks of a panel or two, from `first` on, times `inputs` from `first_input` on. */
static void multiply_chunk(const tile_scratch *memory, const product *p, const tile_range *range, int32_t row,
                           const input_row *inputs, int32_t first_input, int32_t first, int32_t n_blocks) {
    const matmul_kernel *kernel = kernel_for(p, range->n_tokens);
    const bool is_direct = takes_gemv(p, kernel, range->n_tokens);
    if (is_direct && has_bitmask_gemv(p)) {
        p->table->bitmask_gemv(memory->sums + row, &p->layout, sparse_panel_at(p, range, row), inputs,
                               range->n_tokens, first, n_blocks);
        return;
    }
    const int32_t n_panels = count_chunk_panels(p, range, row);
    const bool expands = !is_direct && kernel->expand;
    for (int32_t i = 0; expands && i < n_panels; i++)
        kernel->expand(
            (char *)memory->expanded + i * MAX_EXPANDED_BYTES, &p->layout,
            infer_cpu_supply_blocks(memory->panel, p, range, row + i * PANEL_ROWS, first, n_blocks),
            n_blocks);
    const void *weights =
        expands ? memory->expanded : infer_cpu_supply_blocks(memory->panel, p, range, row, first, n_blocks);
    product_fn *multiply = is_direct ? kernel->gemv : n_panels == 2 ? kernel->paired_gemm : kernel->gemm;
    multiply(memory->sums + row, &p->layout, weights, inputs, range->n_tokens, first_input, n_blocks);
}

/* Few tokens wait for memory, so they take a panel at a time, in the order of its bytes. If that takes
 * several passes, the chunks are so small that the next one arrives while this one is multiplied. */
static void multiply_thin(const tile_scratch *memory, const product *p, const tile_range *range) {
    const matmul_kernel *kernel = kernel_for(p, range->n_tokens);
    const bool is_one_pass =
        (p->order == IN_PANELS || has_bitmask_gemv(p)) && kernel->gemv &&
        range->n_tokens <= count_gemv_tokens(&block_shapes[p->layout.id], kernel->is_thin_for_all);
    const int32_t end = count_blocks(&p->layout, p->rows->n_cols);
    const int32_t chunk_blocks = is_one_pass ? end : THIN_CHUNK_COLS / p->layout.block_cols;
    const bool takes_pairs = is_kept_in_panels(p) && kernel->paired_gemv && range->n_tokens == 1;
    int32_t row = 0;
    for (; takes_pairs && range->n_rows - row > PANEL_ROWS; row += 2 * PANEL_ROWS)
        kernel->paired_gemv(memory->sums + row, &p->layout,
                            infer_cpu_supply_blocks(memory->panel, p, range, row, 0, end), range->inputs, 1,
                            0, end);
    for (; row < range->n_rows; row += count_chunk_panels(p, range, row) * PANEL_ROWS)
        for (int32_t first = 0; first < end; first += chunk_blocks)
            multiply_chunk(memory, p, range, row, range->inputs, first, first,
                           min_i32(chunk_blocks, end - first));
}

static bool is_evenly_spaced(const input_row *inputs, int32_t n_tokens) {
    for (int32_t t = 2; t < n_tokens; t++)
        if ((const char *)inputs[t].blocks - (const char *)inputs[t - 1].blocks !=
            (const char *)inputs[1].blocks - (const char *)inputs[0].blocks)
            return false;
    return true;
}

/* Makes rows of their own from some columns of scattered inputs, such as an expert's. */
static void gather_inputs(input_row *out, char *room, const matmul_kernel *kernel, const tile_range *range,
                          int32_t first_col, int32_t n_cols) {
    const size_t offset = prepared_bytes(kernel, first_col), n_bytes = prepared_bytes(kernel, n_cols);
    const size_t stride = input_stride(kernel, n_cols);
    for (int32_t t = 0; t < range->n_tokens; t++, room += stride)
        out[t] = (input_row){memcpy(room, (const char *)range->inputs[t].blocks + offset, n_bytes)};
}

/* Chunks are about equal, and hold whole blocks of both weights and inputs. */
static int32_t count_chunk_blocks(const product *p, const matmul_kernel *kernel) {
    const int32_t unit = max_i32(p->layout.block_cols, kernel->input_cols),
                  n_units = divide_up(p->rows->n_cols, unit);
    return divide_up(n_units, divide_up(n_units, kernel->chunk_cols / unit)) * (unit / p->layout.block_cols);
}

/* A chunk of one panel is expanded into the first cache and meets every token. The next panel then meets the
 * same chunk of the activations, which is still in the second. Sums are carried forward, never split. */
static void multiply_by_gemm(const tile_scratch *memory, const product *p, const tile_range *range) {
    const matmul_kernel *kernel = kernel_for(p, range->n_tokens);
    const bool gathers = kernel->needs_even_inputs && !is_evenly_spaced(range->inputs, range->n_tokens);
    input_row gathered[MAX_TILE_TOKENS];
    const int32_t end = count_blocks(&p->layout, p->rows->n_cols),
                  chunk_blocks = count_chunk_blocks(p, kernel);
    for (int32_t first = 0; first < end; first += chunk_blocks) {
        int32_t n_blocks = min_i32(chunk_blocks, end - first);
        if (gathers)
            gather_inputs(gathered, memory->gathered, kernel, range, first * p->layout.block_cols,
                          n_blocks * p->layout.block_cols);
        for (int32_t row = 0; row < range->n_rows; row += count_chunk_panels(p, range, row) * PANEL_ROWS)
            multiply_chunk(memory, p, range, row, gathers ? gathered : range->inputs, gathers ? 0 : first,
                           first, n_blocks);
    }
}

/* A list's blocks lie all over the row, and each panel's elsewhere, so no chunk of the activations would stay
 * in a cache from one to the next. Any number of tokens thus take a panel at a time. */
static void multiply_listed(const tile_scratch *memory, const product *p, const tile_range *range) {
    const int32_t n_tokens = range->n_tokens;
    const matmul_kernel *kernel = kernel_for(p, n_tokens);
    const bool gathers = kernel->needs_even_inputs && !is_evenly_spaced(range->inputs, n_tokens);
    input_row gathered[MAX_TILE_TOKENS];
    if (gathers)
        gather_inputs(gathered, memory->gathered, kernel, range, 0, p->rows->n_cols);
    const bool is_direct = takes_gemv(p, kernel, n_tokens);
    const int32_t chunk_cols = is_direct && n_tokens == 1    ? p->rows->n_cols
                               : n_tokens <= MAX_THIN_TOKENS ? THIN_CHUNK_COLS
                                                             : kernel->chunk_cols;
    for (int32_t row = 0; row < range->n_rows; row += PANEL_ROWS) {
        const listed_panel *panel = sparse_panel_at(p, range, row);
        for (int32_t first = 0, n_blocks; first < panel->n_blocks; first += n_blocks) {
            n_blocks = min_i32(chunk_cols / GROUP_COLS, panel->n_blocks - first);
            const uint8_t *blocks = listed_block(panel, &p->layout, first);
            if (!is_direct)
                kernel->expand(memory->expanded, &p->layout, blocks, n_blocks);
            (is_direct ? kernel->listed_gemv : kernel->listed_gemm)(
                memory->sums + row, &p->layout, is_direct ? blocks : memory->expanded,
                gathers ? gathered : range->inputs, n_tokens, panel->places + first, n_blocks);
        }
    }
}

void infer_cpu_multiply_tile(const worker *w, const tile_scratch *memory, const product *p,
                             const tile_range *range) {
    const matmul_kernel *kernel = kernel_for(p, range->n_tokens);
    host_registers saved;
    if (kernel->begin)
        kernel->begin(&saved, &p->layout, range->n_tokens);
    for (int32_t t = 0; t < range->n_tokens; t++)
        memset(memory->sums + t * SUMS_STRIDE, 0,
               align_up((size_t)range->n_rows, PANEL_ROWS) * sizeof(float));
    if (p->order == AS_LIST)
        multiply_listed(memory, p, range);
    else if (range->n_tokens <= MAX_THIN_TOKENS && p->order != BY_COLUMN &&
             (range->n_tokens == 1 || !kernel->needs_even_inputs))
        multiply_thin(memory, p, range);
    else
        multiply_by_gemm(memory, p, range);
    if (kernel->end)
        kernel->end(&saved);
    infer_cpu_finish_tile(w, memory->sums, p, range);
}

void infer_cpu_finish_tile(const worker *w, float *sums, const product *p, const tile_range *range) {
    float biases[MAX_TILE_PANELS * PANEL_ROWS], *bias = p->step->bias ? biases : NULL;
    const float *stored =
        bias ? (const float *)p->step->bias->packed + (size_t)range->matrix * (size_t)p->rows->n_rows : NULL;
    for (int32_t row = 0; bias && row < range->n_rows; row++)
        bias[row] = stored[range->listed_rows ? range->listed_rows[row] : range->first_row + row];
    const float scale = p->step->scales ? ((const float *)p->step->scales->packed)[range->matrix] : 1;
    float row_scales[MAX_TILE_PANELS * PANEL_ROWS];
    if (has_row_scales(&p->layout))
        infer_cpu_supply_row_scales(row_scales, p, range);
    for (int32_t t = 0; t < range->n_tokens; t++) {
        float *row = sums + t * SUMS_STRIDE;
        if (has_row_scales(&p->layout))
            w->kernels->multiply(row, row, row_scales, range->n_rows);
        w->kernels->scale(row, row, range->inputs[t].scale * scale, bias, range->n_rows);
    }
    if (p->adapted)
        infer_cpu_adapt_tile(w, sums, p, range);
    for (int32_t t = 0; p->step->function != ACTIVATION_NONE && t < range->n_tokens; t++, sums += SUMS_STRIDE)
        w->kernels->activate(sums, sums, p->step->function, range->n_rows);
}
