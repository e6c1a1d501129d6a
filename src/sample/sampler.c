/* Top-k, top-p and min-p each keep a prefix of the tokens ranked by logit, so their result is the shortest of
 * three prefixes, and they can be applied in whatever order is cheapest. */
#include "sample/sampler.h"

#include <float.h>
#include <math.h>
#include <stdalign.h>
#include <stdbool.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "sample/logits.h"

enum {
    DEFAULT_PENALTY_WINDOW = 64
};

/* The arrays are [n_vocab]. They start uninitialized, so a stage that is off costs no memory. */
struct sampler {
    const infer_allocator *allocator;
    int32_t n_vocab;
    float *penalized;          /* the logits after penalties */
    uint32_t *n_recent;        /* by token: its occurrences in the penalty window */
    float *weights;            /* by token: its probability, up to a common factor */
    infer_logprob *candidates; /* the tokens still in the draw, with their logits */
};

infer_status infer_sampler_create(sampler **out, int32_t n_vocab, const infer_allocator *allocator,
                                  infer_error *error) {
    size_t n = (size_t)n_vocab;
    size_t token_bytes = 2 * sizeof(float) + sizeof(uint32_t) + sizeof(infer_logprob);
    sampler *self = *out = infer_alloc_aligned(allocator, sizeof *self + n * token_bytes, alignof(sampler));
    if (!self)
        return FAIL_MEMORY(error, "the sampler");
    *self = (sampler){.allocator = allocator, .n_vocab = n_vocab, .penalized = (float *)(self + 1)};
    self->n_recent = (uint32_t *)(self->penalized + n);
    self->weights = (float *)(self->n_recent + n);
    self->candidates = (infer_logprob *)(self->weights + n);
    return INFER_OK;
}

void infer_sampler_free(sampler *sampler) {
    if (sampler)
        infer_release(sampler->allocator, sampler);
}

infer_status infer_sampling_check(const infer_sampling *sampling, infer_error *error) {
    const struct {
        const char *name;
        double value, min, max;
        const char *range;
    } fields[] = {
        {"temperature", sampling->temperature, 0, FLT_MAX, "a finite number, 0 or more"},
        {"top_k", sampling->top_k, 0, INT32_MAX, "0 or more"},
        {"top_p", sampling->top_p, 0, 1, "from 0 to 1"},
        {"min_p", sampling->min_p, 0, 1, "from 0 to 1"},
        {"repeat_penalty", sampling->repeat_penalty, 0, FLT_MAX, "a finite number, 0 or more"},
        {"presence_penalty", sampling->presence_penalty, -FLT_MAX, FLT_MAX, "a finite number"},
        {"frequency_penalty", sampling->frequency_penalty, -FLT_MAX, FLT_MAX, "a finite number"},
        {"penalty_window", sampling->penalty_window, -1, INT32_MAX, "-1 or more"},
    };
    for (size_t i = 0; i < COUNT(fields); i++)
        if (!(fields[i].value >= fields[i].min && fields[i].value <= fields[i].max))
            return FAIL(error, INFER_ERROR_ARGUMENT, "%s must be %s", fields[i].name, fields[i].range);
    return INFER_OK;
}

static bool has_penalties(const infer_sampling *sampling) {
    return (sampling->repeat_penalty != 0 && sampling->repeat_penalty != 1) ||
           sampling->presence_penalty != 0 || sampling->frequency_penalty != 0;
}

static size_t penalty_window(const infer_sampling *sampling, size_t n_history) {
    return sampling->penalty_window < 0    ? n_history
           : sampling->penalty_window == 0 ? DEFAULT_PENALTY_WINDOW
                                           : (size_t)sampling->penalty_window;
}

/* Sets n_recent for the recent tokens, and returns where in the history they start. */
static size_t count_recent(sampler *self, const infer_sampling *sampling, const infer_token *history,
                           size_t n_history) {
    size_t window = penalty_window(sampling, n_history), first = window < n_history ? n_history - window : 0;
    for (size_t i = first; i < n_history; i++)
        self->n_recent[history[i]] = 0;
    for (size_t i = first; i < n_history; i++)
        self->n_recent[history[i]]++;
    return first;
}

