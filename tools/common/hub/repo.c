#include "common/hub/repo.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/json.h"
#include "common/json_file.h"

enum {
    MAX_PAGES = 1000,
    MAX_PAGE_BYTES = 64 << 20
};

/* `hash` is whatever the server gave. Where that is no hash, the blob is named after `identity`. */
static infer_status add_file(hub_repo *repo, const char *path, int64_t n_bytes, const char *hash,
                             const char *identity, infer_error *error) {
    if (!infer_hub_is_safe_path(path))
        return INFER_OK;
    size_t size = strlen(path) + 1;
    char *copy = infer_arena_alloc(&repo->paths, size, 1);
    if (!copy ||
        !infer_reserve(NULL, &repo->files, &repo->files_capacity, repo->n_files + 1, sizeof(hub_file)))
        return FAIL_MEMORY(error, "the list of files");
    hub_file *file = &repo->files[repo->n_files++];
    *file = (hub_file){.path = memcpy(copy, path, size),
                       .n_bytes = n_bytes < 0 ? -1 : n_bytes,
                       .blob_is_sha256 = infer_hub_is_hex(hash, HUB_SHA256_DIGITS)};
    if (file->blob_is_sha256 || infer_hub_is_hex(hash, HUB_COMMIT_DIGITS))
        snprintf(file->blob, sizeof file->blob, "%s", hash);
    else
        infer_hub_digest(file->blob, sizeof file->blob, infer_hub_location("%s %s", path, identity).text);
    return INFER_OK;
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(((const hub_file *)a)->path, ((const hub_file *)b)->path);
}

static void finish_listing(hub_repo *repo) {
    repo->is_listed = true;
    if (repo->n_files > 0)
        qsort(repo->files, repo->n_files, sizeof *repo->files, compare_paths);
}

static const hub_file *known_file(const hub_repo *repo, const char *path) {
    for (size_t i = 0; i < repo->n_files; i++)
        if (strcmp(repo->files[i].path, path) == 0)
            return &repo->files[i];
    return NULL;
}

void infer_hub_repo_release(hub_repo *repo) {
    infer_release(NULL, repo->files);
    infer_arena_release(&repo->paths);
}

/* ---- From the cache ---- */

static infer_status add_cached_file(void *repo, const char *path, infer_error *error) {
    return add_file(repo, path, -1, "", "", error);
}

infer_status infer_hub_repo_open_snapshot(hub_repo *repo, const hub_commit *commit, infer_error *error) {
    repo->commit = *commit;
    TRY(infer_hub_walk_snapshot(repo->cache, commit, add_cached_file, repo, error));
    finish_listing(repo);
    return INFER_OK;
}

/* ---- From the listing ---- */

static infer_status append_page(void *user, const char *bytes, size_t n_bytes, infer_error *error) {
    str_buffer *page = user;
    if (page->length + n_bytes > MAX_PAGE_BYTES)
        return FAIL(error, INFER_ERROR_IO, "the list of files is too large");
    return infer_str_append(page, bytes, n_bytes) ? INFER_OK : FAIL_MEMORY(error, "the list of files");
}

static infer_status clear_page(void *user, infer_error *error) {
    (void)error;
    ((str_buffer *)user)->length = 0;
    return INFER_OK;
}

/* Fails only if no answer comes, or for lack of memory. For a refusal, or anything but JSON, `*out` is NULL.
 */
static infer_status query(json_t **out, hub_response *response, hub_repo *repo, const char *url,
                          infer_error *error) {
    str_buffer page = {0};
    hub_sink sink = {.write = append_page, .clear = clear_page, .user = &page, .total = -1};
    infer_status status = infer_hub_request(response, repo->client, url, &sink, error);
    *out = NULL;
    const bool lacks_memory =
        status == INFER_OK && page.data &&
        infer_json_read_strictly(out, (str){page.data, page.length}, NULL) == INFER_ERROR_MEMORY;
    infer_str_release(&page);
    if (lacks_memory)
        return FAIL_MEMORY(error, "the list of files");
    return response->status != 0 ? INFER_OK : status;
}

static hub_location api_url(const hub_repo *repo, const char *subject) {
    return infer_hub_location("%s/api/models/%s/%s/%s", repo->settings->endpoint.text, repo->cache->user,
                              repo->cache->name, subject);
}

static const char *text_of(const json_t *object, const char *key) {
    return json_text(json_object_get(object, key)).data;
}

static bool set_commit(hub_repo *repo, const char *text) {
    if (!infer_hub_is_hex(text, HUB_COMMIT_DIGITS))
        return false;
    memcpy(repo->commit.text, text, sizeof repo->commit.text);
    return true;
}

static infer_status query_commit(hub_repo *repo, infer_error *error) {
    json_t *refs;
    hub_response response;
    TRY(query(&refs, &response, repo, api_url(repo, "refs").text, error));
    const json_t *branches = json_object_get(refs, "branches");
    for (size_t i = 0; i < json_array_size(branches); i++)
        if (strcmp(text_of(json_array_get(branches, i), "name"), "main") == 0)
            set_commit(repo, text_of(json_array_get(branches, i), "targetCommit"));
    json_decref(refs);
    return INFER_OK;
}

