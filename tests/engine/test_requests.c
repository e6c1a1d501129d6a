/* The life of a request: its events, and each way in which it ends. */
#include <math.h>
#include <stdio.h>

#include "gguf/gguf.h"
#include "host.h"

enum {
    CONTEXT = 100
};

static infer_model *model;
static infer_engine *engine;

static int set_up(void **state) {
    (void)state;
    model = load_model(tiny_model_path("qwen3").text, (infer_model_options){.context_length = CONTEXT});
    engine = create_engine(model, (infer_engine_options){.max_step_tokens = 16});
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    infer_engine_free(engine);
    infer_model_free(model);
    return 0;
}

static void switch_model(const char *path, infer_model_options options) {
    tear_down(NULL);
    model = load_model(path, options);
    engine = create_engine(model, (infer_engine_options){0});
}

static void a_limit_or_a_full_context_ends_with_length(void **state) {
    (void)state;
    const int32_t cases[][3] = {{10, 5, 5}, {90, 0, 10}, {90, INT32_MAX, 10}, {CONTEXT, 0, 0}};
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
        reply r = run_request(engine, make_request(0, (size_t)cases[i][0], cases[i][1]));
        assert_int_equal(r.finish_reason, INFER_FINISH_LENGTH);
        assert_int_equal(r.n_tokens, cases[i][2]);
    }
    step(engine);
    assert_null(infer_engine_next_event(engine));
}

static void a_prompt_can_be_scored_from_any_position(void **state) {
    (void)state;
    infer_request request = make_request(0, 40, 3);
    request.flags |= INFER_REQUEST_PROMPT_LOGITS;
    assert_int_equal(run_request(engine, request).n_prompt_events, 39);
    request.flags |= INFER_REQUEST_PROMPT_ONLY;
    for (request.first_prompt_event = 0; request.first_prompt_event <= 40; request.first_prompt_event += 20) {
        reply r = run_request(engine, request);
        assert_int_equal(r.n_prompt_events, 40 - request.first_prompt_event);
        assert_true(r.n_tokens == 0 && r.finish_reason == INFER_FINISH_LENGTH);
    }
}

static void a_prompt_is_read_once_unless_told_otherwise(void **state) {
    (void)state;
    infer_request request = make_request(0, 40, 3);
    assert_int_equal(run_request(engine, request).n_cached_tokens, 0);
    assert_int_equal(run_request(engine, request).n_cached_tokens, 39);
    request.flags |= INFER_REQUEST_NO_REUSE;
    assert_int_equal(run_request(engine, request).n_cached_tokens, 0);
}

static void a_stop_string_ends_the_reply_before_it(void **state) {
    (void)state;
    infer_request request = make_request(0, 10, 60);
    const reply whole = run_request(engine, request);
    const char *at = whole.text + 20;
    while (at < whole.text + whole.length && !((int8_t)at[0] > 0 && (int8_t)at[1] > 0 && (int8_t)at[2] > 0))
        at++;
    const char stop[] = {at[0], at[1], at[2], 0}, near_miss[] = {at[0], at[1], '#', '#', 0};
    assert_int_equal(strlen(stop), 3);
    request.stops = (const char *[]){near_miss, stop};
    request.n_stops = 1;
    reply r = run_request(engine, request);
    assert_same_reply(&r, &whole);

    request.n_stops = 2;
    r = run_request(engine, request);
    assert_int_equal(r.finish_reason, INFER_FINISH_STOP);
    assert_int_equal(r.length, (const char *)memmem(whole.text, whole.length, stop, 3) - whole.text);
    assert_memory_equal(r.text, whole.text, r.length);
}

static void an_end_token_stops_the_reply_and_shows_only_if_asked(void **state) {
    (void)state;
    infer_request request = make_request(3, 10, 30);
    const reply whole = run_request(engine, request);
    int32_t n_before = 0; /* the first ASCII character will be the end token */
    for (; whole.tokens[n_before] > 127; n_before++)
        assert_true(whole.tokens[n_before] < TOKEN_END_OF_TEXT);
    char override[64];
    snprintf(override, sizeof override, "tokenizer.ggml.eos_token_id=int:%d", whole.tokens[n_before]);
    switch_model(tiny_model_path("qwen3").text,
                 (infer_model_options){.overrides = (const char *[]){override}, .n_overrides = 1});
    assert_int_equal(run_request(engine, request).n_tokens, 30);

    request.flags = 0;
    const reply hidden = run_request(engine, request);
    assert_true(hidden.finish_reason == INFER_FINISH_STOP && hidden.n_tokens == n_before + 1);
    request.flags = INFER_REQUEST_SHOW_CONTROL;
    const reply shown = run_request(engine, request);
    assert_int_equal(shown.length, hidden.length + 1);
    assert_int_equal(shown.text[hidden.length], whole.tokens[n_before]);
}

