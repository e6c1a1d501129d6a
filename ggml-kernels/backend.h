/* A device that runs ops. The caller has checked every shape and supplies the memory, so only the device
 * itself can fail, and a CPU never does. A backend is immutable once opened: any number of programs may run
 * on it at once. */
#ifndef INFER_BACKEND_H
#define INFER_BACKEND_H

#include "ops.h"

enum {
    PAGE_SLOTS = 32,        /* positions in a page of keys and values */
    PACK_ROW_MULTIPLE = 128 /* a matrix may be packed in pieces that start at multiples of this */
};

/* The cache of one (sequence, layer, KV head), with slots in order of position. The lists of a layer may
 * differ in length by whole pages. A recurrent layer has one list, whose only page is the whole state. */
typedef struct page_list {
    int32_t *pages;     /* ids */
    int32_t first_slot; /* of pages[0]; a multiple of PAGE_SLOTS, above 0 once a window has moved on */
    int32_t end_slot;   /* where the step's first row goes; pages for all its rows are already there */

    /* Both are in the backend's memory, and mostly NULL. */
    uint16_t *queries; /* receives F16 [slot % n_watched][group_size][stored key size], for `tally` */
    struct page_choice *choice; /* the step has one row, which reads only the pages chosen there */
} page_list;

/* Sparse attention. A full page has a sketch of its keys (cache_rows.h), and a row reads the pages in which
 * that promises the highest scores, besides the first and the last two. The choice stands until the list
 * gains a page, or the mean cosine between a row's queries and those that chose falls below
 * MIN_CHOICE_COSINE. In a lent cache, each op makes its own. */
typedef struct page_choice {
    int32_t n_chosen; /* the caller starts it at 0 */
    int32_t n_pages;  /* that the list had */
    /* Then, for the backend alone: float queries[group_size][key_size], int32_t chosen[max_pages],
     * and float estimates[group_size][max_pages]. */
} page_choice;

#define MIN_CHOICE_COSINE 0.9f

enum {
    N_NEWEST_PAGES = 2,
    MIN_CHOSEN_PAGES = 1 + N_NEWEST_PAGES + 1
};

static inline size_t chosen_pages_offset(const cache_spec *cache) {
    return sizeof(page_choice) + (size_t)cache->group_size * (size_t)cache->key_size * sizeof(float);
}

static inline size_t page_choice_bytes(const cache_spec *cache) {
    return chosen_pages_offset(cache) +
           (size_t)(1 + cache->group_size) * (size_t)cache->max_pages * sizeof(float);
}

static inline int32_t count_chosen_pages(float sparsity, int32_t n_pages) {
    const int32_t n_read = n_pages - (int32_t)(sparsity * (float)n_pages);
    return n_read > MIN_CHOSEN_PAGES ? n_read : n_pages < MIN_CHOSEN_PAGES ? n_pages : MIN_CHOSEN_PAGES;
}

/* The attention that the last rows of a full layer's lists gave to each slot, found after their step. It
 * knows no cap and no sinks. */
typedef struct attention_tally {
    const cache_spec *cache;
    const page_list *lists; /* [n_heads], with the queries of those rows */
    void *const *page_memory;
    int32_t n_pages;
    int32_t n_rows;
    bool is_mutual; /* the rows see each other's slots, later ones too, and no others */
    bool takes_max; /* over the rows, instead of their sum */
    int32_t n_threads;
    int32_t max_slots; /* of the lists */
    float *out;        /* [n_heads][group_size][max_slots], in host memory */
    void *workspace;
} attention_tally;

/* Consecutive rows of a step that continue one sequence. At position 0 a recurrent state starts from zero. */
typedef struct batch_segment {
    int32_t first_row, n_rows;
    const page_list *const *lists;      /* [layer][head] */
    const struct adapter_mix *adapters; /* NULL for none; see low_rank.h */
} batch_segment;

typedef struct top_logit {
    int32_t token;
    float logit;
} top_logit;

/* A ragged batch: some sequences with a token each, and some with a piece of their prompt. All of it is
 * in host memory, except the pages themselves. */
typedef struct step_batch {
    const int32_t *tokens, *positions; /* [n_rows] */
    int32_t n_rows;
    const int32_t *selected_rows; /* those whose logits are wanted, in ascending order */
    int32_t n_selected;
    const batch_segment *segments;
    int32_t n_segments;
    void *const *page_memory; /* by page id */
    int32_t n_pages;          /* while a program lives, this only grows, and no page moves */
    int32_t first_op, n_ops;  /* the part of the program to run; all of it if n_ops is 0 */
    double *op_seconds;       /* by op, or NULL: receives the time of each op that has rows */
    /* [n_selected][n_top]: receives the highest values of each row of the last op's output, best first and
     * the lower token on ties. A NaN ranks above all. n_top is at most the row's width and the backend's
     * max_top. */
    top_logit *top;
    int32_t n_top;
    const bool *is_sparse; /* [n_rows]: where a neuron_mask acts. NULL: nowhere */
    /* [n_rows]: 0, or 1 in the second text of a pair. It may be NULL if no op looks rows up by it. */
    const int32_t *token_types;
} step_batch;

