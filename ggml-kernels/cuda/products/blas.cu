/* Products by cuBLAS, between a kernel that rounds the input and one that finishes the sums. F32, F16 and
 * BF16 matrices are read in place. Others are first expanded to F16, or to their BF16 twin, a slice at a
 * time. */
#include "cuda/products/blas.cuh"

#include <dlfcn.h>
#include <stdio.h>

#include "cuda/products/fragments.cuh"
#include "cuda/products/pipeline.cuh"
#include "cuda/products/reading.cuh"
#include "cuda/products/rounding.cuh"

namespace infer {

/* The little that we use of cuBLAS's interface, so that building needs none of its files. */
struct blas {
    enum status : int {
        SUCCESS = 0
    };
    enum operation : int {
        AS_IT_IS = 0,
        TRANSPOSED = 1
    };
    enum data_type : int {
        REAL_F32 = 0,
        REAL_F16 = 2,
        REAL_BF16 = 14
    };
    enum compute_type : int {
        COMPUTE_F32 = 68,
        COMPUTE_F32_PEDANTIC = 69 /* whatever the environment says, neither TF32 nor an emulation */
    };
    static constexpr int DEFAULT_ALGORITHM = -1, NO_REDUCED_PRECISION_REDUCTION = 16;

    host_memory memory;
    void *library, *handle;
    status (*create)(void **handle);
    status (*destroy)(void *handle);
    status (*set_stream)(void *handle, cudaStream_t stream);
    status (*set_workspace)(void *handle, void *workspace, size_t n_bytes);
    status (*set_math_mode)(void *handle, int mode);
    status (*multiply)(void *handle, operation on_a, operation on_b, int m, int n, int k, const void *alpha,
                       const void *a, data_type a_type, int a_stride, const void *b, data_type b_type,
                       int b_stride, const void *beta, void *c, data_type c_type, int c_stride,
                       compute_type compute, int algorithm);
};

namespace {

/* Of expanded weights and sums together, for each multiprocessor: a larger GPU needs larger products. */
constexpr size_t SLICE_BYTES = 768 << 10;
constexpr int SLICE_ROW_MULTIPLE = 128;
constexpr int FINISH_TOKENS = 4; /* for each thread */

/* ---- Expanding ---- */

struct expand_arguments {
    stored_format format;
    const uint8_t *panels;
    size_t panel_bytes;
    bool divides_by_units; /* which floats lack, and in which rotated types are read */
    uint4 *halves;         /* [row][octet], in the rows' units */
};

/* A block for 128 columns of a panel, of which each warp reads what a warp on tensor cores would. */
__global__ void __launch_bounds__(BLOCK_THREADS) expand_weights(const __grid_constant__ expand_arguments a) {
    let_next_kernel_start();
    const uint8_t *panel = a.panels + blockIdx.y * a.panel_bytes;
    const int row = warp_index() % 2 * 8 + lane_index() / 4;
    const int32_t col =
        (int32_t)blockIdx.x * TILE_COLS + warp_index() / 2 * GROUP_COLS + lane_index() % 4 * 8;
    octet weights = col < a.format.n_cols ? read_octet(a.format, panel, row, col) : octet{};
    const float inverse_unit = a.divides_by_units ? 1 / ((const panel_header *)panel)->units[row] : 1;
#pragma unroll
    for (float &weight : weights.values)
        weight *= inverse_unit;
    wait_for_previous_kernel();
    if (col < a.format.n_cols)
        a.halves[((size_t)blockIdx.y * PANEL_ROWS + row) * count_octets(a.format.n_cols) + col / 8] =
            a.format.sparse.twin == TYPE_BF16 ? bf16_halves_of(weights) : halves_of(weights);
}

/* ---- Finishing ---- */

/* Some rows of one product, and of its partner if it has one. */
struct slice {
    int32_t product, first_row, n_rows;
    float *sums[2]; /* [token][stride] */
    int32_t sums_stride;
};

struct finish_arguments {
    product_job job;
    slice rows;
    bool has_units;
    const float *token_units;
};

__global__ void __launch_bounds__(BLOCK_THREADS) finish_slice(const __grid_constant__ finish_arguments a) {
    const product_job &job = a.job;
    const product &p = job.products[a.rows.product];
    const int32_t place = (int32_t)(blockIdx.x * BLOCK_THREADS + threadIdx.x), row = a.rows.first_row + place;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (place >= a.rows.n_rows)
        return;

    const int32_t first_token = (int32_t)blockIdx.y * FINISH_TOKENS;
    const auto sum_of = [&](int side, int32_t token) {
        const panel_place panel = {a.rows.product + side, row / PANEL_ROWS};
        const float unit = a.has_units ? unit_of_row(job, panel, 0, row % PANEL_ROWS) : 1;
        return a.rows.sums[side][(size_t)token * a.rows.sums_stride + place] * unit * a.token_units[token];
    };
    float sums[FINISH_TOKENS], partners[FINISH_TOKENS];
    result_terms terms[FINISH_TOKENS];
#pragma unroll
    for (int i = 0; i < FINISH_TOKENS; i++) {
        const int32_t token = smaller(first_token + i, job.n_tokens - 1);
        sums[i] = sum_of(0, token), partners[i] = job.is_gated ? sum_of(1, token) : 0;
        terms[i] = fetch_terms(job, p, token, row);
    }
#pragma unroll
    for (int i = 0; i < FINISH_TOKENS; i++)
        if (first_token + i < job.n_tokens)
            store_result(p, first_token + i, row, finish_sums(job, p, 0, row, sums[i], partners[i]),
                         terms[i]);
}

/* ---- Multiplying ---- */

struct blas_job {
    const product_job &job;
    tensor_type type; /* of what cuBLAS reads */
    int32_t n_cols;   /* padded */
    rounded_input input;
    uint4 *expanded;

