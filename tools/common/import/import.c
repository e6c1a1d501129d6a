#include "common/import/import.h"

#include <float.h>
#include <limits.h>
#include <stdlib.h>

#include "common/import/pooling.h"
#include "common/import/tensors.h"
#include "common/import/vocab.h"
#include "common/json_file.h"

typedef struct checkpoint_source {
    model_source source;
    arena memory;
    import_config config;
    safetensors *checkpoint;
    gguf_writer *keys;
    imported_rope rope;
    tensor_import plan;
} checkpoint_source;

/* The folder's name, unchanged: tokenizers know by "Phi-3" in it that special tokens swallow whitespace. In
 * the hub's cache the folder is models--USER--NAME/snapshots/COMMIT. */
static void set_name(gguf_writer *keys, const char *folder) {
    char path[PATH_MAX];
    if (!realpath(folder, path))
        return;
    char *slash = strrchr(path, '/'), *name = slash + 1;
    if (str_ends_with((str){path, (size_t)(slash - path)}, str_from("/snapshots"))) {
        *(slash - strlen("/snapshots")) = '\0';
        name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
        for (char *dashes; (dashes = strstr(name, "--"));)
            name = dashes + 2;
    }
    infer_gguf_set_string(keys, "general.name", str_from(name));
}

static infer_status set_suppressed(gguf_writer *keys, const json_t *list, infer_error *error) {
    int32_t *tokens = infer_alloc(NULL, json_array_size(list), sizeof *tokens);
    if (!tokens)
        return FAIL_MEMORY(error, "suppress_tokens");
    size_t n_tokens = 0;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        if (json_is_integer(item) && json_integer_value(item) >= 0 && json_integer_value(item) <= INT32_MAX)
            tokens[n_tokens++] = (int32_t)json_integer_value(item);
    }
    if (n_tokens > 0)
        infer_gguf_set_array(keys, "tokenizer.ggml.suppress_tokens", GGUF_I32, tokens, n_tokens);
    infer_release(NULL, tokens);
    return INFER_OK;
}

static infer_status set_sampling(gguf_writer *keys, const char *folder, infer_error *error) {
    static const struct {
        const char *source, *key;
    } reals[] = {
        {"top_p", "general.sampling.top_p"},
        {"min_p", "general.sampling.min_p"},
        {"temperature", "general.sampling.temp"},
        {"repetition_penalty", "general.sampling.penalty_repeat"},
    };
    json_t *settings = NULL;
    TRY(infer_json_file_load(&settings, folder, "generation_config.json", FILE_OPTIONAL, error));
    const json_t *top_k = json_object_get(settings, "top_k");
    if (json_is_integer(top_k) && json_integer_value(top_k) >= 0 && json_integer_value(top_k) <= INT32_MAX)
        infer_gguf_set_scalar(keys, "general.sampling.top_k", GGUF_I32,
                              &(int32_t){(int32_t)json_integer_value(top_k)});
    for (size_t i = 0; i < COUNT(reals); i++) {
        const json_t *value = json_object_get(settings, reals[i].source);
        if (json_is_number(value) && json_number_value(value) >= 0 && json_number_value(value) <= FLT_MAX)
            infer_gguf_set_f32(keys, reals[i].key, (float)json_number_value(value));
    }
    const infer_status status = set_suppressed(keys, json_object_get(settings, "suppress_tokens"), error);
    json_decref(settings);
    return status;
}

static infer_status set_pooling(checkpoint_source *self, const char *folder, infer_error *error) {
    pooling_kind pooling;
    TRY(infer_import_pooling(&pooling, self->config.values, folder, error));
    if (pooling != POOLING_NONE)
        infer_gguf_set_u32(self->keys, infer_import_key_name(&self->config, "pooling_type").text, pooling);
    self->config.classifies = pooling == POOLING_RANK;
    return INFER_OK;
}

/* Reading the keys back as the loader will also checks them. */
static infer_status read_back(model_hparams *out, checkpoint_source *self, infer_error *error) {
    size_t n_entries;
    TRY(infer_gguf_writer_status(self->keys, error));
    const gguf_entry *entries = infer_gguf_writer_entries(&n_entries, self->keys);
    return infer_models_read_hparams(out, self->config.arch, entries, n_entries,
                                     (int32_t)self->plan.embedding->shape[0], &self->memory, error);
}

static infer_status set_hparams(model_hparams *out, checkpoint_source *self, infer_error *error) {
    TRY(infer_import_config_keys(self->keys, &self->config, error));
    if (json_is_true(infer_import_config_get(&self->config, "use_bidirectional_attention")))
        infer_gguf_set_bool(self->keys, infer_import_key_name(&self->config, "attention.causal").text, false);
    TRY(read_back(out, self, error));
    infer_gguf_set_u32(self->keys, infer_import_key_name(&self->config, "vocab_size").text,
                       (uint32_t)out->model.n_vocab);
    TRY(infer_import_rope(&self->rope, self->keys, &self->config, &out->model, error));
    TRY(read_back(out, self, error));
    infer_import_rope_magnitude(self->keys, &self->rope, &self->config, out);
    return read_back(out, self, error);
}

