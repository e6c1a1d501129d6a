/* Recognises the steps that a tokenizer.json puts before its model. GGUF cannot describe such steps, only
 * name them, so any that no name stands for are refused: a near miss would give a model that quietly answers
 * worse. */
#ifndef INFER_TOOLS_IMPORT_VOCAB_PIPELINE_H
#define INFER_TOOLS_IMPORT_VOCAB_PIPELINE_H

#include "common/json_file.h"

#define WORD_CONTINUES "##" /* before a token of WordPiece that does not start a word */

typedef enum text_model {
    TEXT_BYTE_BPE,
    TEXT_PIECE_BPE, /* in SentencePiece's style */
    TEXT_WORDPIECE
} text_model;

typedef struct text_pipeline {
    text_model model;
    const char *pre;                          /* tokenizer.ggml.pre */
    bool adds_space_prefix, splits_at_spaces; /* TEXT_PIECE_BPE */
    bool lowercases, strips_accents;          /* TEXT_WORDPIECE */
} text_pipeline;

/* As Kimi's checkpoints spell it. */
extern const char infer_kimi_pattern[];

infer_status infer_import_pipeline(text_pipeline *out, const json_t *tokenizer, infer_error *error);

#endif
