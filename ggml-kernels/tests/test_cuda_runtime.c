/* What the CUDA plug-in does around its ops: top logits, graphs, failures and the self-check. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "averager.h"
#include "emulation/cuda/counts.h"
#include "weights.h"

/* ---- Top logits ---- */

typedef enum pattern {
    RANDOM,
    FEW_VALUES,
    SPECIAL_VALUES,
    RISING,
    ALL_LOWEST,
    CROWDED, /* in a few lines that lie far apart */
    N_PATTERNS
} pattern;

static float patterned_logit(rig *r, pattern kind, int32_t token) {
    const float special[] = {NAN, -NAN, INFINITY, -INFINITY, 0.0f, -0.0f, 0x1p-149f, -0x1p-149f, 1};
    switch (kind) {
    case FEW_VALUES: return -(float)random_below(r, 3) * (token % 2 ? 1 : 0.5f);
    case SPECIAL_VALUES: return token % 97 < 2 ? special[random_below(r, COUNT(special))] : -1;
    case RISING: return (float)token;
    case ALL_LOWEST: return -INFINITY;
    case CROWDED: return random_between(r, 0, 1) + (token % 16384 < 256 ? 10.0f : 0);
    default: return random_between(r, -20, 20);
    }
}

static int compare_ranks(const void *first, const void *second) {
    const top_logit *a = first, *b = second;
    if (!isnan(a->logit) != !isnan(b->logit))
        return isnan(a->logit) ? -1 : 1;
    return a->logit > b->logit ? -1 : a->logit < b->logit ? 1 : a->token - b->token;
}

static void check_top(rig *r, int32_t width, const int32_t *counts, size_t n_counts) {
    begin_scenario(r, N_PATTERNS, "%d logits", width);
    const op node = {OP_SCALE, .on_selected_rows = true, .inputs = {add_value(r, width)},
                     .outputs = {add_value(r, width)}, .factor = 1};
    top_logit *sorted = take_memory(r, (size_t)N_PATTERNS * (size_t)width, sizeof *sorted);
    for (pattern row = 0; row < N_PATTERNS; row++) {
        float *logits = row_of(r, node.inputs[0], row);
        for (int32_t token = 0; token < width; token++)
            sorted[row * width + token] = (top_logit){token, logits[token] = patterned_logit(r, row, token)};
        qsort(sorted + row * width, (size_t)width, sizeof *sorted, compare_ranks);
    }
    const program p = build_program(r, &node, 1);
    for (const int32_t *n_top = counts; n_top < counts + n_counts && *n_top <= width; n_top++) {
        top_logit *top = take_memory(r, (size_t)N_PATTERNS * (size_t)*n_top, sizeof *top);
        run_program(
            r, &p,
            &(step_batch){.n_rows = N_PATTERNS, .n_selected = N_PATTERNS, .top = top, .n_top = *n_top});
        for (int32_t i = 0; i < N_PATTERNS * *n_top; i++) {
            const top_logit *expected = &sorted[i / *n_top * width + i % *n_top];
            if (top[i].token != expected->token)
                fail_msg("%s, pattern %d: number %d of %d is %d, not %d", r->label, i / *n_top, i % *n_top,
                         *n_top, top[i].token, expected->token);
            expect_same_bits(r, "a top logit", &top[i].logit, &expected->logit, 1);
        }
    }
}

static void top_logits_are_those_of_a_sort(rig *r) {
    const int32_t counts[] = {1, 2, 33, 40, r->device->max_top};
    static const int32_t widths[] = {1, 33, 256, 1500};
    for (size_t i = 0; i < COUNT(widths); i++)
        check_top(r, widths[i], counts, COUNT(counts));
    check_top(r, 16384 + 777, counts + 3, 1);
}

static void top_logits_of_real_vocabularies(rig *r) {
    const int32_t counts[] = {1, 2, 40, 40, 40, 100, r->device->max_top};
    static const int32_t widths[] = {32000, 50257, 262144};
    for (size_t i = 0; i < COUNT(widths); i++)
        check_top(r, widths[i], counts, COUNT(counts));
}

/* ---- Launches ---- */

/* A grid has at most 65,535 blocks along y, and 128 heads of 32,768 rows make 65,536 runs of 64 tokens. These
 * make as many in less memory. The emulation only checks the launches, since running them takes too long. */
