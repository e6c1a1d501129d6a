/* Embeddings and scores through infer.h. The models' suites hold the states themselves to the oracle. */
#include <math.h>

#include "base/memory.h"
#include "host.h"

enum {
    MAX_WIDTH = 512,
    MAX_TOKENS = 100,
    N_TEXTS = 7
};

static infer_error error;

static infer_model *load_for(const char *name, infer_output output) {
    return load_model(tiny_model_path(name).text, (infer_model_options){.output = (int32_t)output});
}

static infer_embedding_request make_text(int32_t topic, size_t n_tokens, infer_pooling pooling) {
    return (infer_embedding_request){sizeof(infer_embedding_request), make_request(topic, n_tokens, 0).tokens,
                                     n_tokens, .pooling = (int32_t)pooling};
}

typedef struct result {
    float *values; /* NULL until the event has come */
    size_t n_values;
    int32_t n_rows, n_cached_tokens;
    float score;
} result;

static infer_request_id submit_text(infer_engine *engine, infer_embedding_request request, result *r) {
    infer_request_id id;
    *r = (result){0};
    request.user = r;
    assert_ok(infer_engine_submit_embedding(&id, engine, &request, &error), error);
    return id;
}

static void read_results(infer_engine *engine) {
    for (const infer_event *event; (event = infer_engine_next_event(engine));) {
        result *r = event->user;
        assert_true(event->kind == INFER_EVENT_FINISHED && event->finish_reason == INFER_FINISH_LENGTH);
        assert_true(!r->values && event->text_length == 0 && !event->error);
        const size_t n_values = (size_t)event->n_embedding_rows * (size_t)event->embedding_width;
        *r = (result){test_malloc(n_values * sizeof(float)), n_values, event->n_embedding_rows,
                      event->n_cached_tokens, event->score};
        memcpy(r->values, event->embedding, n_values * sizeof(float));
    }
}

/* Returns the number of steps. */
static int32_t drain(infer_engine *engine) {
    int32_t n_steps = 0;
    for (; infer_engine_get_stats(engine)->n_requests > 0; n_steps++) {
        assert_true(n_steps < 10000);
        step(engine);
        read_results(engine);
    }
    return n_steps;
}

static result run_text(infer_engine *engine, infer_embedding_request request) {
    result r;
    submit_text(engine, request, &r);
    drain(engine);
    return r;
}

static result run_alone(const infer_model *model, infer_embedding_request request) {
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    const result r = run_text(engine, request);
    infer_engine_free(engine);
    return r;
}

/* Frees what was found. */
static void assert_same_result(result found, result expected) {
    assert_int_equal(found.n_values, expected.n_values);
    assert_memory_equal(found.values, expected.values, expected.n_values * sizeof(float));
    assert_memory_equal(&found.score, &expected.score, sizeof(float));
    test_free(found.values);
}

/* ---- What is computed ---- */

static void assert_unit_multiple(result found, const double *row, size_t width) {
    double length = 0;
    for (size_t i = 0; i < width; i++)
        length = hypot(length, row[i]);
    assert_true(found.n_rows == 1 && found.n_values == width && length > 0);
    for (size_t i = 0; i < width; i++)
        assert_true(fabs(found.values[i] - row[i] / length) < 1e-7);
    test_free(found.values);
}

