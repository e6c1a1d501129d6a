#include "engine/guesses.h"

#include <math.h>

enum {
    FIRST_WEIGHT = 4, /* of a hit rate that is only assumed */
    MAX_WEIGHT = 24,  /* beyond it old guesses fade, since a text changes its nature */
    MIN_PATIENCE = 16,
    MAX_PATIENCE = 512
};

static const hit_rate fresh_start = {0.9f, FIRST_WEIGHT};

step_outlook infer_outlook_of(int32_t n_rows, int32_t n_spare_rows, float row_time) {
    const float time = 1 + row_time * (float)(n_rows - 1);
    return (step_outlook){row_time, (float)n_rows, time, (float)n_rows / time, n_spare_rows};
}

void infer_guesses_init(guesses *g, const float shares[N_GRADES]) {
    *g = (guesses){.overall = fresh_start, .patience = MIN_PATIENCE};
    for (int32_t grade = 0; grade < N_GRADES; grade++)
        g->by_grade[grade] = (hit_rate){shares[grade], FIRST_WEIGHT};
}

void infer_guesses_begin_step(guesses *g, int32_t max_drafted, int32_t n_rows_at_stake) {
    g->max_drafted = max_drafted;
    g->n_rows_at_stake = n_rows_at_stake;
    g->chance = 1;
}

/* ---- Deciding ---- */

static bool has_room(const guesses *g, const step_outlook *outlook) {
    return g->n_drafted < g->max_drafted && outlook->n_spare_rows > 0;
}

/* Of one more draft: its row, and those that are read again if it is the first to be wrong. */
static float time_to_check(const guesses *g, const step_outlook *outlook, hit_rate rate) {
    const int32_t n_lost = g->n_rows_at_stake > 0 ? g->n_rows_at_stake + g->n_drafted : 0;
    return outlook->row_time * (1 + g->chance * (1 - rate.share) * (float)n_lost);
}

static bool pays(const guesses *g, const step_outlook *outlook, hit_rate rate, float time_to_make) {
    const float time = time_to_make + time_to_check(g, outlook, rate);
    return g->chance * rate.share > time * fmaxf(outlook->n_tokens / outlook->time, outlook->plain_speed);
}

bool infer_guesses_are_worth_making(guesses *g, const step_outlook *outlook, float time) {
    if (!has_room(g, outlook))
        return false;
    if (pays(g, outlook, g->overall, time))
        return true;
    if (g->n_guessed > 0 || ++g->n_refusals < g->patience)
        return false;
    g->overall = fresh_start;
    g->n_refusals = 0;
    g->patience *= g->patience < MAX_PATIENCE ? 2 : 1;
    return false;
}

bool infer_guesses_add(guesses *g, step_outlook *outlook, infer_token token, int32_t grade) {
    const hit_rate rate = g->by_grade[grade];
    g->tokens[g->n_guessed] = token;
    g->grades[g->n_guessed++] = (uint8_t)grade;
    if (!has_room(g, outlook) || !pays(g, outlook, rate, 0))
        return false;
    outlook->time += time_to_check(g, outlook, rate);
    g->chance *= rate.share;
    outlook->n_tokens += g->chance;
    outlook->n_spare_rows--;
    g->n_drafted++;
    return true;
}

/* ---- Learning ---- */

static void note_outcome(hit_rate *rate, bool is_hit) {
    rate->weight += rate->weight < MAX_WEIGHT ? 1.0f : 0.0f;
    rate->share += ((float)is_hit - rate->share) / rate->weight;
}

void infer_guesses_learn(guesses *g, const infer_token *tokens, int32_t n_tokens) {
    bool is_hit = true;
    for (int32_t i = 0; i < g->n_guessed && i < n_tokens && is_hit; i++) {
        is_hit = g->tokens[i] == tokens[i];
        note_outcome(&g->by_grade[g->grades[i]], is_hit);
        note_outcome(&g->overall, is_hit);
    }
    if (g->overall.weight >= MAX_WEIGHT)
        g->patience = MIN_PATIENCE;
    g->n_guessed = g->n_drafted = 0;
}
