#include "text/calls/patterns.h"

static size_t count_until(str text, const char *stops) {
    size_t n = 0;
    while (n < text.length && !(text.data[n] && strchr(stops, text.data[n])))
        n++;
    return n;
}

/* ---- Reading a pattern ---- */

static pattern_piece first_piece(str pattern) {
    const str rest = str_after(pattern, 1), one = {pattern.data, 1};
    const size_t n_plain = count_until(rest, "<>[]$#(~ \n");
    switch (pattern.data[0]) {
    case '$': return (pattern_piece){PIECE_NAME, one};
    case '#': return (pattern_piece){PIECE_ID, one};
    case '~': return (pattern_piece){PIECE_GAP, one};
    case ' ':
    case '\n': return (pattern_piece){PIECE_SPACE, one};
    case '(': return (pattern_piece){PIECE_OPTIONS, {rest.data, count_until(rest, ")")}};
    case '<':
    case '[':
        if (n_plain < rest.length && rest.data[n_plain] == (pattern.data[0] == '<' ? '>' : ']'))
            return (pattern_piece){PIECE_MARKER, {pattern.data, n_plain + 2}};
        break;
    default: break;
    }
    return (pattern_piece){PIECE_TEXT, {pattern.data, n_plain + 1}};
}

bool infer_pattern_take_piece(pattern_piece *out, str *pattern) {
    if (pattern->length == 0)
        return false;
    *out = first_piece(*pattern);
    *pattern = str_after(*pattern, out->text.length + (out->kind == PIECE_OPTIONS ? 2 : 0));
    return true;
}

bool infer_pattern_take_option(str *out, str *options) {
    if (!options->data)
        return false;
    *out = (str){options->data, count_until(*options, ";")};
    *options = out->length < options->length ? str_after(*options, out->length + 1) : (str){0};
    return true;
}

/* ---- Matching ---- */

static str unread(const match *m) {
    const size_t end = m->text.length < MAX_MATCH_BYTES ? m->text.length : MAX_MATCH_BYTES;
    return (str){m->text.data + m->length, end - m->length};
}

static void run_out(match *m) {
    m->verdict = m->text.length < MAX_MATCH_BYTES ? UNDECIDED : MISMATCHED;
}

/* Only the byte after a run shows that it is over. */
static str take_run(match *m, size_t n_bytes) {
    const str rest = unread(m);
    if (n_bytes == rest.length)
        run_out(m);
    m->length += n_bytes;
    return (str){rest.data, n_bytes};
}

static str take_name(match *m) {
    const str rest = unread(m);
    size_t n = 0;
    while (n < rest.length && is_name_byte(rest.data[n]))
        n++;
    return take_run(m, n);
}

bool infer_match_until(match *m, str *taken, const char *stops) {
    if (m->verdict == MATCHED)
        *taken = take_run(m, count_until(unread(m), stops));
    return m->verdict == MATCHED;
}

bool infer_match_text(match *m, str text) {
    if (m->verdict != MATCHED)
        return false;
    if (str_starts_with(unread(m), text))
        m->length += text.length;
    else if (str_starts_with(text, unread(m)))
        run_out(m);
    else
        m->verdict = MISMATCHED;
    return m->verdict == MATCHED;
}

static void match_pieces(match *m, str pattern);

static void match_options(match *m, str options) {
    const match before = *m;
    m->verdict = MISMATCHED;
    for (str option; m->verdict == MISMATCHED && infer_pattern_take_option(&option, &options);) {
        *m = before;
        match_pieces(m, option);
    }
}

static void match_pieces(match *m, str pattern) {
    for (pattern_piece piece; m->verdict == MATCHED && infer_pattern_take_piece(&piece, &pattern);) {
        switch (piece.kind) {
        case PIECE_TEXT:
        case PIECE_MARKER: infer_match_text(m, piece.text); break;
        case PIECE_NAME: m->name = take_name(m); break;
        case PIECE_ID: m->id = take_name(m); break;
        case PIECE_OPTIONS: match_options(m, piece.text); break;
        case PIECE_SPACE:
        case PIECE_GAP: take_run(m, count_leading_blanks(unread(m))); break;
        }
    }
}

bool infer_match(match *m, const char *pattern) {
    match_pieces(m, str_from(pattern));
    return m->verdict == MATCHED;
}

static bool may_begin_with(str text, const char *marker) {
    return marker && text.data[0] == marker[0] &&
           (str_starts_with(text, str_from(marker)) || str_starts_with(str_from(marker), text));
}

size_t infer_find_marker(str text, const char *marker, const char *other) {
    size_t at = 0;
    while (at < text.length && !may_begin_with(str_after(text, at), marker) &&
           !may_begin_with(str_after(text, at), other))
        at++;
    return at;
}
