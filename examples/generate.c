/* The shortest way from a prompt to text: generate MODEL.gguf PROMPT */
#include <stdio.h>
#include <string.h>

#include "infer.h"

static int print_text(void *stream, const char *text, size_t length) {
    return fwrite(text, 1, length, stream) != length || fflush(stream) != 0; /* nonzero stops the reply */
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL.gguf PROMPT\n", argv[0]);
        return 2;
    }
    infer_error error;
    infer_model *model;
    infer_request settings = {.size = sizeof settings, .max_tokens = 256, .user = stdout};
    infer_status status = infer_model_load(&model, argv[1], NULL, &error);
    if (status == INFER_OK)
        status = infer_generate(model, argv[2], strlen(argv[2]), &settings, print_text, &error);
    infer_model_free(model);
    if (status != INFER_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    putchar('\n');
    return 0;
}
