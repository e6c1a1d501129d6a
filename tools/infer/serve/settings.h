/* The fields that chats and completions share: how to sample, when to stop and what to report. */
#ifndef INFER_SERVE_SETTINGS_H
#define INFER_SERVE_SETTINGS_H

#include "exchange.h"

typedef struct settings {
    infer_request request; /* but for what differs between choices; its arrays are the exchange's */
    infer_sampling sampling;
    infer_grammar *grammar; /* the caller's to free, after a failure too */
    const char *grammar_field;
    int32_t n_choices; /* for each prompt */
    bool streams_usage;
} settings;

/* `usual_max_tokens` applies if neither the request nor the command line has a limit; -1 is none. Also sets
 * x->streams and x->adapters. */
infer_status settings_read(settings *out, exchange *x, const json_t *request, int32_t usual_max_tokens,
                           infer_error *error);

/* A chat's `response_format` is for the library to read, since reasoning may precede the answer. */
infer_status settings_read_response_format(settings *s, const service *service, const json_t *request,
                                           infer_error *error);

/* Takes the grammar over, unless it is NULL. A reply can have only one. */
infer_status settings_add_grammar(settings *s, infer_grammar *grammar, const char *field, infer_error *error);

#endif
