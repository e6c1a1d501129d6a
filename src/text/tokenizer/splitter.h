/* Splits text into words by passes of regular expressions. Each pass divides the pieces of the one before,
 * and sees nothing outside the piece. The text between two matches is a piece too, so nothing is lost. */
#ifndef INFER_TOKENIZER_SPLITTER_H
#define INFER_TOKENIZER_SPLITTER_H

#include "base/str.h"

enum {
    MAX_PASSES = 6
};

/* Immutable, so threads may share it. */
typedef struct splitter splitter;

/* `patterns` ends at MAX_PASSES or a NULL. None may match the empty string. Free `*out` after a failure too.
 */
infer_status infer_splitter_create(splitter **out, const char *const *patterns,
                                   const infer_allocator *allocator, infer_error *error);
void infer_splitter_free(splitter *splitter);

typedef infer_status word_fn(void *user, str word);

/* `text` must be valid UTF-8. Words come in order, and none is empty. */
infer_status infer_splitter_run(const splitter *splitter, str text, word_fn *on_word, void *user,
                                infer_error *error);

#endif
