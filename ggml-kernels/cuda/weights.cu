/* Weights are packed on the host and copied up in pieces: floats row by row, and all else panel by panel, or
 * sheaf by sheaf. */
#include "cuda/backend.cuh"
#include "cuda/products/stored.cuh"
#include "cuda/products/transposed.cuh"

namespace infer {
namespace {

constexpr size_t STAGING_BYTES = 24 << 20, MIN_PARALLEL_BYTES = 256 << 10;

/* What is packed in one go. */
struct unit {
    int32_t n_rows;
    size_t n_bytes;
};

unit unit_of(const gpu &device, const op_weight &weight) {
    if (weight.use == WEIGHT_FLOATS)
        return {1, (size_t)weight.rows.n_cols * sizeof(float)};
    const int32_t n_panels = is_transposed(device, weight) ? SHEAF_PANELS : 1;
    return {n_panels * PANEL_ROWS, n_panels * panel_bytes(*weight.rows.type, weight.rows.n_cols)};
}

void pack_sheaf(uint8_t *out, const tensor_rows &rows, int32_t matrix, int32_t sheaf) {
    for (int32_t i = 0; i < SHEAF_PANELS; i++)
        pack_panel(out + i * panel_bytes(*rows.type, rows.n_cols), rows, matrix, sheaf * SHEAF_PANELS + i);
    transpose_sheaf(out, *rows.type, rows.n_cols);
}

void pack_unit(uint8_t *out, const gpu &device, const op_weight &weight, int32_t matrix, int32_t index) {
    const tensor_rows &rows = weight.rows;
    if (weight.use == WEIGHT_FLOATS)
        infer_decode_row((float *)out, rows.type, tensor_row(&rows, (size_t)matrix * rows.n_rows + index),
                         (size_t)rows.n_cols);
    else if (is_transposed(device, weight))
        pack_sheaf(out, rows, matrix, index);
    else
        pack_panel(out, rows, matrix, index);
}

size_t matrix_bytes(const gpu &device, const op_weight &weight) {
    const unit each = unit_of(device, weight);
    return (size_t)divide_up(weight.rows.n_rows, each.n_rows) * each.n_bytes;
}

} // namespace

size_t packed_bytes(const backend *self, const op_weight *weight) {
    return round_up((size_t)weight->rows.n_matrices * matrix_bytes(cuda_of(self).device, *weight),
                    CACHE_LINE_BYTES);
}

device_fault pack_rows(const backend *self, const op_weight *weight, int32_t matrix, int32_t first_row,
                       int32_t n_rows, int32_t n_threads) {
    const gpu &device = cuda_of(self).device;
    const host_memory &memory = device.memory;
    const unit each = unit_of(device, *weight);
    const int32_t begin = first_row / each.n_rows, end = divide_up(first_row + n_rows, each.n_rows);
    const int32_t n_staged = larger(smaller((int32_t)(STAGING_BYTES / each.n_bytes), end - begin), 1);
    uint8_t *staging = (uint8_t *)memory.allocate(memory.user, n_staged * each.n_bytes, BACKEND_ALIGNMENT);
    if (!staging)
        return NO_HOST_MEMORY;

    uint8_t *packed = (uint8_t *)weight->packed + matrix * matrix_bytes(device, *weight);
    device_fault fault = nullptr;
    for (int32_t first = begin; first < end && !fault; first += n_staged) {
        const int32_t n = smaller(n_staged, end - first);
        [[maybe_unused]] const int32_t n_workers = n * each.n_bytes > MIN_PARALLEL_BYTES ? n_threads : 1;
#pragma omp parallel for num_threads(n_workers) schedule(guided)
        for (int32_t i = 0; i < n; i++)
            pack_unit(staging + i * each.n_bytes, device, *weight, matrix, first + i);
        fault = self->copy(self, packed + first * each.n_bytes, staging, n * each.n_bytes);
    }
    release_host(memory, staging);
    return fault;
}

} // namespace infer
