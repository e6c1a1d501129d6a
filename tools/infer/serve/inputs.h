/* From the fields of a request to its prompts. */
#ifndef INFER_SERVE_INPUTS_H
#define INFER_SERVE_INPUTS_H

#include "exchange.h"

/* Adds the prompts of a field that holds a text, an array of tokens, or an array of either. Each must leave
 * `n_more` tokens of the context. */
infer_status inputs_add_prompts(exchange *x, const json_t *request, const char *field, int32_t n_more,
                                infer_error *error);

/* Its message names no field. */
infer_status inputs_read_tokens(infer_prompt **out, const service *service, const json_t *array,
                                infer_error *error);

/* Renders the body's conversation. */
infer_status inputs_read_chat(infer_prompt **out, const exchange *x, const json_t *request, bool must_fit,
                              infer_error *error);

#endif
