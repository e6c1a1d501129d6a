#include "models/adapter_file.h"

#include <stdio.h>

#include "low_rank.h"

static infer_status check_kind(const gguf_file *file, const architecture *arch, infer_error *error) {
    str type = str_from("model"), method = str_from(""), architecture_name = str_from("");
    TRY(infer_gguf_get_string(&type, file, "general.type", error));
    TRY(infer_gguf_get_string(&method, file, "adapter.type", error));
    TRY(infer_gguf_get_string(&architecture_name, file, "general.architecture", error));
    if (!str_is(type, "adapter"))
        return FAIL(error, INFER_ERROR_FORMAT, "this file is not an adapter: its general.type is \"%.*s\"",
                    STR_ARGS(type));
    if (!str_is(method, "lora"))
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "adapter.type is \"%.*s\", and only lora is supported",
                    STR_ARGS(method));
    if (infer_gguf_find(file, "adapter.alora.invocation_tokens"))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "this is an activated LoRA (adapter.alora.invocation_tokens), which is not supported");
    if (!str_is(architecture_name, arch->name))
        return FAIL(error, INFER_ERROR_FORMAT,
                    "the adapter is for the architecture \"%.*s\", and the model is %s",
                    STR_ARGS(architecture_name), arch->name);
    return INFER_OK;
}

/* From either tensor of a pair. */
static infer_status find_halves(adapter_pair *out, const gguf_file *file, const gguf_tensor *tensor,
                                infer_error *error) {
    const str name = str_from(tensor->name);
    const bool is_a = str_ends_with(name, str_from(ADAPTER_A_SUFFIX));
    if (!is_a && !str_ends_with(name, str_from(ADAPTER_B_SUFFIX)))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s: an adapter may only have pairs of lora_a and lora_b, and ignoring this tensor could "
                    "change the results",
                    tensor->name);
    if (!tensor->type->is_supported)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s: unsupported tensor type %s", tensor->name,
                    tensor->type->name);
    snprintf(out->name, sizeof out->name, "%.*s", (int)(name.length - strlen(ADAPTER_A_SUFFIX)), name.data);
    char other_name[2 * GGUF_MAX_NAME];
    snprintf(other_name, sizeof other_name, "%s%s", out->name, is_a ? ADAPTER_B_SUFFIX : ADAPTER_A_SUFFIX);
    const gguf_tensor *other = infer_gguf_find_tensor(file, other_name);
    out->a = is_a ? tensor : other;
    out->b = is_a ? other : tensor;
    return other ? INFER_OK : FAIL(error, INFER_ERROR_FORMAT, "%s: this tensor is missing", other_name);
}

static infer_status check_shape(const gguf_tensor *tensor, int64_t n_cols, int64_t n_rows,
                                infer_error *error) {
    const int64_t shape[GGUF_MAX_DIMS] = {n_cols, n_rows, 1, 1};
    if (memcmp(tensor->shape, shape, sizeof shape) == 0)
        return INFER_OK;
    return FAIL(error, INFER_ERROR_FORMAT, "%s: expected %s, found %s; is the adapter for another model?",
                tensor->name, infer_models_shape_text(shape, 2).text,
                infer_models_shape_text(tensor->shape, tensor->n_dims).text);
}

static infer_status match_target(adapter_pair *pair, const declared_model *model, infer_error *error) {
    TRY(infer_models_find_matrix(&pair->target, model, pair->name, error));
    const int64_t rank = pair->b->shape[0], n_cols = pair->target.tensor->shape[0],
                  n_rows = pair->target.n_rows;
    if (rank < 1 || rank > MAX_TOTAL_RANK)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s: the rank must be from 1 to %d, not %lld",
                    pair->b->name, MAX_TOTAL_RANK, (long long)rank);
    pair->rank = (int32_t)rank;
    const bool is_table = pair->target.is_table;
    TRY(check_shape(pair->a, is_table ? rank : n_cols, is_table ? n_rows : rank, error));
    return check_shape(pair->b, rank, is_table ? n_cols : n_rows, error);
}

infer_status infer_adapter_file_read(adapter_file *out, const gguf_file *file, const gguf_file *model,
                                     arena *memory, infer_error *error) {
    declared_model declared;
    TRY(infer_models_declare(&declared, model, memory, error));
    TRY(check_kind(file, declared.arch, error));
    float alpha = 0;
    *out = (adapter_file){str_from(""), infer_arena_alloc(memory, file->n_tensors / 2, sizeof *out->pairs)};
    if (!out->pairs)
        return FAIL_MEMORY(error, "the adapter");
    TRY(infer_gguf_get_string(&out->name, file, "general.name", error));
    TRY(infer_gguf_get_float(&alpha, file, ADAPTER_ALPHA_KEY, error));

    for (const gguf_tensor *tensor = file->tensors; tensor < file->tensors + file->n_tensors; tensor++) {
        adapter_pair pair = {0};
        TRY(find_halves(&pair, file, tensor, error));
        if (tensor != pair.a)
            continue;
        TRY(match_target(&pair, &declared, error));
        pair.factor = alpha != 0 ? alpha / (float)pair.rank : 1;
        out->pairs[out->n_pairs++] = pair;
    }
    return out->n_pairs > 0 ? INFER_OK : FAIL(error, INFER_ERROR_FORMAT, "the adapter has no tensors");
}
