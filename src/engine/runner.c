#include "engine/runner.h"

#include "cluster/cluster.h"
#include "engine/key_bases.h"
#include "engine/options.h"
#include "integers.h"

enum {
    DEFAULT_STEP_TOKENS = 512,
    DEFAULT_RUNNING = 32,
    DEFAULT_REUSE_BYTES = 1 << 30,
    MAX_STEP_TOKENS = 1 << 16,
    LOGITS_BYTES = 32 << 20 /* limits the prompt positions that one step scores */
};

static int32_t at_most(int64_t value, int64_t limit) {
    return (int32_t)(value < limit ? value : limit);
}

static infer_status check_suits_model(const infer_engine_options *o, const infer_model_info *info,
                                      infer_error *error) {
    if (info->output != INFER_OUTPUT_LOGITS && (o->draft_model || o->flags & INFER_ENGINE_DRAFT_NGRAMS))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "drafts are for generating, and the model gives no logits");
    const bool is_lossy = o->key_type != INFER_CACHE_F16 || o->value_type != INFER_CACHE_F16 ||
                          o->budget_tokens > 0 || o->budget_share > 0 || o->attention_sparsity > 0 ||
                          o->flags & INFER_ENGINE_ENDLESS;
    if (info->is_bidirectional && is_lossy)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "a bidirectional model keeps no cache between steps, so the cache's options (-ctk, -ctv, "
                    "--kv-budget, --attn-sparsity, --context-shift) do not apply");
    return INFER_OK;
}

static scheduler_limits choose_limits(const infer_engine_options *o, const infer_model_info *info) {
    const bool is_mutual = info->is_bidirectional;
    const int32_t usual =
        is_mutual ? max_i32(info->context_length, DEFAULT_STEP_TOKENS) : DEFAULT_STEP_TOKENS;
    int32_t n_tokens = at_most(o->max_step_tokens ? o->max_step_tokens : usual, MAX_STEP_TOKENS);
    const int32_t n_running = at_most(o->max_running ? o->max_running : DEFAULT_RUNNING, n_tokens);
    n_tokens = at_most(n_tokens, (int64_t)n_running * info->context_length);
    const int32_t n_outputs = n_running + LOGITS_BYTES / (int32_t)sizeof(float) / info->output_width;
    return (scheduler_limits){n_tokens,
                              is_mutual ? n_tokens : at_most(n_outputs, n_tokens),
                              n_running,
                              o->max_cache_bytes ? o->max_cache_bytes : UINT64_MAX,
                              o->max_reuse_bytes ? o->max_reuse_bytes : DEFAULT_REUSE_BYTES,
                              is_mutual};
}

infer_status infer_engine_read_options(infer_engine_options *out, const infer_engine_options *given,
                                       infer_error *error) {
    TRY(infer_options_read(out, sizeof *out, given, "infer_engine_options", error));
    TRY(infer_options_check_range("the number of threads", out->n_threads, 0, MAX_THREADS, error));
    TRY(infer_options_check_range("max_step_tokens", out->max_step_tokens, 0, INT32_MAX, error));
    TRY(infer_options_check_range("max_running", out->max_running, 0, INT32_MAX, error));
    if (out->activation_bits != 0 && out->activation_bits != 4 && out->activation_bits != 8 &&
        out->activation_bits != 16)
        return FAIL(error, INFER_ERROR_ARGUMENT, "activations can have 4, 8 or 16 bits, not %d",
                    out->activation_bits);
    TRY(infer_caches_check_options(out, error));
    TRY(infer_options_check_range("max_draft_tokens", out->max_draft_tokens, 0, INT32_MAX, error));
    if (!(out->draft_token_cost >= 0 && out->draft_token_cost <= 1))
        return FAIL(error, INFER_ERROR_ARGUMENT, "draft_token_cost is a share from 0 to 1, not %g",
                    (double)out->draft_token_cost);
    return INFER_OK;
}

