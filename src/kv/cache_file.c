#include "kv/cache_file.h"

#include "base/hash.h"
#include "integers.h"
#include "kv/keys.h"

#define MAGIC "inferkv\n"

enum {
    VERSION = 1,
    MAX_LENGTH = 1 << 30,
    TOKENS_PER_READ = 1 << 18
};

/* Every version starts with this and its checksum, so that a later one is never taken for damage. */
typedef struct preamble {
    char magic[8];
    int32_t version, release;
} preamble;

typedef struct file_header {
    uint64_t model, settings, kernels;
    uint64_t n_caches;
} file_header;

typedef struct cache_header {
    kv_history history;
    int32_t n_context;
    int32_t base; /* an earlier cache that it shares pages with, or -1 */
    int32_t n_adapters;
} cache_header;

typedef struct list_header {
    int32_t first_slot, end_slot;
    int32_t n_shared; /* pages */
    int32_t n_tallies;
} list_header;

/* Either direction, with a hash of all that has passed. */
typedef struct channel {
    infer_write_fn *write;
    infer_read_fn *read;
    void *user;
    infer_error *error;
    uint64_t hash;
    page_buffer buffer;
} channel;

static infer_status fail_damaged(const channel *c, const char *how) {
    return FAIL(c->error, INFER_ERROR_FORMAT, "the saved cache is damaged: %s", how);
}

static infer_status fail_pool(const channel *c, const page_pool *pool) {
    TRY(device_status(pool->failed_device, pool->fault, c->error));
    return FAIL_MEMORY(c->error, "the saved cache");
}

static infer_status transfer(channel *c, void *bytes, size_t n_bytes) {
    if (n_bytes > 0 && c->write && c->write(c->user, bytes, n_bytes) != 0)
        return FAIL(c->error, INFER_ERROR_IO, "the cache could not be written");
    if (n_bytes > 0 && c->read && c->read(c->user, bytes, n_bytes) != n_bytes)
        return fail_damaged(c, "it is cut short");
    c->hash = infer_hash(c->hash, bytes, n_bytes);
    return INFER_OK;
}

static infer_status transfer_checksum(channel *c) {
    const uint64_t expected = c->hash;
    uint64_t stored = expected;
    TRY(transfer(c, &stored, sizeof stored));
    return stored == expected ? INFER_OK : fail_damaged(c, "a checksum differs");
}

static infer_status transfer_header(channel *c, cache_header *header, kv_adapters *adapters) {
    TRY(transfer(c, header, sizeof *header));
    if (header->n_adapters < 0 || header->n_adapters > MAX_ADAPTERS)
        return fail_damaged(c, "its counts are impossible");
    TRY(transfer(c, adapters->hashes, (size_t)header->n_adapters * sizeof *adapters->hashes));
    TRY(transfer(c, adapters->scales, (size_t)header->n_adapters * sizeof *adapters->scales));
    return transfer_checksum(c);
}

static size_t basis_bytes(const kv_store *store, int32_t layer) {
    const cache_spec *cache = &store->caches[layer];
    const bool has_basis = store->keys && store->keys[layer].basis;
    return has_basis ? (size_t)cache->n_heads * 2 * (size_t)cache->key_size * sizeof(float) : 0;
}

static size_t records_bytes(const kv_sequence *s, size_t i, int32_t page) {
    const cache_spec *cache = s->states[i].cache;
    if (cache->kind != CACHE_RECURRENT)
        return (size_t)infer_list_count_slots(s, i, page) * (size_t)record_layout_of(cache).n_bytes;
    const size_t n_inputs = (size_t)max_i32(cache->conv_taps - 1, 0) * (size_t)cache->conv_channels;
    return ((size_t)cache->n_heads * (size_t)cache->key_size * (size_t)cache->value_size + n_inputs) *
           sizeof(float);
}

