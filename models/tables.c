#include "models/tables.h"

/* ---- Keys ---- */

const key_decl infer_models_common_keys[] = {
    {"block_count", KEY_SIZE, FIELD(n_layers), REQUIRED, "num_hidden_layers|n_layer"},
    {"context_length", KEY_SIZE, FIELD(context_length), REQUIRED, "max_position_embeddings|n_positions"},
    {"embedding_length", KEY_SIZE, FIELD(width), REQUIRED, "hidden_size|n_embd"},
    {"feed_forward_length", KEY_COUNT, FIELD(ffn_width), 0, "intermediate_size|n_inner|4*n_embd"},
    {"attention.head_count", KEY_COUNT, FIELD(n_heads), REQUIRED, "num_attention_heads|n_head"},
    {"attention.head_count_kv", KEY_COUNT, FIELD(n_kv_heads), 0, "num_key_value_heads"},
    {"attention.key_length", KEY_SIZE, FIELD(key_size), 0, "head_dim"},
    {"attention.value_length", KEY_SIZE, FIELD(value_size), 0, "head_dim"},
    {"attention.causal", KEY_FLAG, FIELD(is_causal), true, "is_causal"},
    {"pooling_type", KEY_COUNT, FIELD(pooling)},
    {DROPPED_ATTENTION_KEY, KEY_FLAG, FIELD(is_dropped[SUBLAYER_ATTENTION])},
    {DROPPED_MLP_KEY, KEY_FLAG, FIELD(is_dropped[SUBLAYER_MLP])},
    {0},
};

const key_decl infer_models_rope_keys[] = {
    {"rope.dimension_count", KEY_SIZE, FIELD(rope.width)},
    {"rope.freq_base", KEY_POSITIVE, FIELD(rope.base), 10000, "rope_theta|rotary_emb_base",
     "rope.global.freq_base"},
    {"rope.scaling.type", KEY_ROPE_SCALING, FIELD(rope.scaling)},
    {"rope.scaling.factor", KEY_REAL, FIELD(rope.factor), .alias = "rope.scale_linear"},
    {"rope.scaling.attn_factor", KEY_POSITIVE, FIELD(rope.magnitude), 1},
    {"rope.scaling.original_context_length", KEY_COUNT, FIELD(rope.original_context_length), 0,
     "original_max_position_embeddings"},
    {"rope.scaling.yarn_beta_fast", KEY_POSITIVE, FIELD(rope.yarn_beta_fast), 32, "beta_fast",
     "rope.scaling.beta_fast"},
    {"rope.scaling.yarn_beta_slow", KEY_POSITIVE, FIELD(rope.yarn_beta_slow), 1, "beta_slow",
     "rope.scaling.beta_slow"},
    {"rope.scaling.yarn_truncate", KEY_FLAG, FIELD(rope.yarn_truncates), true, "truncate"},
    {0},
};

const key_decl infer_models_rms_norm_keys[] = {
    {"attention.layer_norm_rms_epsilon", KEY_REAL, FIELD(epsilon), REQUIRED, "rms_norm_eps"},
    {0},
};

const key_decl infer_models_layer_norm_keys[] = {
    {"attention.layer_norm_epsilon", KEY_REAL, FIELD(epsilon), REQUIRED, "layer_norm_eps|layer_norm_epsilon"},
    {0},
};

const key_decl infer_models_expert_keys[] = {
    {"expert_count", KEY_COUNT, FIELD(n_experts), 0, "num_local_experts|num_experts|n_routed_experts"},
    {"expert_used_count", KEY_COUNT, FIELD(n_experts_used), 0, "num_experts_per_tok|top_k_experts"},
    {"expert_feed_forward_length", KEY_COUNT, FIELD(expert_width), 0, "moe_intermediate_size"},
    {"expert_weights_norm", KEY_FLAG, FIELD(renormalizes_experts), true, "norm_topk_prob"},
    {0},
};

const key_decl infer_models_classifier_keys[] = {
    {"classifier.output_labels", KEY_LABELS, FIELD(n_classes), 1, "id2label"},
    {"classifier.pooling_type", KEY_COUNT, FIELD(classifier_pooling)},
    {"classifier.activation", KEY_ACTIVATION, FIELD(classifier_activation), ACTIVATION_TANH},
    {0},
};

/* ---- Outside the layers ---- */

