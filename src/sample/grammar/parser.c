#include "sample/grammar/parser.h"

#include <stdlib.h>

/* Origins that are no frame. */
enum {
    ORIGIN_HERE = -1, /* the set that holds the item */
    ORIGIN_ROOT = -2
};

enum {
    MIN_COLLECTED_BYTES = 4 << 20,
    MAX_LIVE_BYTES = 32 << 20,
    SET_STEPS = 16, /* what a set costs besides its items, */
    ROW_STEPS = 64  /* and a row of moves */
};

static bool reserve(parser *p, void *items, size_t *capacity, size_t needed, size_t item_bytes) {
    if (p->status == INFER_OK && !infer_reserve(p->grammar->allocator, items, capacity, needed, item_bytes))
        p->status = INFER_ERROR_MEMORY;
    return p->status == INFER_OK;
}

static void append(parser *p, item_list *list, parser_item item) {
    if (reserve(p, &list->items, &list->capacity, list->n_items + 1, sizeof item))
        list->items[list->n_items++] = item;
}

static int compare_items(const void *left, const void *right) {
    const parser_item *a = left, *b = right;
    return a->awaited != b->awaited ? a->awaited - b->awaited
           : a->node != b->node     ? a->node - b->node
           : a->dot != b->dot       ? a->dot - b->dot
           : a->called != b->called ? a->called - b->called
                                    : a->origin - b->origin;
}

static int32_t intern_set(parser *p, item_list *list) {
    if (!parser_spend(p, SET_STEPS + 2 * list->n_items))
        return STATE_DEAD;
    if (list->n_items > 1)
        qsort(list->items, list->n_items, sizeof *list->items, compare_items);
    const int32_t set = infer_intern(&p->sets, list->items, list->n_items * sizeof *list->items);
    if (set < 0)
        p->status = INFER_ERROR_MEMORY;
    return set < 0 ? STATE_DEAD : set;
}

/* ---- Frames ---- */

