/* What a backend computes: the ops, their weights and the shapes of their caches. */
#ifndef INFER_OPS_H
#define INFER_OPS_H

#include "formats/formats.h"

/* Rows of a tensor in the file's layout: runs of `run_rows` consecutive rows, one every `period_rows`. The
 * rows of all matrices are numbered through. */
typedef struct tensor_rows {
    const type_info *type;
    const uint8_t *data;
    int32_t n_cols;
    int32_t n_rows; /* of one matrix */
    int32_t n_matrices;
    int32_t run_rows, period_rows;
} tensor_rows;

static inline const uint8_t *tensor_row(const tensor_rows *t, size_t row) {
    size_t stored_row = row / (size_t)t->run_rows * (size_t)t->period_rows + row % (size_t)t->run_rows;
    return t->data + stored_row * type_row_bytes(t->type, (size_t)t->n_cols);
}

typedef enum activation {
    ACTIVATION_NONE,
    ACTIVATION_SILU,
    ACTIVATION_GELU,     /* the tanh form */
    ACTIVATION_GELU_ERF, /* the exact form */
    ACTIVATION_SIGMOID,
    ACTIVATION_TANH
} activation;

typedef enum rope_pairing {
    ROPE_ADJACENT, /* (2i, 2i + 1) */
    ROPE_HALVES    /* (i, i + n_pairs) */
} rope_pairing;

typedef enum cache_kind {
    CACHE_NONE,
    CACHE_FULL,     /* keys and values of every position */
    CACHE_WINDOW,   /* those at a distance below `window` */
    CACHE_RECURRENT /* a matrix [key_size, value_size] per head, and a convolution's last inputs */
} cache_kind;

/* What one layer remembers of a sequence. */
typedef struct cache_spec {
    cache_kind kind;
    int32_t n_heads; /* KV heads, or value heads of a recurrent layer */
    int32_t key_size, value_size;
    int32_t window;
    int32_t conv_channels, conv_taps;
} cache_spec;

#endif
