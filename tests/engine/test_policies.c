/* Which slots each policy keeps, in caches whose attention is known because their keys and queries are made.
 */
#include <math.h>

#include "cpu/cpu.h"
#include "cpu/page.h"
#include "formats/half.h"
#include "kv/eviction.h"
#include "kv/keys.h"
#include "kv/leverage.h"
#include "support/support.h"

enum {
    N_HEADS = 2,
    SIZE = 4,
    LENGTH = 512,
    FACT = 100, /* the first of 40 tokens that the first head attends to */
    N_FACT_TOKENS = 40
};

typedef struct scene {
    compute_device cpu;
    const compute_device *device;
    kv_store store;
    kv_sequence *sequence;
    infer_token tokens[LENGTH];
    bool is_kept[N_HEADS][LENGTH];
    int32_t n_kept[N_HEADS];
} scene;

static const cache_spec cache = {CACHE_FULL, N_HEADS,         SIZE,
                                 SIZE,       .group_size = 1, .n_watched = MAX_CHUNK_ROWS};
static const key_format format = {{ROPE_HALVES, SIZE, 1}, .frequencies = (const float[]){0.37f}};

static void *allocate(void *user, size_t n_bytes, size_t alignment) {
    return infer_alloc_aligned(user, n_bytes, alignment);
}

static void release(void *user, void *memory) {
    infer_release(user, memory);
}

static bool is_fact(int32_t index) {
    return index >= FACT && index < FACT + N_FACT_TOKENS;
}

/* Before RoPE, which turns its first two values. The first head's queries meet the third, and the second head
 * attends to the first token alone. */
static void make_key(float *key, int32_t head, int32_t index) {
    key[0] = 5 + infer_policy_noise(1, index);
    key[1] = 0;
    key[2] = (head == 0 ? is_fact(index) : index == 0) ? 20 : 0;
    key[3] = 0;
}

static void append(kv_sequence *s, int32_t first, int32_t n_rows) {
    assert_true(infer_kv_reserve(s, n_rows));
    for (int32_t head = 0; head < N_HEADS; head++)
        for (int32_t row = 0; row < n_rows; row++) {
            const page_list *list = &s->lists[head];
            const int32_t slot = list->end_slot + row, position = infer_kv_position(s) + row;
            float key[SIZE] = {0}, angles[2];
            make_key(key, head, first + row);
            infer_key_angles(angles, &format, position);
            rope_turn_head(key, &format.rope, angles);
            uint8_t record[4 + 4 * SIZE];
            memcpy(record, &position, 4);
            infer_row_store(record + 4, ROW_F16, key, SIZE, NULL);
            infer_row_store(record + 4 + 2 * SIZE, ROW_F16, (float[SIZE]){3, 4}, SIZE, NULL);
            infer_cpu_put_slot(s->store->pool.memory[list->pages[slot / PAGE_SLOTS]], &cache, slot, record);
            if (list->queries)
                memcpy(list->queries + slot % cache.n_watched * SIZE,
                       (uint16_t[SIZE]){0, 0, f16_from_float(1)}, 2 * SIZE);
        }
    infer_kv_commit(s, n_rows);
}

static void open_scene(scene *c) {
    *c = (scene){{infer_cpu_open(cpu_best_layer(NULL), (host_memory){allocate, release}), "CPU"}, &c->cpu};
    c->store = (kv_store){{NULL}, &cache, &c->device, 1, &format};
    c->sequence = infer_kv_create(&c->store);
    for (int32_t i = 0; i < LENGTH; i++)
        c->tokens[i] = i % 10 == 9;
}

static void close_scene(scene *c) {
    infer_kv_free(c->sequence);
    infer_pool_release(&c->store.pool);
    c->cpu.backend->close(c->cpu.backend);
}

/* Reads the text, and keeps a quarter of it. */
static void evict(scene *c, const kv_policy *policy) {
    open_scene(c);
    kv_sequence *s = c->sequence;
    kv_eviction e = infer_eviction_schedule(policy, 0.25f, 0, 2 * LENGTH, false);
    e.n_threads = 1;
    e.token_classes = (const uint8_t[]){TOKEN_WORD, TOKEN_SEPARATOR};
    const kv_text text = {c->tokens, LENGTH};
    infer_kv_want(s, SIDE_QUERIES, infer_eviction_watches(&e, s, text));
    for (kv_replay replay = {0}; s->history.evicted_at == 0;) {
        if (infer_replay_count_left(&replay, s) > 0)
            append(replay.sequence, replay.first, replay.end - replay.first);
        else if (!infer_eviction_is_due(&e, s, text))
            append(s, infer_kv_length(s), infer_eviction_next_stop(&e, s, text) - infer_kv_length(s));
        assert_true(infer_eviction_tend(&e, s, text, &replay));
    }
    for (int32_t head = 0; head < N_HEADS; head++) {
        uint8_t records[PAGE_SLOTS][4 + 4 * SIZE];
        for (int32_t slot = 0; slot < s->lists[head].end_slot; slot++, c->n_kept[head]++) {
            infer_cpu_unpack_page(*records, &cache,
                                  c->store.pool.memory[s->lists[head].pages[slot / PAGE_SLOTS]]);
            c->is_kept[head][record_position(records[slot % PAGE_SLOTS])] = true;
        }
    }
    assert_int_equal(c->n_kept[0] + c->n_kept[1], N_HEADS * LENGTH / 4);
    close_scene(c);
}

