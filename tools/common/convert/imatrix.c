/* In GGUF, the entry for a tensor NAME is two F32 tensors:
 *
 *     NAME.in_sum2   [n_matrices][n_cols]   the sums
 *     NAME.counts    [n_matrices] or [1]    how many inputs they cover
 *
 * The older format has no magic, and its integers are i32:
 *
 *     n_entries
 *     entries    name:string  n_calls  n_sums  sums:f32[n_sums]
 *     [n_chunks  [dataset:string]]
 *
 * A string is a length and its bytes. The numbers stay in the mapped file, at any alignment. */
#include "common/convert/imatrix.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/mapped_file.h"
#include "base/memory.h"

#define SUMS_SUFFIX     ".in_sum2"
#define COUNTS_SUFFIX   ".counts"
#define DATASETS_KEY    "imatrix.datasets"
#define CHUNK_COUNT_KEY "imatrix.chunk_count"

#define FAIL_DAMAGED(error, ...)                                                                             \
    FAIL(error, INFER_ERROR_FORMAT, "the importance matrix is damaged: " __VA_ARGS__)
#define FAIL_MISMATCH(error, path, format, ...)                                                              \
    FAIL(error, INFER_ERROR_FORMAT, "%s: the importance matrix is for another model: " format, path,         \
         __VA_ARGS__)

enum {
    MAX_DAT_ENTRIES = 1 << 16 /* far above any real file, and below what text or a magic number reads as */
};

typedef struct stored_floats {
    const uint8_t *bytes;
    size_t n_items;
} stored_floats;

struct imatrix_entry {
    str name;
    stored_floats sums, counts; /* the older format has no counts */
};

struct imatrix {
    const char *path;
    gguf_file *gguf;        /* either this is open, */
    mapped_file dat;        /* or this */
    imatrix_entry *entries; /* sorted */
    size_t n_entries;
    str dataset;      /* may be empty */
    int32_t n_chunks; /* 0 if unknown */
};

static float float_at(stored_floats floats, size_t index) {
    float value;
    memcpy(&value, floats.bytes + index * sizeof value, sizeof value);
    return value;
}

/* ---- The older format ---- */

typedef struct cursor {
    const uint8_t *at;
    size_t n_left;
    infer_error *error;
} cursor;

static infer_status take(const uint8_t **out, cursor *c, size_t n_items, size_t item_bytes) {
    if (n_items > c->n_left / item_bytes)
        return FAIL(c->error, INFER_ERROR_FORMAT,
                    "the importance matrix is cut short or damaged; download it again");
    *out = c->at;
    c->at += n_items * item_bytes;
    c->n_left -= n_items * item_bytes;
    return INFER_OK;
}

static infer_status read_count(size_t *out, cursor *c) {
    const uint8_t *bytes;
    int32_t count;
    TRY(take(&bytes, c, 1, sizeof count));
    memcpy(&count, bytes, sizeof count);
    *out = (size_t)count;
    return count >= 0 ? INFER_OK : FAIL_DAMAGED(c->error, "it has a count of %" PRId32, count);
}

static infer_status read_string(str *out, cursor *c) {
    const uint8_t *bytes;
    TRY(read_count(&out->length, c));
    TRY(take(&bytes, c, out->length, 1));
    out->data = (const char *)bytes;
    return INFER_OK;
}

/* By a likely count, or else by the name of a matrix after it. */
static bool starts_like_dat(const mapped_file *file) {
    cursor c = {file->data, file->n_bytes};
    size_t n_entries;
    str name;
    if (read_count(&n_entries, &c) != INFER_OK || n_entries == 0)
        return false;
    return n_entries <= MAX_DAT_ENTRIES ||
           (read_string(&name, &c) == INFER_OK && str_ends_with(name, str_from(".weight")));
}

static infer_status read_dat(imatrix *self, infer_error *error) {
    cursor c = {self->dat.data, self->dat.n_bytes, error};
    TRY(read_count(&self->n_entries, &c));
    if (self->n_entries > MAX_DAT_ENTRIES)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "an importance matrix in the old format may have %d entries, and this one has %zu",
                    MAX_DAT_ENTRIES, self->n_entries);
    self->entries = infer_alloc(NULL, self->n_entries, sizeof *self->entries);
    if (!self->entries)
        return FAIL_MEMORY(error, "the importance matrix");
    for (imatrix_entry *entry = self->entries; entry < self->entries + self->n_entries; entry++) {
        size_t n_calls; /* a factor of all the sums, so of no consequence */
        TRY(read_string(&entry->name, &c));
        TRY(read_count(&n_calls, &c));
        TRY(read_count(&entry->sums.n_items, &c));
        TRY(take(&entry->sums.bytes, &c, entry->sums.n_items, sizeof(float)));
    }
    size_t n_chunks = 0;
    if (c.n_left > 0)
        TRY(read_count(&n_chunks, &c));
    self->n_chunks = (int32_t)n_chunks;
    if (c.n_left > 0)
        TRY(read_string(&self->dataset, &c));
    return c.n_left == 0 ? INFER_OK : FAIL_DAMAGED(error, "%zu bytes follow its end", c.n_left);
}