static void many_heads_of_a_long_step_fit_a_grid(rig *r) {
    const int32_t n_heads = 32768;
    begin_scenario(r, 65, "%d heads", n_heads);
    const op node = {OP_LINEAR_BY_HEAD, .inputs = {add_random_value(r, n_heads, 1)},
                     .outputs = {add_value(r, n_heads)},
                     .by_head = {add_matrix(r, (matrix_spec){infer_type_info(TYPE_F32), 1, 1, n_heads})}};
    const program p = build_program(r, &node, 1);
    setenv("INFER_EMULATED_BROKEN", "_arguments", true);
    const device_fault fault = r->device->run(r->device, &p, &(step_batch){.n_rows = r->options.max_rows});
    unsetenv("INFER_EMULATED_BROKEN");
    expect_no_fault(r, fault);
}

/* ---- Steps ---- */

/* NULL on a real GPU. */
static const emulation_counts *counts_of(const rig *r) {
    return dlsym(r->gpu->library, EMULATION_COUNTS_SYMBOL);
}

static averager *start_averager(rig *r) {
    begin_scenario(r, 1, "an averager");
    averager *a = take_memory(r, 1, sizeof *a);
    expect_no_fault(r, open_averager(a, r->device, MAX_LENGTH));
    return a;
}

static void repeat_step(rig *r, averager *a, int n_times, averager_step step) {
    for (int i = 0; i < n_times; i++)
        expect_no_fault(r, run_averager(a, step));
}

/* By its third time, a step launches a graph for each of its runs and nothing else. */
static void expect_replay(rig *r, averager *a, averager_step step) {
    repeat_step(r, a, 2, step);
    const emulation_counts *now = has_family(r, FAMILY_GRAPHS) ? counts_of(r) : NULL;
    const emulation_counts before = now ? *now : (emulation_counts){0};
    repeat_step(r, a, 1, step);
    if (now) {
        assert_int_equal(now->n_launches, before.n_launches);
        assert_int_equal(now->n_graph_launches - before.n_graph_launches,
                         step.is_in_pieces ? N_LAYERS + 1 : 1);
    }
}

static void graphs_follow_lengths_pages_and_segments(rig *r) {
    averager *a = start_averager(r);
    repeat_step(r, a, 1, (averager_step){{27, 5}});
    expect_replay(r, a, (averager_step){{1, 1}, .n_top = 3});
    repeat_step(r, a, 3, (averager_step){{1, 1}, .n_top = 3}); /* on to a new page */
    repeat_step(r, a, 1, (averager_step){{1, 1}, .is_reversed = true, .n_top = 3});
    expect_replay(r, a, (averager_step){{1, 1}, .n_top = 1});
    expect_replay(r, a, (averager_step){{2, 0}, .n_top = 1});
    expect_replay(r, a, (averager_step){{3, 1}});
    repeat_step(r, a, 1, (averager_step){{1, 3}});
    for (int32_t layer = 0; layer < N_LAYERS; layer++) {
        expect_no_fault(r, move_page(a, layer, layer, layer));
        repeat_step(r, a, 1, (averager_step){{2, 2}});
    }
    a->sequences[0].length = 20;
    repeat_step(r, a, 1, (averager_step){{1, 1}, .n_top = 3});
    close_averager(a);
}

static void graphs_are_dropped_when_buffers_grow(rig *r) {
    averager *a = start_averager(r);
    const averager_step decode = {{1, 0}, .n_top = 2};
    expect_replay(r, a, decode);
    repeat_step(r, a, 1, (averager_step){{0, 350}});
    expect_replay(r, a, decode);
    a->n_pages = MAX_PAGE_IDS - 100;
    expect_no_fault(r, move_page(a, 0, 1, 0));
    expect_replay(r, a, decode);
    close_averager(a);
}

static void ranges_of_ops_read_only_their_own_layers(rig *r) {
    averager *a = start_averager(r);
    repeat_step(r, a, 1, (averager_step){{30, 3}, .is_in_pieces = true, .n_top = 2});
    expect_replay(r, a, (averager_step){{1, 1}, .is_in_pieces = true, .n_top = 2});
    expect_replay(r, a, (averager_step){{1, 1}, .n_top = 2});
    repeat_step(r, a, 1, (averager_step){{1, 1}, .is_in_pieces = true, .n_top = 2});
    close_averager(a);
}