/* The whole pages at the start of a list that it could share with the same list of `base`. */
static int32_t count_shareable(const page_list *list, const kv_sequence *base, size_t i) {
    if (!base || base->states[i].cache->kind == CACHE_RECURRENT ||
        base->lists[i].first_slot != list->first_slot)
        return 0;
    const int32_t end = base->lists[i].end_slot < list->end_slot ? base->lists[i].end_slot : list->end_slot;
    return (end - list->first_slot) / PAGE_SLOTS;
}

/* ---- Writing ---- */

static int32_t count_shared(const kv_sequence *s, const kv_sequence *base, size_t i) {
    const int32_t limit = count_shareable(&s->lists[i], base, i);
    int32_t n = 0;
    while (n < limit && s->lists[i].pages[n] == base->lists[i].pages[n])
        n++;
    return n;
}

static int32_t choose_base(const prefix_index *index, int32_t n) {
    const kv_sequence *s = index->prefixes[n].sequence;
    int32_t base = -1;
    for (int64_t earlier = 0, most = 0; earlier < n; earlier++) {
        int64_t n_shared = 0;
        for (size_t i = 0; i < s->n_lists; i++)
            n_shared += count_shared(s, index->prefixes[earlier].sequence, i);
        base = n_shared > most ? (int32_t)earlier : base;
        most = n_shared > most ? n_shared : most;
    }
    return base;
}

static infer_status write_page(channel *c, const kv_sequence *s, size_t i, int32_t page) {
    return infer_list_read(&c->buffer, s, i, page) ? transfer(c, c->buffer.records, records_bytes(s, i, page))
                                                   : fail_pool(c, &s->store->pool);
}

static infer_status write_cache(channel *c, const prefix_index *index, int32_t n) {
    const kv_prefix *prefix = &index->prefixes[n];
    const kv_sequence *s = prefix->sequence;
    cache_header header = {s->history, prefix->text.n_context, choose_base(index, n)};
    const kv_sequence *base = header.base < 0 ? NULL : index->prefixes[header.base].sequence;
    kv_adapters adapters = prefix->text.adapters;
    while (header.n_adapters < MAX_ADAPTERS && adapters.hashes[header.n_adapters] != 0)
        header.n_adapters++;
    TRY(transfer_header(c, &header, &adapters));
    TRY(transfer(c, (void *)prefix->text.tokens, (size_t)s->history.length * sizeof(infer_token)));
    for (size_t i = 0; i < s->n_lists; i++) {
        const int32_t end = s->lists[i].end_slot;
        const size_t n_tallies = s->states[i].tallies_capacity;
        list_header list = {s->lists[i].first_slot, end, count_shared(s, base, i),
                            n_tallies < (size_t)end ? (int32_t)n_tallies : end};
        TRY(transfer(c, &list, sizeof list));
        for (int32_t page = list.n_shared; page < pages_after(s, i, 0); page++)
            TRY(write_page(c, s, i, page));
        TRY(transfer(c, s->states[i].tallies, (size_t)list.n_tallies * sizeof(float)));
    }
    return transfer_checksum(c);
}

static infer_status write_header(channel *c, const prefix_index *index, cache_origin origin) {
    preamble start = {.version = VERSION, origin.release};
    memcpy(start.magic, MAGIC, sizeof start.magic);
    TRY(transfer(c, &start, sizeof start));
    TRY(transfer_checksum(c));
    file_header header = {origin.model, origin.settings, origin.kernels, (uint64_t)index->n_prefixes};
    TRY(transfer(c, &header, sizeof header));
    TRY(transfer_checksum(c));
    const kv_store *store = index->store;
    for (int32_t layer = 0; layer < store->n_layers; layer++)
        if (basis_bytes(store, layer) > 0)
            TRY(transfer(c, (void *)store->keys[layer].basis, basis_bytes(store, layer)));
    return transfer_checksum(c);
}

