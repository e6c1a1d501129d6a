/* A safetensors file is a u64 length, a JSON header of that length, and the data:
 *
 *     {"NAME": {"dtype": "BF16", "shape": [ROWS, COLUMNS], "data_offsets": [BEGIN, END]}, ...} */
#include "common/import/safetensors.h"

#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/json.h"
#include "base/mapped_file.h"
#include "base/memory.h"
#include "common/json_file.h"

enum {
    LENGTH_BYTES = 8,
    MAX_HEADER_BYTES = 100000000 /* the format's own limit */
};

typedef struct shard {
    const char *name;
    mapped_file contents;
    json_t *header; /* owns the tensors' strings */
} shard;

typedef struct open_checkpoint {
    safetensors view; /* first, so that the caller's pointer is ours too */
    json_t *index;
    char gptq_name[NAME_MAX + 1];
    shard *shards;
    size_t n_shards, shards_capacity;
    safetensor *tensors;
    size_t tensors_capacity;
} open_checkpoint;

/* ---- One file ---- */

static bool read_count(int64_t *out, const json_t *array, size_t index) {
    const json_t *item = json_array_get(array, index);
    *out = json_integer_value(item);
    return json_is_integer(item) && *out >= 0;
}

static bool read_shape(safetensor *tensor, const json_t *shape) {
    if (!json_is_array(shape) || json_array_size(shape) > SAFETENSORS_MAX_DIMS)
        return false;
    tensor->n_dims = (int32_t)json_array_size(shape);
    tensor->n_values = 1;
    for (int32_t i = 0; i < tensor->n_dims; i++)
        if (!read_count(&tensor->shape[i], shape, (size_t)i) ||
            __builtin_mul_overflow(tensor->n_values, tensor->shape[i], &tensor->n_values))
            return false;
    return true;
}

static infer_status read_tensor(safetensor *tensor, const json_t *fields, const mapped_file *file,
                                size_t data_start, infer_error *error) {
    const json_t *offsets = json_object_get(fields, "data_offsets");
    int64_t begin, end;
    tensor->dtype = json_string_value(json_object_get(fields, "dtype"));
    if (!tensor->dtype || !read_shape(tensor, json_object_get(fields, "shape")) ||
        !read_count(&begin, offsets, 0) || !read_count(&end, offsets, 1) || begin > end)
        return FAIL(error, INFER_ERROR_FORMAT, "%s has no valid dtype, shape and data_offsets", tensor->name);
    if ((uint64_t)end > file->n_bytes - data_start)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "the file is cut short: expected at least %" PRIu64
                    " bytes, found %zu; download it again",
                    data_start + (uint64_t)end, file->n_bytes);
    tensor->data = file->data + data_start + begin;
    tensor->n_bytes = (size_t)(end - begin);

    /* This leaves out F8_E4M3, whose values mean nothing without scales that are stored elsewhere. */
    const type_info *type = infer_type_named(tensor->dtype);
    if (!type || !type_can_encode(type) || type->block_size != 1)
        return INFER_OK;
    tensor->type = type;
    if ((uint64_t)tensor->n_values > tensor->n_bytes ||
        type_row_bytes(type, (size_t)tensor->n_values) != tensor->n_bytes)
        return FAIL(error, INFER_ERROR_FORMAT, "%s has %zu bytes, which are not %" PRId64 " values of %s",
                    tensor->name, tensor->n_bytes, tensor->n_values, tensor->dtype);
    return INFER_OK;
}

static infer_status read_header(shard *part, size_t *data_start, infer_error *error) {
    str contents = {(const char *)part->contents.data, part->contents.n_bytes};
    if (str_starts_with(contents, str_from("version https://git-lfs")))
        return FAIL(error, INFER_ERROR_FORMAT,
                    "is a Git LFS pointer, not the weights; run `git lfs pull` to get the real file");
    uint64_t n_header = 0;
    if (contents.length >= LENGTH_BYTES)
        memcpy(&n_header, contents.data, LENGTH_BYTES);
    if (n_header > MAX_HEADER_BYTES)
        return FAIL(error, INFER_ERROR_FORMAT, "is not a safetensors file%s; download it again",
                    contents.data[0] == '<' ? " but an HTML page" : "");
    *data_start = LENGTH_BYTES + n_header;
    if (*data_start > contents.length)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "the file is cut short: expected at least %zu bytes, found %zu; download it again",
                    *data_start, contents.length);
    infer_error fault;
    const str header = {contents.data + LENGTH_BYTES, n_header};
    if (infer_json_read_strictly(&part->header, header, &fault) == INFER_ERROR_MEMORY)
        return FAIL_MEMORY(error, "the header");
    if (!json_is_object(part->header))
        return FAIL(error, INFER_ERROR_FORMAT, "the header is corrupt: %s",
                    part->header ? "it is not a JSON object" : fault.message);
    return INFER_OK;
}

