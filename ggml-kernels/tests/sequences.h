/* Feeds whole sequences through ops that have a cache, a few rows at a time, as the engine would. */
#ifndef INFER_KERNEL_TESTS_SEQUENCES_H
#define INFER_KERNEL_TESTS_SEQUENCES_H

#include "rig.h"

enum {
    MAX_SEQUENCES = 40
};

/* The rig's values hold the rows of one sequence after another. */
typedef struct sequence_set {
    int32_t lengths[MAX_SEQUENCES]; /* up to the first 0 */
    int32_t position_gap;           /* positions skipped after each row */
    int32_t selection_period;       /* of the slots that ops on selected rows run on; 0 without such ops */
} sequence_set;

/* Sequence s joins at step s, so batches are ragged, unless all start together. */
typedef struct schedule {
    int32_t chunk_rows; /* of each sequence in a step */
    int32_t n_threads;
    bool takes_back;   /* each step follows a longer one of NaNs, whose slots are then given up */
    int32_t n_decoded; /* the last rows of each sequence, which go one at a time */
    bool is_op_by_op;  /* each op has a run of its own */
    bool starts_together;
} schedule;

int32_t count_rows(const sequence_set *set);

static inline int32_t position_of(const sequence_set *set, int32_t slot) {
    return slot * (1 + set->position_gap);
}

static inline bool is_selected(const sequence_set *set, int32_t slot) {
    return set->selection_period > 0 && (slot + 1) % set->selection_period == 0;
}

/* Fills the ops' outputs. The rig's values keep all rows in their places, selected or not. Pages come dirty
 * and in shuffled order, and go as soon as a window has passed. */
void run_sequences(rig *r, const op *ops, int32_t n_ops, const sequence_set *set, schedule plan);

/* After run_sequences: each of these schedules must give the last op's output the same bits. On a GPU,
 * they must keep within the bounds instead, and give the same bits when they are repeated. */
void expect_same_on_schedules(rig *r, const op *ops, int32_t n_ops, const sequence_set *set,
                              const schedule *plans, size_t n_plans);

#endif
