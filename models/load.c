/* Builds a file's graph by its architecture's declarations. */
#include "models/blocks.h"
#include "models/rope.h"

static infer_status check_is_model(const gguf_file *file, str architecture_name, infer_error *error) {
    str type = str_from("model");
    TRY(infer_gguf_get_string(&type, file, "general.type", error));
    const char *what = NULL;
    if (str_is(type, "adapter"))
        what = "a LoRA adapter, not a model; name the model that it was trained on";
    else if (str_is(type, "imatrix"))
        what = "an importance matrix for quantizing, not a model";
    else if (str_is(type, "mmproj") || str_is(architecture_name, "clip"))
        what = "a multimodal projector (mmproj), not a language model; name the model that it comes with";
    else if (file->n_tensors == 0 && infer_gguf_find(file, "tokenizer.ggml.tokens"))
        what = "a vocabulary without weights, which can only tokenize";
    return what ? FAIL(error, INFER_ERROR_FORMAT, "this file is %s", what) : INFER_OK;
}

static infer_status identify(const architecture **out, const gguf_file *file, infer_error *error) {
    str name = {0};
    TRY(infer_gguf_get_string(&name, file, "general.architecture", error));
    TRY(check_is_model(file, name, error));
    if (!name.data)
        return FAIL(error, INFER_ERROR_FORMAT, "general.architecture: this key is missing");
    TRY(infer_models_find_architecture(out, name, error));

    const architecture *arch = *out;
    if (arch->foreign_tensor && infer_gguf_find_tensor(file, arch->foreign_tensor))
        return FAIL(
            error, INFER_ERROR_UNSUPPORTED,
            "this is %s's own layout of %s (it has %s); use a file made for llama.cpp, or the checkpoint",
            arch->foreign_program, arch->name, arch->foreign_tensor);
    if (infer_gguf_find(file, "prism.hadamard.version"))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "the weights are stored rotated (prism.hadamard.version), which is not supported");
    return INFER_OK;
}

/* The token list decides, so that an embedding of another size is reported as a wrong shape. */
static infer_status count_vocabulary(int32_t *out, const gguf_file *file, infer_error *error) {
    const gguf_entry *tokens = infer_gguf_find(file, "tokenizer.ggml.tokens");
    const gguf_tensor *embedding = infer_gguf_find_tensor(file, "token_embd.weight");
    if (!embedding)
        return FAIL(error, INFER_ERROR_FORMAT, "token_embd.weight: this tensor is missing");
    uint64_t count = tokens ? tokens->n_items : (uint64_t)embedding->shape[1];
    *out = count < INT32_MAX ? (int32_t)count : INT32_MAX;
    return INFER_OK;
}

infer_status infer_models_declare(declared_model *out, const gguf_file *file, arena *memory,
                                  infer_error *error) {
    int32_t n_vocab;
    out->file = file;
    TRY(identify(&out->arch, file, error));
    TRY(count_vocabulary(&n_vocab, file, error));
    return infer_models_read_hparams(&out->hp, out->arch, file->entries, file->n_entries, n_vocab, memory,
                                     error);
}

static infer_status check_context(const architecture *arch, const hparams *hp, int32_t context_length,
                                  infer_error *error) {
    const tensor_decl *decl;
    for (size_t i = 0; (decl = infer_models_tensor_decl(arch->tensors, i)); i++)
        if (decl->shape[1] == DIM_CONTEXT && context_length > hp->context_length)
            return FAIL(error, INFER_ERROR_ARGUMENT,
                        "a context of %d tokens was asked for, but this model has learned only %d positions",
                        context_length, hp->context_length);
    return INFER_OK;
}

static infer_status create_graph(graph **out, const model_hparams *hp, int32_t context_length, arena *memory,
                                 infer_error *error) {
    cache_spec *caches = infer_arena_alloc(memory, (size_t)hp->model.n_layers, sizeof *caches);
    if (!caches)
        return FAIL_MEMORY(error, "the list of caches");
    for (int32_t i = 0; i < hp->model.n_layers; i++) {
        hparams layer = hp->layers[i];
        if (layer.cache == CACHE_WINDOW && layer.window >= context_length) /* it would never slide */
            layer.cache = CACHE_FULL;
        caches[i] = infer_models_cache(&layer);
    }
    return infer_graph_create(out, caches, hp->model.n_layers, memory->allocator, error);
}

static infer_status add_layer(value *x, builder *b, const tensor_binder *binder, const architecture *arch,
                              infer_error *error) {
    const value input = *x;
    infer_graph_begin_layer(b->g, b->hp->layer);
    for (sublayer_kind kind = 0; kind < N_SUBLAYERS; kind++) {
        if (b->hp->is_dropped[kind])
            continue;
        const sublayer_decl *decl = &arch->sublayers[kind];
        TRY(infer_models_bind(&b->sublayer, binder, decl->tensors, b->hp, b->hp->layer, error));
        *x = add(b, *x, decl->build(b, b->hp->has_parallel_residual ? input : *x));
        if (decl->settle)
            *x = decl->settle(b, *x);
    }
    return INFER_OK;
}

