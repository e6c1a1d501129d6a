/* Clusters through infer.h, with a thread for each rank. */
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <time.h>

#include "cluster/sockets.h"
#include "cpu/machine.h"
#include "engine/host.h"

/* ---- A machine of the test's making ---- */

enum {
    STAGED_TIMEOUT_SECONDS = 1,
    LOCK_MS = 200
};

/* Zeroed, it is the real one. */
static struct {
    uint64_t free_bytes;
    bool has_slow_disk; /* then followers lock the file's pages, and the clock moves only while they do */
    atomic_int n_locks;
} staged;

static int use_the_real_machine(void **state) {
    (void)state;
    memset(&staged, 0, sizeof staged);
    return 0;
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
__typeof__(infer_machine_free_bytes) __real_infer_machine_free_bytes, __wrap_infer_machine_free_bytes;
double __real_omp_get_wtime(void), __wrap_omp_get_wtime(void);
int __wrap_mlock(const void *memory, size_t n_bytes);

uint64_t __wrap_infer_machine_free_bytes(const machine *m) {
    return staged.free_bytes ? staged.free_bytes : __real_infer_machine_free_bytes(m);
}

double __wrap_omp_get_wtime(void) {
    return staged.has_slow_disk ? staged.n_locks * LOCK_MS / 1000.0 : __real_omp_get_wtime();
}

int __wrap_mlock(const void *memory, size_t n_bytes) {
    (void)memory, (void)n_bytes;
    staged.n_locks++;
    return nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL); /* for the leader to see the clock */
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* ---- Jobs ---- */

typedef struct follower {
    pthread_t thread;
    wiring wires;
    const char *path; /* NULL: it joins, and leaves at once */
    const infer_allocator *allocator;
    infer_status status;
    infer_error error;
} follower;

/* Two ranks, of which the test's thread is the first. */
typedef struct job {
    test_path path;
    wiring wires;
    follower other;
    infer_cluster *cluster;
} job;

static infer_status join(infer_cluster **out, const wiring *wires, const infer_allocator *allocator,
                         infer_error *error) {
    const infer_cluster_options options = {sizeof options, allocator, wires,
                                           staged.has_slow_disk ? STAGED_TIMEOUT_SECONDS : INFINITY};
    return infer_cluster_join(out, &options, error);
}

static void *follow(void *user) {
    follower *f = user;
    infer_cluster *cluster;
    const uint32_t flags = staged.has_slow_disk ? INFER_MODEL_NO_REPACK | INFER_MODEL_MLOCK : 0;
    const infer_model_options options = {sizeof options, f->allocator, .flags = flags, .n_threads = 1};
    f->status = join(&cluster, &f->wires, f->allocator, &f->error);
    if (f->status == INFER_OK && f->path)
        f->status = infer_cluster_follow(cluster, f->path, &options, &f->error);
    infer_cluster_free(cluster);
    return NULL;
}

static void start_follower(job *j, const char *name, const infer_allocator *allocator) {
    int stream[2], first[2], second[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, stream), 0);
    assert_int_equal(socketpair(AF_UNIX, SOCK_DGRAM, 0, first), 0);
    assert_int_equal(socketpair(AF_UNIX, SOCK_DGRAM, 0, second), 0);
    *j = (job){tiny_model_path(name ? name : "llama"), {0, 2, {-1, stream[0]}, {first[0], second[1]}}};
    j->other = (follower){.wires = {1, 2, {stream[1], -1}, {first[1], second[0]}},
                          .path = name ? j->path.text : NULL,
                          .allocator = allocator};
    assert_int_equal(pthread_create(&j->other.thread, NULL, follow, &j->other), 0);
}

static void start_job(job *j, const char *name) {
    start_follower(j, name, NULL);
    infer_error error;
    assert_ok(join(&j->cluster, &j->wires, NULL, &error), error);
}

/* Returns the follower's status. */
static infer_status end_job(job *j) {
    infer_cluster_free(j->cluster);
    pthread_join(j->other.thread, NULL);
    return j->other.status;
}

static infer_status try_to_load(infer_model **out, const job *j, infer_model_options options,
                                infer_error *error) {
    options.size = sizeof options;
    options.n_threads = 1;
    options.cluster = j->cluster;
    return infer_model_load(out, j->path.text, &options, error);
}

