/* What quantize tells of its result. */
#ifndef INFER_QUANTIZE_REPORT_H
#define INFER_QUANTIZE_REPORT_H

#include "common/scores.h"
#include "quantize/sublayers.h"

/* Warns if a quantized tensor is rounded again. */
void infer_report_requantizing(const conversion *c);

/* Each tensor's types and size, on stdout. The rest goes to stderr. */
void infer_report_tensors(const conversion *c);

/* `finished` is as for infer_convert_write. `out` is NULL if nothing was written. */
void infer_report_sizes(const conversion *c, const encoded_tensor *finished, const char *out);

/* As --drop takes them. */
void infer_report_dropped(const sublayer_list *list);

/* The remark follows the text's name. */
void infer_report_scores(const scores *found, const char *text_name, const char *remark);

#endif
