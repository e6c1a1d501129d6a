/* The architectures that infer runs. */
#include <stdio.h>

#include "models/architecture.h"

extern const architecture infer_models_bert, infer_models_bitnet, infer_models_bitnet_25,
    infer_models_bitnet_b158, infer_models_deepseek2, infer_models_gemma2, infer_models_gemma3,
    infer_models_gemma4, infer_models_gpt2, infer_models_gpt_oss, infer_models_gptneox, infer_models_llama,
    infer_models_mistral3, infer_models_phi3, infer_models_qwen2, infer_models_qwen2moe, infer_models_qwen3,
    infer_models_qwen3moe, infer_models_qwen35, infer_models_qwen35moe, infer_models_smollm3;

const architecture *const infer_models_architectures[] = {
    &infer_models_bert,      &infer_models_bitnet,
    &infer_models_bitnet_25, &infer_models_bitnet_b158,
    &infer_models_deepseek2, &infer_models_gemma2,
    &infer_models_gemma3,    &infer_models_gemma4,
    &infer_models_gpt2,      &infer_models_gpt_oss,
    &infer_models_gptneox,   &infer_models_llama,
    &infer_models_mistral3,  &infer_models_phi3,
    &infer_models_qwen2,     &infer_models_qwen2moe,
    &infer_models_qwen3,     &infer_models_qwen3moe,
    &infer_models_qwen35,    &infer_models_qwen35moe,
    &infer_models_smollm3,   NULL,
};

void infer_models_list_name(name_list *list, str name) {
    size_t length = strlen(list->text);
    snprintf(list->text + length, sizeof list->text - length, "%s%.*s", length ? ", " : "", STR_ARGS(name));
}

infer_status infer_models_find_architecture(const architecture **out, str name, infer_error *error) {
    name_list known = {0};
    for (const architecture *const *arch = infer_models_architectures; *arch; arch++) {
        if (str_is(name, (*arch)->name)) {
            *out = *arch;
            return INFER_OK;
        }
        infer_models_list_name(&known, str_from((*arch)->name));
    }
    return FAIL(error, INFER_ERROR_UNSUPPORTED, "unsupported architecture '%.*s'; the supported ones are %s",
                STR_ARGS(name), known.text);
}