const tensor_decl infer_models_decoder_tensors[] = {
    {"token_embd", {DIM_MODEL, DIM_VOCAB}, ROLE_TOKEN_EMBEDDING, 0, "embed_tokens"},
    {"output_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "norm"},
    {"output", {DIM_MODEL, DIM_VOCAB}, ROLE_OUTPUT, OPTIONAL | OUTPUT_BIAS, "lm_head"},
    {0},
};

const tensor_decl infer_models_rope_tensors[] = {
    {"rope_freqs", {DIM_ROPE_PAIRS}, ROLE_FLOAT, OPTIONAL},
    {"rope_factors_long", {DIM_ROPE_PAIRS}, ROLE_FLOAT, OPTIONAL},
    {"rope_factors_short", {DIM_ROPE_PAIRS}, ROLE_FLOAT, OPTIONAL},
    {0},
};

/* ---- Attention ---- */

const tensor_decl infer_models_attention_norm_tensors[] = {
    {"attn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "input_layernorm"},
    {0},
};

const tensor_decl infer_models_attention_tensors[] = {
    {"attn_q", {DIM_MODEL, DIM_Q}, ROLE_MATRIX, QKV_BIAS, "self_attn.q_proj", PAIR_HALVES},
    {"attn_k", {DIM_MODEL, DIM_K}, ROLE_ATTENTION_KEY, QKV_BIAS, "self_attn.k_proj", PAIR_HALVES},
    {"attn_v", {DIM_MODEL, DIM_V}, ROLE_ATTENTION_VALUE, QKV_BIAS, "self_attn.v_proj"},
    {"attn_output",
     {DIM_ATTENDED, DIM_MODEL},
     ROLE_ATTENTION_OUTPUT,
     ATTENTION_OUTPUT_BIAS,
     "self_attn.o_proj"},
    {0},
};

const tensor_decl infer_models_head_norm_tensors[] = {
    {"attn_q_norm", {DIM_HEAD}, ROLE_FLOAT, 0, "self_attn.q_norm"},
    {"attn_k_norm", {DIM_HEAD}, ROLE_FLOAT, UNLESS_BORROWING, "self_attn.k_norm"},
    {0},
};

/* ---- MLPs and experts ---- */

const tensor_decl infer_models_mlp_norm_tensors[] = {
    {"ffn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "post_attention_layernorm"},
    {0},
};

const tensor_decl infer_models_gated_mlp_tensors[] = {
    {"ffn_gate", {DIM_MODEL, DIM_FFN}, ROLE_MATRIX, MLP_BIAS, "mlp.gate_proj"},
    {"ffn_up", {DIM_MODEL, DIM_FFN}, ROLE_MATRIX, MLP_BIAS, "mlp.up_proj"},
    {"ffn_down", {DIM_FFN, DIM_MODEL}, ROLE_FFN_DOWN, MLP_BIAS, "mlp.down_proj"},
    {0},
};

/* clang-format off */
const tensor_decl infer_models_expert_tensors[] = {
    {"ffn_gate_inp", {DIM_MODEL, DIM_EXPERTS}, ROLE_FLOAT, 0, "mlp.gate|block_sparse_moe.gate|router.proj"},
    {"ffn_gate_exps", {DIM_MODEL, DIM_EXPERT_FFN, DIM_EXPERTS}, ROLE_MATRIX, 0,
     "mlp.experts.*.gate_proj|block_sparse_moe.experts.*.w1|mlp.experts.gate_up_proj|experts.gate_up_proj",
     FIRST_IF_FUSED},
    {"ffn_up_exps", {DIM_MODEL, DIM_EXPERT_FFN, DIM_EXPERTS}, ROLE_MATRIX, 0,
     "mlp.experts.*.up_proj|block_sparse_moe.experts.*.w3|mlp.experts.gate_up_proj|experts.gate_up_proj",
     SECOND_IF_FUSED},
    {"ffn_down_exps", {DIM_EXPERT_FFN, DIM_MODEL, DIM_EXPERTS}, ROLE_FFN_DOWN, 0,
     "mlp.experts.*.down_proj|block_sparse_moe.experts.*.w2|mlp.experts.down_proj|experts.down_proj"},
    {0},
};

const tensor_decl infer_models_shared_expert_tensors[] = {
    {"ffn_gate_shexp", {DIM_MODEL, DIM_SHARED_FFN}, ROLE_MATRIX, 0,
     "mlp.shared_expert.gate_proj|mlp.shared_experts.gate_proj"},
    {"ffn_up_shexp", {DIM_MODEL, DIM_SHARED_FFN}, ROLE_MATRIX, 0,
     "mlp.shared_expert.up_proj|mlp.shared_experts.up_proj"},
    {"ffn_down_shexp", {DIM_SHARED_FFN, DIM_MODEL}, ROLE_FFN_DOWN, 0,
     "mlp.shared_expert.down_proj|mlp.shared_experts.down_proj"},
    {0},
};
/* clang-format on */
