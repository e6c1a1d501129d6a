#include "engine/caches.h"

#include "base/str.h"
#include "engine/options.h"

_Static_assert((int)INFER_CACHE_F16 == ROW_F16 && (int)INFER_CACHE_Q8_0 == ROW_Q8 &&
                   (int)INFER_CACHE_Q4_0 == ROW_Q4,
               "one is cast to the other");

static bool is_endless(const infer_engine_options *o) {
    return o->flags & INFER_ENGINE_ENDLESS;
}

/* ---- Options ---- */

static const kv_policy *find_policy(const infer_engine_options *o) {
    if (!o->eviction_policy)
        return is_endless(o) ? &infer_policy_window : &infer_policy_auto;
    const kv_policy *policy;
    for (size_t i = 0; (policy = infer_policy_at(i)) && strcmp(policy->name, o->eviction_policy) != 0;)
        i++;
    return policy;
}

static infer_status refuse_policy(const char *name, infer_error *error) {
    char names[128] = "";
    for (size_t i = 0; infer_policy_at(i); i++)
        infer_text_append(names, sizeof names, "%s%s", i > 0 ? ", " : "", infer_policy_at(i)->name);
    return FAIL(error, INFER_ERROR_ARGUMENT, "unknown eviction policy '%s'; the known ones are %s", name,
                names);
}

static infer_status check_budget(const infer_engine_options *o, infer_error *error) {
    const kv_policy *policy = find_policy(o);
    if (!policy)
        return refuse_policy(o->eviction_policy, error);
    if (!(o->budget_share >= 0 && o->budget_share <= 1))
        return FAIL(error, INFER_ERROR_ARGUMENT, "the cache's budget is a share from 0 to 1, not %g",
                    (double)o->budget_share);
    if (o->budget_tokens != 0 && o->budget_tokens < MIN_CAP)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the cache's budget must be at least %d tokens, not %d",
                    MIN_CAP, o->budget_tokens);
    const bool has_cap = o->budget_tokens > 0 || is_endless(o);
    if (has_cap && o->budget_share > 0)
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s",
                    is_endless(o) ? "an endless stream needs its budget in tokens, not as a share"
                                  : "the cache's budget is in tokens or a share, not both");
    if (o->eviction_policy && !has_cap && o->budget_share == 0)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the eviction policy %s needs a budget", policy->name);
    if (has_cap && policy->needs & NEEDS_REPLAY && !policy->under_cap)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "%s reads the whole prompt twice, so its budget must be a share, not a cap in tokens",
                    policy->name);
    return INFER_OK;
}

infer_status infer_caches_check_options(const infer_engine_options *o, infer_error *error) {
    TRY(infer_options_check_flags("infer_engine_options", o->flags, INFER_ENGINE_DRAFT_NGRAMS, error));
    TRY(infer_options_check_constant("key_type", o->key_type, INFER_CACHE_Q4_0, error));
    TRY(infer_options_check_constant("value_type", o->value_type, INFER_CACHE_Q4_0, error));
    if (!(o->attention_sparsity >= 0 && o->attention_sparsity <= 1))
        return FAIL(error, INFER_ERROR_ARGUMENT, "attention's sparsity is a share from 0 to 1, not %g",
                    (double)o->attention_sparsity);
    return check_budget(o, error);
}

/* ---- The model ---- */

static const op *find_maker(const graph *g, int32_t value) {
    for (const op *node = g->ops; node < g->ops + g->n_ops && value != 0; node++)
        if (node->outputs[0] == value)
            return node;
    return NULL;
}

static key_format find_key_format(const graph *g, const op *attention) {
    const op *keys = find_maker(g, attention->inputs[1]);
    const bool is_fused = !keys || keys->kind != OP_ROPE;
    const op *angles = find_maker(g, is_fused ? attention->inputs[3] : keys->inputs[1]);
    if (!angles)
        return (key_format){0};
    return (key_format){is_fused ? attention->attention.rope : keys->rope,
                        .frequencies = (const float *)angles->angles.frequencies->rows.data};
}

static bool has_full_layer(const graph *g) {
    for (int32_t layer = 0; layer < g->n_layers; layer++)
        if (g->caches[layer].kind == CACHE_FULL)
            return true;
    return false;
}

