#include "command.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/memory.h"
#include "common/process.h"
#include "common/progress.h"
#include "output.h"

#define FIELD(name) offsetof(model_flags, name)

static const flag source_flags[] = {
    {"-m --model", "FILE", "a GGUF file, or the first part of a split one", FLAG_TEXT, FIELD(path)},
    {"-hf -hfr --hf-repo", "REPO[:QUANT]", "a model from Hugging Face, downloaded once", FLAG_TEXT,
     FIELD(repository)},
    {"-hff --hf-file", "FILE", "the exact file in that repository", FLAG_TEXT, FIELD(hub.file)},
    {"-hft --hf-token", "TOKEN", "access token (default: $HF_TOKEN)", FLAG_TEXT, FIELD(hub.token)},
    {"--offline", NULL, "use only what is already downloaded", FLAG_SWITCH, FIELD(hub.offline)},
    {"--override-kv", "KEY=TYPE:VALUE", "replace metadata; TYPE is int, float, bool or str", FLAG_LIST,
     FIELD(overrides)},
    {NULL},
};

static const flag compute_flags[] = {
    {"-c --ctx-size", "N", "most tokens in the context", FLAG_INT, FIELD(context_length), 0, INT32_MAX},
    {"-t --threads", "N", "threads (default: chosen from the machine)", FLAG_INT, FIELD(n_threads), -1, 1024},
    {"-b --batch-size -ub --ubatch-size", "N", "most tokens in one step (default: 512)", FLAG_INT,
     FIELD(max_step_tokens), 1, INT32_MAX},
    {"--isa", "NAME", "highest CPU kernel layer, such as generic or avx2", FLAG_TEXT, FIELD(isa)},
    {"--act", "16|8|4", "activation bits in quantized products (default: by type and device)", FLAG_CHOICE,
     FIELD(activation_bits)},
    {"--mlp-sparsity", "P", "the share of MLP neurons that generating skips, from 0 to 1 (lossy)", FLAG_FLOAT,
     FIELD(mlp_sparsity), 0, 1},
    {"-nr --no-repack", NULL, "run from the file's layout: same results, slower, no copy", FLAG_SWITCH,
     FIELD(no_repack)},
    {"--no-mmap", NULL, "read the file instead of mapping it", FLAG_SWITCH, FIELD(no_mmap)},
    {"--mlock", NULL, "keep the weights out of swap", FLAG_SWITCH, FIELD(mlock)},
    {"-v --verbose --log-verbose", NULL, "print the library's log", FLAG_SWITCH, FIELD(verbose)},

    /* So that pasted llama.cpp commands run: these ask for what happens anyway, or cannot change a result. */
    {"-fa --flash-attn", "[on|off|auto|1|0]", NULL, FLAG_IGNORED},
    {"--jinja --no-warmup --no-mmproj --log-disable", NULL, NULL, FLAG_IGNORED},
    {"-tb --threads-batch", "N", NULL, FLAG_IGNORED},
    {"-co --color", "[on|off|auto]", NULL, FLAG_IGNORED},
    {NULL},
};

static const flag placement_flags[] = {
    {"-ngl --gpu-layers --n-gpu-layers", "N|all|auto",
     "layers on the GPUs, the output among them (default: all that fit)", FLAG_TEXT, FIELD(gpu_layers)},
    {"-dev --device", "CUDA0,...|none", "the GPUs to use (default: all)", FLAG_TEXT, FIELD(devices)},
    {"-cmoe --cpu-moe", NULL, "keep the experts on the CPU", FLAG_SWITCH, FIELD(cpu_experts)},
    {"-ncmoe --n-cpu-moe", "N", "likewise, in the first N layers", FLAG_INT, FIELD(n_cpu_expert_layers), 0,
     INT32_MAX},
    {NULL},
};

static const flag_advice llama_cpp_advice[] = {
    {"--chat-template", "no template is built in: the model's own runs, or that of --chat-template-file"},
    {"--keep", "--context-shift keeps the first 4 tokens, and --kv-policy chooses the rest"},
    {"-sm --split-mode -ts --tensor-split -mg --main-gpu",
     "whole layers go to the GPUs that --device names, by their free memory"},
    {"-ot --override-tensor", "--cpu-moe and --n-cpu-moe keep experts on the CPU"},
    {"--numa", "threads and weights are spread over the NUMA nodes by default, and numactl narrows those"},
    {NULL},
};

