/* Loading a model, and what can be asked of it. */
#include "engine/model.h"

#include <math.h>
#include <stdio.h>

#include "base/float_mode.h"
#include "cluster/task.h"
#include "cpu/cpu.h"
#include "engine/options.h"
#include "engine/origin.h"
#include "engine/runner.h"
#include "engine/sparsity.h"
#include "engine/spread.h"
#include "integers.h"
#include "sample/sampler.h"

_Static_assert((int)INFER_OUTPUT_DEFAULT == OUTPUT_USUAL && (int)INFER_OUTPUT_LOGITS == OUTPUT_LOGITS &&
                   (int)INFER_OUTPUT_EMBEDDINGS == OUTPUT_STATES && (int)INFER_OUTPUT_SCORES == OUTPUT_SCORES,
               "one is cast to the other");

const char *infer_version(void) {
    return INFER_VERSION;
}

int32_t infer_version_number(void) {
    return INFER_VERSION_NUMBER;
}

infer_status infer_model_read_options(infer_model_options *out, const infer_model_options *given,
                                      infer_error *error) {
    TRY(infer_options_read(out, sizeof *out, given, "infer_model_options", error));
    TRY(infer_options_check_flags("infer_model_options", out->flags, INFER_MODEL_MLOCK, error));
    TRY(infer_options_check_range("the context length", out->context_length, 0, MAX_CONTEXT, error));
    TRY(infer_options_check_range("the number of threads", out->n_threads, 0, MAX_THREADS, error));
    TRY(infer_options_check_range("n_gpu_layers", out->n_gpu_layers, 0, INT32_MAX, error));
    TRY(infer_options_check_range("n_cpu_expert_layers", out->n_cpu_expert_layers, 0, INT32_MAX, error));
    TRY(infer_options_check_constant("infer_model_options.output", out->output, INFER_OUTPUT_SCORES, error));
    TRY(infer_options_check_reserved("infer_model_options", out->reserved, error));
    if (!(out->mlp_sparsity >= 0 && out->mlp_sparsity <= 1))
        return FAIL(error, INFER_ERROR_ARGUMENT, "mlp_sparsity must be from 0 to 1, not %g",
                    (double)out->mlp_sparsity);
    TRY(infer_devices_check_names(out->devices, error));
    if (out->allocator && (!out->allocator->allocate || !out->allocator->release))
        return FAIL(error, INFER_ERROR_ARGUMENT, "the allocator lacks a function");
    for (size_t i = 0; i < out->n_overrides; i++)
        if (!out->overrides || !out->overrides[i])
            return FAIL(error, INFER_ERROR_ARGUMENT, "infer_model_options.overrides[%zu] is NULL", i);
    if (out->flags & INFER_MODEL_VOCABULARY_ONLY)
        out->cluster = NULL;
    if (out->cluster)
        TRY(infer_spread_check_options(out, error));
    if (out->n_threads == 0)
        out->n_threads =
            max_i32(infer_cpu_default_threads() / (out->cluster ? out->cluster->n_on_processors : 1), 1);
    return INFER_OK;
}

infer_status infer_model_check_options(const infer_model_options *options, infer_error *error) {
    infer_model_options full;
    TRY(infer_model_read_options(&full, options, error));
    return infer_engine_read_options(&(infer_engine_options){0}, full.engine_options, error);
}

/* `*out` is empty if the key is absent, and is followed by a NUL either way. */
static infer_status copy_string(str *out, infer_model *model, const char *key, infer_error *error) {
    str text = {"", 0};
    TRY(infer_gguf_get_string(&text, model->file, key, error));
    char *copy = infer_arena_alloc(&model->strings, text.length + 1, 1);
    if (!copy)
        return FAIL_MEMORY(error, key);
    *out = (str){memcpy(copy, text.data, text.length), text.length};
    return INFER_OK;
}

