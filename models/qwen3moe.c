/* Qwen3 with routed experts in every layer, and no shared one. */
#include "models/blocks.h"

static const tensor_decl tensors[] = {
    {"token_embd", {DIM_MODEL, DIM_VOCAB}, ROLE_TOKEN_EMBEDDING, 0, "embed_tokens"},
    {"output_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "norm"},
    {"output", {DIM_MODEL, DIM_VOCAB}, ROLE_OUTPUT, OPTIONAL, "lm_head"},
    {0},
};

static const tensor_decl attention_tensors[] = {
    {"attn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "input_layernorm"},
    {"attn_q", {DIM_MODEL, DIM_Q}, ROLE_MATRIX, ANY_BIAS, "self_attn.q_proj"},
    {"attn_k", {DIM_MODEL, DIM_K}, ROLE_ATTENTION_KEY, ANY_BIAS, "self_attn.k_proj"},
    {"attn_v", {DIM_MODEL, DIM_V}, ROLE_ATTENTION_VALUE, ANY_BIAS, "self_attn.v_proj"},
    {"attn_q_norm", {DIM_HEAD}, ROLE_FLOAT, 0, "self_attn.q_norm"},
    {"attn_k_norm", {DIM_HEAD}, ROLE_FLOAT, 0, "self_attn.k_norm"},
    {"attn_output", {DIM_ATTENDED, DIM_MODEL}, ROLE_ATTENTION_OUTPUT, ANY_BIAS, "self_attn.o_proj"},
    {0},
};

static const tensor_decl mlp_tensors[] = {
    {"ffn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "post_attention_layernorm"},
    {"ffn_gate_inp", {DIM_MODEL, DIM_EXPERTS}, ROLE_FLOAT, 0, "mlp.gate"},
    /* clang-format off */
    {"ffn_gate_exps", {DIM_MODEL, DIM_EXPERT_FFN, DIM_EXPERTS}, ROLE_MATRIX, 0,
     "mlp.experts.*.gate_proj|mlp.experts.gate_up_proj", FIRST_IF_FUSED},
    {"ffn_up_exps", {DIM_MODEL, DIM_EXPERT_FFN, DIM_EXPERTS}, ROLE_MATRIX, 0,
     "mlp.experts.*.up_proj|mlp.experts.gate_up_proj", SECOND_IF_FUSED},
    {"ffn_down_exps", {DIM_EXPERT_FFN, DIM_MODEL, DIM_EXPERTS}, ROLE_FFN_DOWN, 0,
     "mlp.experts.*.down_proj|mlp.experts.down_proj"},
    /* clang-format on */
    {0},
};

static const config_rule config_rules[] = {
    {"hidden_act", MUST_BE, "silu|swish"},
    {"partial_rotary_factor", MUST_BE, "1"},
    {"use_sliding_window", MUST_BE, "false"},
    {"decoder_sparse_step", MUST_BE, "1"},
    {"mlp_only_layers", MUST_BE, "[]"},
    {"norm_topk_prob", DEFAULTS_TO, "false"},
    {0},
};

static void shape_layer(hparams *hp) {
    if (!hp->expert_width && hp->n_experts_used)
        hp->expert_width = hp->ffn_width / hp->n_experts_used;
    hp->ffn_width = 0;
}

static value attention(const builder *b, value x) {
    return infer_models_rotary_attention(b, rms_norm(b, x, "attn_norm"));
}

static value mlp(const builder *b, value x) {
    return infer_models_experts(b, rms_norm(b, x, "ffn_norm"), ACTIVATION_SILU);
}

const architecture infer_models_qwen3moe = {
    .name = "qwen3moe",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys,
             infer_models_expert_keys},
    .tensors = tensors,
    .pairing = ROPE_HALVES,
    .checkpoint = {"qwen3_moe", "layers", "rotary_emb.", config_rules},
    .shape_layer = shape_layer,
    .embed = infer_models_embed_tokens,
    .sublayers = {{attention_tensors, attention}, {mlp_tensors, mlp}},
    .logits = infer_models_rms_norm_logits,
};
