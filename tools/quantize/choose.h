/* Types that are chosen by running the model. The conversion has those of its mix, and its weights have been
 * checked. */
#ifndef INFER_QUANTIZE_CHOOSE_H
#define INFER_QUANTIZE_CHOOSE_H

#include "quantize/budget.h"
#include "quantize/stage.h"

/* Gives the free matrices the types that lose least within the budget. */
infer_status infer_choose_mix(conversion *c, const staged_model *model, token_set text, const budget *b,
                              infer_error *error);

/* For a named mix that is calibrated. Q6_K meets activations that are rounded 256 at a time, which drowns the
 * others beside a huge one. If the smaller Q5_1 does far better as the output matrix, it takes the place. */
infer_status infer_choose_output_type(conversion *c, const staged_model *model, token_set text,
                                      infer_error *error);

#endif
