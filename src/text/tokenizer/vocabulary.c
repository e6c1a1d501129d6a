#include "text/tokenizer/vocabulary.h"

#include "base/error.h"

infer_status infer_vocabulary_get_strings(const gguf_entry **out, const gguf_file *file, const char *key,
                                          infer_error *error) {
    const gguf_entry *entry = *out = infer_gguf_find(file, key);
    if (!entry)
        return FAIL(error, INFER_ERROR_FORMAT, "%s is missing", key);
    if (!entry->is_array || entry->type != GGUF_STRING)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected an array of strings", key);
    if (entry->n_items > STRING_INDEX_MAX)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s: more than %d entries", key, STRING_INDEX_MAX);
    return INFER_OK;
}

infer_status infer_vocabulary_get_numbers(const gguf_entry **out, const vocabulary *vocab,
                                          const gguf_file *file, const char *key, infer_error *error) {
    const gguf_entry *entry = *out = infer_gguf_find(file, key);
    if (entry && (!entry->is_array || entry->type == GGUF_STRING || entry->type == GGUF_BOOL))
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected an array of numbers", key);
    if (entry && entry->n_items < (size_t)vocab->info.n_tokens)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: %zu entries for %d tokens", key, entry->n_items,
                    vocab->info.n_tokens);
    return INFER_OK;
}

/* Converters write -1 or 2^32 - 1 for "none", so an id outside the vocabulary counts as absent. */
infer_status infer_vocabulary_get_token(infer_token *token, const vocabulary *vocab, const gguf_file *file,
                                        const char *key, infer_error *error) {
    const gguf_entry *entry = infer_gguf_find(file, key);
    int64_t id = -1;
    if (entry && (entry->is_array || !infer_gguf_item_int(&id, entry, 0)))
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected an integer", key);
    if (id >= 0 && id < vocab->info.n_tokens)
        *token = (infer_token)id;
    else if (*token >= vocab->info.n_tokens)
        *token = -1;
    return INFER_OK;
}

infer_status infer_vocabulary_load(vocabulary *vocab, const gguf_file *file, arena *memory,
                                   infer_error *error) {
    const gguf_entry *tokens, *types;
    TRY(infer_vocabulary_get_strings(&tokens, file, "tokenizer.ggml.tokens", error));
    if (tokens->n_items == 0)
        return FAIL(error, INFER_ERROR_FORMAT, "tokenizer.ggml.tokens is empty");
    vocab->info = (vocabulary_info){.n_tokens = (int32_t)tokens->n_items, .bos = -1, .eos = -1, .sep = -1};
    vocab->spellings = tokens->strings;
    vocab->max_spelling_bytes = 1;
    TRY(infer_vocabulary_get_numbers(&types, vocab, file, "tokenizer.ggml.token_type", error));

    vocab->traits = infer_arena_alloc(memory, tokens->n_items, sizeof *vocab->traits);
    if (!vocab->traits || !infer_string_index_build(&vocab->index, tokens->strings, tokens->n_items, memory))
        return FAIL_MEMORY(error, "the vocabulary");
    for (size_t i = 0; i < tokens->n_items; i++) {
        int64_t type = TOKEN_NORMAL;
        if (types && (!infer_gguf_item_int(&type, types, i) || type < 0 || type > TOKEN_BYTE))
            return FAIL(error, INFER_ERROR_FORMAT, "tokenizer.ggml.token_type: token %zu has no valid type",
                        i);
        vocab->traits[i].type = type == TOKEN_UNDEFINED ? TOKEN_UNUSED : (token_type)type;
        if (vocab->spellings[i].length > vocab->max_spelling_bytes)
            vocab->max_spelling_bytes = vocab->spellings[i].length;
    }
    return INFER_OK;
}

static int hex_value(char digit) {
    return digit >= '0' && digit <= '9' ? digit - '0' : digit >= 'A' && digit <= 'F' ? digit - 'A' + 10 : -1;
}

int infer_spelled_byte(str spelling) {
    if (spelling.length != 6 || !str_starts_with(spelling, str_from("<0x")) || spelling.data[5] != '>')
        return -1;
    int high = hex_value(spelling.data[3]), low = hex_value(spelling.data[4]);
    return high < 0 || low < 0 ? -1 : 16 * high + low;
}
