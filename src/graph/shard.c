/* Every rank walks the whole graph and takes the same decisions for all, but keeps only its own ops. */
#include "graph/shard.h"

#include <string.h>

#include "formats/sparse.h"
#include "graph/split.h"
#include "integers.h"

enum {
    ROW_UNIT = SPARSE_TILE_ROWS, /* which is also a panel: no rank pads what it packs, or cuts a tile */
    MAX_HIDDEN_WIDTH = 1 << 24
};

/* One of the ways in which the ranks hold a value of the whole graph. */
typedef struct holding {
    division columns;
    int32_t id; /* in the shard */
    struct holding *later;
} holding;

typedef struct whole_value {
    int32_t width, n_subrows; /* as in column_move */
    holding made;             /* by its op; exchanges add the later ones */
} whole_value;

/* Memory that runs out is noted in the shard's graph. Until that is checked, a division is then NULL. */
typedef struct sharding {
    const graph *whole;
    graph *own;
    model_share *share;
    int32_t rank, n_ranks;
    arena scratch;
    whole_value *values; /* by id in the whole graph, and one more for the inside of experts */
    size_t ops_capacity;
} sharding;

static void *checked(const sharding *s, void *memory) {
    if (!memory)
        (void)FAIL_MEMORY(&s->own->error, "the graph");
    return memory;
}

static void *keep(const sharding *s, size_t count, size_t item_bytes) {
    return checked(s, infer_arena_alloc(&s->own->arena, count, item_bytes));
}

/* ---- Divisions ---- */

/* As evenly as whole units allow. */
static division divide(const sharding *s, int32_t count, int64_t unit) {
    span *spans = keep(s, (size_t)s->n_ranks, sizeof *spans);
    const int64_t n_units = (count + unit - 1) / unit;
    for (int32_t rank = 0, first = 0; spans && rank < s->n_ranks; first += spans[rank++].count) {
        const int64_t end = n_units * (rank + 1) / s->n_ranks * unit;
        spans[rank] = (span){first, (int32_t)(end < count ? end : count) - first};
    }
    return spans;
}

/* The heads that are left over go to the ranks in turn, from layer to layer, which evens out their memory. */
static division deal_heads(const sharding *s, int32_t n_heads, int32_t *turn) {
    span *spans = keep(s, (size_t)s->n_ranks, sizeof *spans);
    const int32_t n_ranks = s->n_ranks, n_left = n_heads % n_ranks;
    for (int32_t rank = 0, first = 0; spans && rank < n_ranks; first += spans[rank++].count)
        spans[rank] = (span){first, n_heads / n_ranks + ((rank + n_ranks - *turn) % n_ranks < n_left)};
    *turn = (*turn + n_left) % n_ranks;
    return spans;
}

/* From a division of heads to that of the columns of a value. */
static division by_heads(const sharding *s, division heads, int32_t id) {
    span *spans = heads ? keep(s, (size_t)s->n_ranks, sizeof *spans) : NULL;
    if (!spans)
        return NULL;
    const span last = heads[s->n_ranks - 1];
    const int32_t head_size = s->values[id].width / (last.first + last.count);
    for (int32_t rank = 0; rank < s->n_ranks; rank++)
        spans[rank] = (span){heads[rank].first * head_size, heads[rank].count * head_size};
    return spans;
}

static division all_to_leader(const sharding *s, int32_t count) {
    span *spans = keep(s, (size_t)s->n_ranks, sizeof *spans);
    for (int32_t rank = 0; spans && rank < s->n_ranks; rank++)
        spans[rank] = rank == LEADER ? (span){0, count} : (span){count, 0};
    return spans;
}

static bool are_alike(const sharding *s, division a, division b) {
    return a && b ? memcmp(a, b, (size_t)s->n_ranks * sizeof *a) == 0 : a == b;
}

static bool cuts_only_at(const sharding *s, division d, int32_t multiple) {
    for (int32_t rank = 0; d && rank < s->n_ranks; rank++)
        if (d[rank].first % multiple != 0)
            return false;
    return true;
}