static reply reply_of(const infer_model *model, int32_t topic) {
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    const reply r = run_request(engine, make_request(topic, 40, 8));
    infer_engine_free(engine);
    return r;
}

/* ---- Tests ---- */

static void test_arguments(void **state) {
    (void)state;
    infer_cluster *cluster;
    infer_error error;
    assert_int_equal(infer_cluster_join(NULL, NULL, NULL), INFER_ERROR_ARGUMENT);
    const infer_cluster_options faulty[] = {{sizeof *faulty, .timeout_seconds = -1},
                                            {sizeof *faulty, .timeout_seconds = NAN},
                                            {sizeof *faulty, &(infer_allocator){0}}};
    for (size_t i = 0; i < sizeof faulty / sizeof *faulty; i++)
        assert_int_equal(infer_cluster_join(&cluster, &faulty[i], NULL), INFER_ERROR_ARGUMENT);
    assert_int_equal(infer_cluster_join(&cluster, NULL, &error), INFER_ERROR_DEVICE);
    assert_string_equal(error.message, "cannot join the other ranks: there is no wiring");
    assert_null(cluster);
    assert_null(infer_cluster_get_info(NULL));
    infer_cluster_free(NULL);

    job j;
    start_job(&j, NULL);
    const infer_cluster_info *info = infer_cluster_get_info(j.cluster);
    assert_true(info->size == sizeof *info && info->rank == 0 && info->n_ranks == 2);
    assert_int_equal(infer_cluster_follow(j.cluster, j.path.text, NULL, NULL), INFER_ERROR_ARGUMENT);
    assert_ok(end_job(&j), j.other.error);
}

static int cancel(void *user, float fraction) {
    return fraction > *(const float *)user;
}

static void test_a_cluster_outlasts_its_models_and_their_failures(void **state) {
    (void)state;
    infer_model *alone = load_tiny_model("gemma3"), *model, *second;
    const reply expected = reply_of(alone, 0);
    job j;
    start_job(&j, "gemma3");
    infer_error error;
    for (int i = 0; i < 2; i++) {
        assert_int_equal(
            try_to_load(&model, &j,
                        (infer_model_options){.progress = cancel, .user = &(float){i ? 0.75f : 0}}, &error),
            INFER_ERROR_CANCELLED);
        assert_ok(try_to_load(&model, &j, (infer_model_options){0}, &error), error);
        assert_int_equal(try_to_load(&second, &j, (infer_model_options){0}, &error), INFER_ERROR_UNSUPPORTED);
        assert_contains(error.message, "one model at a time");
        const reply found = reply_of(model, 0);
        assert_same_reply(&found, &expected);
        infer_model_free(model);
    }
    assert_ok(end_job(&j), j.other.error);
    infer_model_free(alone);
}

static void test_the_leader_holds_half_of_the_weights(void **state) {
    (void)state;
    const char *const names[] = {"llama", "mixtral"};
    for (size_t i = 0; i < 2; i++) {
        job j;
        start_job(&j, names[i]);
        infer_model *alone = load_tiny_model(names[i]);
        infer_model *model = load_model(j.path.text, (infer_model_options){.cluster = j.cluster});
        const uint64_t whole = infer_model_get_device(alone, 0)->weight_bytes;
        assert_in_range(infer_model_get_device(model, 0)->weight_bytes, whole * 49 / 100, whole * 51 / 100);
        infer_model_free(model);
        infer_model_free(alone);
        assert_ok(end_job(&j), j.other.error);
    }
}

/* Of this process's mappings of a file, as /proc counts them. */
static uint64_t resident_bytes(const char *name) {
    FILE *mappings = fopen("/proc/self/smaps", "r");
    assert_non_null(mappings);
    uint64_t total = 0;
    bool is_of_file = false;
    for (char line[2048]; fgets(line, sizeof line, mappings);) {
        is_of_file = strchr(line, '-') ? strstr(line, name) != NULL : is_of_file;
        total += is_of_file && strncmp(line, "Rss:", 4) == 0 ? strtoull(line + 4, NULL, 10) * 1024 : 0;
    }
    fclose(mappings);
    return total;
}

