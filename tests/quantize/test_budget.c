/* Reading a size, and the search for the best mix against trying them all. */
#include <math.h>

#include "base/memory.h"
#include "quantize/budget.h"
#include "support/support.h"

enum {
    N_ITEMS = 6,
    N_PROBLEMS = 40
};

static void sizes_as_people_write_them(void **state) {
    (void)state;
    const struct {
        const char *text;
        uint64_t n_bytes;
    } cases[] = {{"4GB", 4000000000},    {"4g", 4000000000},   {"7.5GiB", 8053063680},
                 {"700 MB", 700000000},  {"65.1mb", 65100000}, {"2Ki", 2048},
                 {"1TB", 1000000000000}, {"12345", 12345},     {"9B", 9},
                 {".5kB", 500}};
    uint64_t found;
    for (size_t i = 0; i < COUNT(cases); i++) {
        assert_true(infer_budget_parse_size(&found, cases[i].text));
        assert_int_equal(found, cases[i].n_bytes);
    }
    const char *const wrong[] = {"",    "GB",  "0",   "-4GB", "4,5GB", "1.2.3",    "4GBs",
                                 "4XB", "4iB", "inf", "nan",  "0x10",  "9999999TB"};
    for (size_t i = 0; i < COUNT(wrong); i++)
        if (infer_budget_parse_size(&found, wrong[i]))
            fail_msg("\"%s\" was accepted", wrong[i]);
}

static uint64_t random_below(uint64_t *seed, uint64_t limit) {
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return (*seed >> 24) % limit;
}

static double least_loss(const knapsack_item *items, int64_t capacity) {
    double least = INFINITY;
    for (int32_t choice[N_ITEMS + 1] = {0}; !choice[N_ITEMS];) {
        int64_t n_bytes = 0;
        double loss = 0;
        for (int i = 0; i < N_ITEMS; i++) {
            n_bytes += (int64_t)items[i].bytes[choice[i]];
            loss += items[i].losses[choice[i]];
        }
        least = n_bytes <= capacity && loss < least ? loss : least;
        for (int i = 0; ++choice[i] == (i < N_ITEMS ? items[i].n_options : 0); i++)
            choice[i] = 0;
    }
    return least;
}

static void check_problem(uint64_t seed, uint64_t max_bytes) {
    knapsack_item items[N_ITEMS];
    for (knapsack_item *item = items; item < items + N_ITEMS; item++) {
        item->n_options = 1 + (int32_t)random_below(&seed, 5);
        for (int32_t i = 0; i < item->n_options; i++) {
            item->bytes[i] = 1 + random_below(&seed, max_bytes);
            item->losses[i] = (double)(random_below(&seed, 100) * max_bytes) / (double)item->bytes[i];
        }
    }
    const uint64_t spare = random_below(&seed, 8) == 0 ? 0 : random_below(&seed, 3 * max_bytes);
    const uint64_t capacity = infer_knapsack_least_bytes(items, N_ITEMS) + spare;
    infer_error error;
    assert_ok(infer_knapsack_solve(items, N_ITEMS, capacity, &error), error);
    uint64_t n_bytes = 0;
    double loss = 0;
    for (const knapsack_item *item = items; item < items + N_ITEMS; item++) {
        n_bytes += item->bytes[item->chosen];
        loss += item->losses[item->chosen];
    }
    assert_true(n_bytes <= capacity);
    assert_true(loss <= least_loss(items, (int64_t)(capacity - N_ITEMS * (spare / KNAPSACK_SLOTS))));
}

static void small_problems_are_solved_exactly(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < N_PROBLEMS; seed++)
        check_problem(seed, 1000);
}

static void large_problems_are_solved_within_their_slots(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < N_PROBLEMS; seed++)
        check_problem(seed, 10000000000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_as_people_write_them),
        cmocka_unit_test(small_problems_are_solved_exactly),
        cmocka_unit_test(large_problems_are_solved_within_their_slots),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
