#include "engine/placement.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/str.h"
#include "cluster/remote.h"
#include "engine/caches.h"
#include "engine/fit.h"
#include "engine/runner.h"
#include "engine/weights.h"
#include "graph/executor.h"
#include "graph/shard.h"

enum {
    /* A context that the host did not choose gives way to layers, down to this. */
    MIN_DEFAULT_CONTEXT = 8192
};

typedef struct planner {
    placement *out;
    const graph *graph;
    const infer_model_options *options;
    run_options run;
    const cache_setup *setup;
    size_t first_output_op;
    stage_size *stages;
    uint8_t *stage_devices, *op_devices;
    fit_problem problem;
    uint64_t free_bytes, overhead_bytes; /* of all the GPUs */
} planner;

/* ---- Stages ---- */

/* The output is the last product, with what follows it. Embeddings have no such product, and only their last
 * op is left for it. */
static size_t find_output(const graph *g, const infer_model_info *info) {
    if (info->output == INFER_OUTPUT_EMBEDDINGS && g->ops[g->n_ops - 1].on_selected_rows)
        return g->n_ops - 1;
    for (size_t i = g->n_ops; i-- > 0 && g->ops[i].on_selected_rows;)
        if (g->ops[i].kind == OP_LINEAR)
            return i;
    return g->n_ops;
}

static int32_t stage_of(const planner *p, size_t index) {
    const op *node = &p->graph->ops[index];
    return node->kind == OP_EMBED        ? 0
           : index >= p->first_output_op ? p->problem.n_stages - 1
                                         : 1 + node->layer;
}

/* A second table for the tokens feeds all layers, and is so large that a GPU's memory is better spent on the
 * cache. Only a row of it crosses for each token. */
static bool is_second_token_table(const graph *g, const op *node) {
    if (node->kind != OP_EMBED || node->embed.index != BY_TOKEN)
        return false;
    for (const op *earlier = g->ops; earlier < node; earlier++)
        if (earlier->kind == OP_EMBED && earlier->embed.index == BY_TOKEN)
            return true;
    return false;
}

static bool stays_on_cpu(const planner *p, const op *node) {
    return (node->kind == OP_EXPERTS && node->layer < p->options->n_cpu_expert_layers) ||
           is_second_token_table(p->graph, node);
}

/* Attention goes where its cache is, even if that is another layer's. */
static uint8_t device_of(const planner *p, size_t index) {
    const op *node = &p->graph->ops[index];
    if (stays_on_cpu(p, node))
        return 0;
    return p->stage_devices[borrows_cache(node) ? 1 + cache_layer(node) : stage_of(p, index)];
}

static infer_status split_by_stages(split_graph *out, const planner *p, infer_error *error) {
    const graph *g = p->graph;
    for (size_t i = 0; i < g->n_ops; i++)
        p->op_devices[i] = device_of(p, i);
    return infer_graph_split(out, g, p->out->devices.all, p->out->devices.count, p->op_devices, error);
}

/* ---- Sizes ---- */

/* The most on any of the GPUs. */
static uint64_t gpu_weight_bytes(const device_set *devices, op_weight w) {
    uint64_t most = 0;
    for (int32_t d = 1; d < devices->count; d++) {
        const uint64_t n_bytes = infer_weight_packed_bytes(&w, &devices->all[d], true);
        most = n_bytes > most ? n_bytes : most;
    }
    return most;
}

static void measure_weights(planner *p) {
    for (size_t i = 0; i < p->graph->n_ops; i++) {
        op node = p->graph->ops[i];
        const op_weight **fields[MAX_OP_WEIGHTS];
        for (int32_t f = 0, n = stays_on_cpu(p, &node) ? 0 : infer_op_weight_fields(fields, &node); f < n;
             f++) {
            const uint64_t n_bytes = gpu_weight_bytes(&p->out->devices, weight_as_used(*fields[f], &node));
            p->stages[stage_of(p, i)].weight_bytes += n_bytes;
            if (node.kind == OP_EMBED && (*fields[f])->use == WEIGHT_MATRIX)
                p->problem.tied_bytes += n_bytes;
        }
    }
}

