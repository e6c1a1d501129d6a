#include "text/tokenizer/special.h"

#include "base/error.h"
#include "text/tokenizer/span_queue.h"

enum {
    MAX_SPECIAL_BYTES = 1024, /* bounds the search from each byte of a text */
    MAX_NODES = 1 << 24
};

struct special_node {
    uint32_t first_child, next_sibling;
    infer_token token; /* the one spelled by the path to here, or -1 */
    char byte;
};

/* There is room for a node for each byte of the spelling. */
static void insert(special_tokens *special, size_t *n_nodes, str spelling, infer_token token) {
    struct special_node *nodes = special->nodes;
    uint32_t *link = &special->roots[(uint8_t)spelling.data[0]], node = 0;
    for (size_t i = 0; i < spelling.length; i++, link = &nodes[node].first_child) {
        while (*link && nodes[*link].byte != spelling.data[i])
            link = &nodes[*link].next_sibling;
        if (!*link) {
            *link = (uint32_t)(*n_nodes)++;
            nodes[*link] = (struct special_node){.token = -1, .byte = spelling.data[i]};
        }
        node = *link;
    }
    if (nodes[node].token < 0)
        nodes[node].token = token;
}

infer_status infer_special_build(special_tokens *special, const vocabulary *vocab,
                                 const infer_allocator *allocator, infer_error *error) {
    *special = (special_tokens){.vocab = vocab};
    size_t n_nodes = 1, capacity = 0;
    for (infer_token token = 0; token < vocab->info.n_tokens; token++) {
        if (!is_control(vocab->traits[token]) && vocab->traits[token].type != TOKEN_USER_DEFINED)
            continue;
        str spelling = vocab->spellings[token];
        if (spelling.length > MAX_SPECIAL_BYTES || n_nodes > MAX_NODES)
            return FAIL(error, INFER_ERROR_UNSUPPORTED,
                        "special token %d is too long: the limits are %d bytes each and %d in all", token,
                        MAX_SPECIAL_BYTES, MAX_NODES);
        if (!infer_reserve(allocator, &special->nodes, &capacity, n_nodes + spelling.length,
                           sizeof *special->nodes))
            return FAIL_MEMORY(error, "the special tokens");
        if (spelling.length > 0)
            insert(special, &n_nodes, spelling, token);
    }
    return INFER_OK;
}

typedef struct search {
    const special_tokens *special;
    str text;
    const encode_options *options;
    infer_token *marks; /* NULL until the first token is taken */
} search;

/* The longest token that may be parsed at `start` and overlaps none that is taken, or -1. */
static infer_token longest_at(const search *search, size_t start) {
    const struct special_node *nodes = search->special->nodes;
    const encode_options *options = search->options;
    infer_token longest = -1;
    bool is_trusted = true;
    uint32_t node = search->special->roots[(uint8_t)search->text.data[start]];
    for (size_t at = start; at < search->text.length; at++, node = nodes[node].first_child) {
        while (node && nodes[node].byte != search->text.data[at])
            node = nodes[node].next_sibling;
        if (!node || (search->marks && search->marks[at] != MARK_PLAIN))
            break;
        is_trusted &= !options->from_template || options->from_template[at];
        if (nodes[node].token < 0)
            continue;
        token_traits traits = search->special->vocab->traits[nodes[node].token];
        if (is_control(traits) ? options->parse_control && is_trusted : is_trusted || !traits.is_markup)
            longest = nodes[node].token;
    }
    return longest;
}

static ranked_span span_of(const search *search, size_t start, infer_token token) {
    uint32_t length = (uint32_t)search->special->vocab->spellings[token].length;
    return (ranked_span){MAX_SPECIAL_BYTES - length, (uint32_t)start, (uint32_t)start + length};
}

static bool is_free_space(const search *search, size_t at) {
    char byte = search->text.data[at];
    return search->marks[at] == MARK_PLAIN && (byte == ' ' || (byte >= '\t' && byte <= '\r'));
}

static void take(search *search, ranked_span span, infer_token token) {
    token_traits traits = search->special->vocab->traits[token];
    size_t start = span.start, end = span.end;
    while (traits.strips_before && start > 0 && is_free_space(search, start - 1))
        start--;
    while (traits.strips_after && end < search->text.length && is_free_space(search, end))
        end++;
    for (size_t at = start; at < end; at++)
        search->marks[at] = MARK_TAKEN;
    search->marks[span.start] = token;
}

/* Only the longest token at each byte is queued. One that loses bytes to a longer token gives way to the
 * longest that still fits there. False if memory ran out. */
static bool mark_tokens(search *search, span_queue *queue) {
    for (size_t at = 0; at < search->text.length; at++) {
        infer_token token = longest_at(search, at);
        if (token >= 0 && !span_queue_push(queue, span_of(search, at, token)))
            return false;
    }
    if (queue->n_spans == 0)
        return true;
    search->marks = infer_alloc(queue->allocator, search->text.length, sizeof *search->marks);
    if (!search->marks)
        return false;
    for (size_t at = 0; at < search->text.length; at++)
        search->marks[at] = MARK_PLAIN;

    while (queue->n_spans > 0) {
        ranked_span queued = span_queue_pop(queue);
        infer_token token = longest_at(search, queued.start);
        if (token < 0)
            continue;
        ranked_span span = span_of(search, queued.start, token);
        if (span.end == queued.end)
            take(search, span, token);
        else if (!span_queue_push(queue, span))
            return false;
    }
    return true;
}

infer_status infer_special_mark(infer_token **marks, const special_tokens *special, str text,
                                const encode_options *options, const infer_allocator *allocator,
                                infer_error *error) {
    search search = {special, text, options};
    span_queue queue = {.allocator = allocator};
    bool has_memory = mark_tokens(&search, &queue);
    infer_release(allocator, queue.spans);
    *marks = search.marks;
    return has_memory ? INFER_OK : FAIL_MEMORY(error, "tokenizing");
}