/* Two texts start anew in each step. Queries are zero and a value is its row's number, so a row's output is
 * halfway between that and the number of its text's first. */
static void check_moving_selection(rig *r, int32_t head_size) {
    enum {
        N_ROWS = 9,
        N_SELECTED = 3
    };
    static const struct {
        int32_t second_start, selected[N_SELECTED];
    } steps[] = {{4, {0, 3, 8}}, {4, {0, 3, 8}}, {4, {5, 6, 7}}, {7, {1, 2, 6}}, {1, {0, 2, 5}}};
    begin_scenario(r, N_ROWS, "a borrower with heads of %d", head_size);
    r->cache = (cache_spec){CACHE_FULL, 1, head_size, head_size, .is_lent = true};
    const int32_t zeros = add_value(r, head_size), numbers = add_value(r, head_size);
    for (int32_t row = 0; row < N_ROWS; row++)
        for (int32_t i = 0; i < head_size; i++) {
            row_of(r, zeros, row)[i] = 0;
            row_of(r, numbers, row)[i] = (float)row;
        }
    const op ops[] = {
        {OP_ATTENTION,
         .inputs = {zeros, zeros, numbers},
         {add_value(r, head_size)},
         .attention.scores.scale = 1},
        {OP_ATTENTION, 1, true, {zeros}, {add_value(r, head_size)}, .attention.scores.scale = 1}};
    const program p = build_program(r, ops, COUNT(ops));
    const size_t page_bytes = r->device->page_bytes(r->device, &r->cache);
    void *const pages[] = {take_device_memory(r, page_bytes), take_device_memory(r, page_bytes)};
    const page_list *const lists[] = {&(page_list){(int32_t[]){0}}, &(page_list){(int32_t[]){1}}};
    const emulation_counts *now = has_family(r, FAMILY_GRAPHS) ? counts_of(r) : NULL;

    for (size_t step = 0; step < COUNT(steps); step++) {
        const int32_t start = steps[step].second_start, *selected = steps[step].selected;
        const batch_segment segments[] = {{0, start, &lists[0]}, {start, N_ROWS - start, &lists[1]}};
        int32_t positions[N_ROWS];
        for (int32_t row = 0; row < N_ROWS; row++)
            positions[row] = row < start ? row : row - start;
        const int64_t n_launches = now ? now->n_launches : 0;
        run_program(r, &p,
                    &(step_batch){NULL, positions, N_ROWS, selected, N_SELECTED, segments, 2, pages, 2});
        assert_true(!now || step < 2 || now->n_launches == n_launches);
        for (int32_t i = 0; i < N_SELECTED; i++) {
            const float expected = (float)(selected[i] + (selected[i] < start ? 0 : start)) / 2;
            assert_true(fabsf(row_of(r, ops[1].outputs[0], i)[head_size - 1] - expected) < 1e-5f);
        }
    }
}

static void graphs_follow_the_rows_that_a_borrower_is_given(rig *r) {
    check_moving_selection(r, 16);
    check_moving_selection(r, 512);
}

static void old_graphs_make_room_for_new_ones(rig *r) {
    begin_scenario(r, 64, "more shapes than graphs");
    const int32_t x = add_random_value(r, 4, 1);
    op ops[3];
    for (size_t i = 0; i < COUNT(ops); i++)
        ops[i] = (op){OP_SCALE, .inputs = {x}, .outputs = {add_value(r, 4)}, .factor = (float)(2 << i)};
    const program p = build_program(r, ops, COUNT(ops));
    for (int32_t step = 0; step < 2 * 4 * 64;
         step++) { /* each shape twice, and the first ones again at last */
        const step_batch batch = {.n_rows = step / 2 % 64 + 1, .first_op = step / 2 / 64 % 3, .n_ops = 1};
        const op *node = &ops[batch.first_op];
        run_program(r, &p, &batch);
        for (int32_t i = 0; i < 4 * batch.n_rows; i++)
            assert_true(row_of(r, node->outputs[0], 0)[i] == row_of(r, x, 0)[i] * node->factor);
    }
}

