/* What a model file declares. Loading, importing and quantizing know an architecture by this alone.
 * Every list ends with a zeroed entry. */
#ifndef INFER_MODELS_ARCHITECTURE_H
#define INFER_MODELS_ARCHITECTURE_H

#include "models/hparams.h"
#include "models/models.h"

enum {
    OPTIONAL = 1 << 0,
    BIAS = 1 << 1,      /* NAME.bias, with a value for each row, must exist */
    ANY_BIAS = 1 << 2,  /* NAME.bias may exist */
    FULL_NAME = 1 << 3, /* the name is not followed by ".weight" */
};

/* How a checkpoint's tensor becomes the file's. A bias has its rows moved as the weight has. */
enum {
    ADD_ONE = 1 << 0,
    NEGATE_EXP = 1 << 1, /* -exp(x) */
    TRANSPOSE = 1 << 2,
    PAIR_HALVES = 1 << 3,     /* rows i and i + size / 2 of each head become neighbours */
    GROUP_QKV = 1 << 4,       /* [head][q, k, v] becomes [q, k, v][head] */
    TILE_HEADS = 1 << 5,      /* the delta net's value heads, [key head][i], become [i][key head] */
    TILE_HEAD_COLS = 1 << 6,  /* the same, along a row */
    FIRST_IF_FUSED = 1 << 7,  /* of a source that stacks all experts: the first half of the rows of each */
    SECOND_IF_FUSED = 1 << 8, /* or the second */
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
} tensor_decl;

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
    const char *model_type; /* NULL: for all */
} config_rule;

/* A Hugging Face checkpoint. Where a config key is named, "a|b" is the first that exists, "a*b" a product,
 * and "a=word" tells for each item of the list `a` whether it is that word. */
typedef struct checkpoint_decl {
    const char *model_types; /* "a|b" */
    const char *layers;      /* what precedes a layer's number in tensor names */
    const char *ignored;     /* "a|b": tensors with one of these in their name take no part in the result */
    const config_rule *rules;
} checkpoint_decl;

typedef struct builder builder;

/* Half of a layer. A file may drop any of them. */
typedef struct sublayer_decl {
    const tensor_decl *tensors;
    value (*build)(const builder *b, value x); /* what it adds to the residual stream x */
} sublayer_decl;

typedef struct architecture {
    const char *name;
    const key_decl *keys[6];
    const tensor_decl *tensors; /* outside the layers */
    rope_pairing pairing;
    checkpoint_decl checkpoint;
    /* A tensor that marks another program's incompatible layout, and whose layout that is. */
    const char *foreign_tensor, *foreign_program;

    /* Settles one layer's cache kind and sizes. NULL: a full cache, and the sizes of the keys. */
    void (*shape_layer)(hparams *hp);

    value (*embed)(const builder *b);
    sublayer_decl sublayers[N_SUBLAYERS];
    value (*logits)(const builder *b, value x);
} architecture;

extern const architecture *const infer_models_architectures[];

infer_status infer_models_find_architecture(const architecture **out, str name, infer_error *error);

/* Names for a message, joined by commas. What does not fit is left out. */
typedef struct name_list {
    char text[400];
} name_list;

void infer_models_list_name(name_list *list, str name);

#endif
