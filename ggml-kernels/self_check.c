/* A problem is written once, in host memory, and then solved on each backend through its table alone. */
#include "self_check.h"

#include <math.h>
#include <string.h>

#include "formats/half.h"
#include "formats/sparse.h"

enum {
    N_DISTINCT = 3, /* tokens without a cache; the rest repeat them, and spare the slower backend */
    FEW_OUTPUTS = 32,
    N_QUERY_HEADS = 2,
    SELECTION_PERIOD = 3,
    N_EXPERTS = 4,
    MAX_OPS = MAX_PROBLEM_TYPES,
    MAX_WEIGHTS = 16,
    MAX_VALUES = 16,
    MAX_PAGES = MAX_PROBLEM_LENGTH / PAGE_SLOTS,
    MAX_BLOCKS = 64
};

/* Memory of one backend or of the host, which is all released together. */
typedef struct holdings {
    const backend *device; /* NULL for the host */
    void *blocks[MAX_BLOCKS];
    int32_t n_blocks;
} holdings;

typedef struct check {
    const check_problem *problem;
    host_memory memory;
    holdings host;
    check_verdict verdict;
    uint64_t random_state;
    int32_t max_rows, total_rows;

    op ops[MAX_OPS];
    const char *names[MAX_OPS];
    op_weight weights[MAX_WEIGHTS];
    value_buffer values[MAX_VALUES];
    const float *inputs[MAX_VALUES]; /* [max_rows][width]; NULL for the output of an op */
    int32_t n_ops, n_weights, n_values;
    cache_spec cache;

    float *expected[MAX_VALUES]; /* [total_rows][width] */
    float *found;                /* [max_rows][any width] */
} check;

static bool goes_on(const check *c) {
    return check_passed(&c->verdict);
}

static void *take(check *c, holdings *h, size_t n_bytes) {
    if (!goes_on(c))
        return NULL;
    void *block = h->device ? h->device->allocate(h->device, n_bytes, false)
                            : c->memory.allocate(c->memory.user, n_bytes, BACKEND_ALIGNMENT);
    c->verdict.lacks_memory = !block;
    if (block)
        h->blocks[h->n_blocks++] = block;
    return block;
}

static void release_all(check *c, holdings *h) {
    for (int32_t i = 0; i < h->n_blocks; i++)
        if (h->device)
            h->device->release(h->device, h->blocks[i]);
        else
            c->memory.release(c->memory.user, h->blocks[i]);
}

static size_t float_bytes(int32_t n_rows, int32_t width) {
    return (size_t)n_rows * (size_t)width * sizeof(float);
}

/* ---- Numbers ---- */

static uint32_t next_random(check *c) {
    c->random_state = c->random_state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(c->random_state >> 32);
}

/* Within ±1, and exact in every float type. */
static float random_fraction(check *c) {
    return (float)((int32_t)(next_random(c) % 255) - 127) / 128;
}

static void write_random_row(check *c, uint8_t *bytes, const type_info *type, int32_t n_cols, float scale) {
    for (int32_t first = 0; first < n_cols; first += MAX_BLOCK_SIZE) {
        const int32_t n = n_cols - first < MAX_BLOCK_SIZE ? n_cols - first : MAX_BLOCK_SIZE;
        float values[MAX_BLOCK_SIZE];
        for (int32_t i = 0; i < n; i++)
            values[i] = random_fraction(c) * scale;
        infer_encode_row(bytes + type_row_bytes(type, (size_t)first), type, values, (size_t)n);
    }
}

