/* One op as a program of its own, with its weights packed and a cache for one sequence. */
#include "cost.h"
#include "graph/split.h"
#include "integers.h"
#include "quantize/stage.h"

enum {
    PIECE_BYTES = 4 << 20, /* of the source, held at once while a matrix is packed */
    /* The program's value ids. */
    FIRST_INPUT = 1,
    FIRST_OUTPUT = FIRST_INPUT + MAX_OP_VALUES,
    N_VALUES = FIRST_OUTPUT + MAX_OP_VALUES
};

struct bound_op {
    const staged_model *model;
    const backend *cpu;
    op given; /* with the graph's value ids */
    op node;  /* with the program's, and with `weights` */
    op_weight weights[MAX_OP_WEIGHTS];
    op_weight given_maps[MAX_OP_VALUES]; /* those of stand-ins */
    int32_t n_given_maps;
    encoded_tensor table; /* an embedding's stand-in */
    value_buffer values[N_VALUES];
    program program;
    bool is_prepared;

    arena memory;
    int32_t *positions; /* 0, 1, 2... */
    void *cache;
    void **pages;
    int32_t n_pages;
    const page_list **lists; /* [layer][head] */
};

/* ---- Weights ---- */

static encoded_tensor stand_in_for(const op_weight *weight, const staged_model *model,
                                   const encoded_tensor *stand_ins) {
    const size_t tensor = stand_ins ? infer_stage_tensor_of(model, weight) : NO_TENSOR;
    return tensor == NO_TENSOR ? (encoded_tensor){0} : stand_ins[tensor];
}

/* Reads rows as floats to where tensor_row(ring, ...) looks for them. */
static infer_status fill_ring(const tensor_rows *ring, const staged_model *model, const op_weight *weight,
                              int64_t row, int32_t n_rows, infer_error *error) {
    const size_t tensor = infer_stage_tensor_of(model, weight);
    const int32_t run_rows = weight->rows.run_rows;
    for (int32_t count; n_rows > 0; row += count, n_rows -= count) {
        count = min_i32(n_rows, min_i32(run_rows - (int32_t)(row % run_rows),
                                        ring->run_rows - (int32_t)(row % ring->run_rows)));
        TRY(model->source->read_rows((float *)tensor_row(ring, (size_t)row), model->source, tensor,
                                     infer_stage_source_row(model, weight, row), count, error));
    }
    return INFER_OK;
}

static int32_t rows_per_piece(const tensor_rows *rows) {
    const size_t row_bytes = type_row_bytes(rows->type, (size_t)rows->n_cols);
    return min_i32((int32_t)align_up(PIECE_BYTES / row_bytes + 1, PACK_ROW_MULTIPLE), rows->n_rows);
}

/* `tensor` is the weight's in the source, or NO_TENSOR. If `to_read` is not NULL, the rows of `out` are a
 * ring that is filled from that weight's. */
static infer_status pack_pieces(op_weight *out, const bound_op *b, size_t tensor, const op_weight *to_read,
                                infer_error *error) {
    const tensor_rows *rows = &out->rows;
    const model_source *source = b->model->source;
    const size_t n_bytes = b->cpu->packed_bytes(b->cpu, out);
    if (!(out->packed = b->cpu->allocate(b->cpu, n_bytes, true)))
        return FAIL(error, INFER_ERROR_MEMORY, "out of memory for %zu MB of weights",
                    (n_bytes + 999999) / 1000000);
    const int32_t piece_rows = rows_per_piece(rows);
    for (int32_t matrix = 0; matrix < rows->n_matrices; matrix++)
        for (int32_t row = 0; row < rows->n_rows; row += piece_rows) {
            const int32_t n_rows = min_i32(piece_rows, rows->n_rows - row);
            if (to_read)
                TRY(fill_ring(rows, b->model, to_read, (int64_t)matrix * rows->n_rows + row, n_rows, error));
            b->cpu->pack(b->cpu, out, matrix, row, n_rows, b->model->n_threads);
            if (tensor != NO_TENSOR)
                source->discard(source, tensor);
        }
    return INFER_OK;
}

/* For a tensor that the source has to put together. With a period of 0, every run of rows is the same buffer.
 */
static infer_status pack_as_floats(op_weight *out, const bound_op *b, const op_weight *weight,
                                   infer_error *error) {
    tensor_rows *ring = &out->rows;
    ring->type = infer_type_info(TYPE_F32);
    ring->run_rows = rows_per_piece(ring);
    ring->period_rows = 0;
    float *floats = infer_alloc(NULL, (size_t)ring->run_rows * (size_t)ring->n_cols, sizeof *floats);
    if (!floats)
        return FAIL_MEMORY(error, "a piece of a matrix");
    ring->data = (const uint8_t *)floats;
    infer_status status = pack_pieces(out, b, infer_stage_tensor_of(b->model, weight), weight, error);
    infer_release(NULL, floats);
    ring->data = NULL;
    return status;
}

