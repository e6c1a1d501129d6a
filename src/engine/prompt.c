/* A text, a pair of them or a conversation, with its tokens and what it tells of its reply. */
#include "base/float_mode.h"
#include "engine/grammar.h"
#include "engine/model.h"
#include "engine/options.h"
#include "text/calls/grammar.h"
#include "text/calls/parser.h"

struct infer_prompt {
    token_list tokens;
    char *text;
    size_t length;
    const infer_model *model;
    reply_rules rules;
};

/* Takes over `text`, which may be NULL after a failed allocation. The prompt has no tokens yet. */
static infer_status allocate_prompt(infer_prompt **out, const infer_model *model, char *text, size_t length,
                                    infer_error *error) {
    infer_prompt *prompt = text ? infer_alloc(model->allocator, 1, sizeof *prompt) : NULL;
    if (!prompt) {
        infer_release(model->allocator, text);
        return FAIL_MEMORY(error, "the prompt");
    }
    *prompt = (infer_prompt){{model->allocator}, text, length, model};
    *out = prompt;
    return INFER_OK;
}

static infer_status keep_if_ok(infer_prompt **prompt, infer_status status) {
    if (status != INFER_OK) {
        infer_prompt_free(*prompt);
        *prompt = NULL;
    }
    return status;
}

static infer_status require_tokenizer(const infer_model *model, infer_error *error) {
    return model->tokenizer ? INFER_OK
                            : FAIL(error, INFER_ERROR_UNSUPPORTED,
                                   "the model has no tokenizer, so it takes only token ids");
}

/* For encode_options. Counting goes on past the context, so that most refusals can say by how much. */
static size_t most_counted(const infer_model *model, uint32_t text_flags) {
    enum {
        WORD_TOKENS = 128 /* that WordPiece may yet take back */
    };
    const bool must_fit = text_flags & INFER_TEXT_MUST_FIT && !(text_flags & INFER_TEXT_TRUNCATE);
    return must_fit ? 2 * (size_t)model->info.context_length + WORD_TOKENS : 0;
}

/* `status` is that of encoding under `max_tokens`. Clients know an overflow by OpenAI's words for it. */
static infer_status check_fit(const infer_prompt *prompt, size_t max_tokens, infer_status status,
                              infer_error *error) {
    const int32_t context_length = prompt->model->info.context_length;
    const bool gave_up = status == INFER_ERROR_CONTEXT;
    if (!gave_up &&
        (max_tokens == 0 || prompt->tokens.n_tokens <= (size_t)context_length || status != INFER_OK))
        return status;
    return FAIL(error, INFER_ERROR_CONTEXT,
                "the prompt has %s%zu tokens, but the maximum context length is %d tokens",
                gave_up ? "more than " : "", gave_up ? 2 * (size_t)context_length : prompt->tokens.n_tokens,
                context_length);
}

/* Takes over `text` likewise. */
static infer_status make_prompt(infer_prompt **out, const infer_model *model, char *text, size_t length,
                                const encode_options *options, infer_error *error) {
    TRY(allocate_prompt(out, model, text, length, error));
    TRY(keep_if_ok(out, require_tokenizer(model, error)));
    const infer_status status =
        infer_tokenizer_encode(&(*out)->tokens, model->tokenizer, (str){text, length}, options, error);
    return keep_if_ok(out, check_fit(*out, options->max_tokens, status, error));
}

static infer_status check_text_flags(const char *caller, const infer_model *model, uint32_t flags,
                                     infer_error *error) {
    TRY(infer_options_check_flags(caller, flags, INFER_TEXT_MUST_FIT, error));
    if (flags & (INFER_TEXT_TRUNCATE | INFER_TEXT_MUST_FIT) && !model->graph)
        return FAIL(
            error, INFER_ERROR_ARGUMENT,
            "a model loaded with INFER_MODEL_VOCABULARY_ONLY has no context to truncate to or to fit");
    return INFER_OK;
}

static size_t longest_prompt(const infer_model *model, uint32_t flags) {
    return flags & INFER_TEXT_TRUNCATE ? (size_t)model->info.context_length : SIZE_MAX;
}

/* Drops tokens from before the last `n_closing`. If those leave no room, it is for submitting to refuse. */
static void cut_to_length(token_list *list, size_t max_tokens, size_t n_closing) {
    if (list->n_tokens <= max_tokens || n_closing >= max_tokens)
        return;
    memmove(list->tokens + max_tokens - n_closing, list->tokens + list->n_tokens - n_closing,
            n_closing * sizeof *list->tokens);
    list->n_tokens = max_tokens;
}

/* ---- One text ---- */

