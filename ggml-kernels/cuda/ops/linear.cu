/* OP_LINEAR and OP_LINEAR_BY_HEAD. */
#include "cuda/ops/adapters.cuh"
#include "cuda/products/neurons.cuh"

namespace infer {

/* The gate waits in the output, where it is masked, for its partner. */
static void run_masked_in_turn(step &s, product_job job, const op &node) {
    float *const out = s.value(node.outputs[0]);
    job.is_gated = false;
    run_products(s, job, node.linear.products, &out, 1);
    silence_neurons(s, node);
    if (!node.linear.is_gated)
        return;
    const size_t gate_scratch = s.scratch_used;
    s.scratch_used = 0;
    job.factors = out;
    run_products(s, job, node.linear.products + 1, &out, 1);
    s.scratch_used = larger(s.scratch_used, gate_scratch);
}

void run_linear(step &s, const op &node) {
    product_job job = {};
    job.input = s.value(node.inputs[0]);
    job.n_cols = s.width(node.inputs[0]);
    job.n_tokens = s.n_rows;
    job.norm = norm_of(node.linear.norm);
    job.is_gated = node.linear.is_gated;
    job.residual = node.inputs[1] ? s.value(node.inputs[1]) : nullptr;
    if (s.rank > 0)
        return run_adapted_linear(s, job, node);
    if (has_mask(&node) && s.has_sparse_rows) {
        if (!suits_loud_rows(s, node))
            return run_masked_in_turn(s, job, node);
        job.masked_op = &node;
    }
    float *outputs[MAX_OP_VALUES];
    for (int i = 0; i < MAX_OP_VALUES; i++)
        outputs[i] = s.value(node.outputs[i]);
    run_products(s, job, node.linear.products, outputs, node.linear.n_products);
}

/* Each head of each row is a token of a routed product, and all the tokens of a head are one group. */
void run_linear_by_head(step &s, const op &node) {
    const tensor_rows &rows = node.by_head.matrix->rows;
    product_job job = {};
    job.input = s.value(node.inputs[0]);
    job.n_cols = rows.n_cols;
    job.n_tokens = s.n_rows * rows.n_matrices;
    job.routes.n_heads = job.routes.max_groups = rows.n_matrices;
    job.routes.max_matrix_tokens = job.routes.group_tokens = s.n_rows;
    float *const out = s.value(node.outputs[0]);
    run_products(s, job, &node.by_head, &out, 1);
}

} // namespace infer
