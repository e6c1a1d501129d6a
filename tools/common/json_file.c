#include "common/json_file.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/json.h"
#include "common/text_file.h"

static infer_status join_path(char path[PATH_MAX], const char *folder, const char *name, infer_error *error) {
    if (snprintf(path, PATH_MAX, "%s%s%s", folder ? folder : "", folder ? "/" : "", name) >= PATH_MAX)
        return FAIL(error, INFER_ERROR_IO, "%s: the path is too long", name);
    return INFER_OK;
}

bool infer_folder_has(const char *folder, const char *name) {
    char path[PATH_MAX];
    return join_path(path, folder, name, NULL) == INFER_OK && access(path, F_OK) == 0;
}

static infer_status read_text(str_buffer *out, const char *path, file_need need, infer_error *error) {
    *out = (str_buffer){0};
    FILE *file = fopen(path, "rb");
    if (!file && errno == ENOENT && need == FILE_OPTIONAL)
        return INFER_OK;
    if (!file)
        return FAIL(error, INFER_ERROR_IO, "%s: %s", path, strerror(errno));

    infer_status status = infer_input_read_stream(out, file, path, error);
    fclose(file);
    if (status == INFER_OK)
        status = infer_input_decode(out, path, error);
    if (status == INFER_OK &&
        str_starts_with((str){out->data, out->length}, str_from("version https://git-lfs")))
        status =
            FAIL(error, INFER_ERROR_FORMAT, "%s: a Git LFS pointer, not the file; run `git lfs pull`", path);
    if (status != INFER_OK)
        infer_str_release(out);
    return status;
}

infer_status infer_text_file_load(str_buffer *out, const char *folder, const char *name, file_need need,
                                  infer_error *error) {
    char path[PATH_MAX];
    *out = (str_buffer){0};
    TRY(join_path(path, folder, name, error));
    return read_text(out, path, need, error);
}

static bool is_not_finite(str word) {
    return str_is(word, "NaN") || str_is(word, "Infinity") || str_is(word, "-Infinity");
}

/* A copy of a text with some parts replaced. */
typedef struct rewrite {
    str source; /* followed by a NUL */
    size_t n_copied;
    str_buffer *out;
} rewrite;

static bool replace(rewrite *self, size_t start, size_t end, const char *spelling) {
    size_t n_copied = self->n_copied;
    self->n_copied = end;
    return infer_str_append(self->out, self->source.data + n_copied, start - n_copied) &&
           infer_str_append(self->out, spelling, strlen(spelling));
}

/* Moves `*at` past the string that starts there. */
static bool respell_string(rewrite *self, size_t *at) {
    const char *text = self->source.data, *nul = "\\u0000";
    size_t start = *at + 1, end = start;
    while (end < self->source.length && text[end] != '"')
        end += text[end] == '\\' ? 2 : 1;
    *at = end + 1;
    if (end >= self->source.length || text[*at + strspn(text + *at, " \t\r\n")] != ':')
        return true;
    for (size_t i = start; i < end; i += text[i] == '\\' ? 2 : 1)
        if (text[i] == '\\' && strncmp(text + i, nul, strlen(nul)) == 0 &&
            !replace(self, i, i + strlen(nul), JSON_KEY_NUL))
            return false;
    return true;
}

/* Rewrites what Python writes and Jansson refuses. NUL is a key of some vocabularies. */
static bool respell(str_buffer *out, str text) {
    rewrite self = {text, 0, out};
    for (size_t at = 0; at < text.length;) {
        if (text.data[at] == '"') {
            if (!respell_string(&self, &at))
                return false;
            continue;
        }
        str word = {text.data + at, strcspn(text.data + at, "\"{}[],: \t\r\n")};
        const size_t end = at + word.length;
        if (is_not_finite(word) && !(replace(&self, at, at, "\"") && replace(&self, end, end, "\"")))
            return false;
        at += word.length > 0 ? word.length : 1;
    }
    return replace(&self, text.length, text.length, "");
}

static infer_status load(json_t **out, json_type type, const char *folder, const char *name, file_need need,
                         infer_error *error) {
    char path[PATH_MAX];
    str_buffer text, respelled = {0};
    *out = NULL;
    TRY(join_path(path, folder, name, error));
    TRY(read_text(&text, path, need, error));
    if (!text.data)
        return INFER_OK;
    bool has_memory = respell(&respelled, (str){text.data, text.length});
    infer_str_release(&text);

    json_t *root;
    infer_error fault;
    const infer_status status = has_memory
                                    ? infer_json_read(&root, (str){respelled.data, respelled.length}, &fault)
                                    : INFER_ERROR_MEMORY;
    infer_str_release(&respelled);
    if (status == INFER_ERROR_MEMORY)
        return FAIL_MEMORY(error, path);
    if (status != INFER_OK)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: invalid JSON: %s", path, fault.message);
    if (json_typeof(root) != type) {
        json_decref(root);
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected a JSON %s", path,
                    type == JSON_ARRAY ? "list" : "object");
    }
    *out = root;
    return INFER_OK;
}

infer_status infer_json_file_load(json_t **out, const char *folder, const char *name, file_need need,
                                  infer_error *error) {
    return load(out, JSON_OBJECT, folder, name, need, error);
}

infer_status infer_json_list_load(json_t **out, const char *folder, const char *name, file_need need,
                                  infer_error *error) {
    return load(out, JSON_ARRAY, folder, name, need, error);
}
