#include "gate.h"

#include <stdlib.h>

#include "page/page.h"

static const header retry_soon = {"Retry-After", "1"}, no_header = {NULL};

int gate_check_room(const http *h, size_t n_held, uint64_t n_more) {
    const server *s = h->server;
    if (h->is_draining)
        return 503;
    if (n_more > MAX_BODY_BYTES - n_held)
        return 413;
    const bool is_full = s->metrics.n_in_flight >= s->n_parallel + s->max_waiting ||
                         s->metrics.body_bytes + n_more > MAX_UPLOAD_BYTES;
    return is_full ? 429 : 0;
}

enum MHD_Result gate_refuse(http *h, struct MHD_Connection *connection, int status) {
    _Static_assert(MAX_BODY_BYTES == 32 * MIB, "the message gives the limit");
    if (status == 413)
        return respond_with_error(h, connection, status, "request_too_large",
                                  "The body is larger than 32 MiB", no_header);
    if (status == 429)
        return respond_with_error(h, connection, status, "queue_full",
                                  "The server's queue is full; try again later", retry_soon);
    return respond_with_error(h, connection, status, "unavailable",
                              h->is_draining ? "The server is shutting down" : "The model is loading",
                              retry_soon);
}

static enum MHD_Result answer_preflight(http *h, struct MHD_Connection *connection) {
    const char *asked = header_value(connection, "Access-Control-Request-Headers");
    return respond(h, connection, 204, response_from(&(writer){0}),
                   (header[]){{"Access-Control-Allow-Methods", "GET, POST"},
                              {"Access-Control-Allow-Headers", asked && *asked ? asked : NULL},
                              {"Access-Control-Max-Age", "600"},
                              {NULL}});
}

static enum MHD_Result answer_with_page(http *h, struct MHD_Connection *connection, const page_file *file) {
    return respond(
        h, connection, 200,
        MHD_create_response_from_buffer(file->n_bytes, (void *)file->bytes, MHD_RESPMEM_PERSISTENT),
        (header[]){{"Content-Type", file->content_type}, {"Content-Security-Policy", page_policy}, {NULL}});
}

static enum MHD_Result answer_get(http *h, struct MHD_Connection *connection, const route *r,
                                  const char *rest) {
    writer w = {0};
    const int status = r->get(&w, h->server, rest);
    return respond(h, connection, status, response_from(&w),
                   (header[]){{"Content-Type", r->content_type ? r->content_type : JSON_TYPE}, {NULL}});
}

/* A form needs no leave to post to another site, and some browsers omit its Origin. But it cannot claim to be
 * JSON. Other clients may give any type, as `curl -d` does. */
static bool may_be_a_form(struct MHD_Connection *connection) {
    const char *type = header_value(connection, "Content-Type");
    const bool is_json = type && strncasecmp(type, "application/json", strlen("application/json")) == 0;
    return !is_json && (header_value(connection, "Origin") || header_value(connection, "Referer") ||
                        header_value(connection, "Sec-Fetch-Site"));
}

static enum MHD_Result admit_post(const handler **out, http *h, struct MHD_Connection *connection,
                                  const route *r) {
    if (may_be_a_form(connection))
        return respond_with_error(h, connection, 415, NULL,
                                  "A browser must send Content-Type: application/json", no_header);
    const char *obstacle = route_obstacle(r, &h->server->service);
    if (obstacle)
        return respond_with_error(h, connection, 400, "not_supported", obstacle, no_header);
    const char *length = header_value(connection, "Content-Length");
    const int refusal = gate_check_room(h, 0, length ? strtoull(length, NULL, 10) : 0);
    if (refusal)
        return gate_refuse(h, connection, refusal);
    *out = r->post;
    return MHD_YES;
}

static const char *find_trespass(const access_rules *rules, struct MHD_Connection *connection) {
    const char *host = header_value(connection, "Host"), *origin = header_value(connection, "Origin");
    if (!access_allows_host(rules, host))
        return "This server does not go by that host name; --allow-host adds one";
    if (origin && !access_is_own_origin(origin, host) && !access_allows_origin(rules, origin))
        return "Pages from that origin may not use this server; --cors-origins lets them";
    return NULL;
}

enum MHD_Result gate_open(const handler **out, http *h, struct MHD_Connection *connection, const char *method,
                          const char *path) {
    const server *s = h->server;
    const char *trespass = find_trespass(&s->access, connection);
    if (trespass)
        return respond_with_error(h, connection, 403, NULL, trespass, no_header);
    if (strcmp(method, "OPTIONS") == 0)
        return answer_preflight(h, connection);
    const bool gets = strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0;
    const page_file *file = gets && s->shows_page ? page_find(path) : NULL;
    if (file)
        return answer_with_page(h, connection, file);

    const char *rest = NULL;
    const route *r = route_find(&rest, path);
    if (!(r && r->is_public) && !access_allows_key(&s->access, header_value(connection, "Authorization"),
                                                   header_value(connection, "X-Api-Key")))
        return respond_with_error(h, connection, 401, "invalid_api_key", "The API key is missing or wrong",
                                  (header){"WWW-Authenticate", "Bearer"});
    if (!r)
        return respond_with_error(h, connection, 404, "unknown_url", "There is no such route", no_header);
    if (r->post ? strcmp(method, "POST") != 0 : !gets)
        return respond_with_error(h, connection, 405, NULL,
                                  r->post ? "This route takes POST" : "This route takes GET",
                                  (header){"Allow", r->post ? "POST" : "GET, HEAD"});
    if (!s->is_ready || h->is_draining)
        return gate_refuse(h, connection, 503);
    return r->post ? admit_post(out, h, connection, r) : answer_get(h, connection, r, rest);
}
