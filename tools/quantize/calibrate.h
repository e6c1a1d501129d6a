/* --calib: runs the exact model and the quantized one side by side over a text, and encodes each matrix, when
 * they reach it, for the inputs that it will really meet. Both use the exact embedding: a tied one is
 * encoded last, and making up for an untied one gains nothing measurable. The exact model keeps the
 * sublayers that are dropped, so later matrices make up for those too. */
#ifndef INFER_QUANTIZE_CALIBRATE_H
#define INFER_QUANTIZE_CALIBRATE_H

#include "quantize/journal.h"
#include "quantize/sublayers.h"

/* Start from zero, and do not move it. */
typedef struct calibration {
    const conversion *conversion;
    const staged_model *model;
    const sublayer_list *sublayers;
    token_set text;
    journal *journal;

    /* The result. */
    encoded_tensor *tensors; /* by tensor; those without a type are left for the writer */
    mapped_file file;
} calibration;

/* Finds what would stop a calibration, before any long work, and takes its folder beside `output`. The
 * arguments are borrowed. Close it even if this fails. */
infer_status infer_calibration_open(calibration *out, const conversion *c, const staged_model *model,
                                    const sublayer_list *sublayers, token_set text, const output_file *output,
                                    infer_error *error);

/* Once the types are final and the weights checked. Goes on from an interrupted calibration of the same kind,
 * to the same bytes. */
infer_status infer_calibrate(calibration *c, infer_error *error);

/* Unless the model has been written, the work stays on the disk. */
void infer_calibration_close(calibration *c, bool is_written);

#endif
