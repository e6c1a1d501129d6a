#include "network.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "../output.h"
#include "postbox.h"

enum {
    CONNECTION_BYTES = 128 << 10 /* for its headers and buffers */
};

/* For signal handlers, which are given no state. */
static atomic_bool must_drain, was_signalled;
static atomic_int bell = -1;

void network_drain(void) {
    const int saved_errno = errno;
    must_drain = true;
    eventfd_write(bell, 1);
    errno = saved_errno;
}

static void on_signal(int number) {
    if (atomic_exchange(&was_signalled, true))
        _exit(128 + number);
    network_drain();
}

void network_drain_on_signals(void) {
    const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
}

static void begin_draining(network *n) {
    n->http.is_draining = true;
    close(MHD_quiesce_daemon(n->daemon));
    const int32_t n_left = n->http.server->metrics.n_in_flight;
    if (was_signalled && n_left > 0)
        output_note("finishing %d request%s; a second signal exits at once", n_left, n_left > 1 ? "s" : "");
}

static unsigned count_connections(const network *n) {
    return MHD_get_daemon_info(n->daemon, MHD_DAEMON_INFO_CURRENT_CONNECTIONS)->num_connections;
}

/* A daemon that was full only listens again in the run after the one that made room, and nothing else might
 * ever bring that run about. */
static void run_daemon(network *n) {
    unsigned n_before;
    do {
        n_before = count_connections(n);
        MHD_run(n->daemon);
    } while (count_connections(n) < n_before);
}

static void take_turn(network *n) {
    enum {
        BELL,
        HANGUPS,
        DAEMON,
        N_FIXED
    };
    http *h = &n->http;
    struct pollfd watched[N_FIXED + MAX_LINGERING] = {
        [BELL] = {h->server->postbox->bell, POLLIN},
        [HANGUPS] = {h->hangups, POLLIN},
        [DAEMON] = {MHD_get_daemon_info(n->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd, POLLIN}};
    MHD_UNSIGNED_LONG_LONG due_ms;
    int timeout_ms =
        MHD_get_timeout(n->daemon, &due_ms) != MHD_YES ? -1 : (int)(due_ms < INT_MAX ? due_ms : INT_MAX);
    lingering_watch(watched + N_FIXED, &timeout_ms, &h->lingering);
    poll(watched, N_FIXED + h->lingering.count, timeout_ms);

    if (watched[HANGUPS].revents)
        http_notice_hangups(h);
    if (watched[BELL].revents) {
        eventfd_read(watched[BELL].fd, &(eventfd_t){0});
        http_deliver(h);
    }
    if (must_drain && !h->is_draining)
        begin_draining(n);
    lingering_tend(&h->lingering);
    run_daemon(n);
}

static void *run_network(void *user) {
    network *n = user;
    server *s = n->http.server;
    while (!n->http.is_draining || s->metrics.n_in_flight > 0)
        take_turn(n);
    queue_close(&s->for_engine);
    return NULL;
}

static void release_network(network *n) {
    if (n->daemon)
        MHD_stop_daemon(n->daemon);
    lingering_release(&n->http.lingering);
    close(n->http.hangups);
    bell = -1;
}

infer_status network_start(network *n, server *s, int listening_socket, infer_error *error) {
    *n = (network){{s, epoll_create1(EPOLL_CLOEXEC)}};
    bell = s->postbox->bell;
    // clang-format off
    n->daemon = MHD_start_daemon(MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL, http_on_request, &n->http,
                                 MHD_OPTION_NOTIFY_COMPLETED, http_on_end, &n->http,
                                 MHD_OPTION_LISTEN_SOCKET, listening_socket,
                                 MHD_OPTION_CONNECTION_LIMIT, count_possible_connections(),
                                 MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_BYTES,
                                 MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)s->timeout_seconds,
                                 MHD_OPTION_END);
    // clang-format on
    if (n->daemon && n->http.hangups >= 0 && pthread_create(&n->thread, NULL, run_network, n) == 0)
        return INFER_OK;
    release_network(n);
    return FAIL(error, INFER_ERROR_IO, "cannot start the HTTP server, for lack of files, threads or memory");
}

void network_stop(network *n) {
    network_drain();
    pthread_join(n->thread, NULL);
    release_network(n);
}
