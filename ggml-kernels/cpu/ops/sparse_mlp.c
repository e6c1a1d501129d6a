/* The two linears of an MLP with a neuron_mask, for a few tokens. */
#include <string.h>

#include "cpu/by_row.h"
#include "cpu/ops/linear.h"

enum {
    MAX_GATED_TOKENS = 8
};

_Static_assert(MASK_GROUP == MAX_TILE_PANELS * PANEL_ROWS && (int)MASK_GROUP == BAND_ROWS,
               "each is one tile");

/* ---- Gate and up ---- */

/* The neurons that some token needs, and whose rows of up a thread has yet to multiply. It keeps a panel of
 * them back: those are on their way from memory while it computes the next gates. */
typedef struct loud_queue {
    int32_t neurons[MASK_GROUP + 2 * PANEL_ROWS];
    int32_t count;
} loud_queue;

static void enqueue_loud(loud_queue *queue, const worker *w, const op *node, const tile_range *range) {
    uint8_t is_loud[MASK_GROUP] = {0};
    for (int32_t t = 0; t < w->n_rows; t++) {
        const float *gates = value_row(w, node->outputs[0], t) + range->first_row;
        for (int32_t i = 0; i < range->n_rows; i++)
            is_loud[i] |= gates[i] != 0;
    }
    int32_t count = queue->count;
    for (int32_t i = 0; i < range->n_rows; i++) {
        queue->neurons[count] = range->first_row + i;
        count += is_loud[i];
    }
    queue->count = count;
}

/* The queue's last row fills what is left of a panel. */
static void find_queued_rows(const uint8_t **out, const loud_queue *queue, int32_t first, const product *up) {
    const size_t row_bytes = packed_row_bytes(&up->layout, up->rows->n_cols);
    for (int32_t r = 0; r < PANEL_ROWS; r++)
        out[r] = (const uint8_t *)up->step->matrix->packed +
                 (size_t)queue->neurons[min_i32(first + r, queue->count - 1)] * row_bytes;
}

static void multiply_queued(loud_queue *queue, const worker *w, const op *node, const input_set *inputs,
                            const tile_scratch *memory, int32_t n) {
    const product *up = &inputs->products[1];
    const tile_range range = {0, 0, n, inputs->rows[1], w->n_rows, queue->neurons};
    row_product job = {memory->sums,
                       &up->layout,
                       .row_bytes = packed_row_bytes(&up->layout, up->rows->n_cols),
                       .headers = memory->panel,
                       .n_blocks = count_blocks(&up->layout, up->rows->n_cols),
                       .inputs = range.inputs,
                       .n_tokens = range.n_tokens};
    memset(memory->sums, 0, (size_t)w->n_rows * SUMS_STRIDE * sizeof(float));
    for (int32_t first = 0; first < n; first += PANEL_ROWS, job.sums += PANEL_ROWS) {
        find_queued_rows(job.rows, queue, first, up);
        find_queued_rows(job.upcoming, queue, first + PANEL_ROWS, up);
        infer_by_row_gather_headers(memory->panel, job.layout, job.n_blocks, job.rows);
        w->kernels->multiply_by_row(&job);
    }
    infer_cpu_finish_tile(w, memory->sums, up, &range);
    for (int32_t t = 0; t < w->n_rows; t++) {
        float *out = value_row(w, node->outputs[0], t), *ups = memory->sums + t * SUMS_STRIDE,
              gates[SUMS_STRIDE];
        for (int32_t i = 0; i < n; i++)
            gates[i] = out[queue->neurons[i]];
        w->kernels->gate(ups, gates, ups, n);
        for (int32_t i = 0; i < n; i++)
            out[queue->neurons[i]] = ups[i];
    }
    queue->count -= n;
    memmove(queue->neurons, queue->neurons + n, (size_t)queue->count * sizeof *queue->neurons);
}

static void gate_loud_rows(worker *w, const op *node, const input_set *inputs, const tile_scratch *memory) {
    const int32_t n_neurons = value_width(w, node->outputs[0]);
    loud_queue queue = {.count = 0};
    for (int64_t group; infer_team_next(&w->team, &group, divide_up(n_neurons, MASK_GROUP));) {
        const int32_t first = (int32_t)group * MASK_GROUP;
        const tile_range range = {0, first, min_i32(MASK_GROUP, n_neurons - first), inputs->rows[0],
                                  w->n_rows};
        infer_cpu_multiply_tile(w, memory, &inputs->products[0], &range);
        infer_cpu_write_outputs(w, node, memory->sums, &range, 0, 0);
        enqueue_loud(&queue, w, node, &range);
        if (queue.count >= 2 * PANEL_ROWS)
            multiply_queued(&queue, w, node, inputs, memory, (queue.count / PANEL_ROWS - 1) * PANEL_ROWS);
    }
    if (queue.count > 0)
        multiply_queued(&queue, w, node, inputs, memory, queue.count);
}