infer_status infer_prompt_from_text(infer_prompt **out, const infer_model *model, const char *text,
                                    size_t length, uint32_t flags, infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    REQUIRE_ARGUMENT(error, model);
    if (length > 0)
        REQUIRE_ARGUMENT(error, text);
    TRY(check_text_flags(__func__, model, flags, error));

    str_buffer copy = {model->allocator};
    infer_str_append(&copy, text, length);
    encode_options options = {!(flags & INFER_TEXT_NO_BOS), flags & INFER_TEXT_PARSE_CONTROL, NULL,
                              most_counted(model, flags)};
    TRY(make_prompt(out, model, copy.data, length, &options, error));
    token_list *list = &(*out)->tokens;
    const bool is_closed = list->n_tokens > 0 && list->tokens[list->n_tokens - 1] == model->info.eos_token;
    cut_to_length(list, longest_prompt(model, flags), is_closed);
    return INFER_OK;
}

/* ---- Tokens ---- */

/* Tokenizing may put a space before each run of plain text. */
static infer_status spell_tokens(str_buffer *text, const infer_model *model, const infer_token *tokens,
                                 size_t n_tokens, infer_error *error) {
    const tokenizer *t = model->tokenizer;
    bool begins_run = true;
    for (size_t i = 0; i < n_tokens; i++) {
        if (tokens[i] < 0 || tokens[i] >= model->info.n_vocab)
            return FAIL(error, INFER_ERROR_ARGUMENT,
                        "token %d at position %zu is outside the vocabulary of %d", tokens[i], i,
                        model->info.n_vocab);
        if (!model_has_text_for(model, tokens[i]))
            continue;
        const str piece = infer_tokenizer_text(t, tokens[i]);
        const bool is_plain =
            !infer_tokenizer_is_silent(t, tokens[i]) && !infer_tokenizer_is_added(t, tokens[i]);
        const size_t n_added = begins_run && is_plain && infer_tokenizer_info(t)->adds_space_prefix &&
                               str_starts_with(piece, str_from(" "));
        if (!infer_str_append(text, piece.data + n_added, piece.length - n_added))
            return FAIL_MEMORY(error, "the prompt");
        begins_run = !is_plain;
    }
    return infer_str_append(text, "", 0) ? INFER_OK : FAIL_MEMORY(error, "the prompt");
}

infer_status infer_prompt_from_tokens(infer_prompt **out, const infer_model *model, const infer_token *tokens,
                                      size_t n_tokens, uint32_t flags, infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    REQUIRE_ARGUMENT(error, model);
    if (n_tokens > 0)
        REQUIRE_ARGUMENT(error, tokens);
    TRY(infer_options_check_flags(__func__, flags, 0, error));
    str_buffer text = {model->allocator};
    const infer_status status = spell_tokens(&text, model, tokens, n_tokens, error);
    if (status != INFER_OK) {
        infer_str_release(&text);
        return status;
    }
    TRY(allocate_prompt(out, model, text.data, text.length, error));
    token_list *list = &(*out)->tokens;
    if (!infer_reserve(model->allocator, &list->tokens, &list->capacity, n_tokens, sizeof *tokens))
        return keep_if_ok(out, FAIL_MEMORY(error, "the prompt"));
    for (; list->n_tokens < n_tokens; list->n_tokens++)
        list->tokens[list->n_tokens] = tokens[list->n_tokens];
    return INFER_OK;
}

/* ---- A pair, in the file's template ---- */

typedef struct filled_template {
    str_buffer text, from_template; /* a byte of the second for each of the first */
    str closing;                    /* what follows the last blank */
} filled_template;

static bool append_piece(filled_template *f, str piece, bool has_control) {
    if (!infer_str_append(&f->text, piece.data, piece.length) ||
        !infer_str_append(&f->from_template, piece.data, piece.length))
        return false;
    memset(f->from_template.data + f->text.length - piece.length, has_control, piece.length);
    return true;
}

/* In one pass, so that a blank which is spelled in the query stays as it is. */
static infer_status fill_template(filled_template *f, str source, const str pair[2], uint32_t flags,
                                  infer_error *error) {
    static const char *const blanks[2] = {"{query}", "{document}"};
    bool is_filled[2] = {false, false};
    for (;;) {
        const char *found[2] = {strstr(source.data, blanks[0]), strstr(source.data, blanks[1])};
        const int next = !found[0] || (found[1] && found[1] < found[0]);
        if (!found[next])
            break;
        const size_t n_before = (size_t)(found[next] - source.data), n_used = n_before + strlen(blanks[next]);
        if (!append_piece(f, (str){source.data, n_before}, true) ||
            !append_piece(f, pair[next], flags & INFER_TEXT_PARSE_CONTROL))
            return FAIL_MEMORY(error, "the prompt");
        source = (str){source.data + n_used, source.length - n_used};
        is_filled[next] = true;
    }
    if (!is_filled[0] || !is_filled[1])
        return FAIL(error, INFER_ERROR_TEMPLATE, "tokenizer.chat_template.rerank lacks %s",
                    blanks[is_filled[0]]);
    f->closing = source;
    return append_piece(f, source, true) ? INFER_OK : FAIL_MEMORY(error, "the prompt");
}

