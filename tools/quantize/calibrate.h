/* --calib: runs the exact model and the quantized one side by side over a text, and encodes each matrix, when
 * they reach it, for the inputs that it will really meet. */
#ifndef INFER_QUANTIZE_CALIBRATE_H
#define INFER_QUANTIZE_CALIBRATE_H

#include "quantize/journal.h"

/* Start from zero, and do not move it. */
typedef struct calibration {
    encoded_tensor *tensors; /* by tensor; those without a type are left for the writer */
    mapped_file file;
    journal *journal;
} calibration;

typedef struct calibration_request {
    const conversion *conversion; /* with its types chosen */
    const staged_model *model;
    token_set text;
    const char *out; /* the work is kept beside it */
} calibration_request;

/* The weights have been checked. Goes on from an interrupted calibration of the same kind, to the same bytes.
 * Close it even if this fails. */
infer_status infer_calibrate(calibration *out, const calibration_request *request, infer_error *error);

/* Unless the model has been written, the work stays on the disk. */
void infer_calibration_close(calibration *c, bool is_written);

#endif
