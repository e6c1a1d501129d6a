/* A model file, from its header to its first tokens. An input is two bytes of flags, the role of a companion,
 * a filler, the companion and the model. Either file may be a recipe. */
#include "fuzz/recipe.h"

#include <math.h>

#include "common/convert/convert.h"

enum {
    NO_REPACK = 1 << 0,
    NO_MMAP = 1 << 1,
    TRAINED_CONTEXT = 1 << 2,
    EMBEDS = 1 << 3,
    SKIPS_NEURONS = 1 << 4,
    QUANTIZES_VALUES = 1 << 5,
    WIDE_ACTIVATIONS = 1 << 6,
    SKIPS_PAGES = 1 << 7,
    COMPARES_LAYOUTS = 1 << 8,
    IS_REWRITTEN = 1 << 9,
    IS_CONVERTED = 1 << 10
};

typedef enum companion_role {
    OVERRIDE,
    ADAPTER,
    IMPORTANCE,
    SECOND_PART,
    N_ROLES
} companion_role;

typedef struct trial {
    unsigned flags;
    test_path model;
    const char *override, *adapter, *importance; /* each may be NULL */
} trial;

typedef struct outputs {
    const float *values; /* NULL if there were none */
    size_t n_values;
} outputs;

void set_up_target(void) {}

/* ---- Running ---- */

static infer_model *load(const trial *t) {
    const infer_model_options options = {sizeof options,
                                         fuzz_allocator,
                                         .overrides = &t->override,
                                         .n_overrides = t->override != NULL,
                                         .flags = (t->flags & NO_REPACK ? INFER_MODEL_NO_REPACK : 0) |
                                                  (t->flags & NO_MMAP ? INFER_MODEL_NO_MMAP : 0),
                                         .context_length = t->flags & TRAINED_CONTEXT ? 0 : 16,
                                         .n_threads = 1,
                                         .mlp_sparsity = t->flags & SKIPS_NEURONS ? 0.5f : 0,
                                         .output = t->flags & EMBEDS ? INFER_OUTPUT_EMBEDDINGS
                                                                     : INFER_OUTPUT_DEFAULT};
    infer_model *model;
    infer_error error = {0};
    return CREATED(model, infer_model_load(&model, t->model.text, &options, &error), &error) ? model : NULL;
}

static infer_status submit(infer_engine *engine, const infer_model_info *info, const infer_adapter *adapter,
                           infer_error *error) {
    const infer_token tokens[] = {0, info->n_vocab - 1};
    const infer_scaled_adapter scaled = {adapter, 1};
    const infer_request request = {sizeof request,      tokens,
                                   COUNT(tokens),       .flags = INFER_REQUEST_LOGITS,
                                   .max_tokens = 2,     .n_top_logprobs = 2,
                                   .adapters = &scaled, .n_adapters = adapter != NULL};
    const infer_embedding_request embedding = {sizeof embedding, tokens, COUNT(tokens), .adapters = &scaled,
                                               .n_adapters = adapter != NULL};
    return info->output == INFER_OUTPUT_LOGITS
               ? infer_engine_submit(NULL, engine, &request, error)
               : infer_engine_submit_embedding(NULL, engine, &embedding, error);
}

static void take_event(outputs *last, const infer_event *event, const infer_model_info *info) {
    assert_true(is_utf8((str){event->text, event->text_length}));
    if (event->error)
        assert_false(succeeded(event->error->status, &(infer_error[]){*event->error}[0]));
    if (event->kind == INFER_EVENT_TOKEN)
        assert_in_range(event->token, 0, info->n_vocab - 1);
    const float *values = event->logits ? event->logits : event->embedding;
    if (!values)
        return;
    last->n_values = (size_t)info->output_width;
    last->values =
        memcpy(scratch_memory(last->n_values, sizeof *values), values, last->n_values * sizeof *values);
}

static outputs run_request(const trial *t, const infer_model *model, const infer_adapter *adapter) {
    const infer_model_info *info = infer_model_get_info(model);
    const infer_engine_options options = {sizeof options,
                                          .max_step_tokens = 2,
                                          .max_running = 1,
                                          .activation_bits = t->flags & WIDE_ACTIVATIONS ? 16 : 0,
                                          .value_type = t->flags & QUANTIZES_VALUES ? INFER_CACHE_Q4_0 : 0,
                                          .attention_sparsity = t->flags & SKIPS_PAGES ? 0.5f : 0};
    outputs last = {0};
    infer_engine *engine;
    infer_error error = {0};
    if (CREATED(engine, infer_engine_create(&engine, model, &options, &error), &error) &&
        succeeded(submit(engine, info, adapter, &error), &error))
        while (infer_engine_get_stats(engine)->n_requests > 0) {
            assert_ok(infer_engine_step(engine, &error), error);
            for (const infer_event *event; (event = infer_engine_next_event(engine));)
                take_event(&last, event, info);
        }
    infer_engine_free(engine);
    return last;
}

static outputs run_model(const trial *t) {
    infer_model *model = load(t);
    infer_adapter *adapter = NULL;
    infer_error error = {0};
    outputs last = {0};
    if (model &&
        (!t->adapter || CREATED(adapter, infer_adapter_load(&adapter, model, t->adapter, 0, &error), &error)))
        last = run_request(t, model, adapter);
    infer_adapter_free(adapter);
    infer_model_free(model);
    return last;
}

