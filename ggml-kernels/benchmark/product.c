#include "product.h"

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#include "formats/half.h"
#include "formats/sparse.h"

enum {
    /* A matrix repeats these. They are far more than a branch predictor or a codebook's cache lines tell
     * apart. */
    N_DISTINCT_ROWS = 256,
    N_DISTINCT_VALUES = 100003,
    COPY_ALIGNMENT = 256,
    SHORT_CHAIN = 8,
    LONG_CHAIN = 64, /* for up to as many tokens */
    MAX_RUNS = 1000
};

void require_success(device_fault fault) {
    if (fault) {
        fprintf(stderr, "%s\n", fault);
        exit(EXIT_FAILURE);
    }
}

static void *required(void *memory) {
    require_success(memory ? NULL : "out of memory");
    return memory;
}

static void *allocate(void *user, size_t n_bytes, size_t alignment) {
    (void)user;
    return required(aligned_alloc(alignment, align_up(n_bytes, alignment)));
}

static void release(void *user, void *memory) {
    (void)user;
    free(memory);
}

host_memory heap_memory(void) {
    return (host_memory){allocate, release};
}

static void warn(const void *user, const char *message) {
    (void)user;
    fprintf(stderr, "%s\n", message);
}

backend *open_cpu(const cpu_layer *layer) {
    const layer_request request = {infer_cpu_layers(), infer_cpu_features(), layer, warn};
    return required(infer_cpu_open_checked(&request, heap_memory()));
}

