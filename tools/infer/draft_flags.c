#include "draft_flags.h"

#include <stdlib.h>
#include <string.h>

#include "output.h"

#define FIELD(name) offsetof(draft_flags, name)

const flag draft_flag_table[] = {
    {"--draft", "ngram|N", "guess that the text repeats itself; a number is --draft-max", FLAG_LIST,
     FIELD(drafts)},
    {"-md --model-draft --spec-draft-model", "FILE", "guess with a smaller model of the same vocabulary",
     FLAG_TEXT, FIELD(model.path)},
    {"-hfd -hfrd --hf-repo-draft --spec-draft-hf", "REPO[:QUANT]", "likewise, from Hugging Face", FLAG_TEXT,
     FIELD(model.repository)},
    {"--draft-max --draft-n --spec-draft-n-max", "N", "most guesses in one step (default: 15)", FLAG_INT,
     FIELD(max_tokens), 0, INT32_MAX},
    {"--draft-cost", "X", "what a guess adds to a step's time, 0.01 to 1; lower is bolder (CPU: 0.4)",
     FLAG_FLOAT, FIELD(token_cost), 0.01, 1},
    {"-cd --ctx-size-draft", "N", "-c for the draft model", FLAG_INT, FIELD(model.context_length), 0,
     INT32_MAX},
    {"-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl", "N|all|auto", "-ngl for it", FLAG_TEXT,
     FIELD(model.gpu_layers)},
    {"-devd --device-draft --spec-draft-device", "CUDA0,...|none", "--device for it", FLAG_TEXT,
     FIELD(model.devices)},

    /* llama.cpp's thresholds, which each request here finds for itself. */
    {"--draft-min --draft-n-min --spec-draft-n-min", "N", NULL, FLAG_IGNORED},
    {"--draft-p-min --spec-draft-p-min", "P", NULL, FLAG_IGNORED},
    {NULL},
};

static bool names_model(const draft_flags *flags) {
    return flags->model.path || flags->model.repository;
}

static infer_status read_draft(draft_flags *flags, const char *text, infer_error *error) {
    int64_t n_tokens;
    if (strcmp(text, "ngram") == 0)
        flags->uses_ngrams = true;
    else if (infer_parse_int(&n_tokens, text, 0, INT32_MAX))
        flags->max_tokens = (int32_t)n_tokens;
    else
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "--draft needs ngram or a number of tokens, not \"%s\"; a draft model follows -md", text);
    return INFER_OK;
}

infer_status draft_flags_settle(draft_flags *flags, const model_flags *main_model, infer_error *error) {
    for (size_t i = 0; i < flags->drafts.n_items; i++)
        TRY(read_draft(flags, flags->drafts.items[i], error));
    if (flags->model.path && flags->model.repository)
        return FAIL(error, INFER_ERROR_ARGUMENT, "more than one draft model: give -md FILE or -hfd REPO");
    if ((flags->max_tokens > 0 || flags->token_cost > 0) && !flags->uses_ngrams && !names_model(flags))
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "a draft's length or cost needs something to guess with: add --draft ngram or -md FILE");
    if (main_model->cache.sparsity > 0 && (flags->uses_ngrams || names_model(flags))) {
        output_note("nothing is drafted with --attn-sparsity");
        flags->max_tokens = 0;
    }
    return command_settle_placement(&flags->model, "--device-draft", "-ngld", error);
}

infer_status draft_flags_load_model(infer_model **out, const draft_flags *flags, model_flags *main_model,
                                    infer_error *error) {
    if (!names_model(flags) || flags->max_tokens == 0)
        return INFER_OK;
    model_flags model = flags->model;
    model.output = INFER_OUTPUT_LOGITS;
    model.hub = main_model->hub;
    model.hub.file = NULL;
    model.isa = main_model->isa;
    model.devices = model.devices || model.n_gpu_layers > 0 ? model.devices : main_model->devices;
    model.cache = (cache_flags){main_model->cache.key_type, main_model->cache.value_type};
    model.n_threads = main_model->n_threads;
    model.max_step_tokens = main_model->max_step_tokens;
    model.no_repack = main_model->no_repack;
    model.no_mmap = main_model->no_mmap;
    model.mlock = main_model->mlock;
    model.verbose = main_model->verbose;
    const infer_status status = command_load_model(out, &model, 0, error);
    main_model->n_threads = model.n_threads; /* if it was lowered, the user has been told */
    free(model.downloaded_path);
    return status;
}

void draft_flags_apply(infer_engine_options *options, const draft_flags *flags, const infer_model *model) {
    options->flags |= flags->uses_ngrams && flags->max_tokens != 0 ? INFER_ENGINE_DRAFT_NGRAMS : 0;
    options->draft_model = model;
    options->max_draft_tokens = flags->max_tokens > 0 ? flags->max_tokens : 0;
    options->draft_token_cost = flags->token_cost;
}
