/* The values of a template, which behave as Python's do. */
#ifndef INFER_TEXT_JINJA_VALUE_H
#define INFER_TEXT_JINJA_VALUE_H

#include "text/jinja/string.h"

typedef enum value_kind {
    VALUE_ABSENT, /* an argument that was not given; templates never see it */
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST, /* from here to VALUE_VIEW, all are held in `list` */
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_VIEW,      /* a dict's keys, values or items */
    VALUE_GENERATOR, /* what map and select return: always true, and emptied by reading */
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_BUILTIN
} value_kind;

typedef enum view_part {
    VIEW_KEYS,
    VIEW_VALUES,
    VIEW_ITEMS
} view_part;

typedef struct value {
    value_kind kind;
    bool from_request; /* a scalar that the request chose, so that its spelling is not the template's */
    bool is_markup;    /* a string marked safe, which escapes what `+` joins to it */
    bool is_group;     /* a pair from groupby, whose items also have names */
    uint8_t view_part;
    union {
        int64_t integer; /* or a boolean */
        double real;
        string string; /* or, if undefined, the name that was missing */
        struct list *list;
        struct dict *dict; /* or a namespace */
        struct generator *generator;
        struct loop *loop;
        struct {
            const struct node *definition;
            struct scope *scope;
        } macro;
        struct {
            const struct builtin *function;
            const struct value *self; /* of a method */
        } builtin;
    };
} value;

/* As with strings, a store only grows, and a list is a view that may grow with it. */
typedef struct list_store {
    size_t n_used, capacity;
    value items[];
} list_store;

/* Item i is at first + i * step in the store. Without a store, that number itself is the item: a range. */
typedef struct list {
    list_store *store;
    int64_t first, step;
    size_t length;
} list;

typedef struct entry {
    value key, item;
} entry;

/* In order of insertion. */
typedef struct dict {
    entry *entries;
    size_t length, capacity;
} dict;

#define ABSENT    ((value){.kind = VALUE_ABSENT})
#define UNDEFINED ((value){.kind = VALUE_UNDEFINED})
#define NONE      ((value){.kind = VALUE_NONE})

static inline value boolean_value(bool truth) {
    return (value){.kind = VALUE_BOOLEAN, .integer = truth};
}

static inline value integer_value(int64_t integer) {
    return (value){.kind = VALUE_INTEGER, .integer = integer};
}

static inline value float_value(double real) {
    return (value){.kind = VALUE_FLOAT, .real = real};
}

static inline value string_value(string s) {
    return (value){.kind = VALUE_STRING, .string = s};
}

/* Text made from markup is markup. */
static inline value text_like(value model, string s) {
    return (value){.kind = VALUE_STRING, .is_markup = model.is_markup, .string = s};
}

static inline value undefined_value(value name) {
    return (value){.kind = VALUE_UNDEFINED, .string = name.kind == VALUE_STRING ? name.string : (string){0}};
}

static inline bool is_integral(value v) {
    return v.kind == VALUE_BOOLEAN || v.kind == VALUE_INTEGER;
}

static inline bool is_number(value v) {
    return is_integral(v) || v.kind == VALUE_FLOAT;
}

static inline bool has_list(value v) {
    return v.kind >= VALUE_LIST && v.kind <= VALUE_VIEW;
}

static inline bool is_indexable_list(value v) {
    return v.kind >= VALUE_LIST && v.kind <= VALUE_RANGE;
}

static inline bool is_text(value v, const char *text) {
    return v.kind == VALUE_STRING && str_is(bytes_of(v.string), text);
}

/* An optional argument that is neither left out nor none. */
static inline bool is_given(value v) {
    return v.kind != VALUE_ABSENT && v.kind != VALUE_NONE;
}

static inline double real_of(value number) {
    return number.kind == VALUE_FLOAT ? number.real : (double)number.integer;
}

static inline uint64_t magnitude_of(int64_t integer) {
    return integer < 0 ? -(uint64_t)integer : (uint64_t)integer;
}

static inline origin scalar_origin(value v) {
    return v.from_request ? FROM_REQUEST : FROM_TEMPLATE;
}

static inline value list_at(const list *items, size_t index) {
    int64_t at = items->first + (int64_t)index * items->step;
    return items->store ? items->store->items[at] : integer_value(at);
}

