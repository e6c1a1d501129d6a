/* A stand-in for the MPI plug-in, on pairs of local sockets that the test has made. Ranks then need no
 * launcher, start at once, sleep while they wait, and can be sanitized. */
#ifndef INFER_TESTS_SOCKETS_H
#define INFER_TESTS_SOCKETS_H

enum {
    MAX_TEST_RANKS = 8
};

/* One rank's descriptors, which its transport closes. It is the communicator; without one, $INFER_TEST_WIRING
 * has the same numbers: rank, n_ranks, and a stream and an alert for each rank. */
typedef struct wiring {
    int rank, n_ranks;
    int streams[MAX_TEST_RANKS]; /* to each other rank */
    int alerts[MAX_TEST_RANKS];  /* datagrams: this rank's is read, and the others' are written */
} wiring;

#endif
