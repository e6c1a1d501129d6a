#include "rig.h"

#include <float.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>

#include "emulation/layers.h"
#include "mirror.h"
#include "weights.h"

enum {
    GUARD_FILL = 0x7F, /* huge as a float and NaN as an F16, so a stray read shows too */
    EXIT_SKIPPED = 77
};

/* ---- Guarded memory ---- */

typedef struct guarded_block {
    struct guarded_block *next;
    uint8_t *front_guard, *back_guard;
} guarded_block;

void *take_memory(rig *r, size_t count, size_t item_bytes) {
    const size_t n_bytes = count * item_bytes;
    const size_t block_bytes = BACKEND_ALIGNMENT + 2 * GUARD_BYTES + n_bytes;
    guarded_block *block = r->gpu ? system_memory().allocate(NULL, block_bytes, BACKEND_ALIGNMENT)
                                  : r->device->allocate(r->device, block_bytes, false);
    assert_non_null(block);
    assert_int_equal((uintptr_t)block % BACKEND_ALIGNMENT, 0);
    uint8_t *memory = (uint8_t *)block + BACKEND_ALIGNMENT + GUARD_BYTES;
    *block = (guarded_block){r->blocks, memory - GUARD_BYTES, memory + n_bytes};
    r->blocks = block;
    memset(block->front_guard, GUARD_FILL, GUARD_BYTES);
    memset(block->back_guard, GUARD_FILL, GUARD_BYTES);
    ASAN_POISON_MEMORY_REGION(block->front_guard, GUARD_BYTES);
    ASAN_POISON_MEMORY_REGION(block->back_guard, GUARD_BYTES);
    return memset(memory, NAN_FILL, n_bytes);
}

void *take_device_memory(rig *r, size_t n_bytes) {
    return r->gpu ? mirror_take(r->mirror, n_bytes) : take_memory(r, n_bytes, 1);
}

typedef struct prepared_program {
    struct prepared_program *next;
    program program;
} prepared_program;

/* Returns whether all guards were intact. */
static bool release_blocks(rig *r) {
    for (; r->programs; r->programs = r->programs->next)
        r->device->finish(r->device, &r->programs->program);
    bool is_intact = true;
    while (r->blocks) {
        guarded_block *block = r->blocks;
        ASAN_UNPOISON_MEMORY_REGION(block->front_guard, GUARD_BYTES);
        ASAN_UNPOISON_MEMORY_REGION(block->back_guard, GUARD_BYTES);
        is_intact &= is_filled(block->front_guard, GUARD_FILL, GUARD_BYTES) &&
                     is_filled(block->back_guard, GUARD_FILL, GUARD_BYTES);
        r->blocks = block->next;
        if (r->gpu)
            free(block);
        else
            r->device->release(r->device, block);
    }
    return is_intact;
}

/* ---- Scenarios ---- */

rig fork_scenario(const rig *r) {
    rig copy = *r;
    copy.is_fork = true;
    copy.blocks = NULL;
    copy.programs = NULL;
    memset(copy.expected, 0, sizeof copy.expected);
    copy.n_values = 1;
    return copy;
}

void end_scenario(rig *r) {
    if (!release_blocks(r) || (r->gpu && !r->is_fork && !clear_mirror(r->mirror)))
        fail_msg("%s: wrote outside a buffer", r->label);
}

void begin_scenario(rig *r, int32_t max_rows, const char *format, ...) {
    end_scenario(r);
    *r = (rig){r->device, r->gpu, r->mirror,
               .options = {max_rows, max_rows, .n_threads = 1, .activation_bits = 8}, .n_values = 1};
    int length = snprintf(r->label, sizeof r->label, "%d tokens, ", max_rows);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(r->label + length, sizeof r->label - (size_t)length, format, arguments);
    va_end(arguments);
    for (const char *c = r->label; *c; c++)
        r->random_state = r->random_state * 131 + (uint8_t)*c;
}