infer_status infer_engine_limits(engine_limits *out, const infer_model_info *info,
                                 const infer_engine_options *given, infer_error *error) {
    infer_engine_options o;
    TRY(infer_engine_read_options(&o, given, error));
    TRY(check_suits_model(&o, info, error));
    out->options = o;
    out->scheduler = choose_limits(&o, info);
    out->run = (run_options){out->scheduler.max_step_tokens, out->scheduler.max_outputs,
                             o.n_threads ? o.n_threads : info->n_threads, o.activation_bits};
    return INFER_OK;
}

/* If memory is short, this lowers the limits: smaller steps are slower, but on the CPU give the same bits. */
static infer_status create_executor(runner *r, engine_limits *limits, infer_error *error) {
    scheduler_limits *s = &limits->scheduler;
    for (;;) {
        infer_status status = infer_executor_create(&r->executor, &r->model->placement.split, r->setup.caches,
                                                    &limits->run, error);
        if (status != INFER_ERROR_MEMORY || s->max_step_tokens / 2 < s->max_running)
            return status;
        limits->run.max_rows = s->max_step_tokens /= 2;
        limits->run.max_selected = s->max_outputs = at_most(s->max_outputs, s->max_step_tokens);
    }
}

static token_class classify(const infer_model *model, infer_token token) {
    if (!model_has_text_for(model, token))
        return TOKEN_WORD;
    if (infer_tokenizer_is_silent(model->tokenizer, token))
        return TOKEN_SPECIAL;
    const str text = infer_tokenizer_text(model->tokenizer, token);
    for (size_t i = 0; i < text.length; i++)
        if (text.data[i] == '\0' || !strchr(".,?!;: \t\n", text.data[i]))
            return TOKEN_WORD;
    return TOKEN_SEPARATOR;
}

static infer_status set_up_caches(runner *r, const engine_limits *limits, infer_error *error) {
    const infer_model *model = r->model;
    cache_setup *setup = &r->setup;
    setup->memory.allocator = model->allocator;
    TRY(infer_caches_set_up(setup, model->graph, model->info.context_length, &limits->options, error));
    TRY(infer_key_bases_create(setup, model, limits->run, error));
    kv_eviction *eviction = &setup->losses.eviction;
    r->store = (kv_store){
        {model->allocator}, setup->caches, model->placement.split.cache_devices, model->graph->n_layers,
        setup->keys,        eviction->cap, model->placement.split.list_devices};
    if (!eviction->policy)
        return INFER_OK;
    uint8_t *classes = infer_arena_alloc(&setup->memory, (size_t)model->info.n_vocab, 1);
    for (infer_token token = 0; classes && token < model->info.n_vocab; token++)
        classes[token] = (uint8_t)classify(model, token);
    eviction->token_classes = classes;
    eviction->n_threads = limits->run.n_threads;
    return classes ? INFER_OK : FAIL_MEMORY(error, "the engine");
}

infer_status infer_runner_init(runner *r, const infer_model *model, engine_limits *limits,
                               infer_error *error) {
    r->model = model;
    TRY(set_up_caches(r, limits, error));
    TRY(create_executor(r, limits, error));
    if (!infer_scheduler_init(&r->scheduler, &r->store, &r->setup.losses, &limits->scheduler))
        return FAIL_MEMORY(error, "the engine");
    return infer_sampler_create(&r->sampler, model->info.n_vocab, model->allocator, error);
}

void infer_runner_release(runner *r) {
    if (!r->model)
        return;
    infer_scheduler_release(&r->scheduler);
    infer_pool_release(&r->store.pool);
    infer_executor_free(r->executor);
    infer_key_bases_release(&r->setup, r->model);
    infer_arena_release(&r->setup.memory);
    infer_sampler_free(r->sampler);
    *r = (runner){0};
}

infer_status infer_runner_status(const runner *r, infer_error *fault) {
    infer_cluster *cluster = r->model->cluster;
    if (cluster) { /* a rank that is lost has no memory to give, and would pass for full */
        cluster_lock(cluster);
        TRY(infer_cluster_unlock(cluster, fault));
    }
    return device_status(r->store.pool.failed_device, r->store.pool.fault, fault);
}