/* ---- Loading and running ---- */

typedef struct load_display {
    progress_bar bar;
    bool verbose;
} load_display;

static int show_progress(void *user, float fraction) {
    return infer_progress_callback(&((load_display *)user)->bar, fraction);
}

static void show_log(void *user, infer_log_level level, const char *message) {
    load_display *display = user;
    if (level == INFER_LOG_INFO && !display->verbose)
        return;
    infer_progress_end(&display->bar);
    output_note("%s", message);
}

infer_model_options command_model_options(const model_flags *flags, const infer_engine_options *engine) {
    static load_display display; /* a model may log for as long as it lives */
    display = (load_display){.bar.label = "loading", .verbose = flags->verbose};
    return (infer_model_options){
        .size = sizeof(infer_model_options),
        .log = show_log,
        .progress = show_progress,
        .user = &display,
        .isa = flags->isa,
        .overrides = flags->overrides.items,
        .n_overrides = flags->overrides.n_items,
        .flags = (flags->no_repack ? INFER_MODEL_NO_REPACK : 0) | (flags->no_mmap ? INFER_MODEL_NO_MMAP : 0) |
                 (flags->mlock ? INFER_MODEL_MLOCK : 0),
        .context_length = flags->context_length,
        .n_threads = flags->n_threads,
        .mlp_sparsity = flags->mlp_sparsity,
        .n_gpu_layers = flags->n_gpu_layers,
        .n_cpu_expert_layers = flags->cpu_experts ? INFER_ALL_LAYERS : flags->n_cpu_expert_layers,
        .devices = flags->devices,
        .engine_options = engine,
        .output = flags->output,
    };
}

infer_engine_options command_engine_options(const model_flags *flags) {
    infer_engine_options options = {
        .size = sizeof(infer_engine_options),
        .max_step_tokens = flags->max_step_tokens,
        .activation_bits = flags->activation_bits ? (int32_t)strtol(flags->activation_bits, NULL, 10) : 0,
        .max_reuse_bytes = 1, /* a command only ever goes on from its last request */
    };
    cache_flags_apply(&options, &flags->cache);
    return options;
}

infer_status command_locate_model(model_flags *flags, infer_error *error) {
    struct stat status;
    if (flags->path && stat(flags->path, &status) == 0 && S_ISDIR(status.st_mode))
        return FAIL(error, INFER_ERROR_IO,
                    "%s: is a directory; name a .gguf file, or convert a checkpoint with `quantize FOLDER "
                    "OUT.gguf TYPE`",
                    flags->path);
    if (flags->path)
        return INFER_OK;
    TRY(infer_resolve_gguf(&flags->downloaded_path, flags->repository, &flags->hub, error));
    flags->path = flags->downloaded_path;
    return INFER_OK;
}

infer_status command_load_model(infer_model **out, model_flags *flags, uint32_t load_flags,
                                infer_error *error) {
    TRY(command_locate_model(flags, error));
    const infer_engine_options engine = command_engine_options(flags);
    infer_model_options options = command_model_options(flags, &engine);
    options.flags |= load_flags;
    options.cluster = flags->mpi.cluster;

    infer_status status = infer_model_load(out, flags->path, &options, error);
    infer_progress_end(&((load_display *)options.user)->bar);
    TRY(status);
    const infer_model_info *info = infer_model_get_info(*out);
    flags->lacks_gpu =
        flags->n_gpu_layers > 0 && !flags->devices && info->n_layers > 0 && info->n_gpu_layers == 0;
    const int32_t n_threads = info->n_threads;
    if (n_threads < flags->n_threads) {
        output_note("-t %d is more than this process can run at once; using -t %d", flags->n_threads,
                    n_threads);
        flags->n_threads = n_threads;
    }
    if (load_flags & INFER_MODEL_VOCABULARY_ONLY)
        return INFER_OK;
    return adapter_flags_load(&flags->adapters, *out, flags->path, &flags->overrides, error);
}

