#include "cuda/products/rounding.cuh"

#include "cuda/products/input.cuh"

namespace infer {
namespace {

constexpr int MAX_THREADS = 512;

struct rounding_arguments {
    product_job job;
    tensor_type type;
    int32_t n_octets;
    input_order order;
    uint4 *values;
    float *units;
};

/* A block for each token. */
__global__ void __launch_bounds__(MAX_THREADS) round_rows(const __grid_constant__ rounding_arguments a) {
    const product_job &job = a.job;
    const int32_t token = (int32_t)blockIdx.x;
    let_next_kernel_start();
    if (job.norm.gain && 32 * (int32_t)threadIdx.x < job.n_cols)
        prefetch_to_l2(job.norm.gain + 32 * threadIdx.x);
    wait_for_previous_kernel();

    scaled_input input = {input_of(job, token), job.n_cols};
    if (job.norm.gain || a.type == TYPE_F16)
        input = measure_input(input.row, job.n_cols, job.norm);
    if (a.type != TYPE_F16)
        input.unit = input.inverse_unit = 1;
#pragma unroll 2
    for (int32_t i = (int32_t)threadIdx.x; i < a.n_octets; i += (int32_t)blockDim.x) {
        const octet x = input.read(job.norm, 8 * i);
        const float *v = x.values;
        const size_t place = a.order == input_order::BY_OCTAVE ? place_by_octave(token, i, job.n_tokens)
                                                               : (size_t)token * a.n_octets + i;
        if (a.type == TYPE_F16) {
            a.values[place] = halves_of(x);
        } else if (a.type == TYPE_BF16) {
            a.values[place] = bf16_halves_of(x);
        } else {
            ((float4 *)a.values)[2 * place] = {v[0], v[1], v[2], v[3]};
            ((float4 *)a.values)[2 * place + 1] = {v[4], v[5], v[6], v[7]};
        }
    }
    if (threadIdx.x == 0)
        a.units[token] = input.unit;
}

} // namespace

rounded_input round_input(step &s, const product_job &job, tensor_type type, int32_t n_cols,
                          input_order order) {
    const int32_t n_octets = n_cols / 8;
    uint4 *values = s.take<uint4>((size_t)round_up(job.n_tokens, 8) * n_octets * (type == TYPE_F32 ? 2 : 1));
    float *units = s.take<float>(job.n_tokens);
    launch(s, round_rows, {dim3(job.n_tokens), smaller(MAX_THREADS, round_up(n_octets, WARP_LANES))},
           rounding_arguments{job, type, n_octets, order, values, units});
    return {values, units};
}

} // namespace infer
