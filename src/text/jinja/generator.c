/* Generators. As in Python, an item is made only when it is read, and is then gone. */
#include "text/jinja/builtins.h"

typedef struct generator {
    struct generator *source; /* of the items; if NULL, they are in `unread` */
    list unread;
    const builtin *step; /* if any, it changes each item, or drops it by returning ABSENT */
    dict arguments;      /* of the step */
} generator;

value infer_jinja_generator(jinja *j, value iterable) {
    generator *g = infer_jinja_alloc(j, 1, sizeof *g);
    if (iterable.kind == VALUE_GENERATOR)
        g->source = iterable.generator;
    else
        g->unread = infer_jinja_iterate(j, iterable);
    return (value){.kind = VALUE_GENERATOR, .generator = g};
}

value infer_jinja_generate(jinja *j, value iterable, const builtin *step, const dict *arguments) {
    value made = infer_jinja_generator(j, iterable);
    made.generator->step = step;
    for (size_t i = 0; i < arguments->length; i++) /* the caller's are on a stack */
        infer_jinja_put_new(j, &made.generator->arguments, arguments->entries[i].key,
                            arguments->entries[i].item);
    return made;
}

static value next_input(jinja *j, generator *g) {
    if (g->source)
        return infer_jinja_next(j, g->source);
    if (g->unread.length == 0)
        return ABSENT;
    value item = list_at(&g->unread, 0);
    g->unread = sublist(g->unread, 1, g->unread.length);
    return item;
}

value infer_jinja_next(jinja *j, generator *g) {
    descend(j);
    value item;
    while ((item = next_input(j, g)).kind != VALUE_ABSENT && g->step) {
        item = infer_jinja_invoke(j, g->step, item, &g->arguments);
        if (item.kind != VALUE_ABSENT)
            break;
    }
    ascend(j);
    return item;
}

list infer_jinja_read_all(jinja *j, generator *g) {
    list items = {0};
    for (value item; (item = infer_jinja_next(j, g)).kind != VALUE_ABSENT;)
        infer_jinja_push(j, &items, item);
    return items;
}

size_t infer_jinja_count_unread(jinja *j, generator *g) {
    if (g->source || g->step)
        *g = (generator){.unread = infer_jinja_read_all(j, g)};
    return g->unread.length;
}