static infer_status pack_weight(op_weight *out, const bound_op *b, const op_weight *weight,
                                const encoded_tensor *stand_ins, infer_error *error) {
    const size_t index = infer_stage_tensor_of(b->model, weight);
    *out = (op_weight){weight->rows, weight->use};
    const gguf_tensor *stored = index == NO_TENSOR ? NULL : &b->model->source->tensors[index];
    if (!stored || (weight->use == WEIGHT_FLOATS && count_tensor_rows(stored) == 1))
        return pack_pieces(out, b, index, NULL, error);

    encoded_tensor whole = stand_in_for(weight, b->model, stand_ins);
    if (!whole.type)
        whole = (encoded_tensor){stored->type, stored->data};
    if (!whole.data)
        return pack_as_floats(out, b, weight, error);
    const size_t first_row = (size_t)infer_stage_source_row(b->model, weight, 0);
    out->rows.type = whole.type;
    out->rows.data =
        (const uint8_t *)whole.data + first_row * type_row_bytes(whole.type, (size_t)weight->rows.n_cols);
    infer_status status = pack_pieces(out, b, index, NULL, error);
    if (whole.mapping)
        infer_file_discard(whole.mapping, whole.data, tensor_bytes_as(stored, whole.type));
    return status;
}

/* Products that are given equal maps share one, as in a graph. */
static void take_column_map(bound_op *b, product_step *product, const encoded_tensor *stand_ins) {
    const encoded_tensor stand_in = stand_in_for(product->matrix, b->model, stand_ins);
    if (!stand_in.type || !stand_in.column_map)
        return;
    const int32_t n_cols = product->matrix->rows.n_cols;
    op_weight *map = b->given_maps, *end = map + b->n_given_maps;
    while (map < end &&
           (map->rows.n_cols != n_cols || memcmp(map->rows.data, (const uint8_t *)stand_in.column_map,
                                                 COLUMN_MAP_ROWS * (size_t)n_cols * sizeof(float)) != 0))
        map++;
    if (map == end)
        b->given_maps[b->n_given_maps++] =
            (op_weight){{infer_type_info(TYPE_F32), (const uint8_t *)stand_in.column_map, n_cols,
                         COLUMN_MAP_ROWS, 1, COLUMN_MAP_ROWS, COLUMN_MAP_ROWS},
                        WEIGHT_FLOATS};
    product->map = map;
}

static infer_status pack_weights(bound_op *b, const encoded_tensor *stand_ins, infer_error *error) {
    const product_step *products[MAX_OP_VALUES];
    for (int32_t i = 0, n_products = infer_stage_products(products, &b->node); i < n_products; i++)
        take_column_map(b, (product_step *)products[i], stand_ins);

    const op_weight **fields[MAX_OP_WEIGHTS], *given[MAX_OP_WEIGHTS];
    for (int32_t i = 0, n_fields = infer_op_weight_fields(fields, &b->node); i < n_fields; i++) {
        int32_t first_use = 0;
        given[i] = *fields[i];
        while (given[first_use] != given[i])
            first_use++;
        if (first_use == i)
            TRY(pack_weight(&b->weights[i], b, given[i], stand_ins, error));
        *fields[i] = &b->weights[first_use];
    }
    return INFER_OK;
}

int32_t infer_stage_products(const product_step *out[MAX_OP_VALUES], const op *node) {
    if (node->kind == OP_EXPERTS) {
        out[EXPERT_GATE] = &node->experts.gate;
        out[EXPERT_UP] = &node->experts.up;
        out[EXPERT_DOWN] = &node->experts.down;
        return EXPERT_DOWN + 1;
    }
    if (node->kind == OP_LINEAR_BY_HEAD) {
        out[0] = &node->by_head;
        return 1;
    }
    const int32_t n_products = node->kind == OP_LINEAR ? node->linear.n_products : 0;
    for (int32_t i = 0; i < n_products; i++)
        out[i] = &node->linear.products[i];
    return n_products;
}

double infer_stage_work(const staged_model *model, size_t first_op, size_t end_op) {
    double work = 0;
    for (const op *node = model->graph->ops + first_op; node < model->graph->ops + end_op; node++) {
        const product_step *products[MAX_OP_VALUES];
        const double n_uses = count_matrices_met(node);
        for (int32_t i = 0, n_products = infer_stage_products(products, node); i < n_products; i++)
            work += n_uses * products[i]->matrix->rows.n_rows * products[i]->matrix->rows.n_cols;
    }
    return work;
}

