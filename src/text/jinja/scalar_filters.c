/* Filters that take their subject whole: as text, as a number or as JSON. */
#include <math.h>

#include "text/jinja/builtins.h"
#include "text/jinja/json.h"

static string subject_text(jinja *j, const invocation *call) {
    return infer_jinja_to_string(j, call->self);
}

static value filter_default(jinja *j, const invocation *call) {
    (void)j;
    bool is_missing = infer_jinja_is_true(call->args[1]) ? !infer_jinja_is_true(call->self)
                                                         : call->self.kind == VALUE_UNDEFINED;
    if (!is_missing)
        return call->self;
    return call->args[0].kind == VALUE_ABSENT ? string_value((string){0}) : call->args[0];
}

/* Never a key of a dict. */
static value filter_attr(jinja *j, const invocation *call) {
    str name = bytes_of(infer_jinja_as_string(j, call->args[0]));
    if (call->self.kind == VALUE_DICT && !infer_jinja_find_method(call->self, name))
        return undefined_value(call->args[0]);
    return infer_jinja_attribute(j, call->self, call->args[0]);
}

/* ---- Text ---- */

static value filter_string(jinja *j, const invocation *call) {
    return text_like(call->self, subject_text(j, call));
}

static value filter_safe(jinja *j, const invocation *call) {
    return (value){.kind = VALUE_STRING, .is_markup = true, .string = subject_text(j, call)};
}

static value filter_escape(jinja *j, const invocation *call) {
    return infer_jinja_escape_html(j, call->variant ? string_value(subject_text(j, call)) : call->self);
}

static value filter_case(jinja *j, const invocation *call) {
    string changed = infer_jinja_change_case(j, subject_text(j, call), (letter_case)call->variant);
    return call->variant == CASE_TITLE_WORDS ? string_value(changed) : text_like(call->self, changed);
}

static value filter_trim(jinja *j, const invocation *call) {
    return infer_jinja_strip_value(j, filter_string(j, call), BOTH_SIDES, call->args[0]);
}

static value filter_replace(jinja *j, const invocation *call) {
    return string_value(infer_jinja_replace(j, subject_text(j, call), infer_jinja_to_string(j, call->args[0]),
                                            infer_jinja_to_string(j, call->args[1]),
                                            infer_jinja_integer_or(j, call->args[2], -1)));
}

static value filter_center(jinja *j, const invocation *call) {
    int64_t width = infer_jinja_integer_or(j, call->args[0], 80);
    return text_like(call->self, infer_jinja_center(j, subject_text(j, call), width, (string){0}));
}

/* A string as it is, or that many spaces. */
static string indentation(jinja *j, value width) {
    if (width.kind == VALUE_STRING)
        return width.string;
    return infer_jinja_pad(j, (string){0}, infer_jinja_integer_or(j, width, 4), (string){0}, '<');
}

static value filter_indent(jinja *j, const invocation *call) {
    if (call->args[0].is_markup && !call->self.is_markup)
        infer_jinja_unsupported(j, "an indentation marked safe");
    string indent = indentation(j, call->args[0]), newline = infer_jinja_text(j, "\n").string;
    string text = infer_jinja_concatenate(j, infer_jinja_as_string(j, call->self), newline);
    list lines = infer_jinja_split_lines(j, string_value(text), false);
    string out = infer_jinja_is_true(call->args[1]) ? indent : (string){0};
    for (size_t i = 0; i < lines.length; i++) {
        string line = list_at(&lines, i).string;
        if (i > 0) {
            /* The break is as much the request's as the one that it stands for. */
            infer_jinja_append_text(j, &out, "\n", origins_of(text)[line.start - text.start - 1]);
            if (line.length > 0 || infer_jinja_is_true(call->args[2]))
                infer_jinja_append(j, &out, indent);
        }
        infer_jinja_append(j, &out, line);
    }
    return text_like(call->self, out);
}

