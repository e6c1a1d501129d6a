#include "averager.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { /* values */
    ZEROS = 1,
    FIRST_INPUT,
    FIRST_MEAN = FIRST_INPUT + N_LAYERS,
    SUM = FIRST_MEAN + N_LAYERS,
    LOGITS
};

enum {
    MAX_PAGES = (N_SEQUENCES * MAX_LENGTH / PAGE_SLOTS + 1) * N_LAYERS * N_HEADS
};

const char WRONG_ANSWER[] = "a wrong answer";

/* Exact as an F16. */
static float meaning(int32_t token, int32_t layer, int32_t col) {
    return (float)((token * (2 * col + 7) + 29 * layer + col * col) % 101 - 50);
}

static size_t page_bytes(const averager *a) {
    return a->device->page_bytes(a->device, a->caches);
}

device_fault open_averager(averager *a, const backend *device, int32_t max_rows) {
    *a = (averager){device};
    for (int32_t layer = 0; layer < N_LAYERS; layer++) {
        a->caches[layer] = (cache_spec){CACHE_FULL, N_HEADS, N_LOGITS / N_HEADS, N_LOGITS / N_HEADS};
        a->ops[layer] = (op){OP_ATTENTION, layer, .inputs = {ZEROS, ZEROS, FIRST_INPUT + layer},
                             .outputs = {FIRST_MEAN + layer}, .attention.scores.scale = 1};
    }
    a->ops[N_LAYERS] = (op){OP_ADD, .inputs = {FIRST_MEAN, FIRST_MEAN + 1}, .outputs = {SUM}};
    a->ops[N_LAYERS + 1] = (op){OP_SELECT, .on_selected_rows = true, .inputs = {SUM}, .outputs = {LOGITS}};
    for (int32_t id = ZEROS; id <= LOGITS; id++)
        a->values[id].width = N_LOGITS;
    a->program = (program){a->ops, N_OPS, a->values, a->caches, {max_rows, N_SEQUENCES, 1, 16}};

    const size_t value_bytes = (size_t)max_rows * N_LOGITS * sizeof(float);
    const size_t workspace_start = LOGITS * value_bytes + MAX_PAGES * page_bytes(a);
    a->memory =
        device->allocate(device, workspace_start + device->workspace_bytes(device, &a->program), true);
    if (!a->memory)
        return "out of memory";
    for (int32_t id = ZEROS; id <= LOGITS; id++)
        a->values[id].data = (float *)(a->memory + (size_t)(id - 1) * value_bytes);
    a->next_page = a->memory + LOGITS * value_bytes;
    a->program.workspace = a->memory + workspace_start;

    static const float zeros[MAX_LENGTH][N_LOGITS];
    const device_fault fault = device->copy(device, a->values[ZEROS].data, zeros, value_bytes);
    return fault ? fault : device->prepare(device, &a->program);
}

void close_averager(averager *a) {
    a->device->finish(a->device, &a->program);
    a->device->release(a->device, a->memory);
}

static int32_t take_page(averager *a) {
    a->page_memory[a->n_pages] = a->next_page;
    a->next_page += page_bytes(a);
    return a->n_pages++;
}

device_fault move_page(averager *a, int32_t sequence, int32_t layer, int32_t head) {
    int32_t *id = a->sequences[sequence].pages[layer][head];
    void *old = a->page_memory[*id];
    *id = take_page(a);
    const device_fault fault = a->device->copy(a->device, a->page_memory[*id], old, page_bytes(a));
    uint8_t nans[1024];
    return fault ? fault : a->device->copy(a->device, old, memset(nans, 0xFF, sizeof nans), sizeof nans);
}

/* ---- Steps ---- */

typedef struct planned_step {
    step_batch batch;
    averaged_sequence *owners[N_SEQUENCES];
    batch_segment segments[N_SEQUENCES];
    page_list lists[N_SEQUENCES][N_LAYERS][N_HEADS];
    const page_list *by_layer[N_SEQUENCES][N_LAYERS];
    int32_t positions[MAX_LENGTH], selected_rows[N_SEQUENCES];
    float inputs[N_LAYERS][MAX_LENGTH][N_LOGITS], logits[N_SEQUENCES][N_LOGITS];
    top_logit top[N_SEQUENCES * N_LOGITS];
} planned_step;

