/* What a host of libinfer does, for the tests that go through infer.h. Every failure fails the test. */
#ifndef INFER_TESTS_HOST_H
#define INFER_TESTS_HOST_H

#include "support/support.h"

/* Of the tiny models, in which token b is byte b. */
enum {
    N_VOCAB = 288,
    TOKEN_END_OF_TEXT = 280, /* the first control token */
    TOKEN_IM_START = 281,
    TOKEN_IM_END = 282,
    MAX_REPLY = 256
};

test_path tiny_model_path(const char *name);

/* These set the options' size, and use one thread unless told otherwise. */
infer_model *load_model(const char *path, infer_model_options options);
infer_model *load_tiny_model(const char *name);
infer_engine *create_engine(const infer_model *model, infer_engine_options options);

/* A greedy request that ignores EOS, for a prompt of up to 1024 tokens. Each topic is another prompt. */
infer_request make_request(int32_t topic, size_t n_tokens, int32_t max_tokens);
infer_request_id submit(infer_engine *engine, const infer_request *request);
void step(infer_engine *engine);

/* The events of one request. */
typedef struct reply {
    size_t length; /* of the text */
    infer_token tokens[MAX_REPLY];
    int32_t n_tokens, n_prompt_events, n_cached_tokens;
    char text[8 * MAX_REPLY];
    infer_finish_reason finish_reason;
    infer_error error;
} reply;

/* Adds each event of the last step to the reply that its `user` points to. */
void read_events(infer_engine *engine);

/* Steps until the engine is idle. */
reply run_request(infer_engine *engine, infer_request request);

void assert_same_reply(const reply *a, const reply *b);

/* An infer_text_fn. */
int ignore_text(void *user, const char *text, size_t length);

#endif
