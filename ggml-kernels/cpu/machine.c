#include "cpu/machine.h"

#include <omp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/cpu.h"

enum {
    MAX_PATH = 1024,
    MAX_FILE = 4096 /* in a container, /proc/self/cgroup has a dozen long lines */
};

/* ---- Files ---- */

typedef struct small_file {
    char text[MAX_FILE]; /* empty if it cannot be read */
} small_file;

__attribute__((format(printf, 3, 4))) static const char *read_text(small_file *file, const machine *m,
                                                                   const char *format, ...) {
    char path[MAX_PATH];
    size_t length = (size_t)snprintf(path, sizeof path / 2, "%.500s/", m->root);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path + length, sizeof path - length, format, arguments);
    va_end(arguments);
    infer_cpu_read_file(file->text, sizeof file->text, path);
    return file->text;
}

/* 0 for anything but a number, such as "max". */
static int64_t parse_number(const char *text) {
    return strtoll(text, NULL, 10);
}

/* As in "0-3,8". */
static processor_set parse_list(const char *text) {
    processor_set set = {{0}};
    for (char *end; *text >= '0' && *text <= '9'; text = end + (*end == ',')) {
        long first = strtol(text, &end, 10), last = *end == '-' ? strtol(end + 1, &end, 10) : first;
        for (long i = first; i <= last && i < MAX_PROCESSORS; i++)
            add_processor(&set, (int32_t)i);
    }
    return set;
}

/* ---- Control groups ---- */

