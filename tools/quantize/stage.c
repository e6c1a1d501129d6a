/* A source's graph, without its matrices. Each of those gets a range of addresses that nothing backs. A
 * weight of the graph may be any rows of a tensor, and its address then tells which. */
#include "quantize/stage.h"

#include <sys/mman.h>

#include "common/scores.h"
#include "common/text_file.h"
#include "cpu/cpu.h"
#include "engine/device.h"
#include "integers.h"
#include "models/models.h"
#include "text/tokenizer.h"

typedef struct stage {
    staged_model model; /* first, so that the caller's pointer is ours too */
    arena memory;
    gguf_tensor *tensors; /* one for each of the source's */
    void *addresses;
    size_t address_bytes;
    gguf_file *file;
    model_graph built;
    device_set devices;
} stage;

static const stage *stage_of(const staged_model *model) {
    return (const stage *)model;
}

/* ---- Opening ---- */

/* Building a graph reads some of these. */
static bool is_vector(const gguf_tensor *tensor) {
    return count_tensor_rows(tensor) <= COLUMN_MAP_ROWS && tensor->type->is_supported;
}

static infer_status load_vector(stage *self, size_t index, infer_error *error) {
    gguf_tensor *tensor = &self->tensors[index];
    const model_source *source = self->model.source;
    float *values = infer_arena_alloc(&self->memory, tensor->n_bytes, 1);
    if (!values)
        return FAIL_MEMORY(error, tensor->name);
    tensor->data = values;
    infer_status status = source->read_rows(values, source, index, 0, count_tensor_rows(tensor), error);
    source->discard(source, index);
    return status;
}

static infer_status place_tensors(stage *self, infer_error *error) {
    const model_source *source = self->model.source;
    if (!(self->tensors = infer_arena_alloc(&self->memory, source->n_tensors, sizeof *self->tensors)))
        return FAIL_MEMORY(error, "the list of tensors");
    size_t n_bytes = 1;
    for (size_t i = 0; i < source->n_tensors; i++) {
        gguf_tensor *tensor = &self->tensors[i];
        *tensor = source->tensors[i];
        if (is_vector(tensor))
            tensor->type = infer_type_info(TYPE_F32);
        tensor->n_bytes = tensor_bytes_as(tensor, tensor->type);
        n_bytes += tensor->n_bytes;
    }
    uint8_t *next = mmap(NULL, n_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (next == MAP_FAILED)
        return FAIL_MEMORY(error, "the addresses of the weights");
    self->addresses = next;
    self->address_bytes = n_bytes;
    for (size_t i = 0; i < source->n_tensors; next += self->tensors[i++].n_bytes) {
        self->tensors[i].data = next;
        if (is_vector(&self->tensors[i]))
            TRY(load_vector(self, i, error));
    }
    return INFER_OK;
}

static void rename_value(graph *g, int32_t from, int32_t to) {
    for (op *node = g->ops; node < g->ops + g->n_ops; node++)
        for (int i = 0; i < MAX_OP_VALUES; i++)
            node->inputs[i] = node->inputs[i] == from ? to : node->inputs[i];
    g->logits = g->logits == from ? to : g->logits;
}

static void select_all_rows(graph *g) {
    size_t n_kept = 0;
    for (size_t i = 0; i < g->n_ops; i++) {
        g->ops[i].on_selected_rows = false;
        if (g->ops[i].kind == OP_SELECT)
            rename_value(g, g->ops[i].outputs[0], g->ops[i].inputs[0]);
        else
            g->ops[n_kept++] = g->ops[i];
    }
    g->n_ops = n_kept;
}

static bool turn_alike(const op *a, const op *b) {
    const rope_step *first = &a->attention.rope, *second = &b->attention.rope;
    return a->inputs[3] == b->inputs[3] && first->pairing == second->pairing &&
           first->n_pairs == second->n_pairs;
}

/* No cache outlasts its op here. A layer that would borrow one fills its own from the lender's inputs. */
static infer_status end_borrowing(graph *g, infer_error *error) {
    for (op *node = g->ops; node < g->ops + g->n_ops; node++) {
        if (!borrows_cache(node))
            continue;
        const op *lender = g->ops;
        while (lender->kind != OP_ATTENTION || lender->layer != node->attention.lender)
            lender++;
        if (!turn_alike(node, lender))
            return FAIL(
                error, INFER_ERROR_UNSUPPORTED,
                "layer %d reads the cache of layer %d but has another RoPE, which quantize cannot run",
                node->layer, lender->layer);
        node->inputs[1] = lender->inputs[1];
        node->inputs[2] = lender->inputs[2];
        node->attention.key_norm = lender->attention.key_norm;
        g->caches[node->layer] = g->caches[lender->layer];
    }
    return INFER_OK;
}

/* Some RoPE scalings depend on the context, so it is the one that `infer perplexity` would take. */
static infer_status build_graph(stage *self, infer_error *error) {
    model_graph *built = &self->built;
    TRY(infer_models_build(built, self->file, 0, OUTPUT_USUAL, NULL, error));
    if (built->is_mutual)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "this model predicts no tokens, which --calib, --eval, auto and dropping sublayers need; "
                    "quantize it without them");
    infer_graph_free(built->graph);
    TRY(infer_models_build(built, self->file, min_i32(built->context_length, DEFAULT_CHUNK_TOKENS),
                           OUTPUT_LOGITS, NULL, error));
    select_all_rows(built->graph);
    TRY(end_borrowing(built->graph, error));
    self->model.graph = self->built.graph;
    self->model.context_length = self->built.context_length;
    return INFER_OK;
}

