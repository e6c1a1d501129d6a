/* The engine: plan a step, run it, and hand each request its logits. */
#include "engine/engine.h"

#include <fenv.h>

#include "cpu/cpu.h"
#include "engine/key_bases.h"
#include "engine/options.h"
#include "engine/origin.h"
#include "engine/profile.h"
#include "engine/request.h"
#include "graph/compiled.h"
#include "graph/executor.h"
#include "kv/cache_file.h"

enum {
    DEFAULT_STEP_TOKENS = 512,
    DEFAULT_RUNNING = 32,
    DEFAULT_REUSE_BYTES = 1 << 30,
    MAX_STEP_TOKENS = 1 << 16,
    LOGITS_BYTES = 32 << 20 /* limits the prompt positions that one step scores */
};

struct infer_engine {
    const infer_model *model;
    cache_setup setup;
    cache_origin origin; /* its model is 0 until that is needed */
    kv_store store;
    scheduler scheduler;
    executor *executor;
    sampler *sampler;
    infer_engine_stats stats;
    infer_request_id last_id;
    profile *profile; /* NULL until one is started */
    bool is_profiling;
    top_logit *highest; /* [max_outputs][max_top] */
    int32_t max_top;
    infer_error fault; /* of a device, after which nothing runs */

    /* The last step's events, and the requests that it finished, into which they point. */
    infer_event *events;
    int32_t n_events, next_event;
    infer_logprob (*top)[INFER_MAX_TOP_LOGPROBS]; /* by row of logits */
    job *finished;
};

/* The host's floating-point mode must sway neither the sampler nor what is done to caches. Returns it. */
static fenv_t enter_default_mode(void) {
    fenv_t host_mode;
    fegetenv(&host_mode);
    fesetenv(FE_DFL_ENV);
    return host_mode;
}

static int32_t at_most(int64_t value, int64_t limit) {
    return (int32_t)(value < limit ? value : limit);
}

infer_status infer_engine_limits(engine_limits *out, const infer_model_info *info,
                                 const infer_engine_options *given, infer_error *error) {
    infer_engine_options o;
    TRY(infer_options_read(&o, sizeof o, given, "infer_engine_options", error));
    TRY(infer_options_check_range("the number of threads", o.n_threads, 0, MAX_THREADS, error));
    TRY(infer_options_check_range("max_step_tokens", o.max_step_tokens, 0, INT32_MAX, error));
    TRY(infer_options_check_range("max_running", o.max_running, 0, INT32_MAX, error));
    if (o.activation_bits != 0 && o.activation_bits != 4 && o.activation_bits != 8 && o.activation_bits != 16)
        return FAIL(error, INFER_ERROR_ARGUMENT, "activations can have 4, 8 or 16 bits, not %d",
                    o.activation_bits);
    TRY(infer_caches_check_options(&o, error));
    out->options = o;

    int32_t n_tokens = at_most(o.max_step_tokens ? o.max_step_tokens : DEFAULT_STEP_TOKENS, MAX_STEP_TOKENS);
    int32_t n_running = at_most(o.max_running ? o.max_running : DEFAULT_RUNNING, n_tokens);
    n_tokens = at_most(n_tokens, (int64_t)n_running * info->context_length);
    int32_t n_outputs = at_most(n_running + LOGITS_BYTES / (int32_t)sizeof(float) / info->n_vocab, n_tokens);
    out->scheduler =
        (scheduler_limits){n_tokens, n_outputs, n_running, o.max_cache_bytes ? o.max_cache_bytes : UINT64_MAX,
                           o.max_reuse_bytes ? o.max_reuse_bytes : DEFAULT_REUSE_BYTES};
    out->run =
        (run_options){n_tokens, n_outputs, o.n_threads ? o.n_threads : info->n_threads, o.activation_bits};
    return INFER_OK;
}

