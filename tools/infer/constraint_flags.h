/* The flags that limit what a reply may say: a grammar or schema, and logit biases. */
#ifndef INFER_TOOL_CONSTRAINT_FLAGS_H
#define INFER_TOOL_CONSTRAINT_FLAGS_H

#include "base/str.h"
#include "common/flags.h"

/* Start from zero. */
typedef struct constraint_flags {
    const char *schema_text, *schema_path, *grammar_text, *grammar_path;
    flag_list bias_texts;

    str_buffer source;      /* its data is NULL if there is none */
    infer_grammar *grammar; /* likewise */
    infer_logit_bias *biases;
    size_t n_biases;
} constraint_flags;

extern const flag constraint_flag_table[];

/* Reads and checks all that can be without a model. */
infer_status constraint_flags_settle(constraint_flags *flags, infer_error *error);

/* The request and the sampling then borrow from the flags. */
infer_status constraint_flags_apply(infer_request *request, infer_sampling *sampling, constraint_flags *flags,
                                    const infer_model *model, infer_error *error);

/* Before the model is freed. */
void constraint_flags_release(constraint_flags *flags);

#endif