static void measure_caches(planner *p) {
    for (int32_t layer = 0; layer < p->graph->n_layers; layer++) {
        const cache_spec *cache = &p->setup->caches[layer];
        p->stages[1 + layer].page_bytes = infer_kv_page_row_bytes(cache, &p->out->devices.all[1]);
        p->stages[1 + layer].max_pages =
            infer_kv_max_pages(cache, p->run.max_rows, p->setup->losses.eviction.cap);
    }
}

/* A GPU is charged the activations of the whole graph, which are about those of any layer. */
static infer_status measure_room(planner *p, int32_t gpu, infer_error *error) {
    memset(p->stage_devices, 1 + gpu, (size_t)p->problem.n_stages);
    split_graph whole;
    uint64_t step_bytes[MAX_DEVICES];
    infer_status status = split_by_stages(&whole, p, error);
    if (status == INFER_OK)
        status = infer_executor_measure(step_bytes, &whole, p->setup->caches, &p->run, error);
    infer_split_release(&whole);
    TRY(status);
    const compute_device *device = &p->out->devices.all[1 + gpu];
    const uint64_t n_free = device->backend->free_bytes(device->backend);
    const uint64_t n_taken = step_bytes[1 + gpu] + device->spare_bytes;
    p->free_bytes += n_free;
    p->problem.room[gpu] = n_free > n_taken ? n_free - n_taken : 0;
    p->overhead_bytes += n_taken;
    return INFER_OK;
}

/* ---- The choice ---- */

static infer_status fail_to_fit(const planner *p, int32_t n_wanted, int32_t n_fitting, infer_error *error) {
    const fit_problem *problem = &p->problem;
    char names[MAX_GPUS * 16] = "", advice[64] = "run on the CPU (--device none)";
    for (int32_t gpu = 0; gpu < problem->n_gpus; gpu++)
        infer_text_append(names, sizeof names, "%s%s", gpu > 0 ? "+" : "", p->out->devices.all[1 + gpu].name);
    if (n_fitting > 0)
        snprintf(advice, sizeof advice, "put at most %d there (-ngl %d)", n_fitting, n_fitting);
    const double n_needed = infer_fit_bytes(problem, n_wanted, problem->min_context);
    const bool has_cache = n_needed > infer_fit_bytes(problem, n_wanted, 0);
    return FAIL(error, INFER_ERROR_MEMORY,
                "%d layer%s at a context of %d would need %llu MB on %s, where %llu MB are free; %s%s",
                n_wanted, n_wanted == 1 ? "" : "s", problem->min_context,
                (unsigned long long)fmin(ceil((n_needed + (double)p->overhead_bytes) / 1e6), 1e18), names,
                (unsigned long long)p->free_bytes / 1000000, advice,
                has_cache ? ", or shorten the context (-c)" : "");
}

static infer_status fit_to_gpus(planner *p, infer_model_info *info, infer_error *error) {
    const infer_model_options *options = p->options;
    fit_problem *problem = &p->problem;
    measure_weights(p);
    measure_caches(p);
    for (int32_t gpu = 0; gpu < problem->n_gpus; gpu++)
        TRY(measure_room(p, gpu, error));

    const int32_t n_layers = problem->n_stages - 1, n_asked = options->n_gpu_layers;
    problem->max_gpu_layers = n_asked > 0 && n_asked < n_layers ? n_asked : n_layers;
    problem->min_context = problem->max_context = info->context_length;
    if (options->context_length == 0 && info->context_length > MIN_DEFAULT_CONTEXT)
        problem->min_context = MIN_DEFAULT_CONTEXT;
    const fit_result fit = infer_fit(p->stage_devices, problem);

    const int32_t n_wanted = n_asked > 0 ? problem->max_gpu_layers : 1;
    if (fit.n_gpu_layers < n_wanted && (n_asked > 0 || options->devices))
        return fail_to_fit(p, n_wanted, fit.n_gpu_layers, error);
    if (fit.n_gpu_layers == 0)
        infer_devices_log(&p->out->devices, INFER_LOG_WARNING,
                          "no GPU is used: no layer fits in the %llu MB that are free",
                          (unsigned long long)p->free_bytes / 1000000);
    p->out->has_lowered_context = fit.context_length < info->context_length;
    if (p->out->has_lowered_context)
        infer_devices_log(&p->out->devices, INFER_LOG_INFO,
                          "the context is lowered from %d to %d tokens, to fit in GPU memory",
                          info->context_length, fit.context_length);
    info->context_length = fit.context_length;
    info->n_gpu_layers = fit.n_gpu_layers;
    return INFER_OK;
}