static inline list sublist(list items, size_t begin, size_t end) {
    return (list){items.store, items.first + (int64_t)begin * items.step, items.step, end - begin};
}

/* ---- value.c: making, converting and comparing ---- */

value infer_jinja_text(jinja *j, const char *text); /* the template's */
value infer_jinja_list(jinja *j, value_kind kind, list items);
value infer_jinja_pair(jinja *j, value first, value second);
value infer_jinja_dict(jinja *j);

void infer_jinja_push(jinja *j, list *items, value item);
void infer_jinja_push_all(jinja *j, list *items, list more);

/* Both return NULL for a missing key. */
value *infer_jinja_lookup(jinja *j, const dict *d, value key);
value *infer_jinja_lookup_name(jinja *j, const dict *d, str name);
void infer_jinja_put(jinja *j, dict *d, value key, value item);
void infer_jinja_put_new(jinja *j, dict *d, value key, value item); /* without a search for the key */
dict infer_jinja_entries(jinja *j, value dict_or_pairs);            /* a key may come twice */
void infer_jinja_update(jinja *j, dict *d, value dict_or_pairs);
list infer_jinja_values(jinja *j, const dict *d);
list infer_jinja_pairs(jinja *j, const dict *d);

const char *infer_jinja_kind_name(value v);
_Noreturn void infer_jinja_fail_kind(jinja *j, value found, const char *expected);
void infer_jinja_require_defined(jinja *j, value v);

/* These fail for a value of another kind. */
string infer_jinja_as_string(jinja *j, value v);
int64_t infer_jinja_as_integer(jinja *j, value v);
int64_t infer_jinja_integer_or(jinja *j, value v, int64_t unless_given);
dict *infer_jinja_as_dict(jinja *j, value v);
list infer_jinja_iterate(jinja *j, value v);
size_t infer_jinja_length(jinja *j, value v);

bool infer_jinja_is_true(value v);
bool infer_jinja_equal(jinja *j, value a, value b);
bool infer_jinja_is_same(jinja *j, value a, value b); /* Python's `is` */

typedef enum ordering {
    ORDER_LESS,
    ORDER_EQUAL,
    ORDER_GREATER,
    ORDER_NONE /* with NaN */
} ordering;

ordering infer_jinja_order(jinja *j, value a, value b);

/* Stable, by key. */
void infer_jinja_sort(jinja *j, dict *d, bool descending);

/* ---- generator.c ---- */

value infer_jinja_generator(jinja *j, value iterable);
value infer_jinja_next(jinja *j, struct generator *g); /* ABSENT after the last */
list infer_jinja_read_all(jinja *j, struct generator *g);
size_t infer_jinja_count_unread(jinja *j, struct generator *g);

/* ---- number.c: numbers as text, whatever the locale ---- */

/* As Python's int(text, base) and float(text). ABSENT if the text is no such number. */
value infer_jinja_parse_integer(jinja *j, string text, int64_t base);
value infer_jinja_parse_float(jinja *j, string text);
value infer_jinja_to_float(jinja *j, value text_or_number);

_Noreturn void infer_jinja_fail_overflow(jinja *j);

/* The shortest spelling that reads back exactly, laid out as Python does. */
void infer_jinja_append_float(jinja *j, string *out, double real, origin from);

/* As printf's conversion 'e', 'f' or 'g'. */
void infer_jinja_append_rounded(jinja *j, string *out, double real, char conversion, int precision,
                                origin from);

/* ---- print.c: values as text ---- */

string infer_jinja_to_string(jinja *j, value v); /* Python's str */
string infer_jinja_repr(jinja *j, value v);
void infer_jinja_append_repr(jinja *j, string *out, value v);
value infer_jinja_escape_html(jinja *j, value v);

/* ---- format.c ---- */

value infer_jinja_format_percent(jinja *j, value format, value operands);       /* format % operands */
value infer_jinja_format_braces(jinja *j, value format, const dict *arguments); /* str.format */
string infer_jinja_pad(jinja *j, string s, int64_t width, string fill, char alignment); /* < > or ^ */
string infer_jinja_format_time(jinja *j, string format); /* strftime, in English */

#endif
