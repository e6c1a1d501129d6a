/* JSON Pointers in a URI's fragment, as `$ref` has them. */
#ifndef INFER_SAMPLE_GRAMMAR_POINTER_H
#define INFER_SAMPLE_GRAMMAR_POINTER_H

#include <jansson.h>

#include "base/str.h"

static inline bool is_local_pointer(str reference) {
    return str_is(reference, "#") || str_starts_with(reference, str_from("#/"));
}

/* NULL if the reference is of another kind, or points to nothing. */
const json_t *infer_pointer_follow(const json_t *document, str reference);

#endif
