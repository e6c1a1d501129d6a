/* Which guesses at a request's next tokens are worth a row of the step.
 *
 * A guess comes with a grade, which says how sure its source is. Each request learns how often the guesses of
 * each grade are right. A guess is drafted if the chance that it and all before it are right raises the
 * step's expected tokens per unit of time. So drafts grow while they succeed, and give way to a full batch.
 * Time is reckoned from rows and never measured, so that the same calls give the same steps. */
#ifndef INFER_ENGINE_GUESSES_H
#define INFER_ENGINE_GUESSES_H

#include <stdbool.h>

#include "infer.h"

enum {
    MAX_DRAFT_TOKENS = 32,
    N_GRADES = 8
};

/* What a step promises so far. A step of one row takes a time of 1. */
typedef struct step_outlook {
    float row_time; /* of each further row */
    float n_tokens, time;
    float plain_speed; /* their ratio without any guess */
    int32_t n_spare_rows;
} step_outlook;

step_outlook infer_outlook_of(int32_t n_rows, int32_t n_spare_rows, float row_time);

typedef struct hit_rate {
    float share;
    float weight; /* how many guesses it stands for */
} hit_rate;

/* One source's guesses for one request. */
typedef struct guesses {
    hit_rate by_grade[N_GRADES], overall;
    int32_t n_refusals, patience; /* see infer_guesses_are_worth_making */

    /* Of this step. The last guess may be no draft, and still teaches at no cost. */
    infer_token tokens[MAX_DRAFT_TOKENS + 1];
    uint8_t grades[MAX_DRAFT_TOKENS + 1];
    int32_t n_guessed, n_drafted, max_drafted;
    int32_t
        n_rows_at_stake; /* that a wrong draft would have to be read again; 0 if the cache can roll back */
    float chance;        /* that all drafts are right */
} guesses;

/* `shares` are the hit rates to start from, by grade. */
void infer_guesses_init(guesses *g, const float shares[N_GRADES]);

void infer_guesses_begin_step(guesses *g, int32_t max_drafted, int32_t n_rows_at_stake);

/* For a source whose next guess would take `time` to make. One that has been refused for a while gets a fresh
 * start, after twice as long each time that it fails again. */
bool infer_guesses_are_worth_making(guesses *g, const step_outlook *outlook, float time);

/* Returns whether the guess was drafted. If not, it is the step's last. */
bool infer_guesses_add(guesses *g, step_outlook *outlook, infer_token token, int32_t grade);

/* Ends the step, in which the request got these tokens. */
void infer_guesses_learn(guesses *g, const infer_token *tokens, int32_t n_tokens);

#endif