/* Rows of one repeated byte have the extreme codes and factors of any type, and the other rows are random. */
static void write_coded_row(check *c, uint8_t *bytes, const type_info *type, int32_t n_cols, size_t row) {
    static const uint8_t extremes[] = {0x00, 0xFF, 0x7F, 0x80};
    const size_t row_bytes = type_row_bytes(type, (size_t)n_cols);
    for (size_t i = 0; i < row_bytes; i++)
        bytes[i] = row < sizeof extremes ? extremes[row] : (uint8_t)next_random(c);
    if (type_header_bytes(type) > 0)
        memcpy(bytes, &(float){random_fraction(c)}, sizeof(float));
    for (uint8_t *block = bytes + type_header_bytes(type); block < bytes + row_bytes;
         block += type->block_bytes) {
        block_codes fields;
        type->unpack(&fields, block, 1);
        fields.scale =
            type->codes.scales == SCALE_E8M0 ? 127 - next_random(c) % 4 : f16_from_float(random_fraction(c));
        fields.offset = f16_from_float(random_fraction(c));
        type->pack(block, &fields);
    }
}

/* Of each two units, one is zero. They are blocks, or else by turns a tile's weights, as in 2:4, and its
 * quads. */
static void write_pruned_rows(check *c, uint8_t *bytes, const type_info *type, int32_t n_cols,
                              size_t n_rows) {
    const size_t n = n_rows * (size_t)n_cols;
    const bool has_blocks = type->sparse.kind == SPARSE_BLOCKS;
    float *values = take(c, &c->host, n * sizeof *values);
    uint8_t *twin = take(c, &c->host, type_row_bytes(type_dense(type), n));
    if (!goes_on(c))
        return;
    for (size_t first = 0, unit; first < n; first += 2 * unit) {
        const size_t turn = first / (size_t)n_cols / SPARSE_TILE_ROWS % 2;
        const size_t kept = has_blocks ? turn : next_random(c) % 2;
        unit = has_blocks ? SPARSE_GROUP_COLS : turn ? 4 : 1;
        for (size_t i = 0; i < 2 * unit; i++)
            values[first + i] = i / unit == kept ? random_fraction(c) : 0;
    }
    infer_encode_row(twin, type_dense(type), values, n);
    infer_sparse_compact(bytes, type, twin, n_rows, (size_t)n_cols);
}

/* ---- Parts of programs ---- */

/* Where a product feeds another op, its weights are small enough to keep values near 1. */
static const op_weight *add_weight(check *c, weight_use use, tensor_type id, int32_t n_cols, int32_t n_rows,
                                   int32_t n_matrices) {
    const type_info *type = infer_type_info(id);
    const bool is_wild = use == WEIGHT_FLOATS || c->problem->kind == PROBLEM_PRODUCTS;
    const size_t row_bytes = type_row_bytes(type, (size_t)n_cols),
                 n_all = (size_t)n_rows * (size_t)n_matrices;
    uint8_t *data = take(c, &c->host, n_all * row_bytes);
    if (type_is_sparse(type))
        write_pruned_rows(c, data, type, n_cols, n_all);
    for (size_t row = 0; data && row < n_all && !type_is_sparse(type); row++)
        if (is_wild && type->unpack)
            write_coded_row(c, data + row * row_bytes, type, n_cols, row);
        else
            write_random_row(c, data + row * row_bytes, type, n_cols, is_wild ? 1 : 2 / sqrtf((float)n_cols));
    c->weights[c->n_weights] = (op_weight){{type, data, n_cols, n_rows, n_matrices, n_rows, n_rows}, use};
    return &c->weights[c->n_weights++];
}

static const op_weight *add_floats(check *c, int32_t n) {
    return add_weight(c, WEIGHT_FLOATS, TYPE_F32, 1, n, 1);
}

/* It takes the even columns backwards, and then the odd ones. */
static const op_weight *add_map(check *c, int32_t n_cols) {
    const op_weight *map = add_weight(c, WEIGHT_FLOATS, TYPE_F32, n_cols, COLUMN_MAP_ROWS, 1);
    float *sources = (float *)map->rows.data;
    for (int32_t col = 0; sources && col < n_cols; col++)
        sources[col] = (float)(2 * col < n_cols ? n_cols - 2 - 2 * col : 2 * col - n_cols + 1);
    return map;
}

