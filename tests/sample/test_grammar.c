/* Grammars token by token: token terminals, masks, the larger parts, sampling, and limits. The Python suites
 * beside it check which texts the notations mean. */
#include <jansson.h>
#include <math.h>

#include "sample/sampler.h"
#include "support/support.h"
#include "vocabulary.h"

static token_table *tokens;

static const char person[] =
    "{\"properties\": {\"name\": {\"type\": \"string\", \"maxLength\": 9}, \"age\": {\"minimum\": 0.5},"
    " \"tags\": {\"items\": {\"oneOf\": [{\"pattern\": \"^a+b?$\"}, {\"const\": 1}], \"type\": \"string\","
    " \"maxLength\": 3}}}, \"required\": [\"name\"], \"additionalProperties\": {\"enum\": [[1], \"x\"]}}";

static grammar_builder *begin(void) {
    grammar_builder *b;
    infer_error error;
    assert_ok(infer_grammar_begin(&b, tokens, NULL, &error), error);
    return b;
}

/* The matcher is left as the grammar's only owner. */
static matcher *start(grammar_builder *b, grammar_node root) {
    infer_grammar *grammar;
    matcher *m;
    infer_error error;
    assert_ok(infer_grammar_finish(&grammar, b, root, &error), error);
    assert_ok(infer_matcher_create(&m, grammar, &error), error);
    infer_grammar_free(grammar);
    return m;
}

static matcher *start_gbnf(const char *source) {
    grammar_builder *b = begin();
    return start(b, infer_grammar_gbnf(b, str_from(source)));
}

static grammar_node add_schema(grammar_builder *b, const char *source, const json_dialect *dialect) {
    json_t *schema = json_loads(source, 0, NULL);
    assert_non_null(schema);
    const grammar_node node = infer_grammar_schema(b, schema, schema, dialect);
    json_decref(schema);
    return node;
}

static matcher *start_schema(const char *source, const json_dialect *dialect) {
    grammar_builder *b = begin();
    return start(b, add_schema(b, source, dialect));
}

static void feed_token(matcher *m, infer_token token) {
    assert_true(infer_matcher_allows(m, token));
    infer_matcher_accept(m, token);
}

static void feed(matcher *m, const char *text) {
    for (; *text; text++)
        feed_token(m, (uint8_t)*text);
}

static void tokens_match_whole_and_leave_the_text(void **state) {
    (void)state;
    matcher *m = start_gbnf("root ::= <think> !</think>* <[260]> .*");
    assert_false(infer_matcher_allows(m, '<'));
    feed_token(m, TOKEN_THINK);
    feed(m, "</think>\xFF");
    assert_false(infer_matcher_allows(m, TOKEN_PAD) || infer_matcher_allows(m, TOKEN_EOS));
    feed_token(m, TOKEN_END_THINK);
    assert_false(infer_matcher_allows(m, TOKEN_THINK) || infer_matcher_allows(m, TOKEN_PAD));
    feed_token(m, TOKEN_QUOTE); /* not named, so it is text */
    assert_true(infer_matcher_allows(m, TOKEN_EOS) && infer_matcher_allows(m, TOKEN_CALL));
    assert_false(infer_matcher_allows(m, -1) || infer_matcher_allows(m, N_TOKENS));
    infer_matcher_free(m);

    m = start_gbnf("root ::= \"a\" <[98,100-101]> <|pad|>");
    assert_false(infer_matcher_allows(m, TOKEN_AB));
    feed(m, "a");
    assert_false(infer_matcher_allows(m, 'c'));
    feed(m, "e");
    feed_token(m, TOKEN_PAD);
    assert_true(infer_matcher_is_complete(m));
    infer_matcher_free(m);
}

static void a_token_may_be_read_both_whole_and_as_text(void **state) {
    (void)state;
    for (const char *const *end = (const char *const[]){"1", "c2", NULL}; *end; end++) {
        matcher *m = start_gbnf("root ::= !<think> \"1\" | (\"abc\"+ \"2\")");
        feed_token(m, TOKEN_AB);
        feed(m, *end);
        assert_true(infer_matcher_is_complete(m));
        infer_matcher_free(m);
    }
}

