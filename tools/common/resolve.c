/* One search runs on the cache and then on the hub. The hub's answer wins; the cache's stands in when the hub
 * is off limits or fails. */
#include "common/resolve.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "common/convert/convert.h"
#include "common/hub/checkpoint.h"
#include "common/hub/choice.h"
#include "common/progress.h"

enum {
    MAX_SNAPSHOTS = 64
};

typedef struct request {
    hub_settings settings;
    hub_cache cache;
    char tag[HUB_MAX_NAME + 1]; /* may be empty */
    const hub_options *options;
    bool wants_source; /* for quantizing, rather than for running */
} request;

typedef struct model {
    hub_commit commit;
    hub_location file; /* the repository's GGUF file; empty for a checkpoint */
    const char *type;  /* that the checkpoint is converted to; NULL if it is not */
} model;

static bool take_name(char out[HUB_MAX_NAME + 1], const char **text, const char *ends) {
    size_t length = strcspn(*text, ends);
    snprintf(out, HUB_MAX_NAME + 1, "%.*s", (int)length, *text);
    *text += length + ((*text)[length] != '\0');
    return length <= HUB_MAX_NAME && infer_hub_is_name(out);
}

static infer_status parse_name(request *r, const char *name, infer_error *error) {
    static const char *const prefixes[] = {"https://", "huggingface.co/", "hf.co/"}; /* of a pasted address */
    const char *rest = name;
    for (size_t i = 0; i < COUNT(prefixes); i++)
        if (str_starts_with(str_from(rest), str_from(prefixes[i])))
            rest += strlen(prefixes[i]);
    if (!take_name(r->cache.user, &rest, "/") || !take_name(r->cache.name, &rest, ":") ||
        (*rest && !take_name(r->tag, &rest, "")))
        return FAIL(error, INFER_ERROR_ARGUMENT, "'%.200s' is not a repository name like USER/REPO[:QUANT]",
                    name);
    if (strcmp(r->tag, "latest") == 0) /* Ollama's and llama.cpp's word for the default */
        *r->tag = '\0';
    const char *file = r->options->file;
    if (file && !(infer_hub_is_safe_path(file) && infer_hub_is_gguf(file)))
        return FAIL(error, INFER_ERROR_ARGUMENT, "-hff: '%.200s' is not a .gguf path inside a repository",
                    file);
    return INFER_OK;
}

static hub_location local_path(const request *r, const model *m) {
    return m->type ? infer_hub_conversion_path(&r->cache, &m->commit, m->type)
                   : infer_hub_snapshot_path(&r->cache, &m->commit, m->file.text);
}

static infer_status use_checkpoint(model *m, const request *r, hub_repo *repo, infer_error *error) {
    if (r->wants_source && *r->tag)
        return FAIL(error, INFER_ERROR_ARGUMENT, "there is no %s file; name the checkpoint without a tag",
                    r->tag);
    if (r->wants_source)
        return infer_hub_fetch_checkpoint(repo, error);
    if (!*r->tag)
        TRY(infer_hub_checkpoint_type(&m->type, repo, error));
    else if (!(m->type = infer_convert_type_named(r->tag)))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "cannot convert the checkpoint to %s; `quantize --help` lists the types", r->tag);
    bool is_converted =
        infer_hub_file_bytes(infer_hub_conversion_path(&r->cache, &repo->commit, m->type).text) > 0;
    return is_converted ? INFER_OK : infer_hub_fetch_checkpoint(repo, error);
}

static infer_status fail_without_model(const request *r, const hub_repo *repo, infer_error *error) {
    if (!repo->is_listed)
        return FAIL(error, INFER_ERROR_IO,
                    "the server lists no files, and has no model under the usual names; check the name, or "
                    "give the file's with -hff");
    hub_location tags = infer_hub_list_tags(repo);
    if (*tags.text)
        return FAIL(error, INFER_ERROR_IO, "there is no %s file; choose from %s", r->tag, tags.text);
    return FAIL(error, INFER_ERROR_IO, "there is neither a GGUF model nor a safetensors checkpoint");
}

/* Chooses the model and brings its files into the snapshot. */
static infer_status fetch_model(model *m, const request *r, hub_repo *repo, infer_error *error) {
    static const char *const to_run[] = {"Q4_K_M", "Q8_0", "", NULL};
    static const char *const to_quantize[] = {"BF16", "F16", "F32", "Q8_0", "", NULL};
    const char *const asked[] = {r->tag, NULL};
    if (r->options->file) {
        m->file = infer_hub_location("%s", r->options->file);
        return infer_hub_fetch_gguf(&m->file, repo, error);
    }
    bool has_checkpoint;
    TRY(infer_hub_has_checkpoint(&has_checkpoint, repo, error));
    /* A ready file beats converting, but is not worth guessing at, and makes a worse source. */
    if (!has_checkpoint || (repo->is_listed && !r->wants_source) || (r->wants_source && *r->tag))
        TRY(infer_hub_choose_gguf(&m->file, repo,
                                  *r->tag           ? asked
                                  : r->wants_source ? to_quantize
                                                    : to_run,
                                  error));
    if (*m->file.text)
        return infer_hub_fetch_gguf(&m->file, repo, error);
    return has_checkpoint ? use_checkpoint(m, r, repo, error) : fail_without_model(r, repo, error);
}

