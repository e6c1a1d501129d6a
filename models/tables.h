/* The keys and tensors that many architectures have. */
#ifndef INFER_MODELS_TABLES_H
#define INFER_MODELS_TABLES_H

#include "models/architecture.h"

extern const key_decl infer_models_common_keys[];
extern const key_decl infer_models_rope_keys[];
extern const key_decl infer_models_rms_norm_keys[];
extern const key_decl infer_models_layer_norm_keys[];
extern const key_decl infer_models_expert_keys[];
extern const key_decl infer_models_classifier_keys[];

extern const tensor_decl infer_models_decoder_tensors[]; /* token_embd, output_norm and output */
extern const tensor_decl infer_models_rope_tensors[]; /* the divisors of Llama 3's scaling and of longrope */

extern const tensor_decl infer_models_attention_norm_tensors[]; /* attn_norm */
extern const tensor_decl infer_models_attention_tensors[];      /* attn_q, attn_k, attn_v and attn_output */
extern const tensor_decl infer_models_head_norm_tensors[];      /* attn_q_norm and attn_k_norm */

extern const tensor_decl infer_models_mlp_norm_tensors[];      /* ffn_norm */
extern const tensor_decl infer_models_gated_mlp_tensors[];     /* ffn_gate, ffn_up and ffn_down */
extern const tensor_decl infer_models_expert_tensors[];        /* the same with _exps, and the router */
extern const tensor_decl infer_models_shared_expert_tensors[]; /* the same with _shexp */

#endif
