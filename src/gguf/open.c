/* Opens a model: its first part, the others if it is split, and the overrides on top. */
#include <stdio.h>

#include "gguf/internal.h"

#define SPLIT_SUFFIX "-%05d-of-%05d.gguf"

enum {
    SPLIT_SUFFIX_LENGTH = sizeof "-00001-of-00002.gguf" - 1
};

typedef struct open_file {
    gguf_file view; /* first, so that the caller's pointer is ours too */
    arena memory;
    bool no_mmap;
    bool borrows_contents;
    gguf_part *parts; /* [view.n_parts] */
    size_t parts_capacity;
    sorted_index by_key, by_name;
} open_file;

/* What a part says of the whole. A count below 2 means that the model is not split. */
typedef struct split_keys {
    int32_t index, count, n_tensors;
} split_keys;

static infer_status read_split_key(int32_t *out, const gguf_part *part, const char *key, int32_t max,
                                   infer_error *error) {
    const gguf_entry *entry = infer_gguf_scan(part->entries, part->n_entries, str_from(key));
    return infer_gguf_entry_int(out, entry, 0, max, error);
}

static infer_status add_part(split_keys *split, open_file *self, const char *path, infer_error *error) {
    const infer_allocator *allocator = self->memory.allocator;
    if (!infer_reserve(allocator, &self->parts, &self->parts_capacity, (size_t)self->view.n_parts + 1,
                       sizeof *self->parts))
        return FAIL_MEMORY(error, "the list of parts");
    gguf_part *part = &self->parts[self->view.n_parts++];
    TRY(self->no_mmap ? infer_file_read(&part->contents, path, allocator, error)
                      : infer_file_map(&part->contents, path, error));
    TRY(infer_gguf_parse(part, &self->memory, error));
    self->view.file_bytes += part->contents.n_bytes;
    self->view.n_tensors += part->n_tensors;

    *split = (split_keys){.n_tensors = -1};
    TRY(read_split_key(&split->index, part, "split.no", UINT16_MAX, error));
    TRY(read_split_key(&split->count, part, "split.count", UINT16_MAX, error));
    return read_split_key(&split->n_tensors, part, "split.tensors.count", GGUF_MAX_TENSORS, error);
}

static bool has_split_suffix(const char *path, split_keys split) {
    char suffix[2 * SPLIT_SUFFIX_LENGTH];
    snprintf(suffix, sizeof suffix, SPLIT_SUFFIX, split.index + 1, split.count);
    return str_ends_with(str_from(path), str_from(suffix));
}

/* The path of part `index`, given that of any part. */
static char *copy_part_path(arena *memory, const char *path, int32_t index, int32_t count) {
    size_t length = strlen(path);
    char *copy = infer_arena_alloc(memory, length + 1, 1);
    if (copy) {
        memcpy(copy, path, length + 1);
        if (count > 1)
            sprintf(copy + length - SPLIT_SUFFIX_LENGTH, SPLIT_SUFFIX, (uint16_t)(index + 1),
                    (uint16_t)count);
    }
    return copy;
}

static infer_status name_parts(open_file *self, const char *path, split_keys split, infer_error *error) {
    if (split.count > 1 && !has_split_suffix(path, split))
        return FAIL(
            error, INFER_ERROR_FORMAT,
            "is part %d of a model split in %d; name the first part, and keep the parts' names in the "
            "form NAME" SPLIT_SUFFIX,
            split.index + 1, split.count, 1, split.count);
    int32_t n_paths = split.count > 1 ? split.count : 1;
    const char **paths = infer_arena_alloc(&self->memory, (size_t)n_paths, sizeof *paths);
    if (!paths)
        return FAIL_MEMORY(error, "the names of the parts");
    for (int32_t i = 0; i < n_paths; i++)
        if (!(paths[i] = copy_part_path(&self->memory, path, i, split.count)))
            return FAIL_MEMORY(error, "the names of the parts");
    self->view.part_paths = paths;
    if (split.count > 1 && split.index != 0)
        return FAIL(error, INFER_ERROR_FORMAT, "is part %d of a model split in %d; name the first part, %s",
                    split.index + 1, split.count, base_name(paths[0]));
    return INFER_OK;
}

