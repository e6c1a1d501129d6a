/* Llama, Mistral, SmolLM and Mixtral: a pre-norm decoder with rotary attention and a gated MLP or experts. */
#include "models/blocks.h"

static const key_decl keys[] = {
    {"attention.sliding_window", KEY_COUNT, FIELD(window), 0, "sliding_window"},
    {"attention.sliding_window_pattern", KEY_PERIOD, FIELD(is_windowed), ALL_LAYERS,
     "layer_types=sliding_attention"},
    {0},
};

static const tensor_decl tensors[] = {
    {"token_embd", {DIM_MODEL, DIM_VOCAB}, ROLE_TOKEN_EMBEDDING, 0, "embed_tokens"},
    {"output_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "norm"},
    {"output", {DIM_MODEL, DIM_VOCAB}, ROLE_OUTPUT, OPTIONAL, "lm_head"},
    {"rope_freqs", {DIM_ROPE_PAIRS}, ROLE_FLOAT, OPTIONAL},
    {"rope_factors_long", {DIM_ROPE_PAIRS}, ROLE_FLOAT, OPTIONAL},
    {"rope_factors_short", {DIM_ROPE_PAIRS}, ROLE_FLOAT, OPTIONAL},
    {0},
};

static const tensor_decl attention_tensors[] = {
    {"attn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "input_layernorm"},
    {"attn_q", {DIM_MODEL, DIM_Q}, ROLE_MATRIX, ANY_BIAS, "self_attn.q_proj", PAIR_HALVES},
    {"attn_k", {DIM_MODEL, DIM_K}, ROLE_ATTENTION_KEY, ANY_BIAS, "self_attn.k_proj", PAIR_HALVES},
    {"attn_v", {DIM_MODEL, DIM_V}, ROLE_ATTENTION_VALUE, ANY_BIAS, "self_attn.v_proj"},
    {"attn_output", {DIM_ATTENDED, DIM_MODEL}, ROLE_ATTENTION_OUTPUT, ANY_BIAS, "self_attn.o_proj"},
    {0},
};

static const tensor_decl mlp_tensors[] = {
    {"ffn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "post_attention_layernorm"},
    {"ffn_gate", {DIM_MODEL, DIM_FFN}, ROLE_MATRIX, ANY_BIAS, "mlp.gate_proj"},
    {"ffn_up", {DIM_MODEL, DIM_FFN}, ROLE_MATRIX, ANY_BIAS, "mlp.up_proj"},
    {"ffn_down", {DIM_FFN, DIM_MODEL}, ROLE_FFN_DOWN, ANY_BIAS, "mlp.down_proj"},
    {"ffn_gate_inp", {DIM_MODEL, DIM_EXPERTS}, ROLE_FLOAT, 0, "block_sparse_moe.gate|mlp.gate"},
    /* clang-format off */
    {"ffn_gate_exps", {DIM_MODEL, DIM_EXPERT_FFN, DIM_EXPERTS}, ROLE_MATRIX, 0,
     "block_sparse_moe.experts.*.w1|mlp.experts.gate_up_proj", FIRST_IF_FUSED},
    {"ffn_up_exps", {DIM_MODEL, DIM_EXPERT_FFN, DIM_EXPERTS}, ROLE_MATRIX, 0,
     "block_sparse_moe.experts.*.w3|mlp.experts.gate_up_proj", SECOND_IF_FUSED},
    {"ffn_down_exps", {DIM_EXPERT_FFN, DIM_MODEL, DIM_EXPERTS}, ROLE_FFN_DOWN, 0,
     "block_sparse_moe.experts.*.w2|mlp.experts.down_proj"},
    /* clang-format on */
    {0},
};

static const config_rule config_rules[] = {
    {"hidden_act", MUST_BE, "silu|swish"},
    {"partial_rotary_factor", MUST_BE, "1"},
    {"rope_interleaved", MUST_BE, "false"},
    {"rope_theta", DEFAULTS_TO, "1e6", "mixtral"},
    {"sliding_window", DEFAULTS_TO, "4096", "mistral"},
    {"sliding_window", IS_IGNORED, NULL, "llama"},
    {"max_position_embeddings", DEFAULTS_TO, "2048", "llama"},
    {0},
};

static void shape_layer(hparams *hp) {
    if (hp->window && hp->is_windowed)
        hp->cache = CACHE_WINDOW;
    if (hp->n_experts) {
        hp->expert_width = hp->ffn_width;
        hp->ffn_width = 0;
    }
}

static value attention(const builder *b, value x) {
    return infer_models_rotary_attention(b, rms_norm(b, x, "attn_norm"));
}

static value mlp(const builder *b, value x) {
    value h = rms_norm(b, x, "ffn_norm");
    if (b->hp->n_experts)
        return infer_models_experts(b, h, ACTIVATION_SILU);
    return infer_models_gated_mlp(b, h, ACTIVATION_SILU);
}

const architecture infer_models_llama = {
    .name = "llama",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys,
             infer_models_expert_keys, keys},
    .tensors = tensors,
    .pairing = ROPE_ADJACENT,
    .checkpoint = {"llama|mistral|mixtral", "layers", "rotary_emb.", config_rules},
    .shape_layer = shape_layer,
    .embed = infer_models_embed_tokens,
    .sublayers = {{attention_tensors, attention}, {mlp_tensors, mlp}},
    .logits = infer_models_rms_norm_logits,
};
