/* Linux. */
#include "cpu/system.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>

#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/cpu.h"

void infer_cpu_advise_huge_pages(void *memory, size_t n_bytes) {
    madvise(memory, n_bytes / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
}

size_t infer_cpu_cache_bytes(void) {
    long n_bytes = sysconf(_SC_LEVEL3_CACHE_SIZE);
    return n_bytes > 0 ? (size_t)n_bytes : 0;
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

int32_t infer_cpu_start_threads(int32_t n_threads) {
    pthread_t trials[CPU_SETSIZE];
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    int32_t n_trials = 0;
    pthread_mutex_lock(&gate);
    while (n_trials + 1 < n_threads && n_trials < CPU_SETSIZE &&
           pthread_create(&trials[n_trials], NULL, wait_at_gate, &gate) == 0)
        n_trials++;
    pthread_mutex_unlock(&gate);
    for (int32_t i = 0; i < n_trials; i++)
        pthread_join(trials[i], NULL);

    /* At a limit, half is left for the rest of the process. */
    n_threads = n_trials + 1 < n_threads ? n_trials / 2 + 1 : n_threads;
#pragma omp parallel num_threads(n_threads)
    cpu_relax();
    return n_threads;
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

/* ---- What the machine and our control groups allow ---- */

typedef struct small_file {
    char text[1024]; /* empty if it cannot be read */
} small_file;

static small_file read_small_file(const char *folder, const char *name) {
    small_file file = {{0}};
    char path[sizeof file.text + 64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor >= 0) {
        if (read(descriptor, file.text, sizeof file.text - 1) < 0)
            file.text[0] = '\0';
        close(descriptor);
    }
    return file;
}

static long count_physical_cores(void) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return sysconf(_SC_NPROCESSORS_ONLN);
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        char folder[64];
        snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d/topology", cpu);
        small_file siblings = read_small_file(folder, "thread_siblings_list");
        long first_sibling = siblings.text[0] ? strtol(siblings.text, NULL, 10) : cpu;
        CPU_SET(first_sibling, &cores);
    }
    return CPU_COUNT(&cores);
}

/* An amount that is not positive sets no limit. */
static uint64_t lower_limit(uint64_t limit, int64_t amount, int64_t divisor) {
    uint64_t quotient =
        amount > 0 ? (uint64_t)(amount - 1) / (uint64_t)(divisor > 0 ? divisor : 1) + 1 : limit;
    return quotient < limit ? quotient : limit;
}

/* The lowest limit that our version 2 control group, or one above it, sets in the file `name`. That holds
 * "max", a number, or a number and its divisor. */
static uint64_t lowest_group_limit(const char *name, uint64_t limit) {
    small_file groups = read_small_file("/proc/self", "cgroup"), folder;
    const char *line = strstr(groups.text, "0::/"), *group = line ? line + 3 : "";
    snprintf(folder.text, sizeof folder.text, "/sys/fs/cgroup%.*s", (int)strcspn(group, "\n"), group);
    for (; strcmp(folder.text, "/sys/fs") != 0; *strrchr(folder.text, '/') = '\0') {
        small_file file = read_small_file(folder.text, name);
        char *rest;
        int64_t amount = strtoll(file.text, &rest, 10);
        limit = lower_limit(limit, amount, strtoll(rest, NULL, 10));
    }
    return limit;
}

static int64_t read_number(const char *folder, const char *name) {
    return strtoll(read_small_file(folder, name).text, NULL, 10);
}

int32_t infer_cpu_default_threads(void) {
    const char *version_1 = "/sys/fs/cgroup/cpu";
    uint64_t n_cores = lower_limit(CPU_SETSIZE, count_physical_cores(), 1);
    n_cores = lower_limit(n_cores, read_number(version_1, "cpu.cfs_quota_us"),
                          read_number(version_1, "cpu.cfs_period_us"));
    return (int32_t)lowest_group_limit("cpu.max", n_cores);
}

static uint64_t room_under(uint64_t limit, uint64_t used) {
    return limit > used ? limit - used : 0;
}

uint64_t infer_cpu_available_bytes(void) {
    small_file usage = read_small_file("/proc/self", "statm"); /* in pages: mapped, resident, from files */
    char *next = usage.text;
    uint64_t used[3];
    for (int i = 0; i < 3; i++)
        used[i] = strtoull(next, &next, 10) * (uint64_t)sysconf(_SC_PAGESIZE);

    uint64_t limit =
        lower_limit(UINT64_MAX, read_number("/sys/fs/cgroup/memory", "memory.limit_in_bytes"), 1);
    uint64_t n_bytes = room_under(lowest_group_limit("memory.max", limit), used[1] - used[2]);
    struct rlimit addresses;
    if (getrlimit(RLIMIT_AS, &addresses) == 0 && room_under(addresses.rlim_cur, used[0]) < n_bytes)
        n_bytes = room_under(addresses.rlim_cur, used[0]);

    small_file memory = read_small_file("/proc", "meminfo");
    const char *label = "MemAvailable:", *line = strstr(memory.text, label);
    return lower_limit(n_bytes, line ? strtoll(line + strlen(label), NULL, 10) * 1024 : 0, 1);
}