static infer_status add_later_part(open_file *self, int32_t index, split_keys first, infer_error *error) {
    split_keys split;
    TRY(add_part(&split, self, self->view.part_paths[index], error));
    if (split.index != index || split.count != first.count)
        return FAIL(error, INFER_ERROR_FORMAT, "calls itself part %d of %d; download it again",
                    split.index + 1, split.count > 1 ? split.count : 1);
    if (split.n_tensors != first.n_tensors)
        return FAIL(error, INFER_ERROR_FORMAT, "belongs to a model of %d tensors, not %d; download it again",
                    split.n_tensors, first.n_tensors);
    return INFER_OK;
}

static infer_status open_parts(open_file *self, const char *path, infer_error *error) {
    split_keys split;
    TRY(add_part(&split, self, path, error));
    TRY(name_parts(self, path, split, error));
    for (int32_t i = 1; i < split.count; i++) {
        infer_status status = add_later_part(self, i, split, error);
        if (status != INFER_OK) {
            infer_error_prefix(error, "part %d of %d, %s", i + 1, split.count,
                               base_name(self->view.part_paths[i]));
            return status;
        }
    }
    if (split.count > 1 && split.n_tensors >= 0 && (size_t)split.n_tensors != self->view.n_tensors)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "its %d parts should hold %d tensors, but hold %zu; they may come from different uploads",
                    split.count, split.n_tensors, self->view.n_tensors);
    return INFER_OK;
}

/* The float after NAME.weight's rows means what NAME.scale does in other files, and so it is given that name.
 */
static infer_status name_trailer(gguf_tensor *out, const gguf_tensor *matrix, infer_error *error) {
    const str name = str_from(matrix->name), suffix = str_from(".weight");
    if (!str_ends_with(name, suffix))
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s: only a matrix of weights can be of type %s",
                    matrix->name, matrix->type->name);
    *out = (gguf_tensor){.type = infer_type_info(TYPE_F32),
                         .n_dims = 1,
                         .shape = {1},
                         .data = (const uint8_t *)matrix->data + matrix->n_bytes};
    snprintf(out->name, sizeof out->name, "%.*s.scale", (int)(name.length - suffix.length), name.data);
    return infer_gguf_measure(out, error);
}

static infer_status gather_tensors(open_file *self, infer_error *error) {
    const gguf_part *end = self->parts + self->view.n_parts;
    for (const gguf_part *part = self->parts; part < end; part++)
        for (size_t i = 0; i < part->n_tensors; i++)
            self->view.n_tensors += type_trailer_bytes(part->tensors[i].type) > 0;
    gguf_tensor *next = infer_arena_alloc(&self->memory, self->view.n_tensors, sizeof *next);
    if (!next)
        return FAIL_MEMORY(error, "the list of tensors");
    self->view.tensors = next;
    for (const gguf_part *part = self->parts; part < end; part++)
        for (size_t i = 0; i < part->n_tensors; i++) {
            *next++ = part->tensors[i];
            if (type_trailer_bytes(part->tensors[i].type) > 0)
                TRY(name_trailer(next++, &part->tensors[i], error));
        }
    return infer_gguf_index_tensors(&self->by_name, self->view.tensors, self->view.n_tensors, &self->memory,
                                    error);
}

static infer_status gather_entries(open_file *self, const gguf_options *options, infer_error *error) {
    size_t n_entries = self->parts[0].n_entries;
    gguf_entry *entries = infer_arena_alloc(&self->memory, n_entries + options->n_overrides, sizeof *entries);
    if (!entries)
        return FAIL_MEMORY(error, "the metadata");
    memcpy(entries, self->parts[0].entries, n_entries * sizeof *entries);
    for (size_t i = 0; i < options->n_overrides; i++) {
        gguf_entry entry;
        TRY(infer_gguf_parse_override(&entry, options->overrides[i], &self->memory, error));
        const gguf_entry *old = infer_gguf_scan(entries, n_entries, entry.key);
        entries[old ? (size_t)(old - entries) : n_entries++] = entry;
    }
    self->view.entries = entries;
    self->view.n_entries = n_entries;
    return infer_gguf_index_entries(&self->by_key, entries, n_entries, &self->memory, error);
}

static infer_status load(open_file *self, const char *path, const gguf_options *options, infer_error *error) {
    self->memory.allocator = options->allocator;
    self->no_mmap = options->no_mmap;
    TRY(open_parts(self, path, error));
    self->view.version = self->parts[0].version;
    TRY(gather_tensors(self, error));
    return gather_entries(self, options, error);
}

