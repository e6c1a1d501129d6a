/* Requests under a grammar or logit biases, through infer.h. */
#include <math.h>
#include <pthread.h>

#include "base/memory.h"
#include "host.h"

static infer_model *model;
static infer_engine *engine;

static const char rows[] = "root ::= (\"row \" [a-c] [0-9] \"\\n\"){8}";

static int set_up(void **state) {
    (void)state;
    model = load_tiny_model("qwen3");
    engine = create_engine(model, (infer_engine_options){0});
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    infer_engine_free(engine);
    infer_model_free(model);
    return 0;
}

static infer_grammar *compile(const char *source) {
    infer_grammar *grammar;
    infer_error error;
    assert_ok(infer_grammar_from_gbnf(&grammar, model, source, strlen(source), 0, &error), error);
    return grammar;
}

static infer_request request_under(const infer_grammar *grammar, int32_t topic,
                                   const infer_sampling *sampling) {
    infer_request request = make_request(topic, 20, 100);
    request.flags = 0;
    request.grammar = grammar;
    request.sampling = sampling ? sampling : request.sampling;
    return request;
}

static void finish_all(infer_engine *e) {
    while (infer_engine_get_stats(e)->n_requests > 0) {
        step(e);
        read_events(e);
    }
}

static void assert_eight_rows(const reply *r) {
    assert_int_equal(r->finish_reason, INFER_FINISH_STOP);
    assert_int_equal(r->length, 8 * 7);
    for (const char *row = r->text; row < r->text + r->length; row += 7)
        assert_true(!memcmp(row, "row ", 4) && strchr("abc", row[4]) && strchr("0123456789", row[5]) &&
                    row[6] == '\n');
}

static void a_reply_is_the_same_in_a_crowd_with_drafts_and_when_recomputed(void **state) {
    (void)state;
    enum {
        N = 4
    };
    infer_grammar *grammar = compile(rows);
    infer_sampling samplings[N];
    static reply alone[N], together[N];
    uint64_t one_cache = 0;
    for (int32_t i = 0; i < N; i++) {
        samplings[i] = (infer_sampling){sizeof *samplings, (uint64_t)i, (float)i, .top_k = i % 2 * 5};
        alone[i] = run_request(engine, request_under(grammar, i, &samplings[i]));
        assert_eight_rows(&alone[i]);
        one_cache = i == 0 ? infer_engine_get_stats(engine)->cache_bytes : one_cache;
    }
    const infer_engine_options ways[] = {{.max_step_tokens = 7},
                                         {.max_cache_bytes = 3 * one_cache / 2},
                                         {.flags = INFER_ENGINE_DRAFT_NGRAMS, .draft_token_cost = 0.01f},
                                         {.draft_model = model, .draft_token_cost = 0.01f}};
    for (size_t way = 0; way < COUNT(ways); way++) {
        infer_engine *e = create_engine(model, ways[way]);
        memset(together, 0, sizeof together);
        for (int32_t i = 0; i < N; i++) {
            infer_request request = request_under(grammar, i, &samplings[i]);
            request.user = &together[i];
            submit(e, &request);
        }
        finish_all(e);
        for (int32_t i = 0; i < N; i++)
            assert_same_reply(&alone[i], &together[i]);
        assert_true(ways[way].draft_token_cost == 0 || infer_engine_get_stats(e)->n_drafted_tokens > 0);
        infer_engine_free(e);
    }
    infer_grammar_free(grammar);
}

static void a_request_keeps_its_grammar_and_biases(void **state) {
    (void)state;
    infer_grammar *grammar = compile("root ::= [a-c]{5}");
    infer_logit_bias biases[] = {{'a', -INFINITY}, {'c', -INFINITY}, {'z', 100}};
    const infer_sampling sampling = {sizeof sampling, .logit_biases = biases,
                                     .n_logit_biases = COUNT(biases)};
    reply r = {0};
    infer_request request = request_under(grammar, 0, &sampling);
    request.user = &r;
    submit(engine, &request);
    infer_grammar_free(grammar);
    memset(biases, 0, sizeof biases);
    finish_all(engine);
    assert_string_equal(r.text, "bbbbb");
}

static void logprobs_stay_the_models_own(void **state) {
    (void)state;
    infer_grammar *grammar = compile("root ::= \"q\"");
    const infer_sampling sampling = {sizeof sampling, .logit_biases = &(infer_logit_bias){'q', 5},
                                     .n_logit_biases = 1};
    infer_request request = request_under(grammar, 0, &sampling);
    request.flags = INFER_REQUEST_LOGITS | INFER_REQUEST_LOGPROBS;
    const infer_request_id id = submit(engine, &request);
    step(engine);
    const infer_event *event = infer_engine_next_event(engine);
    double total = 0;
    for (int i = 0; i < N_VOCAB; i++)
        total += exp((double)event->logits[i]);
    assert_int_equal(event->token, 'q');
    assert_true(event->logprob < -1 && fabs(event->logprob - (event->logits['q'] - log(total))) < 1e-5);
    infer_engine_cancel(engine, id);
    infer_grammar_free(grammar);
}

static void a_dead_end_fails_that_request_alone(void **state) {
    (void)state;
    infer_grammar *grammar = compile(rows);
    const infer_sampling banning = {sizeof banning, .logit_biases = &(infer_logit_bias){'\n', -INFINITY},
                                    .n_logit_biases = 1};
    static reply replies[2];
    for (int i = 0; i < 2; i++) {
        infer_request request = request_under(grammar, i, i == 0 ? &banning : NULL);
        request.user = &replies[i];
        submit(engine, &request);
    }
    finish_all(engine);
    assert_int_equal(replies[0].finish_reason, INFER_FINISH_ERROR);
    assert_contains(replies[0].error.message, "the grammar allows none");
    assert_eight_rows(&replies[1]);
    infer_grammar_free(grammar);
}

