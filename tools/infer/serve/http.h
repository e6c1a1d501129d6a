/* The HTTP thread's state, and the life of a request in it. A connection whose reply is not yet written is
 * suspended, and costs nothing until the postbox has news for it. */
#ifndef INFER_SERVE_HTTP_H
#define INFER_SERVE_HTTP_H

#include <microhttpd.h>

#include "server.h"
#include "sockets.h"

typedef struct http {
    server *server;
    int hangups; /* an epoll set of the sockets of requests in flight, which the daemon does not watch */
    lingering lingering;
    bool is_draining;
} http;

/* The daemon's callbacks. Their `user` is the state. */
enum MHD_Result http_on_request(void *user, struct MHD_Connection *connection, const char *path,
                                const char *method, const char *version, const char *upload,
                                size_t *upload_bytes, void **request);
void http_on_end(void *user, struct MHD_Connection *connection, void **request,
                 enum MHD_RequestTerminationCode cause);

/* Hands what has been posted to the connections. Run the daemon afterwards. */
void http_deliver(http *h);

/* Abandons the requests whose clients have left. Likewise. */
void http_notice_hangups(http *h);

#endif
