/* Adapters may have a pattern for each matrix, but those are only names, whose dots stand for any byte. Names
 * go into a trie, from their last symbol back. The few other patterns are tried in turn. */
#include "common/import/module_patterns.h"

#include <ctype.h>
#include <stdio.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/error.h"
#include "base/memory.h"

enum {
    MAX_EXPRESSIONS = 256,
    MAX_PATTERN_BYTES = 1024,
    MAX_STEPS = 10000, /* of one expression, or through the trie */
    /* The symbols of a name, beside bytes. */
    ANY_BYTE = -1,
    START = -2
};

typedef struct name_node {
    struct name_node *child, *sibling;
    int32_t symbol;
    int32_t pattern; /* the first whose name starts here, or NO_PATTERN */
} name_node;

typedef struct expression {
    pcre2_code *code;
    int32_t pattern;
} expression;

struct module_patterns {
    int32_t n_patterns, n_expressions;
    arena nodes;
    name_node root;
    expression expressions[MAX_EXPRESSIONS];
    pcre2_match_context *limits;
    pcre2_match_data *match;
};

module_patterns *infer_module_patterns_create(void) {
    module_patterns *self = infer_alloc(NULL, 1, sizeof *self);
    if (!self)
        return NULL;
    self->root.pattern = NO_PATTERN;
    self->limits = pcre2_match_context_create(NULL);
    self->match = pcre2_match_data_create(1, NULL);
    if (!self->limits || !self->match) {
        infer_module_patterns_free(self);
        return NULL;
    }
    pcre2_set_match_limit(self->limits, MAX_STEPS);
    return self;
}

void infer_module_patterns_free(module_patterns *patterns) {
    if (!patterns)
        return;
    for (int32_t i = 0; i < patterns->n_expressions; i++)
        pcre2_code_free(patterns->expressions[i].code);
    pcre2_match_context_free(patterns->limits);
    pcre2_match_data_free(patterns->match);
    infer_arena_release(&patterns->nodes);
    infer_release(NULL, patterns);
}

/* ---- Adding ---- */

/* Returns the number of symbols, which is 0 unless the pattern is only a name. */
static size_t spell_name(int32_t symbols[MAX_PATTERN_BYTES], const char *pattern) {
    size_t n = 0;
    for (const char *c = pattern; *c && strcmp(c, "$") != 0; c++) {
        if (*c == '^' && c == pattern)
            symbols[n++] = START;
        else if (*c == '.')
            symbols[n++] = ANY_BYTE;
        else if (*c == '\\' && c[1] == '.')
            symbols[n++] = (unsigned char)*++c;
        else if (*c == '_' || isalnum((unsigned char)*c))
            symbols[n++] = (unsigned char)*c;
        else
            return 0;
    }
    return n;
}

static infer_status add_name(module_patterns *self, const int32_t *symbols, size_t n, infer_error *error) {
    name_node *node = &self->root;
    while (n-- > 0) {
        name_node **link = &node->child;
        while (*link && (*link)->symbol != symbols[n])
            link = &(*link)->sibling;
        if (!*link) {
            if (!(*link = infer_arena_alloc(&self->nodes, 1, sizeof **link)))
                return FAIL_MEMORY(error, "the patterns");
            **link = (name_node){.symbol = symbols[n], .pattern = NO_PATTERN};
        }
        node = *link;
    }
    if (node->pattern == NO_PATTERN)
        node->pattern = self->n_patterns;
    return INFER_OK;
}

static infer_status add_expression(module_patterns *self, const char *pattern, infer_error *error) {
    if (self->n_expressions == MAX_EXPRESSIONS)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "there may be %d patterns that are more than names",
                    MAX_EXPRESSIONS);
    char whole[MAX_PATTERN_BYTES + 16];
    snprintf(whole, sizeof whole, "(.*\\.)?(%s)$", pattern);
    int fault;
    PCRE2_SIZE offset;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)whole, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &fault, &offset, NULL);
    if (!code)
        return FAIL(error, INFER_ERROR_FORMAT, "\"%.200s\" is not a regular expression", pattern);
    self->expressions[self->n_expressions++] = (expression){code, self->n_patterns};
    return INFER_OK;
}

infer_status infer_module_patterns_add(module_patterns *patterns, const char *pattern, infer_error *error) {
    if (strlen(pattern) > MAX_PATTERN_BYTES)
        return FAIL(error, INFER_ERROR_FORMAT, "a pattern may have %d bytes", MAX_PATTERN_BYTES);
    int32_t symbols[MAX_PATTERN_BYTES];
    const size_t n_symbols = spell_name(symbols, pattern);
    TRY(n_symbols > 0 ? add_name(patterns, symbols, n_symbols, error)
                      : add_expression(patterns, pattern, error));
    patterns->n_patterns++;
    return INFER_OK;
}

/* ---- Finding ---- */

typedef struct search {
    str module;
    int32_t first, n_steps;
} search;

/* The way to `node` has matched the module's last `n_matched` symbols, of which START is the last to come. */
static void follow(search *s, const name_node *node, size_t n_matched) {
    const size_t length = s->module.length;
    const int32_t next = n_matched < length ? (unsigned char)s->module.data[length - 1 - n_matched] : START;
    if ((next == '.' || next == START) && node->pattern < s->first)
        s->first = node->pattern;
    for (const name_node *child = node->child; child && ++s->n_steps <= MAX_STEPS; child = child->sibling)
        if (child->symbol == next || (child->symbol == ANY_BYTE && next != START))
            follow(s, child, n_matched + 1);
}

infer_status infer_module_patterns_find(int32_t *out, const module_patterns *patterns, str module,
                                        infer_error *error) {
    search s = {module, NO_PATTERN};
    follow(&s, &patterns->root, 0);
    bool is_too_slow = s.n_steps > MAX_STEPS;
    const expression *end = patterns->expressions + patterns->n_expressions;
    for (const expression *e = patterns->expressions; e < end && e->pattern < s.first && !is_too_slow; e++) {
        const int result = pcre2_match(e->code, (PCRE2_SPTR)module.data, module.length, 0, 0, patterns->match,
                                       patterns->limits);
        s.first = result >= 0 ? e->pattern : s.first;
        is_too_slow = result < 0 && result != PCRE2_ERROR_NOMATCH;
    }
    *out = s.first;
    return is_too_slow ? FAIL(error, INFER_ERROR_UNSUPPORTED, "matching takes more than %d steps on %.*s",
                              MAX_STEPS, STR_ARGS(module))
                       : INFER_OK;
}
