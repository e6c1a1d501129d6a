#include "sample/grammar/terms.h"

#include <stdlib.h>

#include "base/utf8.h"

typedef enum term_kind {
    KIND_CONSTANT, /* a: its number */
    KIND_RANGE,    /* from a to b */
    KIND_THEN,
    KIND_OR, /* a list: a is no OR, and has a lower number than all in b */
    KIND_AND,
    KIND_NOT,
    KIND_REPEAT,  /* a, from b to c times */
    KIND_MULTIPLE /* of a, with the remainder b so far */
} term_kind;

typedef struct term_shape {
    int32_t kind, a, b, c;
} term_shape;

/* A term's value has a bit for each place where it matches the empty string, and its depth above those. */
enum {
    IN_MIDDLE = 1 << 0,
    AT_START = 1 << 1,
    AT_END = 1 << 2,
    AT_BOTH = 1 << 3,
    ANYWHERE = 15,
    DEPTH_SHIFT = 4,
    MAX_TERM_DEPTH = 600 /* of the recursion that derives a term */
};

static term_shape term_at(const term_pool *pool, term t) {
    return has_failed(pool->b) ? (term_shape){0} : *(const term_shape *)pool->terms.records[t].data;
}

static int32_t empty_places(const term_pool *pool, term t) {
    return has_failed(pool->b) ? 0 : pool->terms.records[t].value & ANYWHERE;
}

static int32_t deeper_than(const term_pool *pool, term a, term b) {
    if (has_failed(pool->b))
        return 0;
    const int32_t x = pool->terms.records[a].value, y = pool->terms.records[b].value;
    return ((x > y ? x : y) >> DEPTH_SHIFT) + 1;
}

static bool check_depth(term_pool *pool, int32_t depth) {
    if (depth > MAX_TERM_DEPTH)
        infer_grammar_fail(pool->b, INFER_ERROR_UNSUPPORTED, "it has more than %d alternatives or levels",
                           MAX_TERM_DEPTH);
    return !has_failed(pool->b);
}

static term make(term_pool *pool, term_shape shape, int32_t places, int32_t depth) {
    check_depth(pool, depth);
    const term t = infer_grammar_intern(pool->b, &pool->terms, &shape, sizeof shape);
    if (t < 0)
        return TERM_NONE;
    pool->terms.records[t].value = depth << DEPTH_SHIFT | places;
    return t;
}

void infer_terms_init(term_pool *pool, grammar_builder *b) {
    static const int32_t places[] = {[TERM_NONE] = 0,
                                     [TERM_EMPTY] = ANYWHERE,
                                     [TERM_ALL] = ANYWHERE,
                                     [TERM_START] = AT_START | AT_BOTH,
                                     [TERM_END] = AT_END | AT_BOTH};
    *pool = (term_pool){b, {.memory.allocator = b->allocator}};
    for (term t = 0; t < (term)COUNT(places); t++)
        make(pool, (term_shape){KIND_CONSTANT, t}, places[t], 0);
    infer_term_range(pool, 0, MAX_CODE_POINT); /* TERM_CHARACTER */
}

void infer_terms_release(term_pool *pool) {
    infer_interner_release(&pool->terms);
}

/* ---- Making terms. They are kept in a normal form, so that each has finitely many derivatives. ---- */

term infer_term_range(term_pool *pool, int32_t first, int32_t last) {
    return first > last ? TERM_NONE : make(pool, (term_shape){KIND_RANGE, first, last}, 0, 0);
}

term infer_term_then(term_pool *pool, term a, term b) {
    if (a == TERM_NONE || b == TERM_NONE)
        return TERM_NONE;
    if (a == TERM_EMPTY || b == TERM_EMPTY || (a == TERM_ALL && b == TERM_ALL))
        return a == TERM_EMPTY ? b : a;
    const int32_t places = empty_places(pool, a);
    return make(pool, (term_shape){KIND_THEN, a, b}, places & empty_places(pool, b),
                deeper_than(pool, a, places ? b : a));
}

term infer_term_text(term_pool *pool, str text) {
    term rest = TERM_EMPTY;
    for (size_t end = text.length, start; end > 0; end = start) {
        for (start = end - 1; start > 0 && utf8_is_continuation(text.data[start]);)
            start--;
        int32_t c;
        if (infer_utf8_decode(&c, text.data + start, end - start) != end - start || c < 0)
            return TERM_NONE;
        rest = infer_term_then(pool, infer_term_range(pool, c, c), rest);
    }
    return rest;
}

