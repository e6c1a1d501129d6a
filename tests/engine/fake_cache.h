/* A cache with no model behind it. Each slot and each recurrent state holds a hash of the tokens so far, so a
 * page that is lost, stale or overwritten by another sequence shows at the next step. */
#ifndef INFER_TESTS_FAKE_CACHE_H
#define INFER_TESTS_FAKE_CACHE_H

#include "kv/sequence.h"
#include "support/support.h"

enum {
    MAX_FAKE_LAYERS = 32,
    FAKE_PAGE_BYTES = PAGE_SLOTS * sizeof(uint32_t) /* times the layer's key_size */
};

typedef struct fake_cache {
    backend device; /* first, so that its functions can find the rest */
    compute_device holder;
    const compute_device *devices[MAX_FAKE_LAYERS];
    counting_allocator allocator;
    kv_store store;
} fake_cache;

void fake_cache_init(fake_cache *fake, const cache_spec *caches, int32_t n_layers);

/* Fails the test if a page or an allocation is still held. */
void fake_cache_release(fake_cache *fake);

/* What a backend would do: checks all that tokens[first] can see, then writes `n_rows` more. */
void fake_cache_run(const fake_cache *fake, const page_list *const *lists, const infer_token *tokens,
                    int32_t first, int32_t n_rows);

#endif
