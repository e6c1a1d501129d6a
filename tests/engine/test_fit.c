/* Which layers go on which GPU, from sizes alone. */
#include <stdlib.h>

#include "base/memory.h"
#include "engine/fit.h"
#include "support/support.h"

enum {
    N_STAGES = 8 /* the embedding, six layers and the output */
};

/* A layer takes 100, and 10 more for each page of context. */
static const stage_size stages[N_STAGES] = {
    {50},
    {100, 10, INT32_MAX},
    {100, 10, INT32_MAX},
    {100, 10, INT32_MAX},
    {100, 10, INT32_MAX},
    {100, 10, INT32_MAX},
    {100, 10, INT32_MAX},
    {60},
};

/* `expected` has a digit for each stage's device. Unless it says otherwise, the context is one page. */
static fit_result expect(const char *expected, fit_problem p) {
    p.stages = p.stages ? p.stages : stages;
    p.n_stages = N_STAGES;
    p.n_gpus = p.n_gpus ? p.n_gpus : 1;
    p.max_gpu_layers = p.max_gpu_layers ? p.max_gpu_layers : INFER_ALL_LAYERS;
    p.min_context = p.min_context ? p.min_context : PAGE_SLOTS;
    p.max_context = p.max_context ? p.max_context : p.min_context;
    uint8_t devices[N_STAGES];
    const fit_result result = infer_fit(devices, &p);
    char found[N_STAGES + 1] = "";
    int32_t n_gpu_layers = 0;
    for (int32_t i = 0; i < N_STAGES; i++) {
        found[i] = (char)('0' + devices[i]);
        n_gpu_layers += i > 0 && devices[i] > 0;
    }
    assert_string_equal(found, expected);
    assert_int_equal(result.n_gpu_layers, n_gpu_layers);
    return result;
}

static void the_last_layers_that_fit_go_on_the_gpu(void **state) {
    (void)state;
    expect("00000000", (fit_problem){.room = {59}});
    expect("00000001", (fit_problem){.room = {60}});
    expect("00000001", (fit_problem){.room = {169}});
    expect("00000011", (fit_problem){.room = {170}});
    expect("01111111", (fit_problem){.room = {769}});
    expect("11111111", (fit_problem){.room = {770}});
    expect("00011111", (fit_problem){.room = {770}, .min_context = 4 * PAGE_SLOTS + 1});
}

static void the_output_counts_as_a_layer(void **state) {
    (void)state;
    expect("00000001", (fit_problem){.room = {9999}, .max_gpu_layers = 1});
    expect("00111111", (fit_problem){.room = {9999}, .max_gpu_layers = 6});
    expect("11111111", (fit_problem){.room = {9999}, .max_gpu_layers = 7});
}

static void a_tied_embedding_is_free_only_beside_the_output(void **state) {
    (void)state;
    expect("11111111", (fit_problem){.tied_bytes = 50, .room = {720}});
    expect("01112222", (fit_problem){.tied_bytes = 50, .room = {379, 390}, .n_gpus = 2});
    expect("11112222", (fit_problem){.tied_bytes = 50, .room = {380, 390}, .n_gpus = 2});
}

static void gpus_are_filled_to_equal_shares(void **state) {
    (void)state;
    expect("11112222", (fit_problem){.room = {9000, 9000}, .n_gpus = 2});
    expect("11222222", (fit_problem){.room = {3000, 9000}, .n_gpus = 2});
    expect("11113333", (fit_problem){.room = {9000, 50, 9000}, .n_gpus = 3});
    expect("11111111", (fit_problem){.room = {9000, 0}, .n_gpus = 2});
    expect("00001122", (fit_problem){.room = {250, 250}, .n_gpus = 2});
}

static void a_default_context_gives_way_to_layers_down_to_its_floor(void **state) {
    (void)state;
    fit_problem p = {.room = {1 << 20}, .min_context = 64, .max_context = 10001};
    assert_int_equal(expect("11111111", p).context_length, 10001);
    p.room[0] = 710 + 7 * 60 + 59;
    assert_int_equal(expect("11111111", p).context_length, 7 * PAGE_SLOTS);
    p.room[0] = 60 + 3 * 120;
    assert_int_equal(expect("00001111", p).context_length, 64);
}

static void windows_and_states_stop_growing(void **state) {
    (void)state;
    const stage_size bounded[N_STAGES] = {{0}, {0, 7, 1}, {0, 10, 4}, {0, 7, 1}, {0, 10, 4}, {0}, {0}, {6}};
    const fit_problem p = {bounded, .room = {100}, .min_context = 1 << 30};
    expect("11111111", p);
    const stage_size huge[N_STAGES] = {[6] = {0, 1ULL << 39, INT32_MAX}}; /* 2^64 bytes in all */
    expect("00000001", (fit_problem){huge, .room = {100}, .min_context = 1 << 30});
}

/* The most stages that any division in order puts on three GPUs. */
static int32_t search(const fit_problem *p) {
    for (int32_t first = 1;; first++)
        for (int32_t second = first; second <= N_STAGES; second++)
            for (int32_t third = second; third <= N_STAGES; third++) {
                uint64_t used[3] = {0};
                for (int32_t i = first; i < N_STAGES; i++)
                    used[(i >= second) + (i >= third)] += p->stages[i].weight_bytes;
                if (used[0] <= p->room[0] && used[1] <= p->room[1] && used[2] <= p->room[2])
                    return N_STAGES - first;
            }
}

static void no_other_division_fits_more(void **state) {
    (void)state;
    unsigned short seed[3] = {1, 2, 3};
    for (int trial = 0; trial < 2000; trial++) {
        stage_size sizes[N_STAGES] = {{0}};
        fit_problem p = {sizes, N_STAGES, .n_gpus = 3, INFER_ALL_LAYERS, 1, 1};
        for (int32_t i = 0; i < N_STAGES; i++)
            sizes[i].weight_bytes = 1 + (uint64_t)nrand48(seed) % 100;
        for (int32_t gpu = 0; gpu < p.n_gpus; gpu++)
            p.room[gpu] = (uint64_t)nrand48(seed) % 250;
        uint8_t devices[N_STAGES];
        assert_int_equal(infer_fit(devices, &p).n_gpu_layers, search(&p));

        uint64_t used[4] = {0};
        for (int32_t i = 0; i < N_STAGES; i++) {
            assert_true(i == 0 || devices[i] >= devices[i - 1]);
            used[devices[i]] += sizes[i].weight_bytes;
        }
        for (int32_t gpu = 0; gpu < p.n_gpus; gpu++)
            assert_true(used[1 + gpu] <= p.room[gpu]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_last_layers_that_fit_go_on_the_gpu),
        cmocka_unit_test(the_output_counts_as_a_layer),
        cmocka_unit_test(a_tied_embedding_is_free_only_beside_the_output),
        cmocka_unit_test(gpus_are_filled_to_equal_shares),
        cmocka_unit_test(a_default_context_gives_way_to_layers_down_to_its_floor),
        cmocka_unit_test(windows_and_states_stop_growing),
        cmocka_unit_test(no_other_division_fits_more),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
