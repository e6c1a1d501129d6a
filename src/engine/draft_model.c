#include "engine/draft_model.h"

#include <math.h>

#include "integers.h"

enum {
    MAX_EXTRA_TOKENS = 128 /* that one model of a family may add at the end, as for images */
};

/* ---- Setting up ---- */

/* Empty for padding: rows of the embedding that no text reaches, which converters spell [PAD123]. */
static str spelling(const infer_model *model, infer_token token) {
    const str text =
        model_has_text_for(model, token) ? infer_tokenizer_text(model->tokenizer, token) : str_from("");
    return str_starts_with(text, str_from("[PAD")) ? str_from("") : text;
}

static infer_status check_vocabulary(const infer_model *draft, const infer_model *main_model,
                                     infer_error *error) {
    const int32_t n_draft = draft->info.n_vocab, n_main = main_model->info.n_vocab;
    const bool has_texts = draft->tokenizer && main_model->tokenizer;
    const int32_t n_shared = min_i32(n_draft, n_main);
    int32_t n_extra = has_texts ? 0 : max_i32(n_draft, n_main) - n_shared;
    for (infer_token token = n_shared; has_texts && token < max_i32(n_draft, n_main); token++)
        n_extra += spelling(n_draft > n_main ? draft : main_model, token).length > 0;
    if (n_extra > (has_texts ? MAX_EXTRA_TOKENS : 0))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "the draft model has another vocabulary: %d tokens, where the main model has %d", n_draft,
                    n_main);
    for (infer_token token = 0; has_texts && token < n_shared; token++) {
        const str found = spelling(draft, token), expected = spelling(main_model, token);
        if (!str_equal(found, expected))
            return FAIL(
                error, INFER_ERROR_UNSUPPORTED,
                "the draft model has another vocabulary: its token %d of %d is \"%.*s\", but the main "
                "model's, of %d, is \"%.*s\"",
                token, n_draft, STR_ARGS(found), n_main, STR_ARGS(expected));
    }
    return INFER_OK;
}

/* Where requests may outgrow its context, or their cache is capped, it reads them through a window. */
static infer_engine_options choose_options(const infer_model *draft, const infer_model *main_model,
                                           const engine_limits *limits) {
    const infer_engine_options *given = &limits->options;
    const int32_t context_length = draft->info.context_length;
    const bool wants_window = given->flags & INFER_ENGINE_ENDLESS || given->budget_tokens > 0 ||
                              context_length < main_model->info.context_length;
    const bool has_window =
        wants_window && infer_caches_check_endless(draft->graph, context_length, NULL) == INFER_OK;
    return (infer_engine_options){
        .size = sizeof(infer_engine_options),
        .max_cache_bytes =
            given->max_draft_cache_bytes ? given->max_draft_cache_bytes : given->max_cache_bytes,
        .n_threads = limits->run.n_threads,
        .max_step_tokens = limits->scheduler.max_step_tokens,
        .max_running = limits->scheduler.max_running,
        .max_reuse_bytes = given->max_reuse_bytes,
        .key_type = given->key_type,
        .value_type = given->value_type,
        .budget_tokens = has_window ? given->budget_tokens : 0,
        .flags = has_window ? INFER_ENGINE_ENDLESS : 0,
    };
}

infer_status infer_draft_model_init(draft_model *d, const infer_model *main_model,
                                    const engine_limits *limits, infer_error *error) {
    const infer_model *draft = limits->options.draft_model;
    if (!draft->graph)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "the draft model was loaded with INFER_MODEL_VOCABULARY_ONLY");
    if (draft->info.output != INFER_OUTPUT_LOGITS)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "the draft model gives no logits, so it cannot guess tokens");
    TRY(check_vocabulary(draft, main_model, error));
    const infer_engine_options options = choose_options(draft, main_model, limits);
    d->n_vocab = min_i32(draft->info.n_vocab, main_model->info.n_vocab);
    d->max_length = options.flags & INFER_ENGINE_ENDLESS ? MAX_CONTEXT : draft->info.context_length;

    engine_limits own;
    TRY(infer_engine_limits(&own, &draft->info, &options, error));
    own.run.max_selected = own.scheduler.max_outputs = own.scheduler.max_running;
    const infer_status status = infer_runner_init(&d->runner, draft, &own, error);
    if (status != INFER_OK)
        infer_error_prefix(error, "the draft model");
    return status;
}

void infer_draft_model_release(draft_model *d) {
    while (d->runner.scheduler.jobs)
        infer_shadow_drop((shadow *)d->runner.scheduler.jobs, d);
    infer_runner_release(&d->runner);
}

/* ---- Shadows ---- */

void infer_shadow_init(shadow *s, const infer_sampling *sampling) {
    /* A guess is graded by the probability that the draft model gave it, in equal steps. */
    static const float shares[N_GRADES] = {0.4f, 0.5f, 0.6f, 0.65f, 0.7f, 0.8f, 0.85f, 0.95f};
    *s = (shadow){.sampling = sampling};
    infer_guesses_init(&s->guesses, shares);
}

