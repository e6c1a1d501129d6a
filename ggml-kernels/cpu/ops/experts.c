/* OP_EXPERTS. Each use of an expert by a token is a job. Jobs are sorted by expert, so that every expert is
 * one product over its own tokens, which it reads in place. A token adds its experts in ascending order.
 *
 * Ranks exchange the hidden values, [token][n_used][the experts' width], so the op also runs in halves.
 * Without `down` they are its output, and without `gate` and `up` they are in0. */
#include <string.h>

#include "cpu/matmul.h"
#include "routing.h"

enum {
    GATE,
    UP,
    DOWN,
    N_PRODUCTS
};

typedef struct job {
    int32_t expert, token;
    int32_t use; /* its place among all tokens' choices */
    float share;
} job;

/* Jobs of one expert, no more than a tile takes. */
typedef struct job_run {
    int32_t first, n_jobs;
} job_run;

typedef struct experts_work {
    product products[N_PRODUCTS];
    tile_scratch tile;
    input_set inputs, hidden_inputs; /* by token; by job */
    float *hidden;                   /* [use][the experts' width] */
    expert_choice *chosen;           /* [token][n_used] */
    /* Each thread sorts for itself, which is quicker than waiting for one to do it. */
    job *jobs;
    job_run *runs;
    int32_t n_runs;
    int32_t *next_job; /* by expert */
} experts_work;

static void sort_jobs(experts_work *work, int32_t n_tokens, int32_t n_used, int32_t n_experts) {
    memset(work->next_job, 0, (size_t)n_experts * sizeof *work->next_job);
    for (int32_t i = 0; i < n_tokens * n_used; i++)
        work->next_job[work->chosen[i].expert]++;
    for (int32_t expert = 0, first = 0; expert < n_experts; expert++) {
        int32_t count = work->next_job[expert];
        for (int32_t done = 0; done < count; done += MAX_TILE_TOKENS)
            work->runs[work->n_runs++] = (job_run){first + done, min_i32(count - done, MAX_TILE_TOKENS)};
        work->next_job[expert] = first;
        first += count;
    }
    const expert_choice *choice = work->chosen;
    for (int32_t token = 0; token < n_tokens; token++)
        for (int32_t i = 0; i < n_used; i++, choice++)
            work->jobs[work->next_job[choice->expert]++] =
                (job){choice->expert, token, token * n_used + i, choice->share};
}

/* A thread takes the same rows of whichever experts are chosen, and numa.c has put those on its node. */
static void compute_hidden(worker *w, const experts_work *work) {
    if (work->n_runs == 0)
        return;
    const int32_t width = work->products[GATE].rows->n_rows;
    const int32_t tile_rows = infer_cpu_tile_rows(w, (int64_t)count_panels(width) * work->n_runs);
    const int32_t n_tiles = divide_up(width, tile_rows);
    for (int64_t item; infer_team_next(&w->team, &item, (int64_t)n_tiles * work->n_runs);) {
        job_run run = work->runs[item % work->n_runs];
        int32_t first_row = (int32_t)(item / work->n_runs) * tile_rows;
        input_row inputs[MAX_TILE_TOKENS];
        tile_range range = {work->jobs[run.first].expert, first_row, min_i32(tile_rows, width - first_row),
                            inputs, run.n_jobs};
        for (int i = GATE; i <= UP; i++) {
            for (int32_t j = 0; j < run.n_jobs; j++)
                inputs[j] = work->inputs.rows[i][work->jobs[run.first + j].token];
            infer_cpu_multiply_tile(w, &work->tile, &work->products[i], &range);
            for (int32_t j = 0; j < run.n_jobs; j++) {
                float *hidden =
                    work->hidden + (size_t)work->jobs[run.first + j].use * (size_t)width + first_row;
                const float *sums = work->tile.sums + j * SUMS_STRIDE;
                if (i == GATE)
                    memcpy(hidden, sums, (size_t)range.n_rows * sizeof *sums);
                else
                    w->kernels->multiply(hidden, hidden, sums, range.n_rows);
            }
        }
    }
}