static inline int32_t op_rows(const op *node, const step_batch *batch) {
    return node->on_selected_rows ? batch->n_selected : batch->n_rows;
}

/* Which of the step's rows this one of an op's is. */
static inline int32_t step_row(const op *node, const step_batch *batch, int32_t row) {
    return node->on_selected_rows ? batch->selected_rows[row] : row;
}

/* The rows of its table that an OP_EMBED looks up. */
static inline const int32_t *table_rows(const op *node, const step_batch *batch) {
    const table_index index = node->embed.index;
    return index == BY_TOKEN ? batch->tokens : index == BY_POSITION ? batch->positions : batch->token_types;
}

/* Whether the op masks this one of its rows. */
static inline bool is_masked(const op *node, const step_batch *batch, int32_t row) {
    return has_mask(node) && batch->is_sparse && batch->is_sparse[step_row(node, batch, row)];
}

typedef struct value_buffer {
    float *data; /* [rows][width] */
    int32_t width;
} value_buffer;

typedef struct run_options {
    int32_t max_rows, max_selected;
    int32_t n_threads;
    int32_t activation_bits; /* in products with quantized weights: 4, 8, 16, or 0 for each type's own */
} run_options;

/* The fewest bits that activations may be rounded to as they meet a type. `usual` is the device's choice for
 * the types that name no width. */
static inline int32_t product_bits(const type_info *type, int32_t activation_bits, int32_t usual) {
    type = type_dense(type);
    if (activation_bits == 0)
        return type->type == TYPE_W4A4 ? 4 : type->type == TYPE_W4A8 ? 8 : usual;
    return activation_bits == 4 && type->type != TYPE_W4A4 && type->type != TYPE_Q4_0 ? 8 : activation_bits;
}

/* Ops bound to memory, with their weights already packed. No op's output overlaps one of its inputs. */
typedef struct program {
    const op *ops;
    int32_t n_ops;
    const value_buffer *values; /* by id; values[0] is empty */
    const cache_spec *caches;   /* by layer */
    run_options options;
    void *workspace;
    void *state;  /* the backend's, from `prepare` to `finish` */
    int32_t part; /* which of each adapter's parts is for these ops */
} program;

static inline const op *first_op_of(const program *p, const step_batch *batch) {
    return p->ops + batch->first_op;
}

static inline const op *end_op_of(const program *p, const step_batch *batch) {
    return p->ops + (batch->n_ops ? batch->first_op + batch->n_ops : p->n_ops);
}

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
    enum arithmetic arithmetic;
} product_kernel;

/* The best rates that a device reaches when it does nothing else. */
typedef struct device_limits {
    double bytes_per_second; /* read from its main memory */
    double macs_per_second[N_ARITHMETICS];
} device_limits;

/* What went wrong, as a constant string. NULL is success. */
typedef const char *device_fault;

typedef struct backend backend;

struct backend {
    const char *name; /* of its kernel layer, or of the GPU */
    /* Its memory is not the host's: only `copy` reaches it, and every weight must be packed. */
    bool has_own_memory;
    int32_t max_top; /* 0 if step_batch.top is not served */
    void (*close)(backend *self);

    uint64_t (*free_bytes)(const backend *self); /* an estimate of what `allocate` can deliver */

    /* Memory that ops can use, not zeroed. `is_dense` promises that all of it will be touched. */
    void *(*allocate)(const backend *self, size_t n_bytes, bool is_dense);
    void (*release)(const backend *self, void *memory);
    /* Either side may be host memory. */
    device_fault (*copy)(const backend *self, void *to, const void *from, size_t n_bytes);

    /* The size of a weight's packed copy; 0 if it needs none. A matrix may go without, at a cost in speed. */
    size_t (*packed_bytes)(const backend *self, const op_weight *weight);
    /* Optional for the caller, before `pack`: moves the untouched weight->packed near the threads that will
     * read it when they run `ops`. */
    void (*place)(const backend *self, const op_weight *weight, const op *ops, int32_t n_ops,
                  int32_t n_threads);
    /* Fills the part of weight->packed that holds these rows of one matrix. */
    device_fault (*pack)(const backend *self, const op_weight *weight, int32_t matrix, int32_t first_row,
                         int32_t n_rows, int32_t n_threads);

    size_t (*page_bytes)(const backend *self, const cache_spec *cache);
    /* Between a page, or its copy in host memory, and its records (cache_rows.h). */
    void (*unpack_page)(uint8_t *records, const cache_spec *cache, const void *page);
    void (*pack_page)(void *page, const cache_spec *cache, const uint8_t *records);
    size_t (*tally_bytes)(const attention_tally *tally); /* of its workspace */
    device_fault (*tally)(const backend *self, const attention_tally *tally);

    size_t (*workspace_bytes)(const backend *self, const program *program);
    device_fault (*prepare)(const backend *self, program *program); /* once, when it has its workspace */
    void (*finish)(const backend *self, program *program); /* undoes `prepare`, even one that failed */

    /* Returns when the results can be read. */
    device_fault (*run)(const backend *self, const program *program, const step_batch *batch);

    /* For profiles. Measuring takes a second or so, and returns false if memory ran out. */
    struct product_kernel (*product_kernel)(const backend *self, const op_weight *matrix,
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
