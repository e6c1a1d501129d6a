/* infer serve: reads the flags, listens, loads the model, and then lends its thread to the engine. */
#include "../draft_flags.h"
#include "../output.h"
#include "../sampling_flags.h"
#include "../template_flags.h"
#include "../texts.h"
#include "common/process.h"
#include "driver.h"
#include "network.h"
#include "postbox.h"
#include "workers.h"

enum {
    USUAL_PARALLEL = 32,
    MIN_CACHE_BYTES = 256 * MIB
};

typedef struct serving {
    const char *host, *alias, *pooling;
    int32_t port, max_cache_mib, max_reuse_mib;
    bool embeds, reranks, hides_page, holds_adapters_back;
    sampling_flags sampling;
    template_flags template;
    draft_flags draft;

    server server;
    postbox postbox;
    listener listener;
    infer_model *draft_model;
    infer_engine *engine;
} serving;

#define FIELD(name) offsetof(serving, name)

static const flag server_flags[] = {
    {"--host", "HOST", "the address to listen on (default: 127.0.0.1)", FLAG_TEXT, FIELD(host)},
    {"--port", "N", "0 takes any free one (default: 8080)", FLAG_INT, FIELD(port), 0, 65535},
    {"-a --alias", "NAME", "the model's name in the API (default: its file's)", FLAG_TEXT, FIELD(alias)},
    {"-np --parallel", "N", "most replies that advance together (default: 32)", FLAG_INT,
     FIELD(server.n_parallel), -1, 4096},
    {"--max-queue", "N", "most requests that wait besides; more get 429 (default: 256)", FLAG_INT,
     FIELD(server.max_waiting), 0, 1 << 20},
    {"--max-cache", "MIB", "all caches together (default: 3/4 of the memory beside the weights)", FLAG_INT,
     FIELD(max_cache_mib), 1, INT32_MAX},
    {"-cram --cache-ram", "MIB", "of that, what is kept for later prompts; -1 is all (default: 1024)",
     FLAG_INT, FIELD(max_reuse_mib), -1, INT32_MAX},
    {"-to --timeout", "SECONDS", "close a connection that neither sends nor reads (default: 60)", FLAG_INT,
     FIELD(server.timeout_seconds), 1, 1000000},
    {"--sse-ping-interval", "SECONDS", "send a silent stream a comment; -1 is never (default: 30)", FLAG_INT,
     FIELD(server.ping_seconds), -1, INT32_MAX},
    {"--no-webui --no-ui", NULL, "serve no chat page", FLAG_SWITCH, FIELD(hides_page)},
    {"--embeddings --embedding", NULL, "give embeddings instead of text", FLAG_SWITCH, FIELD(embeds)},
    {"--reranking --rerank", NULL, "give a reranker's scores", FLAG_SWITCH, FIELD(reranks)},
    {"--pooling", "mean|cls|last|none|rank", "how tokens become an embedding (default: the model's)",
     FLAG_CHOICE, FIELD(pooling)},
    {"-n --predict --n-predict", "N", "most tokens in a reply (default: -1, no limit)", FLAG_INT,
     FIELD(server.service.max_tokens), -1, INT32_MAX},
    {"--ignore-eos", NULL, "go on past end-of-generation tokens", FLAG_SWITCH,
     FIELD(server.service.ignores_eos)},
    {"--lora-init-without-apply", NULL, "apply even a lone adapter only if a request asks", FLAG_SWITCH,
     FIELD(holds_adapters_back)},
    {"--reasoning-format", REASONING_FORMATS, "none puts thoughts in the content, and legacy there too",
     FLAG_CHOICE, FIELD(server.service.reasoning_format)},

    /* So that pasted llama-server commands run: these ask for what happens anyway, or change no reply. */
    {"--metrics -cb --cont-batching -kvu --kv-unified --cache-prompt --no-context-shift --webui --ui "
     "--no-slots --swa-full",
     NULL, NULL, FLAG_IGNORED},
    {"--threads-http --cache-reuse -sps --slot-prompt-similarity -ctxcp --ctx-checkpoints --swa-checkpoints",
     "N", NULL, FLAG_IGNORED},
    {NULL},
};

