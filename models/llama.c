/* Llama, Mistral, SmolLM and Mixtral: a pre-norm decoder with rotary attention and a gated MLP or experts. */
#include "models/families.h"

const key_decl infer_models_llama_keys[] = {
    {"attention.sliding_window", KEY_COUNT, FIELD(window), 0, "sliding_window"},
    {"attention.sliding_window_pattern", KEY_PERIOD, FIELD(is_windowed), ALL_LAYERS,
     "layer_types=sliding_attention"},
    {0},
};

#define MISTRALS "mistral|ministral"

/* Multimodal checkpoints list only what differs from the defaults. */
static const config_rule config_rules[] = {
    {"hidden_act", MUST_BE, "silu|swish"},
    {"partial_rotary_factor", MUST_BE, "1"},
    {"rope_interleaved", MUST_BE, "false"},
    {"rope_theta", DEFAULTS_TO, "1e6", "mixtral"},
    {"sliding_window", DEFAULTS_TO, "4096", MISTRALS},
    {"sliding_window", IS_IGNORED, NULL, "llama"},
    {"max_position_embeddings", DEFAULTS_TO, "2048", "llama"},
    {"max_position_embeddings", DEFAULTS_TO, "131072"},
    {"intermediate_size", DEFAULTS_TO, "11008", "llama"},
    {"intermediate_size", DEFAULTS_TO, "14336"},
    {"rms_norm_eps", DEFAULTS_TO, "1e-6", "llama|" MISTRALS},
    {"num_key_value_heads", DEFAULTS_TO, "8", "mixtral|" MISTRALS},
    {"hidden_size", DEFAULTS_TO, "4096"},
    {"num_attention_heads", DEFAULTS_TO, "32"},
    {"num_hidden_layers", DEFAULTS_TO, "32"},
    {0},
};

void infer_models_shape_window(hparams *hp) {
    if (!hp->window || !hp->is_windowed)
        return;
    hp->cache = CACHE_WINDOW;
    if (hp->in_window.rope_base > 0)
        hp->rope.base = hp->in_window.rope_base;
}

void infer_models_shape_llama_layer(hparams *hp) {
    infer_models_shape_window(hp);
    if (hp->n_experts) {
        hp->expert_width = hp->ffn_width;
        hp->ffn_width = 0;
    }
}

const architecture infer_models_llama = {
    .name = "llama",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys,
             infer_models_expert_keys, infer_models_llama_keys},
    .tensors = {infer_models_decoder_tensors, infer_models_rope_tensors},
    .biases = QKV_BIAS | ATTENTION_OUTPUT_BIAS | MLP_BIAS,
    .pairing = ROPE_ADJACENT,
    .checkpoint = {"llama|" MISTRALS "|mixtral", "layers", "rotary_emb.", config_rules},
    .shape_layer = infer_models_shape_llama_layer,
    .embed = infer_models_embed_tokens,
    .sublayers[SUBLAYER_ATTENTION] = {infer_models_attention_sublayer,
                                      .tensors = {infer_models_attention_norm_tensors,
                                                  infer_models_attention_tensors}},
    .sublayers[SUBLAYER_MLP] = {infer_models_mlp_sublayer,
                                .tensors = {infer_models_mlp_norm_tensors, infer_models_gated_mlp_tensors,
                                            infer_models_expert_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