static void close_idle_gpus(planner *p) {
    for (int32_t d = p->out->devices.count - 1; d > 0; d--) {
        if (memchr(p->stage_devices, d, (size_t)p->problem.n_stages))
            continue;
        infer_devices_close_one(&p->out->devices, d);
        for (int32_t i = 0; i < p->problem.n_stages; i++)
            p->stage_devices[i] -= p->stage_devices[i] > d;
    }
}

/* ---- In words ---- */

static void add_item(char work[MAX_WORK_TEXT], const char *item) {
    infer_text_append(work, MAX_WORK_TEXT, "%s%s", *work ? ", " : "", item);
}

typedef struct layer_span {
    int32_t first, count;
} layer_span;

static void add_layers(char work[MAX_WORK_TEXT], const char *what, layer_span span) {
    if (span.count == 0)
        return;
    add_item(work, what);
    infer_text_append(work, MAX_WORK_TEXT, "%s %d", span.count > 1 ? "s" : "", span.first);
    if (span.count > 1)
        infer_text_append(work, MAX_WORK_TEXT, "-%d", span.first + span.count - 1);
}

/* Of the device's ops of one kind whose stage is elsewhere. */
static layer_span find_guests(const planner *p, int32_t d, op_kind kind) {
    layer_span span = {0};
    for (size_t i = 0; i < p->graph->n_ops; i++) {
        const op *node = &p->graph->ops[i];
        if (node->kind == kind && p->op_devices[i] == d && p->stage_devices[stage_of(p, i)] != d) {
            span.first = span.count > 0 ? span.first : node->layer;
            span.count = node->layer - span.first + 1;
        }
    }
    return span;
}

static void describe_device(const planner *p, int32_t d) {
    const compute_device *device = &p->out->devices.all[d];
    infer_device_info *info = &p->out->infos[d];
    char *work = p->out->works[d];
    *info = (infer_device_info){sizeof *info, device->name, device->backend->name, work};
    for (int32_t layer = p->graph->n_layers; layer-- > 0;)
        if (p->stage_devices[1 + layer] == d) {
            info->first_layer = layer;
            info->n_layers++;
        }
    if (p->stage_devices[0] == d)
        add_item(work, "embedding");
    if (find_guests(p, d, OP_EMBED).count > 0)
        add_item(work, "per-layer embedding");
    add_layers(work, "layer", (layer_span){info->first_layer, info->n_layers});
    if (p->stage_devices[p->problem.n_stages - 1] == d)
        add_item(work, "output");
    add_layers(work, "experts of layer", find_guests(p, d, OP_EXPERTS));
    add_layers(work, "attention of layer", find_guests(p, d, OP_ATTENTION));
}

static void describe(const planner *p) {
    placement *out = p->out;
    for (int32_t d = 0; d < out->devices.count; d++) {
        describe_device(p, d);
        const infer_device_info *info = &out->infos[d];
        if (*info->work)
            infer_text_append(out->summary, sizeof out->summary, "%s%s (%s): %s", *out->summary ? "; " : "",
                              info->name, info->description, info->work);
    }
}

/* ---- Ranks ---- */