static void a_named_end_token_must_end_the_grammar(void **state) {
    (void)state;
    matcher *m = start_gbnf("root ::= <|call|> \"b\" | \"a\" <|call|>");
    assert_false(infer_matcher_allows(m, TOKEN_CALL));
    feed(m, "a");
    assert_false(infer_matcher_allows(m, TOKEN_EOS));
    feed_token(m, TOKEN_CALL);
    infer_matcher_free(m);
}

static void free_text_ends_at_its_first_delimiter(void **state) {
    (void)state;
    for (int may_end = 0; may_end < 2; may_end++) {
        grammar_builder *b = begin();
        const text_exit exits[] = {{str_from("aab"), LITERAL(b, "1")},
                                   {str_from("</think>"), LITERAL(b, "2")}};
        matcher *m = start(b, infer_grammar_free_text(b, exits, 2, may_end));
        feed(m, "ab \xC3\xA9 </think");
        assert_false(infer_matcher_allows(m, '>'));
        assert_int_equal(infer_matcher_is_complete(m), may_end);
        if (may_end)
            feed_token(m, TOKEN_END_THINK);
        else
            feed(m, "aaab");
        assert_false(infer_matcher_is_complete(m) || infer_matcher_allows(m, 'x'));
        feed(m, may_end ? "2" : "1");
        assert_true(infer_matcher_is_complete(m));
        infer_matcher_free(m);
    }
}

static void a_dialect_changes_keys_strings_and_space(void **state) {
    (void)state;
    matcher *m = start_schema(person, &(json_dialect){str_from("<|\"|>"), true, true});
    feed(m, "{name:");
    assert_false(infer_matcher_allows(m, ' ') || infer_matcher_allows(m, '"'));
    feed_token(m, TOKEN_QUOTE);
    feed(m, "\"\n\\<|\"|");
    assert_false(infer_matcher_allows(m, '>'));
    feed_token(m, TOKEN_QUOTE);
    feed(m, ",other:");
    feed_token(m, TOKEN_QUOTE);
    feed(m, "x");
    feed_token(m, TOKEN_QUOTE);
    feed(m, "}");
    assert_true(infer_matcher_is_complete(m));
    infer_matcher_free(m);
}

static void tags_hold_raw_strings_and_nested_json(void **state) {
    (void)state;
    const json_dialect tagged = {.allows_python_constants = true,
                                 .tags = {str_from("<p="), str_from(">\n"), str_from("\n</p>")}};
    matcher *m =
        start_schema("{\"properties\": {\"a\": {\"type\": \"string\"}, \"b\": {\"type\": \"boolean\"},"
                     " \"c\": {\"items\": {\"enum\": [\"x\", null]}}, \"d\": {\"const\": \"y\"}}}",
                     &tagged);
    assert_false(infer_matcher_allows(m, '{'));
    feed(m, "<p=a>\n</p");
    assert_false(infer_matcher_allows(m, '>'));
    feed(m, "\"\\\n\n</p>");
    assert_false(infer_matcher_allows(m, 'x'));
    feed(m, "\n<p=b>\nTrue\n</p>\n<p=c>\n[");
    assert_false(infer_matcher_allows(m, 'N') || infer_matcher_allows(m, 'x'));
    feed(m, "\"x\", null]\n</p>\n<p=d>\ny\n</p>\n");
    assert_true(infer_matcher_is_complete(m));
    infer_matcher_free(m);
}

static void a_refused_part_can_be_replaced(void **state) {
    (void)state;
    grammar_builder *b = begin();
    infer_grammar_begin_attempt(b);
    add_schema(b, "{\"items\": {\"contains\": {}}}", NULL);
    assert_non_null(infer_grammar_error(b));
    assert_true(infer_grammar_end_attempt(b));
    matcher *m = start(b, add_schema(b, "{}", NULL));
    feed(m, "[1]");
    infer_matcher_free(m);
}

