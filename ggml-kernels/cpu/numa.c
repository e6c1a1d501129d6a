#include "cpu/numa.h"

#include <omp.h>
#include <stdlib.h>

void infer_numa_find_nodes(numa_nodes *out, const machine *m) {
    out->n_nodes = infer_machine_list_nodes(out->processors, MAX_NODES, m);
    out->binds_threads =
        out->n_nodes > 1 && omp_get_proc_bind() == omp_proc_bind_false && !getenv("OMP_PROC_BIND");
}

/* ---- Threads ---- */

static int32_t node_of(const numa_nodes *nodes, int32_t thread, int32_t n_threads) {
    int32_t n_processors = 0, node = 0;
    for (int32_t i = 0; i < nodes->n_nodes; i++)
        n_processors += count_processors(&nodes->processors[i]);
    int32_t middle = (2 * thread + 1) * n_processors / (2 * n_threads); /* of its part of the processors */
    while ((middle -= count_processors(&nodes->processors[node])) >= 0)
        node++;
    return node;
}

/* Returns whether there is an affinity to restore. */
static bool enter_node(processor_set *saved, const numa_nodes *nodes, int32_t thread, int32_t n_threads) {
    if (!nodes->binds_threads || n_threads == 1 || !infer_cpu_get_affinity(saved))
        return false;
    processor_set set = common_processors(saved, &nodes->processors[node_of(nodes, thread, n_threads)]);
    return count_processors(&set) > 0 && infer_cpu_set_affinity(&set);
}

void infer_numa_run(const numa_nodes *nodes, int32_t n_threads, thread_fn *work, void *context) {
#pragma omp parallel num_threads(infer_cpu_secure_threads(n_threads))
    {
        const int32_t thread = omp_get_thread_num(), n_started = omp_get_num_threads();
        processor_set saved;
        const bool is_bound = enter_node(&saved, nodes, thread, n_started);
        work(context, thread, n_started);
        if (is_bound)
            infer_cpu_set_affinity(&saved);
    }
}

/* ---- Weights ----
 *
 * Linux puts a page on the node of the thread that first touches it. In decoding, thread t of n reads part t
 * of n of each matrix's rows, or of the rows of all of an op's outputs or heads together. It takes over a
 * little from its neighbours at the end, which matters only at the border of a node. */

typedef struct placement {
    char *packed;
    size_t matrix_bytes;
    int32_t n_matrices;
    int64_t n_rows;
    int64_t first_row, n_pooled_rows; /* the weight's place among the rows that the threads divide */
} placement;

static void find_pool(placement *p, const op_weight *weight, const op *ops, int32_t n_ops) {
    for (const op *node = ops; node < ops + n_ops; node++) {
        if (node->kind == OP_LINEAR_BY_HEAD && node->by_head.matrix == weight) {
            const int64_t n_rows = p->n_rows * p->n_matrices;
            *p = (placement){p->packed, p->matrix_bytes * (size_t)p->n_matrices, 1, n_rows, 0, n_rows};
            return;
        }
        if (node->kind != OP_LINEAR || node->linear.is_gated)
            continue;
        int64_t first_row = -1, n_rows = 0;
        for (int32_t i = 0; i < node->linear.n_products; i++) {
            const op_weight *matrix = node->linear.products[i].matrix;
            first_row = matrix == weight ? n_rows : first_row;
            n_rows += matrix->rows.n_rows;
        }
        if (first_row >= 0) {
            p->first_row = first_row;
            p->n_pooled_rows = n_rows;
            return;
        }
    }
}

/* Where a thread's part of a matrix starts, and that of the thread before it ends. */
static char *part_start(const placement *p, int32_t matrix, int32_t thread, int32_t n_threads) {
    int64_t row = p->n_pooled_rows * thread / n_threads - p->first_row;
    row = row < 0 ? 0 : row > p->n_rows ? p->n_rows : row;
    return p->packed + (size_t)matrix * p->matrix_bytes + p->matrix_bytes * (size_t)row / (size_t)p->n_rows;
}

/* A huge page goes to one node whole, so only those inside one node's part are allowed. Experts get none,
 * since each such range is a mapping, and a process may have too few of those. */
static void choose_page_sizes(const numa_nodes *nodes, const placement *p, int32_t n_threads) {
    infer_cpu_advise_small_pages(p->packed, (size_t)p->n_matrices * p->matrix_bytes);
    if (p->n_matrices > 1 || !nodes->binds_threads)
        return;
    for (int32_t first = 0, end = 1; end <= n_threads; end++) {
        if (end < n_threads && node_of(nodes, end, n_threads) == node_of(nodes, first, n_threads))
            continue;
        char *start = part_start(p, 0, first, n_threads);
        infer_cpu_advise_huge_pages(start, (size_t)(part_start(p, 0, end, n_threads) - start));
        first = end;
    }
}

static void touch_pages(void *context, int32_t thread, int32_t n_threads) {
    const placement *p = context;
    const size_t page_bytes = infer_cpu_page_bytes();
    for (int32_t matrix = 0; matrix < p->n_matrices; matrix++) {
        char *start = part_start(p, matrix, thread, n_threads);
        const size_t n_bytes = (size_t)(part_start(p, matrix, thread + 1, n_threads) - start);
        for (size_t at = -(uintptr_t)start % page_bytes; at < n_bytes; at += page_bytes)
            start[at] = 0;
    }
}

void infer_numa_place(const numa_nodes *nodes, const op_weight *weight, size_t n_bytes, const op *ops,
                      int32_t n_ops, int32_t n_threads) {
    if (nodes->n_nodes < 2 || n_threads < 2)
        return;
    const tensor_rows *rows = &weight->rows;
    placement p = {weight->packed, n_bytes / (size_t)rows->n_matrices, rows->n_matrices, rows->n_rows, 0,
                   rows->n_rows};
    find_pool(&p, weight, ops, n_ops);
    choose_page_sizes(nodes, &p, n_threads);
    infer_numa_run(nodes, n_threads, touch_pages, &p);
}
