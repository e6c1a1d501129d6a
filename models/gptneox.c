/* GPT-NeoX and Pythia: GPT-2's blocks with RoPE on part of each head, usually side by side. */
#include "models/blocks.h"

static const key_decl keys[] = {
    {"use_parallel_residual", KEY_FLAG, FIELD(has_parallel_residual), REQUIRED, "use_parallel_residual"},
    {"hidden_activation", KEY_ACTIVATION, FIELD(activation), ACTIVATION_GELU, "hidden_act"},
    {0},
};

static const tensor_decl tensors[] = {
    {"token_embd", {DIM_MODEL, DIM_VOCAB}, ROLE_TOKEN_EMBEDDING, 0, "embed_in"},
    {"output_norm", {DIM_MODEL}, ROLE_FLOAT, BIAS, "final_layer_norm"},
    {"output", {DIM_MODEL, DIM_VOCAB}, ROLE_OUTPUT, 0, "embed_out|lm_head"},
    {0},
};

static const tensor_decl attention_tensors[] = {
    {"attn_norm", {DIM_MODEL}, ROLE_FLOAT, BIAS, "input_layernorm"},
    {"attn_qkv", {DIM_MODEL, DIM_QKV}, ROLE_ATTENTION_VALUE, BIAS, "attention.query_key_value", GROUP_QKV},
    {"attn_output", {DIM_ATTENDED, DIM_MODEL}, ROLE_ATTENTION_OUTPUT, BIAS, "attention.dense"},
    {0},
};

static const tensor_decl mlp_tensors[] = {
    {"ffn_norm", {DIM_MODEL}, ROLE_FLOAT, BIAS, "post_attention_layernorm"},
    {"ffn_up", {DIM_MODEL, DIM_FFN}, ROLE_MATRIX, BIAS, "mlp.dense_h_to_4h"},
    {"ffn_down", {DIM_FFN, DIM_MODEL}, ROLE_FFN_DOWN, BIAS, "mlp.dense_4h_to_h"},
    {0},
};

static const config_rule config_rules[] = {
    {"hidden_act", DEFAULTS_TO, "gelu"},
    {"rotary_pct", DEFAULTS_TO, "0.25"},
    {"use_parallel_residual", DEFAULTS_TO, "true"},
    {0},
};

static value attention(const builder *b, value x) {
    return infer_models_rotary_attention(b, layer_norm(b, x, "attn_norm"));
}

static value mlp(const builder *b, value x) {
    return infer_models_mlp(b, layer_norm(b, x, "ffn_norm"), b->hp->activation);
}

const architecture infer_models_gptneox = {
    .name = "gptneox",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_layer_norm_keys, keys},
    .tensors = {tensors},
    .pairing = ROPE_HALVES,
    .checkpoint = {"gpt_neox", "layers", "rotary_emb.|.attention.bias|.attention.masked_bias", config_rules},
    .embed = infer_models_embed_tokens,
    .sublayers[SUBLAYER_ATTENTION] = {attention, .tensors = {attention_tensors}},
    .sublayers[SUBLAYER_MLP] = {mlp, .tensors = {mlp_tensors}},
    .last_norm = infer_models_last_layer_norm,
};