static matcher *start_example(int index) {
    return index == 0   ? start_schema(person, NULL)
           : index == 1 ? start_schema("{\"type\": \"array\"}", NULL)
           : index == 2 ? start_gbnf("root ::= (<think> !</think>{0,5} </think> | [a-c\xC3\xA9])* <|call|>?")
                        : start_gbnf("root ::= root root | \"a\" | [^a] \"b\"");
}

/* Whatever shortcut is taken, the token is the one that the plain sampler draws from masked logits. */
static void sampling_is_that_of_the_masked_logits(void **state) {
    (void)state;
    const infer_logit_bias biases[] = {{'"', 2}, {'x', 1}, {'x', -INFINITY}};
    const infer_sampling settings[] = {
        {0},
        {.temperature = 1},
        {.temperature = 0.8f, .top_k = 40, .top_p = 0.95f, .min_p = 0.05f},
        {.temperature = 2, .top_k = 3, .repeat_penalty = 1.5f, .logit_biases = biases, .n_logit_biases = 3},
        {.temperature = 1, .top_p = 0.5f, .frequency_penalty = 0.5f},
    };
    sampler *s;
    assert_int_equal(infer_sampler_create(&s, N_TOKENS, NULL, NULL), INFER_OK);
    uint64_t random = 1;
    for (int run = 0; run < 100; run++) {
        matcher *m = start_example(run % 4);
        infer_sampling sampling = settings[run % COUNT(settings)];
        sampling.seed = (uint64_t)run;
        infer_token history[60];
        for (size_t n = 0; n < COUNT(history); n++) {
            float logits[N_TOKENS], masked[N_TOKENS];
            const uint32_t *mask = infer_matcher_mask(m);
            for (infer_token token = 0; token < N_TOKENS; token++) {
                assert_int_equal(set_has(mask, token), infer_matcher_allows(m, token));
                logits[token] = (float)(next_random(&random) % 64) / 8; /* with ties */
                masked[token] = set_has(mask, token) ? logits[token] : -INFINITY;
            }
            history[n] = infer_sampler_choose_matching(s, &sampling, m, logits, history, n);
            assert_int_equal(history[n], infer_sampler_choose(s, &sampling, masked, history, n));
            if (history[n] < 0) /* the one that fits is banned */
                break;
            feed_token(m, history[n]);
        }
        infer_matcher_free(m);
    }
    infer_sampler_free(s);
}

static void biases_add_up_before_penalties(void **state) {
    (void)state;
    sampler *s;
    assert_int_equal(infer_sampler_create(&s, 3, NULL, NULL), INFER_OK);
    const infer_logit_bias biases[] = {{1, 2}, {1, 2}, {0, -INFINITY}, {1, -INFINITY}, {2, -INFINITY}};
    const float logits[] = {3, 1, 2};
    infer_sampling sampling = {.logit_biases = biases};
    const infer_token expected[] = {0, 0, 1, 1, 2, NO_TOKEN_ALLOWED};
    for (; sampling.n_logit_biases < COUNT(expected); sampling.n_logit_biases++)
        assert_int_equal(infer_sampler_choose(s, &sampling, logits, NULL, 0),
                         expected[sampling.n_logit_biases]);
    sampling = (infer_sampling){.repeat_penalty = 2, .logit_biases = biases, .n_logit_biases = 2};
    assert_int_equal(infer_sampler_choose(s, &sampling, logits, (const infer_token[]){1}, 1),
                     0); /* 5/2 < 3 */
    assert_int_equal(infer_sampler_top_needed(s, &sampling, 1), INT32_MAX);
    infer_sampler_free(s);
}

