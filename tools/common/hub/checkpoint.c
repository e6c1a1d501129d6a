#include "common/hub/checkpoint.h"

#include "base/error.h"
#include "common/import/config.h"
#include "common/import/vocab_source.h"

#define CONFIG  "config.json"
#define WEIGHTS "model.safetensors"
#define INDEX   "model.safetensors.index.json"

infer_status infer_hub_has_checkpoint(bool *has, hub_repo *repo, infer_error *error) {
    /* The weights first: where a mirror names no commit, the first file found stands for the revision. */
    TRY(infer_hub_repo_has(has, repo, WEIGHTS, error));
    if (!*has)
        TRY(infer_hub_repo_has(has, repo, INDEX, error));
    return *has ? infer_hub_repo_has(has, repo, CONFIG, error) : INFER_OK;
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

/* A checkpoint that cannot be converted should not cost a download of its weights. */
static infer_status fetch_supported_config(quant_scheme *scheme, hub_repo *repo, infer_error *error) {
    TRY(infer_hub_repo_fetch(repo, CONFIG, error));
    TRY(fetch_if_present(repo, GPTQ_SETTINGS_FILE, error));
    TRY(fetch_if_present(repo, AWQ_SETTINGS_FILE, error));
    import_config config = {0};
    infer_status status = infer_import_config_load(
        &config, infer_hub_snapshot_path(repo->cache, &repo->commit, "").text, error);
    json_decref(config.values);
    *scheme = config.scheme;
    return status;
}

infer_status infer_hub_checkpoint_type(const char **type, hub_repo *repo, infer_error *error) {
    quant_scheme scheme;
    TRY(fetch_supported_config(&scheme, repo, error));
    if (scheme.packing != PACKING_NONE) {
        *type = infer_import_scheme_type(&scheme)->name;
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
        return FAIL(error, INFER_ERROR_FORMAT, INDEX " has no weight_map");
    for (void *at = json_object_iter(shard_of_tensor); at; at = json_object_iter_next(shard_of_tensor, at))
        TRY(action(repo, json_text(json_object_iter_value(at)).data, error));
    return INFER_OK;
}

static infer_status fetch_shards(hub_repo *repo, infer_error *error) {
    json_t *index;
    TRY(fetch_json(&index, repo, INDEX, error));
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

infer_status infer_hub_fetch_checkpoint(hub_repo *repo, infer_error *error) {
    static const char *const optional[] = {"tokenizer_config.json",  "special_tokens_map.json",
                                           "generation_config.json", "chat_template.jinja",
                                           "chat_template.json",     "added_tokens.json",
                                           "modules.json",           "1_Pooling/config.json"};
    quant_scheme scheme;
    TRY(fetch_supported_config(&scheme, repo, error));
    TRY(fetch_tokenizer(repo, error));
    for (size_t i = 0; i < COUNT(optional); i++)
        TRY(fetch_if_present(repo, optional[i], error));
    bool has;
    TRY(infer_hub_repo_has(&has, repo, WEIGHTS, error));
    return has ? infer_hub_repo_fetch(repo, WEIGHTS, error) : fetch_shards(repo, error);
}
