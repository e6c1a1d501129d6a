/* transformers' RoPE types, as GGUF keys and tensors. */
#ifndef INFER_TOOLS_IMPORT_ROPE_H
#define INFER_TOOLS_IMPORT_ROPE_H

#include "common/import/config.h"

/* A tensor that is computed from the config: for each pair, what its frequency is divided by. */
typedef struct rope_divisors {
    const char *name; /* as declared; NULL if unused */
    float values[MAX_HEAD_SIZE / 2];
} rope_divisors;

typedef struct imported_rope {
    rope_divisors divisors[2];
    double yarn_magnitude; /* that the config asks for; 0 without YaRN */
} imported_rope;

/* Sets the turned width and the scaling's keys. `hp` has been read from the other keys. */
infer_status infer_import_rope(imported_rope *out, gguf_writer *writer, const import_config *config,
                               const hparams *hp, infer_error *error);

/* Once `hp` has been read again: sets the key that makes up any difference to that magnitude. */
void infer_import_rope_magnitude(gguf_writer *writer, const imported_rope *rope, const import_config *config,
                                 const model_hparams *hp);

#endif
