#include "engine/spread.h"

#include "cluster/task.h"

infer_status infer_spread_check_options(const infer_model_options *options, infer_error *error) {
    if (options->flags & INFER_MODEL_NO_MMAP)
        return FAIL(
            error, INFER_ERROR_UNSUPPORTED,
            "with MPI, the file must be mapped: reading it (--no-mmap) would give each rank the whole");
    if (options->n_gpu_layers > 0 || infer_devices_names_gpu(options->devices))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "with MPI, a model runs on CPUs alone; drop -ngl and --device");
    return INFER_OK;
}

infer_status infer_spread_load_share(infer_model **out, const char *path, const infer_model_options *given,
                                     infer_error *error) {
    infer_cluster *c = given->cluster;
    infer_model *model = NULL;
    infer_model_options options;
    infer_error outcome;
    infer_task_begin(c);
    infer_status status = infer_model_read_options(&options, given, &outcome);
    options.devices = "none";
    if (status == INFER_OK)
        status = infer_model_create(&model, path, &options, &outcome);
    status = infer_task_end(c, status, &outcome);
    if (status != INFER_OK) {
        infer_model_free(model);
        return FAIL(error, status, "%s", outcome.message);
    }
    model->cluster = c; /* NOLINT(clang-analyzer-core.NullDereference): a rank's own failure fails the task */
    c->has_model = true;
    c->traffic = (cluster_traffic){0};
    *out = model;
    return INFER_OK;
}

static infer_status order_model(infer_model **out, const char *path, const infer_model_options *options,
                                infer_error *error) {
    if (options->cluster->has_model)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "a cluster holds one model at a time");
    const model_order shape = {options->context_length, options->mlp_sparsity, options->output};
    infer_letter_order_all(options->cluster, ORDER_LOAD_MODEL, &shape, sizeof shape);
    return infer_spread_load_share(out, path, options, error);
}

infer_status infer_spread_model(infer_model **out, const char *path, const infer_model_options *options,
                                infer_error *error) {
    infer_cluster *c = options->cluster;
    if (!is_leader(c))
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "only rank 0 loads a model; rank %d must call infer_cluster_follow", c->info.rank);
    cluster_lock(c);
    const infer_status status = order_model(out, path, options, error);
    infer_cluster_unlock(c, NULL);
    return status;
}

void infer_spread_free_model(const infer_model *model) {
    infer_cluster *c = model->cluster;
    cluster_lock(c);
    const cluster_traffic traffic = c->traffic;
    c->has_model = false;
    if (is_leader(c))
        infer_letter_order_all(c, ORDER_FREE_MODEL, NULL, 0);
    infer_cluster_unlock(c, NULL);
    infer_devices_log(&model->placement.devices, INFER_LOG_INFO,
                      "since loading, rank %d has sent %llu bytes and received %llu, in %llu rounds",
                      c->info.rank, (unsigned long long)traffic.n_sent_bytes,
                      (unsigned long long)traffic.n_received_bytes, (unsigned long long)traffic.n_waits);
}

infer_status infer_spread_adapter(infer_adapter *adapter, const void *bytes, size_t n_bytes,
                                  infer_error *error) {
    infer_cluster *c = adapter->model->cluster;
    const adapter_order header = {(object_key)adapter->parts, n_bytes};
    cluster_lock(c);
    for (int32_t rank = LEADER + 1; rank < c->info.n_ranks; rank++) {
        infer_letter_order(c, rank, ORDER_LOAD_ADAPTER);
        LETTER_PUT(c, header);
        infer_letter_put(c, bytes, n_bytes);
        infer_letter_send(c);
    }
    infer_error verdict;
    infer_task_begin(c);
    own_report(c)->file_hash = adapter->hash;
    adapter->is_spread = infer_task_end(c, INFER_OK, &verdict) == INFER_OK;
    infer_cluster_unlock(c, NULL);
    return adapter->is_spread ? INFER_OK : FAIL(error, verdict.status, "%s", verdict.message);
}

void infer_spread_free_adapter(const infer_adapter *adapter) {
    infer_cluster *c = adapter->model->cluster;
    cluster_lock(c);
    infer_letter_order_all(c, ORDER_FREE_ADAPTER, &(object_key){(object_key)adapter->parts},
                           sizeof(object_key));
    infer_cluster_unlock(c, NULL);
}
