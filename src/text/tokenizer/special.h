/* Finds the special tokens (control, unknown and user-defined) that a text spells. Where they overlap, the
 * longest wins, wherever it starts; this differs from a scan from left to right. */
#ifndef INFER_TOKENIZER_SPECIAL_H
#define INFER_TOKENIZER_SPECIAL_H

#include "text/tokenizer/vocabulary.h"

/* A trie of the special spellings, so the time to search does not grow with their number. */
typedef struct special_tokens {
    const vocabulary *vocab;
    uint32_t roots[256]; /* by first byte. Node 0 is not used: it means none. */
    struct special_node *nodes;
} special_tokens;

/* The caller frees `nodes` with infer_release, after a failure too. */
infer_status infer_special_build(special_tokens *special, const vocabulary *vocab,
                                 const infer_allocator *allocator, infer_error *error);

enum {
    MARK_PLAIN = -1,
    MARK_TAKEN = -2 /* by a special token that starts at another byte */
};

/* Gives each byte of `text` a mark, or the special token that starts there. `*marks` is NULL if all are
 * plain; the caller frees it with infer_release. */
infer_status infer_special_mark(infer_token **marks, const special_tokens *special, str text,
                                const encode_options *options, const infer_allocator *allocator,
                                infer_error *error);

#endif
