/* Grammars over a model's vocabulary. */
#ifndef INFER_ENGINE_GRAMMAR_H
#define INFER_ENGINE_GRAMMAR_H

#include "sample/grammar/grammar.h"

/* Any thread may call it. A model's first call indexes its vocabulary. */
infer_status infer_grammar_begin_for_model(grammar_builder **out, const infer_model *model,
                                           infer_error *error);

#endif