infer_status command_create_engine(infer_engine **out, const infer_model *model, const model_flags *flags,
                                   infer_error *error) {
    infer_engine_options options = command_engine_options(flags);
    return infer_engine_create(out, model, &options, error);
}

infer_status command_event_status(const infer_event *event, infer_error *error) {
    if (event->finish_reason != INFER_FINISH_ERROR)
        return INFER_OK;
    *error = *event->error;
    return error->status;
}

infer_status command_next_event(const infer_event **event, infer_engine *engine, infer_error *error) {
    while (!(*event = infer_engine_next_event(engine)))
        TRY(infer_engine_step(engine, error));
    return command_event_status(*event, error);
}

infer_status command_finish_request(infer_engine *engine, infer_error *error) {
    const infer_event *event;
    do
        TRY(command_next_event(&event, engine, error));
    while (event->kind != INFER_EVENT_FINISHED);
    return INFER_OK;
}

infer_status command_submit(infer_engine *engine, const adapter_flags *adapters, infer_request request,
                            infer_error *error) {
    request.adapters = adapters->items;
    request.n_adapters = adapters->count;
    return infer_engine_submit(NULL, engine, &request, error);
}

infer_status command_read_context(uint64_t *most_bytes, infer_engine *engine, const adapter_flags *adapters,
                                  const infer_token *tokens, int32_t n_tokens, infer_error *error) {
    const infer_request request = {.size = sizeof request,
                                   .tokens = tokens,
                                   .n_tokens = (size_t)n_tokens,
                                   .flags = INFER_REQUEST_PROMPT_ONLY | INFER_REQUEST_NO_REUSE,
                                   .n_context_tokens = n_tokens};
    TRY(command_submit(engine, adapters, request, error));
    TRY(command_finish_request(engine, error));
    const uint64_t held = infer_engine_get_stats(engine)->cache_bytes;
    *most_bytes = held > *most_bytes ? held : *most_bytes;
    return INFER_OK;
}

/* ---- From the command line to the exit status ---- */

/* llama.cpp also takes several overrides in one argument, between commas. A string value may hold commas
 * too, so only one that is followed by "KEY=TYPE:" separates. */
static infer_status split_overrides(flag_list *list, infer_error *error) {
    for (size_t i = 0; i < list->n_items; i++)
        for (char *comma = strchr(list->items[i], ','); comma; comma = strchr(comma + 1, ',')) {
            int n_matched = 0;
            sscanf(comma + 1, "%*[^=, ]=%*[a-z]:%n", &n_matched);
            if (n_matched == 0)
                continue;
            if (!infer_reserve(NULL, &list->items, &list->capacity, list->n_items + 1, sizeof *list->items))
                return FAIL_MEMORY(error, "the overrides");
            memmove(&list->items[i + 2], &list->items[i + 1],
                    (list->n_items++ - i - 1) * sizeof *list->items);
            *comma = '\0';
            list->items[i + 1] = comma + 1;
            break;
        }
    return INFER_OK;
}

/* As in llama.cpp, -1 is auto and what is lower is all. */
static infer_status read_gpu_layers(model_flags *model, const char *flag_name, infer_error *error) {
    const char *text = model->gpu_layers;
    int64_t count = -1;
    if (text && strcmp(text, "all") == 0)
        count = INFER_ALL_LAYERS;
    else if (text && strcmp(text, "auto") != 0 && !infer_parse_int(&count, text, INT32_MIN, INT32_MAX))
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s needs a whole number, all or auto, not \"%s\"",
                    flag_name, text);
    model->n_gpu_layers = count == -1 ? 0 : count < 0 ? INFER_ALL_LAYERS : (int32_t)count;
    if (count == 0)
        model->devices = "none";
    return INFER_OK;
}

infer_status command_settle_placement(model_flags *model, const char *device_flag, const char *layers_flag,
                                      infer_error *error) {
    const infer_model_options options = {sizeof options, .devices = model->devices};
    if (infer_model_check_options(&options, error) == INFER_OK)
        return read_gpu_layers(model, layers_flag, error);
    infer_error_prefix(error, "%s", device_flag);
    return INFER_ERROR_ARGUMENT;
}