static infer_status search_snapshot(model *m, const request *r, const hub_commit *commit,
                                    infer_error *error) {
    *m = (model){.commit = *commit};
    hub_repo repo = {.settings = &r->settings, .cache = &r->cache};
    infer_status status = infer_hub_repo_open_snapshot(&repo, commit, error);
    if (status == INFER_OK)
        status = fetch_model(m, r, &repo, error);
    infer_hub_repo_release(&repo);
    return status;
}

/* Older snapshots count too: any download from a newer commit, if only of its README, moves refs/main. */
static infer_status search_cache(model *m, const request *r, infer_error *error) {
    hub_commit commits[MAX_SNAPSHOTS];
    size_t n_commits = infer_hub_list_snapshots(commits, COUNT(commits), &r->cache);
    infer_status status = FAIL(error, INFER_ERROR_IO, "nothing of it is in %s", r->cache.root);
    for (size_t i = 0; i < n_commits && status != INFER_OK; i++)
        status = search_snapshot(m, r, &commits[i], i == 0 ? error : NULL);
    if (status == INFER_OK)
        return INFER_OK;
    infer_error_prefix(error, "offline, and not in the cache");
    return status;
}

static infer_status search_hub(model *m, const request *r, bool has_fallback, infer_error *error) {
    hub_client *client;
    TRY(infer_hub_client_create(&client, &r->settings, has_fallback, error));
    hub_repo repo = {.settings = &r->settings, .cache = &r->cache};
    infer_status status = infer_hub_repo_open_remote(&repo, client, error);
    if (status == INFER_OK)
        status = fetch_model(m, r, &repo, error);
    m->commit = repo.commit;
    if (status == INFER_OK && !repo.commit_is_made_up)
        infer_hub_set_main(&r->cache, &repo.commit);
    infer_hub_repo_release(&repo);
    infer_hub_client_free(client);
    return status;
}

static infer_status search(model *m, const request *r, infer_error *error) {
    if (r->settings.offline)
        return search_cache(m, r, error);
    model cached;
    bool is_cached = search_cache(&cached, r, NULL) == INFER_OK;
    infer_status status = search_hub(m, r, is_cached, error);
    /* Once the hub has shown which file is meant, another will not do. */
    if (status == INFER_OK || !is_cached || (*m->file.text && strcmp(m->file.text, cached.file.text) != 0))
        return status;
    fprintf(stderr, "warning: %s/%s: using the cached %s: %s\n", r->cache.user, r->cache.name,
            *cached.file.text ? cached.file.text : "checkpoint", error->message);
    *m = cached;
    return INFER_OK;
}

static void print_warning(void *user, infer_log_level level, const char *message) {
    (void)user, (void)level;
    fprintf(stderr, "warning: quantize: %s\n", message);
}

static infer_status convert_once(const request *r, const model *m, infer_error *error) {
    hub_location out = local_path(r, m);
    if (infer_hub_file_bytes(out.text) > 0)
        return INFER_OK;
    hub_location label = infer_hub_location("converting to %s", m->type);
    int lock;
    TRY(infer_hub_make_parents(out.text, error));
    TRY(infer_hub_lock(&lock, &r->cache, infer_hub_location("%s-%s", m->commit.text, m->type).text,
                       label.text, error));
    infer_status status = INFER_OK;
    if (infer_hub_file_bytes(out.text) <= 0) { /* else the lock's last holder did the work */
        progress_bar bar = {.label = label.text};
        convert_options options = {.type = m->type,
                                   .n_threads = r->options->n_threads,
                                   .log = print_warning,
                                   .progress = infer_progress_callback,
                                   .user = &bar};
        status =
            infer_convert(out.text, infer_hub_snapshot_path(&r->cache, &m->commit, "").text, &options, error);
        infer_progress_end(&bar);
    }
    close(lock);
    return status;
}

static infer_status resolve(char **path, request *r, const char *name, infer_error *error) {
    TRY(parse_name(r, name, error));
    TRY(infer_hub_settings_read(&r->settings, r->options, error));
    r->cache.root = r->settings.cache_root.text;
    model m = {0};
    infer_status status = search(&m, r, error);
    if (status == INFER_OK && m.type)
        status = convert_once(r, &m, error);
    if (status != INFER_OK) {
        infer_error_prefix(error, "%s/%s", r->cache.user, r->cache.name);
        return status;
    }
    *path = strdup(local_path(r, &m).text);
    return *path ? INFER_OK : FAIL_MEMORY(error, "a path");
}

static infer_status resolve_as(char **path, const char *name, const hub_options *options, bool wants_source,
                               infer_error *error) {
    static const hub_options defaults = {0};
    request r = {.options = options ? options : &defaults, .wants_source = wants_source};
    infer_error unreported; /* a fallback's warning quotes the message */
    *path = NULL;
    return resolve(path, &r, name, error ? error : &unreported);
}

infer_status infer_resolve_gguf(char **path, const char *name, const hub_options *options,
                                infer_error *error) {
    return resolve_as(path, name, options, false, error);
}

infer_status infer_resolve_source(char **path, const char *name, const hub_options *options,
                                  infer_error *error) {
    return resolve_as(path, name, options, true, error);
}
