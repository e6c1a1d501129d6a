#include "responses.h"

#include "exchange.h"

const char *header_value(struct MHD_Connection *connection, const char *name) {
    return MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
}

static bool add_headers(struct MHD_Response *response, const header *headers) {
    for (; headers->name; headers++)
        if (headers->value && MHD_add_response_header(response, headers->name, headers->value) != MHD_YES)
            return false;
    return true;
}

enum MHD_Result respond(http *h, struct MHD_Connection *connection, int status, struct MHD_Response *response,
                        const header *headers) {
    if (!response)
        return MHD_NO;
    const char *origin = header_value(connection, "Origin");
    const bool is_shared = origin && *origin && access_allows_origin(&h->server->access, origin);
    const header common[] = {{"Cache-Control", "no-store"},
                             {"X-Content-Type-Options", "nosniff"},
                             {"Access-Control-Allow-Origin", is_shared ? origin : NULL},
                             {"Vary", is_shared ? "Origin" : NULL},
                             {"Connection", h->is_draining ? "close" : NULL},
                             {NULL}};
    const enum MHD_Result result = add_headers(response, common) && add_headers(response, headers)
                                       ? MHD_queue_response(connection, (unsigned)status, response)
                                       : MHD_NO;
    MHD_destroy_response(response);
    h->server->metrics.n_responses[status]++;
    return result;
}

static void release_bytes(void *bytes) {
    infer_release(NULL, bytes);
}

struct MHD_Response *response_from(writer *w) {
    struct MHD_Response *response =
        w->has_failed
            ? NULL
            : MHD_create_response_from_buffer_with_free_callback(w->text.length, w->text.data, release_bytes);
    if (response)
        *w = (writer){0};
    writer_release(w);
    return response;
}

enum MHD_Result respond_with_error(http *h, struct MHD_Connection *connection, int status, const char *code,
                                   const char *message, header extra) {
    writer w = {0};
    put_error(&w, status, code, message);
    return respond(h, connection, status, response_from(&w),
                   (header[]){{"Content-Type", JSON_TYPE}, extra, {NULL}});
}
