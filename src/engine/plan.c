#include "engine/plan.h"

#include "cpu/cpu.h"
#include "engine/engine.h"
#include "engine/model.h"
#include "engine/options.h"
#include "graph/compiled.h"
#include "graph/executor.h"

static infer_status measure(model_plan *out, const model_graph *built, const backend *device,
                            const infer_model_options *options, infer_error *error) {
    const graph *g = built->graph;
    const bool packs_matrices = !(options->flags & INFER_MODEL_NO_REPACK);
    *out =
        (model_plan){device->name, built->context_length < MAX_CONTEXT ? built->context_length : MAX_CONTEXT};
    out->packed_bytes = infer_weights_packed_bytes(g, device, packs_matrices);
    for (size_t i = 0; i < g->n_weights; i++)
        if (infer_weight_packed_bytes(g->weights[i], device, packs_matrices) == 0)
            out->mapped_bytes += infer_weight_file_bytes(g->weights[i]);

    kv_store store = {{options->allocator, device}, g->caches, g->n_layers};
    out->cache_bytes = infer_kv_bytes_at(&store, out->context_length);
    out->cache_bytes_per_token =
        (infer_kv_bytes_at(&store, MAX_CONTEXT) - infer_kv_bytes_at(&store, MAX_CONTEXT - PAGE_SLOTS)) /
        PAGE_SLOTS;

    infer_model_info info = {.n_vocab = built->n_vocab, .context_length = out->context_length};
    info.n_threads = options->n_threads ? options->n_threads : infer_cpu_default_threads();
    engine_limits limits;
    TRY(infer_engine_limits(&limits, &info, NULL, error));
    return infer_executor_measure(&out->step_bytes, g, device, &limits.run, options->allocator, error);
}

infer_status infer_plan_model(model_plan *out, const gguf_file *file, const infer_model_options *given,
                              infer_error *error) {
    infer_model_options options;
    TRY(infer_options_read(&options, sizeof options, given, "infer_model_options", error));
    backend *device;
    TRY(infer_device_open(&device, &options, options.allocator, error));
    model_graph built;
    infer_status status = infer_models_build(&built, file, options.context_length, options.allocator, error);
    if (status == INFER_OK) {
        status = measure(out, &built, device, &options, error);
        infer_graph_free(built.graph);
    }
    device->close(device);
    return status;
}

const char *infer_plan_kernel(const type_info *type, const char *isa, int32_t activation_bits) {
    const cpu_layer *layer = cpu_best_layer(isa);
    if (!type->is_supported || !layer)
        return NULL;
    return infer_cpu_kernel_name(layer, type, activation_bits ? activation_bits : 8);
}