static product_step add_product(check *c, int32_t n_cols, int32_t n_rows, int32_t n_matrices,
                                activation function) {
    return (product_step){add_weight(c, WEIGHT_MATRIX, c->problem->types[0], n_cols, n_rows, n_matrices),
                          .function = function};
}

static norm_step add_norm(check *c, int32_t width) {
    return (norm_step){add_floats(c, width), .epsilon = 1e-5f};
}

static int32_t add_value(check *c, int32_t width) {
    c->values[c->n_values].width = width;
    return c->n_values++;
}

/* Of a product's tokens, the first is half extreme, the second wholly, and the third has to be rounded. */
static float choose_input(check *c, int32_t token, int32_t col, int32_t width) {
    if (c->problem->kind == PROBLEM_PRODUCTS) {
        if (token == 1 || (token == 0 && col < width / 2))
            return token == 0 ? 1 : -1;
        if (token == 2 && col == width - 1)
            return 3;
    }
    return random_fraction(c);
}

static int32_t count_distinct(const check *c, int32_t n_rows) {
    return c->cache.kind == CACHE_NONE && n_rows > N_DISTINCT ? N_DISTINCT : n_rows;
}

static int32_t add_input(check *c, int32_t width) {
    float *x = take(c, &c->host, float_bytes(c->max_rows, width));
    const int32_t n_distinct = count_distinct(c, c->max_rows) * width;
    for (int32_t i = 0; x && i < c->max_rows * width; i++)
        x[i] = i < n_distinct ? choose_input(c, i / width, i % width, width) : x[i - n_distinct];
    c->inputs[c->n_values] = x;
    return add_value(c, width);
}

/* Gives the op its first output, and returns that. */
static int32_t add_op(check *c, const char *name, op node, int32_t width) {
    node.outputs[0] = add_value(c, width);
    c->names[c->n_ops] = name;
    c->ops[c->n_ops++] = node;
    return node.outputs[0];
}

/* ---- Programs ---- */

static void write_products(check *c, int32_t n_cols) {
    const int32_t n_rows = c->problem->n_outputs ? c->problem->n_outputs : FEW_OUTPUTS;
    op node = {OP_LINEAR, .inputs = {add_input(c, n_cols)}, .linear.n_products = 1};
    if (c->problem->activation_bits == 16) { /* rounding would magnify the small differences of a norm */
        node.linear.norm = add_norm(c, n_cols);
        node.linear.products[0].function = ACTIVATION_SILU;
    }
    if (c->problem->has_map)
        node.linear.products[0].map = add_map(c, n_cols);
    for (size_t i = 0; i < c->problem->n_types; i++) {
        const op_weight *matrix = add_weight(c, WEIGHT_MATRIX, c->problem->types[i], n_cols, n_rows, 1);
        node.linear.products[0].matrix = matrix;
        add_op(c, matrix->rows.type->name, node, n_rows);
    }
}

static void write_experts(check *c, int32_t width) {
    op node = {OP_EXPERTS, .experts.routing = {.n_used = 2, .renormalizes = true}};
    node.inputs[0] = node.inputs[1] = add_input(c, width);
    node.inputs[2] = add_input(c, N_EXPERTS);
    node.experts.gate = add_product(c, width, width, N_EXPERTS, ACTIVATION_SILU);
    node.experts.up = add_product(c, width, width, N_EXPERTS, ACTIVATION_NONE);
    node.experts.down = add_product(c, width, width, N_EXPERTS, ACTIVATION_NONE);
    add_op(c, "experts", node, width);
}