static int32_t count_learned_positions(const graph *g) {
    for (const op *node = g->ops; node < g->ops + g->n_ops; node++)
        if (node->kind == OP_EMBED && node->embed.index == BY_POSITION)
            return node->embed.table->rows.n_rows;
    return 0;
}

infer_status infer_caches_check_endless(const graph *g, int32_t context_length, infer_error *error) {
    if (count_learned_positions(g) > 0)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "this model has learned positions, which an endless stream cannot renumber");
    if (context_length < MIN_CAP)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "an endless stream needs a context of at least %d tokens, not %d", MIN_CAP,
                    context_length);
    return INFER_OK;
}

static bool has_masks(const graph *g) {
    for (const op *node = g->ops; node < g->ops + g->n_ops; node++)
        if (has_mask(node))
            return true;
    return false;
}

static infer_status choose_losses(kv_losses *out, const graph *g, int32_t context_length,
                                  const infer_engine_options *o, infer_error *error) {
    if (is_endless(o))
        TRY(infer_caches_check_endless(g, context_length, error));
    const bool has_budget = o->budget_share > 0 || o->budget_tokens > 0;
    if (!has_full_layer(g) && (o->attention_sparsity > 0 || (has_budget && !is_endless(o))))
        return FAIL(
            error, INFER_ERROR_UNSUPPORTED,
            "%s acts on layers of full attention, and this model has only windows or recurrent states",
            has_budget ? "eviction" : "sparse attention");
    const bool is_capped = o->budget_tokens > 0 && o->budget_tokens < context_length;
    const int32_t max_slots = is_capped ? o->budget_tokens : is_endless(o) ? context_length : 0;
    if (max_slots > 0 || (o->budget_share > 0 && o->budget_share < 1))
        out->eviction = infer_eviction_schedule(find_policy(o), o->budget_share, max_slots, context_length,
                                                is_endless(o));
    out->eviction.n_learned_positions = count_learned_positions(g);
    out->skips_pages = o->attention_sparsity > 0;
    out->skips_neurons = has_masks(g);
    return INFER_OK;
}

static infer_status set_up_layer(cache_setup *out, const graph *g, const op *node, int32_t context_length,
                                 const infer_engine_options *o, infer_error *error) {
    cache_spec *cache = &out->caches[node->layer];
    if (cache->is_latent && o->value_type != INFER_CACHE_F16 && o->value_type != o->key_type)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "this model's values are part of its keys, so their type (-ctv) cannot differ from the "
                    "keys' (-ctk)");
    out->keys[node->layer] = find_key_format(g, node);
    cache->key_type = (row_type)o->key_type;
    cache->value_type = cache->is_latent ? cache->key_type : (row_type)o->value_type;
    cache->group_size = g->widths[node->inputs[0]] / g->widths[node->inputs[1]];
    if (cache->kind != CACHE_FULL)
        return INFER_OK;
    const kv_eviction *e = &out->losses.eviction;
    cache->n_watched = e->n_chunk_rows > e->n_recent_rows ? e->n_chunk_rows : e->n_recent_rows;
    cache->sparsity = o->attention_sparsity;
    cache->max_pages = out->losses.skips_pages ? context_length / PAGE_SLOTS + 1 : 0;
    return INFER_OK;
}

infer_status infer_caches_set_up(cache_setup *out, const graph *g, int32_t context_length,
                                 const infer_engine_options *options, infer_error *error) {
    TRY(choose_losses(&out->losses, g, context_length, options, error));
    out->caches = infer_arena_alloc(&out->memory, (size_t)g->n_layers, sizeof *out->caches);
    out->keys = infer_arena_alloc(&out->memory, (size_t)g->n_layers, sizeof *out->keys);
    if (!out->caches || !out->keys)
        return FAIL_MEMORY(error, "the caches");
    memcpy(out->caches, g->caches, (size_t)g->n_layers * sizeof *out->caches);
    for (const op *node = g->ops; node < g->ops + g->n_ops; node++) {
        if (node->kind != OP_ATTENTION)
            continue;
        if (borrows_cache(node))
            out->caches[cache_layer(node)].is_lent = true;
        else
            TRY(set_up_layer(out, g, node, context_length, options, error));
        out->keys[cache_layer(node)].meets_cap |= node->attention.scores.cap > 0;
    }
    return INFER_OK;
}
