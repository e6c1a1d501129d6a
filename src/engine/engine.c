/* The engine: plan a step, run it, and hand each request its logits. */

#include "base/float_mode.h"
#include "cpu/cpu.h"
#include "engine/options.h"
#include "engine/origin.h"
#include "engine/profile.h"
#include "engine/request.h"
#include "kv/cache_file.h"

struct infer_engine {
    const infer_model *model;
    runner main;
    speculator speculator;
    cache_origin origin; /* its model is 0 until that is needed */
    infer_engine_stats stats;
    infer_request_id last_id;
    profile *profile; /* NULL until one is started */
    bool is_profiling;
    top_logit *highest; /* [max_outputs][max_top] */
    int32_t max_top;
    infer_error fault; /* of a device, after which nothing runs */

    /* The last step's events, and the requests that are over, into which they may point. */
    infer_event *events;
    int32_t n_events, next_event;
    infer_logprob (*top)[INFER_MAX_TOP_LOGPROBS]; /* by row of logits */
    job *retired;
};

static infer_status fill_engine(infer_engine *e, engine_limits *limits, infer_error *error) {
    const infer_model *model = e->model;
    limits->run.n_threads = infer_cpu_start_threads(limits->run.n_threads);
    TRY(infer_runner_init(&e->main, model, limits, error));
    e->origin =
        (cache_origin){model->hash, infer_hash_settings(model, &e->main.setup, limits->run.activation_bits),
                       infer_hash_kernels(model), infer_version_number()};
    const size_t max_outputs = (size_t)limits->scheduler.max_outputs;
    e->stats = (infer_engine_stats){sizeof e->stats, .n_threads = limits->run.n_threads,
                                    .max_step_tokens = limits->run.max_rows};
    e->events =
        infer_alloc(model->allocator, max_outputs + (size_t)limits->scheduler.max_running, sizeof *e->events);
    e->top = infer_alloc(model->allocator, max_outputs, sizeof *e->top);
    e->max_top = infer_executor_max_top(e->main.executor);
    e->highest = infer_alloc(model->allocator, max_outputs * (size_t)e->max_top, sizeof *e->highest);
    if (!e->events || !e->top || !e->highest)
        return FAIL_MEMORY(error, "the engine");
    return infer_speculator_init(&e->speculator, model, limits, error);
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
    e->stats.cache_bytes = e->main.store.pool.bytes_in_use;
    e->stats.kept_cache_bytes = e->main.store.pool.idle_bytes;
    e->stats.draft_cache_bytes = e->speculator.model.runner.store.pool.bytes_in_use;
    e->stats.n_requests = e->main.scheduler.n_jobs;
    e->stats.n_running = e->main.scheduler.n_running;
}

static void clear_events(infer_engine *e) {
    e->n_events = e->next_event = 0;
    while (e->retired) {
        request *r = (request *)e->retired;
        e->retired = r->job.next;
        infer_request_free(r);
    }
}

static void remove_request(infer_engine *e, request *r) {
    infer_speculation_end(&e->speculator, r);
    infer_scheduler_remove(&e->main.scheduler, &r->job);
}

/* It is freed with the events, which may point into it. */
static void retire_request(infer_engine *e, job *j) {
    remove_request(e, (request *)j);
    j->next = e->retired;
    e->retired = j;
}

static void retire_all(infer_engine *e) {
    while (e->main.scheduler.jobs)
        retire_request(e, e->main.scheduler.jobs);
}

void infer_engine_free(infer_engine *e) {
    if (!e)
        return;
    retire_all(e);
    clear_events(e);
    infer_speculator_release(&e->speculator);
    infer_runner_release(&e->main);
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
    if (e->main.scheduler.limits.is_mutual && n_tokens > e->stats.max_step_tokens)
        return FAIL(error, INFER_ERROR_CONTEXT,
                    "a bidirectional model reads a text in one step, but the text has %d tokens and a step "
                    "holds %d; raise max_step_tokens (-b), or truncate to a shorter context (-c)",
                    n_tokens, e->stats.max_step_tokens);
    unsigned long long n_bytes = infer_kv_bytes_at(&e->main.store, n_tokens) +
                                 infer_scheduler_overhead(&e->main.scheduler, j),
                       limit = e->main.scheduler.limits.max_cache_bytes;
    if (n_bytes > limit)
        return FAIL(error, INFER_ERROR_MEMORY,
                    "a prompt of %d tokens needs %llu bytes of cache, but max_cache_bytes is %llu", n_tokens,
                    n_bytes, limit);
    return INFER_OK;
}