/* The bytes of the whole characters with which both begin. `n_known` of them are known already. */
static size_t count_common(str a, str b, size_t n_known) {
    size_t n = n_known;
    while (n < a.length && n < b.length && a.data[n] == b.data[n])
        n++;
    while (n > n_known && n < a.length && utf8_is_continuation(a.data[n]))
        n--;
    return n;
}

/* What follows the first `start` bytes, which the sorted texts share. */
static term branch_out(term_pool *pool, const str *texts, size_t n_texts, size_t start, int32_t depth) {
    if (!check_depth(pool, depth) || !infer_grammar_spend(pool->b, n_texts))
        return TERM_NONE;
    const size_t fork = count_common(texts[0], texts[n_texts - 1], start);
    term rest = TERM_NONE;
    for (size_t first = 0, end = 1; first < n_texts; first = end++) {
        while (end < n_texts && count_common(texts[first], texts[end], fork) > fork)
            end++;
        const bool is_over = texts[first].length == fork;
        rest = infer_term_or(
            pool, rest, is_over ? TERM_EMPTY : branch_out(pool, texts + first, end - first, fork, depth + 1));
    }
    return infer_term_then(pool, infer_term_text(pool, (str){texts->data + start, fork - start}), rest);
}

static int compare_listed(const void *a, const void *b) {
    return compare_texts(*(const str *)a, *(const str *)b);
}

void infer_text_list_add(term_pool *pool, text_list *list, str text) {
    if (infer_grammar_reserve(pool->b, &list->items, &list->capacity, list->n_items + 1, sizeof text))
        list->items[list->n_items++] = text;
}

term infer_text_list_choice(term_pool *pool, text_list *list) {
    term any = TERM_NONE;
    if (list->n_items > 0) {
        qsort(list->items, list->n_items, sizeof *list->items, compare_listed);
        any = branch_out(pool, list->items, list->n_items, 0, 0);
    }
    infer_release(pool->b->allocator, list->items);
    *list = (text_list){0};
    return any;
}

term infer_term_containing(term_pool *pool, str text) {
    return infer_term_then(pool, TERM_ALL, infer_term_then(pool, infer_term_text(pool, text), TERM_ALL));
}

/* Merges two lists of one kind. */
static term join(term_pool *pool, term_kind kind, term a, term b) {
    const term neutral = kind == KIND_OR ? TERM_NONE : TERM_ALL, absorbing = TERM_NONE + TERM_ALL - neutral;
    if (has_failed(pool->b))
        return TERM_NONE;
    if (a == absorbing || b == absorbing)
        return absorbing;
    if (a == neutral || b == neutral || a == b)
        return a == neutral ? b : a;
    term_shape x = term_at(pool, a), y = term_at(pool, b);
    if (x.kind != (int32_t)kind)
        x = (term_shape){kind, a, neutral};
    if (y.kind != (int32_t)kind)
        y = (term_shape){kind, b, neutral};
    const term head = x.a < y.a ? x.a : y.a;
    const term rest = join(pool, kind, x.a == head ? x.b : a, y.a == head ? y.b : b);
    const int32_t p = empty_places(pool, head), q = empty_places(pool, rest);
    return make(pool, (term_shape){kind, head, rest}, kind == KIND_OR ? p | q : p & q,
                deeper_than(pool, head, rest));
}

term infer_term_or(term_pool *pool, term a, term b) {
    return join(pool, KIND_OR, a, b);
}

term infer_term_and(term_pool *pool, term a, term b) {
    return join(pool, KIND_AND, a, b);
}

term infer_term_not(term_pool *pool, term a) {
    if (a == TERM_NONE || a == TERM_ALL)
        return a == TERM_NONE && !has_failed(pool->b) ? TERM_ALL : TERM_NONE;
    return make(pool, (term_shape){KIND_NOT, a}, ANYWHERE & ~empty_places(pool, a), deeper_than(pool, a, a));
}

term infer_term_repeat(term_pool *pool, term body, int32_t min, int32_t max) {
    if (min > max || max == 0)
        return min > max ? TERM_NONE : TERM_EMPTY;
    if (body == TERM_CHARACTER && min == 0 && max == UNBOUNDED)
        return TERM_ALL;
    return make(pool, (term_shape){KIND_REPEAT, body, min, max},
                min == 0 ? ANYWHERE : empty_places(pool, body), deeper_than(pool, body, body));
}

