/* A staged model as a chain of sublayers, and running it without some of them. */
#ifndef INFER_QUANTIZE_SUBLAYERS_H
#define INFER_QUANTIZE_SUBLAYERS_H

#include "models/hparams.h"
#include "quantize/stage.h"

typedef struct sublayer {
    int32_t layer;
    sublayer_kind kind;
    size_t first_op, last_op;
    size_t sum_op;         /* which adds to `before`. Any ops after it take the sum further */
    int32_t before, after; /* the residual stream's values */
    bool lends_cache;      /* to later layers, and so it must stay */
    bool is_dropped;
} sublayer;

/* Those that the source has, in the order in which they run. */
typedef struct sublayer_list {
    sublayer *items;
    size_t n_items;
    int32_t n_layers;
} sublayer_list;

static inline const char *sublayer_name(sublayer_kind kind) {
    return kind == SUBLAYER_ATTENTION ? "attn" : "ffn";
}

/* Release the items with infer_release. */
infer_status infer_sublayers_list(sublayer_list *out, const staged_model *model, infer_error *error);

/* The dropped sublayer that takes this op with it, if any. `list` may be NULL. */
const sublayer *infer_sublayers_dropping(const sublayer_list *list, const staged_model *model, size_t index);

/* Instead of running one of a sublayer's ops. Its sum_op passes the residual stream on as it is. */
infer_status infer_sublayers_bypass(stream *s, const staged_model *model, const sublayer *dropped,
                                    size_t index, infer_error *error);

/* As infer_stage_step, but with a bypass where that is due. */
infer_status infer_sublayers_step(stream *s, const staged_model *model, const sublayer_list *list,
                                  size_t index, const encoded_tensor *stand_ins, bool rounds_activations,
                                  infer_error *error);

#endif