static void each_pooling_follows_from_the_rows(void **state) {
    (void)state;
    const char *names[] = {"bert", "llama"};
    for (size_t m = 0; m < COUNT(names); m++) {
        infer_model *model = load_for(names[m], INFER_OUTPUT_EMBEDDINGS);
        const size_t width = (size_t)infer_model_get_info(model)->output_width, n_tokens = 37;
        infer_embedding_request request = make_text(0, n_tokens, INFER_POOLING_NONE);
        request.flags = INFER_EMBEDDING_NO_NORMALIZE;
        const result rows = run_alone(model, request);
        assert_true(rows.n_rows == 37 && rows.n_values == n_tokens * width && width <= MAX_WIDTH);

        double mean[MAX_WIDTH] = {0}, first[MAX_WIDTH], last[MAX_WIDTH];
        for (size_t i = 0; i < width; i++) {
            first[i] = rows.values[i];
            last[i] = rows.values[(n_tokens - 1) * width + i];
            for (size_t row = 0; row < n_tokens; row++)
                mean[i] += rows.values[row * width + i];
        }
        assert_unit_multiple(run_alone(model, make_text(0, n_tokens, INFER_POOLING_MEAN)), mean, width);
        assert_unit_multiple(run_alone(model, make_text(0, n_tokens, INFER_POOLING_FIRST)), first, width);
        assert_unit_multiple(run_alone(model, make_text(0, n_tokens, INFER_POOLING_LAST)), last, width);
        request = make_text(0, n_tokens, INFER_POOLING_DEFAULT);
        request.n_dimensions = 9;
        assert_unit_multiple(run_alone(model, request), m == 0 ? mean : last, 9);
        test_free(rows.values);
        infer_model_free(model);
    }
}

static void a_file_says_what_it_is_for(void **state) {
    (void)state;
    const struct {
        const char *name, *override;
        infer_output output;
        infer_pooling pooling;
    } cases[] = {
        {"llama", NULL, INFER_OUTPUT_LOGITS, INFER_POOLING_LAST},
        {"llama", "llama.pooling_type=int:1", INFER_OUTPUT_EMBEDDINGS, INFER_POOLING_MEAN},
        {"bert", "bert.pooling_type=int:0", INFER_OUTPUT_EMBEDDINGS, INFER_POOLING_MEAN},
        {"bert", "bert.pooling_type=int:2", INFER_OUTPUT_EMBEDDINGS, INFER_POOLING_FIRST},
        {"bert", "bert.pooling_type=int:3", INFER_OUTPUT_EMBEDDINGS, INFER_POOLING_LAST},
        {"bert-reranker", NULL, INFER_OUTPUT_SCORES, INFER_POOLING_RANK},
        {"qwen3-reranker", NULL, INFER_OUTPUT_SCORES, INFER_POOLING_RANK},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        const infer_model_options options = {.overrides = &cases[i].override,
                                             .n_overrides = !!cases[i].override};
        infer_model *model = load_model(tiny_model_path(cases[i].name).text, options);
        const infer_model_info *info = infer_model_get_info(model);
        assert_int_equal(info->output, cases[i].output);
        assert_int_equal(info->pooling, cases[i].pooling);
        assert_int_equal(info->is_bidirectional != 0, cases[i].name[0] == 'b');
        infer_model_free(model);
    }
}

static void a_score_is_the_only_output_or_the_chance_of_yes(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("bert-reranker");
    result r = run_alone(model, make_text(0, 20, INFER_POOLING_RANK));
    assert_true(r.n_values == 1 && r.score == r.values[0] && fabsf(r.score) != 1);
    test_free(r.values);
    infer_model_free(model);

    model = load_tiny_model("qwen3-reranker");
    r = run_alone(model, make_text(0, 20, INFER_POOLING_RANK));
    assert_true(r.n_values == 2 && r.values[0] != r.values[1]);
    assert_true(fabsf(r.score - expf(r.values[0]) / (expf(r.values[0]) + expf(r.values[1]))) < 1e-6f);
    test_free(r.values);
    infer_model_free(model);
}

/* ---- The same bits ---- */

static const size_t lengths[N_TEXTS] = {MAX_TOKENS, 1, 33, 64, 7, 90, 2};

/* Half of the texts start alike. */
static infer_embedding_request nth_text(size_t i, const infer_model *model) {
    static const infer_pooling poolings[] = {INFER_POOLING_MEAN, INFER_POOLING_LAST, INFER_POOLING_NONE,
                                             INFER_POOLING_LAST, INFER_POOLING_MEAN, INFER_POOLING_FIRST};
    const bool ranks = infer_model_get_info(model)->output == INFER_OUTPUT_SCORES;
    return make_text(i % 3 ? (int32_t)i : 0, lengths[i],
                     ranks ? INFER_POOLING_RANK : poolings[i % COUNT(poolings)]);
}

