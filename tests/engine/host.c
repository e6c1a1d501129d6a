#include "host.h"

#include <stdio.h>
#include <stdlib.h>

test_path tiny_model_path(const char *name) {
    test_path path;
    snprintf(path.text, sizeof path.text, "%s/%s.gguf", TINY_MODELS_DIR, name);
    return path;
}

infer_model *load_model(const char *path, infer_model_options options) {
    options.size = sizeof options;
    options.n_threads = options.n_threads ? options.n_threads : 1;
    setenv("OMP_DYNAMIC", "false", 0); /* run every thread asked for, however few processors there are */
    infer_model *model;
    infer_error error;
    assert_ok(infer_model_load(&model, path, &options, &error), error);
    return model;
}

infer_model *load_tiny_model(const char *name) {
    return load_model(tiny_model_path(name).text, (infer_model_options){0});
}

infer_engine *create_engine(const infer_model *model, infer_engine_options options) {
    options.size = sizeof options;
    infer_engine *engine;
    infer_error error;
    assert_ok(infer_engine_create(&engine, model, &options, &error), error);
    assert_true(options.n_threads == 0 || infer_engine_get_stats(engine)->n_threads == options.n_threads);
    return engine;
}

infer_request make_request(int32_t topic, size_t n_tokens, int32_t max_tokens) {
    static const infer_sampling greedy = {sizeof greedy};
    static infer_token text[2048];
    for (int32_t i = text[0] ? 2048 : 0; i < 2048; i++)
        text[i] = (i * i * 7 + i * 31 + i / 50 + 5) % 277;
    return (infer_request){
        sizeof(infer_request),   text + topic, n_tokens, &greedy, .flags = INFER_REQUEST_IGNORE_EOS,
        .max_tokens = max_tokens};
}

infer_request_id submit(infer_engine *engine, const infer_request *request) {
    infer_request_id id;
    infer_error error;
    assert_ok(infer_engine_submit(&id, engine, request, &error), error);
    return id;
}

void step(infer_engine *engine) {
    infer_error error;
    assert_ok(infer_engine_step(engine, &error), error);
}

void read_events(infer_engine *engine) {
    for (const infer_event *event; (event = infer_engine_next_event(engine));) {
        reply *r = event->user;
        assert_int_equal(r->finish_reason, INFER_FINISH_NONE);
        assert_true(r->n_tokens < MAX_REPLY && r->length + event->text_length < sizeof r->text);
        if (event->kind == INFER_EVENT_TOKEN)
            r->tokens[r->n_tokens++] = event->token;
        assert_int_equal(event->n_generated_tokens, r->n_tokens);
        r->n_prompt_events += event->kind == INFER_EVENT_PROMPT;
        r->n_cached_tokens = event->n_cached_tokens;
        memcpy(r->text + r->length, event->text, event->text_length);
        r->length += event->text_length;
        r->finish_reason = event->finish_reason;
        assert_int_equal(event->kind == INFER_EVENT_FINISHED, event->finish_reason != INFER_FINISH_NONE);
        assert_int_equal(event->error != NULL, event->finish_reason == INFER_FINISH_ERROR);
        if (event->error)
            r->error = *event->error;
    }
}

reply run_request(infer_engine *engine, infer_request request) {
    reply r = {0};
    request.user = &r;
    submit(engine, &request);
    while (infer_engine_get_stats(engine)->n_requests > 0) {
        step(engine);
        read_events(engine);
    }
    return r;
}

void assert_same_reply(const reply *a, const reply *b) {
    assert_int_equal(a->finish_reason, b->finish_reason);
    assert_int_equal(a->n_tokens, b->n_tokens);
    assert_memory_equal(a->tokens, b->tokens, sizeof a->tokens);
    assert_memory_equal(a->text, b->text, sizeof a->text);
}

int ignore_text(void *user, const char *text, size_t length) {
    (void)user, (void)text, (void)length;
    return 0;
}
