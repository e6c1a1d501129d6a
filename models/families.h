/* What an architecture's file lends to those of its relatives. */
#ifndef INFER_MODELS_FAMILIES_H
#define INFER_MODELS_FAMILIES_H

#include "models/blocks.h"

/* llama.c: an optional window, and experts as wide as the MLP that they replace. */
extern const key_decl infer_models_llama_keys[];
void infer_models_shape_window(hparams *hp);
void infer_models_shape_llama_layer(hparams *hp);

/* qwen2moe.c: routed experts in every layer, and a shared one with a gate of its own. */
extern const key_decl infer_models_shared_expert_keys[];
extern const tensor_decl infer_models_shared_gate_tensors[];
void infer_models_shape_routed_experts(hparams *hp); /* without the shared one */
void infer_models_shape_qwen_experts(hparams *hp);

/* qwen35.c: delta nets and gated attention. */
extern const key_decl infer_models_qwen35_keys[];
extern const tensor_decl infer_models_qwen35_attention_tensors[], infer_models_qwen35_mlp_norm_tensors[];
extern const config_rule infer_models_qwen35_rules[];
void infer_models_shape_qwen35_layer(hparams *hp);
value infer_models_qwen35_attention(const builder *b, value x);
value infer_models_qwen35_mlp(const builder *b, value x);

/* gemma2.c: a scaled embedding, and a norm before and after each block. */
extern const key_decl infer_models_gemma_keys[];
extern const tensor_decl infer_models_gemma_attention_norm_tensors[], infer_models_gemma_mlp_norm_tensors[];
void infer_models_settle_gemma_divisor(hparams *hp, int32_t layers_of_27b);
value infer_models_gemma_embed(const builder *b);
value infer_models_gemma_attention(const builder *b, value x);
value infer_models_gemma_mlp(const builder *b, value x);

/* gemma3.c: window layers turn at a base of their own, without scaling. */
void infer_models_shape_gemma3_window(hparams *hp);

#endif
