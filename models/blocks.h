/* The words in which a model file writes its forward pass: the graph's ops on tensors named as in the file's
 * table, and the blocks that several architectures share. */
#ifndef INFER_MODELS_BLOCKS_H
#define INFER_MODELS_BLOCKS_H

#include <math.h>

#include "models/tensors.h"

struct builder {
    graph *g;
    const hparams *hp; /* of the layer at hand */
    tensor_set model, sublayer;
    rope_spec rope;
};

static inline parameter tensor(const builder *b, const char *name) {
    parameter own = infer_models_parameter(&b->sublayer, name);
    return weight_present(own.weight) ? own : infer_models_parameter(&b->model, name);
}

static inline int32_t size_of(const builder *b, dimension which) {
    return (int32_t)infer_models_dimension(b->hp, which);
}

static inline value add(const builder *b, value x, value y) {
    return infer_op_add(b->g, x, y);
}

static inline value mul(const builder *b, value x, value y) {
    return infer_op_mul(b->g, x, y);
}

static inline value scale(const builder *b, value x, float factor) {
    return infer_op_scale(b->g, x, factor);
}

static inline value activate(const builder *b, value x, activation function) {
    return infer_op_activate(b->g, x, function);
}

static inline value rms_norm(const builder *b, value x, const char *name) {
    return infer_op_rms_norm(b->g, x, tensor(b, name).weight, b->hp->epsilon);
}

static inline value layer_norm(const builder *b, value x, const char *name) {
    parameter norm = tensor(b, name);
    return infer_op_layer_norm(b->g, x, norm.weight, norm.bias, b->hp->epsilon);
}

static inline value linear(const builder *b, value x, const char *name) {
    parameter matrix = tensor(b, name);
    return infer_op_linear(b->g, x, matrix.weight, matrix.bias);
}

/* Of every `period` outputs, the `count` from `first` on. */
static inline value linear_part(const builder *b, value x, const char *name, int32_t first, int32_t count,
                                int32_t period) {
    parameter matrix = tensor(b, name);
    return infer_op_linear(b->g, x, infer_weight_slice(b->g, matrix.weight, first, count, period),
                           infer_weight_slice(b->g, matrix.bias, first, count, period));
}

static inline value rope(const builder *b, value x) {
    return infer_op_rope(b->g, x, &b->rope);
}

static inline value attend(const builder *b, value q, value k, value v) {
    float divisor = b->hp->query_divisor > 0 ? b->hp->query_divisor : (float)b->hp->key_size;
    return infer_op_attention(b->g, &(attention_spec){q, k, v, .scores.scale = 1 / sqrtf(divisor)});
}

typedef struct qkv {
    value q, k, v;
} qkv;

/* The three parts of attn_qkv's output. */
qkv infer_models_fused_qkv(const builder *b, value x);

/* From attn_q to attn_output, with RoPE. Heads are normalized first if the layer has attn_q_norm. */
value infer_models_rotary_attention(const builder *b, value x);

/* ffn_down(f(ffn_up x)) */
value infer_models_mlp(const builder *b, value x, activation function);

/* ffn_down(f(ffn_gate x) * ffn_up x) */
value infer_models_gated_mlp(const builder *b, value x, activation function);

/* Gated MLPs, chosen for each token by ffn_gate_inp. */
value infer_models_experts(const builder *b, value x, activation function);

value infer_models_embed_tokens(const builder *b);

/* The output matrix, or the token embedding if the two are tied. */
value infer_models_unembed(const builder *b, value x);

/* output_norm, then the above. */
value infer_models_rms_norm_logits(const builder *b, value x);
value infer_models_layer_norm_logits(const builder *b, value x);

#endif
