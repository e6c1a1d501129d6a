#include "text/tokenizer.h"

#include "base/utf8.h"
#include "text/tokenizer/model.h"
#include "text/tokenizer/special.h"

static const tokenizer_model *const models[] = {&infer_tokenizer_sentencepiece, &infer_tokenizer_byte_bpe,
                                                &infer_tokenizer_piece_bpe, &infer_tokenizer_wordpiece};

enum {
    /* Offsets are 32 bits wide, and a model may spell one byte of text with six. */
    MAX_TEXT_BYTES = 512 << 20
};

struct tokenizer {
    arena memory;
    vocabulary vocab;
    special_tokens special;
    const tokenizer_model *model;
    void *state;
    char *texts;           /* the bytes of all tokens, in order */
    uint32_t *text_starts; /* [n_tokens + 1] */
};

static infer_status find_model(const tokenizer_model **out, const gguf_file *file, infer_error *error) {
    str name = {0};
    TRY(infer_gguf_get_string(&name, file, "tokenizer.ggml.model", error));
    if (name.length == 0 || str_is(name, "none") || str_is(name, "no_vocab"))
        return FAIL(error, INFER_ERROR_FORMAT, "the file has no tokenizer (tokenizer.ggml.model)");
    for (size_t i = 0; i < COUNT(models); i++) {
        *out = models[i];
        if (str_is(name, models[i]->name))
            return INFER_OK;
    }
    return FAIL(error, INFER_ERROR_UNSUPPORTED, "the tokenizer model \"%.*s\" is not supported",
                STR_ARGS(name));
}

static infer_status decode_texts(tokenizer *self, infer_error *error) {
    const vocabulary *vocab = &self->vocab;
    size_t n_tokens = (size_t)vocab->info.n_tokens, max_bytes = 0;
    for (size_t i = 0; i < n_tokens; i++)
        max_bytes += vocab->spellings[i].length;
    if (max_bytes > UINT32_MAX)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "tokenizer.ggml.tokens: more than 4 GiB of text");
    self->texts = infer_alloc_aligned(self->memory.allocator, max_bytes, 1);
    self->text_starts = infer_arena_alloc(&self->memory, n_tokens + 1, sizeof *self->text_starts);
    if (!self->texts || !self->text_starts)
        return FAIL_MEMORY(error, "the vocabulary");

    char *end = self->texts;
    for (size_t i = 0; i < n_tokens; i++) {
        str spelling = vocab->spellings[i];
        if (vocab->traits[i].type == TOKEN_NORMAL) {
            end += self->model->decode(end, spelling);
        } else if (vocab->traits[i].type != TOKEN_BYTE) {
            memcpy(end, spelling.data, spelling.length);
            end += spelling.length;
        } else if (infer_spelled_byte(spelling) >= 0) {
            *end++ = (char)infer_spelled_byte(spelling);
        } else {
            return FAIL(error, INFER_ERROR_FORMAT, "token %zu is a byte token, but is spelled \"%.*s\"", i,
                        STR_ARGS(spelling));
        }
        self->text_starts[i + 1] = (uint32_t)(end - self->texts);
    }
    return INFER_OK;
}

/* Applies the file's BOS, EOS and SEP over the model's defaults. */
static infer_status read_frame(vocabulary *vocab, const tokenizer_model *model, const gguf_file *file,
                               infer_error *error) {
    vocabulary_info *info = &vocab->info;
    TRY(infer_vocabulary_get_token(&info->bos, vocab, file, "tokenizer.ggml.bos_token_id", error));
    TRY(infer_vocabulary_get_token(&info->eos, vocab, file, "tokenizer.ggml.eos_token_id", error));
    TRY(infer_vocabulary_get_token(&info->sep, vocab, file, "tokenizer.ggml.seperator_token_id", error));
    TRY(infer_gguf_get_bool(&info->adds_bos, file, "tokenizer.ggml.add_bos_token", error));
    TRY(infer_gguf_get_bool(&info->adds_eos, file, "tokenizer.ggml.add_eos_token", error));
    TRY(infer_gguf_get_bool(&info->adds_sep, file, "tokenizer.ggml.add_sep_token", error));
    if (model->overrule)
        model->overrule(info);
    info->adds_bos &= info->bos >= 0;
    info->adds_eos &= info->eos >= 0;
    info->adds_sep &= info->sep >= 0;
    return INFER_OK;
}

static infer_status load(tokenizer *self, const gguf_file *file, infer_error *error) {
    TRY(find_model(&self->model, file, error));
    TRY(infer_vocabulary_load(&self->vocab, file, &self->memory, error));
    self->state = infer_arena_alloc(&self->memory, 1, self->model->state_bytes);
    if (!self->state)
        return FAIL_MEMORY(error, "the tokenizer");
    TRY(self->model->load(self->state, &self->vocab, file, &self->memory, error));
    TRY(read_frame(&self->vocab, self->model, file, error));
    TRY(infer_vocabulary_assign_roles(&self->vocab, file, error));
    TRY(infer_special_build(&self->special, &self->vocab, self->memory.allocator, error));
    return decode_texts(self, error);
}

infer_status infer_tokenizer_load(tokenizer **out, const gguf_file *file, const infer_allocator *allocator,
                                  infer_error *error) {
    tokenizer *self = *out = infer_alloc(allocator, 1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error, "the tokenizer");
    self->memory.allocator = allocator;
    infer_status status = load(self, file, error);
    if (status != INFER_OK) {
        infer_tokenizer_free(self);
        *out = NULL;
    }
    return status;
}

