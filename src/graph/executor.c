#include "graph/executor.h"

#include "cluster/joint.h"

/* What one device runs. */
typedef struct bound_part {
    const compute_device *device;
    program program;
    value_buffer *values;
    void *memory; /* the values' buffers, then the workspace */
    size_t n_bytes;
    bool is_prepared;
} bound_part;

struct executor {
    const infer_allocator *allocator;
    const split_graph *split;
    const cache_spec *caches;
    bound_part parts[MAX_DEVICES];
    void *staging;       /* in host memory: for values on their way between GPUs, and for a GPU's logits */
    joint_program joint; /* if the graph is one rank's share */
};

static bool has_own_memory(const bound_part *part) {
    return part->device->backend->has_own_memory;
}

static size_t value_bytes(const executor *e, int32_t id, int32_t n_rows) {
    return (size_t)n_rows * (size_t)e->split->graph->widths[id] * sizeof(float);
}

static int32_t most_rows(const bound_part *part, bool on_selected_rows) {
    return on_selected_rows ? part->program.options.max_selected : part->program.options.max_rows;
}

/* ---- The buffer plan ---- */

/* Where a value lives on one device, while the graph's ops up to `last_op` run. */
typedef struct buffer {
    size_t offset, n_bytes;
    int32_t last_op;
    struct buffer *next_live; /* in order of offset */
} buffer;

typedef struct buffer_plan {
    const executor *executor;
    const bound_part *part;
    buffer *buffers; /* by value id */
    buffer *live;
    size_t n_bytes;
} buffer_plan;

/* Puts a value into the first gap between those that op `index` or a later one still needs. */
static void place(buffer_plan *plan, int32_t id, bool on_selected_rows, int32_t index) {
    buffer *b = &plan->buffers[id], **link = &plan->live;
    b->n_bytes = device_align(plan->part->device,
                              value_bytes(plan->executor, id, most_rows(plan->part, on_selected_rows)));
    while (*link)
        if ((*link)->last_op < index)
            *link = (*link)->next_live;
        else
            link = &(*link)->next_live;
    for (link = &plan->live; *link && (*link)->offset - b->offset < b->n_bytes; link = &(*link)->next_live)
        b->offset = (*link)->offset + (*link)->n_bytes;
    b->next_live = *link;
    *link = b;
    plan->n_bytes = b->offset + b->n_bytes > plan->n_bytes ? b->offset + b->n_bytes : plan->n_bytes;
}

static void find_last_uses(buffer *buffers, const split_graph *split, int32_t part) {
    const graph *g = split->graph;
    for (const op_range *r = split->ranges; r < split->ranges + split->n_ranges; r++) {
        for (const transfer *t = r->arrivals; t < r->arrivals + r->n_arrivals; t++)
            if (t->from == part)
                buffers[t->value].last_op = r->first_graph_op;
        for (int32_t i = r->first_graph_op; r->part == part && i < r->first_graph_op + r->n_ops; i++)
            for (int j = 0; j < MAX_OP_VALUES; j++) {
                buffers[g->ops[i].inputs[j]].last_op = i;
                buffers[g->ops[i].outputs[j]].last_op = i;
            }
    }
    buffers[g->logits].last_op = (int32_t)g->n_ops;
}

/* Gives each value of a part an offset, reusing the room of dead ones, and returns the bytes needed. */
static size_t plan_buffers(buffer *buffers, const executor *e, int32_t part) {
    const split_graph *split = e->split;
    find_last_uses(buffers, split, part);
    buffer_plan plan = {e, &e->parts[part], buffers};
    for (const op_range *r = split->ranges; r < split->ranges + split->n_ranges; r++) {
        if (r->part != part)
            continue;
        for (const transfer *t = r->arrivals; t < r->arrivals + r->n_arrivals; t++)
            place(&plan, t->value, t->on_selected_rows, r->first_graph_op);
        for (int32_t i = r->first_graph_op; i < r->first_graph_op + r->n_ops; i++) {
            const op *node = &split->graph->ops[i];
            for (int j = 0; j < MAX_OP_VALUES && node->outputs[j]; j++)
                place(&plan, node->outputs[j], node->on_selected_rows, i);
        }
    }
    return plan.n_bytes;
}

/* ---- Memory ---- */

