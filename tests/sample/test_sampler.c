/* The sampler against a plain reference: long doubles, a full sort, and one stage after another. */
#include "support/support.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "sample/sampler.h"

enum {
    N_SMALL = 45, /* ends inside a block */
    N_LARGE = 262147,
    N_DRAWS = 20000
};

static float large_logits[N_LARGE];

static void fill_logits(float *logits, int32_t n, float spread, unsigned short seed) {
    unsigned short state[3] = {seed, 1, 2};
    for (int32_t i = 0; i < n; i++)
        logits[i] = spread * (float)(erand48(state) + erand48(state) + erand48(state) - 1.5);
}

static sampler *create(int32_t n_vocab) {
    sampler *sampler;
    infer_error error;
    assert_ok(infer_sampler_create(&sampler, n_vocab, NULL, &error), error);
    return sampler;
}

static infer_token choose(infer_sampling sampling, const float *logits, int32_t n_vocab,
                          const infer_token *history, size_t n_history) {
    sampler *sampler = create(n_vocab);
    infer_token token = infer_sampler_choose(sampler, &sampling, logits, history, n_history);
    infer_sampler_free(sampler);
    return token;
}

static int compare_ranks(const void *left, const void *right) {
    const infer_logprob *a = left, *b = right;
    return a->logprob != b->logprob ? (a->logprob < b->logprob ? 1 : -1) : a->token - b->token;
}

static infer_logprob *rank(const float *logits, int32_t n) {
    infer_logprob *ranked = infer_alloc(NULL, (size_t)n, sizeof *ranked);
    for (int32_t i = 0; i < n; i++)
        ranked[i] = (infer_logprob){i, logits[i]};
    qsort(ranked, (size_t)n, sizeof *ranked, compare_ranks);
    return ranked;
}

static long double sum_exp(const infer_logprob *ranked, int32_t n, long double temperature) {
    long double sum = 0;
    for (int32_t i = 0; i < n; i++)
        sum += expl(((long double)ranked[i].logprob - ranked[0].logprob) / temperature);
    return sum;
}

/* Each token's probability. */
static double *reference(infer_sampling sampling, const float *logits, int32_t n_vocab) {
    infer_logprob *ranked = rank(logits, n_vocab);
    int32_t n = sampling.top_k > 0 && sampling.top_k < n_vocab ? sampling.top_k : n_vocab;
    if (sampling.top_p > 0 && sampling.top_p < 1) {
        long double needed = sampling.top_p * sum_exp(ranked, n, 1);
        for (n = 0; needed > 0; n++)
            needed -= expl(ranked[n].logprob - ranked[0].logprob);
    }
    while (expl(ranked[n - 1].logprob - ranked[0].logprob) < sampling.min_p)
        n--;
    double *probabilities = infer_alloc(NULL, (size_t)n_vocab, sizeof *probabilities);
    long double total = sum_exp(ranked, n, sampling.temperature);
    for (int32_t i = 0; i < n; i++)
        probabilities[ranked[i].token] =
            (double)(expl((ranked[i].logprob - ranked[0].logprob) / sampling.temperature) / total);
    infer_release(NULL, ranked);
    return probabilities;
}

/* The tokens drawn are exactly those that the reference allows, in its proportions. */
static void check_distribution(infer_sampling sampling, const float *logits, int32_t n_vocab, int n_draws,
                               bool vary_position) {
    static const infer_token history[N_DRAWS];
    double *probabilities = reference(sampling, logits, n_vocab);
    int *counts = infer_alloc(NULL, (size_t)n_vocab, sizeof *counts);
    sampler *sampler = create(n_vocab);
    for (int i = 0; i < n_draws; i++) {
        sampling.seed = vary_position ? 7 : (uint64_t)i;
        infer_token token = infer_sampler_choose(sampler, &sampling, logits, history, vary_position ? i : 3);
        assert_in_range(token, 0, n_vocab - 1);
        counts[token]++;
    }
    double chi_square = 0, freedom = -1;
    for (int32_t i = 0; i < n_vocab; i++) {
        double expected = probabilities[i] * n_draws;
        if (expected == 0 ? counts[i] > 0 : expected > 15 && counts[i] == 0)
            fail_msg("token %d: drawn %d times, expected %g", i, counts[i], expected);
        if (expected >= 5) {
            chi_square += (counts[i] - expected) * (counts[i] - expected) / expected;
            freedom++;
        }
    }
    /* By the Laurent-Massart bound, a right sampler exceeds this with probability below e^-9. */
    assert_true(freedom >= 0);
    assert_true(chi_square <= freedom + 2 * sqrt(9 * freedom) + 2 * 9);
    infer_sampler_free(sampler);
    infer_release(NULL, counts);
    infer_release(NULL, probabilities);
}