/* Biases put the loud neurons so far above the others that no rounding can change which they are. */
static void write_masked_mlp(check *c, int32_t width) {
    static const char name[] = "a sparse MLP";
    const int32_t n_neurons = c->problem->n_outputs;
    op gated = {OP_LINEAR, .inputs = {add_input(c, width)},
                .linear = {.n_products = 2, .is_gated = true, .mask.share = 0.5f}};
    gated.linear.products[0] = add_product(c, width, n_neurons, 1, ACTIVATION_SILU);
    gated.linear.products[0].bias = add_floats(c, n_neurons);
    float *biases = (float *)gated.linear.products[0].bias->rows.data;
    for (int32_t i = 0; biases && i < n_neurons; i++)
        biases[i] = i * 37 % MASK_GROUP < MASK_GROUP / 2 ? 8 : 0;
    gated.linear.products[1] = add_product(c, width, n_neurons, 1, ACTIVATION_NONE);
    c->weights[c->n_weights - 1].skips = SKIPS_ROWS;

    op down = {OP_LINEAR, .inputs = {add_op(c, name, gated, n_neurons)}, .linear.n_products = 1};
    down.linear.products[0] = add_product(c, n_neurons, width, 1, ACTIVATION_NONE);
    c->weights[c->n_weights - 1].skips = SKIPS_COLUMNS;
    add_op(c, name, down, width);
}

static void write_attention(check *c, int32_t head_size) {
    const uint32_t extras = c->problem->extras;
    const bool is_latent = extras & WITH_LATENT_CACHE;
    const int32_t value_size = is_latent ? head_size / 9 * 8 : head_size;
    c->cache = (cache_spec){CACHE_FULL,
                            1,
                            head_size,
                            value_size,
                            .is_latent = is_latent,
                            .is_mutual = extras & WITH_MUTUAL_CACHE,
                            .key_type = c->problem->rows,
                            .value_type = c->problem->rows};
    op node = {OP_ATTENTION, .attention.scores.scale = 4 / sqrtf((float)head_size)};
    if (extras & WITH_SCORE_STEPS)
        node.attention.scores = (score_step){node.attention.scores.scale, .cap = 2, .growth = 0.5f,
                                             .growth_period = 16, add_floats(c, N_QUERY_HEADS)};
    for (int i = 0; i < (is_latent ? 2 : 3); i++)
        node.inputs[i] = add_input(c, i == 0 ? N_QUERY_HEADS * head_size : head_size);
    add_op(c, "attention", node, N_QUERY_HEADS * value_size);
    if (extras & WITH_BORROWER) {
        node.inputs[1] = node.inputs[2] = 0;
        node.on_selected_rows = true;
        add_op(c, "attention over a borrowed cache", node, N_QUERY_HEADS * value_size);
    }
}

static void write_layer(check *c, int32_t head_size) {
    static const char name[] = "a transformer's layer";
    const int32_t width = N_QUERY_HEADS * head_size;
    c->cache = (cache_spec){CACHE_FULL, 1, head_size, head_size};
    int32_t x = add_input(c, width);

    op attention = {OP_ATTENTION, .attention = {.rope = {ROPE_HALVES, head_size, head_size / 2},
                                                .scores.scale = 1 / sqrtf((float)head_size)}};
    attention.inputs[3] =
        add_op(c, name, (op){OP_ROPE_ANGLES, .angles = {add_floats(c, head_size / 2), 1}}, head_size);
    op qkv = {OP_LINEAR, .inputs = {x}, .linear = {add_norm(c, width), .n_products = 3}};
    for (int i = 0; i < 3; i++)
        qkv.linear.products[i] = add_product(c, width, i == 0 ? width : head_size, 1, ACTIVATION_NONE);
    attention.inputs[1] = qkv.outputs[1] = add_value(c, head_size);
    attention.inputs[2] = qkv.outputs[2] = add_value(c, head_size);
    attention.inputs[0] = add_op(c, name, qkv, width);

    op out = {OP_LINEAR, .inputs = {add_op(c, name, attention, width), x}, .linear.n_products = 1};
    out.linear.products[0] = add_product(c, width, width, 1, ACTIVATION_NONE);
    x = add_op(c, name, out, width);

    op gated = {OP_LINEAR, .inputs = {x}, .linear = {add_norm(c, width), .n_products = 2, .is_gated = true}};
    gated.linear.products[0] = add_product(c, width, width, 1, ACTIVATION_SILU);
    gated.linear.products[1] = add_product(c, width, width, 1, ACTIVATION_NONE);
    add_op(c, name, (op){OP_ADD, .inputs = {add_op(c, name, gated, width), x}}, width);
}

