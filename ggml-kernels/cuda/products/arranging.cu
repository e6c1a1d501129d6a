#include "cuda/products/arranging.cuh"

namespace infer {
namespace {

constexpr int MAX_THREADS = 512;

struct arranging_arguments {
    product_job job;
    bool has_four_bits;
    float *out; /* [token][column] */
};

/* Codes are within ±7. Each 32 have a scale, which is rounded up to 15 bits of the row's. */
DEVICE void round_to_four_bits(octet &o, float row_peak) {
    constexpr float MAX_CODE = 7, MAX_STEP = INT16_MAX;
    const float steps_per_unit = MAX_STEP / row_peak;
    const float step = fminf(floorf(fabsf(find_extreme<32>(o)) * steps_per_unit) + 1, MAX_STEP);
    const float factor = steps_per_unit * (MAX_CODE / step), unit = row_peak / (MAX_STEP * MAX_CODE);
#pragma unroll
    for (float &value : o.values)
        value = rintf(value * factor) * step * unit;
}

/* A block for each token. */
__global__ void __launch_bounds__(MAX_THREADS) arrange_rows(const __grid_constant__ arranging_arguments a) {
    const product_job &job = a.job;
    const int32_t token = (int32_t)blockIdx.x;
    let_next_kernel_start();
    wait_for_previous_kernel();
    const scaled_input input = normalized_input(input_of(job, token), job.n_cols, job.norm);
    const float row_peak = a.has_four_bits ? find_row_peak(job, input) : 0;
    float *const out = a.out + (size_t)place_of(job, matrix_of(job, token), token) * job.n_cols;
    for_each_arranged(job, input, job.n_cols, [&](octet o, int32_t col) {
        if (a.has_four_bits)
            round_to_four_bits(o, row_peak);
        store_octet(out, col, job.n_cols, o);
    });
}

} // namespace

product_job arrange_input(step &s, const product_job &job, bool has_four_bits) {
    float *const rows = s.take<float>((size_t)job.n_tokens * job.n_cols);
    launch(s, arrange_rows,
           {dim3(job.n_tokens), smaller(MAX_THREADS, divide_up(job.n_cols, WARP_COLS) * WARP_LANES)},
           arranging_arguments{job, has_four_bits, rows});
    product_job arranged = job;
    arranged.input = rows, arranged.routes.input_rows = nullptr;
    arranged.norm = {}, arranged.map = {}, arranged.is_rotated = false;
    return arranged;
}

} // namespace infer
