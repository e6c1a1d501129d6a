/* Who may use the server. Any web page can send requests to a loopback address, so browsers are held to the
 * server's own origin. */
#ifndef INFER_SERVE_ACCESS_H
#define INFER_SERVE_ACCESS_H

#include <nettle/sha2.h>

#include "base/str.h"
#include "common/flags.h"

/* Start from zero. */
typedef struct access_rules {
    flag_list keys, origins, hosts; /* as typed: an item may hold several, between commas */
    const char *key_path;
    bool is_loopback;

    uint8_t (*digests)[SHA256_DIGEST_SIZE]; /* of all the keys */
    size_t n_digests, capacity;
} access_rules;

extern const flag access_flag_table[];

infer_status access_read_keys(access_rules *rules, infer_error *error);
void access_release(access_rules *rules);

/* These take the values of headers, or NULL for those that are absent. */
bool access_allows_host(const access_rules *rules, const char *host);
bool access_is_own_origin(const char *origin, const char *host);
bool access_allows_origin(const access_rules *rules, const char *origin);
bool access_allows_key(const access_rules *rules, const char *authorization, const char *api_key);

#endif
