/* What operators, subscripts and slices do to values. */
#ifndef INFER_TEXT_JINJA_OPERATORS_H
#define INFER_TEXT_JINJA_OPERATORS_H

#include "text/jinja/value.h"

typedef enum operation {
    OPERATION_OR,
    OPERATION_AND,
    OPERATION_EQUAL, /* from here to OPERATION_NOT_IN: the comparisons */
    OPERATION_NOT_EQUAL,
    OPERATION_LESS,
    OPERATION_LESS_EQUAL,
    OPERATION_GREATER,
    OPERATION_GREATER_EQUAL,
    OPERATION_IN,
    OPERATION_NOT_IN,
    OPERATION_ADD,
    OPERATION_SUBTRACT,
    OPERATION_CONCATENATE,
    OPERATION_MULTIPLY,
    OPERATION_DIVIDE,
    OPERATION_FLOOR_DIVIDE,
    OPERATION_REMAINDER,
    OPERATION_POWER,
    N_OPERATIONS
} operation;

const char *infer_jinja_spelling(operation op);

bool infer_jinja_compare(jinja *j, operation comparison, value left, value right);

/* OPERATION_ADD and those after it. */
value infer_jinja_combine(jinja *j, operation op, value left, value right);

value infer_jinja_negate(jinja *j, value number);
value infer_jinja_truncate(jinja *j, value number); /* to an integer */

/* `object.name` prefers a method to a key, and `object[key]` a key to a method. What is missing is
 * undefined. */
value infer_jinja_attribute(jinja *j, value object, value name);
value infer_jinja_item(jinja *j, value object, value key);

/* One step of a path such as "0.role": an index if it is all digits, else a key. */
value infer_jinja_path_key(jinja *j, string step);

value infer_jinja_slice(jinja *j, value object, value start, value stop, value step);

#endif
