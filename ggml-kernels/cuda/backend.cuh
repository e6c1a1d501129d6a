/* A GPU's entry in the backend table. */
#ifndef INFER_CUDA_BACKEND_CUH
#define INFER_CUDA_BACKEND_CUH

#include <string.h>

#include "cuda/step.cuh"

namespace infer {

constexpr int LINE_BYTES = 128; /* weights and pages are whole cache lines, so that neighbours stay aligned */
constexpr device_fault NO_HOST_MEMORY = "out of host memory";

/* The driver's calls for a thread's current context, which the runtime does not wrap. */
struct context_calls {
    int (*get)(void **context);
    int (*set)(void *context);
};

struct cuda_backend {
    backend table;
    gpu device;
    context_calls contexts;
    cudaStream_t copies;
    int32_t cache_bytes;
    char name[300];
};

inline const cuda_backend &cuda_of(const backend *self) {
    return *reinterpret_cast<const cuda_backend *>(self);
}

/* Makes a GPU current for the length of a call. What it restores is the caller's context: to go back by
 * cudaSetDevice would create one on GPU 0, with its memory, for a thread that had none. */
class device_scope {
  public:
    explicit device_scope(const backend *self) : contexts(cuda_of(self).contexts) {
        contexts.get(&previous);
        fault = fault_of(cudaSetDevice(cuda_of(self).device.ordinal));
    }
    ~device_scope() {
        contexts.set(previous);
    }
    device_scope(const device_scope &) = delete;
    device_scope &operator=(const device_scope &) = delete;

    device_fault fault;

  private:
    context_calls contexts;
    void *previous = nullptr;
};

template <class T> T *allocate_zeros(const host_memory &memory, size_t count = 1) {
    void *start = memory.allocate(memory.user, count * sizeof(T), BACKEND_ALIGNMENT);
    return start ? static_cast<T *>(memset(start, 0, count * sizeof(T))) : nullptr;
}

inline void release_host(const host_memory &memory, void *start) {
    if (start)
        memory.release(memory.user, start);
}

/* weights.cu */
size_t packed_bytes(const backend *self, const op_weight *weight);
device_fault pack_rows(const backend *self, const op_weight *weight, int32_t matrix, int32_t first_row,
                       int32_t n_rows, int32_t n_threads);

/* run.cu */
size_t workspace_bytes(const backend *self, const program *p);
device_fault prepare_program(const backend *self, program *p);
void finish_program(const backend *self, program *p);
device_fault run_program(const backend *self, const program *p, const step_batch *batch);

/* limits.cu */
bool measure_limits(const backend *self, device_limits *out, int32_t n_threads);

} // namespace infer

#endif
