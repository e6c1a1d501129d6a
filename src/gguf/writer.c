/* Writes version 3, in the layout that parse.c describes, with no gaps between tensors but their padding. */
#include "gguf/writer.h"

#include "gguf/internal.h"

struct gguf_writer {
    arena memory;
    infer_error fault;
    gguf_entry *entries;
    size_t n_entries, entries_capacity;
    gguf_tensor *tensors;
    size_t n_tensors, tensors_capacity;

    gguf_sink_fn *sink; /* NULL until the header is written */
    void *user;
    size_t alignment;
    uint64_t n_written;
    size_t n_tensors_done, n_bytes_done; /* the latter of the tensor under way */
};

infer_status infer_gguf_writer_create(gguf_writer **out, const infer_allocator *allocator,
                                      infer_error *error) {
    *out = infer_alloc(allocator, 1, sizeof **out);
    if (!*out)
        return FAIL_MEMORY(error, "a GGUF writer");
    (*out)->memory.allocator = allocator;
    return INFER_OK;
}

void infer_gguf_writer_free(gguf_writer *writer) {
    if (!writer)
        return;
    infer_release(writer->memory.allocator, writer->entries);
    infer_release(writer->memory.allocator, writer->tensors);
    infer_arena_release(&writer->memory);
    infer_release(writer->memory.allocator, writer);
}

infer_status infer_gguf_writer_status(const gguf_writer *writer, infer_error *error) {
    if (error && writer->fault.status != INFER_OK)
        *error = writer->fault;
    return writer->fault.status;
}

/* ---- Building the header ---- */

static bool accepts_changes(gguf_writer *writer) {
    if (writer->fault.status == INFER_OK && writer->sink)
        infer_error_set(&writer->fault, INFER_ERROR_ARGUMENT, "the GGUF header has already been written");
    return writer->fault.status == INFER_OK;
}

static void *copy_items(arena *memory, const void *items, size_t count, size_t item_bytes) {
    void *copy = infer_arena_alloc(memory, count, item_bytes);
    return copy && count > 0 ? memcpy(copy, items, count * item_bytes) : copy;
}

/* Replaces what the entry points to by copies. */
static bool adopt_entry(arena *memory, gguf_entry *entry) {
    entry->key.data = copy_items(memory, entry->key.data, entry->key.length, 1);
    if (!entry->key.data)
        return false;
    if (entry->type != GGUF_STRING) {
        entry->numbers =
            copy_items(memory, entry->numbers, entry->n_items, infer_gguf_type_bytes(entry->type));
        return entry->numbers != NULL;
    }
    str *strings = copy_items(memory, entry->strings, entry->n_items, sizeof *strings);
    entry->strings = strings;
    for (size_t i = 0; strings && i < entry->n_items; i++) {
        strings[i].data = copy_items(memory, strings[i].data, strings[i].length, 1);
        if (!strings[i].data)
            return false;
    }
    return strings != NULL;
}

static bool within_limits(const gguf_entry *entry) {
    for (size_t i = 0; entry->type == GGUF_STRING && i < entry->n_items; i++)
        if (entry->strings[i].length > GGUF_MAX_STRING_BYTES)
            return false;
    return entry->type != GGUF_ARRAY && entry->n_items <= GGUF_MAX_ITEMS;
}

/* It replaces an entry of the same key among the first `n_rivals`. */
static infer_status store_entry(gguf_writer *writer, gguf_entry entry, size_t n_rivals, infer_error *error) {
    if (!within_limits(&entry))
        return FAIL(error, INFER_ERROR_ARGUMENT, "%.*s: the value is nested, or too large for a GGUF file",
                    STR_ARGS(entry.key));
    if (!adopt_entry(&writer->memory, &entry) ||
        !infer_reserve(writer->memory.allocator, &writer->entries, &writer->entries_capacity,
                       writer->n_entries + 1, sizeof entry))
        return FAIL_MEMORY(error, "the metadata");
    const gguf_entry *old = infer_gguf_scan(writer->entries, n_rivals, entry.key);
    writer->entries[old ? (size_t)(old - writer->entries) : writer->n_entries++] = entry;
    return INFER_OK;
}

