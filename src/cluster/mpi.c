/* The plug-in: a transport on the system's MPI, and the only code that is linked with it. */
#include <mpi.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cluster/transport.h"

enum {
    PARCEL_TAG,
    ALERT_TAG
};

typedef struct posting {
    MPI_Request request;
    int32_t peer;
} posting;

typedef struct mpi_transport {
    transport table;
    MPI_Comm ranks; /* a duplicate, so that no message meets the host's, and errors come back as codes */
    bool owns_mpi, is_abandoned;
    char fault[MPI_MAX_ERROR_STRING], alert[ALERT_BYTES];
    int32_t n_posted, n_through;
    posting postings[];
} mpi_transport;

/* Whether this code has initialized MPI, which, like MPI's own state, is the whole process's. */
static atomic_bool has_started_mpi;

/* MPI would end the process, or worse. */
static transport_fault refuse_call(void) {
    int is_finalized = 0, thread_level = 0, is_main_thread = 0;
    MPI_Finalized(&is_finalized);
    if (is_finalized)
        return "MPI has been finalized, and cannot start again";
    MPI_Query_thread(&thread_level);
    if (thread_level >= MPI_THREAD_SERIALIZED)
        return NULL;
    MPI_Is_thread_main(&is_main_thread);
    return is_main_thread ? NULL
                          : "MPI was initialized for its main thread alone; ask for MPI_THREAD_SERIALIZED";
}

static transport_fault describe(mpi_transport *t, int code) {
    int length;
    if (code == MPI_SUCCESS)
        return NULL;
    return MPI_Error_string(code, t->fault, &length) == MPI_SUCCESS ? t->fault : "MPI failed";
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it knows of MPI_Wait, but not of MPI_Test */

static int start(mpi_transport *t, const parcel *p, int count, MPI_Datatype type) {
    posting *next = &t->postings[t->n_posted];
    next->peer = p->peer;
    const int code = p->is_incoming
                         ? MPI_Irecv(p->data, count, type, p->peer, PARCEL_TAG, t->ranks, &next->request)
                         : MPI_Isend(p->data, count, type, p->peer, PARCEL_TAG, t->ranks, &next->request);
    t->n_posted += code == MPI_SUCCESS;
    return code;
}

static int start_rows(mpi_transport *t, const parcel *p) {
    MPI_Datatype rows;
    int code = MPI_Type_create_hvector(p->n_rows, p->row_bytes, (MPI_Aint)p->stride_bytes, MPI_BYTE, &rows);
    if (code != MPI_SUCCESS)
        return code;
    code = MPI_Type_commit(&rows);
    code = code == MPI_SUCCESS ? start(t, p, 1, rows) : code;
    MPI_Type_free(&rows); /* the request holds it for as long as it needs it */
    return code;
}

static transport_fault post(transport *self, const parcel *p) {
    mpi_transport *t = (mpi_transport *)self;
    const transport_fault refusal = refuse_call();
    return refusal ? refusal
                   : describe(t, p->n_rows == 1 ? start(t, p, p->row_bytes, MPI_BYTE) : start_rows(t, p));
}

static transport_fault poll_parcels(transport *self, int32_t *awaited) {
    mpi_transport *t = (mpi_transport *)self;
    for (; t->n_through < t->n_posted; t->n_through++) {
        posting *next = &t->postings[t->n_through];
        int is_through = 0;
        const int code = MPI_Test(&next->request, &is_through, MPI_STATUS_IGNORE);
        *awaited = next->peer;
        if (code != MPI_SUCCESS || !is_through)
            return describe(t, code);
    }
    t->n_posted = t->n_through = 0;
    *awaited = NO_RANK;
    return NULL;
}

static void abandon(transport *self, const char reason[ALERT_BYTES]) {
    mpi_transport *t = (mpi_transport *)self;
    t->is_abandoned = true;
    if (refuse_call())
        return;
    for (posting *p = t->postings + t->n_through; p < t->postings + t->n_posted; p++)
        if (p->request != MPI_REQUEST_NULL && MPI_Cancel(&p->request) == MPI_SUCCESS)
            MPI_Request_free(&p->request);
    memcpy(t->alert, reason, ALERT_BYTES);
    for (int32_t peer = 0; peer < self->n_ranks; peer++) {
        MPI_Request *request = &t->postings[peer].request;
        if (peer != self->rank &&
            MPI_Isend(t->alert, ALERT_BYTES, MPI_BYTE, peer, ALERT_TAG, t->ranks, request) == MPI_SUCCESS)
            MPI_Request_free(request);
    }
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static bool was_abandoned(transport *self, char reason[ALERT_BYTES]) {
    const mpi_transport *t = (mpi_transport *)self;
    int has_come = 0;
    MPI_Status found;
    return !refuse_call() &&
           MPI_Iprobe(MPI_ANY_SOURCE, ALERT_TAG, t->ranks, &has_come, &found) == MPI_SUCCESS && has_come &&
           MPI_Recv(reason, ALERT_BYTES, MPI_BYTE, found.MPI_SOURCE, ALERT_TAG, t->ranks,
                    MPI_STATUS_IGNORE) == MPI_SUCCESS;
}

/* After a loss, finalizing would wait for the lost rank, and MPI may yet read the alert. A launcher ends the
 * whole job when one process exits without having finalized. */
static void close_transport(transport *self) {
    mpi_transport *t = (mpi_transport *)self;
    if (t->is_abandoned)
        return;
    if (!refuse_call()) {
        MPI_Comm_free(&t->ranks);
        if (t->owns_mpi)
            MPI_Finalize();
    }
    free(t);
}

static transport_fault start_mpi(bool *owns_mpi) {
    int is_initialized = 0, thread_level;
    MPI_Initialized(&is_initialized);
    *owns_mpi = !is_initialized;
    if (is_initialized ? atomic_load(&has_started_mpi) : atomic_exchange(&has_started_mpi, true))
        return "MPI lasts only as long as the cluster that started it; to join twice, initialize it yourself";
    if (is_initialized)
        return refuse_call();
    if (MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &thread_level) != MPI_SUCCESS)
        return "MPI cannot be initialized";
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN); /* they get the errors of no communicator */
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    return NULL;
}

static transport_fault open_transport(transport **out, const void *communicator) {
    bool owns_mpi;
    const transport_fault fault = start_mpi(&owns_mpi);
    if (fault)
        return fault;
    MPI_Comm given = communicator ? *(const MPI_Comm *)communicator : MPI_COMM_WORLD, ranks;
    int is_between_groups = 0, rank, n_ranks;
    if (given == MPI_COMM_NULL || MPI_Comm_test_inter(given, &is_between_groups) != MPI_SUCCESS ||
        is_between_groups)
        return "the communicator is null, or joins two groups";
    if (MPI_Comm_dup(given, &ranks) != MPI_SUCCESS)
        return "the communicator cannot be duplicated";
    MPI_Comm_set_errhandler(ranks, MPI_ERRORS_RETURN);
    MPI_Comm_rank(ranks, &rank);
    MPI_Comm_size(ranks, &n_ranks);

    mpi_transport *t = malloc(sizeof *t + (size_t)n_ranks * MAX_PARCELS_PER_PEER * sizeof(posting));
    if (!t)
        return "out of memory";
    *t = (mpi_transport){
        {rank, n_ranks, post, poll_parcels, abandon, was_abandoned, close_transport}, ranks, owns_mpi};
    *out = &t->table;
    return NULL;
}

__attribute__((visibility("default")))
const transport_plugin infer_transport_plugin = {TRANSPORT_PLUGIN_VERSION, open_transport};