/* Drafts of any length, with a range of ops for each layer. */
static void a_long_program_keeps_more_graphs(rig *r) {
    enum {
        N_RANGES = 24,
        RANGE_OPS = 4,
        MAX_ROWS = 8
    };
    begin_scenario(r, MAX_ROWS, "many ranges");
    op ops[N_RANGES * RANGE_OPS] = {
        {OP_SCALE, .inputs = {add_random_value(r, 4, 1)}, .outputs = {add_value(r, 4)}, .factor = 2}};
    for (size_t i = 1; i < COUNT(ops); i++)
        ops[i] = ops[0];
    const program p = build_program(r, ops, COUNT(ops));
    const emulation_counts *now = counts_of(r);
    if (!now) {
        skip();
        return;
    }
    for (int round = 0; round < 3; round++) {
        const int64_t n_launches = now->n_launches;
        for (int32_t i = 0; i < MAX_ROWS * N_RANGES; i++)
            run_program(r, &p,
                        &(step_batch){.n_rows = 1 + i / N_RANGES,
                                      .first_op = i % N_RANGES * RANGE_OPS,
                                      .n_ops = RANGE_OPS});
        assert_true((now->n_launches == n_launches) == (round == 2));
    }
}

/* ---- Sparse MLPs ---- */

enum {
    MLP_WIDTH = 256,
    MLP_NEURONS = 384
};

static program build_sparse_mlp(rig *r, op *ops) {
    const type_info *type = infer_type_info(TYPE_Q4_0);
    ops[0] =
        (op){OP_LINEAR, .inputs = {add_random_value(r, MLP_WIDTH, 1)}, .outputs = {add_value(r, MLP_NEURONS)},
             .linear = {add_norm(r, MLP_WIDTH, false), .n_products = 2, .is_gated = true, .mask = {0.75f}}};
    ops[0].linear.products[0] =
        (product_step){add_matrix(r, (matrix_spec){type, MLP_NEURONS, MLP_WIDTH}), NULL, ACTIVATION_SILU};
    ops[0].linear.products[1].matrix =
        add_matrix(r, (matrix_spec){type, MLP_NEURONS, MLP_WIDTH, .skips = SKIPS_ROWS});
    ops[0].linear.products[1].bias = add_floats(r, MLP_NEURONS, 1, 1, 2);
    ops[0].linear.products[0].bias = add_floats(r, MLP_NEURONS, 1, 0.1f, 0.2f);
    ops[1] = (op){OP_LINEAR, .inputs = {ops[0].outputs[0]}, .outputs = {add_value(r, MLP_WIDTH)},
                  .linear.n_products = 1};
    ops[1].linear.products[0].matrix =
        add_matrix(r, (matrix_spec){type, MLP_WIDTH, MLP_NEURONS, .skips = SKIPS_COLUMNS});
    return build_program(r, ops, 2);
}

static int32_t count_zeros(const rig *r, int32_t id, int32_t row) {
    int32_t n_zeros = 0;
    for (int32_t i = 0; i < r->values[id].width; i++)
        n_zeros += row_of(r, id, row)[i] == 0;
    return n_zeros;
}

/* The two sizes take different kernels. Each comes without marks too, and then with the first ones again. */
static void graphs_follow_the_marks_of_sparse_rows(rig *r) {
    static const uint32_t marks[] = {1, 1, 2, 0, 0, 0, 3, 1};
    for (int32_t n_rows = 2; n_rows <= 9; n_rows += 7) {
        begin_scenario(r, n_rows, "changing marks");
        op ops[2];
        const program p = build_sparse_mlp(r, ops);
        float first[2 * MLP_WIDTH];
        for (size_t i = 0; i < COUNT(marks); i++) {
            const bool is_sparse[9] = {marks[i] & 1, marks[i] & 2};
            run_program(r, &p, &(step_batch){.n_rows = n_rows, .is_sparse = is_sparse});
            for (int32_t row = 0; row < n_rows; row++)
                assert_int_equal(count_zeros(r, ops[0].outputs[0], row),
                                 is_sparse[row] ? MLP_NEURONS * 3 / 4 : 0);
            if (i == 0)
                memcpy(first, row_of(r, ops[1].outputs[0], 0), sizeof first);
        }
        expect_same_bits(r, "replayed", row_of(r, ops[1].outputs[0], 0), first, COUNT(first));
    }
}