uint32_t random_below(rig *r, uint32_t limit) {
    r->random_state = r->random_state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)((r->random_state >> 32) * limit >> 32);
}

float random_between(rig *r, float low, float high) {
    return low + (high - low) * (float)random_below(r, 1 << 24) * 0x1p-24f;
}

/* ---- Values ---- */

void fill_with_nan(const rig *r, int32_t id) {
    memset(r->values[id].data, NAN_FILL, count_floats(r, id) * sizeof(float));
}

int32_t add_value(rig *r, int32_t width) {
    assert_true(r->n_values < MAX_VALUES);
    const size_t n_bytes = (size_t)r->options.max_rows * (size_t)width * sizeof(float);
    r->values[r->n_values] = r->twins[r->n_values] = (value_buffer){take_memory(r, n_bytes, 1), width};
    if (r->gpu)
        r->twins[r->n_values].data = take_device_memory(r, n_bytes);
    return r->n_values++;
}

int32_t add_random_value(rig *r, int32_t width, float magnitude) {
    int32_t id = add_value(r, width);
    for (size_t i = 0; i < count_floats(r, id); i++)
        r->values[id].data[i] = random_between(r, -magnitude, magnitude);
    return id;
}

int32_t add_lossless_value(rig *r, int32_t width) {
    int32_t id = add_value(r, width);
    float *x = r->values[id].data;
    for (size_t i = 0; i < count_floats(r, id); i++)
        x[i] = ((float)random_below(r, 255) - 127) / 64;
    for (size_t i = 0; i + 32 <= count_floats(r, id); i += 32) {
        float *peak = x + i + random_below(r, 32);
        *peak = copysignf(127.0f / 64, *peak);
    }
    return id;
}

/* ---- Running ---- */

void expect_no_fault(const rig *r, device_fault fault) {
    if (fault)
        fail_msg("%s: %s", r->label, fault);
}

program build_program(rig *r, const op *ops, int32_t n_ops) {
    prepared_program *entry = take_memory(r, 1, sizeof *entry);
    *entry = (prepared_program){r->programs, {ops, n_ops, r->twins, &r->cache, r->options}};
    program *p = &entry->program;
    p->workspace = take_device_memory(r, r->device->workspace_bytes(r->device, p));
    r->programs = entry;
    expect_no_fault(r, r->device->prepare(r->device, p));
    return *p;
}

void run_program(rig *r, const program *p, const step_batch *batch) {
    bool is_used[MAX_VALUES] = {0};
    const op *writers[MAX_VALUES] = {0};
    for (const op *node = first_op_of(p, batch); node < end_op_of(p, batch); node++) {
        for (int i = 0; i < MAX_OP_VALUES; i++)
            is_used[node->inputs[i]] = true;
        for (int i = 0; i < MAX_OP_VALUES && node->outputs[i]; i++) {
            fill_with_nan(r, node->outputs[i]);
            is_used[node->outputs[i]] = true;
            writers[node->outputs[i]] = node;
        }
    }
    for (int32_t id = 1; id < r->n_values && r->gpu; id++)
        if (is_used[id])
            mirror_copy(r->mirror, r->twins[id].data, r->values[id].data,
                        count_floats(r, id) * sizeof(float));

    expect_no_fault(r, r->device->run(r->device, p, batch));

    for (int32_t id = 1; id < r->n_values; id++) {
        if (!writers[id])
            continue;
        if (r->gpu)
            mirror_copy(r->mirror, r->values[id].data, r->twins[id].data,
                        count_floats(r, id) * sizeof(float));
        const int32_t n_rows = op_rows(writers[id], batch);
        const float *unused = row_of(r, id, n_rows), *end = row_of(r, id, r->options.max_rows);
        if (!is_filled(unused, NAN_FILL, (size_t)(end - unused) * sizeof *unused))
            fail_msg("%s: wrote past row %d", r->label, n_rows);
    }
}

