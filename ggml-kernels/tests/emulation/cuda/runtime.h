/* What the parts of the emulated runtime share. */
#ifndef INFER_EMULATION_RUNTIME_H
#define INFER_EMULATION_RUNTIME_H

#include <cuda_runtime.h>

#include <functional>
#include <vector>

#include "counts.h"

extern "C" __attribute__((visibility("default"))) emulation_counts infer_emulation_counts;

namespace emulation {

constexpr int MAX_DEVICES = 4;
constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10, MOST_SHARED_BYTES = 227 << 10;

/* ---- device.cpp ---- */

long setting(const char *name, long otherwise);
/* Whether $INFER_EMULATED_BROKEN is part of this name, of a kernel's arguments or a call, which then does
 * nothing. */
bool is_broken(const char *name);
int current_device();
size_t device_bytes();
size_t max_shared_bytes();

/* Every call into the runtime holds one of these, and with it the only lock. */
class runtime_call {
  public:
    explicit runtime_call(cudaError_t injected = cudaErrorLaunchFailure);
    ~runtime_call();
    runtime_call(const runtime_call &) = delete;

    cudaError_t error; /* injected, or for want of a device */
};

cudaError_t fail(cudaError_t error);
/* For a mistake of the caller's, which is printed too. */
cudaError_t refuse(cudaError_t error, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* ---- streams.cpp ---- */

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);
cudaError_t enqueue(cudaStream_t stream, const struct kernel_launch &launch);
cudaError_t drain(cudaStream_t stream);
void drain_device(int ordinal);
bool is_capturing(cudaStream_t stream);
cudaError_t check_not_capturing(const char *call);

/* ---- memory.cpp ---- */

enum class access {
    NONE,
    READ,
    WRITE
};

/* What this host thread may do to a device's memory. It takes protection keys, or has no effect. */
void allow(int device, access right);

/* ---- block.cpp ---- */

struct kernel_launch {
    const void *kernel;
    kernel_type type;
    std::vector<uint4> arguments;
    int device;
    dim3 grid;
    int n_threads;
    size_t shared_bytes; /* dynamic */
    size_t shared_limit; /* with the static */
    bool overlaps;       /* it is a dependent launch */
};

/* Finishes the previous kernel, and leaves this one unfinished. */
void start_kernel(const kernel_launch &launch);
void finish_kernel();

/* ---- instructions.cpp ---- */

void forget_copies(int n_threads);

} // namespace emulation

#endif
