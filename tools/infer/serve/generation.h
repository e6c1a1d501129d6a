/* What chats and completions share: a task for each choice, and the reply around the choices. A choice
 * gathers its output. In a stream it is written and emptied after each event, and otherwise once. */
#ifndef INFER_SERVE_GENERATION_H
#define INFER_SERVE_GENERATION_H

#include "settings.h"

typedef struct generation generation;

/* How a route spells its reply. `choice` is its own struct, which starts zeroed. */
typedef struct dialect {
    const char *id_prefix, *object, *chunk_object;
    size_t choice_bytes;
    /* Adds to g->n_gathered_bytes about as many as it keeps. */
    infer_status (*gather)(void *choice, generation *g, const infer_prompt *prompt, const infer_event *event,
                           infer_error *error);
    bool (*has_news)(const void *choice);
    /* Writes the fields that hold what was gathered, or in a stream some of it, and forgets that. */
    void (*put)(writer *w, void *choice, const generation *g);
    const char *(*stop_reason)(const void *choice); /* NULL: always "stop" */
    void (*release)(void *choice);
} dialect;

struct generation {
    const dialect *dialect;
    const exchange *exchange;
    settings settings;
    bool echoes;

    char id[48];
    int64_t created;
    char *choices; /* [n_choices][choice_bytes], by prompt */
    const char **finish_reasons;
    size_t n_choices, n_gathered_bytes;

    int64_t n_prompt_tokens, n_cached_tokens, n_generated_tokens, n_drafted_tokens, n_accepted_tokens;
    double start_time, first_token_time, end_time;
};

/* Makes it the exchange's state, and reads its settings. */
infer_status generation_begin(generation **out, exchange *x, const dialect *dialect, const json_t *request,
                              int32_t usual_max_tokens, infer_error *error);

/* The tokens of the context that a prompt must leave free. */
static inline int32_t generation_room(const generation *g) {
    return !(g->settings.request.flags & INFER_REQUEST_PROMPT_ONLY);
}

/* Once the exchange has its prompts. */
infer_status generation_add_choices(generation *g, exchange *x, infer_error *error);

static inline void *generation_choice(const generation *g, size_t index) {
    return g->choices + index * g->dialect->choice_bytes;
}

/* Fills `out` with letters and digits, and a NUL. */
void random_name(char *out, size_t length);

/* The rest of a handler. */
infer_status generation_submit(infer_request_id *id, exchange *x, size_t task, infer_engine *engine,
                               void *user, infer_error *error);
infer_status generation_take(exchange *x, size_t task, const infer_event *event, infer_error *error);
void generation_conclude(exchange *x);
void generation_release(void *state);

#endif
