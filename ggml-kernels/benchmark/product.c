#include "product.h"

#include <omp.h>
#include <stdlib.h>

#include "formats/half.h"

enum {
    ROTATED_BYTES = 256 << 20,
    /* A matrix repeats these. They are far more than a branch predictor or a codebook's cache lines tell
     * apart. */
    N_DISTINCT_ROWS = 256,
    MAX_RUNS = 1000
};

static float random_float(void) {
    return (float)(drand48() - 0.5);
}

static float *random_floats(const backend *device, size_t n) {
    float *values = device->allocate(device, n * sizeof *values, false);
    for (size_t i = 0; i < n; i++)
        values[i] = random_float();
    return values;
}

/* Random bytes reach every code and index. Only the scales must be tamed, to keep the sums finite. */
static void write_random_block(uint8_t *block, const type_info *type) {
    if (!type->unpack) {
        infer_encode_row(block, type, &(float){random_float()}, 1);
        return;
    }
    for (int32_t i = 0; i < type->block_bytes; i++)
        block[i] = (uint8_t)(lrand48() >> 8);
    block_codes fields;
    type->unpack(&fields, block, 1);
    fields.scale = type->codes.scales == SCALE_E8M0 ? (uint16_t)(116 + lrand48() % 4)
                                                    : f16_from_float(random_float() / 256);
    fields.offset = f16_from_float(random_float() / 256);
    type->pack(block, &fields);
}

void product_create(timed_product *p, const backend *device, run_options options, const type_info *type,
                    const product_shape *shape) {
    const size_t n_bytes = N_DISTINCT_ROWS * type_row_bytes(type, (size_t)shape->n_cols);
    uint8_t *rows = device->allocate(device, n_bytes, false);
    for (size_t at = 0; at < n_bytes; at += (size_t)type->block_bytes)
        write_random_block(rows + at, type);

    *p = (timed_product){device, options, {OP_LINEAR, .inputs = {1}, .linear.is_gated = shape->is_gated}};
    for (int32_t i = 0; i < MAX_OP_VALUES && shape->n_rows[i] > 0; i++) {
        p->matrices[i] =
            (op_weight){{type, rows, shape->n_cols, shape->n_rows[i], 1, N_DISTINCT_ROWS, 0}, WEIGHT_MATRIX};
        p->node.linear.products[p->node.linear.n_products++].matrix = &p->matrices[i];
        p->node.outputs[i] = shape->is_gated && i > 0 ? 0 : 2 + i;
        p->offsets[i] = p->copy_bytes;
        p->copy_bytes += align_up(device->packed_bytes(device, &p->matrices[i]), BACKEND_ALIGNMENT);
    }
    p->node.linear.products[0].function = shape->is_gated ? ACTIVATION_SILU : ACTIVATION_NONE;

    p->n_copies = ROTATED_BYTES / p->copy_bytes + 1;
    p->copies = device->allocate(device, p->n_copies * p->copy_bytes, true);
    for (size_t copy = 0; copy < p->n_copies; copy++) {
        for (int32_t i = 0; i < p->node.linear.n_products; i++) {
            op_weight *matrix = &p->matrices[i];
            matrix->packed = p->copies + copy * p->copy_bytes + p->offsets[i];
            device->place(device, matrix, &p->node, 1, options.n_threads);
            if (copy == 0)
                device->pack(device, matrix, 0, 0, matrix->rows.n_rows, options.n_threads);
        }
        if (copy > 0)
            device->copy(device, p->copies + copy * p->copy_bytes, p->copies, p->copy_bytes);
    }
    device->release(device, rows);
}

void product_release(timed_product *p) {
    p->device->release(p->device, p->copies);
}

static double time_run(timed_product *p, const program *bound, const step_batch *batch) {
    char *copy = p->copies + p->next_copy++ % p->n_copies * p->copy_bytes;
    for (int32_t i = 0; i < p->node.linear.n_products; i++)
        p->matrices[i].packed = copy + p->offsets[i];
    const double start = omp_get_wtime();
    p->device->run(p->device, bound, batch);
    return omp_get_wtime() - start;
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

product_timing product_time(timed_product *p, int32_t n_tokens, double seconds) {
    const backend *device = p->device;
    value_buffer values[2 + MAX_OP_VALUES] = {[1].width = p->matrices[0].rows.n_cols};
    for (int i = 0; i < MAX_OP_VALUES && p->node.outputs[i]; i++)
        values[p->node.outputs[i]].width = p->matrices[i].rows.n_rows;
    for (int id = 1; id < 2 + MAX_OP_VALUES && values[id].width > 0; id++)
        values[id].data = random_floats(device, (size_t)n_tokens * (size_t)values[id].width);
    p->options.max_rows = n_tokens;
    program bound = {&p->node, 1, values, NULL, p->options};
    bound.workspace = device->allocate(device, device->workspace_bytes(device, &bound), false);
    device->prepare(device, &bound);

    const step_batch batch = {.n_rows = n_tokens};
    double times[MAX_RUNS];
    size_t n_runs = 0;
    for (; n_runs < 3 || (n_runs < MAX_RUNS && seconds > 0); n_runs++)
        seconds -= times[n_runs] = time_run(p, &bound, &batch);
    qsort(times, n_runs, sizeof *times, compare_doubles);
    const product_timing timing = {infer_op_cost(device, &bound, &p->node, &batch), times[n_runs / 2],
                                   times[0]};

    device->release(device, bound.workspace);
    for (int id = 1; id < 2 + MAX_OP_VALUES; id++)
        device->release(device, values[id].data);
    return timing;
}
