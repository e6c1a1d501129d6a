/* infer embed: the embedding of each text. */
#include <math.h>
#include <stdio.h>

#include "base/memory.h"
#include "common/model_file.h"
#include "common/process.h"
#include "input.h"
#include "output.h"
#include "texts.h"

/* Values of --embd-normalize. Any other p is the p-norm. */
enum {
    NORM_NONE = -1,
    NORM_INT16 = 0,
    NORM_EUCLIDEAN = 2
};

#define INT16_PEAK 32760.0 /* llama.cpp's */

typedef struct embedding {
    float *values; /* [n_rows][width]; NULL before it is known and after it is printed */
    int32_t n_rows, width;
} embedding;

typedef struct embedder {
    const char *pooling, *format, *pair_separator;
    int32_t norm, n_dimensions;
    text_batch batch;

    infer_pooling chosen;
    str_buffer separator;
    embedding *results; /* by text */
    size_t n_printed;
    int64_t n_tokens;
} embedder;

#define FIELD(name) offsetof(embedder, name)

static const flag embed_flags[] = {
    {"--pooling", "mean|cls|last|none|rank", "how tokens become one row (default: the model's)", FLAG_CHOICE,
     FIELD(pooling)},
    {"--embd-normalize", "N", "-1: none; 0: to 16-bit integers' range; p: the p-norm (default: 2)", FLAG_INT,
     FIELD(norm), NORM_NONE, 1000},
    {"--dimensions", "N", "keep the first N values, before normalizing", FLAG_INT, FIELD(n_dimensions), 1,
     INT32_MAX},
    {"--embd-output-format", "array|json|raw", "one array of all, OpenAI's object, or bare numbers",
     FLAG_CHOICE, FIELD(format)},
    {"--cls-separator", "TEXT", "with rank, what divides a query from its document (default: \\t)", FLAG_TEXT,
     FIELD(pair_separator)},
    {NULL},
};

/* ---- Printing ---- */

static void print_row(const float *row, int32_t width, const char *separator) {
    for (int32_t i = 0; i < width; i++)
        printf("%s%.9g", i > 0 ? separator : "", (double)row[i]); /* nine digits carry a float exactly */
}

/* Without pooling, an array of rows. */
static void print_array(const embedder *e, const embedding *result) {
    const bool is_nested = e->chosen == INFER_POOLING_NONE;
    fputs(is_nested ? "[[" : "[", stdout);
    for (int32_t row = 0; row < result->n_rows; row++) {
        fputs(row > 0 ? "], [" : "", stdout);
        print_row(result->values + (size_t)row * (size_t)result->width, result->width, ", ");
    }
    fputs(is_nested ? "]]" : "]", stdout);
}

static void print_lines(const embedder *e, const embedding *result) {
    if (!e->format) {
        print_array(e, result);
        putchar('\n');
        return;
    }
    for (int32_t row = 0; row < result->n_rows; row++) {
        print_row(result->values + (size_t)row * (size_t)result->width, result->width, " ");
        putchar('\n');
    }
}

/* It is printed whole at the end, so that a failure leaves no half of one. */
static bool prints_one_document(const embedder *e) {
    return e->format && !flag_is(e->format, "raw");
}

static void print_document(const embedder *e) {
    const bool is_object = flag_is(e->format, "json");
    fputs(is_object ? "{\"object\": \"list\", \"data\": [" : "[", stdout);
    for (size_t i = 0; i < e->batch.n_texts; i++) {
        fputs(i > 0 ? ", " : "", stdout);
        if (is_object)
            printf("{\"object\": \"embedding\", \"index\": %zu, \"embedding\": ", i);
        print_array(e, &e->results[i]);
        fputs(is_object ? "}" : "", stdout);
    }
    if (is_object)
        printf("], \"usage\": {\"prompt_tokens\": %lld, \"total_tokens\": %lld}}\n", (long long)e->n_tokens,
               (long long)e->n_tokens);
    else
        puts("]");
}

/* ---- Running ---- */

/* The library knows only the Euclidean norm. */
static void normalize(float *row, int32_t width, int32_t norm) {
    double peak = 0, sum = 0;
    for (int32_t i = 0; i < width; i++)
        peak = fmax(peak, fabs((double)row[i]));
    if (peak == 0)
        return;
    for (int32_t i = 0; i < width; i++)
        sum += pow(fabs(row[i] / peak), norm);
    const double length = norm == NORM_INT16 ? peak / INT16_PEAK : peak * pow(sum, 1.0 / norm);
    for (int32_t i = 0; i < width; i++)
        row[i] = (float)(norm == NORM_INT16 ? round(row[i] / length) : row[i] / length);
}

