/* The tokens of a file and their roles: what all tokenizer models have in common. */
#ifndef INFER_TOKENIZER_VOCABULARY_H
#define INFER_TOKENIZER_VOCABULARY_H

#include "text/tokenizer.h"
#include "text/tokenizer/string_index.h"

#define SPACE_MARK "\xE2\x96\x81" /* U+2581 */

/* The values of tokenizer.ggml.token_type. */
typedef enum token_type {
    TOKEN_UNDEFINED = 0,
    TOKEN_NORMAL = 1,
    TOKEN_UNKNOWN = 2,
    TOKEN_CONTROL = 3,
    TOKEN_USER_DEFINED = 4,
    TOKEN_UNUSED = 5,
    TOKEN_BYTE = 6
} token_type;

typedef struct token_traits {
    uint8_t type : 3; /* token_type */
    bool ends_generation : 1;
    bool is_markup : 1; /* user-defined so that replies show it, but messages must not be able to forge it */
    bool strips_before : 1, strips_after : 1; /* swallows the whitespace on that side */
} token_traits;

typedef struct vocabulary {
    vocabulary_info info;
    const str *spellings;      /* [n_tokens], as the file has them */
    token_traits *traits;      /* [n_tokens] */
    string_index index;        /* of the spellings */
    size_t max_spelling_bytes; /* at least 1 */
} vocabulary;

/* Reads the spellings and types. */
infer_status infer_vocabulary_load(vocabulary *vocab, const gguf_file *file, arena *memory,
                                   infer_error *error);

/* Gives tokens the roles that the file's ids name, and those that files leave to be known by spelling. */
infer_status infer_vocabulary_assign_roles(vocabulary *vocab, const gguf_file *file, infer_error *error);

/* Whether this spelling alone makes a token end generation. */
bool infer_is_end_spelling(str spelling);

/* Whether this spelling alone makes a token markup. */
bool infer_is_markup_spelling(str spelling);

/* Whether this is spelled as control tokens are, such as <|user|>. */
bool infer_is_control_spelling(str spelling);

/* A required array of strings that fits a string_index. */
infer_status infer_vocabulary_get_strings(const gguf_entry **out, const gguf_file *file, const char *key,
                                          infer_error *error);

/* An optional array with a number for each token; NULL if absent. */
infer_status infer_vocabulary_get_numbers(const gguf_entry **out, const vocabulary *vocab,
                                          const gguf_file *file, const char *key, infer_error *error);

/* An optional id. `*token` holds the default, which becomes -1 if it is outside the vocabulary. */
infer_status infer_vocabulary_get_token(infer_token *token, const vocabulary *vocab, const gguf_file *file,
                                        const char *key, infer_error *error);

/* The byte that a spelling such as <0x0A> stands for, or -1. */
int infer_spelled_byte(str spelling);

/* GPT-2's alphabet. A byte that prints in Latin-1 stands for itself, and the 68 others take U+0100 onwards:
 *   00..20 -> 100..120     7F..A0 -> 121..142     AD -> 143 */
static inline int32_t letter_of_byte(uint8_t byte) {
    if (byte <= 0x20)
        return byte + 0x100;
    if (byte >= 0x7F && byte <= 0xA0)
        return byte - 0x7F + 0x121;
    return byte == 0xAD ? 0x143 : byte;
}

static inline bool is_control(token_traits traits) {
    return traits.type == TOKEN_CONTROL || traits.type == TOKEN_UNKNOWN;
}

/* The token that plain text with this spelling becomes, or -1. Merging never yields a control token, or
 * markup. */
static inline infer_token find_plain_token(const vocabulary *vocab, str spelling) {
    infer_token token = infer_string_index_find(&vocab->index, spelling);
    return token >= 0 && !is_control(vocab->traits[token]) && !vocab->traits[token].is_markup ? token : -1;
}

#endif