static void assert_layout_changes_nothing(trial t, outputs expected) {
    t.flags ^= NO_REPACK;
    const outputs found = run_model(&t);
    assert_int_equal(found.n_values, expected.n_values);
    for (size_t i = 0; i < found.n_values; i++)
        if (found.values[i] != expected.values[i] && !(isnan(found.values[i]) && isnan(expected.values[i])))
            fail_msg("value %zu is %a or %a", i, (double)found.values[i], (double)expected.values[i]);
}

/* ---- Writing ---- */

static void assert_same_entry(const gguf_entry *a, const gguf_entry *b) {
    assert_same_text(a->key, b->key);
    assert_true(a->type == b->type && a->is_array == b->is_array && a->n_items == b->n_items);
    for (size_t i = 0; a->type == GGUF_STRING && i < a->n_items; i++)
        assert_same_text(a->strings[i], b->strings[i]);
    const size_t n_bytes = a->n_items * infer_gguf_type_bytes(a->type);
    assert_same_text((str){a->numbers, n_bytes}, (str){b->numbers, n_bytes});
}

static void assert_keys_survive_writing(const gguf_file *file) {
    gguf_writer *writer;
    str_buffer bytes = {0};
    infer_error error = {0};
    assert_ok(infer_gguf_writer_create(&writer, fuzz_allocator, &error), error);
    for (size_t i = 0; i < file->n_entries; i++)
        infer_gguf_set_entry(writer, &file->entries[i]);
    if (succeeded(infer_gguf_write_header(writer, append_to_small_file, &bytes, &error), &error)) {
        gguf_file *copy;
        assert_ok(infer_gguf_open_bytes(&copy, bytes.data, bytes.length, fuzz_allocator, &error), error);
        assert_int_equal(copy->n_entries, file->n_entries);
        for (size_t i = 0; i < file->n_entries; i++)
            assert_same_entry(&copy->entries[i], &file->entries[i]);
        infer_gguf_close(copy);
    }
    infer_str_release(&bytes);
    infer_gguf_writer_free(writer);
}

static void rewrite(const trial *t) {
    gguf_file *file;
    infer_error error = {0};
    if (CREATED(file, infer_gguf_open(&file, t->model.text, NULL, &error), &error))
        assert_keys_survive_writing(file);
    infer_gguf_close(file);
}

static void weigh_columns(const imatrix *importance, const gguf_tensor *tensor) {
    const imatrix_entry *entry = importance ? infer_imatrix_find(importance, tensor) : NULL;
    const size_t n_values = entry ? (size_t)(tensor->shape[0] * tensor->shape[2] * tensor->shape[3]) : 0;
    float *weights = scratch_memory(n_values, sizeof *weights);
    if (entry)
        infer_imatrix_importance(weights, entry, tensor);
    for (size_t i = 0; i < n_values; i++)
        assert_true(isfinite(weights[i]) && weights[i] >= 0);
}

static void encode_last_tensor(const conversion *c) {
    const size_t last = c->source->n_tensors - 1;
    const gguf_tensor *tensor = &c->source->tensors[last];
    str_buffer bytes = {0};
    infer_error error = {0};
    if (!is_dropped(c, last) &&
        succeeded(infer_convert_stream(c, last, c->types[last], infer_gguf_sink_buffer, &bytes, &error),
                  &error))
        assert_true(bytes.length >= tensor_bytes_as(tensor, c->types[last]));
    infer_str_release(&bytes);
}

/* What `quantize` does, but for most of the arithmetic. */
static void convert(const trial *t) {
    const convert_options options = {"Q4_K_M", .imatrix = t->importance, .n_threads = 1};
    conversion c;
    uint64_t header_bytes;
    infer_error error = {0};
    if (succeeded(infer_convert_open(&c, t->model.text, &options, &error), &error) &&
        succeeded(infer_convert_choose_types(&c, &error), &error) &&
        succeeded(infer_convert_header_bytes(&header_bytes, &c, &error), &error) && c.source->n_tensors > 0) {
        for (size_t i = 0; i < c.source->n_tensors; i++)
            weigh_columns(c.imatrix, &c.source->tensors[i]);
        encode_last_tensor(&c);
    }
    infer_convert_close(&c);
}

void fuzz_one(str input) {
    trial t = {take_byte(&input)};
    t.flags |= (unsigned)take_byte(&input) << 8;
    const companion_role role = take_byte(&input) % N_ROLES;
    const uint8_t filler = take_byte(&input);
    const str companion = take_part(&input);
    const test_path path = cook_file("model-00002-of-00002.gguf", companion, filler);
    t.model = cook_file(role == SECOND_PART ? "model-00001-of-00002.gguf" : "model.gguf", input, filler);
    t.override = role == OVERRIDE && companion.length > 0 ? scratch_string(companion) : NULL;
    t.adapter = role == ADAPTER ? path.text : NULL;
    t.importance = role == IMPORTANCE ? path.text : NULL;

    if (t.flags & IS_REWRITTEN)
        rewrite(&t);
    if (t.flags & IS_CONVERTED || t.importance) {
        convert(&t);
        return;
    }
    const outputs last = run_model(&t);
    if (last.values && t.flags & COMPARES_LAYOUTS)
        assert_layout_changes_nothing(t, last);
}
