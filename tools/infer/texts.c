#include "texts.h"

#include <unistd.h>

#include "base/memory.h"
#include "common/progress.h"
#include "input.h"

enum {
    DEFAULT_PARALLEL = 64 /* so that even short sentences fill a step */
};

#define FIELD(name) offsetof(text_batch, name)

const flag text_batch_flags[] = {
    {"-p --prompt", "TEXT", "one text; may be repeated", FLAG_LIST, FIELD(arguments)},
    {"-f --file", "FILE", "a text on each line (default: stdin)", FLAG_TEXT, FIELD(path)},
    {"--embd-separator", "TEXT", "split the file, or -p, at this instead; if empty, nowhere", FLAG_TEXT,
     FIELD(separator)},
    {"--no-escape", NULL, "leave \\n, \\t and the like in arguments as they are", FLAG_SWITCH,
     FIELD(no_escape)},
    {"--truncate", NULL, "cut a text that is longer than the context, instead of failing", FLAG_SWITCH,
     FIELD(truncates)},
    {"-np --parallel", "N", "most texts in one step (default: 64)", FLAG_INT, FIELD(n_parallel), 1, 4096},
    {"--embedding --embeddings", NULL, NULL, FLAG_IGNORED},
    {NULL},
};

/* ---- Reading ---- */

/* An empty text keeps its place, so that results stay level with lines, unless only empty ones follow. */
static infer_status split(text_batch *b, str rest, str separator, infer_error *error) {
    while (separator.length > 0 && str_ends_with(rest, separator))
        rest.length -= separator.length;
    for (;;) {
        const char *end =
            separator.length > 0 ? memmem(rest.data, rest.length, separator.data, separator.length) : NULL;
        if (!infer_reserve(NULL, &b->texts, &b->capacity, b->n_texts + 1, sizeof *b->texts))
            return FAIL_MEMORY(error, "the texts");
        const size_t length = end ? (size_t)(end - rest.data) : rest.length;
        b->texts[b->n_texts++] = (infer_text){rest.data, length};
        if (!end)
            return INFER_OK;
        rest = (str){end + separator.length, rest.length - length - separator.length};
    }
}

static infer_status read_arguments(text_batch *b, str separator, infer_error *error) {
    size_t n_bytes = 1;
    for (size_t i = 0; i < b->arguments.n_items; i++)
        n_bytes += strlen(b->arguments.items[i]);
    if (!infer_reserve(NULL, &b->bytes.data, &b->bytes.capacity, n_bytes, 1)) /* so that it never moves */
        return FAIL_MEMORY(error, "the texts");
    for (size_t i = 0; i < b->arguments.n_items; i++) {
        const size_t start = b->bytes.length;
        TRY(input_append_argument(&b->bytes, b->arguments.items[i], !b->no_escape, error));
        TRY(split(b, (str){b->bytes.data + start, b->bytes.length - start}, separator, error));
    }
    return INFER_OK;
}

static infer_status read_lines(text_batch *b, str separator, const char *noun, infer_error *error) {
    TRY(input_default_to_stdin(&b->path, "no text: give -p TEXT or -f FILE", error));
    TRY(infer_input_read_prompt(&b->bytes, b->path, error));
    TRY(split(b, (str){b->bytes.data, b->bytes.length}, separator, error));
    if (b->n_texts == 1 && b->texts[0].length == 0)
        return FAIL(error, INFER_ERROR_FORMAT, "%s holds no %s", infer_input_name(b->path), noun);
    return INFER_OK;
}

infer_status texts_read(text_batch *b, const char *noun, infer_error *error) {
    const bool has_arguments = b->arguments.n_items > 0;
    if (has_arguments && b->path)
        return FAIL(error, INFER_ERROR_ARGUMENT, "give only one of -p and -f");
    str_buffer typed = {0};
    TRY(input_append_argument(&typed,
                              b->separator    ? b->separator
                              : has_arguments ? ""
                                              : "\n",
                              !b->no_escape, error));
    const str separator = {typed.data, typed.length};
    const infer_status status =
        has_arguments ? read_arguments(b, separator, error) : read_lines(b, separator, noun, error);
    infer_str_release(&typed);
    return status;
}

