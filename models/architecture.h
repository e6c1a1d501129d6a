/* What a model file declares. Loading, importing and quantizing know an architecture by this alone.
 * Every list ends with a zeroed entry. */
#ifndef INFER_MODELS_ARCHITECTURE_H
#define INFER_MODELS_ARCHITECTURE_H

#include <jansson.h>

#include "models/hparams.h"
#include "models/models.h"

enum {
    OPTIONAL = 1 << 0,
    BIAS = 1 << 1,             /* NAME.bias, with a value for each row, must exist */
    ANY_BIAS = 1 << 2,         /* NAME.bias may exist */
    FULL_NAME = 1 << 3,        /* the name is not followed by ".weight" */
    UNLESS_BORROWING = 1 << 4, /* a layer that reads another's cache may have it, and makes no use of it */
    CLASSIFIER = 1 << 5,       /* imported only from a checkpoint that classifies */
    /* In shared tables, NAME.bias may exist if the architecture's `biases` have the same flag. */
    QKV_BIAS = 1 << 6,
    ATTENTION_OUTPUT_BIAS = 1 << 7,
    MLP_BIAS = 1 << 8,
    OUTPUT_BIAS = 1 << 9
};

/* How a checkpoint's tensor becomes the file's. A bias has its rows moved as the weight has. */
enum {
    ADD_ONE = 1 << 0,    /* implied for every NAME_norm where the checkpoint's `gains_lack_one` */
    AS_STORED = 1 << 1,  /* except with this */
    NEGATE_EXP = 1 << 2, /* -exp(x) */
    TRANSPOSE = 1 << 3,
    PAIR_HALVES = 1 << 4,     /* for ROPE_ADJACENT, rows i and i + size / 2 of each head become neighbours */
    GROUP_QKV = 1 << 5,       /* [head][q, k, v] becomes [q, k, v][head] */
    TILE_HEADS = 1 << 6,      /* the delta net's value heads, [key head][i], become [i][key head] */
    TILE_HEAD_COLS = 1 << 7,  /* the same, along a row */
    FIRST_IF_FUSED = 1 << 8,  /* of a source that stacks all experts: the first half of the rows of each */
    SECOND_IF_FUSED = 1 << 9, /* or the second */
    ALTERNATING = 1 << 10,    /* those halves take turns, row by row */
    HEAD_KEYS = 1 << 11,      /* of a source with each head's unturned key and then its value: the former */
    HEAD_VALUES = 1 << 12     /* or the latter */
};

/* A tensor exists only in those layers where none of its dimensions is 0. That is how one table serves dense
 * and expert layers, or attention and recurrent ones. */
typedef struct tensor_decl {
    const char *name;   /* without "blk.N." and ".weight" */
    dimension shape[3]; /* row length first, as in the file */
    tensor_role role;
    uint64_t flags;
    const char *source; /* in a checkpoint: "a|b" gives a choice, and '*' stands for each expert's number */
    uint32_t transforms;
    dimension only_with; /* one more that must not be 0 */
} tensor_decl;

/* Tables that count as one, so that architectures can share some. The last is NULL. */
typedef const tensor_decl *tensor_tables[7];

/* What transformers assumes about a key of config.json, or what we need of it. A value is JSON or a bare
 * word. */
typedef struct config_rule {
    const char *key;
    enum {
        DEFAULTS_TO,
        MUST_BE, /* one of "a|b", if it is given */
        IS_IGNORED
    } kind;
    const char *value;
    const char *model_types; /* "a|b"; NULL: for all */
} config_rule;

/* A Hugging Face checkpoint. Where a config key is named, "a|b" is the first that exists, "a*b" a product,
 * and "a=word" tells for each item of the list `a` whether it is that word. */
typedef struct checkpoint_decl {
    const char
        *model_types;    /* "a|b"; a class in `architectures` may stand here too, and counts as the type */
    const char *layers;  /* what precedes a layer's number in tensor names */
    const char *ignored; /* "a|b": tensors with one of these in their name take no part in the result */
    const config_rule *rules;
    bool gains_lack_one; /* its norms multiply by 1 + gain */
    /* Optional, after the rules: adds what the keys need and the config only implies. False if memory ran
     * out. */
    bool (*complete)(json_t *config);
    const char *default_rope; /* optional: as JSON, the RoPE settings of a config that has none */
} checkpoint_decl;

typedef struct builder builder;

/* Half of a layer. A file may drop any of them. */
typedef struct sublayer_decl {
    value (*build)(const builder *b, value x);  /* what it adds to the residual stream x */
    value (*settle)(const builder *b, value x); /* optional: what becomes of the stream after that */
    tensor_tables tensors;
} sublayer_decl;

typedef struct architecture {
    const char *name;
    const key_decl *keys[8]; /* a later declaration of a key overrules an earlier one */
    tensor_tables tensors;   /* outside the layers */
    uint64_t biases;
    rope_pairing pairing;
    bool is_ternary; /* its matrices were trained to have three levels */
    checkpoint_decl checkpoint;
    /* A tensor that marks another program's incompatible layout, and whose layout that is. */
    const char *foreign_tensor, *foreign_program;

    /* Settles one layer's cache kind and sizes. NULL: a full cache, and the sizes of the keys. */
    void (*shape_layer)(hparams *hp);

    value (*embed)(const builder *b);
    value (*embed_layer_inputs)(const builder *b, value embedded); /* with a layer_input_width */
    sublayer_decl sublayers[N_SUBLAYERS];
    value (*last_norm)(const builder *b, value x); /* optional */
} architecture;

extern const architecture *const infer_models_architectures[];

infer_status infer_models_find_architecture(const architecture **out, str name, infer_error *error);

/* Names for a message, joined by commas. What does not fit is left out. */
typedef struct name_list {
    char text[512];
} name_list;

void infer_models_list_name(name_list *list, str name);

#endif