static infer_status add_entries(hub_repo *repo, const json_t *entries, infer_error *error) {
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i);
        /* The outer oid of a large file is that of its Git LFS pointer. */
        const json_t *lfs = json_object_get(entry, "lfs");
        const json_t *content = json_is_object(lfs) ? lfs : entry;
        const json_t *size = json_object_get(content, "size");
        if (strcmp(text_of(entry, "type"), "file") == 0)
            TRY(add_file(repo, text_of(entry, "path"), json_is_integer(size) ? json_integer_value(size) : -1,
                         text_of(content, "oid"), repo->commit.text, error));
    }
    return INFER_OK;
}

/* From `<URL>; rel="next"`; empty on the last page. A mirror may pass on the hub's own link, so only its
 * query is taken. */
static hub_location next_page_query(const char *links) {
    for (const char *link = strchr(links, '<'); link; link = strchr(link + 1, '<')) {
        size_t url_length = strcspn(link, ">");
        const char *query = memchr(link, '?', url_length);
        const char *relation = strstr(link + url_length, "next");
        if (query && relation && relation < link + 1 + strcspn(link + 1, "<"))
            return infer_hub_location("%.*s", (int)(link + url_length - query), query);
    }
    return (hub_location){""};
}

static infer_status query_tree(hub_repo *repo, infer_error *error) {
    hub_location page_query = {"?recursive=true"};
    for (int page = 0; page < MAX_PAGES; page++) {
        hub_location url =
            infer_hub_location("%s/%s%s", api_url(repo, "tree").text, repo->commit.text, page_query.text);
        json_t *entries;
        hub_response response;
        TRY(query(&entries, &response, repo, url.text, error));
        bool is_page = json_is_array(entries);
        infer_status status = add_entries(repo, entries, error);
        json_decref(entries);
        TRY(status);
        if (!is_page)
            return page == 0 ? INFER_OK
                             : FAIL(error, INFER_ERROR_IO, "the list of files broke off; try again");
        page_query = next_page_query(response.link);
        if (!*page_query.text) {
            finish_listing(repo);
            return INFER_OK;
        }
    }
    return FAIL(error, INFER_ERROR_IO, "the list of files does not end");
}

infer_status infer_hub_repo_open_remote(hub_repo *repo, hub_client *client, infer_error *error) {
    repo->client = client;
    TRY(query_commit(repo, error));
    return *repo->commit.text ? query_tree(repo, error) : INFER_OK;
}

/* ---- File by file ---- */

/* A mirror without a listing may know no revision but "main". */
static hub_location file_url(const hub_repo *repo, const char *path) {
    hub_location url =
        infer_hub_location("%s/%s/%s/resolve/%s/", repo->settings->endpoint.text, repo->cache->user,
                           repo->cache->name, repo->is_listed ? repo->commit.text : "main");
    char *end = url.text + strlen(url.text);
    for (const unsigned char *byte = (const unsigned char *)path; *byte; byte++) {
        bool is_plain = *byte < 0x80 && (isalnum(*byte) || strchr("/-._~", *byte));
        end += snprintf(end, sizeof "%00", is_plain ? "%c" : "%%%02X", *byte);
    }
    return url;
}

static infer_status probe(hub_repo *repo, const char *path, infer_error *error) {
    hub_response response;
    infer_status status = infer_hub_request(&response, repo->client, file_url(repo, path).text, NULL, error);
    if (response.status == 404 && strcmp(response.error_code, "RepoNotFound") != 0)
        return INFER_OK;
    TRY(status);
    if (response.is_html)
        return FAIL(error, INFER_ERROR_IO,
                    "a web page came in place of %s; check the network and HF_ENDPOINT", path);

    hub_location identity = infer_hub_location("%s %s %s %" PRId64 " %s", response.commit, response.etag,
                                               response.last_modified, response.n_bytes, path);
    if (!*repo->commit.text && !set_commit(repo, response.commit)) {
        infer_hub_digest(repo->commit.text, sizeof repo->commit.text, identity.text);
        repo->commit_is_made_up = true;
    }
    if (!repo->commit_is_made_up && *response.commit && strcmp(response.commit, repo->commit.text) != 0)
        return FAIL(error, INFER_ERROR_IO, "the repository changed during the download; try again");
    return add_file(repo, path, response.n_bytes, response.hash, identity.text, error);
}

infer_status infer_hub_repo_has(bool *has, hub_repo *repo, const char *path, infer_error *error) {
    if (!repo->is_listed && !known_file(repo, path) && infer_hub_is_safe_path(path))
        TRY(probe(repo, path, error));
    *has = known_file(repo, path) != NULL;
    return INFER_OK;
}

infer_status infer_hub_repo_require(hub_repo *repo, const char *path, infer_error *error) {
    bool has;
    TRY(infer_hub_repo_has(&has, repo, path, error));
    return has ? INFER_OK : FAIL(error, INFER_ERROR_IO, "there is no file %s", path);
}

infer_status infer_hub_repo_fetch(hub_repo *repo, const char *path, infer_error *error) {
    TRY(infer_hub_repo_require(repo, path, error));
    if (!repo->client)
        return INFER_OK;
    infer_status status = infer_hub_download(repo->client, file_url(repo, path).text, repo->cache,
                                             &repo->commit, known_file(repo, path), error);
    if (status != INFER_OK)
        infer_error_prefix(error, "%s", path);
    return status;
}
