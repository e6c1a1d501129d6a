/* Hyperparameters, the keys that they come from, and the dimensions that follow from them. */
#ifndef INFER_MODELS_HPARAMS_H
#define INFER_MODELS_HPARAMS_H

#include "base/memory.h"
#include "gguf/gguf.h"
#include "ops.h"

enum {
    MAX_LAYERS = 1024,
    MAX_DIMENSION = 1 << 24
};

typedef enum rope_scaling {
    ROPE_SCALING_LINEAR,
    ROPE_SCALING_NONE,
    ROPE_SCALING_YARN,
    ROPE_SCALING_LONGROPE
} rope_scaling;

/* How the rows of a text become one, numbered as in files. */
typedef enum pooling_kind {
    POOLING_NONE,
    POOLING_MEAN,
    POOLING_FIRST,
    POOLING_LAST,
    POOLING_RANK /* a classifier scores the text */
} pooling_kind;

typedef enum sublayer_kind {
    SUBLAYER_ATTENTION, /* or the recurrence that stands in its place */
    SUBLAYER_MLP,       /* or experts */
    N_SUBLAYERS
} sublayer_kind;

/* infer's own keys are the same for every architecture. These have a flag for each layer. */
#define OWN_KEY_PREFIX        "infer."
#define DROPPED_ATTENTION_KEY OWN_KEY_PREFIX "dropped_attention"
#define DROPPED_MLP_KEY       OWN_KEY_PREFIX "dropped_mlps"

typedef struct rope_hparams {
    int32_t width; /* of the part of a head that turns */
    float base;
    int32_t scaling; /* a rope_scaling */
    float factor;    /* 0: none */
    float magnitude;
    int32_t original_context_length;
    float yarn_beta_fast, yarn_beta_slow;
    bool yarn_truncates;
    float yarn_log_multiplier; /* each architecture that has it gives it its own meaning */
    bool ignores_divisors;     /* those of the tensor rope_freqs */
} rope_hparams;

/* What window layers have in place of the others' settings. 0: the same. */
typedef struct window_hparams {
    int32_t key_size, value_size, rope_width;
    float rope_base;
} window_hparams;

/* Attention whose keys and values are made from one short vector for each token. */
typedef struct latent_hparams {
    int32_t rank, query_rank;     /* of that vector; of the like for queries, or 0 */
    int32_t key_size, value_size; /* of a head as it was trained. hparams has those of the cache. */
    bool is_cached;               /* the vector is, instead of the heads that are made from it */
} latent_hparams;

enum {
    GATING_SOFTMAX = 1,
    GATING_SIGMOID = 2
};

/* Every layer has its own copy, so any of these may differ between layers. */
typedef struct hparams {
    int32_t n_layers, n_draft_layers; /* the draft layers follow the others, and are not run */
    uint64_t biases;                  /* the architecture's */
    int32_t layer;
    int32_t n_vocab, n_token_types, width, context_length;
    int32_t layer_input_width; /* of the embedding that each layer gets besides the residual stream */
    float epsilon, logit_cap;
    int32_t pooling; /* a pooling_kind */
    int32_t n_classes;
    int32_t classifier_pooling, classifier_activation; /* a pooling_kind, an activation */
    bool is_dropped[N_SUBLAYERS];

    cache_kind cache;
    int32_t n_heads, n_kv_heads, key_size, value_size;
    float query_divisor; /* attention scores are divided by its root; 0: key_size */
    float score_cap, score_growth;
    int32_t score_growth_period;
    int32_t window;
    bool is_windowed, is_recurrent, is_causal, has_rope;
    rope_hparams rope;
    window_hparams in_window;
    latent_hparams latent;
    /* The last layers may keep no cache. Each reads that of its lender: the last of its kind that has one. */
    int32_t n_borrowing_layers, lender;

    int32_t n_delta_key_heads, n_delta_value_heads, delta_key_size, delta_value_width, conv_taps;

    int32_t ffn_width;
    int32_t activation; /* an activation */
    bool has_parallel_residual;
    int32_t n_experts, n_experts_used, expert_width;
    int32_t n_shared_experts, shared_expert_width; /* the width is that of all together */
    int32_t n_dense_layers;                        /* the first ones, which have no experts */
    int32_t gating, n_expert_groups, n_expert_groups_used;
    bool renormalizes_experts;
    float expert_factor;
} hparams;