/* ---- Weights ---- */

static bool is_same_weight(const op_weight *a, const op_weight *b) {
    return same_rows(&a->rows, &b->rows) && a->use == b->use && a->skips == b->skips;
}

/* Equal weights are held once. */
static const op_weight *hold(const sharding *s, op_weight w) {
    graph *g = s->own;
    for (size_t i = 0; i < g->n_weights; i++)
        if (is_same_weight(g->weights[i], &w))
            return g->weights[i];
    op_weight *added = keep(s, 1, sizeof *added);
    if (!added || !infer_reserve(g->arena.allocator, &g->weights, &g->weights_capacity, g->n_weights + 1,
                                 sizeof(op_weight *)))
        return checked(s, NULL);
    *added = w;
    return g->weights[g->n_weights++] = added;
}

/* A weight that lasts until its op is kept or dropped. Memory that runs out leaves it whole. */
static const op_weight *draft_weight(sharding *s, const op_weight *whole, tensor_rows rows) {
    op_weight *draft = checked(s, infer_arena_alloc(&s->scratch, 1, sizeof *draft));
    if (draft)
        *draft = (op_weight){rows, whole->use, whole->skips};
    return draft ? draft : whole;
}

/* The same part of each of the `n_groups` into which the floats fall. It is decoded, since it may cut blocks.
 */
static const op_weight *slice_floats(sharding *s, const op_weight *w, int32_t n_groups, span part) {
    if (!w || part.count == 0)
        return w;
    const tensor_rows *rows = &w->rows;
    const size_t n_cols = (size_t)rows->n_cols, length = n_cols * (size_t)rows->n_rows / (size_t)n_groups;
    float *row = checked(s, infer_arena_alloc(&s->scratch, n_cols, sizeof *row));
    float *floats = keep(s, (size_t)n_groups * (size_t)part.count, sizeof *floats), *next = floats;
    if (!row || !floats)
        return w;
    for (size_t group = 0, decoded = SIZE_MAX; group < (size_t)n_groups; group++)
        for (size_t i = group * length + (size_t)part.first, end = i + (size_t)part.count; i < end; i++) {
            if (decoded != i / n_cols)
                infer_decode_row(row, rows->type, tensor_row(rows, i / n_cols), n_cols);
            decoded = i / n_cols;
            *next++ = row[i % n_cols];
        }
    return draft_weight(
        s, w, infer_weight_whole("", infer_type_info(TYPE_F32), floats, part.count, n_groups, 1).rows);
}

static int64_t common_multiple(int64_t a, int64_t b) {
    int64_t multiple = a;
    while (multiple % b != 0)
        multiple += a;
    return multiple;
}

/* A multiple of `unit` at which a matrix can be cut so that tensor_rows still describes the pieces. */
static int64_t row_unit(const product_step *p, int64_t unit) {
    const tensor_rows *rows = &p->matrix->rows;
    if (rows->run_rows == rows->n_rows)
        return unit;
    return common_multiple(rows->n_matrices == 1 ? rows->run_rows : rows->n_rows, unit);
}

/* Keeps these rows of each matrix. */
static void slice_product(sharding *s, product_step *p, division d) {
    tensor_rows rows = p->matrix->rows;
    const span part = span_of(d, s->rank, rows.n_rows);
    if (part.count == 0)
        return;
    rows.data = tensor_row(&rows, (size_t)part.first);
    rows.run_rows = rows.run_rows == rows.n_rows ? part.count : rows.run_rows;
    rows.n_rows = part.count;
    p->matrix = draft_weight(s, p->matrix, rows);
    p->bias = slice_floats(s, p->bias, rows.n_matrices, part);
}

/* ---- Values and ops ---- */

/* An op of the whole graph, and how its values are to be divided. Its weights are sliced to match. */
typedef struct divided_op {
    op node;
    division inputs[MAX_OP_VALUES], outputs[MAX_OP_VALUES];
    division table_rows; /* as in op_sharing */
} divided_op;

