#include "common/import/pooling.h"

#include <stdio.h>

#include "common/json_file.h"

/* Older settings have a flag for each mode, and join the results of those that are set. */
static infer_status read_mode(pooling_kind *out, json_t *settings, infer_error *error) {
    static const struct {
        const char *name, *flag;
        pooling_kind kind;
    } modes[] = {
        {"mean", "pooling_mode_mean_tokens", POOLING_MEAN},
        {"cls", "pooling_mode_cls_token", POOLING_FIRST},
        {"lasttoken", "pooling_mode_lasttoken", POOLING_LAST},
    };
    int n_flags = 0;
    for (void *at = json_object_iter(settings); at; at = json_object_iter_next(settings, at))
        n_flags += str_starts_with(str_from(json_object_iter_key(at)), str_from("pooling_mode_")) &&
                   json_is_true(json_object_iter_value(at));
    for (size_t i = 0; i < COUNT(modes) && n_flags <= 1; i++)
        if (json_is_true(json_object_get(settings, modes[i].flag)) ||
            str_is(json_text(json_object_get(settings, "pooling_mode")), modes[i].name)) {
            *out = modes[i].kind;
            return INFER_OK;
        }
    return FAIL(error, INFER_ERROR_UNSUPPORTED, "the pooling must be just one of mean, cls and lasttoken");
}

static infer_status name_file(pooling_file *out, const char *folder, str path, infer_error *error) {
    if (path.length > 64 || memchr(path.data, '/', path.length) || str_is(path, ".."))
        return FAIL(error, INFER_ERROR_FORMAT,
                    "%s/modules.json: the pooling's path is not the name of a folder", folder);
    snprintf(out->path, sizeof out->path, "%.*s/config.json", STR_ARGS(path));
    return INFER_OK;
}

static infer_status read_modules(pooling_file *out, const json_t *modules, const char *folder,
                                 infer_error *error) {
    for (size_t i = 0; i < json_array_size(modules); i++) {
        const json_t *module = json_array_get(modules, i);
        const str type = json_text(json_object_get(module, "type"));
        if (str_ends_with(type, str_from(".Pooling")))
            TRY(name_file(out, folder, json_text(json_object_get(module, "path")), error));
        else if (!str_ends_with(type, str_from(".LogitScore")) && /* it is a language model underneath */
                 !str_ends_with(type, str_from(".Transformer")) &&
                 !str_ends_with(type, str_from(".Normalize")))
            return FAIL(error, INFER_ERROR_UNSUPPORTED,
                        "%s/modules.json: the module '%.*s' is not supported, and leaving it out would "
                        "change the results",
                        folder, STR_ARGS(type));
    }
    return INFER_OK;
}

static bool is_classifier(const json_t *config) {
    const str class_name = json_text(json_array_get(json_object_get(config, "architectures"), 0));
    return str_ends_with(class_name, str_from("ForSequenceClassification"));
}

infer_status infer_import_pooling_file(pooling_file *out, const json_t *config, const char *folder,
                                       infer_error *error) {
    *out->path = '\0';
    if (is_classifier(config))
        return INFER_OK;
    json_t *modules;
    TRY(infer_json_list_load(&modules, folder, "modules.json", FILE_OPTIONAL, error));
    const infer_status status = read_modules(out, modules, folder, error);
    json_decref(modules);
    return status;
}

infer_status infer_import_pooling(pooling_kind *out, const json_t *config, const char *folder,
                                  infer_error *error) {
    *out = is_classifier(config) ? POOLING_RANK : POOLING_NONE;
    pooling_file file;
    TRY(infer_import_pooling_file(&file, config, folder, error));
    if (!*file.path)
        return INFER_OK;
    json_t *settings;
    TRY(infer_json_file_load(&settings, folder, file.path, FILE_REQUIRED, error));
    const infer_status status = read_mode(out, settings, error);
    json_decref(settings);
    if (status != INFER_OK)
        infer_error_prefix(error, "%s/%s", folder, file.path);
    return status;
}
