/* infer_embed and infer_rerank: the loop that a host would write, for a list of texts. */
#include "engine/options.h"
#include "engine/pooling.h"

enum {
    MAX_IN_FLIGHT = 64 /* fills the steps, without a request in memory for every text */
};

typedef struct text_list {
    const infer_model *model;
    const infer_text *query; /* NULL unless the texts are documents to score */
    const infer_text *texts;
    size_t n_texts;
    uint32_t flags;
    infer_embedding_request settings;
    float *out;
} text_list;

static infer_status submit_text(infer_engine *engine, const text_list *list, const infer_text *text,
                                infer_error *error) {
    infer_prompt *prompt;
    TRY(list->query
            ? infer_prompt_from_pair(&prompt, list->model, list->query->data, list->query->length, text->data,
                                     text->length, list->flags, error)
            : infer_prompt_from_text(&prompt, list->model, text->data, text->length, list->flags, error));
    infer_embedding_request request = list->settings;
    request.tokens = infer_prompt_tokens(&request.n_tokens, prompt);
    request.user = (void *)text;
    const infer_status status = infer_engine_submit_embedding(NULL, engine, &request, error);
    infer_prompt_free(prompt);
    return status;
}

static infer_status take_result(const text_list *list, const infer_event *event, infer_error *error) {
    if (event->error)
        return FAIL(error, event->error->status, "%s", event->error->message);
    const size_t index = (size_t)((const infer_text *)event->user - list->texts);
    const size_t width = (size_t)event->embedding_width;
    if (list->query)
        list->out[index] = event->score;
    else
        memcpy(list->out + index * width, event->embedding, width * sizeof *list->out);
    return INFER_OK;
}

static infer_status blame(const text_list *list, const infer_text *text, infer_status status,
                          infer_error *error) {
    if (status != INFER_OK)
        infer_error_prefix(error, "%s[%td]", list->query ? "documents" : "texts", text - list->texts);
    return status;
}

static infer_status run_texts(infer_engine *engine, const text_list *list, infer_error *error) {
    const infer_engine_stats *stats = infer_engine_get_stats(engine);
    for (size_t next = 0; next < list->n_texts || stats->n_requests > 0;) {
        for (; next < list->n_texts && stats->n_requests < MAX_IN_FLIGHT; next++)
            TRY(blame(list, &list->texts[next], submit_text(engine, list, &list->texts[next], error), error));
        TRY(infer_engine_step(engine, error));
        for (const infer_event *event; (event = infer_engine_next_event(engine));)
            TRY(blame(list, event->user, take_result(list, event, error), error));
    }
    return INFER_OK;
}

static infer_status run_list(const text_list *list, infer_error *error) {
    /* Only a prefix that the running requests share is worth keeping. */
    const infer_engine_options options = {sizeof options, .max_reuse_bytes = 1};
    infer_engine *engine;
    TRY(infer_engine_create(&engine, list->model, &options, error));
    const infer_status status = run_texts(engine, list, error);
    infer_engine_free(engine);
    return status;
}

infer_status infer_embed(float *out, const infer_model *model, const infer_text *texts, size_t n_texts,
                         uint32_t flags, const infer_embedding_request *settings, infer_error *error) {
    REQUIRE_ARGUMENT(error, model);
    text_list list = {model, NULL, texts, n_texts, flags, .out = out};
    TRY(infer_options_read(&list.settings, sizeof list.settings, settings, "infer_embedding_request", error));
    if (list.settings.pooling == INFER_POOLING_NONE)
        return FAIL(
            error, INFER_ERROR_ARGUMENT,
            "infer_embed gives one row for a text; INFER_POOLING_NONE needs infer_engine_submit_embedding");
    TRY(infer_pooler_read_request(&(infer_embedding_request){0}, &model->info, settings, error));
    if (n_texts == 0)
        return INFER_OK;
    REQUIRE_ARGUMENT(error, out);
    REQUIRE_ARGUMENT(error, texts);
    return run_list(&list, error);
}

infer_status infer_rerank(float *scores, const infer_model *model, const char *query, size_t query_length,
                          const infer_text *documents, size_t n_documents, uint32_t flags,
                          const infer_embedding_request *settings, infer_error *error) {
    REQUIRE_ARGUMENT(error, model);
    text_list list = {model,        &(infer_text){query, query_length}, documents, n_documents, flags,
                      .out = scores};
    TRY(infer_options_read(&list.settings, sizeof list.settings, settings, "infer_embedding_request", error));
    list.settings.pooling = INFER_POOLING_RANK;
    TRY(infer_pooler_read_request(&(infer_embedding_request){0}, &model->info, &list.settings, error));
    if (n_documents == 0)
        return INFER_OK;
    REQUIRE_ARGUMENT(error, scores);
    REQUIRE_ARGUMENT(error, documents);
    return run_list(&list, error);
}