void infer_gguf_set_entry(gguf_writer *writer, const gguf_entry *entry) {
    if (accepts_changes(writer))
        store_entry(writer, *entry, writer->n_entries, &writer->fault);
}

void infer_gguf_add_entry(gguf_writer *writer, const gguf_entry *entry) {
    if (accepts_changes(writer))
        store_entry(writer, *entry, 0, &writer->fault);
}

static void set_items(gguf_writer *writer, const char *key, gguf_type type, bool is_array, const void *items,
                      size_t n_items) {
    gguf_entry entry = {str_from(key), type, is_array, n_items};
    if (type == GGUF_STRING)
        entry.strings = items;
    else
        entry.numbers = items;
    infer_gguf_set_entry(writer, &entry);
}

void infer_gguf_set_scalar(gguf_writer *writer, const char *key, gguf_type type, const void *item) {
    set_items(writer, key, type, false, item, 1);
}

void infer_gguf_set_array(gguf_writer *writer, const char *key, gguf_type type, const void *items,
                          size_t n_items) {
    set_items(writer, key, type, true, items, n_items);
}

void infer_gguf_set_u32(gguf_writer *writer, const char *key, uint32_t value) {
    infer_gguf_set_scalar(writer, key, GGUF_U32, &value);
}

void infer_gguf_set_f32(gguf_writer *writer, const char *key, float value) {
    infer_gguf_set_scalar(writer, key, GGUF_F32, &value);
}

void infer_gguf_set_bool(gguf_writer *writer, const char *key, bool value) {
    infer_gguf_set_scalar(writer, key, GGUF_BOOL, &(uint8_t){value});
}

void infer_gguf_set_string(gguf_writer *writer, const char *key, str value) {
    infer_gguf_set_scalar(writer, key, GGUF_STRING, &value);
}

static infer_status store_tensor(gguf_writer *writer, const char *name, const type_info *type, int32_t n_dims,
                                 const int64_t *shape, infer_error *error) {
    size_t name_length = strlen(name);
    if (name_length >= GGUF_MAX_NAME || n_dims < 0 || n_dims > GGUF_MAX_DIMS)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "%s: a tensor has at most %d dimensions and %d bytes of name", name, GGUF_MAX_DIMS,
                    GGUF_MAX_NAME - 1);
    if (type_trailer_bytes(type) > 0)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s: the type %s can be read, but not written", name,
                    type->name);
    gguf_tensor tensor = {.type = type, .n_dims = n_dims};
    memcpy(tensor.name, name, name_length + 1);
    for (int32_t i = 0; i < n_dims; i++)
        tensor.shape[i] = shape[i];
    TRY(infer_gguf_measure(&tensor, error));
    if (!infer_reserve(writer->memory.allocator, &writer->tensors, &writer->tensors_capacity,
                       writer->n_tensors + 1, sizeof tensor))
        return FAIL_MEMORY(error, "the list of tensors");
    writer->tensors[writer->n_tensors++] = tensor;
    return INFER_OK;
}

void infer_gguf_add_tensor(gguf_writer *writer, const char *name, const type_info *type, int32_t n_dims,
                           const int64_t *shape) {
    if (accepts_changes(writer))
        store_tensor(writer, name, type, n_dims, shape, &writer->fault);
}

const gguf_entry *infer_gguf_writer_entries(size_t *n_entries, const gguf_writer *writer) {
    *n_entries = writer->n_entries;
    return writer->entries;
}

const gguf_tensor *infer_gguf_writer_tensors(size_t *n_tensors, const gguf_writer *writer) {
    *n_tensors = writer->n_tensors;
    return writer->tensors;
}

/* ---- Output. After a fault, nothing more reaches the sink. ---- */

infer_status infer_gguf_sink_buffer(void *user, const void *bytes, size_t n_bytes, infer_error *error) {
    return infer_str_append(user, bytes, n_bytes) ? INFER_OK : FAIL_MEMORY(error, "a GGUF file");
}

static void put(gguf_writer *writer, const void *bytes, size_t n_bytes) {
    if (writer->fault.status == INFER_OK && n_bytes > 0)
        writer->fault.status = writer->sink(writer->user, bytes, n_bytes, &writer->fault);
    writer->n_written += n_bytes;
}

