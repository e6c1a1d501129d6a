/* One thread's view of a step, and the ops that it runs. Every thread runs every op, taking its share of the
 * work; the caller puts a barrier after each. */
#ifndef INFER_CPU_WORKER_H
#define INFER_CPU_WORKER_H

#include "cpu/kernels.h"
#include "cpu/team.h"

/* Part of the workspace, cut up anew by each op. Without a base it only measures. */
typedef struct scratch {
    char *base;
    size_t n_used;
} scratch;

static inline void *scratch_take(scratch *s, size_t count, size_t item_bytes) {
    size_t offset = s->n_used;
    s->n_used += align_up(count * item_bytes, BACKEND_ALIGNMENT);
    return s->base ? s->base + offset : NULL;
}

typedef struct worker {
    const cpu_kernels *kernels;
    const program *program;
    const step_batch *batch;
    int32_t n_rows; /* of the current op; when measuring, the most that it can have */
    team_member team;
    scratch shared, own;
} worker;

static inline bool is_measuring(const worker *w) {
    return !w->shared.base || !w->own.base;
}

static inline int32_t value_width(const worker *w, int32_t id) {
    return w->program->values[id].width;
}

static inline float *value_row(const worker *w, int32_t id, int64_t row) {
    return w->program->values[id].data + row * value_width(w, id);
}

/* Each op first takes its scratch. If the worker is only measuring, it then returns. */
typedef void cpu_op(worker *w, const op *node);

cpu_op infer_cpu_rowwise, infer_cpu_elementwise, infer_cpu_gather, infer_cpu_linear, infer_cpu_linear_by_head,
    infer_cpu_experts, infer_cpu_attention, infer_cpu_convolve, infer_cpu_delta_scan;

size_t infer_cpu_state_bytes(const cache_spec *cache);

/* From a recurrent state's record to its page, or the other way. */
void infer_cpu_move_state(float *to, const float *from, const cache_spec *cache, bool is_to_page);

#endif
