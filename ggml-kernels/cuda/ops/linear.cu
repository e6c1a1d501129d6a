/* OP_LINEAR. */
#include "cuda/products/job.cuh"

namespace infer {

void run_linear(step &s, const op &node) {
    product_job job = {};
    job.input = s.value(node.inputs[0]);
    job.n_cols = s.width(node.inputs[0]);
    job.n_tokens = s.n_rows;
    job.norm = norm_of(node.linear.norm);
    job.is_gated = node.linear.is_gated;
    job.residual = node.inputs[1] ? s.value(node.inputs[1]) : nullptr;
    float *outputs[MAX_OP_VALUES];
    for (int i = 0; i < MAX_OP_VALUES; i++)
        outputs[i] = s.value(node.outputs[i]);
    run_products(s, job, node.linear.products, outputs, node.linear.n_products);
}

} // namespace infer
