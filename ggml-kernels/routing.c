#include "routing.h"

#include <assert.h>
#include <math.h>

#include "integers.h"

/* Keeps sigmoids that have all underflowed from making 0 / 0. A sum of exponentials is at least 1. */
#define LEAST_TOTAL 1e-20f

/* An expert's score is this over a total. A softmax takes off its largest logit, or it could overflow. */
static float raw_score(const routing_step *step, float logit, float largest) {
    return step->is_sigmoid ? 1 / (1 + expf(-logit)) : expf(logit - largest);
}

static float largest_of(const float *logits, int32_t n) {
    float largest = -INFINITY;
    for (int32_t i = 0; i < n; i++)
        largest = logits[i] > largest ? logits[i] : largest;
    return largest;
}

static float total_of(const routing_step *step, const float *logits, int32_t n, float largest) {
    float total = 0;
    for (int32_t i = 0; i < n; i++)
        total += raw_score(step, logits[i], largest);
    return total;
}

/* What experts are ranked by. Scores rise with their logits, which serve as long as nothing is added up. */
static const float *find_merits(float *room, const routing_step *step, const float *bias, const float *logits,
                                int32_t n_experts) {
    if (!bias && (step->n_groups == 0 || step->n_voters == 1))
        return logits;
    const float largest = largest_of(logits, n_experts);
    const float total = step->is_sigmoid ? 1 : total_of(step, logits, n_experts, largest);
    for (int32_t expert = 0; expert < n_experts; expert++)
        room[expert] = raw_score(step, logits[expert], largest) / total + (bias ? bias[expert] : 0);
    return room;
}

static float group_worth(const float *merits, int32_t size, int32_t n_voters) {
    float best = -INFINITY, second = -INFINITY;
    for (int32_t i = 0; i < size; i++) {
        second = fmaxf(second, fminf(best, merits[i]));
        best = fmaxf(best, merits[i]);
    }
    return n_voters == 1 ? best : best + second;
}

static bool is_group_used(const routing_step *step, const float *worths, int32_t group) {
    int32_t n_better = 0;
    for (int32_t other = 0; other < step->n_groups; other++)
        n_better += other < group ? worths[other] >= worths[group] : worths[other] > worths[group];
    return n_better < step->n_groups_used;
}

/* Sorts an expert into the best of those that came before it. */
static void offer(expert_choice *chosen, int32_t n_used, int32_t n_before, const float *merits,
                  int32_t expert) {
    int32_t place = min_i32(n_before, n_used);
    for (; place > 0 && merits[expert] > merits[chosen[place - 1].expert]; place--)
        if (place < n_used)
            chosen[place] = chosen[place - 1];
    if (place < n_used)
        chosen[place].expert = expert;
}

static void choose_in_groups(expert_choice *chosen, const routing_step *step, const float *merits,
                             int32_t size) {
    float worths[MAX_EXPERTS];
    for (int32_t group = 0; group < step->n_groups; group++)
        worths[group] = group_worth(merits + group * size, size, step->n_voters);
    for (int32_t group = 0, n_offered = 0; group < step->n_groups; group++)
        if (is_group_used(step, worths, group))
            for (int32_t expert = group * size; expert < (group + 1) * size; expert++)
                offer(chosen, step->n_used, n_offered++, merits, expert);
}

void infer_route_token(expert_choice *chosen, const routing_step *step, const float *bias,
                       const float *logits, int32_t n_experts) {
    float room[MAX_EXPERTS];
    assert(n_experts > 0);
    const float *merits = find_merits(room, step, bias, logits, n_experts);
    if (step->n_groups > 0)
        choose_in_groups(chosen, step, merits, n_experts / step->n_groups);
    else
        for (int32_t expert = 0; expert < n_experts; expert++)
            offer(chosen, step->n_used, expert, merits, expert);

    for (int32_t i = 0; step->renormalizes && i < step->n_used; i++)
        room[i] = logits[chosen[i].expert];
    const float *rivals = step->renormalizes ? room : logits; /* those whose scores add up to 1 */
    const int32_t n_rivals = step->renormalizes ? step->n_used : n_experts;
    const float largest = largest_of(rivals, n_rivals);
    float total = step->is_sigmoid && !step->renormalizes ? 1 : total_of(step, rivals, n_rivals, largest);
    total += LEAST_TOTAL;
    for (int32_t expert = 0; expert < n_experts; expert++)
        total += logits[expert] * 0; /* a NaN loses every comparison, but must not go unnoticed */
    for (int32_t i = 0; i < step->n_used; i++)
        chosen[i].share =
            raw_score(step, logits[chosen[i].expert], largest) / total * (step->factor ? step->factor : 1);
}