static infer_status within(infer_status status, const char *folder, const char *file, infer_error *error) {
    if (status != INFER_OK)
        infer_error_prefix(error, "%s%s", folder, file);
    return status;
}

static infer_status import(checkpoint_source *self, const char *folder, infer_error *error) {
    TRY(infer_import_config_load(&self->config, folder, error));
    TRY(infer_safetensors_open(&self->checkpoint, folder, error));
    self->plan = (tensor_import){&self->config, self->checkpoint, &self->memory};
    TRY(within(infer_import_find_text_model(&self->plan, error), folder, "", error));

    TRY(infer_gguf_writer_create(&self->keys, NULL, error));
    infer_gguf_set_string(self->keys, "general.architecture", str_from(self->config.arch->name));
    infer_gguf_set_string(self->keys, "general.type", str_from("model"));
    set_name(self->keys, folder);
    TRY(set_sampling(self->keys, folder, error));
    TRY(set_pooling(self, folder, error));

    model_hparams hp;
    TRY(within(set_hparams(&hp, self, error), folder, "/config.json", error));
    TRY(within(infer_import_plan_tensors(&self->plan, &hp, &self->rope, error), folder, "", error));
    TRY(infer_import_vocab(self->keys, folder, hp.model.n_vocab, error));
    TRY(infer_gguf_writer_status(self->keys, error));

    self->source.entries = infer_gguf_writer_entries(&self->source.n_entries, self->keys);
    self->source.is_ternary = is_ternary_packing(self->config.scheme.packing);
    self->source.tensors = self->plan.tensors;
    self->source.n_tensors = self->plan.n_tensors;
    return INFER_OK;
}

static infer_status read_rows(float *out, const model_source *source, size_t tensor, int64_t first_row,
                              int64_t n_rows, infer_error *error) {
    return infer_import_read_rows(out, &((const checkpoint_source *)source)->plan, tensor, first_row, n_rows,
                                  error);
}

static bool keeps_codes(const model_source *source, size_t tensor, const type_info *type) {
    return infer_import_keeps_codes(&((const checkpoint_source *)source)->plan, tensor, type);
}

static void read_blocks(uint8_t *out, const type_info *type, const model_source *source, size_t tensor,
                        int64_t first_row, int64_t n_rows) {
    infer_import_read_blocks(out, type, &((const checkpoint_source *)source)->plan, tensor, first_row,
                             n_rows);
}

static void warn_of_losses(const model_source *source, const type_info *const *types,
                           const convert_options *options) {
    size_t n_misfits = 0, n_unfit = 0, n_fine = 0, n_wrapped = 0;
    uint32_t misfit_traits = 0;
    for (size_t i = 0; i < source->n_tensors; i++) {
        uint32_t traits;
        if (!infer_import_is_packed(&traits, &((const checkpoint_source *)source)->plan, i))
            continue;
        n_wrapped += (traits & PACKED_WRAPPED_ZEROS) != 0;
        if (types[i]->codes.bits == 0)
            continue;
        if (infer_packed_fits(traits, types[i])) {
            n_fine += (traits & PACKED_FINE_SCALES) != 0;
        } else if (infer_packed_type(traits)) {
            n_misfits++;
            misfit_traits |= traits;
        } else {
            n_unfit++;
        }
    }
    const type_info *fitting = infer_packed_type(misfit_traits);
    if (n_misfits > 0)
        infer_convert_warn(
            options, "GPTQ or AWQ matrices that are rounded again, though %s would keep their codes: %zu",
            fitting ? fitting->name : "Q8_0", n_misfits);
    if (n_unfit > 0)
        infer_convert_warn(
            options,
            "GPTQ or AWQ matrices that are rounded again, as no type holds their codes (act-order, "
            "small groups, or 8 bits with zero points): %zu; Q8_0 loses little",
            n_unfit);
    if (n_fine > 0)
        infer_convert_warn(
            options, "GPTQ or AWQ matrices that keep their codes, but whose scales are rounded to F16: %zu",
            n_fine);
    if (n_wrapped > 0)
        infer_convert_warn(
            options,
            "GPTQ matrices with zero points of 0, which AutoGPTQ damages as it saves them: %zu; if the "
            "model answers badly, use a symmetric one or the format gptq_v2",
            n_wrapped);
}

static void discard(const model_source *source, size_t tensor) {
    infer_import_discard(&((const checkpoint_source *)source)->plan, tensor);
}

static void close_source(model_source *source) {
    checkpoint_source *self = (checkpoint_source *)source;
    infer_gguf_writer_free(self->keys);
    infer_safetensors_close(self->checkpoint);
    json_decref(self->config.values);
    infer_arena_release(&self->memory);
    infer_release(NULL, self);
}

infer_status infer_import_open(model_source **out, const char *folder, infer_error *error) {
    *out = NULL;
    checkpoint_source *self = infer_alloc(NULL, 1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error, "the checkpoint");
    self->source = (model_source){.read_rows = read_rows,
                                  .discard = discard,
                                  .close = close_source,
                                  .keeps_codes = keeps_codes,
                                  .read_blocks = read_blocks,
                                  .warn_of_losses = warn_of_losses};
    infer_status status = import(self, folder, error);
    if (status == INFER_OK)
        *out = &self->source;
    else
        close_source(&self->source);
    return status;
}