static infer_status give_memory(bound_part *part, const buffer *buffers, size_t n_values, size_t buffer_bytes,
                                infer_error *error) {
    const backend *device = part->device->backend;
    char *memory = part->memory = device->allocate(device, part->n_bytes, false);
    if (!memory && device->has_own_memory)
        return FAIL(error, INFER_ERROR_MEMORY,
                    "activations need %zu MB on %s, which has %llu MB free; put fewer layers there (-ngl)",
                    (part->n_bytes + 999999) / 1000000, part->device->name,
                    (unsigned long long)device->free_bytes(device) / 1000000);
    if (!memory)
        return FAIL(error, INFER_ERROR_MEMORY, "out of memory for %zu MB of activations",
                    part->n_bytes / 1000000);
    for (size_t id = 1; id < n_values; id++)
        part->values[id].data = (float *)(memory + buffers[id].offset);
    part->program.workspace = memory + buffer_bytes;
    part->is_prepared = true;
    return device_status(part->device, device->prepare(device, &part->program), error);
}

/* Plans a part, and unless it `only_measures`, gives it its memory. */
static infer_status bind_part(executor *e, int32_t index, run_options options, bool only_measures,
                              infer_error *error) {
    const graph *g = e->split->graph;
    const graph_part *source = &e->split->parts[index];
    bound_part *part = &e->parts[index];
    part->device = source->device;
    if (source->n_ops == 0)
        return INFER_OK;

    part->values = infer_alloc(e->allocator, g->n_values, sizeof *part->values);
    part->program = (program){source->ops, source->n_ops, part->values, e->caches, options, .part = index};
    buffer *buffers = part->values ? infer_alloc(e->allocator, g->n_values, sizeof *buffers) : NULL;
    if (!buffers)
        return FAIL_MEMORY(error, "the executor");

    for (size_t id = 0; id < g->n_values; id++)
        part->values[id].width = g->widths[id];
    const backend *device = part->device->backend;
    const size_t buffer_bytes = plan_buffers(buffers, e, index);
    part->n_bytes = buffer_bytes + device->workspace_bytes(device, &part->program);
    infer_status status =
        only_measures ? INFER_OK : give_memory(part, buffers, g->n_values, buffer_bytes, error);
    infer_release(e->allocator, buffers);
    return status;
}

static size_t staging_bytes(const executor *e) {
    const split_graph *split = e->split;
    const bound_part *last = &e->parts[split->logits_part];
    size_t most = has_own_memory(last) ? value_bytes(e, split->graph->logits, most_rows(last, true)) : 0;
    for (const op_range *r = split->ranges; r < split->ranges + split->n_ranges; r++)
        for (const transfer *t = r->arrivals; t < r->arrivals + r->n_arrivals; t++) {
            const bound_part *from = &e->parts[t->from];
            size_t n_bytes = value_bytes(e, t->value, most_rows(from, t->on_selected_rows));
            if (has_own_memory(from) && has_own_memory(&e->parts[r->part]) && n_bytes > most)
                most = n_bytes;
        }
    return most;
}

static infer_status bind_parts(executor *e, const run_options *options, bool only_measures,
                               infer_error *error) {
    for (int32_t i = 0; i < e->split->n_parts; i++)
        TRY(bind_part(e, i, *options, only_measures, error));
    const size_t n_bytes = only_measures ? 0 : staging_bytes(e);
    if (n_bytes > 0)
        e->staging = infer_alloc_aligned(e->allocator, n_bytes, BACKEND_ALIGNMENT);
    return n_bytes > 0 && !e->staging ? FAIL_MEMORY(error, "the executor") : INFER_OK;
}

static infer_status bind_share(executor *e, const run_options *options, bool only_measures,
                               infer_error *error) {
    const cache_spec *whole_caches = e->caches;
    if (!infer_joint_init(&e->joint, e->split->share, whole_caches, options->max_rows, e->allocator))
        return FAIL_MEMORY(error, "the executor");
    e->caches = e->joint.caches;
    TRY(bind_parts(e, options, only_measures, error));
    return only_measures ? INFER_OK : infer_joint_open(&e->joint, whole_caches, options, error);
}

static infer_status create(executor **out, const split_graph *split, const cache_spec *caches,
                           const run_options *options, bool only_measures, infer_error *error) {
    *out = NULL;
    executor *e = infer_alloc(split->arena.allocator, 1, sizeof *e);
    if (!e)
        return FAIL_MEMORY(error, "the executor");
    e->allocator = split->arena.allocator;
    e->split = split;
    e->caches = caches;
    infer_status status = split->share ? bind_share(e, options, only_measures, error)
                                       : bind_parts(e, options, only_measures, error);
    if (status == INFER_OK)
        *out = e;
    else
        infer_executor_free(e);
    return status;
}