/* The first item that awaits the node, if any does. */
static size_t find_waiting(item_span set, grammar_node node) {
    size_t low = 0;
    for (size_t high = set.n_items; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (set.items[middle].awaited < node)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void gather_waiting(parser *p, item_span set, grammar_node node) {
    for (size_t i = find_waiting(set, node);
         i < set.n_items && set.items[i].awaited == node && !p->is_gathered[i]; i++) {
        p->is_gathered[i] = true;
        append(p, &p->gathered, set.items[i]);
    }
}

/* The items that await `called`, those that await these, and so on. */
static int32_t make_frame(parser *p, item_span set, grammar_node called) {
    item_list *frame = &p->gathered;
    if (!reserve(p, &p->is_gathered, &p->is_gathered_capacity, set.n_items, sizeof(bool)))
        return STATE_DEAD;
    frame->n_items = 0;
    gather_waiting(p, set, called);
    for (size_t i = 0; i < frame->n_items; i++)
        if (frame->items[i].origin == ORIGIN_HERE)
            gather_waiting(p, set, frame->items[i].called);
    for (size_t i = 0, at = 0; i < frame->n_items; i++, at++) {
        if (i == 0 || frame->items[i].awaited != frame->items[i - 1].awaited)
            at = find_waiting(set, frame->items[i].awaited);
        p->is_gathered[at] = false;
    }
    return intern_set(p, frame);
}

/* An item of `set`, fit to go into another. */
static parser_item carry_over(parser *p, int32_t set, parser_item item) {
    if (item.origin != ORIGIN_HERE)
        return item;
    const int32_t key[] = {set, item.called}, id = infer_intern(&p->frames, key, sizeof key);
    if (id < 0) {
        p->status = INFER_ERROR_MEMORY;
        return item;
    }
    if (p->frames.records[id].value < 0)
        p->frames.records[id].value = make_frame(p, items_of(p, set), item.called);
    item.origin = p->frames.records[id].value;
    return item;
}

/* ---- The agenda: each item that a new set involves, once ---- */

static seen_slot *find_seen(const parser *p, parser_item item) {
    uint64_t hash = ((uint64_t)item.node << 32 | (uint32_t)item.dot) * 0x9E3779B97F4A7C15;
    hash = (hash ^ hash >> 29 ^ ((uint64_t)item.called << 32 | (uint32_t)item.origin)) * 0xBF58476D1CE4E5B9;
    for (size_t at = hash >> 36;; at++) {
        seen_slot *slot = &p->seen[at & (p->n_seen_slots - 1)];
        if (slot->round != p->round || memcmp(&p->agenda.items[slot->index], &item, sizeof item) == 0)
            return slot;
    }
}

static bool grow_seen(parser *p) {
    if (!reserve(p, &p->seen, &p->n_seen_slots, p->n_seen_slots ? 2 * p->n_seen_slots : 256, sizeof *p->seen))
        return false;
    memset(p->seen, 0, p->n_seen_slots * sizeof *p->seen);
    p->round = 1;
    for (uint32_t i = 0; i < p->agenda.n_items; i++)
        *find_seen(p, p->agenda.items[i]) = (seen_slot){p->round, i};
    return true;
}

static void begin_set(parser *p) {
    p->agenda.n_items = p->kept.n_items = 0;
    if (++p->round == 0) {
        memset(p->seen, 0, p->n_seen_slots * sizeof *p->seen);
        p->round = 1;
    }
}

static void add(parser *p, grammar_node node, int32_t dot, grammar_node called, int32_t origin) {
    if (!parser_spend(p, 1) || (2 * p->agenda.n_items >= p->n_seen_slots && !grow_seen(p)))
        return;
    const parser_item item = {GRAMMAR_NOTHING, node, dot, called, origin};
    seen_slot *slot = find_seen(p, item);
    if (slot->round == p->round)
        return;
    *slot = (seen_slot){p->round, (uint32_t)p->agenda.n_items};
    append(p, &p->agenda, item);
}

/* Moves an item of `set` past what it awaits. An endless repetition stops counting once it has enough. */
static void advance(parser *p, int32_t set, parser_item item) {
    const node_shape *shape = shape_of(p->grammar, item.node);
    const bool has_enough = shape->kind == NODE_REPEAT && shape->max == UNBOUNDED && item.dot >= shape->min;
    const int32_t origin = carry_over(p, set, item).origin;
    if (shape->kind == NODE_STEP)
        add(p, shape->parts[1], item.dot - (item.dot > 0), item.called, origin);
    else
        add(p, item.node, item.dot + !has_enough, item.called, origin);
}

/* ---- Closing a set ---- */

/* A last part takes its node's place, so that right recursion needs no stack. */
static void continue_as(parser *p, parser_item item, grammar_node part, int32_t dot) {
    if (node_has(p->grammar, part, MATCHES_SOMETHING))
        add(p, part, part == GRAMMAR_EMPTY ? 0 : dot, item.called, item.origin);
}

static void await(parser *p, parser_item item, grammar_node part) {
    item.awaited = part;
    append(p, &p->kept, item);
    if (!is_terminal(shape_of(p->grammar, part)))
        add(p, part, 0, part, ORIGIN_HERE);
}

/* A call that ends where it began is ignored: its callers have already passed over it. */
static void complete(parser *p, parser_item item) {
    if (item.origin == ORIGIN_ROOT) {
        append(p, &p->kept, item);
    } else if (item.origin != ORIGIN_HERE) {
        const item_span frame = items_of(p, item.origin);
        for (size_t i = find_waiting(frame, item.called);
             i < frame.n_items && frame.items[i].awaited == item.called; i++)
            advance(p, item.origin, frame.items[i]);
    }
}

static void expand(parser *p, parser_item item) {
    const infer_grammar *grammar = p->grammar;
    const node_shape *shape = shape_of(grammar, item.node);
    if (item.node == GRAMMAR_EMPTY) {
        complete(p, item);
    } else if (is_terminal(shape)) {
        if (item.dot == 0)
            await(p, item, item.node);
        else
            continue_as(p, item, GRAMMAR_EMPTY, 0);
    } else if (shape->kind == NODE_CHOICE) {
        for (int32_t i = 0; i < shape->n_parts; i++)
            continue_as(p, item, shape->parts[i], item.dot);
    } else if (shape->kind == NODE_LIMIT) {
        continue_as(p, item, shape->parts[0], shape->max + 1);
    } else if (shape->kind == NODE_STEP) {
        if (item.dot == 0 || item.dot - 1 > shape_of(grammar, shape->parts[1])->max)
            await(p, item, shape->parts[0]);
    } else if (shape->kind == NODE_REPEAT) {
        if (item.dot >= shape->min || node_has(grammar, shape->parts[0], MATCHES_EMPTY))
            continue_as(p, item, GRAMMAR_EMPTY, 0);
        if (item.dot < shape->max && node_has(grammar, shape->parts[0], MATCHES_SOMETHING))
            await(p, item, shape->parts[0]);
    } else if (item.dot + 1 == shape->n_parts) {
        continue_as(p, item, shape->parts[item.dot], 0);
    } else {
        await(p, item, shape->parts[item.dot]);
        if (node_has(grammar, shape->parts[item.dot], MATCHES_EMPTY))
            add(p, item.node, item.dot + 1, item.called, item.origin);
    }
}

static parser_state end_set(parser *p) {
    for (size_t i = 0; i < p->agenda.n_items && p->status == INFER_OK; i++)
        expand(p, p->agenda.items[i]);
    return intern_set(p, &p->kept);
}

parser_state infer_parser_start(parser *p) {
    p->sets.memory.allocator = p->frames.memory.allocator = p->grammar->allocator;
    p->max_bytes = MIN_COLLECTED_BYTES;
    intern_set(p, &p->kept); /* STATE_DEAD */
    add(p, p->grammar->root, 0, p->grammar->root, ORIGIN_ROOT);
    return end_set(p);
}

void infer_parser_release(parser *p) {
    const infer_allocator *allocator = p->grammar->allocator;
    infer_interner_release(&p->sets);
    infer_interner_release(&p->frames);
    infer_release(allocator, p->moves);
    infer_release(allocator, p->agenda.items);
    infer_release(allocator, p->kept.items);
    infer_release(allocator, p->gathered.items);
    infer_release(allocator, p->seen);
    infer_release(allocator, p->is_gathered);
}

/* ---- Moves ---- */

static bool give_row(parser *p, parser_state state) {
    if (p->sets.records[state].value >= 0)
        return true;
    if (!parser_spend(p, ROW_STEPS) ||
        !reserve(p, &p->moves, &p->rows_capacity, p->n_rows + 1, sizeof *p->moves))
        return false;
    memset(p->moves[p->n_rows], -1, sizeof *p->moves);
    p->sets.records[state].value = (int32_t)p->n_rows++;
    return true;
}

/* Also settles the moves of all bytes that no item tells from this one. */
parser_state infer_parser_find_move(parser *p, parser_state state, uint8_t byte) {
    const item_span set = items_of(p, state);
    if (!parser_spend(p, set.n_items / 2) || !give_row(p, state))
        return STATE_DEAD;
    uint32_t alike[8];
    memset(alike, -1, sizeof alike);
    begin_set(p);
    for (size_t i = 0; i < set.n_items; i++) {
        const node_shape *shape = shape_of(p->grammar, set.items[i].awaited);
        if (shape->kind != NODE_BYTE)
            continue;
        const uint32_t *bytes = (const uint32_t *)shape->parts;
        const bool matches = set_has(bytes, byte);
        for (size_t w = 0; w < COUNT(alike); w++)
            alike[w] &= matches ? bytes[w] : ~bytes[w];
        if (matches)
            advance(p, state, set.items[i]);
    }
    const parser_state next = end_set(p);
    parser_state *row = p->moves[p->sets.records[state].value];
    for (size_t w = 0; w < COUNT(alike); w++)
        for (uint32_t left = alike[w]; left; left &= left - 1)
            row[32 * w + (size_t)__builtin_ctz(left)] = next;
    return next;
}

bool infer_node_matches_token(const infer_grammar *grammar, const node_shape *shape, infer_token token) {
    int32_t low = 0;
    for (int32_t high = shape->n_parts / 2; low < high;) {
        const int32_t middle = low + (high - low) / 2;
        if (shape->parts[2 * middle + 1] < token)
            low = middle + 1;
        else
            high = middle;
    }
    const bool is_listed = 2 * low < shape->n_parts && shape->parts[2 * low] <= token;
    return shape->min ? !is_listed && is_text_token(grammar->tokens->entries[token]) : is_listed;
}

parser_state infer_parser_take_token(parser *p, parser_state state, infer_token token, parser_state as_text) {
    const item_span set = items_of(p, state), others = items_of(p, as_text);
    parser_spend(p, set.n_items / 2);
    begin_set(p);
    for (size_t i = 0; i < set.n_items; i++) {
        const node_shape *shape = shape_of(p->grammar, set.items[i].awaited);
        if (shape->kind == NODE_TOKEN && infer_node_matches_token(p->grammar, shape, token))
            advance(p, state, set.items[i]);
    }
    if (p->agenda.n_items == 0)
        return as_text;
    for (size_t i = 0; i < others.n_items; i++) {
        const parser_item item = others.items[i];
        if (item.awaited == GRAMMAR_NOTHING || is_terminal(shape_of(p->grammar, item.awaited)))
            add(p, item.node, item.dot, item.called, carry_over(p, as_text, item).origin);
    }
    return end_set(p);
}

/* ---- Forgetting ---- */

/* A frame is older than the sets that point to it. So one pass down finds those in use, and one pass up
 * copies them, with new numbers in the same order. */
static parser_state copy_live_sets(parser *p, interner *old, parser_state state) {
    for (int32_t set = 0; set <= state; set++)
        old->records[set].value = set == STATE_DEAD || set == state;
    for (int32_t set = state; set > 0; set--) {
        const parser_item *items = old->records[set].data;
        for (size_t i = 0; old->records[set].value && i < old->records[set].n_bytes / sizeof *items; i++)
            if (items[i].origin >= 0)
                old->records[items[i].origin].value = true;
    }
    for (interned *record = old->records; record <= old->records + state; record++) {
        if (!record->value)
            continue;
        parser_item *items = record->data;
        for (size_t i = 0; i < record->n_bytes / sizeof *items; i++)
            if (items[i].origin >= 0)
                items[i].origin = old->records[items[i].origin].value;
        record->value = infer_intern(&p->sets, items, record->n_bytes);
        if (record->value < 0) {
            p->status = INFER_ERROR_MEMORY;
            return STATE_DEAD;
        }
    }
    return old->records[state].value;
}

static size_t count_bytes(const parser *p) {
    return interner_bytes(&p->sets) + interner_bytes(&p->frames) + p->n_rows * sizeof *p->moves;
}

bool infer_parser_collect(parser *p, parser_state *state) {
    if (p->status != INFER_OK || count_bytes(p) <= p->max_bytes)
        return false;
    interner old = p->sets;
    p->sets = (interner){.memory.allocator = p->grammar->allocator};
    p->n_rows = 0;
    *state = copy_live_sets(p, &old, *state);
    infer_interner_release(&old);
    infer_interner_release(&p->frames);
    p->max_bytes = MIN_COLLECTED_BYTES + 2 * count_bytes(p);
    if (p->status == INFER_OK && count_bytes(p) > MAX_LIVE_BYTES)
        p->status = INFER_ERROR_UNSUPPORTED;
    return true;
}
