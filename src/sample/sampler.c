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
    DEFAULT_PENALTY_WINDOW = 64,
    MAX_BIASES = 1 << 20,
    MAX_TRIED_TOP_K = 256, /* beyond it, a mask is cheaper than trying the best tokens one by one */
    N_SPARE_TRIES = 32
};

typedef struct token_use {
    uint32_t count : 31;    /* for the presence and frequency penalties */
    uint32_t is_recent : 1; /* for the repeat penalty */
} token_use;

/* The arrays are [n_vocab]. They start uninitialized, so a stage that is off costs no memory. */
struct sampler {
    const infer_allocator *allocator;
    int32_t n_vocab;
    float *adjusted;           /* the logits after biases, penalties and a mask */
    token_use *uses;           /* by token */
    float *weights;            /* by token: its probability, up to a common factor */
    infer_logprob *candidates; /* the tokens still in the draw, with their logits */
};

infer_status infer_sampler_create(sampler **out, int32_t n_vocab, const infer_allocator *allocator,
                                  infer_error *error) {
    size_t n = (size_t)n_vocab;
    size_t token_bytes = 2 * sizeof(float) + sizeof(token_use) + sizeof(infer_logprob);
    sampler *self = *out = infer_alloc_aligned(allocator, sizeof *self + n * token_bytes, alignof(sampler));
    if (!self)
        return FAIL_MEMORY(error, "the sampler");
    *self = (sampler){.allocator = allocator, .n_vocab = n_vocab, .adjusted = (float *)(self + 1)};
    self->uses = (token_use *)(self->adjusted + n);
    self->weights = (float *)(self->uses + n);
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

infer_status infer_sampling_check_biases(const infer_sampling *sampling, int32_t n_vocab,
                                         infer_error *error) {
    if (sampling->n_logit_biases > MAX_BIASES)
        return FAIL(error, INFER_ERROR_ARGUMENT, "there may be at most %d logit biases", MAX_BIASES);
    if (sampling->n_logit_biases > 0 && !sampling->logit_biases)
        return FAIL(error, INFER_ERROR_ARGUMENT, "infer_sampling.logit_biases is NULL");
    for (size_t i = 0; i < sampling->n_logit_biases; i++) {
        const infer_logit_bias given = sampling->logit_biases[i];
        if (given.token < 0 || given.token >= n_vocab)
            return FAIL(error, INFER_ERROR_ARGUMENT,
                        "a logit bias names token %d, outside the vocabulary of %d", given.token, n_vocab);
        if (!(given.bias < INFINITY))
            return FAIL(error, INFER_ERROR_ARGUMENT,
                        "the logit bias of token %d must be finite, or -infinity", given.token);
    }
    return INFER_OK;
}

static bool has_penalties(const infer_sampling *sampling) {
    return (sampling->repeat_penalty != 0 && sampling->repeat_penalty != 1) ||
           sampling->presence_penalty != 0 || sampling->frequency_penalty != 0;
}

/* Where in the history the tokens begin that the repeat penalty sees. */
static size_t first_recent(const infer_sampling *sampling, size_t n_history) {
    const size_t window = sampling->penalty_window < 0    ? n_history
                          : sampling->penalty_window == 0 ? DEFAULT_PENALTY_WINDOW
                                                          : (size_t)sampling->penalty_window;
    return window < n_history ? n_history - window : 0;
}

/* Likewise for presence and frequency. */
static size_t first_counted(const infer_sampling *sampling, size_t n_history) {
    if (sampling->presence_penalty == 0 && sampling->frequency_penalty == 0)
        return n_history;
    return sampling->counted_from > 0 ? sampling->counted_from : first_recent(sampling, n_history);
}

static size_t first_penalized(const infer_sampling *sampling, size_t n_history) {
    const size_t recent = first_recent(sampling, n_history), counted = first_counted(sampling, n_history);
    return counted < recent ? counted : recent;
}

/* Sets `uses` for the tokens from first_penalized on, and returns that position. */
static size_t count_uses(sampler *self, const infer_sampling *sampling, const infer_token *history,
                         size_t n_history) {
    const size_t first = first_penalized(sampling, n_history);
    for (size_t i = first; i < n_history; i++)
        self->uses[history[i]] = (token_use){0};
    for (size_t i = first_recent(sampling, n_history); i < n_history; i++)
        self->uses[history[i]].is_recent = true;
    for (size_t i = first_counted(sampling, n_history); i < n_history; i++)
        self->uses[history[i]].count++;
    return first;
}

static float keep_finite(double logit) {
    return (float)(logit > FLT_MAX ? FLT_MAX : logit < -FLT_MAX ? -FLT_MAX : logit);
}

static float penalize(const infer_sampling *sampling, float raw, token_use use) {
    if ((use.count == 0 && !use.is_recent) || !isfinite(raw))
        return raw;
    double repeat = use.is_recent && sampling->repeat_penalty > 0 ? sampling->repeat_penalty : 1;
    double logit = raw > 0 ? raw / repeat : raw * repeat;
    if (use.count > 0)
        logit -= (double)use.count * sampling->frequency_penalty + sampling->presence_penalty;
    return keep_finite(logit);
}

static void apply_biases(sampler *self, const infer_sampling *sampling) {
    for (size_t i = 0; i < sampling->n_logit_biases; i++) {
        const infer_logit_bias given = sampling->logit_biases[i];
        if (given.token >= self->n_vocab) /* a draft model's vocabulary may be the shorter */
            continue;
        float *logit = &self->adjusted[given.token];
        if (isfinite(*logit))
            *logit = isfinite(given.bias) ? keep_finite((double)*logit + given.bias) : -INFINITY;
    }
}

static void apply_penalties(sampler *self, const infer_sampling *sampling, const infer_token *history,
                            size_t n_history) {
    for (size_t i = count_uses(self, sampling, history, n_history); i < n_history; i++) {
        const infer_token token = history[i];
        self->adjusted[token] = penalize(sampling, self->adjusted[token], self->uses[token]);
        self->uses[token] = (token_use){0}; /* so that it is penalized once */
    }
}

static const float *adjust(sampler *self, const infer_sampling *sampling, const float *logits,
                           const infer_token *history, size_t n_history) {
    if (!has_penalties(sampling) && sampling->n_logit_biases == 0)
        return logits;
    memcpy(self->adjusted, logits, (size_t)self->n_vocab * sizeof *logits);
    apply_biases(self, sampling);
    if (has_penalties(sampling))
        apply_penalties(self, sampling, history, n_history);
    return self->adjusted;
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

/* The candidates are the top k, best first. */
static infer_token choose_ranked(sampler *self, const infer_sampling *sampling, size_t n_history) {
    const infer_logprob best = self->candidates[0];
    if (sampling->temperature == 0)
        return best.token;
    return draw(self, sampling, filter_ranked(self, sampling, best.logprob), best, n_history);
}

/* ---- Under a grammar ---- */

/* Where a grammar is loose, as inside a string, the top k that it allows are among the first few of all, and
 * no mask is needed. Returns whether they are, and are now the candidates. */
static bool rank_allowed(sampler *self, const infer_sampling *sampling, matcher *m, const float *logits) {
    const int32_t k = sampling->temperature == 0  ? 1
                      : has_top_k(self, sampling) ? sampling->top_k
                                                  : INT32_MAX;
    if (k > MAX_TRIED_TOP_K)
        return false;
    const int32_t n_tried = 2 * k + N_SPARE_TRIES < self->n_vocab ? 2 * k + N_SPARE_TRIES : self->n_vocab;
    infer_logits_top(self->candidates, n_tried, logits, self->n_vocab);
    int32_t n = 0;
    for (int32_t i = 0; i < n_tried && n < k && self->candidates[i].logprob > -INFINITY; i++)
        if (infer_matcher_allows(m, self->candidates[i].token))
            self->candidates[n++] = self->candidates[i];
    return n == k;
}

static const float *apply_mask(sampler *self, const uint32_t *mask, const float *logits) {
    for (int32_t start = 0; start < self->n_vocab; start += 32) {
        const int32_t n = self->n_vocab - start < 32 ? self->n_vocab - start : 32;
        const uint32_t allowed = mask[start / 32];
        float *out = self->adjusted + start;
        if (allowed == 0) {
            for (int32_t i = 0; i < n; i++)
                out[i] = -INFINITY;
            continue;
        }
        memmove(out, logits + start, (size_t)n * sizeof *out);
        for (uint32_t left = ~allowed & UINT32_MAX >> (32 - n); left; left &= left - 1)
            out[__builtin_ctz(left)] = -INFINITY;
    }
    return self->adjusted;
}

infer_token infer_sampler_choose_matching(sampler *sampler, const infer_sampling *sampling, matcher *matcher,
                                          const float *raw, const infer_token *history, size_t n_history) {
    const float *logits = adjust(sampler, sampling, raw, history, n_history);
    infer_token best = infer_logits_argmax(logits, sampler->n_vocab);
    if (best < 0)
        return infer_logits_argmax(raw, sampler->n_vocab) < 0 ? NO_FINITE_LOGITS : NO_TOKEN_ALLOWED;
    if (matcher) {
        if (rank_allowed(sampler, sampling, matcher, logits))
            return choose_ranked(sampler, sampling, n_history);
        const uint32_t *mask = infer_matcher_mask(matcher);
        if (!mask)
            return NO_TOKEN_ALLOWED;
        logits = apply_mask(sampler, mask, logits);
        best = infer_logits_argmax(logits, sampler->n_vocab);
        if (best < 0)
            return NO_TOKEN_ALLOWED;
    }
    if (sampling->temperature == 0)
        return best;
    int32_t n = filter(sampler, sampling, logits, logits[best]);
    return draw(sampler, sampling, n, (infer_logprob){best, logits[best]}, n_history);
}

infer_token infer_sampler_choose(sampler *sampler, const infer_sampling *sampling, const float *logits,
                                 const infer_token *history, size_t n_history) {
    return infer_sampler_choose_matching(sampler, sampling, NULL, logits, history, n_history);
}

/* ---- From the highest logits alone ---- */

/* If penalties only lower logits, and those of at most w tokens, then k of the top k + w are untouched, and
 * still rank before every token that is not listed. */
int32_t infer_sampler_top_needed(const sampler *sampler, const infer_sampling *sampling, size_t n_history) {
    const bool is_greedy = sampling->temperature == 0;
    const bool may_raise = (sampling->repeat_penalty > 0 && sampling->repeat_penalty < 1) ||
                           sampling->presence_penalty < 0 || sampling->frequency_penalty < 0;
    if (may_raise || sampling->n_logit_biases > 0 || !(is_greedy || has_top_k(sampler, sampling)))
        return INT32_MAX;
    const size_t n = (is_greedy ? 1 : (size_t)sampling->top_k) +
                     (has_penalties(sampling) ? n_history - first_penalized(sampling, n_history) : 0);
    return n < (size_t)sampler->n_vocab ? (int32_t)n : sampler->n_vocab;
}

infer_token infer_sampler_choose_from_top(sampler *sampler, const infer_sampling *sampling,
                                          const top_logit *top, int32_t n_top, const infer_token *history,
                                          size_t n_history) {
    if (!isfinite(top[0].logit))
        return NO_FINITE_LOGITS;
    for (int32_t i = 0; i < n_top; i++)
        sampler->uses[top[i].token] = (token_use){0};
    if (has_penalties(sampling))
        count_uses(sampler, sampling, history, n_history);

    infer_logprob *ranked = sampler->candidates;
    for (int32_t i = 0; i < n_top; i++) { /* an insertion sort, as only the penalties disturb the order */
        const infer_logprob next = {top[i].token,
                                    penalize(sampling, top[i].logit, sampler->uses[top[i].token])};
        int32_t at = i;
        for (; at > 0 && ranks_before(next, ranked[at - 1]); at--)
            ranked[at] = ranked[at - 1];
        ranked[at] = next;
    }
    return choose_ranked(sampler, sampling, n_history);
}
