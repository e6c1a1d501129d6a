/* The one rule of scope that jinja2 settles before it runs a template.
 *
 * If a scope's first use of a name is to set it, outside any `if`, and no scope around it uses the name, then
 * the name is that scope's from its start. A loop or macro that reads it sooner finds it undefined, even if
 * the request has a variable of that name. So such a scope is made to open by setting the name to undefined.
 */
#include "text/jinja/parser.h"

typedef struct survey {
    jinja *j;
    const struct survey *outer;
    dict names;           /* that the scope itself uses */
    bool met_inner_scope; /* until then, nothing could have read a name early */
    node **start;         /* of the scope's statements */
} survey;

/* Returns whether the name is new to this scope and to all around it. */
static bool note(survey *s, value name) {
    jinja *j = s->j;
    for (const survey *at = s; at; at = at->outer) {
        spend(j, 1);
        if (infer_jinja_lookup(j, &at->names, name))
            return false;
    }
    infer_jinja_put_new(j, &s->names, name, NONE);
    return true;
}

/* Of a chain of expressions, arguments or parameters. */
static void note_names(survey *s, const node *chain) {
    descend(s->j);
    for (; chain; chain = chain->next) {
        for (const node *n = chain; n; n = n->subject) {
            if (n->kind == NODE_NAME)
                note(s, n->value);
            note_names(s, n->items);
            note_names(s, n->condition);
            note_names(s, n->otherwise);
        }
    }
    ascend(s->j);
}

static void note_assignment(survey *s, value name, bool is_certain) {
    if (!note(s, name) || !is_certain || !s->met_inner_scope)
        return;
    node *set = infer_jinja_alloc(s->j, 3, sizeof *set);
    set[0] = (node){NODE_SET, s->j->line, .target = set + 1, .subject = set + 2, .next = *s->start};
    set[1] = (node){NODE_NAME, s->j->line, .value = name};
    set[2] = (node){NODE_LITERAL, s->j->line, .value = undefined_value(name)};
    *s->start = set;
}

static void note_target(survey *s, const node *target, bool is_certain) {
    descend(s->j);
    if (target->kind == NODE_NAME)
        note_assignment(s, target->value, is_certain);
    note_names(s, target->subject);
    for (const node *part = target->items; part; part = part->next)
        note_target(s, part, is_certain);
    ascend(s->j);
}

static bool opens_scope(const node *n) {
    return n->kind == NODE_FOR || n->kind == NODE_BLOCK || n->kind == NODE_WITH || n->kind == NODE_MACRO ||
           n->kind == NODE_CALL_BLOCK;
}

/* Leaves out the inner scopes. */
static void note_statements(survey *s, const node *statements, bool is_certain) {
    descend(s->j);
    for (const node *n = statements; n;) {
        s->j->line = n->line;
        s->met_inner_scope |= opens_scope(n);
        note_names(s, n->subject);
        if (n->kind == NODE_MACRO) {
            note_assignment(s, n->value, is_certain);
        } else if (n->kind == NODE_WITH) {
            for (const node *set = n->items; set; set = set->next)
                note_names(s, set->subject);
        } else if (n->kind == NODE_IF) {
            note_names(s, n->condition);
            note_statements(s, n->body, false);
            if (!n->next) { /* a chain of elif takes no stack */
                n = n->otherwise;
                is_certain = false;
                continue;
            }
            note_statements(s, n->otherwise, false);
        } else if (n->kind != NODE_FOR && n->target) {
            note_target(s, n->target, is_certain);
        }
        n = n->next;
    }
    ascend(s->j);
}

/* The names that a statement gives to its body. */
static void note_parameters(survey *s, const node *owner) {
    if (owner->kind == NODE_FOR)
        note_names(s, owner->target);
    for (const node *item = owner->items; item; item = item->next) {
        if (item->kind == NODE_SET) {
            note_names(s, item->target);
        } else {
            note(s, item->value);
            note_names(s, item->subject);
        }
    }
}

static void survey_scope(jinja *j, const survey *outer, const node *owner, node **statements);

static void survey_inner_scopes(const survey *s, node *statements) {
    descend(s->j);
    for (node *n = statements; n; n = n->kind == NODE_IF && !n->next ? n->otherwise : n->next) {
        if (opens_scope(n)) {
            survey_scope(s->j, s, n, &n->body);
            survey_scope(s->j, s, NULL, &n->otherwise);
        } else if (n->kind == NODE_IF) {
            survey_inner_scopes(s, n->body);
            survey_inner_scopes(s, n->next ? n->otherwise : NULL);
        }
    }
    ascend(s->j);
}

static void survey_scope(jinja *j, const survey *outer, const node *owner, node **statements) {
    if (!*statements)
        return;
    survey s = {j, outer, .start = statements};
    if (owner)
        note_parameters(&s, owner);
    note_statements(&s, *statements, true);
    survey_inner_scopes(&s, *statements);
}

void infer_jinja_settle_scopes(jinja *j, node **statements) {
    survey_scope(j, NULL, NULL, statements);
}
