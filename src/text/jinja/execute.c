/* Statements, and the scopes, loops and macros that they make. */
#include "text/jinja/evaluate.h"

typedef enum flow {
    FLOW_ONWARD,
    FLOW_BREAK,
    FLOW_CONTINUE
} flow;

static flow execute(jinja *j, scope *s, const node *statements, string *out);

/* ---- Scopes: reused, so that iterations and calls leave no garbage in the arena ---- */

static scope *open_scope(jinja *j, scope *parent) {
    scope *s = j->spare_scopes;
    if (s)
        j->spare_scopes = s->parent;
    else
        s = infer_jinja_alloc(j, 1, sizeof *s);
    s->variables.length = 0;
    s->parent = parent;
    return s;
}

static void close_scope(jinja *j, scope *s) {
    if (!s->is_captured) {
        s->parent = j->spare_scopes;
        j->spare_scopes = s;
    }
}

static scope *capture(scope *s) {
    for (scope *outer = s; outer && !outer->is_captured; outer = outer->parent)
        outer->is_captured = true;
    return s;
}

static flow execute_in_new_scope(jinja *j, scope *parent, const node *statements, string *out) {
    scope *s = open_scope(j, parent);
    flow result = execute(j, s, statements, out);
    close_scope(j, s);
    return result;
}

static void assign(jinja *j, scope *s, const node *target, value v) {
    if (target->kind == NODE_NAME) {
        infer_jinja_put(j, &s->variables, target->value, v);
    } else if (target->kind == NODE_ATTRIBUTE) {
        value object = infer_jinja_evaluate(j, s, target->subject);
        if (object.kind != VALUE_NAMESPACE)
            infer_jinja_fail_kind(j, object, "a namespace");
        infer_jinja_put(j, object.dict, target->value, v);
    } else {
        list items = infer_jinja_iterate(j, v);
        const node *part = target->items;
        size_t count = 0;
        descend(j);
        for (; part && count < items.length; part = part->next)
            assign(j, s, part, list_at(&items, count++));
        ascend(j);
        if (part || count < items.length)
            infer_jinja_fail(j, "too %s values to unpack", part ? "few" : "many");
    }
}

/* ---- Loops ---- */

static bool passes_condition(jinja *j, const loop *l, value item) {
    descend(j);
    scope *s = open_scope(j, l->outer);
    assign(j, s, l->statement->target, item);
    bool passes = infer_jinja_is_true(infer_jinja_evaluate(j, s, l->statement->condition));
    close_scope(j, s);
    ascend(j);
    return passes;
}

static bool has_item(jinja *j, loop *l, size_t index) {
    while (index >= l->items.length && l->untried) {
        value item = infer_jinja_next(j, l->untried);
        if (item.kind == VALUE_ABSENT)
            l->untried = NULL;
        else if (!l->statement->condition || passes_condition(j, l, item))
            infer_jinja_push(j, &l->items, item);
    }
    return index < l->items.length;
}

static int64_t count_items(jinja *j, loop *l) {
    has_item(j, l, SIZE_MAX);
    return (int64_t)l->items.length;
}

value infer_jinja_loop_field(jinja *j, loop *l, str name) {
    int64_t index = (int64_t)l->index;
    if (str_is(name, "index0") || str_is(name, "index"))
        return integer_value(index + str_is(name, "index"));
    if (str_is(name, "first"))
        return boolean_value(index == 0);
    if (str_is(name, "last"))
        return boolean_value(!has_item(j, l, l->index + 1));
    if (str_is(name, "previtem"))
        return index > 0 && l->index <= l->items.length ? list_at(&l->items, l->index - 1) : ABSENT;
    if (str_is(name, "nextitem"))
        return has_item(j, l, l->index + 1) ? list_at(&l->items, l->index + 1) : ABSENT;
    if (str_is(name, "length"))
        return integer_value(count_items(j, l));
    if (str_is(name, "revindex0") || str_is(name, "revindex"))
        return integer_value(count_items(j, l) - index - str_is(name, "revindex0"));
    if (str_is(name, "depth0") || str_is(name, "depth"))
        return integer_value(l->depth + str_is(name, "depth"));
    return ABSENT;
}

/* As in Python, a loop goes on over what its body has made of the list. `before` is the list at the start. */
static void follow_changes(jinja *j, loop *l, const list *now, const list *before) {
    if (!l->statement->condition)
        l->items = *now;
    else if (memcmp(now, before, sizeof *now) != 0)
        infer_jinja_unsupported(j, "changing the list of a loop that has a condition");
}

