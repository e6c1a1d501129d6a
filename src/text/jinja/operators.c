#include "text/jinja/operators.h"

#include <math.h>

#include "text/jinja/builtins.h"
#include "text/jinja/evaluate.h"

const char *infer_jinja_spelling(operation op) {
    static const char *const spellings[N_OPERATIONS] = {
        [OPERATION_OR] = "or",         [OPERATION_AND] = "and",
        [OPERATION_EQUAL] = "==",      [OPERATION_NOT_EQUAL] = "!=",
        [OPERATION_LESS] = "<",        [OPERATION_LESS_EQUAL] = "<=",
        [OPERATION_GREATER] = ">",     [OPERATION_GREATER_EQUAL] = ">=",
        [OPERATION_IN] = "in",         [OPERATION_NOT_IN] = "not",
        [OPERATION_ADD] = "+",         [OPERATION_SUBTRACT] = "-",
        [OPERATION_CONCATENATE] = "~", [OPERATION_MULTIPLY] = "*",
        [OPERATION_DIVIDE] = "/",      [OPERATION_FLOOR_DIVIDE] = "//",
        [OPERATION_REMAINDER] = "%",   [OPERATION_POWER] = "**",
    };
    return spellings[op];
}

/* ---- Comparisons ---- */

static bool contains(jinja *j, value container, value item) {
    if (container.kind == VALUE_STRING)
        return infer_jinja_find(j, container.string, bytes_of(infer_jinja_as_string(j, item)), 0) !=
               NOT_FOUND;
    if (container.kind == VALUE_DICT)
        return infer_jinja_lookup(j, container.dict, item) != NULL;
    if (container.kind == VALUE_GENERATOR) {
        for (value next; (next = infer_jinja_next(j, container.generator)).kind != VALUE_ABSENT;)
            if (infer_jinja_equal(j, next, item))
                return true;
        return false;
    }
    list items = infer_jinja_iterate(j, container);
    for (size_t i = 0; i < items.length; i++)
        if (infer_jinja_equal(j, list_at(&items, i), item))
            return true;
    return false;
}

bool infer_jinja_compare(jinja *j, operation comparison, value left, value right) {
    if (comparison == OPERATION_EQUAL || comparison == OPERATION_NOT_EQUAL)
        return infer_jinja_equal(j, left, right) == (comparison == OPERATION_EQUAL);
    if (comparison == OPERATION_IN || comparison == OPERATION_NOT_IN)
        return contains(j, right, left) == (comparison == OPERATION_IN);
    switch (infer_jinja_order(j, left, right)) {
    case ORDER_LESS: return comparison == OPERATION_LESS || comparison == OPERATION_LESS_EQUAL;
    case ORDER_EQUAL: return comparison == OPERATION_LESS_EQUAL || comparison == OPERATION_GREATER_EQUAL;
    case ORDER_GREATER: return comparison == OPERATION_GREATER || comparison == OPERATION_GREATER_EQUAL;
    default: return false;
    }
}

/* ---- Arithmetic ---- */

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent > 0; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

/* Division rounds down, so a remainder has the sign of the divisor. */
static int64_t combine_integers(jinja *j, operation op, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflows = false;
    switch (op) {
    case OPERATION_ADD: overflows = __builtin_add_overflow(a, b, &result); break;
    case OPERATION_SUBTRACT: overflows = __builtin_sub_overflow(a, b, &result); break;
    case OPERATION_MULTIPLY: overflows = __builtin_mul_overflow(a, b, &result); break;
    case OPERATION_POWER: overflows = power_overflows(a, b, &result); break;
    default:
        if (b == 0)
            infer_jinja_fail(j, "division by zero");
        if (b == -1)
            return op == OPERATION_REMAINDER ? 0 : combine_integers(j, OPERATION_SUBTRACT, 0, a);
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        result = op == OPERATION_REMAINDER ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    }
    if (overflows)
        infer_jinja_fail_overflow(j);
    return result;
}

static double combine_reals(jinja *j, operation op, double a, double b) {
    switch (op) {
    case OPERATION_ADD: return a + b;
    case OPERATION_SUBTRACT: return a - b;
    case OPERATION_MULTIPLY: return a * b;
    case OPERATION_POWER:
        if (isfinite(a) && isfinite(b) && !isfinite(pow(a, b)))
            infer_jinja_fail(j, "a power has no finite value");
        return pow(a, b);
    default: break;
    }
    if (b == 0)
        infer_jinja_fail(j, "division by zero");
    if (op == OPERATION_DIVIDE)
        return a / b;
    spend(j, 32);
    double remainder = fmod(a, b), quotient = (a - remainder) / b;
    if (remainder != 0 && (remainder < 0) != (b < 0)) {
        remainder += b;
        quotient -= 1;
    }
    /* The quotient is whole but for rounding. A tie goes down, as in Python. */
    double whole = floor(quotient) + (quotient - floor(quotient) > 0.5);
    return op == OPERATION_REMAINDER ? copysign(remainder, b) : copysign(whole, a / b);
}

