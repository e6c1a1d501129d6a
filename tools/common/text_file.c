#include "common/text_file.h"

#include <errno.h>
#include <iconv.h>

#include "base/error.h"
#include "base/memory.h"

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

infer_status infer_input_read_text(str_buffer *out, const char *path, infer_error *error) {
    TRY(infer_input_read_bytes(out, path, error));
    str bytes = {out->data, out->length};
    size_t from = 0, to = 0;
    if (str_starts_with(bytes, str_from("\xEF\xBB\xBF")))
        from = 3;
    else if (str_starts_with(bytes, str_from("\xFF\xFE")) || str_starts_with(bytes, str_from("\xFE\xFF")))
        TRY(convert_utf16(out, infer_input_name(path), error));

    char *text = out->data;
    for (; from < out->length; from++)
        if (text[from] != '\r' || text[from + 1] != '\n')
            text[to++] = text[from];
    text[to] = '\0';
    out->length = to;
    return INFER_OK;
}

infer_status infer_input_read_prompt(str_buffer *out, const char *path, infer_error *error) {
    TRY(infer_input_read_text(out, path, error));
    if (out->length > 0 && out->data[out->length - 1] == '\n')
        out->data[--out->length] = '\0';
    return INFER_OK;
}
