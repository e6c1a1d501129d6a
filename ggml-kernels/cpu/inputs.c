/* Preparing rows of activations for the products that will meet them. */
#include "cpu/matmul.h"

enum {
    MAX_PRIVATE_ROWS = 2 /* each thread prepares this many for itself rather than wait at a barrier */
};

static size_t input_bytes(const product *p) {
    return input_stride(p->kernel, p->rows->n_cols);
}

/* Whether two products see their input through the same map and rotation. */
static bool see_alike(const product *a, const product *b) {
    return a->step->map == b->step->map && a->rows->type->is_rotated == b->rows->type->is_rotated;
}

static bool sees_input_as_it_is(const product *p) {
    return !p->step->map && !p->rows->type->is_rotated;
}

input_set infer_cpu_take_inputs(worker *w, scratch *memory, const product *products, int32_t n_products,
                                size_t n_rows) {
    input_set inputs = {products, n_products};
    size_t n_seen = 0;
    for (int32_t i = 0; i < n_products; i++) {
        const product *p = &products[i];
        int32_t first = 0;
        while (products[first].layout.id != p->layout.id || !see_alike(&products[first], p))
            first++;
        inputs.rows[i] = first < i ? inputs.rows[first] : scratch_take(memory, n_rows, sizeof(input_row));
        inputs.blocks[i] = first < i ? NULL : scratch_take(memory, n_rows, input_bytes(p));
        n_seen = sees_input_as_it_is(p) ? n_seen : (size_t)p->rows->n_cols;
    }
    inputs.seen = scratch_take(&w->own, n_seen, sizeof(float));
    return inputs;
}

static void map_and_rotate(float *out, const cpu_kernels *kernels, const product *p, const float *x) {
    if (p->step->map)
        kernels->map_columns(out, x, packed_column_map(p->step->map), p->rows->n_cols);
    if (p->rows->type->is_rotated)
        kernels->rotate(out, p->step->map ? out : x, p->rows->n_cols);
}

void infer_cpu_prepare_input(const worker *w, const input_set *inputs, int64_t row, const float *x) {
    const product *viewer = NULL; /* for which inputs->seen was last written */
    for (int32_t i = 0; i < inputs->n_products; i++) {
        if (!inputs->blocks[i])
            continue;
        const product *p = &inputs->products[i];
        if (!sees_input_as_it_is(p) && !(viewer && see_alike(viewer, p))) {
            map_and_rotate(inputs->seen, w->kernels, p, x);
            viewer = p;
        }
        void *blocks = inputs->blocks[i] + (size_t)row * input_bytes(p);
        const float *seen = sees_input_as_it_is(p) ? x : inputs->seen;
        inputs->rows[i][row] = (input_row){
            blocks, p->kernel->prepare(blocks, &p->layout, seen, p->rows->n_cols), p->rows->n_cols};
    }
}

static void prepare_row(const worker *w, const input_set *inputs, int64_t row, int32_t id,
                        const norm_step *norm, float *normalized) {
    const float *x = value_row(w, id, row);
    if (norm->gain)
        w->kernels->normalize(normalized, x, norm, value_width(w, id));
    infer_cpu_prepare_input(w, inputs, row, norm->gain ? normalized : x);
}

input_set infer_cpu_prepare_value(worker *w, const product *products, int32_t n_products, int32_t id,
                                  const norm_step *norm) {
    float *normalized = scratch_take(&w->own, norm->gain ? (size_t)value_width(w, id) : 0, sizeof(float));
    input_set own = infer_cpu_take_inputs(w, &w->own, products, n_products, MAX_PRIVATE_ROWS);
    input_set shared = infer_cpu_take_inputs(w, &w->shared, products, n_products, (size_t)w->n_rows);
    if (is_measuring(w))
        return shared;
    if (w->n_rows <= MAX_PRIVATE_ROWS) {
        for (int32_t row = 0; row < w->n_rows; row++)
            prepare_row(w, &own, row, id, norm, normalized);
        return own;
    }
    for (int64_t row; infer_team_next(&w->team, &row, w->n_rows);)
        prepare_row(w, &shared, row, id, norm, normalized);
    infer_team_barrier(&w->team);
    return shared;
}
