#include "engine/grammar.h"

#include <stdatomic.h>

#include "base/float_mode.h"
#include "base/json.h"
#include "engine/model.h"
#include "engine/options.h"

static token_entry describe_token(const void *vocabulary, infer_token token) {
    const infer_model *model = vocabulary;
    const tokenizer *t = model->tokenizer;
    if (!model_has_text_for(model, token))
        return (token_entry){{"", 0}, ROLE_CONTROL};
    return (token_entry){infer_tokenizer_text(t, token), infer_tokenizer_ends_generation(t, token) ? ROLE_END
                                                         : infer_tokenizer_is_silent(t, token) ? ROLE_CONTROL
                                                         : infer_tokenizer_is_added(t, token)  ? ROLE_ADDED
                                                                                               : ROLE_TEXT};
}

/* Threads that come first together each make one, and all but one throw theirs away. */
static const token_table *find_token_table(const infer_model *model) {
    token_table *_Atomic *shared = &((infer_model *)model)->grammar_tokens;
    token_table *table = atomic_load(shared);
    if (table)
        return table;
    token_table *made =
        infer_token_table_create(model->info.n_vocab, describe_token, model, model->allocator);
    if (atomic_compare_exchange_strong(shared, &table, made))
        return made;
    infer_token_table_free(made);
    return table;
}

infer_status infer_grammar_begin_for_model(grammar_builder **out, const infer_model *model,
                                           infer_error *error) {
    *out = NULL;
    if (!model->tokenizer)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "a grammar needs a model with a tokenizer");
    const token_table *table = find_token_table(model);
    return table ? infer_grammar_begin(out, table, model->allocator, error)
                 : FAIL_MEMORY(error, "indexing the vocabulary");
}

static grammar_node read_schema(grammar_builder *b, str source) {
    json_t *schema;
    infer_error fault;
    if (infer_json_read(&schema, str_without_bom(source), &fault) != INFER_OK)
        return infer_grammar_fail(b, fault.status, "%s", fault.message);
    const grammar_node root = infer_grammar_schema(b, schema, schema, NULL);
    json_decref(schema);
    return root;
}

static infer_status compile(infer_grammar **out, const infer_model *model, str source,
                            grammar_node (*read)(grammar_builder *, str), infer_error *error) {
    if (source.length > MAX_GRAMMAR_SOURCE_BYTES)
        return FAIL(error, INFER_ERROR_ARGUMENT, "a grammar or schema may have %d bytes, and this has %zu",
                    MAX_GRAMMAR_SOURCE_BYTES, source.length);
    grammar_builder *b;
    TRY(infer_grammar_begin_for_model(&b, model, error));
    const fenv_t host_mode = enter_default_mode(); /* must not sway how numbers are read */
    const grammar_node root = read(b, source);
    fesetenv(&host_mode);
    return infer_grammar_finish(out, b, root, error);
}

infer_status infer_grammar_from_gbnf(infer_grammar **out, const infer_model *model, const char *text,
                                     size_t length, uint32_t flags, infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    REQUIRE_ARGUMENT(error, model);
    REQUIRE_ARGUMENT(error, text);
    TRY(infer_options_check_flags(__func__, flags, 0, error));
    return compile(out, model, (str){text, length}, infer_grammar_gbnf, error);
}

infer_status infer_grammar_from_json_schema(infer_grammar **out, const infer_model *model, const char *text,
                                            size_t length, uint32_t flags, infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    REQUIRE_ARGUMENT(error, model);
    REQUIRE_ARGUMENT(error, text);
    TRY(infer_options_check_flags(__func__, flags, 0, error));
    return compile(out, model, (str){text, length}, read_schema, error);
}
