/* Phi-3, Phi-3.5 and Phi-4: Llama's layer with fused matrices, and longrope. */
#include "models/blocks.h"

static const key_decl keys[] = {
    {"attention.sliding_window", KEY_COUNT, FIELD(window), 0, "sliding_window"},
    {0},
};

static const tensor_decl tensors[] = {
    {"token_embd", {DIM_MODEL, DIM_VOCAB}, ROLE_TOKEN_EMBEDDING, 0, "embed_tokens"},
    {"output_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "norm"},
    {"output", {DIM_MODEL, DIM_VOCAB}, ROLE_OUTPUT, OPTIONAL, "lm_head"},
    {"rope_factors_long", {DIM_ROPE_PAIRS}, ROLE_FLOAT, OPTIONAL},
    {"rope_factors_short", {DIM_ROPE_PAIRS}, ROLE_FLOAT, OPTIONAL},
    {0},
};

static const tensor_decl attention_tensors[] = {
    {"attn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "input_layernorm"},
    {"attn_qkv", {DIM_MODEL, DIM_QKV}, ROLE_ATTENTION_VALUE, 0, "self_attn.qkv_proj"},
    {"attn_output", {DIM_ATTENDED, DIM_MODEL}, ROLE_ATTENTION_OUTPUT, 0, "self_attn.o_proj"},
    {0},
};

static const tensor_decl mlp_tensors[] = {
    {"ffn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "post_attention_layernorm"},
    {"ffn_up", {DIM_MODEL, DIM_GATE_UP}, ROLE_MATRIX, 0, "mlp.gate_up_proj"},
    {"ffn_down", {DIM_FFN, DIM_MODEL}, ROLE_FFN_DOWN, 0, "mlp.down_proj"},
    {0},
};

static const config_rule config_rules[] = {
    {"hidden_act", MUST_BE, "silu|swish"},
    {0},
};

static void shape_layer(hparams *hp) {
    if (hp->window)
        hp->cache = CACHE_WINDOW;
}

static value mlp(const builder *b, value x) {
    int32_t width = b->hp->ffn_width;
    value h = rms_norm(b, x, "ffn_norm");
    value gate = linear_part(b, h, "ffn_up", 0, width, 2 * width);
    value up = linear_part(b, h, "ffn_up", width, width, 2 * width);
    return linear(b, mul(b, activate(b, gate, ACTIVATION_SILU), up), "ffn_down");
}

const architecture infer_models_phi3 = {
    .name = "phi3",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys, keys},
    .tensors = {tensors},
    .pairing = ROPE_HALVES,
    .checkpoint = {"phi3", "layers", "rotary_emb.", config_rules},
    .shape_layer = shape_layer,
    .embed = infer_models_embed_tokens,
    .sublayers[SUBLAYER_ATTENTION] = {infer_models_attention_sublayer, .tensors = {attention_tensors}},
    .sublayers[SUBLAYER_MLP] = {mlp, .tensors = {mlp_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