static inline bool is_borrower(const hparams *hp) {
    return hp->layer >= hp->n_layers - hp->n_borrowing_layers;
}

/* What a key may hold, and the type of its field. A number or a flag may also be an array, with an item for
 * each layer. */
typedef enum key_kind {
    KEY_SIZE,         /* int32_t, at least 1 */
    KEY_COUNT,        /* int32_t, at least 0 */
    KEY_POSITIVE,     /* float, above 0 */
    KEY_REAL,         /* float, at least 0 */
    KEY_FLAG,         /* bool */
    KEY_PERIOD,       /* bool: n sets all layers but the last of every n, and 0 sets all */
    KEY_ACTIVATION,   /* int32_t, from transformers' name of the function */
    KEY_ROPE_SCALING, /* int32_t, from its name */
    KEY_LABELS,       /* int32_t, the length of a list of strings */
    KEY_SECTIONS      /* no field: RoPE's split between image axes, which text does not notice */
} key_kind;

#define FIELD(member) offsetof(hparams, member)
#define REQUIRED      (-1.0)
#define CLEARED       (-2.0)           /* 0, whatever an earlier list has set */
#define ALL_LAYERS    (MAX_LAYERS + 1) /* as a period */

typedef struct key_decl {
    const char *name; /* after "ARCHITECTURE.", unless it is the tokenizer's or infer's own */
    key_kind kind;
    size_t field;
    double fallback;    /* REQUIRED, or what an absent key means; 0 leaves the field as it is */
    const char *config; /* its source in config.json, if any; see checkpoint_decl */
    const char *alias;  /* its name in older files or in Ollama's, if that differs */
} key_decl;

typedef struct key_name {
    char text[128];
} key_name;

/* A declared name as it stands in a file. */
key_name infer_models_key_name(const char *architecture_name, const char *name);

typedef enum dimension {
    DIM_NONE,
    DIM_ONE,
    DIM_VOCAB,
    DIM_TOKEN_TYPES,
    DIM_CLASSES,
    DIM_CONTEXT,
    DIM_MODEL,
    DIM_ROPE_PAIRS,
    DIM_LAYER_INPUT,
    DIM_LAYER_INPUTS, /* of all layers */
    /* These are 0 in a recurrent layer, */
    DIM_HEADS,
    DIM_HEAD,
    DIM_Q,
    DIM_GATED_Q, /* each head's query, then its gate */
    DIM_K,
    DIM_V,
    DIM_QKV,
    DIM_ATTENDED, /* a value for each query head */
    /* and these in any other. */
    DIM_DELTA_HEADS,
    DIM_DELTA_HEAD,
    DIM_DELTA_V,
    DIM_DELTA_QKV,
    DIM_TAPS,

    DIM_QUERY_RANK,
    DIM_LATENT_Q,
    DIM_DIRECT_Q, /* the same, but 0 with a query rank */
    DIM_LATENT,
    DIM_LATENT_AND_TURNED, /* followed by the part of a key that RoPE turns, which all heads share */
    DIM_UNTURNED_HEAD,
    DIM_LATENT_VALUE_HEAD,
    DIM_ABSORBED_HEADS, /* 0 unless the latent vector is cached */
    DIM_EXPANDED_KV,    /* 0 if it is: each head's unturned key, then its value */

    DIM_FFN,
    DIM_GATE_UP,
    DIM_EXPERTS,
    DIM_EXPERT_FFN,
    DIM_SHARED_FFN,
    N_DIMENSIONS
} dimension;

/* At most MAX_DIMENSION, for hyperparameters that infer_models_read_hparams gave. DIM_NONE is 1. */
int64_t infer_models_dimension(const hparams *hp, dimension which);

cache_spec infer_models_cache(const hparams *hp);

typedef struct model_hparams {
    hparams model;   /* for what lies outside the layers */
    hparams *layers; /* [model.n_layers] */
} model_hparams;

struct architecture;

/* Reads and checks the architecture's keys. The layers are allocated in `memory`. */
infer_status infer_models_read_hparams(model_hparams *out, const struct architecture *arch,
                                       const gguf_entry *entries, size_t n_entries, int32_t n_vocab,
                                       arena *memory, infer_error *error);

#endif
