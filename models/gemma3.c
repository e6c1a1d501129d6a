/* Gemma 3: most layers see a sliding window, and each block has a norm before it and after it. */
#include "models/blocks.h"

static const key_decl keys[] = {
    {"attention.sliding_window", KEY_COUNT, FIELD(window), 0, "sliding_window"},
    {"attention.sliding_window_pattern", KEY_PERIOD, FIELD(is_windowed), 6,
     "layer_types=sliding_attention|sliding_window_pattern"},
    {"attention.query_pre_attn_scalar", KEY_POSITIVE, FIELD(query_divisor), 0, "query_pre_attn_scalar"},
    {"rope.freq_base_swa", KEY_POSITIVE, FIELD(window_rope_base), 10000, "rope_local_base_freq"},
    {"final_logit_softcapping", KEY_REAL, FIELD(logit_cap), 0, "final_logit_softcapping"},
    {0},
};

static const tensor_decl tensors[] = {
    {"token_embd", {DIM_MODEL, DIM_VOCAB}, ROLE_TOKEN_EMBEDDING, 0, "embed_tokens"},
    {"output_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "norm", ADD_ONE},
    {"output", {DIM_MODEL, DIM_VOCAB}, ROLE_OUTPUT, OPTIONAL, "lm_head"},
    {0},
};

static const tensor_decl attention_tensors[] = {
    {"attn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "input_layernorm", ADD_ONE},
    {"attn_q", {DIM_MODEL, DIM_Q}, ROLE_MATRIX, 0, "self_attn.q_proj"},
    {"attn_k", {DIM_MODEL, DIM_K}, ROLE_ATTENTION_KEY, 0, "self_attn.k_proj"},
    {"attn_v", {DIM_MODEL, DIM_V}, ROLE_ATTENTION_VALUE, 0, "self_attn.v_proj"},
    {"attn_q_norm", {DIM_HEAD}, ROLE_FLOAT, 0, "self_attn.q_norm", ADD_ONE},
    {"attn_k_norm", {DIM_HEAD}, ROLE_FLOAT, 0, "self_attn.k_norm", ADD_ONE},
    {"attn_output", {DIM_ATTENDED, DIM_MODEL}, ROLE_ATTENTION_OUTPUT, 0, "self_attn.o_proj"},
    {"post_attention_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "post_attention_layernorm", ADD_ONE},
    {0},
};

static const tensor_decl mlp_tensors[] = {
    {"ffn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "pre_feedforward_layernorm", ADD_ONE},
    {"ffn_gate", {DIM_MODEL, DIM_FFN}, ROLE_MATRIX, 0, "mlp.gate_proj"},
    {"ffn_up", {DIM_MODEL, DIM_FFN}, ROLE_MATRIX, 0, "mlp.up_proj"},
    {"ffn_down", {DIM_FFN, DIM_MODEL}, ROLE_FFN_DOWN, 0, "mlp.down_proj"},
    {"post_ffw_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "post_feedforward_layernorm", ADD_ONE},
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

static void shape_layer(hparams *hp) {
    /* llama.cpp's files do not state the divisor. It is the head size except in the 27B model. */
    enum {
        LAYERS_OF_27B = 62
    };
    if (hp->query_divisor == 0 && hp->n_layers == LAYERS_OF_27B && hp->n_heads)
        hp->query_divisor = (float)hp->width / (float)hp->n_heads;

    if (hp->window && hp->is_windowed) {
        hp->cache = CACHE_WINDOW;
        hp->rope.base = hp->window_rope_base;
        hp->rope.scaling = ROPE_SCALING_NONE;
        hp->rope.magnitude = 1;
    }
}

static value embed(const builder *b) {
    return scale(b, infer_models_embed_tokens(b), sqrtf((float)b->hp->width));
}

static value attention(const builder *b, value x) {
    value h = infer_models_rotary_attention(b, rms_norm(b, x, "attn_norm"));
    return rms_norm(b, h, "post_attention_norm");
}

static value mlp(const builder *b, value x) {
    value h = infer_models_gated_mlp(b, rms_norm(b, x, "ffn_norm"), ACTIVATION_GELU);
    return rms_norm(b, h, "post_ffw_norm");
}

static value logits(const builder *b, value x) {
    float cap = b->hp->logit_cap;
    x = infer_models_rms_norm_logits(b, x);
    return cap > 0 ? scale(b, activate(b, scale(b, x, 1 / cap), ACTIVATION_TANH), cap) : x;
}

const architecture infer_models_gemma3 = {
    .name = "gemma3",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys, keys},
    .tensors = tensors,
    .pairing = ROPE_HALVES,
    .checkpoint = {"gemma3_text|gemma3", "layers", "rotary_emb.", config_rules},
    .shape_layer = shape_layer,
    .embed = embed,
    .sublayers = {{attention_tensors, attention}, {mlp_tensors, mlp}},
    .logits = logits,
};
