#include "engine/speculation.h"

#include <math.h>

#include "cost.h"
#include "engine/request.h"
#include "graph/compiled.h"
#include "integers.h"

enum {
    DEFAULT_DRAFT_TOKENS = 15 /* with the token before them, whole tiles of every kernel */
};

/* What a further row adds to a step of a dense model. CPUs range from 0.1 to 0.7, and too low an estimate
 * loses more than too high a one. */
#define CPU_ROW_TIME 0.4f
#define GPU_ROW_TIME 0.1f

/* The most of a right guess's saving that making it is taken to cost. So a draft model that the host named
 * gets its chance, even if it is as large as the main one. */
#define MAX_GUESS_PRICE 0.6

/* ---- What steps cost ---- */

/* The bytes of weights that a step of one row reads, and those that a second row adds by its own experts. */
typedef struct traffic {
    double first_row, second_row;
} traffic;

static traffic count_traffic(const graph *g) {
    traffic total = {0};
    for (const op *node = g->ops; node < g->ops + g->n_ops; node++) {
        const op_weight *matrices[MAX_OP_VALUES];
        const double n_used = count_matrices_met(node);
        for (int32_t i = 0, n = infer_op_matrices(matrices, node); i < n; i++) {
            const tensor_rows *m = &matrices[i]->rows;
            const double n_bytes = n_used * m->n_rows * (double)type_row_bytes(m->type, (size_t)m->n_cols);
            total.first_row += n_bytes;
            total.second_row += n_bytes * (1 - n_used / m->n_matrices);
        }
    }
    return total;
}

static float estimate_row_time(const infer_model *model, traffic t) {
    const float dense = model->info.n_gpu_layers > model->info.n_layers ? GPU_ROW_TIME : CPU_ROW_TIME;
    return dense + (1 - dense) * (float)(t.second_row / t.first_row);
}

infer_status infer_speculator_init(speculator *sp, const infer_model *model, const engine_limits *limits,
                                   infer_error *error) {
    const infer_engine_options *o = &limits->options;
    sp->uses_ngrams = o->flags & INFER_ENGINE_DRAFT_NGRAMS;
    if (!sp->uses_ngrams && !o->draft_model)
        return INFER_OK;
    const int32_t n_wanted = o->max_draft_tokens > 0 ? o->max_draft_tokens : DEFAULT_DRAFT_TOKENS;
    sp->max_drafted = n_wanted < MAX_DRAFT_TOKENS ? n_wanted : MAX_DRAFT_TOKENS;
    const traffic t = count_traffic(model->graph);
    sp->row_time = o->draft_token_cost > 0 ? o->draft_token_cost : estimate_row_time(model, t);
    if (!o->draft_model)
        return INFER_OK;
    TRY(infer_draft_model_init(&sp->model, model, limits, error));
    const double size_ratio = count_traffic(o->draft_model->graph).first_row / t.first_row;
    sp->model.step_time = (float)fmin(size_ratio, MAX_GUESS_PRICE * (1 - sp->row_time));
    return INFER_OK;
}

void infer_speculator_release(speculator *sp) {
    infer_draft_model_release(&sp->model);
}

/* ---- N-grams ---- */

/* A guess is graded by the length of its match. Short ones start below their usual share, to spare prose.
 */
static const int32_t least_lengths[N_GRADES] = {MIN_NGRAM, 3, 4, 5, 7, 10, 16, MAX_NGRAM};
static const float ngram_shares[N_GRADES] = {0.2f, 0.25f, 0.4f, 0.55f, 0.7f, 0.85f, 0.93f, 0.97f};

static int32_t grade_of(ngram_match match) {
    int32_t grade = N_GRADES - 1;
    while (match.length < least_lengths[grade])
        grade--;
    return grade;
}

/* What followed the match, which may itself be a guess. Returns whether it was drafted. */
static bool guess_by_ngram(request *r, step_outlook *outlook) {
    speculation *sn = &r->speculation;
    const int32_t source = sn->by_ngrams.n_guessed - sn->match.distance; /* from the first guess */
    const infer_token token =
        source < 0 ? r->job.tokens[r->job.n_tokens + source] : sn->by_ngrams.tokens[source];
    const bool is_drafted = infer_guesses_add(&sn->by_ngrams, outlook, token, grade_of(sn->match));
    sn->match.length = is_drafted ? sn->match.length + 1 : 0;
    return is_drafted;
}

