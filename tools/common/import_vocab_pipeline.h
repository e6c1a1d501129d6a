/* Recognises the steps that a tokenizer.json puts before its merges. GGUF cannot describe such steps, only
 * name them, so any that no name stands for are refused: a near miss would give a model that quietly answers
 * worse. */
#ifndef INFER_TOOLS_IMPORT_VOCAB_PIPELINE_H
#define INFER_TOOLS_IMPORT_VOCAB_PIPELINE_H

#include "common/json_file.h"

#define SPACE_MARK "\xE2\x96\x81" /* U+2581 */

typedef struct text_pipeline {
    const char *pre; /* tokenizer.ggml.pre for byte-level BPE; NULL for the SentencePiece style */
    bool adds_space_prefix;
    bool splits_at_spaces;
} text_pipeline;

infer_status infer_import_pipeline(text_pipeline *out, const json_t *tokenizer, infer_error *error);

#endif