/* Each of the two matrices has half a byte of codes for each weight. */
static void the_codes_of_quiet_neurons_are_not_read(rig *r) {
    const emulation_counts *now = counts_of(r);
    if (!now) {
        skip();
        return;
    }
    begin_scenario(r, 2, "bytes");
    op ops[2];
    const program p = build_sparse_mlp(r, ops);
    memcpy(row_of(r, ops[0].inputs[0], 1), row_of(r, ops[0].inputs[0], 0), MLP_WIDTH * sizeof(float));
    int64_t n_bytes[2];
    for (int i = 0; i < 2; i++) {
        const int64_t before = now->n_copied_bytes;
        run_program(r, &p, &(step_batch){.n_rows = 2, .is_sparse = (bool[]){true, i}});
        n_bytes[i] = now->n_copied_bytes - before;
    }
    assert_int_equal(n_bytes[0] - n_bytes[1], MLP_NEURONS * 3 / 4 * MLP_WIDTH);
}

/* ---- Profiles ---- */

static void a_profile_times_each_op_and_measures_the_limits(rig *r) {
    averager *a = start_averager(r);
    for (int i = 0; i < 3; i++) {
        double seconds[N_OPS] = {0};
        repeat_step(r, a, 1, (averager_step){{1, 1}, .op_seconds = seconds});
        for (int j = 0; j < N_OPS; j++)
            assert_true(seconds[j] > 0 && seconds[j] < 60);
    }
    close_averager(a);
    device_limits limits = {0};
    assert_true(r->device->measure_limits(r->device, &limits, 1));
    assert_true(limits.bytes_per_second > 0 && isfinite(limits.bytes_per_second));
    for (int i = 0; i < N_ARITHMETICS; i++)
        assert_true(limits.macs_per_second[i] > 0 && isfinite(limits.macs_per_second[i]));
}

/* ---- Backends of the test's own ---- */

static const cuda_plugin *plugin_of(const rig *r) {
    return dlsym(r->gpu->library, CUDA_PLUGIN_SYMBOL);
}

static char warnings[1024];

static void keep_warning(const void *user, const char *message) {
    (void)user;
    const size_t length = strlen(warnings);
    snprintf(warnings + length, sizeof warnings - length, "%s\n", message);
}

static device_fault open_checked(backend **out, const rig *r, uint32_t families, host_memory memory,
                                 device_fault (*run_reference)(const backend *, const program *,
                                                               const step_batch *)) {
    backend *reference = infer_cpu_open(cpu_best_layer(NULL), system_memory());
    assert_non_null(reference);
    reference->run = run_reference ? run_reference : reference->run;
    *warnings = 0;
    const device_fault fault =
        plugin_of(r)->open(out, &(cuda_request){0, memory, families, reference, keep_warning});
    reference->close(reference);
    return fault;
}

static void *current_context(const rig *r) {
    void *driver = r->gpu->is_emulated ? r->gpu->library : dlopen("libcuda.so.1", RTLD_NOW);
    int (*get_context)(void **);
    *(void **)&get_context = dlsym(driver, "cuCtxGetCurrent");
    void *context = &context;
    get_context(&context);
    return context;
}

static void programs_run_at_once_and_leave_each_threads_context(rig *r) {
    enum {
        N_THREADS = 4
    };
    setenv("INFER_EMULATED_DEVICES", "2", true);
    int32_t n_devices = 0;
    expect_no_fault(r, plugin_of(r)->count_devices(&n_devices));
    backend *last = NULL;
    expect_no_fault(r,
                    plugin_of(r)->open(&last, &(cuda_request){n_devices - 1, system_memory(), ALL_FAMILIES}));
    averager *averagers = take_memory(r, N_THREADS, sizeof *averagers);
    device_fault faults[N_THREADS];
#pragma omp parallel for num_threads(N_THREADS)
    for (int i = 0; i < N_THREADS; i++) {
        faults[i] = open_averager(&averagers[i], i % 2 ? last : r->device, 8);
        for (int step = 0; step < (is_real_gpu(r) ? 80 : 4) && !faults[i]; step++)
            faults[i] = run_averager(&averagers[i], (averager_step){{1 + i, 1}, .n_top = 1});
        close_averager(&averagers[i]);
        if (current_context(r))
            faults[i] = "a context was left current";
    }
    last->close(last);
    unsetenv("INFER_EMULATED_DEVICES");
    for (int i = 0; i < N_THREADS; i++)
        expect_no_fault(r, faults[i]);
}