static void test_no_rank_keeps_the_file_beside_its_share(void **state) {
    (void)state;
    job j;
    start_job(&j, "mixtral");
    infer_model *model = load_model(j.path.text, (infer_model_options){.cluster = j.cluster});
    assert_in_range(resident_bytes("/mixtral.gguf"), 0, infer_model_get_info(model)->weight_bytes / 20);
    infer_model_free(model);
    assert_ok(end_job(&j), j.other.error);
}

static void count_retreats_to_the_file(void *user, infer_log_level level, const char *message) {
    *(int *)user += level == INFER_LOG_WARNING && strstr(message, "running from the file");
}

static void test_ranks_on_one_host_share_its_free_memory(void **state) {
    (void)state;
    staged.free_bytes = 200 << 20; /* enough for one process to work in */
    int n_retreats = 0;
    infer_model_options options = {.log = count_retreats_to_the_file, .user = &n_retreats};
    infer_model_free(load_model(tiny_model_path("llama").text, options));
    assert_int_equal(n_retreats, 0);
    job j;
    start_job(&j, "llama");
    options.cluster = j.cluster;
    infer_model_free(load_model(j.path.text, options));
    assert_ok(end_job(&j), j.other.error);
    assert_int_equal(n_retreats, 1);
}

static void test_locking_may_take_longer_than_the_timeout(void **state) {
    (void)state;
    staged.has_slow_disk = true;
    job j;
    start_job(&j, "llama");
    infer_model *model;
    infer_error error;
    const infer_status status = try_to_load(&model, &j, (infer_model_options){0}, &error);
    infer_model_free(model);
    assert_ok(end_job(&j), j.other.error);
    assert_ok(status, error);
    assert_true(staged.n_locks * LOCK_MS > 2000 * STAGED_TIMEOUT_SECONDS);
}

static void test_a_rank_leaves_without_following(void **state) {
    (void)state;
    job j;
    start_job(&j, NULL);
    infer_model *model;
    infer_error error;
    for (int i = 0; i < 2; i++) {
        assert_int_equal(try_to_load(&model, &j, (infer_model_options){0}, &error), INFER_ERROR_DEVICE);
        assert_string_equal(error.message, "rank 1 has left without following");
    }
    end_job(&j);
}

static void test_loading_a_cache_tells_a_lost_rank_from_a_full_one(void **state) {
    (void)state;
    job j;
    start_job(&j, "llama");
    infer_model *model;
    infer_error error;
    assert_ok(try_to_load(&model, &j, (infer_model_options){0}, &error), error);
    infer_engine *saver = create_engine(model, (infer_engine_options){0});
    infer_engine *loader = create_engine(model, (infer_engine_options){0});
    run_request(saver, make_request(0, 40, 1));
    str_buffer saved = {0};
    assert_ok(infer_engine_save_cache(saver, append_bytes, &saved, 0, &error), error);

    shutdown(j.wires.streams[1], SHUT_RDWR);
    assert_int_equal(infer_engine_load_cache(loader, take_bytes, &(str){saved.data, saved.length}, 0, &error),
                     INFER_ERROR_DEVICE);
    assert_int_equal(error.status, INFER_ERROR_DEVICE);
    infer_str_release(&saved);
    infer_engine_free(loader);
    infer_engine_free(saver);
    infer_model_free(model);
    assert_int_equal(end_job(&j), INFER_ERROR_DEVICE);
}

typedef struct engine_thread {
    pthread_t thread;
    const infer_model *model;
    int32_t topic;
    reply found;
} engine_thread;

static void *run_engine(void *user) {
    engine_thread *t = user;
    t->found = reply_of(t->model, t->topic);
    return NULL;
}

static void test_engines_on_several_threads(void **state) {
    (void)state;
    job j;
    start_job(&j, "qwen35");
    infer_model *alone = load_tiny_model("qwen35");
    infer_model *model = load_model(j.path.text, (infer_model_options){.cluster = j.cluster});
    engine_thread threads[3];
    for (int32_t i = 0; i < 3; i++) {
        threads[i] = (engine_thread){.model = model, .topic = i};
        assert_int_equal(pthread_create(&threads[i].thread, NULL, run_engine, &threads[i]), 0);
    }
    for (int32_t i = 0; i < 3; i++)
        pthread_join(threads[i].thread, NULL);
    for (int32_t i = 0; i < 3; i++) {
        const reply expected = reply_of(alone, i);
        assert_same_reply(&threads[i].found, &expected);
    }
    infer_model_free(model);
    infer_model_free(alone);
    assert_ok(end_job(&j), j.other.error);
}