static void add_segment(averager *a, planned_step *p, averaged_sequence *q, int32_t n_rows) {
    const int32_t i = p->batch.n_segments++;
    for (; q->n_pages * PAGE_SLOTS < q->length + n_rows; q->n_pages++)
        for (int32_t list = 0; list < N_LAYERS * N_HEADS; list++)
            q->pages[list / N_HEADS][list % N_HEADS][q->n_pages] = take_page(a);
    for (int32_t layer = 0; layer < N_LAYERS; layer++)
        for (int32_t head = 0; head < N_HEADS; head++)
            p->lists[i][layer][head] = (page_list){q->pages[layer][head], 0, q->length};
    p->owners[i] = q;
    p->segments[i] = (batch_segment){p->batch.n_rows, n_rows, p->by_layer[i]};

    for (int32_t position = q->length; position < q->length + n_rows; position++) {
        const int32_t row = p->batch.n_rows++, token = q->tokens[position] = a->next_token++;
        p->positions[row] = position;
        for (int32_t layer = 0; layer < N_LAYERS; layer++)
            for (int32_t col = 0; col < N_LOGITS; col++)
                p->inputs[layer][row][col] = meaning(token, layer, col);
    }
    p->selected_rows[p->batch.n_selected++] = p->batch.n_rows - 1;
}

static device_fault run_range(averager *a, planned_step *p, int32_t first_op, int32_t n_ops, int32_t n_top) {
    for (int32_t i = 0; i < p->batch.n_segments; i++)
        for (int32_t layer = 0; layer < N_LAYERS; layer++)
            p->by_layer[i][layer] = layer >= first_op && layer < first_op + n_ops ? p->lists[i][layer] : NULL;
    p->batch.first_op = first_op;
    p->batch.n_ops = n_ops;
    p->batch.top = n_top > 0 ? p->top : NULL;
    p->batch.n_top = n_top;
    return a->device->run(a->device, &a->program, &p->batch);
}

static bool is_right(const planned_step *p, int32_t i) {
    const averaged_sequence *q = p->owners[i];
    const int32_t length = q->length + p->segments[i].n_rows;
    const float *logits = p->logits[i];
    for (int32_t col = 0; col < N_LOGITS; col++) {
        float sum = 0;
        for (int32_t position = 0; position < length; position++)
            sum += meaning(q->tokens[position], 0, col) + meaning(q->tokens[position], 1, col);
        if (!(fabsf(logits[col] * (float)length - sum) < 0.25f)) /* the sums are whole numbers */
            return false;
    }
    for (int32_t rank = 0; rank < p->batch.n_top; rank++) {
        const top_logit entry = p->top[i * p->batch.n_top + rank];
        int32_t n_better = 0;
        for (int32_t col = 0; col < N_LOGITS; col++)
            n_better += logits[col] > entry.logit || (logits[col] == entry.logit && col < entry.token);
        if (n_better != rank || entry.token >= N_LOGITS || logits[entry.token] != entry.logit)
            return false;
    }
    return true;
}

static device_fault run_planned(averager *a, planned_step *p, const averager_step *step) {
    const backend *device = a->device;
    device_fault fault = NULL;
    for (int32_t layer = 0; layer < N_LAYERS && !fault; layer++)
        fault = device->copy(device, a->values[FIRST_INPUT + layer].data, p->inputs[layer],
                             (size_t)p->batch.n_rows * sizeof **p->inputs);
    const int32_t n_alone = step->is_in_pieces ? N_LAYERS : 0;
    for (int32_t layer = 0; layer < n_alone && !fault; layer++)
        fault = run_range(a, p, layer, 1, 0);
    fault = fault ? fault : run_range(a, p, n_alone, N_OPS - n_alone, step->n_top);
    fault = fault ? fault : device->copy(device, p->logits, a->values[LOGITS].data, sizeof p->logits);
    for (int32_t i = 0; i < p->batch.n_segments && !fault; i++)
        fault = is_right(p, i) ? NULL : WRONG_ANSWER;
    return fault;
}

device_fault run_averager(averager *a, averager_step step) {
    planned_step *p = calloc(1, sizeof *p);
    if (!p)
        return "out of memory";
    p->batch = (step_batch){.positions = p->positions,
                            .selected_rows = p->selected_rows,
                            .segments = p->segments,
                            .page_memory = a->page_memory,
                            .op_seconds = step.op_seconds};
    for (int32_t i = 0; i < N_SEQUENCES; i++) {
        const int32_t s = step.is_reversed ? N_SEQUENCES - 1 - i : i;
        if (step.n_rows[s] > 0)
            add_segment(a, p, &a->sequences[s], step.n_rows[s]);
    }
    p->batch.n_pages = a->n_pages;
    const device_fault fault = run_planned(a, p, &step);
    for (int32_t i = 0; i < p->batch.n_segments && !fault; i++)
        p->owners[i]->length += p->segments[i].n_rows;
    free(p);
    return fault;
}
