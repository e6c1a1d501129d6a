#include "cpu/matmul.h"

#include <string.h>

#include "cpu/adapters.h"
#include "cpu/by_row.h"

enum {
    MAX_PRIVATE_ROWS = 2, /* each thread prepares this many for itself rather than wait at a barrier */
    MAX_THIN_TOKENS = 16, /* up to here, reading the weights takes a good part of the time */
    THIN_CHUNK_COLS = 256,
    TILES_PER_THREAD = 16 /* enough that the last one to finish wastes little */
};

product infer_cpu_product(const worker *w, const product_step *step) {
    const panel_layout layout = infer_panel_layout(step->matrix->rows.type);
    const matmul_choice choice = choose_matmul(w->kernels, &layout, w->program->options.activation_bits);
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

static size_t prepared_bytes(const matmul_kernel *kernel, int32_t n_cols) {
    return (size_t)divide_up(n_cols, kernel->input_cols) * (size_t)kernel->input_bytes;
}

/* An odd number of cache lines, or the rows of a tile would compete for the same sets. */
static size_t input_stride(const matmul_kernel *kernel, int32_t n_cols) {
    return align_up(prepared_bytes(kernel, n_cols), BACKEND_ALIGNMENT) | BACKEND_ALIGNMENT;
}

static size_t input_bytes(const product *p) {
    return input_stride(p->kernel, p->rows->n_cols);
}

/* Whether two products see their input through the same map and rotation. */
static bool see_alike(const product *a, const product *b) {
    return a->step->map == b->step->map && a->rows->type->is_rotated == b->rows->type->is_rotated;
}

static bool sees_input_as_it_is(const product *p) {
    return !p->step->map && !p->rows->type->is_rotated;
}

input_set infer_cpu_take_inputs(worker *w, scratch *memory, const product *products, int32_t n_products,
                                size_t n_rows) {
    input_set inputs = {products, n_products};
    size_t n_seen = 0;
    for (int32_t i = 0; i < n_products; i++) {
        const product *p = &products[i];
        int32_t first = 0;
        while (products[first].layout.id != p->layout.id || !see_alike(&products[first], p))
            first++;
        inputs.rows[i] = first < i ? inputs.rows[first] : scratch_take(memory, n_rows, sizeof(input_row));
        inputs.blocks[i] = first < i ? NULL : scratch_take(memory, n_rows, input_bytes(p));
        n_seen = sees_input_as_it_is(p) ? n_seen : (size_t)p->rows->n_cols;
    }
    inputs.seen = scratch_take(&w->own, n_seen, sizeof(float));
    return inputs;
}

static void map_and_rotate(float *out, const cpu_kernels *kernels, const product *p, const float *x) {
    if (p->step->map)
        kernels->map_columns(out, x, packed_column_map(p->step->map), p->rows->n_cols);
    if (p->rows->type->is_rotated)
        kernels->rotate(out, p->step->map ? out : x, p->rows->n_cols);
}

void infer_cpu_prepare_input(const worker *w, const input_set *inputs, int64_t row, const float *x) {
    const product *viewer = NULL; /* for which inputs->seen was last written */
    for (int32_t i = 0; i < inputs->n_products; i++) {
        if (!inputs->blocks[i])
            continue;
        const product *p = &inputs->products[i];
        if (!sees_input_as_it_is(p) && !(viewer && see_alike(viewer, p))) {
            map_and_rotate(inputs->seen, w->kernels, p, x);
            viewer = p;
        }
        void *blocks = inputs->blocks[i] + (size_t)row * input_bytes(p);
        const float *seen = sees_input_as_it_is(p) ? x : inputs->seen;
        inputs->rows[i][row] = (input_row){
            blocks, p->kernel->prepare(blocks, &p->layout, seen, p->rows->n_cols), p->rows->n_cols};
    }
}

static void prepare_row(const worker *w, const input_set *inputs, int64_t row, int32_t id,
                        const norm_step *norm, float *normalized) {
    const float *x = value_row(w, id, row);
    if (norm->gain)
        w->kernels->normalize(normalized, x, norm, value_width(w, id));
    infer_cpu_prepare_input(w, inputs, row, norm->gain ? normalized : x);
}

input_set infer_cpu_prepare_value(worker *w, const product *products, int32_t n_products, int32_t id,
                                  const norm_step *norm) {
    float *normalized = scratch_take(&w->own, norm->gain ? (size_t)value_width(w, id) : 0, sizeof(float));
    input_set own = infer_cpu_take_inputs(w, &w->own, products, n_products, MAX_PRIVATE_ROWS);
    input_set shared = infer_cpu_take_inputs(w, &w->shared, products, n_products, (size_t)w->n_rows);
    if (is_measuring(w))
        return shared;
    if (w->n_rows <= MAX_PRIVATE_ROWS) {
        for (int32_t row = 0; row < w->n_rows; row++)
            prepare_row(w, &own, row, id, norm, normalized);
        return own;
    }
    for (int64_t row; infer_team_next(&w->team, &row, w->n_rows);)
        prepare_row(w, &shared, row, id, norm, normalized);
    infer_team_barrier(&w->team);
    return shared;
}

static bool is_kept_in_panels(const product *p) {
    return p->step->matrix->packed && p->order == IN_PANELS;
}

static size_t count_panel_room(const product *p) {
    if (is_kept_in_panels(p) || p->order == AS_LIST)
        return 0;
    const int32_t chunk_cols =
        max_i32(p->kernel->chunk_cols, p->batch_kernel ? p->batch_kernel->chunk_cols : 0);
    if (p->order == IN_PANELS || p->order == BY_ROW)
        return panel_bytes(&p->layout, p->rows->n_cols);
    return (p->order == BY_COLUMN ? BAND_PANELS : 1) * panel_bytes(&p->layout, chunk_cols);
}

/* Kernels prefetch past a panel's end, which is very slow where no page was ever mapped. */
static uint8_t *take_panel_room(worker *w, size_t n_bytes) {
    uint8_t *room = scratch_take(&w->own, 1, n_bytes + PREFETCH_REACH);
    for (size_t i = 0; room && i < n_bytes + PREFETCH_REACH; i += PREFETCH_STREAM_BYTES)
        room[i] = 0;
    return room;
}

tile_scratch infer_cpu_take_tile(worker *w, const product *products, int32_t n_products) {
    const int32_t n_tokens = min_i32(w->n_rows, MAX_TILE_TOKENS);
    size_t largest_panel = 0, largest_chunk = 0;
    for (const product *p = products; p < products + n_products; p++) {
        const matmul_kernel *kernel = kernel_for(p, n_tokens);
        const int32_t gathered_cols = p->order == AS_LIST ? p->rows->n_cols : kernel->chunk_cols;
        if (kernel->needs_even_inputs && input_stride(kernel, gathered_cols) > largest_chunk)
            largest_chunk = input_stride(kernel, gathered_cols);
        if (count_panel_room(p) > largest_panel)
            largest_panel = count_panel_room(p);
    }
    tile_scratch memory;
    memory.expanded = scratch_take(&w->own, 1, MAX_EXPANDED_BYTES);
    memory.sums = scratch_take(&w->own, (size_t)n_tokens, SUMS_STRIDE * sizeof(float));
    memory.panel = largest_panel ? take_panel_room(w, largest_panel) : NULL;
    memory.gathered = scratch_take(&w->own, (size_t)n_tokens, largest_chunk);
    return memory;
}

int32_t infer_cpu_tile_rows(const worker *w, int64_t n_panels) {
    int64_t per_tile = n_panels / ((int64_t)w->team.n_threads * TILES_PER_THREAD);
    return PANEL_ROWS * (int32_t)(per_tile < 1 ? 1 : per_tile < MAX_TILE_PANELS ? per_tile : MAX_TILE_PANELS);
}

static const void *sparse_panel_at(const product *p, const tile_range *range, int32_t row) {
    return find_sparse_panel(p->step->matrix, &p->layout, range->matrix,
                             (range->first_row + row) / PANEL_ROWS);
}

/* Blocks of the panel that starts `row` rows into the range: in the packed copy, or made for this use. A band
 * is made whole, so the range of a matrix that is BY_COLUMN is one band, asked for a chunk at a time. */
static const uint8_t *fetch_blocks(const tile_scratch *memory, const product *p, const tile_range *range,
                                   int32_t row, int32_t first_block, int32_t n_blocks) {
    const int32_t panel = (range->first_row + row) / PANEL_ROWS;
    const op_weight *matrix = p->step->matrix;
    if (is_kept_in_panels(p))
        return (const uint8_t *)matrix->packed + panel_offset(&p->layout, p->rows, range->matrix, panel) +
               block_offset(&p->layout, first_block);
    switch (p->order) {
    case AS_LIST: break; /* see multiply_listed */
    case AS_BITMASK:
        p->table->spread_bitmask(memory->panel, &p->layout, sparse_panel_at(p, range, row), first_block,
                                 n_blocks);
        break;
    case IN_PANELS:
        infer_panel_pack(memory->panel, &p->layout, p->rows, range->matrix, panel, first_block, n_blocks);
        break;
    case BY_ROW: infer_by_row_unpack(memory->panel, &p->layout, matrix, panel, first_block, n_blocks); break;
    case BY_COLUMN:
        if (row == 0)
            infer_by_column_unpack(memory->panel, &p->layout, matrix, panel / BAND_PANELS, first_block,
                                   n_blocks);
        return memory->panel + (size_t)(panel % BAND_PANELS) * block_offset(&p->layout, n_blocks);
    }
    return memory->panel;
}

/* Two rounds of a full gemv cost less than expanding, and so do three of a lone token, unless each has to
 * look up a codebook. */
static bool takes_gemv(const product *p, const matmul_kernel *kernel, int32_t n_tokens) {
    const block_shape *shape = &block_shapes[p->layout.id];
    return kernel->gemv && n_tokens <= (shape->has_book ? 1 : max_i32(3, 2 * count_gemv_tokens(shape)));
}

static bool has_bitmask_gemv(const product *p) {
    return p->order == AS_BITMASK && p->layout.id == PLAIN_8;
}

/* One panel's blocks, from `first` on, times `inputs` from `first_input` on. */
static void multiply_chunk(const tile_scratch *memory, const product *p, const tile_range *range, int32_t row,
                           const input_row *inputs, int32_t first_input, int32_t first, int32_t n_blocks) {
    const matmul_kernel *kernel = kernel_for(p, range->n_tokens);
    const bool is_direct = takes_gemv(p, kernel, range->n_tokens);
    if (is_direct && has_bitmask_gemv(p)) {
        p->table->bitmask_gemv(memory->sums + row, &p->layout, sparse_panel_at(p, range, row), inputs,
                               range->n_tokens, first, n_blocks);
        return;
    }
    const void *weights = fetch_blocks(memory, p, range, row, first, n_blocks);
    if (!is_direct && kernel->expand) {
        kernel->expand(memory->expanded, &p->layout, weights, n_blocks);
        weights = memory->expanded;
    }
    (is_direct ? kernel->gemv : kernel->gemm)(memory->sums + row, &p->layout, weights, inputs,
                                              range->n_tokens, first_input, n_blocks);
}

/* Few tokens wait for memory, so they take a panel at a time, in the order of its bytes. If that takes
 * several passes, the chunks are so small that the next one arrives while this one is multiplied. */
static void multiply_thin(const tile_scratch *memory, const product *p, const tile_range *range) {
    const matmul_kernel *kernel = kernel_for(p, range->n_tokens);
    const bool is_one_pass = (p->order == IN_PANELS || has_bitmask_gemv(p)) && kernel->gemv &&
                             range->n_tokens <= count_gemv_tokens(&block_shapes[p->layout.id]);
    const int32_t end = count_blocks(&p->layout, p->rows->n_cols);
    const int32_t chunk_blocks = is_one_pass ? end : THIN_CHUNK_COLS / p->layout.block_cols;
    const bool takes_pairs = is_kept_in_panels(p) && kernel->paired_gemv && range->n_tokens == 1;
    int32_t row = 0;
    for (; takes_pairs && range->n_rows - row > PANEL_ROWS; row += 2 * PANEL_ROWS)
        kernel->paired_gemv(memory->sums + row, &p->layout, fetch_blocks(memory, p, range, row, 0, end),
                            range->inputs, 1, 0, end);
    for (; row < range->n_rows; row += PANEL_ROWS)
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
        for (int32_t row = 0; row < range->n_rows; row += PANEL_ROWS)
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

static void fetch_row_scales(float *out, const product *p, const tile_range *range) {
    const uint8_t *packed = p->step->matrix->packed;
    for (int32_t row = 0; row < range->n_rows; row += PANEL_ROWS) {
        const int32_t panel = (range->first_row + row) / PANEL_ROWS;
        if (packed)
            memcpy(out + row, packed + panel_offset(&p->layout, p->rows, range->matrix, panel),
                   PANEL_ROWS * sizeof *out);
        else
            infer_panel_pack_scales(out + row, p->rows, range->matrix, panel);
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
        fetch_row_scales(row_scales, p, range);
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
