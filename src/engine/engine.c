/* The engine: plan a step, run it, and hand each request its logits. */
#include "engine/engine.h"

#include <fenv.h>

#include "cpu/cpu.h"
#include "engine/options.h"
#include "engine/profile.h"
#include "engine/request.h"
#include "graph/compiled.h"
#include "graph/executor.h"

enum {
    DEFAULT_STEP_TOKENS = 512,
    DEFAULT_RUNNING = 32,
    MAX_STEP_TOKENS = 1 << 16,
    LOGITS_BYTES = 32 << 20 /* limits the prompt positions that one step scores */
};

struct infer_engine {
    const infer_model *model;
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

    int32_t n_tokens = at_most(o.max_step_tokens ? o.max_step_tokens : DEFAULT_STEP_TOKENS, MAX_STEP_TOKENS);
    int32_t n_running = at_most(o.max_running ? o.max_running : DEFAULT_RUNNING, n_tokens);
    n_tokens = at_most(n_tokens, (int64_t)n_running * info->context_length);
    int32_t n_outputs = at_most(n_running + LOGITS_BYTES / (int32_t)sizeof(float) / info->n_vocab, n_tokens);
    out->scheduler = (scheduler_limits){n_tokens, n_outputs, n_running,
                                        o.max_cache_bytes ? o.max_cache_bytes : UINT64_MAX};
    out->run =
        (run_options){n_tokens, n_outputs, o.n_threads ? o.n_threads : info->n_threads, o.activation_bits};
    return INFER_OK;
}

/* If memory is short, this lowers the limits: smaller steps are slower, but on the CPU give the same bits. */
static infer_status create_executor(infer_engine *e, engine_limits *limits, infer_error *error) {
    scheduler_limits *s = &limits->scheduler;
    for (;;) {
        infer_status status =
            infer_executor_create(&e->executor, &e->model->placement.split, &limits->run, error);
        if (status != INFER_ERROR_MEMORY || s->max_step_tokens / 2 < s->max_running)
            return status;
        limits->run.max_rows = s->max_step_tokens /= 2;
        limits->run.max_selected = s->max_outputs = at_most(s->max_outputs, s->max_step_tokens);
    }
}

static infer_status fill_engine(infer_engine *e, engine_limits *limits, infer_error *error) {
    const infer_model *model = e->model;
    limits->run.n_threads = infer_cpu_start_threads(limits->run.n_threads);
    TRY(create_executor(e, limits, error));
    const size_t max_outputs = (size_t)limits->scheduler.max_outputs;
    e->store = (kv_store){{model->allocator},
                          model->graph->caches,
                          model->placement.split.cache_devices,
                          model->graph->n_layers};
    e->stats =
        (infer_engine_stats){.n_threads = limits->run.n_threads, .max_step_tokens = limits->run.max_rows};
    e->events =
        infer_alloc(model->allocator, max_outputs + (size_t)limits->scheduler.max_running, sizeof *e->events);
    e->top = infer_alloc(model->allocator, max_outputs, sizeof *e->top);
    e->max_top = infer_executor_max_top(e->executor);
    e->highest = infer_alloc(model->allocator, max_outputs * (size_t)e->max_top, sizeof *e->highest);
    if (!e->events || !e->top || !e->highest ||
        !infer_scheduler_init(&e->scheduler, &e->store, &limits->scheduler))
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
    infer_status status = fill_engine(e, &limits, error);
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

static infer_status check_prompt_fits(const infer_engine *e, int32_t n_tokens, infer_error *error) {
    unsigned long long n_bytes = infer_kv_bytes_at(&e->store, n_tokens),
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
    TRY(infer_request_create(&r, engine->model, given, error));
    infer_status status = check_prompt_fits(engine, r->job.n_prompt, error);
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
    fenv_t host_mode; /* must not sway the sampler */
    fegetenv(&host_mode);
    fesetenv(FE_DFL_ENV);
    deliver(e, predicted);
    fesetenv(&host_mode);
    infer_profile_charge(recording, STEP_SAMPLE);
    return INFER_OK;
}

infer_status infer_engine_step(infer_engine *engine, infer_error *error) {
    REQUIRE_ARGUMENT(error, engine);
    TRY(report_fault(engine, error));
    profile *recording = engine->is_profiling ? engine->profile : NULL;
    infer_profile_begin_step(recording);
    clear_events(engine);
    const infer_status status = take_step(engine, recording, error);
    while (status == INFER_ERROR_DEVICE && engine->scheduler.jobs) /* their caches may be half written */
        drop_request(engine, engine->scheduler.jobs);
    update_stats(engine);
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
