#include "shared.h"

#include <sanitizer/asan_interface.h>

extern "C" __attribute__((visibility("hidden"))) uint8_t static_shared_start[],
    static_shared_end[]; /* shared.ld */

namespace emulation {
namespace {

constexpr size_t LINE_BYTES = 64;
constexpr uint32_t DYNAMIC_OFFSET = 1024, STATIC_OFFSET = 256 << 10; /* in the 32-bit window */

/* Of the block that runs. */
uint8_t *dynamic;
size_t n_dynamic_bytes;

[[gnu::no_sanitize_address]] size_t count_written_bytes(const uint8_t *memory, size_t n_bytes) {
    uint32_t n_words = 0;
    for (size_t i = 0; i < n_bytes / 4; i++)
        n_words += ((const uint32_t *)memory)[i] != GARBAGE;
    return 4 * (size_t)n_words;
}

/* Not by memcpy, which AddressSanitizer would stop at the gaps between variables. */
[[gnu::no_sanitize_address]] void copy_words(volatile uint32_t *to, const uint32_t *from, size_t n_words) {
    for (size_t i = 0; i < n_words; i++)
        to[i] = from[i];
}

bool is_within(const void *pointer, size_t n_bytes, const uint8_t *start, size_t size) {
    const uintptr_t offset = (uintptr_t)pointer - (uintptr_t)start;
    return offset <= size && n_bytes <= size - offset;
}

bool is_static(const void *pointer, size_t n_bytes) {
    return is_within(pointer, n_bytes, static_shared_start,
                     (size_t)(static_shared_end - static_shared_start));
}

} // namespace

[[gnu::no_sanitize_address]] void fill_with_garbage(void *memory, size_t n_bytes) {
    using loose_word [[gnu::aligned(1)]] = uint32_t;
    for (size_t i = 0; i < n_bytes / 4; i++)
        ((loose_word *)memory)[i] = GARBAGE;
}

void shared_memory::begin_kernel(size_t dynamic_bytes) {
    dynamic = window + MARGIN_BYTES;
    n_dynamic_bytes = window_bytes = (dynamic_bytes + 3) / 4 * 4;
    ASAN_POISON_MEMORY_REGION(window, sizeof window);
    ASAN_UNPOISON_MEMORY_REGION(dynamic, dynamic_bytes);
    static_start = static_shared_start;
    static_end = static_shared_end;
    is_first_block = true;
}

void shared_memory::suspend() {
    saved_statics.resize((size_t)(static_end - static_start) / 4);
    copy_words(saved_statics.data(), (const uint32_t *)static_start, saved_statics.size());
}

void shared_memory::resume() {
    dynamic = window + MARGIN_BYTES;
    n_dynamic_bytes = window_bytes;
    copy_words((uint32_t *)static_start, saved_statics.data(), saved_statics.size());
}

void shared_memory::begin_block() {
    fill_with_garbage(window, MARGIN_BYTES + n_dynamic_bytes + MARGIN_BYTES);
    fill_with_garbage(static_start, (size_t)(static_end - static_start));
}

void shared_memory::end_block() {
    if (count_written_bytes(window, MARGIN_BYTES) ||
        count_written_bytes(dynamic + n_dynamic_bytes, MARGIN_BYTES))
        fault("a write outside the %zu bytes of dynamic shared memory", n_dynamic_bytes);
    if (!is_first_block)
        return;
    is_first_block = false;
    while (static_start < static_end && !count_written_bytes(static_start, LINE_BYTES))
        static_start += LINE_BYTES;
    while (static_start < static_end && !count_written_bytes(static_end - LINE_BYTES, LINE_BYTES))
        static_end -= LINE_BYTES;
    n_written_bytes = count_written_bytes(static_start, (size_t)(static_end - static_start));
}

uint8_t *dynamic_shared_memory() {
    return dynamic;
}

void check_shared(const void *pointer, size_t n_bytes, size_t alignment) {
    if (!is_within(pointer, n_bytes, dynamic, n_dynamic_bytes) && !is_static(pointer, n_bytes))
        fault("%zu bytes at %p are not in shared memory, whose dynamic part is %zu bytes at %p", n_bytes,
              pointer, n_dynamic_bytes, (void *)dynamic);
    if ((uintptr_t)pointer & (alignment - 1))
        fault("%p in shared memory is misaligned for %zu bytes", pointer, alignment);
}

uint32_t shared_offset(const void *pointer) {
    check_shared(pointer, 0, 1);
    const uint8_t *byte = static_cast<const uint8_t *>(pointer);
    return is_static(pointer, 0) ? STATIC_OFFSET + (uint32_t)(byte - static_shared_start)
                                 : DYNAMIC_OFFSET + (uint32_t)(byte - dynamic);
}

uint8_t *shared_pointer(uint32_t offset) {
    return offset >= STATIC_OFFSET ? static_shared_start + (offset - STATIC_OFFSET)
                                   : dynamic + ((ptrdiff_t)offset - DYNAMIC_OFFSET);
}

} // namespace emulation
