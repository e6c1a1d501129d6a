/* Gathers a checkpoint's chat templates from the four places where transformers has kept them. */
#ifndef INFER_TOOLS_IMPORT_VOCAB_CHAT_H
#define INFER_TOOLS_IMPORT_VOCAB_CHAT_H

#include "common/json_file.h"
#include "gguf/writer.h"

#define TEMPLATES_FOLDER "additional_chat_templates" /* has a NAME.jinja for each */

/* `tokenizer_config` may be NULL. */
infer_status infer_import_chat_templates(gguf_writer *writer, const char *folder,
                                         const json_t *tokenizer_config, infer_error *error);

#endif