/* If memory is short, this lowers the limits: smaller steps are slower, but on the CPU give the same bits. */
static infer_status create_executor(infer_engine *e, engine_limits *limits, infer_error *error) {
    scheduler_limits *s = &limits->scheduler;
    for (;;) {
        infer_status status = infer_executor_create(&e->executor, &e->model->placement.split, e->setup.caches,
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

static infer_status set_up_caches(infer_engine *e, const engine_limits *limits, infer_error *error) {
    const infer_model *model = e->model;
    cache_setup *setup = &e->setup;
    setup->memory.allocator = model->allocator;
    TRY(infer_caches_set_up(setup, model->graph, model->info.context_length, &limits->options, error));
    TRY(infer_key_bases_create(setup, model, limits->run, error));
    kv_eviction *eviction = &setup->losses.eviction;
    e->store = (kv_store){{model->allocator},     setup->caches, model->placement.split.cache_devices,
                          model->graph->n_layers, setup->keys,   eviction->cap};
    e->origin = (cache_origin){model->hash, infer_hash_settings(model, setup, limits->run.activation_bits)};
    if (!eviction->policy)
        return INFER_OK;
    uint8_t *classes = infer_arena_alloc(&setup->memory, (size_t)model->info.n_vocab, 1);
    for (infer_token token = 0; classes && token < model->info.n_vocab; token++)
        classes[token] = (uint8_t)classify(model, token);
    eviction->token_classes = classes;
    eviction->n_threads = limits->run.n_threads;
    return classes ? INFER_OK : FAIL_MEMORY(error, "the engine");
}

static infer_status fill_engine(infer_engine *e, engine_limits *limits, infer_error *error) {
    const infer_model *model = e->model;
    limits->run.n_threads = infer_cpu_start_threads(limits->run.n_threads);
    TRY(set_up_caches(e, limits, error));
    TRY(create_executor(e, limits, error));
    const size_t max_outputs = (size_t)limits->scheduler.max_outputs;
    e->stats =
        (infer_engine_stats){.n_threads = limits->run.n_threads, .max_step_tokens = limits->run.max_rows};
    e->events =
        infer_alloc(model->allocator, max_outputs + (size_t)limits->scheduler.max_running, sizeof *e->events);
    e->top = infer_alloc(model->allocator, max_outputs, sizeof *e->top);
    e->max_top = infer_executor_max_top(e->executor);
    e->highest = infer_alloc(model->allocator, max_outputs * (size_t)e->max_top, sizeof *e->highest);
    if (!e->events || !e->top || !e->highest ||
        !infer_scheduler_init(&e->scheduler, &e->store, &e->setup.losses, &limits->scheduler))
        return FAIL_MEMORY(error, "the engine");
    return infer_sampler_create(&e->sampler, model->info.n_vocab, model->allocator, error);
}

infer_status infer_engine_create(infer_engine **out, const infer_model *model,
                                 const infer_engine_options *options, infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    REQUIRE_ARGUMENT(error, model);
    if (!model->graph)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the model was loaded with INFER_MODEL_VOCABULARY_ONLY");
    engine_limits limits;
    TRY(infer_engine_limits(&limits, &model->info, options, error));

    infer_engine *e = infer_alloc(model->allocator, 1, sizeof *e);
    if (!e)
        return FAIL_MEMORY(error, "the engine");
    e->model = model;
    const fenv_t host_mode = enter_default_mode();
    infer_status status = fill_engine(e, &limits, error);
    fesetenv(&host_mode);
    if (status == INFER_OK)
        *out = e;
    else
        infer_engine_free(e);
    return status;
}

static void update_stats(infer_engine *e) {
    e->stats.cache_bytes = e->store.pool.bytes_in_use;
    e->stats.n_requests = e->scheduler.n_jobs;
    e->stats.n_running = e->scheduler.n_running;
}

static void clear_events(infer_engine *e) {
    e->n_events = e->next_event = 0;
    while (e->finished) {
        request *r = (request *)e->finished;
        e->finished = r->job.next;
        infer_request_free(r);
    }
}

static void drop_request(infer_engine *e, job *j) {
    infer_scheduler_remove(&e->scheduler, j);
    infer_request_free((request *)j);
    update_stats(e);
}

void infer_engine_free(infer_engine *e) {
    if (!e)
        return;
    clear_events(e);
    while (e->scheduler.jobs)
        drop_request(e, e->scheduler.jobs);
    infer_scheduler_release(&e->scheduler);
    infer_pool_release(&e->store.pool);
    infer_executor_free(e->executor);
    infer_key_bases_release(&e->setup, e->model);
    infer_arena_release(&e->setup.memory);
    infer_sampler_free(e->sampler);
    infer_release(e->model->allocator, e->profile);
    infer_release(e->model->allocator, e->events);
    infer_release(e->model->allocator, e->top);
    infer_release(e->model->allocator, e->highest);
    infer_release(e->model->allocator, e);
}

static infer_status report_fault(const infer_engine *e, infer_error *error) {
    if (error && e->fault.status != INFER_OK)
        *error = e->fault;
    return e->fault.status;
}

static infer_status check_prompt_fits(const infer_engine *e, const job *j, infer_error *error) {
    const int32_t n_tokens = j->n_prompt;
    unsigned long long n_bytes = infer_kv_bytes_at(&e->store, n_tokens) +
                                 infer_scheduler_overhead(&e->scheduler, j),
                       limit = e->scheduler.limits.max_cache_bytes;
    if (n_bytes > limit)
        return FAIL(error, INFER_ERROR_MEMORY,
                    "a prompt of %d tokens needs %llu bytes of cache, but max_cache_bytes is %llu", n_tokens,
                    n_bytes, limit);
    return INFER_OK;
}

infer_status infer_engine_submit(infer_request_id *id, infer_engine *engine, const infer_request *given,
                                 infer_error *error) {
    if (id)
        *id = 0;
    REQUIRE_ARGUMENT(error, engine);
    if (!given)
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s: request is NULL", __func__);
    TRY(report_fault(engine, error));
    request *r;
    TRY(infer_request_create(&r, engine->model, given, engine->setup.losses.eviction.max_position > 0,
                             error));
    infer_status status = check_prompt_fits(engine, &r->job, error);
    if (status != INFER_OK) {
        infer_request_free(r);
        return status;
    }
    r->id = ++engine->last_id;
    if (id)
        *id = r->id;
    infer_scheduler_add(&engine->scheduler, &r->job);
    update_stats(engine);
    return INFER_OK;
}

void infer_engine_cancel(infer_engine *engine, infer_request_id id) {
    if (!engine)
        return;
    for (int32_t i = engine->next_event; i < engine->n_events; i++)
        if (engine->events[i].request == id)
            engine->events[i].request = 0;
    job *j = engine->scheduler.jobs;
    while (j && ((request *)j)->id != id)
        j = j->next;
    if (j)
        drop_request(engine, j);
}

/* How many of the highest logits serve every row of the step; 0 if whole rows are needed. */
static int32_t choose_n_top(const infer_engine *e) {
    int32_t n_top = 0;
    for (const job *j = e->scheduler.jobs; j && j->cache; j = j->next) {
        const int32_t n = j->n_outputs > 0 ? infer_request_top_needed((const request *)j, e->sampler) : 0;
        n_top = n > n_top ? n : n_top;
    }
    return n_top <= e->max_top ? n_top : 0;
}

/* `predicted` is that of the step's first output. */
static void deliver(infer_engine *e, prediction predicted) {
    size_t row = 0;
    for (job *j = e->scheduler.jobs, *next; j && j->cache; j = next) {
        next = j->next;
        request *r = (request *)j;
        for (int32_t position = j->next_output - j->n_outputs; position < j->next_output; position++, row++) {
            e->n_events += infer_request_advance(&e->events[e->n_events], e->top[row], r, e->sampler,
                                                 predicted, position);
            if (predicted.logits)
                predicted.logits += e->model->info.n_vocab;
            predicted.top += predicted.n_top;
        }
        if (infer_request_finish(&e->events[e->n_events], r, e->scheduler.full_device)) {
            e->n_events++;
            infer_scheduler_remove(&e->scheduler, j);
            j->next = e->finished;
            e->finished = j;
        }
    }
}

static infer_status run_batch(prediction *out, infer_engine *e, profile *recording) {
    step_batch batch = e->scheduler.batch;
    *out = (prediction){NULL, e->highest, choose_n_top(e)};
    if (batch.n_rows == 0)
        return INFER_OK;
    batch.top = out->n_top > 0 ? e->highest : NULL;
    batch.n_top = out->n_top;
    batch.op_seconds = infer_profile_op_seconds(recording);
    TRY(infer_executor_run(&out->logits, e->executor, &batch, &e->fault));
    infer_profile_charge_ops(recording, &batch);
    return INFER_OK;
}

/* A device's fault goes to e->fault, and any other failure to `error`. */
static infer_status take_step(infer_engine *e, profile *recording, infer_error *error) {
    const page_pool *pool = &e->store.pool;
    const bool is_planned = infer_scheduler_plan(&e->scheduler);
    infer_profile_charge(recording, STEP_SCHEDULE);
    TRY(device_status(pool->failed_device, pool->fault, &e->fault));
    if (!is_planned)
        return FAIL(error, INFER_ERROR_MEMORY, "out of memory for the cache, which holds %llu MB",
                    (unsigned long long)pool->bytes_in_use / 1000000);
    prediction predicted;
    TRY(run_batch(&predicted, e, recording));
    infer_scheduler_commit(&e->scheduler);
    deliver(e, predicted);
    infer_profile_charge(recording, STEP_SAMPLE);
    return INFER_OK;
}

static void note_outcome(infer_engine *e) {
    while (e->fault.status != INFER_OK && e->scheduler.jobs) /* their caches may be half written */
        drop_request(e, e->scheduler.jobs);
    update_stats(e);
}

infer_status infer_engine_step(infer_engine *engine, infer_error *error) {
    REQUIRE_ARGUMENT(error, engine);
    TRY(report_fault(engine, error));
    profile *recording = engine->is_profiling ? engine->profile : NULL;
    infer_profile_begin_step(recording);
    clear_events(engine);
    const fenv_t host_mode = enter_default_mode();
    const infer_status status = take_step(engine, recording, error);
    fesetenv(&host_mode);
    note_outcome(engine);
    TRY(report_fault(engine, error));
    return status;
}

const infer_event *infer_engine_next_event(infer_engine *engine) {
    while (engine && engine->next_event < engine->n_events) {
        const infer_event *event = &engine->events[engine->next_event++];
        if (event->request != 0) /* else it was cancelled */
            return event;
    }
    return NULL;
}

const infer_engine_stats *infer_engine_get_stats(const infer_engine *engine) {
    return engine ? &engine->stats : NULL;
}

static infer_status transfer_cache(infer_engine *e, infer_write_fn *write, infer_read_fn *read, void *user,
                                   infer_error *error) {
    TRY(report_fault(e, error));
    if (e->origin.model == 0)
        e->origin.model = infer_hash_model(e->model->file);
    page_pool *pool = &e->store.pool;
    const cache_bounds bounds = {e->model->info.n_vocab, e->model->info.context_length,
                                 e->scheduler.cache_limit};
    const fenv_t host_mode = enter_default_mode();
    const infer_status status =
        write ? infer_cache_file_write(&e->scheduler.prefixes, e->origin, write, user, error)
              : infer_cache_file_read(&e->scheduler.prefixes, e->origin, bounds, read, user, error);
    fesetenv(&host_mode);
    (void)device_status(pool->failed_device, pool->fault, &e->fault);
    pool->failed_device = NULL;
    note_outcome(e);
    return status;
}

infer_status infer_engine_save_cache(infer_engine *engine, infer_write_fn *write, void *user,
                                     infer_error *error) {
    REQUIRE_ARGUMENT(error, engine);
    REQUIRE_ARGUMENT(error, write);
    return transfer_cache(engine, write, NULL, user, error);
}

infer_status infer_engine_load_cache(infer_engine *engine, infer_read_fn *read, void *user,
                                     infer_error *error) {
    REQUIRE_ARGUMENT(error, engine);
    REQUIRE_ARGUMENT(error, read);
    return transfer_cache(engine, NULL, read, user, error);
}

infer_status infer_engine_start_profile(infer_engine *engine, infer_error *error) {
    REQUIRE_ARGUMENT(error, engine);
    const infer_model *model = engine->model;
    if (!engine->profile)
        engine->profile = infer_profile_create(&model->placement.split, engine->executor);
    if (!engine->profile)
        return FAIL_MEMORY(error, "the profile");
    infer_profile_clear(engine->profile);
    engine->is_profiling = true;
    return INFER_OK;
}

void infer_engine_stop_profile(infer_engine *engine) {
    if (engine)
        engine->is_profiling = false;
}

const infer_profile_entry *infer_engine_get_profile_entry(const infer_engine *engine, size_t index) {
    return engine ? infer_profile_entry_at(engine->profile, index) : NULL;
}

infer_status infer_engine_measure_peak_rates(infer_peak_rates *out, const infer_engine *engine, size_t index,
                                             infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    REQUIRE_ARGUMENT(error, engine);
    infer_peak_rates limits = {sizeof limits};
    TRY(infer_options_write(out, &limits, sizeof limits, "infer_peak_rates", error));
    const device_set *devices = &engine->model->placement.devices;
    if (index >= (size_t)devices->count)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the model has no device %zu", index);
    const backend *device = devices->all[index].backend;
    device_limits found;
    if (!device->measure_limits(device, &found, engine->stats.n_threads))
        return FAIL_MEMORY(error, "measuring the memory bandwidth");
    limits =
        (infer_peak_rates){sizeof limits, found.bytes_per_second, found.macs_per_second[ARITHMETIC_INTEGER],
                           found.macs_per_second[ARITHMETIC_FLOAT]};
    return infer_options_write(out, &limits, sizeof limits, "infer_peak_rates", error);
}