static value filter_truncate(jinja *j, const invocation *call) {
    int64_t length = infer_jinja_integer_or(j, call->args[0], 255);
    value end = is_given(call->args[2]) ? call->args[2] : infer_jinja_text(j, "...");
    int64_t end_length = (int64_t)infer_jinja_length(j, end);
    int64_t leeway = infer_jinja_integer_or(j, call->args[3], 5);
    if (length < end_length || leeway < 0)
        infer_jinja_fail(j, "'truncate' needs room for its ending");
    if ((int64_t)infer_jinja_length(j, call->self) - length <= leeway)
        return call->self;
    string s = infer_jinja_as_string(j, call->self);
    size_t cut = infer_jinja_character_offset(j, s, (size_t)(length - end_length));
    size_t space = infer_jinja_find_last(j, s, str_from(" "), cut);
    if (!infer_jinja_is_true(call->args[1]) && space != NOT_FOUND)
        cut = space;
    return infer_jinja_combine(j, OPERATION_ADD, text_like(call->self, substring(s, 0, cut)), end);
}

static value filter_wordcount(jinja *j, const invocation *call) {
    string s = subject_text(j, call);
    spend(j, s.length);
    int64_t count = 0;
    bool was_in_word = false;
    for (size_t at = 0; at < s.length;) {
        bool is_in_word = infer_jinja_is_in_class(infer_jinja_next_code_point(s, &at), CLASS_WORD);
        count += is_in_word && !was_in_word;
        was_in_word = is_in_word;
    }
    return integer_value(count);
}

static value filter_format(jinja *j, const invocation *call) {
    value operands;
    if (call->rest->length > 0 && call->rest->entries[0].key.kind != VALUE_ABSENT) {
        operands = infer_jinja_dict(j);
        infer_jinja_put_arguments(j, operands.dict, call->rest);
    } else {
        operands = infer_jinja_list(j, VALUE_TUPLE, infer_jinja_unnamed_arguments(j, call->rest));
    }
    return infer_jinja_format_percent(j, filter_string(j, call), operands);
}

/* ---- Numbers ---- */

static value filter_abs(jinja *j, const invocation *call) {
    value negated = infer_jinja_negate(j, call->self);
    return signbit(real_of(call->self)) ? negated : infer_jinja_negate(j, negated);
}

static value filter_float(jinja *j, const invocation *call) {
    value number = infer_jinja_to_float(j, call->self);
    if (number.kind != VALUE_ABSENT)
        return number;
    return call->args[0].kind == VALUE_ABSENT ? float_value(0) : call->args[0];
}

static value filter_int(jinja *j, const invocation *call) {
    value number = call->self;
    if (number.kind == VALUE_STRING)
        number = infer_jinja_parse_integer(j, number.string, infer_jinja_integer_or(j, call->args[1], 10));
    if (!is_integral(number))
        number = infer_jinja_to_float(j, call->self);
    if (number.kind != VALUE_ABSENT && isfinite(real_of(number)))
        return infer_jinja_truncate(j, number);
    return call->args[0].kind == VALUE_ABSENT ? integer_value(0) : call->args[0];
}

/* A remainder is exact, so nothing is rounded twice. The powers of ten are exact up to 1e22. */
static value round_to_unit(jinja *j, value number, double unit) {
    spend(j, 32);
    if (is_integral(number))
        return infer_jinja_combine(j, OPERATION_SUBTRACT, number,
                                   integer_value((int64_t)remainderl(number.integer, unit)));
    if (unit > 1e22 && fabs(number.real) > unit / 4)
        infer_jinja_unsupported(j, "rounding to a unit above 1e22");
    return float_value(copysign(number.real - remainder(number.real, unit), number.real));
}

/* To the nearest multiple of 10^-precision, and on a tie to the even one. */
static value round_to_nearest(jinja *j, value number, int64_t precision) {
    if (precision < 0 && isfinite(real_of(number)))
        return round_to_unit(j, number, pow(10, -(double)precision));
    if (is_integral(number))
        return integer_value(number.integer);
    /* Scaling would round twice, while printing is exact. */
    string digits = {0};
    infer_jinja_append_rounded(j, &digits, number.real, 'f', precision > 999 ? 999 : (int)precision,
                               FROM_TEMPLATE);
    return infer_jinja_parse_float(j, digits);
}

