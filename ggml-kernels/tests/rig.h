/* Runs ops through the backend table alone, so the same cases serve every layer and survive tuning.
 *
 * A case goes through scenarios. Each has a label, which seeds its random numbers and is printed on failure.
 * Its memory starts as NaN, has guards on both sides and lasts until the next scenario begins.
 *
 * Cases read and write values on the host. On a GPU each has a twin, which is kept up to date around runs. */
#ifndef INFER_KERNEL_TESTS_RIG_H
#define INFER_KERNEL_TESTS_RIG_H

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "cpu/cpu.h"
#include "gpu.h"

#define COUNT(array) (sizeof(array) / sizeof(array)[0])

enum {
    MAX_VALUES = 16
};

/* A kernel's result must lie within `error` of `value`. */
typedef struct estimate {
    double value, error;
} estimate;

typedef struct rig {
    backend *device;
    const test_gpu *gpu;   /* NULL on the CPU */
    struct mirror *mirror; /* likewise */
    bool is_fork, is_unpacked;
    char label[200];
    uint64_t random_state;
    run_options options;   /* a scenario starts with one thread and 8-bit activations */
    const bool *is_sparse; /* the marks of the rows that run_op runs; a scenario starts with NULL */
    cache_spec cache;      /* of layer 0 */
    value_buffer values[MAX_VALUES], twins[MAX_VALUES];
    const estimate **expected[MAX_VALUES]; /* on a GPU, by row: what expect_row was given, or NULL */
    int32_t n_values;
    struct guarded_block *blocks; /* the newest first */
    struct weight *weights;
    struct prepared_program *programs;
} rig;

static inline bool has_family(const rig *r, uint32_t any_of) {
    return r->gpu && r->gpu->families & any_of;
}

/* Emulation is too slow for the sizes of real models. */
static inline bool is_real_gpu(const rig *r) {
    return r->gpu && !r->gpu->is_emulated;
}

typedef enum case_place {
    ON_ANY_DEVICE,
    ON_CPU,
    ON_GPU,
    ON_REAL_GPU
} case_place;

typedef struct kernel_case {
    const char *name;
    void (*run)(rig *r);
    case_place place;
} kernel_case;

#define KERNEL_CASE(function)           ((kernel_case){#function, function})
#define KERNEL_CASE_ON(place, function) ((kernel_case){#function, function, place})

/* These return the exit status. The environment can narrow a run:
 *
 *     INFER_TEST_LAYER   to some CPU layers or GPU variants, with commas between them
 *     INFER_TEST_CASE    to some cases; INFER_TEST_OMIT, to all others
 *     INFER_TEST_TYPE    to some types, where a case goes through them
 *     INFER_TEST_SHARD   as I/N, to every Nth case from the Ith, which counts from 0 */
int run_on_every_layer(const kernel_case *cases, size_t n_cases);
int run_on_every_device(const kernel_case *cases, size_t n_cases);

/* Whether such a variable is unset or lists the name. */
bool is_chosen(const char *variable, const char *name);

/* The layer itself if this machine runs it, or else its emulation, or else NULL. */
const cpu_layer *runnable_layer(const char *name);

host_memory system_memory(void);

typedef struct failing_memory {
    int n_calls, failing_call, n_held;
} failing_memory;

host_memory memory_that_fails(failing_memory *counts);

/* Values will have room for `max_rows`. */
__attribute__((format(printf, 3, 4))) void begin_scenario(rig *r, int32_t max_rows, const char *format, ...);

/* A copy without values, whose memory is its own until end_scenario. */
rig fork_scenario(const rig *r);
void end_scenario(rig *r);

void *take_memory(rig *r, size_t count, size_t item_bytes);
void *take_device_memory(rig *r, size_t n_bytes);

void expect_no_fault(const rig *r, device_fault fault);

uint32_t random_below(rig *r, uint32_t limit);
float random_between(rig *r, float low, float high);

/* ---- Values ---- */

int32_t add_value(rig *r, int32_t width);
int32_t add_random_value(rig *r, int32_t width, float magnitude);

/* Whole multiples of 1/64, reaching ±127 of them in each run of 32: rounding to 8 bits loses nothing. */
int32_t add_lossless_value(rig *r, int32_t width);

static inline float *row_of(const rig *r, int32_t id, int32_t row) {
    return r->values[id].data + (size_t)row * (size_t)r->values[id].width;
}

static inline size_t count_floats(const rig *r, int32_t id) {
    return (size_t)r->options.max_rows * (size_t)r->values[id].width;
}

void fill_with_nan(const rig *r, int32_t id);

/* ---- Running ---- */

/* Takes the options as they are now. */
program build_program(rig *r, const op *ops, int32_t n_ops);

/* Fills the outputs with NaN first, and checks that their unused rows stay so. */
void run_program(rig *r, const program *p, const step_batch *batch);

/* Runs an op that needs nothing of the batch on all rows. */
void run_op(rig *r, const op *node);

/* ---- Checks ---- */

void expect_same_bits(const rig *r, const char *way, const float *found, const float *expected, size_t n);

void expect_row(rig *r, int32_t id, int32_t row, const estimate *expected);

/* On a GPU, batches of different sizes agree only within the bounds. Checks another result for a row against
 * what expect_row was given for it, if anything. */
void expect_row_again(const rig *r, const char *way, int32_t id, int32_t row, const float *found);

/* Whether a GPU multiplies this matrix's own integers by rounded activations, as W4A8 and W4A4 mean it.
 * Batches too small for that get other results. */
bool takes_exact_integers(const rig *r, const tensor_rows *rows);

/* After run_op: other thread counts, unpacked matrices and smaller batches must give the same bits. On a GPU,
 * the same batch must, and smaller ones must keep within the bounds. */
void expect_reproducible(rig *r, const op *node);

/* Likewise, for batches of these sizes alone. */
void expect_same_in_batches(rig *r, const op *node, const int32_t *sizes, size_t n_sizes);

#endif
