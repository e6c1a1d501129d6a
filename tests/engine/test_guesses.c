/* Without a model: finding n-grams, and choosing which guesses to draft. */
#include "base/memory.h"
#include "engine/guesses.h"
#include "engine/ngrams.h"
#include "support/support.h"

/* ---- N-grams ---- */

static infer_token *random_text(int32_t n_tokens, uint32_t n_kinds) {
    infer_token *tokens = infer_alloc(NULL, (size_t)n_tokens, sizeof *tokens);
    assert_non_null(tokens);
    uint64_t state = n_kinds;
    for (int32_t i = 0; i < n_tokens; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        tokens[i] = (infer_token)((state >> 33) % n_kinds);
    }
    return tokens;
}

static int32_t match_length(const infer_token *tokens, int32_t n_tokens, int32_t distance) {
    int32_t first = n_tokens;
    while (first > distance && tokens[first - 1] == tokens[first - 1 - distance])
        first--;
    return n_tokens - first < MIN_NGRAM ? 0 : n_tokens - first < MAX_NGRAM ? n_tokens - first : MAX_NGRAM;
}

static void the_longest_match_is_found_as_the_text_grows(void **state) {
    (void)state;
    infer_token *tokens = random_text(2500, 20);
    memcpy(tokens + 2200, tokens + 7, 60 * sizeof *tokens);
    ngram_index index = {0};
    for (int32_t n = 1; n <= 2500; n += 1 + n % 3) {
        int32_t longest = 0;
        for (int32_t distance = 1; distance < n; distance++)
            longest =
                match_length(tokens, n, distance) > longest ? match_length(tokens, n, distance) : longest;
        const ngram_match match = infer_ngrams_find(&index, tokens, n, NULL);
        assert_int_equal(match.length, longest);
        assert_true(longest == 0 || match_length(tokens, n, match.distance) == longest);
    }
    infer_ngrams_release(&index, NULL);
    infer_release(NULL, tokens);
}

/* With two kinds of token, every chain is far longer than a search follows it. */
static void a_passage_is_followed_through_common_pairs(void **state) {
    (void)state;
    infer_token *tokens = random_text(3000, 2);
    tokens[0] = tokens[1] = 9;
    memcpy(tokens + 2000, tokens, 1000 * sizeof *tokens);
    ngram_index index = {0};
    for (int32_t n = 2002; n <= 3000; n++)
        assert_int_equal(infer_ngrams_find(&index, tokens, n, NULL).distance, 2000);
    infer_ngrams_release(&index, NULL);
    infer_release(NULL, tokens);
}

static void the_index_of_a_stream_stops_growing(void **state) {
    (void)state;
    const int32_t n = 2 * NGRAM_WINDOW + 500;
    infer_token *tokens = random_text(n, 1u << 30);
    memcpy(tokens + n - 200, tokens + 10, 100 * sizeof *tokens);
    memcpy(tokens + n - 100, tokens + n - NGRAM_WINDOW + 10, 100 * sizeof *tokens);
    ngram_index index = {0};
    for (int32_t length = 1000; length < n - 200; length += 100000)
        assert_int_equal(infer_ngrams_find(&index, tokens, length, NULL).length, 0);
    assert_int_equal(infer_ngrams_find(&index, tokens, n - 100, NULL).length, 0);
    assert_int_equal(infer_ngrams_find(&index, tokens, n, NULL).distance, NGRAM_WINDOW - 110);
    assert_int_equal(index.capacity, NGRAM_WINDOW);
    infer_ngrams_release(&index, NULL);
    infer_release(NULL, tokens);
}

/* ---- Drafts ---- */

static guesses assuming(float share) {
    guesses g;
    infer_guesses_init(&g, (float[N_GRADES]){share});
    return g;
}