void infer_tokenizer_free(tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    const infer_allocator *allocator = tokenizer->memory.allocator;
    if (tokenizer->state && tokenizer->model->release)
        tokenizer->model->release(tokenizer->state);
    infer_release(allocator, tokenizer->special.nodes);
    infer_release(allocator, tokenizer->texts);
    infer_arena_release(&tokenizer->memory);
    infer_release(allocator, tokenizer);
}

const vocabulary_info *infer_tokenizer_info(const tokenizer *tokenizer) {
    return &tokenizer->vocab.info;
}

str infer_tokenizer_text(const tokenizer *tokenizer, infer_token token) {
    const uint32_t *start = &tokenizer->text_starts[token];
    return (str){tokenizer->texts + start[0], start[1] - start[0]};
}

bool infer_tokenizer_is_silent(const tokenizer *tokenizer, infer_token token) {
    token_traits traits = tokenizer->vocab.traits[token];
    return is_control(traits) || traits.type == TOKEN_UNUSED;
}

bool infer_tokenizer_is_added(const tokenizer *tokenizer, infer_token token) {
    return tokenizer->vocab.traits[token].type == TOKEN_USER_DEFINED;
}

bool infer_tokenizer_ends_generation(const tokenizer *tokenizer, infer_token token) {
    return tokenizer->vocab.traits[token].ends_generation;
}

/* As in llama.cpp, each faulty byte becomes a U+FFFD of its own. */
static bool make_valid(str *text, str_buffer *copy) {
    size_t n_copied = 0;
    copy->length = 0;
    for (size_t at = 0; at < text->length;) {
        int32_t code_point;
        size_t n_bytes = infer_utf8_decode(&code_point, text->data + at, text->length - at);
        if (code_point >= 0) {
            at += n_bytes;
            continue;
        }
        if (!infer_str_append(copy, text->data + n_copied, at - n_copied) ||
            !infer_str_append(copy, UTF8_REPLACEMENT, strlen(UTF8_REPLACEMENT)))
            return false;
        n_copied = ++at;
    }
    if (n_copied == 0)
        return true;
    if (!infer_str_append(copy, text->data + n_copied, text->length - n_copied))
        return false;
    *text = (str){copy->data, copy->length};
    return true;
}

static infer_status encode_plain(encoder *encoder, const tokenizer_model *model, str text) {
    if (model->needs_valid_text && !make_valid(&text, &encoder->valid))
        return FAIL_MEMORY(encoder->error, "tokenizing");
    return model->encode(encoder, text);
}

static infer_status encode_marked(encoder *encoder, const tokenizer_model *model, str text,
                                  const infer_token *marks) {
    for (size_t start = 0, end; start < text.length; start = end) {
        end = start;
        while (end < text.length && (!marks || marks[end] == MARK_PLAIN))
            end++;
        if (end > start)
            TRY(encode_plain(encoder, model, (str){text.data + start, end - start}));
        else if (marks[end++] != MARK_TAKEN)
            TRY(emit_token(encoder, marks[start]));
    }
    return INFER_OK;
}

/* Puts BOS and EOS around the tokens from `first` on. */
static infer_status add_bos_and_eos(encoder *encoder, size_t first, bool is_from_template) {
    const vocabulary_info *info = &encoder->vocab->info;
    token_list *out = encoder->out;
    size_t n_tokens = out->n_tokens - first;
    bool has_bos = is_from_template && n_tokens > 0 && out->tokens[first] == info->bos;
    bool has_eos = is_from_template && n_tokens > 0 && out->tokens[out->n_tokens - 1] == info->eos;
    if (info->adds_bos && !has_bos) {
        TRY(emit_token(encoder, info->bos));
        memmove(out->tokens + first + 1, out->tokens + first, n_tokens * sizeof *out->tokens);
        out->tokens[first] = info->bos;
    }
    return info->adds_eos && !has_eos ? emit_token(encoder, info->eos) : INFER_OK;
}

infer_status infer_tokenizer_encode(token_list *out, const tokenizer *tokenizer, str text,
                                    const encode_options *options, infer_error *error) {
    if (text.length > MAX_TEXT_BYTES)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "the text has %zu bytes, and at most %d can be tokenized at once", text.length,
                    MAX_TEXT_BYTES);
    const infer_allocator *allocator = tokenizer->memory.allocator;
    encoder encoder = {out, &tokenizer->vocab, tokenizer->state, error};
    encoder.max_tokens = options->max_tokens > 0 ? options->max_tokens : SIZE_MAX;
    encoder.merger.queue.allocator = allocator;
    encoder.valid.allocator = encoder.spelled.allocator = encoder.key.allocator = allocator;
    size_t first = out->n_tokens;

    infer_token *marks;
    infer_status status = infer_special_mark(&marks, &tokenizer->special, text, options, allocator, error);
    if (status == INFER_OK)
        status = encode_marked(&encoder, tokenizer->model, text, marks);
    if (status == INFER_OK && options->add_bos_eos)
        status = add_bos_and_eos(&encoder, first, options->from_template != NULL);
    if (status != INFER_OK)
        out->n_tokens = first;

    infer_release(allocator, marks);
    infer_merger_release(&encoder.merger);
    infer_str_release(&encoder.valid);
    infer_str_release(&encoder.spelled);
    infer_str_release(&encoder.key);
    return status;
}
