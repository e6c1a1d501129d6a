/* The CPU's team of threads, and programs under the conditions that a host can impose. */
#include <fenv.h>
#include <omp.h>
#include <stdatomic.h>
#include <time.h>

#include "cpu/cpu.h"
#include "cpu/team.h"
#include "weights.h"

enum {
    N_PHASES = 120,
    MAX_ITEMS = 100,
    N_CHAINED = 8,
    N_TOKENS = 9,
    WIDTH = 96
};

/* ---- The team ---- */

static int32_t count_items(int32_t phase) {
    return phase * 7 % (MAX_ITEMS + 1);
}

typedef struct item_record {
    atomic_int n_taken;
    bool is_done; /* not atomic, so that ThreadSanitizer checks what the barrier makes visible */
} item_record;

/* Returns how many items it found not taken exactly once. A straggler makes the others fall asleep. */
static int work_through_phases(team_member self, item_record (*items)[MAX_ITEMS]) {
    int n_wrong = 0;
    for (int32_t phase = 0; phase < N_PHASES; phase++) {
        for (int64_t item; infer_team_next(&self, &item, count_items(phase));) {
            if (phase == N_PHASES / 2 && item == 0)
                nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
            atomic_fetch_add_explicit(&items[phase][item].n_taken, 1, memory_order_relaxed);
            items[phase][item].is_done = true;
        }
        infer_team_barrier(&self);
        for (int32_t item = 0; item < MAX_ITEMS; item++) {
            const item_record *record = &items[phase][item];
            const bool is_due = item < count_items(phase);
            n_wrong += record->is_done != is_due || atomic_load(&record->n_taken) != is_due;
        }
    }
    return n_wrong;
}

static void each_item_is_done_once_before_the_barrier_opens(rig *r) {
    const int32_t counts[] = {1, 2, 3, 9, infer_cpu_default_threads() + 16};
    for (size_t i = 0; i < 2 * COUNT(counts); i++) {
        const int32_t n_threads = counts[i / 2];
        const bool shares_processors = i % 2;
        begin_scenario(r, 0, "%d threads", n_threads);
        team *threads =
            infer_team_reset(take_memory(r, infer_team_bytes(n_threads), 1), n_threads, shares_processors);
        item_record items[N_PHASES][MAX_ITEMS] = {0};
        int n_wrong = 0;
#pragma omp parallel num_threads(n_threads) reduction(+ : n_wrong)
        n_wrong +=
            work_through_phases((team_member){threads, omp_get_thread_num(), omp_get_num_threads()}, items);
        assert_int_equal(n_wrong, 0);
    }
}

/* ---- Programs ---- */

/* Products that each read all that the one before wrote, and reuse its scratch. */
typedef struct chain {
    op ops[N_CHAINED];
    const float *expected; /* of the last, from one thread */
} chain;

static void begin_chain(rig *r, chain *c) {
    static const tensor_type types[] = {TYPE_Q4_0, TYPE_F16, TYPE_Q8_0};
    begin_scenario(r, N_TOKENS, "a chain");
    int32_t x = add_random_value(r, WIDTH, 1);
    for (int i = 0; i < N_CHAINED; i++) {
        op *node = &c->ops[i];
        *node = (op){OP_LINEAR, .inputs = {x}, .linear = {add_norm(r, WIDTH, false), .n_products = 1}};
        node->linear.products[0].matrix =
            add_matrix(r, (matrix_spec){infer_type_info(types[i % 3]), WIDTH, WIDTH});
        node->linear.products[0].function = ACTIVATION_SILU;
        x = node->outputs[0] = add_value(r, WIDTH);
    }
    program p = build_program(r, c->ops, N_CHAINED);
    run_program(r, &p, &(step_batch){.n_rows = N_TOKENS});
    c->expected = r->values[x].data;
    for (size_t i = 0; i < count_floats(r, x); i++)
        assert_true(isfinite(c->expected[i]));
}

/* The same chain on buffers of its own. */
static program copy_chain(rig *copy, const rig *r, const chain *c, int32_t n_threads) {
    *copy = fork_scenario(r);
    copy->options.n_threads = n_threads;
    for (int32_t id = 1; id < r->n_values; id++)
        add_value(copy, WIDTH);
    memcpy(row_of(copy, 1, 0), row_of(r, 1, 0), count_floats(r, 1) * sizeof(float));
    return build_program(copy, c->ops, N_CHAINED);
}

static void expect_chain(const rig *copy, const chain *c, const char *way, int32_t n_rows) {
    expect_same_bits(copy, way, row_of(copy, copy->n_values - 1, 0), c->expected, (size_t)n_rows * WIDTH);
}

static void one_workspace_serves_every_batch_size(rig *r) {
    chain c;
    begin_chain(r, &c);
    for (int32_t n_threads = 1; n_threads <= 16; n_threads *= 2) {
        rig copy;
        program p = copy_chain(&copy, r, &c, n_threads);
        for (int32_t n_rows = N_TOKENS; n_rows > 0; n_rows--) {
            run_program(&copy, &p, &(step_batch){.n_rows = n_rows});
            expect_chain(&copy, &c, "reused", n_rows);
        }
        end_scenario(&copy);
    }
}

/* Inside the host's own parallel region, each program also gets fewer threads than it asked for. */
static void programs_run_at_once_on_one_backend(rig *r) {
    chain c;
    begin_chain(r, &c);
    rig copies[3];
    program programs[3];
    for (int i = 0; i < 3; i++)
        programs[i] = copy_chain(&copies[i], r, &c, 4);
#pragma omp parallel for num_threads(3)
    for (int i = 0; i < 3; i++)
        for (int repeat = 0; repeat < 20; repeat++)
            r->device->run(r->device, &programs[i], &(step_batch){.n_rows = N_TOKENS});
    for (int i = 0; i < 3; i++) {
        expect_chain(&copies[i], &c, "at once", N_TOKENS);
        end_scenario(&copies[i]);
    }
}

static void the_hosts_rounding_mode_is_ignored_and_kept(rig *r) {
    chain c;
    begin_chain(r, &c);
    rig copy;
    program p = copy_chain(&copy, r, &c, 1);
    volatile float one = 1, sum;
    fesetround(FE_UPWARD);
    r->device->run(r->device, &p, &(step_batch){.n_rows = N_TOKENS});
    sum = one + 1e-20f;
    fesetround(FE_TONEAREST);
    assert_true(sum > 1);
    expect_chain(&copy, &c, "rounding upward", N_TOKENS);
    end_scenario(&copy);
}

int main(void) {
    const kernel_case cases[] = {
        KERNEL_CASE(each_item_is_done_once_before_the_barrier_opens),
        KERNEL_CASE(one_workspace_serves_every_batch_size),
        KERNEL_CASE(programs_run_at_once_on_one_backend),
        KERNEL_CASE(the_hosts_rounding_mode_is_ignored_and_kept),
    };
    return run_on_every_layer(cases, COUNT(cases));
}