static void window_keeps_the_sinks_and_the_newest(void **state) {
    (void)state;
    scene c;
    evict(&c, &infer_policy_window);
    for (int32_t i = 0; i < LENGTH; i++)
        assert_true(c.is_kept[0][i] == (i < 4 || i >= LENGTH - 124) && c.is_kept[1][i] == c.is_kept[0][i]);
}

static void sepllm_keeps_every_separator_that_fits(void **state) {
    (void)state;
    scene c;
    evict(&c, &infer_policy_sepllm);
    for (int32_t i = 0; i < LENGTH; i++) /* 43 separators come before a window of 81 */
        assert_int_equal(c.is_kept[1][i], i < 4 || i % 10 == 9 || i >= LENGTH - 81);
}

static void random_keeps_other_tokens_in_each_head(void **state) {
    (void)state;
    scene c;
    evict(&c, &infer_policy_random);
    int32_t n_early = 0, n_in_both = 0;
    for (int32_t i = 4; i < 244; i++) {
        n_early += c.is_kept[0][i];
        n_in_both += c.is_kept[0][i] && c.is_kept[1][i];
    }
    assert_in_range(n_early, 48 - 15, 48 + 15); /* each has a chance of 1 in 5 */
    assert_in_range(n_in_both, 1, 20);
}

static void those_that_watch_attention_keep_what_gets_it(void **state) {
    (void)state;
    const kv_policy *policies[] = {&infer_policy_auto, &infer_policy_fastgen, &infer_policy_compactor,
                                   &infer_policy_kvcompose};
    for (size_t p = 0; p < COUNT(policies); p++) {
        scene c;
        evict(&c, policies[p]);
        for (int32_t i = FACT; i < FACT + N_FACT_TOKENS; i++)
            if (!c.is_kept[0][i])
                fail_msg("%s drops token %d", policies[p]->name, i);
        if (policies[p] == &infer_policy_fastgen) /* the second head needs no more than its special token */
            assert_true(c.n_kept[0] > c.n_kept[1]);
    }
}

/* Before RoPE the keys vary in only two dimensions, for which leverage has a closed form. */
static void leverage_is_that_of_the_keys_before_rope(void **state) {
    (void)state;
    scene c;
    open_scene(&c);
    append(c.sequence, 0, LENGTH);
    arena memory = {0};
    page_buffer buffer;
    float leverages[LENGTH], norms[LENGTH], keys[LENGTH][SIZE];
    assert_true(infer_page_buffer_create(&buffer, &c.store, &memory) &&
                infer_list_measure(leverages, norms, c.sequence, 0, &buffer));
    double x = 0, y = 0, xx = 0, xy = 0, yy = 0;
    for (int32_t i = 0; i < LENGTH; i++) {
        make_key(keys[i], 0, i);
        x += keys[i][0] / (double)LENGTH;
        y += keys[i][2] / (double)LENGTH;
    }
    for (int32_t i = 0; i < LENGTH; i++) {
        xx += (keys[i][0] - x) * (keys[i][0] - x);
        xy += (keys[i][0] - x) * (keys[i][2] - y);
        yy += (keys[i][2] - y) * (keys[i][2] - y);
    }
    for (int32_t i = 0; i < LENGTH; i++) {
        const double a = keys[i][0] - x, b = keys[i][2] - y;
        /* Rounding to F16 adds a third direction, of which the ridge leaves up to 2^-18 / 0.01. */
        assert_float_equal(leverages[i], (a * a * yy - 2 * a * b * xy + b * b * xx) / (xx * yy - xy * xy),
                           5e-4);
        assert_float_equal(norms[i], 5, 0);
    }
    infer_arena_release(&memory);
    close_scene(&c);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(window_keeps_the_sinks_and_the_newest),
        cmocka_unit_test(sepllm_keeps_every_separator_that_fits),
        cmocka_unit_test(random_keeps_other_tokens_in_each_head),
        cmocka_unit_test(those_that_watch_attention_keep_what_gets_it),
        cmocka_unit_test(leverage_is_that_of_the_keys_before_rope),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