/* ---- Down ---- */

/* A thread's room. */
typedef struct column_scratch {
    float *sums;
    column_list lists[MAX_COLUMN_TOKENS];
    void *room;
} column_scratch;

static column_scratch take_column_scratch(worker *w, size_t n_cols) {
    column_scratch memory;
    memory.sums = scratch_take(&w->own, STRIP_BANDS * MAX_COLUMN_TOKENS, SUMS_STRIDE * sizeof(float));
    memory.room = scratch_take(&w->own, 1, COLUMN_ROOM_BYTES);
    for (column_list *list = memory.lists; list < memory.lists + MAX_COLUMN_TOKENS; list++) {
        list->codes = scratch_take(&w->own, n_cols + COLUMNS_AHEAD, sizeof *list->codes);
        list->offsets = scratch_take(&w->own, n_cols + COLUMNS_AHEAD, sizeof *list->offsets);
        list->groups = scratch_take(&w->own, n_cols / GROUP_COLS + 1, sizeof *list->groups);
    }
    return memory;
}

/* Returns how many it took, since it stops at the end of a strip. */
static int32_t multiply_bands(const worker *w, const op *node, const input_set *inputs,
                              const column_scratch *memory, int32_t first, int32_t end) {
    const product *p = &inputs->products[0];
    const band_place place = infer_by_column_place(&p->layout, p->rows, first);
    const int32_t n_bands = min_i32(place.n_left, end - first), band_floats = w->n_rows * SUMS_STRIDE;
    memset(memory->sums, 0, (size_t)(n_bands * band_floats) * sizeof(float));
    w->kernels->multiply_by_column(&(column_product){
        memory->sums, &p->layout, p->step->matrix->packed, place, n_bands,
        count_blocks(&p->layout, p->rows->n_cols), inputs->rows[0], w->n_rows, memory->lists, memory->room});
    for (int32_t i = 0; i < n_bands; i++) {
        const int32_t row = (first + i) * BAND_ROWS;
        const tile_range range = {0, row, min_i32(BAND_ROWS, p->rows->n_rows - row), inputs->rows[0],
                                  w->n_rows};
        infer_cpu_finish_tile(w, memory->sums + i * band_floats, p, &range);
        infer_cpu_write_outputs(w, node, memory->sums + i * band_floats, &range, 0, 0);
    }
    return n_bands;
}

/* Each thread has one long share, since it lists the loud columns anew for each. */
static void multiply_loud_columns(worker *w, const op *node, const input_set *inputs,
                                  const column_scratch *memory) {
    const int64_t n_bands = count_bands(value_width(w, node->outputs[0])), n_shares = w->team.n_threads;
    for (int64_t share; infer_team_next(&w->team, &share, n_shares);) {
        const int32_t end = (int32_t)(n_bands * (share + 1) / n_shares);
        for (int32_t band = (int32_t)(n_bands * share / n_shares); band < end;)
            band += multiply_bands(w, node, inputs, memory, band, end);
    }
}

bool infer_cpu_skip_quiet_neurons(worker *w, const op *node, const input_set *inputs,
                                  const tile_scratch *memory) {
    const product *last = &inputs->products[inputs->n_products - 1];
    if (last->kernel->arithmetic != ARITHMETIC_INTEGER)
        return false;
    if (last->order == BY_ROW && has_mask(node) && node->linear.is_gated) {
        if (is_measuring(w) || w->n_rows > MAX_GATED_TOKENS)
            return false;
        gate_loud_rows(w, node, inputs, memory);
        return true;
    }
    if (last->order != BY_COLUMN || inputs->n_products > 1)
        return false;
    const column_scratch columns = take_column_scratch(w, (size_t)last->rows->n_cols);
    if (is_measuring(w) || w->n_rows > MAX_COLUMN_TOKENS)
        return false;
    multiply_loud_columns(w, node, inputs, &columns);
    return true;
}
