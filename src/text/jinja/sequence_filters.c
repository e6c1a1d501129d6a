/* Filters that go through the items of their subject. */
#include "text/jinja/builtins.h"
#include "text/jinja/evaluate.h"

/* Follows an `attribute` argument: a key, or a path such as "function.name" or "0.role". */
static value follow(jinja *j, value item, value path, value fallback) {
    if (!is_given(path))
        return item;
    for (size_t at = 0;;) {
        value key = path;
        size_t dot = NOT_FOUND;
        if (path.kind == VALUE_STRING) {
            dot = infer_jinja_find(j, path.string, str_from("."), at);
            key = infer_jinja_path_key(
                j, substring(path.string, at, dot == NOT_FOUND ? path.string.length : dot));
        }
        item = infer_jinja_item(j, item, key);
        if (item.kind == VALUE_UNDEFINED && is_given(fallback))
            item = fallback;
        if (dot == NOT_FOUND)
            return item;
        at = dot + 1;
    }
}

static value comparable(jinja *j, value key, value case_sensitive) {
    if (key.kind != VALUE_STRING || infer_jinja_is_true(case_sensitive))
        return key;
    return string_value(infer_jinja_change_case(j, key.string, CASE_LOWER));
}

static value filter_length(jinja *j, const invocation *call) {
    if (call->self.kind == VALUE_LOOP)
        return infer_jinja_loop_field(j, call->self.loop, str_from("length"));
    return integer_value((int64_t)infer_jinja_length(j, call->self));
}

static value filter_list(jinja *j, const invocation *call) {
    return infer_jinja_list(j, VALUE_LIST, infer_jinja_iterate(j, call->self));
}

static value generator_of(jinja *j, list items) {
    return infer_jinja_generator(j, (value){.kind = VALUE_LIST, .list = &items});
}

static value filter_items(jinja *j, const invocation *call) {
    bool is_undefined = call->self.kind == VALUE_UNDEFINED;
    return generator_of(j,
                        is_undefined ? (list){0} : infer_jinja_pairs(j, infer_jinja_as_dict(j, call->self)));
}

static value filter_first(jinja *j, const invocation *call) {
    if (call->self.kind == VALUE_STRING)
        return infer_jinja_item(j, string_value(call->self.string), integer_value(0));
    if (call->self.kind == VALUE_GENERATOR) {
        value item = infer_jinja_next(j, call->self.generator);
        return item.kind == VALUE_ABSENT ? UNDEFINED : item;
    }
    list items = infer_jinja_iterate(j, call->self);
    return items.length > 0 ? list_at(&items, 0) : UNDEFINED;
}

static value filter_last(jinja *j, const invocation *call) {
    if (call->self.kind == VALUE_STRING)
        return infer_jinja_item(j, call->self, integer_value(-1));
    list items = infer_jinja_iterate(j, call->self);
    return items.length > 0 ? list_at(&items, items.length - 1) : UNDEFINED;
}

static value filter_reverse(jinja *j, const invocation *call) {
    bool is_string = call->self.kind == VALUE_STRING;
    value reversed = infer_jinja_slice(j, is_string ? call->self : filter_list(j, call), ABSENT, ABSENT,
                                       integer_value(-1));
    /* Python cannot walk a generator backward, so it makes a list of one. */
    return is_string || call->self.kind == VALUE_GENERATOR ? reversed : infer_jinja_generator(j, reversed);
}

static value filter_join(jinja *j, const invocation *call) {
    string separator =
        call->args[0].kind == VALUE_ABSENT ? (string){0} : infer_jinja_to_string(j, call->args[0]);
    list items = infer_jinja_iterate(j, call->self);
    string out = {0};
    spend(j, items.length);
    for (size_t i = 0; i < items.length; i++) {
        if (i > 0)
            infer_jinja_append(j, &out, separator);
        infer_jinja_append(j, &out,
                           infer_jinja_to_string(j, follow(j, list_at(&items, i), call->args[1], ABSENT)));
    }
    return string_value(out);
}

static value filter_sum(jinja *j, const invocation *call) {
    value sum = call->args[1].kind == VALUE_ABSENT ? integer_value(0) : call->args[1];
    list items = infer_jinja_iterate(j, call->self);
    spend(j, items.length);
    for (size_t i = 0; i < items.length; i++)
        sum =
            infer_jinja_combine(j, OPERATION_ADD, sum, follow(j, list_at(&items, i), call->args[0], ABSENT));
    return sum;
}

/* ---- map and select ---- */

/* They take anything false, even none, as empty. */
static value generate_if_any(jinja *j, const invocation *call, const builtin *step) {
    return infer_jinja_generate(j, infer_jinja_is_true(call->self) ? call->self : UNDEFINED, step,
                                call->rest);
}