static uint64_t bytes_for_longest(const infer_model *model) {
    uint64_t limit = 1 << 10;
    for (infer_status status = INFER_ERROR_MEMORY; status != INFER_OK;) {
        infer_engine *engine =
            create_engine(model, (infer_engine_options){.max_cache_bytes = limit += limit / 4});
        const infer_embedding_request longest = nth_text(0, model);
        status = infer_engine_submit_embedding(NULL, engine, &longest, NULL);
        infer_engine_free(engine);
    }
    return limit;
}

static void check_same_bits(const char *name, infer_output output) {
    infer_model *model = load_for(name, output);
    result alone[N_TEXTS], together[N_TEXTS];
    for (size_t i = 0; i < N_TEXTS; i++)
        alone[i] = run_alone(model, nth_text(i, model));
    const bool is_whole = infer_model_get_info(model)->is_bidirectional;
    const infer_engine_options settings[] = {{.n_threads = 3},
                                             {.max_step_tokens = is_whole ? MAX_TOKENS : 13},
                                             {.max_running = 2},
                                             {.max_cache_bytes = bytes_for_longest(model) * 3 / 2}};
    for (size_t s = 0; s < COUNT(settings); s++) {
        infer_engine *engine = create_engine(model, settings[s]);
        for (int round = 0; round < (s == 1 ? 2 : 1); round++) { /* the second meets the first's caches */
            for (size_t i = 0; i < N_TEXTS; i++)
                submit_text(engine, nth_text(i, model), &together[i]);
            drain(engine);
            for (size_t i = 0; i < N_TEXTS; i++)
                assert_same_result(together[i], alone[i]);
        }
        infer_engine_free(engine);
    }
    for (size_t i = 0; i < N_TEXTS; i++)
        test_free(alone[i].values);
    infer_model_free(model);
}

static void results_do_not_depend_on_steps_threads_mates_or_caches(void **state) {
    (void)state;
    check_same_bits("bert", INFER_OUTPUT_EMBEDDINGS);
    check_same_bits("bert-reranker", INFER_OUTPUT_SCORES);
    check_same_bits("qwen3-reranker", INFER_OUTPUT_SCORES);
    check_same_bits("gemma3", INFER_OUTPUT_EMBEDDINGS);
    check_same_bits("qwen35", INFER_OUTPUT_EMBEDDINGS);
}

/* ---- Steps and caches ---- */

static void only_a_decoders_last_token_may_skip_a_prefix(void **state) {
    (void)state;
    const struct {
        const char *name;
        infer_pooling pooling;
        int32_t n_cached;
    } cases[] = {{"qwen3", INFER_POOLING_LAST, 40},
                 {"qwen3", INFER_POOLING_MEAN, 0},
                 {"qwen3", INFER_POOLING_FIRST, 0},
                 {"bert", INFER_POOLING_LAST, 0}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        infer_model *model = load_for(cases[i].name, INFER_OUTPUT_EMBEDDINGS);
        infer_engine *engine = create_engine(model, (infer_engine_options){0});
        test_free(run_text(engine, make_text(0, 40, cases[i].pooling)).values);
        assert_int_equal(infer_engine_get_stats(engine)->cache_bytes == 0,
                         infer_model_get_info(model)->is_bidirectional);
        const result longer = run_text(engine, make_text(0, 50, cases[i].pooling));
        assert_int_equal(longer.n_cached_tokens, cases[i].n_cached);
        assert_same_result(run_alone(model, make_text(0, 50, cases[i].pooling)), longer);
        test_free(longer.values);
        infer_engine_free(engine);
        infer_model_free(model);
    }
}

static void a_step_takes_the_whole_texts_that_fit(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("bert");
    infer_engine *engine = create_engine(model, (infer_engine_options){.max_step_tokens = 60});
    const size_t n_tokens[] = {20, 20, 20, 50, 11, 49};
    const size_t n_done_after[] = {3, 4, 6};
    result results[COUNT(n_tokens)];
    for (size_t i = 0; i < COUNT(n_tokens); i++)
        submit_text(engine, make_text((int32_t)i, n_tokens[i], INFER_POOLING_DEFAULT), &results[i]);
    for (size_t s = 0; s < COUNT(n_done_after); s++) {
        step(engine);
        read_results(engine);
        for (size_t i = 0; i < COUNT(n_tokens); i++)
            assert_int_equal(results[i].values != NULL, i < n_done_after[s]);
    }
    for (size_t i = 0; i < COUNT(n_tokens); i++)
        test_free(results[i].values);

    const infer_embedding_request too_long = make_text(0, 61, INFER_POOLING_DEFAULT);
    assert_int_equal(infer_engine_submit_embedding(NULL, engine, &too_long, &error), INFER_ERROR_CONTEXT);
    assert_contains(error.message, "61 tokens and a step holds 60; raise max_step_tokens");
    infer_engine_free(engine);
    infer_model_free(model);
}