static term with_remainder(term_pool *pool, int32_t divisor, int32_t remainder) {
    return make(pool, (term_shape){KIND_MULTIPLE, divisor, remainder}, remainder == 0 ? ANYWHERE : 0, 0);
}

term infer_term_multiple(term_pool *pool, int32_t divisor) {
    return with_remainder(pool, divisor, 0);
}

/* ---- Derivatives: what may follow a character ---- */

typedef struct step {
    term_pool *pool;
    int32_t place; /* AT_START or IN_MIDDLE */
    range alike;   /* from the character, up to the last that is known to give the same */
} step;

static bool is_between(step *s, int32_t first, int32_t last) {
    const int32_t c = s->alike.first, limit = c < first ? first - 1 : c <= last ? last : MAX_CODE_POINT;
    s->alike.last = limit < s->alike.last ? limit : s->alike.last;
    return c >= first && c <= last;
}

/* Each alternative takes `rest` for itself, so that equal ones meet. */
static term follow(term_pool *pool, term alternatives, term rest) {
    const term_shape shape = term_at(pool, alternatives);
    if (shape.kind != KIND_OR)
        return infer_term_then(pool, alternatives, rest);
    const term others = follow(pool, shape.b, rest);
    return infer_term_or(pool, infer_term_then(pool, shape.a, rest), others);
}

static term derive(step *s, term t) {
    term_pool *pool = s->pool;
    if (!infer_grammar_spend(pool->b, 1))
        return TERM_NONE;
    const term_shape shape = term_at(pool, t);
    switch ((term_kind)shape.kind) {
    case KIND_RANGE: return is_between(s, shape.a, shape.b) ? TERM_EMPTY : TERM_NONE;
    case KIND_THEN: {
        const term inside = follow(pool, derive(s, shape.a), shape.b);
        return empty_places(pool, shape.a) & s->place ? infer_term_or(pool, inside, derive(s, shape.b))
                                                      : inside;
    }
    case KIND_OR:
    case KIND_AND: {
        const term first = derive(s, shape.a);
        return shape.kind == KIND_AND && first == TERM_NONE
                   ? first
                   : join(pool, shape.kind, first, derive(s, shape.b));
    }
    case KIND_NOT: return infer_term_not(pool, derive(s, shape.a));
    case KIND_REPEAT: {
        const term inside = derive(s, shape.a);
        const int32_t min = shape.b == 0 || empty_places(pool, shape.a) & s->place ? 0 : shape.b - 1;
        return inside == TERM_NONE
                   ? inside
                   : follow(pool, inside,
                            infer_term_repeat(pool, shape.a, min, shape.c - (shape.c != UNBOUNDED)));
    }
    case KIND_MULTIPLE:
        if (!is_between(s, '0', '9'))
            return t;
        s->alike.last = s->alike.first;
        return with_remainder(pool, shape.a, (int32_t)((shape.b * 10LL + s->alike.first - '0') % shape.a));
    default: return t == TERM_ALL ? TERM_ALL : TERM_NONE;
    }
}

static bool may_stop(const term_pool *pool, term t, int32_t place) {
    return empty_places(pool, t) & (place == AT_START ? AT_BOTH : AT_END);
}

bool infer_term_matches(term_pool *pool, term t, str text) {
    step s = {pool, AT_START};
    for (size_t at = 0; at < text.length && t != TERM_NONE && t != TERM_ALL; s.place = IN_MIDDLE) {
        at += infer_utf8_decode(&s.alike.first, text.data + at, text.length - at);
        t = derive(&s, t);
    }
    return may_stop(pool, t, s.place);
}

/* ---- Writing: a node for each derivative ---- */

typedef struct term_state {
    term rest;
    int32_t place;
} term_state;

static grammar_node find_state(term_writer *writer, grammar_builder *b, term_state state) {
    const int32_t id = infer_grammar_intern(b, &writer->states, &state, sizeof state);
    if (id >= 0 && writer->states.records[id].value < 0)
        writer->states.records[id].value = infer_grammar_declare(b);
    return id < 0 ? GRAMMAR_NOTHING : writer->states.records[id].value;
}

static grammar_node find_class(term_writer *writer, grammar_builder *b, range_list *ranges) {
    infer_range_list_settle(b, ranges, false);
    const int32_t id =
        infer_grammar_intern(b, &writer->classes, ranges->items, ranges->n_items * sizeof(range));
    if (id >= 0 && writer->classes.records[id].value < 0)
        writer->classes.records[id].value =
            writer->spell ? writer->spell(b, ranges->items, ranges->n_items)
                          : infer_grammar_characters(b, ranges->items, ranges->n_items, false);
    return id < 0 ? GRAMMAR_NOTHING : writer->classes.records[id].value;
}