/* Applies the filter or test that the first argument names, with the arguments after it. */
static value apply_named(jinja *j, const builtin *(*find)(str), value item, const dict *arguments) {
    str name = bytes_of(infer_jinja_as_string(j, arguments->entries[0].item));
    const builtin *function = find(name);
    if (!function)
        infer_jinja_fail(j, "the %s '%.*s' is not supported",
                         find == infer_jinja_find_test ? "test" : "filter", STR_ARGS(name));
    spend(j, 4);
    dict rest = arguments_after(arguments, 1);
    descend(j);
    value result = infer_jinja_invoke(j, function, item, &rest);
    ascend(j);
    return result;
}

static value pick_attribute(jinja *j, const invocation *call) {
    return follow(j, call->self, call->args[0], call->args[1]);
}

static value apply_filter(jinja *j, const invocation *call) {
    return apply_named(j, infer_jinja_find_filter, call->self, call->rest);
}

static value filter_map(jinja *j, const invocation *call) {
    static const builtin by_attribute = {"map", pick_attribute, "attribute default?"};
    static const builtin by_filter = {"map", apply_filter, "*"};
    bool names_filter = call->rest->length > 0 && call->rest->entries[0].key.kind == VALUE_ABSENT;
    return generate_if_any(j, call, names_filter ? &by_filter : &by_attribute);
}

enum {
    REJECTS = 1,
    BY_ATTRIBUTE = 2
};

static value select_item(jinja *j, const invocation *call) {
    bool has_path = call->variant & BY_ATTRIBUTE, rejects = call->variant & REJECTS;
    if (has_path && call->rest->length == 0)
        infer_jinja_fail(j, "the name of an attribute is missing");
    dict test = arguments_after(call->rest, has_path);
    value verdict = follow(j, call->self, has_path ? call->rest->entries[0].item : ABSENT, ABSENT);
    if (test.length > 0)
        verdict = apply_named(j, infer_jinja_find_test, verdict, &test);
    return infer_jinja_is_true(verdict) != rejects ? call->self : ABSENT;
}

static value filter_select(jinja *j, const invocation *call) {
    static const builtin steps[] = {
        {"select", select_item, "*", 0},
        {"reject", select_item, "*", REJECTS},
        {"selectattr", select_item, "*", BY_ATTRIBUTE},
        {"rejectattr", select_item, "*", REJECTS | BY_ATTRIBUTE},
    };
    return generate_if_any(j, call, &steps[call->variant]);
}

/* ---- Ordering ---- */

/* The subject's items, each under the key that it is compared by. */
static dict keyed_items(jinja *j, value subject, value path, value fallback, value case_sensitive) {
    list items = infer_jinja_iterate(j, subject);
    dict keyed = {0};
    for (size_t i = 0; i < items.length; i++) {
        value item = list_at(&items, i);
        infer_jinja_put_new(j, &keyed, comparable(j, follow(j, item, path, fallback), case_sensitive), item);
    }
    return keyed;
}

static value values_of(jinja *j, const dict *keyed) {
    return infer_jinja_list(j, VALUE_LIST, infer_jinja_values(j, keyed));
}

/* The attribute may name several paths, between commas. */
static value sort_key(jinja *j, value item, value paths, value case_sensitive) {
    list keys = {0};
    while (paths.kind == VALUE_STRING) {
        size_t comma = infer_jinja_find(j, paths.string, str_from(","), 0);
        if (comma == NOT_FOUND)
            break;
        value key = follow(j, item, string_value(substring(paths.string, 0, comma)), ABSENT);
        infer_jinja_push(j, &keys, comparable(j, key, case_sensitive));
        paths.string = substring(paths.string, comma + 1, paths.string.length);
    }
    infer_jinja_push(j, &keys, comparable(j, follow(j, item, paths, ABSENT), case_sensitive));
    return infer_jinja_list(j, VALUE_LIST, keys);
}

static value filter_sort(jinja *j, const invocation *call) {
    list items = infer_jinja_iterate(j, call->self);
    dict keyed = {0};
    for (size_t i = 0; i < items.length; i++) {
        value item = list_at(&items, i);
        infer_jinja_put_new(j, &keyed, sort_key(j, item, call->args[2], call->args[1]), item);
    }
    infer_jinja_sort(j, &keyed, infer_jinja_is_true(call->args[0]));
    return values_of(j, &keyed);
}

static value filter_dictsort(jinja *j, const invocation *call) {
    value by = call->args[1];
    if (by.kind != VALUE_ABSENT && !is_text(by, "key") && !is_text(by, "value"))
        infer_jinja_fail(j, "'dictsort' sorts by key or by value");
    value pairs = infer_jinja_list(j, VALUE_LIST, infer_jinja_pairs(j, infer_jinja_as_dict(j, call->self)));
    dict keyed = keyed_items(j, pairs, integer_value(is_text(by, "value")), ABSENT, call->args[0]);
    infer_jinja_sort(j, &keyed, infer_jinja_is_true(call->args[2]));
    return values_of(j, &keyed);
}

