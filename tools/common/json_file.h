/* Reading the JSON and text files of a checkpoint as people and Python save them. */
#ifndef INFER_TOOLS_JSON_FILE_H
#define INFER_TOOLS_JSON_FILE_H

#include <jansson.h>

#include "base/str.h"

typedef enum file_need {
    FILE_REQUIRED,
    FILE_OPTIONAL /* a file that does not exist is no error */
} file_need;

bool infer_folder_has(const char *folder, const char *name);

/* Reads `folder`/`name`, or just `name` if `folder` is NULL, through infer_input_decode. The caller frees
 * `out` with infer_str_release; its data is NULL if the file is absent. Messages name the path. */
infer_status infer_text_file_load(str_buffer *out, const char *folder, const char *name, file_need need,
                                  infer_error *error);

/* Likewise for a file that holds one JSON object, which the caller frees with json_decref. Strings may hold
 * NUL. Python's NaN and Infinity are read as strings, which fail only where a number is wanted, and an
 * integer too large for json_int_t as a real. */
infer_status infer_json_file_load(json_t **out, const char *folder, const char *name, file_need need,
                                  infer_error *error);

/* Likewise for one list. */
infer_status infer_json_list_load(json_t **out, const char *folder, const char *name, file_need need,
                                  infer_error *error);

/* Jansson parses no NUL in a key, so the noncharacter U+FDD0 stands for it there. */
#define JSON_KEY_NUL "\xEF\xB7\x90"

/* The bytes of a JSON string; empty for anything else, NULL included. */
static inline str json_text(const json_t *value) {
    return json_is_string(value) ? (str){json_string_value(value), json_string_length(value)} : str_from("");
}

#endif