/* The classifier reads the last token, so the template's end must survive. */
static infer_status cut_template(token_list *list, const infer_model *model, str closing, size_t max_tokens,
                                 infer_error *error) {
    if (list->n_tokens <= max_tokens)
        return INFER_OK;
    token_list end = {model->allocator};
    const infer_status status =
        infer_tokenizer_encode(&end, model->tokenizer, closing, &(encode_options){false, true}, error);
    cut_to_length(list, max_tokens, end.n_tokens);
    infer_release(model->allocator, end.tokens);
    return status;
}

static infer_status join_by_template(infer_prompt **out, const infer_model *model, const str pair[2],
                                     uint32_t flags, infer_error *error) {
    filled_template f = {{model->allocator}, {model->allocator}};
    infer_status status = fill_template(&f, model->rerank_template, pair, flags, error);
    const encode_options options = {false, true, (const uint8_t *)f.from_template.data,
                                    most_counted(model, flags)};
    if (status == INFER_OK)
        status = make_prompt(out, model, f.text.data, f.text.length, &options, error);
    else
        infer_str_release(&f.text);
    infer_str_release(&f.from_template);
    TRY(status);
    return keep_if_ok(out,
                      cut_template(&(*out)->tokens, model, f.closing, longest_prompt(model, flags), error));
}

/* ---- A pair, between the vocabulary's separators ---- */

static infer_status append_token(token_list *list, infer_token token, infer_error *error) {
    if (!infer_reserve(list->allocator, &list->tokens, &list->capacity, list->n_tokens + 1, sizeof token))
        return FAIL_MEMORY(error, "the prompt");
    list->tokens[list->n_tokens++] = token;
    return INFER_OK;
}

/* Each text keeps half of the room if it needs that, and the longer one gets the rest. */
static void cut_pair(token_list *list, size_t first_end, const size_t lengths[2], size_t n_closing,
                     size_t max_tokens) {
    const size_t n_added = list->n_tokens - lengths[0] - lengths[1];
    if (list->n_tokens <= max_tokens || n_added >= max_tokens)
        return;
    const size_t room = max_tokens - n_added, shorter = lengths[0] > lengths[1];
    const size_t n_of_shorter = lengths[shorter] < room / 2 ? lengths[shorter] : room / 2;
    const size_t n_cut_from_first = lengths[0] - (shorter == 0 ? n_of_shorter : room - n_of_shorter);
    cut_to_length(list, list->n_tokens - n_cut_from_first, list->n_tokens - first_end);
    cut_to_length(list, max_tokens, n_closing);
}

static infer_status encode_pair(token_list *list, const infer_model *model, const str pair[2], uint32_t flags,
                                infer_error *error) {
    const vocabulary_info *v = infer_tokenizer_info(model->tokenizer);
    const encode_options options = {false, flags & INFER_TEXT_PARSE_CONTROL, NULL,
                                    most_counted(model, flags)};
    const bool has_ends = !(flags & INFER_TEXT_NO_BOS);
    const infer_token before[2] = {has_ends && v->adds_bos ? v->bos : -1, v->adds_sep ? v->sep : -1};
    const infer_token after[2] = {v->adds_eos ? v->eos : -1, has_ends && v->adds_eos ? v->eos : -1};
    size_t starts[2], lengths[2];
    for (int i = 0; i < 2; i++) {
        TRY(before[i] >= 0 ? append_token(list, before[i], error) : INFER_OK);
        starts[i] = list->n_tokens;
        TRY(infer_tokenizer_encode(list, model->tokenizer, pair[i], &options, error));
        lengths[i] = list->n_tokens - starts[i];
        TRY(after[i] >= 0 ? append_token(list, after[i], error) : INFER_OK);
    }
    cut_pair(list, starts[0] + lengths[0], lengths, after[1] >= 0, longest_prompt(model, flags));
    return INFER_OK;
}

