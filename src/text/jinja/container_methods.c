/* The methods of lists, dicts and loops. Transformers' sandbox refuses those that change their owner, but
 * templates written for other runtimes rely on them. */
#include "text/jinja/builtins.h"
#include "text/jinja/evaluate.h"

/* ---- Lists ---- */

static value list_count(jinja *j, const invocation *call) {
    int64_t count = 0;
    for (size_t i = 0; i < call->self.list->length; i++)
        count += infer_jinja_equal(j, list_at(call->self.list, i), call->args[0]);
    return integer_value(count);
}

static value list_index(jinja *j, const invocation *call) {
    value indices = infer_jinja_list(j, VALUE_RANGE, (list){.step = 1, .length = call->self.list->length});
    const list *searched = infer_jinja_slice(j, indices, call->args[1], call->args[2], ABSENT).list;
    for (size_t i = 0; i < searched->length; i++)
        if (infer_jinja_equal(j, list_at(call->self.list, (size_t)searched->first + i), call->args[0]))
            return list_at(searched, i);
    infer_jinja_fail(j, "the item is not in the list");
}

static value list_copy(jinja *j, const invocation *call) {
    return infer_jinja_list(j, VALUE_LIST, *call->self.list);
}

static value list_append(jinja *j, const invocation *call) {
    infer_jinja_push(j, call->self.list, call->args[0]);
    return NONE;
}

static value list_extend(jinja *j, const invocation *call) {
    infer_jinja_push_all(j, call->self.list, infer_jinja_iterate(j, call->args[0]));
    return NONE;
}

static value list_insert(jinja *j, const invocation *call) {
    value index = integer_value(infer_jinja_as_integer(j, call->args[0]));
    list old = *call->self.list, *items = call->self.list;
    size_t at = infer_jinja_slice(j, call->self, ABSENT, index, ABSENT).list->length;
    *items = sublist(old, 0, at);
    infer_jinja_push(j, items, call->args[1]);
    infer_jinja_push_all(j, items, sublist(old, at, old.length));
    return NONE;
}

static value remove_at(jinja *j, list *items, int64_t index) {
    list old = *items;
    if (index < 0)
        index += (int64_t)old.length;
    if (index < 0 || (size_t)index >= old.length)
        infer_jinja_fail(j, "the list has no such item to pop");
    list after = sublist(old, (size_t)index + 1, old.length);
    *items = index == 0 ? after : sublist(old, 0, (size_t)index);
    if (index > 0)
        infer_jinja_push_all(j, items, after);
    return list_at(&old, (size_t)index);
}

static value list_pop(jinja *j, const invocation *call) {
    return remove_at(j, call->self.list, infer_jinja_integer_or(j, call->args[0], -1));
}

static value list_remove(jinja *j, const invocation *call) {
    remove_at(j, call->self.list, list_index(j, call).integer);
    return NONE;
}

static value list_reverse(jinja *j, const invocation *call) {
    *call->self.list = *infer_jinja_slice(j, call->self, ABSENT, ABSENT, integer_value(-1)).list;
    return NONE;
}

static value list_sort(jinja *j, const invocation *call) {
    if (is_given(call->args[0]))
        infer_jinja_unsupported(j, "sorting by a function");
    dict keyed = {0};
    for (size_t i = 0; i < call->self.list->length; i++)
        infer_jinja_put_new(j, &keyed, list_at(call->self.list, i), list_at(call->self.list, i));
    infer_jinja_sort(j, &keyed, infer_jinja_is_true(call->args[1]));
    *call->self.list = infer_jinja_values(j, &keyed);
    return NONE;
}

static value list_clear(jinja *j, const invocation *call) {
    (void)j;
    call->self.list->length = 0;
    return NONE;
}

const builtin infer_jinja_list_methods[] = {
    {"append", list_append, "item", .changes_owner = true},
    {"clear", list_clear, "", .changes_owner = true},
    {"copy", list_copy, ""},
    {"count", list_count, "item"},
    {"extend", list_extend, "iterable", .changes_owner = true},
    {"index", list_index, "item start? stop?"},
    {"insert", list_insert, "index item", .changes_owner = true},
    {"pop", list_pop, "index?", .changes_owner = true},
    {"remove", list_remove, "item", .changes_owner = true},
    {"reverse", list_reverse, "", .changes_owner = true},
    {"sort", list_sort, "key? reverse?", .changes_owner = true},
    {0},
};