/* ---- Running ---- */

infer_pooling named_pooling(const char *name) {
    static const char *const names[] = {[INFER_POOLING_MEAN] = "mean",
                                        [INFER_POOLING_FIRST] = "cls",
                                        [INFER_POOLING_LAST] = "last",
                                        [INFER_POOLING_RANK] = "rank",
                                        [INFER_POOLING_NONE] = "none"};
    for (infer_pooling pooling = INFER_POOLING_MEAN; (size_t)pooling < COUNT(names); pooling++)
        if (flag_is(name, names[pooling]))
            return pooling;
    return INFER_POOLING_DEFAULT;
}

infer_status texts_open(text_batch *b, model_flags *model, infer_output output, infer_error *error) {
    model->output = output;
    TRY(command_load_model(&b->model, model, 0, error));
    b->adapters = &model->adapters;
    infer_engine_options options = command_engine_options(model);
    options.max_running = b->n_parallel = b->n_parallel > 0 ? b->n_parallel : DEFAULT_PARALLEL;
    return infer_engine_create(&b->engine, b->model, &options, error);
}

static infer_status submit_tokens(const text_batch *b, const infer_embedding_request *request,
                                  infer_error *error) {
    if (request->n_tokens == 0)
        return FAIL(error, INFER_ERROR_FORMAT, "it is empty, and this model adds no token of its own");
    const infer_status status = infer_engine_submit_embedding(NULL, b->engine, request, error);
    if (status == INFER_ERROR_CONTEXT && !b->truncates &&
        request->n_tokens > (size_t)infer_model_get_info(b->model)->context_length)
        infer_text_append(error->message, sizeof error->message, "; split it, or give --truncate");
    return status;
}

static infer_status submit_text(text_batch *b, const text_task *task, size_t index, infer_error *error) {
    infer_prompt *prompt;
    TRY(task->make_prompt(&prompt, task->state, b->texts[index], b->truncates ? INFER_TEXT_TRUNCATE : 0,
                          error));
    infer_embedding_request request = task->request;
    request.tokens = infer_prompt_tokens(&request.n_tokens, prompt);
    request.adapters = b->adapters->items;
    request.n_adapters = b->adapters->count;
    request.user = &b->texts[index];
    const infer_status status = submit_tokens(b, &request, error);
    infer_prompt_free(prompt);
    return status;
}

/* Wrong usage is no text's fault. */
static infer_status blame(const text_task *task, size_t index, infer_status status, infer_error *error) {
    if (status != INFER_OK && status != INFER_ERROR_ARGUMENT)
        infer_error_prefix(error, "%s %zu", task->noun, index + 1);
    return status;
}

static infer_status run_all(text_batch *b, const text_task *task, progress_bar *bar, infer_error *error) {
    const infer_engine_stats *stats = infer_engine_get_stats(b->engine);
    const bool shows_progress = b->n_texts > 1 && !(task->prints_as_it_goes && isatty(STDOUT_FILENO));
    for (size_t next = 0, n_done = 0; n_done < b->n_texts;) {
        for (; next < b->n_texts && stats->n_requests < b->n_parallel; next++)
            TRY(blame(task, next, submit_text(b, task, next, error), error));
        if (shows_progress)
            infer_progress_update(bar, n_done, b->n_texts);
        TRY(infer_engine_step(b->engine, error));
        for (const infer_event *event; (event = infer_engine_next_event(b->engine)); n_done++) {
            const size_t index = (size_t)((const infer_text *)event->user - b->texts);
            TRY(blame(task, index, command_event_status(event, error), error));
            TRY(task->take(task->state, index, event, error));
        }
    }
    return INFER_OK;
}

infer_status texts_run(text_batch *b, const text_task *task, infer_error *error) {
    progress_bar bar = {.label = "reading"};
    const infer_status status = run_all(b, task, &bar, error);
    infer_progress_end(&bar);
    return status;
}

void texts_release(text_batch *b) {
    infer_engine_free(b->engine);
    infer_model_free(b->model);
    infer_release(NULL, b->texts);
    infer_str_release(&b->bytes);
}
