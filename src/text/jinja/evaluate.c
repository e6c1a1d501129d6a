#include "text/jinja/evaluate.h"

#include "text/jinja/builtins.h"

static value evaluate_name(jinja *j, scope *s, const node *n) {
    str name = bytes_of(n->value.string);
    for (; s; s = s->parent) {
        spend(j, 1);
        const value *found = infer_jinja_lookup_name(j, &s->variables, name);
        if (found) /* a parameter is ABSENT while it has neither an argument nor a default */
            return found->kind == VALUE_ABSENT ? undefined_value(n->value) : *found;
    }
    const builtin *function = infer_jinja_find_function(name);
    return function ? (value){.kind = VALUE_BUILTIN, .builtin = {function}} : undefined_value(n->value);
}

static value evaluate_list(jinja *j, scope *s, const node *n) {
    list items = {0};
    for (const node *item = n->items; item; item = item->next)
        infer_jinja_push(j, &items, infer_jinja_evaluate(j, s, item));
    return infer_jinja_list(j, n->kind == NODE_LIST ? VALUE_LIST : VALUE_TUPLE, items);
}

static value evaluate_dict(jinja *j, scope *s, const node *n) {
    value made = infer_jinja_dict(j);
    for (const node *item = n->items; item; item = item->next->next) {
        value key = infer_jinja_evaluate(j, s, item);
        infer_jinja_put(j, made.dict, key, infer_jinja_evaluate(j, s, item->next));
    }
    return made;
}

static value evaluate_member(jinja *j, scope *s, const node *n) {
    value object = infer_jinja_evaluate(j, s, n->subject);
    if (n->kind == NODE_ATTRIBUTE)
        return infer_jinja_attribute(j, object, n->value);
    return infer_jinja_item(j, object, infer_jinja_evaluate(j, s, n->items));
}

static value evaluate_slice(jinja *j, scope *s, const node *n) {
    value object = infer_jinja_evaluate(j, s, n->subject);
    value start = infer_jinja_evaluate(j, s, n->items);
    value stop = infer_jinja_evaluate(j, s, n->items->next);
    return infer_jinja_slice(j, object, start, stop, infer_jinja_evaluate(j, s, n->items->next->next));
}

/* ---- Calls ---- */

static void push_spread(jinja *j, node_kind kind, value spread) {
    if (kind == NODE_SPREAD) {
        list items = infer_jinja_iterate(j, spread);
        for (size_t i = 0; i < items.length; i++)
            infer_jinja_put_new(j, j->pending_arguments, ABSENT, list_at(&items, i));
        return;
    }
    const dict *named = infer_jinja_as_dict(j, spread);
    for (size_t i = 0; i < named->length; i++)
        infer_jinja_put_new(j, j->pending_arguments,
                            string_value(infer_jinja_as_string(j, named->entries[i].key)),
                            named->entries[i].item);
}

/* Pushes arguments and returns where they start. The caller pops them after the call, and its view of them
 * stays valid if the stack grows meanwhile, since the arena keeps the old array. */
static size_t push_arguments(jinja *j, scope *s, const node *argument) {
    size_t base = j->pending_arguments->length;
    descend(j);
    for (; argument; argument = argument->next) {
        value v = infer_jinja_evaluate(j, s, argument->subject);
        if (argument->kind == NODE_ARGUMENT)
            infer_jinja_put_new(j, j->pending_arguments, argument->value, v);
        else
            push_spread(j, argument->kind, v);
    }
    ascend(j);
    return base;
}

static value call_value(jinja *j, value callee, const dict *arguments) {
    switch (callee.kind) {
    case VALUE_BUILTIN:
        return infer_jinja_invoke(j, callee.builtin.function,
                                  callee.builtin.self ? *callee.builtin.self : ABSENT, arguments);
    case VALUE_MACRO:
        return string_value(
            infer_jinja_call_macro(j, callee.macro.definition, callee.macro.scope, arguments));
    case VALUE_LOOP: return string_value(infer_jinja_call_loop(j, callee.loop, arguments));
    default: infer_jinja_fail_kind(j, callee, "something to call");
    }
}

/* A method that is called at once borrows `*self`, and so needs no memory. */
static value evaluate_callee(jinja *j, scope *s, const node *n, value *self) {
    if (n->kind != NODE_ATTRIBUTE)
        return infer_jinja_evaluate(j, s, n);
    *self = infer_jinja_evaluate(j, s, n->subject);
    str name = bytes_of(n->value.string);
    const builtin *method = infer_jinja_find_method(*self, name);
    if (method)
        return (value){.kind = VALUE_BUILTIN, .builtin = {method, self}};
    value callee = infer_jinja_attribute(j, *self, n->value);
    if (callee.kind == VALUE_UNDEFINED)
        infer_jinja_fail(j, "%s has no supported method '%.*s'", infer_jinja_kind_name(*self),
                         STR_ARGS(name));
    return callee;
}

