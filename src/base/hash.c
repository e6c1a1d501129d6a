#include "base/hash.h"

#define XXH_INLINE_ALL /* so that hosts have no more to link */
#include <xxhash.h>

uint64_t infer_hash(uint64_t seed, const void *bytes, size_t n_bytes) {
    return XXH3_64bits_withSeed(bytes ? bytes : "", bytes ? n_bytes : 0, seed);
}
