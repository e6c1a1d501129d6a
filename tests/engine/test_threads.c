/* All that infer.h lets threads do at once must give what it gives in turn. Under ThreadSanitizer, this also
 * finds the races that change nothing today. */
#include <pthread.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/hash.h"
#include "base/memory.h"
#include "host.h"

static const infer_engine_options engines[] = {
    {.flags = INFER_ENGINE_DRAFT_NGRAMS},
    {.key_type = INFER_CACHE_Q8_0, .attention_sparsity = 0.5f},
    {.eviction_policy = "auto", .budget_share = 0.5f},
    {0}, /* drafts with the model itself */
};

enum {
    N_HOSTS = COUNT(engines)
};

typedef struct commons {
    const char *name; /* of a model and its adapter */
    infer_model *model;
    infer_prompt *chat;
    infer_grammar *grammar;
    infer_adapter *adapter;
} commons;

/* cmocka's checks work on its own thread alone, so a host keeps a hash of all that it saw. */
typedef struct host {
    size_t index;
    commons *shared;
    infer_status (*act)(struct host *);
    infer_engine *engine;
    infer_reply_parser *parser;
    uint64_t seen;
    infer_error error;
} host;

static int note(void *user, const void *bytes, size_t n_bytes) {
    host *h = user;
    h->seen = infer_hash(h->seen, bytes, n_bytes);
    return 0;
}

static int note_text(void *user, const char *text, size_t length) {
    return note(user, text, length);
}

static infer_status load(infer_model **out, const char *name, infer_output output, infer_error *error) {
    const infer_model_options options = {sizeof options, .context_length = 128, .n_threads = 2,
                                         .output = output};
    return infer_model_load(out, tiny_model_path(name).text, &options, error);
}

static infer_status load_adapter(infer_adapter **out, const commons *shared, infer_error *error) {
    char name[64] = "";
    infer_text_append(name, sizeof name, "adapters/%s", shared->name);
    return infer_adapter_load(out, shared->model, tiny_model_path(name).text, 0, error);
}

static infer_status make_chat(infer_prompt **out, const infer_model *model, infer_error *error) {
    const char *request =
        "{\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}], \"tools\": [{\"function\": "
        "{\"name\": \"f\", \"parameters\": {\"properties\": {\"a\": {\"minimum\": 0.5}}}}}], "
        "\"tool_choice\": \"required\"}";
    const str_buffer source = read_file(fixture_path("calls/templates/qwen.jinja").text);
    const infer_chat chat = {sizeof chat,
                             request,
                             strlen(request),
                             .template_source = source.data,
                             .template_source_length = source.length,
                             .flags = INFER_CHAT_OPENAI};
    const infer_status status = infer_prompt_from_chat(out, model, &chat, error);
    infer_release(NULL, source.data);
    return status;
}

/* ---- What each host does, stage by stage ---- */

static infer_status embed_with_a_model_of_its_own(host *h) {
    infer_model *model;
    TRY(load(&model, h->index % 2 ? "bert" : h->shared->name, INFER_OUTPUT_EMBEDDINGS, &h->error));
    float embedding[16];
    const infer_embedding_request settings = {sizeof settings, .n_dimensions = COUNT(embedding)};
    const infer_status status =
        infer_embed(embedding, model, &(infer_text){"a b c", 5}, 1, 0, &settings, &h->error);
    infer_model_free(model);
    TRY(status);
    note(h, embedding, sizeof embedding);
    return INFER_OK;
}

static infer_status generate_with_what_it_makes(host *h) {
    infer_prompt *chat;
    TRY(make_chat(&chat, h->shared->model, &h->error));
    size_t n_tokens;
    const infer_token *tokens = infer_prompt_tokens(&n_tokens, chat);
    note(h, tokens, n_tokens * sizeof *tokens);
    infer_prompt_free(chat);

    infer_grammar *grammar;
    infer_adapter *adapter;
    TRY(infer_grammar_from_chat(&grammar, h->shared->chat, &h->error));
    TRY(load_adapter(&adapter, h->shared, &h->error));
    const infer_request settings = {sizeof settings,
                                    .user = h,
                                    .max_tokens = 3,
                                    .grammar = grammar,
                                    .adapters = &(infer_scaled_adapter){adapter, 1},
                                    .n_adapters = 1};
    const infer_status status = infer_generate(h->shared->model, "a", 1, &settings, note_text, &h->error);
    infer_adapter_free(adapter);
    infer_grammar_free(grammar);
    return status;
}

