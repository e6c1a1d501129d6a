/* Python's three format languages: the % operator, str.format and strftime. */
#include <inttypes.h>
#include <math.h>
#include <time.h>
#include <utf8proc.h>

#include "text/jinja/operators.h"

/* ---- Reading a format ---- */

typedef struct format_reader {
    jinja *j;
    string format;
    size_t at;
} format_reader;

/* The next byte, if it is in the set; else 0. */
static char take(format_reader *r, const char *set) {
    if (!is_one_of(byte_at(r->format, r->at), set))
        return 0;
    return byte_at(r->format, r->at++);
}

/* Up to a byte of the set, or the end. */
static string take_until(format_reader *r, const char *set) {
    size_t start = r->at;
    while (r->at < r->format.length && !is_one_of(bytes_of(r->format).data[r->at], set))
        r->at++;
    spend(r->j, 1 + r->at - start);
    return substring(r->format, start, r->at);
}

static string last_byte(const format_reader *r) {
    return substring(r->format, r->at - 1, r->at);
}

static _Noreturn void fail_format(const format_reader *r) {
    infer_jinja_unsupported(r->j, "the format '%.*s'", STR_ARGS(bytes_of(r->format)));
}

static int take_number(format_reader *r) {
    int number = 0;
    for (char digit; (digit = take(r, "0123456789"));) {
        spend(r->j, 1);
        if (number > 10000000)
            fail_format(r);
        number = number * 10 + (digit - '0');
    }
    return number;
}

/* ---- One field ---- */

typedef struct field_style {
    string fill;
    char alignment; /* '<', '>', '^', '=' to pad after the sign, or 0 for the kind's own */
    char sign;      /* of a positive number: '+', ' ' or 0 */
    char conversion;
    bool groups_digits;
    int width, precision; /* the precision is -1 if none is given */
} field_style;

string infer_jinja_pad(jinja *j, string s, int64_t width, string fill, char alignment) {
    int64_t length = (int64_t)infer_jinja_count_characters(j, s);
    if (width <= length)
        return s;
    if (fill.length == 0)
        fill = infer_jinja_text(j, " ").string;
    int64_t n_missing = width - length;
    int64_t n_before = alignment == '<' ? 0 : alignment == '^' ? n_missing / 2 : n_missing;
    string out = {0};
    infer_jinja_append_copies(j, &out, fill, n_before);
    infer_jinja_append(j, &out, s);
    infer_jinja_append_copies(j, &out, fill, n_missing - n_before);
    return out;
}

static string spell_integer(jinja *j, uint64_t magnitude, char conversion, origin from) {
    unsigned base = conversion == 'b' ? 2 : conversion == 'o' ? 8 : is_one_of(conversion, "xX") ? 16 : 10;
    const char *digits = conversion == 'X' ? "0123456789ABCDEF" : "0123456789abcdef";
    char text[64];
    size_t at = sizeof text;
    do {
        text[--at] = digits[magnitude % base];
        magnitude /= base;
    } while (magnitude > 0);
    return infer_jinja_string(j, (str){text + at, sizeof text - at}, from);
}

static string spell_magnitude(jinja *j, value v, const field_style *style) {
    string out = {0};
    origin from = scalar_origin(v);
    int precision = style->precision < 0 ? 6 : style->precision;
    char conversion = style->conversion;
    if (is_one_of(conversion, "efg")) {
        infer_jinja_append_rounded(j, &out, fabs(real_of(v)), conversion, precision, from);
    } else if (conversion == '%') {
        infer_jinja_append_rounded(j, &out, 100 * fabs(real_of(v)), 'f', precision, from);
        infer_jinja_append_text(j, &out, "%", from);
    } else if (!conversion && v.kind == VALUE_FLOAT) {
        infer_jinja_append_float(j, &out, fabs(v.real), from);
    } else {
        out = spell_integer(j, magnitude_of(infer_jinja_as_integer(j, v)), conversion, from);
        out = infer_jinja_pad(j, out, style->precision, infer_jinja_text(j, "0").string, '>');
    }
    return out;
}

static string group_digits(jinja *j, string number) {
    size_t n_whole = 0;
    while (is_digit(byte_at(number, n_whole)))
        n_whole++;
    string out = {0};
    for (size_t i = 0; i < number.length; i++) {
        if (i > 0 && i < n_whole && (n_whole - i) % 3 == 0)
            infer_jinja_append_text(j, &out, ",", origins_of(number)[i]);
        infer_jinja_append(j, &out, substring(number, i, i + 1));
    }
    return out;
}