static float penalize(const infer_sampling *sampling, float raw, uint32_t n_recent) {
    if (n_recent == 0 || !isfinite(raw))
        return raw;
    double repeat = sampling->repeat_penalty > 0 ? sampling->repeat_penalty : 1;
    double logit = raw > 0 ? raw / repeat : raw * repeat;
    logit -= (double)n_recent * sampling->frequency_penalty + sampling->presence_penalty;
    return (float)(logit > FLT_MAX ? FLT_MAX : logit < -FLT_MAX ? -FLT_MAX : logit);
}

static const float *apply_penalties(sampler *self, const infer_sampling *sampling, const float *logits,
                                    const infer_token *history, size_t n_history) {
    if (!has_penalties(sampling))
        return logits;
    memcpy(self->penalized, logits, (size_t)self->n_vocab * sizeof *logits);
    for (size_t i = count_recent(self, sampling, history, n_history); i < n_history; i++)
        self->penalized[history[i]] = penalize(sampling, logits[history[i]], self->n_recent[history[i]]);
    return self->penalized;
}

/* The SplitMix64 generator's output function. */
static uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

/* In [0, 1). The seed is scrambled first so that neighbouring seeds do not give shifted sequences. */
static double uniform(uint64_t seed, uint64_t index) {
    return (double)(scramble(scramble(seed) + (index + 1) * 0x9E3779B97F4A7C15) >> 11) * 0x1p-53;
}

/* Sets the weights of the first `n` candidates and returns their sum. */
static double weigh(sampler *self, int32_t n, float highest, float temperature) {
    double total = 0;
    for (int32_t i = 0; i < n; i++) {
        infer_logprob candidate = self->candidates[i];
        total += self->weights[candidate.token] = expf((candidate.logprob - highest) / temperature);
    }
    return total;
}

static void swap(infer_logprob *a, infer_logprob *b) {
    infer_logprob first = *a;
    *a = *b;
    *b = first;
}

/* Moves the fewest best candidates whose weights reach `mass` to the front, and counts them. This is
 * quickselect by weight: linear on average, where sorting a flat distribution would not be. */
static int32_t keep_nucleus(sampler *self, int32_t n, double mass) {
    infer_logprob *candidates = self->candidates;
    int32_t low = 0, high = n; /* those before `low` stay, and those from `high` on go */
    for (uint64_t round = 0; low < high && mass > 0; round++) {
        swap(&candidates[low + (int32_t)(uniform(0, round) * (high - low))], &candidates[high - 1]);
        infer_logprob pivot = candidates[high - 1];
        int32_t middle = low;
        double better_mass = 0;
        for (int32_t i = low; i < high - 1; i++) {
            if (ranks_before(candidates[i], pivot)) {
                better_mass += self->weights[candidates[i].token];
                swap(&candidates[i], &candidates[middle++]);
            }
        }
        swap(&candidates[middle], &candidates[high - 1]);
        if (better_mass >= mass) {
            high = middle;
        } else {
            mass -= better_mass + self->weights[pivot.token];
            low = middle + 1;
        }
    }
    return low;
}

static bool has_top_k(const sampler *self, const infer_sampling *sampling) {
    return sampling->top_k > 0 && sampling->top_k < self->n_vocab;
}

static bool has_top_p(const infer_sampling *sampling) {
    return sampling->top_p > 0 && sampling->top_p < 1;
}

static float lowest_logit(const infer_sampling *sampling, float highest) {
    return sampling->min_p > 0 ? highest + logf(sampling->min_p) : -FLT_MAX;
}

/* The candidates are the top k, best first. Keeps those that pass top-p and min-p, and counts them. */
static int32_t filter_ranked(sampler *self, const infer_sampling *sampling, float highest) {
    const float lowest = lowest_logit(sampling, highest);
    const double total = weigh(self, sampling->top_k, highest, 1);
    int32_t n = 0;
    while (n < sampling->top_k && self->candidates[n].logprob >= lowest)
        n++;
    return has_top_p(sampling) ? keep_nucleus(self, n, sampling->top_p * total) : n;
}

