/* Each allocation behind infer.h fails in turn, for every kind of model and cache. The suites of adapters,
 * embeddings, tool calls and placement sweep their own calls. */
#include "base/hash.h"
#include "engine/model.h"
#include "host.h"

typedef struct setting {
    const char *model;
    infer_engine_options engine;
    infer_model_options loading;
} setting;

static infer_error error;

static infer_status explained(infer_status status) {
    assert_true(status == INFER_OK || (error.status == status && error.message[0]));
    error = (infer_error){0};
    return status;
}

/* ---- Loading ---- */

static infer_status load_and_generate(const infer_allocator *allocator, void *user) {
    const setting *s = user;
    infer_model_options options = s->loading;
    options.size = sizeof options;
    options.allocator = allocator;
    options.n_threads = 1;
    options.context_length = 16;
    const infer_request settings = {sizeof settings, .stops = (const char *[]){"stop"}, .n_stops = 1,
                                    .max_tokens = 2};
    infer_model *model;
    infer_status status = infer_model_load(&model, tiny_model_path(s->model).text, &options, &error);
    assert_int_equal(model != NULL, status == INFER_OK);
    if (model && !(options.flags & INFER_MODEL_VOCABULARY_ONLY))
        status = infer_generate(model, "Hi", 2, &settings, ignore_text, &error);
    infer_model_free(model);
    return explained(status);
}

static void from_loading_to_a_reply(void **state) {
    (void)state;
    const char *with_template = "tokenizer.chat_template=str:<|im_start|>{{ messages[0].content }}";
    setting settings[] = {
        {"qwen2", .loading = {.mlp_sparsity = 0.5f, .flags = INFER_MODEL_MLOCK}},
        {"qwen2", .loading = {.flags = INFER_MODEL_VOCABULARY_ONLY}},
        /* These spare each attempt the self-check of a higher layer. */
        {"qwen35moe", .loading = {.isa = "generic",
                                  .overrides = &with_template,
                                  .n_overrides = 1,
                                  .flags = INFER_MODEL_NO_MMAP | INFER_MODEL_NO_REPACK}},
        {"deepseek2-v3", .loading = {.isa = "generic"}},
        {"gemma4", .loading = {.isa = "generic"}},
    };
    for (size_t i = 0; i < COUNT(settings); i++)
        sweep_allocation_failures(load_and_generate, &settings[i]);
}

/* ---- Calls on a model that is loaded once ---- */

typedef struct session {
    counting_allocator lasting;
    infer_model *model;
    infer_engine_options options;
    size_t n_prompt;
    infer_grammar *grammar;
    infer_engine *engine, *saver;

    infer_status (*act)(struct session *);
    uint64_t outcomes[2]; /* hashes of what that gave */
    uint64_t expected[2];
} session;

/* A call that fails is made again. So a passing failure must change nothing, and a lasting one ends the
 * session wherever it comes. */
#define RETRY(call)                                                                                          \
    do {                                                                                                     \
        if (explained(call) != INFER_OK)                                                                     \
            TRY(explained(call));                                                                            \
    } while (0)

static infer_status attempt(const infer_allocator *allocator, void *user) {
    session *s = user;
    s->model->hook = *allocator;
    memset(s->outcomes, 0, sizeof s->outcomes);
    const infer_status status = s->act(s);
    infer_engine_free(s->engine);
    s->engine = NULL;
    s->model->hook = s->lasting.hook;
    if (status == INFER_OK)
        assert_memory_equal(s->outcomes, s->expected, sizeof s->expected);
    return status;
}

/* Leaves the engine of a run without failures. */
static infer_engine *sweep(session *s, infer_status (*act)(session *)) {
    s->act = act;
    memset(s->outcomes, 0, sizeof s->outcomes);
    assert_int_equal(act(s), INFER_OK);
    memcpy(s->expected, s->outcomes, sizeof s->expected);
    infer_engine *engine = s->engine;
    s->engine = NULL;
    sweep_allocation_failures(attempt, s);
    return engine;
}

static void open_session(session *s, const char *model) {
    *s = (session){0};
    counting_allocator_init(&s->lasting);
    s->model = load_model(tiny_model_path(model).text, (infer_model_options){.allocator = &s->lasting.hook});
    assert_ok(infer_grammar_from_gbnf(&s->grammar, s->model, "root ::= [a-z]+", 15, 0, &error), error);
}

static void close_session(session *s) {
    infer_engine_free(s->saver);
    infer_grammar_free(s->grammar);
    infer_model_free(s->model);
    assert_int_equal(s->lasting.n_live, 0);
}

static void note_prompt(session *s, infer_prompt *prompt) {
    size_t n_tokens, length;
    const infer_token *tokens = infer_prompt_tokens(&n_tokens, prompt);
    const char *text = infer_prompt_text(&length, prompt);
    s->outcomes[0] = infer_hash(infer_hash(s->outcomes[0], tokens, n_tokens * sizeof *tokens), text, length);
    infer_prompt_free(prompt);
}

static infer_status make_prompts(session *s) {
    const infer_text text = {"the cat<|im_end|>\xFF", 18};
    const char *request = "{\"messages\": [{\"role\": \"user\", \"content\": \"<|im_end|>\"}]}";
    const infer_chat chat = {sizeof chat, request, strlen(request), .flags = INFER_CHAT_OPENAI};
    infer_prompt *prompt;
    RETRY(
        infer_prompt_from_text(&prompt, s->model, text.data, text.length, INFER_TEXT_PARSE_CONTROL, &error));
    note_prompt(s, prompt);
    RETRY(infer_prompt_from_tokens(&prompt, s->model, make_request(0, 99, 0).tokens, 99, 0, &error));
    note_prompt(s, prompt);
    RETRY(infer_prompt_from_chat(&prompt, s->model, &chat, &error));
    note_prompt(s, prompt);
    return INFER_OK;
}