static grammar_node write_state(term_writer *writer, term_pool *pool, term_state state) {
    grammar_builder *b = pool->b;
    range_list spans = {0}, class = {0};
    node_list targets = {0}, moves = {0}; /* a target for each span */
    for (step s = {pool, state.place}; s.alike.first <= MAX_CODE_POINT; s.alike.first = s.alike.last + 1) {
        s.alike.last = MAX_CODE_POINT;
        const term next = derive(&s, state.rest);
        if (next == TERM_NONE)
            continue;
        infer_range_list_add(b, &spans, s.alike);
        infer_node_list_add(b, &targets, find_state(writer, b, (term_state){next, IN_MIDDLE}));
    }
    for (size_t i = 0; i < targets.n_items && infer_grammar_spend(b, targets.n_items / 16); i++) {
        const grammar_node target = targets.items[i];
        if (target == GRAMMAR_NOTHING)
            continue;
        class.n_items = 0;
        for (size_t k = i; k < targets.n_items; k++) {
            if (targets.items[k] == target) {
                infer_range_list_add(b, &class, spans.items[k]);
                targets.items[k] = GRAMMAR_NOTHING;
            }
        }
        const grammar_node move[] = {find_class(writer, b, &class), target};
        if (move[0] != GRAMMAR_NOTHING) /* as surrogates are */
            infer_node_list_add(b, &moves, infer_grammar_add_node(b, NODE_STEP, 0, 0, move, COUNT(move)));
    }
    if (may_stop(pool, state.rest, state.place))
        infer_node_list_add(b, &moves, GRAMMAR_EMPTY);
    infer_release(b->allocator, spans.items);
    infer_release(b->allocator, class.items);
    infer_release(b->allocator, targets.items);
    const grammar_node body = infer_grammar_add_node(b, NODE_CHOICE, 0, 0, moves.items, moves.n_items);
    infer_release(b->allocator, moves.items);
    return body;
}

static int32_t shortest_way(const infer_grammar *grammar, const node_shape *moves) {
    int32_t shortest = UNBOUNDED;
    for (int32_t i = 0; i < moves->n_parts; i++) {
        if (moves->parts[i] == GRAMMAR_EMPTY)
            return 0;
        const int32_t rest = shape_of(grammar, shape_of(grammar, moves->parts[i])->parts[1])->max;
        shortest = rest < shortest ? rest + 1 : shortest;
    }
    return shortest;
}

/* Of the states from `first` on. Those were found breadth first, so few passes backwards settle them. */
static void measure_states(term_writer *writer, grammar_builder *b, size_t first) {
    for (size_t i = first; i < writer->states.n_records && !has_failed(b); i++)
        declared_shape(b, writer->states.records[i].value)->max = UNBOUNDED;
    for (bool has_changed = true; has_changed;) {
        has_changed = false;
        for (size_t i = writer->states.n_records; i-- > first && infer_grammar_spend(b, 2);) {
            node_shape *state = declared_shape(b, writer->states.records[i].value);
            const int32_t shortest = shortest_way(b->grammar, shape_of(b->grammar, state->parts[0]));
            has_changed |= shortest < state->max;
            state->max = shortest;
        }
    }
}

grammar_node infer_term_write(term_writer *writer, term_pool *pool, term t) {
    grammar_builder *b = pool->b;
    writer->states.memory.allocator = writer->classes.memory.allocator = b->allocator;
    const size_t first = writer->states.n_records;
    const grammar_node start = find_state(writer, b, (term_state){t, AT_START});
    for (size_t next = first; next < writer->states.n_records && !has_failed(b); next++) {
        const interned record = writer->states.records[next];
        infer_grammar_define(b, record.value, write_state(writer, pool, *(const term_state *)record.data));
    }
    measure_states(writer, b, first);
    return start;
}

grammar_node infer_term_limit(grammar_builder *b, grammar_node written, int32_t max_characters) {
    if (has_failed(b) || shape_of(b->grammar, written)->max > max_characters)
        return GRAMMAR_NOTHING;
    return max_characters == UNBOUNDED
               ? written
               : infer_grammar_add_node(b, NODE_LIMIT, 0, max_characters, &written, 1);
}

void infer_term_writer_release(term_writer *writer) {
    infer_interner_release(&writer->states);
    infer_interner_release(&writer->classes);
}