/* ---- The program ---- */

static int32_t input_width(const graph *g, const op *node, int i) {
    if (node->kind != OP_LINEAR)
        return g->widths[node->inputs[i]];
    const tensor_rows *rows = &node->linear.products[0].matrix->rows;
    return i == 0 ? rows->n_cols : rows->n_rows;
}

static int32_t output_width(const graph *g, const op *node, int i) {
    if (node->kind == OP_LINEAR)
        return node->linear.products[i].matrix->rows.n_rows;
    return g->widths[node->kind == OP_NORM ? node->inputs[0] : node->outputs[i]];
}

static void number_values(bound_op *b) {
    for (int i = 0; i < MAX_OP_VALUES; i++) {
        if (b->given.inputs[i]) {
            b->node.inputs[i] = FIRST_INPUT + i;
            b->values[FIRST_INPUT + i].width = input_width(b->model->graph, &b->given, i);
        }
        if (b->given.outputs[i]) {
            b->node.outputs[i] = FIRST_OUTPUT + i;
            b->values[FIRST_OUTPUT + i].width = output_width(b->model->graph, &b->given, i);
        }
    }
}

/* Each sequence starts at position 0 and so overwrites the one before. False if memory ran out. */
static bool make_cache(bound_op *b) {
    const graph *g = b->model->graph;
    const cache_spec *cache = &g->caches[b->node.layer];
    const bool is_recurrent = cache->kind == CACHE_RECURRENT;
    const int32_t n_lists = is_recurrent ? 1 : cache->n_heads;
    const int32_t list_pages = is_recurrent ? 1 : (b->model->context_length + PAGE_SLOTS - 1) / PAGE_SLOTS;
    const size_t page_bytes = b->cpu->page_bytes(b->cpu, cache);
    b->n_pages = n_lists * list_pages;

    page_list *lists = infer_arena_alloc(&b->memory, (size_t)n_lists, sizeof *lists);
    int32_t *ids = infer_arena_alloc(&b->memory, (size_t)b->n_pages, sizeof *ids);
    b->pages = infer_arena_alloc(&b->memory, (size_t)b->n_pages, sizeof *b->pages);
    b->lists = infer_arena_alloc(&b->memory, (size_t)g->n_layers, sizeof(page_list *));
    b->cache = b->cpu->allocate(b->cpu, (size_t)b->n_pages * page_bytes, false);
    if (!lists || !ids || !b->pages || !b->lists || !b->cache)
        return false;
    for (int32_t id = 0; id < b->n_pages; id++) {
        ids[id] = id;
        b->pages[id] = (char *)b->cache + (size_t)id * page_bytes;
    }
    for (int32_t i = 0; i < n_lists; i++)
        lists[i].pages = ids + i * list_pages;
    b->lists[b->node.layer] = lists;
    return true;
}

static infer_status prepare_program(bound_op *b, bool rounds_activations, infer_error *error) {
    const staged_model *model = b->model;
    if (uses_cache(&b->node) && !make_cache(b))
        return FAIL_MEMORY(error, "the cache");
    const run_options options = {.max_rows = model->context_length,
                                 .n_threads = model->n_threads,
                                 .activation_bits = rounds_activations ? 0 : 16};
    b->program = (program){&b->node, 1, b->values, model->graph->caches, options};
    b->program.workspace = b->cpu->allocate(b->cpu, b->cpu->workspace_bytes(b->cpu, &b->program), false);
    b->positions = infer_arena_alloc(&b->memory, (size_t)model->context_length, sizeof *b->positions);
    if (!b->program.workspace || !b->positions)
        return FAIL_MEMORY(error, "the workspace");
    for (int32_t i = 0; i < model->context_length; i++)
        b->positions[i] = i;
    b->is_prepared = true;
    return device_status(model->cpu, b->cpu->prepare(b->cpu, &b->program), error);
}

static infer_status bind(bound_op *b, const encoded_tensor *stand_ins, bool rounds_activations,
                         infer_error *error) {
    number_values(b);
    if (b->node.kind == OP_EMBED) {
        b->table = stand_in_for(b->node.embed.table, b->model, stand_ins);
        return INFER_OK;
    }
    TRY(pack_weights(b, stand_ins, error));
    return prepare_program(b, rounds_activations, error);
}

