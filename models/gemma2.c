/* Gemma 2: every other layer sees a sliding window, each block has a norm before it and after it, and both
 * attention scores and logits are capped. */
#include "models/families.h"

enum {
    LAYERS_OF_27B = 46
};

const key_decl infer_models_gemma_keys[] = {
    {"attention.sliding_window", KEY_COUNT, FIELD(window), 0, "sliding_window"},
    {"attention.query_pre_attn_scalar", KEY_POSITIVE, FIELD(query_divisor), 0, "query_pre_attn_scalar"},
    {"final_logit_softcapping", KEY_REAL, FIELD(logit_cap), 0, "final_logit_softcapping"},
    {0},
};

/* The first files lack these. */
static const key_decl keys[] = {
    {"attention.sliding_window", KEY_COUNT, FIELD(window), 4096, "sliding_window"},
    {"attention.sliding_window_pattern", KEY_PERIOD, FIELD(is_windowed), 2, "layer_types=sliding_attention"},
    {"rope.freq_base_swa", KEY_POSITIVE, FIELD(in_window.rope_base)},
    {"attn_logit_softcapping", KEY_REAL, FIELD(score_cap), 50, "attn_logit_softcapping"},
    {"final_logit_softcapping", KEY_REAL, FIELD(logit_cap), 30, "final_logit_softcapping"},
    {0},
};

const tensor_decl infer_models_gemma_attention_norm_tensors[] = {
    {"attn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "input_layernorm"},
    {"post_attention_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "post_attention_layernorm"},
    {0},
};

const tensor_decl infer_models_gemma_mlp_norm_tensors[] = {
    {"ffn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "pre_feedforward_layernorm"},
    {"post_ffw_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "post_feedforward_layernorm"},
    {0},
};

static const config_rule config_rules[] = {
    {"hidden_activation", MUST_BE, "gelu_pytorch_tanh"},
    {"partial_rotary_factor", MUST_BE, "1"},
    {"use_bidirectional_attention", MUST_BE, "false"},
    {"head_dim", DEFAULTS_TO, "256"},
    {"query_pre_attn_scalar", DEFAULTS_TO, "256"},
    {"tie_word_embeddings", DEFAULTS_TO, "true"},
    {0},
};

/* llama.cpp's files do not state the divisor. It is the head size except in a 27B model. */
void infer_models_settle_gemma_divisor(hparams *hp, int32_t layers_of_27b) {
    if (hp->query_divisor == 0 && hp->n_layers == layers_of_27b && hp->n_heads)
        hp->query_divisor = (float)hp->width / (float)hp->n_heads;
}

static void shape_layer(hparams *hp) {
    infer_models_settle_gemma_divisor(hp, LAYERS_OF_27B);
    infer_models_shape_window(hp);
}

value infer_models_gemma_embed(const builder *b) {
    return scale(b, infer_models_embed_tokens(b), sqrtf((float)b->hp->width));
}

value infer_models_gemma_attention(const builder *b, value x) {
    return rms_norm(b, infer_models_attention_sublayer(b, x), "post_attention_norm");
}

value infer_models_gemma_mlp(const builder *b, value x) {
    value h = infer_models_gated_mlp(b, rms_norm(b, x, "ffn_norm"), ACTIVATION_GELU);
    return rms_norm(b, h, "post_ffw_norm");
}

const architecture infer_models_gemma2 = {
    .name = "gemma2",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys,
             infer_models_gemma_keys, keys},
    .tensors = {infer_models_decoder_tensors},
    .pairing = ROPE_HALVES,
    .checkpoint = {"gemma2", "layers", "rotary_emb.", config_rules, .gains_lack_one = true},
    .shape_layer = shape_layer,
    .embed = infer_models_gemma_embed,
    .sublayers[SUBLAYER_ATTENTION] = {infer_models_gemma_attention,
                                      .tensors = {infer_models_gemma_attention_norm_tensors,
                                                  infer_models_attention_tensors}},
    .sublayers[SUBLAYER_MLP] = {infer_models_gemma_mlp, .tensors = {infer_models_gemma_mlp_norm_tensors,
                                                                    infer_models_gated_mlp_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
