/* Qwen3, with its embedders and rerankers: Llama's layer, with a norm on each query and key head. */
#include "models/blocks.h"

static const tensor_decl tensors[] = {
    {"cls.output", {DIM_MODEL, DIM_CLASSES}, ROLE_FLOAT, OPTIONAL | CLASSIFIER, "score"},
    {0},
};

static const config_rule config_rules[] = {
    {"hidden_act", MUST_BE, "silu|swish"},
    {"partial_rotary_factor", MUST_BE, "1"},
    {"use_sliding_window", MUST_BE, "false"},
    {"head_dim", DEFAULTS_TO, "128"},
    {0},
};

const architecture infer_models_qwen3 = {
    .name = "qwen3",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys,
             infer_models_classifier_keys},
    .tensors = {infer_models_decoder_tensors, tensors},
    .biases = QKV_BIAS | ATTENTION_OUTPUT_BIAS,
    .pairing = ROPE_HALVES,
    .checkpoint = {"qwen3", "layers", "rotary_emb.", config_rules},
    .embed = infer_models_embed_tokens,
    .sublayers[SUBLAYER_ATTENTION] = {infer_models_attention_sublayer,
                                      .tensors = {infer_models_attention_norm_tensors,
                                                  infer_models_attention_tensors,
                                                  infer_models_head_norm_tensors}},
    .sublayers[SUBLAYER_MLP] = {infer_models_mlp_sublayer,
                                .tensors = {infer_models_mlp_norm_tensors, infer_models_gated_mlp_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