static infer_status submit_with_what_is_shared(host *h) {
    const commons *shared = h->shared;
    infer_engine_options options = engines[h->index];
    options.size = sizeof options;
    options.max_step_tokens = 32;
    options.draft_model = h->index == N_HOSTS - 1 ? shared->model : NULL;
    TRY(infer_engine_create(&h->engine, shared->model, &options, &h->error));
    TRY(infer_reply_parser_create(&h->parser, shared->chat, &h->error));
    infer_request request = make_request((int32_t)h->index, 70, 20);
    request.flags |= INFER_REQUEST_LOGITS;
    request.grammar = shared->grammar;
    request.adapters = &(infer_scaled_adapter){shared->adapter, 1};
    request.n_adapters = 1;
    return infer_engine_submit(NULL, h->engine, &request, &h->error);
}

static infer_status read_event(host *h, const infer_event *event) {
    if (event->error)
        return FAIL(&h->error, event->error->status, "%s", event->error->message);
    if (event->logits)
        note(h, event->logits, N_VOCAB * sizeof *event->logits);
    TRY(infer_reply_parser_feed(h->parser, event, &h->error));
    for (const infer_delta *delta; (delta = infer_reply_parser_next(h->parser));)
        note(h, delta->text, delta->text_length);
    return INFER_OK;
}

static infer_status finish_while_that_is_freed(host *h) {
    if (h->index == 0) {
        infer_prompt_free(h->shared->chat);
        infer_grammar_free(h->shared->grammar);
        infer_adapter_free(h->shared->adapter);
    }
    while (infer_engine_get_stats(h->engine)->n_requests > 0) {
        TRY(infer_engine_step(h->engine, &h->error));
        for (const infer_event *event; (event = infer_engine_next_event(h->engine));)
            TRY(read_event(h, event));
    }
    TRY(infer_engine_save_cache(h->engine, note, h, 0, &h->error));
    infer_reply_parser_free(h->parser);
    infer_engine_free(h->engine);
    return INFER_OK;
}

/* ---- Stages. Each has new threads, so engines and parsers change hands too. ---- */

static void *run_host(void *user) {
    host *h = user;
    h->act(h);
    return NULL;
}

static void run_stage(host *hosts, infer_status (*act)(host *), bool is_at_once) {
    pthread_t threads[N_HOSTS];
    for (size_t i = 0; i < N_HOSTS; i++) {
        hosts[i].act = act;
        if (is_at_once)
            assert_int_equal(pthread_create(&threads[i], NULL, run_host, &hosts[i]), 0);
        else
            run_host(&hosts[i]);
    }
    for (size_t i = 0; is_at_once && i < N_HOSTS; i++)
        pthread_join(threads[i], NULL);
    for (size_t i = 0; i < N_HOSTS; i++)
        assert_string_equal(hosts[i].error.message, "");
}

static void run_stages(host *hosts, commons *shared, bool is_at_once) {
    infer_error error;
    for (size_t i = 0; i < N_HOSTS; i++)
        hosts[i] = (host){i, shared};
    run_stage(hosts, embed_with_a_model_of_its_own, is_at_once);
    assert_ok(load(&shared->model, shared->name, INFER_OUTPUT_LOGITS, &error), error);
    assert_ok(make_chat(&shared->chat, shared->model, &error), error);
    run_stage(hosts, generate_with_what_it_makes, is_at_once); /* the model's first grammars */
    assert_ok(infer_grammar_from_chat(&shared->grammar, shared->chat, &error), error);
    assert_ok(load_adapter(&shared->adapter, shared, &error), error);
    run_stage(hosts, submit_with_what_is_shared, is_at_once);
    run_stage(hosts, finish_while_that_is_freed, is_at_once);
    infer_model_free(shared->model);
}

static void at_once_as_in_turn(void **state) {
    (void)state;
    static const char *const names[] = {"qwen35", "qwen2moe"};
    setenv("OMP_DYNAMIC", "false", 1);
    (void)make_request(0, 1, 1); /* which fills its text */
    for (size_t i = 0; i < COUNT(names); i++) {
        commons shared = {names[i]};
        host at_once[N_HOSTS], in_turn[N_HOSTS];
        run_stages(at_once, &shared, true);
        run_stages(in_turn, &shared, false);
        for (size_t h = 0; h < N_HOSTS; h++)
            assert_int_equal(at_once[h].seen, in_turn[h].seen);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(at_once_as_in_turn)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
