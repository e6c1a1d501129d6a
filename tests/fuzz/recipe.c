#include "fuzz/recipe.h"

#include <stdlib.h>

enum {
    MAX_DATA_BYTES = 256 << 10,
    MAX_TENSORS = 256
};

typedef struct kitchen {
    gguf_writer *writer;
    char *values[MAX_TENSORS]; /* of each tensor, or NULL */
} kitchen;

static size_t count_fields(const char *fields) {
    size_t n = fields != NULL;
    for (; fields && (fields = strchr(fields, '\t')); fields++)
        n++;
    return n;
}

static void read_item(void *out, gguf_type type, const char *field) {
    if (type == GGUF_STRING)
        *(str *)out = str_from(field);
    else if (type == GGUF_F32)
        *(float *)out = strtof(field, NULL);
    else if (type == GGUF_F64)
        *(double *)out = strtod(field, NULL);
    else
        memcpy(out, &(long long){strtoll(field, NULL, 10)}, infer_gguf_type_bytes(type));
}

static void *read_items(size_t *n_items, gguf_type type, char *fields) {
    const size_t item_bytes = type == GGUF_STRING ? sizeof(str) : infer_gguf_type_bytes(type);
    *n_items = count_fields(fields);
    char *items = scratch_memory(*n_items, item_bytes);
    for (char *item = items; fields; item += item_bytes)
        read_item(item, type, strsep(&fields, "\t"));
    return items;
}

static bool add_key(kitchen *k, const char *key, const char *type_name, char *fields) {
    const bool is_array = *type_name == '[';
    for (gguf_type type = 0; type <= GGUF_F64; type++) {
        if (type == GGUF_ARRAY || strcmp(type_name + is_array, infer_gguf_type_name(type)) != 0)
            continue;
        size_t n_items;
        const void *items = read_items(&n_items, type, fields);
        if (is_array)
            infer_gguf_set_array(k->writer, key, type, items, n_items);
        else if (n_items > 0)
            infer_gguf_set_scalar(k->writer, key, type, items);
        return true;
    }
    return false;
}

static void add_tensor(kitchen *k, const char *name, const type_info *type, char *fields) {
    size_t index, n_dims;
    infer_gguf_writer_tensors(&index, k->writer);
    if (!type || !fields || index == MAX_TENSORS)
        return;
    const int64_t *shape = read_items(&n_dims, GGUF_I64, strsep(&fields, "="));
    n_dims -= fields && *fields == '\t';
    k->values[index] = fields && *fields ? fields + 1 : NULL;
    if (n_dims <= GGUF_MAX_DIMS)
        infer_gguf_add_tensor(k->writer, name, type, (int32_t)n_dims, shape);
}

/* As the high byte of any float, each of these makes a number below 1. */
static const uint8_t *noise(void) {
    static uint8_t bytes[MAX_DATA_BYTES];
    for (uint32_t i = bytes[0] ? MAX_DATA_BYTES : 0, state = 1; i < MAX_DATA_BYTES; i++) {
        state = state * 1664525 + 1013904223;
        bytes[i] = (uint8_t)(0x30 | (state >> 24 & 0x8B));
    }
    return bytes;
}

static const void *make_data(const gguf_tensor *tensor, char *fields, uint8_t filler) {
    if (!fields || tensor->type->type != TYPE_F32)
        return filler ? memset(scratch_memory(tensor->n_bytes, 1), filler, tensor->n_bytes) : noise();
    size_t n_values;
    const float *values = read_items(&n_values, GGUF_F32, fields);
    float *data = scratch_memory(tensor->n_bytes, 1);
    for (size_t i = 0; i < tensor->n_bytes / sizeof *data; i++)
        data[i] = values[i % n_values];
    return data;
}

static bool is_small(const gguf_tensor *tensors, size_t n_tensors) {
    size_t n_bytes = 0;
    for (size_t i = 0; i < n_tensors && n_bytes <= MAX_DATA_BYTES; i++)
        n_bytes += tensors[i].n_bytes;
    return n_bytes <= MAX_DATA_BYTES;
}

infer_status append_to_small_file(void *buffer, const void *bytes, size_t n_bytes, infer_error *error) {
    if (((str_buffer *)buffer)->length + n_bytes > 2 * (size_t)MAX_DATA_BYTES)
        return FAIL(error, INFER_ERROR_IO, "the file is too large to fuzz with");
    return infer_gguf_sink_buffer(buffer, bytes, n_bytes, error);
}

static infer_status write_all(str_buffer *out, const kitchen *k, uint8_t filler, infer_error *error) {
    size_t n_tensors;
    const gguf_tensor *tensors = infer_gguf_writer_tensors(&n_tensors, k->writer);
    if (!is_small(tensors, n_tensors))
        return FAIL(error, INFER_ERROR_IO, "the tensors are too large to fuzz with");
    TRY(infer_gguf_write_header(k->writer, append_to_small_file, out, error));
    for (size_t i = 0; i < n_tensors; i++)
        TRY(infer_gguf_write_data(k->writer, make_data(&tensors[i], k->values[i], filler), tensors[i].n_bytes,
                                  error));
    return infer_gguf_write_end(k->writer, error);
}

test_path cook_file(const char *name, str text, uint8_t filler) {
    if (!str_starts_with(text, str_from("#recipe\n")))
        return put_file(name, text);
    kitchen k = {0};
    infer_error error;
    assert_ok(infer_gguf_writer_create(&k.writer, fuzz_allocator, &error), error);
    for (char *lines = scratch_string(text), *fields; (fields = strsep(&lines, "\n"));) {
        const char *subject = strsep(&fields, "\t"), *type_name = strsep(&fields, "\t");
        if (type_name && !add_key(&k, subject, type_name, fields))
            add_tensor(&k, subject, infer_type_named(type_name), fields);
    }
    str_buffer file = {0};
    const bool is_written = succeeded(write_all(&file, &k, filler, &error), &error);
    const test_path path = put_file(name, is_written ? (str){file.data, file.length} : str_from(""));
    infer_str_release(&file);
    infer_gguf_writer_free(k.writer);
    return path;
}