static infer_status write_all(channel *c, const prefix_index *index, cache_origin origin, arena *memory) {
    if (!infer_page_buffer_create(&c->buffer, index->store, memory))
        return fail_pool(c, &index->store->pool);
    TRY(write_header(c, index, origin));
    for (int32_t n = 0; n < index->n_prefixes; n++)
        TRY(write_cache(c, index, n));
    return INFER_OK;
}

infer_status infer_cache_file_write(const prefix_index *index, cache_origin origin, infer_write_fn *write,
                                    void *user, infer_error *error) {
    arena memory = {index->store->pool.allocator};
    const infer_status status = write_all(&(channel){write, NULL, user, error}, index, origin, &memory);
    infer_arena_release(&memory);
    return status;
}

/* ---- Reading. A checksum is easy to forge, so whatever serves as an index is checked too. ---- */

/* The basis of a layer's saved keys, where it is not the store's. */
typedef struct other_basis {
    float *basis; /* else NULL */
    float *key;   /* room for one */
} other_basis;

typedef struct loader {
    channel channel;
    prefix_index *index;
    cache_bounds bounds;
    other_basis *bases; /* [n_layers] */
    kv_prefix loaded[MAX_PREFIXES];
    int32_t n_loaded; /* the last may be unfinished */
} loader;

static bool is_possible_history(const cache_header *header, const kv_eviction *e) {
    const kv_history h = header->history;
    const bool is_scheduled = e->cap > 0 ? h.evicted_at >= e->cap && (h.evicted_at - e->cap) % e->period == 0
                                         : e->policy && h.evicted_at == header->n_context;
    return h.length > 0 && h.length <= MAX_LENGTH && header->n_context >= 0 && h.n_tallied >= 0 &&
           h.n_tallied <= h.length && h.evicted_at >= 0 && h.evicted_at <= h.length &&
           (h.evicted_at == 0 || is_scheduled) &&
           (h.shift == 0 || (h.shift > 0 && h.shift < h.evicted_at && e->max_position > 0 &&
                             h.evicted_at - h.shift + e->period <= e->max_position));
}

static bool is_possible_list(list_header list, const cache_spec *cache, kv_history h) {
    if (list.first_slot < 0 || list.first_slot % PAGE_SLOTS != 0 ||
        list.first_slot > first_needed_slot(cache, h.length) || list.n_tallies < 0 ||
        list.n_tallies > list.end_slot || list.n_shared < 0)
        return false;
    if (cache->kind != CACHE_FULL || h.evicted_at == 0)
        return list.end_slot == h.length;
    return list.end_slot >= PAGE_SLOTS + h.length - h.evicted_at && list.end_slot <= h.length - h.shift &&
           (h.length - list.end_slot) % PAGE_SLOTS == 0;
}

static infer_status adopt_record(const loader *l, uint8_t *record, const kv_sequence *s, size_t i) {
    const list_state *state = &s->states[i];
    const cache_spec *cache = state->cache;
    const int32_t position = record_position(record);
    if (position >= infer_kv_position(s) || position < (cache->kind == CACHE_FULL ? 0 : -MAX_LENGTH))
        return fail_damaged(&l->channel, "a position is impossible");
    const other_basis saved = l->bases[state->layer];
    if (saved.basis) {
        infer_row_load(saved.key, cache->key_type, record + record_layout_of(cache).key_offset,
                       cache->key_size, basis_of_head(saved.basis, cache->key_size, state->head));
        infer_key_store(record, s, i, saved.key);
    }
    return INFER_OK;
}

static infer_status read_page(loader *l, kv_sequence *s, size_t i, int32_t page) {
    channel *c = &l->channel;
    const cache_spec *cache = s->states[i].cache;
    TRY(transfer(c, c->buffer.records, records_bytes(s, i, page)));
    const int32_t n_slots = infer_list_count_slots(s, i, page);
    for (int32_t slot = 0; cache->kind != CACHE_RECURRENT && slot < n_slots; slot++)
        TRY(adopt_record(l, c->buffer.records + slot * record_layout_of(cache).n_bytes, s, i));
    return infer_list_write(s, i, page, &c->buffer, n_slots) ? INFER_OK : fail_pool(c, &s->store->pool);
}

