/* SmolLM3: Llama's layer, but every fourth has no RoPE. */
#include "models/blocks.h"

static const key_decl keys[] = {
    /* Despite its name, the checkpoint's list has a 1 for each layer that turns. */
    {"attention.rope_pattern", KEY_PERIOD, FIELD(has_rope), 4, "no_rope_layers|no_rope_layer_interval"},
    {0},
};

static const config_rule config_rules[] = {
    {"hidden_act", MUST_BE, "silu|swish"},        {"partial_rotary_factor", MUST_BE, "1"},
    {"use_sliding_window", MUST_BE, "false"},     {"rope_theta", DEFAULTS_TO, "2e6"},
    {"tie_word_embeddings", DEFAULTS_TO, "true"}, {0},
};

static void shape_layer(hparams *hp) {
    if (!hp->has_rope)
        hp->rope.width = 0;
}

const architecture infer_models_smollm3 = {
    .name = "smollm3",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys, keys},
    .tensors = {infer_models_decoder_tensors},
    .biases = QKV_BIAS | ATTENTION_OUTPUT_BIAS | MLP_BIAS,
    .pairing = ROPE_ADJACENT,
    .checkpoint = {"smollm3", "layers", "rotary_emb.", config_rules},
    .shape_layer = shape_layer,
    .embed = infer_models_embed_tokens,
    .sublayers[SUBLAYER_ATTENTION] = {infer_models_attention_sublayer,
                                      .tensors = {infer_models_attention_norm_tensors,
                                                  infer_models_attention_tensors}},
    .sublayers[SUBLAYER_MLP] = {infer_models_mlp_sublayer,
                                .tensors = {infer_models_mlp_norm_tensors, infer_models_gated_mlp_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
