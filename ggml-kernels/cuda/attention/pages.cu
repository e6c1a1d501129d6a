/* The host's view of a page: its size, and its slots as records. */
#include "cuda/attention/job.cuh"
#include "cuda/backend.cuh"

namespace infer {
namespace {

int32_t part_bytes(row_type type, int32_t size) {
    return PAGE_SLOTS * stored_bytes(type, round_up(size, STRIP_DIMS));
}

/* Calls copy(offset in the page, offset in the record, bytes) for each piece of a slot's key or value. */
template <class Copier>
void visit_row(int32_t in_page, int32_t in_record, row_type type, int32_t size, int32_t slot, Copier &copy) {
    for (int32_t dim = 0; type == ROW_F16 && dim < size; dim += STRIP_DIMS)
        copy(in_page + strip_offset(dim / STRIP_DIMS, slot), in_record + 2 * dim,
             2 * smaller(STRIP_DIMS, size - dim));
    for (int32_t dim = 0; type != ROW_F16 && dim < size; dim += ROW_GROUP) {
        const group_place place = place_of_group(type, dim / ROW_GROUP, slot);
        copy(in_page + place.scale, in_record + stored_bytes(type, dim), 2);
        copy(in_page + place.codes, in_record + stored_bytes(type, dim) + 2, group_code_bytes(type));
    }
}

template <class Copier> void visit_page(const cache_spec &cache, Copier &&copy) {
    const page_layout page = page_layout_of(cache);
    const record_layout fields = record_layout_of(&cache);
    for (int32_t slot = 0, record = 0; slot < PAGE_SLOTS; slot++, record += fields.n_bytes) {
        copy(page.positions_offset + 4 * slot, record, 4);
        visit_row(0, record + fields.key_offset, cache.key_type, cache.key_size, slot, copy);
        if (!cache.is_latent)
            visit_row(page.values_offset, record + fields.value_offset, cache.value_type, cache.value_size,
                      slot, copy);
    }
}

} // namespace

page_layout page_layout_of(const cache_spec &cache) {
    const int32_t key_bytes = part_bytes(cache.key_type, cache.key_size);
    page_layout page = {divide_up(stored_size(cache.key_type, cache.key_size), STRIP_DIMS),
                        divide_up(stored_size(cache.value_type, cache.value_size), STRIP_DIMS),
                        cache.key_type,
                        cache.value_type,
                        key_bytes,
                        key_bytes + part_bytes(cache.value_type, cache.value_size),
                        sketch_size(&cache),
                        cache.is_latent};
    if (cache.is_latent) {
        page.first_value_dim = first_value_dim(&cache) / STRIP_DIMS * STRIP_DIMS;
        page.n_value_strips = page.n_key_strips - page.first_value_dim / STRIP_DIMS;
        page.values_offset = part_bytes(cache.key_type, page.first_value_dim);
        page.positions_offset = key_bytes;
    }
    return page;
}

size_t kv_page_bytes(const cache_spec &cache) {
    const page_layout page = page_layout_of(cache);
    return (size_t)page.sketch_offset() + sketch_bytes(page.sketch_size);
}

void unpack_page(uint8_t *records, const cache_spec *cache, const void *page) {
    if (cache->kind == CACHE_RECURRENT)
        return move_state(reinterpret_cast<float *>(records), static_cast<const float *>(page), *cache,
                          false);
    memset(records, 0, (size_t)PAGE_SLOTS * record_layout_of(cache).n_bytes);
    visit_page(*cache, [&](int32_t in_page, int32_t in_records, int32_t n_bytes) {
        memcpy(records + in_records, static_cast<const uint8_t *>(page) + in_page, n_bytes);
    });
}

void pack_page(void *page, const cache_spec *cache, const uint8_t *records) {
    if (cache->kind == CACHE_RECURRENT)
        return move_state(static_cast<float *>(page), reinterpret_cast<const float *>(records), *cache, true);
    uint8_t *bytes = static_cast<uint8_t *>(memset(page, 0, kv_page_bytes(*cache)));
    visit_page(*cache, [&](int32_t in_page, int32_t in_records, int32_t n_bytes) {
        memcpy(bytes + in_page, records + in_records, n_bytes);
    });
    infer_row_sketch_keys(bytes + page_layout_of(*cache).sketch_offset(), cache, records);
}

} // namespace infer