static infer_status load_vocabulary(infer_model *model, infer_error *error) {
    infer_model_info *info = &model->info;
    info->bos_token = info->eos_token = -1;
    str kind = str_from("none");
    TRY(infer_gguf_get_string(&kind, model->file, "tokenizer.ggml.model", error));
    if (model->graph && (str_is(kind, "none") || str_is(kind, "no_vocab")))
        return INFER_OK; /* such a model still runs on token ids */

    TRY(infer_tokenizer_load(&model->tokenizer, model->file, model->allocator, error));
    const vocabulary_info *vocabulary = infer_tokenizer_info(model->tokenizer);
    if (!model->graph)
        info->n_vocab = vocabulary->n_tokens;
    if (vocabulary->n_tokens > info->n_vocab)
        return FAIL(error, INFER_ERROR_FORMAT, "the tokenizer has %d tokens, but the model only %d",
                    vocabulary->n_tokens, info->n_vocab);
    info->bos_token = vocabulary->bos;
    info->eos_token = vocabulary->eos;
    info->adds_bos = vocabulary->adds_bos;
    for (infer_token token = 0; token < vocabulary->n_tokens; token++) {
        size_t length = infer_tokenizer_text(model->tokenizer, token).length;
        model->max_token_bytes = length > model->max_token_bytes ? length : model->max_token_bytes;
    }
    return INFER_OK;
}

static infer_status read_description(infer_model *model, infer_error *error) {
    infer_model_info *info = &model->info;
    chat_format *chat = &model->chat;
    str name, architecture;
    TRY(copy_string(&name, model, "general.name", error));
    TRY(copy_string(&architecture, model, "general.architecture", error));
    TRY(copy_string(&chat->source, model, "tokenizer.chat_template", error));
    TRY(copy_string(&chat->tool_use_source, model, "tokenizer.chat_template.tool_use", error));
    TRY(copy_string(&model->rerank_template, model, "tokenizer.chat_template.rerank", error));
    chat->bos_text =
        info->bos_token < 0 ? str_from("") : infer_tokenizer_text(model->tokenizer, info->bos_token);
    chat->eos_text =
        info->eos_token < 0 ? str_from("") : infer_tokenizer_text(model->tokenizer, info->eos_token);
    info->name = name.data;
    info->architecture = architecture.data;
    info->chat_template = chat->source.length > 0 ? chat->source.data : NULL;
    return INFER_OK;
}

/* These keys are advice, so faulty ones are passed over. */
static infer_sampling read_sampling(const gguf_file *file) {
    const infer_sampling usual = {sizeof usual, .temperature = 0.8f, .top_k = 40, .top_p = 0.95f,
                                  .min_p = 0.05f};
    infer_sampling advised = usual;
    infer_gguf_get_float(&advised.temperature, file, "general.sampling.temp", NULL);
    infer_gguf_get_int(&advised.top_k, file, "general.sampling.top_k", -1, INT32_MAX, NULL);
    infer_gguf_get_float(&advised.top_p, file, "general.sampling.top_p", NULL);
    infer_gguf_get_float(&advised.min_p, file, "general.sampling.min_p", NULL);
    infer_gguf_get_float(&advised.repeat_penalty, file, "general.sampling.penalty_repeat", NULL);
    int32_t window = INT32_MIN;
    infer_gguf_get_int(&window, file, "general.sampling.penalty_last_n", -1, INT32_MAX, NULL);
    advised.penalty_window = window == INT32_MIN ? 0 : window;
    /* In a file, a top-k of -1 and a window of 0 turn their stages off. */
    advised.top_k = advised.top_k < 0 ? 0 : advised.top_k;
    advised.repeat_penalty = window == 0 ? 0 : advised.repeat_penalty;
    return infer_sampling_check(&advised, NULL) == INFER_OK ? advised : usual;
}

static infer_status read_bans(infer_model *model, infer_error *error) {
    const gguf_entry *list = infer_gguf_find(model->file, "tokenizer.ggml.suppress_tokens");
    if (!list)
        return INFER_OK;
    if (!(model->bans = infer_arena_alloc(&model->strings, list->n_items, sizeof *model->bans)))
        return FAIL_MEMORY(error, "the suppressed tokens");
    for (size_t i = 0; i < list->n_items; i++) {
        int64_t token;
        if (infer_gguf_item_int(&token, list, i) && token >= 0 && token < model->info.n_vocab)
            model->bans[model->n_bans++] = (infer_logit_bias){(infer_token)token, -INFINITY};
    }
    return INFER_OK;
}

