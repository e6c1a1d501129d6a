/* --prune: which matrices get a sparse type, and which. Each is a form of TYPE's own tensor type. */
#ifndef INFER_QUANTIZE_SPARSE_TYPES_H
#define INFER_QUANTIZE_SPARSE_TYPES_H

#include "common/convert/convert.h"

/* Fails with INFER_ERROR_ARGUMENT if the options' type, which is a known one, cannot be pruned as they ask.
 */
infer_status infer_sparse_types_check(const convert_options *options, infer_error *error);

/* For a conversion that has the types of its mix. Without pruning, it only tells if the source looks pruned.
 */
infer_status infer_sparse_types_choose(conversion *c, infer_error *error);

#endif
