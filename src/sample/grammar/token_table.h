/* A vocabulary as grammars see it. It is immutable, so threads may share it. */
#ifndef INFER_SAMPLE_TOKEN_TABLE_H
#define INFER_SAMPLE_TOKEN_TABLE_H

#include "base/str.h"

typedef enum token_role {
    ROLE_TEXT,
    ROLE_ADDED,   /* text that is never merged from pieces, such as <think> */
    ROLE_CONTROL, /* adds nothing to the reply's text */
    ROLE_END      /* ends generation */
} token_role;

typedef struct token_entry {
    str text;
    token_role role;
} token_entry;

/* The trie of the tokens that are text, in preorder. Tokens with the same text are siblings. */
typedef struct trie_node {
    infer_token token; /* that ends here, or -1 */
    uint32_t end;      /* of its descendants */
    uint16_t depth;    /* the bytes before its own */
    uint8_t byte;
} trie_node;

enum {
    MAX_TOKEN_BYTES = 1024 /* a longer token never matches as text */
};

typedef struct token_table {
    const infer_allocator *allocator;
    token_entry *entries; /* [n_tokens] */
    infer_token *sorted;  /* [n_tokens], by text */
    infer_token *ends;    /* [n_ends], those of ROLE_END */
    trie_node *trie;
    int32_t n_tokens, n_ends;
    uint32_t n_trie_nodes;
} token_table;

/* The texts that `describe` gives must outlive the table. NULL if memory ran out. */
token_table *infer_token_table_create(int32_t n_tokens, token_entry (*describe)(const void *, infer_token),
                                      const void *vocabulary, const infer_allocator *allocator);
void infer_token_table_free(token_table *table);

/* The token with this text, or -1. Of several, a control or added one, or else the last. */
infer_token infer_token_table_find(const token_table *table, str text);

static inline bool is_text_token(token_entry entry) {
    return entry.role <= ROLE_ADDED && entry.text.length > 0 && entry.text.length <= MAX_TOKEN_BYTES;
}

/* Orders by bytes, as strcmp does. */
static inline int compare_texts(str a, str b) {
    const size_t n = a.length < b.length ? a.length : b.length;
    const int order = n > 0 ? memcmp(a.data, b.data, n) : 0;
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

#endif
