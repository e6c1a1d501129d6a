#include "engine/plan.h"

#include "cost.h"
#include "cpu/cpu.h"
#include "engine/model.h"
#include "engine/runner.h"
#include "graph/executor.h"

static void measure_caches(memory_plan *out, const model_plan *plan, const compute_device *device) {
    const split_graph *split = &plan->placement.split;
    for (int32_t layer = 0; layer < split->graph->n_layers; layer++) {
        if (split->cache_devices[layer] != device)
            continue;
        const kv_store one = {
            .caches = &plan->setup.caches[layer], &device, 1, .max_slots = plan->setup.losses.eviction.cap};
        out->cache_bytes += infer_kv_bytes_at(&one, plan->info.context_length);
        out->cache_bytes_per_token +=
            infer_kv_bytes_at(&one, MAX_CONTEXT) - infer_kv_bytes_at(&one, MAX_CONTEXT - PAGE_SLOTS);
    }
    out->cache_bytes_per_token /= PAGE_SLOTS;
}

static double find_four_bit_share(const graph *g, bool has_output_matrix, int32_t activation_bits) {
    double all = 0, narrow = 0;
    const op *end = g->ops + g->n_ops - has_output_matrix; /* which belongs to no layer */
    while (has_output_matrix && end > g->ops && end->kind != OP_LINEAR)
        end--;
    for (const op *node = g->ops; node < end; node++) {
        const op_weight *matrices[MAX_OP_VALUES];
        for (int32_t i = 0, n = infer_op_matrices(matrices, node); i < n; i++) {
            const tensor_rows *m = &matrices[i]->rows;
            const double n_rows = (double)m->n_rows * count_matrices_met(node);
            all += n_rows * m->n_cols;
            if (product_bits(m->type, activation_bits, 8) == 4)
                narrow +=
                    n_rows * (m->n_cols - (m->type->type == TYPE_W4A4 ? w4a4_wide_columns(m->n_cols) : 0));
        }
    }
    return all > 0 ? narrow / all : 0;
}

static infer_status measure(model_plan *plan, const infer_model_options *options, infer_error *error) {
    const split_graph *split = &plan->placement.split;
    engine_limits limits;
    uint64_t step_bytes[MAX_DEVICES];
    TRY(infer_engine_limits(&limits, &plan->info, options->engine_options, error));
    plan->setup.memory.allocator = options->allocator;
    TRY(infer_caches_set_up(&plan->setup, plan->graph, plan->info.context_length, &limits.options, error));
    TRY(infer_executor_measure(step_bytes, split, plan->setup.caches, &limits.run, error));
    plan->run = limits.run;
    plan->four_bit_share = find_four_bit_share(plan->graph, plan->info.output != INFER_OUTPUT_EMBEDDINGS,
                                               plan->run.activation_bits);

    const bool packs_matrices = !(options->flags & INFER_MODEL_NO_REPACK);
    for (int32_t part = 0; part < split->n_parts; part++) {
        memory_plan *m = &plan->memory[part];
        *m = (memory_plan){infer_weights_packed_bytes(split, part, packs_matrices),
                           infer_weights_mapped_bytes(split, part, packs_matrices), step_bytes[part]};
        measure_caches(m, plan, split->parts[part].device);
        plan->total.packed_bytes += m->packed_bytes;
        plan->total.mapped_bytes += m->mapped_bytes;
        plan->total.step_bytes += m->step_bytes;
        plan->total.cache_bytes += m->cache_bytes;
        plan->total.cache_bytes_per_token += m->cache_bytes_per_token;
    }
    return INFER_OK;
}

infer_status infer_plan_model(model_plan *out, const gguf_file *file, const infer_model_options *given,
                              infer_error *error) {
    infer_model_options options;
    TRY(infer_model_read_options(&options, given, error));
    TRY(infer_devices_open_cpu(&out->placement.devices, &options, options.allocator, error));
    out->info.kernel_layer = out->placement.devices.all[0].backend->name;
    out->info.n_threads = options.n_threads;
    TRY(infer_model_build_graph(&out->graph, &out->info, file, &options, options.allocator, error));
    TRY(infer_place(&out->placement, &out->info, out->graph, &options, false, error));
    return measure(out, &options, error);
}

void infer_plan_release(model_plan *plan) {
    infer_placement_release(&plan->placement);
    infer_arena_release(&plan->setup.memory);
    infer_graph_free(plan->graph);
}

const char *infer_plan_kernel(const type_info *type, const char *isa, int32_t activation_bits) {
    const cpu_layer *layer = cpu_best_layer(isa);
    if (!type->is_supported || !layer)
        return NULL;
    return infer_cpu_kernel_name(layer, type, activation_bits);
}

const char *infer_plan_gpu_kernel(const model_plan *plan, const type_info *type) {
    const split_graph *split = &plan->placement.split;
    for (const graph_part *part = split->parts + 1; part < split->parts + split->n_parts; part++) {
        const backend *gpu = part->device->backend;
        for (const op_weight *w = part->weights; w < part->weights + plan->graph->n_weights; w++)
            if (w->rows.type == type && w->use == WEIGHT_MATRIX)
                return gpu->product_kernel(gpu, w, &plan->run).name;
    }
    return NULL;
}
