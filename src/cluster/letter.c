#include "cluster/letter.h"

#include <string.h>

static parcel parcel_of(const infer_cluster *c, bool is_incoming, void *data, int32_t n_bytes) {
    return (parcel){c->addressee, is_incoming, data, n_bytes, 1};
}

static size_t at_most(size_t n, int32_t limit) {
    return n < (size_t)limit ? n : (size_t)limit;
}

/* ---- Writing ---- */

void infer_letter_send(infer_cluster *c) {
    letter_page *page = &c->outgoing;
    infer_cluster_post(c, parcel_of(c, false, &page->n_bytes, sizeof page->n_bytes));
    infer_cluster_post(c, parcel_of(c, false, page->bytes, page->n_bytes));
    infer_cluster_wait(c);
    page->n_bytes = 0;
}

void infer_letter_put(infer_cluster *c, const void *bytes, size_t n_bytes) {
    letter_page *page = &c->outgoing;
    for (size_t done = 0, n; done < n_bytes; done += n) {
        if (page->n_bytes == LETTER_PAGE_BYTES)
            infer_letter_send(c);
        n = at_most(n_bytes - done, LETTER_PAGE_BYTES - page->n_bytes);
        memcpy(page->bytes + page->n_bytes, (const char *)bytes + done, n);
        page->n_bytes += (int32_t)n;
    }
}

void infer_letter_order(infer_cluster *c, int32_t rank, order what) {
    c->addressee = rank;
    LETTER_PUT(c, what);
}

void infer_letter_order_all(infer_cluster *c, order what, const void *bytes, size_t n_bytes) {
    for (int32_t rank = LEADER + 1; rank < c->info.n_ranks; rank++) {
        infer_letter_order(c, rank, what);
        infer_letter_put(c, bytes, n_bytes);
        infer_letter_send(c);
    }
}

/* ---- Reading ---- */

static void receive_page(infer_cluster *c, void (*wait)(infer_cluster *)) {
    letter_page *page = &c->incoming;
    infer_cluster_post(c, parcel_of(c, true, &page->n_bytes, sizeof page->n_bytes));
    wait(c);
    if (page->n_bytes <= 0 || page->n_bytes > LETTER_PAGE_BYTES)
        infer_cluster_fail(c, "rank %d cannot understand rank %d", c->info.rank, c->addressee);
    infer_cluster_post(c, parcel_of(c, true, page->bytes, page->n_bytes));
    infer_cluster_wait(c);
    page->n_read = 0;
}

void infer_letter_get(infer_cluster *c, void *bytes, size_t n_bytes) {
    letter_page *page = &c->incoming;
    for (size_t done = 0; done < n_bytes && is_intact(c);) {
        const size_t n = at_most(n_bytes - done, page->n_bytes - page->n_read);
        if (n == 0)
            receive_page(c, infer_cluster_wait);
        else if (bytes)
            memcpy((char *)bytes + done, page->bytes + page->n_read, n);
        page->n_read += (int32_t)n;
        done += n;
    }
    if (bytes && !is_intact(c))
        memset(bytes, 0, n_bytes);
}

order infer_letter_await_order(infer_cluster *c) {
    receive_page(c, infer_cluster_wait_idly);
    order what;
    LETTER_GET(c, what);
    return what;
}
