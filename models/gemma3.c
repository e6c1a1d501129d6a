/* Gemma 3: Gemma 2's layer with a norm on each query and key head, and a window in five layers of six. */
#include "models/families.h"

enum {
    LAYERS_OF_27B = 62
};

static const key_decl keys[] = {
    {"attention.sliding_window_pattern", KEY_PERIOD, FIELD(is_windowed), 6,
     "layer_types=sliding_attention|sliding_window_pattern"},
    {"rope.freq_base_swa", KEY_POSITIVE, FIELD(in_window.rope_base), 10000, "rope_local_base_freq",
     "rope.local.freq_base"},
    {0},
};

/* The multimodal checkpoints list only what differs from these defaults. */
static const config_rule config_rules[] = {
    {"hidden_activation", MUST_BE, "gelu_pytorch_tanh"},
    {"attn_logit_softcapping", MUST_BE, "null"},
    {"partial_rotary_factor", MUST_BE, "1"},
    {"use_bidirectional_attention", MUST_BE, "false"},
    {"head_dim", DEFAULTS_TO, "256"},
    {"max_position_embeddings", DEFAULTS_TO, "131072"},
    {"num_attention_heads", DEFAULTS_TO, "8"},
    {"num_key_value_heads", DEFAULTS_TO, "4"},
    {"query_pre_attn_scalar", DEFAULTS_TO, "256"},
    {"rms_norm_eps", DEFAULTS_TO, "1e-6"},
    {"rope_theta", DEFAULTS_TO, "1e6"},
    {"sliding_window", DEFAULTS_TO, "4096"},
    {"tie_word_embeddings", DEFAULTS_TO, "true"},
    {0},
};

void infer_models_shape_gemma3_window(hparams *hp) {
    infer_models_shape_window(hp);
    if (hp->cache != CACHE_WINDOW)
        return;
    const window_hparams *own = &hp->in_window;
    if (own->key_size)
        hp->key_size = hp->rope.width = own->key_size;
    if (own->value_size)
        hp->value_size = own->value_size;
    hp->rope = (rope_hparams){own->rope_width ? own->rope_width : hp->rope.width, own->rope_base,
                              ROPE_SCALING_NONE, .magnitude = 1, .ignores_divisors = true};
}

static void shape_layer(hparams *hp) {
    infer_models_settle_gemma_divisor(hp, LAYERS_OF_27B);
    infer_models_shape_gemma3_window(hp);
}

const architecture infer_models_gemma3 = {
    .name = "gemma3",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys,
             infer_models_gemma_keys, keys},
    .tensors = {infer_models_decoder_tensors},
    .pairing = ROPE_HALVES,
    .checkpoint = {"gemma3_text|gemma3", "layers", "rotary_emb.", config_rules, .gains_lack_one = true},
    .shape_layer = shape_layer,
    .embed = infer_models_gemma_embed,
    .sublayers[SUBLAYER_ATTENTION] = {infer_models_gemma_attention,
                                      .tensors = {infer_models_gemma_attention_norm_tensors,
                                                  infer_models_attention_tensors,
                                                  infer_models_head_norm_tensors}},
    .sublayers[SUBLAYER_MLP] = {infer_models_gemma_mlp, .tensors = {infer_models_gemma_mlp_norm_tensors,
                                                                    infer_models_gated_mlp_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
