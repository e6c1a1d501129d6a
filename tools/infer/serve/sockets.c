#include "sockets.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/clock.h"

enum {
    MAX_CONNECTIONS = 4096,
    N_OTHER_FILES = MAX_LINGERING + 64,
    LINGER_SECONDS = 5,
    LINGER_CHECK_MS = 1000,
    DISCARDED_AT_ONCE = 1 << 16
};

static int listen_at(const struct addrinfo *address) {
    const int on = 1, made = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (made < 0 || (setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
                     bind(made, address->ai_addr, address->ai_addrlen) == 0 && listen(made, SOMAXCONN) == 0))
        return made;
    const int cause = errno;
    close(made);
    errno = cause;
    return -1;
}

static void describe(listener *l) {
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    char host[INET6_ADDRSTRLEN + 32] = "", port[8] = "";
    if (getsockname(l->socket, (struct sockaddr *)&address, &size) == 0)
        getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV);
    const str name = str_from(host);
    l->is_loopback = str_is(name, "::1") || str_starts_with(name, str_from("127.")) ||
                     str_starts_with(name, str_from("::ffff:127."));
    snprintf(l->url, sizeof l->url, strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s", host, port);
}

infer_status listener_open(listener *out, const char *host, int32_t port, infer_error *error) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *addresses;
    const int fault = getaddrinfo(host, service, &hints, &addresses);
    if (fault)
        return FAIL(error, INFER_ERROR_IO, "--host %s: %s", host, gai_strerror(fault));
    /* A name with both kinds of address, such as localhost, is most often reached by IPv4. */
    const struct addrinfo *chosen = addresses;
    while (chosen->ai_family != AF_INET && chosen->ai_next)
        chosen = chosen->ai_next;
    out->socket = listen_at(chosen);
    const int cause = errno;
    freeaddrinfo(addresses);
    if (out->socket < 0)
        return FAIL(error, INFER_ERROR_IO, "cannot listen on %s, port %d: %s%s", host, port, strerror(cause),
                    cause == EADDRINUSE ? "; choose another with --port" : "");
    describe(out);
    return INFER_OK;
}

unsigned count_possible_connections(void) {
    const rlim_t wanted = MAX_CONNECTIONS + N_OTHER_FILES;
    struct rlimit files = {0};
    if (getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur < wanted) {
        const struct rlimit raised = {files.rlim_max < wanted ? files.rlim_max : wanted, files.rlim_max};
        if (setrlimit(RLIMIT_NOFILE, &raised) == 0)
            files = raised;
    }
    if (files.rlim_cur >= wanted)
        return MAX_CONNECTIONS;
    return (unsigned)(files.rlim_cur / 2 > N_OTHER_FILES ? files.rlim_cur - N_OTHER_FILES
                                                         : files.rlim_cur / 2);
}

void lingering_add(lingering *l, int socket) {
    const int duplicate = l->count < MAX_LINGERING ? fcntl(socket, F_DUPFD_CLOEXEC, 0) : -1;
    if (duplicate < 0)
        return;
    l->sockets[l->count] = duplicate;
    l->deadlines[l->count++] = seconds_now() + LINGER_SECONDS;
}

void lingering_watch(struct pollfd *out, int *timeout_ms, const lingering *l) {
    for (size_t i = 0; i < l->count; i++)
        out[i] = (struct pollfd){l->sockets[i], POLLIN};
    if (l->count > 0 && (*timeout_ms < 0 || *timeout_ms > LINGER_CHECK_MS))
        *timeout_ms = LINGER_CHECK_MS;
}

void lingering_tend(lingering *l) {
    char discarded[DISCARDED_AT_ONCE];
    for (size_t i = l->count; i-- > 0;) {
        const ssize_t n_bytes = recv(l->sockets[i], discarded, sizeof discarded, MSG_DONTWAIT);
        if ((n_bytes > 0 || (n_bytes < 0 && errno == EAGAIN)) && seconds_now() < l->deadlines[i])
            continue;
        close(l->sockets[i]);
        l->count--;
        l->sockets[i] = l->sockets[l->count];
        l->deadlines[i] = l->deadlines[l->count];
    }
}

void lingering_release(lingering *l) {
    while (l->count > 0)
        close(l->sockets[--l->count]);
}
