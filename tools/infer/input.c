#include "input.h"

#include <ctype.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"

infer_status input_default_to_stdin(const char **path, const char *complaint, infer_error *error) {
    if (*path)
        return INFER_OK;
    *path = "-";
    return isatty(STDIN_FILENO) ? FAIL(error, INFER_ERROR_ARGUMENT, "%s", complaint) : INFER_OK;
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
