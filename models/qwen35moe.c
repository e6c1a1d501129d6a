/* Qwen3.5 with experts: its delta nets and gated attention, and Qwen2's routed and shared experts. */
#include "models/families.h"

static void shape_layer(hparams *hp) {
    infer_models_shape_qwen35_layer(hp);
    infer_models_shape_qwen_experts(hp);
}

const architecture infer_models_qwen35moe = {
    .name = "qwen35moe",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys,
             infer_models_expert_keys, infer_models_shared_expert_keys, infer_models_qwen35_keys},
    .tensors = {infer_models_decoder_tensors},
    .pairing = ROPE_HALVES,
    .checkpoint = {"qwen3_5_moe_text|qwen3_5_moe", "layers", "mtp.", infer_models_qwen35_rules,
                   .gains_lack_one = true},
    .foreign_tensor = "blk.0.ssm_dt",
    .foreign_program = "Ollama",
    .shape_layer = shape_layer,
    .embed = infer_models_embed_tokens,
    .sublayers[SUBLAYER_ATTENTION] = {infer_models_qwen35_attention,
                                      .tensors = {infer_models_qwen35_attention_tensors}},
    .sublayers[SUBLAYER_MLP] = {infer_models_qwen35_mlp,
                                .tensors = {infer_models_qwen35_mlp_norm_tensors, infer_models_expert_tensors,
                                            infer_models_shared_expert_tensors,
                                            infer_models_shared_gate_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