static bool is_endless(const infer_engine *e) {
    return e->main.setup.losses.eviction.max_position > 0;
}

/* Takes the request over, even if it fails. */
static infer_status queue_request(infer_request_id *id, infer_engine *e, request *r, infer_error *error) {
    infer_status status = check_prompt_fits(e, &r->job, error);
    if (status != INFER_OK) {
        infer_request_free(r);
        return status;
    }
    r->id = ++e->last_id;
    if (id)
        *id = r->id;
    infer_speculation_begin(r);
    infer_scheduler_add(&e->main.scheduler, &r->job);
    update_stats(e);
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
    TRY(infer_request_create(&r, engine->model, given, is_endless(engine), engine->speculator.max_drafted,
                             error));
    return queue_request(id, engine, r, error);
}

infer_status infer_engine_submit_embedding(infer_request_id *id, infer_engine *engine,
                                           const infer_embedding_request *given, infer_error *error) {
    if (id)
        *id = 0;
    REQUIRE_ARGUMENT(error, engine);
    if (!given)
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s: request is NULL", __func__);
    TRY(report_fault(engine, error));
    request *r;
    TRY(infer_request_create_embedding(&r, engine->model, given, is_endless(engine), error));
    return queue_request(id, engine, r, error);
}

void infer_engine_limit_step_tokens(infer_engine *engine, int32_t n_tokens) {
    if (engine)
        engine->main.scheduler.step_limit = n_tokens;
}

void infer_engine_cancel(infer_engine *engine, infer_request_id id) {
    if (!engine)
        return;
    for (int32_t i = engine->next_event; i < engine->n_events; i++)
        if (engine->events[i].request == id)
            engine->events[i].request = 0;
    job *j = engine->main.scheduler.jobs;
    while (j && ((request *)j)->id != id)
        j = j->next;
    if (!j)
        return;
    remove_request(engine, (request *)j);
    infer_request_free((request *)j);
    update_stats(engine);
}

/* How many of the highest logits serve every row of the step; 0 if whole rows are needed. */
static int32_t choose_n_top(const infer_engine *e) {
    int32_t n_top = 0;
    for (const job *j = e->main.scheduler.jobs; j && j->cache; j = j->next) {
        const int32_t n =
            j->n_outputs > 0 ? infer_request_top_needed((const request *)j, e->main.sampler) : 0;
        n_top = n > n_top ? n : n_top;
    }
    return n_top <= e->max_top ? n_top : 0;
}

/* `predicted` is that of the step's first output, and the request's begin at `row`. */
static void advance_request(infer_engine *e, request *r, prediction predicted, size_t row) {
    const job *j = &r->job;
    const int32_t n_accepted_before = r->n_accepted;
    const size_t width = (size_t)e->model->info.output_width;
    if (r->reply)
        infer_reply_recycle(r->reply);
    for (int32_t position = j->next_output - j->n_outputs; position < j->next_output; position++, row++) {
        const prediction here = {predicted.logits ? predicted.logits + row * width : NULL,
                                 predicted.top + row * (size_t)predicted.n_top, predicted.n_top};
        e->n_events +=
            infer_request_advance(&e->events[e->n_events], e->top[row], r, e->main.sampler, here, position);
    }
    e->stats.n_drafted_tokens += (uint64_t)j->n_drafted;
    e->stats.n_accepted_tokens += (uint64_t)(r->n_accepted - n_accepted_before);
    infer_speculation_settle(&e->speculator, r);
}

static void deliver(infer_engine *e, prediction predicted) {
    size_t row = 0;
    for (job *j = e->main.scheduler.jobs, *next; j && j->cache; j = next) {
        next = j->next;
        request *r = (request *)j;
        advance_request(e, r, predicted, row);
        row += (size_t)j->n_outputs;
        if (infer_request_finish(&e->events[e->n_events], r, e->main.scheduler.full_device)) {
            e->n_events++;
            retire_request(e, j);
        }
    }
}

static infer_status run_batch(prediction *out, infer_engine *e, profile *recording) {
    step_batch batch = e->main.scheduler.batch;
    *out = (prediction){NULL, e->highest, choose_n_top(e)};
    if (batch.n_rows == 0)
        return INFER_OK;
    batch.top = out->n_top > 0 ? e->highest : NULL;
    batch.n_top = out->n_top;
    batch.op_seconds = infer_profile_op_seconds(recording);
    TRY(infer_executor_run(&out->logits, e->main.executor, &batch, &e->fault));
    infer_profile_charge_ops(recording, &batch);
    return INFER_OK;
}