static infer_status place_lists(placement *p, infer_error *error) {
    const model_share *share = &p->shard->share;
    const int32_t n_ranks = share->cluster->info.n_ranks;
    arena *memory = &p->split.arena;
    remote_device *ranks = infer_arena_alloc(memory, (size_t)n_ranks, sizeof *ranks);
    const compute_device ***by_layer = infer_arena_alloc(memory, (size_t)share->n_layers, sizeof *by_layer);
    if (!ranks || !by_layer)
        return FAIL_MEMORY(error, "the placement");
    for (int32_t rank = LEADER + 1; rank < n_ranks; rank++)
        infer_remote_open(&ranks[rank], share->cluster, rank, p->devices.all[0].backend);
    for (int32_t layer = 0; layer < share->n_layers; layer++) {
        const span *lists = share->lists[layer], last = lists[n_ranks - 1];
        const compute_device **next = by_layer[layer] = infer_arena_alloc(
            memory, (size_t)last.first + (size_t)last.count, sizeof(const compute_device *));
        if (!next)
            return FAIL_MEMORY(error, "the placement");
        for (int32_t rank = 0; rank < n_ranks; rank++)
            for (int32_t i = 0; i < lists[rank].count; i++)
                *next++ = rank == LEADER ? p->devices.all : &ranks[rank].device;
    }
    p->split.list_devices = (const compute_device *const *const *)by_layer;
    return INFER_OK;
}

/* The CPU takes this rank's share of every stage. */
static infer_status split_by_ranks(const planner *p, arena *scratch, infer_error *error) {
    placement *out = p->out;
    infer_cluster *cluster = p->options->cluster;
    TRY(infer_graph_shard(&out->shard, p->graph, cluster, error));
    const uint8_t *on_cpu = infer_arena_alloc(scratch, out->shard->graph->n_ops, 1);
    if (!on_cpu)
        return FAIL_MEMORY(error, "the placement");
    TRY(infer_graph_split(&out->split, out->shard->graph, out->devices.all, 1, on_cpu, error));
    out->split.share = &out->shard->share;
    return is_leader(cluster) ? place_lists(out, error) : INFER_OK;
}

static infer_status place(planner *p, infer_model_info *info, arena *scratch, infer_error *error) {
    const size_t n_stages = (size_t)p->problem.n_stages;
    p->problem.stages = p->stages = infer_arena_alloc(scratch, n_stages, sizeof *p->stages);
    p->stage_devices = infer_arena_alloc(scratch, n_stages, 1);
    p->op_devices = infer_arena_alloc(scratch, p->graph->n_ops, 1);
    if (!p->stages || !p->stage_devices || !p->op_devices)
        return FAIL_MEMORY(error, "the placement");
    if (p->problem.n_gpus > 0)
        TRY(fit_to_gpus(p, info, error));
    close_idle_gpus(p);
    const infer_cluster *cluster = p->options->cluster;
    TRY(cluster ? split_by_ranks(p, scratch, error) : split_by_stages(&p->out->split, p, error));
    describe(p);
    if (cluster)
        infer_text_append(p->out->summary, sizeof p->out->summary, "; as rank %d of %d, with -t %d",
                          cluster->info.rank, cluster->info.n_ranks, info->n_threads);
    info->placement = p->out->summary;
    return INFER_OK;
}

infer_status infer_place(placement *out, infer_model_info *info, const graph *g,
                         const infer_model_options *options, bool checks_kernels, infer_error *error) {
    engine_limits limits;
    TRY(infer_engine_limits(&limits, info, options->engine_options, error));
    TRY(infer_devices_open_gpus(&out->devices, options->devices, checks_kernels, error));
    cache_setup setup = {{g->arena.allocator}};
    planner p = {out,
                 g,
                 options,
                 limits.run,
                 &setup,
                 find_output(g, info),
                 .problem = {.n_stages = g->n_layers + 2, .n_gpus = out->devices.count - 1}};
    infer_status status = infer_caches_set_up(&setup, g, info->context_length, &limits.options, error);
    if (status == INFER_OK)
        status = place(&p, info, &setup.memory, error);
    infer_arena_release(&setup.memory);
    return status;
}

void infer_placement_release(placement *p) {
    infer_split_release(&p->split);
    infer_shard_free(p->shard);
    infer_devices_close(&p->devices);
}