void run_op(rig *r, const op *node) {
    for (int i = 0; i < MAX_OP_VALUES; i++)
        r->expected[node->outputs[i]] = NULL;
    program p = build_program(r, node, 1);
    run_program(r, &p, &(step_batch){.n_rows = r->options.max_rows, .is_sparse = r->is_sparse});
}

/* ---- Checks ---- */

static void expect_within(const rig *r, const char *way, int32_t id, int32_t row, const float *found,
                          const estimate *expected) {
    for (int32_t i = 0; i < r->values[id].width; i++) {
        double bound = expected[i].error + FLT_MIN; /* a subnormal result may be flushed to zero */
        if (!(fabs(found[i] - expected[i].value) <= bound && isfinite(bound)))
            fail_msg("%s%s%s: value %d [%d][%d] is %.9g, not %.9g within %.3g", r->label, *way ? ", " : "",
                     way, id, row, i, found[i], expected[i].value, bound);
    }
}

void expect_row(rig *r, int32_t id, int32_t row, const estimate *expected) {
    expect_within(r, "", id, row, row_of(r, id, row), expected);
    if (!r->gpu)
        return;
    const size_t list_bytes = (size_t)r->options.max_rows * sizeof(void *);
    const size_t row_bytes = (size_t)r->values[id].width * sizeof *expected;
    if (!r->expected[id])
        r->expected[id] = memset(take_memory(r, list_bytes, 1), 0, list_bytes);
    r->expected[id][row] = memcpy(take_memory(r, row_bytes, 1), expected, row_bytes);
}

void expect_row_again(const rig *r, const char *way, int32_t id, int32_t row, const float *found) {
    if (r->expected[id] && r->expected[id][row])
        expect_within(r, way, id, row, found, r->expected[id][row]);
}

void expect_same_bits(const rig *r, const char *way, const float *found, const float *expected, size_t n) {
    for (size_t i = 0; i < n; i++)
        if (float_to_bits(found[i]) != float_to_bits(expected[i]) && !(isnan(found[i]) && isnan(expected[i])))
            fail_msg("%s, %s: float %zu is %a, but was %a", r->label, way, i, found[i], expected[i]);
}

bool takes_exact_integers(const rig *r, const tensor_rows *rows) {
    return has_family(r, FAMILY_INT8) && r->options.max_rows >= MIN_INT8_TOKENS && rows->n_matrices == 1 &&
           rows->type->is_rotated && has_integer_kernel(rows->type) && r->options.activation_bits != 16;
}

static bool rounds_alike(const rig *r, const op *node, int32_t n_rows) {
    for (int32_t i = 0; node->kind == OP_LINEAR && i < node->linear.n_products; i++)
        if (takes_exact_integers(r, &node->linear.products[i].matrix->rows))
            return n_rows >= MIN_INT8_TOKENS;
    return true;
}

/* Runs the op again, in the buffers of a fork, on its last `n_rows`. */
static void expect_same_rows(const rig *r, const char *way, rig *again, const program *p, int32_t n_rows) {
    const int32_t first_row = r->options.max_rows - n_rows;
    for (int32_t id = 1; id < r->n_values; id++) {
        fill_with_nan(again, id);
        memcpy(again->values[id].data, row_of(r, id, first_row),
               (size_t)n_rows * (size_t)r->values[id].width * sizeof(float));
    }
    run_program(again, p,
                &(step_batch){.n_rows = n_rows, .is_sparse = r->is_sparse ? r->is_sparse + first_row : NULL});
    for (int i = 0; i < MAX_OP_VALUES && p->ops->outputs[i]; i++) {
        const int32_t id = p->ops->outputs[i];
        if (!r->gpu || first_row == 0)
            expect_same_bits(r, way, row_of(again, id, 0), row_of(r, id, first_row),
                             (size_t)n_rows * (size_t)r->values[id].width);
        else
            for (int32_t row = 0; row < n_rows; row++)
                expect_row_again(r, way, id, first_row + row, row_of(again, id, row));
    }
}

