#include "common/hub/http.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/error.h"
#include "base/str.h"

enum {
    MAX_REDIRECTS = 10,
    QUERY_RETRIES = 2, /* in a row that bring nothing new */
    FILE_RETRIES = 3,
    MAX_PAUSE_SECONDS = 30,
    RECEIVE_BUFFER_BYTES = 1 << 19
};

typedef struct origin {
    bool is_https;
    char host[256];
    char port[8];
} origin;

struct hub_client {
    const hub_settings *settings;
    CURL *curl;
    origin endpoint;
    struct curl_slist *authorization; /* NULL without a token */
    bool has_fallback, has_succeeded, refuses_head;
    char curl_message[CURL_ERROR_SIZE];
};

/* The headers of one answer that hub_response does not take as they are. */
typedef struct raw_headers {
    char linked_etag[128], linked_size[32], content_range[96], content_type[96];
} raw_headers;

/* One try at a request, through all of its redirects. */
typedef struct attempt {
    hub_client *client;
    hub_sink *sink;
    hub_response *response;
    infer_error *error;
    origin server;
    raw_headers headers;
    bool body_started;
    infer_status body_status;
    bool may_retry;
} attempt;

static bool copy_url_part(char *out, size_t size, CURLU *url, CURLUPart part) {
    char *text = NULL;
    bool fits = curl_url_get(url, part, &text, CURLU_DEFAULT_PORT) == CURLUE_OK &&
                (size_t)snprintf(out, size, "%s", text) < size;
    curl_free(text);
    return fits;
}

/* False unless `text` is an HTTP or HTTPS URL. */
static bool parse_origin(origin *out, const char *text) {
    CURLU *url = curl_url();
    char scheme[8] = "";
    bool is_url = url && curl_url_set(url, CURLUPART_URL, text, 0) == CURLUE_OK &&
                  copy_url_part(scheme, sizeof scheme, url, CURLUPART_SCHEME) &&
                  copy_url_part(out->host, sizeof out->host, url, CURLUPART_HOST) &&
                  copy_url_part(out->port, sizeof out->port, url, CURLUPART_PORT);
    curl_url_cleanup(url);
    out->is_https = strcmp(scheme, "https") == 0;
    return is_url && (out->is_https || strcmp(scheme, "http") == 0);
}

static bool is_endpoint(const hub_client *client, const origin *server) {
    return server->is_https == client->endpoint.is_https &&
           strcasecmp(server->host, client->endpoint.host) == 0 &&
           strcmp(server->port, client->endpoint.port) == 0;
}

