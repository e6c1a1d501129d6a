/* Choosing whole sublayers to leave out. Each way marks more of the list, and leaves some attention. */
#ifndef INFER_QUANTIZE_DROP_H
#define INFER_QUANTIZE_DROP_H

#include "quantize/sublayers.h"

/* `names` is as in "attn.3,ffn.7-9". Without a list, only its form is checked. (drop.c) */
infer_status infer_drop_named(sublayer_list *list, const char *names, infer_error *error);

/* Gate-Norm: the attention sublayers whose queries and keys are coupled least. (drop_gate_norm.c) */
infer_status infer_drop_by_gate_norm(sublayer_list *list, const staged_model *model, int32_t count,
                                     const convert_options *options, infer_error *error);

/* One after another, the sublayer that adds least to the KL divergence from the whole model on the start of
 * the text, while that stays within the limit. (drop_kl.c) */
infer_status infer_drop_by_divergence(sublayer_list *list, const staged_model *model, token_set text,
                                      float limit, const convert_options *options, infer_error *error);

/* Of those that are not marked. */
int32_t infer_drop_count_attention(const sublayer_list *list);

/* Takes the marked sublayers' tensors out of a conversion that has its types, and sets the keys that say so.
 */
void infer_drop_apply(conversion *c, const sublayer_list *list);

#endif
