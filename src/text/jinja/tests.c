/* The tests of `value is name`. */
#include "text/jinja/builtins.h"

#define KIND(name) (1 << (name))

enum {
    NUMBERS = KIND(VALUE_BOOLEAN) | KIND(VALUE_INTEGER) | KIND(VALUE_FLOAT),
    /* Python asks only for a length and subscripts, which dicts and undefined values have too. */
    SEQUENCES = KIND(VALUE_UNDEFINED) | KIND(VALUE_STRING) | KIND(VALUE_LIST) | KIND(VALUE_TUPLE) |
                KIND(VALUE_RANGE) | KIND(VALUE_DICT),
    ITERABLES = SEQUENCES | KIND(VALUE_VIEW) | KIND(VALUE_GENERATOR) | KIND(VALUE_LOOP),
    CALLABLES = KIND(VALUE_UNDEFINED) | KIND(VALUE_LOOP) | KIND(VALUE_MACRO) | KIND(VALUE_BUILTIN)
};

static value test_kind(jinja *j, const invocation *call) {
    (void)j;
    return boolean_value(KIND(call->self.kind) & call->variant);
}

static value test_boolean(jinja *j, const invocation *call) {
    (void)j;
    return boolean_value(call->self.kind == VALUE_BOOLEAN && call->self.integer == call->variant);
}

static value test_escaped(jinja *j, const invocation *call) {
    (void)j;
    return boolean_value(call->self.is_markup);
}

static value test_comparison(jinja *j, const invocation *call) {
    return boolean_value(infer_jinja_compare(j, (operation)call->variant, call->self, call->args[0]));
}

static value test_remainder(jinja *j, const invocation *call) {
    value divisor = call->args[0].kind == VALUE_ABSENT ? integer_value(2) : call->args[0];
    value remainder = infer_jinja_combine(j, OPERATION_REMAINDER, call->self, divisor);
    return boolean_value(infer_jinja_equal(j, remainder, integer_value(call->variant)));
}

static value test_case(jinja *j, const invocation *call) {
    return boolean_value(
        infer_jinja_has_case(j, infer_jinja_to_string(j, call->self), (character_class)call->variant));
}

static value test_sameas(jinja *j, const invocation *call) {
    return boolean_value(infer_jinja_is_same(j, call->self, call->args[0]));
}

static value test_filter(jinja *j, const invocation *call) {
    return boolean_value(infer_jinja_find_filter(bytes_of(infer_jinja_to_string(j, call->self))) != NULL);
}

static value test_test(jinja *j, const invocation *call) {
    return boolean_value(infer_jinja_find_test(bytes_of(infer_jinja_to_string(j, call->self))) != NULL);
}

const builtin infer_jinja_tests[] = {
    {"!=", test_comparison, "other", OPERATION_NOT_EQUAL},
    {"<", test_comparison, "other", OPERATION_LESS},
    {"<=", test_comparison, "other", OPERATION_LESS_EQUAL},
    {"==", test_comparison, "other", OPERATION_EQUAL},
    {">", test_comparison, "other", OPERATION_GREATER},
    {">=", test_comparison, "other", OPERATION_GREATER_EQUAL},
    {"boolean", test_kind, "", KIND(VALUE_BOOLEAN)},
    {"callable", test_kind, "", CALLABLES},
    {"defined", test_kind, "", ~KIND(VALUE_UNDEFINED)},
    {"divisibleby", test_remainder, "num", 0},
    {"eq", test_comparison, "other", OPERATION_EQUAL},
    {"equalto", test_comparison, "other", OPERATION_EQUAL},
    {"escaped", test_escaped, ""},
    {"even", test_remainder, "", 0},
    {"false", test_boolean, "", false},
    {"filter", test_filter, ""},
    {"float", test_kind, "", KIND(VALUE_FLOAT)},
    {"ge", test_comparison, "other", OPERATION_GREATER_EQUAL},
    {"greaterthan", test_comparison, "other", OPERATION_GREATER},
    {"gt", test_comparison, "other", OPERATION_GREATER},
    {"in", test_comparison, "seq", OPERATION_IN},
    {"integer", test_kind, "", KIND(VALUE_INTEGER)},
    {"iterable", test_kind, "", ITERABLES},
    {"le", test_comparison, "other", OPERATION_LESS_EQUAL},
    {"lessthan", test_comparison, "other", OPERATION_LESS},
    {"lower", test_case, "", CLASS_LOWER},
    {"lt", test_comparison, "other", OPERATION_LESS},
    {"mapping", test_kind, "", KIND(VALUE_DICT)},
    {"ne", test_comparison, "other", OPERATION_NOT_EQUAL},
    {"none", test_kind, "", KIND(VALUE_NONE)},
    {"number", test_kind, "", NUMBERS},
    {"odd", test_remainder, "", 1},
    {"sameas", test_sameas, "other"},
    {"sequence", test_kind, "", SEQUENCES},
    {"string", test_kind, "", KIND(VALUE_STRING)},
    {"test", test_test, ""},
    {"true", test_boolean, "", true},
    {"undefined", test_kind, "", KIND(VALUE_UNDEFINED)},
    {"upper", test_case, "", CLASS_UPPER},
    {0},
};
