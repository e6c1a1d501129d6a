/* What the CPU backend asks of the operating system and of the processor's control registers. */
#ifndef INFER_CPU_SYSTEM_H
#define INFER_CPU_SYSTEM_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    HUGE_PAGE_BYTES = 2 << 20,
    MAX_PROCESSORS = 1024,
    N_PROCESSOR_WORDS = MAX_PROCESSORS / 64
};

/* ---- Memory and files ---- */

/* For memory that has not been touched. Huge pages are asked for only where they fit whole. */
void infer_cpu_advise_huge_pages(void *memory, size_t n_bytes);
void infer_cpu_advise_small_pages(void *memory, size_t n_bytes);

size_t infer_cpu_page_bytes(void);
size_t infer_cpu_cache_bytes(void);     /* of one last-level cache; 0 if it is not known */
uint64_t infer_cpu_address_limit(void); /* the most bytes that this process may map */

/* The start of a file, ending in NUL; empty if it cannot be read. */
void infer_cpu_read_file(char *text, size_t capacity, const char *path);

/* ---- Processors and threads ---- */

typedef struct processor_set {
    uint64_t words[N_PROCESSOR_WORDS];
} processor_set;

static inline bool has_processor(const processor_set *set, int32_t id) {
    return set->words[id / 64] >> id % 64 & 1;
}

static inline void add_processor(processor_set *set, int32_t id) {
    set->words[id / 64] |= (uint64_t)1 << id % 64;
}

static inline int32_t count_processors(const processor_set *set) {
    int32_t count = 0;
    for (int word = 0; word < N_PROCESSOR_WORDS; word++)
        count += __builtin_popcountll(set->words[word]);
    return count;
}

static inline processor_set common_processors(const processor_set *a, const processor_set *b) {
    processor_set common;
    for (int word = 0; word < N_PROCESSOR_WORDS; word++)
        common.words[word] = a->words[word] & b->words[word];
    return common;
}

/* Of the calling thread. False if the system refuses. */
bool infer_cpu_get_affinity(processor_set *out);
bool infer_cpu_set_affinity(const processor_set *set);

/* How many of `n_threads` the caller's next parallel region can have, which every region must ask. OpenMP
 * ends the process if the system refuses it a thread, and GCC's waits forever for those that a fork left
 * behind. A refusal stands until another number is asked for. */
int32_t infer_cpu_secure_threads(int32_t n_threads);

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