/* Rounds once, as Python does: a double does not hold every integer. `b` is not zero. */
static double divide_integers(int64_t a, int64_t b) {
    __extension__ typedef unsigned __int128 wide;
    int shift = 64 + __builtin_clzll(magnitude_of(a) | 1);
    wide dividend = (wide)magnitude_of(a) << shift;
    wide quotient =
        dividend / magnitude_of(b) | (dividend % magnitude_of(b) != 0); /* what is left breaks a tie */
    return ldexp((double)quotient, -shift) * ((a < 0) != (b < 0) ? -1 : 1);
}

static value combine_numbers(jinja *j, operation op, value left, value right) {
    value result;
    if (!is_integral(left) || !is_integral(right) || (op == OPERATION_POWER && right.integer < 0))
        result = float_value(combine_reals(j, op, real_of(left), real_of(right)));
    else if (op == OPERATION_DIVIDE && right.integer != 0)
        result = float_value(divide_integers(left.integer, right.integer));
    else
        result = integer_value(combine_integers(j, op, left.integer, right.integer));
    result.from_request = left.from_request || right.from_request;
    return result;
}

static bool is_sequence(value v) {
    return v.kind == VALUE_STRING || v.kind == VALUE_LIST || v.kind == VALUE_TUPLE;
}

static value add_sequences(jinja *j, value left, value right) {
    if (left.kind != VALUE_STRING) {
        list items = *left.list;
        infer_jinja_push_all(j, &items, *right.list);
        return infer_jinja_list(j, left.kind, items);
    }
    if (left.is_markup || right.is_markup) {
        left = infer_jinja_escape_html(j, left);
        right = infer_jinja_escape_html(j, right);
    }
    left.string = infer_jinja_concatenate(j, left.string, right.string);
    return left;
}

static value repeat(jinja *j, value sequence, int64_t count) {
    if (sequence.kind == VALUE_STRING) {
        string out = {0};
        infer_jinja_append_copies(j, &out, sequence.string, count);
        sequence.string = out;
        return sequence;
    }
    list items = {0};
    for (int64_t i = 0; i < count && sequence.list->length > 0; i++)
        infer_jinja_push_all(j, &items, *sequence.list);
    return infer_jinja_list(j, sequence.kind, items);
}

value infer_jinja_combine(jinja *j, operation op, value left, value right) {
    if (op == OPERATION_CONCATENATE)
        return string_value(
            infer_jinja_concatenate(j, infer_jinja_to_string(j, left), infer_jinja_to_string(j, right)));
    if (is_number(left) && is_number(right))
        return combine_numbers(j, op, left, right);
    if (op == OPERATION_ADD && left.kind == right.kind && is_sequence(left))
        return add_sequences(j, left, right);
    if (op == OPERATION_MULTIPLY && is_sequence(left) && is_integral(right))
        return repeat(j, left, right.integer);
    if (op == OPERATION_MULTIPLY && is_integral(left) && is_sequence(right))
        return repeat(j, right, left.integer);
    if (op == OPERATION_REMAINDER && left.kind == VALUE_STRING)
        return infer_jinja_format_percent(j, left, right);
    if (op == OPERATION_SUBTRACT && (left.kind == VALUE_VIEW || right.kind == VALUE_VIEW))
        infer_jinja_unsupported(j, "the difference of dict views");
    infer_jinja_require_defined(j, left);
    infer_jinja_require_defined(j, right);
    infer_jinja_fail(j, "cannot apply %s to %s and %s", infer_jinja_spelling(op), infer_jinja_kind_name(left),
                     infer_jinja_kind_name(right));
}

value infer_jinja_negate(jinja *j, value number) {
    if (!is_number(number))
        infer_jinja_fail_kind(j, number, "a number");
    return combine_numbers(j, OPERATION_MULTIPLY, number, integer_value(-1));
}

value infer_jinja_truncate(jinja *j, value number) {
    if (number.kind == VALUE_FLOAT) {
        if (!(fabs(number.real) < 0x1p63))
            infer_jinja_fail_overflow(j);
        number.integer = (int64_t)number.real;
    }
    number.kind = VALUE_INTEGER;
    return number;
}

/* ---- Attributes, items and slices ---- */

