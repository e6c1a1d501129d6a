#include "common/text_file.h"

#include <errno.h>
#include <iconv.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/utf8.h"

/* Far beyond any prompt or test text. It keeps a model or an endless device from filling the memory. */
#define MAX_INPUT_BYTES ((size_t)1 << 30)

static bool is_stdin(const char *path) {
    return strcmp(path, "-") == 0;
}

const char *infer_input_name(const char *path) {
    return is_stdin(path) ? "stdin" : path;
}

infer_status infer_input_read_stream(str_buffer *out, FILE *file, const char *name, infer_error *error) {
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

infer_status infer_input_read_bytes(str_buffer *out, const char *path, infer_error *error) {
    *out = (str_buffer){0};
    if (is_stdin(path))
        return infer_input_read_stream(out, stdin, infer_input_name(path), error);
    FILE *file = fopen(path, "rb");
    if (!file)
        return FAIL(error, INFER_ERROR_IO, "cannot open %s: %s", path, strerror(errno));
    infer_status status = infer_input_read_stream(out, file, path, error);
    fclose(file);
    return status;
}

/* iconv takes the byte order from the mark, and drops it. */
static infer_status convert_to_utf8(str_buffer *text, const char *encoding, const char *name,
                                    infer_error *error) {
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "this system cannot read %s; save %s as UTF-8", encoding,
                    name);

    infer_status status = INFER_OK;
    str_buffer utf8 = {0};
    char *from = text->data;
    size_t from_left = text->length, to_left = text->length / 2 * 3;
    if (infer_reserve(NULL, &utf8.data, &utf8.capacity, to_left + 1, 1)) {
        char *to = utf8.data;
        if (iconv(converter, &from, &from_left, &to, &to_left) == (size_t)-1)
            status = FAIL(error, INFER_ERROR_FORMAT, "%s has invalid %s at byte %zu; save it as UTF-8", name,
                          encoding, text->length - from_left);
        utf8.length = (size_t)(to - utf8.data);
        *to = '\0';
    } else {
        status = FAIL_MEMORY(error, name);
    }
    iconv_close(converter);
    infer_str_release(text);
    *text = utf8;
    return status;
}

static const char *marked_encoding(str bytes) {
    static const struct {
        str mark;
        const char *encoding;
    } marks[] = {{{"\xFF\xFE\0\0", 4}, "UTF-32"},
                 {{"\0\0\xFE\xFF", 4}, "UTF-32"},
                 {{"\xFF\xFE", 2}, "UTF-16"},
                 {{"\xFE\xFF", 2}, "UTF-16"}};
    for (size_t i = 0; i < COUNT(marks); i++)
        if (str_starts_with(bytes, marks[i].mark))
            return marks[i].encoding;
    return NULL;
}

/* Where lines end in LF, a lone CR is part of its line: results must stay level with what `wc -l` counts. */
static void unify_line_ends(str_buffer *text, size_t n_skipped) {
    char *bytes = text->data;
    const bool has_feeds = memchr(bytes, '\n', text->length) != NULL;
    size_t to = 0;
    for (size_t from = n_skipped; from < text->length; from++)
        if (bytes[from] != '\r' || bytes[from + 1] != '\n')
            bytes[to++] = bytes[from] == '\r' && !has_feeds ? '\n' : bytes[from];
    bytes[to] = '\0';
    text->length = to;
}

infer_status infer_input_decode(str_buffer *text, const char *name, infer_error *error) {
    const char *encoding = marked_encoding((str){text->data, text->length});
    if (encoding)
        TRY(convert_to_utf8(text, encoding, name, error));
    else if (text->length >= 2 && memchr(text->data, '\0', 2))
        return FAIL(error, INFER_ERROR_FORMAT,
                    "%s is binary, or UTF-16 without a byte-order mark; save the text as UTF-8", name);
    unify_line_ends(text, text->length - str_without_bom((str){text->data, text->length}).length);
    return INFER_OK;
}

infer_status infer_input_read_text(str_buffer *out, const char *path, infer_error *error) {
    TRY(infer_input_read_bytes(out, path, error));
    return infer_input_decode(out, infer_input_name(path), error);
}

/* From 1, or 0 if there is none. A last character that is cut short, as by `head -c`, does not count. */
static size_t first_invalid_line(str text) {
    for (size_t at = 0, line = 1; at < text.length;) {
        int32_t c;
        at += infer_utf8_decode(&c, text.data + at, text.length - at);
        if (c == UTF8_INVALID)
            return line;
        line += c == '\n';
    }
    return 0;
}

infer_status infer_input_read_prompt(str_buffer *out, const char *path, infer_error *error) {
    TRY(infer_input_read_text(out, path, error));
    if (out->length > 0 && out->data[out->length - 1] == '\n')
        out->data[--out->length] = '\0';
    const size_t line = first_invalid_line((str){out->data, out->length});
    if (line > 0 && !memchr(out->data, '\0', out->length)) /* else it is binary, and no editor would help */
        fprintf(stderr, "warning: line %zu of %s is not valid UTF-8, and may be misread; save it as UTF-8\n",
                line, infer_input_name(path));
    return INFER_OK;
}