static infer_status read_list(loader *l, kv_sequence *s, size_t i, const kv_sequence *base) {
    channel *c = &l->channel;
    const page_pool *pool = &s->store->pool;
    list_header list = {0};
    TRY(transfer(c, &list, sizeof list));
    const page_list extent = {NULL, list.first_slot, list.end_slot};
    if (!is_possible_list(list, s->states[i].cache, s->history) ||
        list.n_shared > count_shareable(&extent, base, i))
        return fail_damaged(c, "a list of pages is impossible");
    s->lists[i] = extent;
    if (list.n_shared > 0 && !infer_list_share(s, i, base, list.n_shared))
        return fail_pool(c, pool);
    for (int32_t page = list.n_shared; page < pages_after(s, i, 0); page++) {
        while (pool->bytes_in_use + s->states[i].page_bytes > l->bounds.max_bytes)
            if (!infer_prefixes_reclaim(l->index, s->states[i].page_bytes, false))
                return FAIL(c->error, INFER_ERROR_MEMORY, "the saved cache does not fit in max_cache_bytes");
        if (!infer_list_grow(s, i, page + 1))
            return fail_pool(c, pool);
        TRY(read_page(l, s, i, page));
    }
    if (list.n_tallies > 0 && !infer_list_reserve_tallies(s, i))
        return fail_pool(c, pool);
    return transfer(c, s->states[i].tallies, (size_t)list.n_tallies * sizeof(float));
}

/* Nothing else bounds a stream's length, so memory is taken only as the bytes come. They are one piece. */
static infer_status read_tokens(infer_token **out, loader *l, size_t n_tokens) {
    channel *c = &l->channel;
    for (size_t n_read = 0, capacity = 0; n_read < n_tokens;) {
        const size_t n_more = n_tokens - n_read < TOKENS_PER_READ ? n_tokens - n_read : TOKENS_PER_READ;
        if (!infer_reserve(l->index->store->pool.allocator, out, &capacity, n_read + n_more, sizeof **out))
            return FAIL_MEMORY(c->error, "the saved cache");
        if (c->read(c->user, *out + n_read, n_more * sizeof **out) != n_more * sizeof **out)
            return fail_damaged(c, "it is cut short");
        n_read += n_more;
    }
    c->hash = infer_hash(c->hash, *out, n_tokens * sizeof **out);
    for (size_t i = 0; i < n_tokens; i++)
        if ((*out)[i] < 0 || (*out)[i] >= l->bounds.n_vocab)
            return fail_damaged(c, "a token is outside the vocabulary");
    return INFER_OK;
}

static infer_status read_cache(loader *l) {
    channel *c = &l->channel;
    kv_store *store = l->index->store;
    cache_header header = {0};
    kv_adapters adapters = {0};
    TRY(transfer_header(c, &header, &adapters));
    if (!is_possible_history(&header, &l->index->losses.eviction) || header.base < -1 ||
        header.base >= l->n_loaded)
        return fail_damaged(c, "its counts are impossible");
    const int32_t length = header.history.length;
    if (length - header.history.shift > l->bounds.context_length)
        return FAIL(c->error, INFER_ERROR_CONTEXT, "the saved cache has %d tokens, but the context holds %d",
                    length, l->bounds.context_length);

    infer_token *tokens = NULL;
    const infer_status status = read_tokens(&tokens, l, (size_t)length);
    kv_sequence *s = infer_kv_create(store);
    l->loaded[l->n_loaded++] = (kv_prefix){s, {tokens, header.n_context, adapters}};
    TRY(status);
    if (!s)
        return fail_pool(c, &store->pool);
    s->history = header.history;
    for (size_t i = 0; i < s->n_lists; i++)
        TRY(read_list(l, s, i, header.base < 0 ? NULL : l->loaded[header.base].sequence));
    return transfer_checksum(c);
}

