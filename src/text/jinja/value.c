#include "text/jinja/value.h"

value infer_jinja_text(jinja *j, const char *text) {
    return string_value(infer_jinja_string(j, str_from(text), FROM_TEMPLATE));
}

/* ---- Lists ---- */

value infer_jinja_list(jinja *j, value_kind kind, list items) {
    value made = {.kind = kind, .list = infer_jinja_alloc(j, 1, sizeof items)};
    *made.list = items;
    return made;
}

static void make_room(jinja *j, list *items, size_t n_more) {
    list_store *store = items->store;
    if (store && items->step == 1 && (size_t)items->first + items->length == store->n_used &&
        n_more <= store->capacity - store->n_used)
        return;
    size_t capacity = 2 * items->length + (n_more < 2 ? 2 : n_more);
    store = infer_jinja_alloc(j, 1 + capacity, sizeof(value)); /* the header fits in one item */
    store->capacity = capacity;
    spend(j, items->length);
    for (; store->n_used < items->length; store->n_used++)
        store->items[store->n_used] = list_at(items, store->n_used);
    *items = (list){store, 0, 1, items->length};
}

void infer_jinja_push(jinja *j, list *items, value item) {
    spend(j, 1);
    make_room(j, items, 1);
    items->store->items[items->store->n_used++] = item;
    items->length++;
}

void infer_jinja_push_all(jinja *j, list *items, list more) {
    if (more.length > 0)
        make_room(j, items, more.length);
    for (size_t i = 0; i < more.length; i++)
        infer_jinja_push(j, items, list_at(&more, i));
}

value infer_jinja_pair(jinja *j, value first, value second) {
    list items = {0};
    infer_jinja_push(j, &items, first);
    infer_jinja_push(j, &items, second);
    return infer_jinja_list(j, VALUE_TUPLE, items);
}

/* ---- Dicts: searched in order, since those of a conversation have a handful of keys ---- */

value infer_jinja_dict(jinja *j) {
    return (value){.kind = VALUE_DICT, .dict = infer_jinja_alloc(j, 1, sizeof(dict))};
}

static bool same_bytes(jinja *j, str a, str b) {
    if (a.length != b.length)
        return false;
    spend(j, a.length / JINJA_BYTES_PER_STEP);
    return str_equal(a, b);
}

value *infer_jinja_lookup_name(jinja *j, const dict *d, str name) {
    spend(j, d->length / 8);
    for (size_t i = 0; i < d->length; i++) {
        entry *e = &d->entries[i];
        if (e->key.kind == VALUE_STRING && same_bytes(j, bytes_of(e->key.string), name))
            return &e->item;
    }
    return NULL;
}

value *infer_jinja_lookup(jinja *j, const dict *d, value key) {
    if (key.kind == VALUE_STRING)
        return infer_jinja_lookup_name(j, d, bytes_of(key.string));
    for (size_t i = 0; i < d->length; i++)
        if (infer_jinja_equal(j, d->entries[i].key, key))
            return &d->entries[i].item;
    return NULL;
}

void infer_jinja_put_new(jinja *j, dict *d, value key, value item) {
    spend(j, 1);
    if (d->length == d->capacity) {
        d->capacity = d->capacity ? 2 * d->capacity : 4;
        entry *grown = infer_jinja_alloc(j, d->capacity, sizeof *grown);
        if (d->length > 0)
            memcpy(grown, d->entries, d->length * sizeof *grown);
        d->entries = grown;
    }
    d->entries[d->length++] = (entry){key, item};
}

void infer_jinja_put(jinja *j, dict *d, value key, value item) {
    value *old = infer_jinja_lookup(j, d, key);
    if (old)
        *old = item;
    else
        infer_jinja_put_new(j, d, key, item);
}

list infer_jinja_values(jinja *j, const dict *d) {
    list items = {0};
    for (size_t i = 0; i < d->length; i++)
        infer_jinja_push(j, &items, d->entries[i].item);
    return items;
}

list infer_jinja_pairs(jinja *j, const dict *d) {
    list pairs = {0};
    for (size_t i = 0; i < d->length; i++)
        infer_jinja_push(j, &pairs, infer_jinja_pair(j, d->entries[i].key, d->entries[i].item));
    return pairs;
}

dict infer_jinja_entries(jinja *j, value dict_or_pairs) {
    infer_jinja_require_defined(j, dict_or_pairs);
    list pairs = dict_or_pairs.kind == VALUE_DICT ? infer_jinja_pairs(j, dict_or_pairs.dict)
                                                  : infer_jinja_iterate(j, dict_or_pairs);
    dict entries = {0};
    for (size_t i = 0; i < pairs.length; i++) {
        list pair = infer_jinja_iterate(j, list_at(&pairs, i));
        if (pair.length != 2)
            infer_jinja_fail(j, "expected a key and a value, found %zu items", pair.length);
        infer_jinja_put_new(j, &entries, list_at(&pair, 0), list_at(&pair, 1));
    }
    return entries;
}

