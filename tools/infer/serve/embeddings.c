/* /v1/embeddings and /v1/rerank: a task for each text, with one event. */
#include <nettle/base64.h>
#include <stdlib.h>

#include "../ranking.h"
#include "inputs.h"
#include "routes.h"

enum {
    BYTES_PER_NUMBER = 16,      /* as text, at most */
    MAX_QUERY_COPIES = 64 * MIB /* in bytes: each document's prompt holds the query too */
};

typedef struct result {
    ranked_document rank; /* first, for best_first */
    float *values;        /* [n_rows][width] */
    int32_t n_rows, width;
    writer document; /* as JSON, if it is to be returned */
} result;

typedef struct batch {
    infer_embedding_request request;
    bool is_base64;
    int32_t n_top;
    result *results;
    size_t n_results;
    int64_t n_tokens;
} batch;

static infer_status begin_batch(exchange *x, const json_t *request, infer_error *error) {
    TRY(fields_refuse(
        request,
        (unsupported_field[]){
            {"stream", "false"}, {"truncate_prompt_tokens"}, {"add_special_tokens", "true"}, {NULL}},
        error));
    TRY(exchange_choose_model(x, request, error));
    TRY(exchange_allocate(&x->state, x, 1, sizeof(batch), error));
    ((batch *)x->state)->request =
        (infer_embedding_request){sizeof(infer_embedding_request), .pooling = x->service->pooling};
    return INFER_OK;
}

static infer_status add_tasks(exchange *x, batch *b, infer_error *error) {
    TRY(exchange_allocate(&b->results, x, x->n_prompts, sizeof *b->results, error));
    b->n_results = x->n_tasks = x->n_prompts;
    for (size_t i = 0; i < x->n_prompts; i++) {
        size_t n_tokens;
        infer_prompt_tokens(&n_tokens, x->prompts[i]);
        b->n_tokens += (int64_t)n_tokens;
        b->results[i].rank.index = i;
    }
    return INFER_OK;
}

static infer_status submit(infer_request_id *id, exchange *x, size_t task, infer_engine *engine, void *user,
                           infer_error *error) {
    infer_embedding_request request = ((batch *)x->state)->request;
    request.tokens = infer_prompt_tokens(&request.n_tokens, x->prompts[task]);
    request.user = user;
    request.adapters = x->adapters.items;
    request.n_adapters = x->adapters.count;
    return infer_engine_submit_embedding(id, engine, &request, error);
}

static infer_status take(exchange *x, size_t task, const infer_event *event, infer_error *error) {
    result *r = &((batch *)x->state)->results[task];
    r->rank.score = event->score;
    r->n_rows = event->n_embedding_rows;
    r->width = event->embedding_width;
    const size_t n_values = (size_t)r->n_rows * (size_t)r->width;
    TRY(exchange_allocate(&r->values, x, n_values, sizeof *r->values, error));
    memcpy(r->values, event->embedding, n_values * sizeof *r->values);
    return INFER_OK;
}

static void open_reply(exchange *x, const char *list_key) {
    const batch *b = x->state;
    writer *w = &x->reply.bytes;
    put_open(w, NULL, '{');
    put_name(w, "object", "list");
    put_name(w, "model", x->adapters.model_name);
    put_open(w, "usage", '{');
    put_int(w, "prompt_tokens", b->n_tokens);
    put_int(w, "total_tokens", b->n_tokens);
    put_close(w, "}");
    put_open(w, list_key, '[');
}

static void release(void *state) {
    batch *b = state;
    for (size_t i = 0; i < b->n_results; i++)
        writer_release(&b->results[i].document);
}

/* ---- Embeddings ---- */

static infer_status read_encoding(batch *b, const json_t *request, int32_t width, infer_error *error) {
    str encoding = str_from("float");
    TRY(field_string(&encoding, request, "encoding_format", error));
    b->is_base64 = str_is(encoding, "base64");
    if (!b->is_base64 && !str_is(encoding, "float"))
        return REFUSE(error, "encoding_format: must be \"float\" or \"base64\"");
    int32_t norm = 2;
    TRY(field_int(&norm, request, "embd_normalize", INT32_MIN, INT32_MAX, error));
    if (norm != 2 && norm != -1)
        return REFUSE(error, "embd_normalize: must be 2, for the Euclidean norm, or -1 for none");
    b->request.flags = norm < 0 ? INFER_EMBEDDING_NO_NORMALIZE : 0;
    b->request.n_dimensions = width;
    return field_int(&b->request.n_dimensions, request, "dimensions", 1, width, error);
}

static infer_status prepare_embeddings(exchange *x, const json_t *request, infer_error *error) {
    TRY(begin_batch(x, request, error));
    batch *b = x->state;
    TRY(read_encoding(b, request, x->service->info->output_width, error));
    TRY(inputs_add_prompts(x, request, "input", 0, error));
    TRY(add_tasks(x, b, error));
    const size_t n_rows = x->service->pooling == INFER_POOLING_NONE ? (size_t)b->n_tokens : x->n_tasks;
    return exchange_reserve_reply(x, n_rows * (size_t)b->request.n_dimensions * BYTES_PER_NUMBER, "input",
                                  error);
}