value infer_jinja_evaluate_call(jinja *j, scope *s, const node *call, const value *caller) {
    descend(j);
    value self;
    value callee = evaluate_callee(j, s, call->subject, &self);
    size_t base = push_arguments(j, s, call->items);
    if (caller)
        infer_jinja_put_new(j, j->pending_arguments, caller->macro.definition->value, *caller);
    dict arguments = arguments_after(j->pending_arguments, base);
    value result = call_value(j, callee, &arguments);
    j->pending_arguments->length = base;
    ascend(j);
    return result;
}

/* A filter or a test. */
static value apply(jinja *j, scope *s, const node *n, value subject) {
    if (!n->function)
        infer_jinja_fail(j, "the %s '%.*s' is not supported", n->kind == NODE_TEST ? "test" : "filter",
                         STR_ARGS(bytes_of(n->value.string)));
    size_t base = push_arguments(j, s, n->items);
    dict arguments = arguments_after(j->pending_arguments, base);
    value result = infer_jinja_invoke(j, n->function, subject, &arguments);
    j->pending_arguments->length = base;
    return result;
}

value infer_jinja_filter_block(jinja *j, scope *s, const node *filters, string text) {
    if (!filters)
        return string_value(text);
    descend(j);
    value result = apply(j, s, filters, infer_jinja_filter_block(j, s, filters->subject, text));
    ascend(j);
    return result;
}

/* ---- Operators ---- */

static value evaluate_unary(jinja *j, scope *s, const node *n) {
    value operand = infer_jinja_evaluate(j, s, n->subject);
    switch (n->kind) {
    case NODE_NOT: return boolean_value(!infer_jinja_is_true(operand));
    case NODE_SIGN:
        operand = infer_jinja_negate(j, operand);
        return n->op == OPERATION_SUBTRACT ? operand : infer_jinja_negate(j, operand);
    default: return apply(j, s, n, operand);
    }
}

static value evaluate_binary(jinja *j, scope *s, const node *n) {
    value left = infer_jinja_evaluate(j, s, n->subject);
    if (n->op == OPERATION_OR || n->op == OPERATION_AND)
        return infer_jinja_is_true(left) == (n->op == OPERATION_OR) ? left
                                                                    : infer_jinja_evaluate(j, s, n->items);
    return infer_jinja_combine(j, n->op, left, infer_jinja_evaluate(j, s, n->items));
}

static value evaluate_comparison(jinja *j, scope *s, const node *n) {
    value left = infer_jinja_evaluate(j, s, n->subject);
    for (const node *link = n->items; link; link = link->next) {
        value right = infer_jinja_evaluate(j, s, link->items);
        if (!infer_jinja_compare(j, link->op, left, right))
            return boolean_value(false);
        left = right;
    }
    return boolean_value(true);
}

static value evaluate_choice(jinja *j, scope *s, const node *n) {
    const node *chosen =
        infer_jinja_is_true(infer_jinja_evaluate(j, s, n->condition)) ? n->subject : n->otherwise;
    return chosen ? infer_jinja_evaluate(j, s, chosen) : UNDEFINED;
}

static value evaluate_plain_call(jinja *j, scope *s, const node *n) {
    return infer_jinja_evaluate_call(j, s, n, NULL);
}

value infer_jinja_evaluate(jinja *j, scope *s, const node *expression) {
    static value (*const evaluators[])(jinja * j, scope * s, const node *n) = {
        [NODE_NAME] = evaluate_name,        [NODE_LIST] = evaluate_list,
        [NODE_TUPLE] = evaluate_list,       [NODE_DICT] = evaluate_dict,
        [NODE_ATTRIBUTE] = evaluate_member, [NODE_ITEM] = evaluate_member,
        [NODE_SLICE] = evaluate_slice,      [NODE_CALL] = evaluate_plain_call,
        [NODE_FILTER] = evaluate_unary,     [NODE_TEST] = evaluate_unary,
        [NODE_NOT] = evaluate_unary,        [NODE_SIGN] = evaluate_unary,
        [NODE_BINARY] = evaluate_binary,    [NODE_COMPARISON] = evaluate_comparison,
        [NODE_CHOICE] = evaluate_choice,
    };
    if (expression->kind == NODE_LITERAL)
        return expression->value;
    uint32_t outer_line = j->line;
    j->line = expression->line;
    descend(j);
    value result = evaluators[expression->kind](j, s, expression);
    ascend(j);
    j->line = outer_line;
    return result;
}
