#include "text/jinja/string.h"

#include <utf8proc.h>

#include "base/utf8.h"

/* ---- Building ---- */

static void check_length(jinja *j, uint64_t length) {
    if (length > j->limits.string_bytes)
        infer_jinja_fail_limit(j, j->limits.string_bytes, "bytes in one string");
}

/* An empty string at `start` in a new store. */
static string new_store(jinja *j, size_t start, size_t capacity) {
    string_store *store = infer_jinja_alloc(j, 1, sizeof *store + 2 * capacity);
    store->begin = store->end = (uint32_t)start;
    store->capacity = (uint32_t)capacity;
    return (string){store, store->begin, 0};
}

static void copy_into(jinja *j, string_store *store, size_t at, string piece) {
    if (!piece.store)
        return;
    spend_bytes(j, piece.length);
    memcpy(store->bytes + at, bytes_of(piece).data, piece.length);
    memcpy(store->bytes + store->capacity + at, origins_of(piece), piece.length);
    store->has_non_ascii |= piece.store->has_non_ascii;
}

static bool has_room_after(string s, size_t n_bytes) {
    return s.store && s.start + s.length == s.store->end && n_bytes <= s.store->capacity - s.store->end;
}

static bool has_room_before(string s, size_t n_bytes) {
    return s.store && s.start == s.store->begin && n_bytes <= s.start;
}

/* Lengthens `s`, and returns where in its store the new bytes are to be written. */
static size_t extend(jinja *j, string *s, size_t n_bytes) {
    check_length(j, (uint64_t)s->length + n_bytes);
    if (!has_room_after(*s, n_bytes)) {
        string old = *s;
        *s = new_store(j, 0, 2 * (size_t)old.length + n_bytes + 16);
        copy_into(j, s->store, 0, old);
        s->store->end = s->length = old.length;
    }
    s->length += (uint32_t)n_bytes;
    s->store->end += (uint32_t)n_bytes;
    return s->store->end - n_bytes;
}

void infer_jinja_append(jinja *j, string *s, string more) {
    if (s->length == 0) {
        *s = more;
    } else if (more.length > 0) {
        size_t at = extend(j, s, more.length);
        copy_into(j, s->store, at, more);
    }
}

void infer_jinja_append_bytes(jinja *j, string *s, str bytes, origin from) {
    if (bytes.length == 0)
        return;
    spend_bytes(j, bytes.length);
    size_t at = extend(j, s, bytes.length);
    string_store *store = s->store;
    memcpy(store->bytes + at, bytes.data, bytes.length);
    memset(store->bytes + store->capacity + at, (int)from, bytes.length);
    uint8_t all_bits = 0;
    for (size_t i = 0; i < bytes.length; i++)
        all_bits |= (uint8_t)bytes.data[i];
    store->has_non_ascii |= all_bits >= 0x80;
}

string infer_jinja_string(jinja *j, str bytes, origin from) {
    string s = {0};
    infer_jinja_append_bytes(j, &s, bytes, from);
    return s;
}

void infer_jinja_append_text(jinja *j, string *s, const char *text, origin from) {
    infer_jinja_append_bytes(j, s, str_from(text), from);
}

void infer_jinja_append_code_point(jinja *j, string *s, int32_t code_point, origin from) {
    char bytes[4];
    infer_jinja_append_bytes(j, s, (str){bytes, infer_utf8_encode(bytes, code_point)}, from);
}

void infer_jinja_append_copies(jinja *j, string *s, string piece, int64_t count) {
    if (piece.length == 0 || count <= 0)
        return;
    check_length(j, (uint64_t)count);
    check_length(j, (uint64_t)count * piece.length);
    size_t at = extend(j, s, (size_t)count * piece.length);
    for (int64_t i = 0; i < count; i++, at += piece.length)
        copy_into(j, s->store, at, piece);
}

string infer_jinja_concatenate(jinja *j, string left, string right) {
    if (left.length == 0 || left.length >= right.length) {
        infer_jinja_append(j, &left, right);
        return left;
    }
    /* The longer side stays in place if it can, so that `text = more + text` is linear too. */
    size_t length = (size_t)left.length + right.length;
    check_length(j, length);
    if (!has_room_before(right, left.length)) {
        string moved = new_store(j, length / 2 + left.length, 2 * length);
        infer_jinja_append_copies(j, &moved, right, 1);
        right = moved;
    }
    right.store->begin -= left.length;
    copy_into(j, right.store, right.store->begin, left);
    return (string){right.store, right.store->begin, (uint32_t)length};
}

