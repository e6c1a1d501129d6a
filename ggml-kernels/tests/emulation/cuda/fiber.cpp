#include "fiber.h"

#include <sys/mman.h>
#include <unistd.h>
#ifdef EMULATION_HAS_ASAN
#include <sanitizer/common_interface_defs.h>
#endif

#include "block.h"

/* Pushes the registers that a callee must keep, and pops those of the other stack. It leaves by a jump, since
 * a return would be predicted to go where the other fiber came from. */
#if defined(__x86_64__)
constexpr int SAVED_WORDS = 8, RESUME_WORD = 6; /* the last stands for the first function's return address */
asm(R"(
    .pushsection .text
    .globl emulation_switch_stack
    .hidden emulation_switch_stack
emulation_switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
    .popsection
)");
#elif defined(__aarch64__)
constexpr int SAVED_WORDS = 20, RESUME_WORD = 1;
asm(R"(
    .pushsection .text
    .balign 4
    .globl emulation_switch_stack
    .hidden emulation_switch_stack
emulation_switch_stack:
    stp x29, x30, [sp, -160]!
    stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]
    stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]
    stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]
    ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]
    ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
    ldp x29, x30, [sp], 160
    ret
    .popsection
)");
#endif

namespace emulation {
namespace {

constexpr size_t STACK_BYTES = 256 << 10;

#ifdef EMULATION_HAS_ASAN
fiber *previous;
void (*first_function)();

/* This is also how the bounds of the host thread's stack become known. */
void finish_switch(void *fake_stack) {
    __sanitizer_finish_switch_fiber(fake_stack, &previous->stack, &previous->stack_bytes);
}

void enter() {
    finish_switch(nullptr);
    first_function();
}
#endif

} // namespace

#ifdef EMULATION_HAS_ASAN
void switch_fiber(fiber &from, fiber &to) {
    void *fake_stack = nullptr;
    previous = &from;
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
    emulation_switch_stack(&from.stack_pointer, to.stack_pointer);
    finish_switch(fake_stack);
}
#endif

void start_fiber(fiber &f, void (*body)()) {
    void *stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, (size_t)getpagesize(), PROT_NONE) != 0)
        fault("no memory for a thread's stack");
#ifdef EMULATION_HAS_ASAN
    first_function = body;
    body = enter;
#endif
    /* Otherwise the frames of a warp would all fall in the same sets of the cache. */
    static size_t n_started;
    const size_t stagger = n_started++ % N_LANES * 128;
    void **frame = (void **)((char *)stack + STACK_BYTES - stagger) - SAVED_WORDS;
    frame[RESUME_WORD] = (void *)body;
    f = {frame, stack, STACK_BYTES};
}

} // namespace emulation