static void write_problem(check *c) {
    const check_problem *problem = c->problem;
    for (int i = 0; i < MAX_PROBLEM_STEPS; i++) {
        c->max_rows = problem->step_rows[i] > c->max_rows ? problem->step_rows[i] : c->max_rows;
        c->total_rows += problem->step_rows[i];
    }
    switch (problem->kind) {
    case PROBLEM_PRODUCTS: write_products(c, problem->size); break;
    case PROBLEM_EXPERTS: write_experts(c, problem->size); break;
    case PROBLEM_MASKED_MLP: write_masked_mlp(c, problem->size); break;
    case PROBLEM_ATTENTION: write_attention(c, problem->size); break;
    case PROBLEM_LAYER: write_layer(c, problem->size); break;
    }
    int32_t max_width = 0;
    for (int32_t id = 1; id < c->n_values; id++) {
        max_width = c->values[id].width > max_width ? c->values[id].width : max_width;
        if (!c->inputs[id])
            c->expected[id] = take(c, &c->host, float_bytes(c->total_rows, c->values[id].width));
    }
    c->found = take(c, &c->host, float_bytes(c->max_rows, max_width));
}

/* ---- Solving ---- */

typedef struct attempt {
    holdings memory;
    bool is_trusted;
    program program;
    int32_t n_done; /* rows of the steps so far */
    int32_t n_pages, page_ids[MAX_PAGES], positions[MAX_PROBLEM_LENGTH];
    void *page_memory[MAX_PAGES];
} attempt;

static void copy(check *c, const backend *device, void *to, const void *from, size_t n_bytes) {
    if (goes_on(c))
        c->verdict.fault = device->copy(device, to, from, n_bytes);
}

static void load_problem(check *c, attempt *a) {
    const backend *device = a->memory.device;
    for (op_weight *w = c->weights; w < c->weights + c->n_weights; w++) {
        w->packed = take(c, &a->memory, device->packed_bytes(device, w));
        for (int32_t matrix = 0; matrix < w->rows.n_matrices && goes_on(c); matrix++)
            c->verdict.fault = device->pack(device, w, matrix, 0, w->rows.n_rows, 1);
    }
    for (int32_t id = 1; id < c->n_values; id++) {
        const size_t n_bytes = float_bytes(c->max_rows, c->values[id].width);
        c->values[id].data = take(c, &a->memory, n_bytes);
        if (c->inputs[id])
            copy(c, device, c->values[id].data, c->inputs[id], n_bytes);
    }
    for (int32_t i = 0; i < c->total_rows && c->cache.kind != CACHE_NONE; i++) {
        a->positions[i] = i;
        if (i % PAGE_SLOTS == 0) {
            a->page_ids[a->n_pages] = a->n_pages;
            a->page_memory[a->n_pages++] = take(c, &a->memory, device->page_bytes(device, &c->cache));
        }
    }
    a->program =
        (program){c->ops,
                  c->n_ops,
                  c->values,
                  &c->cache,
                  {c->max_rows, c->max_rows, .n_threads = 1, .activation_bits = c->problem->activation_bits}};
    a->program.workspace = take(c, &a->memory, device->workspace_bytes(device, &a->program));
}

static bool row_agrees(const float *found, const float *expected, int32_t width, float tolerance) {
    float largest = 0;
    for (int32_t i = 0; i < width; i++)
        largest = fabsf(expected[i]) > largest ? fabsf(expected[i]) : largest;
    for (int32_t i = 0; i < width; i++)
        if (!(fabsf(found[i] - expected[i]) <= tolerance * largest))
            return false;
    return true;
}