static void test_draws_follow_the_reference(void **state) {
    (void)state;
    static const infer_sampling cases[] = {
        {.temperature = 1},
        {.temperature = 0.4f},
        {.temperature = 3, .top_k = 1},
        {.temperature = 3, .top_k = 7},
        {.temperature = 3, .top_k = 1000, .top_p = 1},
        {.temperature = 5, .top_p = 0.7f}, /* the filters must not see the temperature */
        {.temperature = 5, .top_p = 1e-30f},
        {.temperature = 5, .min_p = 0.2f},
        {.temperature = 5, .min_p = 1},
        {.temperature = 2, .top_k = 10, .top_p = 0.7f},   /* top-p sees what top-k left */
        {.temperature = 2, .top_p = 0.6f, .min_p = 0.1f}, /* but not what min-p leaves */
        {.temperature = 2, .top_p = 0.99f, .min_p = 0.3f},
        {.temperature = 0.8f, .top_k = 40, .top_p = 0.95f, .min_p = 0.05f},
    };
    float logits[N_SMALL];
    for (size_t i = 0; i < COUNT(cases); i++) {
        fill_logits(logits, N_SMALL, 3, (unsigned short)i);
        logits[i] = -INFINITY;
        check_distribution(cases[i], logits, N_SMALL, N_DRAWS, false);
        check_distribution(cases[i], logits, N_SMALL, N_DRAWS, true);
    }
}

static void test_ties_keep_the_lower_tokens(void **state) {
    (void)state;
    const float flat[8] = {0};
    check_distribution((infer_sampling){.temperature = 1, .top_p = 0.5f}, flat, 8, 1000, false);
    check_distribution((infer_sampling){.temperature = 1, .top_k = 3}, flat, 8, 1000, false);
    assert_int_equal(choose((infer_sampling){0}, (float[]){1, 2, 2, 0}, 4, NULL, 0), 1);
}

/* Half of the mass lies in a tail that top-p must count although it never looks at it again. */
static void test_top_p_counts_a_long_tail(void **state) {
    (void)state;
    enum {
        N = 20011
    };
    fill_logits(large_logits, N, 1, 5);
    for (int i = 0; i < 8; i++)
        large_logits[N - 1 - 2000 * i] = 8.2f - 0.1f * (float)i;
    check_distribution((infer_sampling){.temperature = 1, .top_p = 0.3f}, large_logits, N, 300, false);
}

static void test_flat_nucleus_of_a_large_vocabulary(void **state) {
    (void)state;
    memset(large_logits, 0, sizeof large_logits);
    for (uint64_t seed = 0; seed < 8; seed++) {
        infer_sampling sampling = {.seed = seed, .temperature = 1, .top_p = 0.125f};
        assert_in_range(choose(sampling, large_logits, N_LARGE, NULL, 0), 0, N_LARGE / 8);
    }
}

static void test_penalties(void **state) {
    (void)state;
    static const struct {
        infer_sampling sampling;
        float logit,
            penalized; /* of token 1, which the history holds 3 times: 2 within 64 tokens, 1 within 2 */
    } cases[] = {
        {{.repeat_penalty = 2}, 6, 3},
        {{.repeat_penalty = 2}, -6, -12},
        {{.presence_penalty = 0.5f}, 6, 5.5f},
        {{.presence_penalty = -0.5f}, 6, 6.5f},
        {{.frequency_penalty = 1}, 6, 4},
        {{.frequency_penalty = 1, .penalty_window = -1}, 6, 3},
        {{.frequency_penalty = 1, .penalty_window = 1000}, 6, 3},
        {{.frequency_penalty = 1, .penalty_window = 2}, 6, 5},
        {{.frequency_penalty = 1, .penalty_window = 1}, 6, 6},
        {{.repeat_penalty = 2, .presence_penalty = 0.5f, .frequency_penalty = 1}, 6, 0.5f},
        {{.frequency_penalty = 1, .penalty_window = 1, .counted_from = 1}, 6, 4},
        {{.frequency_penalty = 1, .counted_from = 2}, 6, 5},
        {{.repeat_penalty = 2, .presence_penalty = 1, .counted_from = 64}, 6, 3},
        {{.repeat_penalty = 2, .presence_penalty = 1, .penalty_window = 1, .counted_from = 1}, 6, 5},
        {{.presence_penalty = 1, .counted_from = 1000}, 6, 6},
    };
    infer_token history[65];
    for (size_t i = 0; i < COUNT(history); i++)
        history[i] = i == 0 || i == 1 || i == 63 ? 1 : 2;
    for (size_t i = 0; i < COUNT(cases); i++) {
        /* Token 0 wins a tie, and loses from one step lower. */
        float logits[3] = {cases[i].penalized, cases[i].logit, -INFINITY};
        assert_int_equal(choose(cases[i].sampling, logits, 3, history, COUNT(history)), 0);
        logits[0] = nextafterf(logits[0], -INFINITY);
        assert_int_equal(choose(cases[i].sampling, logits, 3, history, COUNT(history)), 1);
    }
}