static flow run_loop(jinja *j, scope *outer, const node *n, value iterable, int depth, string *out) {
    /* A body that names the loop may keep it. The others leave no garbage, however deep in a search. */
    loop unnamed, *l = n->names_loop ? infer_jinja_alloc(j, 1, sizeof *l) : &unnamed;
    *l = (loop){n, n->condition || n->is_recursive ? capture(outer) : NULL, .depth = depth};
    if (n->condition || iterable.kind == VALUE_GENERATOR)
        l->untried = infer_jinja_generator(j, iterable).generator;
    else
        l->items = infer_jinja_iterate(j, iterable);
    list before = iterable.kind == VALUE_LIST ? *iterable.list : (list){0};
    /* In jinja2, `else` runs unless some iteration reached the end of the body. */
    bool reached_end = false;
    flow result = FLOW_ONWARD;
    descend(j);
    for (size_t i = 0; result != FLOW_BREAK && has_item(j, l, i); i++) {
        l->index = i;
        scope *s = open_scope(j, outer);
        if (n->names_loop)
            infer_jinja_put_new(j, &s->variables, n->value, (value){.kind = VALUE_LOOP, .loop = l});
        assign(j, s, n->target, list_at(&l->items, i));
        result = execute(j, s, n->body, out);
        reached_end |= result == FLOW_ONWARD;
        close_scope(j, s);
        if (iterable.kind == VALUE_LIST && result != FLOW_BREAK)
            follow_changes(j, l, iterable.list, &before);
    }
    result = reached_end ? FLOW_ONWARD : execute_in_new_scope(j, outer, n->otherwise, out);
    ascend(j);
    return result;
}

string infer_jinja_call_loop(jinja *j, const loop *l, const dict *arguments) {
    if (!l->statement->is_recursive || arguments->length != 1)
        infer_jinja_fail(j, "only a loop marked 'recursive' can be called, with one argument");
    string out = {0};
    run_loop(j, l->outer, l->statement, arguments->entries[0].item, l->depth + 1, &out);
    return out;
}

/* ---- Macros ---- */

static void bind_extra_argument(jinja *j, scope *s, const node *macro, const entry *argument, list *varargs,
                                dict *kwargs) {
    str name = bytes_of(macro->value.string);
    if (argument->key.kind == VALUE_ABSENT) {
        if (!macro->takes_varargs)
            infer_jinja_fail(j, "too many arguments for '%.*s'", STR_ARGS(name));
        infer_jinja_push(j, varargs, argument->item);
    } else if (macro->takes_caller && is_text(argument->key, "caller")) {
        infer_jinja_put(j, &s->variables, argument->key, argument->item);
    } else if (kwargs) {
        infer_jinja_put(j, kwargs, argument->key, argument->item);
    } else {
        infer_jinja_fail(j, "unexpected argument '%.*s' for '%.*s'", STR_ARGS(bytes_of(argument->key.string)),
                         STR_ARGS(name));
    }
}

/* Makes the parameters the first variables of the scope. Those without an argument stay ABSENT. */
static void bind_arguments(jinja *j, scope *s, const node *macro, const dict *arguments) {
    for (const node *parameter = macro->items; parameter; parameter = parameter->next)
        infer_jinja_put_new(j, &s->variables, parameter->value, ABSENT);
    size_t n_parameters = s->variables.length;
    list varargs = {0};
    value kwargs = macro->takes_kwargs ? infer_jinja_dict(j) : ABSENT;
    for (size_t i = 0; i < arguments->length; i++) {
        const entry *argument = &arguments->entries[i];
        value *slot = argument->key.kind != VALUE_ABSENT ? infer_jinja_lookup(j, &s->variables, argument->key)
                      : i < n_parameters                 ? &s->variables.entries[i].item
                                                         : NULL;
        if (slot && slot->kind == VALUE_ABSENT)
            *slot = argument->item;
        else
            bind_extra_argument(j, s, macro, argument, &varargs, macro->takes_kwargs ? kwargs.dict : NULL);
    }
    if (macro->takes_caller && !infer_jinja_lookup_name(j, &s->variables, str_from("caller")))
        infer_jinja_put_new(j, &s->variables, infer_jinja_text(j, "caller"), ABSENT); /* hides an outer one */
    if (macro->takes_varargs)
        infer_jinja_put_new(j, &s->variables, infer_jinja_text(j, "varargs"),
                            infer_jinja_list(j, VALUE_TUPLE, varargs));
    if (macro->takes_kwargs)
        infer_jinja_put_new(j, &s->variables, infer_jinja_text(j, "kwargs"), kwargs);
}