/* ---- Settings ---- */

static infer_status settle_flags(serving *s, model_flags *model, infer_error *error) {
    s->reranks |= flag_is(s->pooling, "rank");
    if (s->reranks && s->pooling && !flag_is(s->pooling, "rank"))
        return FAIL(error, INFER_ERROR_ARGUMENT, "--reranking cannot be combined with --pooling %s",
                    s->pooling);
    s->server.n_parallel = s->server.n_parallel > 0 ? s->server.n_parallel : USUAL_PARALLEL;
    s->server.shows_page = !s->hides_page;
    TRY(draft_flags_settle(&s->draft, model, error));
    return access_read_keys(&s->server.access, error);
}

/* Past it requests wait, where otherwise the system would kill the process. A GPU reports when it is full. */
static uint64_t usual_cache_limit(const infer_model_info *info) {
    const uint64_t n_bytes = infer_process_memory_limit();
    if (info->n_gpu_layers > 0 || n_bytes == UINT64_MAX)
        return 0;
    const uint64_t share = n_bytes > info->weight_bytes ? (n_bytes - info->weight_bytes) / 4 * 3 : 0;
    return share > MIN_CACHE_BYTES ? share : MIN_CACHE_BYTES;
}

static infer_status create_engine(serving *s, const model_flags *model, infer_error *error) {
    const service *service = &s->server.service;
    infer_engine_options options = command_engine_options(model);
    draft_flags_apply(&options, &s->draft, s->draft_model);
    options.max_running = s->server.n_parallel;
    options.max_cache_bytes =
        s->max_cache_mib > 0 ? (uint64_t)s->max_cache_mib * MIB : usual_cache_limit(service->info);
    options.max_reuse_bytes = s->max_reuse_mib < 0    ? UINT64_MAX
                              : s->max_reuse_mib == 0 ? 1
                                                      : (uint64_t)s->max_reuse_mib * MIB;
    return infer_engine_create(&s->engine, service->model, &options, error);
}

static infer_status load(serving *s, model_flags *model, infer_error *error) {
    service *service = &s->server.service;
    TRY(template_flags_apply(&service->chat, &s->template, error));
    TRY(command_locate_model(model, error));
    model->output = s->reranks  ? INFER_OUTPUT_SCORES
                    : s->embeds ? INFER_OUTPUT_EMBEDDINGS
                                : INFER_OUTPUT_DEFAULT;
    TRY(draft_flags_load_model(&s->draft_model, &s->draft, model, error));
    TRY(command_load_model(&service->model, model, 0, error));
    service->info = infer_model_get_info(service->model);
    service->name = s->alias ? s->alias : model->repository ? model->repository : base_name(model->path);
    service->adapters = (adapter_list){model->adapters.items, model->adapters.paths, model->adapters.count,
                                       s->holds_adapters_back};
    TRY(adapters_name(&service->adapters, service->name, error));
    service->start_time = time(NULL);
    service->pooling = s->pooling ? named_pooling(s->pooling) : service->info->pooling;
    service->has_seed = s->sampling.seed >= 0;
    TRY(sampling_flags_apply(&service->sampling, &s->sampling, service->model, error));
    TRY(create_engine(s, model, error));

    service->longest_prompt = model->cache.is_endless ? INT32_MAX : service->info->context_length;
    service->text_flags = model->cache.is_endless ? 0 : INFER_TEXT_MUST_FIT;
    const int32_t step_tokens = infer_engine_get_stats(s->engine)->max_step_tokens;
    if (service->info->is_bidirectional && step_tokens < service->longest_prompt)
        service->longest_prompt = step_tokens;
    return INFER_OK;
}

/* ---- Running ---- */