void infer_jinja_update(jinja *j, dict *d, value dict_or_pairs) {
    dict more = infer_jinja_entries(j, dict_or_pairs);
    for (size_t i = 0; i < more.length; i++)
        infer_jinja_put(j, d, more.entries[i].key, more.entries[i].item);
}

/* ---- Conversions ---- */

const char *infer_jinja_kind_name(value v) {
    static const char *const names[] = {
        [VALUE_ABSENT] = "nothing",     [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "none",          [VALUE_BOOLEAN] = "a boolean",
        [VALUE_INTEGER] = "an integer", [VALUE_FLOAT] = "a float",
        [VALUE_STRING] = "a string",    [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",      [VALUE_RANGE] = "a range",
        [VALUE_VIEW] = "a dict view",   [VALUE_GENERATOR] = "a generator",
        [VALUE_DICT] = "a dict",        [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",        [VALUE_MACRO] = "a macro",
        [VALUE_BUILTIN] = "a function",
    };
    return names[v.kind];
}

void infer_jinja_require_defined(jinja *j, value v) {
    if (v.kind != VALUE_UNDEFINED)
        return;
    if (v.string.length == 0)
        infer_jinja_fail(j, "used an item that does not exist");
    infer_jinja_fail(j, "'%.*s' is undefined", STR_ARGS(bytes_of(v.string)));
}

void infer_jinja_fail_kind(jinja *j, value found, const char *expected) {
    infer_jinja_require_defined(j, found);
    infer_jinja_fail(j, "expected %s, found %s", expected, infer_jinja_kind_name(found));
}

string infer_jinja_as_string(jinja *j, value v) {
    if (v.kind != VALUE_STRING)
        infer_jinja_fail_kind(j, v, "a string");
    return v.string;
}

int64_t infer_jinja_as_integer(jinja *j, value v) {
    if (!is_integral(v))
        infer_jinja_fail_kind(j, v, "an integer");
    return v.integer;
}

int64_t infer_jinja_integer_or(jinja *j, value v, int64_t unless_given) {
    return is_given(v) ? infer_jinja_as_integer(j, v) : unless_given;
}

dict *infer_jinja_as_dict(jinja *j, value v) {
    if (v.kind != VALUE_DICT)
        infer_jinja_fail_kind(j, v, "a dict");
    return v.dict;
}

list infer_jinja_iterate(jinja *j, value v) {
    list items = {0};
    if (has_list(v)) {
        items = *v.list;
    } else if (v.kind == VALUE_GENERATOR) {
        items = infer_jinja_read_all(j, v.generator);
    } else if (v.kind == VALUE_DICT) {
        for (size_t i = 0; i < v.dict->length; i++)
            infer_jinja_push(j, &items, v.dict->entries[i].key);
    } else if (v.kind == VALUE_STRING) {
        spend_bytes(j, v.string.length);
        make_room(j, &items, infer_jinja_count_characters(j, v.string));
        for (size_t at = 0, end; at < v.string.length; at = end) {
            end = infer_jinja_character_end(v.string, at);
            infer_jinja_push(j, &items, string_value(substring(v.string, at, end)));
        }
    } else if (v.kind != VALUE_UNDEFINED) {
        infer_jinja_fail_kind(j, v, "something to iterate over");
    }
    return items;
}

size_t infer_jinja_length(jinja *j, value v) {
    if (has_list(v))
        return v.list->length;
    switch (v.kind) {
    case VALUE_UNDEFINED: return 0;
    case VALUE_STRING: return infer_jinja_count_characters(j, v.string);
    case VALUE_GENERATOR: return infer_jinja_count_unread(j, v.generator);
    case VALUE_DICT: return v.dict->length;
    default: infer_jinja_fail_kind(j, v, "something with a length");
    }
}

bool infer_jinja_is_true(value v) {
    switch (v.kind) {
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_NONE: return false;
    case VALUE_BOOLEAN:
    case VALUE_INTEGER: return v.integer != 0;
    case VALUE_FLOAT: return v.real != 0;
    case VALUE_STRING: return v.string.length > 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE:
    case VALUE_VIEW: return v.list->length > 0;
    case VALUE_DICT: return v.dict->length > 0;
    default: return true;
    }
}

/* ---- Comparisons ---- */

static ordering order_reals(long double a, long double b) {
    return a < b ? ORDER_LESS : a > b ? ORDER_GREATER : a == b ? ORDER_EQUAL : ORDER_NONE;
}

/* A long double holds every integer and every float exactly. */
static ordering order_numbers(value a, value b) {
    return order_reals(a.kind == VALUE_FLOAT ? a.real : (long double)a.integer,
                       b.kind == VALUE_FLOAT ? b.real : (long double)b.integer);
}

static size_t count_equal_items(jinja *j, const list *a, const list *b) {
    size_t count = 0;
    descend(j);
    while (count < a->length && count < b->length &&
           infer_jinja_equal(j, list_at(a, count), list_at(b, count)))
        count++;
    ascend(j);
    return count;
}

static bool equal_lists(jinja *j, const list *a, const list *b) {
    return a == b || (a->length == b->length && count_equal_items(j, a, b) == a->length);
}

/* Keys and items compare as sets, and values only with themselves. */
static bool equal_views(jinja *j, value a, value b) {
    if (a.view_part == VIEW_VALUES || b.view_part == VIEW_VALUES)
        return a.list == b.list;
    bool equal = a.list->length == b.list->length;
    descend(j);
    for (size_t i = 0; equal && i < a.list->length; i++) {
        equal = false;
        for (size_t k = 0; !equal && k < b.list->length; k++)
            equal = infer_jinja_equal(j, list_at(a.list, i), list_at(b.list, k));
    }
    ascend(j);
    return equal;
}

static bool equal_dicts(jinja *j, const dict *a, const dict *b) {
    bool equal = a->length == b->length;
    descend(j);
    for (size_t i = 0; equal && a != b && i < a->length; i++) {
        const value *other = infer_jinja_lookup(j, b, a->entries[i].key);
        equal = other && infer_jinja_equal(j, a->entries[i].item, *other);
    }
    ascend(j);
    return equal;
}

bool infer_jinja_equal(jinja *j, value a, value b) {
    spend(j, 1);
    if (is_number(a) && is_number(b))
        return order_numbers(a, b) == ORDER_EQUAL;
    if (a.kind != b.kind)
        return false;
    switch (a.kind) {
    case VALUE_STRING: return same_bytes(j, bytes_of(a.string), bytes_of(b.string));
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE: return equal_lists(j, a.list, b.list);
    case VALUE_VIEW: return equal_views(j, a, b);
    case VALUE_GENERATOR: return a.generator == b.generator;
    case VALUE_DICT: return equal_dicts(j, a.dict, b.dict);
    case VALUE_NAMESPACE: return a.dict == b.dict;
    case VALUE_LOOP: return a.loop == b.loop;
    case VALUE_MACRO: return a.macro.definition == b.macro.definition && a.macro.scope == b.macro.scope;
    case VALUE_BUILTIN:
        return a.builtin.function == b.builtin.function &&
               (!a.builtin.self || infer_jinja_is_same(j, *a.builtin.self, *b.builtin.self));
    default: return true;
    }
}

bool infer_jinja_is_same(jinja *j, value a, value b) {
    if (a.kind != b.kind || a.kind == VALUE_UNDEFINED)
        return false;
    return has_list(a)            ? a.list == b.list
           : a.kind == VALUE_DICT ? a.dict == b.dict
                                  : infer_jinja_equal(j, a, b);
}

/* The order of UTF-8 bytes is the order of their code points. */
static ordering order_strings(jinja *j, str a, str b) {
    size_t n_shared = a.length < b.length ? a.length : b.length;
    spend_bytes(j, n_shared);
    int difference = memcmp(a.data, b.data, n_shared);
    return difference ? order_reals(difference, 0) : order_reals(a.length, b.length);
}

static ordering order_lists(jinja *j, const list *a, const list *b) {
    size_t n_equal = count_equal_items(j, a, b);
    if (n_equal == a->length || n_equal == b->length)
        return order_reals(a->length, b->length);
    descend(j);
    ordering order = infer_jinja_order(j, list_at(a, n_equal), list_at(b, n_equal));
    ascend(j);
    return order;
}

ordering infer_jinja_order(jinja *j, value a, value b) {
    spend(j, 1);
    if (is_number(a) && is_number(b))
        return order_numbers(a, b);
    if (a.kind == b.kind && a.kind == VALUE_STRING)
        return order_strings(j, bytes_of(a.string), bytes_of(b.string));
    if (a.kind == b.kind && (a.kind == VALUE_LIST || a.kind == VALUE_TUPLE))
        return order_lists(j, a.list, b.list);
    if (a.kind == b.kind && a.kind == VALUE_VIEW)
        infer_jinja_unsupported(j, "ordering dict views");
    infer_jinja_require_defined(j, a);
    infer_jinja_require_defined(j, b);
    infer_jinja_fail(j, "cannot order %s and %s", infer_jinja_kind_name(a), infer_jinja_kind_name(b));
}

static void merge_sort(jinja *j, entry *entries, entry *spare, size_t length, ordering overtakes) {
    if (length < 2)
        return;
    size_t half = length / 2;
    merge_sort(j, entries, spare, half, overtakes);
    merge_sort(j, entries + half, spare, length - half, overtakes);
    memcpy(spare, entries, half * sizeof *spare);
    for (size_t left = 0, right = half, at = 0; left < half; at++) {
        if (right < length && infer_jinja_order(j, entries[right].key, spare[left].key) == overtakes)
            entries[at] = entries[right++];
        else
            entries[at] = spare[left++];
    }
}

void infer_jinja_sort(jinja *j, dict *d, bool descending) {
    entry *spare = infer_jinja_alloc(j, d->length / 2, sizeof *spare);
    merge_sort(j, d->entries, spare, d->length, descending ? ORDER_GREATER : ORDER_LESS);
}
