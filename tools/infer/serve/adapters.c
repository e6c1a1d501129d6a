#include "adapters.h"

#include <stdlib.h>

#include "base/memory.h"

static str short_name(const char *path) {
    size_t end = strlen(path);
    while (end > 1 && path[end - 1] == '/')
        end--;
    size_t start = end;
    while (start > 0 && path[start - 1] != '/')
        start--;
    const str name = {path + start, end - start}, extension = str_from(".gguf");
    return str_ends_with(name, extension) ? (str){name.data, name.length - extension.length} : name;
}

infer_status adapters_name(adapter_list *list, const char *base_model_name, infer_error *error) {
    if (!(list->names = infer_alloc(NULL, list->count, sizeof *list->names)))
        return FAIL_MEMORY(error, "the adapters");
    for (size_t i = 0; i < list->count; i++) {
        const str name = short_name(list->paths[i]);
        bool is_taken = str_is(name, base_model_name);
        for (size_t other = 0; other < list->count; other++)
            is_taken |= other != i && str_equal(name, short_name(list->paths[other]));
        if (!(list->names[i] = is_taken ? strdup(list->paths[i]) : strndup(name.data, name.length)))
            return FAIL_MEMORY(error, "the adapters");
    }
    return INFER_OK;
}

void adapters_release(adapter_list *list) {
    for (size_t i = 0; list->names && i < list->count; i++)
        free(list->names[i]);
    infer_release(NULL, list->names);
}

/* A lone adapter is what its server is for. Several are alternatives. */
static bool applies_unasked(const adapter_list *list) {
    return list->count == 1 && !list->is_opt_in && list->items[0].scale != 0;
}

void put_adapters(writer *w, const adapter_list *list) {
    put_open(w, NULL, '[');
    for (size_t i = 0; i < list->count; i++) {
        put_open(w, NULL, '{');
        put_int(w, "id", (int64_t)i);
        put_name(w, "name", list->names[i]);
        put_name(w, "path", list->paths[i]);
        put_number(w, "scale", applies_unasked(list) ? list->items[i].scale : 0);
        put_close(w, "}");
    }
    put_close(w, "]");
}

static void choose_one(adapter_choice *out, const adapter_list *list, size_t index) {
    *out = (adapter_choice){list->names[index], {list->items[index]}, 1};
    if (out->items[0].scale == 0) /* which is how llama.cpp loads one for later */
        out->items[0].scale = 1;
}

/* False if the name is unknown, and the choice too wide for a guess. Otherwise any name will do, since many
 * clients cannot be told which to send. */
static bool choose_by_name(adapter_choice *out, const adapter_list *list, str name) {
    if (str_is(name, out->model_name))
        return true;
    for (size_t i = 0; i < list->count; i++)
        if (str_is(name, list->names[i])) {
            choose_one(out, list, i);
            return true;
        }
    if (applies_unasked(list))
        choose_one(out, list, 0);
    return name.length == 0 || list->count < 2;
}

static infer_status add_scaled(adapter_choice *out, const adapter_list *list, const json_t *item,
                               infer_error *error) {
    int32_t id = 0;
    float scale = 1;
    if (list->count == 0)
        return REFUSE(error, "this server has no adapters; --lora loads them");
    TRY(field_require(item, "id", error));
    TRY(field_int(&id, item, "id", 0, (int32_t)list->count - 1, error));
    TRY(field_float(&scale, item, "scale", -1000, 1000, error));
    if (scale == 0)
        return INFER_OK;
    if (out->count == INFER_MAX_ADAPTERS)
        return REFUSE(error, "at most %d adapters can be on at once", INFER_MAX_ADAPTERS);
    out->items[out->count++] = (infer_scaled_adapter){list->items[id].adapter, scale};
    return INFER_OK;
}

infer_status adapters_choose(adapter_choice *out, bool *is_unknown, const adapter_list *list,
                             const char *base_model_name, const json_t *request, infer_error *error) {
    *out = (adapter_choice){base_model_name};
    str name = {0};
    TRY(field_string(&name, request, "model", error));
    if ((*is_unknown = !choose_by_name(out, list, name)))
        return REFUSE(error, "model: there is none named \"%.*s\"; /v1/models lists them", STR_ARGS(name));
    const json_t *scaled = field_get(request, "lora");
    if (!scaled)
        return INFER_OK;
    if (!json_is_array(scaled))
        return REFUSE(error, "lora: must be an array of objects with an id and a scale");
    *out = (adapter_choice){base_model_name};
    for (size_t i = 0; i < json_array_size(scaled); i++)
        TRY(blame("lora", add_scaled(out, list, json_array_get(scaled, i), error), error));
    return INFER_OK;
}
