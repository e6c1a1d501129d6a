#include "engine/profile.h"

#include <omp.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/str.h"
#include "cluster/exchange.h"
#include "cost.h"

enum {
    MAX_LABEL = 128
};

typedef struct account {
    infer_profile_entry entry;
    const backend *device; /* these three only for an op */
    const program *program;
    const op *node;
    char kernel[MAX_LABEL], shape[MAX_LABEL];
} account;

struct profile {
    int32_t n_ops;
    double last_time;
    double *op_seconds; /* of the current step */
    account accounts[]; /* the ops', then those of the step's other parts */
};

/* ---- Labels ---- */

static const char *op_name(const op *node) {
    switch (node->kind) {
    case OP_EMBED: return "embed";
    case OP_ROPE_ANGLES: return "rope angles";
    case OP_SELECT: return "select";
    case OP_NORM: return "norm";
    case OP_ROPE: return "rope";
    case OP_ADD: return "add";
    case OP_MUL: return "multiply";
    case OP_SCALE: return "scale";
    case OP_ACTIVATE: return "activate";
    case OP_GATHER: return is_exchange(node) ? "exchange" : "gather";
    case OP_LINEAR_BY_HEAD: return "linear by head";
    case OP_LINEAR: return node->linear.is_gated ? "gated linear" : "linear";
    case OP_EXPERTS: return "experts";
    case OP_ATTENTION: return "attention";
    case OP_CONVOLVE: return "convolve";
    case OP_DELTA_SCAN: return "delta scan";
    }
    return "";
}

static bool differ_only_in_rows(const op_weight *a, const op_weight *b) {
    return a->rows.type == b->rows.type && a->rows.n_cols == b->rows.n_cols;
}

/* As in "Q4_K 2048+512 x 2048, Q6_K 512 x 2048". */
static void describe_products(account *a) {
    const op_weight *matrices[MAX_OP_VALUES];
    const char *last_kernel = "";
    for (int32_t i = 0, n = infer_op_matrices(matrices, a->node); i < n; i++) {
        const tensor_rows *m = &matrices[i]->rows;
        if (i > 0 && differ_only_in_rows(matrices[i - 1], matrices[i]))
            infer_text_append(a->shape, MAX_LABEL, "+%d", m->n_rows);
        else
            infer_text_append(a->shape, MAX_LABEL, "%s%s %d", i > 0 ? ", " : "", m->type->name, m->n_rows);
        if (i + 1 == n || !differ_only_in_rows(matrices[i], matrices[i + 1]))
            infer_text_append(a->shape, MAX_LABEL, " x %d", m->n_cols);

        const char *kernel = a->device->product_kernel(a->device, matrices[i], &a->program->options).name;
        if (strcmp(kernel, last_kernel) != 0)
            infer_text_append(a->kernel, MAX_LABEL, "%s%s", i > 0 ? ", " : "", kernel);
        last_kernel = kernel;
    }
}

static void describe_shape(char shape[MAX_LABEL], const program *program, const op *node) {
    const int32_t width = program->values[node->outputs[0]].width;
    switch (node->kind) {
    case OP_LINEAR: return;
    case OP_LINEAR_BY_HEAD:
        infer_text_append(shape, MAX_LABEL, "%d heads: ", count_matrices_met(node));
        return;
    case OP_EXPERTS:
        infer_text_append(shape, MAX_LABEL, "%d of %d: ", node->experts.routing.n_used,
                          program->values[node->inputs[2]].width);
        return;
    case OP_EMBED:
        infer_text_append(shape, MAX_LABEL, "%s %d x %d", node->embed.table->rows.type->name,
                          node->embed.table->rows.n_rows, width);
        return;
    case OP_ATTENTION:
    case OP_DELTA_SCAN: {
        const cache_spec *cache = &program->caches[cache_layer(node)];
        infer_text_append(shape, MAX_LABEL, "%d heads on %d x %d", width / cache->value_size, cache->n_heads,
                          cache->key_size);
        if (cache->kind == CACHE_WINDOW)
            infer_text_append(shape, MAX_LABEL, ", window %d", cache->window);
        return;
    }
    default: infer_text_append(shape, MAX_LABEL, "%d", width);
    }
}

