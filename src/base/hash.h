/* A fast hash, for telling contents apart and finding damage. It is no defence against a forger. */
#ifndef INFER_BASE_HASH_H
#define INFER_BASE_HASH_H

#include <stddef.h>
#include <stdint.h>

/* XXH3. To hash several pieces, seed each with the hash of the one before. */
uint64_t infer_hash(uint64_t seed, const void *bytes, size_t n_bytes);

#endif
