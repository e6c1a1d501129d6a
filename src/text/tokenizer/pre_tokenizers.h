/* The values of tokenizer.ggml.pre, and what each means for byte-level BPE. */
#ifndef INFER_TOKENIZER_PRE_TOKENIZERS_H
#define INFER_TOKENIZER_PRE_TOKENIZERS_H

#include "text/tokenizer/splitter.h"

typedef struct pre_tokenizer {
    const char *names; /* separated by spaces */
    const char *passes[MAX_PASSES];
    bool prefers_whole_words; /* a word that is a token is not merged */
    bool adds_bos, adds_sep;  /* unless the file says otherwise */
} pre_tokenizer;

/* NULL for an unknown name. */
const pre_tokenizer *infer_pre_tokenizer_find(str name);

#endif
