/* Writing GGUF files: set keys and declare tensors, write the header, then stream the tensors' data in the
 * order of their declaration. The bytes go to the caller's sink.
 *
 * Setters copy their arguments and cannot fail: the writer keeps its first fault for the next call that
 * returns a status. */
#ifndef INFER_GGUF_WRITER_H
#define INFER_GGUF_WRITER_H

#include "gguf/gguf.h"

typedef struct gguf_writer gguf_writer;

infer_status infer_gguf_writer_create(gguf_writer **out, const infer_allocator *allocator,
                                      infer_error *error);
void infer_gguf_writer_free(gguf_writer *writer);

/* The first fault so far. */
infer_status infer_gguf_writer_status(const gguf_writer *writer, infer_error *error);

/* For a key that is known to be new. It makes no search, so copying a file's keys takes linear time. */
void infer_gguf_add_entry(gguf_writer *writer, const gguf_entry *entry);

/* Setting a key again replaces its value. `general.alignment` sets the alignment of the data. */
void infer_gguf_set_entry(gguf_writer *writer, const gguf_entry *entry);
void infer_gguf_set_u32(gguf_writer *writer, const char *key, uint32_t value);
void infer_gguf_set_f32(gguf_writer *writer, const char *key, float value);
void infer_gguf_set_bool(gguf_writer *writer, const char *key, bool value);
void infer_gguf_set_string(gguf_writer *writer, const char *key, str value);

/* Items are of the C type that matches `type`: str for GGUF_STRING, one byte for GGUF_BOOL. */
void infer_gguf_set_scalar(gguf_writer *writer, const char *key, gguf_type type, const void *item);
void infer_gguf_set_array(gguf_writer *writer, const char *key, gguf_type type, const void *items,
                          size_t n_items);

/* `shape` has the row length first. */
void infer_gguf_add_tensor(gguf_writer *writer, const char *name, const type_info *type, int32_t n_dims,
                           const int64_t *shape);

/* What has been set and declared, valid until the next change. The tensors have no data. */
const gguf_entry *infer_gguf_writer_entries(size_t *n_entries, const gguf_writer *writer);
const gguf_tensor *infer_gguf_writer_tensors(size_t *n_tensors, const gguf_writer *writer);

/* Takes the next bytes of the file. */
typedef infer_status gguf_sink_fn(void *user, const void *bytes, size_t n_bytes, infer_error *error);

/* A sink whose `user` is a str_buffer. */
gguf_sink_fn infer_gguf_sink_buffer;

/* Keys and tensors are fixed from here on. */
infer_status infer_gguf_write_header(gguf_writer *writer, gguf_sink_fn *sink, void *user, infer_error *error);

/* Takes the data in pieces of any size, and pads each tensor as it is completed. */
infer_status infer_gguf_write_data(gguf_writer *writer, const void *bytes, size_t n_bytes,
                                   infer_error *error);

/* Fails if data is missing. */
infer_status infer_gguf_write_end(gguf_writer *writer, infer_error *error);

#endif
