/* A model and its adapters across the ranks of a cluster: how they are loaded and freed there. */
#ifndef INFER_ENGINE_SPREAD_H
#define INFER_ENGINE_SPREAD_H

#include "cluster/letter.h"
#include "engine/adapter.h"

/* The rest of ORDER_LOAD_MODEL: the options that shape the graph. */
typedef struct model_order {
    int32_t context_length;
    float mlp_sparsity;
    infer_output output;
} model_order;

/* ORDER_LOAD_ADAPTER goes on with this, and then the file. */
typedef struct adapter_order {
    object_key key;
    size_t n_bytes;
} adapter_order;

/* Refuses the options that do not go with their cluster. */
infer_status infer_spread_check_options(const infer_model_options *options, infer_error *error);

/* What each rank does for ORDER_LOAD_MODEL. All get the same status. */
infer_status infer_spread_load_share(infer_model **out, const char *path, const infer_model_options *given,
                                     infer_error *error);

/* ---- The leader's orders ---- */

infer_status infer_spread_model(infer_model **out, const char *path, const infer_model_options *options,
                                infer_error *error);
void infer_spread_free_model(const infer_model *model);

/* For one that was loaded from these bytes. */
infer_status infer_spread_adapter(infer_adapter *adapter, const void *bytes, size_t n_bytes,
                                  infer_error *error);
void infer_spread_free_adapter(const infer_adapter *adapter);

static inline bool leads_cluster(const infer_model *model) {
    return model->cluster && is_leader(model->cluster);
}

#endif
