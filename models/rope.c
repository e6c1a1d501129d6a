#include "models/rope.h"

#include <float.h>
#include <math.h>

double infer_models_rope_frequency(const rope_hparams *rope, int32_t pair) {
    return pow(rope->base, -2.0 * pair / rope->width);
}

static double scaling_factor(const rope_hparams *rope) {
    return rope->scaling == ROPE_SCALING_NONE || rope->factor == 0 ? 1 : rope->factor;
}

double infer_models_yarn_log(const rope_hparams *rope) {
    return rope->scaling == ROPE_SCALING_YARN ? log(fmax(scaling_factor(rope), 1)) : 0;
}

double infer_models_rope_magnitude(const rope_hparams *rope) {
    return rope->magnitude * (1 + YARN_LOG_MULTIPLIER * infer_models_yarn_log(rope));
}

/* The pair, as a real number, that makes this many turns over the original context. */
static double pair_with_turns(const rope_hparams *rope, double n_turns) {
    return rope->width * log(rope->original_context_length / (TWO_PI * n_turns)) /
           (2 * log((double)rope->base));
}

/* How much of the scaling YaRN applies: none to the pairs that turn fast, and all to the slow ones. */
static double yarn_share(const rope_hparams *rope, int32_t pair) {
    double first = pair_with_turns(rope, rope->yarn_beta_fast);
    double last = pair_with_turns(rope, rope->yarn_beta_slow);
    first = fmax(rope->yarn_truncates ? floor(first) : first, 0);
    last = fmin(rope->yarn_truncates ? ceil(last) : last, rope->width - 1);
    return fmin(fmax((pair - first) / fmax(last - first, 0.001), 0), 1);
}

static infer_status choose_divisors(weight *out, const rope_hparams *rope, const tensor_set *model,
                                    int32_t context_length, infer_error *error) {
    weight fixed = rope->ignores_divisors ? NO_WEIGHT : infer_models_parameter(model, "rope_freqs").weight;
    weight if_long = infer_models_parameter(model, "rope_factors_long").weight;
    weight if_short = infer_models_parameter(model, "rope_factors_short").weight;
    bool is_longrope =
        rope->scaling == ROPE_SCALING_LONGROPE || weight_present(if_long) || weight_present(if_short);
    if (is_longrope && (!weight_present(if_long) || !weight_present(if_short) || weight_present(fixed)))
        return FAIL(
            error, INFER_ERROR_FORMAT,
            "longrope needs rope_factors_long.weight and rope_factors_short.weight, and no rope_freqs");
    *out = !is_longrope ? fixed : context_length > rope->original_context_length ? if_long : if_short;
    if (weight_present(*out) && out->rows.n_rows != rope->width / 2)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected [%d], found [%d]", out->name, rope->width / 2,
                    out->rows.n_rows);
    return INFER_OK;
}

infer_status infer_models_rope(rope_spec *out, const hparams *hp, const tensor_set *model,
                               int32_t context_length, arena *memory, infer_error *error) {
    const rope_hparams *rope = &hp->rope;
    int32_t n_pairs = rope->width / 2;
    weight divisors;
    TRY(choose_divisors(&divisors, rope, model, context_length, error));
    float *frequencies = infer_arena_alloc(memory, (size_t)n_pairs, sizeof *frequencies);
    if (!frequencies)
        return FAIL_MEMORY(error, "the RoPE frequencies");

    bool is_yarn = rope->scaling == ROPE_SCALING_YARN;
    double factor = scaling_factor(rope);
    for (int32_t pair = 0; pair < n_pairs; pair++) {
        float divisor = weight_present(divisors) ? vector_item(divisors, pair) : 1;
        if (!(divisor > 0))
            return FAIL(error, INFER_ERROR_FORMAT, "%s: value %d is not above 0", divisors.name, pair);

        double share = is_yarn ? yarn_share(rope, pair) : 1;
        double frequency = infer_models_rope_frequency(rope, pair) / divisor * (1 - share + share / factor);
        if (!(frequency <= FLT_MAX / (double)INT32_MAX))
            return FAIL(error, INFER_ERROR_FORMAT, "rope.freq_base and its scaling make the angles overflow");
        frequencies[pair] = (float)frequency;
    }

    out->head_size = hp->key_size;
    out->n_pairs = n_pairs;
    out->frequencies = frequencies;
    out->magnitude = (float)infer_models_rope_magnitude(rope);
    return INFER_OK;
}