/* Settles out->output and out->pooling. llama.cpp's converter gives a BERT that ranks no pooling_type. */
static infer_status choose_output(model_graph *out, const builder *outside, infer_error *error) {
    const bool classifies = has(outside, "cls") || has(outside, "cls.output");
    out->pooling = classifies && outside->hp->pooling == POOLING_NONE ? POOLING_RANK : outside->hp->pooling;
    if (out->output == OUTPUT_USUAL)
        out->output = out->pooling == POOLING_RANK                     ? OUTPUT_SCORES
                      : out->is_mutual || out->pooling != POOLING_NONE ? OUTPUT_STATES
                                                                       : OUTPUT_LOGITS;
    if (out->output == OUTPUT_SCORES && !classifies)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "this model cannot rank texts, as it has no classifier (cls.output.weight)");
    const int32_t wanted = outside->hp->classifier_pooling,
                  offered = out->is_mutual ? POOLING_FIRST : POOLING_LAST;
    if (out->output == OUTPUT_SCORES && wanted != POOLING_NONE && wanted != offered)
        return FAIL(
            error, INFER_ERROR_UNSUPPORTED,
            "classifier.pooling_type is %d, but this model's classifier can read only the %s token (%d)",
            wanted, out->is_mutual ? "first" : "last", offered);
    if (out->output == OUTPUT_LOGITS && out->is_mutual)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "this model embeds or ranks texts, and cannot predict tokens");
    return INFER_OK;
}

static infer_status add_ops(model_graph *out, const tensor_binder *binder, const architecture *arch,
                            const model_hparams *hp, infer_error *error) {
    builder outside = {.g = binder->g, .hp = &hp->model, .rope.pairing = arch->pairing};
    TRY(infer_models_bind(&outside.model, binder, arch->tensors, outside.hp, NO_LAYER, error));
    TRY(choose_output(out, &outside, error));
    TRY(check_context(arch, &hp->model, out->context_length, error));
    out->n_token_types = has(&outside, "token_types") ? hp->model.n_token_types : 0;

    value x = arch->embed(&outside);
    if (hp->model.layer_input_width)
        outside.layer_inputs = arch->embed_layer_inputs(&outside, x);
    for (int32_t i = 0; i < hp->model.n_layers; i++) {
        builder b = outside;
        b.hp = &hp->layers[i];
        if (b.hp->cache != CACHE_RECURRENT && b.hp->rope.width)
            TRY(infer_models_rope(&b.rope, b.hp, &b.model, out->context_length, binder->memory, error));
        TRY(add_layer(&x, &b, binder, arch, error));
    }
    TRY(infer_models_check_all_bound(binder, arch, &hp->model, error));

    if (arch->last_norm)
        x = arch->last_norm(&outside, x);
    if (out->output != OUTPUT_STATES)
        x = out->output == OUTPUT_LOGITS ? infer_models_logits(&outside, x)
                                         : infer_models_classify(&outside, x);
    out->output_width = x.width;
    return infer_graph_finish(binder->g, x, error);
}

static infer_status build(model_graph *out, const gguf_file *file, int32_t context_length, arena *memory,
                          infer_error *error) {
    declared_model model;
    TRY(infer_models_declare(&model, file, memory, error));
    const architecture *arch = model.arch;
    const model_hparams hp = model.hp;
    out->n_vocab = hp.model.n_vocab;
    out->is_mutual = !hp.layers[0].is_causal;
    out->architecture = arch->name;
    out->n_layers = hp.model.n_layers;
    out->trained_context_length = hp.model.context_length;
    out->context_length = context_length ? context_length : hp.model.context_length;

    TRY(create_graph(&out->graph, &hp, out->context_length, memory, error));
    const tensor_binder binder = {file, out->graph, memory,
                                  infer_arena_alloc(memory, file->n_tensors, sizeof(bool))};
    if (!binder.is_bound)
        return FAIL_MEMORY(error, "the list of tensors");
    return add_ops(out, &binder, arch, &hp, error);
}

infer_status infer_models_build(model_graph *out, const gguf_file *file, int32_t context_length,
                                model_output output, const infer_allocator *allocator, infer_error *error) {
    arena memory = {.allocator = allocator};
    *out = (model_graph){.output = output};
    infer_status status = build(out, file, context_length, &memory, error);
    infer_arena_release(&memory);
    if (status != INFER_OK) {
        infer_graph_free(out->graph);
        *out = (model_graph){0};
    }
    return status;
}
