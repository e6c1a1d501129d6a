#include "text/tokenizer/string_index.h"

static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15;
    return hash ^ hash >> 32;
}

static uint64_t load32(const char *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* The last loads overlap, so that short strings, which are most, take no loop. */
static uint64_t hash_string(str key) {
    const char *bytes = key.data;
    size_t n = key.length;
    uint64_t hash = mix(0, n), last = 0;
    for (; n > 8; bytes += 8, n -= 8)
        hash = mix(hash, load32(bytes) | load32(bytes + 4) << 32);
    if (n >= 4)
        last = load32(bytes) | load32(bytes + n - 4) << 32;
    else if (n > 0)
        last = (uint8_t)bytes[0] | (uint8_t)bytes[n / 2] << 8 | (uint8_t)bytes[n - 1] << 16;
    return mix(mix(hash, last), 0);
}

static uint32_t home_slot(const string_index *index, uint64_t hash) {
    return (uint32_t)((hash >> 32) * index->n_slots >> 32);
}

/* The slot that holds `key`, or else the free one where it belongs. */
static inline uint32_t *probe(const string_index *index, str key, uint64_t hash) {
    for (uint32_t at = home_slot(index, hash);; at = at + 1 < index->n_slots ? at + 1 : 0) {
        uint32_t slot = index->slots[at];
        if (slot == 0 || ((slot ^ (uint32_t)hash) <= index->position_mask &&
                          str_equal(index->strings[(slot & index->position_mask) - 1], key)))
            return &index->slots[at];
    }
}

bool infer_string_index_build(string_index *index, const str *strings, size_t n_strings, arena *memory) {
    *index = (string_index){.strings = strings, .n_slots = (uint32_t)(n_strings + n_strings / 2 + 1)};
    while (index->position_mask < n_strings)
        index->position_mask = 2 * index->position_mask + 1;
    index->slots = infer_arena_alloc(memory, index->n_slots, sizeof *index->slots);
    if (!index->slots)
        return false;
    for (uint32_t i = 0; i < n_strings; i++) {
        uint64_t hash = hash_string(strings[i]);
        uint32_t *slot = probe(index, strings[i], hash);
        if (*slot == 0)
            *slot = ((uint32_t)hash & ~index->position_mask) | (i + 1);
    }
    return true;
}

int32_t infer_string_index_find(const string_index *index, str key) {
    return (int32_t)(*probe(index, key, hash_string(key)) & index->position_mask) - 1;
}