const builtin infer_jinja_tuple_methods[] = {
    {"count", list_count, "item"},
    {"index", list_index, "item start? stop?"},
    {0},
};

/* ---- Dicts ---- */

static value dict_get(jinja *j, const invocation *call) {
    const value *found = infer_jinja_lookup(j, call->self.dict, call->args[0]);
    return found ? *found : call->args[1].kind == VALUE_ABSENT ? NONE : call->args[1];
}

static value dict_view(jinja *j, const invocation *call) {
    list items = call->variant == VIEW_KEYS     ? infer_jinja_iterate(j, call->self)
                 : call->variant == VIEW_VALUES ? infer_jinja_values(j, call->self.dict)
                                                : infer_jinja_pairs(j, call->self.dict);
    value view = infer_jinja_list(j, VALUE_VIEW, items);
    view.view_part = (uint8_t)call->variant;
    return view;
}

static value dict_fromkeys(jinja *j, const invocation *call) {
    list keys = infer_jinja_iterate(j, call->args[0]);
    value made = infer_jinja_dict(j);
    for (size_t i = 0; i < keys.length; i++)
        infer_jinja_put(j, made.dict, list_at(&keys, i),
                        call->args[1].kind == VALUE_ABSENT ? NONE : call->args[1]);
    return made;
}

static value dict_copy(jinja *j, const invocation *call) {
    value copy = infer_jinja_dict(j);
    infer_jinja_update(j, copy.dict, call->self);
    return copy;
}

static value dict_update(jinja *j, const invocation *call) {
    infer_jinja_put_arguments(j, call->self.dict, call->rest);
    return NONE;
}

static value dict_setdefault(jinja *j, const invocation *call) {
    value item = dict_get(j, call);
    infer_jinja_put(j, call->self.dict, call->args[0], item);
    return item;
}

static value dict_pop(jinja *j, const invocation *call) {
    dict *d = call->self.dict;
    const value *found = infer_jinja_lookup(j, d, call->args[0]);
    if (!found && call->args[1].kind == VALUE_ABSENT)
        infer_jinja_fail(j, "the dict has no such key to pop");
    value item = found ? *found : call->args[1];
    size_t n_kept = 0;
    spend(j, d->length);
    for (size_t i = 0; i < d->length; i++)
        if (&d->entries[i].item != found)
            d->entries[n_kept++] = d->entries[i];
    d->length = n_kept;
    return item;
}

static value dict_popitem(jinja *j, const invocation *call) {
    dict *d = call->self.dict;
    if (d->length == 0)
        infer_jinja_fail(j, "the dict has no item to pop");
    const entry *last = &d->entries[--d->length];
    return infer_jinja_pair(j, last->key, last->item);
}

static value dict_clear(jinja *j, const invocation *call) {
    (void)j;
    call->self.dict->length = 0;
    return NONE;
}

const builtin infer_jinja_dict_methods[] = {
    {"clear", dict_clear, "", .changes_owner = true},
    {"copy", dict_copy, ""},
    {"fromkeys", dict_fromkeys, "iterable value?"},
    {"get", dict_get, "key default?"},
    {"items", dict_view, "", VIEW_ITEMS},
    {"keys", dict_view, "", VIEW_KEYS},
    {"pop", dict_pop, "key default?", .changes_owner = true},
    {"popitem", dict_popitem, "", .changes_owner = true},
    {"setdefault", dict_setdefault, "key default?", .changes_owner = true},
    {"update", dict_update, "*", .changes_owner = true},
    {"values", dict_view, "", VIEW_VALUES},
    {0},
};

/* ---- Loops ---- */

static value loop_cycle(jinja *j, const invocation *call) {
    if (call->rest->length == 0)
        infer_jinja_fail(j, "'cycle' needs something to cycle through");
    return call->rest->entries[call->self.loop->index % call->rest->length].item;
}

static value loop_changed(jinja *j, const invocation *call) {
    value previous = call->self.loop->last_comparison;
    value now = infer_jinja_list(j, VALUE_TUPLE, infer_jinja_unnamed_arguments(j, call->rest));
    call->self.loop->last_comparison = now;
    return boolean_value(!infer_jinja_equal(j, previous, now));
}

const builtin infer_jinja_loop_methods[] = {
    {"changed", loop_changed, "*"},
    {"cycle", loop_cycle, "*"},
    {0},
};