static void test_extreme_settings_still_choose(void **state) {
    (void)state;
    const float logits[] = {-FLT_MAX, 3e38f, 5, -INFINITY};
    const infer_token history[] = {0, 1, 2, 3};
    static const infer_sampling cases[] = {
        {.temperature = FLT_TRUE_MIN},
        {.temperature = FLT_MAX, .top_k = 3},
        {.temperature = 1, .repeat_penalty = FLT_TRUE_MIN, .top_p = 0.5f},
        {.temperature = 1, .repeat_penalty = FLT_MAX, .frequency_penalty = FLT_MAX, .min_p = FLT_TRUE_MIN},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_in_range(choose(cases[i], logits, 4, history, 4), 0, 2);
}

static void test_broken_logits_choose_nothing(void **state) {
    (void)state;
    float logits[N_SMALL];
    for (int i = 0; i < 2 * N_SMALL; i++) {
        fill_logits(logits, N_SMALL, 3, 1);
        logits[i / 2] = i % 2 ? NAN : INFINITY;
        infer_sampling penalizing = {.temperature = 1, .repeat_penalty = 2};
        assert_int_equal(choose((infer_sampling){0}, logits, N_SMALL, NULL, 0), -1);
        assert_int_equal(choose(penalizing, logits, N_SMALL, &(infer_token){i / 2}, 1), -1);
        assert_true(isnan(infer_log_sum_exp(logits, N_SMALL)));
    }
    assert_int_equal(choose((infer_sampling){0}, (float[]){-INFINITY, -INFINITY}, 2, NULL, 0), -1);
}

static void test_log_probabilities(void **state) {
    (void)state;
    static const int32_t sizes[] = {1, 2, 31, 32, 33, 64, 1000, N_LARGE};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        for (int spread = 1; spread <= 100; spread *= 10) {
            int32_t n = sizes[i], n_top = n < 32 ? n : 32;
            fill_logits(large_logits, n, (float)spread, (unsigned short)i);
            if (n > 2)
                large_logits[n / 2] = -INFINITY;
            infer_logprob top[32], *ranked = rank(large_logits, n);
            double expected = (double)(ranked[0].logprob + logl(sum_exp(ranked, n, 1)));
            assert_true(fabs(infer_log_sum_exp(large_logits, n) - expected) < 1e-6);
            assert_int_equal(choose((infer_sampling){0}, large_logits, n, NULL, 0), ranked[0].token);
            infer_top_logprobs(top, n_top, large_logits, n, expected);
            for (int32_t j = 0; j < n_top; j++) {
                assert_int_equal(top[j].token, ranked[j].token);
                assert_true(top[j].logprob == (float)(ranked[j].logprob - expected));
            }
            infer_release(NULL, ranked);
        }
    }
}

static void test_settings_out_of_range_are_named(void **state) {
    (void)state;
    static const struct {
        infer_sampling sampling;
        const char *field;
    } cases[] = {
        {{.temperature = -1}, "temperature"},
        {{.temperature = NAN}, "temperature"},
        {{.top_k = -1}, "top_k"},
        {{.top_p = 1.5f}, "top_p"},
        {{.min_p = -0.1f}, "min_p"},
        {{.repeat_penalty = -1}, "repeat_penalty"},
        {{.presence_penalty = INFINITY}, "presence_penalty"},
        {{.frequency_penalty = NAN}, "frequency_penalty"},
        {{.penalty_window = -2}, "penalty_window"},
    };
    infer_error error;
    for (size_t i = 0; i < COUNT(cases); i++) {
        assert_int_equal(infer_sampling_check(&cases[i].sampling, &error), INFER_ERROR_ARGUMENT);
        assert_contains(error.message, cases[i].field);
    }
    assert_ok(infer_sampling_check(&(infer_sampling){0}, &error), error);
}

