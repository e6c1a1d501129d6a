/* Cuts an op's products into jobs of one type and map, and gives each to the best kernel family that the
 * device has.
 */

#include "cuda/products/arranging.cuh"
#include "cuda/products/blas.cuh"
#include "cuda/products/fragments.cuh"
#include "cuda/products/neurons.cuh"
#include "cuda/products/transposed.cuh"

namespace infer {
namespace {

constexpr int32_t MIN_WGMMA_TOKENS = 65;
constexpr int32_t MIN_INT8_TOKENS = 65; /* below this, memory sets the pace and rounding would gain nothing */

struct family_choice {
    void (*multiply)(step &, const product_job &);
    product_kernel kernel;
    bool arranges_input;
};

family_choice choose_family(const gpu &device, bool has_blas, const product_job &job,
                            int32_t activation_bits) {
    const int32_t bits = product_bits(job.type, activation_bits, 16);
    const auto has = [&](kernel_family family) { return (device.families & family) != 0; };
    if (job.masked_op)
        return {multiply_loud_rows, {"loud rows", ARITHMETIC_FLOAT}};
    if (is_tiled(*job.type)) {
        if (has(FAMILY_GEMV) && !job.is_transposed &&
            (is_routed(job) ? seldom_shares_matrices(job) : job.n_tokens == 1) &&
            gemv_has_room(device, *job.type, job.n_cols))
            return {multiply_by_gemv, {"gemv", ARITHMETIC_FLOAT}, job.type->is_rotated};
        if (!is_routed(job) && job.n_tokens >= MIN_INT8_TOKENS && suits_int8(job)) {
            const bool is_w4a4 = bits == 4 && job.type->type == TYPE_W4A4;
            if (has(FAMILY_INT4) && is_w4a4)
                return {multiply_w4a4_by_int4, {"int4", ARITHMETIC_INTEGER}, true};
            if (has(FAMILY_INT8) && (is_w4a4 || bits == 8))
                return {
                    is_w4a4 ? multiply_w4a4_by_int8 : multiply_by_int8, {"int8", ARITHMETIC_INTEGER}, true};
        }
        if (has(FAMILY_WGMMA) && !is_routed(job) && job.n_tokens >= MIN_WGMMA_TOKENS)
            return {multiply_by_wgmma, {"wgmma", ARITHMETIC_FLOAT}};
        if (has(FAMILY_MMA))
            return {multiply_by_mma, {"mma", ARITHMETIC_FLOAT}};
    }
    if (has_blas && suits_blas(device, job))
        return {multiply_by_blas, {"cublas", ARITHMETIC_FLOAT}};
    if (suits_fragments(device, job))
        return {multiply_by_fragments, {"fragments", ARITHMETIC_FLOAT}};
    return {multiply_plainly, {"plain", ARITHMETIC_FLOAT}};
}

product product_of(const product_step &source, float *out) {
    return {static_cast<const uint8_t *>(source.matrix->packed),
            source.matrix->rows.n_rows,
            source.function,
            floats_of(source.scales),
            floats_of(source.bias),
            out};
}

void run_job(step &s, product_job job) {
    const int32_t activation_bits = s.program->options.activation_bits;
    const bool has_blas = s.is_measuring ? s.has(FAMILY_BLAS) : s.blas != nullptr;
    const family_choice family = choose_family(*s.device, has_blas, job, activation_bits);
    if (job.is_transposed && family.multiply != multiply_by_mma)
        job = restore_tiles(s, job);
    /* This is a baseline for quality, so it holds at any batch size, and in any family. */
    const bool has_four_bits = type_dense(job.type)->type == TYPE_Q4_0 && activation_bits == 4;
    const bool needs_arranging = (job.map.sources || job.is_rotated) && !family.arranges_input;
    family.multiply(s, has_four_bits || needs_arranging ? arrange_input(s, job, has_four_bits) : job);
}

} // namespace

bool share_a_job(const gpu &device, const product_step &a, const product_step &b) {
    return a.matrix->rows.type == b.matrix->rows.type && a.map == b.map &&
           !is_transposed(device, *a.matrix) && !is_transposed(device, *b.matrix);
}

void run_products(step &s, product_job common, const product_step *steps, float *const *outputs,
                  int32_t n_products) {
    const size_t scratch_start = s.scratch_used;
    size_t scratch_end = scratch_start;
    for (int32_t first = 0, end = 0; first < n_products; first = end) {
        product_job job = common;
        job.type = steps[first].matrix->rows.type;
        job.panel_bytes = panel_bytes(*job.type, job.n_cols);
        job.map = packed_column_map(steps[first].map);
        job.is_rotated = job.type->is_rotated;
        job.is_transposed = is_transposed(*s.device, *steps[first].matrix);
        do
            job.products[end - first] = product_of(steps[end], outputs[common.is_gated ? 0 : end]);
        while (++end < n_products && share_a_job(*s.device, steps[first], steps[end]));
        job.n_products = end - first;

        if (common.is_gated && job.n_products == 2) {
            job.products[1].out = nullptr;
        } else if (common.is_gated) { /* the gate waits in `out` for a partner in another job */
            job.is_gated = false;
            job.factors = first == 0 ? nullptr : outputs[0];
            job.residual = first == 0 ? nullptr : common.residual;
        }
        s.scratch_used = scratch_start;
        run_job(s, job);
        scratch_end = larger(scratch_end, s.scratch_used);
    }
    s.scratch_used = scratch_end;
}

product_kernel describe_products(const gpu &device, const op_weight &matrix, const run_options &options) {
    product_job job = {matrix.rows.type};
    job.is_transposed = is_transposed(device, matrix);
    job.n_cols = job.type->block_size, job.n_tokens = options.max_rows;
    job.products[job.n_products++].n_rows = INT32_MAX / 2; /* a large one */
    return choose_family(device, device.families & FAMILY_BLAS, job, options.activation_bits).kernel;
}

} // namespace infer
