#include "cluster/task.h"

#include <math.h>
#include <omp.h>
#include <string.h>

#define MAX_SECONDS_BETWEEN_CALLS 1.0

static void schedule_roll_call(infer_cluster *c) {
    c->next_roll_call = omp_get_wtime() + fmin(c->timeout_seconds / 8, MAX_SECONDS_BETWEEN_CALLS);
}

static infer_status judge_rank(const infer_cluster *c, int32_t rank, infer_error *error) {
    const task_report *report = &c->reports[rank], *leader = &c->reports[LEADER];
    if (report->outcome.status != INFER_OK && rank == c->info.rank)
        return FAIL(error, report->outcome.status, "%s", report->outcome.message);
    if (report->outcome.status != INFER_OK)
        return FAIL(error, report->outcome.status, "rank %d: %s", rank, report->outcome.message);
    if (*report->kernel_layer && *leader->kernel_layer &&
        strcmp(report->kernel_layer, leader->kernel_layer) != 0)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "rank %d runs the kernel layer %s, and rank 0 %s, which rounds differently; name one "
                    "that all hosts have (--isa)",
                    rank, report->kernel_layer, leader->kernel_layer);
    if (report->file_hash && leader->file_hash && report->file_hash != leader->file_hash)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "rank %d has a different file than rank 0, or other overrides of its metadata", rank);
    return INFER_OK;
}

/* By the last roll call. */
static infer_status judge(const infer_cluster *c, infer_error *error) {
    TRY(infer_cluster_status(c, error));
    for (int32_t rank = 0; rank < c->info.n_ranks; rank++)
        TRY(judge_rank(c, rank, error));
    return INFER_OK;
}

/* Whether all have come as far as this rank. */
static bool have_caught_up(const infer_cluster *c) {
    for (const task_report *r = c->reports; r < c->reports + c->info.n_ranks; r++)
        if (own_report(c)->is_done ? !r->is_done : !r->has_arrived)
            return false;
    return true;
}

static infer_status call_roll(infer_cluster *c, infer_error *error) {
    infer_cluster_share(c, c->reports, sizeof *c->reports);
    schedule_roll_call(c);
    const infer_status status = judge(c, error);
    c->has_task_failed = status != INFER_OK;
    return status;
}

static infer_status await_others(infer_cluster *c, infer_error *error) {
    do
        TRY(call_roll(c, error));
    while (!have_caught_up(c));
    return INFER_OK;
}

void infer_task_begin(infer_cluster *c) {
    memset(c->reports, 0, (size_t)c->info.n_ranks * sizeof *c->reports);
    c->has_task_failed = false;
    schedule_roll_call(c);
}

infer_status infer_task_check_in(infer_cluster *c, infer_error *error) {
    return c && omp_get_wtime() >= c->next_roll_call ? call_roll(c, error) : INFER_OK;
}

infer_status infer_task_meet(infer_cluster *c, infer_error *error) {
    if (!c)
        return INFER_OK;
    own_report(c)->has_arrived = true;
    return await_others(c, error);
}

infer_status infer_task_end(infer_cluster *c, infer_status status, infer_error *error) {
    if (c->has_task_failed)
        return judge(c, error);
    own_report(c)->is_done = true;
    if (status != INFER_OK)
        own_report(c)->outcome = *error;
    return await_others(c, error);
}