static void check_logprobs(const infer_event *event) {
    double sum = 0;
    int32_t n_above_last = 0;
    assert_int_equal(event->n_top, 5);
    for (int32_t token = 0; token < N_VOCAB; token++) {
        sum += exp((double)event->logits[token]);
        n_above_last += event->logits[token] > event->logits[event->top[4].token];
    }
    assert_int_equal(n_above_last, 4);
    assert_float_equal(event->logprob, event->logits[event->token] - log(sum), 1e-5);
    for (int32_t i = 0; i < 5; i++) {
        assert_float_equal(event->top[i].logprob, event->logits[event->top[i].token] - log(sum), 1e-5);
        assert_true(i == 0 || event->top[i].logprob < event->top[i - 1].logprob);
    }
}

static void log_probabilities_follow_from_the_logits(void **state) {
    (void)state;
    infer_request request = make_request(0, 20, 4);
    request.flags |= INFER_REQUEST_PROMPT_LOGITS;
    request.n_top_logprobs = 5;
    submit(engine, &request);
    int32_t position = 0;
    while (infer_engine_get_stats(engine)->n_requests > 0) {
        step(engine);
        for (const infer_event *e;
             (e = infer_engine_next_event(engine)) && e->kind != INFER_EVENT_FINISHED;) {
            assert_int_equal(e->position, position++);
            assert_int_equal(e->token, position < 20 ? request.tokens[position] : e->top[0].token);
            check_logprobs(e);
        }
    }
    assert_int_equal(position, 23);
}

static void cancelling_spares_the_others(void **state) {
    (void)state;
    const reply alone = run_request(engine, make_request(1, 5, 8));
    infer_engine_free(engine);
    engine = create_engine(model, (infer_engine_options){.max_running = 2});
    reply replies[3] = {0};
    infer_request_id ids[3];
    for (int32_t i = 0; i < 3; i++) {
        infer_request request = make_request(i, 5, 8);
        request.user = &replies[i];
        ids[i] = submit(engine, &request);
    }
    step(engine);
    infer_engine_cancel(engine, ids[0]); /* running, with an event unread */
    infer_engine_cancel(engine, ids[2]); /* waiting */
    infer_engine_cancel(engine, ids[0]);
    infer_engine_cancel(engine, 0);
    assert_int_equal(infer_engine_get_stats(engine)->n_requests, 1);
    read_events(engine);
    run_request(engine, make_request(4, 5, 1));
    assert_true(replies[0].n_tokens == 0 && replies[2].n_tokens == 0);
    assert_same_reply(&replies[1], &alone);
}

/* A host cannot tell that the token was the last, and may free `user` once it has cancelled. */
static void no_event_follows_a_cancel_at_the_last_token(void **state) {
    (void)state;
    infer_request request = make_request(0, 5, 1);
    const infer_request_id first = submit(engine, &request), second = submit(engine, &request);
    step(engine);
    assert_int_equal(infer_engine_next_event(engine)->request, first);
    infer_engine_cancel(engine, first);
    assert_true(submit(engine, &request) > second);
    assert_int_equal(infer_engine_next_event(engine)->request, second);
    assert_int_equal(infer_engine_next_event(engine)->kind, INFER_EVENT_FINISHED);
    assert_null(infer_engine_next_event(engine));
}

static void write_with_nan_embedding(const char *path, infer_token token) {
    const test_path source = tiny_model_path("qwen3");
    gguf_file *file;
    assert_int_equal(infer_gguf_open(&file, source.text, NULL, NULL), INFER_OK);
    const gguf_tensor *table = infer_gguf_find_tensor(file, "token_embd.weight");
    str_buffer bytes = read_file(source.text);
    char *rows = memmem(bytes.data, bytes.length, table->data, table->n_bytes);
    memset(rows + table->n_bytes / N_VOCAB * (size_t)token, 0xff, table->n_bytes / N_VOCAB);
    write_file(path, bytes.data, bytes.length);
    infer_str_release(&bytes);
    infer_gguf_close(file);
}

static void nan_weights_fail_only_the_request_that_meets_them(void **state) {
    (void)state;
    const reply sound = run_request(engine, make_request(0, 5, 8));
    const test_path path = scratch_path("nan.gguf");
    write_with_nan_embedding(path.text, N_VOCAB - 1);
    switch_model(path.text, (infer_model_options){0});

    reply failed = {0};
    infer_request request = {sizeof request,  (infer_token[]){1, N_VOCAB - 1, 2},   3,
                             .user = &failed, .flags = INFER_REQUEST_PROMPT_LOGITS, .n_top_logprobs = 3};
    submit(engine, &request);
    for (int i = 0; i < 2; i++) { /* beside it, and then in its pages */
        reply mate = run_request(engine, make_request(0, 5, 8));
        assert_same_reply(&mate, &sound);
    }
    assert_true(failed.finish_reason == INFER_FINISH_ERROR && failed.n_tokens == 0);
    assert_contains(failed.error.message, "not finite");
}

