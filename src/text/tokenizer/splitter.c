#include "text/tokenizer/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdalign.h>

#include "base/error.h"
#include "base/memory.h"

struct splitter {
    const infer_allocator *allocator;
    pcre2_general_context *memory;
    pcre2_match_context *limits;
    pcre2_code *passes[MAX_PASSES];
    size_t n_passes;
};

static void *allocate_for_pcre2(size_t n_bytes, void *user) {
    return infer_alloc_aligned(((const splitter *)user)->allocator, n_bytes, alignof(max_align_t));
}

static void release_for_pcre2(void *memory, void *user) {
    infer_release(((const splitter *)user)->allocator, memory);
}

static infer_status fail_pcre2(int code, infer_error *error) {
    if (code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAP_FAILED)
        return FAIL_MEMORY(error, "the pre-tokenizer");
    PCRE2_UCHAR message[256] = {0};
    pcre2_get_error_message(code, message, sizeof message);
    return FAIL(error, INFER_ERROR_UNSUPPORTED, "the pre-tokenizer failed in PCRE2: %s",
                (const char *)message);
}

static infer_status add_pass(splitter *self, const char *pattern, infer_error *error) {
    pcre2_compile_context *context = pcre2_compile_context_create(self->memory);
    if (!context)
        return FAIL_MEMORY(error, "the pre-tokenizer");
    int code;
    PCRE2_SIZE offset;
    pcre2_code *pass =
        pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF, &code, &offset, context);
    pcre2_compile_context_free(context);
    if (!pass)
        return fail_pcre2(code, error);
    self->passes[self->n_passes++] = pass;
    /* Where the system refuses executable memory, pcre2_match interprets the pattern instead. */
    (void)pcre2_jit_compile(pass, PCRE2_JIT_COMPLETE);
    return INFER_OK;
}

infer_status infer_splitter_create(splitter **out, const char *const *patterns,
                                   const infer_allocator *allocator, infer_error *error) {
    splitter *self = *out = infer_alloc(allocator, 1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error, "the pre-tokenizer");
    self->allocator = allocator;
    self->memory = pcre2_general_context_create(allocate_for_pcre2, release_for_pcre2, self);
    self->limits = self->memory ? pcre2_match_context_create(self->memory) : NULL;
    if (!self->limits)
        return FAIL_MEMORY(error, "the pre-tokenizer");
    /* The default limit stops runaway patterns. Ours are linear, and one long run of spaces would reach it.
     */
    pcre2_set_match_limit(self->limits, UINT32_MAX);
    for (size_t i = 0; i < MAX_PASSES && patterns[i]; i++)
        TRY(add_pass(self, patterns[i], error));
    return INFER_OK;
}

void infer_splitter_free(splitter *splitter) {
    if (!splitter)
        return;
    for (size_t i = 0; i < splitter->n_passes; i++)
        pcre2_code_free(splitter->passes[i]);
    pcre2_match_context_free(splitter->limits);
    pcre2_general_context_free(splitter->memory);
    infer_release(splitter->allocator, splitter);
}

typedef struct split_run {
    const splitter *splitter;
    pcre2_match_data *match;
    word_fn *on_word;
    void *user;
    infer_error *error;
} split_run;

static infer_status split(const split_run *run, size_t pass, str piece) {
    if (pass == run->splitter->n_passes || pass == MAX_PASSES) /* the latter for GCC's bounds check */
        return piece.length > 0 ? run->on_word(run->user, piece) : INFER_OK;
    for (size_t at = 0; at < piece.length;) {
        int code = pcre2_match(run->splitter->passes[pass], (PCRE2_SPTR)piece.data, piece.length, at,
                               PCRE2_NO_UTF_CHECK, run->match, run->splitter->limits);
        if (code == PCRE2_ERROR_NOMATCH)
            return split(run, pass + 1, (str){piece.data + at, piece.length - at});
        if (code < 0)
            return fail_pcre2(code, run->error);
        const PCRE2_SIZE *offsets = pcre2_get_ovector_pointer(run->match);
        size_t start = offsets[0], end = offsets[1];
        TRY(split(run, pass + 1, (str){piece.data + at, start - at}));
        TRY(split(run, pass + 1, (str){piece.data + start, end - start}));
        at = end;
    }
    return INFER_OK;
}

infer_status infer_splitter_run(const splitter *splitter, str text, word_fn *on_word, void *user,
                                infer_error *error) {
    split_run run = {splitter, pcre2_match_data_create(1, splitter->memory), on_word, user, error};
    if (!run.match)
        return FAIL_MEMORY(error, "the pre-tokenizer");
    infer_status status = split(&run, 0, text);
    pcre2_match_data_free(run.match);
    return status;
}
