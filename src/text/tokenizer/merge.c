#include "text/tokenizer/merge.h"

/* Queues the symbol at `start` with the next one, if there is one and they have a rank. */
static bool offer_pair(merger *merger, str word, uint32_t start, pair_rank_fn *rank, void *user) {
    uint32_t middle = merger->symbols[start].end;
    if (middle == word.length)
        return true;
    ranked_span pair = {.start = start, .end = merger->symbols[middle].end};
    pair.rank = rank(user, (str){word.data + start, pair.end - start}, middle - start);
    return pair.rank == NO_MERGE || span_queue_push(&merger->queue, pair);
}

bool infer_merge(merger *merger, str word, pair_rank_fn *rank, void *user) {
    if (!infer_reserve(merger->queue.allocator, &merger->symbols, &merger->capacity, word.length + 1,
                       sizeof *merger->symbols))
        return false;
    struct symbol *symbols = merger->symbols;
    for (uint32_t start = 0, previous = 0; start < word.length;
         previous = start, start = symbols[start].end) {
        symbols[start] = (struct symbol){previous, (uint32_t)character_end(word, start)};
        if (start > 0 && !offer_pair(merger, word, previous, rank, user))
            return false;
    }

    while (merger->queue.n_spans > 0) {
        ranked_span pair = span_queue_pop(&merger->queue);
        uint32_t middle = symbols[pair.start].end;
        if (middle == 0 || middle >= pair.end || symbols[middle].end != pair.end)
            continue; /* one of the two has joined another since */
        symbols[pair.start].end = pair.end;
        symbols[middle].end = 0;
        symbols[pair.end].previous = pair.start;
        if ((pair.start > 0 && !offer_pair(merger, word, symbols[pair.start].previous, rank, user)) ||
            !offer_pair(merger, word, pair.start, rank, user))
            return false;
    }
    return true;
}

void infer_merger_release(merger *merger) {
    infer_release(merger->queue.allocator, merger->queue.spans);
    infer_release(merger->queue.allocator, merger->symbols);
}
