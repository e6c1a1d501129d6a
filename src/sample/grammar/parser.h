/* An Earley recognizer over bytes and tokens, which turns into an automaton as it runs.
 *
 * A state is a set of items. Where Earley's items point back to a position in the text, ours point to a
 * frame: just those items of that position's set that the call can return to. States and frames are interned,
 * so the same situation has the same number wherever it recurs, and its moves are worked out once. */
#ifndef INFER_SAMPLE_GRAMMAR_PARSER_H
#define INFER_SAMPLE_GRAMMAR_PARSER_H

#include "sample/grammar/nodes.h"

typedef int32_t parser_state;

enum {
    STATE_DEAD = 0,
    /* Work is owed, and each token pays some off. This bounds the time and memory that it can take from
     * others. */
    MAX_STEPS_OWED = 1 << 22,
    STEPS_PER_TOKEN = 1 << 18
};

typedef struct parser_item {
    grammar_node awaited; /* what comes next; GRAMMAR_NOTHING says that the grammar may end */
    grammar_node node;
    int32_t dot;         /* the parts or repetitions that are done; under a NODE_LIMIT, 1 + the steps left */
    grammar_node called; /* what ends when the node does: itself, or one whose last part it is */
    int32_t origin;      /* the frame in which `called` is awaited */
} parser_item;

typedef struct item_span {
    const parser_item *items; /* in order of `awaited` */
    size_t n_items;
} item_span;

typedef struct item_list {
    parser_item *items;
    size_t n_items, capacity;
} item_list;

typedef struct seen_slot {
    uint32_t round, index; /* in the agenda; the slot is free unless the round is the present one */
} seen_slot;

/* Start from {grammar}, with infer_parser_start. After a failure, every move leads to STATE_DEAD. */
typedef struct parser {
    const infer_grammar *grammar;
    infer_status status;        /* INFER_ERROR_MEMORY, or INFER_ERROR_UNSUPPORTED past a limit */
    size_t n_steps;             /* that are owed */
    interner sets;              /* states and frames; a state's value is its row of moves */
    interner frames;            /* of a set and a node; the value is the frame */
    parser_state (*moves)[256]; /* by row and byte; -1 until it is known */
    size_t n_rows, rows_capacity, max_bytes;

    item_list agenda, kept, gathered; /* scratch for making one set */
    seen_slot *seen;
    size_t n_seen_slots;
    uint32_t round;
    bool *is_gathered;
    size_t is_gathered_capacity;
} parser;

parser_state infer_parser_start(parser *p);
void infer_parser_release(parser *p);

static inline bool parser_spend(parser *p, size_t n_steps) {
    p->n_steps += n_steps;
    if (p->n_steps > MAX_STEPS_OWED && p->status == INFER_OK)
        p->status = INFER_ERROR_UNSUPPORTED;
    return p->status == INFER_OK;
}

static inline item_span items_of(const parser *p, int32_t set) {
    const interned *record = &p->sets.records[set];
    return (item_span){record->data, record->n_bytes / sizeof(parser_item)};
}

static inline bool parser_may_end(const parser *p, parser_state state) {
    return state != STATE_DEAD && items_of(p, state).items[0].awaited == GRAMMAR_NOTHING;
}

parser_state infer_parser_find_move(parser *p, parser_state state, uint8_t byte);

static inline parser_state parser_take_byte(parser *p, parser_state state, uint8_t byte) {
    const int32_t row = p->sets.records[state].value;
    return row >= 0 && p->moves[row][byte] >= 0 ? p->moves[row][byte]
                                                : infer_parser_find_move(p, state, byte);
}

/* The state after a token, whether as a whole or, which led to `as_text`, as its bytes. */
parser_state infer_parser_take_token(parser *p, parser_state state, infer_token token, parser_state as_text);

/* Whether a NODE_TOKEN matches. */
bool infer_node_matches_token(const infer_grammar *grammar, const node_shape *shape, infer_token token);

/* If much has piled up, forgets all that `*state` does not need, renumbers it, and returns true. */
bool infer_parser_collect(parser *p, parser_state *state);

#endif
