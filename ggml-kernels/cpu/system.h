/* What the CPU backend asks of the operating system and of the processor's control registers. */
#ifndef INFER_CPU_SYSTEM_H
#define INFER_CPU_SYSTEM_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum {
    HUGE_PAGE_BYTES = 2 << 20
};

/* Asks for huge pages in memory that starts on one and has not been touched. */
void infer_cpu_advise_huge_pages(void *memory, size_t n_bytes);

/* The memory that this process could fill without swapping or passing one of its limits. */
uint64_t infer_cpu_available_bytes(void);

/* The size of one last-level cache; 0 if it is not known. */
size_t infer_cpu_cache_bytes(void);

/* Sleeps, perhaps not for long, if *word still equals `expected`. */
void infer_cpu_sleep_on(atomic_uint *word, unsigned expected);
void infer_cpu_wake_all(atomic_uint *word);

static inline void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Gives this thread rounding to nearest, no traps and no subnormals, and returns what to restore. A host's
 * own settings would otherwise reach the calling thread alone, and results would depend on the thread count.
 */
uint64_t infer_cpu_enter_float_mode(void);
void infer_cpu_leave_float_mode(uint64_t saved);

#endif
