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
        infer_jinja_unsupported(j, "a range with such large numbers");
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

/* ---- cycler and joiner, which keep their state in a namespace ---- */

static value new_state(jinja *j) {
    return (value){.kind = VALUE_NAMESPACE, .dict = infer_jinja_dict(j).dict};
}

static void set_field(jinja *j, value state, const char *name, value item) {
    infer_jinja_put(j, state.dict, infer_jinja_text(j, name), item);
}

/* A template can change a namespace, so nothing is taken for granted about the result. */
static value get_field(jinja *j, value state, const char *name) {
    return infer_jinja_attribute(j, state, infer_jinja_text(j, name));
}

static void move_cycler(jinja *j, value cycler, value position) {
    set_field(j, cycler, "pos", position);
    set_field(j, cycler, "current", infer_jinja_item(j, get_field(j, cycler, "items"), position));
}

static value cycler_next(jinja *j, const invocation *call) {
    value current = get_field(j, call->self, "current");
    value position = infer_jinja_combine(j, OPERATION_ADD, get_field(j, call->self, "pos"), integer_value(1));
    size_t n_items = infer_jinja_length(j, get_field(j, call->self, "items"));
    move_cycler(j, call->self, position.integer == (int64_t)n_items ? integer_value(0) : position);
    return current;
}

static value cycler_reset(jinja *j, const invocation *call) {
    move_cycler(j, call->self, integer_value(0));
    return NONE;
}

static value function_cycler(jinja *j, const invocation *call) {
    static const builtin methods[] = {{"next", cycler_next, ""}, {"reset", cycler_reset, ""}};
    if (call->rest->length == 0)
        infer_jinja_fail(j, "'cycler' needs something to cycle through");
    value cycler = new_state(j);
    set_field(j, cycler, "items",
              infer_jinja_list(j, VALUE_TUPLE, infer_jinja_unnamed_arguments(j, call->rest)));
    for (size_t i = 0; i < COUNT(methods); i++)
        set_field(j, cycler, methods[i].name, infer_jinja_bind(j, &methods[i], cycler));
    move_cycler(j, cycler, integer_value(0));
    return cycler;
}

static value joiner_call(jinja *j, const invocation *call) {
    bool was_used = infer_jinja_is_true(get_field(j, call->self, "used"));
    set_field(j, call->self, "used", boolean_value(true));
    return was_used ? get_field(j, call->self, "sep") : string_value((string){0});
}

static value function_joiner(jinja *j, const invocation *call) {
    static const builtin join = {"joiner", joiner_call, ""};
    value joiner = new_state(j);
    set_field(j, joiner, "sep",
              call->args[0].kind == VALUE_ABSENT ? infer_jinja_text(j, ", ") : call->args[0]);
    set_field(j, joiner, "used", boolean_value(false));
    return infer_jinja_bind(j, &join, joiner);
}

const builtin infer_jinja_functions[] = {
    {"cycler", function_cycler, "*"},
    {"dict", function_dict, "*", VALUE_DICT},
    {"joiner", function_joiner, "sep?"},
    {"lipsum"},
    {"namespace", function_dict, "*", VALUE_NAMESPACE},
    {"raise_exception", function_raise_exception, "message"},
    {"range", function_range, "start stop? step?"},
    {"strftime_now", function_strftime_now, "format"},
    {0},
};
