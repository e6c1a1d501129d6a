/* The methods of Python's str. On markup they return markup, and escape the text that they add. */
#include "text/jinja/builtins.h"

static string added_text(jinja *j, const invocation *call, value text) {
    return call->self.is_markup ? infer_jinja_escape_html(j, text).string : infer_jinja_as_string(j, text);
}

static value method_case(jinja *j, const invocation *call) {
    value changed = call->self;
    changed.string = infer_jinja_change_case(j, changed.string, (letter_case)call->variant);
    return changed;
}

value infer_jinja_strip_value(jinja *j, value text, int sides, value characters) {
    string set = is_given(characters) ? infer_jinja_as_string(j, characters) : (string){0};
    text.string = infer_jinja_strip(j, text.string, sides, is_given(characters) ? &set : NULL);
    return text;
}

static value method_strip(jinja *j, const invocation *call) {
    return infer_jinja_strip_value(j, call->self, call->variant, call->args[0]);
}

static value method_format(jinja *j, const invocation *call) {
    return infer_jinja_format_braces(j, call->self, call->rest);
}

static value method_format_map(jinja *j, const invocation *call) {
    return infer_jinja_format_braces(j, call->self, infer_jinja_as_dict(j, call->args[0]));
}

static value method_join(jinja *j, const invocation *call) {
    list items = infer_jinja_iterate(j, call->args[0]);
    string out = {0};
    spend(j, items.length);
    for (size_t i = 0; i < items.length; i++) {
        if (i > 0)
            infer_jinja_append(j, &out, call->self.string);
        infer_jinja_append(j, &out, added_text(j, call, list_at(&items, i)));
    }
    return text_like(call->self, out);
}

/* ---- Searching ---- */

/* Narrows the subject to the optional start and end after the first argument. Returns the characters
 * skipped, or -1 if the start lies past the end, where not even an empty string is found. */
static int64_t searched_part(jinja *j, const invocation *call, string *part) {
    *part = call->self.string;
    if (!is_given(call->args[1]) && !is_given(call->args[2]))
        return 0;
    value head = infer_jinja_slice(j, call->self, ABSENT, call->args[2], ABSENT);
    int64_t start = infer_jinja_integer_or(j, call->args[1], 0);
    if (start < 0)
        start += (int64_t)infer_jinja_length(j, call->self);
    start = start < 0 ? 0 : start;
    *part = infer_jinja_slice(j, head, integer_value(start), ABSENT, ABSENT).string;
    return start > (int64_t)infer_jinja_length(j, head) ? -1 : start;
}

static bool has_affix(jinja *j, string s, value affix, int side) {
    str bytes = bytes_of(infer_jinja_as_string(j, affix));
    spend_bytes(j, bytes.length);
    return side == LEFT_SIDE ? str_starts_with(bytes_of(s), bytes) : str_ends_with(bytes_of(s), bytes);
}

static value method_has_affix(jinja *j, const invocation *call) {
    string part;
    value affixes = call->args[0];
    if (searched_part(j, call, &part) < 0)
        return boolean_value(false);
    if (affixes.kind != VALUE_TUPLE)
        return boolean_value(has_affix(j, part, affixes, call->variant));
    for (size_t i = 0; i < affixes.list->length; i++)
        if (has_affix(j, part, list_at(affixes.list, i), call->variant))
            return boolean_value(true);
    return boolean_value(false);
}

static value method_remove_affix(jinja *j, const invocation *call) {
    string s = call->self.string;
    if (!has_affix(j, s, call->args[0], call->variant))
        return call->self;
    size_t length = call->args[0].string.length;
    return text_like(call->self, call->variant == LEFT_SIDE ? substring(s, length, s.length)
                                                            : substring(s, 0, s.length - length));
}

static size_t find_from_side(jinja *j, string s, str part, int side) {
    return side & LEFT_SIDE ? infer_jinja_find(j, s, part, 0) : infer_jinja_find_last(j, s, part, s.length);
}

enum {
    MUST_FIND = 4 /* beside a side */
};

static value method_find(jinja *j, const invocation *call) {
    string part;
    int64_t start = searched_part(j, call, &part);
    size_t at = find_from_side(j, part, bytes_of(infer_jinja_as_string(j, call->args[0])), call->variant);
    if (start >= 0 && at != NOT_FOUND)
        return integer_value(start + (int64_t)infer_jinja_count_characters(j, substring(part, 0, at)));
    if (call->variant & MUST_FIND)
        infer_jinja_fail(j, "the substring was not found");
    return integer_value(-1);
}

