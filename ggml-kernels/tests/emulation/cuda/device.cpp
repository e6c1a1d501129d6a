/* The emulated devices, errors, and launches. The environment is read at every call, so a test can change it.
 */
#include <stdarg.h>
#include <stdio.h>

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "runtime.h"

emulation_counts infer_emulation_counts;

namespace emulation {
namespace {

constexpr size_t MAX_ARGUMENT_BYTES = 4096;

struct kernel_record {
    kernel_type type;
    std::map<int, size_t> shared_limits; /* by device, where the attribute was set */
};

std::recursive_mutex runtime_lock;
std::map<const void *, kernel_record> kernels;
char contexts[MAX_DEVICES];
thread_local char *context_of_thread;
thread_local cudaError_t last_error;

int count_devices() {
    return min((int)setting("INFER_EMULATED_DEVICES", 1), MAX_DEVICES);
}

/* "n" fails the nth call since the variable changed, and "n+" all later ones too. */
bool should_fail() {
    static std::string plan;
    static long n_calls;
    const char *text = getenv("INFER_EMULATED_FAIL");
    if (plan != (text ? text : "")) {
        plan = text ? text : "";
        n_calls = 0;
    }
    if (plan.empty())
        return false;
    const long first = atol(plan.c_str());
    return ++n_calls == first || (n_calls > first && plan.back() == '+');
}

cudaError_t check_ordinal(int ordinal) {
    return ordinal >= 0 && ordinal < count_devices() ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

int get_context(void **context) {
    *context = context_of_thread;
    return 0;
}

int set_context(void *context) {
    context_of_thread = static_cast<char *>(context);
    return 0;
}

cudaDeviceProp describe_device() {
    cudaDeviceProp p = {};
    snprintf(p.name, sizeof p.name, "Emulated sm_%d", architecture());
    p.major = architecture() / 10;
    p.minor = architecture() % 10;
    p.multiProcessorCount = (int)setting("INFER_EMULATED_MULTIPROCESSORS", 3);
    p.l2CacheSize = 64 << 10;
    p.totalGlobalMem = device_bytes();
    p.sharedMemPerBlockOptin = max_shared_bytes();
    p.sharedMemPerMultiprocessor = max_shared_bytes() + 1024;
    return p;
}

kernel_record &find_kernel(const void *kernel) {
    const auto found = kernels.find(kernel);
    if (found == kernels.end())
        fault("the kernel at %p did not come through kernel_handle", kernel);
    return found->second;
}

size_t dynamic_shared_limit(const kernel_record &record) {
    const auto found = record.shared_limits.find(current_device());
    return found != record.shared_limits.end() ? found->second : DEFAULT_SHARED_BYTES;
}

cudaError_t check_launch(const cudaLaunchConfig_t &config, const kernel_record &record) {
    const dim3 &grid = config.gridDim, &block = config.blockDim;
    const char *name = record.type.name;
    if (block.x < 1 || block.x > MAX_THREADS || block.y != 1 || block.z != 1)
        return refuse(cudaErrorInvalidConfiguration, "a block of (%u, %u, %u) for %s", block.x, block.y,
                      block.z, name);
    if (grid.x - 1 >= INT32_MAX || grid.y - 1 >= 65535 || grid.z - 1 >= 65535)
        return refuse(cudaErrorInvalidConfiguration, "a grid of (%u, %u, %u) for %s", grid.x, grid.y, grid.z,
                      name);
    if (config.dynamicSmemBytes > dynamic_shared_limit(record))
        return refuse(cudaErrorInvalidValue, "%zu bytes of shared memory, where %zu are allowed, for %s",
                      config.dynamicSmemBytes, dynamic_shared_limit(record), name);
    if (record.type.argument_bytes > MAX_ARGUMENT_BYTES)
        return refuse(cudaErrorInvalidValue, "%zu bytes of arguments for %s", record.type.argument_bytes,
                      name);
    for (unsigned i = 0; i < config.numAttrs; i++) {
        const cudaLaunchAttribute &a = config.attrs[i];
        if (a.id == cudaLaunchAttributeClusterDimension && a.val.clusterDim.x > 1)
            fault("clusters are not emulated, and %s wants them", name);
    }
    return cudaSuccess;
}

} // namespace

long setting(const char *name, long otherwise) {
    const char *text = getenv(name);
    return text && *text ? atol(text) : otherwise;
}

bool is_broken(const char *name) {
    const char *part = getenv("INFER_EMULATED_BROKEN");
    return part && strstr(name, part);
}

int architecture() {
    return (int)setting("INFER_EMULATED_ARCHITECTURE", 90);
}

int current_device() {
    return context_of_thread ? (int)(context_of_thread - contexts) : 0;
}

size_t device_bytes() {
    return (size_t)setting("INFER_EMULATED_MEGABYTES", 8192) << 20;
}

size_t max_shared_bytes() {
    switch (architecture()) {
    case 80: return 163 << 10;
    case 90:
    case 100: return MOST_SHARED_BYTES;
    default: return 99 << 10;
    }
}

runtime_call::runtime_call(cudaError_t injected) : error(cudaSuccess) {
    runtime_lock.lock();
    infer_emulation_counts.n_calls++;
    if (should_fail()) {
        infer_emulation_counts.n_failures++;
        error = fail(injected);
    } else if (count_devices() == 0) {
        error = fail(cudaErrorNoDevice);
    }
}

runtime_call::~runtime_call() {
    runtime_lock.unlock();
}

cudaError_t fail(cudaError_t error) {
    return last_error = error;
}

cudaError_t refuse(cudaError_t error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("emulated GPU: refused ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    return fail(error);
}

const void *register_kernel(const void *kernel, const kernel_type &type) {
    const std::lock_guard guard(runtime_lock);
    kernels[kernel].type = type;
    return kernel;
}

} // namespace emulation

using namespace emulation;

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    default: return "unknown error";
    }
}

