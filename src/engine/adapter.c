/* The life of an adapter. */
#include "engine/adapter.h"

#include <float.h>
#include <math.h>
#include <stdatomic.h>

#include "base/float_mode.h"
#include "base/mapped_file.h"
#include "engine/adapter_weights.h"
#include "engine/options.h"
#include "engine/origin.h"
#include "engine/spread.h"

_Static_assert(INFER_MAX_ADAPTERS == MAX_ADAPTERS && INFER_MAX_TOTAL_RANK == MAX_TOTAL_RANK,
               "the kernels' limits are public");

static infer_status fill_adapter(infer_adapter *adapter, const gguf_file *file, arena *scratch,
                                 infer_error *error) {
    adapter_file contents;
    TRY(infer_adapter_file_read(&contents, file, adapter->model->file, scratch, error));
    char *name = infer_arena_alloc(&adapter->memory, contents.name.length + 1, 1);
    if (!name)
        return FAIL_MEMORY(error, "the adapter");
    adapter->info.size = sizeof adapter->info;
    adapter->info.name = memcpy(name, contents.name.data, contents.name.length);
    adapter->info.n_matrices = contents.n_pairs;
    for (const adapter_pair *pair = contents.pairs; pair < contents.pairs + contents.n_pairs; pair++) {
        adapter->info.n_parameters +=
            (uint64_t)pair->rank * (uint64_t)(pair->target.tensor->shape[0] + pair->target.n_rows);
        adapter->info.rank = pair->rank > adapter->info.rank ? pair->rank : adapter->info.rank;
    }
    TRY(infer_adapter_weights_load(adapter, &contents, scratch, error));
    adapter->hash = infer_hash_model(file);
    return INFER_OK;
}

/* Closes the file. */
static infer_status create(infer_adapter **out, const infer_model *model, gguf_file *file,
                           infer_error *error) {
    infer_adapter *adapter = infer_alloc(model->allocator, 1, sizeof *adapter);
    infer_status status = adapter ? INFER_OK : FAIL_MEMORY(error, "the adapter");
    if (adapter) {
        adapter->model = model;
        adapter->memory.allocator = model->allocator;
        atomic_init(&adapter->n_holders, 1);
        arena scratch = {model->allocator};
        const fenv_t host_mode = enter_default_mode(); /* must not sway how the weights are rounded */
        status = fill_adapter(adapter, file, &scratch, error);
        fesetenv(&host_mode);
        infer_arena_release(&scratch);
    }
    infer_gguf_close(file);
    if (status == INFER_OK)
        *out = adapter;
    else
        infer_adapter_free(adapter);
    return status;
}

/* The followers get the bytes, so only the leader needs the file. */
static infer_status spread(infer_adapter **adapter, const void *bytes, size_t n_bytes, infer_error *error) {
    const infer_status status = infer_spread_adapter(*adapter, bytes, n_bytes, error);
    if (status != INFER_OK) {
        infer_adapter_free(*adapter);
        *adapter = NULL;
    }
    return status;
}

static infer_status create_and_spread(infer_adapter **out, const infer_model *model, gguf_file *file,
                                      const char *path, infer_error *error) {
    mapped_file bytes;
    infer_status status = infer_file_map(&bytes, path, error);
    if (status == INFER_OK)
        status = create(out, model, file, error);
    else
        infer_gguf_close(file);
    if (status == INFER_OK)
        status = spread(out, bytes.data, bytes.n_bytes, error);
    infer_file_close(&bytes);
    return status;
}

static infer_status require_weights(const infer_model *model, infer_error *error) {
    return model->graph
               ? INFER_OK
               : FAIL(error, INFER_ERROR_ARGUMENT, "the model was loaded with INFER_MODEL_VOCABULARY_ONLY");
}

infer_status infer_adapter_load(infer_adapter **out, const infer_model *model, const char *path,
                                uint32_t flags, infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    REQUIRE_ARGUMENT(error, model);
    REQUIRE_ARGUMENT(error, path);
    TRY(infer_options_check_flags(__func__, flags, 0, error));
    TRY(require_weights(model, error));
    gguf_file *file;
    TRY(infer_gguf_open(&file, path, &(gguf_options){model->allocator}, error));
    const infer_status status = leads_cluster(model) ? create_and_spread(out, model, file, path, error)
                                                     : create(out, model, file, error);
    if (status != INFER_OK && status != INFER_ERROR_DEVICE)
        infer_error_prefix(error, "%s", path);
    return status;
}

