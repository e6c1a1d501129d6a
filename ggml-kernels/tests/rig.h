/* Runs ops through the backend table alone, so the same cases serve every layer and survive tuning.
 *
 * A case goes through scenarios. Each has a label, which seeds its random numbers and is printed on failure.
 * Its memory starts as NaN, has guards on both sides and lasts until the next scenario begins. */
#ifndef INFER_KERNEL_TESTS_RIG_H
#define INFER_KERNEL_TESTS_RIG_H

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "cpu/cpu.h"

#define COUNT(array) (sizeof(array) / sizeof(array)[0])

enum {
    MAX_VALUES = 16
};

typedef struct rig {
    backend *device;
    char label[200];
    uint64_t random_state;
    run_options options; /* a scenario starts with one thread and 8-bit activations */
    cache_spec cache;    /* of layer 0 */
    value_buffer values[MAX_VALUES];
    int32_t n_values;
    struct guarded_block *blocks; /* the newest first */
    struct weight *weights;
} rig;

typedef struct kernel_case {
    const char *name;
    void (*run)(rig *r);
} kernel_case;

#define KERNEL_CASE(function) ((kernel_case){#function, function})

/* Or only on the one that $INFER_TEST_LAYER names, and without the cases that $INFER_TEST_OMIT names. Returns
 * the exit status. */
int run_on_every_layer(const kernel_case *cases, size_t n_cases);

/* The layer itself if this machine runs it, or else its emulation, or else NULL. */
const cpu_layer *runnable_layer(const char *name);

host_memory system_memory(void);

/* Values will have room for `max_rows`. */
__attribute__((format(printf, 3, 4))) void begin_scenario(rig *r, int32_t max_rows, const char *format, ...);

/* A copy without values, whose memory is its own until end_scenario. */
rig fork_scenario(const rig *r);
void end_scenario(rig *r);

void *take_memory(rig *r, size_t count, size_t item_bytes);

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

void expect_same_bits(const rig *r, const char *way, const float *found, const float *expected, size_t n);

/* After run_op: other thread counts, unpacked matrices and smaller batches must give the same bits. */
void expect_reproducible(rig *r, const op *node);

#endif