static infer_status take_embedding(void *state, size_t index, const infer_event *event, infer_error *error) {
    embedder *e = state;
    const size_t width = (size_t)event->embedding_width, n_values = (size_t)event->n_embedding_rows * width;
    float *values = infer_alloc(NULL, n_values, sizeof *values);
    if (!values)
        return FAIL_MEMORY(error, "the embeddings");
    memcpy(values, event->embedding, n_values * sizeof *values);
    if (e->chosen != INFER_POOLING_RANK && e->norm != NORM_NONE && e->norm != NORM_EUCLIDEAN)
        for (size_t at = 0; at < n_values; at += width)
            normalize(values + at, event->embedding_width, e->norm);
    e->results[index] = (embedding){values, event->n_embedding_rows, event->embedding_width};
    e->n_tokens += event->n_prompt_tokens;

    while (!prints_one_document(e) && e->n_printed < e->batch.n_texts && e->results[e->n_printed].values) {
        embedding *next = &e->results[e->n_printed++];
        print_lines(e, next);
        infer_release(NULL, next->values);
        next->values = NULL;
    }
    return infer_flush_stdout(error);
}

static infer_status make_prompt(infer_prompt **out, void *state, infer_text text, uint32_t flags,
                                infer_error *error) {
    const embedder *e = state;
    const char *middle = e->chosen == INFER_POOLING_RANK && e->separator.length > 0
                             ? memmem(text.data, text.length, e->separator.data, e->separator.length)
                             : NULL;
    flags |= INFER_TEXT_PARSE_CONTROL;
    if (!middle)
        return infer_prompt_from_text(out, e->batch.model, text.data, text.length, flags, error);
    const size_t n_before = (size_t)(middle - text.data);
    const infer_text document = {middle + e->separator.length, text.length - n_before - e->separator.length};
    return infer_prompt_from_pair(out, e->batch.model, text.data, n_before, document.data, document.length,
                                  flags, error);
}

static infer_status embed(void *state, model_flags *model, infer_error *error) {
    embedder *e = state;
    TRY(input_append_argument(&e->separator, e->pair_separator, !e->batch.no_escape, error));
    TRY(texts_read(&e->batch, "text", error));
    TRY(command_locate_model(model, error));
    const infer_pooling named = named_pooling(e->pooling);
    const bool ranks = named ? named == INFER_POOLING_RANK
                             : infer_usual_output(model->path, &model->overrides) == INFER_OUTPUT_SCORES;
    TRY(texts_open(&e->batch, model, ranks ? INFER_OUTPUT_SCORES : INFER_OUTPUT_EMBEDDINGS, error));
    e->chosen = named ? named : infer_model_get_info(e->batch.model)->pooling;
    if (!(e->results = infer_alloc(NULL, e->batch.n_texts, sizeof *e->results)))
        return FAIL_MEMORY(error, "the embeddings");

    const infer_embedding_request request = {.size = sizeof request,
                                             .flags =
                                                 e->norm == NORM_EUCLIDEAN ? 0 : INFER_EMBEDDING_NO_NORMALIZE,
                                             .pooling = (int32_t)e->chosen,
                                             .n_dimensions = e->n_dimensions};
    TRY(texts_run(&e->batch,
                  &(text_task){"text", request, e, make_prompt, take_embedding, !prints_one_document(e)},
                  error));
    if (prints_one_document(e))
        print_document(e);
    return INFER_OK;
}

int embed_main(int argc, char **argv) {
    embedder e = {.pair_separator = "\t", .norm = NORM_EUCLIDEAN};
    const command embed_command = {
        .name = "infer embed",
        .synopsis = "-m FILE -p TEXT [flags]",
        .about = "Prints the embedding of each text as a JSON array, one on a line.",
        .groups = {{"Embeddings", embed_flags, &e}, {"Texts", text_batch_flags, &e.batch}},
        .run = embed,
    };
    int exit_status = command_main(&embed_command, argc, argv);
    for (size_t i = 0; e.results && i < e.batch.n_texts; i++)
        infer_release(NULL, e.results[i].values);
    infer_release(NULL, e.results);
    infer_str_release(&e.separator);
    texts_release(&e.batch);
    return exit_status;
}
