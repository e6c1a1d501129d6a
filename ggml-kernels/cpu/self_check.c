/* The check at start-up: a few small ops, which reach each primitive of a layer, on two backends. It catches
 * a faulty compiler, hypervisor or kernel before it garbles a reply. */
#include <math.h>
#include <string.h>

#include "cpu/layers.h"
#include "formats/half.h"

enum {
    N_TOKENS = 32 + 4 + 2 + 1, /* reaches the largest tile of tokens, and the smaller ones after it */
    N_DISTINCT = 3,            /* tokens of a product; the rest repeat them, and spare the slower backend */
    N_ROWS = 32,
    N_COLS = MAX_BLOCK_SIZE,
    HEAD_SIZE = 16,
    N_QUERY_HEADS = N_ROWS / HEAD_SIZE, /* which makes every output as wide */
    N_PAGES = (N_TOKENS + PAGE_SLOTS - 1) / PAGE_SLOTS,
    MAX_WEIGHT_BYTES = 2
};

/* As a share of a token's largest output. Layers differ by a hundredth of this, as they round differently. */
#define TOLERANCE 1e-4f

typedef struct check {
    _Alignas(BACKEND_ALIGNMENT) float x[N_TOKENS][N_COLS];
    float expected[N_TOKENS][N_ROWS], found[N_TOKENS][N_ROWS];
    uint8_t weights[N_ROWS * N_COLS * MAX_WEIGHT_BYTES];
    const backend *tested, *trusted;
    uint64_t random_state;
    bool lacks_memory;
} check;

static uint32_t next_random(check *c) {
    c->random_state = c->random_state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(c->random_state >> 32);
}

/* Within ±1, and exact in every float type. */
static float random_fraction(check *c) {
    return (float)((int32_t)(next_random(c) % 255) - 127) / 128;
}

static void *take(check *c, const backend *device, size_t n_bytes) {
    void *memory = device->allocate(device, n_bytes, false);
    c->lacks_memory |= !memory;
    return memory;
}

/* Leaves NaN in `out` unless the op runs. */
static void run_op(check *c, const backend *device, program p, const step_batch *batch) {
    memset(p.values[p.ops->outputs[0]].data, 0xFF, (size_t)batch->n_rows * sizeof *c->found);
    p.options.max_rows = batch->n_rows;
    p.options.n_threads = 1;
    p.workspace = take(c, device, device->workspace_bytes(device, &p));
    if (!c->lacks_memory) {
        device->prepare(device, &p);
        device->run(device, &p, batch);
    }
    device->release(device, p.workspace);
}

static bool agree(const check *c, int32_t n_tokens, int32_t n_distinct) {
    for (int32_t token = 0; token < n_tokens; token++) {
        const float *expected = c->expected[token % n_distinct];
        float largest = 0;
        for (int32_t i = 0; i < N_ROWS; i++)
            largest = fabsf(expected[i]) > largest ? fabsf(expected[i]) : largest;
        for (int32_t i = 0; i < N_ROWS; i++)
            if (!(fabsf(c->found[token][i] - expected[i]) <= TOLERANCE * largest))
                return false;
    }
    return true;
}

/* ---- Products ---- */

/* The first token is half extreme, the second wholly, and the third has to be rounded. */
static void write_tokens(check *c) {
    for (int32_t i = 0; i < N_COLS; i++) {
        c->x[0][i] = i < N_COLS / 2 ? 1 : random_fraction(c);
        c->x[1][i] = -1;
        c->x[2][i] = random_fraction(c);
    }
    c->x[2][N_COLS - 1] = 3;
    for (int32_t token = N_DISTINCT; token < N_TOKENS; token++)
        memcpy(c->x[token], c->x[token % N_DISTINCT], sizeof *c->x);
}

/* Rows of one repeated byte have the extreme codes and factors of any type, and the other rows are random. */
static void write_weights(check *c, const type_info *type) {
    static const uint8_t extremes[] = {0x00, 0xFF, 0x7F, 0x80};
    const size_t row_bytes = type_row_bytes(type, N_COLS);
    for (size_t row = 0; row < N_ROWS; row++) {
        uint8_t *bytes = c->weights + row * row_bytes;
        if (!type->unpack) {
            float values[N_COLS];
            for (int32_t i = 0; i < N_COLS; i++)
                values[i] = random_fraction(c);
            infer_encode_row(bytes, type, values, N_COLS);
            continue;
        }
        for (size_t i = 0; i < row_bytes; i++)
            bytes[i] = row < sizeof extremes ? extremes[row] : (uint8_t)next_random(c);
        for (uint8_t *block = bytes; block < bytes + row_bytes; block += type->block_bytes) {
            block_codes fields;
            type->unpack(&fields, block, 1);
            fields.scale = f16_from_float(random_fraction(c));
            fields.offset = f16_from_float(random_fraction(c));
            type->pack(block, &fields);
        }
    }
}