static void open_op_accounts(profile *p, const op_range *range, const backend *device,
                             const program *program) {
    for (int32_t i = 0; i < range->n_ops; i++) {
        account *a = &p->accounts[range->first_graph_op + i];
        const op *node = &program->ops[range->first_op + i];
        *a = (account){{.op = op_name(node), .device = (size_t)range->part}, device, program, node};
        describe_shape(a->shape, program, node);
        describe_products(a);
    }
}

profile *infer_profile_create(const split_graph *split, const executor *e) {
    static const char *const part_names[] = {
        [STEP_SCHEDULE] = "schedule", [STEP_LAUNCH] = "launch", [STEP_SAMPLE] = "sample"};
    const int32_t n_ops = (int32_t)split->graph->n_ops, n_accounts = n_ops + N_STEP_PARTS;
    profile *p = infer_alloc(split->arena.allocator, 1,
                             sizeof *p + (size_t)n_accounts * (sizeof(account) + sizeof(double)));
    if (!p)
        return NULL;
    *p = (profile){n_ops, .op_seconds = (double *)(p->accounts + n_accounts)};
    for (const op_range *r = split->ranges; r < split->ranges + split->n_ranges; r++)
        open_op_accounts(p, r, split->parts[r->part].device->backend, infer_executor_program(e, r->part));
    for (int32_t i = 0; i < N_STEP_PARTS; i++)
        p->accounts[n_ops + i].entry.op = part_names[i];
    infer_profile_clear(p);
    return p;
}

void infer_profile_clear(profile *p) {
    for (account *a = p->accounts; a < p->accounts + p->n_ops + N_STEP_PARTS; a++)
        a->entry = (infer_profile_entry){sizeof a->entry, a->entry.op, a->kernel, a->shape, a->entry.device};
}

const infer_profile_entry *infer_profile_entry_at(const profile *p, size_t index) {
    return p && index < (size_t)p->n_ops + N_STEP_PARTS ? &p->accounts[index].entry : NULL;
}

/* ---- Following a step ---- */

double *infer_profile_op_seconds(profile *p) {
    return p ? p->op_seconds : NULL;
}

void infer_profile_begin_step(profile *p) {
    if (p)
        p->last_time = omp_get_wtime();
}

static infer_profile_entry *part_entry(profile *p, step_part part) {
    return &p->accounts[p->n_ops + (int32_t)part].entry;
}

void infer_profile_charge(profile *p, step_part part) {
    if (!p)
        return;
    double now = omp_get_wtime();
    part_entry(p, part)->seconds += now - p->last_time;
    part_entry(p, part)->n_calls++;
    p->last_time = now;
}

void infer_profile_charge_ops(profile *p, const step_batch *batch) {
    if (!p)
        return;
    infer_profile_charge(p, STEP_LAUNCH);
    for (int32_t i = 0; i < p->n_ops; i++) {
        account *a = &p->accounts[i];
        const op *node = a->node;
        if (op_rows(node, batch) == 0)
            continue;
        infer_profile_entry *entry = &a->entry;
        op_cost cost = infer_op_cost(a->device, a->program, node, batch);
        entry->n_calls++;
        entry->n_rows += (uint64_t)op_rows(node, batch);
        entry->seconds += p->op_seconds[i];
        entry->integer_macs += cost.macs[ARITHMETIC_INTEGER];
        entry->float_macs += cost.macs[ARITHMETIC_FLOAT];
        entry->bytes += cost.bytes;
        part_entry(p, STEP_LAUNCH)->seconds -= p->op_seconds[i];
    }
    p->last_time = omp_get_wtime(); /* this counting is no part of an ordinary step */
}