/* With an adapter, quantized keys and an eviction, so that every kind of order is given. */
static infer_status lead(reply *out, const job *j, const infer_allocator *allocator, infer_error *error) {
    infer_model *model = NULL;
    infer_adapter *adapter = NULL;
    infer_engine *engine = NULL;
    const infer_engine_options options = {sizeof options, .max_step_tokens = 128,
                                          .key_type = INFER_CACHE_Q8_0, .eviction_policy = "compactor",
                                          .budget_tokens = 64};
    infer_status status = try_to_load(&model, j, (infer_model_options){.allocator = allocator}, error);
    if (status == INFER_OK)
        status = infer_adapter_load(&adapter, model, tiny_model_path("adapters/qwen3").text, 0, error);
    if (status == INFER_OK)
        status = infer_engine_create(&engine, model, &options, error);
    infer_request request = make_request(0, 65, 2);
    request.user = out;
    request.adapters = &(infer_scaled_adapter){adapter, 1};
    request.n_adapters = 1;
    if (status == INFER_OK)
        status = infer_engine_submit(NULL, engine, &request, error);
    while (status == INFER_OK && infer_engine_get_stats(engine)->n_requests > 0) {
        status = infer_engine_step(engine, error);
        read_events(engine);
    }
    infer_engine_free(engine);
    infer_adapter_free(adapter);
    infer_model_free(model);
    if (status == INFER_OK && out->finish_reason == INFER_FINISH_ERROR)
        *error = out->error, status = out->error.status;
    return status;
}

/* A follower that lacks memory in the middle of a step cannot go on, so the cluster may be lost. */
static void sweep_rank(int rank) {
    job alone = {tiny_model_path("qwen3")};
    reply expected = {0};
    infer_error error;
    assert_ok(lead(&expected, &alone, NULL, &error), error);
    for (size_t fail_at = 1;; fail_at++) {
        counting_allocator counter;
        counting_allocator_init(&counter);
        counter.fail_at = fail_at;
        const infer_allocator *leaders = rank == 0 ? &counter.hook : NULL;
        job j;
        reply found = {0};
        start_follower(&j, "qwen3", rank == 1 ? &counter.hook : NULL);
        infer_status status = join(&j.cluster, &j.wires, leaders, &error);
        if (status == INFER_OK)
            status = lead(&found, &j, leaders, &error);
        end_job(&j);
        assert_int_equal(counter.n_live, 0);
        if (status == INFER_OK)
            assert_same_reply(&found, &expected);
        else if (counter.n_calls < fail_at ||
                 (status != INFER_ERROR_MEMORY && !strstr(error.message, "out of memory")))
            fail_msg("failing allocation %zu: %s", fail_at, error.message);
        if (counter.n_calls < fail_at)
            return;
    }
}

static void test_the_leader_runs_out_of_memory(void **state) {
    (void)state;
    sweep_rank(0);
}

static void test_a_follower_runs_out_of_memory(void **state) {
    (void)state;
    sweep_rank(1);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_arguments),
        cmocka_unit_test(test_a_cluster_outlasts_its_models_and_their_failures),
        cmocka_unit_test(test_the_leader_holds_half_of_the_weights),
        cmocka_unit_test(test_no_rank_keeps_the_file_beside_its_share),
        cmocka_unit_test_teardown(test_ranks_on_one_host_share_its_free_memory, use_the_real_machine),
        cmocka_unit_test_teardown(test_locking_may_take_longer_than_the_timeout, use_the_real_machine),
        cmocka_unit_test(test_a_rank_leaves_without_following),
        cmocka_unit_test(test_loading_a_cache_tells_a_lost_rank_from_a_full_one),
        cmocka_unit_test(test_engines_on_several_threads),
    };
    const struct CMUnitTest sweeps[] = {
        cmocka_unit_test(test_the_leader_runs_out_of_memory),
        cmocka_unit_test(test_a_follower_runs_out_of_memory),
    };
    return argc > 1 && strcmp(argv[1], "--sweep") == 0 ? cmocka_run_group_tests(sweeps, NULL, NULL)
                                                       : cmocka_run_group_tests(tests, NULL, NULL);
}