static bool is_empty(const sharding *s, int32_t own_id) {
    return s->own->widths[own_id] == 0;
}

static holding new_holding(const sharding *s, const whole_value *v, division columns) {
    return (holding){columns,
                     infer_graph_new_value(s->own, v->n_subrows * span_of(columns, s->rank, v->width).count)};
}

static const holding *find_holding(const sharding *s, const whole_value *v, division columns) {
    const holding *h = &v->made;
    while (h && !are_alike(s, h->columns, columns))
        h = h->later;
    return h;
}

static void append(sharding *s, const op *node, op_sharing sharing) {
    graph *g = s->own;
    if (!infer_reserve(g->arena.allocator, &s->share->ops, &s->ops_capacity, g->n_ops + 1, sizeof sharing))
        checked(s, NULL);
    else if (infer_graph_insert(g, g->n_ops, node))
        s->share->ops[g->n_ops - 1] = sharing;
}

/* Turns the op's inputs into the shard's values, after one exchange for all that are not divided as needed.
 */
static void fetch_inputs(sharding *s, divided_op *d) {
    op exchange = {OP_GATHER, d->node.layer, d->node.on_selected_rows, .sources = NULL};
    op_sharing sharing = {0};
    for (int i = 0, n_moves = 0; i < MAX_OP_VALUES; i++) {
        if (!d->node.inputs[i])
            continue;
        whole_value *v = &s->values[d->node.inputs[i]];
        const holding *found = find_holding(s, v, d->inputs[i]), *whole = find_holding(s, v, NULL);
        holding *added = found ? NULL : checked(s, infer_arena_alloc(&s->scratch, 1, sizeof *added));
        if (added) {
            const holding *source = whole ? whole : &v->made;
            *added = new_holding(s, v, d->inputs[i]);
            added->later = v->made.later;
            found = v->made.later = added;
            exchange.inputs[n_moves] = is_empty(s, source->id) ? 0 : source->id;
            exchange.outputs[n_moves] = added->id;
            sharing.moves[n_moves++] = (column_move){source->columns, added->columns, v->width, v->n_subrows};
        }
        d->node.inputs[i] = found ? found->id : 0;
    }
    if (exchange.outputs[0])
        append(s, &exchange, sharing);
}

/* Only a linear has several outputs, one for each product. */
static void drop_output(op *node, int index) {
    for (int i = index; i < MAX_OP_VALUES; i++)
        node->outputs[i] = i + 1 < MAX_OP_VALUES ? node->outputs[i + 1] : 0;
    if (!node->outputs[0])
        return;
    product_step *products = node->linear.products;
    memmove(products + index, products + index + 1,
            (size_t)(--node->linear.n_products - index) * sizeof *products);
}

static void add_op(sharding *s, divided_op *d) {
    op *node = &d->node;
    fetch_inputs(s, d);
    for (int i = MAX_OP_VALUES; i-- > 0;) {
        if (!node->outputs[i])
            continue;
        whole_value *v = &s->values[node->outputs[i]];
        v->made = new_holding(s, v, d->outputs[i]);
        node->outputs[i] = v->made.id;
        if (is_empty(s, v->made.id))
            drop_output(node, i);
    }
    if (!node->outputs[0])
        return;
    const op_weight **fields[MAX_OP_WEIGHTS];
    for (int32_t i = 0, n = infer_op_weight_fields(fields, node); i < n; i++)
        *fields[i] = hold(s, **fields[i]);
    append(s, node, (op_sharing){.table_rows = d->table_rows});
}

/* ---- How each kind of op is divided. What a function leaves NULL is whole. ---- */

/* An op that works on each run of `run` columns alone goes where its inputs are, if that saves an exchange.
 */
static void divide_columnwise(const sharding *s, divided_op *d, int n_inputs, int32_t run) {
    division columns = NULL;
    for (int i = 0; i < n_inputs && !columns; i++) {
        const whole_value *v = &s->values[d->node.inputs[i]];
        columns = find_holding(s, v, NULL) || !cuts_only_at(s, v->made.columns, run) ? NULL : v->made.columns;
    }
    for (int i = 0; i < n_inputs; i++)
        d->inputs[i] = columns;
    d->outputs[0] = columns;
}

