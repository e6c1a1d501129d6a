#include "settings.h"

#include <math.h>
#include <stdlib.h>

#include "../random.h"

enum {
    MAX_CHOICES = 128,
    MAX_STOPS = 256,
    MAX_STOP_BYTES = 1024,
    MAX_BIAS = 100 /* and its negative is a ban */
};

static const unsupported_field unsupported[] = {
    /* llama.cpp's */
    {"typical_p", "1"},
    {"top_n_sigma", "-1", "0"},
    {"adaptive_target", "-1"},
    {"n_indent", "0"},
    {"t_max_predict_ms", "-1", "0"},
    {"reasoning_budget_tokens", "-1"},
    {"thinking_budget_tokens", "-1"},
    {"mirostat", "0"},
    {"dry_multiplier", "0"},
    {"xtc_probability", "0"},
    {"dynatemp_range", "0"},
    {"n_probs", "0"},
    {"post_sampling_probs", "false"},
    {"grammar_lazy", "false"},
    /* vLLM's */
    {"min_tokens", "0"},
    {"use_beam_search", "false"},
    {"stop_token_ids", "[]"},
    {"include_stop_str_in_output", "false"},
    {"skip_special_tokens", "true"},
    {"bad_words", "[]"},
    {"allowed_token_ids"},
    {"prompt_logprobs"},
    {"truncate_prompt_tokens"},
    {"guided_json"},
    {"guided_regex"},
    {"guided_choice"},
    {"guided_grammar"},
    {"structured_outputs"},
    {NULL},
};

/* ---- Sampling ---- */

static infer_status read_seed(uint64_t *seed, const service *service, const json_t *request,
                              infer_error *error) {
    const json_t *given = field_get(request, "seed");
    if (given && !json_is_integer(given))
        return REFUSE(error, "seed: must be an integer");
    if (given && json_integer_value(given) != -1)
        *seed = (uint64_t)json_integer_value(given);
    else if (given || !service->has_seed)
        *seed = random_bits();
    return INFER_OK;
}

static infer_status read_sampling(infer_sampling *s, const json_t *request, infer_error *error) {
    const char *repeat =
        field_spelling(request, (const char *[]){"repeat_penalty", "repetition_penalty", NULL});
    TRY(field_float(&s->temperature, request, "temperature", 0, 100, error));
    TRY(field_int(&s->top_k, request, "top_k", -1, INT32_MAX, error));
    TRY(field_float(&s->top_p, request, "top_p", 0, 1, error));
    TRY(field_float(&s->min_p, request, "min_p", 0, 1, error));
    TRY(field_float(&s->presence_penalty, request, "presence_penalty", -2, 2, error));
    TRY(field_float(&s->frequency_penalty, request, "frequency_penalty", -2, 2, error));
    TRY(field_float(&s->repeat_penalty, request, repeat, 0, 100, error));
    return field_int(&s->penalty_window, request, "repeat_last_n", -1, INT32_MAX, error);
}

/* llama.cpp's list of stages. Those that we lack are off unless their own fields say otherwise. */
static infer_status check_order(const json_t *request, infer_error *error) {
    static const char *const ours[] = {"top_k", "top_p", "min_p", "temperature"};
    const json_t *given = field_get(request, "samplers");
    size_t n_found = 0;
    for (size_t i = 0; i < json_array_size(given) && n_found < COUNT(ours); i++)
        n_found += str_is(string_of(json_array_get(given, i)), ours[n_found]);
    if (given && n_found < COUNT(ours))
        return REFUSE(error, "samplers: must list top_k, top_p, min_p and temperature, in that order");
    return INFER_OK;
}

static infer_status read_bias(infer_logit_bias *out, int64_t token, const json_t *bias, int32_t n_vocab,
                              infer_error *error) {
    if (token < 0 || token >= n_vocab)
        return REFUSE(error, "logit_bias: each token must be a number from 0 to %d", n_vocab - 1);
    const double value = json_is_false(bias)    ? -MAX_BIAS
                         : json_is_number(bias) ? json_number_value(bias)
                                                : NAN;
    if (!(fabs(value) <= MAX_BIAS))
        return REFUSE(error, "logit_bias: each bias must be a number from %d to %d", -MAX_BIAS, MAX_BIAS);
    *out = (infer_logit_bias){(infer_token)token, value == -MAX_BIAS ? -INFINITY : (float)value};
    return INFER_OK;
}