static void expect_same_on_threads(rig *r, const op *node, int32_t n_threads, const int32_t *sizes,
                                   size_t n_sizes) {
    rig again = fork_scenario(r);
    again.options.n_threads = n_threads;
    for (int32_t id = 1; id < r->n_values; id++)
        add_value(&again, r->values[id].width);
    /* Preparing a program takes a GPU longer than all these runs, so there the last one serves again. */
    if (r->gpu)
        memcpy(again.twins, r->twins, sizeof again.twins);
    const program p = r->gpu ? r->programs->program : build_program(&again, node, 1);
    for (size_t i = 0; i < n_sizes; i++) {
        char way[80];
        snprintf(way, sizeof way, "again for %d tokens on %d threads%s", sizes[i], n_threads,
                 r->is_unpacked ? ", unpacked" : "");
        if (rounds_alike(r, node, sizes[i]))
            expect_same_rows(r, way, &again, &p, sizes[i]);
    }
    end_scenario(&again);
}

void expect_same_in_batches(rig *r, const op *node, const int32_t *sizes, size_t n_sizes) {
    expect_same_on_threads(r, node, 1, sizes, n_sizes);
}

void expect_reproducible(rig *r, const op *node) {
    const int32_t one = 1, all = r->options.max_rows;
    /* Emulation is slow, and has no races that a repeat could show. */
    const size_t n_sizes = is_real_gpu(r) ? 3 : r->gpu ? all > 1 : 2;
    expect_same_in_batches(r, node, (int32_t[]){one, (all + 1) / 2, all}, n_sizes);
    if (r->gpu)
        return;
    expect_same_on_threads(r, node, 3, &all, 1);
    if (!use_packed_matrices(r, false))
        return;
    expect_same_on_threads(r, node, 1, &all, 1);
    expect_same_on_threads(r, node, 3, &one, 1);
    use_packed_matrices(r, true);
}

/* ---- Cases ---- */

/* On a CPU layer, or else on a GPU, which stays open between cases. */
typedef struct device_case {
    const kernel_case *test;
    const cpu_layer *layer;
    const test_gpu *gpu;
    rig r;
} device_case;

static void *allocate_aligned(void *user, size_t n_bytes, size_t alignment) {
    (void)user;
    void *memory;
    return posix_memalign(&memory, alignment < sizeof memory ? sizeof memory : alignment, n_bytes) ? NULL
                                                                                                   : memory;
}

static void release_aligned(void *user, void *memory) {
    (void)user;
    free(memory);
}

host_memory system_memory(void) {
    return (host_memory){allocate_aligned, release_aligned};
}

static void *allocate_or_fail(void *user, size_t n_bytes, size_t alignment) {
    failing_memory *memory = user;
    if (memory->n_calls++ == memory->failing_call)
        return NULL;
    memory->n_held++;
    return system_memory().allocate(NULL, n_bytes, alignment);
}

static void release_counted(void *user, void *block) {
    ((failing_memory *)user)->n_held--;
    system_memory().release(NULL, block);
}

host_memory memory_that_fails(failing_memory *counts) {
    return (host_memory){allocate_or_fail, release_counted, counts};
}

const cpu_layer *runnable_layer(const char *name) {
    const cpu_layer *native = cpu_best_layer(name);
    if (strcmp(native->name, name) == 0)
        return native;
#ifdef INFER_EMULATES_X86
    for (const cpu_layer *layer = emulated_layers; layer->name; layer++)
        if (strcmp(layer->name, name) == 0 && !(layer->features & ~infer_cpu_features()))
            return layer;
#endif
    return NULL;
}