static long status_of(CURL *curl) {
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static int64_t content_length_of(CURL *curl) {
    curl_off_t length = -1;
    curl_easy_getinfo(curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
    return length;
}

/* ---- Headers ---- */

/* If `line` is the header `name` and `out` is still empty, stores its value without blanks and quotes. */
static void keep_header(char *out, size_t size, str line, const char *name) {
    size_t start = strlen(name), end = line.length;
    if (*out || end <= start || line.data[start] != ':' || strncasecmp(line.data, name, start) != 0)
        return;
    for (start++; start < end && strchr(" \t\"", line.data[start]);)
        start++;
    while (end > start && strchr(" \t\r\n\"", line.data[end - 1]))
        end--;
    if (end - start < size)
        snprintf(out, size, "%.*s", (int)(end - start), line.data + start);
}

static size_t on_header(char *bytes, size_t one, size_t n_bytes, void *user) {
    (void)one;
    hub_response *response = ((attempt *)user)->response;
    raw_headers *raw = &((attempt *)user)->headers;
    str line = {bytes, n_bytes};
    keep_header(response->commit, sizeof response->commit, line, "X-Repo-Commit");
    keep_header(response->etag, sizeof response->etag, line, "ETag");
    keep_header(response->last_modified, sizeof response->last_modified, line, "Last-Modified");
    keep_header(response->error_code, sizeof response->error_code, line, "X-Error-Code");
    keep_header(response->link, sizeof response->link, line, "Link");
    keep_header(raw->linked_etag, sizeof raw->linked_etag, line, "X-Linked-Etag");
    keep_header(raw->linked_size, sizeof raw->linked_size, line, "X-Linked-Size");
    keep_header(raw->content_range, sizeof raw->content_range, line, "Content-Range");
    keep_header(raw->content_type, sizeof raw->content_type, line, "Content-Type");
    return n_bytes;
}

static void describe_file(attempt *a) {
    hub_response *response = a->response;
    bool is_final = response->status / 100 == 2;
    /* A storage server's ETag can look like a SHA-256 and be some other hash. */
    bool trusts_etag = is_final && *response->commit && is_endpoint(a->client, &a->server);
    if (!*response->hash && (*a->headers.linked_etag || trusts_etag))
        memcpy(response->hash, *a->headers.linked_etag ? a->headers.linked_etag : response->etag,
               sizeof response->hash);
    if (response->n_bytes < 0 && *a->headers.linked_size)
        response->n_bytes = strtoll(a->headers.linked_size, NULL, 10);
    if (response->n_bytes < 0 && response->status == 200)
        response->n_bytes = content_length_of(a->client->curl);
    response->is_html = is_final && strncasecmp(a->headers.content_type, "text/html", 9) == 0;
}

/* ---- Bodies ---- */

static infer_status clear_sink(hub_sink *sink, infer_error *error) {
    sink->n_bytes = 0;
    return sink->clear(sink->user, error);
}

static infer_status start_again(attempt *a) {
    TRY(clear_sink(a->sink, a->error));
    a->may_retry = true;
    return FAIL(a->error, INFER_ERROR_IO, "%s cannot continue the download", a->server.host);
}

/* Lines the sink up with what the server chose to send: the rest that was asked for, or the whole. */
static infer_status start_body(attempt *a) {
    hub_sink *sink = a->sink;
    a->body_started = true;
    if (status_of(a->client->curl) == 206) {
        const char *range = a->headers.content_range;
        if (strncasecmp(range, "bytes ", 6) != 0 || strtoll(range + 6, NULL, 10) != sink->n_bytes)
            return start_again(a);
        const char *total = strchr(range, '/');
        if (sink->total < 0 && total && total[1] != '*')
            sink->total = strtoll(total + 1, NULL, 10);
        return INFER_OK;
    }
    int64_t length = content_length_of(a->client->curl);
    if (sink->total >= 0 && length >= 0 && length != sink->total)
        return FAIL(a->error, INFER_ERROR_IO, "%s offers %" PRId64 " bytes where %" PRId64 " were expected",
                    a->server.host, length, sink->total);
    if (sink->total < 0 && sink->is_file)
        sink->total = length;
    return clear_sink(sink, a->error);
}

static infer_status take_body(attempt *a, const char *bytes, size_t n_bytes) {
    hub_sink *sink = a->sink;
    if (!a->body_started)
        TRY(start_body(a));
    if (sink->total >= 0 && (int64_t)n_bytes > sink->total - sink->n_bytes)
        return FAIL(a->error, INFER_ERROR_IO, "%s sent more than the %" PRId64 " bytes expected",
                    a->server.host, sink->total);
    TRY(sink->write(sink->user, bytes, n_bytes, a->error));
    sink->n_bytes += (int64_t)n_bytes;
    return INFER_OK;
}

static size_t on_body(char *bytes, size_t one, size_t n_bytes, void *user) {
    (void)one;
    attempt *a = user;
    if (status_of(a->client->curl) / 100 != 2)
        return n_bytes; /* the page of a redirect or an error */
    if (!a->sink)
        return 0; /* a GET that stands in for a HEAD ends here */
    a->body_status = take_body(a, bytes, n_bytes);
    return a->body_status == INFER_OK ? n_bytes : 0;
}

static infer_status finish_body(attempt *a) {
    if (!a->body_started)
        TRY(start_body(a));
    a->may_retry = a->sink->n_bytes < a->sink->total;
    if (a->may_retry)
        return FAIL(a->error, INFER_ERROR_IO, "%s closed the connection early", a->server.host);
    return INFER_OK;
}

/* ---- Failures ---- */

static infer_status fail_transfer(attempt *a, CURLcode code) {
    const hub_client *client = a->client;
    const char *cause = *client->curl_message ? client->curl_message : curl_easy_strerror(code);
    switch (code) {
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        return FAIL(a->error, INFER_ERROR_IO, "cannot trust %s: %s; check CURL_CA_BUNDLE and SSL_CERT_FILE",
                    a->server.host, cause);
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
        a->may_retry = client->has_succeeded; /* else there is no network, and waiting would only annoy */
        return FAIL(a->error, INFER_ERROR_IO, "cannot reach %s: %s", a->server.host, cause);
    default:
        a->may_retry = true;
        return FAIL(a->error, INFER_ERROR_IO, "the connection to %s %s: %s", a->server.host,
                    code == CURLE_OPERATION_TIMEDOUT ? "stalled" : "failed", cause);
    }
}

static const char *explain_status(const hub_response *response, bool has_token) {
    long status = response->status;
    if (strcmp(response->error_code, "GatedRepo") == 0)
        return has_token ? "the repository is gated and the token has no access; accept its terms on its page"
                         : "the repository is gated; accept its terms on its page, then set HF_TOKEN";
    if (strcmp(response->error_code, "RepoNotFound") == 0 || (status == 401 && !has_token))
        return has_token ? "no such repository, or the token has no access to it; check the name"
                         : "no such repository, or a private one; check the name, or set HF_TOKEN";
    if (status == 401)
        return "the token was refused; check -hft, HF_TOKEN or the token file";
    if (status == 403)
        return has_token ? "access denied; check the name, and what the token may read"
                         : "access denied; check the name, or set HF_TOKEN";
    if (status == 404)
        return "not found; check the name";
    if (status == 429)
        return "too many requests; try again later";
    return status >= 500 ? "the server failed; try again later" : "unexpected answer";
}

static infer_status fail_status(attempt *a) {
    long status = a->response->status;
    if (status == 416 && a->sink)
        return start_again(a);
    a->may_retry = status == 408 || status == 429 || (status >= 500 && status != 501);
    return FAIL(a->error, INFER_ERROR_IO, "%s (HTTP %ld from %s)",
                explain_status(a->response, a->client->authorization != NULL), status, a->server.host);
}

/* ---- Requests ---- */

/* One question and its answer, whatever the status. */
static infer_status exchange(attempt *a, const char *url) {
    hub_client *client = a->client;
    CURL *curl = client->curl;
    a->response->status = 0;
    if (!parse_origin(&a->server, url))
        return FAIL(a->error, INFER_ERROR_IO, "%s points to an address that is not HTTP",
                    client->endpoint.host);

    bool is_file = a->sink && a->sink->is_file;
    char range[32];
    snprintf(range, sizeof range, "%" PRId64 "-", is_file ? a->sink->n_bytes : 0);
    long seconds = is_file ? client->settings->download_seconds : client->settings->query_seconds;
    if (curl_easy_setopt(curl, CURLOPT_URL, url) != CURLE_OK ||
        curl_easy_setopt(curl, CURLOPT_RANGE, is_file && a->sink->n_bytes > 0 ? range : NULL) != CURLE_OK)
        return FAIL_MEMORY(a->error, "a request");
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER,
                     is_endpoint(client, &a->server) ? client->authorization : NULL);
    curl_easy_setopt(curl, a->sink || client->refuses_head ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, seconds);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, a);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, a);

    a->headers = (raw_headers){0};
    CURLcode code = curl_easy_perform(curl);
    TRY(a->body_status);
    if (code != CURLE_OK && (code != CURLE_WRITE_ERROR || a->sink))
        return fail_transfer(a, code);
    a->response->status = status_of(curl);
    describe_file(a);
    return INFER_OK;
}