static infer_status settle_model_flags(model_flags *model, const flag_list *positionals, infer_error *error) {
    size_t n_named = positionals->n_items + (model->path != NULL) + (model->repository != NULL);
    if (n_named != 1)
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s: give -m FILE or -hf REPO",
                    n_named ? "more than one model" : "no model");
    if (model->hub.file && !model->repository)
        return FAIL(error, INFER_ERROR_ARGUMENT, "-hff needs -hf to name the repository");
    if (positionals->n_items > 0)
        model->path = positionals->items[0];
    if (model->n_threads < 0)
        model->n_threads = 0;
    model->hub.n_threads = model->n_threads;
    TRY(command_settle_placement(model, "--device", "-ngl", error));
    TRY(mpi_flags_check(&model->mpi, error));
    TRY(adapter_flags_settle(&model->adapters, error));
    TRY(cache_flags_settle(&model->cache, error));
    return split_overrides(&model->overrides, error);
}

/* Any download comes first, since a rank that has joined must answer in time. Only rank 0 runs the command.
 */
static infer_status join_ranks(bool *has_followed, model_flags *model, infer_error *error) {
    TRY(command_locate_model(model, error));
    TRY(mpi_flags_join(&model->mpi, error));
    *has_followed = infer_cluster_get_info(model->mpi.cluster)->rank > 0;
    if (!*has_followed)
        return INFER_OK;
    infer_model_options options = command_model_options(model, NULL);
    options.progress = NULL;
    return infer_cluster_follow(model->mpi.cluster, model->path, &options, error);
}

static infer_status run_command(const command *command, model_flags *model, const flag_list *positionals,
                                infer_error *error) {
    TRY(settle_model_flags(model, positionals, error));
    bool has_followed = false;
    if (model->mpi.is_on)
        TRY(join_ranks(&has_followed, model, error));
    if (has_followed)
        return INFER_OK;
    TRY(command->run(command->groups[0].values, model, error));
    TRY(infer_flush_stdout(error));
    if (model->lacks_gpu)
        output_note("-ngl had no effect: this ran on the CPU, for lack of a GPU; -v says more");
    return INFER_OK;
}

int command_main(const command *command, int argc, char **argv) {
    model_flags model = {.output = INFER_OUTPUT_LOGITS};
    flag_group groups[COUNT(command->groups) + 6];
    size_t n_groups = 0;
    for (; n_groups < COUNT(command->groups) && command->groups[n_groups].flags; n_groups++)
        groups[n_groups] = command->groups[n_groups];
    groups[n_groups++] = (flag_group){"Model", source_flags, &model};
    groups[n_groups++] = (flag_group){"Model", adapter_flag_table, &model.adapters};
    groups[n_groups++] = (flag_group){"Compute", compute_flags, &model};
    groups[n_groups++] = (flag_group){"Cache (lossy)", cache_flag_table, &model.cache};
    groups[n_groups++] = (flag_group){"Placement", placement_flags, &model};
    groups[n_groups++] = (flag_group){"Placement", mpi_flag_table, &model.mpi};

    flag_command line = {.name = command->name,
                         .synopsis = command->synopsis,
                         .about = command->about,
                         .groups = groups,
                         .n_groups = n_groups,
                         .max_positionals = command->takes_model_argument,
                         .advice = llama_cpp_advice};
    int exit_status = infer_flags_parse(&line, argc, argv);
    if (exit_status == FLAGS_PARSED) {
        infer_error error;
        switch (run_command(command, &model, &line.positionals, &error)) {
        case INFER_OK:
        case INFER_ERROR_CANCELLED: exit_status = EXIT_SUCCESS; break;
        case INFER_ERROR_ARGUMENT: exit_status = infer_usage_error(&line, "%s", error.message); break;
        default: output_note("%s", error.message); exit_status = EXIT_FAILURE;
        }
    }
    adapter_flags_release(&model.adapters);
    free(model.downloaded_path);
    infer_flags_release(&line);
    return exit_status;
}