static value method_count(jinja *j, const invocation *call) {
    string part;
    str wanted = bytes_of(infer_jinja_as_string(j, call->args[0]));
    if (searched_part(j, call, &part) < 0)
        return integer_value(0);
    if (wanted.length == 0)
        return integer_value((int64_t)infer_jinja_count_characters(j, part) + 1);
    int64_t count = 0;
    for (size_t at = 0; (at = infer_jinja_find(j, part, wanted, at)) != NOT_FOUND; at += wanted.length)
        count++;
    return integer_value(count);
}

string infer_jinja_replace(jinja *j, string s, string old, string replacement, int64_t max_count) {
    string out = {0};
    size_t n_copied = 0, from = 0;
    for (int64_t count = 0; count != max_count; count++) {
        size_t at = infer_jinja_find(j, s, bytes_of(old), from);
        if (at == NOT_FOUND)
            break;
        infer_jinja_append(j, &out, substring(s, n_copied, at));
        infer_jinja_append(j, &out, replacement);
        n_copied = at + old.length;
        from = old.length > 0 ? n_copied : infer_jinja_character_end(s, at); /* "" matches between all */
    }
    infer_jinja_append(j, &out, substring(s, n_copied, s.length));
    return out;
}

static value method_replace(jinja *j, const invocation *call) {
    return text_like(call->self,
                     infer_jinja_replace(j, call->self.string, infer_jinja_as_string(j, call->args[0]),
                                         added_text(j, call, call->args[1]),
                                         infer_jinja_integer_or(j, call->args[2], -1)));
}

/* ---- Splitting ---- */

static str separator_of(jinja *j, value given) {
    str separator = bytes_of(infer_jinja_as_string(j, given));
    if (separator.length == 0)
        infer_jinja_fail(j, "the separator is empty");
    return separator;
}

/* Where the word at one side of `s` meets whitespace, or NOT_FOUND. */
static size_t find_word_edge(jinja *j, string s, int side) {
    bool is_left = side == LEFT_SIDE;
    for (size_t at = is_left ? 0 : s.length; at != (is_left ? s.length : 0);) {
        size_t edge = at;
        spend(j, 1);
        if (is_space(is_left ? infer_jinja_next_code_point(s, &at) : infer_jinja_previous_code_point(s, &at)))
            return edge;
    }
    return NOT_FOUND;
}

/* The parts come in the order in which they are met from `side`. */
list infer_jinja_split(jinja *j, value text, value separator, int64_t max_count, int side) {
    bool by_spaces = !is_given(separator);
    str mark = by_spaces ? (str){"", 0} : separator_of(j, separator);
    string rest = text.string;
    list parts = {0};
    for (;;) {
        if (by_spaces)
            rest = infer_jinja_strip(j, rest, side, NULL);
        size_t at = (int64_t)parts.length == max_count ? NOT_FOUND
                    : by_spaces                        ? find_word_edge(j, rest, side)
                                                       : find_from_side(j, rest, mark, side);
        if (at == NOT_FOUND)
            break;
        string before = substring(rest, 0, at), after = substring(rest, at + mark.length, rest.length);
        infer_jinja_push(j, &parts, text_like(text, side == LEFT_SIDE ? before : after));
        rest = side == LEFT_SIDE ? after : before;
    }
    if (!by_spaces || rest.length > 0)
        infer_jinja_push(j, &parts, text_like(text, rest));
    return parts;
}

static value method_split(jinja *j, const invocation *call) {
    int64_t max_count = infer_jinja_integer_or(j, call->args[1], -1);
    value result = infer_jinja_list(
        j, VALUE_LIST, infer_jinja_split(j, call->self, call->args[0], max_count, call->variant));
    return call->variant == LEFT_SIDE ? result
                                      : infer_jinja_slice(j, result, ABSENT, ABSENT, integer_value(-1));
}

static value method_partition(jinja *j, const invocation *call) {
    string s = call->self.string;
    str separator = separator_of(j, call->args[0]);
    size_t at = find_from_side(j, s, separator, call->variant), end = at + separator.length;
    if (at == NOT_FOUND)
        at = end = call->variant == LEFT_SIDE ? s.length : 0;
    list parts = {0};
    infer_jinja_push(j, &parts, text_like(call->self, substring(s, 0, at)));
    infer_jinja_push(j, &parts, text_like(call->self, substring(s, at, end)));
    infer_jinja_push(j, &parts, text_like(call->self, substring(s, end, s.length)));
    return infer_jinja_list(j, VALUE_TUPLE, parts);
}

