#include "engine/key_bases.h"

#include "graph/executor.h"
#include "kv/basis.h"

enum {
    MAX_SAMPLE_TOKENS = 128
};

static const char sample_text[] =
    "In 1871 the town's first library opened beside the river, where it stood until a flood carried off "
    "half of its books. \"Who will read them now?\" asked Mrs. Okafor, the librarian.\n\n"
    "def mean(values):\n    return sum(values) / len(values)  # 3.5 for [2, 5]\n\n"
    "Water boils at 100 °C; however, salt raises that point slightly. Bitte warten Sie einen Moment. "
    "谢谢你的帮助。\n\nPlease summarize the report in three sentences, and list what is still unknown.";

typedef struct sampling {
    const infer_model *model;
    arena memory;
    kv_store store;
    executor *executor;
    kv_sequence *sequence;
    int32_t tokens[MAX_SAMPLE_TOKENS], positions[MAX_SAMPLE_TOKENS], n_tokens;
} sampling;

/* Without a tokenizer, the bytes serve as ids. */
static infer_status choose_tokens(sampling *s, infer_error *error) {
    const infer_model_info *info = &s->model->info;
    size_t n = sizeof sample_text - 1;
    infer_prompt *prompt = NULL;
    if (s->model->tokenizer)
        TRY(infer_prompt_from_text(&prompt, s->model, sample_text, n, 0, error));
    const infer_token *tokens = prompt ? infer_prompt_tokens(&n, prompt) : NULL;
    for (int32_t i = 0; i < MAX_SAMPLE_TOKENS && i < info->trained_context_length && (size_t)i < n; i++) {
        s->tokens[i] = tokens ? tokens[i] : (uint8_t)sample_text[i] % info->n_vocab;
        s->positions[i] = s->n_tokens++;
    }
    infer_prompt_free(prompt);
    return INFER_OK;
}

static infer_status fail_store(const kv_store *store, infer_error *error) {
    TRY(device_status(store->pool.failed_device, store->pool.fault, error));
    return FAIL_MEMORY(error, "the keys' bases");
}

/* Every layer of attention becomes a full one of F16, which keeps its queries. */
static infer_status run_sample(sampling *s, const cache_setup *setup, run_options options,
                               infer_error *error) {
    const split_graph *split = &s->model->placement.split;
    const int32_t n_layers = split->graph->n_layers;
    cache_spec *caches = infer_arena_alloc(&s->memory, (size_t)n_layers, sizeof *caches);
    s->store = (kv_store){{s->model->allocator}, caches,
                          split->cache_devices,  n_layers,
                          setup->keys,           .list_devices = split->list_devices};
    if (!caches)
        return fail_store(&s->store, error);
    for (int32_t layer = 0; layer < n_layers; layer++) {
        const cache_spec *c = &setup->caches[layer];
        caches[layer] = c->group_size == 0 ? *c
                                           : (cache_spec){CACHE_FULL,
                                                          c->n_heads,
                                                          c->key_size,
                                                          c->value_size,
                                                          .is_latent = c->is_latent,
                                                          .group_size = c->group_size,
                                                          .n_watched = s->n_tokens};
    }
    options.max_rows = s->n_tokens;
    options.max_selected = 1;
    TRY(infer_executor_create(&s->executor, split, caches, &options, error));
    if (!(s->sequence = infer_kv_create(&s->store)))
        return fail_store(&s->store, error);
    infer_kv_want(s->sequence, SIDE_QUERIES, true);
    if (!infer_kv_reserve(s->sequence, s->n_tokens))
        return fail_store(&s->store, error);
    const step_batch batch = {s->tokens,
                              s->positions,
                              s->n_tokens,
                              .segments = &(batch_segment){0, s->n_tokens, infer_kv_lists(s->sequence)},
                              .n_segments = 1,
                              .page_memory = s->store.pool.memory,
                              .n_pages = (int32_t)s->store.pool.n_pages,
                              .token_types = (const int32_t[MAX_SAMPLE_TOKENS]){0}};
    const float *logits;
    TRY(infer_executor_run(&logits, s->executor, &batch, error));
    infer_kv_commit(s->sequence, s->n_tokens);
    return INFER_OK;
}

static infer_status fit_layer(cache_setup *setup, const sampling *s, int32_t layer, infer_error *error) {
    cache_spec *cache = &setup->caches[layer];
    const compute_device *device = s->store.devices[layer];
    const size_t n_bytes = (size_t)cache->n_heads * 2 * (size_t)cache->key_size * sizeof(float);
    float *basis = infer_arena_alloc(&setup->memory, 1, n_bytes);
    float *on_device = device->backend->allocate(device->backend, n_bytes, false);
    cache->key_basis = on_device;
    if (!basis || !on_device || !infer_kv_fit_basis(basis, s->sequence, layer))
        return fail_store(&s->store, error);
    setup->keys[layer].basis = basis;
    return device_status(device, device->backend->copy(device->backend, on_device, basis, n_bytes), error);
}

static infer_status fit_layers(cache_setup *setup, sampling *s, run_options options, infer_error *error) {
    for (int32_t layer = 0; layer < s->model->graph->n_layers; layer++) {
        if (setup->caches[layer].key_type == ROW_F16)
            continue;
        if (!s->sequence) {
            TRY(choose_tokens(s, error));
            TRY(run_sample(s, setup, options, error));
        }
        TRY(fit_layer(setup, s, layer, error));
    }
    return INFER_OK;
}

infer_status infer_key_bases_create(cache_setup *setup, const infer_model *model, run_options options,
                                    infer_error *error) {
    sampling s = {model, {model->allocator}};
    const infer_status status = fit_layers(setup, &s, options, error);
    infer_kv_free(s.sequence);
    infer_pool_release(&s.store.pool);
    infer_executor_free(s.executor);
    infer_arena_release(&s.memory);
    return status;
}

void infer_key_bases_release(cache_setup *setup, const infer_model *model) {
    for (int32_t layer = 0; setup->caches && layer < model->graph->n_layers; layer++)
        if (setup->caches[layer].key_basis) {
            const backend *device = model->placement.split.cache_devices[layer]->backend;
            device->release(device, (void *)setup->caches[layer].key_basis);
        }
}
