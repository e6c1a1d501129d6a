/* What embed and rerank share: a list of texts from the command line, run through one engine. */
#ifndef INFER_TOOL_TEXTS_H
#define INFER_TOOL_TEXTS_H

#include "command.h"

/* Start from zero. */
typedef struct text_batch {
    flag_list arguments;
    const char *path, *separator;
    int32_t n_parallel;
    bool truncates, no_escape;

    str_buffer bytes; /* into which the texts point */
    infer_text *texts;
    size_t n_texts, capacity;
    infer_model *model;
    infer_engine *engine;
    const adapter_flags *adapters;
} text_batch;

extern const flag text_batch_flags[];

/* Gathers at least one text. `noun` is what messages call them. */
infer_status texts_read(text_batch *b, const char *noun, infer_error *error);

/* What a value of --pooling, or NULL, stands for. */
infer_pooling named_pooling(const char *name);

/* Loads the model and creates the engine. */
infer_status texts_open(text_batch *b, model_flags *model, infer_output output, infer_error *error);

typedef struct text_task {
    const char *noun;
    infer_embedding_request request; /* but for the tokens and `user` */
    void *state;                     /* for both functions */
    /* `flags` are the INFER_TEXT_* that the command line asks for. */
    infer_status (*make_prompt)(infer_prompt **out, void *state, infer_text text, uint32_t flags,
                                infer_error *error);
    /* Texts may finish out of order. */
    infer_status (*take)(void *state, size_t index, const infer_event *event, infer_error *error);
    bool prints_as_it_goes;
} text_task;

infer_status texts_run(text_batch *b, const text_task *task, infer_error *error);

void texts_release(text_batch *b);

#endif
