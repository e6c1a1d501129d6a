/* GPT-2: learned positions, LayerNorm, an ungated MLP, and biases throughout. */
#include "models/blocks.h"

static const key_decl keys[] = {
    {"hidden_activation", KEY_ACTIVATION, FIELD(activation), ACTIVATION_GELU, "activation_function"},
    {0},
};

static const tensor_decl tensors[] = {
    {"token_embd", {DIM_MODEL, DIM_VOCAB}, ROLE_TOKEN_EMBEDDING, 0, "wte"},
    {"position_embd", {DIM_MODEL, DIM_CONTEXT}, ROLE_FLOAT, 0, "wpe"},
    {"output_norm", {DIM_MODEL}, ROLE_FLOAT, BIAS, "ln_f"},
    {"output", {DIM_MODEL, DIM_VOCAB}, ROLE_OUTPUT, OPTIONAL, "lm_head"},
    {0},
};

static const tensor_decl attention_tensors[] = {
    {"attn_norm", {DIM_MODEL}, ROLE_FLOAT, BIAS, "ln_1"},
    {"attn_qkv", {DIM_MODEL, DIM_QKV}, ROLE_ATTENTION_VALUE, BIAS, "attn.c_attn", TRANSPOSE},
    {"attn_output", {DIM_ATTENDED, DIM_MODEL}, ROLE_ATTENTION_OUTPUT, BIAS, "attn.c_proj", TRANSPOSE},
    {0},
};

static const tensor_decl mlp_tensors[] = {
    {"ffn_norm", {DIM_MODEL}, ROLE_FLOAT, BIAS, "ln_2"},
    {"ffn_up", {DIM_MODEL, DIM_FFN}, ROLE_MATRIX, BIAS, "mlp.c_fc", TRANSPOSE},
    {"ffn_down", {DIM_FFN, DIM_MODEL}, ROLE_FFN_DOWN, BIAS, "mlp.c_proj", TRANSPOSE},
    {0},
};

static const config_rule config_rules[] = {
    {"scale_attn_weights", MUST_BE, "true"},
    {"scale_attn_by_inverse_layer_idx", MUST_BE, "false"},
    {"tie_word_embeddings", DEFAULTS_TO, "true"},
    {0},
};

static value embed(const builder *b) {
    value tokens = infer_models_embed_tokens(b);
    return add(b, tokens, infer_op_embed(b->g, tensor(b, "position_embd").weight, BY_POSITION));
}

static value attention(const builder *b, value x) {
    qkv heads = infer_models_project_heads(b, layer_norm(b, x, "attn_norm"));
    return linear(b, infer_models_attend(b, heads), "attn_output");
}

static value mlp(const builder *b, value x) {
    return infer_models_mlp(b, layer_norm(b, x, "ffn_norm"), b->hp->activation);
}

const architecture infer_models_gpt2 = {
    .name = "gpt2",
    .keys = {infer_models_common_keys, infer_models_layer_norm_keys, keys},
    .tensors = {tensors},
    .checkpoint = {"gpt2", "h", ".attn.bias|.attn.masked_bias", config_rules},
    .embed = embed,
    .sublayers[SUBLAYER_ATTENTION] = {attention, .tensors = {attention_tensors}},
    .sublayers[SUBLAYER_MLP] = {mlp, .tensors = {mlp_tensors}},
    .last_norm = infer_models_last_layer_norm,
};