static void a_finished_grammar_stops_even_if_no_token_can_say_so(void **state) {
    (void)state;
    infer_grammar *grammar = compile(rows);
    infer_logit_bias biases[N_VOCAB - TOKEN_END_OF_TEXT];
    for (size_t i = 0; i < COUNT(biases); i++)
        biases[i] = (infer_logit_bias){TOKEN_END_OF_TEXT + (infer_token)i, -INFINITY};
    const infer_sampling sampling = {sizeof sampling, .logit_biases = biases,
                                     .n_logit_biases = COUNT(biases)};
    const reply r = run_request(engine, request_under(grammar, 0, &sampling));
    assert_eight_rows(&r);
    infer_grammar_free(grammar);
}

static void assert_refused(infer_request request, const char *part) {
    infer_error error;
    assert_int_equal(infer_engine_submit(NULL, engine, &request, &error), INFER_ERROR_ARGUMENT);
    assert_contains(error.message, part);
}

static void bad_arguments_are_refused(void **state) {
    (void)state;
    const infer_logit_bias faulty[] = {{-1, 0}, {N_VOCAB, 0}, {0, NAN}, {0, INFINITY}};
    for (size_t i = 0; i <= COUNT(faulty); i++) {
        const infer_sampling sampling = {
            sizeof sampling, .logit_biases = i < COUNT(faulty) ? &faulty[i] : NULL, .n_logit_biases = 1};
        assert_refused(request_under(NULL, 0, &sampling), "bias");
    }
    infer_model *other = load_tiny_model("llama");
    infer_grammar *grammar;
    infer_error error;
    assert_ok(infer_grammar_from_json_schema(&grammar, other, "\xEF\xBB\xBF{}", 5, 0, &error), error);
    assert_refused(request_under(grammar, 0, NULL), "another model");
    infer_grammar_free(grammar);
    infer_model_free(other);

    assert_int_equal(infer_grammar_from_json_schema(&grammar, model, "{\n]", 3, 0, &error),
                     INFER_ERROR_ARGUMENT);
    assert_contains(error.message, "line 2, column 1");
    assert_null(grammar);
    static char too_long[(4 << 20) + 1];
    assert_int_equal(infer_grammar_from_gbnf(&grammar, model, too_long, sizeof too_long, 0, &error),
                     INFER_ERROR_ARGUMENT);
    assert_contains(error.message, "4194304 bytes");
    assert_int_equal(infer_grammar_from_gbnf(&grammar, model, NULL, 0, 0, NULL), INFER_ERROR_ARGUMENT);
    assert_int_equal(infer_grammar_from_gbnf(&grammar, NULL, "", 0, 0, NULL), INFER_ERROR_ARGUMENT);
    assert_int_equal(infer_grammar_from_gbnf(NULL, model, "", 0, 0, NULL), INFER_ERROR_ARGUMENT);
    infer_grammar_free(NULL);
}

static void *compile_rows(void *out) {
    (void)infer_grammar_from_gbnf(out, model, rows, strlen(rows), 0, NULL);
    return NULL;
}

static void threads_may_make_a_models_first_grammars_together(void **state) {
    (void)state;
    pthread_t threads[4];
    infer_grammar *grammars[COUNT(threads)];
    for (size_t i = 0; i < COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, compile_rows, &grammars[i]), 0);
    for (size_t i = 0; i < COUNT(threads); i++) {
        pthread_join(threads[i], NULL);
        const reply r = run_request(engine, request_under(grammars[i], 0, NULL));
        assert_eight_rows(&r);
        infer_grammar_free(grammars[i]);
    }
}

static infer_status generate_under_grammar(const infer_allocator *allocator, void *user) {
    (void)user;
    const infer_model_options options = {sizeof options, allocator, .context_length = 32, .n_threads = 1};
    const infer_sampling sampling = {sizeof sampling, .temperature = 1,
                                     .logit_biases = &(infer_logit_bias){'t', 1}, .n_logit_biases = 1};
    infer_model *own;
    infer_grammar *grammar = NULL;
    infer_status status = infer_model_load(&own, tiny_model_path("qwen3").text, &options, NULL);
    if (status == INFER_OK)
        status = infer_grammar_from_gbnf(&grammar, own, "root ::= [tu]", 13, 0, NULL);
    const infer_request settings = {sizeof settings, .sampling = &sampling, .grammar = grammar};
    if (status == INFER_OK)
        status = infer_generate(own, "a", 1, &settings, ignore_text, NULL);
    infer_grammar_free(grammar);
    infer_model_free(own);
    return status;
}

static void any_allocation_may_fail(void **state) {
    (void)state;
    sweep_allocation_failures(generate_under_grammar, NULL);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_reply_is_the_same_in_a_crowd_with_drafts_and_when_recomputed),
        TEST(a_request_keeps_its_grammar_and_biases),
        TEST(logprobs_stay_the_models_own),
        TEST(a_dead_end_fails_that_request_alone),
        TEST(a_finished_grammar_stops_even_if_no_token_can_say_so),
        TEST(bad_arguments_are_refused),
        TEST(threads_may_make_a_models_first_grammars_together),
        cmocka_unit_test(any_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
