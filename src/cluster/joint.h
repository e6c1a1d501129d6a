/* A program that all ranks run together, each on its share of the model. The leader sends a follower each
 * step, with the lists of pages of that rank's heads. Between exchanges, every rank's CPU runs its own ops.
 */
#ifndef INFER_CLUSTER_JOINT_H
#define INFER_CLUSTER_JOINT_H

#include "base/memory.h"
#include "cluster/exchange.h"
#include "cluster/letter.h"
#include "low_rank.h"

/* What one op has to do with the other ranks. It is zeroed for most. */
typedef struct op_sharing {
    column_move moves[MAX_OP_VALUES]; /* of an exchange */
    division table_rows;              /* of an OP_EMBED that has only this rank's tokens */
} op_sharing;

/* How one rank's ops fit with the others'. */
typedef struct model_share {
    infer_cluster *cluster;
    int32_t n_layers;
    division *lists; /* by layer: of its cache's lists. The leader's start at 0. */
    op_sharing *ops;
} model_share;

/* It must not move once it is open. */
typedef struct joint_program {
    const model_share *share;
    const infer_allocator *allocator;
    cache_spec *caches;   /* by layer, of this rank's heads */
    int32_t *table_rows;  /* [max_rows] */
    bool is_open;         /* on the followers, as far as the leader knows */
    int32_t n_sent_pages; /* whose addresses the followers have */
} joint_program;

/* `caches` are those of the whole model. False if memory ran out; close it even then. */
bool infer_joint_init(joint_program *out, const model_share *share, const cache_spec *caches,
                      int32_t max_rows, const infer_allocator *allocator);

/* On the leader, has each follower make its side. */
infer_status infer_joint_open(joint_program *j, const cache_spec *caches, const run_options *options,
                              infer_error *error);

/* Accepts a zeroed struct. */
void infer_joint_close(joint_program *j);

/* Fails only if the cluster has. */
infer_status infer_joint_run(joint_program *j, const backend *cpu, const program *p, const step_batch *batch,
                             infer_error *error);

/* ---- Reading the leader's orders. Each of these three starts with the program's object_key. ---- */

/* What a follower keeps of a program. Start from {{allocator}}. */
typedef struct followed_program {
    arena memory;
    run_options options;
    cache_spec *caches; /* of the whole model */
    void **pages;       /* by id */
    char *room;         /* for the arrays of a step */
    size_t pages_capacity, room_capacity;
} followed_program;

/* Reads the rest of ORDER_OPEN_PROGRAM, even if it fails. */
infer_status infer_joint_read_program(followed_program *out, const model_share *share, infer_error *error);

/* The follower's adapter for one of the leader's. */
typedef const adapter_part *adapter_finder(const void *user, object_key key);

/* Reads the rest of ORDER_STEP. The batch is valid until the next, unless the cluster has failed. */
void infer_joint_read_step(step_batch *out, followed_program *f, const model_share *share,
                           adapter_finder *find_adapter, const void *user);

void infer_joint_forget_program(followed_program *f);

#endif
