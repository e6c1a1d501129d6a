/* Which tokens end a reply, which are control tokens, and which swallow whitespace. GGUF has keys for little
 * of this, so published files rely on the conventions that llama.cpp applies by spelling and by name. */
#include "base/error.h"
#include "text/tokenizer/vocabulary.h"

static const char *const end_spellings[] = {
    "</s>",
    "<eos>",
    "[EOS]",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[e~[",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|call|>",
    "<|calls|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|flush|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
};

/* gpt-oss and Gemma 4 frame their channels and tool calls with these, and whoever reads the reply needs to
 * see them. */
static const char *const markup_spellings[] = {
    "<|start|>",  "<|channel|>",  "<|constrain|>", "<|message|>",      "<|channel>",
    "<channel|>", "<|tool_call>", "<tool_call|>",  "<tool_response|>", "<|\"|>"};

/* A role goes to the token that a key names, or else to the first spelling found, which becomes control. */
static const struct role {
    const char *keys[2];
    bool ends_generation;
    const char *spellings[8];
} roles[] = {
    {{"tokenizer.ggml.eot_token_id"}, true},
    {{"tokenizer.ggml.eom_token_id"}, true},
    {{"tokenizer.ggml.fim_pad_token_id"}, true, {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"}},
    {{"tokenizer.ggml.fim_rep_token_id"},
     true,
     {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"}},
    {{"tokenizer.ggml.fim_sep_token_id"}, true, {"<|file_sep|>"}},
    {{"tokenizer.ggml.fim_pre_token_id", "tokenizer.ggml.prefix_token_id"},
     false,
     {"<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>",
      "<|code_prefix|>", "<|prefix|>"}},
    {{"tokenizer.ggml.fim_suf_token_id", "tokenizer.ggml.suffix_token_id"},
     false,
     {"<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>",
      "<|code_suffix|>", "<|suffix|>"}},
    {{"tokenizer.ggml.fim_mid_token_id", "tokenizer.ggml.middle_token_id"},
     false,
     {"<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>", "<|code_middle|>",
      "<|middle|>"}},
};

static bool is_among(str spelling, const char *const *list, size_t n_listed) {
    for (size_t i = 0; i < n_listed; i++)
        if (str_is(spelling, list[i]))
            return true;
    return false;
}

bool infer_is_end_spelling(str spelling) {
    return is_among(spelling, end_spellings, COUNT(end_spellings));
}

bool infer_is_markup_spelling(str spelling) {
    return is_among(spelling, markup_spellings, COUNT(markup_spellings));
}

bool infer_is_control_spelling(str spelling) {
    static const char *const frames[][2] = {
        {"<|", "|>"}, {"<｜", "｜>"}, {"<unused", ">"}, {"<start_of_", ">"}};
    for (size_t i = 0; i < COUNT(frames); i++)
        if (str_starts_with(spelling, str_from(frames[i][0])) &&
            str_ends_with(spelling, str_from(frames[i][1])))
            return true;
    return false;
}

/* NULL if there is no such token. */
static token_traits *traits_of(const vocabulary *vocab, const char *spelling) {
    infer_token token = infer_string_index_find(&vocab->index, str_from(spelling));
    return token < 0 ? NULL : &vocab->traits[token];
}

static void set_traits(vocabulary *vocab, const char *spelling, token_traits value) {
    token_traits *traits = traits_of(vocab, spelling);
    if (traits)
        *traits = value;
}

static infer_status assign_role(vocabulary *vocab, const struct role *role, const gguf_file *file,
                                infer_error *error) {
    infer_token token = -1;
    for (size_t i = 0; i < COUNT(role->keys) && role->keys[i]; i++)
        TRY(infer_vocabulary_get_token(&token, vocab, file, role->keys[i], error));
    for (size_t i = 0; token < 0 && i < COUNT(role->spellings) && role->spellings[i]; i++) {
        token = infer_string_index_find(&vocab->index, str_from(role->spellings[i]));
        if (token >= 0)
            vocab->traits[token].type = TOKEN_CONTROL;
    }
    if (token >= 0 && role->ends_generation)
        vocab->traits[token].ends_generation = true;
    return INFER_OK;
}

static void mark_by_spelling(vocabulary *vocab) {
    const token_traits end = {.type = TOKEN_CONTROL, .ends_generation = true};
    const token_traits markup = {.type = TOKEN_USER_DEFINED, .is_markup = true};
    /* Older converters typed every added token as user-defined, turn markers included. */
    for (infer_token token = 0; token < vocab->info.n_tokens; token++)
        if (vocab->traits[token].type == TOKEN_USER_DEFINED &&
            infer_is_control_spelling(vocab->spellings[token]))
            vocab->traits[token].is_markup = true;
    for (size_t i = 0; i < COUNT(end_spellings); i++)
        set_traits(vocab, end_spellings[i], end);
    for (size_t i = 0; i < COUNT(markup_spellings); i++)
        set_traits(vocab, markup_spellings[i], markup);

    /* In gpt-oss and Solar Open, <|end|> closes one message of a reply. In Gemma 4, </s> is an HTML tag. */
    if ((traits_of(vocab, "<|call|>") || traits_of(vocab, "<|calls|>")) &&
        (traits_of(vocab, "<|return|>") || traits_of(vocab, "<|flush|>")))
        set_traits(vocab, "<|end|>", markup);
    if (traits_of(vocab, "<|tool_response>"))
        set_traits(vocab, "</s>", (token_traits){.type = TOKEN_NORMAL});
}

/* `part` is in lower case. */
static bool mentions(str name, const char *part) {
    for (; name.length > 0; name = str_after(name, 1))
        if (str_take_any_case(&name, part))
            return true;
    return false;
}

static infer_status mark_stripping(vocabulary *vocab, const gguf_file *file, infer_error *error) {
    str name = str_from(""), pre = name;
    TRY(infer_gguf_get_string(&name, file, "general.name", error));
    TRY(infer_gguf_get_string(&pre, file, "tokenizer.ggml.pre", error));
    if (mentions(name, "phi-3") || mentions(name, "phi3")) {
        for (infer_token token = 0; token < vocab->info.n_tokens; token++) {
            str spelling = vocab->spellings[token];
            vocab->traits[token].strips_after =
                !str_is(spelling, "<unk>") && !str_is(spelling, "<s>") && !str_is(spelling, "<|endoftext|>");
        }
    }
    token_traits *mask = mentions(pre, "jina-v2-")       ? traits_of(vocab, "<mask>")
                         : mentions(name, "modern-bert") ? traits_of(vocab, "[MASK]")
                                                         : NULL;
    if (mask)
        mask->strips_before = true;
    return INFER_OK;
}

infer_status infer_vocabulary_assign_roles(vocabulary *vocab, const gguf_file *file, infer_error *error) {
    if (vocab->info.eos >= 0)
        vocab->traits[vocab->info.eos].ends_generation = true;
    for (size_t i = 0; i < COUNT(roles); i++)
        TRY(assign_role(vocab, &roles[i], file, error));
    mark_by_spelling(vocab);
    return mark_stripping(vocab, file, error);
}
