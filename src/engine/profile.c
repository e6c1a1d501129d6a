#include "engine/profile.h"

#include <omp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "cost.h"

enum {
    MAX_LABEL = 128
};

typedef struct account {
    infer_profile_entry entry;
    char kernel[MAX_LABEL], shape[MAX_LABEL];
} account;

struct profile {
    const backend *device;
    const program *program;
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
    case OP_LINEAR: return node->linear.is_gated ? "gated linear" : "linear";
    case OP_EXPERTS: return "experts";
    case OP_ATTENTION: return "attention";
    case OP_CONVOLVE: return "convolve";
    case OP_DELTA_SCAN: return "delta scan";
    }
    return "";
}

PRINTF_LIKE(2) static void append(char label[MAX_LABEL], const char *format, ...) {
    size_t length = strlen(label);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(label + length, MAX_LABEL - length, format, arguments);
    va_end(arguments);
}

static bool differ_only_in_rows(const op_weight *a, const op_weight *b) {
    return a->rows.type == b->rows.type && a->rows.n_cols == b->rows.n_cols;
}

/* As in "Q4_K 2048+512 x 2048, Q6_K 512 x 2048". */
static void describe_products(account *a, const profile *p, const op *node) {
    const op_weight *matrices[MAX_OP_VALUES];
    const char *last_kernel = "";
    for (int32_t i = 0, n = infer_op_matrices(matrices, node); i < n; i++) {
        const tensor_rows *m = &matrices[i]->rows;
        if (i > 0 && differ_only_in_rows(matrices[i - 1], matrices[i]))
            append(a->shape, "+%d", m->n_rows);
        else
            append(a->shape, "%s%s %d", i > 0 ? ", " : "", m->type->name, m->n_rows);
        if (i + 1 == n || !differ_only_in_rows(matrices[i], matrices[i + 1]))
            append(a->shape, " x %d", m->n_cols);

        const char *kernel = p->device->product_kernel(p->device, matrices[i], &p->program->options).name;
        if (strcmp(kernel, last_kernel) != 0)
            append(a->kernel, "%s%s", i > 0 ? ", " : "", kernel);
        last_kernel = kernel;
    }
}

static void describe_shape(char shape[MAX_LABEL], const program *program, const op *node) {
    const int32_t width = program->values[node->outputs[0]].width;
    switch (node->kind) {
    case OP_LINEAR: return;
    case OP_EXPERTS:
        append(shape, "%d of %d: ", node->experts.n_used, node->experts.up.matrix->rows.n_matrices);
        return;
    case OP_EMBED:
        append(shape, "%s %d x %d", node->embed.table->rows.type->name, node->embed.table->rows.n_rows,
               width);
        return;
    case OP_ATTENTION:
    case OP_DELTA_SCAN: {
        const cache_spec *cache = &program->caches[node->layer];
        append(shape, "%d heads on %d x %d", width / cache->value_size, cache->n_heads, cache->key_size);
        if (cache->kind == CACHE_WINDOW)
            append(shape, ", window %d", cache->window);
        return;
    }
    default: append(shape, "%d", width);
    }
}

profile *infer_profile_create(const backend *device, const program *program,
                              const infer_allocator *allocator) {
    static const char *const part_names[] = {
        [STEP_SCHEDULE] = "schedule", [STEP_LAUNCH] = "launch", [STEP_SAMPLE] = "sample"};
    const int32_t n_ops = program->n_ops, n_accounts = n_ops + N_STEP_PARTS;
    profile *p =
        infer_alloc(allocator, 1, sizeof *p + (size_t)n_accounts * (sizeof(account) + sizeof(double)));
    if (!p)
        return NULL;
    *p = (profile){device, program, .op_seconds = (double *)(p->accounts + n_accounts)};
    for (int32_t i = 0; i < n_accounts; i++) {
        account *a = &p->accounts[i];
        const char *name = i < n_ops ? op_name(&program->ops[i]) : part_names[i - n_ops];
        a->entry = (infer_profile_entry){sizeof a->entry, name, a->kernel, a->shape};
        if (i < n_ops) {
            describe_shape(a->shape, program, &program->ops[i]);
            describe_products(a, p, &program->ops[i]);
        }
    }
    return p;
}

void infer_profile_clear(profile *p) {
    for (account *a = p->accounts; a < p->accounts + p->program->n_ops + N_STEP_PARTS; a++)
        a->entry = (infer_profile_entry){sizeof a->entry, a->entry.op, a->kernel, a->shape};
}

const infer_profile_entry *infer_profile_entry_at(const profile *p, size_t index) {
    return p && index < (size_t)p->program->n_ops + N_STEP_PARTS ? &p->accounts[index].entry : NULL;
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
    return &p->accounts[p->program->n_ops + (int32_t)part].entry;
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
    for (int32_t i = 0; i < p->program->n_ops; i++) {
        const op *node = &p->program->ops[i];
        if (op_rows(node, batch) == 0)
            continue;
        infer_profile_entry *entry = &p->accounts[i].entry;
        op_cost cost = infer_op_cost(p->device, p->program, node, batch);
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
