/* Text, characters and tokens as nodes. */
#include <stdlib.h>

#include "base/utf8.h"
#include "sample/grammar/builder.h"

void infer_range_list_add(grammar_builder *b, range_list *list, range added) {
    if (added.first <= added.last &&
        infer_grammar_reserve(b, &list->items, &list->capacity, list->n_items + 1, sizeof added))
        list->items[list->n_items++] = added;
}

static int compare_ranges(const void *a, const void *b) {
    const int32_t x = ((const range *)a)->first, y = ((const range *)b)->first;
    return (x > y) - (x < y);
}

static void negate(grammar_builder *b, range_list *list) {
    const size_t n = list->n_items;
    int32_t next = 0;
    list->n_items = 0;
    for (size_t i = 0; i < n; i++) {
        const range taken = list->items[i];
        infer_range_list_add(b, list, (range){next, taken.first - 1});
        next = taken.last + 1;
    }
    infer_range_list_add(b, list, (range){next, MAX_CODE_POINT});
}

void infer_range_list_settle(grammar_builder *b, range_list *list, bool is_negated) {
    range *items = list->items;
    if (list->n_items > 1)
        qsort(items, list->n_items, sizeof *items, compare_ranges);
    size_t n = 0;
    for (size_t i = 0; i < list->n_items; i++) {
        if (n == 0 || items[i].first - 1 > items[n - 1].last)
            items[n++] = items[i];
        else if (items[i].last > items[n - 1].last)
            items[n - 1].last = items[i].last;
    }
    list->n_items = n;
    if (is_negated)
        negate(b, list);
}

range_list infer_range_list_from(grammar_builder *b, const range *ranges, size_t n_ranges, bool is_negated) {
    range_list list = {0};
    for (size_t i = 0; i < n_ranges; i++)
        infer_range_list_add(b, &list, ranges[i]);
    infer_range_list_settle(b, &list, is_negated);
    return list;
}

/* ---- Bytes and characters ---- */

static grammar_node byte_between(grammar_builder *b, char first, char last) {
    uint32_t set[8] = {0};
    for (int32_t byte = (uint8_t)first; byte <= (uint8_t)last; byte++)
        set_add(set, byte);
    return infer_grammar_add_node(b, NODE_BYTE, 0, 0, set, COUNT(set));
}

static grammar_node bytes_between(grammar_builder *b, const char *first, const char *last, size_t length) {
    node_list bytes = {0};
    for (size_t i = 0; i < length; i++)
        infer_node_list_add(b, &bytes, byte_between(b, first[i], last[i]));
    return infer_node_list_sequence(b, &bytes);
}

grammar_node infer_grammar_text(grammar_builder *b, str text) {
    return bytes_between(b, text.data, text.data, text.length);
}

/* Splits a range of one encoded length into boxes, in which each byte has a range of its own. */
static void add_boxes(grammar_builder *b, node_list *boxes, int32_t first, int32_t last) {
    for (int32_t tail = 0x3F; tail <= 0x3FFFF && (first | tail) < last; tail = tail << 6 | 0x3F) {
        const int32_t cut = first & tail ? (first | tail) + 1 : (last & tail) != tail ? last & ~tail : 0;
        if (cut) {
            add_boxes(b, boxes, first, cut - 1);
            add_boxes(b, boxes, cut, last);
            return;
        }
    }
    char low[4], high[4];
    infer_utf8_encode(low, first);
    const size_t length = infer_utf8_encode(high, last);
    infer_node_list_add(b, boxes, bytes_between(b, low, high, length));
}

grammar_node infer_grammar_characters(grammar_builder *b, const range *ranges, size_t n_ranges,
                                      bool is_negated) {
    static const range spans[] = {{0x80, 0x7FF}, {0x800, 0xD7FF}, {0xE000, 0xFFFF}, {0x10000, 0x10FFFF}};
    range_list list = infer_range_list_from(b, ranges, n_ranges, is_negated);
    node_list forms = {0};
    uint32_t ascii[8] = {0};
    for (size_t i = 0; i < list.n_items; i++) {
        const range r = list.items[i];
        for (int32_t c = r.first; c <= r.last && c < 0x80; c++)
            set_add(ascii, c);
        for (const range *span = spans; span < spans + COUNT(spans); span++)
            if (r.first <= span->last && r.last >= span->first)
                add_boxes(b, &forms, r.first > span->first ? r.first : span->first,
                          r.last < span->last ? r.last : span->last);
    }
    if (list.n_items > 0 && list.items[0].first < 0x80)
        infer_node_list_add(b, &forms, infer_grammar_add_node(b, NODE_BYTE, 0, 0, ascii, COUNT(ascii)));
    infer_release(b->allocator, list.items);
    return infer_node_list_choice(b, &forms);
}

/* ---- Tokens ---- */

grammar_node infer_grammar_tokens(grammar_builder *b, const range *ranges, size_t n_ranges, bool is_negated) {
    const int32_t n_tokens = b->grammar->tokens->n_tokens;
    range_list list = infer_range_list_from(b, ranges, n_ranges, false);
    for (size_t i = 0; i < list.n_items; i++) {
        const range r = list.items[i];
        if (r.first < 0 || r.last >= n_tokens)
            infer_grammar_fail(b, INFER_ERROR_ARGUMENT, "token %d is outside the vocabulary of %d",
                               r.first < 0 ? r.first : r.last, n_tokens);
        else
            infer_grammar_spend(b, (size_t)(r.last - r.first) / 8);
    }
    const grammar_node node =
        list.n_items > 0 || is_negated
            ? infer_grammar_add_node(b, NODE_TOKEN, is_negated, 0, list.items, 2 * list.n_items)
            : GRAMMAR_NOTHING;
    infer_release(b->allocator, list.items);
    return node;
}

grammar_node infer_grammar_marker(grammar_builder *b, str spelling) {
    const token_table *table = b->grammar->tokens;
    const infer_token token = infer_token_table_find(table, spelling);
    if (token < 0 || spelling.length == 0 || table->entries[token].role == ROLE_TEXT)
        return infer_grammar_text(b, spelling);
    return infer_grammar_tokens(b, &(range){token, token}, 1, false);
}
