/* Stacks that one host thread switches between, in a few nanoseconds. */
#ifndef INFER_EMULATION_FIBER_H
#define INFER_EMULATION_FIBER_H

#include <stddef.h>

#if defined(__SANITIZE_ADDRESS__)
#define EMULATION_HAS_ASAN
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define EMULATION_HAS_ASAN
#endif
#endif

extern "C" __attribute__((visibility("hidden"))) void emulation_switch_stack(void **save, void *restore);

namespace emulation {

/* One that was never started stands for the host thread's own stack. */
struct fiber {
    void *stack_pointer;
    const void *stack;
    size_t stack_bytes;
};

void start_fiber(fiber &f, void (*body)()); /* which never returns */

#ifdef EMULATION_HAS_ASAN
void switch_fiber(fiber &from, fiber &to);
#else
inline void switch_fiber(fiber &from, fiber &to) {
    emulation_switch_stack(&from.stack_pointer, to.stack_pointer);
}
#endif

} // namespace emulation

#endif