/* Threads divide the outputs and each visits every expert, so no sum is shared. */
static void compute_outputs(worker *w, const op *node, const experts_work *work) {
    const product *down = &work->products[DOWN];
    const int32_t width = down->rows->n_rows, tile_rows = infer_cpu_tile_rows(w, count_panels(width));
    for (int64_t item; infer_team_next(&w->team, &item, divide_up(width, tile_rows));) {
        int32_t first_row = (int32_t)item * tile_rows, n_rows = min_i32(tile_rows, width - first_row);
        for (int32_t token = 0; token < w->n_rows; token++) {
            float *out = value_row(w, node->outputs[0], token) + first_row;
            if (node->inputs[1])
                memcpy(out, value_row(w, node->inputs[1], token) + first_row, (size_t)n_rows * sizeof *out);
            else
                memset(out, 0, (size_t)n_rows * sizeof *out);
        }
        for (const job_run *run = work->runs; run < work->runs + work->n_runs; run++) {
            const job *jobs = work->jobs + run->first;
            tile_range range = {jobs[0].expert, first_row, n_rows, work->hidden_inputs.rows[0] + run->first,
                                run->n_jobs};
            infer_cpu_multiply_tile(w, &work->tile, down, &range);
            for (int32_t j = 0; j < run->n_jobs; j++)
                w->kernels->blend(value_row(w, node->outputs[0], jobs[j].token) + first_row, 1,
                                  work->tile.sums + j * SUMS_STRIDE, jobs[j].share, n_rows);
        }
    }
}

void infer_cpu_experts(worker *w, const op *node) {
    const routing_step *routing = &node->experts.routing;
    const int32_t n_experts = value_width(w, node->inputs[2]), n_used = routing->n_used;
    const product_step *steps[] = {&node->experts.gate, &node->experts.up, &node->experts.down};
    const bool has_up = steps[UP]->matrix, has_down = steps[DOWN]->matrix;
    const int32_t first = has_up ? GATE : DOWN, end = has_down ? N_PRODUCTS : DOWN;
    experts_work work = {0};
    for (int32_t i = first; i < end; i++)
        work.products[i] = infer_cpu_product(w, steps[i]);
    const size_t n_jobs = (size_t)w->n_rows * (size_t)n_used;
    const size_t width =
        (size_t)(has_up ? work.products[UP].rows->n_rows : value_width(w, node->inputs[0]) / n_used);
    work.tile = infer_cpu_take_tile(w, work.products + first, end - first);
    work.inputs = infer_cpu_take_inputs(w, &w->shared, work.products, DOWN - first, (size_t)w->n_rows);
    work.hidden_inputs = infer_cpu_take_inputs(w, &w->shared, &work.products[DOWN], end - DOWN, n_jobs);
    work.hidden = has_up && has_down ? scratch_take(&w->shared, n_jobs * width, sizeof(float))
                                     : w->program->values[has_up ? node->outputs[0] : node->inputs[0]].data;
    work.chosen = scratch_take(&w->shared, n_jobs, sizeof(expert_choice));
    work.jobs = scratch_take(&w->own, n_jobs, sizeof(job));
    work.runs = scratch_take(&w->own, n_jobs, sizeof(job_run));
    work.next_job = scratch_take(&w->own, (size_t)n_experts, sizeof(int32_t));
    if (is_measuring(w))
        return;

    for (int64_t token; infer_team_next(&w->team, &token, w->n_rows);) {
        infer_route_token(work.chosen + token * n_used, routing, routing->bias ? routing->bias->packed : NULL,
                          value_row(w, node->inputs[2], token), n_experts);
        infer_cpu_prepare_input(w, &work.inputs, token, value_row(w, node->inputs[0], token));
    }
    infer_team_barrier(&w->team);
    sort_jobs(&work, w->n_rows, n_used, n_experts);
    if (has_up)
        compute_hidden(w, &work);
    if (!has_down)
        return;
    infer_team_barrier(&w->team);
    for (int64_t i; infer_team_next(&w->team, &i, (int64_t)n_jobs);)
        infer_cpu_prepare_input(w, &work.hidden_inputs, i, work.hidden + (size_t)work.jobs[i].use * width);
    infer_team_barrier(&w->team);
    compute_outputs(w, node, &work);
}
