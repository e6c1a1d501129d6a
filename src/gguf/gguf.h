/* Reading GGUF files. A file is untrusted: all that these structs describe has been checked to lie inside
 * it. Values and tensor data point into the file and may have any alignment. */
#ifndef INFER_GGUF_H
#define INFER_GGUF_H

#include "base/str.h"
#include "formats/formats.h"

#define GGUF_MAGIC         "GGUF"
#define GGUF_ALIGNMENT_KEY "general.alignment"

typedef enum gguf_type {
    GGUF_U8 = 0,
    GGUF_I8 = 1,
    GGUF_U16 = 2,
    GGUF_I16 = 3,
    GGUF_U32 = 4,
    GGUF_I32 = 5,
    GGUF_F32 = 6,
    GGUF_BOOL = 7,
    GGUF_STRING = 8,
    GGUF_ARRAY = 9,
    GGUF_U64 = 10,
    GGUF_I64 = 11,
    GGUF_F64 = 12
} gguf_type;

/* A key and its value. A scalar is one item. */
typedef struct gguf_entry {
    str key;
    gguf_type type; /* of the items; never GGUF_ARRAY */
    bool is_array;
    size_t n_items;
    const void *numbers; /* read them with infer_gguf_item_* */
    const str *strings;
} gguf_entry;

enum {
    GGUF_MAX_DIMS = 4,
    GGUF_MAX_NAME = 64, /* with its NUL */
    GGUF_DEFAULT_ALIGNMENT = 32
};

typedef struct gguf_tensor {
    char name[GGUF_MAX_NAME];
    const type_info *type; /* known, but perhaps not supported */
    int32_t n_dims;
    int64_t shape[GGUF_MAX_DIMS]; /* row length first; 1 past n_dims */
    const void *data;
    size_t n_bytes;
} gguf_tensor;

/* A model's file: the keys of its first part, and the tensors of all parts. A tensor's trailer is listed as
 * one more. */
typedef struct gguf_file {
    const gguf_entry *entries;
    size_t n_entries;
    const gguf_tensor *tensors;
    size_t n_tensors;
    uint32_t version;
    int32_t n_parts;
    uint64_t file_bytes;           /* of all parts */
    const char *const *part_paths; /* [n_parts] */
} gguf_file;

typedef struct gguf_options {
    const infer_allocator *allocator;
    bool no_mmap;                 /* read the file into memory instead */
    const char *const *overrides; /* "KEY=TYPE:VALUE", each replacing or adding an entry */
    size_t n_overrides;
} gguf_options;

/* `options` may be NULL. Messages start with the path. */
infer_status infer_gguf_open(gguf_file **out, const char *path, const gguf_options *options,
                             infer_error *error);

/* Likewise for a whole file in memory, which must outlive the result. */
infer_status infer_gguf_open_bytes(gguf_file **out, const void *bytes, size_t n_bytes,
                                   const infer_allocator *allocator, infer_error *error);

void infer_gguf_close(gguf_file *file);

/* A file of no parts, made of entries and tensors that it borrows. */
infer_status infer_gguf_assemble(gguf_file **out, const gguf_entry *entries, size_t n_entries,
                                 const gguf_tensor *tensors, size_t n_tensors, infer_error *error);

/* NULL if absent. */
const gguf_entry *infer_gguf_find(const gguf_file *file, const char *key);
const gguf_tensor *infer_gguf_find_tensor(const gguf_file *file, const char *name);

/* A search in linear time, for entries that belong to no open file. */
const gguf_entry *infer_gguf_scan(const gguf_entry *entries, size_t n_entries, str key);

/* Scalar getters. An absent key leaves `*out` as it is, so preset the default. A value of the wrong kind or
 * outside [min, max] is INFER_ERROR_FORMAT and names the key. Any width is accepted, and an integer serves
 * as a float or a bool. A float must be finite. */
infer_status infer_gguf_get_int(int32_t *out, const gguf_file *file, const char *key, int32_t min,
                                int32_t max, infer_error *error);
infer_status infer_gguf_get_float(float *out, const gguf_file *file, const char *key, infer_error *error);
infer_status infer_gguf_get_bool(bool *out, const gguf_file *file, const char *key, infer_error *error);
infer_status infer_gguf_get_string(str *out, const gguf_file *file, const char *key, infer_error *error);

/* Item `index` < n_items. False if the items are not integers or bools that fit, or not numbers. */
bool infer_gguf_item_int(int64_t *out, const gguf_entry *entry, size_t index);
bool infer_gguf_item_float(double *out, const gguf_entry *entry, size_t index);

/* A type's name, such as "u32", and the size of one item, which is 0 for strings and arrays. */
const char *infer_gguf_type_name(gguf_type type);
size_t infer_gguf_type_bytes(gguf_type type);

/* Says that these bytes of tensor data will not be read again, so that their memory can be given back. */
void infer_gguf_discard(const gguf_file *file, const void *data, size_t n_bytes);

/* Gives back the memory of a mapped file, all of which stays readable. Does nothing with no_mmap. */
void infer_gguf_discard_all(const gguf_file *file);

/* The same for what reading these bytes may have mapped, in a time that does not grow with the file. */
void infer_gguf_discard_around(const gguf_file *file, const void *data, size_t n_bytes);

#endif
