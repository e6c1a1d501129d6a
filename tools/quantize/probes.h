/* What each of many small changes to a model does to its predictions, on a short sample of a text. A probe
 * leaves the model's own stream at one op, passes that op in another way, and runs through the rest. */
#ifndef INFER_QUANTIZE_PROBES_H
#define INFER_QUANTIZE_PROBES_H

#include "quantize/score.h"
#include "quantize/sublayers.h"

typedef struct probe {
    size_t op;
    double divergence; /* the result: from the model without the change */
} probe;

typedef struct probing {
    /* The model, whose activations are exact. The last two may be NULL. */
    const staged_model *model;
    const sublayer_list *sublayers;
    const encoded_tensor *stand_ins;

    probe *probes; /* in the order of their ops */
    size_t n_probes;
    /* Takes a stream through a probe's op, as infer_stage_step would. */
    infer_status (*pass)(void *owner, size_t probe, stream *s, infer_error *error);
    /* Instead of that, for a probe of the output op. */
    infer_status (*bind_head)(output_head **out, void *owner, size_t probe, infer_error *error);
    void *owner;

    infer_progress_fn *progress; /* or NULL */
    void *user;
} probing;

infer_status infer_probes_run(const probing *p, token_set text, infer_error *error);

#endif
