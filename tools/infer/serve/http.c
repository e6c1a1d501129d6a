#include "http.h"

#include <sys/epoll.h>

#include "common/clock.h"
#include "gate.h"
#include "postbox.h"

enum {
    STREAM_BLOCK_BYTES = 32 << 10,
    MAX_DISCARDED_BYTES = 4 * MAX_BODY_BYTES,
    HANGUPS_AT_ONCE = 64
};

/* The HTTP thread's side of an exchange. */
typedef struct visit {
    exchange exchange; /* first, so that an exchange's address is its visit's */
    http *http;
    struct MHD_Connection *connection; /* NULL once the daemon is done with the request */
    size_t body_bytes;                 /* that count in the metrics */
    size_t discarded_bytes;
    int refusal;        /* a status, which must wait until the body is over */
    bool lingers;       /* it was answered before its body was read */
    bool is_dispatched; /* and so another thread holds it, until its reply is complete */
    bool is_watched, is_suspended;
    parcel reply;
    size_t n_sent; /* of that parcel's bytes */
} visit;

static int socket_of(const visit *v) {
    return MHD_get_connection_info(v->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

static void suspend(visit *v) {
    MHD_suspend_connection(v->connection);
    v->is_suspended = true;
}

static void resume(visit *v) {
    if (v->is_suspended)
        MHD_resume_connection(v->connection);
    v->is_suspended = false;
}

/* The daemon then finds the socket dead, whatever it was waiting for. */
static void abandon(visit *v) {
    v->exchange.is_abandoned = true;
    shutdown(socket_of(v), SHUT_RDWR);
    resume(v);
}

static void free_if_over(visit *v) {
    if (v->connection || (v->is_dispatched && !v->reply.is_complete))
        return;
    v->http->server->metrics.n_in_flight -= v->is_dispatched;
    v->http->server->metrics.body_bytes -= v->body_bytes;
    v->http->server->metrics.reply_bytes -= v->exchange.reserved_bytes;
    infer_str_release(&v->exchange.body);
    writer_release(&v->reply.bytes);
    infer_release(NULL, v);
}

/* ---- The request ---- */

static bool has_body(struct MHD_Connection *connection) {
    const char *length = header_value(connection, "Content-Length");
    return (length && strcmp(length, "0") != 0) || header_value(connection, "Transfer-Encoding");
}

static enum MHD_Result pass_gate(visit *v, const char *method, const char *path) {
    const enum MHD_Result result = gate_open(&v->exchange.handler, v->http, v->connection, method, path);
    struct epoll_event hangup = {EPOLLRDHUP | EPOLLONESHOT, {.ptr = v}};
    v->is_watched =
        v->exchange.handler && epoll_ctl(v->http->hangups, EPOLL_CTL_ADD, socket_of(v), &hangup) == 0;
    return v->exchange.handler && !v->is_watched ? MHD_NO : result;
}

/* A response to the headers alone ends the connection, so a request without a body waits for its second call.
 */
static enum MHD_Result begin_visit(void **out, http *h, struct MHD_Connection *connection, const char *method,
                                   const char *path) {
    visit *v = *out = infer_alloc(NULL, 1, sizeof *v);
    if (!v)
        return MHD_NO;
    v->exchange.server = h->server;
    v->exchange.service = &h->server->service;
    v->http = h;
    v->connection = connection;
    if (!has_body(connection))
        return MHD_YES;
    const enum MHD_Result result = pass_gate(v, method, path);
    v->lingers = !v->exchange.handler;
    return result;
}

static enum MHD_Result receive(visit *v, const char *bytes, size_t n_bytes) {
    if (!v->refusal)
        v->refusal = gate_check_room(v->http, v->body_bytes, n_bytes);
    if (v->refusal) {
        v->discarded_bytes += n_bytes;
        return v->discarded_bytes <= MAX_DISCARDED_BYTES ? MHD_YES : MHD_NO;
    }
    v->body_bytes += n_bytes;
    v->http->server->metrics.body_bytes += n_bytes;
    return infer_str_append(&v->exchange.body, bytes, n_bytes) ? MHD_YES : MHD_NO;
}

static enum MHD_Result dispatch(visit *v) {
    const int refusal = v->refusal ? v->refusal : gate_check_room(v->http, v->body_bytes, 0);
    if (refusal)
        return gate_refuse(v->http, v->connection, refusal);
    server *s = v->http->server;
    s->metrics.n_in_flight++;
    v->is_dispatched = true;
    v->exchange.arrival_time = seconds_now();
    suspend(v);
    queue_add(&s->for_workers, &v->exchange);
    return MHD_YES;
}

/* ---- The reply ---- */

static ssize_t read_stream(void *user, uint64_t position, char *out, size_t capacity) {
    (void)position;
    visit *v = user;
    if (v->exchange.is_abandoned)
        return MHD_CONTENT_READER_END_WITH_ERROR;
    const size_t n_left = v->reply.bytes.text.length - v->n_sent;
    if (n_left == 0 && v->reply.is_complete)
        return MHD_CONTENT_READER_END_OF_STREAM;
    if (n_left == 0) {
        suspend(v);
        return 0;
    }
    const size_t n_bytes = n_left < capacity ? n_left : capacity;
    memcpy(out, v->reply.bytes.text.data + v->n_sent, n_bytes);
    v->n_sent += n_bytes;
    return (ssize_t)n_bytes;
}

static enum MHD_Result begin_reply(visit *v) {
    if (v->exchange.is_abandoned)
        return MHD_NO;
    if (!v->reply.is_stream)
        return respond(v->http, v->connection, v->reply.status, response_from(&v->reply.bytes),
                       (header[]){{"Content-Type", JSON_TYPE}, {NULL}});
    return respond(
        v->http, v->connection, v->reply.status,
        MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES, read_stream, v, NULL),
        (header[]){{"Content-Type", "text/event-stream; charset=utf-8"},
                   {"X-Accel-Buffering", "no"}, /* or nginx would hold the events back */
                   {NULL}});
}

/* Only once it is the larger part, so that a reader who stays behind costs linear time. */
static void forget_sent(visit *v) {
    str_buffer *text = &v->reply.bytes.text;
    if (v->n_sent == 0 || v->n_sent < text->length / 2)
        return;
    text->length -= v->n_sent;
    memmove(text->data, text->data + v->n_sent, text->length);
    v->n_sent = 0;
}

static void take_news(visit *v, parcel *news) {
    const bool is_behind = v->reply.bytes.text.length - v->n_sent > MAX_BACKLOG_BYTES;
    forget_sent(v);
    parcel_append(&v->reply, news);
    if (v->exchange.is_abandoned) {
        free_if_over(v);
    } else if (is_behind || v->reply.bytes.has_failed) {
        v->http->server->metrics.n_slow_readers += is_behind;
        abandon(v);
    } else {
        resume(v);
    }
}

void http_deliver(http *h) {
    parcel news;
    for (exchange *x; (x = postbox_collect(&news, h->server->postbox));)
        take_news((visit *)x, &news);
}

void http_notice_hangups(http *h) {
    struct epoll_event events[HANGUPS_AT_ONCE];
    const int n_events = epoll_wait(h->hangups, events, HANGUPS_AT_ONCE, 0);
    for (int i = 0; i < n_events; i++)
        abandon(events[i].data.ptr);
}

/* ---- The daemon's callbacks ---- */

/* It is called for the headers, for each piece of the body, at the body's end, and after a resumption. */
enum MHD_Result http_on_request(void *user, struct MHD_Connection *connection, const char *path,
                                const char *method, const char *version, const char *upload,
                                size_t *upload_bytes, void **request) {
    (void)version;
    visit *v = *request;
    if (!v)
        return begin_visit(request, user, connection, method, path);
    if (*upload_bytes > 0) {
        const size_t n_bytes = *upload_bytes;
        *upload_bytes = 0;
        return receive(v, upload, n_bytes);
    }
    if (v->is_dispatched)
        return begin_reply(v);
    const enum MHD_Result result = v->exchange.handler ? MHD_YES : pass_gate(v, method, path);
    return v->is_watched ? dispatch(v) : result;
}

void http_on_end(void *user, struct MHD_Connection *connection, void **request,
                 enum MHD_RequestTerminationCode cause) {
    (void)connection;
    http *h = user;
    visit *v = *request;
    *request = NULL;
    if (!v)
        return;
    if (v->is_watched)
        epoll_ctl(h->hangups, EPOLL_CTL_DEL, socket_of(v), NULL);
    if (v->lingers && cause == MHD_REQUEST_TERMINATED_COMPLETED_OK)
        lingering_add(&h->lingering, socket_of(v));
    v->exchange.is_abandoned = true;
    v->connection = NULL;
    free_if_over(v);
}
