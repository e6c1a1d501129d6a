/* Saved caches. Most of such a file is keys and values, where a mutation finds nothing. So an input is a
 * setting, how to go on from the cache, and then edits to a true file, which is kept in the pieces in which
 * it was written. */
#include "fuzz/recipe.h"

#include <stdio.h>

#include "base/hash.h"
#include "engine/host.h"

enum {
    N_PROMPT_TOKENS = 70,
    MAX_PIECES = 512,
    MAX_EDITS = 32
};

typedef struct saved_file {
    str_buffer pieces[MAX_PIECES];
    size_t n_pieces;
} saved_file;

static struct setting {
    const char *model_name;
    infer_engine_options options;
    infer_model *model;
    saved_file file;
} settings[] = {
    {"qwen3"},
    {"gemma3"},
    {"qwen35"},
    {"deepseek2-v3"},
    {"gemma4-shared"},
    {"qwen3", {.value_type = INFER_CACHE_Q4_0, .max_cache_bytes = 40000}},
    {"qwen3", {.attention_sparsity = 0.5f}},
    {"qwen3", {.eviction_policy = "window", .budget_tokens = 64}},
    {"qwen3", {.eviction_policy = "fastgen", .budget_tokens = 64}},
    {"qwen3", {.eviction_policy = "sepllm", .budget_tokens = 64}},
    {"qwen3", {.eviction_policy = "compactor", .budget_share = 0.5f}},
    {"gemma3", {.budget_tokens = 64, .flags = INFER_ENGINE_ENDLESS}},
    {"qwen3", {.budget_tokens = 64, .flags = INFER_ENGINE_ENDLESS | INFER_ENGINE_DRAFT_NGRAMS}},
    {"qwen3", {.key_type = INFER_CACHE_Q8_0}},
};

typedef enum edit_kind {
    SET_WORD,
    ADD_TO_WORD,
    ADD_TO_EQUAL_WORDS, /* in all the small pieces, since a length stands in many headers */
    SKIP_PIECES,        /* forwards or back */
    CUT_SHORT,
    N_EDIT_KINDS
} edit_kind;

typedef struct edit {
    uint8_t kind, piece;
    uint16_t word; /* in adding, its high byte shifts the value's low one */
    int32_t value;
} edit;

typedef struct forger {
    const saved_file *file;
    edit edits[MAX_EDITS];
    size_t n_edits, n_reads, next_piece;
} forger;

static int keep_piece(void *user, const void *bytes, size_t n_bytes) {
    saved_file *file = user;
    assert_true(file->n_pieces < MAX_PIECES);
    return append_bytes(&file->pieces[file->n_pieces++], bytes, n_bytes);
}

static infer_engine *start_engine(const struct setting *s) {
    infer_engine_options options = s->options;
    options.max_step_tokens = 32;
    options.max_running = 1;
    return create_engine(s->model, options);
}

static reply go_on(infer_engine *engine, size_t n_tokens, int32_t max_tokens) {
    infer_request request = make_request(0, n_tokens, max_tokens);
    request.n_context_tokens = N_PROMPT_TOKENS - 4;
    return run_request(engine, request);
}

/* The second request shares pages with the first. */
static void save_true_file(struct setting *s) {
    infer_engine *engine = start_engine(s);
    go_on(engine, N_PROMPT_TOKENS, 1);
    infer_request branch = make_request(0, N_PROMPT_TOKENS, 1);
    infer_token *tokens = memcpy(scratch_memory(N_PROMPT_TOKENS, sizeof *tokens), branch.tokens,
                                 N_PROMPT_TOKENS * sizeof *tokens);
    tokens[N_PROMPT_TOKENS - 3] ^= 1;
    branch.tokens = tokens;
    branch.n_context_tokens = N_PROMPT_TOKENS - 4;
    run_request(engine, branch);
    infer_error error;
    assert_ok(infer_engine_save_cache(engine, keep_piece, &s->file, 0, &error), error);
    infer_engine_free(engine);
}

