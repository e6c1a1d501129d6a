/* One reply's place in a grammar, token by token. */
#ifndef INFER_SAMPLE_GRAMMAR_MATCHER_H
#define INFER_SAMPLE_GRAMMAR_MATCHER_H

#include "sample/grammar/nodes.h"

typedef struct matcher matcher;

/* The matcher keeps the grammar alive. */
infer_status infer_matcher_create(matcher **out, const infer_grammar *grammar, infer_error *error);
void infer_matcher_free(matcher *m);

/* Whether the token may come next. One outside the vocabulary may not. */
bool infer_matcher_allows(matcher *m, infer_token token);

/* The set of all such tokens, valid until the next call. NULL after a failure. */
const uint32_t *infer_matcher_mask(matcher *m);

/* Moves past a token. If it was not allowed, nothing is from then on. */
void infer_matcher_accept(matcher *m, infer_token token);

/* Whether the reply may end here. */
bool infer_matcher_is_complete(const matcher *m);

/* Any of these may run out of memory, or of the work that tokens may take. Nothing is allowed after that,
 * and this says why. */
infer_status infer_matcher_status(const matcher *m, infer_error *error);

#endif
