/* Qwen1.5-MoE and Qwen2 with experts: routed ones in every layer, and a shared one with a gate of its own. */
#include "models/families.h"

const key_decl infer_models_shared_expert_keys[] = {
    {"expert_shared_feed_forward_length", KEY_COUNT, FIELD(shared_expert_width), 0,
     "shared_expert_intermediate_size"},
    {0},
};

static const key_decl keys[] = {
    {"expert_weights_norm", KEY_FLAG, FIELD(renormalizes_experts), CLEARED},
    {0},
};

const tensor_decl infer_models_shared_gate_tensors[] = {
    {"ffn_gate_inp_shexp", {DIM_MODEL, DIM_ONE}, ROLE_FLOAT, 0, "mlp.shared_expert_gate"},
    {0},
};

static const config_rule config_rules[] = {
    {"hidden_act", MUST_BE, "silu|swish"},    {"partial_rotary_factor", MUST_BE, "1"},
    {"use_sliding_window", MUST_BE, "false"}, {"decoder_sparse_step", MUST_BE, "1"},
    {"mlp_only_layers", MUST_BE, "[]"},       {0},
};

/* Older files give only feed_forward_length. */
void infer_models_shape_routed_experts(hparams *hp) {
    if (!hp->expert_width && hp->n_experts_used)
        hp->expert_width = hp->ffn_width / hp->n_experts_used;
    hp->ffn_width = 0;
}

void infer_models_shape_qwen_experts(hparams *hp) {
    if (!hp->shared_expert_width)
        hp->shared_expert_width = hp->ffn_width;
    infer_models_shape_routed_experts(hp);
}

const architecture infer_models_qwen2moe = {
    .name = "qwen2moe",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys,
             infer_models_expert_keys, infer_models_shared_expert_keys, keys},
    .tensors = {infer_models_decoder_tensors},
    .biases = QKV_BIAS,
    .pairing = ROPE_HALVES,
    .checkpoint = {"qwen2_moe", "layers", "rotary_emb.", config_rules},
    .shape_layer = infer_models_shape_qwen_experts,
    .embed = infer_models_embed_tokens,
    .sublayers[SUBLAYER_ATTENTION] = {infer_models_attention_sublayer,
                                      .tensors = {infer_models_attention_norm_tensors,
                                                  infer_models_attention_tensors}},
    .sublayers[SUBLAYER_MLP] = {infer_models_mlp_sublayer,
                                .tensors = {infer_models_mlp_norm_tensors, infer_models_expert_tensors,
                                            infer_models_shared_expert_tensors,
                                            infer_models_shared_gate_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