static int32_t find_relevant_label(const infer_model *model) {
    const int32_t last = model->info.output_width - 1;
    char key[128];
    snprintf(key, sizeof key, "%s.classifier.output_labels", model->info.architecture);
    const gguf_entry *labels = infer_gguf_find(model->file, key);
    const size_t n_labels = labels && labels->type == GGUF_STRING ? labels->n_items : 0;
    for (int32_t i = 0; i < last && (size_t)i < n_labels; i++)
        if (str_is(labels->strings[i], "yes"))
            return i;
    return last;
}

static infer_pooling choose_pooling(const model_graph *built) {
    if (built->output == OUTPUT_SCORES)
        return INFER_POOLING_RANK;
    switch (built->pooling) {
    case POOLING_MEAN: return INFER_POOLING_MEAN;
    case POOLING_FIRST: return INFER_POOLING_FIRST;
    case POOLING_LAST: return INFER_POOLING_LAST;
    default: /* in a decoder, only the last token has seen the whole text */
        return built->is_mutual ? INFER_POOLING_MEAN : INFER_POOLING_LAST;
    }
}

infer_status infer_model_build_graph(graph **out, infer_model_info *info, const gguf_file *file,
                                     const infer_model_options *options, const infer_allocator *allocator,
                                     infer_error *error) {
    model_graph built;
    TRY(infer_models_build(&built, file, options->context_length, (model_output)options->output, allocator,
                           error));
    *out = built.graph;
    info->n_vocab = built.n_vocab;
    info->n_layers = built.n_layers;
    info->output = (infer_output)built.output;
    info->output_width = built.output_width;
    info->pooling = choose_pooling(&built);
    info->is_bidirectional = built.is_mutual;
    info->n_token_types = built.n_token_types;
    info->context_length = built.context_length < MAX_CONTEXT ? built.context_length : MAX_CONTEXT;
    info->trained_context_length = built.trained_context_length;
    for (const gguf_tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
        info->n_parameters += (uint64_t)(t->shape[0] * t->shape[1] * t->shape[2] * t->shape[3]);
        info->weight_bytes += t->n_bytes;
    }
    return options->mlp_sparsity > 0 ? infer_mlp_sparsify(*out, file, options->mlp_sparsity, error)
                                     : INFER_OK;
}

static infer_status read_contents(infer_model *model, const infer_model_options *options,
                                  infer_error *error) {
    if (!(options->flags & INFER_MODEL_VOCABULARY_ONLY))
        TRY(infer_model_build_graph(&model->graph, &model->info, model->file, options, model->allocator,
                                    error));
    TRY(load_vocabulary(model, error));
    TRY(read_description(model, error));
    model->sampling = read_sampling(model->file);
    model->relevant_label = find_relevant_label(model);
    return read_bans(model, error);
}

/* For the ranks to compare. Only the whole file's hash shows that their shares are of one model. */
static infer_status report_origin(infer_model *model, const infer_model_options *options,
                                  infer_error *error) {
    task_report *report = own_report(options->cluster);
    snprintf(report->kernel_layer, sizeof report->kernel_layer, "%s", model->info.kernel_layer);
    TRY(infer_hash_while_loading(&model->hash, model->file, options, error));
    report->file_hash = model->hash;
    return INFER_OK;
}

static infer_status load_weights(infer_model *model, const infer_model_options *options, infer_error *error) {
    placement *p = &model->placement;
    TRY(infer_place(p, &model->info, model->graph, options, true, error));
    infer_devices_log(&p->devices, INFER_LOG_INFO, "running on %s", model->info.placement);
    if (model->info.output == INFER_OUTPUT_SCORES && model->info.is_bidirectional &&
        !infer_gguf_find_tensor(model->file, "cls.weight"))
        infer_devices_log(&p->devices, INFER_LOG_WARNING,
                          "this reranker has lost its pooler (cls.weight), so its scores are not those of "
                          "its checkpoint; import that instead");
    if (options->flags & INFER_MODEL_NO_MMAP)
        model->hash = infer_hash_model(model->file);
    if (options->cluster)
        TRY(report_origin(model, options, error));
    TRY(infer_weights_load(&model->weights, &p->split, model->file, options, error));
    for (int32_t d = 0; d < p->devices.count; d++)
        p->infos[d].weight_bytes = model->weights.n_bytes[d];
    return INFER_OK;
}