/* ---- GGUF ---- */

static infer_status find_floats(stored_floats *out, const gguf_file *file, str stem, const char *suffix,
                                infer_error *error) {
    char name[2 * GGUF_MAX_NAME];
    snprintf(name, sizeof name, "%.*s%s", (int)stem.length, stem.data, suffix);
    const gguf_tensor *tensor = infer_gguf_find_tensor(file, name);
    if (!tensor)
        return FAIL_DAMAGED(error, "%s is missing", name);
    if (tensor->type->type != TYPE_F32)
        return FAIL_DAMAGED(error, "%s is %s, not F32", name, tensor->type->name);
    *out = (stored_floats){tensor->data, tensor->n_bytes / sizeof(float)};
    return INFER_OK;
}

/* Tensors with other suffixes hold statistics that quantizing does not use. */
static infer_status read_gguf(imatrix *self, infer_error *error) {
    const gguf_file *file = self->gguf;
    self->entries = infer_alloc(NULL, file->n_tensors, sizeof *self->entries);
    if (!self->entries)
        return FAIL_MEMORY(error, "the importance matrix");
    for (size_t i = 0; i < file->n_tensors; i++) {
        imatrix_entry entry = {str_from(file->tensors[i].name)};
        bool is_sums = str_take_suffix(&entry.name, SUMS_SUFFIX);
        if (!is_sums && !str_take_suffix(&entry.name, COUNTS_SUFFIX))
            continue;
        TRY(find_floats(&entry.sums, file, entry.name, SUMS_SUFFIX, error));
        TRY(find_floats(&entry.counts, file, entry.name, COUNTS_SUFFIX, error));
        if (is_sums)
            self->entries[self->n_entries++] = entry;
    }
    if (self->n_entries == 0)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "is not an importance matrix: it has no " SUMS_SUFFIX
                    " tensors; make one with --save-imatrix or llama-imatrix");
    const gguf_entry *datasets = infer_gguf_find(file, DATASETS_KEY);
    if (datasets && datasets->type == GGUF_STRING && datasets->n_items > 0)
        self->dataset = datasets->strings[0];
    return infer_gguf_get_int(&self->n_chunks, file, CHUNK_COUNT_KEY, 0, INT32_MAX, error);
}

/* ---- Opening ---- */

static infer_status check_floats(stored_floats floats, str name, const char *what, infer_error *error) {
    for (size_t i = 0; i < floats.n_items; i++) {
        float value = float_at(floats, i);
        if (isfinite(value) && value >= 0)
            continue;
        const char *fault = isnan(value) ? "a NaN" : isinf(value) ? "an infinity" : "a negative number";
        return FAIL_DAMAGED(error, "%.*s has %s as %s %zu; make it again", STR_ARGS(name), fault, what, i);
    }
    return INFER_OK;
}

static int compare_names(const void *a, const void *b) {
    const str x = ((const imatrix_entry *)a)->name, y = ((const imatrix_entry *)b)->name;
    return x.length == y.length ? memcmp(x.data, y.data, x.length) : x.length < y.length ? -1 : 1;
}

static infer_status read_entries(imatrix *self, infer_error *error) {
    TRY((self->gguf ? read_gguf : read_dat)(self, error));
    for (const imatrix_entry *entry = self->entries; entry < self->entries + self->n_entries; entry++) {
        TRY(check_floats(entry->sums, entry->name, "value", error));
        TRY(check_floats(entry->counts, entry->name, "count", error));
    }
    qsort(self->entries, self->n_entries, sizeof *self->entries, compare_names);
    return INFER_OK;
}

static infer_status load(imatrix *self, infer_error *error) {
    /* The GGUF reader gets all other files, since it can tell what they are, or why they do not open. */
    if (infer_file_map(&self->dat, self->path, NULL) != INFER_OK || !starts_like_dat(&self->dat)) {
        infer_file_close(&self->dat);
        self->dat = (mapped_file){0};
        infer_status status = infer_gguf_open(&self->gguf, self->path, NULL, error);
        if (status != INFER_OK) {
            infer_error_prefix(error, "cannot read the importance matrix");
            return status;
        }
    }
    infer_status status = read_entries(self, error);
    if (status != INFER_OK)
        infer_error_prefix(error, "%s", self->path);
    return status;
}

infer_status infer_imatrix_open(imatrix **out, const char *path, infer_error *error) {
    *out = infer_alloc(NULL, 1, sizeof **out);
    if (!*out)
        return FAIL_MEMORY(error, "the importance matrix");
    (*out)->path = path;
    infer_status status = load(*out, error);
    if (status != INFER_OK) {
        infer_imatrix_close(*out);
        *out = NULL;
    }
    return status;
}

void infer_imatrix_close(imatrix *self) {
    if (!self)
        return;
    infer_gguf_close(self->gguf);
    infer_file_close(&self->dat);
    infer_release(NULL, self->entries);
    infer_release(NULL, self);
}

/* ---- Applying it to a model ---- */

static size_t count_matrices(const gguf_tensor *tensor) {
    return (size_t)(tensor->shape[2] * tensor->shape[3]);
}

