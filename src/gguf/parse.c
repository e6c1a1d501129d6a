/* Parses and checks the header of one file:
 *
 *     "GGUF"  version:u32  n_tensors:u64  n_entries:u64
 *     entries    key:string  type:u32  [item type:u32  n_items:u64]  items
 *     tensors    name:string  n_dims:u32  shape:u64[n_dims]  type:u32  offset:u64
 *     padding, then the tensors' data, from which the offsets count
 *
 * A string is a u64 length and its bytes. Every read goes through `take`, and no count is used to allocate
 * before the rest of the file is known to be long enough for it. */
#include <inttypes.h>

#include "gguf/internal.h"

#define FAIL_CORRUPT(error, ...) FAIL(error, INFER_ERROR_FORMAT, "the file is corrupt: " __VA_ARGS__)

enum {
    MIN_STRING_BYTES = 8,
    MIN_ENTRY_BYTES = MIN_STRING_BYTES + 4 + 1,
    MIN_TENSOR_BYTES = MIN_STRING_BYTES + 4 + 4 + 8
};

/* Leaves room to pad sizes and to add an offset to one without overflow. */
#define MAX_DATA_BYTES (UINT64_C(1) << 60)

typedef struct cursor {
    const uint8_t *data;
    size_t at, n_bytes;
    arena *memory;
    infer_error *error;
} cursor;

static infer_status require(const cursor *c, size_t n_bytes) {
    if (n_bytes <= c->n_bytes - c->at)
        return INFER_OK;
    return FAIL(
        c->error, INFER_ERROR_FORMAT,
        "the file is cut short or corrupt: it has %zu bytes, but its header alone needs at least %zu; "
        "download it again",
        c->n_bytes, c->at + n_bytes);
}

static infer_status take(const void **out, cursor *c, size_t n_bytes) {
    TRY(require(c, n_bytes));
    *out = c->data + c->at;
    c->at += n_bytes;
    return INFER_OK;
}

static infer_status read_bytes(void *out, cursor *c, size_t n_bytes) {
    const void *bytes;
    TRY(take(&bytes, c, n_bytes));
    memcpy(out, bytes, n_bytes);
    return INFER_OK;
}

/* The number of things that follow, each of at least `item_bytes`. */
static infer_status read_count(size_t *out, cursor *c, size_t limit, size_t item_bytes, const char *what) {
    uint64_t count;
    TRY(read_bytes(&count, c, sizeof count));
    if (count > limit)
        return FAIL_CORRUPT(c->error, "byte %zu claims %" PRIu64 " %s, and the limit is %zu",
                            c->at - sizeof count, count, what, limit);
    *out = (size_t)count;
    return require(c, *out * item_bytes);
}

static infer_status read_string(str *out, cursor *c) {
    const void *bytes;
    TRY(read_count(&out->length, c, GGUF_MAX_STRING_BYTES, 1, "bytes of text"));
    TRY(take(&bytes, c, out->length));
    out->data = bytes;
    return INFER_OK;
}

static infer_status read_version(uint32_t *version, cursor *c) {
    size_t n_magic = sizeof GGUF_MAGIC - 1;
    if (c->n_bytes == 0)
        return FAIL(c->error, INFER_ERROR_FORMAT, "the file is empty; download it again");
    if (memcmp(c->data, GGUF_MAGIC, c->n_bytes < n_magic ? c->n_bytes : n_magic) != 0)
        return FAIL(c->error, INFER_ERROR_FORMAT, "%s", infer_gguf_identify(c->data, c->n_bytes));
    const void *magic;
    TRY(take(&magic, c, n_magic));
    TRY(read_bytes(version, c, sizeof *version));
    if (*version == 2 || *version == 3)
        return INFER_OK;
    if (*version == 1)
        return FAIL(c->error, INFER_ERROR_UNSUPPORTED,
                    "GGUF version 1 is obsolete; get a newer conversion of the model");
    if (*version != 0 && (*version & 0xFFFF) == 0)
        return FAIL(c->error, INFER_ERROR_UNSUPPORTED,
                    "the file is big-endian; get the little-endian version of the model");
    return FAIL(c->error, INFER_ERROR_UNSUPPORTED,
                "unknown GGUF version %" PRIu32 " (2 and 3 are supported); the file is corrupt or too new",
                *version);
}

/* ---- Metadata ---- */

static infer_status read_item_type(gguf_entry *entry, cursor *c) {
    uint32_t id;
    TRY(read_bytes(&id, c, sizeof id));
    if (id > GGUF_F64)
        return FAIL_CORRUPT(c->error, "%.*s has the unknown value type %" PRIu32, STR_ARGS(entry->key), id);
    entry->type = (gguf_type)id;
    return INFER_OK;
}