infer_status infer_stage_bind(bound_op **out, const staged_model *model, const op *node,
                              const encoded_tensor *stand_ins, bool rounds_activations, infer_error *error) {
    bound_op *b = *out = infer_alloc(NULL, 1, sizeof *b);
    if (!b)
        return FAIL_MEMORY(error, "an op");
    *b = (bound_op){model, model->cpu->backend, *node, *node};
    infer_status status = bind(b, stand_ins, rounds_activations, error);
    if (status != INFER_OK) {
        infer_stage_unbind(b);
        *out = NULL;
    }
    return status;
}

void infer_stage_unbind(bound_op *bound) {
    if (!bound)
        return;
    const backend *cpu = bound->cpu;
    if (bound->is_prepared)
        cpu->finish(cpu, &bound->program);
    for (size_t i = 0; i < COUNT(bound->weights); i++)
        cpu->release(cpu, bound->weights[i].packed);
    cpu->release(cpu, bound->program.workspace);
    cpu->release(cpu, bound->cache);
    infer_arena_release(&bound->memory);
    infer_release(NULL, bound);
}

/* ---- Running ---- */

/* Each `batch_rows` rows are a sequence. */
static void run_batches(float *const outputs[], bound_op *b, const float *const inputs[], int64_t n_rows,
                        int32_t batch_rows) {
    for (int64_t first = 0; first < n_rows; first += batch_rows) {
        for (int i = 0; i < MAX_OP_VALUES; i++) {
            value_buffer *input = &b->values[FIRST_INPUT + i], *output = &b->values[FIRST_OUTPUT + i];
            if (b->node.inputs[i])
                input->data = (float *)inputs[i] + first * input->width;
            if (b->node.outputs[i])
                output->data = outputs[i] + first * output->width;
        }
        const batch_segment sequence = {
            0, n_rows - first < batch_rows ? (int32_t)(n_rows - first) : batch_rows, b->lists};
        const step_batch batch = {.positions = b->positions,
                                  .n_rows = sequence.n_rows,
                                  .segments = &sequence,
                                  .n_segments = 1,
                                  .page_memory = b->pages,
                                  .n_pages = b->n_pages};
        b->cpu->run(b->cpu, &b->program, &batch);
    }
}

void infer_stage_apply(float *const outputs[], bound_op *bound, const float *const inputs[], int64_t n_rows) {
    run_batches(outputs, bound, inputs, n_rows, bound->model->context_length);
}

static infer_status look_up(float *out, const bound_op *b, token_set text, infer_error *error) {
    enum {
        ROWS_PER_DISCARD = 64 /* the system maps far more than the row that is read */
    };
    const model_source *source = b->model->source;
    const op_weight *table = b->node.embed.table;
    const size_t tensor = infer_stage_tensor_of(b->model, table), n_cols = (size_t)table->rows.n_cols;
    for (int64_t i = 0; i < count_tokens(text); i++, out += n_cols) {
        const int64_t row = b->node.embed.index == BY_POSITION ? i % text.length : text.tokens[i];
        if (b->table.type)
            infer_decode_row(
                out, b->table.type,
                (const uint8_t *)b->table.data + (size_t)row * type_row_bytes(b->table.type, n_cols), n_cols);
        else
            TRY(source->read_rows(out, source, tensor, row, 1, error));
        if ((count_tokens(text) - 1 - i) % ROWS_PER_DISCARD == 0)
            source->discard(source, tensor);
    }
    return INFER_OK;
}

infer_status infer_stage_run(bound_op *bound, stream *s, infer_error *error) {
    const op *node = &bound->given;
    float *outputs[MAX_OP_VALUES];
    const float *inputs[MAX_OP_VALUES];
    for (int i = 0; i < MAX_OP_VALUES; i++) {
        if (node->outputs[i])
            TRY(infer_stream_allocate(s, bound->model, node->outputs[i], error));
        outputs[i] = s->values[node->outputs[i]];
        inputs[i] = s->values[node->inputs[i]];
    }
    if (node->kind == OP_EMBED)
        return look_up(outputs[0], bound, s->text, error);
    run_batches(outputs, bound, inputs, count_tokens(s->text), s->text.length);
    return INFER_OK;
}

infer_status infer_stage_step(stream *s, const staged_model *model, size_t index,
                              const encoded_tensor *stand_ins, bool rounds_activations, infer_error *error) {
    bound_op *bound;
    TRY(infer_stage_bind(&bound, model, &model->graph->ops[index], stand_ins, rounds_activations, error));
    infer_status status = infer_stage_run(bound, s, error);
    infer_stage_unbind(bound);
    infer_stream_drop_dead(s, model, index + 1);
    return status;
}
