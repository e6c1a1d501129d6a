/* Filters that fit their subject to a width, breaking where Python's textwrap and pprint do. */
#include "text/jinja/builtins.h"

static int64_t width_of(jinja *j, string s) {
    return (int64_t)infer_jinja_count_characters(j, s);
}

/* ---- wordwrap: a line is cut into pieces: words, parts of words, dashes and runs of blanks ---- */

/* The code point `distance` characters from the one at `at`; negative beyond the ends. */
static int32_t character_near(string s, size_t at, int distance) {
    for (; distance < 0; distance++) {
        if (at == 0)
            return -1;
        infer_jinja_previous_code_point(s, &at);
    }
    for (; distance > 0 && at < s.length; distance--)
        infer_jinja_next_code_point(s, &at);
    return at < s.length ? infer_jinja_next_code_point(s, &at) : -1;
}

static bool is_blank_at(string s, size_t at) {
    return is_one_of(byte_at(s, at), " \t");
}

static bool is_letter_near(string s, size_t at, int distance) {
    int32_t c = character_near(s, at, distance);
    return infer_jinja_is_in_class(c, CLASS_WORD) && !infer_jinja_is_in_class(c, CLASS_DECIMAL);
}

/* A hyphen needs two letters on each side, which another hyphen may part. */
static bool is_breakable_hyphen(string s, size_t at) {
    if (byte_at(s, at) != '-')
        return false;
    for (int side = -1; side <= 1; side += 2)
        if (!is_letter_near(s, at, side) ||
            !is_letter_near(s, at, (character_near(s, at, 2 * side) == '-' ? 3 : 2) * side))
            return false;
    return true;
}

/* The length of the dash at `at`, which is two or more hyphens between words; else 0. */
static size_t dash_length(string s, size_t at) {
    if (byte_at(s, at) != '-')
        return 0;
    int32_t before = character_near(s, at, -1);
    if (!infer_jinja_is_in_class(before, CLASS_WORD) &&
        !(before < 0x80 && is_one_of((char)before, "!\"'&.,?")))
        return 0;
    size_t end = at;
    while (byte_at(s, end) == '-')
        end++;
    return end - at >= 2 && infer_jinja_is_in_class(character_near(s, end, 0), CLASS_WORD) ? end - at : 0;
}

static size_t piece_end(string s, size_t start, bool breaks_on_hyphens) {
    if (breaks_on_hyphens && dash_length(s, start) > 0)
        return start + dash_length(s, start);
    size_t at = start + 1;
    for (; at < s.length && is_blank_at(s, at) == is_blank_at(s, start); at++) {
        if (breaks_on_hyphens && is_breakable_hyphen(s, at))
            return at + 1;
        if (breaks_on_hyphens && dash_length(s, at) > 0)
            break;
    }
    return at;
}

typedef struct wrapper {
    jinja *j;
    int64_t width;
    bool breaks_long_words, breaks_on_hyphens;
    string line;
    size_t at, end; /* what is left of the piece at hand; empty at the line's end */
} wrapper;

static string piece_at_hand(const wrapper *w) {
    return substring(w->line, w->at, w->end);
}

static string take_bytes(wrapper *w, size_t n_bytes) {
    w->at += n_bytes;
    if (w->at == w->end && w->at < w->line.length)
        w->end = piece_end(w->line, w->at, w->breaks_on_hyphens);
    return substring(w->line, w->at - n_bytes, w->at);
}

static bool is_all_space(jinja *j, string s) {
    return infer_jinja_strip(j, s, LEFT_SIDE, NULL).length == 0;
}

/* As much of a long word as there is room for, but only up to its last hyphen there. */
static size_t bytes_that_fit(const wrapper *w, int64_t room) {
    string word = piece_at_hand(w);
    size_t n_bytes = infer_jinja_character_offset(w->j, word, (size_t)room), n_leading = 0;
    size_t hyphen = infer_jinja_find_last(w->j, word, str_from("-"), n_bytes);
    while (n_leading < n_bytes && bytes_of(word).data[n_leading] == '-')
        n_leading++;
    return w->breaks_on_hyphens && hyphen != NOT_FOUND && hyphen > n_leading ? hyphen + 1 : n_bytes;
}

