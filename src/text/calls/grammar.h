/* The grammar of a chat's reply. Whatever the parser takes for a call, this has held to the tool's schema. */
#ifndef INFER_TEXT_CALLS_GRAMMAR_H
#define INFER_TEXT_CALLS_GRAMMAR_H

#include "text/calls/rules.h"

/* The rules have a format for calls, a schema for the answer, or both. */
grammar_node infer_grammar_reply(grammar_builder *b, const reply_rules *rules);

#endif