/* With an index, a tensor counts only in the shard to which it is assigned, as it does in transformers. */
static bool is_wanted(const open_checkpoint *self, const shard *part, const char *name) {
    const json_t *owner = json_object_get(json_object_get(self->index, "weight_map"), name);
    return strcmp(name, "__metadata__") != 0 && (!owner || str_is(json_text(owner), part->name));
}

static infer_status read_shard(open_checkpoint *self, shard *part, const char *path, infer_error *error) {
    size_t data_start;
    TRY(infer_file_map(&part->contents, path, error));
    TRY(read_header(part, &data_start, error));
    if (!infer_reserve(NULL, &self->tensors, &self->tensors_capacity,
                       self->view.n_tensors + json_object_size(part->header), sizeof *self->tensors))
        return FAIL_MEMORY(error, "the list of tensors");
    const char *name;
    json_t *fields;
    json_object_foreach(part->header, name, fields) {
        if (!is_wanted(self, part, name))
            continue;
        safetensor *tensor = &self->tensors[self->view.n_tensors++];
        tensor->name = name;
        tensor->shard = (size_t)(part - self->shards);
        TRY(read_tensor(tensor, fields, &part->contents, data_start, error));
    }
    return INFER_OK;
}

/* ---- A folder ---- */

static bool join_path(char path[PATH_MAX], const char *folder, const char *name) {
    return snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX;
}

/* AutoGPTQ names its file after the settings, as in gptq_model-4bit-128g. False unless there is just one. */
static bool find_gptq_file(char name[NAME_MAX + 1], const char *folder) {
    DIR *listing = opendir(folder);
    if (!listing)
        return false;
    int n_found = 0;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        if (fnmatch(GPTQ_WEIGHTS_PATTERN, entry->d_name, 0) == 0) {
            snprintf(name, NAME_MAX + 1, "%s", entry->d_name);
            n_found++;
        }
    }
    closedir(listing);
    return n_found == 1;
}

static infer_status add_shard(open_checkpoint *self, const char *folder, const char *name,
                              infer_error *error) {
    for (size_t i = self->n_shards; i-- > 0;)
        if (strcmp(self->shards[i].name, name) == 0)
            return INFER_OK;
    char path[PATH_MAX];
    if (!join_path(path, folder, name))
        return FAIL(error, INFER_ERROR_IO, "%.200s: the path of a shard is too long", folder);
    if (!infer_reserve(NULL, &self->shards, &self->shards_capacity, self->n_shards + 1, sizeof *self->shards))
        return FAIL_MEMORY(error, "the list of shards");
    shard *part = &self->shards[self->n_shards++];
    part->name = name;
    infer_status status = read_shard(self, part, path, error);
    if (status != INFER_OK)
        infer_error_prefix(error, "%s", path);
    return status;
}

static infer_status add_indexed_shards(open_checkpoint *self, const char *folder, infer_error *error) {
    TRY(infer_json_file_load(&self->index, folder, INDEX_FILE, FILE_REQUIRED, error));
    json_t *weight_map = json_object_get(self->index, "weight_map"), *owner;
    if (json_object_size(weight_map) == 0)
        return FAIL(error, INFER_ERROR_FORMAT, "%s/" INDEX_FILE ": has no weight_map", folder);
    const char *tensor_name;
    json_object_foreach(weight_map, tensor_name, owner) {
        str name = json_text(owner);
        if (name.length == 0 || strcspn(name.data, "/") != name.length)
            return FAIL(error, INFER_ERROR_FORMAT,
                        "%s/" INDEX_FILE ": the shard of %s is not the name of a file in the folder", folder,
                        tensor_name);
        TRY(add_shard(self, folder, name.data, error));
    }
    return INFER_OK;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const safetensor *)a)->name, ((const safetensor *)b)->name);
}