static void multiply(check *c, const backend *device, float *out, const op_weight *matrix, int32_t bits,
                     int32_t n_tokens) {
    const value_buffer values[] = {{0}, {c->x[0], N_COLS}, {out, N_ROWS}};
    const op_weight gain = {{.n_rows = N_COLS}, WEIGHT_FLOATS, c->x[2]};
    op node = {OP_LINEAR, .inputs = {1}, .outputs = {2}, .linear = {.products = {{matrix}}, .n_products = 1}};
    if (bits == 16) { /* rounding would magnify the small differences of a norm */
        node.linear.norm = (norm_step){&gain, .epsilon = 1e-5f};
        node.linear.products[0].function = ACTIVATION_SILU;
    }
    run_op(c, device, (program){&node, 1, values, .options.activation_bits = bits},
           &(step_batch){.n_rows = n_tokens});
}

static bool products_agree(check *c, const type_info *type, int32_t bits) {
    write_weights(c, type);
    op_weight matrix = {{type, c->weights, N_COLS, N_ROWS, 1, N_ROWS, N_ROWS}, WEIGHT_MATRIX};
    multiply(c, c->trusted, c->expected[0], &matrix, bits, N_DISTINCT);

    matrix.packed = take(c, c->tested, c->tested->packed_bytes(c->tested, &matrix));
    if (!matrix.packed)
        return false;
    c->tested->pack(c->tested, &matrix, 0, 0, N_ROWS, 1);
    multiply(c, c->tested, c->found[0], &matrix, bits, 1);
    const bool is_right_alone = agree(c, 1, N_DISTINCT);
    multiply(c, c->tested, c->found[0], &matrix, bits, N_TOKENS);
    c->tested->release(c->tested, matrix.packed);
    return is_right_alone && agree(c, N_TOKENS, N_DISTINCT);
}

/* ---- Attention ---- */

static void attend(check *c, const backend *device, float *out) {
    const cache_spec cache = {CACHE_FULL, 1, HEAD_SIZE, HEAD_SIZE};
    const size_t page_bytes = device->page_bytes(device, &cache);
    char *pages = take(c, device, N_PAGES * page_bytes);
    if (!pages)
        return;
    int32_t positions[N_TOKENS], page_ids[N_PAGES];
    void *page_memory[N_PAGES];
    for (int32_t i = 0; i < N_TOKENS; i++)
        positions[i] = i;
    for (int32_t i = 0; i < N_PAGES; i++) {
        page_ids[i] = i;
        page_memory[i] = pages + (size_t)i * page_bytes;
    }
    const page_list list = {page_ids}, *layer = &list;
    const batch_segment segment = {0, N_TOKENS, &layer};

    float *queries = (float *)c->x, *keys = queries + N_TOKENS * N_ROWS;
    const value_buffer values[] = {
        {0}, {queries, N_ROWS}, {keys, HEAD_SIZE}, {keys + N_TOKENS * HEAD_SIZE, HEAD_SIZE}, {out, N_ROWS}};
    const op node = {OP_ATTENTION, .inputs = {1, 2, 3}, .outputs = {4}, .attention.scale = 1};
    run_op(c, device, (program){&node, 1, values, &cache, .options.activation_bits = 8},
           &(step_batch){.positions = positions,
                         .n_rows = N_TOKENS,
                         .segments = &segment,
                         .n_segments = 1,
                         .page_memory = page_memory});
    device->release(device, pages);
}

static bool attention_agrees(check *c) {
    for (int32_t i = 0; i < N_TOKENS * (N_QUERY_HEADS + 2) * HEAD_SIZE; i++)
        c->x[i / N_COLS][i % N_COLS] = random_fraction(c);
    attend(c, c->trusted, c->expected[0]);
    attend(c, c->tested, c->found[0]);
    return !c->lacks_memory && agree(c, N_TOKENS, N_TOKENS);
}

static const char *find_fault(check *c) {
    static const struct {
        tensor_type type;
        int32_t activation_bits;
    } products[] = {{TYPE_Q4_0, 8},  {TYPE_Q4_1, 8},  {TYPE_Q8_0, 8}, {TYPE_IQ4_NL, 8},
                    {TYPE_NVFP4, 8}, {TYPE_Q2_K, 8},  {TYPE_Q4_K, 8}, {TYPE_Q6_K, 8},
                    {TYPE_IQ2_S, 8}, {TYPE_Q5_K, 16}, {TYPE_F16, 8},  {TYPE_BF16, 8}};
    write_tokens(c);
    for (size_t i = 0; i < sizeof products / sizeof products[0]; i++) {
        const type_info *type = infer_type_info(products[i].type);
        if (!products_agree(c, type, products[i].activation_bits))
            return type->name;
    }
    return attention_agrees(c) ? NULL : "attention";
}

bool infer_cpu_compare_backends(const char **fault, const backend *tested, const backend *trusted) {
    check *c = trusted->allocate(trusted, sizeof *c, false);
    if (!c)
        return false;
    c->tested = tested;
    c->trusted = trusted;
    c->random_state = 0;
    c->lacks_memory = false;
    *fault = find_fault(c);
    const bool has_run = !c->lacks_memory;
    trusted->release(trusted, c);
    return has_run;
}
