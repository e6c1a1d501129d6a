/* How alike each text is to the first: embed MODEL.gguf TEXT TEXT... */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "infer.h"

static infer_status compare(const infer_model *model, char **words, size_t n_texts, infer_error *error) {
    const size_t width = (size_t)infer_model_get_info(model)->output_width;
    infer_text *texts = calloc(n_texts, sizeof *texts);
    float *embeddings = calloc(n_texts * width, sizeof *embeddings);
    for (size_t i = 0; texts && i < n_texts; i++)
        texts[i] = (infer_text){words[i], strlen(words[i])};
    const infer_status status =
        infer_embed(embeddings, model, texts, n_texts, INFER_TEXT_TRUNCATE, NULL, error);
    for (size_t i = 1; status == INFER_OK && embeddings && i < n_texts; i++) {
        float cosine = 0; /* a dot product, since the rows have unit length */
        for (size_t j = 0; j < width; j++)
            cosine += embeddings[j] * embeddings[i * width + j];
        printf("%.4f %s\n", cosine, words[i]);
    }
    free(embeddings);
    free(texts);
    return status;
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fprintf(stderr, "usage: %s MODEL.gguf TEXT TEXT...\n", argv[0]);
        return 2;
    }
    infer_error error;
    infer_model *model;
    const infer_model_options options = {.size = sizeof options, .output = INFER_OUTPUT_EMBEDDINGS};
    infer_status status = infer_model_load(&model, argv[1], &options, &error);
    if (status == INFER_OK)
        status = compare(model, argv + 2, (size_t)argc - 2, &error);
    infer_model_free(model);
    if (status != INFER_OK)
        fprintf(stderr, "%s\n", error.message);
    return status != INFER_OK;
}
