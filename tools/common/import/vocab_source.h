/* Finds the file that holds a checkpoint's tokenizer, and gives its contents the form of tokenizer.json. */
#ifndef INFER_TOOLS_IMPORT_VOCAB_SOURCE_H
#define INFER_TOOLS_IMPORT_VOCAB_SOURCE_H

#include "common/json_file.h"

/* The files that may hold it, best first. NULL after the last. */
const char *infer_tokenizer_file_name(size_t index);

/* `config` is tokenizer_config.json, or NULL. `*name` tells which file was read. The caller frees `*out` with
 * json_decref, after a failure too. */
infer_status infer_import_tokenizer_file(json_t **out, const char **name, const char *folder,
                                         const json_t *config, infer_error *error);

/* The spelling that a field such as `bos_token` holds, as a string or as {content}; empty if none. */
static inline str named_spelling(const json_t *config, const char *field) {
    const json_t *value = json_object_get(config, field);
    return json_text(json_is_object(value) ? json_object_get(value, "content") : value);
}

#endif
