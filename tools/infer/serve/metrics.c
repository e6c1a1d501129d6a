#include "metrics.h"

#include "base/memory.h"

static const double bucket_ends[N_BUCKETS - 1] = {0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60};

void histogram_add(histogram *h, double seconds) {
    size_t bucket = 0;
    while (bucket < COUNT(bucket_ends) && seconds > bucket_ends[bucket])
        bucket++;
    h->counts[bucket]++;
    h->sum += seconds;
}

void metrics_publish(metrics *m, const engine_metrics *latest) {
    pthread_mutex_lock(&m->lock);
    m->published = *latest;
    pthread_mutex_unlock(&m->lock);
}

static void put_heading(writer *w, const char *name, const char *type, const char *help) {
    put_format(w, "# HELP infer_%s %s\n# TYPE infer_%s %s\n", name, help, name, type);
}

static void put_histogram(writer *w, const char *name, const char *help, const histogram *h) {
    put_heading(w, name, "histogram", help);
    unsigned long long count = 0;
    for (size_t i = 0; i < COUNT(bucket_ends); i++) {
        count += h->counts[i];
        put_format(w, "infer_%s_bucket{le=\"%g\"} %llu\n", name, bucket_ends[i], count);
    }
    count += h->counts[N_BUCKETS - 1];
    put_format(w, "infer_%s_bucket{le=\"+Inf\"} %llu\n", name, count);
    put_format(w, "infer_%s_sum %.15g\ninfer_%s_count %llu\n", name, h->sum, name, count);
}

void put_metrics(writer *w, metrics *m) {
    pthread_mutex_lock(&m->lock);
    const engine_metrics e = m->published;
    pthread_mutex_unlock(&m->lock);
    const infer_engine_stats *stats = &e.engine;
    const struct {
        const char *name, *help;
        double value;
    } values[] = {
        {"prompt_tokens_total", "Tokens of prompts, cached or not.", (double)e.n_prompt_tokens},
        {"cached_tokens_total", "Tokens of prompts that were not read again.", (double)e.n_cached_tokens},
        {"generated_tokens_total", "Tokens of replies.", (double)e.n_generated_tokens},
        {"drafted_tokens_total", "Guesses that were checked.", (double)stats->n_drafted_tokens},
        {"accepted_tokens_total", "Guesses that were right.", (double)stats->n_accepted_tokens},
        {"steps_total", "Steps of the engine.", (double)e.n_steps},
        {"step_seconds_total", "Time spent in them.", e.step_seconds},
        {"abandoned_requests_total", "Requests cancelled in the engine for lack of a client.",
         (double)e.n_abandoned},
        {"slow_readers_total", "Streams closed because too much went unread.", (double)m->n_slow_readers},
        {"requests_in_flight", "Requests that are read and not fully answered.", m->n_in_flight},
        {"body_bytes", "Received for requests that are not over.", (double)m->body_bytes},
        {"reply_bytes", "Reserved for unsent replies that are not streamed.", (double)m->reply_bytes},
        {"sequences_running", "Sequences that hold cache.", stats->n_running},
        {"sequences_waiting", "Sequences queued in the engine.", stats->n_requests - stats->n_running},
        {"cache_used_bytes", "Cache that running sequences hold.",
         (double)(stats->cache_bytes - stats->kept_cache_bytes)},
        {"cache_kept_bytes", "Cache that is kept only for reuse.", (double)stats->kept_cache_bytes},
    };
    for (size_t i = 0; i < COUNT(values); i++) {
        const bool is_counter = str_ends_with(str_from(values[i].name), str_from("_total"));
        put_heading(w, values[i].name, is_counter ? "counter" : "gauge", values[i].help);
        put_format(w, "infer_%s %.15g\n", values[i].name, values[i].value);
    }
    put_heading(w, "responses_total", "counter", "Responses by status.");
    for (int status = 0; status < N_STATUSES; status++)
        if (m->n_responses[status] > 0)
            put_format(w, "infer_responses_total{status=\"%d\"} %llu\n", status,
                       (unsigned long long)m->n_responses[status]);
    put_histogram(w, "time_to_first_token_seconds", "From a request's arrival to a sequence's first token.",
                  &e.first_token);
}
