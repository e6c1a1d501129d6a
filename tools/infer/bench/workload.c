#include "workload.h"

#include "../command.h"
#include "../random.h"
#include "base/memory.h"
#include "common/clock.h"

typedef struct run {
    workload work;
    infer_engine *engine;
    int32_t n_vocab;
    bool embeds;
    infer_token *tokens;   /* room for one sequence's prompt */
    infer_request_id *ids; /* [n_sequences] */
    profile_table *profile;
} run;

static infer_status start_clock(timing *out, const run *r, infer_error *error) {
    if (r->profile)
        TRY(infer_engine_start_profile(r->engine, error));
    out->seconds = -seconds_now();
    return INFER_OK;
}

static infer_status stop_clock(timing *out, const run *r, infer_error *error) {
    out->seconds += seconds_now();
    infer_engine_stop_profile(r->engine);
    return r->profile ? profile_add(r->profile, r->engine, error) : INFER_OK;
}

/* A sequence starts the same way in every run, so the engine need not compute its depth again. Sequences
 * differ from each other, so they share no cache and choose their own experts. */
static infer_request random_request(const run *r, int32_t sequence, int32_t n_tokens) {
    static const infer_sampling greedy = {.size = sizeof greedy};
    uint64_t state = (uint64_t)sequence;
    for (int32_t i = 0; i < n_tokens; i++)
        r->tokens[i] = (infer_token)random_below(&state, (uint32_t)r->n_vocab);
    const size_t n = r->work.adapters->count, n_sequences = (size_t)r->work.n_sequences;
    const size_t first = (size_t)sequence * n / n_sequences, end = (size_t)(sequence + 1) * n / n_sequences;
    return (infer_request){.size = sizeof(infer_request),
                           .tokens = r->tokens,
                           .n_tokens = (size_t)n_tokens,
                           .sampling = &greedy,
                           .flags = INFER_REQUEST_IGNORE_EOS,
                           .adapters = r->work.adapters->items + first,
                           .n_adapters = end > first ? end - first : n > 0};
}

static infer_status submit_prompt(infer_request_id *id, const run *r, const infer_request *request,
                                  infer_error *error) {
    const infer_embedding_request text = {sizeof text, request->tokens, request->n_tokens,
                                          .adapters = request->adapters, .n_adapters = request->n_adapters};
    return r->embeds ? infer_engine_submit_embedding(id, r->engine, &text, error)
                     : infer_engine_submit(id, r->engine, request, error);
}

/* Each prompt runs up to its first token or its embedding, so that the model's output is paid for. */
static infer_status time_prompts(timing *out, const run *r, infer_error *error) {
    workload work = r->work;
    infer_request_id salt = 0;
    if (work.n_depth > 0) {
        infer_request depth = random_request(r, 0, work.n_depth);
        depth.flags |= INFER_REQUEST_PROMPT_ONLY;
        depth.n_context_tokens = work.n_depth;
        TRY(infer_engine_submit(&salt, r->engine, &depth, error));
        TRY(command_finish_request(r->engine, error));
    }
    for (int32_t i = 0; i < work.n_sequences; i++) {
        infer_request request = random_request(r, i, work.n_depth + work.n_prompt);
        r->tokens[work.n_depth] = (infer_token)(salt % (uint64_t)r->n_vocab); /* unlike any earlier run's */
        request.flags |= work.n_depth == 0 ? INFER_REQUEST_NO_REUSE : 0;
        request.max_tokens = 1;
        TRY(submit_prompt(&r->ids[i], r, &request, error));
    }
    TRY(start_clock(out, r, error));
    for (int32_t n_finished = 0; n_finished < work.n_sequences;) {
        const infer_event *event;
        TRY(command_next_event(&event, r->engine, error));
        if (event->kind == INFER_EVENT_FINISHED) {
            out->n_tokens += event->n_prompt_tokens - event->n_cached_tokens;
            n_finished++;
        }
    }
    return stop_clock(out, r, error);
}

/* Generating needs a token to start from, even at depth 0. */
static int32_t starting_tokens(workload work) {
    return work.n_depth > 0 ? work.n_depth : 1;
}

/* What a sequence may generate: the token that its prompt yields, those that it adds while the prompts of the
 * others are still being read, and the timed ones. */
static int64_t generated_tokens(workload work, int32_t step_tokens) {
    int64_t n_others = work.n_sequences - 1, n_to_read = n_others * starting_tokens(work);
    int64_t n_read_per_step = step_tokens - n_others;
    return 1 + (n_to_read + n_read_per_step - 1) / n_read_per_step + work.n_gen;
}

/* Adds up the tokens of one step, and those among them that are a sequence's first. */
static infer_status count_step(int64_t *n_tokens, int32_t *n_started, infer_engine *engine,
                               infer_error *error) {
    TRY(infer_engine_step(engine, error));
    for (const infer_event *event; (event = infer_engine_next_event(engine));) {
        TRY(command_event_status(event, error));
        if (event->kind == INFER_EVENT_TOKEN) {
            ++*n_tokens;
            *n_started += event->n_generated_tokens == 1;
        }
    }
    return INFER_OK;
}

static infer_status time_generation(timing *out, const run *r, infer_error *error) {
    workload work = r->work;
    const infer_engine_stats *stats = infer_engine_get_stats(r->engine);
    for (int32_t i = 0; i < work.n_sequences; i++) {
        infer_request request = random_request(r, i, starting_tokens(work));
        request.max_tokens = (int32_t)generated_tokens(work, stats->max_step_tokens);
        TRY(infer_engine_submit(&r->ids[i], r->engine, &request, error));
    }
    int64_t n_untimed = 0;
    int32_t n_started = 0;
    while (n_started < work.n_sequences && stats->n_requests > 0)
        TRY(count_step(&n_untimed, &n_started, r->engine, error));

    TRY(start_clock(out, r, error));
    for (int32_t step = 0; step < work.n_gen; step++)
        TRY(count_step(&out->n_tokens, &n_started, r->engine, error));
    return stop_clock(out, r, error);
}

int64_t workload_context(workload work, int32_t step_tokens, bool embeds) {
    if (work.n_prompt > 0)
        return (int64_t)work.n_depth + work.n_prompt + !embeds;
    return starting_tokens(work) + generated_tokens(work, step_tokens);
}

infer_status workload_run(timing *out, profile_table *profile, workload work, const infer_model *model,
                          infer_engine *engine, infer_error *error) {
    *out = (timing){0};
    run r = {.work = work,
             .engine = engine,
             .profile = profile,
             .n_vocab = infer_model_get_info(model)->n_vocab,
             .embeds = infer_model_get_info(model)->output != INFER_OUTPUT_LOGITS,
             .tokens = infer_alloc(NULL, (size_t)work.n_depth + (size_t)work.n_prompt + 1, sizeof *r.tokens),
             .ids = infer_alloc(NULL, (size_t)work.n_sequences, sizeof *r.ids)};
    infer_status status = !r.tokens || !r.ids ? FAIL_MEMORY(error, "the benchmark's tokens")
                          : work.n_prompt > 0 ? time_prompts(out, &r, error)
                                              : time_generation(out, &r, error);
    for (int32_t i = 0; r.ids && i < work.n_sequences; i++)
        infer_engine_cancel(engine, r.ids[i]);
    infer_release(NULL, r.ids);
    infer_release(NULL, r.tokens);
    return status;
}
