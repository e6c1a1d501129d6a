/* Runs a model over some text one op at a time, on the CPU, so that only one op's weights are ever in memory.
 * Calibrating, measuring sensitivity and scoring the result are all walks over graph->ops. No result depends
 * on the number of threads. Call these functions from one thread. */
#ifndef INFER_QUANTIZE_STAGE_H
#define INFER_QUANTIZE_STAGE_H

#include "base/device.h"
#include "common/convert/convert.h"
#include "graph/compiled.h"

/* ---- The model (stage.c) ---- */

typedef struct staged_model {
    const model_source *source;
    /* Every op runs on all rows, so there is no OP_SELECT, and none borrows a cache. The data of its vectors
     * is F32. That of its matrices may not be read: bind an op, or read the source. */
    const graph *graph;
    const compute_device *cpu;
    int32_t context_length; /* 512, or the trained one if that is shorter */
    int32_t n_threads;
} staged_model;

/* The source is borrowed. With 0, the number of threads is chosen from the machine. */
infer_status infer_stage_open(staged_model **out, const model_source *source, int32_t n_threads,
                              infer_error *error);
void infer_stage_close(staged_model *model); /* accepts NULL */

#define NO_TENSOR SIZE_MAX

/* Which of the source's tensors one of the graph's weights is, or is some rows of. */
size_t infer_stage_tensor_of(const staged_model *model, const op_weight *weight);

/* Which row of that tensor a row of a matrix is. The rows of a stack are numbered through, on both sides. */
int64_t infer_stage_source_row(const staged_model *model, const op_weight *matrix, int64_t row);

/* One row of a matrix, as floats. Several threads may call it at once. */
infer_status infer_stage_read_row(float *out, const staged_model *model, const op_weight *matrix, int64_t row,
                                  infer_error *error);

/* What multiplies the product with a single matrix. */
float infer_stage_scale(const product_step *product);

/* One matrix of a stack, as a weight that can be bound. */
op_weight infer_stage_expert(const op_weight *stack, int32_t expert);

/* The op that has this value of the graph among its outputs. */
const op *infer_stage_maker(const staged_model *model, int32_t id);

/* Whether an op from `next_op` on reads a value, or it is the logits. */
bool infer_stage_is_read(const staged_model *model, int32_t id, size_t next_op);

/* The op that multiplies by the output matrix. Logits are too wide to keep, so it and the ops after it are
 * run on a few rows at a time: see score.h. */
size_t infer_stage_output_op(const staged_model *model);

/* Whether a tensor is both the embedding and the output matrix. */
bool infer_stage_is_tied(const staged_model *model, size_t tensor);

/* ---- Text (stage.c) ---- */

/* Sequences of one length, at most the model's context, each from position 0. */
typedef struct token_set {
    int32_t *tokens; /* [n_sequences][length] */
    int32_t n_sequences, length;
} token_set;

static inline int64_t count_tokens(token_set text) {
    return (int64_t)text.n_sequences * text.length;
}

/* Borrows some of the sequences. */
static inline token_set some_sequences(token_set text, int32_t first, int32_t count) {
    return (token_set){text.tokens + (size_t)first * (size_t)text.length, count, text.length};
}

static inline token_set first_sequences(token_set text, int32_t max_count) {
    return some_sequences(text, 0, text.n_sequences < max_count ? text.n_sequences : max_count);
}

/* The text's first `max_tokens` or fewer, but at least one sequence. They are cut, and given a BOS, as by
 * `infer perplexity`. `name` is for messages. Release the tokens with infer_release. */
infer_status infer_stage_tokenize(token_set *out, const staged_model *model, str text, const char *name,
                                  int32_t length, int64_t max_tokens, infer_error *error);

/* The same for all of a file, in sequences as long as the context. */
infer_status infer_stage_read_text(token_set *out, const staged_model *model, const char *path,
                                   infer_error *error);

/* ---- Streams (stream.c) ---- */

/* The values of a text that are alive between two ops. */
typedef struct stream {
    token_set text; /* borrowed */
    float **values; /* by id: [n_sequences * length][width], or NULL; from infer_stream_allocate */
} stream;

/* Release the stream even if these fail. */
infer_status infer_stream_create(stream *out, const staged_model *model, token_set text, infer_error *error);
infer_status infer_stream_copy(stream *out, const staged_model *model, const stream *from,
                               infer_error *error);

size_t infer_stream_value_bytes(const stream *s, const staged_model *model, int32_t id);
/* Makes room for a value, unless there is some. */
infer_status infer_stream_allocate(stream *s, const staged_model *model, int32_t id, infer_error *error);
/* Frees what no op from `next_op` on reads, except the logits. */
void infer_stream_drop_dead(stream *s, const staged_model *model, size_t next_op);
/* Accepts a zeroed struct. */
void infer_stream_release(stream *s, const staged_model *model);

/* ---- Ops (stage_ops.c) ---- */

enum {
    EXPERT_GATE,
    EXPERT_UP,
    EXPERT_DOWN
};

/* Lists an op's products, those of experts in the order above, and returns how many. Most kinds have none. */
int32_t infer_stage_products(const product_step *out[MAX_OP_VALUES], const op *node);

/* The multiply-adds for one token in the products of these ops, by which to measure progress. */
double infer_stage_work(const staged_model *model, size_t first_op, size_t end_op);

typedef struct bound_op bound_op;

/* Packs the weights of one of the graph's ops, or of an op put together from them and from weights with data
 * of their own. In such an op, a product's value ids need only be nonzero, and so does a norm's output.
 * `stand_ins` has an item for each of the source's tensors, or is NULL. With `rounds_activations`, products
 * round as infer does by default. Only an embedding's stand-in must outlive this call. */
infer_status infer_stage_bind(bound_op **out, const staged_model *model, const op *node,
                              const encoded_tensor *stand_ins, bool rounds_activations, infer_error *error);
void infer_stage_unbind(bound_op *bound); /* accepts NULL */

/* Adds the outputs of one of the graph's ops to the stream, or replaces them. */
infer_status infer_stage_run(bound_op *bound, stream *s, infer_error *error);

/* For an op that knows no positions, such as a norm or a product, on any number of dense rows. The arrays are
 * indexed as the op's own, and are read only where it has a value. */
void infer_stage_apply(float *const outputs[], bound_op *bound, const float *const inputs[], int64_t n_rows);

/* Binds graph->ops[index], runs it, and drops what is dead after it. */
infer_status infer_stage_step(stream *s, const staged_model *model, size_t index,
                              const encoded_tensor *stand_ins, bool rounds_activations, infer_error *error);

#endif
