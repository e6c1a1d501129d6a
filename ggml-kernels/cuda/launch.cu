/* The one way in which kernels are launched. */
#include "cuda/step.cuh"

namespace infer {
namespace {

/* Where the kernel is, or where it belongs. */
const void **find_slot(kernel_set &set, const void *kernel) {
    constexpr size_t N_SLOTS = sizeof set.handles / sizeof *set.handles, MAX_PROBES = 8;
    size_t index = (uintptr_t)kernel * 0x9E3779B97F4A7C15u >> 32;
    for (size_t i = 0; i < MAX_PROBES; i++, index++)
        if (!set.handles[index % N_SLOTS] || set.handles[index % N_SLOTS] == kernel)
            break;
    return &set.handles[index % N_SLOTS];
}

/* These settings belong to the whole process, so they never depend on a launch: two threads cannot undo each
 * other's. Kernels that divide an SM's memory alike can share it, which dependent launch needs; without that,
 * a larger L1 cache is worth more. */
void configure(step &s, const void *kernel, int32_t min_registers) {
    const void **slot = s.configured_kernels ? find_slot(*s.configured_kernels, kernel) : nullptr;
    if (slot && *slot == kernel)
        return;
    cudaFuncAttributes attributes = {};
    s.check(cudaFuncGetAttributes(&attributes, kernel));
    if (!s.fault && attributes.numRegs < min_registers)
        s.fault = "a kernel was compiled with fewer registers than it needs";
    if (s.fault)
        return;
    s.check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 s.device->max_shared_bytes - (int)attributes.sharedSizeBytes));
    if (s.device->architecture == 90)
        s.check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                     cudaSharedmemCarveoutMaxShared));
    if (slot && !s.fault)
        *slot = kernel;
}

} // namespace

void launch_kernel(step &s, const void *kernel, const launch_shape &shape, void *arguments) {
    configure(s, kernel, shape.min_registers);
    if (s.fault)
        return;
    cudaLaunchAttribute overlap = {};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    /* A step's first kernel reads the batch before it waits, and so must start after the batch is there. A
     * kernel of cuBLAS may be overlapped like our own: waiting for it waits for its end, whatever it does. */
    const unsigned n_attributes = s.has(FAMILY_OVERLAP) && s.follows_kernel;
    const cudaLaunchConfig_t config = {
        shape.grid, dim3(shape.n_threads), (size_t)shape.shared_bytes, s.stream, &overlap, n_attributes};
    s.check(cudaLaunchKernelExC(&config, kernel, &arguments));
    s.follows_kernel = true;
}

} // namespace infer
