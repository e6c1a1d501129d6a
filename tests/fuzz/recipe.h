/* A GGUF file as text, in which a mutation cannot spoil a length or an offset. Tabs part the fields:
 *
 *     #recipe
 *     llama.block_count      u32      2
 *     tokenizer.ggml.tokens  [string  a   b   c
 *     output_norm.weight     F32      64  =   1   0.5
 *     token_embd.weight      Q4_0     64  3
 *
 * The values after "=" repeat, in an F32 tensor. Other tensors hold noise. A faulty line is passed over. */
#ifndef INFER_TESTS_FUZZ_RECIPE_H
#define INFER_TESTS_FUZZ_RECIPE_H

#include "fuzz/harness.h"

#include "gguf/writer.h"

/* A sink whose `user` is a str_buffer. It fails before a large alignment can fill the memory with padding. */
gguf_sink_fn append_to_small_file;

/* Writes a scratch file: the one that `text` describes if it is a recipe, and else the text itself. A
 * `filler` that is not 0 takes the place of the noise. */
test_path cook_file(const char *name, str text, uint8_t filler);

#endif
