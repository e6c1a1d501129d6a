#include "vocabulary.h"

#include "base/memory.h"

/* Among the words: twins of a byte, ones that cross the parts of JSON, pieces of characters, and an empty
 * one. */
static const char *const words[] = {
    "</s>",         "<|call|>",     "<|pad|>", "<think>", "</think>", "<|\"|>", "ab",      "a",
    "\"",           "aa",           "abc",     "ba",      "{\"",      "\":",    "\": ",    "\":\"",
    "\",",          "\", \"",       "\"}",     "\"]",     "},",       "}]",     "[]",      "{}",
    "\n  ",         "  ",           "true",    "false",   "null",     "00",     "12",      "999",
    "-1",           ".5",           "e+",      "\\n",     "\\\"",     "\\u00",  "\\ud83d", "\xC3\xA9",
    "\xE6\x97\xA5", "\xF0\x9F\x98", "\xA9\"",  " the",    "://",      ".com",   ""};

_Static_assert(256 + COUNT(words) == N_TOKENS, "N_TOKENS counts the words");

static token_entry describe(const void *unused, infer_token token) {
    static char bytes[256];
    (void)unused;
    if (token < 256) {
        bytes[token] = (char)token;
        return (token_entry){{&bytes[token], 1}, ROLE_TEXT};
    }
    return (token_entry){str_from(words[token - 256]), token <= TOKEN_CALL    ? ROLE_END
                                                       : token == TOKEN_PAD   ? ROLE_CONTROL
                                                       : token <= TOKEN_QUOTE ? ROLE_ADDED
                                                                              : ROLE_TEXT};
}

token_table *create_test_vocabulary(const infer_allocator *allocator) {
    return infer_token_table_create(N_TOKENS, describe, NULL, allocator);
}
