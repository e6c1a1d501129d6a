#include "sample/grammar/token_table.h"

#include "base/memory.h"

/* A stable merge sort. `spare` has room for half of the tokens. */
static void sort_by_text(infer_token *tokens, infer_token *spare, size_t n, const token_entry *entries) {
    if (n < 2)
        return;
    const size_t half = n / 2;
    sort_by_text(tokens, spare, half, entries);
    sort_by_text(tokens + half, spare, n - half, entries);
    memcpy(spare, tokens, half * sizeof *tokens);
    for (size_t left = 0, right = half, to = 0; left < half; to++) {
        const bool takes_right =
            right < n && compare_texts(entries[tokens[right]].text, entries[spare[left]].text) < 0;
        tokens[to] = takes_right ? tokens[right++] : spare[left++];
    }
}

/* Counts the nodes, and writes them unless `trie` is NULL. */
static size_t lay_out_trie(trie_node *trie, const token_table *table) {
    size_t path[MAX_TOKEN_BYTES], n_nodes = 0;
    str previous = {0};
    for (int32_t i = 0; i < table->n_tokens; i++) {
        const infer_token token = table->sorted[i];
        if (!is_text_token(table->entries[token]))
            continue;
        const str text = table->entries[token].text;
        size_t n_shared = 0;
        while (n_shared < previous.length && n_shared + 1 < text.length &&
               previous.data[n_shared] == text.data[n_shared])
            n_shared++;
        for (size_t depth = n_shared; depth < text.length; depth++) {
            path[depth] = n_nodes++;
            if (trie)
                trie[path[depth]] = (trie_node){depth + 1 == text.length ? token : -1, 0, (uint16_t)depth,
                                                (uint8_t)text.data[depth]};
        }
        for (size_t depth = 0; trie && depth < text.length; depth++)
            trie[path[depth]].end = (uint32_t)n_nodes;
        previous = text;
    }
    return n_nodes;
}

static bool index_tokens(token_table *table) {
    const size_t n_tokens = (size_t)table->n_tokens;
    infer_token *spare = infer_alloc(table->allocator, n_tokens / 2, sizeof *spare);
    if (!spare)
        return false;
    sort_by_text(table->sorted, spare, n_tokens, table->entries);
    infer_release(table->allocator, spare);

    table->n_trie_nodes = (uint32_t)lay_out_trie(NULL, table); /* a vocabulary has under 4 GiB of text */
    table->trie = infer_alloc(table->allocator, table->n_trie_nodes, sizeof *table->trie);
    table->ends = infer_alloc(table->allocator, (size_t)table->n_ends, sizeof *table->ends);
    if (!table->trie || !table->ends)
        return false;
    lay_out_trie(table->trie, table);
    for (infer_token token = 0, *end = table->ends; token < table->n_tokens; token++)
        if (table->entries[token].role == ROLE_END)
            *end++ = token;
    return true;
}

token_table *infer_token_table_create(int32_t n_tokens, token_entry (*describe)(const void *, infer_token),
                                      const void *vocabulary, const infer_allocator *allocator) {
    token_table *table = infer_alloc(allocator, 1, sizeof *table);
    if (!table)
        return NULL;
    *table = (token_table){.allocator = allocator, .n_tokens = n_tokens};
    table->entries = infer_alloc(allocator, (size_t)n_tokens, sizeof *table->entries);
    table->sorted = infer_alloc(allocator, (size_t)n_tokens, sizeof *table->sorted);
    if (table->entries && table->sorted) {
        for (infer_token token = 0; token < n_tokens; token++) {
            table->entries[token] = describe(vocabulary, token);
            table->sorted[token] = token;
            table->n_ends += table->entries[token].role == ROLE_END;
        }
        if (index_tokens(table))
            return table;
    }
    infer_token_table_free(table);
    return NULL;
}

void infer_token_table_free(token_table *table) {
    if (!table)
        return;
    infer_release(table->allocator, table->entries);
    infer_release(table->allocator, table->sorted);
    infer_release(table->allocator, table->ends);
    infer_release(table->allocator, table->trie);
    infer_release(table->allocator, table);
}

infer_token infer_token_table_find(const token_table *table, str text) {
    int32_t low = 0;
    for (int32_t high = table->n_tokens; low < high;) {
        const int32_t middle = low + (high - low) / 2;
        if (compare_texts(table->entries[table->sorted[middle]].text, text) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    infer_token found = -1;
    for (; low < table->n_tokens && str_equal(table->entries[table->sorted[low]].text, text); low++)
        if (found < 0 || table->entries[found].role == ROLE_TEXT)
            found = table->sorted[low];
    return found;
}