/* Redirects are followed here and not by libcurl, so that one rule decides who sees the token. */
static infer_status follow(attempt *a, const char *url) {
    hub_client *client = a->client;
    for (int n_redirects = 0; n_redirects <= MAX_REDIRECTS; n_redirects++) {
        TRY(exchange(a, url));
        long status = a->response->status;
        if (status / 100 == 2)
            return a->sink ? finish_body(a) : INFER_OK;
        const char *target = NULL; /* lives until the next transfer */
        curl_easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &target);
        if (!target)
            return fail_status(a);
        if (!a->sink && *a->response->hash)
            return INFER_OK; /* all is known, and a signed link may be good for GET alone */
        url = target;
    }
    return FAIL(a->error, INFER_ERROR_IO, "too many redirects from %s", client->endpoint.host);
}

/* 1, 2, 4 seconds, or what the server asked for. */
static void pause_before_retry(CURL *curl, int n_failures) {
    curl_off_t seconds = 0;
    curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &seconds);
    if (seconds < 1)
        seconds = 1 << (n_failures - 1);
    sleep(seconds < MAX_PAUSE_SECONDS ? (unsigned)seconds : MAX_PAUSE_SECONDS);
}

infer_status infer_hub_request(hub_response *response, hub_client *client, const char *url, hub_sink *sink,
                               infer_error *error) {
    bool is_file = sink && sink->is_file;
    int64_t furthest = is_file ? sink->n_bytes : 0;
    for (int n_failures = 0;;) {
        *response = (hub_response){.n_bytes = -1};
        attempt a = {.client = client, .sink = sink, .response = response, .error = error};
        infer_status status = follow(&a, url);
        client->has_succeeded |= status == INFER_OK;
        if (!sink && !client->refuses_head && (response->status == 405 || response->status == 501)) {
            client->refuses_head = true;
            continue;
        }
        if (status == INFER_OK || !a.may_retry || (client->has_fallback && !client->has_succeeded))
            return status;
        if (is_file && sink->n_bytes > furthest) { /* a flaky link may drop any number of times */
            furthest = sink->n_bytes;
            n_failures = 0;
        } else if (++n_failures > (is_file ? FILE_RETRIES : QUERY_RETRIES)) {
            return status;
        } else {
            pause_before_retry(client->curl, n_failures);
        }
    }
}

