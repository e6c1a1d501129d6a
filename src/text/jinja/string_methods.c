/* The methods of Python's str. */
#include <utf8proc.h>

#include "text/jinja/builtins.h"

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
    return string_value(infer_jinja_format_braces(j, call->self.string, call->rest));
}

static value method_join(jinja *j, const invocation *call) {
    list items = infer_jinja_iterate(j, call->args[0]);
    string out = {0};
    spend(j, items.length);
    for (size_t i = 0; i < items.length; i++) {
        if (i > 0)
            infer_jinja_append(j, &out, call->self.string);
        infer_jinja_append(j, &out, infer_jinja_as_string(j, list_at(&items, i)));
    }
    return string_value(out);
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
    return string_value(call->variant == LEFT_SIDE ? substring(s, length, s.length)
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
    return string_value(infer_jinja_replace(j, call->self.string, infer_jinja_as_string(j, call->args[0]),
                                            infer_jinja_as_string(j, call->args[1]),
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
        if (infer_jinja_is_space(is_left ? infer_jinja_next_code_point(s, &at)
                                         : infer_jinja_previous_code_point(s, &at)))
            return edge;
    }
    return NOT_FOUND;
}

static value method_split(jinja *j, const invocation *call) {
    int side = call->variant;
    bool by_spaces = !is_given(call->args[0]);
    str separator = by_spaces ? (str){"", 0} : separator_of(j, call->args[0]);
    int64_t max_count = infer_jinja_integer_or(j, call->args[1], -1);
    string rest = call->self.string;
    list parts = {0};
    for (;;) {
        if (by_spaces)
            rest = infer_jinja_strip(j, rest, side, NULL);
        size_t at = (int64_t)parts.length == max_count ? NOT_FOUND
                    : by_spaces                        ? find_word_edge(j, rest, side)
                                                       : find_from_side(j, rest, separator, side);
        if (at == NOT_FOUND)
            break;
        string before = substring(rest, 0, at), after = substring(rest, at + separator.length, rest.length);
        infer_jinja_push(j, &parts, string_value(side == LEFT_SIDE ? before : after));
        rest = side == LEFT_SIDE ? after : before;
    }
    if (!by_spaces || rest.length > 0)
        infer_jinja_push(j, &parts, string_value(rest));
    value result = infer_jinja_list(j, VALUE_LIST, parts);
    return side == LEFT_SIDE ? result : infer_jinja_slice(j, result, ABSENT, ABSENT, integer_value(-1));
}

static value method_partition(jinja *j, const invocation *call) {
    string s = call->self.string;
    str separator = separator_of(j, call->args[0]);
    size_t at = find_from_side(j, s, separator, call->variant), end = at + separator.length;
    if (at == NOT_FOUND)
        at = end = call->variant == LEFT_SIDE ? s.length : 0;
    list parts = {0};
    infer_jinja_push(j, &parts, string_value(substring(s, 0, at)));
    infer_jinja_push(j, &parts, string_value(substring(s, at, end)));
    infer_jinja_push(j, &parts, string_value(substring(s, end, s.length)));
    return infer_jinja_list(j, VALUE_TUPLE, parts);
}

static bool is_line_break(int32_t c) {
    return (c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 || c == 0x2029;
}

list infer_jinja_split_lines(jinja *j, string s, bool keeps_ends) {
    spend(j, s.length / 2);
    list lines = {0};
    size_t start = 0;
    for (size_t at = 0; at < s.length;) {
        size_t end = at;
        int32_t c = infer_jinja_next_code_point(s, &at);
        if (!is_line_break(c))
            continue;
        at += c == '\r' && at < s.length && bytes_of(s).data[at] == '\n';
        infer_jinja_push(j, &lines, string_value(substring(s, start, keeps_ends ? at : end)));
        start = at;
    }
    if (start < s.length)
        infer_jinja_push(j, &lines, string_value(substring(s, start, s.length)));
    return lines;
}

static value method_splitlines(jinja *j, const invocation *call) {
    return infer_jinja_list(
        j, VALUE_LIST, infer_jinja_split_lines(j, call->self.string, infer_jinja_is_true(call->args[0])));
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
        fill = infer_jinja_as_string(j, call->args[1]);
        if (infer_jinja_count_characters(j, fill) != 1)
            infer_jinja_fail(j, "the fill must be one character");
    }
    return string_value(call->variant == '^' ? infer_jinja_center(j, s, width, fill)
                                             : infer_jinja_pad(j, s, width, fill, (char)call->variant));
}

static value method_zfill(jinja *j, const invocation *call) {
    string s = call->self.string;
    int64_t width = infer_jinja_as_integer(j, call->args[0]);
    bool has_sign = width > 0 && s.length > 0 && is_one_of(bytes_of(s).data[0], "+-");
    string digits = infer_jinja_pad(j, substring(s, has_sign, s.length), width - has_sign,
                                    infer_jinja_text(j, "0").string, '>');
    return string_value(infer_jinja_concatenate(j, substring(s, 0, has_sign), digits));
}

/* ---- Classes of characters ---- */

bool infer_jinja_has_case(jinja *j, string s, letter_case wanted) {
    spend(j, s.length);
    utf8proc_category_t wanted_category = wanted == CASE_LOWER ? UTF8PROC_CATEGORY_LL : UTF8PROC_CATEGORY_LU;
    bool found = false;
    for (size_t at = 0; at < s.length;) {
        utf8proc_category_t category = utf8proc_category(infer_jinja_next_code_point(s, &at));
        if (category == wanted_category)
            found = true;
        else if (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT)
            return false;
    }
    return found;
}

static value method_has_case(jinja *j, const invocation *call) {
    return boolean_value(infer_jinja_has_case(j, call->self.string, (letter_case)call->variant));
}

enum {
    LETTER = 1 << 0,
    DIGIT = 1 << 1,
    NUMBER = 1 << 2,
    SPACE = 1 << 3,
    ASCII = 1 << 4
};

static int classes_of(int32_t c) {
    const char *category = utf8proc_category_string(c);
    return (category[0] == 'L' ? LETTER : 0) | (strcmp(category, "Nd") == 0 ? DIGIT : 0) |
           (category[0] == 'N' ? NUMBER : 0) | (infer_jinja_is_space(c) ? SPACE : 0) |
           (c >= 0 && c < 0x80 ? ASCII : 0);
}

static value method_is_all(jinja *j, const invocation *call) {
    string s = call->self.string;
    for (size_t at = 0; at < s.length; spend(j, 1))
        if (!(classes_of(infer_jinja_next_code_point(s, &at)) & call->variant))
            return boolean_value(false);
    return boolean_value(s.length > 0 || call->variant == ASCII);
}

const builtin infer_jinja_string_methods[] = {
    {"capitalize", method_case, "", CASE_CAPITALIZED},
    {"center", method_pad, "width fillchar?", '^'},
    {"count", method_count, "sub start? end?"},
    {"endswith", method_has_affix, "suffix start? end?", RIGHT_SIDE},
    {"find", method_find, "sub start? end?", LEFT_SIDE},
    {"format", method_format, "*"},
    {"index", method_find, "sub start? end?", LEFT_SIDE | MUST_FIND},
    {"isalnum", method_is_all, "", LETTER | NUMBER},
    {"isalpha", method_is_all, "", LETTER},
    {"isascii", method_is_all, "", ASCII},
    {"isdecimal", method_is_all, "", DIGIT},
    {"isdigit", method_is_all, "", DIGIT},
    {"islower", method_has_case, "", CASE_LOWER},
    {"isnumeric", method_is_all, "", NUMBER},
    {"isspace", method_is_all, "", SPACE},
    {"isupper", method_has_case, "", CASE_UPPER},
    {"join", method_join, "iterable"},
    {"ljust", method_pad, "width fillchar?", '<'},
    {"lower", method_case, "", CASE_LOWER},
    {"lstrip", method_strip, "chars?", LEFT_SIDE},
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
    {"upper", method_case, "", CASE_UPPER},
    {"zfill", method_zfill, "width"},
    {0},
};
