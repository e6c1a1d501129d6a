/* Requests to the hub: redirects, retries and resuming. The token goes to the endpoint's own scheme, host
 * and port, and nowhere else. Messages name hosts, never whole URLs, which can hold credentials. */
#ifndef INFER_TOOLS_HUB_HTTP_H
#define INFER_TOOLS_HUB_HTTP_H

#include "common/hub/settings.h"

typedef struct hub_client hub_client;

/* A header that is absent or too long leaves its field empty. The first answer along a chain of redirects to
 * give a field sets it, since the hub describes a file and then hands over to a server that only stores it.
 */
typedef struct hub_response {
    long status;     /* 0 if no whole answer came */
    int64_t n_bytes; /* of the file; -1 if unknown */
    bool is_html;
    char commit[64];
    char hash[128]; /* an ETag that comes with a commit, so from a server that follows the hub's rules */
    char etag[128], last_modified[64];
    char error_code[32];
    char link[4096];
} hub_response;

/* Where a body goes. The request keeps the two counts up to date. */
typedef struct hub_sink {
    infer_status (*write)(void *user, const char *bytes, size_t n_bytes, infer_error *error);
    infer_status (*clear)(void *user, infer_error *error);
    void *user;
    bool is_file;    /* a transfer may then continue from n_bytes, and gets more patience */
    int64_t n_bytes; /* held so far */
    int64_t total;   /* expected; -1 if unknown */
} hub_sink;

/* `settings` is borrowed. With `has_fallback`, nothing is retried until the hub has shown that it works. */
infer_status infer_hub_client_create(hub_client **out, const hub_settings *settings, bool has_fallback,
                                     infer_error *error);
void infer_hub_client_free(hub_client *client);

/* Asks for the headers alone if `sink` is NULL. An HTTP error is a failure; `response` then has its status.
 */
infer_status infer_hub_request(hub_response *response, hub_client *client, const char *url, hub_sink *sink,
                               infer_error *error);

#endif
