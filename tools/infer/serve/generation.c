#include "generation.h"

#include "../random.h"
#include "../sampling_flags.h"
#include "common/clock.h"

enum {
    ID_LENGTH = 24
};

void random_name(char *out, size_t length) {
    static const char letters[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    uint64_t bits = 0;
    for (size_t i = 0; i < length; i++, bits /= strlen(letters)) {
        bits = i % 10 == 0 ? random_bits() : bits;
        out[i] = letters[bits % strlen(letters)];
    }
    out[length] = '\0';
}

infer_status generation_begin(generation **out, exchange *x, const dialect *dialect, const json_t *request,
                              int32_t usual_max_tokens, infer_error *error) {
    TRY(exchange_allocate(&x->state, x, 1, sizeof(generation), error));
    generation *g = *out = x->state;
    *g = (generation){dialect, x, .created = time(NULL)};
    infer_text_append(g->id, sizeof g->id, "%s", dialect->id_prefix);
    random_name(g->id + strlen(g->id), ID_LENGTH);
    return settings_read(&g->settings, x, request, usual_max_tokens, error);
}

infer_status generation_add_choices(generation *g, exchange *x, infer_error *error) {
    const size_t n = x->n_prompts * (size_t)g->settings.n_choices;
    if (n > MAX_TASKS)
        return REFUSE(error, "n: a request may have at most %d choices in all", MAX_TASKS);
    TRY(exchange_allocate(&g->choices, x, n, g->dialect->choice_bytes, error));
    TRY(exchange_allocate(&g->finish_reasons, x, n, sizeof *g->finish_reasons, error));
    x->n_tasks = g->n_choices = n;
    return INFER_OK;
}

void generation_release(void *state) {
    generation *g = state;
    for (size_t i = 0; i < g->n_choices; i++)
        g->dialect->release(generation_choice(g, i));
    infer_grammar_free(g->settings.grammar);
}

infer_status generation_submit(infer_request_id *id, exchange *x, size_t task, infer_engine *engine,
                               void *user, infer_error *error) {
    generation *g = x->state;
    const size_t n_choices = (size_t)g->settings.n_choices;
    infer_request request = g->settings.request;
    infer_sampling sampling = g->settings.sampling;
    request.tokens = infer_prompt_tokens(&request.n_tokens, x->prompts[task / n_choices]);
    request.sampling = &sampling;
    request.user = user;
    sampling.counted_from = request.n_tokens;
    sampling_translate(&sampling);
    /* Far apart, so that the choices of one seed are not those of the next. */
    sampling.seed += task % n_choices * UINT64_C(0x9E3779B97F4A7C15);
    if (task == 0)
        g->start_time = seconds_now();
    return infer_engine_submit(id, engine, &request, error);
}

/* ---- Writing ---- */

static void open_choices(writer *w, const generation *g) {
    put_name(w, "id", g->id);
    put_name(w, "object", g->exchange->streams ? g->dialect->chunk_object : g->dialect->object);
    put_int(w, "created", g->created);
    put_name(w, "model", g->exchange->adapters.model_name);
    put_name(w, "system_fingerprint", "infer-" INFER_VERSION);
    put_open(w, "choices", '[');
}

static void put_choice(writer *w, const generation *g, size_t index) {
    put_open(w, NULL, '{');
    put_int(w, "index", (int64_t)index);
    g->dialect->put(w, generation_choice(g, index), g);
    put_name(w, "finish_reason", g->finish_reasons[index]);
    put_close(w, "}");
}

static void put_usage(writer *w, const generation *g) {
    put_open(w, "usage", '{');
    put_int(w, "prompt_tokens", g->n_prompt_tokens);
    put_int(w, "completion_tokens", g->n_generated_tokens);
    put_int(w, "total_tokens", g->n_prompt_tokens + g->n_generated_tokens);
    put_open(w, "prompt_tokens_details", '{');
    put_int(w, "cached_tokens", g->n_cached_tokens);
    put_close(w, "}}");
}

static void put_phase(writer *w, const char *name, int64_t n_tokens, int64_t n_timed, double seconds) {
    const bool has_rate = n_timed > 0 && seconds > 0;
    put_format(w, ",\"%s_n\":%lld,\"%s_ms\":%.3f", name, (long long)n_tokens, name, 1000 * seconds);
    put_format(w, ",\"%s_per_token_ms\":%.3f", name, has_rate ? 1000 * seconds / (double)n_timed : 0);
    put_format(w, ",\"%s_per_second\":%.3f", name, has_rate ? (double)n_timed / seconds : 0);
}

/* llama.cpp's. A choice's first token comes with its prompt, so it is no part of the second rate. */
static void put_timings(writer *w, const generation *g) {
    const int64_t n_read = g->n_prompt_tokens - g->n_cached_tokens;
    put_open(w, "timings", '{');
    put_int(w, "cache_n", g->n_cached_tokens);
    put_phase(w, "prompt", n_read, n_read, g->first_token_time - g->start_time);
    put_phase(w, "predicted", g->n_generated_tokens, g->n_generated_tokens - (int64_t)g->n_choices,
              g->end_time - g->first_token_time);
    put_int(w, "draft_n", g->n_drafted_tokens);
    put_int(w, "draft_n_accepted", g->n_accepted_tokens);
    put_close(w, "}");
}

static void put_chunk(exchange *x, const generation *g, size_t index) {
    writer *w = exchange_begin_event(x);
    open_choices(w, g);
    put_choice(w, g, index);
    put_close(w, "]");
    if (g->settings.streams_usage)
        put_literal(w, "usage", "null");
    else if (g->finish_reasons[index] && x->n_finished + 1 == x->n_tasks)
        put_timings(w, g);
    exchange_end_event(x);
}

void generation_conclude(exchange *x) {
    const generation *g = x->state;
    writer *w = &x->reply.bytes;
    if (!x->streams) {
        put_open(w, NULL, '{');
        open_choices(w, g);
        for (size_t i = 0; i < g->n_choices; i++)
            put_choice(w, g, i);
        put_close(w, "]");
        put_usage(w, g);
        put_timings(w, g);
        put_close(w, "}");
        return;
    }
    if (g->settings.streams_usage) {
        open_choices(exchange_begin_event(x), g);
        put_close(w, "]");
        put_usage(w, g);
        put_timings(w, g);
        exchange_end_event(x);
    }
    put_raw(w, str_from("data: [DONE]\n\n"));
}

/* ---- Events ---- */

/* A prompt counts once, however many choices it has. */
static void count_choice(generation *g, size_t task, const infer_event *last) {
    if (task % (size_t)g->settings.n_choices == 0) {
        g->n_prompt_tokens += last->n_prompt_tokens;
        g->n_cached_tokens += last->n_cached_tokens;
    }
    g->n_generated_tokens += last->n_generated_tokens;
    g->n_drafted_tokens += last->n_drafted_tokens;
    g->n_accepted_tokens += last->n_accepted_tokens;
    g->end_time = seconds_now();
}

infer_status generation_take(exchange *x, size_t task, const infer_event *event, infer_error *error) {
    generation *g = x->state;
    const dialect *dialect = g->dialect;
    void *choice = generation_choice(g, task);
    if (g->first_token_time == 0 && event->kind != INFER_EVENT_PROMPT)
        g->first_token_time = seconds_now();
    TRY(dialect->gather(choice, g, x->prompts[task / (size_t)g->settings.n_choices], event, error));
    if (!x->streams)
        TRY(exchange_reserve_reply(x, g->n_gathered_bytes, "stream", error));
    while (x->streams && dialect->has_news(choice))
        put_chunk(x, g, task);
    if (event->kind != INFER_EVENT_FINISHED)
        return INFER_OK;

    count_choice(g, task, event);
    g->finish_reasons[task] = event->finish_reason != INFER_FINISH_STOP ? "length"
                              : dialect->stop_reason                    ? dialect->stop_reason(choice)
                                                                        : "stop";
    if (x->streams)
        put_chunk(x, g, task);
    return INFER_OK;
}
