/* Device memory and pinned memory. An allocation starts as garbage and ends just short of an unmapped page.
 * Where the processor has protection keys, only copies and a device's own kernels can reach its memory. */
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <vector>

#include "runtime.h"

namespace emulation {
namespace {

constexpr int HOST = -1; /* in place of a device */
constexpr size_t ALIGNMENT = 256;
constexpr size_t MOST_GARBAGE_BYTES = 16 << 20; /* the rest stays untouched, and so costs nothing */

struct allocation {
    uint8_t *start;
    size_t n_bytes;
    int device;
    uint8_t *mapping;
    size_t mapped_bytes;

    bool holds(const void *pointer, size_t size) const {
        const uintptr_t offset = (uintptr_t)pointer - (uintptr_t)start;
        return offset < n_bytes && size <= n_bytes - offset;
    }
};

std::map<const void *, allocation> allocations; /* by their start */
allocation recent[4];                           /* spare check_global the search */
size_t used_bytes[MAX_DEVICES];

/* -1 where there are none. */
int protection_key(int device) {
    static const std::vector<int> keys = [] {
        std::vector<int> made(MAX_DEVICES, -1);
        if (setting("INFER_EMULATED_PROTECTION", 1))
            for (int &key : made)
                key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
        return made;
    }();
    return device == HOST ? -1 : keys[(size_t)device];
}

size_t round_up(size_t n, size_t multiple) {
    return (n + multiple - 1) / multiple * multiple;
}

size_t free_bytes() {
    return device_bytes() - min(device_bytes(), used_bytes[current_device()]);
}

const allocation *find_allocation(const void *pointer) {
    const auto above = allocations.upper_bound(pointer);
    if (above == allocations.begin() || !std::prev(above)->second.holds(pointer, 1))
        return nullptr;
    return &std::prev(above)->second;
}

cudaError_t allocate(void **memory, size_t n_bytes, int device) {
    const runtime_call call(cudaErrorMemoryAllocation);
    if (const cudaError_t error = call.error ? call.error : check_not_capturing("an allocation"))
        return error;
    if (n_bytes > (device == HOST ? SIZE_MAX / 2 : free_bytes()))
        return fail(cudaErrorMemoryAllocation);
    *memory = nullptr;
    if (n_bytes == 0)
        return cudaSuccess;

    const size_t page_bytes = (size_t)getpagesize(), padded_bytes = round_up(n_bytes, ALIGNMENT);
    const size_t open_bytes = round_up(n_bytes, page_bytes), mapped_bytes = open_bytes + page_bytes;
    uint8_t *mapping = (uint8_t *)mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED)
        return fail(cudaErrorMemoryAllocation);
    uint8_t *start = mapping + open_bytes - padded_bytes;
    fill_with_garbage(mapping, min(open_bytes, MOST_GARBAGE_BYTES));
    mprotect(mapping + open_bytes, page_bytes, PROT_NONE);
    if (protection_key(device) >= 0)
        pkey_mprotect(mapping, open_bytes, PROT_READ | PROT_WRITE, protection_key(device));
    ASAN_POISON_MEMORY_REGION(mapping, (size_t)(start - mapping));
    ASAN_POISON_MEMORY_REGION(start + n_bytes, padded_bytes - n_bytes);

    allocations[start] = {start, n_bytes, device, mapping, mapped_bytes};
    if (device != HOST)
        used_bytes[device] += n_bytes;
    infer_emulation_counts.n_live_objects++;
    *memory = start;
    return cudaSuccess;
}

/* The memory goes even if the call fails, as it would with the device. */
cudaError_t release(void *memory, bool is_on_host) {
    const runtime_call call;
    if (!memory)
        return call.error;
    if (const cudaError_t error = check_not_capturing("a release"))
        return error;
    const auto found = allocations.find(memory);
    if (found == allocations.end() || (found->second.device == HOST) != is_on_host)
        fault("%p is no allocation of this kind", memory);
    const allocation a = found->second;
    drain_device(is_on_host ? current_device() : a.device);

    ASAN_UNPOISON_MEMORY_REGION(a.mapping, a.mapped_bytes);
    munmap(a.mapping, a.mapped_bytes);
    allocations.erase(found);
    memset(recent, 0, sizeof recent);
    if (!is_on_host)
        used_bytes[a.device] -= a.n_bytes;
    infer_emulation_counts.n_live_objects--;
    return call.error;
}

/* One side of a copy. */
struct span {
    const allocation *home; /* NULL for pageable memory */
    int device;
    bool is_valid;

