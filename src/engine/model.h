/* A loaded model, as the rest of the engine sees it. */
#ifndef INFER_ENGINE_MODEL_H
#define INFER_ENGINE_MODEL_H

#include "base/memory.h"
#include "engine/placement.h"
#include "engine/weights.h"
#include "models/models.h"
#include "sample/grammar/token_table.h"
#include "text/chat.h"
#include "text/tokenizer.h"

enum {
    MAX_THREADS = 1024,
    MAX_CONTEXT = 1 << 30 /* leaves room in an int32_t for arithmetic on positions */
};

struct infer_model {
    infer_model_info info;
    infer_allocator hook;
    const infer_allocator *allocator; /* &hook, or NULL for the system's */
    arena strings;
    gguf_file *file;
    uint64_t hash;        /* of the file, if loading gave up its bytes or ranks compared it; else 0 */
    tokenizer *tokenizer; /* NULL if the file has none */
    size_t max_token_bytes;
    token_table *_Atomic grammar_tokens; /* made with the first grammar */
    chat_format chat;
    str rerank_template;    /* with {query} and {document}; empty if the file has none */
    int32_t relevant_label; /* the classifier's output that speaks for a document */
    infer_sampling sampling;
    infer_logit_bias *bans; /* of the tokens that the file says are never to be generated */
    size_t n_bans;
    graph *graph; /* NULL with INFER_MODEL_VOCABULARY_ONLY, and then there are no devices */
    placement placement;
    weight_storage weights;
    infer_cluster *cluster; /* once all its ranks hold their shares; `graph` is still the whole */
};

/* Checks the options, and fills in the number of threads. */
infer_status infer_model_read_options(infer_model_options *out, const infer_model_options *given,
                                      infer_error *error);

/* Loads a model, or this rank's share of one, by options that have been read so. */
infer_status infer_model_create(infer_model **out, const char *path, infer_model_options *options,
                                infer_error *error);

/* Also fills in what `info` says of the weights and the context. */
infer_status infer_model_build_graph(graph **out, infer_model_info *info, const gguf_file *file,
                                     const infer_model_options *options, const infer_allocator *allocator,
                                     infer_error *error);

/* Fails unless the model was loaded for this output. */
infer_status infer_model_require_output(const infer_model_info *info, infer_output wanted,
                                        infer_error *error);

/* Whether the tokenizer knows the token: the logits may be padded beyond it. */
static inline bool model_has_text_for(const infer_model *model, infer_token token) {
    return model->tokenizer && token >= 0 && token < infer_tokenizer_info(model->tokenizer)->n_tokens;
}

#endif