static string format_number(jinja *j, value v, const field_style *style) {
    if (!is_number(v))
        infer_jinja_fail_kind(j, v, "a number");
    char sign = (char)(signbit(real_of(v)) && !isnan(real_of(v)) ? '-' : style->sign);
    string out = infer_jinja_string(j, (str){&sign, sign != 0}, scalar_origin(v));
    string digits = spell_magnitude(j, v, style);
    if (style->groups_digits)
        digits = group_digits(j, digits);
    if (style->alignment == '=')
        digits = infer_jinja_pad(j, digits, style->width - (int)out.length, style->fill, '>');
    infer_jinja_append(j, &out, digits);
    return infer_jinja_pad(j, out, style->width, style->fill, style->alignment);
}

static string format_text(jinja *j, string s, const field_style *style) {
    if (style->precision >= 0)
        s = substring(s, 0, infer_jinja_character_offset(j, s, (size_t)style->precision));
    return infer_jinja_pad(j, s, style->width, style->fill, style->alignment);
}

/* Markup escapes what is put into it. */
static string inserted_in(jinja *j, value format, value v) {
    return format.is_markup ? infer_jinja_escape_html(j, v).string : infer_jinja_to_string(j, v);
}

/* ---- %[(name)][flags][width][.precision]conversion ---- */

static field_style take_percent_style(format_reader *r) {
    field_style style = {.alignment = '>'};
    string zero = {0};
    for (char flag; (flag = take(r, "-+ 0"));) {
        spend(r->j, 1);
        if (flag == '-')
            style.alignment = '<';
        else if (flag == '0')
            zero = last_byte(r);
        else if (style.sign != '+')
            style.sign = flag;
    }
    style.width = take_number(r);
    style.precision = take(r, ".") ? take_number(r) : -1;
    style.conversion = take(r, "srcdixXoefg");
    if (!style.conversion)
        fail_format(r);
    if (zero.length > 0 && style.alignment == '>' && !is_one_of(style.conversion, "src")) {
        style.fill = zero;
        style.alignment = '=';
    }
    return style;
}

static string character_of(jinja *j, value v) {
    if (v.kind == VALUE_STRING && infer_jinja_length(j, v) == 1)
        return v.string;
    int64_t code_point = infer_jinja_as_integer(j, v);
    if (code_point < 0 || code_point > 0x10FFFF || !utf8proc_codepoint_valid((int32_t)code_point))
        infer_jinja_fail(j, "%" PRId64 " is not a character", code_point);
    /* Numbers could carry the request's choice of text into the prompt by any number of routes. */
    string out = {0};
    infer_jinja_append_code_point(j, &out, (int32_t)code_point, FROM_REQUEST);
    return out;
}

static string format_percent_field(jinja *j, value format, value v, const field_style *style) {
    switch (style->conversion) {
    case 's': return format_text(j, inserted_in(j, format, v), style);
    case 'r': return format_text(j, inserted_in(j, format, string_value(infer_jinja_repr(j, v))), style);
    case 'c': return infer_jinja_pad(j, character_of(j, v), style->width, style->fill, style->alignment);
    case 'd':
    case 'i': return format_number(j, v.kind == VALUE_FLOAT ? infer_jinja_truncate(j, v) : v, style);
    default: return format_number(j, v, style);
    }
}

