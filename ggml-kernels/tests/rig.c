#include "rig.h"

#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>

#include "emulation/layers.h"
#include "weights.h"

enum {
    GUARD_BYTES = 256,
    GUARD_FILL = 0x7F, /* huge as a float and NaN as an F16, so a stray read shows too */
    NAN_FILL = 0xFF,
    EXIT_SKIPPED = 77
};

/* ---- Guarded memory ---- */

typedef struct guarded_block {
    struct guarded_block *next;
    uint8_t *front_guard, *back_guard;
} guarded_block;

void *take_memory(rig *r, size_t count, size_t item_bytes) {
    const size_t n_bytes = count * item_bytes;
    guarded_block *block =
        r->device->allocate(r->device, BACKEND_ALIGNMENT + 2 * GUARD_BYTES + n_bytes, false);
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

static bool is_filled(const void *memory, uint8_t fill, size_t n_bytes) {
    const uint8_t *bytes = memory;
    return n_bytes == 0 || (bytes[0] == fill && memcmp(bytes, bytes + 1, n_bytes - 1) == 0);
}

/* Returns whether all guards were intact. */
static bool release_blocks(rig *r) {
    bool is_intact = true;
    while (r->blocks) {
        guarded_block *block = r->blocks;
        ASAN_UNPOISON_MEMORY_REGION(block->front_guard, GUARD_BYTES);
        ASAN_UNPOISON_MEMORY_REGION(block->back_guard, GUARD_BYTES);
        is_intact &= is_filled(block->front_guard, GUARD_FILL, GUARD_BYTES) &&
                     is_filled(block->back_guard, GUARD_FILL, GUARD_BYTES);
        r->blocks = block->next;
        r->device->release(r->device, block);
    }
    return is_intact;
}

/* ---- Scenarios ---- */

rig fork_scenario(const rig *r) {
    rig copy = *r;
    copy.blocks = NULL;
    copy.n_values = 1;
    return copy;
}

void end_scenario(rig *r) {
    if (!release_blocks(r))
        fail_msg("%s: wrote outside a buffer", r->label);
}

void begin_scenario(rig *r, int32_t max_rows, const char *format, ...) {
    end_scenario(r);
    *r = (rig){r->device, .options = {max_rows, max_rows, .n_threads = 1, .activation_bits = 8},
               .n_values = 1};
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
    r->values[r->n_values] =
        (value_buffer){take_memory(r, (size_t)r->options.max_rows * (size_t)width, sizeof(float)), width};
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

program build_program(rig *r, const op *ops, int32_t n_ops) {
    program p = {ops, n_ops, r->values, &r->cache, r->options};
    p.workspace = take_memory(r, r->device->workspace_bytes(r->device, &p), 1);
    r->device->prepare(r->device, &p);
    return p;
}

void run_program(rig *r, const program *p, const step_batch *batch) {
    for (const op *node = p->ops; node < p->ops + p->n_ops; node++)
        for (int i = 0; i < MAX_OP_VALUES && node->outputs[i]; i++)
            fill_with_nan(r, node->outputs[i]);
    r->device->run(r->device, p, batch);
    for (const op *node = p->ops; node < p->ops + p->n_ops; node++) {
        int32_t n_rows = node->on_selected_rows ? batch->n_selected : batch->n_rows;
        for (int i = 0; i < MAX_OP_VALUES && node->outputs[i]; i++) {
            const float *unused = row_of(r, node->outputs[i], n_rows);
            const float *end = row_of(r, node->outputs[i], r->options.max_rows);
            if (!is_filled(unused, NAN_FILL, (size_t)(end - unused) * sizeof *unused))
                fail_msg("%s: wrote past row %d", r->label, n_rows);
        }
    }
}

void run_op(rig *r, const op *node) {
    program p = build_program(r, node, 1);
    run_program(r, &p, &(step_batch){.n_rows = r->options.max_rows});
}

void expect_same_bits(const rig *r, const char *way, const float *found, const float *expected, size_t n) {
    for (size_t i = 0; i < n; i++)
        if (float_to_bits(found[i]) != float_to_bits(expected[i]) && !(isnan(found[i]) && isnan(expected[i])))
            fail_msg("%s, %s: float %zu is %a, but was %a", r->label, way, i, found[i], expected[i]);
}

/* Runs the op again, in other buffers, on its last `n_rows`. */
static void expect_same_rows(rig *r, const char *way, const op *node, int32_t n_rows, int32_t n_threads) {
    const int32_t first_row = r->options.max_rows - n_rows;
    rig again = fork_scenario(r);
    again.options.n_threads = n_threads;
    for (int32_t id = 1; id < r->n_values; id++) {
        add_value(&again, r->values[id].width);
        r->device->copy(r->device, again.values[id].data, row_of(r, id, first_row),
                        (size_t)n_rows * (size_t)r->values[id].width * sizeof(float));
    }
    program p = build_program(&again, node, 1);
    run_program(&again, &p, &(step_batch){.n_rows = n_rows});
    for (int i = 0; i < MAX_OP_VALUES && node->outputs[i]; i++) {
        int32_t id = node->outputs[i];
        expect_same_bits(r, way, row_of(&again, id, 0), row_of(r, id, first_row),
                         (size_t)n_rows * (size_t)r->values[id].width);
    }
    end_scenario(&again);
}

void expect_reproducible(rig *r, const op *node) {
    const int32_t n_rows = r->options.max_rows;
    expect_same_rows(r, "one token alone", node, 1, 1);
    expect_same_rows(r, "half the tokens", node, (n_rows + 1) / 2, 1);
    expect_same_rows(r, "on 3 threads", node, n_rows, 3);
    if (!use_packed_matrices(r, false))
        return;
    expect_same_rows(r, "unpacked", node, n_rows, 1);
    expect_same_rows(r, "unpacked, one token alone on 3 threads", node, 1, 3);
    use_packed_matrices(r, true);
}

/* ---- Cases ---- */

typedef struct layer_case {
    const kernel_case *test;
    const cpu_layer *layer;
    rig r;
} layer_case;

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
    layer_case *c = *state;
    if (c->layer->request_permission && !c->layer->request_permission())
        skip();
    c->r.device = infer_cpu_open(c->layer, system_memory());
    assert_non_null(c->r.device);
    c->test->run(&c->r);
    end_scenario(&c->r);
}

static int close_case(void **state) {
    rig *r = &((layer_case *)*state)->r;
    release_blocks(r);
    if (r->device)
        r->device->close(r->device);
    return 0;
}

static int count_failures(const cpu_layer *layer, const kernel_case *cases, size_t n_cases) {
    const char *manner = layer == cpu_best_layer(layer->name) ? "" : " (emulated)";
    const char *omitted = getenv("INFER_TEST_OMIT");
    int n_failed = 0;
    for (const kernel_case *test = cases; test < cases + n_cases; test++) {
        if (omitted && strstr(omitted, test->name))
            continue;
        char name[128];
        snprintf(name, sizeof name, "%s%s: %s", layer->name, manner, test->name);
        layer_case state = {test, layer};
        const struct CMUnitTest tests[] = {{name, run_case, NULL, close_case, &state}};
        n_failed += cmocka_run_group_tests_name(name, tests, NULL, NULL);
    }
    return n_failed;
}

int run_on_every_layer(const kernel_case *cases, size_t n_cases) {
    const char *only = getenv("INFER_TEST_LAYER");
    int n_failed = 0, n_run = 0;
    for (const cpu_layer *row = infer_cpu_layers(); row->name; row++) {
        if (only && strcmp(only, row->name) != 0)
            continue;
        const cpu_layer *layer = runnable_layer(row->name);
        if (layer) {
            n_failed += count_failures(layer, cases, n_cases);
            n_run++;
        } else {
            printf("%s: skipped, as it does not run here\n", row->name);
        }
    }
    return n_run == 0 ? EXIT_SKIPPED : n_failed > 0;
}