static float random_float(void) {
    return (float)(drand48() - 0.5);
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

static uint8_t *random_blocks(const type_info *type, size_t n_bytes) {
    uint8_t *blocks = required(malloc(n_bytes));
    for (size_t at = 0; at < n_bytes; at += (size_t)type->block_bytes)
        write_random_block(blocks + at, type);
    return blocks;
}

static uint8_t *random_dense_rows(const type_info *type, int32_t n_cols) {
    const size_t row_bytes = type_row_bytes(type, (size_t)n_cols), header_bytes = type_header_bytes(type);
    uint8_t *rows = required(malloc(N_DISTINCT_ROWS * row_bytes));
    for (uint8_t *row = rows; row < rows + N_DISTINCT_ROWS * row_bytes; row += row_bytes) {
        memcpy(row, &(float){random_float() / 2048}, header_bytes);
        for (size_t at = header_bytes; at < row_bytes; at += (size_t)type->block_bytes)
            write_random_block(row + at, type);
    }
    return rows;
}

/* Sets `n_set` of the `n_bits` from `first` on, any of them as likely as another. */
static void set_random_bits(uint8_t *mask, size_t first, size_t n_bits, size_t n_set) {
    for (size_t bit = first; n_set > 0; bit++, n_bits--)
        if ((size_t)lrand48() % n_bits < n_set) {
            mask[bit / 8] |= (uint8_t)(1 << bit % 8);
            n_set--;
        }
}

/* Every row fills its room. */
static void write_random_mask(uint8_t *mask, const sparse_format *format, size_t n_cols, bool is_in_pairs) {
    memset(mask, 0, sparse_mask_bytes(format, n_cols));
    if (!is_in_pairs || format->kind != SPARSE_BITMASK) {
        set_random_bits(mask, 0, sparse_units(format, n_cols), sparse_room(format, n_cols));
        return;
    }
    for (size_t col = 0; col < n_cols; col += 4)
        set_random_bits(mask, col, 4, 2);
}

static uint8_t *random_rows(const type_info *type, int32_t n_cols, bool is_in_pairs) {
    uint8_t *dense = random_dense_rows(type_dense(type), n_cols);
    if (!type_is_sparse(type))
        return dense;
    const sparse_format *format = &type->sparse;
    const size_t n = (size_t)n_cols, row_bytes = type_row_bytes(type, n);
    const size_t mask_bytes = sparse_mask_bytes(format, n), dense_bytes = type_row_bytes(type_dense(type), n);
    uint8_t *rows = required(malloc(N_DISTINCT_ROWS * row_bytes));
    for (size_t r = 0; r < N_DISTINCT_ROWS; r++) {
        uint8_t *row = rows + r * row_bytes;
        if (format->kind == SPARSE_BLOCKS && r % SPARSE_TILE_ROWS)
            memcpy(row, row - row_bytes, mask_bytes);
        else
            write_random_mask(row, format, n, is_in_pairs);
        memcpy(row + mask_bytes, dense + r * dense_bytes, row_bytes - mask_bytes);
        for (size_t at = mask_bytes; at < sparse_room_offset(format, n); at += sizeof(uint16_t))
            memcpy(row + at, &(uint16_t){f16_from_float(random_float() / 256)}, sizeof(uint16_t));
    }
    free(dense);
    return rows;
}

static void repeat_start(const backend *device, char *memory, size_t n_filled, size_t n_bytes) {
    for (; n_filled < n_bytes; n_filled *= 2)
        require_success(device->copy(device, memory + n_filled, memory,
                                     n_filled < n_bytes - n_filled ? n_filled : n_bytes - n_filled));
}

void *random_array(const backend *device, const type_info *type, size_t n) {
    const size_t n_bytes = type_row_bytes(type, n < N_DISTINCT_VALUES ? n : N_DISTINCT_VALUES);
    uint8_t *start = random_blocks(type, n_bytes);
    char *array = required(device->allocate(device, type_row_bytes(type, n), false));
    require_success(device->copy(device, array, start, n_bytes));
    repeat_start(device, array, n_bytes, type_row_bytes(type, n));
    free(start);
    return array;
}

op_weight random_matrices(const backend *device, const type_info *type, int32_t n_cols, int32_t n_rows,
                          int32_t n_matrices) {
    uint8_t *rows = random_rows(type, n_cols, false);
    op_weight weight = {{type, rows, n_cols, n_rows, n_matrices, N_DISTINCT_ROWS, 0}, WEIGHT_MATRIX};
    const size_t n_bytes = device->packed_bytes(device, &weight);
    weight.packed = required(device->allocate(device, n_bytes, true));
    require_success(device->pack(device, &weight, 0, 0, n_rows, omp_get_num_procs()));
    repeat_start(device, weight.packed, n_bytes / (size_t)n_matrices, n_bytes);
    free(rows);
    weight.rows.data = NULL;
    return weight;
}

op_weight random_column_map(const backend *device, int32_t n_cols) {
    const size_t n_bytes = COLUMN_MAP_ROWS * (size_t)n_cols * sizeof(float);
    float *sources = required(calloc(1, n_bytes)), *factors = sources + n_cols;
    for (int32_t col = 0; col < n_cols; col++) {
        const long other = lrand48() % (col + 1);
        sources[col] = sources[other];
        sources[other] = (float)col;
        factors[col] = 1 + random_float();
    }
    op_weight map = {{infer_type_info(TYPE_F32), NULL, n_cols, COLUMN_MAP_ROWS, 1}, WEIGHT_FLOATS};
    map.packed = required(device->allocate(device, n_bytes, false));
    require_success(device->copy(device, map.packed, sources, n_bytes));
    free(sources);
    return map;
}

void product_create(timed_product *p, const backend *device, run_options options, const type_info *type,
                    const product_shape *shape) {
    uint8_t *rows = random_rows(type, shape->n_cols, shape->is_in_pairs);
    op node = {OP_LINEAR, .inputs = {1}, .linear.is_gated = shape->is_gated};
    node.linear.products[0].function = shape->is_gated ? ACTIVATION_SILU : ACTIVATION_NONE;
    op_weight matrices[MAX_OP_VALUES];
    size_t offsets[MAX_OP_VALUES] = {0}, copy_bytes = 0;
    for (int32_t i = 0; i < MAX_OP_VALUES && shape->n_rows[i] > 0; i++, node.linear.n_products++) {
        matrices[i] =
            (op_weight){{type, rows, shape->n_cols, shape->n_rows[i], 1, N_DISTINCT_ROWS, 0}, WEIGHT_MATRIX};
        node.outputs[i] = shape->is_gated && i > 0 ? 0 : 2 + i;
        offsets[i] = copy_bytes;
        copy_bytes += align_up(device->packed_bytes(device, &matrices[i]), COPY_ALIGNMENT);
    }
    require_success(copy_bytes > 0 ? NULL : "a product needs rows");

    const size_t n_copies = ROTATED_BYTES / copy_bytes + 1;
    const size_t n_ops = device->has_own_memory ? align_up(LONG_CHAIN, n_copies) : n_copies;
    *p = (timed_product){device, options, required(calloc(n_ops, sizeof *p->ops)),
                         required(calloc(n_ops, sizeof *p->matrices)), (int32_t)n_ops};
    p->copies = required(device->allocate(device, n_copies * copy_bytes, true));
    for (size_t k = 0; k < n_ops; k++) {
        p->ops[k] = node;
        for (int32_t i = 0; i < node.linear.n_products; i++) {
            p->matrices[k][i] = matrices[i];
            p->matrices[k][i].packed = p->copies + k % n_copies * copy_bytes + offsets[i];
            p->ops[k].linear.products[i].matrix = &p->matrices[k][i];
        }
        for (int32_t i = 0; i < node.linear.n_products; i++)
            device->place(device, &p->matrices[k][i], &p->ops[k], 1, options.n_threads);
    }
    for (int32_t i = 0; i < node.linear.n_products; i++)
        require_success(device->pack(device, &p->matrices[0][i], 0, 0, shape->n_rows[i], options.n_threads));
    repeat_start(device, p->copies, copy_bytes, n_copies * copy_bytes);
    free(rows);
}

void product_release(timed_product *p) {
    p->device->release(p->device, p->copies);
    free(p->matrices);
    free(p->ops);
}

void product_bind(bound_product *b, timed_product *p, int32_t n_tokens) {
    const backend *device = p->device;
    *b = (bound_product){p, .values[1].width = p->matrices[0][0].rows.n_cols};
    for (int i = 0; i < MAX_OP_VALUES && p->ops->outputs[i]; i++)
        b->values[p->ops->outputs[i]].width = p->matrices[0][i].rows.n_rows;
    for (int id = 1; id < 2 + MAX_OP_VALUES && b->values[id].width > 0; id++)
        b->values[id].data =
            random_array(device, infer_type_info(TYPE_F32), (size_t)n_tokens * (size_t)b->values[id].width);
    p->options.max_rows = n_tokens;
    b->program = (program){p->ops, p->n_ops, b->values, NULL, p->options};
    b->program.workspace =
        required(device->allocate(device, device->workspace_bytes(device, &b->program), false));
    require_success(device->prepare(device, &b->program));
    b->cost = infer_op_cost(device, &b->program, p->ops, &(step_batch){.n_rows = n_tokens});
}

void product_unbind(bound_product *b) {
    const backend *device = b->product->device;
    device->finish(device, &b->program);
    device->release(device, b->program.workspace);
    for (int id = 1; id < 2 + MAX_OP_VALUES; id++)
        device->release(device, b->values[id].data);
}

double product_run(bound_product *b) {
    timed_product *p = b->product;
    step_batch batch = {.n_rows = b->program.options.max_rows};
    batch.n_ops = !p->device->has_own_memory ? 1 : batch.n_rows <= LONG_CHAIN ? p->n_ops : SHORT_CHAIN;
    batch.first_op = p->next_op + batch.n_ops <= p->n_ops ? p->next_op : 0;
    p->next_op = batch.first_op + batch.n_ops;
    const double start = omp_get_wtime();
    require_success(p->device->run(p->device, &b->program, &batch));
    return (omp_get_wtime() - start) / batch.n_ops;
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double median(double *values, size_t n) {
    qsort(values, n, sizeof *values, compare_doubles);
    return values[n / 2];
}

product_timing product_time(timed_product *p, int32_t n_tokens, double seconds) {
    bound_product bound;
    product_bind(&bound, p, n_tokens);
    const double deadline = omp_get_wtime() + seconds;
    double times[MAX_RUNS];
    size_t n_runs = 0;
    for (; n_runs < 3 || (n_runs < MAX_RUNS && omp_get_wtime() < deadline); n_runs++)
        times[n_runs] = product_run(&bound);
    product_timing timing = {bound.cost, median(times, n_runs)};
    timing.best_seconds = times[0];
    product_unbind(&bound);
    return timing;
}
