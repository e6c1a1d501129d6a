/* Saved caches hold these hashes, so those of a model and of settings must stay as they are for good. */
#include "engine/origin.h"

#include "base/hash.h"

enum {
    PIECE_BYTES = 16 << 20 /* each seeds the next, so their size is part of the hash */
};

static uint64_t hash_text(uint64_t seed, str text) {
    return infer_hash(seed, text.data, text.length);
}

static uint64_t hash_entry(uint64_t hash, const gguf_entry *entry) {
    hash = hash_text(hash, entry->key);
    if (entry->type != GGUF_STRING)
        return infer_hash(hash, entry->numbers, entry->n_items * infer_gguf_type_bytes(entry->type));
    for (size_t i = 0; i < entry->n_items; i++)
        hash = hash_text(hash, entry->strings[i]);
    return hash;
}

infer_status infer_hash_while_loading(uint64_t *out, const gguf_file *file,
                                      const infer_model_options *options, infer_error *error) {
    uint64_t hash = 0;
    for (size_t i = 0; i < file->n_entries; i++)
        hash = hash_entry(hash, &file->entries[i]);
    infer_gguf_discard_all(file);
    for (const gguf_tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
        hash = infer_hash(hash_text(hash, str_from(t->name)), t->shape, sizeof t->shape);
        hash = hash_text(hash, str_from(t->type->name));
        for (size_t at = 0; at < t->n_bytes; at += PIECE_BYTES) {
            const size_t n_bytes = t->n_bytes - at < PIECE_BYTES ? t->n_bytes - at : PIECE_BYTES;
            const char *piece = (const char *)t->data + at;
            hash = infer_hash(hash, piece, n_bytes);
            infer_gguf_discard_around(file, piece, n_bytes);
            TRY(infer_report_progress(
                options, HASHING_SHARE * (float)(t - file->tensors) / (float)file->n_tensors, error));
        }
    }
    *out = hash | 1;
    return INFER_OK;
}

uint64_t infer_hash_model(const gguf_file *file) {
    uint64_t hash = 0;
    (void)infer_hash_while_loading(&hash, file, &(infer_model_options){0}, NULL);
    return hash;
}

uint64_t infer_hash_settings(const infer_model *model, const cache_setup *setup, int32_t activation_bits) {
    const kv_eviction *e = &setup->losses.eviction;
    const int32_t counts[] = {activation_bits, e->cap, e->period, e->n_learned_positions, e->max_position};
    uint64_t hash = infer_hash(infer_hash(0, counts, sizeof counts), &e->share, sizeof e->share);
    hash = hash_text(hash, str_from(e->policy ? e->policy->name : ""));
    for (int32_t layer = 0; layer < model->graph->n_layers; layer++) {
        const cache_spec *cache = &setup->caches[layer];
        const key_format *keys = &setup->keys[layer];
        const int32_t types[] = {(int32_t)cache->key_type, (int32_t)cache->value_type};
        hash = infer_hash(infer_hash(hash, types, sizeof types), &cache->sparsity, sizeof cache->sparsity);
        /* Some models choose their frequencies by the context's length. */
        hash = infer_hash(hash, keys->frequencies, (size_t)keys->rope.n_pairs * sizeof(float));
        /* In a shorter context a window may be a full layer, which only eviction treats differently. */
        if (e->policy && cache->kind == CACHE_WINDOW)
            hash = infer_hash(hash, &cache->window, sizeof cache->window);
    }
    for (const op *node = model->graph->ops; node < model->graph->ops + model->graph->n_ops; node++)
        if (has_mask(node))
            hash = infer_hash(hash, &node->linear.mask, sizeof node->linear.mask);
    return hash;
}

uint64_t infer_hash_kernels(const infer_model *model) {
    uint64_t hash = 0;
    for (int32_t layer = 0; layer < model->graph->n_layers; layer++)
        hash = hash_text(hash, str_from(model->placement.split.cache_devices[layer]->backend->name));
    return hash;
}