/* The pieces that fit, less the last if it is space. */
static string take_row(wrapper *w) {
    size_t start = w->at;
    string last = {0};
    int64_t room = w->width, needed = 0;
    while (w->at < w->end && (needed = width_of(w->j, piece_at_hand(w))) <= room) {
        room -= needed;
        last = take_bytes(w, w->end - w->at);
    }
    if (needed > w->width && w->breaks_long_words)
        last = take_bytes(w, bytes_that_fit(w, room));
    else if (needed > w->width && w->at == start)
        last = take_bytes(w, w->end - w->at);
    return substring(w->line, start, w->at - (is_all_space(w->j, last) ? last.length : 0));
}

static void append_wrapped(wrapper *w, string *out, string line, string newline) {
    spend(w->j, 4 * (uint64_t)line.length);
    w->line = line;
    w->at = w->end = 0;
    take_bytes(w, 0);
    for (bool has_rows = false; w->at < w->end;) {
        if (has_rows && is_all_space(w->j, piece_at_hand(w)))
            take_bytes(w, w->end - w->at);
        string row = take_row(w);
        if (has_rows && row.length > 0)
            infer_jinja_append(w->j, out, newline);
        infer_jinja_append(w->j, out, row);
        has_rows |= row.length > 0;
    }
}

static value filter_wordwrap(jinja *j, const invocation *call) {
    wrapper w = {j, infer_jinja_integer_or(j, call->args[0], 79), is_true_by_default(call->args[1]),
                 is_true_by_default(call->args[3])};
    if (w.width < 1)
        infer_jinja_fail(j, "'wordwrap' needs a positive width");
    if (call->args[2].is_markup)
        infer_jinja_unsupported(j, "a 'wrapstring' marked safe");
    string newline = is_given(call->args[2]) ? infer_jinja_as_string(j, call->args[2])
                                             : infer_jinja_string(j, str_from("\n"), FROM_REQUEST);
    list lines = infer_jinja_split_lines(j, call->self, false);
    string out = {0};
    for (size_t i = 0; i < lines.length; i++) {
        if (i > 0)
            infer_jinja_append(j, &out, newline);
        append_wrapped(&w, &out, list_at(&lines, i).string, newline);
    }
    return string_value(out);
}

/* ---- pprint: what does not fit on its line gets a line for each item ---- */

enum {
    PAGE_WIDTH = 80
};

/* Where a value starts, and how many closing marks will follow it on its last line. */
typedef struct margins {
    int64_t left, right;
} margins;

static bool fits(jinja *j, value v, margins m) {
    return m.left + width_of(j, infer_jinja_repr(j, v)) + m.right <= PAGE_WIDTH;
}

static bool is_laid_out(value v) {
    return v.kind == VALUE_DICT || v.kind == VALUE_LIST || (v.kind == VALUE_TUPLE && !v.is_group);
}

static value with_sorted_keys(jinja *j, value v) {
    if (!is_laid_out(v))
        return v;
    descend(j);
    value copy = v.kind == VALUE_DICT ? infer_jinja_dict(j) : infer_jinja_list(j, v.kind, (list){0});
    for (size_t i = 0; v.kind != VALUE_DICT && i < v.list->length; i++)
        infer_jinja_push(j, copy.list, with_sorted_keys(j, list_at(v.list, i)));
    for (size_t i = 0; v.kind == VALUE_DICT && i < v.dict->length; i++)
        infer_jinja_put_new(j, copy.dict, v.dict->entries[i].key,
                            with_sorted_keys(j, v.dict->entries[i].item));
    if (v.kind == VALUE_DICT)
        infer_jinja_sort(j, copy.dict, false);
    ascend(j);
    return copy;
}

