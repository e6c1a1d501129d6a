/* Hosts under which a dependency, left to itself, would end or hang the process. */
#include <locale.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "host.h"

enum {
    N_THREADS = 3,
    PATIENCE_SECONDS = 120
};

/* ---- OpenMP ---- */

typedef struct replay {
    infer_model *model;
    infer_engine *engine;
    reply expected;
    int32_t n_matching;
} replay;

static replay begin_replay(void) {
    replay r = {load_model(tiny_model_path("qwen3").text, (infer_model_options){.n_threads = N_THREADS})};
    r.engine = create_engine(r.model, (infer_engine_options){0});
    const infer_request request = make_request(0, 40, 4);
    r.expected = run_request(r.engine, request);
    submit(r.engine, &request);
    return r;
}

static void *finish_replay(void *user) {
    replay *r = user;
    while (infer_engine_get_stats(r->engine)->n_requests > 0 &&
           infer_engine_step(r->engine, NULL) == INFER_OK)
        for (const infer_event *event; (event = infer_engine_next_event(r->engine));)
            r->n_matching +=
                event->kind == INFER_EVENT_TOKEN && event->token == r->expected.tokens[r->n_matching];
    infer_engine_free(r->engine);
    infer_model_free(r->model);
    return NULL;
}

static void an_engine_moves_to_a_thread_that_can_have_no_workers(void **state) {
    (void)state;
    replay r = begin_replay();
    pthread_attr_t usual, impossible;
    pthread_getattr_default_np(&usual);
    pthread_attr_init(&impossible);
    pthread_attr_setstacksize(&impossible, (size_t)1 << 60);
    assert_int_equal(pthread_setattr_default_np(&impossible), 0);
    run_on_small_stack(finish_replay, &r);
    pthread_setattr_default_np(&usual);
    pthread_attr_destroy(&impossible);
    pthread_attr_destroy(&usual);
    assert_int_equal(r.n_matching, r.expected.n_tokens);
}

static void an_engine_goes_on_in_a_forked_child(void **state) {
    (void)state;
    replay r = begin_replay();
    const pid_t child = fork();
    if (child == 0) {
        alarm(PATIENCE_SECONDS);
        finish_replay(&r);
        _exit(r.n_matching != r.expected.n_tokens);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    finish_replay(&r);
    assert_int_equal(status, 0);
    assert_int_equal(r.n_matching, r.expected.n_tokens);
}

/* ---- Stacks ---- */

typedef struct compilation {
    infer_status (*compile)(infer_grammar **, const infer_model *, const char *, size_t, uint32_t,
                            infer_error *);
    const char *parts[5];
    int depth;
    const char *complaint;
    str_buffer source;
    infer_error error;
} compilation;

static void *load_compile_and_generate(void *user) {
    compilation *c = user;
    const infer_model_options options = {sizeof options, .context_length = 32, .n_threads = 1};
    infer_model *model;
    infer_grammar *grammar = NULL;
    if (infer_model_load(&model, tiny_model_path("qwen35moe").text, &options, &c->error) == INFER_OK &&
        c->compile(&grammar, model, c->source.data, c->source.length, 0, &c->error) == INFER_OK)
        (void)infer_generate(model, "a", 1, &(infer_request){sizeof(infer_request), .grammar = grammar},
                             ignore_text, &c->error);
    infer_grammar_free(grammar);
    infer_model_free(model);
    return NULL;
}

static void the_deepest_grammars_fit_a_small_stack(void **state) {
    (void)state;
    compilation cases[] = {
        {infer_grammar_from_gbnf, {"root ::= ", "(", "[a]", " [b])*"}, 128},
        {infer_grammar_from_json_schema, {"", "{\"items\":", "{}", "}"}, 127},
        {infer_grammar_from_json_schema, {"{\"const\":", "[", "1", "]", "}"}, 127},
        {infer_grammar_from_json_schema, {"{\"pattern\":\"", "(", "a", "b)", "\"}"}, 127},
        {infer_grammar_from_json_schema, {"{\"const\":", "[", "1", "]", "}"}, 2000, "more than 128 deep"},
    };
    for (compilation *c = cases; c < cases + COUNT(cases); c++) {
        c->source = nest(c->parts, c->depth);
        run_on_small_stack(load_compile_and_generate, c);
        infer_str_release(&c->source);
        if (c->complaint)
            assert_contains(c->error.message, c->complaint);
        else
            assert_string_equal(c->error.message, "");
    }
}

/* ---- Locales ---- */

static void numbers_are_read_whatever_the_decimal_point(void **state) {
    (void)state;
    static const char *const points[] = {"002C", "066B"}; /* a comma, and Pashto's, which has two bytes */
    const char *schema = "{\"const\": 1.5}";
    infer_model *model = load_tiny_model("qwen3");
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    setenv("LOCPATH", scratch_path("").text, 1);
    size_t n_tried = 0;
    for (; n_tried < COUNT(points); n_tried++) {
        char command[2048];
        snprintf(command, sizeof command,
                 "printf 'LC_NUMERIC\\ndecimal_point \"<U%s>\"\\nthousands_sep \"\"\\ngrouping -1\\nEND "
                 "LC_NUMERIC\\n' | localedef -c -f UTF-8 \"$LOCPATH/%s\" 2>/dev/null",
                 points[n_tried], points[n_tried]);
        if (system(command) == -1 || !setlocale(LC_NUMERIC, points[n_tried]))
            break;
        infer_request request = make_request(0, 4, 3);
        infer_grammar *grammar;
        infer_error error;
        assert_ok(infer_grammar_from_json_schema(&grammar, model, schema, strlen(schema), 0, &error), error);
        request.grammar = grammar;
        assert_string_equal(run_request(engine, request).text, "1.5");
        infer_grammar_free(grammar);
        assert_string_not_equal(localeconv()->decimal_point, ".");
    }
    setlocale(LC_NUMERIC, "C");
    infer_engine_free(engine);
    infer_model_free(model);
    if (n_tried < COUNT(points))
        skip(); /* localedef lacks its character maps */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_engine_moves_to_a_thread_that_can_have_no_workers),
        cmocka_unit_test(an_engine_goes_on_in_a_forked_child),
        cmocka_unit_test(the_deepest_grammars_fit_a_small_stack),
        cmocka_unit_test(numbers_are_read_whatever_the_decimal_point),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
