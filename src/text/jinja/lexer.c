#include "text/jinja/lexer.h"

#include <stdio.h>
#include <utf8proc.h>

lexer infer_jinja_lexer(jinja *j, str source) {
    /* Every kind of line end becomes \n, and the last one is dropped. */
    string text = {0};
    for (size_t at = 0; at < source.length;) {
        const char *found = memchr(source.data + at, '\r', source.length - at);
        size_t end = found ? (size_t)(found - source.data) : source.length;
        infer_jinja_append_bytes(j, &text, (str){source.data + at, end - at}, FROM_TEMPLATE);
        at = end + 1;
        if (found && (at == source.length || source.data[at] != '\n'))
            infer_jinja_append_text(j, &text, "\n", FROM_TEMPLATE);
    }
    if (str_ends_with(bytes_of(text), str_from("\n")))
        text.length--;
    return (lexer){j, text, .line = 1};
}

static bool is_at(const lexer *lex, size_t at, const char *text) {
    return at <= lex->source.length &&
           str_starts_with(bytes_of(substring(lex->source, at, lex->source.length)), str_from(text));
}

static size_t after_spaces(const lexer *lex, size_t at) {
    string rest = substring(lex->source, at, lex->source.length);
    return lex->source.length - infer_jinja_strip(lex->j, rest, LEFT_SIDE, NULL).length;
}

static void move_to(lexer *lex, size_t end) {
    for (; lex->at < end; lex->at++)
        lex->line += byte_at(lex->source, lex->at) == '\n';
    lex->j->line = lex->line;
}

/* Makes a lexeme of all up to `end`. */
static lexeme take(lexer *lex, lexeme_kind kind, size_t end) {
    string text = substring(lex->source, lex->at, end);
    lexeme made = {kind, lex->line, bytes_of(text), string_value(text)};
    move_to(lex, end);
    return made;
}

/* ---- Between tags ---- */

/* If `delimiter` closes a tag at `at`, where the text resumes; else 0. A minus before it strips the
 * whitespace that follows. Without a plus, a statement or comment takes one newline. */
static size_t after_close(const lexer *lex, size_t at, const char *delimiter) {
    bool is_print = delimiter[0] == '}';
    if (byte_at(lex->source, at) == '-' && is_at(lex, at + 1, delimiter))
        return after_spaces(lex, at + 3);
    if (byte_at(lex->source, at) == '+' && is_at(lex, at + 1, delimiter) && !is_print)
        return at + 3;
    if (is_at(lex, at, delimiter))
        return at + 2 + (!is_print && byte_at(lex->source, at + 2) == '\n');
    return 0;
}

static size_t after_open(const lexer *lex, size_t tag) {
    return tag + 2 + is_one_of(byte_at(lex->source, tag + 2), "-+");
}

/* If the tag at `tag` is {% word %}, where the text resumes; else 0. */
static size_t after_bare_tag(const lexer *lex, size_t tag, const char *word) {
    if (!is_at(lex, tag, "{%"))
        return 0;
    size_t at = after_spaces(lex, after_open(lex, tag));
    return is_at(lex, at, word) ? after_close(lex, after_spaces(lex, at + strlen(word)), "%}") : 0;
}

/* The text up to a tag. A minus in the tag strips the whitespace before it. Without a plus, a statement or
 * comment takes its indentation. */
static lexeme take_text(lexer *lex, size_t tag) {
    bool starts_line = lex->at == 0 || byte_at(lex->source, lex->at - 1) == '\n';
    lexeme text = take(lex, LEXEME_TEXT, tag);
    string *s = &text.value.string;
    char sign = byte_at(lex->source, tag + 2);
    if (tag == lex->source.length || sign == '+' || (sign != '-' && is_at(lex, tag, "{{")))
        return text;
    string stripped = infer_jinja_strip(lex->j, *s, RIGHT_SIDE, NULL);
    string spaces = substring(*s, stripped.length, s->length);
    size_t newline = infer_jinja_find_last(lex->j, spaces, str_from("\n"), spaces.length);
    if (sign != '-' && newline != NOT_FOUND)
        s->length = stripped.length + (uint32_t)newline + 1;
    else if (sign == '-' || (starts_line && stripped.length == 0))
        *s = stripped;
    return text;
}

