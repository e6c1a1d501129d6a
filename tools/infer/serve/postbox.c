#include "postbox.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

infer_status postbox_open(postbox *box, infer_error *error) {
    *box = (postbox){PTHREAD_MUTEX_INITIALIZER, .bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    return box->bell >= 0 ? INFER_OK
                          : FAIL(error, INFER_ERROR_IO, "cannot make an eventfd: %s", strerror(errno));
}

void postbox_close(postbox *box) {
    close(box->bell);
}

void parcel_append(parcel *p, parcel *more) {
    writer bytes = p->bytes;
    bytes.has_failed |= more->bytes.has_failed;
    if (bytes.text.length == 0) { /* a whole reply may be large, and is not copied */
        const str_buffer empty = bytes.text;
        bytes.text = more->bytes.text;
        more->bytes.text = empty;
    } else {
        put_raw(&bytes, written(&more->bytes));
    }
    writer_release(&more->bytes);
    *p = (parcel){more->status, more->is_stream, more->is_complete, bytes};
}

void postbox_post(postbox *box, exchange *x) {
    pthread_mutex_lock(&box->lock);
    parcel_append(&x->posted, &x->reply);
    if (!x->has_news) {
        x->has_news = true;
        x->next_with_news = NULL;
        *(box->first ? &box->last->next_with_news : &box->first) = x;
        box->last = x;
    }
    pthread_mutex_unlock(&box->lock);
}

void postbox_ring(postbox *box) {
    pthread_mutex_lock(&box->lock);
    const bool has_news = box->first != NULL;
    pthread_mutex_unlock(&box->lock);
    if (has_news)
        eventfd_write(box->bell, 1);
}

exchange *postbox_collect(parcel *out, postbox *box) {
    pthread_mutex_lock(&box->lock);
    exchange *x = box->first;
    if (x) {
        box->first = x->next_with_news;
        x->has_news = false;
        *out = x->posted;
        x->posted = (parcel){0};
    }
    pthread_mutex_unlock(&box->lock);
    return x;
}
