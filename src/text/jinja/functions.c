/* Global functions: Jinja's own, and the two that transformers adds for chat templates. */
#include "text/jinja/builtins.h"

enum {
    MAX_RANGE = 100000 /* as in jinja2's sandbox */
};

static value function_range(jinja *j, const invocation *call) {
    bool has_start = call->args[1].kind != VALUE_ABSENT;
    int64_t start = has_start ? infer_jinja_as_integer(j, call->args[0]) : 0;
    int64_t stop = infer_jinja_as_integer(j, call->args[has_start]);
    int64_t step = infer_jinja_integer_or(j, call->args[2], 1);
    if (step == 0)
        infer_jinja_fail(j, "a range's step cannot be zero");
    /* This leaves room for the arithmetic of slices. */
    const int64_t most = INT64_MAX / 16;
    if (start < -most || start > most || stop < -most || stop > most || step < -most || step > most)
        infer_jinja_fail(j, "a range's numbers are too large");
    int64_t count = (stop - start + step + (step < 0 ? 1 : -1)) / step;
    if (count > MAX_RANGE)
        infer_jinja_fail_limit(j, MAX_RANGE, "items in a range");
    return infer_jinja_list(j, VALUE_RANGE, (list){NULL, start, step, count > 0 ? (size_t)count : 0});
}

static value function_dict(jinja *j, const invocation *call) {
    value made = infer_jinja_dict(j);
    made.kind = (value_kind)call->variant;
    infer_jinja_put_arguments(j, made.dict, call->rest);
    return made;
}

static value function_raise_exception(jinja *j, const invocation *call) {
    str message = bytes_of(infer_jinja_to_string(j, call->args[0]));
    infer_jinja_escape(j, FAIL(j->error, INFER_ERROR_TEMPLATE,
                               "the chat template refused the conversation: %.*s", (int)message.length,
                               message.data));
}

static value function_strftime_now(jinja *j, const invocation *call) {
    return string_value(infer_jinja_format_time(j, infer_jinja_as_string(j, call->args[0])));
}

const builtin infer_jinja_functions[] = {
    {"dict", function_dict, "*", VALUE_DICT},
    {"namespace", function_dict, "*", VALUE_NAMESPACE},
    {"raise_exception", function_raise_exception, "message"},
    {"range", function_range, "start stop? step?"},
    {"strftime_now", function_strftime_now, "format"},
    {0},
};