    bool expands() const {
        return job.type->type != type;
    }

    const void *expand(step &s, const uint8_t *panels, int32_t n_panels) const {
        if (suits_fragments(*s.device, job))
            expand_fragments(s, job, panels, n_panels, expanded);
        else
            launch(s, expand_weights, {dim3(count_tiles(n_cols), n_panels), BLOCK_THREADS},
                   expand_arguments{stored_format_of(*job.type, job.n_cols), panels, job.panel_bytes,
                                    !is_float(*job.type) && !job.type->is_rotated, expanded});
        return expanded;
    }

    void multiply(step &s, const slice &rows, int side) const {
        const uint8_t *panels =
            job.products[rows.product + side].panels + rows.first_row / PANEL_ROWS * job.panel_bytes;
        const void *weights = expands() ? expand(s, panels, divide_up(rows.n_rows, PANEL_ROWS)) : panels;
        /* Its matrices are stored by columns. The rows that fill a panel come along, to make a round number.
         */
        const blas::data_type data = type == TYPE_F32   ? blas::REAL_F32
                                     : type == TYPE_F16 ? blas::REAL_F16
                                                        : blas::REAL_BF16;
        const float one = 1, zero = 0;
        if (s.launches() &&
            s.blas->multiply(s.blas->handle, blas::TRANSPOSED, blas::AS_IT_IS,
                             round_up(rows.n_rows, PANEL_ROWS), job.n_tokens, n_cols, &one, weights, data,
                             n_cols, input.values, data, n_cols, &zero, rows.sums[side], blas::REAL_F32,
                             rows.sums_stride,
                             type == TYPE_F32 ? blas::COMPUTE_F32_PEDANTIC : blas::COMPUTE_F32,
                             blas::DEFAULT_ALGORITHM) != blas::SUCCESS)
            s.fault = "cuBLAS could not multiply";
    }
};

int32_t most_rows(const product_job &job) {
    int32_t n_rows = 0;
    for (int i = 0; i < job.n_products; i++)
        n_rows = larger(n_rows, job.products[i].n_rows);
    return n_rows;
}

/* What NVIDIA recommends. */
size_t blas_workspace_bytes(const gpu &device) {
    return device.architecture >= 90 ? 32 << 20 : 4 << 20;
}

template <class Function> bool find_function(Function &out, void *library, const char *name) {
    out = reinterpret_cast<Function>(dlsym(library, name));
    return out != nullptr;
}

} // namespace

void multiply_by_blas(step &s, const product_job &job) {
    const tensor_type stored = type_dense(job.type)->type;
    blas_job work = {job, stored == TYPE_F32 || stored == TYPE_BF16 ? stored : TYPE_F16,
                     8 * count_octets(job.n_cols)};
    work.input = round_input(s, job, work.type, work.n_cols, input_order::BY_TOKEN);
    uint8_t *workspace = s.take<uint8_t>(blas_workspace_bytes(*s.device));

    /* The room for a slice never shrinks as tokens are added, though its rows may. */
    const int n_sides = job.is_gated ? 2 : 1;
    const size_t row_halves = work.expands() ? work.n_cols : 0, row_sums = (size_t)n_sides * job.n_tokens;
    const size_t row_bytes = row_halves * sizeof(uint16_t) + row_sums * sizeof(float);
    const size_t room =
        smaller(round_up(most_rows(job), SLICE_ROW_MULTIPLE) * row_bytes,
                larger(SLICE_BYTES * s.device->n_multiprocessors, SLICE_ROW_MULTIPLE * row_bytes));
    uint8_t *memory = s.take<uint8_t>(room);
    if (!s.launches())
        return;
    if (s.blas->set_workspace(s.blas->handle, workspace, blas_workspace_bytes(*s.device)) != blas::SUCCESS)
        s.fault = "cuBLAS did not accept its workspace";

    const int32_t max_rows = (int32_t)(room / row_bytes) / SLICE_ROW_MULTIPLE * SLICE_ROW_MULTIPLE;
    work.expanded = (uint4 *)memory;
    float *sums = (float *)(memory + max_rows * row_halves * sizeof(uint16_t));
    for (int i = 0; i < job.n_products; i += n_sides) {
        const int32_t n_rows = job.products[i].n_rows;
        const int32_t even_rows =
            round_up(divide_up(n_rows, divide_up(n_rows, max_rows)), SLICE_ROW_MULTIPLE);
        for (int32_t first_row = 0; first_row < n_rows; first_row += even_rows) {
            const slice rows = {i,
                                first_row,
                                smaller(even_rows, n_rows - first_row),
                                {sums, sums + (size_t)(n_sides - 1) * job.n_tokens * even_rows},
                                even_rows};
            for (int side = 0; side < n_sides; side++)
                work.multiply(s, rows, side);
            launch(s, finish_slice,
                   {dim3(divide_up(rows.n_rows, BLOCK_THREADS), divide_up(job.n_tokens, FINISH_TOKENS)),
                    BLOCK_THREADS},
                   finish_arguments{job, rows, !is_float(*job.type), work.input.units});
        }
    }
}

bool suits_blas(const gpu &device, const product_job &job) {
    constexpr int32_t MAX_PLAIN_TOKENS = 8, MAX_FLOAT_TOKENS = 32, MAX_COMPACT_TOKENS = 128;
    constexpr int32_t MAX_ROUTER_ROWS = 512; /* a router alone is not worth loading cuBLAS for */
    if (!(device.families & FAMILY_BLAS) || is_routed(job) || job.n_tokens <= MAX_PLAIN_TOKENS)
        return false;
    if (!(device.families & FAMILY_MMA))
        return true;
    switch (job.type->type) {
    case TYPE_F32: return most_rows(job) > MAX_ROUTER_ROWS;
    case TYPE_F16:
    case TYPE_BF16: return job.n_tokens > MAX_FLOAT_TOKENS && most_rows(job) > MAX_ROUTER_ROWS;
    default: return !is_tiled(*job.type) && job.n_tokens > MAX_COMPACT_TOKENS;
    }
}

bool wants_blas(const gpu &device, const program &p) {
    for (const op *node = p.ops; node < p.ops + p.n_ops; node++) {
        for (int i = 0; node->kind == OP_LINEAR && i < node->linear.n_products; i++) {
            product_job job = {node->linear.products[i].matrix->rows.type};
            job.n_tokens = node->on_selected_rows ? p.options.max_selected : p.options.max_rows;
            job.products[job.n_products++].n_rows = node->linear.products[i].matrix->rows.n_rows;
            if (suits_blas(device, job))
                return true;
        }
    }
    return false;
}

blas *open_blas(step &s) {
    const host_memory &memory = s.device->memory;
    blas *self = static_cast<blas *>(memory.allocate(memory.user, sizeof(blas), alignof(blas)));
    if (!self)
        return nullptr;
    char name[32];
    snprintf(name, sizeof name, "libcublas.so.%d", CUDART_VERSION / 1000);
    *self = {memory, dlopen(name, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE)};
    if (self->library && find_function(self->create, self->library, "cublasCreate_v2") &&
        find_function(self->destroy, self->library, "cublasDestroy_v2") &&
        find_function(self->set_stream, self->library, "cublasSetStream_v2") &&
        find_function(self->set_workspace, self->library, "cublasSetWorkspace_v2") &&
        find_function(self->set_math_mode, self->library, "cublasSetMathMode") &&
        find_function(self->multiply, self->library, "cublasGemmEx")) {
        if (self->create(&self->handle) != blas::SUCCESS)
            self->handle = nullptr;
        else if (self->set_stream(self->handle, s.stream) == blas::SUCCESS &&
                 self->set_math_mode(self->handle, blas::NO_REDUCED_PRECISION_REDUCTION) == blas::SUCCESS)
            return self;
    }
    close_blas(self);
    return nullptr;
}

void close_blas(blas *self) {
    if (!self)
        return;
    if (self->handle)
        self->destroy(self->handle);
    if (self->library)
        dlclose(self->library);
    self->memory.release(self->memory.user, self);
}

} // namespace infer