void infer_shadow_drop(shadow *s, draft_model *d) {
    if (s->job.tokens)
        infer_scheduler_remove(&d->runner.scheduler, &s->job);
    s->job = (job){0};
}

static void give_up(shadow *s, draft_model *d) {
    infer_shadow_drop(s, d);
    s->has_given_up = true;
}

static float time_of_step(const draft_model *d, const step_outlook *outlook, int32_t n_rows) {
    return d->step_time * infer_outlook_of(n_rows, 0, outlook->row_time).time;
}

static bool wants_guess(shadow *s, const draft_model *d, const step_outlook *outlook, int32_t n_askers) {
    return infer_guesses_are_worth_making(&s->guesses, outlook,
                                          time_of_step(d, outlook, n_askers) / (float)n_askers);
}

bool infer_shadow_ask(shadow *s, draft_model *d, const job *original, const step_outlook *outlook,
                      int32_t n_askers) {
    job *j = &s->job;
    if (original->n_tokens > d->max_length)
        give_up(s, d);
    if (s->has_given_up || !wants_guess(s, d, outlook, n_askers))
        return false;
    const bool is_new = !j->tokens;
    if (!infer_reserve(d->runner.model->allocator, &j->tokens, &j->tokens_capacity,
                       (size_t)original->n_tokens + 1, sizeof *j->tokens))
        return false;
    for (; j->n_tokens < original->n_tokens; j->n_tokens++) {
        const infer_token token = original->tokens[j->n_tokens];
        j->tokens[j->n_tokens] = token < d->n_vocab ? token : 0; /* any token will do for padding */
    }
    j->next_output = j->n_tokens - 1;
    j->n_prompt = original->n_prompt;
    j->n_context = original->n_context;
    j->may_reuse = original->may_reuse;
    if (is_new)
        infer_scheduler_add(&d->runner.scheduler, j);
    return true;
}

void infer_shadow_settle(shadow *s, draft_model *d, int32_t length) {
    job *j = &s->job;
    j->next_output = j->n_tokens = min_i32(j->n_tokens, length);
    if (!j->cache)
        return;
    const int32_t n_read = infer_kv_length(j->cache);
    if (!infer_kv_rewind(j->cache, min_i32(n_read, length)))
        infer_shadow_drop(s, d); /* it was recomputed in mid-draft, and so lost its mark */
}

/* ---- Guessing ---- */

static int32_t grade_of(const float *logits, int32_t n_vocab, infer_token token) {
    const double probability = exp(logits[token] - infer_log_sum_exp(logits, n_vocab));
    return probability < 1 ? (int32_t)(probability * N_GRADES) : N_GRADES - 1;
}

/* The request's own sampling, and so its random draw, makes the two models agree most often. Returns whether
 * the shadow goes on to read its guess. */
static bool take_guess(shadow *s, draft_model *d, const float *logits, step_outlook *outlook) {
    job *j = &s->job;
    const runner *r = &d->runner;
    const infer_token token =
        infer_sampler_choose(r->sampler, s->sampling, logits, j->tokens, (size_t)j->n_tokens);
    if (token < 0 || token >= d->n_vocab ||
        !infer_guesses_add(&s->guesses, outlook, token, grade_of(logits, r->model->info.n_vocab, token)))
        return false;
    /* A guess must not be the last row before an eviction, which could not be undone. */
    const bool has_room = j->n_tokens < d->max_length && infer_scheduler_count_room(&r->scheduler, j) > 1;
    if (!has_room || !wants_guess(s, d, outlook, r->scheduler.batch.n_selected))
        return false;
    infer_kv_want(j->cache, SIDE_MARK, true);
    j->tokens[j->n_tokens++] = token;
    return true;
}

static bool take_guesses(draft_model *d, const float *logits, step_outlook *outlook) {
    bool goes_on = false;
    for (job *j = d->runner.scheduler.jobs; j && j->cache; j = j->next)
        if (j->n_outputs > 0) {
            goes_on |= take_guess((shadow *)j, d, logits, outlook);
            logits += d->runner.model->info.n_vocab;
        }
    return goes_on;
}

/* Only the first round reads prompts in earnest, since the whole step waits for all of them. */
static infer_status guess_in_rounds(draft_model *d, step_outlook *outlook, infer_error *fault) {
    scheduler *s = &d->runner.scheduler;
    const float *logits;
    do {
        if (!infer_scheduler_plan(s))
            return infer_runner_status(&d->runner, fault);
        if (s->jobs->is_too_large)
            give_up((shadow *)s->jobs, d);
        if (s->batch.n_rows == 0)
            break;
        TRY(infer_executor_run(&logits, d->runner.executor, &s->batch, fault));
        infer_scheduler_commit(s);
        outlook->time += time_of_step(d, outlook, s->batch.n_selected);
        s->limits.max_step_tokens = s->limits.max_running;
    } while (take_guesses(d, logits, outlook));
    return INFER_OK;
}

infer_status infer_draft_model_guess(draft_model *d, step_outlook *outlook, infer_error *fault) {
    const scheduler_limits limits = d->runner.scheduler.limits;
    const infer_status status = guess_in_rounds(d, outlook, fault);
    d->runner.scheduler.limits = limits;
    return status;
}