static void the_default_step_holds_a_bidirectional_context(void **state) {
    (void)state;
    const infer_model_options options = {.overrides = (const char *[]){"qwen3.attention.causal=bool:false"},
                                         .n_overrides = 1,
                                         .context_length = 700};
    infer_model *model = load_model(tiny_model_path("qwen3").text, options);
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    result r;
    submit_text(engine, make_text(0, 700, INFER_POOLING_MEAN), &r);
    assert_int_equal(drain(engine), 1);
    test_free(r.values);
    infer_engine_free(engine);
    infer_model_free(model);
}

static void a_cancelled_text_has_no_event_and_leaves_the_others_alone(void **state) {
    (void)state;
    infer_model *model = load_for("llama", INFER_OUTPUT_EMBEDDINGS);
    infer_engine *engine = create_engine(model, (infer_engine_options){.max_step_tokens = 16});
    result finished, half_read, waiting, kept;
    const infer_request_id ids[] = {submit_text(engine, make_text(1, 1, INFER_POOLING_MEAN), &finished),
                                    submit_text(engine, make_text(0, 30, INFER_POOLING_NONE), &half_read)};
    submit_text(engine, make_text(0, 40, INFER_POOLING_MEAN), &kept);
    step(engine);
    infer_engine_cancel(engine, submit_text(engine, make_text(2, 5, INFER_POOLING_LAST), &waiting));
    infer_engine_cancel(engine, ids[0]);
    infer_engine_cancel(engine, ids[1]);
    read_results(engine);
    drain(engine);
    assert_true(!finished.values && !half_read.values && !waiting.values);
    assert_same_result(run_alone(model, make_text(0, 40, INFER_POOLING_MEAN)), kept);
    test_free(kept.values);
    infer_engine_free(engine);
    infer_model_free(model);
}

/* ---- Prompts ---- */

/* In `spelled`, ^ is BOS, $ is EOS, | is SEP, and any other byte is its own token. Frees the prompt. */
static void assert_tokens(infer_prompt *prompt, const char *spelled) {
    char found[64] = "";
    size_t n_tokens;
    const infer_token *tokens = infer_prompt_tokens(&n_tokens, prompt);
    assert_true(n_tokens < sizeof found);
    for (size_t i = 0; i < n_tokens; i++)
        found[i] = (char)(tokens[i] >= TOKEN_END_OF_TEXT ? "^|$"[tokens[i] - TOKEN_END_OF_TEXT] : tokens[i]);
    assert_string_equal(found, spelled);
    infer_prompt_free(prompt);
}

static infer_text text(const char *string) {
    return (infer_text){string, strlen(string)};
}

static infer_prompt *make_pair(const infer_model *model, const char *query, const char *document,
                               uint32_t flags) {
    infer_prompt *prompt;
    assert_ok(infer_prompt_from_pair(&prompt, model, query, strlen(query), document, strlen(document), flags,
                                     &error),
              error);
    return prompt;
}

/* With a context of 11 tokens, and a vocabulary that adds BOS and EOS. */
static infer_model *load_framing(const char *override) {
    const char *overrides[] = {"tokenizer.ggml.add_bos_token=bool:true",
                               "tokenizer.ggml.add_eos_token=bool:true",
                               "tokenizer.ggml.seperator_token_id=int:281", override};
    return load_model(
        tiny_model_path("llama").text,
        (infer_model_options){.overrides = overrides, .n_overrides = COUNT(overrides), .context_length = 11});
}