static void a_long_reply_keeps_its_place_in_bounded_memory(void **state) {
    (void)state;
    counting_allocator counter;
    counting_allocator_init(&counter);
    grammar_builder *b;
    assert_int_equal(infer_grammar_begin(&b, tokens, &counter.hook, NULL), INFER_OK);
    matcher *m = start(b, add_schema(b, "{\"items\": {\"items\": {\"maxLength\": 50000}}}", NULL));
    feed(m, "[[\"");
    for (int i = 0; i < 50000; i++) {
        assert_true(i % 64 != 0 || set_has(infer_matcher_mask(m), 'a'));
        feed(m, "a");
        assert_true(counter.n_live < 256); /* each holds 32 KiB of states, or is one of a few arrays */
    }
    assert_false(set_has(infer_matcher_mask(m), 'a'));
    feed(m, "\"]]");
    assert_true(infer_matcher_is_complete(m));
    infer_matcher_free(m);
    assert_int_equal(counter.n_live, 0);
}

static void boundless_ambiguity_ends_in_an_error(void **state) {
    (void)state;
    matcher *m = start_gbnf("root ::= root{2,40} | \"a\"");
    for (int i = 0; i < 100000 && infer_matcher_status(m, NULL) == INFER_OK; i++)
        infer_matcher_accept(m, 'a');
    infer_error error;
    assert_int_equal(infer_matcher_status(m, &error), INFER_ERROR_UNSUPPORTED);
    assert_contains(error.message, "too ambiguous");
    assert_false(infer_matcher_allows(m, 'a') || infer_matcher_is_complete(m) || infer_matcher_mask(m));
    infer_matcher_free(m);
}

#define TAGGED(kind)                                                                                         \
    "{\"properties\": {\"kind\": {\"enum\": [0, 1], \"const\": " kind "}}, \"required\": [\"kind\"]}"

static infer_status compile_and_follow(const infer_allocator *allocator, void *user) {
    (void)user;
    token_table *table = create_test_vocabulary(allocator);
    grammar_builder *b = NULL;
    infer_grammar *grammar = NULL;
    matcher *m = NULL;
    infer_status status = table ? infer_grammar_begin(&b, table, allocator, NULL) : INFER_ERROR_MEMORY;
    if (status == INFER_OK) {
        const grammar_node tagged = add_schema(b, "{\"oneOf\": [" TAGGED("0") ", " TAGGED("1") "]}", NULL);
        const text_exit exit = {str_from("=>"), add_schema(b, person, NULL)};
        const grammar_node opening = infer_grammar_gbnf(b, str_from("root ::= x{2}\nx ::= [a-c] | !<think>"));
        const grammar_node rest = infer_grammar_free_text(b, &exit, 1, false);
        status = infer_grammar_finish(&grammar, b, SEQUENCE(b, opening, rest, OPTIONAL(b, tagged)), NULL);
    }
    if (status == INFER_OK)
        status = infer_matcher_create(&m, grammar, NULL);
    for (const char *c = "ab =>{\"name\":\"x\"}"; status == INFER_OK && *c; c++) {
        infer_matcher_mask(m);
        infer_matcher_accept(m, *c);
        status = infer_matcher_status(m, NULL);
    }
    assert_true(status != INFER_OK || infer_matcher_is_complete(m));
    infer_matcher_free(m);
    infer_grammar_free(grammar);
    infer_token_table_free(table);
    return status;
}

static void any_allocation_may_fail(void **state) {
    (void)state;
    sweep_allocation_failures(compile_and_follow, NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_match_whole_and_leave_the_text),
        cmocka_unit_test(a_token_may_be_read_both_whole_and_as_text),
        cmocka_unit_test(a_named_end_token_must_end_the_grammar),
        cmocka_unit_test(free_text_ends_at_its_first_delimiter),
        cmocka_unit_test(a_dialect_changes_keys_strings_and_space),
        cmocka_unit_test(tags_hold_raw_strings_and_nested_json),
        cmocka_unit_test(a_refused_part_can_be_replaced),
        cmocka_unit_test(sampling_is_that_of_the_masked_logits),
        cmocka_unit_test(biases_add_up_before_penalties),
        cmocka_unit_test(a_long_reply_keeps_its_place_in_bounded_memory),
        cmocka_unit_test(boundless_ambiguity_ends_in_an_error),
        cmocka_unit_test(any_allocation_may_fail),
    };
    tokens = create_test_vocabulary(NULL);
    const int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    infer_token_table_free(tokens);
    return n_failed;
}