static infer_status load(infer_model *model, const char *path, infer_model_options *options,
                         infer_error *error) {
    const bool has_weights = !(options->flags & INFER_MODEL_VOCABULARY_ONLY);
    device_set *devices = &model->placement.devices;
    if (has_weights) {
        TRY(infer_devices_open_cpu(devices, options, model->allocator, error));
        options->n_threads = infer_cpu_start_threads(options->n_threads);
    }
    model->info.size = sizeof model->info;
    model->info.kernel_layer = has_weights ? devices->all[0].backend->name : "";
    model->info.placement = "";
    model->info.n_threads = options->n_threads;

    gguf_options file_options = {model->allocator, has_weights && options->flags & INFER_MODEL_NO_MMAP,
                                 options->overrides, options->n_overrides};
    TRY(infer_gguf_open(&model->file, path, &file_options, error));
    infer_status status = read_contents(model, options, error);
    if (status == INFER_OK && has_weights)
        status = load_weights(model, options, error);
    if (status != INFER_OK && status != INFER_ERROR_DEVICE)
        infer_error_prefix(error, "%s", path);
    return status;
}

infer_status infer_model_create(infer_model **out, const char *path, infer_model_options *options,
                                infer_error *error) {
    infer_model *model = infer_alloc(options->allocator, 1, sizeof *model);
    if (!model)
        return FAIL_MEMORY(error, "the model");
    if (options->allocator) {
        model->hook = *options->allocator;
        model->allocator = model->strings.allocator = &model->hook;
    }
    const fenv_t host_mode = enter_default_mode(); /* must not reach constants such as the RoPE frequencies */
    infer_status status = load(model, path, options, error);
    fesetenv(&host_mode);
    if (status == INFER_OK)
        *out = model;
    else
        infer_model_free(model);
    return status;
}

infer_status infer_model_load(infer_model **out, const char *path, const infer_model_options *given,
                              infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    REQUIRE_ARGUMENT(error, path);
    infer_model_options options;
    TRY(infer_model_read_options(&options, given, error));
    return options.cluster ? infer_spread_model(out, path, &options, error)
                           : infer_model_create(out, path, &options, error);
}

void infer_model_free(infer_model *model) {
    if (!model)
        return;
    if (model->cluster)
        infer_spread_free_model(model);
    infer_weights_release(&model->weights, &model->placement.split);
    infer_placement_release(&model->placement);
    infer_graph_free(model->graph);
    infer_token_table_free(model->grammar_tokens);
    infer_tokenizer_free(model->tokenizer);
    infer_gguf_close(model->file);
    infer_arena_release(&model->strings);
    infer_allocator hook = model->hook;
    infer_release(model->allocator ? &hook : NULL, model);
}

const infer_model_info *infer_model_get_info(const infer_model *model) {
    return model ? &model->info : NULL;
}

infer_status infer_model_require_output(const infer_model_info *info, infer_output wanted,
                                        infer_error *error) {
    static const char *const names[] = {"", "logits", "embeddings", "scores"};
    static const char *const remedies[] = {"", "generating needs a decoder, loaded with INFER_OUTPUT_LOGITS",
                                           "load it with INFER_OUTPUT_EMBEDDINGS",
                                           "ranking needs a reranker, loaded with INFER_OUTPUT_SCORES"};
    if (info->output == INFER_OUTPUT_DEFAULT)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the model was loaded with INFER_MODEL_VOCABULARY_ONLY");
    if (info->output == wanted)
        return INFER_OK;
    return FAIL(error, INFER_ERROR_UNSUPPORTED, "the model gives %s, not %s; %s", names[info->output],
                names[wanted], remedies[wanted]);
}

const infer_device_info *infer_model_get_device(const infer_model *model, size_t index) {
    return model && index < (size_t)model->placement.devices.count ? &model->placement.infos[index] : NULL;
}

const char *infer_token_text(size_t *length, const infer_model *model, infer_token token) {
    str text = {model && token >= 0 && token < model->info.n_vocab ? "" : NULL, 0};
    if (text.data && model_has_text_for(model, token))
        text = infer_tokenizer_text(model->tokenizer, token);
    if (length)
        *length = text.length;
    return text.data;
}

infer_status infer_model_default_sampling(infer_sampling *out, const infer_model *model, infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    REQUIRE_ARGUMENT(error, model);
    return infer_options_write(out, &model->sampling, sizeof model->sampling, "infer_sampling", error);
}
