#include "routes.h"

static int get_health(writer *w, server *s, const char *rest) {
    (void)s, (void)rest;
    put_literal(w, NULL, "{\"status\":\"ok\"}");
    return 200;
}

static int get_metrics(writer *w, server *s, const char *rest) {
    (void)rest;
    put_metrics(w, &s->metrics);
    return 200;
}

/* Model 0 is the base, and the adapters follow it. */
static const char *model_name(const service *service, size_t index) {
    return index == 0 ? service->name : service->adapters.names[index - 1];
}

static void put_model(writer *w, const service *service, size_t index) {
    put_open(w, NULL, '{');
    put_name(w, "id", model_name(service, index));
    put_name(w, "object", "model");
    put_int(w, "created", service->start_time);
    put_name(w, "owned_by", "infer");
    put_name(w, "parent", index > 0 ? service->name : NULL);
    put_int(w, "max_model_len", service->longest_prompt);
    put_open(w, "meta", '{');
    put_int(w, "n_vocab", service->info->n_vocab);
    put_int(w, "n_ctx_train", service->info->trained_context_length);
    put_int(w, "n_params", (int64_t)service->info->n_parameters);
    put_int(w, "size", (int64_t)service->info->weight_bytes);
    put_close(w, "}}");
}

static int get_models(writer *w, server *s, const char *rest) {
    (void)rest;
    put_open(w, NULL, '{');
    put_name(w, "object", "list");
    put_open(w, "data", '[');
    for (size_t i = 0; i <= s->service.adapters.count; i++)
        put_model(w, &s->service, i);
    put_close(w, "]}");
    return 200;
}

static int get_model(writer *w, server *s, const char *name) {
    for (size_t i = 0; i <= s->service.adapters.count; i++)
        if (strcmp(name, model_name(&s->service, i)) == 0) {
            put_model(w, &s->service, i);
            return 200;
        }
    put_error(w, 404, "model_not_found", "model: there is none of that name; /v1/models lists them");
    return 404;
}

static int get_adapters(writer *w, server *s, const char *rest) {
    (void)rest;
    put_adapters(w, &s->service.adapters);
    return 200;
}

static const route routes[] = {
    {"/chat/completions", &chat_handler, .needs = INFER_OUTPUT_LOGITS},
    {"/completions", &completion_handler, .needs = INFER_OUTPUT_LOGITS},
    {"/embeddings", &embedding_handler, .needs = INFER_OUTPUT_EMBEDDINGS},
    {"/rerank", &rerank_handler, .needs = INFER_OUTPUT_SCORES},
    {"/reranking", &rerank_handler, .needs = INFER_OUTPUT_SCORES},
    {"/tokenize", &tokenize_handler},
    {"/detokenize", &detokenize_handler},
    {"/apply-template", &template_handler},
    {"/models", .get = get_models},
    {"/models/", .get = get_model},
    {"/lora-adapters", .get = get_adapters},
    {"/health", .get = get_health, .is_public = true},
    {"/metrics", .get = get_metrics, .content_type = "text/plain; version=0.0.4; charset=utf-8"},
};

const route *route_find(const char **rest, const char *path) {
    if (str_starts_with(str_from(path), str_from("/v1/")))
        path += strlen("/v1");
    for (const route *r = routes; r < routes + COUNT(routes); r++) {
        const size_t length = strlen(r->path);
        if (strncmp(path, r->path, length) == 0 && (!path[length] || r->path[length - 1] == '/')) {
            *rest = path + length;
            return r;
        }
    }
    return NULL;
}

const char *route_obstacle(const route *r, const service *service) {
    static const char *const advice[] = {
        [INFER_OUTPUT_LOGITS] = "This server does not generate text; start one on a language model, without "
                                "--embeddings or --reranking",
        [INFER_OUTPUT_EMBEDDINGS] = "This server gives no embeddings; start one with --embeddings",
        [INFER_OUTPUT_SCORES] = "This server does not rerank; start one on a reranker, with --reranking"};
    return r->needs == service->info->output ? NULL : advice[r->needs];
}