static void code_for_sm_80_gets_no_families_of_sm_90(rig *r) {
    if (is_real_gpu(r))
        skip();
    backend *device;
    setenv("INFER_EMULATED_PTX", "80", true);
    const device_fault fault = plugin_of(r)->open(&device, &(cuda_request){0, system_memory(), ALL_FAMILIES});
    unsetenv("INFER_EMULATED_PTX");
    expect_no_fault(r, fault);
    const uint32_t families = plugin_of(r)->families_of(device);
    device->close(device);
    assert_int_equal(families, ALL_FAMILIES & ~(FAMILY_WGMMA | FAMILY_OVERLAP | FAMILY_INT4));
}

/* ---- Failures ---- */

static void too_much_memory_and_a_missing_gpu_are_refused(rig *r) {
    assert_null(r->device->allocate(r->device, r->device->free_bytes(r->device) + ((size_t)1 << 40), true));
    backend *device = r->device;
    assert_non_null(plugin_of(r)->open(&device, &(cuda_request){99, system_memory(), ALL_FAMILIES}));
    assert_null(device);
    averager *a = start_averager(r);
    repeat_step(r, a, 1, (averager_step){{1, 1}});
    close_averager(a);
    if (is_real_gpu(r))
        return;

    setenv("INFER_EMULATED_ARCHITECTURE", "75", true);
    const device_fault too_old = plugin_of(r)->open(&device, &(cuda_request){0, system_memory()});
    unsetenv("INFER_EMULATED_ARCHITECTURE");
    assert_non_null(strstr(too_old, "older than"));
    setenv("INFER_EMULATED_DEVICES", "0", true);
    int32_t n_devices = -1;
    const device_fault none = plugin_of(r)->count_devices(&n_devices);
    unsetenv("INFER_EMULATED_DEVICES");
    assert_true(none && n_devices == 0);
}

/* A step that fails is tried once more, and must then fail again or be right. Returns the faults met. */
static int count_faults_of_a_session(rig *r, averager *a, host_memory memory) {
    backend *device;
    if (plugin_of(r)->open(&device, &(cuda_request){0, memory, FAMILY_GRAPHS}))
        return 1;
    double seconds[N_OPS];
    const averager_step steps[] = {
        {{1}, .n_top = 1}, {{1}, .n_top = 1}, {{1}, .n_top = 1}, {{0, 1}, .op_seconds = seconds}};
    device_fault fault = open_averager(a, device, 2);
    int n_faults = fault != NULL;
    for (size_t i = 0; i < COUNT(steps) && !fault; i++) {
        fault = run_averager(a, steps[i]);
        n_faults += fault != NULL;
        if (fault && fault != WRONG_ANSWER)
            fault = run_averager(a, steps[i]);
    }
    close_averager(a);
    device->close(device);
    assert_true(fault != WRONG_ANSWER);
    return n_faults;
}

static void plan_failure(int64_t call, bool lasts) {
    char plan[32];
    snprintf(plan, sizeof plan, "%lld%s", (long long)call, lasts ? "+" : "");
    setenv("INFER_EMULATED_FAIL", plan, true);
}

static void every_failing_call_is_a_fault_and_leaks_nothing(rig *r) {
    const emulation_counts *now = counts_of(r);
    if (!now) {
        skip();
        return;
    }
    averager *a = take_memory(r, 1, sizeof *a);
    const emulation_counts start = *now;
    assert_int_equal(count_faults_of_a_session(r, a, system_memory()), 0);
    const int64_t n_calls = now->n_calls - start.n_calls, n_releases = 20; /* whose failure does no harm */
    for (int lasts = 0; lasts < 2; lasts++) {
        int64_t n_unnoticed = 0;
        for (int64_t call = 1; call <= n_calls; call++) {
            plan_failure(call, lasts);
            n_unnoticed += count_faults_of_a_session(r, a, system_memory()) == 0;
            unsetenv("INFER_EMULATED_FAIL");
            assert_int_equal(now->n_live_objects, start.n_live_objects);
        }
        assert_in_range(n_unnoticed, 0, n_releases);
    }
}

static void every_failing_allocation_is_a_fault_and_leaks_nothing(rig *r) {
    averager *a = take_memory(r, 1, sizeof *a);
    for (int call = 0, n_faults = 1; n_faults > 0; call++) {
        failing_memory memory = {.failing_call = call};
        n_faults = count_faults_of_a_session(r, a, memory_that_fails(&memory));
        assert_true((n_faults > 0) == (memory.n_calls > call));
        assert_int_equal(memory.n_held, 0);
    }
}

