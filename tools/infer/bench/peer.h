/* Runs another runtime's llama-bench: llama.cpp's, or that of a fork such as ik_llama.cpp. */
#ifndef INFER_TOOL_PEER_H
#define INFER_TOOL_PEER_H

#include <stdbool.h>

#include "workload.h"

typedef struct peer {
    const char *program;          /* a path, or a name to look up in PATH */
    const char *const *arguments; /* passed on after ours */
    size_t n_arguments;
    const char *model_path;
    int32_t n_threads;
    bool has_depth; /* it has -d; else -gp, which times generation alone at a depth */
} peer;

/* Sets has_depth from the program's --help. Fails if the program does not start. */
infer_status peer_probe(peer *peer, infer_error *error);

bool peer_can_run(const peer *peer, workload work);

/* One timed run, after the peer's own warm-up. */
infer_status peer_run(double *tokens_per_second, const peer *peer, workload work, infer_error *error);

#endif
