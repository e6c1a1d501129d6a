/* One step of a calibration: an op's matrices are encoded, and both streams pass through it. */
#ifndef INFER_QUANTIZE_CALIBRATE_OP_H
#define INFER_QUANTIZE_CALIBRATE_OP_H

#include "quantize/calibrate.h"

enum {
    EXACT,
    QUANTIZED,
    N_STREAMS
};

typedef struct calibrator {
    const conversion *conversion;
    const staged_model *model;
    const sublayer_list *sublayers;
    token_set text;
    journal *journal;
    stream streams[N_STREAMS];
    encoded_tensor *stand_ins; /* by tensor; only those of the current op are in memory */
    double work, work_done;    /* in multiply-adds, roughly */
} calibrator;

bool infer_calibrate_op_encodes(const calibrator *c, size_t index);

/* About what infer_calibrate_op adds to `work_done`. */
double infer_calibrate_op_work(const calibrator *c, size_t index);

/* The streams stop before the output op, which is the last to give here. */
infer_status infer_calibrate_op(calibrator *c, size_t index, infer_error *error);

#endif