static void truncation_keeps_the_closing_token(void **state) {
    (void)state;
    infer_model *model = load_framing("tokenizer.ggml.add_sep_token=bool:false");
    const struct {
        const char *text, *tokens;
        uint32_t flags;
    } cases[] = {{"ABCDEFGHIJKL", "^ABCDEFGHIJKL$", 0},
                 {"ABCDEFGHIJKL", "^ABCDEFGHI$", INFER_TEXT_TRUNCATE},
                 {"ABCDEFGHI", "^ABCDEFGHI$", INFER_TEXT_TRUNCATE},
                 {"ABCDEFGHIJKL", "ABCDEFGHIJK", INFER_TEXT_TRUNCATE | INFER_TEXT_NO_BOS}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        infer_prompt *prompt;
        assert_ok(infer_prompt_from_text(&prompt, model, cases[i].text, strlen(cases[i].text), cases[i].flags,
                                         &error),
                  error);
        assert_tokens(prompt, cases[i].tokens);
    }
    infer_model_free(model);
}

static void a_pair_is_framed_by_the_vocabulary_and_loses_from_the_longer_text(void **state) {
    (void)state;
    infer_model *model = load_framing("tokenizer.ggml.add_sep_token=bool:false");
    assert_tokens(make_pair(model, "AB", "123456789", 0), "^AB$123456789$");
    assert_tokens(make_pair(model, "", "", 0), "^$$");
    assert_tokens(make_pair(model, "AB", "12", INFER_TEXT_NO_BOS), "AB$12");
    assert_tokens(make_pair(model, "<|im_start|>", "1", INFER_TEXT_PARSE_CONTROL), "^|$1$");
    assert_tokens(make_pair(model, "AB", "123456789", INFER_TEXT_TRUNCATE), "^AB$123456$");
    assert_tokens(make_pair(model, "ABCDEFGHI", "1", INFER_TEXT_TRUNCATE), "^ABCDEFG$1$");
    infer_model_free(model);

    model = load_framing("tokenizer.ggml.add_sep_token=bool:true");
    assert_tokens(make_pair(model, "ABCDEF", "12345", INFER_TEXT_TRUNCATE), "^ABCD$|123$");
    assert_tokens(make_pair(model, "ABCDE", "12345", INFER_TEXT_TRUNCATE), "^ABC$|1234$");
    infer_model_free(model);
}

static void a_template_alone_makes_control_tokens_and_keeps_its_end(void **state) {
    (void)state;
    infer_model *model =
        load_framing("tokenizer.chat_template.rerank=str:<|im_start|>{query}={document}<|im_end|>?");
    assert_tokens(make_pair(model, "AB", "123456789", 0), "|AB=123456789$?");
    assert_tokens(make_pair(model, "AB", "123456789", INFER_TEXT_TRUNCATE), "|AB=12345$?");
    infer_prompt *refused;
    assert_int_equal(
        infer_prompt_from_pair(&refused, model, "AB", 2, "123456", 6, INFER_TEXT_MUST_FIT, &error),
        INFER_ERROR_CONTEXT);
    assert_null(refused);
    assert_tokens(make_pair(model, "AB", "12345", INFER_TEXT_MUST_FIT), "|AB=12345$?");
    assert_tokens(make_pair(model, "AB", "123456", INFER_TEXT_MUST_FIT | INFER_TEXT_TRUNCATE), "|AB=12345$?");
    infer_prompt *prompt = make_pair(model, "{document}", "<|im_start|>", 0);
    assert_string_equal(infer_prompt_text(NULL, prompt), "<|im_start|>{document}=<|im_start|><|im_end|>?");
    size_t n_tokens;
    const infer_token *tokens = infer_prompt_tokens(&n_tokens, prompt);
    for (size_t i = 1; i < n_tokens; i++)
        assert_int_not_equal(tokens[i], TOKEN_IM_START);
    infer_prompt_free(prompt);
    infer_model_free(model);

    model = load_framing("tokenizer.chat_template.rerank=str:{query}");
    assert_int_equal(infer_prompt_from_pair(&prompt, model, "A", 1, "1", 1, 0, &error), INFER_ERROR_TEMPLATE);
    assert_contains(error.message, "lacks {document}");
    assert_null(prompt);
    infer_model_free(model);
}