static infer_status load(open_checkpoint *self, const char *folder, const char *only_name,
                         infer_error *error) {
    if (only_name)
        TRY(add_shard(self, folder, only_name, error));
    else if (infer_folder_has(folder, WEIGHTS_FILE))
        TRY(add_shard(self, folder, WEIGHTS_FILE, error));
    else if (infer_folder_has(folder, INDEX_FILE))
        TRY(add_indexed_shards(self, folder, error));
    else if (find_gptq_file(self->gptq_name, folder))
        TRY(add_shard(self, folder, self->gptq_name, error));
    else
        return FAIL(error, INFER_ERROR_IO, "%s: has neither " WEIGHTS_FILE " nor " INDEX_FILE "%s", folder,
                    infer_folder_has(folder, "pytorch_model.bin") ||
                            infer_folder_has(folder, "pytorch_model.bin.index.json")
                        ? "; PyTorch's .bin files are not read, so save the model as safetensors"
                        : "");
    if (!self->tensors || self->view.n_tensors == 0)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: the checkpoint holds no tensors", folder);

    self->view.tensors = self->tensors;
    qsort(self->tensors, self->view.n_tensors, sizeof *self->tensors, compare_names);
    for (size_t i = 1; i < self->view.n_tensors; i++)
        if (compare_names(&self->tensors[i - 1], &self->tensors[i]) == 0)
            return FAIL(error, INFER_ERROR_FORMAT, "%s: %s is in two shards", folder, self->tensors[i].name);
    const char *name;
    json_t *weight_map = json_object_get(self->index, "weight_map"), *owner;
    json_object_foreach(weight_map, name, owner) {
        if (!infer_safetensors_find(&self->view, name))
            return FAIL(error, INFER_ERROR_FORMAT, "%s/%s: lacks %s, which the index places there", folder,
                        json_string_value(owner), name);
    }
    return INFER_OK;
}

infer_status infer_safetensors_open(safetensors **out, const char *folder, infer_error *error) {
    return infer_safetensors_open_file(out, folder, NULL, error);
}

infer_status infer_safetensors_open_file(safetensors **out, const char *folder, const char *name,
                                         infer_error *error) {
    open_checkpoint *self = infer_alloc(NULL, 1, sizeof *self);
    infer_status status = self ? load(self, folder, name, error) : FAIL_MEMORY(error, "a checkpoint");
    *out = (safetensors *)self;
    if (status != INFER_OK) {
        infer_safetensors_close(*out);
        *out = NULL;
    }
    return status;
}

void infer_safetensors_close(safetensors *checkpoint) {
    open_checkpoint *self = (open_checkpoint *)checkpoint;
    if (!self)
        return;
    for (size_t i = 0; i < self->n_shards; i++) {
        json_decref(self->shards[i].header);
        infer_file_close(&self->shards[i].contents);
    }
    json_decref(self->index);
    infer_release(NULL, self->shards);
    infer_release(NULL, self->tensors);
    infer_release(NULL, self);
}

const safetensor *infer_safetensors_find(const safetensors *checkpoint, const char *name) {
    return bsearch(&(safetensor){.name = name}, checkpoint->tensors, checkpoint->n_tensors,
                   sizeof *checkpoint->tensors, compare_names);
}

const safetensor *infer_safetensors_find_part(const safetensors *checkpoint, str stem, const char *suffix) {
    char name[1024];
    snprintf(name, sizeof name, "%.*s%s", (int)stem.length, stem.data, suffix);
    return infer_safetensors_find(checkpoint, name);
}

infer_status infer_safetensors_read(float *out, const safetensor *tensor, int64_t first, int64_t count,
                                    infer_error *error) {
    if (!tensor->type)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s has the dtype %s; only F32, F16 and BF16 are read, so use the unquantized checkpoint",
                    tensor->name, tensor->dtype);
    if (first < 0 || count < 0 || count > tensor->n_values - first)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "%s has %" PRId64 " values, too few for %" PRId64 " from %" PRId64, tensor->name,
                    tensor->n_values, count, first);
    const uint8_t *bytes = (const uint8_t *)tensor->data + type_row_bytes(tensor->type, (size_t)first);
    infer_decode_row(out, tensor->type, bytes, (size_t)count);
    return INFER_OK;
}

void infer_safetensors_discard(const safetensors *checkpoint, const safetensor *tensor) {
    const mapped_file *contents = &((const open_checkpoint *)checkpoint)->shards[tensor->shard].contents;
    infer_file_discard(contents, contents->data, contents->n_bytes);
}
