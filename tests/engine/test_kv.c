/* Sequences of pages: growing, forking and rolling back, for each kind of cache. */
#include "base/memory.h"
#include "fake_cache.h"

static const cache_spec full = {CACHE_FULL, 1, 1}, window = {CACHE_WINDOW, 1, 1, .window = 40},
                        recurrent = {CACHE_RECURRENT, 4, 1};

/* Two texts that part at position 50. */
static infer_token text[400], other_text[400];

static void grow(fake_cache *fake, kv_sequence *s, const infer_token *tokens, int32_t n_tokens) {
    uint64_t expected = fake->store.pool.bytes_in_use + infer_kv_bytes_to_reserve(s, n_tokens);
    assert_true(infer_kv_reserve(s, n_tokens));
    assert_int_equal(fake->store.pool.bytes_in_use, expected);
    fake_cache_run(fake, infer_kv_lists(s), tokens, infer_kv_length(s), n_tokens);
    infer_kv_commit(s, n_tokens);
}

static kv_sequence *start(fake_cache *fake, const cache_spec *cache, int32_t length) {
    fake_cache_init(fake, cache, 1);
    kv_sequence *s = infer_kv_create(&fake->store);
    grow(fake, s, text, length);
    return s;
}

static void finish(fake_cache *fake, kv_sequence *s) {
    infer_kv_free(s);
    fake_cache_release(fake);
}

static uint64_t pages_held(const fake_cache *fake) {
    return fake->store.pool.bytes_in_use / FAKE_PAGE_BYTES;
}

static void pages_held_follow_the_length(void **state) {
    (void)state;
    const cache_spec *caches[] = {&full, &window, &recurrent};
    for (size_t i = 0; i < COUNT(caches); i++) {
        fake_cache fake;
        kv_sequence *s = start(&fake, caches[i], 1);
        for (int32_t length = 2; length <= 200; length++) {
            grow(&fake, s, text, 1);
            int32_t n_begun = (length + 31) / 32, n_behind = length > 39 ? (length - 39) / 32 : 0;
            const int32_t expected[] = {n_begun, n_begun - n_behind, 1};
            assert_int_equal(pages_held(&fake), expected[i]);
            assert_int_equal(infer_kv_bytes_at(&fake.store, length), fake.store.pool.bytes_in_use);
        }
        finish(&fake, s);
    }
}

static void a_fork_copies_only_the_page_that_is_written(void **state) {
    (void)state;
    const cache_spec *caches[] = {&full, &window, &recurrent};
    for (size_t i = 0; i < COUNT(caches); i++) {
        fake_cache fake;
        kv_sequence *parent = start(&fake, caches[i], 50);
        const uint64_t n_before = pages_held(&fake);
        kv_sequence *child = infer_kv_fork(parent);
        assert_int_equal(pages_held(&fake), n_before);
        grow(&fake, child, other_text, 1);
        grow(&fake, parent, text, 1);
        assert_int_equal(pages_held(&fake), n_before + 1);
        grow(&fake, child, other_text, 100);
        grow(&fake, parent, text, 100);
        infer_kv_free(parent);
        grow(&fake, child, other_text, 1);
        finish(&fake, child);
    }
}

static void a_fork_rolls_back_without_harm_to_its_parent(void **state) {
    (void)state;
    for (int32_t length = 0; length <= 50; length++) {
        fake_cache fake;
        kv_sequence *parent = start(&fake, &full, 100), *child = infer_kv_fork(parent);
        assert_true(infer_kv_can_roll_back(child, length));
        infer_kv_roll_back(child, length);
        grow(&fake, child, other_text, 90);
        grow(&fake, parent, text, 1);
        grow(&fake, child, other_text, 1);
        infer_kv_free(parent);
        finish(&fake, child);
    }
}

static void a_window_rolls_back_as_far_as_its_pages_reach(void **state) {
    (void)state;
    fake_cache fake;
    kv_sequence *s = start(&fake, &window, 150); /* holds the slots from 96 on */
    assert_false(infer_kv_can_roll_back(s, 151));
    assert_false(infer_kv_can_roll_back(s, 96 + 38));
    assert_true(infer_kv_can_roll_back(s, 96 + 39));
    infer_kv_roll_back(s, 96 + 39);
    grow(&fake, s, text, 100);
    finish(&fake, s);
}

static void a_recurrent_state_cannot_roll_back(void **state) {
    (void)state;
    fake_cache fake;
    kv_sequence *s = start(&fake, &recurrent, 50);
    assert_false(infer_kv_can_roll_back(s, 49));
    assert_true(infer_kv_can_roll_back(s, 50));
    infer_kv_roll_back(s, 50);
    grow(&fake, s, text, 1);
    finish(&fake, s);
}

static void freed_pages_are_used_again(void **state) {
    (void)state;
    const cache_spec large = {CACHE_FULL, 1, (1 << 20) / FAKE_PAGE_BYTES};
    fake_cache fake;
    infer_kv_free(start(&fake, &large, 200));
    const size_t n_pages = fake.store.pool.n_pages;
    kv_sequence *s = infer_kv_create(&fake.store);
    grow(&fake, s, other_text, 200);
    assert_int_equal(fake.store.pool.n_pages, n_pages);
    finish(&fake, s);
}

int main(void) {
    for (int32_t i = 0; i < (int32_t)COUNT(text); i++) {
        text[i] = i;
        other_text[i] = i < 50 ? i : 1000 + i;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pages_held_follow_the_length),
        cmocka_unit_test(a_fork_copies_only_the_page_that_is_written),
        cmocka_unit_test(a_fork_rolls_back_without_harm_to_its_parent),
        cmocka_unit_test(a_window_rolls_back_as_far_as_its_pages_reach),
        cmocka_unit_test(a_recurrent_state_cannot_roll_back),
        cmocka_unit_test(freed_pages_are_used_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
