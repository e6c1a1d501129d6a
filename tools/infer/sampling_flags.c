#include "sampling_flags.h"

#include <math.h>

#include "random.h"

/* A number that was not given takes the model's default. No flag accepts these values. */
#define UNSET_FLOAT NAN
#define UNSET_INT   INT32_MIN

enum {
    USUAL_PENALTY_WINDOW = 64 /* the library's */
};

#define FIELD(name) offsetof(sampling_flags, name)

const flag sampling_flag_table[] = {
    {"--temp --temperature", "X", "0 is greedy (0.8)", FLAG_FLOAT, FIELD(sampling.temperature), 0, 1e6},
    {"--top-k", "N", "keep the N likeliest tokens; 0 keeps all (40)", FLAG_INT, FIELD(sampling.top_k), -1,
     INT32_MAX},
    {"--top-p", "X", "keep the fewest tokens that reach this probability (0.95)", FLAG_FLOAT,
     FIELD(sampling.top_p), 0, 1},
    {"--min-p", "X", "keep tokens at least this share as likely as the best (0.05)", FLAG_FLOAT,
     FIELD(sampling.min_p), 0, 1},
    {"--repeat-penalty", "X", "divide the logits of recent tokens by this (1)", FLAG_FLOAT,
     FIELD(sampling.repeat_penalty), 0, 1e6},
    {"--presence-penalty", "X", "subtract this once from each recent token (0)", FLAG_FLOAT,
     FIELD(sampling.presence_penalty)},
    {"--frequency-penalty", "X", "subtract this for each recent occurrence (0)", FLAG_FLOAT,
     FIELD(sampling.frequency_penalty)},
    {"--repeat-last-n", "N", "how many tokens are recent; -1 is all (64)", FLAG_INT,
     FIELD(sampling.penalty_window), -1, INT32_MAX},
    {"-s --seed", "N", "the same seed gives the same reply (-1: random)", FLAG_INT64, FIELD(seed), -1,
     0x1p63},
    {NULL},
};

sampling_flags sampling_flags_unset(void) {
    return (sampling_flags){
        .seed = -1,
        .sampling = {.temperature = UNSET_FLOAT,
                     .top_k = UNSET_INT,
                     .top_p = UNSET_FLOAT,
                     .min_p = UNSET_FLOAT,
                     .repeat_penalty = UNSET_FLOAT,
                     .presence_penalty = UNSET_FLOAT,
                     .frequency_penalty = UNSET_FLOAT,
                     .penalty_window = UNSET_INT},
    };
}

static void override_float(float *value, float given) {
    if (!isnan(given))
        *value = given;
}

infer_status sampling_flags_apply(infer_sampling *out, const sampling_flags *flags, const infer_model *model,
                                  infer_error *error) {
    const infer_sampling *given = &flags->sampling;
    out->size = sizeof *out;
    TRY(infer_model_default_sampling(out, model, error));
    out->top_p = out->top_p == 0 ? 1 : out->top_p;
    out->penalty_window = out->penalty_window == 0 ? USUAL_PENALTY_WINDOW : out->penalty_window;
    /* 32 bits are few enough to type, and to survive any JSON reader. */
    out->seed = flags->seed < 0 ? (uint32_t)random_bits() : (uint64_t)flags->seed;
    override_float(&out->temperature, given->temperature);
    override_float(&out->top_p, given->top_p);
    override_float(&out->min_p, given->min_p);
    override_float(&out->repeat_penalty, given->repeat_penalty);
    override_float(&out->presence_penalty, given->presence_penalty);
    override_float(&out->frequency_penalty, given->frequency_penalty);
    if (given->top_k != UNSET_INT)
        out->top_k = given->top_k;
    if (given->penalty_window != UNSET_INT)
        out->penalty_window = given->penalty_window;
    return INFER_OK;
}