value infer_jinja_format_percent(jinja *j, value format, value operands) {
    format_reader r = {j, format.string};
    size_t n_used = 0, n_operands = operands.kind == VALUE_TUPLE ? operands.list->length : 1;
    string out = take_until(&r, "%");
    for (; take(&r, "%"); infer_jinja_append(j, &out, take_until(&r, "%"))) {
        if (take(&r, "%")) {
            infer_jinja_append(j, &out, last_byte(&r));
            continue;
        }
        value operand;
        if (take(&r, "(")) {
            value name = string_value(take_until(&r, ")"));
            const value *named = infer_jinja_lookup(j, infer_jinja_as_dict(j, operands), name);
            operand = named ? *named : undefined_value(name);
            infer_jinja_require_defined(j, operand);
            take(&r, ")");
        } else if (n_used++ < n_operands) {
            operand = operands.kind == VALUE_TUPLE ? list_at(operands.list, n_used - 1) : operands;
        } else {
            infer_jinja_fail(j, "too few values for the format");
        }
        field_style style = take_percent_style(&r);
        infer_jinja_append(j, &out, format_percent_field(j, format, operand, &style));
    }
    /* What has subscripts might have been meant for named fields. */
    bool may_go_unused = operands.kind == VALUE_DICT || operands.kind == VALUE_LIST ||
                         operands.kind == VALUE_RANGE || operands.kind == VALUE_UNDEFINED;
    if (n_used < n_operands && !may_go_unused)
        infer_jinja_fail(j, "too many values for the format");
    return text_like(format, out);
}

/* ---- {[name][.key][[key]][!r][:[[fill]alignment][sign][0][width][,][.precision][conversion]]} ---- */

static field_style take_brace_style(format_reader *r, bool is_numeric) {
    field_style style = {0};
    size_t fill_end = infer_jinja_character_end(r->format, r->at);
    if (is_one_of(byte_at(r->format, fill_end), "<>^=")) {
        style.fill = substring(r->format, r->at, fill_end);
        r->at = fill_end;
    }
    style.alignment = take(r, "<>^=");
    style.sign = take(r, "+ ");
    bool pads_with_zeros = take(r, "0");
    if (pads_with_zeros && style.fill.length == 0)
        style.fill = last_byte(r);
    if (!style.alignment)
        style.alignment = (char)(!is_numeric ? '<' : pads_with_zeros ? '=' : '>');
    style.width = take_number(r);
    bool has_leading_zeros = style.alignment == '=' && byte_at(style.fill, 0) == '0'; /* Python groups them */
    style.groups_digits = is_numeric && !has_leading_zeros && take(r, ",");
    style.precision = take(r, ".") ? take_number(r) : -1;
    style.conversion = take(r, is_numeric ? "bdxXoefg%" : "s");
    if (r->at < r->format.length || (style.groups_digits && is_one_of(style.conversion, "bxXo")) ||
        (is_numeric && style.precision >= 0 && !is_one_of(style.conversion, "efg%")))
        fail_format(r);
    return style;
}

/* Follows any number of .key and [key]. */
static value take_members(format_reader *r, value object) {
    for (char mark; (mark = take(r, ".["));) {
        value key = string_value(take_until(r, mark == '.' ? "!:}.[" : "]"));
        if (key.string.length == 0 || (mark == '[' && !take(r, "]")))
            fail_format(r);
        object = mark == '.' ? infer_jinja_attribute(r->j, object, key)
                             : infer_jinja_item(r->j, object, infer_jinja_path_key(r->j, key.string));
    }
    return object;
}

static value take_brace_operand(format_reader *r, const dict *arguments, size_t *n_automatic) {
    jinja *j = r->j;
    string name = take_until(r, "!:}.[");
    value index = name.length > 0 ? infer_jinja_parse_integer(j, name, 10) : integer_value((*n_automatic)++);
    const value *operand = NULL;
    if (index.kind == VALUE_ABSENT)
        operand = infer_jinja_lookup_name(j, arguments, bytes_of(name));
    else if ((uint64_t)index.integer < arguments->length &&
             arguments->entries[index.integer].key.kind == VALUE_ABSENT)
        operand = &arguments->entries[index.integer].item;
    if (!operand)
        infer_jinja_fail(j, "no value for the format's field {%.*s}", STR_ARGS(bytes_of(name)));
    value member = take_members(r, *operand);
    if (!take(r, "!"))
        return member;
    char conversion = take(r, "rs");
    if (!conversion)
        fail_format(r);
    return string_value(conversion == 'r' ? infer_jinja_repr(j, member) : infer_jinja_to_string(j, member));
}

/* A style may take parts from other arguments, as in {:>{width}}. */
static string take_brace_spec(format_reader *r, const dict *arguments, size_t *n_automatic) {
    string spec = take_until(r, "{}");
    for (; take(r, "{"); infer_jinja_append(r->j, &spec, take_until(r, "{}"))) {
        infer_jinja_append(r->j, &spec,
                           infer_jinja_to_string(r->j, take_brace_operand(r, arguments, n_automatic)));
        if (!take(r, "}"))
            fail_format(r);
    }
    return spec;
}

