/* The leader's orders and the followers' answers. A letter is any number of bytes, which travel a page at a
 * time, so writing one allocates nothing. Structs go as they are, since all ranks run one version. A letter
 * is read to its end before the next, and after a fault it reads as zeros. */
#ifndef INFER_CLUSTER_LETTER_H
#define INFER_CLUSTER_LETTER_H

#include "cluster/cluster.h"

typedef enum order {
    ORDER_DISMISS, /* also what a follower reads after a fault */
    /* engine/spread.h */
    ORDER_LOAD_MODEL,
    ORDER_FREE_MODEL,
    ORDER_LOAD_ADAPTER,
    ORDER_FREE_ADAPTER,
    /* joint.h */
    ORDER_OPEN_PROGRAM,
    ORDER_CLOSE_PROGRAM,
    ORDER_STEP,
    /* remote.h */
    ORDER_MEASURE_MEMORY,
    ORDER_ALLOCATE,
    ORDER_RELEASE,
    ORDER_COPY,
    ORDER_TALLY
} order;

/* What a follower knows one of the leader's objects by: its address there. */
typedef uintptr_t object_key;

/* Starts a letter to a follower. */
void infer_letter_order(infer_cluster *c, int32_t rank, order what);

/* A follower's letters go to the leader, and need no start. */
void infer_letter_put(infer_cluster *c, const void *bytes, size_t n_bytes);
void infer_letter_send(infer_cluster *c);

/* A whole letter, the same for all followers. */
void infer_letter_order_all(infer_cluster *c, order what, const void *bytes, size_t n_bytes);

/* Waits for as long as it takes. */
order infer_letter_await_order(infer_cluster *c);

/* From the leader, or on the leader from the rank that it last wrote to. With NULL, skips the bytes. */
void infer_letter_get(infer_cluster *c, void *bytes, size_t n_bytes);

#define LETTER_PUT(c, object) infer_letter_put(c, &(object), sizeof(object))
#define LETTER_GET(c, object) infer_letter_get(c, &(object), sizeof(object))

#endif