/* A step of `n_rows` in which the guesses are all right or all wrong. Returns how many were drafted. */
static int32_t take_step(guesses *g, int32_t n_rows, int32_t n_rows_at_stake, bool are_right) {
    static const infer_token text[MAX_DRAFT_TOKENS + 1] = {0};
    step_outlook outlook = infer_outlook_of(n_rows, 20, 0.3f);
    infer_guesses_begin_step(g, MAX_DRAFT_TOKENS, n_rows_at_stake);
    while (infer_guesses_add(g, &outlook, !are_right, 0))
        continue;
    const int32_t n_drafted = g->n_drafted;
    infer_guesses_learn(g, text, are_right ? n_drafted + 1 : 1);
    return n_drafted;
}

/* The best length of a draft whose tokens are each right with this chance, by trying them all. */
static int32_t best_length(double share, int32_t n_rows) {
    int32_t best = 0;
    double n_tokens = n_rows, chance = 1, best_speed = 0;
    for (int32_t length = 0; length <= 20; length++) {
        const double speed = n_tokens / (1 + 0.3 * (n_rows - 1 + length));
        best = speed > best_speed ? length : best;
        best_speed = speed > best_speed ? speed : best_speed;
        n_tokens += chance *= share;
    }
    return best;
}

static void a_draft_has_the_length_that_promises_most(void **state) {
    (void)state;
    static const float shares[] = {0.1f, 0.29f, 0.31f, 0.6f, 0.8f, 0.93f, 0.97f, 1};
    static const int32_t batches[] = {1, 2, 8, 32, 400};
    for (size_t i = 0; i < COUNT(shares) * COUNT(batches); i++) {
        guesses g = assuming(shares[i % COUNT(shares)]);
        const int32_t n_rows = batches[i / COUNT(shares)];
        assert_int_equal(take_step(&g, n_rows, 0, true), best_length(shares[i % COUNT(shares)], n_rows));
    }
}

static void drafts_stop_when_they_fail_and_return_when_they_would_not(void **state) {
    (void)state;
    guesses g = assuming(0.9f);
    int32_t n_wasted = 0, n_drafted = 0;
    for (int32_t i = 0; i < 1000; i++)
        n_wasted += take_step(&g, 1, 0, false);
    assert_in_range(n_wasted, 1, 25);
    for (int32_t i = 0; i < 40; i++)
        n_drafted = take_step(&g, 1, 0, true);
    assert_int_equal(n_drafted, 20);
}

static void a_recurrent_state_catches_up_before_too_much_is_at_stake(void **state) {
    (void)state;
    guesses fresh = assuming(0.7f), behind = fresh;
    assert_true(take_step(&fresh, 1, 1, true) > 0);
    assert_int_equal(take_step(&behind, 1, 6, true), 0);
}

static void a_costly_source_is_tried_ever_more_seldom(void **state) {
    (void)state;
    guesses g = assuming(0.9f);
    int32_t n_tried[2] = {0};
    for (int32_t i = 0; i < 2000; i++) {
        const step_outlook outlook = infer_outlook_of(1, 20, 0.3f);
        infer_guesses_begin_step(&g, 8, 0);
        if (infer_guesses_are_worth_making(&g, &outlook, 0.3f)) {
            take_step(&g, 1, 0, false);
            n_tried[i / 1000]++;
        }
    }
    assert_in_range(n_tried[0], 1, 25);
    assert_in_range(n_tried[1], 1, n_tried[0] / 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_longest_match_is_found_as_the_text_grows),
        cmocka_unit_test(a_passage_is_followed_through_common_pairs),
        cmocka_unit_test(the_index_of_a_stream_stops_growing),
        cmocka_unit_test(a_draft_has_the_length_that_promises_most),
        cmocka_unit_test(drafts_stop_when_they_fail_and_return_when_they_would_not),
        cmocka_unit_test(a_recurrent_state_catches_up_before_too_much_is_at_stake),
        cmocka_unit_test(a_costly_source_is_tried_ever_more_seldom),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