infer_status infer_executor_create(executor **out, const split_graph *split, const cache_spec *caches,
                                   const run_options *options, infer_error *error) {
    return create(out, split, caches, options, false, error);
}

infer_status infer_executor_measure(uint64_t n_bytes[MAX_DEVICES], const split_graph *split,
                                    const cache_spec *caches, const run_options *options,
                                    infer_error *error) {
    executor *e;
    TRY(create(&e, split, caches, options, true, error));
    for (int32_t i = 0; i < MAX_DEVICES; i++)
        n_bytes[i] = e->parts[i].n_bytes;
    infer_executor_free(e);
    return INFER_OK;
}

void infer_executor_free(executor *e) {
    if (!e)
        return;
    for (bound_part *part = e->parts; part < e->parts + MAX_DEVICES && part->device; part++) {
        const backend *device = part->device->backend;
        if (part->is_prepared)
            device->finish(device, &part->program);
        if (part->memory)
            device->release(device, part->memory);
        infer_release(e->allocator, part->values);
    }
    infer_joint_close(&e->joint);
    infer_release(e->allocator, e->staging);
    infer_release(e->allocator, e);
}

const program *infer_executor_program(const executor *e, int32_t part) {
    return &e->parts[part].program;
}

/* ---- Running ---- */

int32_t infer_executor_max_top(const executor *e) {
    const graph *g = e->split->graph;
    const bool ends_in_logits = g->ops[g->n_ops - 1].outputs[0] == g->logits;
    const int32_t max_top = ends_in_logits ? e->parts[e->split->logits_part].device->backend->max_top : 0;
    return max_top < g->widths[g->logits] ? max_top : g->widths[g->logits];
}

static infer_status copy_by(const bound_part *part, void *to, const void *from, size_t n_bytes,
                            infer_error *error) {
    const backend *device = part->device->backend;
    return n_bytes > 0 ? device_status(part->device, device->copy(device, to, from, n_bytes), error)
                       : INFER_OK;
}

static infer_status carry(const executor *e, const bound_part *to, const transfer *t, const step_batch *batch,
                          infer_error *error) {
    const bound_part *from = &e->parts[t->from];
    const size_t n_bytes = value_bytes(e, t->value, t->on_selected_rows ? batch->n_selected : batch->n_rows);
    const void *source = from->values[t->value].data;
    if (has_own_memory(from) && has_own_memory(to)) {
        TRY(copy_by(from, e->staging, source, n_bytes, error));
        source = e->staging;
    }
    return copy_by(has_own_memory(to) ? to : from, to->values[t->value].data, source, n_bytes, error);
}

static infer_status run_range(executor *e, const op_range *r, step_batch batch, infer_error *error) {
    const bound_part *part = &e->parts[r->part];
    if (op_rows(&part->program.ops[r->first_op], &batch) == 0) /* and so have all later ops */
        return INFER_OK;
    for (const transfer *t = r->arrivals; t < r->arrivals + r->n_arrivals; t++)
        TRY(carry(e, part, t, &batch, error));

    batch.first_op = r->first_op;
    batch.n_ops = r->n_ops;
    if (batch.op_seconds)
        batch.op_seconds += r->first_graph_op - r->first_op;
    if (r != &e->split->ranges[e->split->n_ranges - 1]) {
        batch.top = NULL;
        batch.n_top = 0;
    }
    const backend *device = part->device->backend;
    if (e->joint.share)
        return infer_joint_run(&e->joint, device, &part->program, &batch, error);
    return device_status(part->device, device->run(device, &part->program, &batch), error);
}

infer_status infer_executor_run(const float **logits, executor *e, const step_batch *batch,
                                infer_error *error) {
    const split_graph *split = e->split;
    *logits = NULL;
    for (const op_range *r = split->ranges; r < split->ranges + split->n_ranges; r++)
        TRY(run_range(e, r, *batch, error));
    if (batch->top)
        return INFER_OK;

    const bound_part *last = &e->parts[split->logits_part];
    const float *made = last->values[split->graph->logits].data;
    *logits = has_own_memory(last) ? e->staging : made;
    return has_own_memory(last) ? copy_by(last, e->staging, made,
                                          value_bytes(e, split->graph->logits, batch->n_selected), error)
                                : INFER_OK;
}