static void run_case(void **state) {
    device_case *c = *state;
    if (c->gpu) {
        c->r = (rig){c->gpu->device, c->gpu, open_mirror(c->gpu->device)};
    } else {
        if (c->layer->request_permission && !c->layer->request_permission())
            skip();
        c->r.device = infer_cpu_open(c->layer, system_memory());
    }
    assert_non_null(c->r.device);
    c->test->run(&c->r);
    end_scenario(&c->r);
}

static int close_case(void **state) {
    rig *r = &((device_case *)*state)->r;
    release_blocks(r);
    close_mirror(r->mirror);
    if (r->device && !r->gpu)
        r->device->close(r->device);
    return 0;
}

bool is_chosen(const char *variable, const char *name) {
    const char *list = getenv(variable);
    for (size_t length; list && *list; list += length + (list[length] == ',')) {
        length = strcspn(list, ",");
        if (length == strlen(name) && strncmp(list, name, length) == 0)
            return true;
    }
    return !list;
}

static bool is_in_shard(size_t index) {
    char *shard = getenv("INFER_TEST_SHARD");
    const size_t first = shard ? strtoul(shard, &shard, 10) : 0;
    const size_t period = shard && *shard == '/' ? strtoul(shard + 1, NULL, 10) : 0;
    return period == 0 || index % period == first;
}

static bool belongs_on(const kernel_case *test, const test_gpu *gpu) {
    return test->place == ON_ANY_DEVICE || test->place == (gpu ? ON_GPU : ON_CPU) ||
           (test->place == ON_REAL_GPU && gpu && !gpu->is_emulated);
}

static int count_failures(device_case where, const char *device_name, bool is_emulated,
                          const kernel_case *cases, size_t n_cases) {
    int n_failed = 0;
    for (const kernel_case *test = cases; test < cases + n_cases; test++) {
        if (!belongs_on(test, where.gpu) || !is_in_shard((size_t)(test - cases)) ||
            !is_chosen("INFER_TEST_CASE", test->name) ||
            (getenv("INFER_TEST_OMIT") && is_chosen("INFER_TEST_OMIT", test->name)))
            continue;
        char name[128];
        snprintf(name, sizeof name, "%s%s: %s", device_name, is_emulated ? " (emulated)" : "", test->name);
        device_case state = {test, where.layer, where.gpu};
        const struct CMUnitTest tests[] = {{name, run_case, NULL, close_case, &state}};
        n_failed += cmocka_run_group_tests_name(name, tests, NULL, NULL);
    }
    return n_failed;
}

static int run_cases(const kernel_case *cases, size_t n_cases, bool has_gpu_cases) {
    int n_failed = 0, n_run = 0;
    for (const cpu_layer *row = infer_cpu_layers(); row->name; row++) {
        if (!is_chosen("INFER_TEST_LAYER", row->name))
            continue;
        const cpu_layer *layer = runnable_layer(row->name);
        if (layer) {
            n_failed += count_failures((device_case){.layer = layer}, layer->name,
                                       layer != cpu_best_layer(layer->name), cases, n_cases);
            n_run++;
        } else {
            printf("%s: skipped, as it does not run here\n", row->name);
        }
    }
    for (const gpu_variant *variant = gpu_variants; variant->name && has_gpu_cases; variant++) {
        test_gpu gpu = {0};
        if (is_chosen("INFER_TEST_LAYER", variant->name) && !open_test_gpu(&gpu, variant, system_memory()))
            return 1;
        if (gpu.device) {
            n_failed +=
                count_failures((device_case){.gpu = &gpu}, variant->name, gpu.is_emulated, cases, n_cases);
            n_run++;
            gpu.device->close(gpu.device);
        }
    }
    return n_run == 0 ? EXIT_SKIPPED : n_failed > 0;
}

int run_on_every_layer(const kernel_case *cases, size_t n_cases) {
    return run_cases(cases, n_cases, false);
}

int run_on_every_device(const kernel_case *cases, size_t n_cases) {
    return run_cases(cases, n_cases, true);
}
