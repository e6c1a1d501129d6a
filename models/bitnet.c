/* BitNet b1.58: Llama's layer with ternary matrices, and one more norm before each block's last product. */
#include "models/blocks.h"

static const key_decl keys[] = {
    {"hidden_activation", KEY_ACTIVATION, FIELD(activation), ACTIVATION_SILU, "hidden_act"},
    {0},
};

static const key_decl microsoft_keys[] = {
    {"hidden_activation", KEY_ACTIVATION, FIELD(activation), ACTIVATION_RELU_SQUARED},
    {0},
};

static const tensor_decl attention_tensors[] = {
    {"attn_sub_norm", {DIM_ATTENDED}, ROLE_FLOAT, 0, "self_attn.attn_sub_norm|self_attn.inner_attn_ln"},
    {0},
};

static const tensor_decl mlp_tensors[] = {
    {"ffn_sub_norm", {DIM_FFN}, ROLE_FLOAT, 0, "mlp.ffn_sub_norm|mlp.ffn_layernorm"},
    {0},
};

/* The first checkpoints are of the class BitnetForCausalLM. They hold the floats that training rounded. */
static const config_rule config_rules[] = {
    {"partial_rotary_factor", MUST_BE, "1"},
    {"hidden_act", DEFAULTS_TO, "relu2", "bitnet"},
    {"rope_theta", DEFAULTS_TO, "5e5", "bitnet"},
    {"quantization_config", DEFAULTS_TO, "{\"quant_method\": \"bitnet\", \"quantization_mode\": \"online\"}",
     "BitnetForCausalLM"},
    {0},
};

static value attention(const builder *b, value x) {
    value attended = infer_models_rotary_heads(b, rms_norm(b, x, "attn_norm"));
    return linear(b, rms_norm(b, attended, "attn_sub_norm"), "attn_output");
}

static value mlp(const builder *b, value x) {
    value neurons = infer_models_gated_neurons(b, rms_norm(b, x, "ffn_norm"), b->hp->activation);
    return linear(b, rms_norm(b, neurons, "ffn_sub_norm"), "ffn_down");
}

#define BITNET_LAYOUT                                                                                        \
    .tensors = {infer_models_decoder_tensors}, .pairing = ROPE_HALVES, .is_ternary = true,                   \
    .embed = infer_models_embed_tokens,                                                                      \
    .sublayers[SUBLAYER_ATTENTION] = {attention,                                                             \
                                      .tensors = {infer_models_attention_norm_tensors,                       \
                                                  infer_models_attention_tensors, attention_tensors}},       \
    .sublayers[SUBLAYER_MLP] = {mlp, .tensors = {infer_models_mlp_norm_tensors,                              \
                                                 infer_models_gated_mlp_tensors, mlp_tensors}},              \
    .last_norm = infer_models_last_rms_norm

const architecture infer_models_bitnet = {
    .name = "bitnet",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys, keys},
    .checkpoint = {"bitnet|BitnetForCausalLM", "layers", "rotary_emb.", config_rules},
    BITNET_LAYOUT,
};

/* Microsoft's own files of its 2B model have had two names, which imply its activation. */
const architecture infer_models_bitnet_b158 = {
    .name = "bitnet-b1.58",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys, microsoft_keys},
    BITNET_LAYOUT,
};

const architecture infer_models_bitnet_25 = {
    .name = "bitnet-25",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys, microsoft_keys},
    BITNET_LAYOUT,
};
