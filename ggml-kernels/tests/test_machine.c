/* Threads, memory and NUMA nodes, as found in made-up /sys and /proc folders. */
#include <ftw.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "cpu/cpu.h"
#include "cpu/numa.h"
#include "rig.h"

/* ---- Made-up machines ---- */

typedef struct mock {
    machine machine;
    char root[512];
} mock;

static int make_mock(void **state) {
    static mock m;
    m = (mock){{m.root}};
    snprintf(m.root, sizeof m.root, "%s/infer-machine-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    *state = &m.machine;
    return mkdtemp(m.root) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static int remove_mock(void **state) {
    return nftw(((machine *)*state)->root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void put(const machine *m, const char *name, const char *text) {
    char path[1024];
    snprintf(path, sizeof path, "%s/%s", m->root, name);
    for (char *slash = path + strlen(m->root); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fprintf(file, "%s\n", text);
    fclose(file);
}

static void allow(machine *m, int32_t first, int32_t end) {
    m->allowed = (processor_set){{0}};
    for (int32_t i = first; i < end; i++)
        add_processor(&m->allowed, i);
}

static void put_processor(const machine *m, int id, const char *siblings, const char *capacity) {
    char name[128];
    snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", id);
    put(m, name, siblings);
    snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/cpu_capacity", id);
    if (capacity)
        put(m, name, capacity);
}

#define assert_threads(m, n_default, n_most)                                                                 \
    (assert_int_equal(infer_machine_default_threads(m), n_default),                                          \
     assert_int_equal(infer_machine_max_threads(m), n_most))

/* ---- Threads ---- */

static void without_files_each_processor_is_a_core(void **state) {
    machine *m = *state;
    allow(m, 60, 130);
    assert_threads(m, 70, 70);
}

static void siblings_count_once_within_the_affinity(void **state) {
    machine *m = *state;
    const char *siblings[] = {"0,4", "1,5", "2-3", "2-3", "0,4", "1,5"};
    for (int i = 0; i < 6; i++)
        put_processor(m, i, siblings[i], NULL);
    allow(m, 0, 6);
    assert_threads(m, 3, 6);
    allow(m, 2, 4);
    assert_threads(m, 1, 2);
    allow(m, 3, 6);
    assert_threads(m, 3, 3);
}

static void only_cores_of_under_half_the_speed_are_left_out(void **state) {
    machine *m = *state;
    const char *siblings[] = {"0-1", "0-1", "2", "3", "4", "5"};
    const char *capacities[] = {"1024", "1024", "640", "640", "300", "300"};
    for (int i = 0; i < 6; i++)
        put_processor(m, i, siblings[i], capacities[i]);
    allow(m, 0, 6);
    assert_threads(m, 3, 6);
    allow(m, 4, 6);
    assert_threads(m, 2, 2);
}

static void the_lowest_quota_of_nested_version_2_groups_holds(void **state) {
    machine *m = *state;
    allow(m, 0, 16);
    put(m, "proc/self/cgroup", "0::/a/b/c");
    put(m, "sys/fs/cgroup/a/b/c/cpu.max", "max 100000");
    put(m, "sys/fs/cgroup/other/cpu.max", "100000 100000");
    assert_threads(m, 16, 16);
    put(m, "sys/fs/cgroup/a/b/cpu.max", "400000 50000");
    assert_threads(m, 8, 8);
    put(m, "sys/fs/cgroup/a/cpu.max", "250000 100000");
    assert_threads(m, 3, 3);
    put(m, "sys/fs/cgroup/cpu.max", "1000 100000");
    assert_threads(m, 1, 1);
}

static void the_lowest_quota_of_nested_version_1_groups_holds(void **state) {
    machine *m = *state;
    allow(m, 0, 16);
    char groups[4000];
    snprintf(groups, sizeof groups, "9:pids:/%02000d\n4:cpuacct,cpu:/a/b\n3:cpuset:/other\n0::/other", 0);
    put(m, "proc/self/cgroup", groups);
    put(m, "sys/fs/cgroup/cpu/a/b/cpu.cfs_quota_us", "-1");
    put(m, "sys/fs/cgroup/cpu/a/b/cpu.cfs_period_us", "100000");
    put(m, "sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "100000");
    put(m, "sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000");
    assert_threads(m, 16, 16);
    put(m, "sys/fs/cgroup/cpu/a/cpu.cfs_quota_us", "200000");
    put(m, "sys/fs/cgroup/cpu/a/cpu.cfs_period_us", "50000");
    assert_threads(m, 4, 4);
}

static void a_container_may_see_its_group_as_the_root(void **state) {
    machine *m = *state;
    allow(m, 0, 16);
    put(m, "proc/self/cgroup", "4:cpu,cpuacct:/docker/0123");
    put(m, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "150000");
    put(m, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
    assert_threads(m, 2, 2);
}

static void no_more_threads_start_than_can_run_unless_the_user_insists(void **state) {
    (void)state;
    const machine here = infer_machine_here();
    const int32_t n_most = infer_machine_max_threads(&here);
    unsetenv("OMP_DYNAMIC");
    assert_int_equal(infer_cpu_start_threads(n_most + 3), n_most);
    assert_int_equal(infer_cpu_start_threads(1), 1);
    setenv("OMP_DYNAMIC", "false", 1);
    assert_int_equal(infer_cpu_start_threads(n_most + 3), n_most + 3);
}

/* ---- Memory ---- */

static void free_memory_is_the_least_that_any_limit_leaves(void **state) {
    const machine *m = *state;
    const uint64_t used = 200 * infer_cpu_page_bytes();
    put(m, "proc/self/statm", "5000 300 100 1 0 1 0");
    put(m, "proc/self/cgroup", "5:memory:/a/b\n0::/c");
    put(m, "proc/meminfo", "MemTotal: 900000 kB\nMemFree: 1 kB\nMemAvailable:   500000 kB");
    put(m, "sys/fs/cgroup/memory/a/b/memory.limit_in_bytes", "9223372036854771712");
    assert_int_equal(infer_machine_free_bytes(m), 512000000);
    assert_int_equal(infer_machine_total_bytes(m), 921600000);
    put(m, "sys/fs/cgroup/memory/a/memory.limit_in_bytes", "400000000");
    assert_int_equal(infer_machine_free_bytes(m), 400000000 - used);
    put(m, "sys/fs/cgroup/c/memory.max", "300000000");
    assert_int_equal(infer_machine_free_bytes(m), 300000000 - used);
    assert_int_equal(infer_machine_total_bytes(m), 300000000);
}

/* ---- Nodes ---- */

static void only_nodes_with_allowed_processors_count(void **state) {
    machine *m = *state;
    numa_nodes nodes;
    put(m, "sys/devices/system/node/online", "0-1,4");
    put(m, "sys/devices/system/node/node0/cpulist", "0-3,8-11");
    put(m, "sys/devices/system/node/node1/cpulist", ""); /* memory alone */
    put(m, "sys/devices/system/node/node4/cpulist", "4-7,12-15");
    unsetenv("OMP_PROC_BIND");
    allow(m, 2, 14);
    infer_numa_find_nodes(&nodes, m);
    assert_int_equal(nodes.n_nodes, 2);
    assert_int_equal(nodes.processors[0].words[0], 0x0F0C);
    assert_int_equal(nodes.processors[1].words[0], 0x30F0);
    assert_int_equal(nodes.binds_threads, omp_get_proc_bind() == omp_proc_bind_false);

    setenv("OMP_PROC_BIND", "false", 1);
    infer_numa_find_nodes(&nodes, m);
    assert_false(nodes.binds_threads);
    unsetenv("OMP_PROC_BIND");

    allow(m, 4, 8);
    infer_numa_find_nodes(&nodes, m);
    assert_int_equal(nodes.n_nodes, 1);
    assert_false(nodes.binds_threads);
}

static void record_affinity(void *sets, int32_t thread, int32_t n_threads) {
    (void)n_threads;
    infer_cpu_get_affinity((processor_set *)sets + thread);
}

/* Two real processors stand for two nodes. The first node also has two that its threads are not allowed. */
static void threads_stay_on_their_nodes_only_while_they_work(void **state) {
    (void)state;
    processor_set before[4], during[4], after[4], real[2] = {{{0}}};
    const numa_nodes none = {0};
    infer_numa_run(&none, 4, record_affinity, before);
    if (count_processors(before) < 2 || has_processor(before, MAX_PROCESSORS - 2))
        skip();
    for (int32_t i = 0, n_found = 0; n_found < 2; i++)
        if (has_processor(before, i))
            add_processor(&real[n_found++], i);
    numa_nodes nodes = {2, true, {real[0], real[1]}};
    add_processor(&nodes.processors[0], MAX_PROCESSORS - 2);
    add_processor(&nodes.processors[0], MAX_PROCESSORS - 1);

    infer_numa_run(&nodes, 4, record_affinity, during);
    infer_numa_run(&none, 4, record_affinity, after);
    for (int thread = 0; thread < 4; thread++)
        assert_memory_equal(&during[thread], &real[thread == 3], sizeof *real);
    assert_memory_equal(after, before, sizeof before);

    infer_numa_run(&nodes, 1, record_affinity, during);
    assert_memory_equal(during, before, sizeof *before);

    /* A caller that has bound itself elsewhere stays there. */
    infer_cpu_set_affinity(&real[1]);
    infer_numa_run(&nodes, 4, record_affinity, during);
    infer_cpu_set_affinity(before);
    assert_memory_equal(during, &real[1], sizeof *real);
}

#define MACHINE_TEST(function) cmocka_unit_test_setup_teardown(function, make_mock, remove_mock)

int main(void) {
    const struct CMUnitTest tests[] = {
        MACHINE_TEST(without_files_each_processor_is_a_core),
        MACHINE_TEST(siblings_count_once_within_the_affinity),
        MACHINE_TEST(only_cores_of_under_half_the_speed_are_left_out),
        MACHINE_TEST(the_lowest_quota_of_nested_version_2_groups_holds),
        MACHINE_TEST(the_lowest_quota_of_nested_version_1_groups_holds),
        MACHINE_TEST(a_container_may_see_its_group_as_the_root),
        cmocka_unit_test(no_more_threads_start_than_can_run_unless_the_user_insists),
        MACHINE_TEST(free_memory_is_the_least_that_any_limit_leaves),
        MACHINE_TEST(only_nodes_with_allowed_processors_count),
        cmocka_unit_test(threads_stay_on_their_nodes_only_while_they_work),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
