/* Divides a reply into reasoning, content and calls while it is generated. infer.h has the rest. */
#ifndef INFER_TEXT_CALLS_PARSER_H
#define INFER_TEXT_CALLS_PARSER_H

#include "text/calls/rules.h"
#include "text/tokenizer.h"

/* The tokenizer must outlive the parser. */
infer_status infer_reply_parser_make(infer_reply_parser **out, const reply_rules *rules,
                                     const tokenizer *tokenizer, const infer_allocator *allocator,
                                     infer_error *error);

#endif