/* OpenAI's object, or llama.cpp's array of pairs. */
static infer_status read_biases(infer_sampling *s, exchange *x, const json_t *request, infer_error *error) {
    json_t *given = json_object_get(request, "logit_bias"), *item;
    const int32_t n_vocab = x->service->info->n_vocab;
    if (field_get(request, "logit_bias") && !json_is_object(given) && !json_is_array(given))
        return REFUSE(error, "logit_bias: must be an object, from tokens to biases");
    s->n_logit_biases = json_object_size(given) + json_array_size(given);
    if (s->n_logit_biases > (size_t)n_vocab)
        return REFUSE(error, "logit_bias: has more entries than the vocabulary's %d", n_vocab);
    infer_logit_bias *biases;
    TRY(exchange_allocate(&biases, x, s->n_logit_biases, sizeof *biases, error));
    s->logit_biases = biases;
    for (void *entry = json_object_iter(given); entry; entry = json_object_iter_next(given, entry)) {
        int64_t token;
        const bool is_number = infer_parse_int(&token, json_object_iter_key(entry), 0, INT32_MAX);
        TRY(read_bias(biases++, is_number ? token : -1, json_object_iter_value(entry), n_vocab, error));
    }
    for (size_t i = 0; (item = json_array_get(given, i)); i++) {
        const json_t *token = json_array_get(item, 0);
        TRY(read_bias(biases++, json_is_integer(token) ? json_integer_value(token) : -1,
                      json_array_get(item, 1), n_vocab, error));
    }
    return INFER_OK;
}

/* ---- The reply's end ---- */

static infer_status read_stops(infer_request *r, exchange *x, const json_t *request, infer_error *error) {
    const json_t *given = field_get(request, "stop");
    r->n_stops = json_is_array(given) ? json_array_size(given) : given != NULL;
    if (r->n_stops > MAX_STOPS)
        return REFUSE(error, "stop: may have at most %d strings", MAX_STOPS);
    char **stops;
    TRY(exchange_allocate(&stops, x, r->n_stops, sizeof *stops, error));
    r->stops = (const char *const *)stops;
    for (size_t i = 0; i < r->n_stops; i++) {
        const str stop = string_of(json_is_array(given) ? json_array_get(given, i) : given);
        if (!stop.data)
            return REFUSE(error, "stop: must be a string or an array of strings");
        if (stop.length > MAX_STOP_BYTES || strlen(stop.data) < stop.length)
            return REFUSE(error, "stop: a string may have at most %d bytes, and no NUL", MAX_STOP_BYTES);
        TRY(exchange_allocate(&stops[i], x, stop.length + 1, 1, error));
        memcpy(stops[i], stop.data, stop.length);
    }
    return INFER_OK;
}

static infer_status read_length(infer_request *r, const service *service, const json_t *request,
                                int32_t usual, infer_error *error) {
    const int32_t cap = service->max_tokens;
    int32_t n = cap >= 0 ? cap : usual;
    TRY(field_int(&n, request, "n_predict", -1, INT32_MAX, error));
    TRY(field_int(&n, request, "max_tokens", -1, INT32_MAX, error));
    TRY(field_int(&n, request, "max_completion_tokens", -1, INT32_MAX, error));
    n = cap >= 0 && (n < 0 || n > cap) ? cap : n;
    r->max_tokens = n > 0 ? n : 0;
    r->flags |= n == 0 ? INFER_REQUEST_PROMPT_ONLY : 0;
    return INFER_OK;
}

/* ---- Grammars ---- */

infer_status settings_add_grammar(settings *s, infer_grammar *grammar, const char *field,
                                  infer_error *error) {
    if (!grammar)
        return INFER_OK;
    if (s->grammar) {
        infer_grammar_free(grammar);
        return REFUSE(error, "%s: cannot be combined with %s", s->grammar_field, field);
    }
    s->request.grammar = s->grammar = grammar;
    s->grammar_field = field;
    return INFER_OK;
}