/* A faulty template would otherwise show only to clients. It is no error, since one may insist on more. */
static void try_template(const service *service) {
    infer_chat chat = service->chat;
    chat.messages = &(infer_message){"user", "Hi", 2};
    chat.n_messages = 1;
    infer_prompt *prompt;
    infer_error fault;
    if (infer_prompt_from_chat(&prompt, service->model, &chat, &fault) == INFER_ERROR_TEMPLATE)
        output_note("chats may fail: %s", fault.message);
    infer_prompt_free(prompt);
}

static void announce(const serving *s) {
    if (s->server.service.info->output == INFER_OUTPUT_LOGITS)
        try_template(&s->server.service);
    const access_rules *access = &s->server.access;
    if (!access->is_loopback && access->n_digests == 0)
        output_note("anyone who can reach this address may use the model; --api-key prevents that");
    const adapter_list *adapters = &s->server.service.adapters;
    if (adapters->count > 1 && !adapters->is_opt_in) /* llama-server would apply them all */
        output_note("none of the %zu adapters applies unless a request names it as its model, or in \"lora\"",
                    adapters->count);
    output_note("serving %s, listening on %s", s->server.service.name, s->listener.url);
}

static infer_status load_and_drive(serving *s, model_flags *model, infer_error *error) {
    TRY(load(s, model, error));
    network_drain_on_signals(); /* until now there was nothing to finish */
    s->server.is_ready = true;
    announce(s);
    return driver_run(&s->server, s->engine, network_drain, error);
}

/* Listening comes first, so that a busy port is reported at once and /health can tell of the loading. */
static infer_status listen_and_serve(serving *s, model_flags *model, infer_error *error) {
    TRY(listener_open(&s->listener, s->host, s->port, error));
    s->server.access.is_loopback = s->listener.is_loopback;
    network network;
    TRY(network_start(&network, &s->server, s->listener.socket, error));
    const infer_status status = load_and_drive(s, model, error);
    network_stop(&network);
    return status;
}

static infer_status serve(void *state, model_flags *model, infer_error *error) {
    serving *s = state;
    TRY(settle_flags(s, model, error));
    TRY(postbox_open(&s->postbox, error));
    workers workers = {0};
    infer_status status = workers_start(&workers, &s->server, error);
    if (status == INFER_OK)
        status = listen_and_serve(s, model, error);
    workers_stop(&workers, &s->server);
    postbox_close(&s->postbox);
    return status;
}

int serve_main(int argc, char **argv) {
    serving s = {
        .host = "127.0.0.1",
        .port = 8080,
        .max_reuse_mib = 1024,
        .sampling = sampling_flags_unset(),
        .template = template_flags_unset(),
        .draft.max_tokens = -1,
        .server = {.max_waiting = 256,
                   .timeout_seconds = 60,
                   .ping_seconds = 30,
                   .service.max_tokens = -1,
                   .for_workers = EMPTY_QUEUE,
                   .for_engine = EMPTY_QUEUE,
                   .postbox = &s.postbox,
                   .metrics.lock = PTHREAD_MUTEX_INITIALIZER},
    };
    const command serve_command = {
        .name = "infer serve",
        .synopsis = "(-m FILE | -hf REPO) [--port N] [flags]",
        .about = "Serves OpenAI's API under /v1, and a chat page at /.",
        .groups = {{"Server", server_flags, &s},
                   {"Access", access_flag_table, &s.server.access},
                   {"Sampling (for requests that do not say)", sampling_flag_table, &s.sampling},
                   {"Chat template", template_flag_table, &s.template},
                   {"Speculative decoding (replies stay the same)", draft_flag_table, &s.draft}},
        .run = serve,
    };
    const int exit_status = command_main(&serve_command, argc, argv);
    infer_engine_free(s.engine);
    infer_model_free(s.server.service.model);
    infer_model_free(s.draft_model);
    adapters_release(&s.server.service.adapters);
    access_release(&s.server.access);
    template_flags_release(&s.template);
    return exit_status;
}
