#include "common/hub/checkpoint.h"

#include <fnmatch.h>

#include "base/error.h"
#include "common/import/config.h"
#include "common/import/pooling.h"
#include "common/import/safetensors.h"
#include "common/import/vocab_chat.h"
#include "common/import/vocab_source.h"

#define CONFIG "config.json"

static bool matches(const hub_file *file, const char *pattern) {
    return fnmatch(pattern, file->path, FNM_PATHNAME | FNM_PERIOD) == 0;
}

/* NULL unless just one of the known files matches. */
static const char *only_match(const hub_repo *repo, const char *pattern) {
    const char *path = NULL;
    size_t n_matches = 0;
    for (size_t i = 0; i < repo->n_files; i++)
        if (matches(&repo->files[i], pattern)) {
            path = repo->files[i].path;
            n_matches++;
        }
    return n_matches == 1 ? path : NULL;
}

/* The file that infer_safetensors_open would start from, or NULL. */
static infer_status find_weights(const char **path, hub_repo *repo, infer_error *error) {
    bool has_file, has_index = false;
    TRY(infer_hub_repo_has(&has_file, repo, WEIGHTS_FILE, error));
    if (!has_file)
        TRY(infer_hub_repo_has(&has_index, repo, INDEX_FILE, error));
    *path = has_file ? WEIGHTS_FILE : has_index ? INDEX_FILE : only_match(repo, GPTQ_WEIGHTS_PATTERN);
    return INFER_OK;
}

infer_status infer_hub_has_checkpoint(bool *has, hub_repo *repo, infer_error *error) {
    /* The weights first: where a mirror names no commit, the first file found stands for the revision. */
    const char *weights;
    TRY(find_weights(&weights, repo, error));
    *has = false;
    return weights ? infer_hub_repo_has(has, repo, CONFIG, error) : INFER_OK;
}

static infer_status fetch_json(json_t **out, hub_repo *repo, const char *path, infer_error *error) {
    TRY(infer_hub_repo_fetch(repo, path, error));
    return infer_json_file_load(out, NULL, infer_hub_snapshot_path(repo->cache, &repo->commit, path).text,
                                FILE_REQUIRED, error);
}

static bool says_bfloat16(const json_t *config) {
    return str_is(json_text(json_object_get(config, "dtype")), "bfloat16") ||
           str_is(json_text(json_object_get(config, "torch_dtype")), "bfloat16");
}

static infer_status fetch_if_present(hub_repo *repo, const char *path, infer_error *error) {
    bool has;
    TRY(infer_hub_repo_has(&has, repo, path, error));
    return has ? infer_hub_repo_fetch(repo, path, error) : INFER_OK;
}

static hub_location snapshot_folder(const hub_repo *repo) {
    return infer_hub_snapshot_path(repo->cache, &repo->commit, "");
}

/* A checkpoint that cannot be converted should not cost a download of its weights. `config` starts zeroed,
 * and the caller frees its values, after a failure too. */
static infer_status fetch_supported_config(import_config *config, hub_repo *repo, infer_error *error) {
    TRY(infer_hub_repo_fetch(repo, CONFIG, error));
    TRY(fetch_if_present(repo, GPTQ_SETTINGS_FILE, error));
    TRY(fetch_if_present(repo, AWQ_SETTINGS_FILE, error));
    return infer_import_config_load(config, snapshot_folder(repo).text, error);
}

infer_status infer_hub_checkpoint_type(const char **type, hub_repo *repo, infer_error *error) {
    import_config imported = {0};
    const infer_status status = fetch_supported_config(&imported, repo, error);
    json_decref(imported.values);
    TRY(status);
    if (imported.scheme.packing != PACKING_NONE) {
        *type = infer_import_scheme_type(&imported.scheme)->name;
        return INFER_OK;
    }
    json_t *config;
    TRY(fetch_json(&config, repo, CONFIG, error));
    *type = says_bfloat16(config) || says_bfloat16(json_object_get(config, "text_config")) ? "BF16" : "F16";
    json_decref(config);
    return INFER_OK;
}

typedef infer_status file_action(hub_repo *repo, const char *path, infer_error *error);

static infer_status for_each_shard(hub_repo *repo, json_t *shard_of_tensor, file_action *action,
                                   infer_error *error) {
    if (json_object_size(shard_of_tensor) == 0)
        return FAIL(error, INFER_ERROR_FORMAT, INDEX_FILE " has no weight_map");
    for (void *at = json_object_iter(shard_of_tensor); at; at = json_object_iter_next(shard_of_tensor, at))
        TRY(action(repo, json_text(json_object_iter_value(at)).data, error));
    return INFER_OK;
}

static infer_status fetch_shards(hub_repo *repo, infer_error *error) {
    json_t *index;
    TRY(fetch_json(&index, repo, INDEX_FILE, error));
    json_t *shard_of_tensor = json_object_get(index, "weight_map");
    infer_status status = for_each_shard(repo, shard_of_tensor, infer_hub_repo_require, error);
    if (status == INFER_OK)
        status = for_each_shard(repo, shard_of_tensor, infer_hub_repo_fetch, error);
    json_decref(index);
    return status;
}

static infer_status fetch_tokenizer(hub_repo *repo, infer_error *error) {
    for (size_t i = 0; infer_tokenizer_file_name(i); i++) {
        bool has;
        TRY(infer_hub_repo_has(&has, repo, infer_tokenizer_file_name(i), error));
        if (has)
            return infer_hub_repo_fetch(repo, infer_tokenizer_file_name(i), error);
    }
    return infer_hub_repo_require(repo, infer_tokenizer_file_name(0), error);
}

/* Without a listing, only those that infer itself uses can be asked for. */
static infer_status fetch_named_templates(hub_repo *repo, infer_error *error) {
    TRY(fetch_if_present(repo, TEMPLATES_FOLDER "/tool_use.jinja", error));
    TRY(fetch_if_present(repo, TEMPLATES_FOLDER "/rerank.jinja", error));
    for (size_t i = 0; i < repo->n_files; i++)
        if (matches(&repo->files[i], TEMPLATES_FOLDER "/*.jinja"))
            TRY(infer_hub_repo_fetch(repo, repo->files[i].path, error));
    return INFER_OK;
}

static infer_status fetch_pooling(hub_repo *repo, const json_t *config, infer_error *error) {
    TRY(fetch_if_present(repo, "modules.json", error));
    TRY(fetch_if_present(repo, "sentence_bert_config.json", error));
    pooling_file file;
    TRY(infer_import_pooling_file(&file, config, snapshot_folder(repo).text, error));
    return *file.path ? infer_hub_repo_fetch(repo, file.path, error) : INFER_OK;
}

infer_status infer_hub_fetch_checkpoint(hub_repo *repo, infer_error *error) {
    static const char *const optional[] = {"tokenizer_config.json",  "special_tokens_map.json",
                                           "generation_config.json", "chat_template.jinja",
                                           "chat_template.json",     "added_tokens.json"};
    import_config config = {0};
    infer_status status = fetch_supported_config(&config, repo, error);
    if (status == INFER_OK)
        status = fetch_pooling(repo, config.values, error);
    json_decref(config.values);
    TRY(status);
    TRY(fetch_tokenizer(repo, error));
    for (size_t i = 0; i < COUNT(optional); i++)
        TRY(fetch_if_present(repo, optional[i], error));
    TRY(fetch_named_templates(repo, error));
    const char *weights;
    TRY(find_weights(&weights, repo, error));
    return weights && strcmp(weights, INDEX_FILE) != 0 ? infer_hub_repo_fetch(repo, weights, error)
                                                       : fetch_shards(repo, error);
}
