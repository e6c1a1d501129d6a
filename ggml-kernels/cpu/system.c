/* Linux. */
#include "cpu/system.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

/* ---- Memory and files ---- */

void infer_cpu_advise_huge_pages(void *memory, size_t n_bytes) {
    const size_t n_skipped = -(uintptr_t)memory % HUGE_PAGE_BYTES;
    if (n_bytes >= n_skipped + HUGE_PAGE_BYTES)
        madvise((char *)memory + n_skipped, (n_bytes - n_skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES,
                MADV_HUGEPAGE);
}

void infer_cpu_advise_small_pages(void *memory, size_t n_bytes) {
    const size_t n_before = (uintptr_t)memory % infer_cpu_page_bytes();
    madvise((char *)memory - n_before, n_before + n_bytes, MADV_NOHUGEPAGE);
}

size_t infer_cpu_page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

size_t infer_cpu_cache_bytes(void) {
    long n_bytes = sysconf(_SC_LEVEL3_CACHE_SIZE);
    return n_bytes > 0 ? (size_t)n_bytes : 0;
}

uint64_t infer_cpu_address_limit(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_AS, &limit) == 0 ? limit.rlim_cur : UINT64_MAX;
}

void infer_cpu_read_file(char *text, size_t capacity, const char *path) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = descriptor >= 0 ? read(descriptor, text, capacity - 1) : 0;
    text[length > 0 ? length : 0] = '\0';
    if (descriptor >= 0)
        close(descriptor);
}

/* ---- Processors and threads ---- */

bool infer_cpu_get_affinity(processor_set *out) {
    return sched_getaffinity(0, sizeof *out, (cpu_set_t *)out) == 0;
}

bool infer_cpu_set_affinity(const processor_set *set) {
    return sched_setaffinity(0, sizeof *set, (const cpu_set_t *)set) == 0;
}

void infer_cpu_sleep_on(atomic_uint *word, unsigned expected) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, expected, NULL, NULL, 0);
}

void infer_cpu_wake_all(atomic_uint *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void *wait_at_gate(void *gate) {
    pthread_mutex_lock(gate);
    pthread_mutex_unlock(gate);
    return NULL;
}

/* How many of `n_threads` more threads the system allows at once. */
static int32_t try_threads(int32_t n_threads) {
    pthread_t trials[MAX_PROCESSORS];
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    int32_t n_trials = 0;
    pthread_mutex_lock(&gate);
    while (n_trials < n_threads && n_trials < MAX_PROCESSORS &&
           pthread_create(&trials[n_trials], NULL, wait_at_gate, &gate) == 0)
        n_trials++;
    pthread_mutex_unlock(&gate);
    for (int32_t i = 0; i < n_trials; i++)
        pthread_join(trials[i], NULL);
    return n_trials;
}

/* OpenMP keeps for each thread the workers of its last region that had any. This mirrors that, so that only
 * new ones need a trial. */
static _Thread_local struct {
    int32_t n_asked, n_workers;
    pid_t process;
} pool;

int32_t infer_cpu_secure_threads(int32_t n_threads) {
    const bool is_repeated = n_threads == pool.n_asked;
    pool.n_asked = n_threads;
    if (n_threads == 1 || (pool.n_workers > 0 && pool.process != getpid()))
        return 1;
    if (!is_repeated) {
        const int32_t n_possible = pool.n_workers + try_threads(n_threads - 1 - pool.n_workers);
        if (n_possible >= n_threads - 1)
            pool.n_workers = n_threads - 1;
        else if (n_possible / 2 > pool.n_workers) /* at a limit, half is left for the rest of the process */
            pool.n_workers = n_possible / 2;
        pool.process = getpid();
    }
    return pool.n_workers + 1;
}

uint64_t infer_cpu_enter_float_mode(void) {
    uint64_t saved = 0;
#if defined(__x86_64__)
    const unsigned all_traps_masked = 0x1F80, flush_results = 0x8000, flush_inputs = 0x0040;
    saved = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(all_traps_masked | flush_results | flush_inputs);
#elif defined(__aarch64__)
    const uint64_t flush_to_zero = 1 << 24;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(saved) : "r"(flush_to_zero));
#endif
    return saved;
}

void infer_cpu_leave_float_mode(uint64_t saved) {
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr((unsigned)saved);
#elif defined(__aarch64__)
    __asm__ volatile("msr fpcr, %0" : : "r"(saved));
#else
    (void)saved;
#endif
}
