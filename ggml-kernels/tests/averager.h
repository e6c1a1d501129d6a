/* A tiny model on a GPU whose answers are known without a reference. Its two layers of attention give every
 * position the same weight, so its logits are the mean of what the tokens so far stand for. A stale length,
 * page or row shows at once.
 *
 * Nothing here asserts, so it can run on any thread and while calls are made to fail. */
#ifndef INFER_KERNEL_TESTS_AVERAGER_H
#define INFER_KERNEL_TESTS_AVERAGER_H

#include "backend.h"

enum {
    N_LAYERS = 2, /* which are the first ops */
    N_OPS = N_LAYERS + 2,
    N_HEADS = 2,
    N_LOGITS = N_HEADS * 16,
    N_SEQUENCES = 2,
    MAX_LENGTH = 12 * PAGE_SLOTS,
    MAX_PAGE_IDS = 4096
};

typedef struct averaged_sequence {
    int32_t length, tokens[MAX_LENGTH];
    int32_t n_pages, pages[N_LAYERS][N_HEADS][MAX_LENGTH / PAGE_SLOTS];
} averaged_sequence;

typedef struct averager {
    const backend *device;
    cache_spec caches[N_LAYERS];
    op ops[N_OPS];
    value_buffer values[N_OPS + N_LAYERS + 2];
    program program;
    char *memory; /* the values, the pages and the workspace */
    char *next_page;
    void *page_memory[MAX_PAGE_IDS];
    int32_t n_pages; /* may be raised, which leaves ids unused */
    averaged_sequence sequences[N_SEQUENCES];
    int32_t next_token;
} averager;

typedef struct averager_step {
    int32_t n_rows[N_SEQUENCES];
    bool is_reversed;  /* the segments */
    bool is_in_pieces; /* each layer has a run of its own, in which the other has no lists */
    int32_t n_top;
    double *op_seconds;
} averager_step;

extern const char WRONG_ANSWER[];

/* Close it even if this fails. */
device_fault open_averager(averager *a, const backend *device, int32_t max_rows);
void close_averager(averager *a);

/* Checks the logits of each segment's last row. After a fault, the sequences are as long as before. */
device_fault run_averager(averager *a, averager_step step);

/* Copies the first page of one list to a new id, and spoils the old one. */
device_fault move_page(averager *a, int32_t sequence, int32_t layer, int32_t head);

#endif