static infer_status configure(hub_client *client, infer_error *error) {
    const hub_settings *settings = client->settings;
    if (!parse_origin(&client->endpoint, settings->endpoint.text))
        return FAIL(error, INFER_ERROR_IO,
                    "MODEL_ENDPOINT or HF_ENDPOINT must be an http:// or https:// URL");
    CURL *curl = client->curl = curl_easy_init();
    if (*settings->token)
        client->authorization =
            curl_slist_append(NULL, infer_hub_location("Authorization: Bearer %s", settings->token).text);
    if (!curl || (*settings->token && !client->authorization))
        return FAIL_MEMORY(error, "a connection");
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "infer/" INFER_VERSION);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->curl_message);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    if (settings->ca_file)
        curl_easy_setopt(curl, CURLOPT_CAINFO, settings->ca_file);
    if (settings->ca_folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, settings->ca_folder);
    return INFER_OK;
}

infer_status infer_hub_client_create(hub_client **out, const hub_settings *settings, bool has_fallback,
                                     infer_error *error) {
    *out = NULL;
    hub_client *client = calloc(1, sizeof *client);
    if (!client)
        return FAIL_MEMORY(error, "a connection");
    client->settings = settings;
    client->has_fallback = has_fallback;
    infer_status status = configure(client, error);
    if (status == INFER_OK)
        *out = client;
    else
        infer_hub_client_free(client);
    return status;
}

void infer_hub_client_free(hub_client *client) {
    if (!client)
        return;
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->authorization);
    free(client);
}
