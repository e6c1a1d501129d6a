/* From a GGUF file to its graph, by the declarations of the file's architecture. */
#ifndef INFER_MODELS_H
#define INFER_MODELS_H

#include "gguf/gguf.h"
#include "graph/graph.h"
#include "models/hparams.h"

/* What a graph gives for each selected row. */
typedef enum model_output {
    OUTPUT_USUAL, /* in a request: what the file is for, by its pooling and its attention */
    OUTPUT_LOGITS,
    OUTPUT_STATES, /* the last hidden state, after any final norm */
    OUTPUT_SCORES  /* the classifier's, which mean something in the first row if attention is mutual, else in
                      the last */
} model_output;

typedef struct model_graph {
    graph *graph; /* finished; it borrows from the file, and is the caller's to free */
    const char *architecture;
    int32_t n_layers;
    int32_t n_vocab;
    model_output output;
    int32_t output_width;
    pooling_kind pooling;  /* the file's */
    bool is_mutual;        /* a token sees later ones too, so a text must fit in one step */
    int32_t n_token_types; /* above 0, steps need token_types, which must be below it */
    int32_t context_length;
    int32_t trained_context_length;
} model_graph;

/* Checks the file's keys and the presence, type and shape of its tensors, then builds the graph. No matrix
 * data is read. `context_length` is the limit in force, which some RoPE scalings depend on; 0 takes the
 * trained one. */
infer_status infer_models_build(model_graph *out, const gguf_file *file, int32_t context_length,
                                model_output output, const infer_allocator *allocator, infer_error *error);

/* What a tensor does, as far as the choice of its type depends on it. */
typedef enum tensor_role {
    ROLE_UNDECLARED,
    ROLE_FLOAT,       /* never quantized: gains, biases, scales, routers, convolutions and position tables */
    ROLE_MATRIX,      /* any matrix that has none of the roles below */
    ROLE_FINE_MATRIX, /* one that gets 8 bits in every mix */
    ROLE_TOKEN_EMBEDDING,
    ROLE_OUTPUT,
    ROLE_ATTENTION_KEY,
    ROLE_ATTENTION_VALUE, /* alone, or fused with queries and keys */
    ROLE_ATTENTION_OUTPUT,
    ROLE_FFN_DOWN
} tensor_role;

/* A matrix that is only ever multiplied. It alone may have a scale or a column map beside it. */
static inline bool role_is_product(tensor_role role) {
    return role != ROLE_UNDECLARED && role != ROLE_FLOAT && role != ROLE_TOKEN_EMBEDDING;
}

/* Fails only if the architecture is unknown. */
infer_status infer_models_tensor_role(tensor_role *out, str architecture_name, const char *tensor_name,
                                      infer_error *error);

typedef struct sublayer_place {
    int32_t layer;
    sublayer_kind kind;
} sublayer_place;

/* False unless a tensor is one of a sublayer's, or stands beside one, as a bias or a scale does. */
bool infer_models_find_sublayer(sublayer_place *out, str architecture_name, const char *tensor_name);

#endif
