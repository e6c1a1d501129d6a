/* A GPU's entry in the backend table. */
#ifndef INFER_CUDA_BACKEND_CUH
#define INFER_CUDA_BACKEND_CUH

#include <string.h>

#include "cuda/step.cuh"

namespace infer {

constexpr device_fault NO_HOST_MEMORY = "out of host memory";

/* The driver's calls for a thread's current context, which the runtime does not wrap. */
struct context_calls {
    int (*get)(void **context);
    int (*set)(void *context);
};

/* All that changes in an open backend. Programs may be prepared at once, so `outcome` is used atomically. */
struct late_check {
    enum {
        PENDING,
        PASSED,
        FAILED
    };
    int outcome;
    void (*warn)(const void *user, const char *message);
    const void *user;
};

struct cuda_backend {
    backend table;
    gpu device;
    late_check *blas_check; /* NULL if nothing is left to check */
    context_calls contexts;
    cudaStream_t copies;
    int32_t cache_bytes;
    char name[300];
};

inline const cuda_backend &cuda_of(const backend *self) {
    return *reinterpret_cast<const cuda_backend *>(self);
}

/* Less a family that has failed since the backend was opened. */
inline gpu usable_device(const backend *self) {
    const late_check *check = cuda_of(self).blas_check;
    gpu device = cuda_of(self).device;
    if (check && __atomic_load_n(&check->outcome, __ATOMIC_RELAXED) == late_check::FAILED)
        device.families &= ~(uint32_t)FAMILY_BLAS;
    return device;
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
    const size_t n_bytes = count * sizeof(T); /* NOLINT(bugprone-sizeof-expression): T may be a handle */
    void *start = memory.allocate(memory.user, n_bytes, BACKEND_ALIGNMENT);
    return start ? static_cast<T *>(memset(start, 0, n_bytes)) : nullptr;
}

inline void release_host(const host_memory &memory, void *start) {
    if (start)
        memory.release(memory.user, start);
}

/* weights.cu */
size_t packed_bytes(const backend *self, const op_weight *weight);
device_fault pack_rows(const backend *self, const op_weight *weight, int32_t matrix, int32_t first_row,
                       int32_t n_rows, int32_t n_threads);

/* attention/pages.cu, attention/tally.cu */
void unpack_page(uint8_t *records, const cache_spec *cache, const void *page);
void pack_page(void *page, const cache_spec *cache, const uint8_t *records);
size_t tally_bytes(const attention_tally *tally);
device_fault run_tally(const backend *self, const attention_tally *tally);

/* run.cu */
size_t workspace_bytes(const backend *self, const program *p);
device_fault prepare_program(const backend *self, program *p);
void finish_program(const backend *self, program *p);
device_fault run_program(const backend *self, const program *p, const step_batch *batch);

/* self_check.cu. cuBLAS is slow to load, so it is checked only when a program wants it. */
device_fault check_families(cuda_backend &self, const cuda_request &request);
device_fault check_blas(const backend *table, bool is_open);

/* limits.cu */
bool measure_limits(const backend *self, device_limits *out, int32_t n_threads);

} // namespace infer

#endif
