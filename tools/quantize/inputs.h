/* The rows that meet each matrix of an op, when it runs on a stream. */
#ifndef INFER_QUANTIZE_INPUTS_H
#define INFER_QUANTIZE_INPUTS_H

#include "quantize/stage.h"

/* The tokens that an OP_EXPERTS sends to each expert. Expert e has the items from starts[e] to starts[e + 1].
 */
typedef struct routing {
    int64_t *starts; /* [n_experts + 1] */
    int64_t *rows;   /* of the stream, ascending for each expert */
    float *shares;   /* what the expert's output is multiplied by */
} routing;

/* For any other kind of op, this leaves `out` zeroed. Release it even after a failure. */
infer_status infer_inputs_route(routing *out, const staged_model *model, const op *node, const stream *s,
                                infer_error *error);
void infer_inputs_release_routing(routing *routes);

typedef struct input_query {
    const staged_model *model;
    const op *node;  /* of the graph */
    int32_t product; /* an index into what infer_stage_products lists */
    int32_t matrix;  /* of a stack: an expert or a head */

    /* Only for experts. The routing may be another stream's, of the same text. The last two are as for
     * infer_stage_bind, and say how gate and up make the rows that meet the down matrix. */
    const routing *routes;
    const encoded_tensor *stand_ins;
    bool rounds_activations;
} input_query;

typedef struct input_rows {
    const float *data; /* [n_rows][n_cols], perhaps the stream's own */
    int64_t n_rows;    /* 0 for an expert that never fired */
    int32_t n_cols;
    float *owned;
} input_rows;

/* The rows after the op's norm, and before any column map or rotation. All products of an OP_LINEAR meet the
 * same rows, and so do an expert's gate and up. Release them even after a failure. */
infer_status infer_inputs_gather(input_rows *out, const input_query *query, const stream *s,
                                 infer_error *error);
void infer_inputs_release(input_rows *rows);

/* Of each column. Fails, naming the matrix, unless they are finite. */
infer_status infer_inputs_sum_squares(float *out, const input_rows *rows, const gguf_tensor *matrix,
                                      int32_t n_threads, infer_error *error);

#endif
