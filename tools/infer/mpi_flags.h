/* Running as one rank of an MPI job. */
#ifndef INFER_TOOL_MPI_FLAGS_H
#define INFER_TOOL_MPI_FLAGS_H

#include "common/flags.h"
#include "infer.h"

typedef struct mpi_flags {
    bool is_on;
    float timeout_seconds;
    infer_cluster *cluster; /* once it is joined */
} mpi_flags;

extern const flag mpi_flag_table[];

infer_status mpi_flags_check(const mpi_flags *flags, infer_error *error);
infer_status mpi_flags_join(mpi_flags *flags, infer_error *error);

/* Leaves the job, if one was joined. Call it last, when the command has freed its model. */
void mpi_leave(void);

#endif
