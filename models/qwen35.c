/* Qwen3.5: gated delta nets, which keep a state of fixed size, with gated attention in every fourth layer.
 * The delta net's keys and tensors borrow Mamba's names. */
#include "models/families.h"

const key_decl infer_models_qwen35_keys[] = {
    {"nextn_predict_layers", KEY_COUNT, FIELD(n_draft_layers)},
    {"full_attention_interval", KEY_PERIOD, FIELD(is_recurrent), 4, "full_attention_interval"},
    {"attention.recurrent_layers", KEY_FLAG, FIELD(is_recurrent), 0, "layer_types=linear_attention"},
    {"rope.dimension_sections", KEY_SECTIONS, .config = "mrope_section"},
    {"ssm.group_count", KEY_SIZE, FIELD(n_delta_key_heads), REQUIRED, "linear_num_key_heads"},
    {"ssm.time_step_rank", KEY_SIZE, FIELD(n_delta_value_heads), REQUIRED, "linear_num_value_heads"},
    {"ssm.state_size", KEY_SIZE, FIELD(delta_key_size), REQUIRED, "linear_key_head_dim"},
    {"ssm.inner_size", KEY_SIZE, FIELD(delta_value_width), REQUIRED,
     "linear_num_value_heads*linear_value_head_dim"},
    {"ssm.conv_kernel", KEY_SIZE, FIELD(conv_taps), REQUIRED, "linear_conv_kernel_dim"},
    {0},
};

const tensor_decl infer_models_qwen35_attention_tensors[] = {
    {"attn_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "input_layernorm"},

    {"attn_q", {DIM_MODEL, DIM_GATED_Q}, ROLE_MATRIX, 0, "self_attn.q_proj"},
    {"attn_k", {DIM_MODEL, DIM_K}, ROLE_ATTENTION_KEY, 0, "self_attn.k_proj"},
    {"attn_v", {DIM_MODEL, DIM_V}, ROLE_ATTENTION_VALUE, 0, "self_attn.v_proj"},
    {"attn_q_norm", {DIM_HEAD}, ROLE_FLOAT, 0, "self_attn.q_norm"},
    {"attn_k_norm", {DIM_HEAD}, ROLE_FLOAT, 0, "self_attn.k_norm"},
    {"attn_output", {DIM_ATTENDED, DIM_MODEL}, ROLE_ATTENTION_OUTPUT, 0, "self_attn.o_proj"},

    {"attn_qkv", {DIM_MODEL, DIM_DELTA_QKV}, ROLE_ATTENTION_VALUE, 0, "linear_attn.in_proj_qkv", TILE_HEADS},
    {"attn_gate", {DIM_MODEL, DIM_DELTA_V}, ROLE_MATRIX, 0, "linear_attn.in_proj_z", TILE_HEADS},
    {"ssm_alpha", {DIM_MODEL, DIM_DELTA_HEADS}, ROLE_MATRIX, 0, "linear_attn.in_proj_a", TILE_HEADS},
    {"ssm_beta", {DIM_MODEL, DIM_DELTA_HEADS}, ROLE_MATRIX, 0, "linear_attn.in_proj_b", TILE_HEADS},
    {"ssm_conv1d", {DIM_TAPS, DIM_DELTA_QKV}, ROLE_FLOAT, 0, "linear_attn.conv1d", TILE_HEADS},
    {"ssm_dt.bias", {DIM_DELTA_HEADS}, ROLE_FLOAT, FULL_NAME, "linear_attn.dt_bias", TILE_HEADS},
    {"ssm_a", {DIM_DELTA_HEADS}, ROLE_FLOAT, FULL_NAME, "linear_attn.A_log", TILE_HEADS | NEGATE_EXP},
    {"ssm_norm", {DIM_DELTA_HEAD}, ROLE_FLOAT, 0, "linear_attn.norm", AS_STORED},
    {"ssm_out", {DIM_DELTA_V, DIM_MODEL}, ROLE_MATRIX, 0, "linear_attn.out_proj", TILE_HEAD_COLS},
    {0},
};

const tensor_decl infer_models_qwen35_mlp_norm_tensors[] = {
    {"post_attention_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "post_attention_layernorm"},
    {0},
};

const config_rule infer_models_qwen35_rules[] = {
    {"hidden_act", MUST_BE, "silu|swish"},
    {"head_dim", DEFAULTS_TO, "256"},
    {"mrope_section", DEFAULTS_TO, "[11, 11, 10]"},
    {"partial_rotary_factor", DEFAULTS_TO, "0.25"},
    {0},
};

void infer_models_shape_qwen35_layer(hparams *hp) {
    if (hp->is_recurrent)
        hp->cache = CACHE_RECURRENT;
}

static value gated_attention(const builder *b, value x) {
    int32_t head = b->hp->key_size;
    value q = linear_part(b, x, "attn_q", 0, head, 2 * head);
    value gate = linear_part(b, x, "attn_q", head, head, 2 * head);
    value k = linear(b, x, "attn_k");
    value v = linear(b, x, "attn_v");
    q = rope(b, rms_norm(b, q, "attn_q_norm"));
    k = rope(b, rms_norm(b, k, "attn_k_norm"));
    value attended = infer_models_attend(b, (qkv){q, k, v});
    return linear(b, mul(b, attended, activate(b, gate, ACTIVATION_SIGMOID)), "attn_output");
}

static value delta_net(const builder *b, value x) {
    value mixed = linear(b, x, "attn_qkv");
    value gate = linear(b, x, "attn_gate");
    value alpha = linear(b, x, "ssm_alpha");
    value beta = linear(b, x, "ssm_beta");
    const delta_scan_spec scan = {
        .qkv = activate(b, infer_op_convolve(b->g, mixed, tensor(b, "ssm_conv1d").weight), ACTIVATION_SILU),
        .alpha = alpha,
        .beta = beta,
        .alpha_bias = tensor(b, "ssm_dt.bias").weight,
        .decay_rate = tensor(b, "ssm_a").weight,
        .n_key_heads = b->hp->n_delta_key_heads,
        .epsilon = b->hp->epsilon,
    };
    value recalled = rms_norm(b, infer_op_delta_scan(b->g, &scan), "ssm_norm");
    return linear(b, mul(b, recalled, activate(b, gate, ACTIVATION_SILU)), "ssm_out");
}

value infer_models_qwen35_attention(const builder *b, value x) {
    value h = rms_norm(b, x, "attn_norm");
    return b->hp->is_recurrent ? delta_net(b, h) : gated_attention(b, h);
}

value infer_models_qwen35_mlp(const builder *b, value x) {
    return infer_models_experts_or_mlp(b, rms_norm(b, x, "post_attention_norm"));
}

const architecture infer_models_qwen35 = {
    .name = "qwen35",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys,
             infer_models_qwen35_keys},
    .tensors = {infer_models_decoder_tensors},
    .pairing = ROPE_HALVES,
    .checkpoint = {"qwen3_5_text|qwen3_5", "layers", "mtp.", infer_models_qwen35_rules,
                   .gains_lack_one = true},
    .foreign_tensor = "blk.0.ssm_dt",
    .foreign_program = "Ollama",
    .shape_layer = infer_models_shape_qwen35_layer,
    .embed = infer_models_embed_tokens,
    .sublayers[SUBLAYER_ATTENTION] = {infer_models_qwen35_attention,
                                      .tensors = {infer_models_qwen35_attention_tensors}},
    .sublayers[SUBLAYER_MLP] = {infer_models_qwen35_mlp, .tensors = {infer_models_qwen35_mlp_norm_tensors,
                                                                     infer_models_gated_mlp_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
