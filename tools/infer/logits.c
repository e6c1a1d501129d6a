/* infer logits: the model's output at every position of a token sequence. */
#include <errno.h>

#include "base/memory.h"
#include "command.h"
#include "common/output_file.h"
#include "input.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "rows are written as they lie in memory");

typedef struct logit_dump {
    const char *ids, *path;
    int32_t n_context;

    number_list tokens;
    infer_model *model;
    infer_engine *engine;
    output_file *file;
} logit_dump;

static const flag logits_flags[] = {
    {"--ids", "1,2,3", "the tokens; none is added", FLAG_TEXT, offsetof(logit_dump, ids)},
    {"-o --output --output-file", "FILE", "where to write", FLAG_TEXT, offsetof(logit_dump, path)},
    {"--prefill", "N", "lossy flags treat the tokens after the first N as generated (default: the last)",
     FLAG_INT, offsetof(logit_dump, n_context), 1, INT32_MAX},
    {NULL},
};

static infer_status write_rows(logit_dump *d, infer_error *error) {
    size_t row_bytes = (size_t)infer_model_get_info(d->model)->n_vocab * sizeof(float);
    for (;;) {
        const infer_event *event;
        TRY(command_next_event(&event, d->engine, error));
        if (event->kind == INFER_EVENT_FINISHED)
            return infer_output_commit(d->file, error);
        TRY(infer_output_write(d->file, event->logits, row_bytes, error));
    }
}

static infer_status dump_logits(void *state, model_flags *model, infer_error *error) {
    logit_dump *d = state;
    if (!d->ids || !d->path)
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s is missing", d->ids ? "-o FILE" : "--ids 1,2,3");
    TRY(input_parse_numbers(&d->tokens, d->ids, "--ids", error));
    if ((size_t)d->n_context > d->tokens.n_items)
        return FAIL(error, INFER_ERROR_ARGUMENT, "--prefill %d is more than the %zu tokens of --ids",
                    d->n_context, d->tokens.n_items);
    TRY(command_load_model(&d->model, model, 0, error));
    if (infer_same_file(d->path, model->path))
        return FAIL(error, INFER_ERROR_IO, "%s is the model itself; give -o another name", d->path);
    TRY(command_create_engine(&d->engine, d->model, model, error));

    infer_request request = {.size = sizeof request,
                             .tokens = d->tokens.items,
                             .n_tokens = d->tokens.n_items,
                             .flags = INFER_REQUEST_PROMPT_ONLY | INFER_REQUEST_PROMPT_LOGITS,
                             .n_context_tokens = d->n_context};
    infer_status status = command_submit(d->engine, &model->adapters, request, error);
    /* An id outside the vocabulary is well spelled, so it is a failure and not wrong usage. */
    TRY(status == INFER_ERROR_ARGUMENT ? INFER_ERROR_FORMAT : status);
    TRY(infer_output_open(&d->file, d->path, error));
    status = write_rows(d, error);
    return status == INFER_ERROR_IO && errno == EPIPE ? INFER_ERROR_CANCELLED : status;
}

int logits_main(int argc, char **argv) {
    logit_dump d = {0};
    const command logits = {
        .name = "infer logits",
        .synopsis = "-m FILE --ids 1,2,3 -o OUT [flags]",
        .about = "Writes the logits of every position as little-endian float32, [positions, vocabulary].",
        .groups = {{"Logits", logits_flags, &d}},
        .run = dump_logits,
    };
    int exit_status = command_main(&logits, argc, argv);
    infer_output_close(d.file);
    infer_engine_free(d.engine);
    infer_model_free(d.model);
    infer_release(NULL, d.tokens.items);
    return exit_status;
}
