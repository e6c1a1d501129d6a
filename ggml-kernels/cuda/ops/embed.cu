/* OP_EMBED. A table is stored like any matrix, so one that is tied to the output needs no second copy. */
#include "cuda/ops/adapters.cuh"
#include "cuda/products/reading.cuh"
#include "cuda/products/rotation.cuh"

namespace infer {
namespace {

constexpr int N_THREADS = 128;

struct embed_arguments {
    stored_format format;
    const uint8_t *panels;
    size_t panel_bytes;
    const int32_t *rows;
    float *out;
};

/* A thread for each octet. */
__global__ void __launch_bounds__(N_THREADS, 8) look_up_rows(const __grid_constant__ embed_arguments a) {
    let_next_kernel_start();
    const int32_t row = a.rows[blockIdx.x], n_cols = a.format.n_cols;
    const int32_t col = 8 * (int32_t)(blockIdx.y * N_THREADS + threadIdx.x);
    const uint8_t *panel = a.panels + row / PANEL_ROWS * a.panel_bytes;
    octet weights = col < n_cols ? read_octet(a.format, panel, row % PANEL_ROWS, col) : octet{};
    if (a.format.is_rotated) {
        undo_rotation(weights, col, n_cols);
        apply_row_scale(weights, a.format, panel, row % PANEL_ROWS);
    }
    wait_for_previous_kernel();
    store_octet(a.out + (size_t)blockIdx.x * n_cols, col, n_cols, weights);
}

} // namespace

void run_embed(step &s, const op &node) {
    const op_weight &table = *node.embed.table;
    const type_info &type = *table.rows.type;
    const int32_t n_cols = table.rows.n_cols;
    launch(s, look_up_rows, {dim3(s.n_rows, divide_up(count_octets(n_cols), N_THREADS)), N_THREADS},
           embed_arguments{stored_format_of(type, n_cols), static_cast<const uint8_t *>(table.packed),
                           panel_bytes(type, n_cols), s.table_rows(node), s.value(node.outputs[0])});
    if (s.rank > 0)
        adapt_embedding(s, node);
}

} // namespace infer
