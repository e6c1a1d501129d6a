/* Cuts a template into tokens, and applies whitespace control as trim_blocks and lstrip_blocks ask. */
#ifndef INFER_TEXT_JINJA_LEXER_H
#define INFER_TEXT_JINJA_LEXER_H

#include "text/jinja/value.h"

typedef enum lexeme_kind {
    LEXEME_END,
    LEXEME_TEXT,
    LEXEME_PRINT_OPEN, /* {{ */
    LEXEME_PRINT_CLOSE,
    LEXEME_TAG_OPEN, /* {% */
    LEXEME_TAG_CLOSE,
    LEXEME_NAME,
    LEXEME_SYMBOL,
    LEXEME_LITERAL
} lexeme_kind;

typedef struct lexeme {
    lexeme_kind kind;
    uint32_t line;
    str spelling;
    value value; /* of a literal; for text and names, a string */
} lexeme;

typedef struct lexer {
    jinja *j;
    string source;
    size_t at;
    uint32_t line;
    lexeme_kind awaited; /* the close of the tag that is open; LEXEME_END between tags */
    size_t n_brackets;   /* while any is open, }} is two braces */
} lexer;

lexer infer_jinja_lexer(jinja *j, str source);
lexeme infer_jinja_lex(lexer *lex);

#endif