origin infer_jinja_origin(jinja *j, string s) {
    spend_bytes(j, s.length);
    return memchr(origins_of(s), FROM_REQUEST, s.length) ? FROM_REQUEST : FROM_TEMPLATE;
}

/* ---- Characters ---- */

static size_t count_starts(const char *bytes, uint32_t length) {
    uint32_t count = 0;
    for (size_t i = 0; i < length; i++)
        count += !utf8_is_continuation(bytes[i]);
    return count;
}

size_t infer_jinja_count_characters(jinja *j, string s) {
    if (s.length == 0 || !s.store->has_non_ascii)
        return s.length;
    spend_bytes(j, s.length);
    return 1 + count_starts(bytes_of(s).data + 1, s.length - 1);
}

size_t infer_jinja_character_offset(jinja *j, string s, size_t index) {
    if (index >= s.length)
        return s.length;
    if (!s.store->has_non_ascii)
        return index;
    /* `index` starts remain after `at`. They take at least as many bytes, which are counted in bulk. */
    size_t at = 0;
    while (index > 0 && at + index < s.length) {
        size_t n_bytes = index;
        spend_bytes(j, n_bytes);
        index -= count_starts(bytes_of(s).data + at + 1, (uint32_t)n_bytes);
        at += n_bytes;
    }
    return index == 0 ? at : s.length;
}

size_t infer_jinja_character_end(string s, size_t at) {
    do
        at++;
    while (at < s.length && utf8_is_continuation(bytes_of(s).data[at]));
    return at;
}

int32_t infer_jinja_next_code_point(string s, size_t *at) {
    int32_t code_point;
    *at += infer_utf8_decode(&code_point, bytes_of(s).data + *at, s.length - *at);
    return code_point;
}

int32_t infer_jinja_previous_code_point(string s, size_t *at) {
    size_t start = *at - 1;
    while (start > 0 && *at - start < 4 && utf8_is_continuation(bytes_of(s).data[start]))
        start--;
    size_t end = start;
    int32_t code_point = infer_jinja_next_code_point(s, &end);
    bool is_whole = end == *at;
    *at = is_whole ? start : *at - 1;
    return is_whole ? code_point : UTF8_INVALID;
}

/* ---- Searching ---- */

size_t infer_jinja_find(jinja *j, string s, str part, size_t from) {
    if (from > s.length || part.length > s.length - from)
        return NOT_FOUND;
    const char *bytes = bytes_of(s).data;
    const char *match = memmem(bytes + from, s.length - from, part.data, part.length);
    /* A search that keeps meeting near matches is several times slower than a copy. */
    spend_bytes(j, 4 * ((match ? (size_t)(match - bytes) : s.length) - from + part.length));
    return match ? (size_t)(match - bytes) : NOT_FOUND;
}

size_t infer_jinja_find_last(jinja *j, string s, str part, size_t until) {
    for (size_t end = until + 1; end-- > part.length;) {
        spend_bytes(j, part.length);
        if (str_ends_with((str){bytes_of(s).data, end}, part))
            return end - part.length;
    }
    return NOT_FOUND;
}

static bool is_stripped(jinja *j, int32_t code_point, const string *characters) {
    spend(j, 1);
    if (!characters || code_point < 0)
        return is_space(code_point);
    char bytes[4];
    return infer_jinja_find(j, *characters, (str){bytes, infer_utf8_encode(bytes, code_point)}, 0) !=
           NOT_FOUND;
}

string infer_jinja_strip(jinja *j, string s, int sides, const string *characters) {
    while ((sides & LEFT_SIDE) && s.length > 0) {
        size_t at = 0;
        if (!is_stripped(j, infer_jinja_next_code_point(s, &at), characters))
            break;
        s = substring(s, at, s.length);
    }
    while ((sides & RIGHT_SIDE) && s.length > 0) {
        size_t at = s.length;
        if (!is_stripped(j, infer_jinja_previous_code_point(s, &at), characters))
            break;
        s = substring(s, 0, at);
    }
    return s;
}

/* ---- Letter case ---- */

static bool is_cased(int32_t code_point) {
    return infer_jinja_is_in_class(code_point, CLASS_CASED);
}