/* `schema` may be NULL, for any object. */
static infer_status add_schema(settings *s, const service *service, const json_t *schema, const char *field,
                               infer_error *error) {
    char *text =
        schema ? json_dumps(schema, JSON_ENCODE_ANY | JSON_COMPACT) : strdup("{\"type\":\"object\"}");
    if (!text)
        return FAIL_MEMORY(error, "the schema");
    infer_grammar *grammar;
    const infer_status status =
        infer_grammar_from_json_schema(&grammar, service->model, text, strlen(text), 0, error);
    free(text);
    TRY(blame(field, status, error));
    return settings_add_grammar(s, grammar, field, error);
}

static infer_status read_grammars(settings *s, const service *service, const json_t *request,
                                  infer_error *error) {
    str gbnf = {0};
    infer_grammar *grammar = NULL;
    TRY(field_string(&gbnf, request, "grammar", error));
    if (gbnf.length > 0)
        TRY(blame("grammar",
                  infer_grammar_from_gbnf(&grammar, service->model, gbnf.data, gbnf.length, 0, error),
                  error));
    TRY(settings_add_grammar(s, grammar, "grammar", error));
    const json_t *schema = field_get(request, "json_schema");
    return schema ? add_schema(s, service, schema, "json_schema", error) : INFER_OK;
}

infer_status settings_read_response_format(settings *s, const service *service, const json_t *request,
                                           infer_error *error) {
    const json_t *format = NULL;
    TRY(field_object(&format, request, "response_format", error));
    const str type = string_of(field_get(format, "type"));
    if (!format || str_is(type, "text"))
        return INFER_OK;
    if (str_is(type, "json_object"))
        return add_schema(s, service, field_get(format, "schema"), "response_format", error);
    if (!str_is(type, "json_schema"))
        return REFUSE(error, "response_format.type: must be \"text\", \"json_object\" or \"json_schema\"");
    const json_t *described = field_get(format, "json_schema");
    TRY(field_require(described, "response_format.json_schema.schema", error));
    return add_schema(s, service, field_get(described, "schema"), "response_format", error);
}

/* ---- The rest ---- */

static infer_status read_switches(settings *s, exchange *x, const json_t *request, infer_error *error) {
    const json_t *stream_options = NULL;
    bool ignores_eos = x->service->ignores_eos, may_reuse = true;
    TRY(field_bool(&x->streams, request, "stream", error));
    TRY(field_object(&stream_options, request, "stream_options", error));
    TRY(field_bool(&s->streams_usage, stream_options, "stream_options.include_usage", error));
    TRY(field_bool(&ignores_eos, request, "ignore_eos", error));
    TRY(field_bool(&may_reuse, request, "cache_prompt", error));
    s->request.flags |=
        (ignores_eos ? INFER_REQUEST_IGNORE_EOS : 0) | (may_reuse ? 0 : INFER_REQUEST_NO_REUSE);

    TRY(field_int(&s->n_choices, request, field_spelling(request, (const char *[]){"n", "n_cmpl", NULL}), 1,
                  MAX_CHOICES, error));
    int32_t n_candidates = s->n_choices;
    TRY(field_int(&n_candidates, request, "best_of", 1, INT32_MAX, error));
    return n_candidates == s->n_choices ? INFER_OK
                                        : REFUSE(error, "best_of: is not supported unless it is n");
}

infer_status settings_read(settings *out, exchange *x, const json_t *request, int32_t usual_max_tokens,
                           infer_error *error) {
    const service *service = x->service;
    *out = (settings){{sizeof out->request}, service->sampling, .n_choices = 1};
    TRY(fields_refuse(request, unsupported, error));
    TRY(exchange_choose_model(x, request, error));
    out->request.adapters = x->adapters.items;
    out->request.n_adapters = x->adapters.count;
    TRY(read_switches(out, x, request, error));
    TRY(read_seed(&out->sampling.seed, service, request, error));
    TRY(read_sampling(&out->sampling, request, error));
    TRY(check_order(request, error));
    TRY(read_biases(&out->sampling, x, request, error));
    TRY(read_stops(&out->request, x, request, error));
    TRY(read_length(&out->request, service, request, usual_max_tokens, error));
    return read_grammars(out, service, request, error);
}
