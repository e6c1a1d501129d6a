/* A benchmark and its results: bench.c runs it, and report.c prints them. */
#ifndef INFER_TOOL_BENCH_H
#define INFER_TOOL_BENCH_H

#include "../command.h"
#include "../input.h"
#include "common/progress.h"
#include "common/series.h"
#include "peer.h"

enum {
    MAX_RUNS = 1000,
    MAX_PEERS = 8
};

typedef struct benchmark {
    flag_list prompt_flags, gen_flags, depth_flags, peer_programs, peer_arguments;
    int32_t n_runs, n_parallel;
    const char *format;
    char **argv;
    bool no_warm_up, shows_profile;

    number_list prompts, gens, depths;
    workload *works;
    size_t n_works, work_capacity;
    infer_model *model;
    infer_engine *engine;
    peer peers[MAX_PEERS];
    size_t n_peers;
    device_rates *limits; /* measured only for a profile or a comparison */
    size_t n_devices;
    progress_bar bar;
    json_t *rows;
} benchmark;

typedef struct peer_result {
    double speeds[MAX_RUNS];
    series speed; /* empty if the peer cannot run the test */
    double ratio; /* NaN likewise */
} peer_result;

typedef struct result {
    workload work;
    char name[64];
    timing runs[MAX_RUNS];
    series speed, nanoseconds;
    peer_result peers[MAX_PEERS];
    profile_table profile; /* if the limits were measured */
} result;

static inline bool has_limits(const benchmark *b) {
    return b->shows_profile || b->n_peers > 0;
}

static inline double speed_of(timing run) {
    return (double)run.n_tokens / run.seconds;
}

/* Prints the result of b->works[index], in the format that was asked for. */
infer_status bench_report(const result *r, benchmark *b, const model_flags *model, size_t index,
                          infer_error *error);

#endif
