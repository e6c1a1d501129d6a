/* GBNF and JSON Schema, and replies under them. An input is a notation, a number of detours, the source and
 * a reply. Where the grammar refuses the reply's next byte, a detour takes a token from the mask instead. */
#include "fuzz/harness.h"

#include "base/json.h"
#include "sample/grammar/matcher.h"
#include "sample/vocabulary.h"

typedef enum notation {
    GBNF,
    SCHEMA,
    SCHEMA_WITH_BARE_KEYS,
    SCHEMA_IN_TAGS,
    N_NOTATIONS
} notation;

static token_table *tokens;

void set_up_target(void) {
    tokens = create_test_vocabulary(NULL);
}

static grammar_node read_schema(grammar_builder *b, notation kind, str source) {
    const json_dialect dialects[N_NOTATIONS] = {
        [SCHEMA_WITH_BARE_KEYS] = {str_from("<|\"|>"), .has_bare_keys = true, .is_compact = true},
        [SCHEMA_IN_TAGS] = {.allows_python_constants = true,
                            .tags = {str_from("<p="), str_from(">\n"), str_from("\n</p>")}}};
    json_t *schema;
    infer_error error = {0};
    const grammar_node root = CREATED(schema, infer_json_read(&schema, source, &error), &error)
                                  ? infer_grammar_schema(b, schema, schema, &dialects[kind])
                                  : GRAMMAR_NOTHING;
    json_decref(schema);
    return root;
}

static infer_grammar *compile(notation kind, str source) {
    grammar_builder *b;
    infer_grammar *grammar;
    infer_error error = {0};
    assert_ok(infer_grammar_begin(&b, tokens, fuzz_allocator, &error), error);
    const grammar_node root = kind == GBNF ? infer_grammar_gbnf(b, source) : read_schema(b, kind, source);
    return CREATED(grammar, infer_grammar_finish(&grammar, b, root, &error), &error) ? grammar : NULL;
}

static bool is_sound(const matcher *m) {
    infer_error error = {0};
    return succeeded(infer_matcher_status(m, &error), &error);
}

/* The mask must hold just the tokens that are allowed one by one. -1 if there is none. */
static infer_token pick_from_mask(matcher *m, uint8_t choice) {
    const uint32_t *mask = infer_matcher_mask(m);
    infer_token allowed[N_TOKENS];
    size_t n_allowed = 0;
    for (infer_token token = 0; mask && token < N_TOKENS; token++) {
        const bool is_allowed = infer_matcher_allows(m, token);
        assert_true(is_allowed == set_has(mask, token) || !is_sound(m));
        if (is_allowed)
            allowed[n_allowed++] = token;
    }
    return n_allowed > 0 ? allowed[n_allowed - 1 - choice % n_allowed] : -1;
}

static void walk(str_buffer *text, matcher *m, str reply, int n_detours, bool may_get_stuck) {
    for (size_t at = 0; at < reply.length; at++) {
        infer_token token = (uint8_t)reply.data[at];
        if (!infer_matcher_allows(m, token)) {
            if (n_detours-- == 0)
                return;
            token = pick_from_mask(m, (uint8_t)token);
            assert_true(token >= 0 || may_get_stuck || !is_sound(m));
        }
        if (token < 0 || tokens->entries[token].role == ROLE_END)
            return;
        infer_matcher_accept(m, token);
        assert_true(
            infer_str_append(text, tokens->entries[token].text.data, tokens->entries[token].text.length));
    }
}

static void assert_bytes_match(const infer_grammar *grammar, str text, bool is_complete) {
    matcher *m;
    infer_error error;
    assert_ok(infer_matcher_create(&m, grammar, &error), error);
    for (size_t i = 0; i < text.length; i++)
        infer_matcher_accept(m, (uint8_t)text.data[i]);
    assert_true(infer_matcher_is_complete(m) == is_complete || !is_sound(m));
    infer_matcher_free(m);
}

/* Jansson has limits that JSON has not. */
static void assert_is_json(str text) {
    json_error_t fault;
    json_t *value = json_loadb(text.data, text.length,
                               JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &fault);
    if (!value && json_error_code(&fault) != json_error_null_byte_in_key &&
        json_error_code(&fault) != json_error_stack_overflow)
        fail_msg("%s in %.*s", fault.text, STR_ARGS(text));
    json_decref(value);
}

static void follow(const infer_grammar *grammar, notation kind, str reply, int n_detours) {
    matcher *m;
    infer_error error = {0};
    if (!CREATED(m, infer_matcher_create(&m, grammar, &error), &error))
        return;
    str_buffer written = {0};
    walk(&written, m, reply, n_detours, grammar->named);
    const str text = {written.data ? written.data : "", written.length};
    const bool is_complete = infer_matcher_is_complete(m);
    if (n_detours > 0 && !grammar->named && is_sound(m))
        assert_bytes_match(grammar, text, is_complete);
    assert_true(!is_complete || grammar->named || is_utf8(text));
    if (is_complete && kind == SCHEMA)
        assert_is_json(text);
    infer_str_release(&written);
    infer_matcher_free(m);
}

void fuzz_one(str input) {
    const notation kind = take_byte(&input) % N_NOTATIONS;
    const int n_detours = take_byte(&input) % 8;
    infer_grammar *grammar = compile(kind, take_part(&input));
    if (grammar)
        follow(grammar, kind, take_part(&input), n_detours);
    infer_grammar_free(grammar);
}