static infer_status open_stage(stage *self, int32_t n_threads, infer_error *error) {
    const model_source *source = self->model.source;
    TRY(place_tensors(self, error));
    TRY(infer_gguf_assemble(&self->file, source->entries, source->n_entries, self->tensors, source->n_tensors,
                            error));
    TRY(build_graph(self, error));
    TRY(infer_devices_open_cpu(&self->devices, &(infer_model_options){0}, NULL, error));
    self->model.cpu = &self->devices.all[0];
    self->model.n_threads = infer_cpu_start_threads(n_threads > 0 ? n_threads : infer_cpu_default_threads());
    return INFER_OK;
}

infer_status infer_stage_open(staged_model **out, const model_source *source, int32_t n_threads,
                              infer_error *error) {
    stage *self = infer_alloc(NULL, 1, sizeof *self);
    *out = NULL;
    if (!self)
        return FAIL_MEMORY(error, "the model");
    self->model.source = source;
    infer_status status = open_stage(self, n_threads, error);
    if (status == INFER_OK)
        *out = &self->model;
    else
        infer_stage_close(&self->model);
    return status;
}

void infer_stage_close(staged_model *model) {
    stage *self = (stage *)model;
    if (!self)
        return;
    infer_devices_close(&self->devices);
    infer_graph_free(self->built.graph);
    infer_gguf_close(self->file);
    if (self->addresses)
        munmap(self->addresses, self->address_bytes);
    infer_arena_release(&self->memory);
    infer_release(NULL, self);
}

/* ---- From the graph back to the source ---- */

size_t infer_stage_tensor_of(const staged_model *model, const op_weight *weight) {
    const gguf_tensor *tensors = stage_of(model)->tensors;
    for (size_t i = 0; i < model->source->n_tensors; i++)
        if ((uintptr_t)weight->rows.data - (uintptr_t)tensors[i].data < tensors[i].n_bytes)
            return i;
    return NO_TENSOR;
}

int64_t infer_stage_source_row(const staged_model *model, const op_weight *matrix, int64_t row) {
    const uint8_t *start = stage_of(model)->tensors[infer_stage_tensor_of(model, matrix)].data;
    const tensor_rows *rows = &matrix->rows;
    return (tensor_row(rows, (size_t)row) - start) /
           (int64_t)type_row_bytes(rows->type, (size_t)rows->n_cols);
}

infer_status infer_stage_read_row(float *out, const staged_model *model, const op_weight *matrix, int64_t row,
                                  infer_error *error) {
    return model->source->read_rows(out, model->source, infer_stage_tensor_of(model, matrix),
                                    infer_stage_source_row(model, matrix, row), 1, error);
}

float infer_stage_scale(const product_step *product) {
    float scale = 1;
    if (product->scales)
        infer_decode_row(&scale, product->scales->rows.type, product->scales->rows.data, 1);
    return scale;
}

