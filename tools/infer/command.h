/* What all commands share: the model and compute flags, loading, and the way from errors to exit statuses. */
#ifndef INFER_TOOL_COMMAND_H
#define INFER_TOOL_COMMAND_H

#include "adapter_flags.h"
#include "base/str.h"
#include "cache_flags.h"
#include "common/resolve.h"
#include "mpi_flags.h"

typedef struct model_flags {
    const char *path, *repository;
    char *downloaded_path;
    hub_options hub;
    flag_list overrides;
    const char *isa, *activation_bits, *devices;
    const char *gpu_layers; /* as typed */
    cache_flags cache;
    adapter_flags adapters;
    mpi_flags mpi;
    int32_t context_length, n_threads, max_step_tokens;
    int32_t n_gpu_layers, n_cpu_expert_layers; /* as in infer_model_options */
    float mlp_sparsity;
    infer_output output; /* logits, unless the command sets another */
    bool cpu_experts, no_repack, no_mmap, mlock, verbose;
    bool lacks_gpu; /* set by loading, if -ngl asked for one */
} model_flags;

typedef struct command {
    const char *name, *synopsis, *about; /* as in flag_command */
    flag_group groups[6];                /* its own, which the shared ones follow */
    bool takes_model_argument;           /* the model may be named without -m */
    /* `state` is the first group's values. It holds the command's flags and whatever the command acquires,
     * for its main to release. INFER_ERROR_ARGUMENT means wrong usage, and INFER_ERROR_CANCELLED a quiet
     * end. */
    infer_status (*run)(void *state, model_flags *model, infer_error *error);
} command;

/* Parses argv[1] onward, runs the command and prints any error. Returns the exit status. */
int command_main(const command *command, int argc, char **argv);

/* Checks the devices, and sets n_gpu_layers from what was typed. The flags' names are for messages. */
infer_status command_settle_placement(model_flags *model, const char *device_flag, const char *layers_flag,
                                      infer_error *error);

/* Sets flags->path, after downloading what -hf names. Check the other flags first. */
infer_status command_locate_model(model_flags *flags, infer_error *error);

/* Locates and loads, with any adapters. `load_flags` are INFER_MODEL_* beyond those that the command line
 * asks for. */
infer_status command_load_model(infer_model **out, model_flags *flags, uint32_t load_flags,
                                infer_error *error);
infer_status command_create_engine(infer_engine **out, const infer_model *model, const model_flags *flags,
                                   infer_error *error);

/* The options that the flags stand for, with the log on stderr. The overrides and the engine's options are
 * borrowed. */
infer_model_options command_model_options(const model_flags *flags, const infer_engine_options *engine);
infer_engine_options command_engine_options(const model_flags *flags);

/* The error of a request that failed, or else INFER_OK. */
infer_status command_event_status(const infer_event *event, infer_error *error);

/* Steps the engine until it has an event, which needs a request in flight. Returns the event's status. */
infer_status command_next_event(const infer_event **event, infer_engine *engine, infer_error *error);

/* Runs the engine's only request to its end. */
infer_status command_finish_request(infer_engine *engine, infer_error *error);

/* Submits a request under all of the adapters. */
infer_status command_submit(infer_engine *engine, const adapter_flags *adapters, infer_request request,
                            infer_error *error);

/* Reads a context anew, for the next requests to extend. Raises `*most_bytes` to the size of its cache, as
 * any eviction left it. */
infer_status command_read_context(uint64_t *most_bytes, infer_engine *engine, const adapter_flags *adapters,
                                  const infer_token *tokens, int32_t n_tokens, infer_error *error);

/* The commands. argv[0] is the command's name. */
int generate_main(int argc, char **argv, const char *about);
int bench_main(int argc, char **argv);
int embed_main(int argc, char **argv);
int inspect_main(int argc, char **argv);
int logits_main(int argc, char **argv);
int needle_main(int argc, char **argv);
int perplexity_main(int argc, char **argv);
int rerank_main(int argc, char **argv);
int serve_main(int argc, char **argv);
int template_main(int argc, char **argv);
int tokenize_main(int argc, char **argv);

#endif
