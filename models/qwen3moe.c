/* Qwen3 with routed experts in every layer, and no shared one. */
#include "models/families.h"

static const config_rule config_rules[] = {
    {"hidden_act", MUST_BE, "silu|swish"},
    {"partial_rotary_factor", MUST_BE, "1"},
    {"use_sliding_window", MUST_BE, "false"},
    {"decoder_sparse_step", MUST_BE, "1"},
    {"mlp_only_layers", MUST_BE, "[]"},
    {"norm_topk_prob", DEFAULTS_TO, "false"},
    {0},
};

const architecture infer_models_qwen3moe = {
    .name = "qwen3moe",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys,
             infer_models_expert_keys},
    .tensors = {infer_models_decoder_tensors},
    .biases = QKV_BIAS | ATTENTION_OUTPUT_BIAS,
    .pairing = ROPE_HALVES,
    .checkpoint = {"qwen3_moe", "layers", "rotary_emb.", config_rules},
    .shape_layer = infer_models_shape_routed_experts,
    .embed = infer_models_embed_tokens,
    .sublayers[SUBLAYER_ATTENTION] = {infer_models_attention_sublayer,
                                      .tensors = {infer_models_attention_norm_tensors,
                                                  infer_models_attention_tensors,
                                                  infer_models_head_norm_tensors}},
    .sublayers[SUBLAYER_MLP] = {infer_models_mlp_sublayer,
                                .tensors = {infer_models_mlp_norm_tensors, infer_models_expert_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