void set_up_target(void) {
    for (struct setting *s = settings; s < settings + COUNT(settings); s++) {
        test_path path;
        snprintf(path.text, sizeof path.text, "%s/%s", RECIPES_DIR, s->model_name);
        str_buffer recipe = read_file(path.text);
        path = cook_file(s->model_name, (str){recipe.data, recipe.length}, 0);
        s->model =
            load_model(path.text, (infer_model_options){.allocator = fuzz_allocator, .context_length = 128});
        infer_str_release(&recipe);
        save_true_file(s);
    }
}

/* ---- Forging ---- */

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker puts it in place of infer_hash. */
__typeof__(infer_hash) __wrap_infer_hash;

/* Every checksum holds. */
uint64_t __wrap_infer_hash(uint64_t seed, const void *bytes, size_t n_bytes) {
    (void)seed, (void)bytes, (void)n_bytes;
    return 1;
}
/* NOLINTEND(bugprone-reserved-identifier) */

static void edit_words(uint32_t *words, size_t n_words, const edit *e, bool is_its_piece) {
    const uint32_t step = (uint32_t)(int8_t)e->value << (e->word >> 8 & 31);
    if (e->kind == SET_WORD && is_its_piece)
        words[e->word % n_words] = (uint32_t)e->value;
    if (e->kind == ADD_TO_WORD && is_its_piece)
        words[(uint8_t)e->word % n_words] += step;
    for (size_t i = 0; e->kind == ADD_TO_EQUAL_WORDS && n_words <= 8 && i < n_words; i++)
        words[i] += words[i] == e->piece ? step : 0;
}

/* A piece is cut, or padded with zeros, to the size that is asked for. */
static size_t read_forged(void *user, void *bytes, size_t n_bytes) {
    forger *f = user;
    const size_t index = f->n_reads++, n_words = (n_bytes + 3) / 4;
    for (const edit *e = f->edits; e < f->edits + f->n_edits; e++) {
        if (e->kind == CUT_SHORT && e->piece == index)
            return n_bytes / 2;
        f->next_piece += e->kind == SKIP_PIECES && e->piece == index ? (size_t)(int8_t)e->value : 0;
    }
    if (f->next_piece >= f->file->n_pieces)
        return 0;
    const str_buffer *piece = &f->file->pieces[f->next_piece++];
    uint32_t *words = scratch_memory(n_words, sizeof *words);
    memcpy(words, piece->data, piece->length < n_bytes ? piece->length : n_bytes);
    for (const edit *e = f->edits; e < f->edits + f->n_edits; e++)
        edit_words(words, n_words, e, e->piece == index);
    memcpy(bytes, words, n_bytes);
    return n_bytes;
}

static void assert_saves_and_loads(const struct setting *s, infer_engine *engine) {
    str_buffer saved = {0};
    infer_error error;
    assert_ok(infer_engine_save_cache(engine, append_bytes, &saved, 0, &error), error);
    infer_engine *other = start_engine(s);
    assert_ok(infer_engine_load_cache(other, take_bytes, &(str){saved.data, saved.length}, 0, &error), error);
    infer_engine_free(other);
    infer_str_release(&saved);
}

void fuzz_one(str input) {
    const struct setting *s = &settings[take_byte(&input) % COUNT(settings)];
    const uint8_t sequel = take_byte(&input);
    forger f = {&s->file};
    f.n_edits = take_bytes(&input, f.edits, sizeof f.edits) / sizeof *f.edits;
    for (size_t i = 0; i < f.n_edits; i++)
        f.edits[i].kind %= N_EDIT_KINDS;

    infer_engine *engine = start_engine(s);
    infer_error error = {0};
    if (succeeded(infer_engine_load_cache(engine, read_forged, &f, 0, &error), &error)) {
        const size_t n_tokens = N_PROMPT_TOKENS - 3 + sequel % 34;
        const reply r = go_on(engine, n_tokens, 1);
        if (r.finish_reason != INFER_FINISH_LENGTH) /* an edit may have made a NaN */
            assert_contains(r.error.message, "not finite");
        assert_true(r.n_cached_tokens > 0 || f.n_edits > 0 || n_tokens <= N_PROMPT_TOKENS);
        assert_saves_and_loads(s, engine);
    } else {
        assert_true(f.n_edits > 0);
        assert_int_equal(infer_engine_get_stats(engine)->cache_bytes, 0);
    }
    infer_engine_free(engine);
}