/* Fills the candidates with the tokens that pass top-k, top-p and min-p, and counts them. */
static int32_t filter(sampler *self, const infer_sampling *sampling, const float *logits, float highest) {
    if (has_top_k(self, sampling)) {
        infer_logits_top(self->candidates, sampling->top_k, logits, self->n_vocab);
        return filter_ranked(self, sampling, highest);
    }
    float lowest = lowest_logit(sampling, highest);
    double total = 0;
    if (has_top_p(sampling)) {
        /* A token of the nucleus and its inferiors hold more than 1 - p, so it holds more than
         * (1 - p) / n_vocab. Half of that leaves room for rounding. */
        total = infer_logits_sum_exp(logits, self->n_vocab, highest);
        lowest = fmaxf(lowest, highest + (float)log((1.0 - sampling->top_p) * total / self->n_vocab / 2));
    }
    int32_t n = 0;
    for (infer_token token = 0; token < self->n_vocab; token++)
        if (logits[token] >= lowest)
            self->candidates[n++] = (infer_logprob){token, logits[token]};
    if (!has_top_p(sampling))
        return n;
    weigh(self, n, highest, 1);
    return keep_nucleus(self, n, sampling->top_p * total);
}

static infer_token draw(sampler *self, const infer_sampling *sampling, int32_t n, infer_logprob best,
                        size_t n_history) {
    double left = uniform(sampling->seed, n_history) * weigh(self, n, best.logprob, sampling->temperature);
    for (int32_t i = 0; i < n; i++) {
        left -= self->weights[self->candidates[i].token];
        if (left < 0)
            return self->candidates[i].token;
    }
    return best.token; /* reached only by rounding */
}

infer_token infer_sampler_choose(sampler *sampler, const infer_sampling *sampling, const float *logits,
                                 const infer_token *history, size_t n_history) {
    logits = apply_penalties(sampler, sampling, logits, history, n_history);
    infer_token best = infer_logits_argmax(logits, sampler->n_vocab);
    if (best < 0 || sampling->temperature == 0)
        return best;
    int32_t n = filter(sampler, sampling, logits, logits[best]);
    return draw(sampler, sampling, n, (infer_logprob){best, logits[best]}, n_history);
}

/* ---- From the highest logits alone ---- */

/* If penalties only lower logits, and those of at most w tokens, then k of the top k + w are untouched, and
 * still rank before every token that is not listed. */
int32_t infer_sampler_top_needed(const sampler *sampler, const infer_sampling *sampling, size_t n_history) {
    const bool is_greedy = sampling->temperature == 0;
    const bool may_raise = (sampling->repeat_penalty > 0 && sampling->repeat_penalty < 1) ||
                           sampling->presence_penalty < 0 || sampling->frequency_penalty < 0;
    if (may_raise || !(is_greedy || has_top_k(sampler, sampling)))
        return INT32_MAX;
    const size_t n = (is_greedy ? 1 : (size_t)sampling->top_k) +
                     (has_penalties(sampling) ? penalty_window(sampling, n_history) : 0);
    return n < (size_t)sampler->n_vocab ? (int32_t)n : sampler->n_vocab;
}

infer_token infer_sampler_choose_from_top(sampler *sampler, const infer_sampling *sampling,
                                          const top_logit *top, int32_t n_top, const infer_token *history,
                                          size_t n_history) {
    if (!isfinite(top[0].logit))
        return -1;
    for (int32_t i = 0; i < n_top; i++)
        sampler->n_recent[top[i].token] = 0;
    if (has_penalties(sampling))
        count_recent(sampler, sampling, history, n_history);

    infer_logprob *ranked = sampler->candidates;
    for (int32_t i = 0; i < n_top; i++) { /* an insertion sort, as only the penalties disturb the order */
        const infer_logprob next = {top[i].token,
                                    penalize(sampling, top[i].logit, sampler->n_recent[top[i].token])};
        int32_t at = i;
        for (; at > 0 && ranks_before(next, ranked[at - 1]); at--)
            ranked[at] = ranked[at - 1];
        ranked[at] = next;
    }
    const infer_logprob best = ranked[0];
    if (sampling->temperature == 0)
        return best.token;
    return draw(sampler, sampling, filter_ranked(sampler, sampling, best.logprob), best, n_history);
}
