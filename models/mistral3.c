/* Ministral 3 and Devstral 2: Llama's layer, with attention that sharpens beyond the original context. */
#include "models/families.h"
#include "models/rope.h"

static const key_decl keys[] = {
    {"attention.temperature_scale", KEY_REAL, FIELD(score_growth), 0, "llama_4_scaling_beta",
     "rope.scaling_beta"},
    {"rope.scaling.yarn_log_multiplier", KEY_REAL, FIELD(rope.yarn_log_multiplier), 0, "mscale_all_dim",
     "rope.scaling.mscale_all_dim"},
    {0},
};

static const config_rule config_rules[] = {
    {"hidden_act", MUST_BE, "silu|swish"},
    {"partial_rotary_factor", MUST_BE, "1"},
    {"head_dim", DEFAULTS_TO, "128"},
    {0},
};

static const char default_rope[] = "{\"rope_type\": \"yarn\", \"rope_theta\": 1e6, \"factor\": 16, "
                                   "\"original_max_position_embeddings\": 16384, "
                                   "\"mscale\": 1, \"mscale_all_dim\": 1, \"llama_4_scaling_beta\": 0.1}";

static void shape_layer(hparams *hp) {
    infer_models_shape_llama_layer(hp);
    hp->score_growth_period = hp->rope.original_context_length;
    /* A multiplier of 1 takes back all of YaRN's magnitude. */
    const double taken_back = hp->rope.yarn_log_multiplier * YARN_LOG_MULTIPLIER;
    hp->rope.magnitude /= (float)(1 + taken_back * infer_models_yarn_log(&hp->rope));
}

const architecture infer_models_mistral3 = {
    .name = "mistral3",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys,
             infer_models_expert_keys, infer_models_llama_keys, keys},
    .tensors = {infer_models_decoder_tensors, infer_models_rope_tensors},
    .biases = QKV_BIAS | ATTENTION_OUTPUT_BIAS | MLP_BIAS,
    .pairing = ROPE_ADJACENT,
    .checkpoint = {"ministral3", "layers", "rotary_emb.", config_rules, .default_rope = default_rope},
    .shape_layer = shape_layer,
    .embed = infer_models_embed_tokens,
    .sublayers[SUBLAYER_ATTENTION] = {infer_models_attention_sublayer,
                                      .tensors = {infer_models_attention_norm_tensors,
                                                  infer_models_attention_tensors}},
    .sublayers[SUBLAYER_MLP] = {infer_models_mlp_sublayer,
                                .tensors = {infer_models_mlp_norm_tensors, infer_models_gated_mlp_tensors,
                                            infer_models_expert_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