/* A table of tokens is divided as an output matrix is, so if it is one too, each rank holds its rows once. */
static void divide_table(sharding *s, divided_op *d) {
    product_step table = {d->node.embed.table};
    const int64_t unit = row_unit(&table, ROW_UNIT);
    if (d->node.embed.index != BY_TOKEN || table.matrix->rows.n_rows < s->n_ranks * unit)
        return;
    d->table_rows = divide(s, table.matrix->rows.n_rows, unit);
    slice_product(s, &table, d->table_rows);
    d->node.embed.table = table.matrix;
}

static void divide_linear(sharding *s, divided_op *d) {
    product_step *products = d->node.linear.products;
    const bool is_gated = d->node.linear.is_gated;
    int64_t unit = has_mask(&d->node) ? MASK_GROUP : ROW_UNIT;
    unit = is_gated ? row_unit(&products[1], unit) : unit;
    for (int32_t i = 0; i < d->node.linear.n_products; i++) {
        if (i == 0 || !is_gated)
            d->outputs[i] = divide(s, products[i].matrix->rows.n_rows, row_unit(&products[i], unit));
        slice_product(s, &products[i], d->outputs[is_gated ? 0 : i]);
    }
    d->inputs[1] = d->outputs[0];
}

static void divide_linear_by_head(sharding *s, divided_op *d) {
    product_step *p = &d->node.by_head;
    tensor_rows rows = p->matrix->rows;
    const division heads = divide(s, rows.n_matrices, 1);
    const span own = span_of(heads, s->rank, rows.n_matrices);
    d->inputs[0] = by_heads(s, heads, d->node.inputs[0]);
    d->outputs[0] = by_heads(s, heads, d->node.outputs[0]);
    rows.data = tensor_row(&rows, (size_t)own.first * (size_t)rows.n_rows);
    rows.n_matrices = own.count;
    p->matrix = draft_weight(s, p->matrix, rows);
    p->scales = slice_floats(s, p->scales, 1, own);
}

/* Every rank has some rows of every expert, so all share the work of any token. Adds the first half of the
 * op, and leaves the second. */
static void divide_experts(sharding *s, divided_op *d) {
    const int32_t inside = (int32_t)s->whole->n_values, n_used = d->node.experts.routing.n_used;
    const int32_t n_neurons = d->node.experts.up.matrix->rows.n_rows;
    if (n_neurons > MAX_HIDDEN_WIDTH / n_used) {
        infer_error_set(&s->own->error, INFER_ERROR_UNSUPPORTED,
                        "layer %d: %d experts of width %d are too wide to divide", d->node.layer, n_used,
                        n_neurons);
        return;
    }
    s->values[inside] = (whole_value){n_neurons, n_used};
    divided_op first = *d;
    product_step *gate = &first.node.experts.gate, *up = &first.node.experts.up,
                 *down = &d->node.experts.down;
    first.node.inputs[1] = 0;
    first.node.outputs[0] = inside;
    first.node.experts.down = (product_step){0};
    first.outputs[0] = divide(s, n_neurons, row_unit(gate, row_unit(up, ROW_UNIT)));
    slice_product(s, gate, first.outputs[0]);
    slice_product(s, up, first.outputs[0]);
    add_op(s, &first);

    d->node.inputs[0] = inside;
    d->node.experts.gate = d->node.experts.up = (product_step){0};
    d->inputs[1] = d->outputs[0] = divide(s, down->matrix->rows.n_rows, row_unit(down, ROW_UNIT));
    slice_product(s, down, d->outputs[0]);
}

