/* Fuses ops, so that a common layer becomes five: QKV, attention, output, gate and up, down.
 *
 * A rule looks at one op and absorbs the op that makes one of its inputs, provided that nothing else reads
 * that value. The fused op stays in the later place, where all its inputs are ready. */
#include "graph/compiled.h"

typedef struct value_info {
    op *maker;
    int32_t n_readers;
} value_info;

typedef struct fusion {
    graph *graph;
    value_info *values; /* by id */
} fusion;

static void count_references(fusion *f, op *node, int change) {
    for (int i = 0; i < MAX_OP_VALUES; i++) {
        f->values[node->inputs[i]].n_readers += change;
        if (node->outputs[i])
            f->values[node->outputs[i]].maker = change > 0 ? node : NULL;
    }
}

/* An op without outputs is dead. It keeps its layer, so that a search through the layer goes past it. */
static void remove_op(fusion *f, op *node) {
    count_references(f, node, -1);
    *node = (op){OP_SELECT, node->layer};
}

static void replace_op(fusion *f, op *node, const op *replacement) {
    remove_op(f, node);
    *node = *replacement;
    count_references(f, node, +1);
}

/* The op of this kind whose only result is `id`, if just one op reads that. */
static op *absorbable(const fusion *f, int32_t id, op_kind kind) {
    op *maker = f->values[id].maker;
    return maker && maker->kind == kind && !maker->outputs[1] && f->values[id].n_readers == 1 ? maker : NULL;
}

static op *absorbable_product(const fusion *f, int32_t id) {
    op *maker = absorbable(f, id, OP_LINEAR);
    return maker && maker->linear.n_products == 1 && !maker->inputs[1] ? maker : NULL;
}

/* Takes `maker` out of the graph, and returns it with its result going where `reader`'s went. */
static op take_over(fusion *f, op *maker, const op *reader) {
    op fused = *maker;
    fused.outputs[0] = reader->outputs[0];
    remove_op(f, maker);
    return fused;
}

/* Of a lone product or a convolution. */
static activation *function_of(op *node) {
    return node->kind == OP_CONVOLVE ? &node->convolution.function : &node->linear.products[0].function;
}

static void fuse_activation(fusion *f, op *node) {
    if (node->kind != OP_ACTIVATE)
        return;
    op *maker = absorbable_product(f, node->inputs[0]);
    maker = maker ? maker : absorbable(f, node->inputs[0], OP_CONVOLVE);
    if (!maker || *function_of(maker) != ACTIVATION_NONE)
        return;
    op fused = take_over(f, maker, node);
    *function_of(&fused) = node->function;
    replace_op(f, node, &fused);
}

static void fuse_gate(fusion *f, op *node) {
    if (node->kind != OP_MUL)
        return;
    op *gate = absorbable_product(f, node->inputs[0]), *up = absorbable_product(f, node->inputs[1]);
    if (!gate || !up || gate->inputs[0] != up->inputs[0])
        return;
    op fused = take_over(f, gate, node);
    fused.linear.products[fused.linear.n_products++] = up->linear.products[0];
    fused.linear.is_gated = true;
    remove_op(f, up);
    replace_op(f, node, &fused);
}

static void fuse_residual(fusion *f, op *node) {
    for (int side = 1; side >= 0 && node->kind == OP_ADD; side--) {
        op *maker = absorbable(f, node->inputs[side], OP_LINEAR);
        maker = maker ? maker : absorbable(f, node->inputs[side], OP_EXPERTS);
        if (!maker || maker->inputs[1])
            continue;
        op fused = take_over(f, maker, node);
        fused.inputs[1] = node->inputs[1 - side];
        replace_op(f, node, &fused);
    }
}

static bool is_plain_linear(const op *node) {
    return node->kind == OP_LINEAR && !node->linear.is_gated && !node->inputs[1];
}

/* Linears that read one value prepare it once. This rule alone moves ops earlier, which their only input
 * allows. */
static void fuse_siblings(fusion *f, op *node) {
    const op *end = f->graph->ops + f->graph->n_ops;
    for (op *other = node + 1; is_plain_linear(node) && other < end && other->layer == node->layer; other++) {
        if (!is_plain_linear(other) || other->inputs[0] != node->inputs[0] ||
            node->linear.n_products == MAX_OP_VALUES)
            continue;
        op fused = *node;
        fused.outputs[fused.linear.n_products] = other->outputs[0];
        fused.linear.products[fused.linear.n_products++] = other->linear.products[0];
        remove_op(f, other);
        replace_op(f, node, &fused);
    }
}

/* Moves a norm over runs of `length` that makes node->inputs[input] into `step`, a field of the node. */
static void absorb_norm(fusion *f, op *node, int input, norm_step *step, int32_t length) {
    op *norm = absorbable(f, node->inputs[input], OP_NORM);
    if (!norm || norm->norm.gain->rows.n_rows != length)
        return;
    *step = norm->norm;
    op fused = *node;
    fused.inputs[input] = norm->inputs[0];
    remove_op(f, norm);
    replace_op(f, node, &fused);
}

static void fuse_input_norm(fusion *f, op *node) {
    if (node->kind == OP_LINEAR)
        absorb_norm(f, node, 0, &node->linear.norm, f->graph->widths[node->inputs[0]]);
}

/* Moves the RoPE that makes node->inputs[input] into the attention. */
static void absorb_rope(fusion *f, op *node, int input) {
    op *rope = f->values[node->inputs[input]].maker, fused = *node;
    fused.inputs[input] = rope->inputs[0];
    fused.inputs[3] = rope->inputs[1];
    fused.attention.rope = rope->rope;
    remove_op(f, rope);
    replace_op(f, node, &fused);
}

static bool turn_alike(const op *a, const op *b) {
    return a->inputs[1] == b->inputs[1] && a->rope.pairing == b->rope.pairing &&
           a->rope.head_size == b->rope.head_size;
}

static void fuse_heads(fusion *f, op *node) {
    if (node->kind != OP_ATTENTION)
        return;
    const int32_t head_size = f->graph->caches[cache_layer(node)].key_size;
    const op *q = absorbable(f, node->inputs[0], OP_ROPE), *k = absorbable(f, node->inputs[1], OP_ROPE);
    if (q && q->rope.head_size == head_size && (borrows_cache(node) || (k && turn_alike(q, k)))) {
        absorb_rope(f, node, 0);
        if (k)
            absorb_rope(f, node, 1);
    }
    absorb_norm(f, node, 0, &node->attention.query_norm, head_size);
    absorb_norm(f, node, 1, &node->attention.key_norm, head_size);
}

void infer_graph_fuse(graph *g) {
    static void (*const rules[])(fusion *, op *) = {fuse_activation, fuse_gate,       fuse_residual,
                                                    fuse_siblings,   fuse_input_norm, fuse_heads};
    fusion f = {g, infer_alloc(g->arena.allocator, g->n_values, sizeof *f.values)};
    if (!f.values) {
        (void)FAIL_MEMORY(&g->error, "the graph");
        return;
    }
    for (size_t i = 0; i < g->n_ops; i++)
        count_references(&f, &g->ops[i], +1);
    f.values[g->logits].n_readers++;

    for (size_t rule = 0; rule < COUNT(rules); rule++)
        for (size_t i = 0; i < g->n_ops; i++)
            rules[rule](&f, &g->ops[i]);

    size_t n_live = 0;
    for (size_t i = 0; i < g->n_ops; i++)
        if (g->ops[i].outputs[0])
            g->ops[n_live++] = g->ops[i];
    g->n_ops = n_live;
    infer_release(g->arena.allocator, f.values);
}
