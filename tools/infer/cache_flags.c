#include "cache_flags.h"

#include <stdlib.h>

#define FIELD(name) offsetof(cache_flags, name)
#define TYPE_NAMES  "f16|q8_0|q4_0"

const flag cache_flag_table[] = {
    {"-ctk --cache-type-k", TYPE_NAMES, "how keys are kept (default: f16)", FLAG_CHOICE, FIELD(key_type)},
    {"-ctv --cache-type-v", TYPE_NAMES, "how values are kept (default: f16)", FLAG_CHOICE, FIELD(value_type)},
    {"--kv-budget", "N|P%", "never hold more than N tokens, or keep P% of a prompt once it is read",
     FLAG_TEXT, FIELD(budget)},
    {"--kv-policy", "NAME",
     "what to evict: auto (default), window, sepllm, fastgen, compactor, kvcompose or random", FLAG_TEXT,
     FIELD(policy)},
    {"--attn-sparsity", "P", "the share of the cache that generating skips, from 0 to 1", FLAG_FLOAT,
     FIELD(sparsity), 0, 1},
    {"--context-shift", NULL, "go on past the context, in fixed memory, by evicting (default policy: window)",
     FLAG_SWITCH, FIELD(is_endless)},
    {NULL},
};

static infer_cache_type type_named(const char *name) {
    return flag_is(name, "q8_0")   ? INFER_CACHE_Q8_0
           : flag_is(name, "q4_0") ? INFER_CACHE_Q4_0
                                   : INFER_CACHE_F16;
}

static infer_status read_budget(cache_flags *flags, infer_error *error) {
    char *end;
    const double percent = strtod(flags->budget, &end);
    int64_t n_tokens;
    if (strcmp(end, "%") == 0 && percent >= 1e-9 && percent <= 100)
        flags->budget_share = (float)(percent / 100);
    else if (infer_parse_int(&n_tokens, flags->budget, 1, INT32_MAX))
        flags->budget_tokens = (int32_t)n_tokens;
    else
        return FAIL(
            error, INFER_ERROR_ARGUMENT,
            "--kv-budget needs a number of tokens, or a percentage above 0 and up to 100 such as 30%%, "
            "not \"%s\"",
            flags->budget);
    return INFER_OK;
}

infer_status cache_flags_settle(cache_flags *flags, infer_error *error) {
    if (flags->budget)
        TRY(read_budget(flags, error));
    infer_engine_options engine = {sizeof engine};
    cache_flags_apply(&engine, flags);
    const infer_model_options options = {sizeof options, .engine_options = &engine};
    if (infer_model_check_options(&options, error) == INFER_OK)
        return INFER_OK;
    infer_error_prefix(error, "--kv-policy and --kv-budget");
    return INFER_ERROR_ARGUMENT;
}

void cache_flags_apply(infer_engine_options *options, const cache_flags *flags) {
    options->key_type = (int32_t)type_named(flags->key_type);
    options->value_type = (int32_t)type_named(flags->value_type);
    options->eviction_policy = flags->policy;
    options->budget_tokens = flags->budget_tokens;
    options->budget_share = flags->budget_share;
    options->attention_sparsity = flags->sparsity;
    options->flags |= flags->is_endless ? INFER_ENGINE_ENDLESS : 0;
}