static value keep_if_new(jinja *j, const invocation *call) {
    value key = comparable(j, follow(j, call->self, call->args[2], ABSENT), call->args[1]);
    dict *seen = infer_jinja_as_dict(j, call->args[0]);
    if (infer_jinja_lookup(j, seen, key))
        return ABSENT;
    infer_jinja_put_new(j, seen, key, NONE);
    return call->self;
}

static value filter_unique(jinja *j, const invocation *call) {
    static const builtin step = {"unique", keep_if_new, "seen case_sensitive attribute"};
    entry arguments[] = {{ABSENT, infer_jinja_dict(j)}, {ABSENT, call->args[0]}, {ABSENT, call->args[1]}};
    return infer_jinja_generate(j, call->self, &step, &(dict){arguments, COUNT(arguments)});
}

static value filter_extreme(jinja *j, const invocation *call) {
    dict keyed = keyed_items(j, call->self, call->args[1], ABSENT, call->args[0]);
    const entry *best = NULL;
    for (size_t i = 0; i < keyed.length; i++)
        if (!best || infer_jinja_order(j, keyed.entries[i].key, best->key) == (ordering)call->variant)
            best = &keyed.entries[i];
    return best ? best->item : UNDEFINED;
}

/* ---- Grouping ---- */

static value filter_groupby(jinja *j, const invocation *call) {
    dict keyed = keyed_items(j, call->self, call->args[0], call->args[1], call->args[2]);
    infer_jinja_sort(j, &keyed, false);
    list groups = {0};
    for (size_t start = 0, end = 0; start < keyed.length; start = end) {
        do
            end++;
        while (end < keyed.length && infer_jinja_equal(j, keyed.entries[start].key, keyed.entries[end].key));
        dict members = {keyed.entries + start, end - start};
        value grouper = follow(j, keyed.entries[start].item, call->args[0], call->args[1]);
        value group = infer_jinja_pair(j, grouper, values_of(j, &members));
        group.is_group = true;
        infer_jinja_push(j, &groups, group);
    }
    return infer_jinja_list(j, VALUE_LIST, groups);
}

/* `batch` fixes the size of the parts, and `slice` their number. Both can fill up the short ones. */
static value filter_divide(jinja *j, const invocation *call) {
    list items = infer_jinja_iterate(j, call->self), parts = {0};
    if (infer_jinja_as_integer(j, call->args[0]) < 1)
        infer_jinja_fail(j, "expected a positive count");
    bool is_batch = call->variant;
    size_t count = (size_t)call->args[0].integer;
    size_t n_parts = is_batch ? (items.length + count - 1) / count : count;
    size_t full_size = is_batch ? count : items.length / count + 1;
    size_t n_full = is_batch ? n_parts : items.length % count;
    for (size_t i = 0, start = 0; i < n_parts; i++) {
        size_t size = full_size - (i >= n_full), n_left = items.length - start;
        list part = sublist(items, start, start + (size < n_left ? size : n_left));
        start += part.length;
        while (is_given(call->args[1]) && part.length < full_size)
            infer_jinja_push(j, &part, call->args[1]);
        infer_jinja_push(j, &parts, infer_jinja_list(j, VALUE_LIST, part));
    }
    return generator_of(j, parts);
}

const builtin infer_jinja_sequence_filters[] = {
    {"batch", filter_divide, "linecount fill_with?", true},
    {"count", filter_length, ""},
    {"dictsort", filter_dictsort, "case_sensitive? by? reverse?"},
    {"first", filter_first, ""},
    {"groupby", filter_groupby, "attribute default? case_sensitive?"},
    {"items", filter_items, ""},
    {"join", filter_join, "d? attribute?"},
    {"last", filter_last, ""},
    {"length", filter_length, ""},
    {"list", filter_list, ""},
    {"map", filter_map, "*"},
    {"max", filter_extreme, "case_sensitive? attribute?", ORDER_GREATER},
    {"min", filter_extreme, "case_sensitive? attribute?", ORDER_LESS},
    {"random"},
    {"reject", filter_select, "*", REJECTS},
    {"rejectattr", filter_select, "*", REJECTS | BY_ATTRIBUTE},
    {"reverse", filter_reverse, ""},
    {"select", filter_select, "*"},
    {"selectattr", filter_select, "*", BY_ATTRIBUTE},
    {"slice", filter_divide, "slices fill_with?", false},
    {"sort", filter_sort, "reverse? case_sensitive? attribute?"},
    {"sum", filter_sum, "attribute? start?"},
    {"unique", filter_unique, "case_sensitive? attribute?"},
    {0},
};