static infer_status plan_step(infer_engine *e, infer_error *error) {
    scheduler *s = &e->main.scheduler;
    bool is_planned = infer_scheduler_plan(s);
    draft_model *draft = &e->speculator.model;
    if (is_planned && s->full_device && s->jobs->is_too_large && draft->runner.model) {
        infer_draft_model_release(draft); /* what it holds of a full GPU may save the request */
        is_planned = infer_scheduler_plan(s);
    }
    TRY(infer_runner_status(&e->main, &e->fault));
    if (!is_planned) {
        e->stats.request_to_cancel = ((const request *)infer_scheduler_find_largest(s))->id;
        return FAIL(error, INFER_ERROR_MEMORY, "out of memory for the cache, which holds %llu MB",
                    (unsigned long long)e->main.store.pool.bytes_in_use / 1000000);
    }
    return infer_speculate(&e->speculator, &e->main, &e->fault);
}

/* A device's fault goes to e->fault, and any other failure to `error`. */
static infer_status take_step(infer_engine *e, profile *recording, infer_error *error) {
    const infer_status status = plan_step(e, error);
    infer_profile_charge(recording, STEP_SCHEDULE);
    TRY(status);
    prediction predicted;
    TRY(run_batch(&predicted, e, recording));
    e->stats.n_step_tokens = e->main.scheduler.batch.n_rows;
    infer_scheduler_commit(&e->main.scheduler);
    deliver(e, predicted);
    infer_profile_charge(recording, STEP_SAMPLE);
    return INFER_OK;
}

/* Ends a call that used the devices, whose fault outranks its own status. */
static infer_status conclude(infer_engine *e, infer_status status, infer_error *error) {
    if (e->fault.status != INFER_OK) /* the requests' caches may be half written */
        retire_all(e);
    update_stats(e);
    TRY(report_fault(e, error));
    return status;
}

infer_status infer_engine_step(infer_engine *engine, infer_error *error) {
    REQUIRE_ARGUMENT(error, engine);
    profile *recording = engine->is_profiling ? engine->profile : NULL;
    infer_profile_begin_step(recording);
    clear_events(engine);
    engine->stats.n_step_tokens = 0;
    engine->stats.request_to_cancel = 0;
    TRY(report_fault(engine, error));
    const fenv_t host_mode = enter_default_mode();
    const infer_status status = take_step(engine, recording, error);
    fesetenv(&host_mode);
    return conclude(engine, status, error);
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
    const cache_bounds bounds = {e->model->info.n_vocab, e->model->info.context_length,
                                 e->main.scheduler.cache_limit};
    const fenv_t host_mode = enter_default_mode();
    const infer_status status =
        write ? infer_cache_file_write(&e->main.scheduler.prefixes, e->origin, write, user, error)
              : infer_cache_file_read(&e->main.scheduler.prefixes, e->origin, bounds, read, user, error);
    fesetenv(&host_mode);
    (void)infer_runner_status(&e->main, &e->fault);
    e->main.store.pool.failed_device = NULL;
    return conclude(e, status, error);
}

infer_status infer_engine_save_cache(infer_engine *engine, infer_write_fn *write, void *user, uint32_t flags,
                                     infer_error *error) {
    REQUIRE_ARGUMENT(error, engine);
    REQUIRE_ARGUMENT(error, write);
    TRY(infer_options_check_flags(__func__, flags, 0, error));
    return transfer_cache(engine, write, NULL, user, error);
}

infer_status infer_engine_load_cache(infer_engine *engine, infer_read_fn *read, void *user, uint32_t flags,
                                     infer_error *error) {
    REQUIRE_ARGUMENT(error, engine);
    REQUIRE_ARGUMENT(error, read);
    TRY(infer_options_check_flags(__func__, flags, 0, error));
    return transfer_cache(engine, NULL, read, user, error);
}

infer_status infer_engine_start_profile(infer_engine *engine, infer_error *error) {
    REQUIRE_ARGUMENT(error, engine);
    const infer_model *model = engine->model;
    if (!engine->profile)
        engine->profile = infer_profile_create(&model->placement.split, engine->main.executor);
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
    const fenv_t host_mode = enter_default_mode();
    const bool is_measured = device->measure_limits(device, &found, engine->stats.n_threads);
    fesetenv(&host_mode);
    if (!is_measured)
        return FAIL_MEMORY(error, "measuring the memory bandwidth");
    limits =
        (infer_peak_rates){sizeof limits, found.bytes_per_second, found.macs_per_second[ARITHMETIC_INTEGER],
                           found.macs_per_second[ARITHMETIC_FLOAT]};
    return infer_options_write(out, &limits, sizeof limits, "infer_peak_rates", error);
}