infer_status infer_adapter_from_memory(infer_adapter **out, const infer_model *model, const void *bytes,
                                       size_t n_bytes, uint32_t flags, infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    REQUIRE_ARGUMENT(error, model);
    REQUIRE_ARGUMENT(error, bytes);
    TRY(infer_options_check_flags(__func__, flags, 0, error));
    TRY(require_weights(model, error));
    gguf_file *file;
    TRY(infer_gguf_open_bytes(&file, bytes, n_bytes, model->allocator, error));
    TRY(create(out, model, file, error));
    return leads_cluster(model) ? spread(out, bytes, n_bytes, error) : INFER_OK;
}

const infer_adapter_info *infer_adapter_get_info(const infer_adapter *adapter) {
    return adapter ? &adapter->info : NULL;
}

void infer_adapter_free(infer_adapter *adapter) {
    if (!adapter || atomic_fetch_sub(&adapter->n_holders, 1) > 1)
        return;
    if (adapter->is_spread)
        infer_spread_free_adapter(adapter);
    infer_adapter_weights_release(adapter);
    infer_arena_release(&adapter->memory);
    infer_release(adapter->model->allocator, adapter);
}

/* ---- In requests ---- */

static infer_status check_item(const infer_scaled_adapter *item, size_t index, const infer_model *model,
                               infer_error *error) {
    if (!item->adapter)
        return FAIL(error, INFER_ERROR_ARGUMENT, "adapters[%zu] is NULL", index);
    if (item->adapter->model != model)
        return FAIL(error, INFER_ERROR_ARGUMENT, "adapters[%zu] was loaded for another model", index);
    if (!isfinite(item->scale))
        return FAIL(error, INFER_ERROR_ARGUMENT, "the scale of adapters[%zu] is not finite", index);
    return infer_options_check_reserved("infer_scaled_adapter", item->reserved, error);
}

static bool goes_before(infer_scaled_adapter a, infer_scaled_adapter b) {
    return a.adapter->hash != b.adapter->hash ? a.adapter->hash < b.adapter->hash : a.scale < b.scale;
}

/* They are sorted by content, so that neither bits nor reuse depend on the order in which they are named. */
static infer_status choose(infer_scaled_adapter out[MAX_ADAPTERS], int32_t *n_chosen,
                           const infer_model *model, const infer_scaled_adapter *given, size_t n_given,
                           infer_error *error) {
    int32_t rank = 0;
    for (size_t i = 0; i < n_given; i++) {
        TRY(check_item(&given[i], i, model, error));
        if (fabsf(given[i].scale) < FLT_MIN) /* the host's floating-point mode might make these zero */
            continue;
        if (*n_chosen == MAX_ADAPTERS)
            return FAIL(error, INFER_ERROR_ARGUMENT,
                        "a request can have at most %d adapters whose scale is not 0", MAX_ADAPTERS);
        int32_t place = (*n_chosen)++;
        for (; place > 0 && goes_before(given[i], out[place - 1]); place--)
            out[place] = out[place - 1];
        out[place] = given[i];
        rank += count_strips(given[i].adapter->info.rank) * STRIP_ROWS;
    }
    if (rank > MAX_TOTAL_RANK)
        return FAIL(
            error, INFER_ERROR_ARGUMENT,
            "the ranks of a request's adapters, each rounded up to a multiple of %d, add up to %d; the "
            "limit is %d",
            STRIP_ROWS, rank, MAX_TOTAL_RANK);
    return INFER_OK;
}

infer_status infer_adapters_hold(held_adapters *out, job *j, const infer_model *model,
                                 const infer_scaled_adapter *given, size_t n_given, infer_error *error) {
    if (n_given > 0 && !given)
        return FAIL(error, INFER_ERROR_ARGUMENT, "n_adapters is %zu, but adapters is NULL", n_given);
    infer_scaled_adapter chosen[MAX_ADAPTERS];
    int32_t count = 0;
    TRY(choose(chosen, &count, model, given, n_given, error));
    j->mix.count = count;
    for (int32_t i = 0; i < count; i++) {
        infer_adapter *adapter = out->items[i] = (infer_adapter *)chosen[i].adapter;
        atomic_fetch_add(&adapter->n_holders, 1);
        j->mix.parts[i] = adapter->parts;
        j->adapters.hashes[i] = adapter->hash;
        j->adapters.scales[i] = j->mix.scales[i] = chosen[i].scale;
    }
    return INFER_OK;
}

void infer_adapters_let_go(held_adapters *held) {
    for (int32_t i = 0; i < MAX_ADAPTERS; i++)
        infer_adapter_free(held->items[i]);
}
