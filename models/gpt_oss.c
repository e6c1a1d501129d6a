/* gpt-oss: every other layer sees a short window, each head has a sink, and the experts have biases and a
 * clamped gate. */
#include "models/families.h"

static const key_decl keys[] = {
    {"attention.sliding_window", KEY_COUNT, FIELD(window), REQUIRED, "sliding_window"},
    {"attention.sliding_window_pattern", KEY_PERIOD, FIELD(is_windowed), 2, "layer_types=sliding_attention"},
    {"expert_feed_forward_length", KEY_COUNT, FIELD(expert_width), REQUIRED, "intermediate_size"},
    {"rope.freq_base_swa", KEY_POSITIVE, FIELD(in_window.rope_base)},
    {"rope.scaling.yarn_truncate", KEY_FLAG, FIELD(rope.yarn_truncates), CLEARED},
    {0},
};

static const tensor_decl tensors[] = {
    {"token_embd", {DIM_MODEL, DIM_VOCAB}, ROLE_TOKEN_EMBEDDING, 0, "embed_tokens"},
    {"output_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "norm"},
    {"output", {DIM_MODEL, DIM_VOCAB}, ROLE_OUTPUT, 0, "lm_head"},
    {0},
};

static const tensor_decl attention_tensors[] = {
    {"attn_sinks", {DIM_HEADS}, ROLE_FLOAT, 0, "self_attn.sinks"},
    {0},
};

/* clang-format off */
static const tensor_decl mlp_tensors[] = {
    {"post_attention_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "post_attention_layernorm"},
    {"ffn_gate_inp", {DIM_MODEL, DIM_EXPERTS}, ROLE_FLOAT, BIAS, "mlp.router"},
    {"ffn_gate_exps", {DIM_MODEL, DIM_EXPERT_FFN, DIM_EXPERTS}, ROLE_MATRIX, BIAS,
     "mlp.experts.gate_up_proj", TRANSPOSE | FIRST_IF_FUSED | ALTERNATING},
    {"ffn_up_exps", {DIM_MODEL, DIM_EXPERT_FFN, DIM_EXPERTS}, ROLE_MATRIX, BIAS,
     "mlp.experts.gate_up_proj", TRANSPOSE | SECOND_IF_FUSED | ALTERNATING},
    {"ffn_down_exps", {DIM_EXPERT_FFN, DIM_MODEL, DIM_EXPERTS}, ROLE_FFN_DOWN, BIAS,
     "mlp.experts.down_proj", TRANSPOSE},
    {0},
};
/* clang-format on */

static const config_rule config_rules[] = {
    {"partial_rotary_factor", MUST_BE, "1"}, {"swiglu_alpha", MUST_BE, "1.702"},
    {"swiglu_limit", MUST_BE, "7"},          {"head_dim", DEFAULTS_TO, "64"},
    {"rope_theta", DEFAULTS_TO, "150000"},   {"sliding_window", DEFAULTS_TO, "128"},
    {"truncate", DEFAULTS_TO, "true"},       {0},
};

static const char default_rope[] = "{\"rope_type\": \"yarn\", \"factor\": 32, "
                                   "\"original_max_position_embeddings\": 4096, \"truncate\": false}";

static value mlp(const builder *b, value x) {
    experts_spec bank = infer_models_expert_bank(b, ACTIVATION_CAPPED_SWISH);
    bank.up.function = ACTIVATION_CLAMPED_PLUS_ONE;
    value h = rms_norm(b, x, "post_attention_norm");
    return infer_op_experts(b->g, h, linear(b, h, "ffn_gate_inp"), &bank);
}

const architecture infer_models_gpt_oss = {
    .name = "gpt-oss",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys,
             infer_models_expert_keys, keys},
    .tensors = {tensors},
    .biases = QKV_BIAS | ATTENTION_OUTPUT_BIAS,
    .pairing = ROPE_HALVES,
    .checkpoint = {"gpt_oss", "layers", "rotary_emb.", config_rules, .default_rope = default_rope},
    .shape_layer = infer_models_shape_window,
    .embed = infer_models_embed_tokens,
    .sublayers[SUBLAYER_ATTENTION] = {infer_models_attention_sublayer,
                                      .tensors = {infer_models_attention_norm_tensors,
                                                  infer_models_attention_tensors, attention_tensors}},
    .sublayers[SUBLAYER_MLP] = {mlp, .tensors = {mlp_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