/* ---- The self-check ---- */

/* Prepares a program that wants cuBLAS, and returns whether it multiplies rightly. */
static bool multiplies_a_prompt(rig *r, backend *device) {
    static const tensor_type type = TYPE_Q3_K;
    const check_problem problem = {PROBLEM_PRODUCTS, &type, 1, 256, 16, 1e-2f, {130}};
    const cuda_request plain = {0, system_memory()};
    backend *trusted;
    expect_no_fault(r, plugin_of(r)->open(&trusted, &plain));
    const check_verdict verdict = infer_compare_backends(device, trusted, &problem, 1, system_memory());
    trusted->close(trusted);
    return check_passed(&verdict);
}

static void expect_families(rig *r, uint32_t wanted, uint32_t lost, const char *warned) {
    backend *device;
    expect_no_fault(r, open_checked(&device, r, wanted, system_memory(), NULL));
    bool is_right = true;
    for (int i = 0; i < 2; i++) /* only the first may warn */
        is_right &= multiplies_a_prompt(r, device);
    const uint32_t families = plugin_of(r)->families_of(device);
    char expected[sizeof warnings] = "";
    if (warned)
        snprintf(expected, sizeof expected, "%s does without %s\n", device->name, warned);
    device->close(device);
    unsetenv("INFER_EMULATED_BROKEN");
    unsetenv("INFER_EMULATED_BLAS");
    unsetenv("INFER_EMULATED_REGISTERS");
    assert_string_equal(warnings, expected);
    assert_int_equal(families, wanted & r->gpu->families & ~lost);
    assert_true(is_right);
}

static void sound_families_pass_the_self_check(rig *r) {
    expect_families(r, r->gpu->families, 0, NULL);
}

static void a_broken_family_is_dropped_with_a_warning(rig *r) {
    static const struct {
        uint32_t family;
        const char *broken, *warning;
    } cases[] = {
        {FAMILY_GEMV, "gemv_", "gemv kernels, which failed the self-check on Q4_0"},
        {FAMILY_MMA, ":mma_", "mma kernels, which failed the self-check on Q4_0"},
        {FAMILY_MMA, "fragment_", "mma kernels, which failed the self-check on Q3_K"},
        {FAMILY_WGMMA, "patch_", "wgmma kernels, which failed the self-check on Q4_0"},
        {FAMILY_INT8, "patch_", "int8 kernels, which failed the self-check on Q4_0"},
        {FAMILY_FLASH, "wide_job", "flash attention, which failed the self-check on attention"},
        {FAMILY_GRAPHS, "cudaGraphLaunch", "graphs, which failed the self-check on a transformer's layer"},
        {FAMILY_OVERLAP, "cudaLaunchAttribute",
         "dependent launch, which failed the self-check on a transformer's layer"},
        {FAMILY_BLAS, "cublasGemmEx", "cuBLAS, which failed the self-check on Q4_0"}};
    if (is_real_gpu(r))
        skip();
    for (size_t i = 0; i < COUNT(cases); i++) {
        if (!has_family(r, cases[i].family))
            continue;
        setenv("INFER_EMULATED_BROKEN", cases[i].broken, true);
        expect_families(r, cases[i].family | FAMILY_BLAS, cases[i].family, cases[i].warning);
    }
    setenv("INFER_EMULATED_BROKEN", "loud_rows_", true);
    expect_families(r, FAMILY_MMA | FAMILY_SKIPPING | FAMILY_BLAS, FAMILY_SKIPPING,
                    "skipping kernels, which failed the self-check on a sparse MLP");
    if (has_family(r, FAMILY_WGMMA)) {
        setenv("INFER_EMULATED_REGISTERS", "64", true);
        expect_families(r, FAMILY_WGMMA, FAMILY_WGMMA,
                        "wgmma kernels, which failed the self-check: a kernel was compiled with fewer "
                        "registers than it needs");
    }
    setenv("INFER_EMULATED_BLAS", "0", true);
    expect_families(r, FAMILY_BLAS, FAMILY_BLAS,
                    "cuBLAS, which could not be loaded; long prompts will be slower");
}

