/* Carries replies to the HTTP thread. Posting does not wake it; ringing does, so all that a step wrote costs
 * one wake-up. */
#ifndef INFER_SERVE_POSTBOX_H
#define INFER_SERVE_POSTBOX_H

#include "exchange.h"

typedef struct postbox {
    pthread_mutex_t lock;
    exchange *first, *last; /* of those with news */
    int bell;               /* an eventfd */
} postbox;

infer_status postbox_open(postbox *box, infer_error *error);
void postbox_close(postbox *box);

/* Moves x->reply to the box. */
void postbox_post(postbox *box, exchange *x);

/* If anything has been posted. */
void postbox_ring(postbox *box);

/* Takes the next exchange with news, and gives all that it has posted since it was last taken. NULL if there
 * is none. */
exchange *postbox_collect(parcel *out, postbox *box);

/* Adds `more` to the end of a parcel, and leaves it without bytes. */
void parcel_append(parcel *p, parcel *more);

#endif