static void bind_defaults(jinja *j, scope *s, const node *macro) {
    size_t i = 0;
    for (const node *parameter = macro->items; parameter; parameter = parameter->next, i++) {
        value *slot = &s->variables.entries[i].item; /* an expression adds no variables, so it stays put */
        if (slot->kind == VALUE_ABSENT)
            *slot = parameter->subject ? infer_jinja_evaluate(j, s, parameter->subject)
                                       : undefined_value(parameter->value);
    }
}

string infer_jinja_call_macro(jinja *j, const node *definition, scope *outer, const dict *arguments) {
    scope *s = open_scope(j, outer);
    bind_arguments(j, s, definition, arguments);
    bind_defaults(j, s, definition);
    string out = {0};
    execute(j, s, definition->body, &out);
    close_scope(j, s);
    return out;
}

static value macro_value(const node *definition, scope *s) {
    return (value){.kind = VALUE_MACRO, .macro = {definition, capture(s)}};
}

/* ---- Statements ---- */

static void print(jinja *j, string *out, value v) {
    infer_jinja_append(j, out, infer_jinja_to_string(j, v));
}

static flow execute_print(jinja *j, scope *s, const node *n, string *out) {
    print(j, out, infer_jinja_evaluate(j, s, n->subject));
    return FLOW_ONWARD;
}

static flow execute_do(jinja *j, scope *s, const node *n, string *out) {
    (void)out;
    infer_jinja_evaluate(j, s, n->subject);
    return FLOW_ONWARD;
}

static flow execute_if(jinja *j, scope *s, const node *n, string *out) {
    while (!infer_jinja_is_true(infer_jinja_evaluate(j, s, n->condition))) {
        spend(j, 1);
        n = n->otherwise;
        if (!n || n->kind != NODE_IF || n->next)
            return execute(j, s, n, out);
    }
    return execute(j, s, n->body, out);
}

static flow execute_for(jinja *j, scope *s, const node *n, string *out) {
    return run_loop(j, s, n, infer_jinja_evaluate(j, s, n->subject), 0, out);
}

static flow execute_set(jinja *j, scope *s, const node *n, string *out) {
    (void)out;
    if (n->kind == NODE_MACRO)
        infer_jinja_put(j, &s->variables, n->value, macro_value(n, s));
    else
        assign(j, s, n->target, infer_jinja_evaluate(j, s, n->subject));
    return FLOW_ONWARD;
}

static flow execute_block(jinja *j, scope *s, const node *n, string *out) {
    string text = {0};
    scope *inner = open_scope(j, s);
    flow result = execute(j, inner, n->body, &text);
    value filtered = result == FLOW_ONWARD ? infer_jinja_filter_block(j, inner, n->subject, text) : ABSENT;
    close_scope(j, inner);
    if (result != FLOW_ONWARD)
        return result;
    if (n->target)
        assign(j, s, n->target, filtered);
    else
        print(j, out, filtered);
    return FLOW_ONWARD;
}

static flow execute_with(jinja *j, scope *outer, const node *n, string *out) {
    scope *s = open_scope(j, outer);
    for (const node *set = n->items; set; set = set->next)
        assign(j, s, set->target, infer_jinja_evaluate(j, outer, set->subject));
    flow result = execute(j, s, n->body, out);
    close_scope(j, s);
    return result;
}

static flow execute_call_block(jinja *j, scope *s, const node *n, string *out) {
    value caller = macro_value(n, s);
    print(j, out, infer_jinja_evaluate_call(j, s, n->subject, &caller));
    return FLOW_ONWARD;
}

static flow execute(jinja *j, scope *s, const node *statements, string *out) {
    static flow (*const executors[])(jinja * j, scope * s, const node *n, string *out) = {
        [NODE_PRINT] = execute_print, [NODE_IF] = execute_if,
        [NODE_FOR] = execute_for,     [NODE_SET] = execute_set,
        [NODE_BLOCK] = execute_block, [NODE_WITH] = execute_with,
        [NODE_MACRO] = execute_set,   [NODE_CALL_BLOCK] = execute_call_block,
        [NODE_DO] = execute_do,
    };
    flow result = FLOW_ONWARD;
    descend(j);
    for (const node *n = statements; n && result == FLOW_ONWARD; n = n->next) {
        j->line = n->line;
        spend(j, 1);
        if (n->kind == NODE_BREAK || n->kind == NODE_CONTINUE)
            result = n->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
        else
            result = executors[n->kind](j, s, n, out);
    }
    ascend(j);
    return result;
}

string infer_jinja_render(jinja *j, const node *statements, dict variables) {
    j->pending_arguments = infer_jinja_dict(j).dict;
    scope *top = open_scope(j, NULL);
    top->variables = variables;
    string out = {0};
    execute(j, top, statements, &out);
    return out;
}