static infer_status read_entry(gguf_entry *entry, cursor *c) {
    TRY(read_string(&entry->key, c));
    TRY(read_item_type(entry, c));
    entry->is_array = entry->type == GGUF_ARRAY;
    entry->n_items = 1;
    if (entry->is_array) {
        TRY(read_item_type(entry, c));
        if (entry->type == GGUF_ARRAY)
            return FAIL(c->error, INFER_ERROR_UNSUPPORTED, "%.*s: arrays of arrays are not supported",
                        STR_ARGS(entry->key));
        TRY(read_count(&entry->n_items, c, GGUF_MAX_ITEMS, entry->type == GGUF_STRING ? MIN_STRING_BYTES : 1,
                       "array items"));
    }
    if (entry->type != GGUF_STRING)
        return take(&entry->numbers, c, entry->n_items * infer_gguf_type_bytes(entry->type));

    str *strings = infer_arena_alloc(c->memory, entry->n_items, sizeof *strings);
    if (!strings)
        return FAIL_MEMORY(c->error, "the metadata");
    entry->strings = strings;
    for (size_t i = 0; i < entry->n_items; i++)
        TRY(read_string(&strings[i], c));
    return INFER_OK;
}

/* The specification allows multiples of 8, and ggml powers of two. */
infer_status infer_gguf_alignment(size_t *out, const gguf_entry *entries, size_t n_entries,
                                  infer_error *error) {
    const gguf_entry *entry = infer_gguf_scan(entries, n_entries, str_from(GGUF_ALIGNMENT_KEY));
    int32_t alignment = GGUF_DEFAULT_ALIGNMENT;
    TRY(infer_gguf_entry_int(&alignment, entry, 1, GGUF_MAX_ALIGNMENT, error));
    if (alignment % 8 != 0 && (alignment & (alignment - 1)) != 0)
        return FAIL(error, INFER_ERROR_FORMAT,
                    GGUF_ALIGNMENT_KEY ": expected a multiple of 8 or a power of two, found %" PRId32,
                    alignment);
    *out = (size_t)alignment;
    return INFER_OK;
}

/* ---- Tensors ---- */

static infer_status fail_type(const char *name, uint32_t id, infer_error *error) {
    bool is_retired = id == 4 || id == 5 || (id >= 31 && id <= 33) || id == 37 || id == 38;
    if (is_retired)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s has the retired tensor type %" PRIu32 "; get a newer quantization of the model", name,
                    id);
    return FAIL(error, INFER_ERROR_UNSUPPORTED,
                "%s has the unknown tensor type %" PRIu32
                "; the file is corrupt, or made for a fork or a newer version of %s",
                name, id, id >= TYPE_W4A8 ? "infer" : "llama.cpp");
}

infer_status infer_gguf_measure(gguf_tensor *tensor, infer_error *error) {
    const type_info *type = tensor->type;
    uint64_t n_weights = 1;
    for (int i = 0; i < GGUF_MAX_DIMS; i++) {
        if (i >= tensor->n_dims)
            tensor->shape[i] = 1;
        /* No type takes more than 8 bytes a weight. */
        if (tensor->shape[i] < 1 || (uint64_t)tensor->shape[i] > MAX_DATA_BYTES / 8 / n_weights)
            return FAIL(error, INFER_ERROR_FORMAT, "%s: dimension %d has the impossible length %" PRId64,
                        tensor->name, i, tensor->shape[i]);
        n_weights *= (uint64_t)tensor->shape[i];
    }
    if (tensor->shape[0] % type->block_size != 0)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "%s: rows of %" PRId64 " weights cannot be %s, whose blocks hold %" PRId32, tensor->name,
                    tensor->shape[0], type->name, type->block_size);
    const uint64_t n_cols = (uint64_t)tensor->shape[0];
    tensor->n_bytes = n_weights / n_cols * type_row_bytes(type, n_cols);
    return INFER_OK;
}

static infer_status read_tensor(gguf_tensor *tensor, uint64_t *offset, cursor *c) {
    str name;
    uint32_t n_dims, type_id;
    TRY(read_string(&name, c));
    if (name.length >= GGUF_MAX_NAME || memchr(name.data, '\0', name.length))
        return FAIL_CORRUPT(c->error, "the tensor name \"%.*s\" has a NUL or more than %d bytes",
                            STR_ARGS(name), GGUF_MAX_NAME - 1);
    memcpy(tensor->name, name.data, name.length);
    TRY(read_bytes(&n_dims, c, sizeof n_dims));
    if (n_dims > GGUF_MAX_DIMS)
        return FAIL_CORRUPT(c->error, "%s has %" PRIu32 " dimensions, and the limit is %d", tensor->name,
                            n_dims, GGUF_MAX_DIMS);
    tensor->n_dims = (int32_t)n_dims;
    TRY(read_bytes(tensor->shape, c, n_dims * sizeof tensor->shape[0]));
    TRY(read_bytes(&type_id, c, sizeof type_id));
    TRY(read_bytes(offset, c, sizeof *offset));
    tensor->type = infer_type_info(type_id);
    return tensor->type ? infer_gguf_measure(tensor, c->error) : fail_type(tensor->name, type_id, c->error);
}

