/* The life of a cluster. */
#include "base/float_mode.h"
#include "cluster/letter.h"
#include "cluster/task.h"
#include "engine/follower.h"
#include "engine/options.h"

infer_status infer_cluster_join(infer_cluster **out, const infer_cluster_options *given, infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    infer_cluster_options options;
    TRY(infer_options_read(&options, sizeof options, given, "infer_cluster_options", error));
    if (!(options.timeout_seconds >= 0))
        return FAIL(error, INFER_ERROR_ARGUMENT, "timeout_seconds must be 0 or more, not %g",
                    options.timeout_seconds);
    if (options.allocator && (!options.allocator->allocate || !options.allocator->release))
        return FAIL(error, INFER_ERROR_ARGUMENT, "the allocator lacks a function");
    return infer_cluster_open(out, &options, error);
}

const infer_cluster_info *infer_cluster_get_info(const infer_cluster *cluster) {
    return cluster ? &cluster->info : NULL;
}

/* Finalizing MPI waits for all ranks without a timeout, so a last roll call shows that they are there. */
static void part(infer_cluster *c) {
    if (c->has_parted)
        return;
    c->has_parted = true;
    infer_task_begin(c);
    infer_task_end(c, INFER_OK, &(infer_error){0});
}

infer_status infer_cluster_follow(infer_cluster *cluster, const char *path, const infer_model_options *given,
                                  infer_error *error) {
    REQUIRE_ARGUMENT(error, cluster);
    REQUIRE_ARGUMENT(error, path);
    infer_model_options options;
    TRY(infer_options_read(&options, sizeof options, given, "infer_model_options", error));
    if (is_leader(cluster))
        return FAIL(error, INFER_ERROR_ARGUMENT, "rank 0 leads, and cannot follow");
    if (options.cluster || options.flags & INFER_MODEL_VOCABULARY_ONLY)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "a follower's options can name neither a cluster nor INFER_MODEL_VOCABULARY_ONLY");
    options.cluster = cluster;
    const fenv_t host_mode = enter_default_mode();
    if (!cluster->has_parted)
        infer_follow(path, &options);
    part(cluster);
    fesetenv(&host_mode);
    return infer_cluster_status(cluster, error);
}

void infer_cluster_free(infer_cluster *c) {
    if (!c)
        return;
    if (is_leader(c))
        infer_letter_order_all(c, ORDER_DISMISS, NULL, 0);
    else if (!c->has_parted && infer_letter_await_order(c) != ORDER_DISMISS)
        infer_cluster_fail(c, "rank %d has left without following", c->info.rank);
    part(c);
    infer_cluster_close(c);
}
