/* The ops that need neither a weight matrix nor a cache. */
#include "cuda/step.cuh"

namespace infer {
namespace {

constexpr int N_THREADS = 256;

/* ---- Ops with a thread for each result: rows along x, and columns along y ---- */

DEVICE int32_t column_index() {
    return (int32_t)(blockIdx.y * N_THREADS + threadIdx.x);
}

launch_shape over_columns(const step &s, int32_t n_cols) {
    return {dim3(s.n_rows, divide_up(n_cols, N_THREADS)), N_THREADS};
}

struct angles_job {
    float *out;
    const int32_t *positions;
    const float *frequencies;
    int32_t n_pairs;
    float magnitude;
};

__global__ void compute_angles(angles_job job) {
    let_next_kernel_start();
    const int32_t pair = column_index();
    float sine = 0, cosine = 0;
    if (pair < job.n_pairs) /* the angle is rounded to a float, as in training */
        sincosf((float)job.positions[blockIdx.x] * job.frequencies[pair], &sine, &cosine);
    wait_for_previous_kernel();
    if (pair >= job.n_pairs)
        return;
    float *out = job.out + (size_t)blockIdx.x * 2 * job.n_pairs;
    out[pair] = cosine * job.magnitude;
    out[job.n_pairs + pair] = sine * job.magnitude;
}

struct select_job {
    float *out;
    const float *input;
    const int32_t *rows;
    int32_t width;
};

__global__ void select_rows(select_job job) {
    let_next_kernel_start();
    const int32_t col = column_index(), row = job.rows[blockIdx.x];
    wait_for_previous_kernel();
    if (col < job.width)
        job.out[(size_t)blockIdx.x * job.width + col] = job.input[(size_t)row * job.width + col];
}

struct gather_job {
    float *out;
    const float *a, *b, *sources;
    int32_t width, a_width, b_width;
};

__global__ void gather_columns(gather_job job) {
    let_next_kernel_start();
    const int32_t col = column_index(), source = (int32_t)job.sources[smaller(col, job.width - 1)];
    const size_t row = blockIdx.x;
    wait_for_previous_kernel();
    if (col < job.width)
        job.out[row * job.width + col] = source < job.a_width
                                             ? job.a[row * job.a_width + source]
                                             : job.b[row * job.b_width + (source - job.a_width)];
}

struct rope_job {
    float *out;
    const float *input, *angles;
    int32_t width;
    rope_step rope;
};

__global__ void rotate_heads(rope_job job) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int32_t col = column_index(), dim = col % job.rope.head_size, n_pairs = job.rope.n_pairs;
    if (col >= job.width)
        return;
    const size_t index = (size_t)blockIdx.x * job.width + col;
    float result = job.input[index];
    if (dim < 2 * n_pairs) {
        const bool is_adjacent = job.rope.pairing == ROPE_ADJACENT;
        const bool is_second = is_adjacent ? dim % 2 : dim >= n_pairs;
        const int32_t pair = is_adjacent ? dim / 2 : dim % n_pairs, distance = is_adjacent ? 1 : n_pairs;
        const float *angles = job.angles + (size_t)blockIdx.x * 2 * n_pairs;
        const float partner = is_second ? job.input[index - distance] : -job.input[index + distance];
        result = result * angles[pair] + partner * angles[n_pairs + pair];
    }
    job.out[index] = result;
}

/* ---- Norms: a block for each run ---- */

struct norm_job {
    float *out;
    const float *input;
    int32_t length;
    row_norm norm;
};

__global__ void normalize_runs(norm_job job) {
    __shared__ sum_and_max per_warp[2][WARP_LANES];
    let_next_kernel_start();
    wait_for_previous_kernel();
    const float *x = job.input + (size_t)blockIdx.x * job.length;
    const int32_t first = (int32_t)threadIdx.x, stride = (int32_t)blockDim.x;

    float mean = 0, squares = 0;
    if (job.norm.subtracts_mean) {
        for (int32_t i = first; i < job.length; i += stride)
            mean += x[i];
        mean = block_reduce({mean, 0}, per_warp[0]).sum / (float)job.length;
    }
    for (int32_t i = first; i < job.length; i += stride)
        squares += (x[i] - mean) * (x[i] - mean);
    squares = block_reduce({squares, 0}, per_warp[1]).sum;

    const float factor = 1 / sqrtf(squares / (float)job.length + job.norm.epsilon);
    for (int32_t i = first; i < job.length; i += stride) {
        const float result = (x[i] - mean) * factor * job.norm.gain[i];
        job.out[(size_t)blockIdx.x * job.length + i] = job.norm.bias ? result + job.norm.bias[i] : result;
    }
}

/* ---- Elementwise ops: four values for each thread ---- */

struct elementwise_job {
    float *out;
    const float *a, *b; /* the same, if the op has one input */
    size_t n_values;
    op_kind kind;
    float factor;
    activation function;
};

DEVICE float combine(const elementwise_job &job, float a, float b) {
    switch (job.kind) {
    case OP_ADD: return a + b;
    case OP_MUL: return a * b;
    case OP_SCALE: return a * job.factor;
    default: return activate(a, job.function);
    }
}

__global__ void combine_values(elementwise_job job) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const size_t first = 4 * ((size_t)blockIdx.x * N_THREADS + threadIdx.x);
    if (first + 4 <= job.n_values) {
        const float4 a = *(const float4 *)(job.a + first), b = *(const float4 *)(job.b + first);
        *(float4 *)(job.out + first) = {combine(job, a.x, b.x), combine(job, a.y, b.y),
                                        combine(job, a.z, b.z), combine(job, a.w, b.w)};
        return;
    }
#pragma unroll 1
    for (size_t i = first; i < job.n_values; i++)
        job.out[i] = combine(job, job.a[i], job.b[i]);
}

} // namespace

void run_rowwise(step &s, const op &node) {
    float *out = s.value(node.outputs[0]);
    const float *a = s.value(node.inputs[0]), *b = node.inputs[1] ? s.value(node.inputs[1]) : a;
    const int32_t width = s.width(node.outputs[0]);
    switch (node.kind) {
    case OP_ROPE_ANGLES: {
        const int32_t n_pairs = node.angles.frequencies->rows.n_rows;
        return launch(
            s, compute_angles, over_columns(s, n_pairs),
            {out, s.batch.positions, floats_of(node.angles.frequencies), n_pairs, node.angles.magnitude});
    }
    case OP_SELECT:
        return launch(s, select_rows, over_columns(s, width), {out, a, s.batch.selected_rows, width});
    case OP_GATHER:
        return launch(
            s, gather_columns, over_columns(s, width),
            {out, a, b, floats_of(node.sources), width, s.width(node.inputs[0]), s.width(node.inputs[1])});
    case OP_ROPE: return launch(s, rotate_heads, over_columns(s, width), {out, a, b, width, node.rope});
    case OP_NORM: {
        const int32_t length = node.norm.gain->rows.n_rows;
        const int32_t n_threads = smaller(round_up(divide_up(length, 4), WARP_LANES), 1024);
        return launch(s, normalize_runs, {dim3(s.n_rows * (width / length)), n_threads},
                      {out, a, length, norm_of(node.norm)});
    }
    default: {
        const size_t n_values = (size_t)s.n_rows * width;
        return launch(s, combine_values, {dim3((unsigned)divide_up(n_values, 4 * N_THREADS)), N_THREADS},
                      {out, a, b, n_values, node.kind, node.kind == OP_SCALE ? node.factor : 1,
                       node.kind == OP_ACTIVATE ? node.function : ACTIVATION_NONE});
    }
    }
}

} // namespace infer