static infer_status read_preamble(preamble *out, channel *c) {
    const size_t n_read = c->read(c->user, out, sizeof *out);
    if (memcmp(out->magic, MAGIC, n_read < sizeof out->magic ? n_read : sizeof out->magic) != 0)
        return FAIL(c->error, INFER_ERROR_UNSUPPORTED, "this is not a cache that infer saved");
    if (n_read != sizeof *out)
        return fail_damaged(c, "it is cut short");
    c->hash = infer_hash(0, out, sizeof *out);
    TRY(transfer_checksum(c));
    if (out->version != VERSION)
        return FAIL(c->error, INFER_ERROR_UNSUPPORTED,
                    "the saved cache has format version %d, and this infer reads up to %d", out->version,
                    VERSION);
    return INFER_OK;
}

static infer_status read_header(file_header *header, channel *c, cache_origin origin) {
    preamble start = {0};
    TRY(read_preamble(&start, c));
    TRY(transfer(c, header, sizeof *header));
    TRY(transfer_checksum(c));
    if (header->model != origin.model)
        return FAIL(c->error, INFER_ERROR_FORMAT, "the cache was saved for another model");
    if (header->settings != origin.settings)
        return FAIL(c->error, INFER_ERROR_FORMAT,
                    "the cache was saved with other cache options or activation bits");
    /* Within a release, a load must change no bit. Between releases the bits are not promised, and the same
     * machine may have come to run other kernels. */
    if (start.release == origin.release && header->kernels != origin.kernels)
        return FAIL(c->error, INFER_ERROR_FORMAT,
                    "the cache was saved on another kernel layer or other devices");
    return header->n_caches <= MAX_PREFIXES ? INFER_OK : fail_damaged(c, "its counts are impossible");
}

static infer_status read_bases(loader *l, arena *memory) {
    const kv_store *store = l->index->store;
    if (!(l->bases = infer_arena_alloc(memory, (size_t)store->n_layers, sizeof *l->bases)))
        return fail_pool(&l->channel, &store->pool);
    for (int32_t layer = 0; layer < store->n_layers; layer++) {
        const cache_spec *cache = &store->caches[layer];
        const size_t n_bytes = basis_bytes(store, layer);
        if (n_bytes == 0)
            continue;
        const other_basis saved = {
            infer_arena_alloc(memory, 1, n_bytes),
            infer_arena_alloc(memory, (size_t)stored_size(cache->key_type, cache->key_size), sizeof(float))};
        if (!saved.basis || !saved.key)
            return fail_pool(&l->channel, &store->pool);
        TRY(transfer(&l->channel, saved.basis, n_bytes));
        if (memcmp((const char *)saved.basis, (const char *)store->keys[layer].basis, n_bytes) != 0)
            l->bases[layer] = saved;
    }
    return transfer_checksum(&l->channel);
}

static infer_status read_all(loader *l, cache_origin origin, arena *memory) {
    file_header header = {0};
    TRY(read_header(&header, &l->channel, origin));
    TRY(read_bases(l, memory));
    if (!infer_page_buffer_create(&l->channel.buffer, l->index->store, memory))
        return fail_pool(&l->channel, &l->index->store->pool);
    for (uint64_t n = 0; n < header.n_caches; n++)
        TRY(read_cache(l));
    return INFER_OK;
}

infer_status infer_cache_file_read(prefix_index *index, cache_origin origin, cache_bounds bounds,
                                   infer_read_fn *read, void *user, infer_error *error) {
    arena memory = {index->store->pool.allocator};
    loader l = {{NULL, read, user, error}, index, bounds};
    const infer_status status = read_all(&l, origin, &memory);
    for (int32_t n = 0; n < l.n_loaded; n++)
        if (status == INFER_OK)
            infer_prefixes_add(index, l.loaded[n]);
        else
            infer_prefix_release(l.loaded[n], index->store);
    infer_arena_release(&memory);
    return status;
}
