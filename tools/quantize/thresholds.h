/* The thresholds for --mlp-sparsity: see engine/sparsity.h. A model without dense MLPs gets none. */
#ifndef INFER_QUANTIZE_THRESHOLDS_H
#define INFER_QUANTIZE_THRESHOLDS_H

#include "quantize/calibrate.h"

/* Sets the key to zeros, so that a budget can count its bytes. */
infer_status infer_thresholds_reserve(conversion *c, const staged_model *model, infer_error *error);

/* Sets it for the model that a finished calibration has made. */
infer_status infer_thresholds_measure(conversion *c, const calibration *calibrated, infer_error *error);

#endif