static void break_line(jinja *j, string *out, int64_t column) {
    punctuate(j, out, "\n");
    infer_jinja_append_copies(j, out, infer_jinja_string(j, str_from(" "), FROM_REQUEST), column);
}

/* Past a word and the space after it. */
static size_t next_word(string s, size_t at) {
    for (bool was_space = false; at < s.length;) {
        size_t start = at;
        bool is_gap = is_space(infer_jinja_next_code_point(s, &at));
        if (was_space && !is_gap)
            return start;
        was_space = is_gap;
    }
    return at;
}

/* Cuts after each line break, and before each word that would not fit. */
static list cut_string(jinja *j, value text, margins m) {
    list lines = infer_jinja_split_lines(j, text, true), parts = {0};
    for (size_t i = 0; i < lines.length; i++) {
        string line = list_at(&lines, i).string;
        size_t start = 0;
        for (size_t at = 0, end; at < line.length; at = end) {
            end = next_word(line, at);
            bool is_last = i + 1 == lines.length && end == line.length;
            if (at > start && !fits(j, string_value(substring(line, start, end)),
                                    (margins){m.left, is_last ? m.right : 0})) {
                infer_jinja_push(j, &parts, string_value(substring(line, start, at)));
                start = at;
            }
        }
        infer_jinja_push(j, &parts, string_value(substring(line, start, line.length)));
    }
    return parts;
}

static void lay_out_string(jinja *j, string *out, value text, margins m) {
    bool is_alone = m.left == 0; /* so it needs parentheses */
    list parts = cut_string(j, text, is_alone ? (margins){1, 1} : m);
    punctuate(j, out, is_alone && parts.length > 1 ? "(" : "");
    for (size_t i = 0; i < parts.length; i++) {
        if (i > 0)
            break_line(j, out, m.left + is_alone);
        infer_jinja_append_repr(j, out, list_at(&parts, i));
    }
    punctuate(j, out, is_alone && parts.length > 1 ? ")" : "");
}

static void lay_out(jinja *j, string *out, value v, margins m);

static void lay_out_items(jinja *j, string *out, value v, margins m) {
    size_t count = infer_jinja_length(j, v);
    bool is_dict = v.kind == VALUE_DICT, is_list = v.kind == VALUE_LIST;
    const char *close = is_dict ? "}" : is_list ? "]" : count == 1 ? ",)" : ")";
    punctuate(j, out, is_dict ? "{" : is_list ? "[" : "(");
    for (size_t i = 0; i < count; i++) {
        bool is_last = i + 1 == count;
        string label = is_dict ? infer_jinja_repr(j, v.dict->entries[i].key) : (string){0};
        punctuate(j, &label, is_dict ? ": " : "");
        infer_jinja_append(j, out, label);
        lay_out(j, out, is_dict ? v.dict->entries[i].item : list_at(v.list, i),
                (margins){m.left + 1 + width_of(j, label), is_last ? m.right + (int64_t)strlen(close) : 1});
        if (!is_last) {
            punctuate(j, out, ",");
            break_line(j, out, m.left + 1);
        }
    }
    punctuate(j, out, close);
}

static void lay_out(jinja *j, string *out, value v, margins m) {
    descend(j);
    if (is_laid_out(v) && !fits(j, v, m))
        lay_out_items(j, out, v, m);
    else if (v.kind == VALUE_STRING && v.string.length > 0 && !v.is_markup && !fits(j, v, m))
        lay_out_string(j, out, v, m);
    else
        infer_jinja_append_repr(j, out, v);
    ascend(j);
}

static value filter_pprint(jinja *j, const invocation *call) {
    string out = {0};
    lay_out(j, &out, with_sorted_keys(j, call->self), (margins){0});
    return string_value(out);
}

const builtin infer_jinja_wrapping_filters[] = {
    {"pprint", filter_pprint, ""},
    {"wordwrap", filter_wordwrap, "width? break_long_words? wrapstring? break_on_hyphens?"},
    {0},
};