/* Coarse logits tie often, and the history favours the likeliest tokens, as a real one does. */
static void test_the_highest_logits_give_the_same_token(void **state) {
    (void)state;
    enum {
        N_VOCAB = 200,
        N_HISTORY = 30
    };
    sampler *sampler = create(N_VOCAB);
    unsigned short seed[3] = {4, 5, 6};
    for (int trial = 0; trial < 5000; trial++) {
        float logits[N_VOCAB];
        fill_logits(logits, N_VOCAB, 4, (unsigned short)trial);
        for (int32_t i = 0; i < N_VOCAB; i++)
            logits[i] = trial % 7 == 0 && i % 50 > 0 ? -INFINITY : trial % 2 ? roundf(logits[i]) : logits[i];
        infer_logprob *ranked = rank(logits, N_VOCAB);
        top_logit top[N_VOCAB];
        for (int32_t i = 0; i < N_VOCAB; i++)
            top[i] = (top_logit){ranked[i].token, ranked[i].logprob};
        infer_release(NULL, ranked);
        infer_token history[N_HISTORY];
        for (int32_t i = 0; i < N_HISTORY; i++)
            history[i] = top[trial % 3 ? nrand48(seed) % 40 : N_HISTORY - 1 - i].token;

        const infer_sampling sampling = {.seed = (uint64_t)trial,
                                         .temperature = (float)(nrand48(seed) % 4),
                                         .top_k = 1 + (int32_t)(nrand48(seed) % 12),
                                         .top_p = (float)(nrand48(seed) % 5) / 4,
                                         .min_p = (float)(nrand48(seed) % 3) / 20,
                                         .repeat_penalty = (float)(nrand48(seed) % 4),
                                         .presence_penalty = (float)(nrand48(seed) % 2) * 9,
                                         .frequency_penalty = (float)(nrand48(seed) % 2),
                                         .penalty_window = (int32_t)(nrand48(seed) % 20) - 1};
        const int32_t n_top = infer_sampler_top_needed(sampler, &sampling, N_HISTORY);
        assert_in_range(n_top, 1, sampling.top_k + 64);
        const infer_token found =
            infer_sampler_choose_from_top(sampler, &sampling, top, n_top, history, N_HISTORY);
        assert_int_equal(found, infer_sampler_choose(sampler, &sampling, logits, history, N_HISTORY));
    }
    const float broken[] = {NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < COUNT(broken); i++)
        assert_int_equal(infer_sampler_choose_from_top(sampler, &(infer_sampling){0},
                                                       &(top_logit){3, broken[i]}, 1, NULL, 0),
                         -1);
    infer_sampler_free(sampler);
}

static void test_settings_that_reach_any_token_need_all_logits(void **state) {
    (void)state;
    const infer_sampling settings[] = {{.temperature = 1, .top_p = 0.5f},
                                       {.temperature = 1, .top_k = N_SMALL},
                                       {.repeat_penalty = 0.9f},
                                       {.presence_penalty = -0.1f},
                                       {.frequency_penalty = -0.1f}};
    sampler *sampler = create(N_SMALL);
    for (size_t i = 0; i < COUNT(settings); i++)
        assert_int_equal(infer_sampler_top_needed(sampler, &settings[i], 10), INT32_MAX);
    assert_int_equal(infer_sampler_top_needed(sampler, &(infer_sampling){.repeat_penalty = 2}, 100), N_SMALL);
    const infer_sampling counting = {.presence_penalty = 1, .penalty_window = 1, .counted_from = 70};
    assert_int_equal(infer_sampler_top_needed(sampler, &counting, 100), 31);
    infer_sampler_free(sampler);
}

static infer_status attempt_create(const infer_allocator *allocator, void *user) {
    (void)user;
    sampler *sampler;
    infer_status status = infer_sampler_create(&sampler, 100, allocator, NULL);
    infer_sampler_free(sampler);
    return status;
}

static void test_allocation_failures(void **state) {
    (void)state;
    sweep_allocation_failures(attempt_create, NULL);
}

static void biases_have_a_limit(void **state) {
    (void)state;
    const infer_sampling sampling = {.n_logit_biases = (1 << 20) + 1};
    infer_error error;
    assert_int_equal(infer_sampling_check_biases(&sampling, 10, &error), INFER_ERROR_ARGUMENT);
    assert_contains(error.message, "at most 1048576");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_draws_follow_the_reference),
        cmocka_unit_test(test_ties_keep_the_lower_tokens),
        cmocka_unit_test(test_top_p_counts_a_long_tail),
        cmocka_unit_test(test_flat_nucleus_of_a_large_vocabulary),
        cmocka_unit_test(test_penalties),
        cmocka_unit_test(test_extreme_settings_still_choose),
        cmocka_unit_test(test_broken_logits_choose_nothing),
        cmocka_unit_test(test_log_probabilities),
        cmocka_unit_test(test_settings_out_of_range_are_named),
        cmocka_unit_test(test_the_highest_logits_give_the_same_token),
        cmocka_unit_test(test_settings_that_reach_any_token_need_all_logits),
        cmocka_unit_test(biases_have_a_limit),
        cmocka_unit_test(test_allocation_failures),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