static size_t next_tag(const lexer *lex, size_t at) {
    while (at < lex->source.length &&
           !(byte_at(lex->source, at) == '{' && is_one_of(byte_at(lex->source, at + 1), "{%#")))
        at++;
    return at;
}

static void skip_comment(lexer *lex) {
    for (size_t at = after_open(lex, lex->at); at < lex->source.length; at++) {
        size_t end = after_close(lex, at, "#}");
        if (end) {
            move_to(lex, end);
            return;
        }
    }
    infer_jinja_fail(lex->j, "a comment is never closed");
}

static lexeme take_raw(lexer *lex, size_t start) {
    /* Unlike other statements, {% raw %} leaves the newline after it. */
    if (is_at(lex, start - 3, "%}\n") && byte_at(lex->source, start - 4) != '-')
        start--;
    for (size_t tag = start; tag < lex->source.length; tag++) {
        size_t end = after_bare_tag(lex, tag, "endraw");
        if (end) {
            move_to(lex, start);
            lexeme text = take_text(lex, tag);
            move_to(lex, end);
            return text;
        }
    }
    infer_jinja_fail(lex->j, "'raw' is never closed");
}

static lexeme lex_outside(lexer *lex) {
    while (is_at(lex, lex->at, "{#"))
        skip_comment(lex);
    if (lex->at == lex->source.length)
        return take(lex, LEXEME_END, lex->at);
    size_t tag = next_tag(lex, lex->at);
    if (tag > lex->at)
        return take_text(lex, tag);
    size_t raw_start = after_bare_tag(lex, tag, "raw");
    if (raw_start)
        return take_raw(lex, raw_start);
    bool is_print = is_at(lex, tag, "{{");
    lex->awaited = is_print ? LEXEME_PRINT_CLOSE : LEXEME_TAG_CLOSE;
    return take(lex, is_print ? LEXEME_PRINT_OPEN : LEXEME_TAG_OPEN, after_open(lex, tag));
}

/* ---- Inside a tag ---- */

static size_t after_name(const lexer *lex, size_t at) {
    while (at < lex->source.length) {
        size_t next = at;
        int32_t c = infer_jinja_next_code_point(lex->source, &next);
        utf8proc_category_t category = utf8proc_category(c);
        if (c != '_' && (category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_NL))
            break;
        at = next;
    }
    return at;
}

static size_t after_any(const lexer *lex, size_t at, const char *set) {
    while (is_one_of(byte_at(lex->source, at), set))
        at++;
    return at;
}

static lexeme take_number(lexer *lex) {
    static const char digits[] = "0123456789_";
    size_t end = after_any(lex, lex->at, digits), whole_end = end;
    if (end == lex->at + 1 && byte_at(lex->source, lex->at) == '0' &&
        is_one_of(byte_at(lex->source, end), "xXoObB")) {
        end = whole_end = after_any(lex, end + 1, "0123456789abcdefABCDEF_");
    } else if (byte_at(lex->source, lex->at - 1) != '.') { /* pair.0.1 holds no float */
        if (byte_at(lex->source, end) == '.' && is_digit(byte_at(lex->source, end + 1)))
            end = after_any(lex, end + 1, digits);
        size_t exponent = end + 1 + is_one_of(byte_at(lex->source, end + 1), "+-");
        if (is_one_of(byte_at(lex->source, end), "eE") && is_digit(byte_at(lex->source, exponent)))
            end = after_any(lex, exponent, digits);
    }
    lexeme number = take(lex, LEXEME_LITERAL, end);
    number.value = end == whole_end ? infer_jinja_parse_integer(lex->j, number.value.string, 0)
                                    : infer_jinja_parse_float(lex->j, number.value.string);
    if (number.value.kind == VALUE_ABSENT)
        infer_jinja_fail(lex->j, "'%.*s' is not a number", STR_ARGS(number.spelling));
    return number;
}

/* jinja2 escapes what is not ASCII before it decodes a string, so a backslash leaves that escape in view. */
static size_t append_undecoded(lexer *lex, string *out, size_t at) {
    int32_t c = infer_jinja_next_code_point(lex->source, &at);
    char escape[12];
    snprintf(escape, sizeof escape, c < 0x100 ? "\\x%02x" : c < 0x10000 ? "\\u%04x" : "\\U%08x", c);
    infer_jinja_append_text(lex->j, out, escape, FROM_TEMPLATE);
    return at;
}