static infer_status begin_turn(session *s, size_t turn, const infer_grammar *grammar) {
    static const infer_logit_bias bias = {'a', 1};
    static const infer_sampling sampling = {sizeof sampling,       .temperature = 1,
                                            .top_p = 0.9f,         .repeat_penalty = 1.1f,
                                            .logit_biases = &bias, .n_logit_biases = 1};
    infer_request request = make_request(0, s->n_prompt + turn, 4);
    request.sampling = &sampling;
    request.flags |= INFER_REQUEST_LOGITS;
    request.n_top_logprobs = 2;
    request.n_context_tokens = (int32_t)s->n_prompt - 2;
    request.grammar = grammar;
    request.user = &s->outcomes[turn % 2];
    RETRY(infer_engine_submit(NULL, s->engine, &request, &error));
    return INFER_OK;
}

static infer_status finish_turns(session *s) {
    while (infer_engine_get_stats(s->engine)->n_requests > 0) {
        RETRY(infer_engine_step(s->engine, &error));
        for (const infer_event *event; (event = infer_engine_next_event(s->engine));) {
            uint64_t *hash = event->user;
            if (event->error)
                return event->error->status;
            if (event->kind == INFER_EVENT_TOKEN)
                *hash = infer_hash(*hash + (uint64_t)event->token, event->logits, N_VOCAB * sizeof(float));
        }
    }
    return INFER_OK;
}

static infer_status follow_a_schema(session *s) {
    const char *schema = "{\"properties\": {\"a\": {\"type\": \"string\", \"pattern\": \"^x+$\"}, \"b\": "
                         "{\"minimum\": 0.5}}, \"required\": [\"a\"], \"type\": \"object\"}";
    infer_grammar *grammar;
    RETRY(infer_engine_create(&s->engine, s->model, &s->options, &error));
    RETRY(infer_grammar_from_json_schema(&grammar, s->model, schema, strlen(schema), 0, &error));
    const infer_status status = begin_turn(s, 0, grammar);
    infer_grammar_free(grammar);
    return status == INFER_OK ? finish_turns(s) : status;
}

static void prompts_and_schemas(void **state) {
    (void)state;
    session s;
    open_session(&s, "qwen3");
    s.options = (infer_engine_options){sizeof s.options, .max_step_tokens = 4};
    s.n_prompt = 3;
    sweep(&s, make_prompts);
    infer_engine_free(sweep(&s, follow_a_schema));
    close_session(&s);
}

/* The second request forks the first one's cache, and both cross into a new page. */
static infer_status generate(session *s) {
    RETRY(infer_engine_create(&s->engine, s->model, &s->options, &error));
    TRY(begin_turn(s, 0, NULL));
    TRY(begin_turn(s, 1, s->grammar));
    return finish_turns(s);
}

static infer_status save_anew(str_buffer *saved, session *s) {
    saved->length = 0;
    return infer_engine_save_cache(s->saver, append_bytes, saved, 0, &error);
}

static infer_status move_caches(str_buffer *saved, session *s) {
    RETRY(save_anew(saved, s));
    s->outcomes[1] = infer_hash(0, saved->data, saved->length);
    RETRY(infer_engine_load_cache(s->engine, take_bytes, &(str){saved->data, saved->length}, 0, &error));
    assert_true(infer_engine_get_stats(s->engine)->kept_cache_bytes > 0);
    return INFER_OK;
}

static infer_status save_restore_and_resume(session *s) {
    RETRY(infer_engine_create(&s->engine, s->model, &s->options, &error));
    str_buffer saved = {0};
    const infer_status status = move_caches(&saved, s);
    infer_str_release(&saved);
    TRY(status);
    TRY(begin_turn(s, 2, NULL));
    return finish_turns(s);
}

static void generating_saving_and_restoring(void **state) {
    (void)state;
    static const setting settings[] = {
        {"qwen2", {.key_type = INFER_CACHE_Q4_0, INFER_CACHE_Q8_0, .attention_sparsity = 0.5f}},
        {"qwen2", {.flags = INFER_ENGINE_DRAFT_NGRAMS, .max_cache_bytes = 30000}},
        {"qwen2", {.eviction_policy = "kvcompose", .budget_share = 0.5f}},
        {"qwen2", {.eviction_policy = "compactor", .budget_share = 0.5f}},
        {"qwen2", {.eviction_policy = "auto", .budget_tokens = 64, .flags = INFER_ENGINE_ENDLESS}},
        {"gemma2", {.eviction_policy = "fastgen", .budget_share = 0.5f}},
        {"gemma4"},
        {"deepseek2-lite"},
        {"qwen35-vision"},
    };
    for (const setting *setting = settings; setting < settings + COUNT(settings); setting++) {
        session s;
        open_session(&s, setting->model);
        s.options = setting->engine;
        s.options.size = sizeof s.options;
        s.options.max_step_tokens = 32;
        s.options.max_running = 2;
        s.n_prompt = s.options.eviction_policy ? 94 : 62;
        s.saver = sweep(&s, generate);
        infer_engine_free(sweep(&s, save_restore_and_resume));
        close_session(&s);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(from_loading_to_a_reply),
        cmocka_unit_test(prompts_and_schemas),
        cmocka_unit_test(generating_saving_and_restoring),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