static value filter_round(jinja *j, const invocation *call) {
    if (!is_number(call->self))
        infer_jinja_fail_kind(j, call->self, "a number");
    int64_t precision = infer_jinja_integer_or(j, call->args[0], 0);
    double scale = pow(10, (double)precision), scaled = real_of(call->self) * scale;
    value method = call->args[1], rounded;
    if (method.kind == VALUE_ABSENT || is_text(method, "common"))
        rounded = round_to_nearest(j, call->self, precision);
    else if (is_text(method, "ceil") || is_text(method, "floor"))
        rounded =
            float_value((is_text(method, "ceil") ? ceil(scaled) : floor(scaled)) / scale + 0.0); /* no -0 */
    else
        infer_jinja_fail(j, "the method of 'round' must be common, ceil or floor");
    if (call->args[0].kind == VALUE_NONE)
        rounded = infer_jinja_truncate(j, rounded);
    rounded.from_request = call->self.from_request;
    return rounded;
}

/* ---- JSON ---- */

static value filter_tojson(jinja *j, const invocation *call) {
    value indent = call->args[1], separators = call->args[2];
    json_style style = {.ascii_only = infer_jinja_is_true(call->args[0]),
                        .sorts_keys = infer_jinja_is_true(call->args[3]),
                        .breaks_lines = is_given(indent)};
    if (style.breaks_lines)
        style.indent = indentation(j, indent);
    if (is_given(separators)) {
        list pair = infer_jinja_iterate(j, separators);
        if (pair.length != 2)
            infer_jinja_fail(j, "'tojson' needs two separators");
        style.item_separator = infer_jinja_as_string(j, list_at(&pair, 0));
        style.key_separator = infer_jinja_as_string(j, list_at(&pair, 1));
    } else {
        style.item_separator = infer_jinja_string(j, str_from(style.breaks_lines ? "," : ", "), FROM_REQUEST);
        style.key_separator = infer_jinja_string(j, str_from(": "), FROM_REQUEST);
    }
    return string_value(infer_jinja_to_json(j, call->self, &style));
}

static value filter_from_json(jinja *j, const invocation *call) {
    string text = infer_jinja_as_string(j, call->self);
    infer_error fault;
    value parsed = infer_jinja_from_json(j, bytes_of(text), infer_jinja_origin(j, text), &fault);
    if (parsed.kind == VALUE_ABSENT)
        infer_jinja_fail(j, "'from_json' met invalid JSON: %s", fault.message);
    return parsed;
}

const builtin infer_jinja_scalar_filters[] = {
    {"abs", filter_abs, ""},
    {"attr", filter_attr, "name"},
    {"capitalize", filter_case, "", CASE_CAPITALIZED},
    {"center", filter_center, "width?"},
    {"d", filter_default, "default_value? boolean?"},
    {"default", filter_default, "default_value? boolean?"},
    {"e", filter_escape, "", false},
    {"escape", filter_escape, "", false},
    {"float", filter_float, "default?"},
    {"forceescape", filter_escape, "", true},
    {"format", filter_format, "*"},
    {"from_json", filter_from_json, ""},
    {"fromjson", filter_from_json, ""},
    {"indent", filter_indent, "width? first? blank?"},
    {"int", filter_int, "default? base?"},
    {"lower", filter_case, "", CASE_LOWER},
    {"replace", filter_replace, "old new count?"},
    {"round", filter_round, "precision? method?"},
    {"safe", filter_safe, ""},
    {"string", filter_string, ""},
    {"title", filter_case, "", CASE_TITLE_WORDS},
    {"tojson", filter_tojson, "ensure_ascii? indent? separators? sort_keys?"},
    {"trim", filter_trim, "chars?"},
    {"truncate", filter_truncate, "length? killwords? end? leeway?"},
    {"upper", filter_case, "", CASE_UPPER},
    {"wordcount", filter_wordcount, ""},
    {0},
};
