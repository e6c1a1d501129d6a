/* All that quantize does once its command line is read. */
#ifndef INFER_QUANTIZE_STEPS_H
#define INFER_QUANTIZE_STEPS_H

#include "common/convert/convert.h"
#include "common/flags.h"
#include "common/resolve.h"
#include "quantize/budget.h"

enum {
    NOT_GIVEN = -1
};

typedef struct settings {
    const char *in;
    const char *adapter;           /* PEFT's folder, which is then converted instead of `in`; or NULL */
    const char *out, *imatrix_out; /* each may be NULL */
    convert_options convert;       /* without a type if only the importance matrix is wanted */
    budget budget;                 /* for the type "auto" */
    hub_options hub;
    flag_list tensor_types;
    const char *size;
    int32_t calibration_tokens, evaluation_tokens; /* or NOT_GIVEN */
    const char *prune, *prune_format;
    flag_list dropped_names;
    int32_t n_dropped_attention;
    float drop_limit; /* or NOT_GIVEN */
    bool allow_requantize, dry_run;
} settings;

static inline bool drops_sublayers(const settings *s) {
    return s->dropped_names.n_items > 0 || s->n_dropped_attention > 0 || s->drop_limit != NOT_GIVEN;
}

/* Prints progress, warnings and the report, but not the error. */
infer_status infer_quantize(const settings *s, infer_error *error);

#endif