static value own_attribute(jinja *j, value object, value name) {
    if (name.kind != VALUE_STRING)
        return ABSENT;
    if (object.kind == VALUE_NAMESPACE) {
        const value *found = infer_jinja_lookup(j, object.dict, name);
        return found ? *found : ABSENT;
    }
    if (object.is_group && (is_text(name, "grouper") || is_text(name, "list")))
        return list_at(object.list, is_text(name, "list"));
    const builtin *method = infer_jinja_find_method(object, bytes_of(name.string));
    if (method && !method->run)
        infer_jinja_unsupported(j, "the attribute '%s' of %s", method->name, infer_jinja_kind_name(object));
    if (method && method->changes_owner)
        return undefined_value(name);
    if (method)
        return infer_jinja_bind(j, method, object);
    if (object.kind == VALUE_BUILTIN && object.builtin.self && object.builtin.self->kind == VALUE_NAMESPACE)
        return own_attribute(j, *object.builtin.self, name); /* a joiner's fields */
    return object.kind == VALUE_LOOP ? infer_jinja_loop_field(j, object.loop, bytes_of(name.string)) : ABSENT;
}

static value own_item(jinja *j, value object, value key) {
    if (object.kind == VALUE_DICT) {
        const value *found = infer_jinja_lookup(j, object.dict, key);
        return found ? *found : ABSENT;
    }
    if (!is_integral(key) || (object.kind != VALUE_STRING && !is_indexable_list(object)))
        return ABSENT;
    int64_t length = (int64_t)infer_jinja_length(j, object);
    int64_t index = key.integer < 0 ? key.integer + length : key.integer;
    if (index < 0 || index >= length)
        return ABSENT;
    if (object.kind != VALUE_STRING)
        return list_at(object.list, (size_t)index);
    size_t at = infer_jinja_character_offset(j, object.string, (size_t)index);
    object.string = substring(object.string, at, infer_jinja_character_end(object.string, at));
    return object;
}

value infer_jinja_attribute(jinja *j, value object, value name) {
    infer_jinja_require_defined(j, object);
    value found = own_attribute(j, object, name);
    if (found.kind == VALUE_ABSENT)
        found = own_item(j, object, name);
    return found.kind == VALUE_ABSENT ? undefined_value(name) : found;
}

value infer_jinja_item(jinja *j, value object, value key) {
    infer_jinja_require_defined(j, object);
    value found = own_item(j, object, key);
    if (found.kind == VALUE_ABSENT)
        found = own_attribute(j, object, key);
    return found.kind == VALUE_ABSENT ? undefined_value(key) : found;
}

value infer_jinja_path_key(jinja *j, string step) {
    size_t n_digits = 0;
    while (is_digit(byte_at(step, n_digits)))
        n_digits++;
    return n_digits > 0 && n_digits == step.length ? infer_jinja_parse_integer(j, step, 10)
                                                   : string_value(step);
}

static int64_t clamp(int64_t number, int64_t low, int64_t high) {
    return number < low ? low : number > high ? high : number;
}

/* The indices that a slice takes from `length` items, as a range. */
static list slice_indices(jinja *j, int64_t length, value start, value stop, value step_given) {
    int64_t step = clamp(infer_jinja_integer_or(j, step_given, 1), -length - 1, length + 1);
    if (step == 0)
        infer_jinja_fail(j, "a slice's step cannot be zero");
    int64_t low = step < 0 ? -1 : 0, high = low + length;
    int64_t first = infer_jinja_integer_or(j, start, step < 0 ? INT64_MAX : INT64_MIN);
    int64_t end = infer_jinja_integer_or(j, stop, step < 0 ? INT64_MIN : INT64_MAX);
    first = clamp(first < 0 ? first + length : first, low, high);
    end = clamp(end < 0 ? end + length : end, low, high);
    int64_t count = (end - first + step + (step < 0 ? 1 : -1)) / step;
    return count > 0 ? (list){NULL, first, count > 1 ? step : 1, (size_t)count} : (list){.step = 1};
}

static list select_items(list items, list indices) {
    return (list){items.store, items.first + indices.first * items.step, items.step * indices.step,
                  indices.length};
}

value infer_jinja_slice(jinja *j, value object, value start, value stop, value step) {
    if (object.kind != VALUE_STRING && !is_indexable_list(object))
        infer_jinja_fail_kind(j, object, "a string or a list to slice");
    list indices = slice_indices(j, (int64_t)infer_jinja_length(j, object), start, stop, step);
    if (object.kind != VALUE_STRING)
        return infer_jinja_list(j, object.kind, select_items(*object.list, indices));
    string s = object.string, out = {0};
    if (indices.step == 1) {
        s = substring(s, infer_jinja_character_offset(j, s, (size_t)indices.first), s.length);
        out = substring(s, 0, infer_jinja_character_offset(j, s, indices.length));
    } else {
        list characters = select_items(infer_jinja_iterate(j, object), indices);
        for (size_t i = 0; i < characters.length; i++)
            infer_jinja_append(j, &out, list_at(&characters, i).string);
    }
    object.string = out;
    return object;
}