/* Keeps the trusted backend's output, or holds the other's against it. */
static void read_output(check *c, const attempt *a, int32_t id, int32_t n_rows, const char *name) {
    const int32_t width = c->values[id].width, n_distinct = count_distinct(c, n_rows);
    float *expected = c->expected[id] + a->n_done * width;
    copy(c, a->memory.device, a->is_trusted ? expected : c->found, c->values[id].data,
         float_bytes(n_rows, width));
    for (int32_t row = 0; row < n_rows && !a->is_trusted && goes_on(c); row++)
        if (!row_agrees(c->found + row * width, expected + row % n_distinct * width, width,
                        c->problem->tolerance))
            c->verdict.mismatch = name;
}

static void run_step(check *c, const attempt *a, int32_t n_rows) {
    const backend *device = a->memory.device;
    for (int32_t id = 1; id < c->n_values; id++) { /* NaN remains unless the op runs */
        const size_t n_bytes = float_bytes(n_rows, c->values[id].width);
        if (!c->inputs[id])
            copy(c, device, c->values[id].data, memset(c->found, 0xFF, n_bytes), n_bytes);
    }
    step_batch batch = {.n_rows = n_rows, .page_memory = a->page_memory, .n_pages = a->n_pages};
    bool is_sparse[MAX_PROBLEM_LENGTH];
    if (c->problem->kind == PROBLEM_MASKED_MLP) {
        for (int32_t row = 0; row < n_rows; row++)
            is_sparse[row] = row % N_DISTINCT < N_DISTINCT - 1;
        batch.is_sparse = is_sparse;
    }
    int32_t selected_rows[MAX_PROBLEM_LENGTH];
    if (c->problem->extras & WITH_BORROWER) {
        for (int32_t row = 0; row < n_rows; row += SELECTION_PERIOD)
            selected_rows[batch.n_selected++] = row;
        batch.selected_rows = selected_rows;
    }
    const page_list list = {(int32_t *)a->page_ids, 0, a->n_done}, *layer = &list;
    const batch_segment segment = {0, n_rows, &layer};
    if (c->cache.kind != CACHE_NONE) {
        batch.positions = a->positions + a->n_done;
        batch.segments = &segment;
        batch.n_segments = 1;
    }
    if (goes_on(c))
        c->verdict.fault = device->run(device, &a->program, &batch);
    for (int32_t i = 0; i < c->n_ops; i++)
        for (int j = 0; j < MAX_OP_VALUES && c->ops[i].outputs[j]; j++)
            read_output(c, a, c->ops[i].outputs[j], op_rows(&c->ops[i], &batch), c->names[i]);
}

static void solve(check *c, const backend *device, bool is_trusted) {
    attempt a = {{device}, is_trusted};
    load_problem(c, &a);
    if (goes_on(c)) {
        c->verdict.fault = device->prepare(device, &a.program);
        const int32_t *rows = c->problem->step_rows;
        for (int i = 0; i < MAX_PROBLEM_STEPS && rows[i] > 0 && goes_on(c); a.n_done += rows[i++])
            run_step(c, &a, is_trusted ? count_distinct(c, rows[i]) : rows[i]);
        device->finish(device, &a.program);
    }
    release_all(c, &a.memory);
}

check_verdict infer_compare_backends(const backend *tested, const backend *trusted,
                                     const check_problem *problems, size_t n_problems, host_memory memory) {
    for (size_t i = 0; i < n_problems; i++) {
        check c = {&problems[i], memory, .n_values = 1};
        write_problem(&c);
        solve(&c, trusted, true);
        solve(&c, tested, false);
        release_all(&c, &c.host);
        if (!goes_on(&c))
            return c.verdict;
    }
    return (check_verdict){0};
}
