/* The words in which a model file writes its forward pass: the graph's ops on tensors named as in the file's
 * table, and the blocks that several architectures share. */
#ifndef INFER_MODELS_BLOCKS_H
#define INFER_MODELS_BLOCKS_H

#include <math.h>

#include "models/tables.h"
#include "models/tensors.h"

struct builder {
    graph *g;
    const hparams *hp; /* of the layer at hand */
    tensor_set model, sublayer;
    rope_spec rope;
    value layer_inputs; /* of all layers, side by side */
};

static inline parameter tensor(const builder *b, const char *name) {
    parameter own = infer_models_parameter(&b->sublayer, name);
    return weight_present(own.weight) ? own : infer_models_parameter(&b->model, name);
}

static inline bool has(const builder *b, const char *name) {
    return weight_present(tensor(b, name).weight);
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
    return b->rope.n_pairs ? infer_op_rope(b->g, x, &b->rope) : x;
}

typedef struct qkv {
    value q, k, v;
} qkv;

/* With the layer's scale, cap and sinks. Absent keys and values are as in attention_spec. */
value infer_models_attend(const builder *b, qkv heads);

/* The outputs of attn_q, attn_k and attn_v, or the three parts of attn_qkv's. */
qkv infer_models_project_heads(const builder *b, value x);

/* Those, and attention with RoPE. Heads are normalized first if the layer has attn_q_norm. */
value infer_models_rotary_heads(const builder *b, value x);

/* The same, and attn_output. */
value infer_models_rotary_attention(const builder *b, value x);

/* ffn_down(f(ffn_up x)) */
value infer_models_mlp(const builder *b, value x, activation function);

/* f(ffn_gate x) * ffn_up x, and ffn_down of that. */
value infer_models_gated_neurons(const builder *b, value x, activation function);
value infer_models_gated_mlp(const builder *b, value x, activation function);

/* The layer's gated experts and their routing, for infer_op_experts. */
experts_spec infer_models_expert_bank(const builder *b, activation function);

/* Those experts, as ffn_gate_inp chooses them, and any shared one; in a layer without, a gated MLP. With
 * SiLU. */
value infer_models_experts_or_mlp(const builder *b, value x);

/* The usual sublayers: attn_norm and rotary attention; ffn_norm, and the above. */
value infer_models_attention_sublayer(const builder *b, value x);
value infer_models_mlp_sublayer(const builder *b, value x);

value infer_models_embed_tokens(const builder *b);

/* By output_norm. */
value infer_models_last_rms_norm(const builder *b, value x);
value infer_models_last_layer_norm(const builder *b, value x);

/* By the output matrix, or by the token embedding if the two are tied; capped if the keys say so. */
value infer_models_logits(const builder *b, value states);

/* tanh(cls x) if the model has cls, and cls.output of that if it has one. */
value infer_models_classify(const builder *b, value states);

#endif
