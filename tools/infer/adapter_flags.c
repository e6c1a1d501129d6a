#include "adapter_flags.h"

#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/memory.h"
#include "base/str.h"
#include "common/model_file.h"

const flag adapter_flag_table[] = {
    {"--lora", "FILE,...", "a LoRA adapter, as a GGUF file or PEFT's folder; may be repeated", FLAG_LIST,
     offsetof(adapter_flags, plain)},
    {"--lora-scaled", "FILE:SCALE,...", "likewise, with a scale other than 1", FLAG_LIST,
     offsetof(adapter_flags, scaled)},
    {NULL},
};

static size_t count_pieces(const flag_list *list) {
    size_t count = list->n_items;
    for (size_t i = 0; i < list->n_items; i++)
        for (const char *c = list->items[i]; *c; c++)
            count += *c == ',';
    return count;
}

static infer_status add_path(adapter_flags *flags, char *path, bool is_scaled, infer_error *error) {
    float scale = 1;
    if (is_scaled) {
        char *colon = strrchr(path, ':'), *end = NULL;
        scale = colon ? strtof(colon + 1, &end) : NAN;
        if (!isfinite(scale) || end == colon + 1 || *end)
            return FAIL(error, INFER_ERROR_ARGUMENT,
                        "--lora-scaled needs FILE:SCALE, as in style.gguf:0.5, not \"%s\"", path);
        *colon = '\0';
    }
    if (!*path)
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s has an empty path",
                    is_scaled ? "--lora-scaled" : "--lora");
    flags->items[flags->count].scale = scale;
    flags->paths[flags->count++] = path;
    return INFER_OK;
}

/* Whether the text, but for any scale, is the name of something, commas and all. */
static bool names_one_file(char *text, bool is_scaled) {
    char *colon = is_scaled ? strrchr(text, ':') : NULL;
    if (colon)
        *colon = '\0';
    const bool exists = stat(text, &(struct stat){0}) == 0;
    if (colon)
        *colon = ':';
    return exists;
}

/* The text lies in argv, which is writable. */
static infer_status add_paths(adapter_flags *flags, char *text, bool is_scaled, infer_error *error) {
    const char *separators = names_one_file(text, is_scaled) ? "" : ",";
    while (text)
        TRY(add_path(flags, strsep(&text, separators), is_scaled, error));
    return INFER_OK;
}

infer_status adapter_flags_settle(adapter_flags *flags, infer_error *error) {
    const flag_list *plain = &flags->plain, *scaled = &flags->scaled;
    const size_t capacity = count_pieces(plain) + count_pieces(scaled);
    flags->items = infer_alloc(NULL, capacity, sizeof *flags->items);
    flags->paths = infer_alloc(NULL, capacity, sizeof *flags->paths);
    if (!flags->items || !flags->paths)
        return FAIL_MEMORY(error, "the adapters");
    /* Arguments lie in memory as they were typed, one after another. */
    for (size_t i = 0, j = 0; i < plain->n_items || j < scaled->n_items;) {
        const bool is_scaled = i == plain->n_items || (j < scaled->n_items && (uintptr_t)scaled->items[j] <
                                                                                  (uintptr_t)plain->items[i]);
        TRY(add_paths(flags, (char *)(is_scaled ? scaled->items[j++] : plain->items[i++]), is_scaled, error));
    }
    return INFER_OK;
}

infer_status adapter_flags_load(adapter_flags *flags, const infer_model *model, const char *model_path,
                                const flag_list *overrides, infer_error *error) {
    for (size_t i = 0; i < flags->count; i++) {
        const char *path = flags->paths[i];
        if (str_ends_with(str_from(path), str_from(".safetensors")))
            return FAIL(error, INFER_ERROR_FORMAT, "%s: name its folder, which also has adapter_config.json",
                        path);
        struct stat status;
        infer_adapter *adapter;
        TRY(stat(path, &status) == 0 && S_ISDIR(status.st_mode)
                ? infer_load_peft_folder(&adapter, path, model, model_path, overrides, error)
                : infer_adapter_load(&adapter, model, path, 0, error));
        flags->items[i].adapter = adapter;
    }
    return INFER_OK;
}

void adapter_flags_release(adapter_flags *flags) {
    for (size_t i = 0; i < flags->count; i++)
        infer_adapter_free((infer_adapter *)flags->items[i].adapter);
    infer_release(NULL, flags->items);
    infer_release(NULL, flags->paths);
}
