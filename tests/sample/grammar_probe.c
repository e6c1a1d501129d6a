/* Lets the Python suites question grammars. It reads an array of jobs from stdin, and prints their answers.
 *
 *     job:    {"schema": VALUE or "gbnf": TEXT, "texts": [TEXT...], "n_samples": N}
 *     answer: {"status": N, "error": TEXT} or {"accepted": [BOOLEAN...], "samples": [TEXT...]} */
#include <stdio.h>
#include <stdlib.h>

#include "sample/grammar/json_syntax.h"
#include "sample/grammar/matcher.h"
#include "vocabulary.h"

enum {
    MAX_SAMPLE_TOKENS = 600
};

static void require(bool is_true, const char *complaint) {
    if (is_true)
        return;
    fprintf(stderr, "grammar_probe: %s\n", complaint);
    exit(1);
}

static matcher *start(const infer_grammar *grammar) {
    matcher *m;
    require(infer_matcher_create(&m, grammar, NULL) == INFER_OK, "no matcher");
    return m;
}

static bool accepts(const infer_grammar *grammar, str text) {
    matcher *m = start(grammar);
    for (size_t i = 0; i < text.length; i++)
        infer_matcher_accept(m, (uint8_t)text.data[i]);
    const bool is_complete = infer_matcher_is_complete(m);
    require(infer_matcher_status(m, NULL) == INFER_OK, "matching failed");
    infer_matcher_free(m);
    return is_complete;
}

/* Any allowed token, but often one that closes something, so that samples end. */
static infer_token pick(const uint32_t *mask, uint64_t *random) {
    static const infer_token closers[] = {TOKEN_EOS, '"', '}', ']', ',', '@', '.', ':', '/'};
    for (int i = 0; i < 2; i++) {
        const infer_token closer = closers[next_random(random) % COUNT(closers)];
        if (set_has(mask, closer))
            return closer;
    }
    infer_token allowed[N_TOKENS];
    uint32_t n = 0;
    for (infer_token token = 0; token < N_TOKENS; token++)
        if (set_has(mask, token))
            allowed[n++] = token;
    require(n > 0, "a dead end");
    return allowed[next_random(random) % n];
}

/* Adds nothing if it grows too long. */
static void add_sample(json_t *samples, const infer_grammar *grammar, uint64_t *random) {
    matcher *m = start(grammar);
    str_buffer text = {0};
    for (int i = 0; i < MAX_SAMPLE_TOKENS; i++) {
        const uint32_t *mask = infer_matcher_mask(m);
        require(mask, "no mask");
        const token_entry *entry = &grammar->tokens->entries[pick(mask, random)];
        if (entry->role == ROLE_END) {
            require(json_array_append_new(samples, json_stringn(text.data ? text.data : "", text.length)) ==
                        0,
                    "a sample is not UTF-8");
            break;
        }
        require(infer_str_append(&text, entry->text.data, entry->text.length), "no memory");
        infer_matcher_accept(m, (infer_token)(entry - grammar->tokens->entries));
    }
    infer_str_release(&text);
    infer_matcher_free(m);
}

static json_t *answer(const json_t *job, const token_table *tokens, uint64_t *random) {
    const json_t *schema = json_object_get(job, "schema"), *texts = json_object_get(job, "texts");
    grammar_builder *b;
    require(infer_grammar_begin(&b, tokens, NULL, NULL) == INFER_OK, "no builder");
    const grammar_node root = schema ? infer_grammar_schema(b, schema, schema, NULL)
                                     : infer_grammar_gbnf(b, string_of(json_object_get(job, "gbnf")));
    infer_grammar *grammar;
    infer_error error;
    if (infer_grammar_finish(&grammar, b, root, &error) != INFER_OK)
        return json_pack("{si ss}", "status", error.status, "error", error.message);

    json_t *accepted = json_array(), *samples = json_array();
    for (size_t i = 0; i < json_array_size(texts); i++)
        json_array_append_new(accepted, json_boolean(accepts(grammar, string_of(json_array_get(texts, i)))));
    for (json_int_t i = 0; i < json_integer_value(json_object_get(job, "n_samples")); i++)
        add_sample(samples, grammar, random);
    infer_grammar_free(grammar);
    return json_pack("{so so}", "accepted", accepted, "samples", samples);
}

int main(void) {
    str_buffer text = {0};
    char piece[4096];
    while (!feof(stdin) && !ferror(stdin))
        require(infer_str_append(&text, piece, fread(piece, 1, sizeof piece, stdin)), "no memory");
    infer_error fault = {0};
    json_t *jobs, *answers = json_array();
    require(infer_json_read(&jobs, (str){text.data, text.length}, &fault) == INFER_OK, fault.message);
    infer_str_release(&text);
    token_table *tokens = create_test_vocabulary(NULL);
    uint64_t random = 1;
    for (size_t i = 0; i < json_array_size(jobs); i++)
        json_array_append_new(answers, answer(json_array_get(jobs, i), tokens, &random));
    const int status = json_dumpf(answers, stdout, JSON_COMPACT);
    infer_token_table_free(tokens);
    json_decref(answers);
    json_decref(jobs);
    return status != 0;
}
