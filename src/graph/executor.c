#include "graph/executor.h"

#include "graph/compiled.h"

struct executor {
    const infer_allocator *allocator;
    const backend *device;
    program program;
    value_buffer *values;
    void *memory; /* the values' buffers, then the workspace */
    size_t n_bytes;
    int32_t logits;
};

/* Where a value lives while the ops up to `last_op` run. */
typedef struct placement {
    size_t offset, n_bytes;
    size_t last_op;
    struct placement *next_live; /* in order of offset */
} placement;

/* Puts a value into the first gap between those that op `index` or a later one still needs. */
static void place(placement **live, placement *p, size_t index) {
    for (placement **link = live; *link;)
        if ((*link)->last_op < index)
            *link = (*link)->next_live;
        else
            link = &(*link)->next_live;
    for (; *live && (*live)->offset - p->offset < p->n_bytes; live = &(*live)->next_live)
        p->offset = (*live)->offset + (*live)->n_bytes;
    p->next_live = *live;
    *live = p;
}

/* Gives each value an offset, reusing the room of dead ones, and returns the bytes needed. */
static size_t plan_buffers(placement *places, const graph *g, const run_options *options) {
    for (size_t i = 0; i < g->n_ops; i++)
        for (int j = 0; j < MAX_OP_VALUES; j++) {
            places[g->ops[i].inputs[j]].last_op = i;
            places[g->ops[i].outputs[j]].last_op = i;
        }
    places[g->logits].last_op = g->n_ops;

    placement *live = NULL;
    size_t total = 0;
    for (size_t i = 0; i < g->n_ops; i++) {
        const op *node = &g->ops[i];
        size_t n_rows = (size_t)(node->on_selected_rows ? options->max_selected : options->max_rows);
        for (int j = 0; j < MAX_OP_VALUES && node->outputs[j]; j++) {
            placement *p = &places[node->outputs[j]];
            p->n_bytes =
                align_up(n_rows * (size_t)g->widths[node->outputs[j]] * sizeof(float), BACKEND_ALIGNMENT);
            place(&live, p, i);
            total = p->offset + p->n_bytes > total ? p->offset + p->n_bytes : total;
        }
    }
    return total;
}

/* Plans an executor, and unless it `only_measures`, gives it its memory. */
static infer_status bind_buffers(executor *e, placement *places, const graph *g, bool only_measures,
                                 infer_error *error) {
    for (size_t id = 0; id < g->n_values; id++)
        e->values[id].width = g->widths[id];
    size_t value_bytes = plan_buffers(places, g, &e->program.options);
    e->n_bytes = value_bytes + e->device->workspace_bytes(e->device, &e->program);
    if (only_measures)
        return INFER_OK;

    char *memory = e->memory = e->device->allocate(e->device, e->n_bytes, false);
    if (!memory)
        return FAIL(error, INFER_ERROR_MEMORY, "out of memory for %zu MB of activations",
                    e->n_bytes / 1000000);
    for (size_t id = 1; id < g->n_values; id++)
        e->values[id].data = (float *)(memory + places[id].offset);
    e->program.workspace = memory + value_bytes;
    e->device->prepare(e->device, &e->program);
    return INFER_OK;
}

static infer_status create(executor **out, const graph *g, const backend *device, const run_options *options,
                           const infer_allocator *allocator, bool only_measures, infer_error *error) {
    *out = NULL;
    executor *e = infer_alloc(allocator, 1, sizeof *e);
    if (!e)
        return FAIL_MEMORY(error, "the executor");
    *e = (executor){.allocator = allocator, .device = device, .logits = g->logits};
    e->values = infer_alloc(allocator, g->n_values, sizeof *e->values);
    e->program = (program){g->ops, (int32_t)g->n_ops, e->values, g->caches, *options};

    placement *places = infer_alloc(allocator, g->n_values, sizeof *places);
    infer_status status = e->values && places ? bind_buffers(e, places, g, only_measures, error)
                                              : FAIL_MEMORY(error, "the executor");
    infer_release(allocator, places);
    if (status == INFER_OK)
        *out = e;
    else
        infer_executor_free(e);
    return status;
}

infer_status infer_executor_create(executor **out, const graph *g, const backend *device,
                                   const run_options *options, const infer_allocator *allocator,
                                   infer_error *error) {
    return create(out, g, device, options, allocator, false, error);
}

infer_status infer_executor_measure(uint64_t *n_bytes, const graph *g, const backend *device,
                                    const run_options *options, const infer_allocator *allocator,
                                    infer_error *error) {
    executor *e;
    TRY(create(&e, g, device, options, allocator, true, error));
    *n_bytes = e->n_bytes;
    infer_executor_free(e);
    return INFER_OK;
}

void infer_executor_free(executor *e) {
    if (!e)
        return;
    e->device->release(e->device, e->memory);
    infer_release(e->allocator, e->values);
    infer_release(e->allocator, e);
}

const program *infer_executor_program(const executor *e) {
    return &e->program;
}

const float *infer_executor_run(executor *e, const step_batch *batch) {
    e->device->run(e->device, &e->program, batch);
    return e->values[e->logits].data;
}
