#include "mpi_flags.h"

#include "base/error.h"

const flag mpi_flag_table[] = {
    {"--mpi", NULL, "spread the model over the ranks that mpirun has started", FLAG_SWITCH,
     offsetof(mpi_flags, is_on)},
    {"--mpi-timeout", "SECONDS", "a rank that owes an answer for so long is lost (default: 60)", FLAG_FLOAT,
     offsetof(mpi_flags, timeout_seconds), 0.1, 1e9},
    {NULL},
};

static infer_cluster *joined;

infer_status mpi_flags_check(const mpi_flags *flags, infer_error *error) {
    if (flags->timeout_seconds > 0 && !flags->is_on)
        return FAIL(error, INFER_ERROR_ARGUMENT, "--mpi-timeout needs --mpi");
    return INFER_OK;
}

infer_status mpi_flags_join(mpi_flags *flags, infer_error *error) {
    const infer_cluster_options options = {sizeof options, .timeout_seconds = flags->timeout_seconds};
    TRY(infer_cluster_join(&joined, &options, error));
    flags->cluster = joined;
    return INFER_OK;
}

void mpi_leave(void) {
    infer_cluster_free(joined);
}