op_weight infer_stage_expert(const op_weight *stack, int32_t expert) {
    op_weight matrix = *stack;
    matrix.rows.data = tensor_row(&stack->rows, (size_t)expert * (size_t)stack->rows.n_rows);
    matrix.rows.n_matrices = 1;
    return matrix;
}

const op *infer_stage_maker(const staged_model *model, int32_t id) {
    for (const op *node = model->graph->ops;; node++)
        for (int i = 0; i < MAX_OP_VALUES; i++)
            if (node->outputs[i] == id)
                return node;
}

bool infer_stage_is_read(const staged_model *model, int32_t id, size_t next_op) {
    const graph *g = model->graph;
    for (const op *node = g->ops + next_op; node < g->ops + g->n_ops; node++)
        for (int i = 0; i < MAX_OP_VALUES; i++)
            if (node->inputs[i] == id)
                return true;
    return id == g->logits;
}

size_t infer_stage_output_op(const staged_model *model) {
    size_t index = model->graph->n_ops - 1;
    while (index > 0 && model->graph->ops[index].kind != OP_LINEAR)
        index--;
    return index;
}

bool infer_stage_is_tied(const staged_model *model, size_t tensor) {
    const op *ops = model->graph->ops, *output = ops + infer_stage_output_op(model);
    for (const op *node = ops; node < output; node++)
        if (node->kind == OP_EMBED && infer_stage_tensor_of(model, node->embed.table) == tensor)
            return infer_stage_tensor_of(model, output->linear.products[0].matrix) == tensor;
    return false;
}

/* ---- Text ---- */

static infer_status encode_text(token_list *out, const tokenizer *vocabulary, const staged_model *model,
                                str text, infer_error *error) {
    const int32_t n_tokens = infer_tokenizer_info(vocabulary)->n_tokens,
                  n_vocab = stage_of(model)->built.n_vocab;
    if (n_tokens > n_vocab)
        return FAIL(error, INFER_ERROR_FORMAT, "the tokenizer has %d tokens, but the model only %d", n_tokens,
                    n_vocab);
    return infer_tokenizer_encode(out, vocabulary, text, &(encode_options){.add_bos_eos = true}, error);
}

infer_status infer_stage_tokenize(token_set *out, const staged_model *model, str text, const char *name,
                                  int32_t length, int64_t max_tokens, infer_error *error) {
    *out = (token_set){0};
    if (length < MIN_CHUNK_TOKENS)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "a context of %d tokens is too short to run a text",
                    length);
    tokenizer *vocabulary;
    token_list list = {0};
    TRY(infer_tokenizer_load(&vocabulary, stage_of(model)->file, NULL, error));
    const vocabulary_info info = *infer_tokenizer_info(vocabulary);
    infer_status status = encode_text(&list, vocabulary, model, text, error);
    infer_tokenizer_free(vocabulary);
    if (status == INFER_OK && list.n_tokens < (size_t)length)
        status =
            FAIL(error, INFER_ERROR_FORMAT, "%s has %zu tokens, and a chunk takes %d; give a longer text",
                 name, list.n_tokens, length);
    if (status != INFER_OK) {
        infer_release(NULL, list.tokens);
        return status;
    }
    const int64_t n_tokens = (int64_t)list.n_tokens < max_tokens ? (int64_t)list.n_tokens : max_tokens;
    *out = (token_set){list.tokens, n_tokens > length ? (int32_t)(n_tokens / length) : 1, length};
    for (int32_t i = 0; i < out->n_sequences && info.adds_bos; i++)
        some_sequences(*out, i, 1).tokens[0] = info.bos;
    return INFER_OK;
}

infer_status infer_stage_read_text(token_set *out, const staged_model *model, const char *path,
                                   infer_error *error) {
    const char *name = infer_input_name(path);
    str_buffer text;
    *out = (token_set){0};
    infer_status status = infer_input_read_prompt(&text, path, error);
    if (status == INFER_OK && memchr(text.data, '\0', text.length))
        status = FAIL(error, INFER_ERROR_FORMAT,
                      "%s is not plain text, as it has NUL bytes; save the text as UTF-8", name);
    if (status == INFER_OK)
        status = infer_stage_tokenize(out, model, (str){text.data, text.length}, name, model->context_length,
                                      INT64_MAX, error);
    infer_str_release(&text);
    return status;
}
