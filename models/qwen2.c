/* Qwen2 and Qwen2.5: Llama's layer, with biases on queries, keys and values. */
#include "models/blocks.h"

static const config_rule config_rules[] = {
    {"hidden_act", MUST_BE, "silu|swish"},    {"partial_rotary_factor", MUST_BE, "1"},
    {"use_sliding_window", MUST_BE, "false"}, {"max_position_embeddings", DEFAULTS_TO, "32768"},
    {"rms_norm_eps", DEFAULTS_TO, "1e-6"},    {0},
};

const architecture infer_models_qwen2 = {
    .name = "qwen2",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys},
    .tensors = {infer_models_decoder_tensors},
    .biases = QKV_BIAS | OUTPUT_BIAS,
    .pairing = ROPE_HALVES,
    .checkpoint = {"qwen2", "layers", "rotary_emb.", config_rules},
    .embed = infer_models_embed_tokens,
    .sublayers[SUBLAYER_ATTENTION] = {infer_models_attention_sublayer,
                                      .tensors = {infer_models_attention_norm_tensors,
                                                  infer_models_attention_tensors}},
    .sublayers[SUBLAYER_MLP] = {infer_models_mlp_sublayer,
                                .tensors = {infer_models_mlp_norm_tensors, infer_models_gated_mlp_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
