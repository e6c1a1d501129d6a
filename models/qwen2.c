/* Qwen2 and Qwen2.5: Llama's layer, with biases on queries, keys and values. */
#include "models/blocks.h"

static const tensor_decl tensors[] = {
    {"token_embd", {DIM_MODEL, DIM_VOCAB}, ROLE_TOKEN_EMBEDDING, 0, "embed_tokens"},
    {"output_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "norm"},
    {"output", {DIM_MODEL, DIM_VOCAB}, ROLE_OUTPUT, OPTIONAL | ANY_BIAS, "lm_head"},
    {0},
};

static const tensor_decl attention_tensors[] = {
    {"attn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "input_layernorm"},
    {"attn_q", {DIM_MODEL, DIM_Q}, ROLE_MATRIX, ANY_BIAS, "self_attn.q_proj"},
    {"attn_k", {DIM_MODEL, DIM_K}, ROLE_ATTENTION_KEY, ANY_BIAS, "self_attn.k_proj"},
    {"attn_v", {DIM_MODEL, DIM_V}, ROLE_ATTENTION_VALUE, ANY_BIAS, "self_attn.v_proj"},
    {"attn_output", {DIM_ATTENDED, DIM_MODEL}, ROLE_ATTENTION_OUTPUT, 0, "self_attn.o_proj"},
    {0},
};

static const tensor_decl mlp_tensors[] = {
    {"ffn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "post_attention_layernorm"},
    {"ffn_gate", {DIM_MODEL, DIM_FFN}, ROLE_MATRIX, 0, "mlp.gate_proj"},
    {"ffn_up", {DIM_MODEL, DIM_FFN}, ROLE_MATRIX, 0, "mlp.up_proj"},
    {"ffn_down", {DIM_FFN, DIM_MODEL}, ROLE_FFN_DOWN, 0, "mlp.down_proj"},
    {0},
};

static const config_rule config_rules[] = {
    {"hidden_act", MUST_BE, "silu|swish"},
    {"partial_rotary_factor", MUST_BE, "1"},
    {"use_sliding_window", MUST_BE, "false"},
    {0},
};

static value attention(const builder *b, value x) {
    return infer_models_rotary_attention(b, rms_norm(b, x, "attn_norm"));
}

static value mlp(const builder *b, value x) {
    return infer_models_gated_mlp(b, rms_norm(b, x, "ffn_norm"), ACTIVATION_SILU);
}

const architecture infer_models_qwen2 = {
    .name = "qwen2",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys},
    .tensors = tensors,
    .pairing = ROPE_HALVES,
    .checkpoint = {"qwen2", "layers", "rotary_emb.", config_rules},
    .embed = infer_models_embed_tokens,
    .sublayers = {{attention_tensors, attention}, {mlp_tensors, mlp}},
    .logits = infer_models_rms_norm_logits,
};
