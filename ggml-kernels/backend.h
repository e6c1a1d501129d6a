/* A device that runs ops. The caller has checked every shape and supplies all memory, so running cannot fail.
 * A backend is immutable once opened: any number of programs may run on it at once. */
#ifndef INFER_BACKEND_H
#define INFER_BACKEND_H

#include "ops.h"

enum {
    PAGE_SLOTS = 32,       /* positions in a page of keys and values */
    PACK_ROW_MULTIPLE = 64 /* a matrix may be packed in pieces that start at multiples of this */
};

/* The cache of one (sequence, layer, KV head), with slots in order of position. A recurrent layer has one
 * list, whose only page is the whole state. */
typedef struct page_list {
    int32_t *pages;     /* ids */
    int32_t first_slot; /* of pages[0]; a multiple of PAGE_SLOTS, above 0 once a window has moved on */
    int32_t end_slot;   /* where the step's first row goes; pages for all its rows are already there */
} page_list;

/* Consecutive rows of a step that continue one sequence. At position 0 a recurrent state starts from zero. */
typedef struct batch_segment {
    int32_t first_row, n_rows;
    const page_list *const *lists; /* [layer][head] */
} batch_segment;

/* A ragged batch: some sequences with a token each, and some with a piece of their prompt. */
typedef struct step_batch {
    const int32_t *tokens, *positions; /* [n_rows] */
    int32_t n_rows;
    const int32_t *selected_rows; /* those whose logits are wanted */
    int32_t n_selected;
    const batch_segment *segments;
    int32_t n_segments;
    void *const *page_memory; /* by page id */
    double *op_seconds;       /* [n_ops], or NULL: receives the time of each op that has rows */
} step_batch;

static inline int32_t op_rows(const op *node, const step_batch *batch) {
    return node->on_selected_rows ? batch->n_selected : batch->n_rows;
}

typedef struct value_buffer {
    float *data; /* [rows][width] */
    int32_t width;
} value_buffer;

typedef struct run_options {
    int32_t max_rows, max_selected;
    int32_t n_threads;
    int32_t activation_bits; /* in products with quantized weights: 8 or 16 */
} run_options;

/* Ops bound to memory, with their weights already packed. No op's output overlaps one of its inputs. */
typedef struct program {
    const op *ops;
    int32_t n_ops;
    const value_buffer *values; /* by id; values[0] is empty */
    const cache_spec *caches;   /* by layer */
    run_options options;
    void *workspace;
} program;

/* Where a backend gets host memory. */
typedef struct host_memory {
    void *(*allocate)(void *user, size_t n_bytes, size_t alignment);
    void (*release)(void *user, void *memory);
    void *user;
} host_memory;

typedef enum arithmetic {
    ARITHMETIC_FLOAT,
    ARITHMETIC_INTEGER,
    N_ARITHMETICS
} arithmetic;

typedef struct product_kernel {
    const char *name;
    arithmetic arithmetic;
} product_kernel;

/* The best rates that a device reaches when it does nothing else. */
typedef struct device_limits {
    double bytes_per_second; /* read from its main memory */
    double macs_per_second[N_ARITHMETICS];
} device_limits;

typedef struct backend backend;

struct backend {
    const char *name; /* of its kernel layer */
    void (*close)(backend *self);

    uint64_t (*free_bytes)(const backend *self); /* an estimate of what `allocate` can deliver */

    /* Memory that ops can use, not zeroed. `is_dense` promises that all of it will be touched. */
    void *(*allocate)(const backend *self, size_t n_bytes, bool is_dense);
    void (*release)(const backend *self, void *memory);
    void (*copy)(const backend *self, void *to, const void *from, size_t n_bytes);

    /* The size of a weight's packed copy; 0 if it needs none. A matrix may go without, at a cost in speed. */
    size_t (*packed_bytes)(const backend *self, const op_weight *weight);
    /* Optional for the caller, before `pack`: moves the untouched weight->packed near the threads that will
     * read it when they run `ops`. */
    void (*place)(const backend *self, const op_weight *weight, const op *ops, int32_t n_ops,
                  int32_t n_threads);
    /* Fills the part of weight->packed that holds these rows of one matrix. */
    void (*pack)(const backend *self, const op_weight *weight, int32_t matrix, int32_t first_row,
                 int32_t n_rows, int32_t n_threads);

    size_t (*page_bytes)(const backend *self, const cache_spec *cache);
    size_t (*workspace_bytes)(const backend *self, const program *program);
    void (*prepare)(const backend *self, const program *program); /* once, when it has its workspace */
    /* Returns when the results can be read. */
    void (*run)(const backend *self, const program *program, const step_batch *batch);

    /* For profiles. Measuring takes a second or so, and returns false if memory ran out. */
    product_kernel (*product_kernel)(const backend *self, const op_weight *matrix,
                                     const run_options *options);
    bool (*measure_limits)(const backend *self, device_limits *out, int32_t n_threads);
};

enum {
    BACKEND_ALIGNMENT = 64 /* of what `allocate` returns, and required of every buffer cut from it */
};

static inline size_t align_up(size_t n, size_t multiple) {
    return (n + multiple - 1) / multiple * multiple;
}

#endif