static bool is_line_break(int32_t c) {
    return (c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 || c == 0x2029;
}

list infer_jinja_split_lines(jinja *j, value text, bool keeps_ends) {
    string s = infer_jinja_as_string(j, text);
    spend(j, s.length / 2);
    list lines = {0};
    size_t start = 0;
    for (size_t at = 0; at < s.length;) {
        size_t end = at;
        int32_t c = infer_jinja_next_code_point(s, &at);
        if (!is_line_break(c))
            continue;
        at += c == '\r' && byte_at(s, at) == '\n';
        infer_jinja_push(j, &lines, text_like(text, substring(s, start, keeps_ends ? at : end)));
        start = at;
    }
    if (start < s.length)
        infer_jinja_push(j, &lines, text_like(text, substring(s, start, s.length)));
    return lines;
}

static value method_splitlines(jinja *j, const invocation *call) {
    return infer_jinja_list(j, VALUE_LIST,
                            infer_jinja_split_lines(j, call->self, infer_jinja_is_true(call->args[0])));
}

/* ---- Padding ---- */

/* The odd place goes to the left if the width is odd. */
string infer_jinja_center(jinja *j, string s, int64_t width, string fill) {
    int64_t length = (int64_t)infer_jinja_count_characters(j, s);
    if (width > length && width % 2 && length % 2 == 0)
        s = infer_jinja_pad(j, s, length + 1, fill, '>');
    return infer_jinja_pad(j, s, width, fill, '^');
}

static value method_pad(jinja *j, const invocation *call) {
    int64_t width = infer_jinja_as_integer(j, call->args[0]);
    string s = call->self.string, fill = {0};
    if (call->args[1].kind != VALUE_ABSENT) {
        fill = added_text(j, call, call->args[1]);
        if (infer_jinja_count_characters(j, fill) != 1)
            infer_jinja_fail(j, "the fill must be one character");
    }
    return text_like(call->self, call->variant == '^'
                                     ? infer_jinja_center(j, s, width, fill)
                                     : infer_jinja_pad(j, s, width, fill, (char)call->variant));
}

static value method_zfill(jinja *j, const invocation *call) {
    string s = call->self.string;
    int64_t width = infer_jinja_as_integer(j, call->args[0]);
    bool has_sign = width > 0 && is_one_of(byte_at(s, 0), "+-");
    string digits = infer_jinja_pad(j, substring(s, has_sign, s.length), width - has_sign,
                                    infer_jinja_text(j, "0").string, '>');
    return text_like(call->self, infer_jinja_concatenate(j, substring(s, 0, has_sign), digits));
}

static value method_expandtabs(jinja *j, const invocation *call) {
    int64_t tab_width = infer_jinja_integer_or(j, call->args[0], 8), column = 0;
    string s = call->self.string, out = {0};
    for (size_t at = 0, end; at < s.length; at = end) {
        end = infer_jinja_character_end(s, at);
        char c = bytes_of(s).data[at];
        spend(j, 1);
        if (c != '\t') {
            infer_jinja_append(j, &out, substring(s, at, end));
            column = is_one_of(c, "\r\n") ? 0 : column + 1;
        } else if (tab_width > 0) {
            string space = infer_jinja_string(j, str_from(" "), origins_of(s)[at]);
            infer_jinja_append_copies(j, &out, space, tab_width - column % tab_width);
            column = 0;
        }
    }
    return text_like(call->self, out);
}

/* ---- Classes of characters ---- */

bool infer_jinja_has_case(jinja *j, string s, character_class wanted) {
    spend(j, s.length);
    bool found = false;
    for (size_t at = 0; at < s.length;) {
        int32_t c = infer_jinja_next_code_point(s, &at);
        if (infer_jinja_is_in_class(c, wanted))
            found = true;
        else if (infer_jinja_is_in_class(c, CLASS_CASED))
            return false;
    }
    return found;
}

static value method_has_case(jinja *j, const invocation *call) {
    return boolean_value(infer_jinja_has_case(j, call->self.string, (character_class)call->variant));
}

/* A letter is lower case just where it follows another. */
static value method_istitle(jinja *j, const invocation *call) {
    string s = call->self.string;
    bool found = false, follows_letter = false;
    for (size_t at = 0; at < s.length; spend(j, 1)) {
        int32_t c = infer_jinja_next_code_point(s, &at);
        bool is_cased = infer_jinja_is_in_class(c, CLASS_CASED);
        if (is_cased && infer_jinja_is_in_class(c, CLASS_LOWER) != follows_letter)
            return boolean_value(false);
        follows_letter = is_cased;
        found |= is_cased;
    }
    return boolean_value(found);
}

static value method_is_all(jinja *j, const invocation *call) {
    string s = call->self.string;
    for (size_t at = 0; at < s.length; spend(j, 1))
        if (!infer_jinja_is_in_class(infer_jinja_next_code_point(s, &at), (character_class)call->variant))
            return boolean_value(false);
    return boolean_value(s.length > 0 || call->variant == CLASS_ASCII || call->variant == CLASS_PRINTABLE);
}

static value method_isidentifier(jinja *j, const invocation *call) {
    string s = call->self.string;
    if (infer_jinja_count_characters(j, s) != s.length)
        infer_jinja_unsupported(j, "'isidentifier' beyond ASCII");
    return boolean_value(method_is_all(j, call).integer && !is_digit(bytes_of(s).data[0]));
}

const builtin infer_jinja_string_methods[] = {
    {"capitalize", method_case, "", CASE_CAPITALIZED},
    {"casefold", method_case, "", CASE_FOLDED},
    {"center", method_pad, "width fillchar?", '^'},
    {"count", method_count, "sub start? end?"},
    {"encode"},
    {"endswith", method_has_affix, "suffix start? end?", RIGHT_SIDE},
    {"expandtabs", method_expandtabs, "tabsize?"},
    {"find", method_find, "sub start? end?", LEFT_SIDE},
    {"format", method_format, "*"},
    {"format_map", method_format_map, "mapping"},
    {"index", method_find, "sub start? end?", LEFT_SIDE | MUST_FIND},
    {"isalnum", method_is_all, "", CLASS_ALPHANUMERIC},
    {"isalpha", method_is_all, "", CLASS_LETTER},
    {"isascii", method_is_all, "", CLASS_ASCII},
    {"isdecimal", method_is_all, "", CLASS_DECIMAL},
    {"isdigit", method_is_all, "", CLASS_DIGIT},
    {"isidentifier", method_isidentifier, "", CLASS_WORD},
    {"islower", method_has_case, "", CLASS_LOWER},
    {"isnumeric", method_is_all, "", CLASS_NUMERIC},
    {"isprintable", method_is_all, "", CLASS_PRINTABLE},
    {"isspace", method_is_all, "", CLASS_SPACE},
    {"istitle", method_istitle, ""},
    {"isupper", method_has_case, "", CLASS_UPPER},
    {"join", method_join, "iterable"},
    {"ljust", method_pad, "width fillchar?", '<'},
    {"lower", method_case, "", CASE_LOWER},
    {"lstrip", method_strip, "chars?", LEFT_SIDE},
    {"maketrans"},
    {"partition", method_partition, "sep", LEFT_SIDE},
    {"removeprefix", method_remove_affix, "prefix", LEFT_SIDE},
    {"removesuffix", method_remove_affix, "suffix", RIGHT_SIDE},
    {"replace", method_replace, "old new count?"},
    {"rfind", method_find, "sub start? end?", RIGHT_SIDE},
    {"rindex", method_find, "sub start? end?", RIGHT_SIDE | MUST_FIND},
    {"rjust", method_pad, "width fillchar?", '>'},
    {"rpartition", method_partition, "sep", RIGHT_SIDE},
    {"rsplit", method_split, "sep? maxsplit?", RIGHT_SIDE},
    {"rstrip", method_strip, "chars?", RIGHT_SIDE},
    {"split", method_split, "sep? maxsplit?", LEFT_SIDE},
    {"splitlines", method_splitlines, "keepends?"},
    {"startswith", method_has_affix, "prefix start? end?", LEFT_SIDE},
    {"strip", method_strip, "chars?", BOTH_SIDES},
    {"swapcase", method_case, "", CASE_SWAPPED},
    {"title", method_case, "", CASE_TITLE},
    {"translate"},
    {"upper", method_case, "", CASE_UPPER},
    {"zfill", method_zfill, "width"},
    {0},
};