infer_status infer_gguf_open(gguf_file **out, const char *path, const gguf_options *options,
                             infer_error *error) {
    gguf_options settings = options ? *options : (gguf_options){0};
    open_file *self = infer_alloc(settings.allocator, 1, sizeof *self);
    infer_status status = self ? load(self, path, &settings, error) : FAIL_MEMORY(error, "the file");
    *out = (gguf_file *)self;
    if (status != INFER_OK) {
        infer_error_prefix(error, "%s", path);
        infer_gguf_close(*out);
        *out = NULL;
    }
    return status;
}

static infer_status load_bytes(open_file *self, const void *bytes, size_t n_bytes, infer_error *error) {
    gguf_part *part = self->parts = infer_alloc(self->memory.allocator, 1, sizeof *part);
    if (!part)
        return FAIL_MEMORY(error, "the list of parts");
    part->contents = (mapped_file){bytes, n_bytes};
    TRY(infer_gguf_parse(part, &self->memory, error));
    self->view = (gguf_file){.n_tensors = part->n_tensors, part->version, 1, n_bytes};
    TRY(gather_tensors(self, error));
    return gather_entries(self, &(gguf_options){0}, error);
}

infer_status infer_gguf_open_bytes(gguf_file **out, const void *bytes, size_t n_bytes,
                                   const infer_allocator *allocator, infer_error *error) {
    open_file *self = infer_alloc(allocator, 1, sizeof *self);
    *out = NULL;
    if (!self)
        return FAIL_MEMORY(error, "the file");
    *self = (open_file){.memory = {allocator}, .borrows_contents = true};
    const infer_status status = load_bytes(self, bytes, n_bytes, error);
    if (status == INFER_OK)
        *out = &self->view;
    else
        infer_gguf_close(&self->view);
    return status;
}

infer_status infer_gguf_assemble(gguf_file **out, const gguf_entry *entries, size_t n_entries,
                                 const gguf_tensor *tensors, size_t n_tensors, infer_error *error) {
    open_file *self = infer_alloc(NULL, 1, sizeof *self);
    *out = NULL;
    if (!self)
        return FAIL_MEMORY(error, "the file");
    self->view = (gguf_file){entries, n_entries, tensors, n_tensors};
    infer_status status = infer_gguf_index_entries(&self->by_key, entries, n_entries, &self->memory, error);
    if (status == INFER_OK)
        status = infer_gguf_index_tensors(&self->by_name, tensors, n_tensors, &self->memory, error);
    if (status == INFER_OK)
        *out = &self->view;
    else
        infer_gguf_close(&self->view);
    return status;
}

void infer_gguf_close(gguf_file *file) {
    open_file *self = (open_file *)file;
    if (!self)
        return;
    for (int32_t i = 0; i < file->n_parts && !self->borrows_contents; i++)
        infer_file_close(&self->parts[i].contents);
    infer_release(self->memory.allocator, self->parts);
    infer_arena_release(&self->memory);
    infer_release(self->memory.allocator, self);
}

const gguf_entry *infer_gguf_find(const gguf_file *file, const char *key) {
    return infer_index_find(&((const open_file *)file)->by_key, &(gguf_entry){.key = str_from(key)});
}

const gguf_tensor *infer_gguf_find_tensor(const gguf_file *file, const char *name) {
    gguf_tensor probe;
    if ((size_t)snprintf(probe.name, sizeof probe.name, "%s", name) >= sizeof probe.name)
        return NULL;
    return infer_index_find(&((const open_file *)file)->by_name, &probe);
}

void infer_gguf_discard(const gguf_file *file, const void *data, size_t n_bytes) {
    const open_file *self = (const open_file *)file;
    for (int32_t i = 0; i < file->n_parts && !self->borrows_contents; i++)
        infer_file_discard(&self->parts[i].contents, data, n_bytes);
}

void infer_gguf_discard_around(const gguf_file *file, const void *data, size_t n_bytes) {
    for (int32_t i = 0; i < file->n_parts; i++)
        infer_file_discard_around(&((const open_file *)file)->parts[i].contents, data, n_bytes);
}

void infer_gguf_discard_all(const gguf_file *file) {
    const gguf_part *parts = ((const open_file *)file)->parts;
    for (int32_t i = 0; i < file->n_parts; i++)
        if (parts[i].contents.is_mapping)
            infer_file_discard(&parts[i].contents, parts[i].contents.data, parts[i].contents.n_bytes);
}