    span(const void *pointer, size_t n_bytes)
        : home(find_allocation(pointer)), device(home ? home->device : HOST),
          is_valid(home ? home->holds(pointer, n_bytes) : pointer != nullptr) {}
};

void copy_now(void *to, int to_device, const void *from, int from_device, size_t n_bytes) {
    allow(from_device, access::READ);
    allow(to_device, access::WRITE);
    memcpy(to, from, n_bytes);
    allow(from_device, access::NONE);
    allow(to_device, access::NONE);
}

} // namespace

void allow(int device, access right) {
    const unsigned denied = right == access::NONE   ? PKEY_DISABLE_ACCESS
                            : right == access::READ ? PKEY_DISABLE_WRITE
                                                    : 0;
    if (protection_key(device) >= 0)
        pkey_set(protection_key(device), denied);
}

void check_global(const void *pointer, size_t n_bytes, size_t alignment) {
    if ((uintptr_t)pointer & (alignment - 1))
        fault("%p is misaligned for %zu bytes", pointer, alignment);
    for (const allocation &a : recent)
        if (a.holds(pointer, n_bytes))
            return;
    const allocation *home = find_allocation(pointer);
    if (!home || !home->holds(pointer, n_bytes))
        fault("%zu bytes at %p are not in one allocation", n_bytes, pointer);
    static size_t n_misses;
    recent[n_misses++ % std::size(recent)] = *home;
}

} // namespace emulation

using namespace emulation;

cudaError_t cudaMemGetInfo(size_t *available_bytes, size_t *total_bytes) {
    const runtime_call call;
    if (!call.error) {
        *available_bytes = free_bytes();
        *total_bytes = device_bytes();
    }
    return call.error;
}

cudaError_t cudaMalloc(void **memory, size_t n_bytes) {
    return allocate(memory, n_bytes, current_device());
}

cudaError_t cudaMallocHost(void **memory, size_t n_bytes) {
    return allocate(memory, n_bytes, HOST);
}

cudaError_t cudaFree(void *memory) {
    return release(memory, false);
}

cudaError_t cudaFreeHost(void *memory) {
    return release(memory, true);
}

/* Outside a capture, pageable memory is read or written before the call returns. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t n_bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    const runtime_call call;
    if (call.error || n_bytes == 0)
        return call.error;
    const span target(to, n_bytes), source(from, n_bytes);
    const int true_kind = (target.device != HOST) + 2 * (source.device != HOST);
    if (!target.is_valid || !source.is_valid || (kind != cudaMemcpyDefault && kind != true_kind))
        return refuse(cudaErrorInvalidValue, "a copy of %zu bytes from %p to %p", n_bytes, from, to);

    const bool is_captured = is_capturing(stream);
    if (!source.home && target.home && !is_captured) {
        const std::vector<uint8_t> staged((const uint8_t *)from, (const uint8_t *)from + n_bytes);
        drain(stream);
        return enqueue(stream, [=] { copy_now(to, target.device, staged.data(), HOST, n_bytes); });
    }
    const cudaError_t error =
        enqueue(stream, [=] { copy_now(to, target.device, from, source.device, n_bytes); });
    return error || target.home || is_captured ? error : drain(stream);
}

cudaError_t cudaMemsetAsync(void *memory, int byte, size_t n_bytes, cudaStream_t stream) {
    const runtime_call call;
    if (call.error || n_bytes == 0)
        return call.error;
    const span target(memory, n_bytes);
    if (!target.home || !target.is_valid)
        return refuse(cudaErrorInvalidValue, "to set %zu bytes at %p", n_bytes, memory);
    return enqueue(stream, [=, device = target.device] {
        allow(device, access::WRITE);
        memset(memory, byte, n_bytes);
        allow(device, access::NONE);
    });
}
