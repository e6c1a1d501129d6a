/* A page of the CPU's cache:  keys | values | positions i32[32] | sketch, with sparsity.
 *
 *     F16 keys     [2][key_size][16]     transposed, in two halves of 16 slots
 *     F16 values   [strips][32][16]      cut into strips of 16 dimensions
 *
 * So both products broadcast one float against one run of 16 after another. Quantized rows have the same
 * runs, and for each group of 32 dimensions
 *
 *     scales f16[32 slots] | block | block
 *
 * A block is 32 runs of signed codes: one half of the slots for keys, and one strip for values. With 4 bits,
 * run k has the low nibbles of 16 bytes, and run k + 16 their high ones.
 *
 * A latent page has no values. Their part of the layout then describes a copy, made when it is needed. */
#ifndef INFER_CPU_PAGE_H
#define INFER_CPU_PAGE_H

#include "cache_rows.h"

enum {
    STRIP = 16,
    BLOCK_CODES = ROW_GROUP * STRIP,
    GROUP_SCALES_BYTES = PAGE_SLOTS * 2
};

_Static_assert((int)ROW_GROUP == PAGE_SLOTS, "keys and values have blocks of one shape");

typedef struct page_part {
    row_type type;
    int32_t size; /* as stored */
    int32_t offset, group_bytes;
} page_part;

typedef struct page_layout {
    page_part keys, values;
    int32_t positions_offset, sketch_offset, sketch_size, n_bytes;
    int32_t latent_bytes; /* of that copy, or 0 */
} page_layout;

static inline int32_t block_offset_in_group(const page_part *part, int32_t block) {
    return GROUP_SCALES_BYTES + block * STRIP * group_code_bytes(part->type);
}

static inline page_part page_part_of(row_type type, int32_t size, int32_t offset) {
    return (page_part){type, stored_size(type, size), offset, PAGE_SLOTS * stored_bytes(type, ROW_GROUP)};
}

static inline page_layout page_layout_of(const cache_spec *cache) {
    const page_part keys = page_part_of(cache->key_type, cache->key_size, 0);
    const int32_t key_bytes = PAGE_SLOTS * stored_bytes(keys.type, keys.size);
    const page_part values = cache->is_latent ? page_part_of(keys.type, keys.size - first_value_dim(cache), 0)
                                              : page_part_of(cache->value_type, cache->value_size, key_bytes);
    const int32_t value_bytes =
        PAGE_SLOTS * stored_bytes(values.type, (int32_t)align_up((size_t)values.size, STRIP));
    const int32_t positions = key_bytes + (cache->is_latent ? 0 : value_bytes);
    const int32_t sketch = positions + PAGE_SLOTS * (int32_t)sizeof(int32_t);
    return (page_layout){keys,
                         values,
                         positions,
                         sketch,
                         sketch_size(cache),
                         sketch + sketch_bytes(sketch_size(cache)),
                         cache->is_latent ? value_bytes : 0};
}

/* A page must be zeroed before its first slot, since kernels read whole strips. */
void infer_cpu_put_slot(uint8_t *page, const cache_spec *cache, int32_t slot, const uint8_t *record);

/* The backend table's entries, for keys and values. */
void infer_cpu_unpack_page(uint8_t *records, const cache_spec *cache, const void *page);
void infer_cpu_pack_page(void *page, const cache_spec *cache, const uint8_t *records);

/* From the keys of a latent page. */
void infer_cpu_extract_values(uint8_t *values, const page_layout *layout, const uint8_t *page);

#endif
