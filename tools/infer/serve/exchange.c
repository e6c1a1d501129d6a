#include "exchange.h"

#include "postbox.h"

infer_status exchange_allocate(void *out, exchange *x, size_t count, size_t item_bytes, infer_error *error) {
    void *memory = infer_arena_alloc(&x->memory, count, item_bytes);
    memcpy(out, &memory, sizeof memory);
    return memory ? INFER_OK : FAIL_MEMORY(error, "the request");
}

infer_status exchange_choose_model(exchange *x, const json_t *request, infer_error *error) {
    return adapters_choose(&x->adapters, &x->has_unknown_model, &x->service->adapters, x->service->name,
                           request, error);
}

infer_status exchange_add_prompt(exchange *x, infer_prompt *prompt, int32_t n_more, infer_error *error) {
    if (!infer_reserve(NULL, &x->prompts, &x->prompts_capacity, x->n_prompts + 1, sizeof(infer_prompt *))) {
        infer_prompt_free(prompt);
        return FAIL_MEMORY(error, "the prompts");
    }
    x->prompts[x->n_prompts++] = prompt;
    size_t n_tokens;
    infer_prompt_tokens(&n_tokens, prompt);
    if (n_tokens == 0)
        return REFUSE(error, "is empty, and this model adds no token of its own");
    if (n_tokens + (size_t)n_more > (size_t)x->service->longest_prompt)
        return FAIL(error, INFER_ERROR_CONTEXT,
                    "has %zu tokens, but the maximum context length is %d tokens%s", n_tokens,
                    x->service->longest_prompt, n_more > 0 ? ", the reply included" : "");
    return INFER_OK;
}

infer_status exchange_reserve_reply(exchange *x, size_t n_bytes, const char *field, infer_error *error) {
    if (n_bytes > MAX_REPLY_BYTES)
        return REFUSE(error, "%s: the reply would be larger than %d MiB", field, MAX_REPLY_BYTES / MIB);
    atomic_size_t *total = &x->server->metrics.reply_bytes;
    const size_t n_more = n_bytes - x->reserved_bytes;
    if (atomic_fetch_add(total, n_more) + n_more > MAX_HELD_BYTES && n_bytes > SMALL_REPLY_BYTES) {
        *total -= n_more;
        return FAIL(error, INFER_ERROR_MEMORY,
                    "The replies that are not streamed would hold more than %d MiB; try again later",
                    MAX_HELD_BYTES / MIB);
    }
    x->reserved_bytes = n_bytes;
    return INFER_OK;
}

writer *exchange_begin_event(exchange *x) {
    put_raw(&x->reply.bytes, str_from("data: {"));
    return &x->reply.bytes;
}

void exchange_end_event(exchange *x) {
    put_raw(&x->reply.bytes, str_from("}\n\n"));
}

static void put_error_field(writer *w, int status, const char *code, const char *message) {
    put_open(w, "error", '{');
    put_name(w, "message", message);
    put_name(w, "type",
             status == 401   ? "authentication_error"
             : status == 403 ? "permission_error"
             : status == 429 ? "rate_limit_error"
             : status < 500  ? "invalid_request_error"
                             : "server_error");
    const str field = field_at_fault(message);
    if (status < 500 && field.length > 0)
        put_string(w, "param", field);
    else
        put_literal(w, "param", "null");
    put_name(w, "code", code);
    put_close(w, "}");
}

void put_error(writer *w, int status, const char *code, const char *message) {
    put_open(w, NULL, '{');
    put_error_field(w, status, code, message);
    put_close(w, "}");
}

static void release_and_post(exchange *x) {
    if (x->state && x->handler->release)
        x->handler->release(x->state);
    for (size_t i = 0; i < x->n_prompts; i++)
        infer_prompt_free(x->prompts[i]);
    infer_release(NULL, x->prompts);
    infer_arena_release(&x->memory);
    x->reply.is_complete = true;
    postbox_post(x->server->postbox, x);
}

void exchange_complete(exchange *x) {
    infer_error error;
    if (x->reply.bytes.has_failed) {
        infer_error_set(&error, INFER_ERROR_MEMORY, "out of memory for the reply");
        exchange_fail(x, &error);
        return;
    }
    x->reply.status = 200;
    release_and_post(x);
}

static int usual_status(infer_status status) {
    switch (status) {
    case INFER_ERROR_ARGUMENT:
    case INFER_ERROR_UNSUPPORTED:
    case INFER_ERROR_CONTEXT:
    case INFER_ERROR_TEMPLATE: return 400;
    case INFER_ERROR_MEMORY: return 503;
    default: return 500;
    }
}

void exchange_fail(exchange *x, const infer_error *error) {
    const int status = x->has_unknown_model ? 404 : usual_status(error->status);
    const char *code = error->status == INFER_ERROR_CONTEXT ? "context_length_exceeded"
                       : status == 404                      ? "model_not_found"
                                                            : NULL;
    if (!x->reply.is_stream || x->reply.bytes.has_failed)
        writer_release(&x->reply.bytes);
    if (x->reply.is_stream) { /* its status has been sent */
        put_error_field(exchange_begin_event(x), status, code, error->message);
        exchange_end_event(x);
    } else {
        x->reply.status = status;
        put_error(&x->reply.bytes, status, code, error->message);
    }
    release_and_post(x);
}
