#include "constraint_flags.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "input.h"

#define FIELD(name) offsetof(constraint_flags, name)

const flag constraint_flag_table[] = {
    {"-j --json-schema", "JSON", "reply in JSON that is valid under this schema; {} allows any", FLAG_TEXT,
     FIELD(schema_text)},
    {"-jf --json-schema-file", "FILE", "read the schema from a file", FLAG_TEXT, FIELD(schema_path)},
    {"--grammar", "GBNF", "reply as this grammar allows", FLAG_TEXT, FIELD(grammar_text)},
    {"--grammar-file", "FILE", "read the grammar from a file", FLAG_TEXT, FIELD(grammar_path)},
    {"-l --logit-bias", "ID+X", "add X to a token's logit, as in 15+1 or 15-inf; may be repeated", FLAG_LIST,
     FIELD(bias_texts)},
    {NULL},
};

static infer_status parse_bias(infer_logit_bias *out, const char *text, infer_error *error) {
    char *sign, *end;
    const long long token = strtoll(text, &sign, 10);
    const float bias = strtof(sign, &end);
    if (*text < '0' || *text > '9' || token > INT32_MAX || (*sign != '+' && *sign != '-') || *end ||
        !(bias < INFINITY))
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "--logit-bias takes a token's id and a signed number, such as 15+1 or 15-inf, not '%s'",
                    text);
    *out = (infer_logit_bias){(infer_token)token, bias};
    return INFER_OK;
}

infer_status constraint_flags_settle(constraint_flags *f, infer_error *error) {
    if (!!f->schema_text + !!f->schema_path + !!f->grammar_text + !!f->grammar_path > 1)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "give only one of --json-schema, --json-schema-file, --grammar and --grammar-file");
    f->biases = infer_alloc(NULL, f->bias_texts.n_items, sizeof *f->biases);
    if (!f->biases)
        return FAIL_MEMORY(error, "the logit biases");
    for (; f->n_biases < f->bias_texts.n_items; f->n_biases++)
        TRY(parse_bias(&f->biases[f->n_biases], f->bias_texts.items[f->n_biases], error));
    if (f->schema_path || f->grammar_path)
        return infer_input_read_text(&f->source, f->schema_path ? f->schema_path : f->grammar_path, error);
    if (f->schema_text || f->grammar_text)
        return input_append_argument(&f->source, f->schema_text ? f->schema_text : f->grammar_text, false,
                                     error);
    return INFER_OK;
}

infer_status constraint_flags_apply(infer_request *request, infer_sampling *sampling, constraint_flags *f,
                                    const infer_model *model, infer_error *error) {
    sampling->logit_biases = f->biases;
    sampling->n_logit_biases = f->n_biases;
    if (!f->source.data)
        return INFER_OK;
    const bool is_schema = f->schema_text || f->schema_path;
    const infer_status status = (is_schema ? infer_grammar_from_json_schema : infer_grammar_from_gbnf)(
        &f->grammar, model, f->source.data, f->source.length, 0, error);
    const char *path = is_schema ? f->schema_path : f->grammar_path;
    if (status != INFER_OK)
        infer_error_prefix(error, "%s",
                           path        ? infer_input_name(path)
                           : is_schema ? "--json-schema"
                                       : "--grammar");
    request->grammar = f->grammar;
    return path && status == INFER_ERROR_ARGUMENT ? INFER_ERROR_FORMAT : status; /* it is no wrong usage */
}

void constraint_flags_release(constraint_flags *f) {
    infer_grammar_free(f->grammar);
    infer_release(NULL, f->biases);
    infer_str_release(&f->source);
}
