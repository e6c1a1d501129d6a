/* Brings an adapter's matrices to the devices that run their targets, in the strips of low_rank.h. */
#ifndef INFER_ENGINE_ADAPTER_WEIGHTS_H
#define INFER_ENGINE_ADAPTER_WEIGHTS_H

#include "engine/adapter.h"
#include "models/adapter_file.h"

/* Fills the adapter's parts, weights and weight_bytes. Release them even after a failure. */
infer_status infer_adapter_weights_load(infer_adapter *adapter, const adapter_file *file, arena *scratch,
                                        infer_error *error);
void infer_adapter_weights_release(infer_adapter *adapter);

#endif