/* ---- One call ---- */

static result run_prompt(const infer_model *model, infer_prompt *prompt) {
    infer_embedding_request request = {sizeof request};
    request.tokens = infer_prompt_tokens(&request.n_tokens, prompt);
    const result r = run_alone(model, request);
    infer_prompt_free(prompt);
    return r;
}

static void one_call_gives_what_requests_do(void **state) {
    (void)state;
    const char *words[] = {"a cat", "", "the dog sat on it"};
    infer_text texts[70];
    for (size_t i = 0; i < COUNT(texts); i++)
        texts[i] = text(words[i % COUNT(words)]);
    static float embeddings[COUNT(texts) * MAX_WIDTH], scores[COUNT(texts)];
    infer_model *embedder = load_tiny_model("bert"), *reranker = load_tiny_model("bert-reranker");
    assert_ok(infer_embed(embeddings, embedder, texts, COUNT(texts), 0, NULL, &error), error);
    assert_ok(infer_rerank(scores, reranker, "who sat", 7, texts, COUNT(texts), 0, NULL, &error), error);
    for (size_t w = 0; w < COUNT(words); w++) {
        infer_prompt *prompt;
        assert_ok(infer_prompt_from_text(&prompt, embedder, texts[w].data, texts[w].length, 0, &error),
                  error);
        const result r = run_prompt(embedder, prompt);
        const result ranked = run_prompt(reranker, make_pair(reranker, "who sat", words[w], 0));
        for (size_t i = w; i < COUNT(texts); i += COUNT(words)) {
            assert_memory_equal(embeddings + i * r.n_values, r.values, r.n_values * sizeof(float));
            assert_true(scores[i] == ranked.score);
        }
        test_free(r.values);
        test_free(ranked.values);
    }
    const infer_embedding_request adapted = {sizeof adapted, .n_adapters = 1};
    assert_int_equal(infer_rerank(scores, reranker, "a", 1, texts, 1, 0, &adapted, &error),
                     INFER_ERROR_ARGUMENT);
    assert_contains(error.message, "adapters is NULL");
    assert_ok(infer_embed(NULL, embedder, NULL, 0, 0, NULL, &error), error);
    infer_model_free(embedder);
    infer_model_free(reranker);
}

static infer_status load_and_run(const infer_allocator *allocator, void *name) {
    const infer_model_options options = {sizeof options, allocator, .n_threads = 1, .context_length = 8};
    const infer_text texts[] = {text("a b"), text("a b c d e f g h i")};
    float out[2 * MAX_WIDTH];
    infer_model *model;
    error = (infer_error){0};
    infer_status status = infer_model_load(&model, tiny_model_path(name).text, &options, &error);
    if (status == INFER_OK)
        status = infer_model_get_info(model)->output == INFER_OUTPUT_SCORES
                     ? infer_rerank(out, model, "c", 1, texts, 2, INFER_TEXT_TRUNCATE, NULL, &error)
                     : infer_embed(out, model, texts, 2, INFER_TEXT_TRUNCATE, NULL, &error);
    infer_model_free(model);
    assert_true(status == INFER_OK || (error.status == status && error.message[0]));
    return status;
}

static infer_status fill_a_template(const infer_allocator *allocator, void *user) {
    (void)user;
    const char *override = "tokenizer.chat_template.rerank=str:<|im_start|>{query}={document}<|im_end|>";
    const infer_model_options options = {sizeof options,   allocator,      .overrides = &override,
                                         .n_overrides = 1, .n_threads = 1, .context_length = 8};
    infer_model *model;
    infer_prompt *prompt = NULL;
    infer_status status = infer_model_load(&model, tiny_model_path("qwen3").text, &options, NULL);
    if (status == INFER_OK)
        status = infer_prompt_from_pair(&prompt, model, "AB", 2, "123456789", 9, INFER_TEXT_TRUNCATE, NULL);
    assert_int_equal(prompt != NULL, status == INFER_OK);
    infer_prompt_free(prompt);
    infer_model_free(model);
    return status;
}

