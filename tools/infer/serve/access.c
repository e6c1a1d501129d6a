#include "access.h"

#include <arpa/inet.h>
#include <nettle/memops.h>
#include <stdlib.h>

#include "base/memory.h"
#include "common/text_file.h"

#define FIELD(name) offsetof(access_rules, name)

const flag access_flag_table[] = {
    {"--api-key", "KEY,...", "require one of these (default: $LLAMA_API_KEY, if set)", FLAG_LIST,
     FIELD(keys)},
    {"--api-key-file", "FILE",
     "likewise, one on a line; # begins a comment (default: $LLAMA_ARG_API_KEY_FILE)", FLAG_TEXT,
     FIELD(key_path)},
    {"--cors-origins", "URL,...|*", "let pages from these origins use the server", FLAG_LIST, FIELD(origins)},
    {"--allow-host", "NAME,...", "further names by which a loopback server without a key is reached",
     FLAG_LIST, FIELD(hosts)},
    {NULL},
};

/* Takes the next item that is not empty off a list, without the blanks around it. */
static bool next_item(str *item, const char **list, const char *separators) {
    while (**list && (strchr(separators, **list) || strchr(" \t", **list)))
        ++*list;
    *item = (str){*list, strcspn(*list, separators)};
    *list += item->length;
    while (item->length > 0 && strchr(" \t", item->data[item->length - 1]))
        item->length--;
    return item->length > 0;
}

static bool equal_but_for_case(str a, str b) {
    return a.length == b.length && strncasecmp(a.data, b.data, a.length) == 0;
}

static bool is_listed(const flag_list *list, str name) {
    for (size_t i = 0; i < list->n_items; i++) {
        str item;
        for (const char *rest = list->items[i]; next_item(&item, &rest, ",");) {
            item.length -= item.data[item.length - 1] == '/';
            if (str_is(item, "*") || equal_but_for_case(item, name))
                return true;
        }
    }
    return false;
}

/* ---- Keys ---- */

static void digest_key(uint8_t digest[SHA256_DIGEST_SIZE], str key) {
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, key.length, (const uint8_t *)key.data);
    sha256_digest(&hash, SHA256_DIGEST_SIZE, digest);
}

/* A source without a key is an error, since an unset variable must not leave the server open. */
static infer_status add_keys(access_rules *rules, const char *list, bool is_file, const char *source,
                             infer_error *error) {
    const size_t n_before = rules->n_digests;
    for (str key; next_item(&key, &list, is_file ? "\n" : ",");) {
        if (is_file && *key.data == '#')
            continue;
        if (!infer_reserve(NULL, &rules->digests, &rules->capacity, rules->n_digests + 1,
                           sizeof *rules->digests))
            return FAIL_MEMORY(error, "the keys");
        digest_key(rules->digests[rules->n_digests++], key);
    }
    return rules->n_digests > n_before ? INFER_OK
                                       : FAIL(error, INFER_ERROR_ARGUMENT, "%s holds no key", source);
}

static infer_status add_key_file(access_rules *rules, const char *path, infer_error *error) {
    str_buffer file;
    infer_status status = infer_input_read_text(&file, path, error);
    if (status == INFER_OK)
        status = add_keys(rules, file.data, true, path, error);
    infer_str_release(&file);
    return status;
}

infer_status access_read_keys(access_rules *rules, infer_error *error) {
    for (size_t i = 0; i < rules->keys.n_items; i++)
        TRY(add_keys(rules, rules->keys.items[i], false, "--api-key", error));
    if (rules->key_path)
        TRY(add_key_file(rules, rules->key_path, error));
    if (rules->n_digests > 0)
        return INFER_OK;
    const char *keys = getenv("LLAMA_API_KEY"), *path = getenv("LLAMA_ARG_API_KEY_FILE");
    if (keys)
        TRY(add_keys(rules, keys, false, "LLAMA_API_KEY", error));
    const infer_status status = path ? add_key_file(rules, path, error) : INFER_OK;
    if (status != INFER_OK)
        infer_error_prefix(error, "LLAMA_ARG_API_KEY_FILE");
    return status;
}

void access_release(access_rules *rules) {
    infer_release(NULL, rules->digests);
}

/* The time depends neither on how much of a key is right, nor on the keys' lengths. */
static bool is_key(const access_rules *rules, const char *given) {
    uint8_t digest[SHA256_DIGEST_SIZE];
    digest_key(digest, str_from(given));
    int n_matches = 0;
    for (size_t i = 0; i < rules->n_digests; i++)
        n_matches += memeql_sec(digest, rules->digests[i], sizeof digest);
    return n_matches > 0;
}

bool access_allows_key(const access_rules *rules, const char *authorization, const char *api_key) {
    const str scheme = str_from("Bearer ");
    const bool has_bearer = authorization && strncasecmp(authorization, scheme.data, scheme.length) == 0;
    return rules->n_digests == 0 || (has_bearer && is_key(rules, authorization + scheme.length)) ||
           (api_key && is_key(rules, api_key));
}

/* ---- Hosts and origins ---- */

static bool is_address(str name, int family) {
    char text[INET6_ADDRSTRLEN] = "";
    struct in6_addr address;
    infer_text_append(text, sizeof text, "%.*s", STR_ARGS(name));
    return name.length < sizeof text && inet_pton(family, text, &address) == 1;
}

/* A site can point its own name at 127.0.0.1, and so become the server's origin. That gains it nothing if
 * there is a key, and a server on another address has names that we cannot know. */
bool access_allows_host(const access_rules *rules, const char *host) {
    if (!host || !rules->is_loopback || rules->n_digests > 0)
        return true;
    if (*host == '[')
        return is_address((str){host + 1, strcspn(host + 1, "]")}, AF_INET6);
    const str name = {host, strcspn(host, ":")};
    return equal_but_for_case(name, str_from("localhost")) || str_ends_with(name, str_from(".localhost")) ||
           is_address(name, AF_INET) || is_listed(&rules->hosts, name);
}

bool access_is_own_origin(const char *origin, const char *host) {
    const char *separator = strstr(origin, "://");
    return separator && host && strcasecmp(separator + strlen("://"), host) == 0;
}

bool access_allows_origin(const access_rules *rules, const char *origin) {
    return is_listed(&rules->origins, str_from(origin));
}