/* A token for each request in turn, so that none takes the whole step. */
static void guess_by_ngrams(scheduler *s, step_outlook *outlook) {
    for (bool goes_on = true; goes_on;) {
        goes_on = false;
        for (job *j = s->jobs; j && j->cache; j = j->next)
            if (((request *)j)->speculation.match.length > 0)
                goes_on |= guess_by_ngram((request *)j, outlook);
    }
}

/* ---- A step ---- */

/* Returns whether the request is decoding, and so can take guesses. */
static bool prepare_guesses(const speculator *sp, const scheduler *s, request *r) {
    const job *j = &r->job;
    speculation *sn = &r->speculation;
    if (j->n_outputs == 0 || j->n_tokens == j->n_prompt)
        return false;
    const int32_t n_to_come = j->n_prompt + r->max_tokens - j->n_tokens; /* the last of them needs no row */
    const int32_t max_drafted =
        min_i32(min_i32(sp->max_drafted, n_to_come - 1), infer_scheduler_count_room(s, j));
    const int32_t n_rows_at_stake = infer_kv_has_states(s->store) ? j->n_planned : 0;
    infer_guesses_begin_step(&sn->by_ngrams, max_drafted, n_rows_at_stake);
    infer_guesses_begin_step(&sn->shadow.guesses, max_drafted, n_rows_at_stake);
    sn->first_guessed = j->n_tokens;
    if (sp->uses_ngrams)
        sn->match = infer_ngrams_find(&sn->index, j->tokens, j->n_tokens, r->model->allocator);
    return true;
}

/* For the requests that n-grams, which cost nothing, have left without a draft. */
static infer_status guess_by_model(speculator *sp, const scheduler *s, step_outlook *outlook,
                                   int32_t n_decoding, infer_error *fault) {
    bool is_asked = false;
    for (job *j = s->jobs; j && j->cache; j = j->next) {
        speculation *sn = &((request *)j)->speculation;
        if (sn->first_guessed > 0 && sn->by_ngrams.n_drafted == 0)
            is_asked |= infer_shadow_ask(&sn->shadow, &sp->model, j, outlook, n_decoding);
    }
    return is_asked ? infer_draft_model_guess(&sp->model, outlook, fault) : INFER_OK;
}

infer_status infer_speculate(speculator *sp, runner *main_runner, infer_error *fault) {
    scheduler *s = &main_runner->scheduler;
    int32_t n_decoding = 0;
    for (job *j = s->jobs; j && j->cache && sp->max_drafted > 0; j = j->next)
        n_decoding += prepare_guesses(sp, s, (request *)j);
    if (n_decoding == 0)
        return INFER_OK;

    step_outlook outlook =
        infer_outlook_of(s->batch.n_rows, infer_scheduler_count_spare_rows(s), sp->row_time);
    guess_by_ngrams(s, &outlook);
    if (sp->model.runner.model)
        TRY(guess_by_model(sp, s, &outlook, n_decoding, fault));

    for (job *j = s->jobs; j && j->cache; j = j->next) {
        request *r = (request *)j;
        const speculation *sn = &r->speculation;
        const guesses *g = sn->by_ngrams.n_drafted > 0 ? &sn->by_ngrams : &sn->shadow.guesses;
        if (g->n_drafted > 0)
            infer_scheduler_add_draft(s, j, g->tokens, g->n_drafted);
        TRY(infer_runner_status(main_runner, fault));
        r->n_drafted += j->n_drafted;
    }
    infer_scheduler_build_batch(s);
    return INFER_OK;
}

/* ---- A request ---- */

void infer_speculation_begin(request *r) {
    infer_guesses_init(&r->speculation.by_ngrams, ngram_shares);
    infer_shadow_init(&r->speculation.shadow, &r->sampling);
}

void infer_speculation_settle(speculator *sp, request *r) {
    speculation *sn = &r->speculation;
    job *j = &r->job;
    if (sn->first_guessed == 0)
        return;
    infer_scheduler_settle_draft(j);
    const int32_t n_new = j->n_tokens - sn->first_guessed;
    infer_guesses_learn(&sn->by_ngrams, j->tokens + sn->first_guessed, n_new);
    infer_guesses_learn(&sn->shadow.guesses, j->tokens + sn->first_guessed, n_new);
    infer_shadow_settle(&sn->shadow, &sp->model, j->n_tokens - 1);
    sn->first_guessed = 0;
}

void infer_speculation_end(speculator *sp, request *r) {
    infer_ngrams_release(&r->speculation.index, r->model->allocator);
    infer_shadow_drop(&r->speculation.shadow, &sp->model);
}