/* The prompt's text is the two, with a line break between them. */
static infer_status join_by_separators(infer_prompt **out, const infer_model *model, const str pair[2],
                                       uint32_t flags, infer_error *error) {
    const vocabulary_info *v = infer_tokenizer_info(model->tokenizer);
    if (!v->adds_eos && !v->adds_sep)
        return FAIL(
            error, INFER_ERROR_UNSUPPORTED,
            "nothing would part the query from the document: the model has no separator token and no "
            "tokenizer.chat_template.rerank; give it one with {query} and {document} (--override-kv)");
    str_buffer text = {model->allocator};
    if (!infer_str_append(&text, pair[0].data, pair[0].length) || !infer_str_append(&text, "\n", 1) ||
        !infer_str_append(&text, pair[1].data, pair[1].length))
        infer_str_release(&text);
    TRY(allocate_prompt(out, model, text.data, text.length, error));
    const infer_status status = encode_pair(&(*out)->tokens, model, pair, flags, error);
    return keep_if_ok(out, check_fit(*out, most_counted(model, flags), status, error));
}

infer_status infer_prompt_from_pair(infer_prompt **out, const infer_model *model, const char *query,
                                    size_t query_length, const char *document, size_t document_length,
                                    uint32_t flags, infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    REQUIRE_ARGUMENT(error, model);
    if (query_length > 0)
        REQUIRE_ARGUMENT(error, query);
    if (document_length > 0)
        REQUIRE_ARGUMENT(error, document);
    TRY(check_text_flags(__func__, model, flags, error));
    TRY(require_tokenizer(model, error));
    const str pair[2] = {{query ? query : "", query_length}, {document ? document : "", document_length}};
    return model->rerank_template.length > 0 ? join_by_template(out, model, pair, flags, error)
                                             : join_by_separators(out, model, pair, flags, error);
}

/* ---- A conversation ---- */

infer_status infer_prompt_from_chat(infer_prompt **out, const infer_model *model, const infer_chat *chat,
                                    infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    REQUIRE_ARGUMENT(error, model);
    REQUIRE_ARGUMENT(error, chat);
    infer_chat full;
    TRY(infer_options_read(&full, sizeof full, chat, "infer_chat", error));
    TRY(infer_options_check_flags("infer_chat", full.flags, INFER_CHAT_MUST_FIT, error));
    TRY(infer_options_check_reserved("infer_chat", full.reserved, error));

    const uint32_t text_flags = full.flags & INFER_CHAT_MUST_FIT ? INFER_TEXT_MUST_FIT : 0;
    TRY(check_text_flags(__func__, model, text_flags, error));

    rendered_chat rendered;
    reply_rules rules;
    const fenv_t host_mode = enter_default_mode(); /* must not sway how numbers are read and spelled */
    infer_status status = infer_rules_render(&rules, &rendered, &model->chat, &full, model->allocator, error);
    fesetenv(&host_mode);
    TRY(status);
    encode_options options = {true, true, rendered.from_template, most_counted(model, text_flags)};
    status = make_prompt(out, model, rendered.text, rendered.length, &options, error);
    infer_release(model->allocator, rendered.from_template);
    if (status == INFER_OK)
        (*out)->rules = rules;
    else
        infer_rules_release(&rules);
    return status;
}

/* ---- Its reply ---- */

infer_status infer_grammar_from_chat(infer_grammar **out, const infer_prompt *prompt, infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    REQUIRE_ARGUMENT(error, prompt);
    if (!prompt->rules.is_from_request)
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s: the prompt was not made with INFER_CHAT_OPENAI",
                    __func__);
    if (!prompt->rules.format && !prompt->rules.answer_schema)
        return INFER_OK;
    grammar_builder *b;
    TRY(infer_grammar_begin_for_model(&b, prompt->model, error));
    return infer_grammar_finish(out, b, infer_grammar_reply(b, &prompt->rules), error);
}

infer_status infer_reply_parser_create(infer_reply_parser **out, const infer_prompt *prompt,
                                       infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    REQUIRE_ARGUMENT(error, prompt);
    return infer_reply_parser_make(out, &prompt->rules, prompt->model->tokenizer, prompt->model->allocator,
                                   error);
}

/* ---- Reading one ---- */

const infer_token *infer_prompt_tokens(size_t *n_tokens, const infer_prompt *prompt) {
    if (n_tokens)
        *n_tokens = prompt ? prompt->tokens.n_tokens : 0;
    return prompt ? prompt->tokens.tokens : NULL;
}

const char *infer_prompt_text(size_t *length, const infer_prompt *prompt) {
    if (length)
        *length = prompt ? prompt->length : 0;
    return prompt ? prompt->text : NULL;
}

void infer_prompt_free(infer_prompt *prompt) {
    if (!prompt)
        return;
    const infer_allocator *allocator = prompt->tokens.allocator;
    infer_release(allocator, prompt->tokens.tokens);
    infer_release(allocator, prompt->text);
    infer_rules_release(&prompt->rules);
    infer_release(allocator, prompt);
}