static uint64_t least(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static bool lists_controller(const char *list, const char *controller) {
    const size_t length = strlen(controller);
    for (;; list++) {
        size_t n = strcspn(list, ",:\n");
        if (n == length && strncmp(list, controller, n) == 0)
            return true;
        list += n;
        if (*list != ',')
            return false;
    }
}

/* Our group's path, from lines of "id:controller,controller:path". Empty if there is none. */
static void find_group(char path[MAX_PATH], const machine *m, const char *controller) {
    small_file file;
    path[0] = '\0';
    for (const char *line = read_text(&file, m, "proc/self/cgroup"); line; line = strchr(line + 1, '\n')) {
        const char *list = strchr(line, ':'), *group = list ? strchr(list + 1, ':') : NULL;
        if (!group)
            return;
        if (lists_controller(list + 1, controller))
            snprintf(path, MAX_PATH, "%.*s", (int)strcspn(group + 1, "\n"), group + 1);
    }
}

typedef struct group_limit {
    const char *controller; /* of version 1; empty for version 2 */
    const char *amount;     /* a file with a number, and perhaps its divisor; there is no limit below 1 */
    const char *divisor;    /* if that has a file of its own */
} group_limit;

/* The lowest that our group or one above it sets, rounded up. A container may see its own group as the root,
 * and the folders of its path are then absent. */
static uint64_t lowest_limit(const machine *m, group_limit limit) {
    char group[MAX_PATH];
    find_group(group, m, limit.controller);
    for (uint64_t lowest = UINT64_MAX;; *strrchr(group, '/') = '\0') {
        small_file file;
        const char *text =
            read_text(&file, m, "sys/fs/cgroup/%s%s/%s", limit.controller, group, limit.amount);
        int64_t amount = parse_number(text);
        text = limit.divisor
                   ? read_text(&file, m, "sys/fs/cgroup/%s%s/%s", limit.controller, group, limit.divisor)
                   : text + strcspn(text, " ");
        int64_t divisor = parse_number(text);
        if (amount > 0)
            lowest = least(lowest, (uint64_t)((amount - 1) / (divisor > 0 ? divisor : 1) + 1));
        if (!strchr(group, '/'))
            return lowest;
    }
}

/* ---- Processors ---- */

/* When OpenMP binds threads, it has bound this one too, and its places are what the process was given. */
static processor_set allowed_processors(void) {
    processor_set set = {{0}};
    for (int place = 0; omp_get_proc_bind() != omp_proc_bind_false && place < omp_get_num_places(); place++) {
        int ids[MAX_PROCESSORS], n_ids = omp_get_place_num_procs(place);
        if (n_ids > MAX_PROCESSORS)
            continue;
        omp_get_place_proc_ids(place, ids);
        for (int i = 0; i < n_ids; i++)
            if (ids[i] < MAX_PROCESSORS)
                add_processor(&set, ids[i]);
    }
    if (count_processors(&set) == 0 && !infer_cpu_get_affinity(&set))
        for (int i = 0, n = omp_get_num_procs(); i < n && i < MAX_PROCESSORS; i++)
            add_processor(&set, i);
    return set;
}

machine infer_machine_here(void) {
    return (machine){"", allowed_processors()};
}

int32_t infer_machine_max_threads(const machine *m) {
    uint64_t quota = least(lowest_limit(m, (group_limit){"", "cpu.max"}),
                           lowest_limit(m, (group_limit){"cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"}));
    return (int32_t)least(quota, (uint64_t)count_processors(&m->allowed));
}

/* Its speed relative to the others; 0 if the system does not say. */
static int64_t capacity_of(const machine *m, int32_t processor) {
    small_file file;
    return parse_number(read_text(&file, m, "sys/devices/system/cpu/cpu%d/cpu_capacity", processor));
}

/* Threads help each other to finish, so a slower core still adds speed, unless it is so slow that the rest
 * wait for its last item. */
int32_t infer_machine_default_threads(const machine *m) {
    int64_t best_capacity = 0;
    for (int32_t i = 0; i < MAX_PROCESSORS; i++) {
        int64_t capacity = has_processor(&m->allowed, i) ? capacity_of(m, i) : 0;
        best_capacity = capacity > best_capacity ? capacity : best_capacity;
    }
    processor_set counted = {{0}};
    uint64_t n_cores = 0;
    for (int32_t i = 0; i < MAX_PROCESSORS; i++) {
        if (!has_processor(&m->allowed, i) || has_processor(&counted, i) ||
            capacity_of(m, i) < best_capacity / 2)
            continue;
        small_file file;
        processor_set siblings =
            parse_list(read_text(&file, m, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", i));
        for (int word = 0; word < N_PROCESSOR_WORDS; word++)
            counted.words[word] |= siblings.words[word];
        n_cores++;
    }
    return (int32_t)least(n_cores, (uint64_t)infer_machine_max_threads(m));
}

int32_t infer_cpu_default_threads(void) {
    const machine here = infer_machine_here();
    return infer_machine_default_threads(&here);
}

static bool may_use_fewer_threads(void) {
    const char *setting = getenv("OMP_DYNAMIC");
    return !setting || (setting[0] != 'f' && setting[0] != 'F');
}

int32_t infer_cpu_start_threads(int32_t n_threads) {
    const machine here = infer_machine_here();
    if (may_use_fewer_threads())
        n_threads = (int32_t)least((uint64_t)n_threads, (uint64_t)infer_machine_max_threads(&here));
    n_threads = infer_cpu_secure_threads(n_threads);
#pragma omp parallel num_threads(n_threads)
    cpu_relax();
    return n_threads;
}

int32_t infer_machine_list_nodes(processor_set *nodes, int32_t capacity, const machine *m) {
    small_file file;
    const processor_set ids = parse_list(read_text(&file, m, "sys/devices/system/node/online"));
    int32_t n_nodes = 0;
    for (int32_t id = 0; id < MAX_PROCESSORS; id++) {
        if (!has_processor(&ids, id))
            continue;
        processor_set listed = parse_list(read_text(&file, m, "sys/devices/system/node/node%d/cpulist", id));
        processor_set allowed = common_processors(&listed, &m->allowed);
        if (count_processors(&allowed) == 0)
            continue;
        if (n_nodes == capacity)
            return 0;
        nodes[n_nodes++] = allowed;
    }
    return n_nodes;
}

/* ---- Memory ---- */

static uint64_t room_under(uint64_t limit, uint64_t used) {
    return limit > used ? limit - used : 0;
}

static uint64_t group_memory_limit(const machine *m) {
    return least(lowest_limit(m, (group_limit){"", "memory.max"}),
                 lowest_limit(m, (group_limit){"memory", "memory.limit_in_bytes"}));
}

/* A line of /proc/meminfo; UINT64_MAX without it. */
static uint64_t system_bytes(const machine *m, const char *label) {
    small_file file;
    const char *line = strstr(read_text(&file, m, "proc/meminfo"), label);
    return line ? (uint64_t)parse_number(line + strlen(label)) * 1024 : UINT64_MAX;
}

uint64_t infer_machine_total_bytes(const machine *m) {
    return least(group_memory_limit(m), system_bytes(m, "MemTotal:"));
}

uint64_t infer_machine_free_bytes(const machine *m) {
    small_file file;
    char *next = file.text;
    read_text(&file, m, "proc/self/statm"); /* in pages: mapped, resident, from files */
    uint64_t used[3];
    for (int i = 0; i < 3; i++)
        used[i] = strtoull(next, &next, 10) * infer_cpu_page_bytes();

    const uint64_t n_bytes = least(room_under(group_memory_limit(m), used[1] - used[2]),
                                   room_under(infer_cpu_address_limit(), used[0]));
    return least(n_bytes, system_bytes(m, "MemAvailable:"));
}
