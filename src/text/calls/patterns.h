/* The notation in which formats spell what surrounds a call. The parser matches a pattern and the grammar
 * writes it, so the two cannot drift apart.
 *
 *     <x> [x]      a marker, which is one token if the vocabulary has it
 *     $ #          a tool's name, a call's id
 *     (a;b;)       the first of these that fits; they do not nest
 *     whitespace   written as it stands, and matched by any or none
 *     ~            likewise, but the model chooses what to write
 *
 * Anything else stands for itself. */
#ifndef INFER_TEXT_CALLS_PATTERNS_H
#define INFER_TEXT_CALLS_PATTERNS_H

#include "base/str.h"

typedef enum piece_kind {
    PIECE_TEXT,
    PIECE_MARKER,
    PIECE_NAME,
    PIECE_ID,
    PIECE_OPTIONS,
    PIECE_SPACE,
    PIECE_GAP
} piece_kind;

typedef struct pattern_piece {
    piece_kind kind;
    str text; /* of options, without the parentheses */
} pattern_piece;

/* Both take from the front of their subject, and return false once it is used up. */
bool infer_pattern_take_piece(pattern_piece *out, str *pattern);
bool infer_pattern_take_option(str *out, str *options);

static inline bool is_name_byte(char c) {
    return (unsigned char)c > ' ' && !strchr("\"<>[]{}\\`", c);
}

/* ---- Matching text of which more may come ---- */

enum {
    MAX_MATCH_BYTES = 1024 /* bounds what a parser holds back, and its work for each byte */
};

/* More text never overturns a verdict, so where a reply is cut into pieces makes no difference. */
typedef enum verdict {
    MATCHED,
    UNDECIDED,
    MISMATCHED
} verdict;

/* Start from {text}. Each call goes on from `length`, and does nothing unless all before it matched. */
typedef struct match {
    str text;
    size_t length;
    verdict verdict;
    str name, id;
} match;

bool infer_match(match *m, const char *pattern);

/* Takes the bytes before the first of `stops`. */
bool infer_match_until(match *m, str *taken, const char *stops);

/* Takes exactly these bytes. */
bool infer_match_text(match *m, str text);

/* Where either marker first begins, or might once more text comes; else the length. They may be NULL. */
size_t infer_find_marker(str text, const char *marker, const char *other);

#endif