static void put_u32(gguf_writer *writer, uint32_t value) {
    put(writer, &value, sizeof value);
}

static void put_u64(gguf_writer *writer, uint64_t value) {
    put(writer, &value, sizeof value);
}

static void put_string(gguf_writer *writer, str text) {
    put_u64(writer, text.length);
    put(writer, text.data, text.length);
}

static void put_padding(gguf_writer *writer) {
    static const uint8_t zeros[256];
    uint64_t end = gguf_padded(writer->n_written, writer->alignment);
    while (writer->n_written < end)
        put(writer, zeros, end - writer->n_written < sizeof zeros ? end - writer->n_written : sizeof zeros);
}

static void put_entry(gguf_writer *writer, const gguf_entry *entry) {
    put_string(writer, entry->key);
    if (entry->is_array)
        put_u32(writer, GGUF_ARRAY);
    put_u32(writer, entry->type);
    if (entry->is_array)
        put_u64(writer, entry->n_items);
    if (entry->type == GGUF_STRING)
        for (size_t i = 0; i < entry->n_items; i++)
            put_string(writer, entry->strings[i]);
    else
        put(writer, entry->numbers, entry->n_items * infer_gguf_type_bytes(entry->type));
}

static infer_status put_header(gguf_writer *writer, infer_error *error) {
    sorted_index by_name; /* built only to refuse a repeated name */
    TRY(infer_gguf_index_tensors(&by_name, writer->tensors, writer->n_tensors, &writer->memory, error));
    TRY(infer_gguf_alignment(&writer->alignment, writer->entries, writer->n_entries, error));

    put(writer, GGUF_MAGIC, sizeof GGUF_MAGIC - 1);
    put_u32(writer, 3);
    put_u64(writer, writer->n_tensors);
    put_u64(writer, writer->n_entries);
    for (size_t i = 0; i < writer->n_entries; i++)
        put_entry(writer, &writer->entries[i]);
    uint64_t offset = 0;
    for (size_t i = 0; i < writer->n_tensors; i++) {
        const gguf_tensor *tensor = &writer->tensors[i];
        put_string(writer, str_from(tensor->name));
        put_u32(writer, (uint32_t)tensor->n_dims);
        put(writer, tensor->shape, (size_t)tensor->n_dims * sizeof tensor->shape[0]);
        put_u32(writer, tensor->type->type);
        put_u64(writer, offset);
        offset += gguf_padded(tensor->n_bytes, writer->alignment);
    }
    put_padding(writer);
    return INFER_OK;
}

infer_status infer_gguf_write_header(gguf_writer *writer, gguf_sink_fn *sink, void *user,
                                     infer_error *error) {
    if (accepts_changes(writer)) {
        writer->sink = sink;
        writer->user = user;
        put_header(writer, &writer->fault);
    }
    return infer_gguf_writer_status(writer, error);
}

infer_status infer_gguf_write_data(gguf_writer *writer, const void *bytes, size_t n_bytes,
                                   infer_error *error) {
    const uint8_t *next = bytes;
    while (n_bytes > 0 && writer->fault.status == INFER_OK) {
        if (!writer->sink || writer->n_tensors_done == writer->n_tensors) {
            infer_error_set(&writer->fault, INFER_ERROR_ARGUMENT, "data for no tensor of the GGUF header");
            break;
        }
        size_t n_missing = writer->tensors[writer->n_tensors_done].n_bytes - writer->n_bytes_done;
        size_t n_taken = n_bytes < n_missing ? n_bytes : n_missing;
        put(writer, next, n_taken);
        next += n_taken;
        n_bytes -= n_taken;
        writer->n_bytes_done += n_taken;
        if (n_taken == n_missing) {
            put_padding(writer);
            writer->n_tensors_done++;
            writer->n_bytes_done = 0;
        }
    }
    return infer_gguf_writer_status(writer, error);
}

infer_status infer_gguf_write_end(gguf_writer *writer, infer_error *error) {
    TRY(infer_gguf_writer_status(writer, error));
    if (!writer->sink)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the GGUF header has not been written");
    if (writer->n_tensors_done < writer->n_tensors)
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s: its data is incomplete",
                    writer->tensors[writer->n_tensors_done].name);
    return INFER_OK;
}