static value take_brace_field(format_reader *r, const dict *arguments, size_t *n_automatic) {
    value operand = take_brace_operand(r, arguments, n_automatic);
    format_reader spec = {r->j, take(r, ":") ? take_brace_spec(r, arguments, n_automatic) : (string){0}};
    if (!take(r, "}"))
        fail_format(r);
    if (spec.format.length == 0)
        return operand;
    field_style style = take_brace_style(&spec, is_number(operand));
    return string_value(is_number(operand) ? format_number(r->j, operand, &style)
                                           : format_text(r->j, infer_jinja_as_string(r->j, operand), &style));
}

value infer_jinja_format_braces(jinja *j, value format, const dict *arguments) {
    format_reader r = {j, format.string};
    size_t n_automatic = 0;
    string out = take_until(&r, "{}");
    for (char brace; (brace = take(&r, "{}")); infer_jinja_append(j, &out, take_until(&r, "{}"))) {
        if (take(&r, brace == '{' ? "{" : "}"))
            infer_jinja_append(j, &out, last_byte(&r));
        else if (brace == '{')
            infer_jinja_append(j, &out,
                               inserted_in(j, format, take_brace_field(&r, arguments, &n_automatic)));
        else
            fail_format(&r);
    }
    return text_like(format, out);
}

/* ---- strftime ---- */

static const char *time_word(const struct tm *now, char conversion) {
    static const char *const days[] = {"Sunday",   "Monday", "Tuesday", "Wednesday",
                                       "Thursday", "Friday", "Saturday"};
    static const char *const months[] = {"January",   "February", "March",    "April",
                                         "May",       "June",     "July",     "August",
                                         "September", "October",  "November", "December"};
    switch (conversion) {
    case 'a':
    case 'A': return days[now->tm_wday];
    case 'b':
    case 'B':
    case 'h': return months[now->tm_mon];
    case 'p': return now->tm_hour < 12 ? "AM" : "PM";
    case 'P': return now->tm_hour < 12 ? "am" : "pm";
    case 'f': return "000000";
    default: return ""; /* %z and %Z: Python's datetime.now() knows no zone */
    }
}

/* As in the C locale. */
static const char *time_layout(char conversion) {
    switch (conversion) {
    case 'c': return "%a %b %e %T %Y";
    case 'r': return "%I:%M:%S %p";
    case 'x': return "%D";
    default: return "%T";
    }
}

/* Names are spelled here, and only what no locale changes is left to the C library. */
static void append_time_field(format_reader *r, string *out, const struct tm *now) {
    origin from = origins_of(r->format)[r->at - 1];
    char conversion = take(r, "aAbBhpPfzZ");
    if (conversion) {
        const char *word = time_word(now, conversion);
        infer_jinja_append_bytes(r->j, out, (str){word, is_one_of(conversion, "abh") ? 3 : strlen(word)},
                                 from);
        return;
    }
    conversion = take(r, "crxX");
    if (conversion) {
        string layout = infer_jinja_string(r->j, str_from(time_layout(conversion)), from);
        infer_jinja_append(r->j, out, infer_jinja_format_time(r->j, layout));
        return;
    }
    bool is_unpadded = take(r, "-");
    conversion = take(r, is_unpadded ? "deHIjklmMSyY" : "CdDeFgGHIjklmMnRStTuUVwWyY%");
    if (!conversion)
        fail_format(r);
    char text[32] = "";
    strftime(text, sizeof text, (char[]){'%', conversion, '\0'}, now);
    const char *start = text;
    while (is_unpadded && is_one_of(start[0], "0 ") && start[1])
        start++;
    spend(r->j, 8);
    infer_jinja_append_text(r->j, out, start, from);
}

string infer_jinja_format_time(jinja *j, string format) {
    time_t seconds = (time_t)j->unix_time;
    struct tm now;
    if (!localtime_r(&seconds, &now))
        infer_jinja_escape(j, FAIL(j->error, INFER_ERROR_ARGUMENT, "unix_time is out of range"));
    format_reader r = {j, format};
    string out = take_until(&r, "%");
    for (; take(&r, "%"); infer_jinja_append(j, &out, take_until(&r, "%")))
        append_time_field(&r, &out, &now);
    return out;
}
