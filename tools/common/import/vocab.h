/* Converts the tokenizer of a Hugging Face checkpoint to GGUF keys. */
#ifndef INFER_TOOLS_IMPORT_VOCAB_H
#define INFER_TOOLS_IMPORT_VOCAB_H

#include "gguf/writer.h"

/* Adds every `tokenizer.*` key, chat templates included, from `folder`'s tokenizer.json (or vocab.txt, or
 * tiktoken.model) and from those of tokenizer_config.json, special_tokens_map.json, generation_config.json,
 * config.json, chat_template.jinja and chat_template.json that exist. The token list gets exactly `n_rows`
 * entries, one for each row of the embedding; 0 means as many as the tokenizer has. */
infer_status infer_import_vocab(gguf_writer *writer, const char *folder, int32_t n_rows, infer_error *error);

#endif
