/* A checkpoint's config.json, and the GGUF keys that follow from it. */
#ifndef INFER_TOOLS_IMPORT_CONFIG_H
#define INFER_TOOLS_IMPORT_CONFIG_H

#include <jansson.h>

#include "common/import/scheme.h"
#include "gguf/writer.h"
#include "models/architecture.h"

typedef struct import_config {
    const architecture *arch;
    /* One flat object, whatever the age of the file: the text model's keys and those of its RoPE, with the
     * architecture's defaults filled in. The caller frees it, even after a failure. */
    json_t *values;
    quant_scheme scheme;
    bool is_multimodal;
    bool ties_output;
    bool classifies; /* the caller's to set: a config may have labels even so */
} import_config;

infer_status infer_import_config_load(import_config *out, const char *folder, infer_error *error);

/* The first of the keys "a|b" that is neither absent nor null, or NULL. */
json_t *infer_import_config_get(const import_config *config, const char *keys);

/* Sets the architecture's keys that have a source in the config. */
infer_status infer_import_config_keys(gguf_writer *writer, const import_config *config, infer_error *error);

static inline key_name infer_import_key_name(const import_config *config, const char *name) {
    return infer_models_key_name(config->arch->name, name);
}

/* Takes the next of the choices "a|b" off `*rest`. False when there are no more. */
static inline bool take_choice(str *choice, const char **rest) {
    if (!*rest)
        return false;
    *choice = (str){*rest, strcspn(*rest, "|")};
    *rest = choice->data[choice->length] ? choice->data + choice->length + 1 : NULL;
    return true;
}

/* Whether any of the choices "a|b" is a part of the name. */
static inline bool mentions(str name, const char *choices) {
    for (str part; take_choice(&part, &choices);)
        if (memmem(name.data, name.length, part.data, part.length))
            return true;
    return false;
}

/* Splits `text` at its first `separator`. False, with all of it in `before`, if there is none. */
static inline bool split_at(str *before, str *after, str text, char separator) {
    const char *at = memchr(text.data, separator, text.length);
    *before = (str){text.data, at ? (size_t)(at - text.data) : text.length};
    *after = at ? (str){at + 1, text.length - before->length - 1} : str_from("");
    return at != NULL;
}

#endif