cudaError_t cudaGetLastError() {
    const cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaGetDeviceCount(int *count) {
    const runtime_call call;
    if (!call.error)
        *count = count_devices();
    return call.error;
}

cudaError_t cudaSetDevice(int ordinal) {
    const runtime_call call;
    if (const cudaError_t error = call.error ? call.error : check_ordinal(ordinal))
        return error;
    context_of_thread = &contexts[ordinal];
    return cudaSuccess;
}

/* For tests, which would ask the real driver likewise. */
extern "C" __attribute__((visibility("default"))) int cuCtxGetCurrent(void **context) {
    return get_context(context);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                             void *) {
    const runtime_call call;
    if (!call.error)
        *function = strcmp(name, "cuCtxGetCurrent") == 0   ? (void *)get_context
                    : strcmp(name, "cuCtxSetCurrent") == 0 ? (void *)set_context
                                                           : nullptr;
    return call.error;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int ordinal) {
    const runtime_call call;
    if (const cudaError_t error = call.error ? call.error : check_ordinal(ordinal))
        return error;
    *properties = describe_device();
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value) {
    const runtime_call call;
    if (call.error || attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
        return call.error;
    kernel_record &record = find_kernel(kernel);
    if (value < 0 || (size_t)value > max_shared_bytes())
        return refuse(cudaErrorInvalidValue, "%d bytes of shared memory on sm_%d for %s", value,
                      architecture(), record.type.name);
    record.shared_limits[current_device()] = (size_t)value;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *kernel) {
    const runtime_call call;
    if (call.error)
        return call.error;
    const kernel_record &record = find_kernel(kernel);
    *attributes = {0 /* static shared memory shows only as a kernel runs */,
                   (int)dynamic_shared_limit(record), architecture(),
                   (int)setting("INFER_EMULATED_PTX", architecture() == 90 ? 90 : 80),
                   (int)setting("INFER_EMULATED_REGISTERS", 255)};
    return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
    const runtime_call call;
    kernel_record &record = find_kernel(kernel);
    if (const cudaError_t error = call.error ? call.error : check_launch(*config, record))
        return error;
    infer_emulation_counts.n_launches++;
    if (is_broken(record.type.name) || (config->numAttrs > 0 && is_broken("cudaLaunchAttribute")))
        return cudaSuccess;

    const int device = current_device();
    kernel_launch launch = {kernel,
                            record.type,
                            std::vector<uint4>(record.type.argument_bytes / sizeof(uint4) + 1),
                            device,
                            config->gridDim,
                            (int)config->blockDim.x,
                            config->dynamicSmemBytes,
                            record.shared_limits.count(device) ? max_shared_bytes() : DEFAULT_SHARED_BYTES};
    memcpy(launch.arguments.data(), arguments[0], record.type.argument_bytes);
    for (unsigned i = 0; i < config->numAttrs; i++)
        if (config->attrs[i].id == cudaLaunchAttributeProgrammaticStreamSerialization)
            launch.overlaps = config->attrs[i].val.programmaticStreamSerializationAllowed;
    if (launch.overlaps && architecture() != 90)
        fault("a dependent launch on sm_%d, whose code does not wait", architecture());
    return enqueue(config->stream, launch);
}
