#include "kv/prefixes.h"

#include <string.h>

#include "base/memory.h"
#include "integers.h"

static bool have_same_adapters(const kv_adapters *a, const kv_adapters *b) {
    for (int32_t i = 0; i < MAX_ADAPTERS; i++)
        if (a->hashes[i] != b->hashes[i] || a->scales[i] != b->scales[i])
            return false;
    return true;
}

int32_t infer_prefix_count_common(const kv_losses *losses, kv_text a, kv_text b, int32_t limit) {
    if (!have_same_adapters(&a.adapters, &b.adapters))
        return 0;
    /* A choice of pages is not kept, and sparse rows are not those of a prompt. */
    if (losses->skips_pages || losses->skips_neurons)
        limit = min_i32(limit, min_i32(a.n_context, b.n_context));
    int32_t n = 0;
    while (n < limit && a.tokens[n] == b.tokens[n])
        n++;
    return n;
}

void infer_prefix_consider(prefix_match *match, const kv_losses *losses, const kv_prefix *candidate,
                           kv_text text, int32_t max_tokens) {
    const int32_t limit = min_i32(max_tokens, infer_kv_length(candidate->sequence));
    int32_t n = infer_prefix_count_common(losses, text, candidate->text, limit);
    match->n_common = n > match->n_common ? n : match->n_common;
    n = infer_eviction_resumable(&losses->eviction, candidate->sequence, text, n);
    if (n > 0 && n >= match->n_reusable && infer_kv_can_roll_back(candidate->sequence, n)) {
        match->sequence = candidate->sequence;
        match->n_reusable = n;
    }
}

prefix_match infer_prefixes_find(const prefix_index *index, kv_text text, int32_t max_tokens) {
    prefix_match match = {0};
    for (int32_t i = 0; i < index->n_prefixes; i++)
        infer_prefix_consider(&match, &index->losses, &index->prefixes[i], text, max_tokens);
    return match;
}

static kv_prefix take_out(prefix_index *index, int32_t i) {
    const kv_prefix prefix = index->prefixes[i];
    memmove(&index->prefixes[i], &index->prefixes[i + 1], (size_t)(--index->n_prefixes - i) * sizeof prefix);
    return prefix;
}

void infer_prefix_release(kv_prefix prefix, const kv_store *store) {
    infer_kv_free(prefix.sequence);
    infer_release(store->pool.allocator, (void *)prefix.text.tokens);
}

static void drop(prefix_index *index, int32_t i) {
    infer_prefix_release(take_out(index, i), index->store);
}

void infer_prefixes_touch(prefix_index *index, const kv_sequence *sequence, const void *owner,
                          int32_t n_tokens) {
    for (int32_t i = 0; i < index->n_prefixes; i++)
        if (index->prefixes[i].sequence == sequence) {
            kv_prefix prefix = take_out(index, i);
            prefix.is_borrowed |= owner != prefix.owner;
            if (owner) {
                prefix.owner = owner;
                prefix.n_owned = n_tokens;
            }
            index->prefixes[index->n_prefixes++] = prefix;
            return;
        }
}

/* Whether `a` gives the text of `b` as much as `b` itself does. */
static bool covers(const prefix_index *index, const kv_prefix *a, const kv_prefix *b) {
    prefix_match from_a = {0}, from_b = {0};
    infer_prefix_consider(&from_a, &index->losses, a, b->text, infer_kv_length(b->sequence));
    if (from_a.n_reusable > 0)
        infer_prefix_consider(&from_b, &index->losses, b, b->text, INT32_MAX);
    return from_a.n_reusable > 0 && from_a.n_reusable >= from_b.n_reusable;
}

void infer_prefixes_add(prefix_index *index, kv_prefix prefix) {
    for (int32_t i = index->n_prefixes; i-- > 0;)
        if (covers(index, &prefix, &index->prefixes[i]))
            drop(index, i);
    const kv_sequence *better = NULL;
    for (int32_t i = 0; i < index->n_prefixes; i++)
        better = covers(index, &index->prefixes[i], &prefix) ? index->prefixes[i].sequence : better;
    if (better || infer_kv_length(prefix.sequence) == 0) {
        infer_prefixes_touch(index, better, prefix.owner, prefix.n_owned);
        infer_prefix_release(prefix, index->store);
        return;
    }
    if (index->n_prefixes == MAX_PREFIXES)
        drop(index, 0);
    infer_kv_set_idle(prefix.sequence);
    index->prefixes[index->n_prefixes++] = prefix;
}

void infer_prefixes_add_copy(prefix_index *index, kv_prefix prefix) {
    const size_t length = (size_t)infer_kv_length(prefix.sequence);
    infer_token *tokens = infer_alloc(index->store->pool.allocator, length, sizeof *tokens);
    const kv_prefix copy = {tokens ? infer_kv_fork(prefix.sequence) : NULL,
                            {tokens, prefix.text.n_context, prefix.text.adapters},
                            prefix.owner,
                            (int32_t)length};
    if (!copy.sequence) {
        infer_prefix_release(copy, index->store);
        return;
    }
    memcpy(tokens, prefix.text.tokens, length * sizeof *tokens);
    infer_prefixes_add(index, copy);
}

void infer_prefixes_disown(prefix_index *index, const void *owner) {
    for (kv_prefix *prefix = index->prefixes; prefix < index->prefixes + index->n_prefixes; prefix++)
        prefix->owner = prefix->owner == owner ? NULL : prefix->owner;
}

void infer_prefixes_let_go(prefix_index *index, const void *owner, uint64_t max_idle_bytes) {
    for (int32_t i = index->n_prefixes; i-- > 0;) {
        const kv_prefix *prefix = &index->prefixes[i];
        if (prefix->owner == owner &&
            (!prefix->is_borrowed ||
             infer_kv_bytes_at(index->store, infer_kv_length(prefix->sequence)) > max_idle_bytes))
            drop(index, i);
    }
    infer_prefixes_disown(index, owner);
}

static int32_t count_spared(const kv_prefix *prefix, bool spares_owned) {
    return spares_owned && prefix->owner ? prefix->n_owned : 0;
}

bool infer_prefixes_reclaim(prefix_index *index, uint64_t n_bytes, bool spares_owned) {
    int32_t i = 0;
    while (i < index->n_prefixes &&
           count_spared(&index->prefixes[i], spares_owned) >= infer_kv_length(index->prefixes[i].sequence))
        i++;
    if (i == index->n_prefixes)
        return false;
    kv_sequence *sequence = index->prefixes[i].sequence;
    const uint64_t row_bytes = infer_kv_bytes_at(index->store, PAGE_SLOTS);
    const uint64_t n_pages = (uint64_t)(infer_kv_length(sequence) + PAGE_SLOTS - 1) / PAGE_SLOTS;
    const uint64_t n_cut = row_bytes > 0 ? (n_bytes - 1) / row_bytes + 1 : n_pages;
    const int32_t length = max_i32(n_cut < n_pages ? (int32_t)(n_pages - n_cut) * PAGE_SLOTS : 0,
                                   count_spared(&index->prefixes[i], spares_owned));
    if (length > 0 && infer_kv_can_roll_back(sequence, length))
        infer_kv_roll_back(sequence, length);
    else
        drop(index, i);
    return true;
}

void infer_prefixes_clear(prefix_index *index) {
    while (index->n_prefixes > 0)
        drop(index, index->n_prefixes - 1);
}
