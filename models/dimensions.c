/* The sizes of tensors and caches, from a layer's hyperparameters. */
#include "models/hparams.h"

int64_t infer_models_dimension(const hparams *hp, dimension which) {
    int64_t recurs = hp->cache == CACHE_RECURRENT, attends = !recurs;
    int64_t q = attends * hp->n_heads * hp->key_size;
    int64_t k = attends * hp->n_kv_heads * hp->key_size;
    int64_t v = attends * hp->n_kv_heads * hp->value_size;
    int64_t delta_k = recurs * hp->n_delta_key_heads * hp->delta_key_size;
    int64_t delta_v = recurs * hp->delta_value_width;
    const latent_hparams *latent = &hp->latent;
    int64_t unturned = latent->rank ? (int64_t)latent->key_size - hp->rope.width : 0;
    switch (which) {
    case DIM_TOKEN_TYPES: return hp->n_token_types;
    case DIM_CLASSES: return hp->n_classes;
    case DIM_VOCAB: return hp->n_vocab;
    case DIM_CONTEXT: return hp->context_length;
    case DIM_MODEL: return hp->width;
    case DIM_ROPE_PAIRS: return hp->rope.width / 2;
    case DIM_LAYER_INPUT: return hp->layer_input_width;
    case DIM_LAYER_INPUTS: return (int64_t)hp->n_layers * hp->layer_input_width;
    case DIM_HEADS: return attends * hp->n_heads;
    case DIM_HEAD: return attends * hp->key_size;
    case DIM_Q: return q;
    case DIM_GATED_Q: return 2 * q;
    case DIM_K: return k;
    case DIM_V: return v;
    case DIM_QKV: return q + k + v;
    case DIM_ATTENDED: return attends * hp->n_heads * (latent->rank ? latent->value_size : hp->value_size);
    case DIM_DELTA_HEADS: return recurs * hp->n_delta_value_heads;
    case DIM_DELTA_HEAD: return recurs ? delta_v / hp->n_delta_value_heads : 0;
    case DIM_DELTA_V: return delta_v;
    case DIM_DELTA_QKV: return 2 * delta_k + delta_v;
    case DIM_TAPS: return recurs * hp->conv_taps;
    case DIM_QUERY_RANK: return latent->query_rank;
    case DIM_LATENT_Q: return (int64_t)hp->n_heads * latent->key_size;
    case DIM_DIRECT_Q: return latent->query_rank ? 0 : (int64_t)hp->n_heads * latent->key_size;
    case DIM_LATENT: return latent->rank;
    case DIM_LATENT_AND_TURNED: return (int64_t)latent->rank + hp->rope.width;
    case DIM_UNTURNED_HEAD: return unturned;
    case DIM_LATENT_VALUE_HEAD: return latent->value_size;
    case DIM_ABSORBED_HEADS: return latent->is_cached ? hp->n_heads : 0;
    case DIM_EXPANDED_KV: return latent->is_cached ? 0 : hp->n_heads * (unturned + latent->value_size);
    case DIM_FFN: return hp->ffn_width;
    case DIM_GATE_UP: return 2 * (int64_t)hp->ffn_width;
    case DIM_EXPERTS: return hp->n_experts;
    case DIM_EXPERT_FFN: return hp->expert_width;
    case DIM_SHARED_FFN: return hp->shared_expert_width;
    default: return 1;
    }
}

cache_spec infer_models_cache(const hparams *hp) {
    if (hp->is_dropped[SUBLAYER_ATTENTION] || is_borrower(hp))
        return (cache_spec){CACHE_NONE};
    if (hp->cache != CACHE_RECURRENT)
        return (cache_spec){hp->cache,
                            hp->n_kv_heads,
                            hp->key_size,
                            hp->value_size,
                            .window = hp->cache == CACHE_WINDOW ? hp->window : 0,
                            .is_latent = hp->latent.is_cached,
                            .is_mutual = !hp->is_causal};
    return (cache_spec){CACHE_RECURRENT,
                        hp->n_delta_value_heads,
                        hp->delta_key_size,
                        (int32_t)infer_models_dimension(hp, DIM_DELTA_HEAD),
                        .conv_channels = (int32_t)infer_models_dimension(hp, DIM_DELTA_QKV),
                        .conv_taps = hp->conv_taps};
}