typedef struct listener {
    reply heard;
    int32_t n_pieces_left;
} listener;

static int on_text(void *user, const char *text, size_t length) {
    listener *l = user;
    assert_true(length > 0 && l->n_pieces_left > 0);
    memcpy(l->heard.text + l->heard.length, text, length);
    l->heard.length += length;
    return --l->n_pieces_left == 0;
}

static void assert_generate_answers(const char *prompt_text) {
    infer_error error;
    infer_prompt *prompt;
    assert_ok(infer_prompt_from_text(&prompt, model, prompt_text, strlen(prompt_text),
                                     INFER_TEXT_PARSE_CONTROL, &error),
              error);
    listener patient = {.n_pieces_left = 100}, hasty = {.n_pieces_left = 2};
    infer_request request = {sizeof request, .user = &patient, .max_tokens = 20};
    assert_ok(infer_generate(model, "Hi", 2, &request, on_text, &error), error);
    request.user = &hasty;
    assert_ok(infer_generate(model, "Hi", 2, &request, on_text, &error), error);

    request.tokens = infer_prompt_tokens(&request.n_tokens, prompt);
    const reply expected = run_request(engine, request);
    assert_memory_equal(patient.heard.text, expected.text, sizeof expected.text);
    assert_in_range(hasty.heard.length, 2, expected.length - 1);
    infer_prompt_free(prompt);
}

static void generate_uses_the_template_if_there_is_one(void **state) {
    (void)state;
    assert_generate_answers("Hi");
    switch_model(tiny_model_path("llama").text, (infer_model_options){0});
    assert_generate_answers("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
}

static void tokens_become_a_prompt_with_their_text(void **state) {
    (void)state;
    const infer_token tokens[] = {TOKEN_IM_START, ' ', 'a', 0xFF, N_VOCAB};
    infer_prompt *prompt;
    infer_error error;
    assert_int_equal(infer_prompt_from_tokens(&prompt, model, tokens, 5, 0, &error), INFER_ERROR_ARGUMENT);
    assert_null(prompt);
    assert_ok(infer_prompt_from_tokens(&prompt, model, tokens, 4, 0, &error), error);
    assert_string_equal(infer_prompt_text(NULL, prompt), "<|im_start|> a\xFF");
    size_t n_tokens;
    assert_memory_equal(infer_prompt_tokens(&n_tokens, prompt), tokens, 4 * sizeof *tokens);
    assert_int_equal(n_tokens, 4);
    infer_prompt_free(prompt);
}

static void steps_can_be_limited_and_a_finished_cache_is_only_kept(void **state) {
    (void)state;
    const infer_engine_stats *stats = infer_engine_get_stats(engine);
    const infer_request request = make_request(1, 23, 1);
    submit(engine, &request);
    infer_engine_limit_step_tokens(engine, 7);
    step(engine);
    assert_int_equal(stats->n_step_tokens, 7);
    assert_true(stats->cache_bytes > 0 && stats->kept_cache_bytes == 0);
    infer_engine_limit_step_tokens(engine, 0);
    step(engine);
    assert_int_equal(stats->n_step_tokens, 16);
    assert_int_equal(stats->kept_cache_bytes, stats->cache_bytes);
}

#define REQUEST_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        REQUEST_TEST(a_limit_or_a_full_context_ends_with_length),
        REQUEST_TEST(a_prompt_can_be_scored_from_any_position),
        REQUEST_TEST(a_prompt_is_read_once_unless_told_otherwise),
        REQUEST_TEST(a_stop_string_ends_the_reply_before_it),
        REQUEST_TEST(an_end_token_stops_the_reply_and_shows_only_if_asked),
        REQUEST_TEST(log_probabilities_follow_from_the_logits),
        REQUEST_TEST(cancelling_spares_the_others),
        REQUEST_TEST(no_event_follows_a_cancel_at_the_last_token),
        REQUEST_TEST(nan_weights_fail_only_the_request_that_meets_them),
        REQUEST_TEST(tokens_become_a_prompt_with_their_text),
        REQUEST_TEST(steps_can_be_limited_and_a_finished_cache_is_only_kept),
        REQUEST_TEST(generate_uses_the_template_if_there_is_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