static size_t stored_bytes(const gguf_tensor *tensor) {
    return tensor->n_bytes + type_trailer_bytes(tensor->type);
}

/* Points the tensors at their data. A file that is too short is called cut if the offsets are those of a
 * whole one, and corrupt if an offset lies past all that its tensors could fill. */
static infer_status place_tensors(gguf_part *part, const uint64_t *offsets, size_t alignment, cursor *c) {
    uint64_t start = gguf_padded(c->at, alignment), end = 0, n_filled = 0;
    size_t last = 0;
    for (size_t i = 0; i < part->n_tensors; i++) {
        const gguf_tensor *tensor = &part->tensors[i];
        n_filled += gguf_padded(stored_bytes(tensor), alignment);
        if (offsets[i] > MAX_DATA_BYTES || n_filled > MAX_DATA_BYTES)
            return FAIL_CORRUPT(c->error, "%s lies outside the file", tensor->name);
        if (offsets[i] % alignment != 0)
            return FAIL_CORRUPT(c->error, "the offset of %s is not a multiple of the alignment, %zu",
                                tensor->name, alignment);
        if (offsets[i] + stored_bytes(tensor) > end) {
            end = offsets[i] + stored_bytes(tensor);
            last = i;
        }
    }
    if (part->n_tensors > 0 && start + end > c->n_bytes) {
        if (end > n_filled)
            return FAIL_CORRUPT(c->error, "%s lies outside the file, which has %zu bytes and needs %" PRIu64,
                                part->tensors[last].name, c->n_bytes, start + end);
        return FAIL(c->error, INFER_ERROR_FORMAT,
                    "the file is cut short: expected %" PRIu64 " bytes, found %zu; download it again",
                    start + end, c->n_bytes);
    }
    for (size_t i = 0; i < part->n_tensors; i++)
        part->tensors[i].data = c->data + start + offsets[i];
    return INFER_OK;
}

static int compare_places(const void *a, const void *b) {
    const uint8_t *left = ((const gguf_tensor *)a)->data, *right = ((const gguf_tensor *)b)->data;
    return (left > right) - (left < right);
}

static infer_status check_overlaps(const gguf_part *part, cursor *c) {
    sorted_index by_place;
    if (!infer_index_build(&by_place, part->tensors, part->n_tensors, sizeof *part->tensors, compare_places,
                           c->memory))
        return FAIL_MEMORY(c->error, "the list of tensors");
    for (size_t i = 1; i < by_place.n_items; i++) {
        const gguf_tensor *before = by_place.items[i - 1], *after = by_place.items[i];
        if ((const uint8_t *)before->data + stored_bytes(before) > (const uint8_t *)after->data)
            return FAIL_CORRUPT(c->error, "the data of %s and %s overlap", before->name, after->name);
    }
    return INFER_OK;
}

infer_status infer_gguf_parse(gguf_part *part, arena *memory, infer_error *error) {
    cursor c = {part->contents.data, 0, part->contents.n_bytes, memory, error};
    TRY(read_version(&part->version, &c));
    TRY(read_count(&part->n_tensors, &c, GGUF_MAX_TENSORS, MIN_TENSOR_BYTES, "tensors"));
    TRY(read_count(&part->n_entries, &c, GGUF_MAX_ENTRIES, MIN_ENTRY_BYTES, "keys"));

    part->entries = infer_arena_alloc(memory, part->n_entries, sizeof *part->entries);
    part->tensors = infer_arena_alloc(memory, part->n_tensors, sizeof *part->tensors);
    uint64_t *offsets = infer_arena_alloc(memory, part->n_tensors, sizeof *offsets);
    if (!part->entries || !part->tensors || !offsets)
        return FAIL_MEMORY(error, "the file's header");
    for (size_t i = 0; i < part->n_entries; i++)
        TRY(read_entry(&part->entries[i], &c));
    for (size_t i = 0; i < part->n_tensors; i++)
        TRY(read_tensor(&part->tensors[i], &offsets[i], &c));

    size_t alignment;
    TRY(infer_gguf_alignment(&alignment, part->entries, part->n_entries, error));
    TRY(place_tensors(part, offsets, alignment, &c));
    return check_overlaps(part, &c);
}
