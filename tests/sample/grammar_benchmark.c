/* grammar_benchmark MODEL.gguf: what a grammar adds to the choice of a token, on that model's vocabulary.
 * Each reply is a fixed text, and the logits are noise in which its next token stands highest. */
#include <stdio.h>
#include <stdlib.h>

#include "common/clock.h"
#include "sample/sampler.h"
#include "vocabulary.h"

#define PROSE                                                                                                \
    "The river rises in the hills north of the town, and for most of the year it is shallow enough to "      \
    "wade. "                                                                                                 \
    "In spring it floods the meadows, which is why the old road keeps to the ridge and the mill stands on "  \
    "stilts."
#define RECORD(text_schema)                                                                                  \
    "{\"properties\": {\"name\": {\"type\": \"string\"}, \"year\": {\"type\": \"integer\", \"minimum\": 0}," \
    " \"kind\": {\"enum\": [\"river\", \"lake\"]}, \"seen\": {\"format\": \"date\"}, \"text\": " text_schema \
    "}}"
#define REPLY                                                                                                \
    "{\"name\": \"Wend\", \"year\": 1874, \"kind\": \"river\", \"seen\": \"2024-02-29\", \"text\": \"" PROSE \
    "\"}"

static const struct example {
    const char *name, *source, *reply;
} examples[] = {
    {"free text", "root ::= .*", PROSE},
    {"any JSON", "{}", REPLY},
    {"a record", RECORD("{\"type\": \"string\"}"), REPLY},
    {"with maxLength", RECORD("{\"maxLength\": 500}"), REPLY},
    {"and a pattern", RECORD("{\"maxLength\": 500, \"pattern\": \"^([A-Z][^.]*[.] ?)+$\"}"), REPLY},
};

static infer_error error;

static void check(infer_status status) {
    if (status == INFER_OK)
        return;
    fprintf(stderr, "grammar_benchmark: %s\n", error.message);
    exit(1);
}

/* In microseconds for each token, over one request. `grammar` may be NULL. */
static double time_reply(const infer_model *model, const infer_grammar *grammar, const char *reply,
                         const infer_sampling *sampling) {
    const int32_t n_vocab = infer_model_get_info(model)->n_vocab;
    infer_prompt *prompt;
    sampler *s;
    matcher *m = NULL;
    check(infer_prompt_from_text(&prompt, model, reply, strlen(reply), INFER_TEXT_NO_BOS, &error));
    check(infer_sampler_create(&s, n_vocab, NULL, &error));
    size_t n_tokens;
    const infer_token *tokens = infer_prompt_tokens(&n_tokens, prompt);
    float *logits = infer_alloc(NULL, (size_t)n_vocab, sizeof *logits);
    check(logits ? INFER_OK : FAIL_MEMORY(&error, "the logits"));
    uint64_t random = 1;
    for (int32_t i = 0; i < n_vocab; i++)
        logits[i] = (float)next_random(&random) * 0x1p-28f;

    const double start = seconds_now();
    if (grammar)
        check(infer_matcher_create(&m, grammar, &error));
    for (size_t i = 0; i < n_tokens; i++) {
        logits[tokens[i]] += 30;
        if (infer_sampler_choose_matching(s, sampling, m, logits, tokens, i) != tokens[i])
            check(FAIL(&error, INFER_ERROR_UNSUPPORTED,
                       "token %zu was not chosen; does the tokenizer add a space?", i));
        logits[tokens[i]] -= 30;
        if (m)
            infer_matcher_accept(m, tokens[i]);
    }
    infer_matcher_free(m);
    const double seconds = seconds_now() - start;
    infer_release(NULL, logits);
    infer_sampler_free(s);
    infer_prompt_free(prompt);
    return 1e6 * seconds / (double)n_tokens;
}

static double compile(infer_grammar **out, const infer_model *model, const char *source) {
    const double start = seconds_now();
    check((*source == '{' ? infer_grammar_from_json_schema
                          : infer_grammar_from_gbnf)(out, model, source, strlen(source), 0, &error));
    return 1e3 * (seconds_now() - start);
}

int main(int argc, char **argv) {
    check(argc == 2 ? INFER_OK : FAIL(&error, INFER_ERROR_ARGUMENT, "name a model or a vocabulary"));
    infer_model *model;
    const infer_model_options options = {sizeof options, .flags = INFER_MODEL_VOCABULARY_ONLY};
    check(infer_model_load(&model, argv[1], &options, &error));
    infer_grammar *grammar;
    printf("%d tokens, indexed in %.0f ms\n", infer_model_get_info(model)->n_vocab,
           compile(&grammar, model, "root ::= ."));
    infer_grammar_free(grammar);

    const infer_sampling settings[] = {
        {0}, {.temperature = 0.8f, .top_k = 40, .top_p = 0.95f}, {.temperature = 0.8f, .top_p = 0.95f}};
    printf("%-16s%12s%12s%12s%12s\n", "", "compile, ms", "greedy, us", "top-k, us", "top-p, us");
    for (const struct example *e = examples; e < examples + COUNT(examples); e++) {
        printf("%-16s%12.2f", e->name, compile(&grammar, model, e->source));
        for (const infer_sampling *s = settings; s < settings + COUNT(settings); s++)
            printf("%12.0f", time_reply(model, grammar, e->reply, s) - time_reply(model, NULL, e->reply, s));
        printf("\n");
        infer_grammar_free(grammar);
    }
    infer_model_free(model);
    return 0;
}