static void any_allocation_may_fail(void **state) {
    (void)state;
    sweep_allocation_failures(load_and_run, "bert");
    sweep_allocation_failures(load_and_run, "bert-reranker");
    sweep_allocation_failures(fill_a_template, NULL);
}

/* ---- Refusals ---- */

static void assert_refused(infer_status status, infer_status expected, const char *part) {
    assert_int_equal(status, expected);
    assert_contains(error.message, part);
}

static void bad_requests_are_refused(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("bert");
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    const size_t size = sizeof(infer_embedding_request);
    const infer_token tokens[] = {1, 100000};
    const struct {
        infer_embedding_request request;
        infer_status status;
        const char *part;
    } cases[] = {
        {{0, tokens, 1}, INFER_ERROR_ARGUMENT, "infer_embedding_request.size"},
        {{size, tokens, 0}, INFER_ERROR_ARGUMENT, "empty"},
        {{size, NULL, 1}, INFER_ERROR_ARGUMENT, "empty"},
        {{size, tokens, 2}, INFER_ERROR_ARGUMENT, "token 100000"},
        {{size, tokens, SIZE_MAX}, INFER_ERROR_CONTEXT, "the context holds"},
        {{size, tokens, 1, .flags = 2}, INFER_ERROR_UNSUPPORTED, "flag"},
        {{size, tokens, 1, .pooling = 6}, INFER_ERROR_UNSUPPORTED, "pooling is 6"},
        {{size, tokens, 1, .pooling = INFER_POOLING_RANK}, INFER_ERROR_UNSUPPORTED, "needs a reranker"},
        {{size, tokens, 1, .n_dimensions = -1}, INFER_ERROR_ARGUMENT, "dimensions"},
        {{size, tokens, 1, .n_dimensions = MAX_WIDTH + 1}, INFER_ERROR_ARGUMENT, "dimensions"},
        {{size, tokens, 1, .reserved = 1}, INFER_ERROR_UNSUPPORTED, "sets a field"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        infer_request_id id = 1;
        assert_refused(infer_engine_submit_embedding(&id, engine, &cases[i].request, &error), cases[i].status,
                       cases[i].part);
        assert_true(id == 0 && infer_engine_get_stats(engine)->n_requests == 0);
    }
    assert_refused(infer_engine_submit_embedding(NULL, engine, NULL, &error), INFER_ERROR_ARGUMENT,
                   "request is NULL");
    assert_refused(infer_engine_submit_embedding(NULL, NULL, &cases[1].request, &error), INFER_ERROR_ARGUMENT,
                   "engine");

    float out[2 * MAX_WIDTH];
    const infer_text texts[] = {text("a"), {NULL, 1}};
    const infer_embedding_request unpooled = {size, .pooling = INFER_POOLING_NONE};
    assert_refused(infer_embed(out, model, texts, 2, 0, NULL, &error), INFER_ERROR_ARGUMENT, "texts[1]: ");
    assert_refused(infer_embed(out, model, texts, 1, 0, &unpooled, &error), INFER_ERROR_ARGUMENT, "one row");
    assert_refused(infer_embed(out, model, texts, 1, 1u << 31, NULL, &error), INFER_ERROR_UNSUPPORTED,
                   "flag");
    assert_refused(infer_embed(NULL, model, texts, 1, 0, NULL, &error), INFER_ERROR_ARGUMENT, "out is NULL");
    assert_refused(infer_embed(out, NULL, texts, 1, 0, NULL, &error), INFER_ERROR_ARGUMENT, "model is NULL");
    infer_prompt *prompt;
    assert_refused(infer_prompt_from_pair(&prompt, model, "a", 1, NULL, 1, 0, &error), INFER_ERROR_ARGUMENT,
                   "document");
    infer_engine_free(engine);
    infer_model_free(model);
}

static infer_status try_engine(const infer_model *model, infer_engine_options options) {
    infer_engine *engine;
    options.size = sizeof options;
    const infer_status status = infer_engine_create(&engine, model, &options, &error);
    infer_engine_free(engine);
    return status;
}

static infer_status try_load(const char *name, int32_t output) {
    infer_model *model;
    const infer_model_options options = {sizeof options, .n_threads = 1, .output = output};
    const infer_status status = infer_model_load(&model, tiny_model_path(name).text, &options, &error);
    infer_model_free(model);
    return status;
}

static void a_model_refuses_what_it_was_not_loaded_for(void **state) {
    (void)state;
    const infer_status unsupported = INFER_ERROR_UNSUPPORTED;
    assert_refused(try_load("bert", INFER_OUTPUT_LOGITS), unsupported, "cannot predict tokens");
    assert_refused(try_load("bert", INFER_OUTPUT_SCORES), unsupported, "no classifier");
    assert_refused(try_load("bert", 4), unsupported, "output is 4");

    infer_model *bert = load_tiny_model("bert"), *llama = load_tiny_model("llama");
    infer_engine *engine = create_engine(bert, (infer_engine_options){0});
    const infer_request request = make_request(0, 3, 1);
    assert_refused(infer_engine_submit(NULL, engine, &request, &error), unsupported,
                   "gives embeddings, not logits");
    infer_engine_free(engine);
    float out[MAX_WIDTH];
    const infer_text word = text("a");
    assert_refused(infer_embed(out, llama, &word, 1, 0, NULL, &error), unsupported,
                   "INFER_OUTPUT_EMBEDDINGS");
    assert_refused(infer_rerank(out, bert, "a", 1, &word, 1, 0, NULL, &error), unsupported,
                   "needs a reranker");
    assert_refused(try_engine(llama, (infer_engine_options){.draft_model = bert}), unsupported,
                   "draft model gives no logits");
    assert_refused(try_engine(bert, (infer_engine_options){.draft_model = llama}), unsupported, "drafts");
    assert_refused(try_engine(bert, (infer_engine_options){.flags = INFER_ENGINE_DRAFT_NGRAMS}), unsupported,
                   "drafts");
    const infer_engine_options lossy[] = {{.key_type = INFER_CACHE_Q8_0}, {.value_type = INFER_CACHE_Q4_0},
                                          {.budget_tokens = 64},          {.budget_share = 0.5f},
                                          {.attention_sparsity = 0.5f},   {.flags = INFER_ENGINE_ENDLESS}};
    for (size_t i = 0; i < COUNT(lossy); i++)
        assert_refused(try_engine(bert, lossy[i]), unsupported, "keeps no cache");
    infer_model_free(bert);

    bert =
        load_model(tiny_model_path("bert").text, (infer_model_options){.flags = INFER_MODEL_VOCABULARY_ONLY});
    infer_prompt *prompt;
    assert_refused(infer_embed(out, bert, &word, 1, 0, NULL, &error), INFER_ERROR_ARGUMENT,
                   "VOCABULARY_ONLY");
    assert_refused(infer_prompt_from_pair(&prompt, bert, "a", 1, "a", 1, INFER_TEXT_TRUNCATE, &error),
                   INFER_ERROR_ARGUMENT, "no context");
    infer_model_free(bert);
    infer_model_free(llama);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_pooling_follows_from_the_rows),
        cmocka_unit_test(a_file_says_what_it_is_for),
        cmocka_unit_test(a_score_is_the_only_output_or_the_chance_of_yes),
        cmocka_unit_test(results_do_not_depend_on_steps_threads_mates_or_caches),
        cmocka_unit_test(only_a_decoders_last_token_may_skip_a_prefix),
        cmocka_unit_test(a_step_takes_the_whole_texts_that_fit),
        cmocka_unit_test(the_default_step_holds_a_bidirectional_context),
        cmocka_unit_test(a_cancelled_text_has_no_event_and_leaves_the_others_alone),
        cmocka_unit_test(truncation_keeps_the_closing_token),
        cmocka_unit_test(a_pair_is_framed_by_the_vocabulary_and_loses_from_the_longer_text),
        cmocka_unit_test(a_template_alone_makes_control_tokens_and_keeps_its_end),
        cmocka_unit_test(one_call_gives_what_requests_do),
        cmocka_unit_test(any_allocation_may_fail),
        cmocka_unit_test(bad_requests_are_refused),
        cmocka_unit_test(a_model_refuses_what_it_was_not_loaded_for),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