/* Decodes the escape after a backslash, and returns its end. */
static size_t append_escape(lexer *lex, string *out, size_t at) {
    static const char letters[] = "abfnrtv\\'\"", meanings[] = "\a\b\f\n\r\t\v\\'\"";
    char c = byte_at(lex->source, at);
    if (c == '\n')
        return at + 1;
    if ((uint8_t)c >= 0x80)
        return append_undecoded(lex, out, at);
    if (is_one_of(c, letters)) {
        infer_jinja_append_code_point(lex->j, out, meanings[strchr(letters, c) - letters], FROM_TEMPLATE);
        return at + 1;
    }
    if (!is_one_of(c, "01234567xuUN")) {
        infer_jinja_append_text(lex->j, out, "\\", FROM_TEMPLATE);
        return at;
    }
    bool is_octal = is_digit(c);
    size_t start = at + !is_octal, end = start, n_wanted = is_octal ? 3 : c == 'x' ? 2 : c == 'u' ? 4 : 8;
    while (end - start < n_wanted &&
           is_one_of(byte_at(lex->source, end), is_octal ? "01234567" : "0123456789abcdefABCDEF"))
        end++;
    value code = infer_jinja_parse_integer(lex->j, substring(lex->source, start, end), is_octal ? 8 : 16);
    if (c == 'N' || (!is_octal && end - start < n_wanted) || code.integer > 0x10FFFF ||
        !utf8proc_codepoint_valid((int32_t)code.integer))
        infer_jinja_fail(lex->j, "an escape \\%c is faulty or not supported", c);
    infer_jinja_append_code_point(lex->j, out, (int32_t)code.integer, FROM_TEMPLATE);
    return end;
}

static lexeme take_string(lexer *lex) {
    char quote = byte_at(lex->source, lex->at);
    string text = {0};
    size_t start = lex->at + 1, at = start;
    while (byte_at(lex->source, at) != quote) {
        if (at >= lex->source.length)
            infer_jinja_fail(lex->j, "a string is never closed");
        if (byte_at(lex->source, at++) == '\\') {
            infer_jinja_append(lex->j, &text, substring(lex->source, start, at - 1));
            start = at = append_escape(lex, &text, at);
        }
    }
    infer_jinja_append(lex->j, &text, substring(lex->source, start, at));
    lexeme literal = take(lex, LEXEME_LITERAL, at + 1);
    literal.value = string_value(text);
    return literal;
}

static lexeme take_symbol(lexer *lex) {
    char c = byte_at(lex->source, lex->at), next = byte_at(lex->source, lex->at + 1);
    if (is_one_of(c, "([{"))
        lex->n_brackets++;
    else if (is_one_of(c, ")]}") && lex->n_brackets > 0)
        lex->n_brackets--;
    if ((is_one_of(c, "=!<>") && next == '=') || (is_one_of(c, "*/") && next == c))
        return take(lex, LEXEME_SYMBOL, lex->at + 2);
    /* The parser refuses what is no symbol of the language. */
    return take(lex, LEXEME_SYMBOL, infer_jinja_character_end(lex->source, lex->at));
}

static lexeme lex_inside(lexer *lex) {
    move_to(lex, after_spaces(lex, lex->at));
    if (lex->at == lex->source.length)
        return take(lex, LEXEME_END, lex->at);
    size_t end = after_close(lex, lex->at, lex->awaited == LEXEME_PRINT_CLOSE ? "}}" : "%}");
    if (end && lex->n_brackets == 0) {
        lexeme close = take(lex, lex->awaited, end);
        close.spelling = bytes_of(infer_jinja_strip(lex->j, close.value.string, RIGHT_SIDE, NULL));
        lex->awaited = LEXEME_END;
        return close;
    }
    char c = byte_at(lex->source, lex->at);
    if (is_digit(c))
        return take_number(lex);
    if (c == '"' || c == '\'')
        return take_string(lex);
    end = after_name(lex, lex->at);
    return end > lex->at ? take(lex, LEXEME_NAME, end) : take_symbol(lex);
}

lexeme infer_jinja_lex(lexer *lex) {
    lex->j->line = lex->line;
    return lex->awaited == LEXEME_END ? lex_outside(lex) : lex_inside(lex);
}