static const imatrix_entry *find_by_name(const imatrix *self, const char *name) {
    return bsearch(&(imatrix_entry){str_from(name)}, self->entries, self->n_entries, sizeof *self->entries,
                   compare_names);
}

static bool fits(const imatrix_entry *entry, const gguf_tensor *tensor) {
    return entry->sums.n_items == (size_t)tensor->shape[0] * count_matrices(tensor) &&
           (entry->counts.n_items <= 1 || entry->counts.n_items == count_matrices(tensor));
}

const imatrix_entry *infer_imatrix_find(const imatrix *self, const gguf_tensor *tensor) {
    const imatrix_entry *entry = find_by_name(self, tensor->name);
    return entry && fits(entry, tensor) ? entry : NULL;
}

infer_status infer_imatrix_check(size_t *n_unused, const imatrix *self, const gguf_tensor *tensors,
                                 size_t n_tensors, infer_error *error) {
    *n_unused = self->n_entries;
    for (const gguf_tensor *tensor = tensors; tensor < tensors + n_tensors; tensor++) {
        const imatrix_entry *entry = find_by_name(self, tensor->name);
        if (!entry)
            continue;
        size_t n_sets = entry->counts.n_items > 0 ? entry->counts.n_items : 1;
        if (fits(entry, tensor))
            --*n_unused;
        else if (strcmp(tensor->name, "token_embd.weight") != 0) /* llama-quantize lets that one pass */
            return FAIL_MISMATCH(
                error, self->path, "it has %zu x %zu values for %s, which needs %" PRId64 " x %zu",
                entry->sums.n_items / n_sets, n_sets, tensor->name, tensor->shape[0], count_matrices(tensor));
    }
    if (*n_unused == self->n_entries)
        return FAIL_MISMATCH(error, self->path,
                             "none of its entries, such as %.*s, names a tensor of this one",
                             STR_ARGS(self->entries[0].name));
    return INFER_OK;
}

/* Only the ratios within a row matter to an encoder, so the mean stands in for the count as a divisor. */
void infer_imatrix_importance(float *out, const imatrix_entry *entry, const gguf_tensor *tensor) {
    size_t n_cols = (size_t)tensor->shape[0], n_counts = entry->counts.n_items;
    for (size_t matrix = 0; matrix < count_matrices(tensor); matrix++) {
        size_t first = matrix * n_cols;
        double mean = 0;
        for (size_t i = first; i < first + n_cols; i++)
            mean += float_at(entry->sums, i) / (double)n_cols;
        bool has_fired = mean > 0 && (n_counts == 0 || float_at(entry->counts, matrix % n_counts) > 0);
        for (size_t i = first; i < first + n_cols; i++)
            out[i] = has_fired ? (float)(float_at(entry->sums, i) / mean) : 1;
    }
}

/* ---- Writing ---- */

/* A model is passed around, and the folders of whoever made it are nobody else's business. */
static str without_folders(str path) {
    size_t start = path.length;
    while (start > 0 && path.data[start - 1] != '/' && path.data[start - 1] != '\\')
        start--;
    return (str){path.data + start, path.length - start};
}

void infer_imatrix_record(gguf_writer *writer, const imatrix *self) {
    infer_gguf_set_string(writer, IMATRIX_KEY_PREFIX "file", without_folders(str_from(self->path)));
    if (self->dataset.length > 0)
        infer_gguf_set_string(writer, IMATRIX_KEY_PREFIX "dataset", without_folders(self->dataset));
    infer_gguf_set_u32(writer, IMATRIX_KEY_PREFIX "entries_count", (uint32_t)self->n_entries);
    if (self->n_chunks > 0)
        infer_gguf_set_u32(writer, IMATRIX_KEY_PREFIX "chunks_count", (uint32_t)self->n_chunks);
}

void infer_imatrix_describe(gguf_writer *writer, const char *text_path, int32_t n_chunks,
                            int32_t chunk_tokens) {
    const str dataset = without_folders(str_from(text_path));
    infer_gguf_set_string(writer, "general.type", str_from("imatrix"));
    infer_gguf_set_array(writer, DATASETS_KEY, GGUF_STRING, &dataset, 1);
    infer_gguf_set_u32(writer, CHUNK_COUNT_KEY, (uint32_t)n_chunks);
    infer_gguf_set_u32(writer, "imatrix.chunk_size", (uint32_t)chunk_tokens);
}

void infer_imatrix_declare(gguf_writer *writer, const gguf_tensor *tensor) {
    const type_info *f32 = infer_type_info(TYPE_F32);
    const int64_t n_matrices = (int64_t)count_matrices(tensor);
    char name[2 * GGUF_MAX_NAME];
    snprintf(name, sizeof name, "%s" SUMS_SUFFIX, tensor->name);
    infer_gguf_add_tensor(writer, name, f32, 2, (int64_t[]){tensor->shape[0], n_matrices});
    snprintf(name, sizeof name, "%s" COUNTS_SUFFIX, tensor->name);
    infer_gguf_add_tensor(writer, name, f32, 2, (int64_t[]){1, n_matrices});
}
