/* What the reader's and the writer's files share. */
#ifndef INFER_GGUF_INTERNAL_H
#define INFER_GGUF_INTERNAL_H

#include "base/error.h"
#include "base/mapped_file.h"
#include "base/sorted_index.h"
#include "gguf/gguf.h"

/* Far above any real file, and low enough that a damaged count is told from a cut file. */
enum {
    GGUF_MAX_ENTRIES = 1 << 16,
    GGUF_MAX_TENSORS = 1 << 20,
    GGUF_MAX_ITEMS = 1 << 24,
    GGUF_MAX_STRING_BYTES = 1 << 26,
    GGUF_MAX_ALIGNMENT = 1 << 30
};

/* One file on the disk. The arrays are in the arena. */
typedef struct gguf_part {
    mapped_file contents;
    uint32_t version;
    gguf_entry *entries;
    size_t n_entries;
    gguf_tensor *tensors;
    size_t n_tensors;
} gguf_part;

/* Fills in the part from its `contents`. Repeated names are not looked for. */
infer_status infer_gguf_parse(gguf_part *part, arena *memory, infer_error *error);

/* Says what a file without the GGUF magic is instead. */
const char *infer_gguf_identify(const uint8_t *data, size_t n_bytes);

/* Parses "KEY=TYPE:VALUE" into an entry that lives in the arena. */
infer_status infer_gguf_parse_override(gguf_entry *out, const char *text, arena *memory, infer_error *error);

/* infer_gguf_get_int, for an entry that may be NULL. */
infer_status infer_gguf_entry_int(int32_t *out, const gguf_entry *entry, int32_t min, int32_t max,
                                  infer_error *error);

/* The alignment that these entries ask for. */
infer_status infer_gguf_alignment(size_t *out, const gguf_entry *entries, size_t n_entries,
                                  infer_error *error);

/* Checks a tensor's shape against its type, and sets its n_bytes. */
infer_status infer_gguf_measure(gguf_tensor *tensor, infer_error *error);

static inline uint64_t gguf_padded(uint64_t n_bytes, uint64_t alignment) {
    return (n_bytes + alignment - 1) / alignment * alignment;
}

/* Indexes by name, where a repeated name is an error. */
infer_status infer_gguf_index_entries(sorted_index *out, const gguf_entry *entries, size_t n_entries,
                                      arena *memory, infer_error *error);
infer_status infer_gguf_index_tensors(sorted_index *out, const gguf_tensor *tensors, size_t n_tensors,
                                      arena *memory, infer_error *error);

#endif
