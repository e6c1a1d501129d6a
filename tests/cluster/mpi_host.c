/* Hosts that the library must not bring down.
 *
 *     mpi_host MODEL    uses MPI before and after. Its rank 0 stays out, and the others form a cluster twice
 * over. mpi_host          leaves MPI to the library, joins twice, and finalizes MPI under its cluster. */
#include <mpi.h>
#include <stdio.h>

#include "infer.h"

static infer_status lead(infer_cluster *cluster, const char *path, infer_error *error) {
    infer_model *model = NULL;
    infer_engine *engine = NULL;
    const infer_model_options options = {sizeof options, .n_threads = 1, .cluster = cluster};
    const infer_request request = {sizeof request, (const infer_token[]){'a'}, 1,
                                   &(infer_sampling){sizeof(infer_sampling)}, .max_tokens = 8};
    infer_status status = infer_model_load(&model, path, &options, error);
    if (status == INFER_OK)
        status = infer_engine_create(&engine, model, NULL, error);
    if (status == INFER_OK)
        status = infer_engine_submit(NULL, engine, &request, error);
    while (status == INFER_OK && infer_engine_get_stats(engine)->n_requests > 0) {
        status = infer_engine_step(engine, error);
        for (const infer_event *event; (event = infer_engine_next_event(engine));)
            if (event->kind == INFER_EVENT_TOKEN)
                printf("%d\n", event->token);
    }
    infer_engine_free(engine);
    infer_model_free(model);
    return status;
}

static infer_status take_part(MPI_Comm *members, const char *path, infer_error *error) {
    infer_cluster *cluster;
    const infer_cluster_options options = {sizeof options, .communicator = members};
    infer_status status = infer_cluster_join(&cluster, &options, error);
    if (status == INFER_OK)
        status = infer_cluster_get_info(cluster)->rank == 0
                     ? lead(cluster, path, error)
                     : infer_cluster_follow(cluster, path, NULL, error);
    infer_cluster_free(cluster);
    return status;
}

static int misuse(void) {
    infer_cluster *first, *second;
    infer_error error;
    if (infer_cluster_join(&first, NULL, NULL) != INFER_OK ||
        infer_cluster_join(&second, NULL, &error) == INFER_OK)
        return 1;
    puts(error.message);
    MPI_Finalize();
    infer_cluster_free(first);
    return 0;
}

int main(int argc, char **argv) {
    if (argc == 1)
        return misuse();
    int rank;
    MPI_Comm members;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, rank == 0 ? MPI_UNDEFINED : 0, rank, &members);
    infer_error error;
    for (int i = 0; i < 2; i++)
        if (take_part(&members, argv[1], &error) != INFER_OK) {
            fprintf(stderr, "%d: %s\n", rank, error.message);
            if (rank > 0)
                return 1;
        }
    MPI_Errhandler handler;
    MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
    MPI_Barrier(MPI_COMM_WORLD);
    const int has_changed = handler != MPI_ERRORS_ARE_FATAL;
    MPI_Finalize();
    return has_changed;
}
