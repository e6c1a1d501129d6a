#include "cuda/batch.cuh"

#include "cuda/backend.cuh"

namespace infer {
namespace {

/* ---- Buffers ---- */

enum class home {
    PINNED,
    GPU
};

void release(growing_buffer &buffer, home where) {
    if (buffer.data)
        fault_of(where == home::PINNED ? cudaFreeHost(buffer.data) : cudaFree(buffer.data));
    buffer = {};
}

/* Returns whether the contents are lost. */
bool reserve(step &s, batch_mirror &mirror, growing_buffer &buffer, home where, size_t n_bytes) {
    constexpr size_t MIN_BYTES = 4096;
    if (n_bytes <= buffer.n_bytes || s.fault)
        return false;
    release(buffer, where);
    mirror.has_moved = true;
    n_bytes = larger(2 * n_bytes, MIN_BYTES);
    void *memory = nullptr;
    s.check(where == home::PINNED ? cudaMallocHost(&memory, n_bytes) : cudaMalloc(&memory, n_bytes));
    if (!s.fault)
        buffer = {(uint8_t *)memory, n_bytes};
    return true;
}

void send_new_pages(step &s, batch_mirror &mirror, const step_batch &batch) {
    if (reserve(s, mirror, mirror.page_memory, home::GPU, batch.n_pages * sizeof(void *)))
        mirror.n_pages = 0;
    void **table = (void **)mirror.page_memory.data;
    s.batch.page_memory = table;
    if (s.fault || batch.n_pages <= mirror.n_pages)
        return;
    s.check(cudaMemcpyAsync(table + mirror.n_pages, batch.page_memory + mirror.n_pages,
                            (batch.n_pages - mirror.n_pages) * sizeof(void *), cudaMemcpyHostToDevice,
                            s.stream));
    mirror.n_pages = batch.n_pages;
}

/* ---- Lists ---- */

int32_t count_lists(const cache_spec &cache) {
    return cache.kind == CACHE_RECURRENT ? 1 : cache.n_heads;
}

int32_t count_pages(const cache_spec &cache, const page_list &list, int32_t n_rows) {
    return cache.kind == CACHE_RECURRENT ? 1
                                         : divide_up(list.end_slot - list.first_slot + n_rows, PAGE_SLOTS);
}

/* Calls visit(list, n_pages) for the lists of a layer, in the order of step::lists. */
template <class Visitor>
void visit_lists(const program &p, const step_batch &batch, int32_t layer, Visitor &&visit) {
    const cache_spec cache = p.caches[layer];
    for (int32_t i = 0; i < batch.n_segments; i++) {
        const page_list *lists = batch.segments[i].lists[layer];
        const int32_t n_rows = batch.segments[i].n_rows;
        for (int32_t head = 0; head < count_lists(cache); head++)
            visit(lists[head], count_pages(cache, lists[head], n_rows));
    }
}

struct list_totals {
    size_t n_lists, n_pages;
};

list_totals choose_layers(batch_mirror &mirror, const program &p, const step_batch &batch) {
    for (int32_t layer = 0; layer < mirror.n_layers; layer++)
        mirror.layers[layer] = {};
    list_totals totals = {};
    for (const op *node = first_op_of(&p, &batch); node < end_op_of(&p, &batch); node++) {
        const int32_t layer = cache_layer(node);
        if (!uses_cache(node) || mirror.layers[layer].is_used)
            continue;
        mirror.layers[layer].is_used = true;
        visit_lists(p, batch, layer, [&](const page_list &, int32_t n_pages) {
            totals = {totals.n_lists + 1, totals.n_pages + n_pages};
        });
    }
    return totals;
}

/* ---- Packs ---- */

constexpr int32_t MIN_SHARED_PAGES = 8;

/* What the members of a pack have in common, or -1. Pages are shared from the start on. */
int32_t pack_key(const batch_segment &segment, int32_t layer) {
    const page_list &list = segment.lists[layer][0];
    return list.choice || list.end_slot < MIN_SHARED_PAGES * PAGE_SLOTS ? -1
                                                                        : list.pages[MIN_SHARED_PAGES - 1];
}

/* The host's side of device_batch's arrays. */
struct pack_table {
    int32_t *rows;
    device_segment *packs;
    int32_t n_packs, n_rows;
};

void find_packs(pack_table &table, const step_batch &batch, int32_t layer) {
    for (int32_t leader = 0; leader < batch.n_segments; leader++) {
        const int32_t key = pack_key(batch.segments[leader], layer);
        int32_t n_members = 0;
        for (int32_t i = 0; i < batch.n_segments && key >= 0; i++) {
            if (pack_key(batch.segments[i], layer) != key)
                continue;
            if (i < leader) /* it has been packed already */
                break;
            table.rows[table.n_rows + n_members++] = i;
        }
        if (n_members > 1) {
            table.packs[table.n_packs++] = {table.n_rows, n_members};
            table.n_rows += n_members;
        }
    }
}

int32_t count_shared_pages(const page_list &a, const page_list &b, int32_t limit) {
    limit = smaller(limit, smaller(a.end_slot, b.end_slot) / PAGE_SLOTS);
    int32_t n = 0;
    while (n < limit && a.pages[n] == b.pages[n])
        n++;
    return n;
}

/* `lists` is a full layer's [segment][head]. */
void mark_shared_pages(device_list *lists, const pack_table &table, const step_batch &batch, int32_t layer,
                       int32_t n_heads) {
    for (const device_segment *pack = table.packs; pack < table.packs + table.n_packs; pack++)
        for (int32_t head = 0; head < n_heads; head++) {
            const int32_t *rows = table.rows + pack->first_row;
            int32_t n_shared = INT32_MAX;
            for (int32_t i = 1; i < pack->n_rows; i++)
                n_shared = count_shared_pages(batch.segments[rows[0]].lists[layer][head],
                                              batch.segments[rows[i]].lists[layer][head], n_shared);
            for (int32_t i = 0; i < pack->n_rows; i++)
                lists[rows[i] * n_heads + head].n_shared = n_shared;
        }
}

/* ---- Writing ---- */

/* Cuts the same arrays from both buffers. */
struct batch_writer {
    batch_mirror &mirror;
    size_t offset;

