/* Renders every template with every request, for compare.py.
 *
 * Reads {"templates": [source...], "requests": [JSON text...]}. Writes, for each pair, a line with the status
 * and a count of bytes, then that many bytes of the prompt or of the error. */
#include "chat/render.h"

#include <jansson.h>
#include <stdio.h>

static void write_outcome(const json_t *source, const json_t *request) {
    infer_chat chat = chat_of(json_string_value(source), json_string_value(request));
    rendered_chat prompt;
    infer_error error;
    infer_status status = infer_chat_render(&prompt, &test_format, &chat, NULL, &error);
    str text = status == INFER_OK ? (str){prompt.text, prompt.length} : str_from(error.message);
    printf("%d %zu\n", (int)status, text.length);
    fwrite(text.data, 1, text.length, stdout);
    infer_chat_release(&prompt, NULL);
}

int main(void) {
    json_error_t error;
    json_t *input = json_loadf(stdin, 0, &error);
    if (!input) {
        fprintf(stderr, "%s\n", error.text);
        return 1;
    }
    const json_t *templates = json_object_get(input, "templates"),
                 *requests = json_object_get(input, "requests");
    for (size_t t = 0; t < json_array_size(templates); t++)
        for (size_t r = 0; r < json_array_size(requests); r++)
            write_outcome(json_array_get(templates, t), json_array_get(requests, r));
    json_decref(input);
    return 0;
}