/* It runs where the lists of its cache are. A recurrent state is one list. */
static void divide_by_lists(sharding *s, divided_op *d) {
    op *node = &d->node;
    const division heads = s->share->lists[cache_layer(node)];
    for (int i = 0; i < 3; i++) /* the fourth is the angles */
        d->inputs[i] = by_heads(s, heads, node->inputs[i]);
    d->outputs[0] = by_heads(s, heads, node->outputs[0]);
    if (node->kind != OP_ATTENTION || !node->attention.scores.sinks)
        return;
    const op_weight **sinks = &node->attention.scores.sinks;
    const int32_t group_size = (*sinks)->rows.n_rows / s->whole->caches[cache_layer(node)].n_heads;
    const span own = heads[s->rank];
    *sinks = slice_floats(s, *sinks, 1, (span){own.first * group_size, own.count * group_size});
}

static void divide_op(sharding *s, divided_op *d) {
    switch (d->node.kind) {
    case OP_EMBED: divide_table(s, d); break;
    case OP_ROPE_ANGLES:
    case OP_GATHER: break;
    case OP_SELECT:
    case OP_SCALE:
    case OP_ACTIVATE: divide_columnwise(s, d, 1, 1); break;
    case OP_ADD:
    case OP_MUL: divide_columnwise(s, d, 2, 1); break;
    case OP_NORM: divide_columnwise(s, d, 1, d->node.norm.gain->rows.n_rows); break;
    case OP_ROPE: divide_columnwise(s, d, 1, d->node.rope.head_size); break;
    case OP_LINEAR: divide_linear(s, d); break;
    case OP_LINEAR_BY_HEAD: divide_linear_by_head(s, d); break;
    case OP_EXPERTS: divide_experts(s, d); break;
    case OP_ATTENTION:
    case OP_CONVOLVE:
    case OP_DELTA_SCAN: divide_by_lists(s, d); break;
    }
}

static bool is_sound(const sharding *s) {
    return s->own->error.status == INFER_OK;
}

static void divide_graph(sharding *s) {
    const graph *whole = s->whole;
    s->values = checked(s, infer_arena_alloc(&s->scratch, whole->n_values + 1, sizeof *s->values));
    s->share->lists = keep(s, (size_t)whole->n_layers, sizeof(division));
    for (size_t id = 0; id < whole->n_values && is_sound(s); id++)
        s->values[id] = (whole_value){whole->widths[id], 1};
    for (int32_t layer = 0, turn = 0; layer < whole->n_layers && is_sound(s); layer++)
        s->share->lists[layer] = deal_heads(s, count_lists(&whole->caches[layer]), &turn);
    for (size_t i = 0; i < whole->n_ops && is_sound(s); i++) {
        divided_op d = {whole->ops[i]};
        divide_op(s, &d);
        add_op(s, &d);
    }
    if (!is_sound(s))
        return;
    const op *last = &whole->ops[whole->n_ops - 1];
    divided_op output = {{.layer = last->layer, .on_selected_rows = true, .inputs = {whole->logits}},
                         {all_to_leader(s, whole->widths[whole->logits])}};
    fetch_inputs(s, &output);
    s->own->logits = output.node.inputs[0];
}

infer_status infer_graph_shard(graph_shard **out, const graph *whole, infer_cluster *cluster,
                               infer_error *error) {
    graph *own;
    *out = NULL;
    TRY(infer_graph_create(&own, whole->caches, whole->n_layers, whole->arena.allocator, error));
    graph_shard shard = {own, {cluster, whole->n_layers}};
    sharding s = {
        whole, own, &shard.share, cluster->info.rank, cluster->info.n_ranks, {own->arena.allocator}};
    divide_graph(&s);
    infer_arena_release(&s.scratch);
    graph_shard *kept = is_sound(&s) ? keep(&s, 1, sizeof *kept) : NULL;
    if (!kept) {
        const infer_error fault = own->error;
        infer_shard_free(&shard);
        return FAIL(error, fault.status, "%s", fault.message);
    }
    *kept = shard;
    *out = kept;
    return INFER_OK;
}

void infer_shard_free(graph_shard *shard) {
    if (!shard)
        return;
    infer_release(shard->graph->arena.allocator, shard->share.ops);
    infer_graph_free(shard->graph); /* whose arena holds the shard */
}
