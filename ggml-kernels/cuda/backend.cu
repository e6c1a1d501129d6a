/* The plug-in's entry, and a GPU's memory. */
#include "cuda/backend.cuh"

#include <stdio.h>

#include "cuda/products/job.cuh"

namespace infer {
namespace {

/* ---- Memory ---- */

uint64_t free_bytes(const backend *self) {
    const device_scope scope(self);
    size_t n_free = 0, n_total = 0;
    return scope.fault || fault_of(cudaMemGetInfo(&n_free, &n_total)) ? 0 : n_free;
}

void *allocate(const backend *self, size_t n_bytes, bool) {
    const device_scope scope(self);
    void *memory = nullptr;
    return scope.fault || fault_of(cudaMalloc(&memory, larger(n_bytes, size_t{1}))) ? nullptr : memory;
}

void release(const backend *self, void *memory) {
    if (!memory)
        return;
    const device_scope scope(self);
    fault_of(cudaFree(memory));
}

device_fault copy(const backend *self, void *to, const void *from, size_t n_bytes) {
    const device_scope scope(self);
    if (scope.fault || n_bytes == 0)
        return scope.fault;
    cudaStream_t stream = cuda_of(self).copies;
    const device_fault fault = fault_of(cudaMemcpyAsync(to, from, n_bytes, cudaMemcpyDefault, stream));
    return fault ? fault : fault_of(cudaStreamSynchronize(stream));
}

void place(const backend *, const op_weight *, const op *, int32_t, int32_t) {}

size_t page_bytes(const backend *, const cache_spec *cache) {
    return round_up(cache->kind == CACHE_RECURRENT ? state_bytes(*cache) : kv_page_bytes(*cache),
                    CACHE_LINE_BYTES);
}

product_kernel kernel_of(const backend *self, const op_weight *matrix, const run_options *options) {
    return describe_products(usable_device(self), *matrix, *options);
}

/* ---- Opening ---- */

void close_backend(backend *self) {
    const cuda_backend &cuda = cuda_of(self);
    if (cuda.copies) {
        const device_scope scope(self);
        fault_of(cudaStreamDestroy(cuda.copies));
    }
    release_host(cuda.device.memory, cuda.blas_check);
    release_host(cuda.device.memory, self);
}

backend make_table(const char *name) {
    backend table = {name};
    table.has_own_memory = true;
    table.max_top = MAX_TOP;
    table.close = close_backend;
    table.free_bytes = free_bytes;
    table.allocate = allocate;
    table.release = release;
    table.copy = copy;
    table.packed_bytes = packed_bytes;
    table.place = place;
    table.pack = pack_rows;
    table.page_bytes = page_bytes;
    table.unpack_page = unpack_page;
    table.pack_page = pack_page;
    table.tally_bytes = tally_bytes;
    table.tally = run_tally;
    table.workspace_bytes = workspace_bytes;
    table.prepare = prepare_program;
    table.finish = finish_program;
    table.run = run_program;
    table.product_kernel = kernel_of;
    table.measure_limits = measure_limits;
    return table;
}

template <class Function> device_fault find_in_driver(Function **out, const char *name) {
    void *address = nullptr;
#if CUDART_VERSION < 12050
    const device_fault fault = fault_of(cudaGetDriverEntryPoint(name, &address, cudaEnableDefault));
#else
    constexpr unsigned DRIVER_VERSION = 12000;
    const device_fault fault = fault_of(
        cudaGetDriverEntryPointByVersion(name, &address, DRIVER_VERSION, cudaEnableDefault, nullptr));
#endif
    *out = reinterpret_cast<Function *>(address);
    return fault || address ? fault : "the NVIDIA driver lacks a function; update it";
}

device_fault describe(cuda_backend &self, const cuda_request &request) {
    cudaDeviceProp card;
    if (const device_fault fault = fault_of(cudaGetDeviceProperties(&card, request.ordinal)))
        return fault;
    if (card.major < 8)
        return "the GPU is older than compute capability 8.0";
    gpu &device = self.device;
    device.ordinal = request.ordinal;
    device.architecture = 10 * card.major + card.minor;
    device.n_multiprocessors = card.multiProcessorCount;
    device.max_shared_bytes = (int32_t)card.sharedMemPerBlockOptin;
    device.families = request.families & ALL_FAMILIES;
    if (card.major >= 9) /* these only imitate int4 tensor cores */
        device.families &= ~(uint32_t)FAMILY_INT4;
    self.cache_bytes = card.l2CacheSize;
    snprintf(self.name, sizeof self.name, "%s", card.name);
    return nullptr;
}

__global__ void specimen(int) {}

/* Code built for sm_80 has no wgmma, and does not wait for the kernel before it. It is what later GPUs run,
 * and an sm_90 too if the build left out 90a. */
device_fault inspect_code(gpu &device) {
    cudaFuncAttributes code = {};
    const device_fault fault = fault_of(cudaFuncGetAttributes(&code, kernel_handle(specimen)));
    if (code.ptxVersion < 90)
        device.families &= ~(uint32_t)(FAMILY_WGMMA | FAMILY_OVERLAP);
    return fault;
}

device_fault connect(cuda_backend &self) {
    device_fault fault = find_in_driver(&self.contexts.get, "cuCtxGetCurrent");
    fault = fault ? fault : find_in_driver(&self.contexts.set, "cuCtxSetCurrent");
    if (fault)
        return fault;
    const device_scope scope(&self.table);
    fault = scope.fault ? scope.fault : inspect_code(self.device);
    return fault ? fault : fault_of(cudaStreamCreateWithFlags(&self.copies, cudaStreamNonBlocking));
}

device_fault open_backend(backend **out, const cuda_request *request) {
    *out = nullptr;
    cuda_backend *self = allocate_zeros<cuda_backend>(request->memory);
    if (!self)
        return NO_HOST_MEMORY;
    self->table = make_table(self->name);
    self->device.memory = request->memory;
    device_fault fault = describe(*self, *request);
    fault = fault ? fault : connect(*self);
    if (!fault && request->reference)
        fault = check_families(*self, *request);
    if (fault)
        close_backend(&self->table);
    else
        *out = &self->table;
    return fault;
}

device_fault count_devices(int32_t *out) {
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    const device_fault fault = fault_of(error);
    *out = fault ? 0 : count;
    if (error == cudaErrorInsufficientDriver) /* the runtime's words speak only of an old one */
        return "no NVIDIA driver is installed, or it is too old";
    return fault || count > 0 ? fault : cudaGetErrorString(cudaErrorNoDevice);
}

uint32_t families_of(const backend *self) {
    return usable_device(self).families;
}

} // namespace
} // namespace infer

extern "C" __attribute__((visibility("default"))) const cuda_plugin infer_cuda_plugin = {
    CUDA_PLUGIN_VERSION, infer::count_devices, infer::open_backend, infer::families_of};