static void only_gpus_before_sm_90_have_int4(rig *r) {
    if (is_real_gpu(r))
        skip();
    assert_false(has_family(r, FAMILY_INT4));
    test_gpu older = *r->gpu;
    older.families = FAMILY_INT8 | FAMILY_INT4 | FAMILY_BLAS;
    rig on_older = *r;
    on_older.gpu = &older;
    setenv("INFER_EMULATED_ARCHITECTURE", "89", true);
    expect_families(&on_older, older.families, 0, NULL);
    setenv("INFER_EMULATED_BROKEN", "patch_", true);
    expect_families(&on_older, FAMILY_INT4 | FAMILY_BLAS, FAMILY_INT4,
                    "int4 kernels, which failed the self-check on W4A4");
    unsetenv("INFER_EMULATED_ARCHITECTURE");
}

static device_fault run_to_zeros(const backend *self, const program *p, const step_batch *batch) {
    (void)self;
    const value_buffer *out = &p->values[p->ops->outputs[0]];
    memset(out->data, 0, (size_t)batch->n_rows * (size_t)out->width * sizeof(float));
    return NULL;
}

static void a_gpu_whose_plainest_kernels_disagree_is_refused(rig *r) {
    backend *device;
    const device_fault fault = open_checked(&device, r, ALL_FAMILIES, system_memory(), run_to_zeros);
    assert_null(device);
    assert_string_equal(fault, "its plainest kernels disagree with the CPU in the self-check");
}

static void a_self_check_without_memory_blames_no_family(rig *r) {
    backend *device = NULL;
    for (int call = 0; !device; call += 1 + call / 4) {
        failing_memory memory = {.failing_call = call};
        const device_fault fault = open_checked(&device, r, FAMILY_GRAPHS, memory_that_fails(&memory), NULL);
        assert_true(fault ? strstr(fault, "memory") != NULL : memory.n_calls <= call);
        if (device)
            device->close(device);
        assert_int_equal(memory.n_held, 0);
        assert_string_equal(warnings, "");
    }
}

int main(void) {
    const kernel_case cases[] = {
        KERNEL_CASE_ON(ON_GPU, top_logits_are_those_of_a_sort),
        KERNEL_CASE_ON(ON_REAL_GPU, top_logits_of_real_vocabularies),
        KERNEL_CASE_ON(ON_GPU, many_heads_of_a_long_step_fit_a_grid),
        KERNEL_CASE_ON(ON_GPU, graphs_follow_lengths_pages_and_segments),
        KERNEL_CASE_ON(ON_GPU, graphs_are_dropped_when_buffers_grow),
        KERNEL_CASE_ON(ON_GPU, ranges_of_ops_read_only_their_own_layers),
        KERNEL_CASE_ON(ON_GPU, graphs_follow_the_rows_that_a_borrower_is_given),
        KERNEL_CASE_ON(ON_GPU, old_graphs_make_room_for_new_ones),
        KERNEL_CASE_ON(ON_GPU, a_long_program_keeps_more_graphs),
        KERNEL_CASE_ON(ON_GPU, graphs_follow_the_marks_of_sparse_rows),
        KERNEL_CASE_ON(ON_GPU, the_codes_of_quiet_neurons_are_not_read),
        KERNEL_CASE_ON(ON_GPU, a_profile_times_each_op_and_measures_the_limits),
        KERNEL_CASE_ON(ON_GPU, programs_run_at_once_and_leave_each_threads_context),
        KERNEL_CASE_ON(ON_GPU, code_for_sm_80_gets_no_families_of_sm_90),
        KERNEL_CASE_ON(ON_GPU, too_much_memory_and_a_missing_gpu_are_refused),
        KERNEL_CASE_ON(ON_GPU, every_failing_call_is_a_fault_and_leaks_nothing),
        KERNEL_CASE_ON(ON_GPU, every_failing_allocation_is_a_fault_and_leaks_nothing),
        KERNEL_CASE_ON(ON_GPU, sound_families_pass_the_self_check),
        KERNEL_CASE_ON(ON_GPU, a_broken_family_is_dropped_with_a_warning),
        KERNEL_CASE_ON(ON_GPU, only_gpus_before_sm_90_have_int4),
        KERNEL_CASE_ON(ON_GPU, a_gpu_whose_plainest_kernels_disagree_is_refused),
        KERNEL_CASE_ON(ON_GPU, a_self_check_without_memory_blames_no_family),
    };
    return run_on_every_device(cases, COUNT(cases));
}
