#include "input.h"

#include <ctype.h>
#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"

/* Far beyond any prompt or test text. It keeps a model or an endless device from filling the memory. */
#define MAX_INPUT_BYTES ((size_t)1 << 30)

static bool is_stdin(const char *path) {
    return strcmp(path, "-") == 0;
}

const char *input_name(const char *path) {
    return is_stdin(path) ? "stdin" : path;
}

infer_status input_default_to_stdin(const char **path, const char *complaint, infer_error *error) {
    if (*path)
        return INFER_OK;
    *path = "-";
    return isatty(STDIN_FILENO) ? FAIL(error, INFER_ERROR_ARGUMENT, "%s", complaint) : INFER_OK;
}

infer_status input_read_stream(str_buffer *out, FILE *file, const char *name, infer_error *error) {
    *out = (str_buffer){0};
    char block[1 << 16];
    size_t n_bytes;
    do {
        n_bytes = fread(block, 1, sizeof block, file);
        if (ferror(file))
            return FAIL(error, INFER_ERROR_IO, "cannot read %s: %s", name, strerror(errno));
        if (out->length + n_bytes >= MAX_INPUT_BYTES)
            return FAIL(error, INFER_ERROR_IO, "%s is too long: the limit for text is 1 GiB", name);
        if (!infer_str_append(out, block, n_bytes))
            return FAIL_MEMORY(error, name);
    } while (n_bytes == sizeof block);
    return INFER_OK;
}

infer_status input_read_bytes(str_buffer *out, const char *path, infer_error *error) {
    *out = (str_buffer){0};
    if (is_stdin(path))
        return input_read_stream(out, stdin, input_name(path), error);
    FILE *file = fopen(path, "rb");
    if (!file)
        return FAIL(error, INFER_ERROR_IO, "cannot open %s: %s", path, strerror(errno));
    infer_status status = input_read_stream(out, file, path, error);
    fclose(file);
    return status;
}

/* iconv takes the byte order from the mark, and drops it. */
static infer_status convert_utf16(str_buffer *text, const char *name, infer_error *error) {
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "this system cannot read UTF-16; save %s as UTF-8", name);

    infer_status status = INFER_OK;
    str_buffer utf8 = {0};
    char *from = text->data;
    size_t from_left = text->length, to_left = text->length / 2 * 3;
    if (infer_reserve(NULL, &utf8.data, &utf8.capacity, to_left + 1, 1)) {
        char *to = utf8.data;
        if (iconv(converter, &from, &from_left, &to, &to_left) == (size_t)-1)
            status = FAIL(error, INFER_ERROR_FORMAT, "%s has invalid UTF-16 at byte %zu; save it as UTF-8",
                          name, text->length - from_left);
        utf8.length = (size_t)(to - utf8.data);
    } else {
        status = FAIL_MEMORY(error, name);
    }
    iconv_close(converter);
    infer_str_release(text);
    *text = utf8;
    return status;
}

infer_status input_read_text(str_buffer *out, const char *path, infer_error *error) {
    TRY(input_read_bytes(out, path, error));
    str bytes = {out->data, out->length};
    size_t from = 0, to = 0;
    if (str_starts_with(bytes, str_from("\xEF\xBB\xBF")))
        from = 3;
    else if (str_starts_with(bytes, str_from("\xFF\xFE")) || str_starts_with(bytes, str_from("\xFE\xFF")))
        TRY(convert_utf16(out, input_name(path), error));

    char *text = out->data;
    for (; from < out->length; from++)
        if (text[from] != '\r' || text[from + 1] != '\n')
            text[to++] = text[from];
    text[to] = '\0';
    out->length = to;
    return INFER_OK;
}

infer_status input_read_prompt(str_buffer *out, const char *path, infer_error *error) {
    TRY(input_read_text(out, path, error));
    if (out->length > 0 && out->data[out->length - 1] == '\n')
        out->data[--out->length] = '\0';
    return INFER_OK;
}

/* Reads the escape at the start of `text` and returns its length, or 0 if there is none. */
static size_t read_escape(char *byte, const char *text) {
    static const char letters[] = "nrt'\"\\", meanings[] = "\n\r\t'\"\\";
    if (text[0] != '\\' || text[1] == '\0')
        return 0;
    const char *letter = strchr(letters, text[1]);
    if (letter) {
        *byte = meanings[letter - letters];
        return 2;
    }
    if (text[1] != 'x' || !isxdigit((unsigned char)text[2]) || !isxdigit((unsigned char)text[3]))
        return 0;
    *byte = (char)strtol((char[]){text[2], text[3], '\0'}, NULL, 16);
    return 4;
}

size_t input_expand_escapes(char *text, size_t length) {
    size_t to = 0;
    for (size_t from = 0; from < length;) {
        char byte = text[from];
        size_t n_bytes = read_escape(&byte, text + from);
        from += n_bytes ? n_bytes : 1;
        text[to++] = byte;
    }
    text[to] = '\0';
    return to;
}

infer_status input_append_argument(str_buffer *out, const char *text, bool expands_escapes,
                                   infer_error *error) {
    size_t start = out->length;
    if (!infer_str_append(out, text, strlen(text)))
        return FAIL_MEMORY(error, "the text");
    if (expands_escapes)
        out->length = start + input_expand_escapes(out->data + start, out->length - start);
    return INFER_OK;
}

infer_status input_parse_numbers(number_list *list, const char *text, const char *flag_name,
                                 infer_error *error) {
    static const char separators[] = ", \t\r\n[]";
    size_t n_before = list->n_items;
    for (const char *at = text + strspn(text, separators); *at; at += strspn(at, separators)) {
        str word = {at, strcspn(at, separators)};
        bool is_number = strspn(at, "0123456789") == word.length;
        long long number = is_number ? strtoll(at, NULL, 10) : -1;
        if (number < 0 || number > INT32_MAX)
            return FAIL(error, INFER_ERROR_ARGUMENT,
                        "%s takes numbers from 0 to %d between commas, not '%.*s'", flag_name, INT32_MAX,
                        STR_ARGS(word));
        if (!infer_reserve(NULL, &list->items, &list->capacity, list->n_items + 1, sizeof *list->items))
            return FAIL_MEMORY(error, flag_name);
        list->items[list->n_items++] = (int32_t)number;
        at += word.length;
    }
    if (list->n_items == n_before)
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s needs at least one number", flag_name);
    return INFER_OK;
}