/* Of little-endian floats, as all the processors that we run on store them. */
static void put_base64(writer *w, const float *row, int32_t width) {
    enum {
        CHUNK = 3 * 64 /* a multiple of three bytes needs no padding */
    };
    put_literal(w, NULL, "\"");
    for (size_t at = 0, end = (size_t)width * sizeof *row; at < end; at += CHUNK) {
        char text[BASE64_ENCODE_RAW_LENGTH(CHUNK)];
        const size_t n_bytes = end - at < CHUNK ? end - at : CHUNK;
        base64_encode_raw(text, n_bytes, (const uint8_t *)row + at);
        put_raw(w, (str){text, BASE64_ENCODE_RAW_LENGTH(n_bytes)});
    }
    put_raw(w, str_from("\""));
}

static void put_numbers(writer *w, const float *row, int32_t width) {
    put_open(w, NULL, '[');
    for (int32_t i = 0; i < width; i++)
        put_number(w, NULL, row[i]);
    put_close(w, "]");
}

static void conclude_embeddings(exchange *x) {
    const batch *b = x->state;
    const bool is_nested = x->service->pooling == INFER_POOLING_NONE;
    writer *w = &x->reply.bytes;
    open_reply(x, "data");
    for (const result *r = b->results; r < b->results + b->n_results; r++) {
        put_open(w, NULL, '{');
        put_name(w, "object", "embedding");
        put_int(w, "index", (int64_t)r->rank.index);
        put_literal(w, "embedding", is_nested ? "[" : "");
        for (int32_t row = 0; row < r->n_rows; row++)
            (b->is_base64 ? put_base64 : put_numbers)(w, r->values + (size_t)row * (size_t)r->width,
                                                      r->width);
        put_close(w, is_nested ? "]}" : "}");
    }
    put_close(w, "]}");
}

const handler embedding_handler = {prepare_embeddings, submit, take, conclude_embeddings, release};

/* ---- Reranking ---- */

/* A document is a string, or an object with one as its `text`. */
static const json_t *text_of(const json_t *documents, size_t index) {
    const json_t *document = json_array_get(documents, index);
    return json_is_object(document) ? field_get(document, "text") : document;
}

static infer_status add_pair(exchange *x, str query, const json_t *text, infer_error *error) {
    if (!json_is_string(text))
        return REFUSE(error, "must be a string, or an object with a text");
    infer_prompt *prompt;
    TRY(infer_prompt_from_pair(&prompt, x->service->model, query.data, query.length, json_string_value(text),
                               json_string_length(text), x->service->text_flags, error));
    return exchange_add_prompt(x, prompt, 0, error);
}

static infer_status prepare_ranking(exchange *x, const json_t *request, infer_error *error) {
    TRY(begin_batch(x, request, error));
    batch *b = x->state;
    str query = {0};
    bool returns_documents = false;
    b->n_top = MAX_TASKS;
    TRY(field_require(request, "query", error));
    TRY(field_string(&query, request, "query", error));
    TRY(field_int(&b->n_top, request, "top_n", 1, INT32_MAX, error));
    TRY(field_bool(&returns_documents, request, "return_documents", error));

    x->prompt_field = "documents";
    const json_t *documents = field_get(request, "documents");
    const size_t n_documents = json_array_size(documents);
    if (n_documents == 0 || n_documents > MAX_TASKS)
        return REFUSE(error, "documents: must be an array of 1 to %d items", MAX_TASKS);
    if (query.length > MAX_QUERY_COPIES / n_documents)
        return REFUSE(error, "query: is too long for %zu documents", n_documents);
    for (size_t i = 0; i < n_documents; i++)
        if (add_pair(x, query, text_of(documents, i), error) != INFER_OK) {
            infer_error_prefix(error, "documents[%zu]", i);
            return error->status;
        }
    TRY(add_tasks(x, b, error));
    for (size_t i = 0; i < n_documents && returns_documents; i++)
        put_string(&b->results[i].document, "text", string_of(text_of(documents, i)));
    return INFER_OK;
}

static void conclude_ranking(exchange *x) {
    batch *b = x->state;
    writer *w = &x->reply.bytes;
    qsort(b->results, b->n_results, sizeof *b->results, best_first);
    open_reply(x, "results");
    for (size_t i = 0; i < b->n_results && i < (size_t)b->n_top; i++) {
        const result *r = &b->results[i];
        put_open(w, NULL, '{');
        put_int(w, "index", (int64_t)r->rank.index);
        put_number(w, "relevance_score", r->rank.score);
        if (r->document.text.length > 0 || r->document.has_failed) {
            put_open(w, "document", '{');
            put_values(w, &r->document);
            put_close(w, "}");
        }
        put_close(w, "}");
    }
    put_close(w, "]}");
}

const handler rerank_handler = {prepare_ranking, submit, take, conclude_ranking, release};
