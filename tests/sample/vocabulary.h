/* A small vocabulary for the tests of grammars: token b is byte b, then come words and special tokens. */
#ifndef INFER_TESTS_SAMPLE_VOCABULARY_H
#define INFER_TESTS_SAMPLE_VOCABULARY_H

#include "sample/grammar/token_table.h"

enum {
    TOKEN_EOS = 256,
    TOKEN_CALL,      /* <|call|>, which also ends generation */
    TOKEN_PAD,       /* <|pad|>, a control token */
    TOKEN_THINK,     /* <think>, an added token */
    TOKEN_END_THINK, /* </think>, likewise */
    TOKEN_QUOTE,     /* <|"|>, likewise */
    TOKEN_AB,
    N_TOKENS = TOKEN_AB + 41
};

token_table *create_test_vocabulary(const infer_allocator *allocator);

static inline uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return (uint32_t)(*state >> 33);
}

#endif