    template <class T> T *append(const T *&on_device, size_t count) {
        offset = round_up(offset, alignof(T));
        on_device = (const T *)(mirror.on_device.data + offset);
        T *pinned = (T *)(mirror.pinned.data + offset);
        offset += count * sizeof(T);
        return pinned;
    }

    /* A batch may lack what its ops do not read. */
    const int32_t *append_copy(const int32_t *items, int32_t count) {
        const int32_t *on_device;
        int32_t *pinned = append(on_device, count);
        if (items)
            memcpy(pinned, items, count * sizeof *items);
        return on_device;
    }
};

bool has_adapters(const step_batch &batch) {
    for (int32_t i = 0; i < batch.n_segments; i++)
        if (batch.segments[i].adapters)
            return true;
    return false;
}

size_t mix_bytes(const step_batch &batch) {
    return has_adapters(batch) ? alignof(device_mix) + batch.n_segments * sizeof(device_mix) : 0;
}

size_t row_bytes(const step_batch &batch) {
    return mix_bytes(batch) + round_up((4 * (size_t)batch.n_rows + batch.n_selected) * sizeof(int32_t) +
                                           round_up(batch.n_rows * sizeof(bool), sizeof(int32_t)) +
                                           batch.n_segments * (3 * sizeof(device_segment) + sizeof(int32_t)),
                                       alignof(device_list));
}

void write_rows(batch_writer &writer, device_batch &out, const step_batch &batch) {
    out.tokens = writer.append_copy(batch.tokens, batch.n_rows);
    out.positions = writer.append_copy(batch.positions, batch.n_rows);
    out.token_types = writer.append_copy(batch.token_types, batch.n_rows);
    out.selected_rows = writer.append_copy(batch.selected_rows, batch.n_selected);
    out.n_rows = batch.n_rows;
    out.n_segments = batch.n_segments;
    int32_t *row_segments = writer.append(out.row_segments, batch.n_rows);
    device_segment *segments = writer.append(out.segments, batch.n_segments);
    for (int32_t i = 0; i < batch.n_segments; i++) {
        segments[i] = {batch.segments[i].first_row, batch.segments[i].n_rows};
        for (int32_t row = 0; row < segments[i].n_rows; row++)
            row_segments[segments[i].first_row + row] = i;
    }
}

void write_selected_segments(batch_writer &writer, device_batch &out, const step_batch &batch) {
    device_segment *ranges = writer.append(out.selected_segments, batch.n_segments);
    const int32_t n_selected = batch.selected_rows ? batch.n_selected : 0;
    for (int32_t i = 0, next = 0; i < batch.n_segments; i++) {
        const int32_t first = next, end_row = batch.segments[i].first_row + batch.segments[i].n_rows;
        while (next < n_selected && batch.selected_rows[next] < end_row)
            next++;
        ranges[i] = {first, next - first};
    }
}

void write_marks(batch_writer &writer, step &s, const step_batch &batch) {
    bool *marks = writer.append(s.batch.is_sparse, batch.n_rows);
    for (int32_t row = 0; row < batch.n_rows; row++) {
        marks[row] = batch.is_sparse && batch.is_sparse[row];
        s.has_sparse_rows |= marks[row];
    }
}

void write_mixes(batch_writer &writer, step &s, const step_batch &batch) {
    device_mix *mixes = writer.append(s.batch.mixes, batch.n_segments);
    for (int32_t i = 0; i < batch.n_segments; i++) {
        const adapter_mix *mix = batch.segments[i].adapters;
        mixes[i].count = mix ? mix->count : 0;
        for (int32_t j = 0; j < mixes[i].count; j++) {
            mixes[i].terms[j] = mix->parts[j][s.program->part].on_device;
            mixes[i].scales[j] = mix->scales[j];
        }
    }
}

/* By the first full layer that the step uses. */
pack_table write_packs(batch_writer &writer, step &s, const step_batch &batch) {
    pack_table table = {writer.append(s.batch.packed_rows, batch.n_segments),
                        writer.append(s.batch.packs, batch.n_segments)};
    for (int32_t layer = 0; layer < writer.mirror.n_layers && batch.n_segments == batch.n_rows; layer++)
        if (writer.mirror.layers[layer].is_used && s.program->caches[layer].kind == CACHE_FULL) {
            find_packs(table, batch, layer);
            break;
        }
    s.batch.n_packs = table.n_packs;
    s.batch.n_packed_rows = table.n_rows;
    return table;
}

/* Returns how much of the buffer has to be sent. Page ids are most of it, but in decoding they change only
 * once in PAGE_SLOTS steps. */
size_t write_lists(batch_writer &writer, step &s, const step_batch &batch, size_t n_lists) {
    batch_mirror &mirror = writer.mirror;
    const pack_table packs = write_packs(writer, s, batch);
    const device_list *lists_on_device;
    device_list *const lists = writer.append(lists_on_device, n_lists), *next = lists;
    int32_t *const page_ids = writer.append(s.batch.page_ids, 0);
    size_t end = writer.offset, changed_end = end;
    int32_t first_page = 0;
    for (int32_t layer = 0; layer < mirror.n_layers; layer++) {
        if (!mirror.layers[layer].is_used)
            continue;
        device_list *const of_layer = next;
        mirror.layers[layer].lists = lists_on_device + (next - lists);
        visit_lists(*s.program, batch, layer, [&](const page_list &list, int32_t n_pages) {
            const size_t n_bytes = n_pages * sizeof *page_ids;
            end += n_bytes;
            if (end > mirror.n_equal_bytes || memcmp(page_ids + first_page, list.pages, n_bytes) != 0) {
                memcpy(page_ids + first_page, list.pages, n_bytes);
                changed_end = end;
            }
            const int32_t n_chosen = count_chosen_pages(s.program->caches[layer].sparsity, n_pages);
            *next++ = {first_page, list.first_slot, list.end_slot, n_chosen, 0, list.queries, list.choice};
            first_page += n_pages;
        });
        if (s.program->caches[layer].kind == CACHE_FULL)
            mark_shared_pages(of_layer, packs, batch, layer, s.program->caches[layer].n_heads);
    }
    return changed_end;
}

} // namespace

device_fault open_mirror(batch_mirror &mirror, const gpu &device, const program &p) {
    for (const op *node = p.ops; node < p.ops + p.n_ops; node++)
        if (uses_cache(node))
            mirror.n_layers = larger(mirror.n_layers, cache_layer(node) + 1);
    mirror.layers = allocate_zeros<mirrored_layer>(device.memory, larger(mirror.n_layers, 1));
    return mirror.layers ? nullptr : NO_HOST_MEMORY;
}

void close_mirror(batch_mirror &mirror, const gpu &device) {
    release(mirror.pinned, home::PINNED);
    release(mirror.on_device, home::GPU);
    release(mirror.page_memory, home::GPU);
    release(mirror.top, home::PINNED);
    release_host(device.memory, mirror.layers);
}

void send_batch(step &s, batch_mirror &mirror, const step_batch &batch) {
    const list_totals totals = choose_layers(mirror, *s.program, batch);
    const size_t n_bytes =
        row_bytes(batch) + totals.n_lists * sizeof(device_list) + totals.n_pages * sizeof(int32_t);
    if (reserve(s, mirror, mirror.pinned, home::PINNED, n_bytes))
        mirror.n_equal_bytes = 0;
    if (reserve(s, mirror, mirror.on_device, home::GPU, n_bytes))
        mirror.n_equal_bytes = 0;
    if (batch.top)
        reserve(s, mirror, mirror.top, home::PINNED,
                (size_t)batch.n_selected * batch.n_top * sizeof(top_logit));
    send_new_pages(s, mirror, batch);
    if (s.fault || n_bytes == 0)
        return;

    batch_writer writer = {mirror, 0};
    write_rows(writer, s.batch, batch);
    write_selected_segments(writer, s.batch, batch);
    write_marks(writer, s, batch);
    if (has_adapters(batch))
        write_mixes(writer, s, batch);
    const size_t n_changed = write_lists(writer, s, batch, totals.n_lists);
    s.check(cudaMemcpyAsync(mirror.on_device.data, mirror.pinned.data, n_changed, cudaMemcpyHostToDevice,
                            s.stream));
    mirror.n_equal_bytes = larger(mirror.n_equal_bytes, n_changed);
}

} // namespace infer
