/* Ops are emitted in separate statements, because C leaves the order of a call's arguments open. */
#include "models/blocks.h"

static bool has(const builder *b, const char *name) {
    return weight_present(tensor(b, name).weight);
}

qkv infer_models_fused_qkv(const builder *b, value x) {
    int32_t n_q = size_of(b, DIM_Q), n_k = size_of(b, DIM_K), n_all = size_of(b, DIM_QKV);
    value q = linear_part(b, x, "attn_qkv", 0, n_q, n_all);
    value k = linear_part(b, x, "attn_qkv", n_q, n_k, n_all);
    value v = linear_part(b, x, "attn_qkv", n_q + n_k, size_of(b, DIM_V), n_all);
    return (qkv){q, k, v};
}

static qkv separate_qkv(const builder *b, value x) {
    value q = linear(b, x, "attn_q");
    value k = linear(b, x, "attn_k");
    value v = linear(b, x, "attn_v");
    return (qkv){q, k, v};
}

value infer_models_rotary_attention(const builder *b, value x) {
    qkv heads = has(b, "attn_qkv") ? infer_models_fused_qkv(b, x) : separate_qkv(b, x);
    if (has(b, "attn_q_norm")) {
        heads.q = rms_norm(b, heads.q, "attn_q_norm");
        heads.k = rms_norm(b, heads.k, "attn_k_norm");
    }
    heads.q = rope(b, heads.q);
    heads.k = rope(b, heads.k);
    return linear(b, attend(b, heads.q, heads.k, heads.v), "attn_output");
}

value infer_models_mlp(const builder *b, value x, activation function) {
    return linear(b, activate(b, linear(b, x, "ffn_up"), function), "ffn_down");
}

value infer_models_gated_mlp(const builder *b, value x, activation function) {
    value gate = linear(b, x, "ffn_gate");
    value up = linear(b, x, "ffn_up");
    return linear(b, mul(b, activate(b, gate, function), up), "ffn_down");
}

value infer_models_experts(const builder *b, value x, activation function) {
    const experts_spec experts = {
        .gate = {tensor(b, "ffn_gate_exps").weight, .function = function},
        .up = {tensor(b, "ffn_up_exps").weight},
        .down = {tensor(b, "ffn_down_exps").weight},
        .routing = {b->hp->n_experts_used, b->hp->renormalizes_experts},
    };
    return infer_op_experts(b->g, x, linear(b, x, "ffn_gate_inp"), &experts);
}

value infer_models_embed_tokens(const builder *b) {
    return infer_op_embed(b->g, tensor(b, "token_embd").weight, BY_TOKEN);
}

value infer_models_unembed(const builder *b, value x) {
    weight matrix = tensor(b, has(b, "output") ? "output" : "token_embd").weight;
    return infer_op_linear(b->g, x, matrix, infer_models_parameter(&b->model, "output").bias);
}

value infer_models_rms_norm_logits(const builder *b, value x) {
    return infer_models_unembed(b, rms_norm(b, x, "output_norm"));
}

value infer_models_layer_norm_logits(const builder *b, value x) {
    return infer_models_unembed(b, layer_norm(b, x, "output_norm"));
}
