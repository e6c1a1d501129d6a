/* A stand-in for cuBLAS, which the plug-in finds because the linker sends its dlopen and dlsym here. */
#include <vector>

#include "runtime.h"

extern "C" {
#include "formats/half.h"
}

namespace emulation {
namespace {

enum status {
    SUCCESS = 0,
    INVALID_VALUE = 7,
    EXECUTION_FAILED = 13,
    NOT_SUPPORTED = 15
};
enum data_type {
    F32 = 0,
    F16 = 2,
    BF16 = 14
};

constexpr int COMPUTE_32F = 68, COMPUTE_32F_PEDANTIC = 69;

struct handle {
    int device;
    cudaStream_t stream;
};

size_t size_of(data_type type) {
    return type == F32 ? 4 : 2;
}

/* `n_lines` lines of `length` elements each: its columns if `is_by_lines`, and otherwise its rows. */
struct matrix {
    const void *data;
    data_type type;
    int stride, n_lines, length;
    bool is_by_lines;

    bool is_valid() const {
        return stride >= max(1, is_by_lines ? length : n_lines);
    }

    size_t place(int line, int i) const {
        return is_by_lines ? (size_t)line * stride + i : (size_t)i * stride + line;
    }

    void check() const {
        check_global(data, (place(n_lines - 1, length - 1) + 1) * size_of(type), size_of(type));
    }

    float at(size_t index) const {
        if (type == F32)
            return static_cast<const float *>(data)[index];
        const uint16_t bits = static_cast<const uint16_t *>(data)[index];
        return type == F16 ? f16_to_float(bits) : bf16_to_float(bits);
    }

    std::vector<float> lines() const {
        check();
        std::vector<float> out((size_t)n_lines * length);
        for (int line = 0; line < n_lines; line++)
            for (int i = 0; i < length; i++)
                out[(size_t)line * length + i] = at(place(line, i));
        return out;
    }
};

float dot(const float *a, const float *b, int length) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < length; i++)
        sum += a[i] * b[i];
    return sum;
}

void multiply(void *out, const matrix &a, const matrix &b, const matrix &c, float alpha, float beta) {
    const std::vector<float> rows = a.lines(), columns = b.lines();
    c.check();
    for (int column = 0; column < b.n_lines; column++) {
        for (int row = 0; row < a.n_lines; row++) {
            const size_t index = c.place(column, row);
            const float sum =
                dot(&rows[(size_t)row * a.length], &columns[(size_t)column * b.length], a.length);
            const float result = alpha * sum + (beta == 0 ? 0 : beta * c.at(index));
            if (c.type == F32)
                static_cast<float *>(out)[index] = result;
            else
                static_cast<uint16_t *>(out)[index] =
                    c.type == F16 ? f16_from_float(result) : bf16_from_float(result);
        }
    }
}

status outcome(const runtime_call &call) {
    if (!call.error)
        return SUCCESS;
    cudaGetLastError(); /* cuBLAS keeps its errors to itself */
    return EXECUTION_FAILED;
}

status create(handle **out) {
    const runtime_call call;
    if (call.error || check_not_capturing("cublasCreate"))
        return EXECUTION_FAILED;
    *out = new handle{current_device(), nullptr};
    infer_emulation_counts.n_live_objects++;
    return SUCCESS;
}

status destroy(handle *h) {
    const runtime_call call;
    delete h;
    infer_emulation_counts.n_live_objects--;
    return outcome(call);
}

status set_stream(handle *h, cudaStream_t stream) {
    const runtime_call call;
    h->stream = stream;
    return outcome(call);
}

status set_workspace(handle *, void *workspace, size_t n_bytes) {
    const runtime_call call;
    if (n_bytes > 0)
        check_global(workspace, n_bytes, 256);
    return outcome(call);
}

status set_math_mode(handle *, int) {
    return outcome(runtime_call());
}

status gemm(handle *h, int transposes_a, int transposes_b, int m, int n, int k, const float *alpha,
            const void *a_data, data_type a_type, int a_stride, const void *b_data, data_type b_type,
            int b_stride, const float *beta, void *c_data, data_type c_type, int c_stride, int compute_type,
            int) {
    const runtime_call call;
    const matrix a = {a_data, a_type, a_stride, m, k, transposes_a != 0};
    const matrix b = {b_data, b_type, b_stride, n, k, transposes_b == 0};
    const matrix c = {c_data, c_type, c_stride, n, m, true};
    if (call.error || m == 0 || n == 0 || is_broken("cublasGemmEx"))
        return outcome(call);
    if (m < 0 || n < 0 || k < 1 || !a.is_valid() || !b.is_valid() || !c.is_valid() ||
        h->device != current_device())
        return INVALID_VALUE;
    if (a_type != b_type || (c_type != F32 && c_type != a_type) ||
        (compute_type != COMPUTE_32F && compute_type != COMPUTE_32F_PEDANTIC))
        return NOT_SUPPORTED;
    const cudaError_t error = enqueue(h->stream, [=, device = h->device, alpha = *alpha, beta = *beta] {
        allow(device, access::WRITE);
        multiply(c_data, a, b, c, alpha, beta);
        allow(device, access::NONE);
    });
    return error ? EXECUTION_FAILED : SUCCESS;
}

struct symbol {
    const char *name;
    void *function;
};

symbol library[] = {
    {"cublasCreate_v2", (void *)create},          {"cublasDestroy_v2", (void *)destroy},
    {"cublasSetStream_v2", (void *)set_stream},   {"cublasSetWorkspace_v2", (void *)set_workspace},
    {"cublasSetMathMode", (void *)set_math_mode}, {"cublasGemmEx", (void *)gemm},
};

} // namespace
} // namespace emulation

// NOLINTBEGIN(bugprone-reserved-identifier)

extern "C" void *__wrap_dlopen(const char *name, int) {
    return strstr(name, "libcublas.so") && emulation::setting("INFER_EMULATED_BLAS", 1) ? emulation::library
                                                                                        : nullptr;
}

extern "C" void *__wrap_dlsym(void *, const char *name) {
    for (const emulation::symbol &symbol : emulation::library)
        if (strcmp(symbol.name, name) == 0)
            return symbol.function;
    return nullptr;
}

extern "C" int __wrap_dlclose(void *) {
    return 0;
}

// NOLINTEND(bugprone-reserved-identifier)
