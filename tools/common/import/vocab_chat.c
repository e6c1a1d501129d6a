#include "common/import/vocab_chat.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"

#define TEMPLATE_KEY "tokenizer.chat_template"

/* `templates` maps names to sources. A name becomes part of a key, so it keeps only letters and digits. */
static infer_status add_template(json_t *templates, str name, str source, infer_error *error) {
    char key[128] = {0};
    if (name.length == 0 || name.length >= sizeof key)
        return FAIL(error, INFER_ERROR_FORMAT, "a chat template has no usable name: \"%.*s\"",
                    STR_ARGS(name));
    for (size_t i = 0; i < name.length; i++) {
        char c = name.data[i];
        key[i] = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ? c : '_';
    }
    if (json_object_set_new(templates, key, json_stringn_nocheck(source.data, source.length)) != 0)
        return FAIL_MEMORY(error, "the chat templates");
    return INFER_OK;
}

/* `chat_template` is a string, or a list of {name, template}. */
static infer_status add_from_json(json_t *templates, const json_t *config, infer_error *error) {
    const json_t *value = json_object_get(config, "chat_template");
    if (json_is_string(value))
        return add_template(templates, str_from("default"), json_text(value), error);
    for (size_t i = 0; i < json_array_size(value); i++) {
        const json_t *item = json_array_get(value, i);
        TRY(add_template(templates, json_text(json_object_get(item, "name")),
                         json_text(json_object_get(item, "template")), error));
    }
    return INFER_OK;
}

static infer_status add_from_file(json_t *templates, str name, const char *folder, const char *file_name,
                                  infer_error *error) {
    str_buffer text;
    TRY(infer_text_file_load(&text, folder, file_name, FILE_OPTIONAL, error));
    if (!text.data)
        return INFER_OK;
    infer_status status = add_template(templates, name, (str){text.data, text.length}, error);
    infer_str_release(&text);
    return status;
}

static infer_status add_from_subfolder(json_t *templates, const char *folder, infer_error *error) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" TEMPLATES_FOLDER, folder);
    struct dirent **entries = NULL;
    int n_entries = scandir(path, &entries, NULL, alphasort);
    infer_status status = INFER_OK;
    for (int i = 0; i < n_entries; i++) {
        str name = str_from(entries[i]->d_name), suffix = str_from(".jinja");
        if (status == INFER_OK && name.data[0] != '.' && str_ends_with(name, suffix))
            status = add_from_file(templates, (str){name.data, name.length - suffix.length}, path, name.data,
                                   error);
        free(entries[i]);
    }
    free(entries);
    return status;
}

/* A later source replaces an earlier one's template of the same name. */
static infer_status gather(json_t *templates, const char *folder, const json_t *tokenizer_config,
                           infer_error *error) {
    json_t *processor;
    TRY(infer_json_file_load(&processor, folder, "chat_template.json", FILE_OPTIONAL, error));
    infer_status status = add_from_json(templates, processor, error);
    json_decref(processor);
    TRY(status);
    TRY(add_from_json(templates, tokenizer_config, error));
    TRY(add_from_file(templates, str_from("default"), folder, "chat_template.jinja", error));
    return add_from_subfolder(templates, folder, error);
}

static infer_status set_keys(gguf_writer *writer, json_t *templates, infer_error *error) {
    str *names = infer_alloc(NULL, json_object_size(templates), sizeof *names);
    if (!names)
        return FAIL_MEMORY(error, "the chat templates");
    size_t n_names = 0;
    const char *name;
    json_t *source;
    json_object_foreach(templates, name, source) {
        char key[256] = TEMPLATE_KEY;
        if (strcmp(name, "default") != 0) {
            snprintf(key, sizeof key, TEMPLATE_KEY ".%s", name);
            names[n_names++] = str_from(name);
        }
        infer_gguf_set_string(writer, key, json_text(source));
    }
    if (n_names > 0)
        infer_gguf_set_array(writer, "tokenizer.chat_templates", GGUF_STRING, names, n_names);
    infer_release(NULL, names);
    return INFER_OK;
}

infer_status infer_import_chat_templates(gguf_writer *writer, const char *folder,
                                         const json_t *tokenizer_config, infer_error *error) {
    json_t *templates = json_object();
    if (!templates)
        return FAIL_MEMORY(error, "the chat templates");
    infer_status status = gather(templates, folder, tokenizer_config, error);
    if (status == INFER_OK)
        status = set_keys(writer, templates, error);
    json_decref(templates);
    return status;
}