enum {
    CAPITAL_I_WITH_DOT = 0x130,
    IOTA_SUBSCRIPT = 0x345,
    CAPITAL_SIGMA = 0x3A3,
    SMALL_IOTA = 0x3B9,
    FINAL_SIGMA = 0x3C2
};

/* A letter with no single counterpart, such as U+00DF or a ligature, changes by way of its case folding. */
static bool changes_by_folding(int32_t letter, letter_case wanted) {
    if (letter < 0x80 || wanted == CASE_LOWER)
        return letter == CAPITAL_I_WITH_DOT;
    return !utf8proc_isupper(letter) &&
           (wanted != CASE_TITLE || utf8proc_category(utf8proc_totitle(letter)) != UTF8PROC_CATEGORY_LT);
}

/* `wanted` is lower, upper, folded or title. */
static void append_in_case(jinja *j, string *out, int32_t letter, letter_case wanted, origin from) {
    int32_t parts[4] = {letter};
    utf8proc_ssize_t n_parts = 1;
    if (wanted == CASE_FOLDED || changes_by_folding(letter, wanted))
        n_parts = utf8proc_decompose_char(letter, parts, COUNT(parts), UTF8PROC_CASEFOLD, NULL);
    if (n_parts == 1 && wanted != CASE_FOLDED)
        parts[0] = letter;
    for (utf8proc_ssize_t i = 0; i < n_parts; i++) {
        int32_t c = parts[i];
        if (wanted == CASE_UPPER)
            c = utf8proc_toupper(c);
        else if (wanted == CASE_LOWER)
            c = utf8proc_tolower(c);
        else if (wanted == CASE_TITLE && (i == 0 || !utf8proc_islower(parts[0])))
            c = utf8proc_totitle(c);
        else if (wanted == CASE_TITLE && c == SMALL_IOTA)
            c = IOTA_SUBSCRIPT;
        infer_jinja_append_code_point(j, out, c, from);
    }
}

static letter_case case_of_letter(letter_case wanted, int32_t letter, int32_t previous, bool is_first) {
    switch (wanted) {
    case CASE_SWAPPED:
        if (infer_jinja_is_in_class(letter, CLASS_UPPER))
            return CASE_LOWER;
        return infer_jinja_is_in_class(letter, CLASS_LOWER) ? CASE_UPPER : CASE_SWAPPED;
    case CASE_CAPITALIZED: return is_first ? CASE_TITLE : CASE_LOWER;
    case CASE_TITLE: return is_cased(previous) ? CASE_LOWER : CASE_TITLE;
    case CASE_TITLE_WORDS:
        return is_space(previous) || (previous < 0x80 && is_one_of((char)previous, "-({[<")) ? CASE_UPPER
                                                                                             : CASE_LOWER;
    default: return wanted;
    }
}

/* Whether a word goes on into the text that lies to one side of a letter. */
static bool word_continues(jinja *j, string s, int side) {
    for (size_t at = side == LEFT_SIDE ? s.length : 0, end = s.length - at; at != end;) {
        spend(j, 1);
        int32_t c =
            side == LEFT_SIDE ? infer_jinja_previous_code_point(s, &at) : infer_jinja_next_code_point(s, &at);
        if (!infer_jinja_is_in_class(c, CLASS_CASE_IGNORABLE))
            return is_cased(c);
    }
    return false;
}

string infer_jinja_change_case(jinja *j, string s, letter_case wanted) {
    string out = {0};
    int32_t previous = ' ';
    size_t context = 0; /* the title filter lowers the rest of a word without regard to its first letter */
    for (size_t at = 0; at < s.length;) {
        size_t start = at;
        origin from = origins_of(s)[at];
        int32_t letter = infer_jinja_next_code_point(s, &at);
        letter_case target = case_of_letter(wanted, letter, previous, start == 0);
        if (letter < 0 || target == CASE_SWAPPED) /* it has no case to change */
            infer_jinja_append(j, &out, substring(s, start, at));
        else if (letter == CAPITAL_SIGMA && target == CASE_LOWER &&
                 word_continues(j, substring(s, context, start), LEFT_SIDE) &&
                 !word_continues(j, substring(s, at, s.length), RIGHT_SIDE))
            infer_jinja_append_code_point(j, &out, FINAL_SIGMA, from);
        else
            append_in_case(j, &out, letter, target, from);
        previous = letter;
        if (wanted == CASE_TITLE_WORDS && target == CASE_UPPER)
            context = at;
    }
    return out;
}
