/* Turns the outputs of a text's rows into its embedding or scores. Rows come in order of position and are
 * summed here, so the result does not depend on how steps divided them. */
#ifndef INFER_ENGINE_POOLING_H
#define INFER_ENGINE_POOLING_H

#include "engine/model.h"
#include "engine/scheduler.h"

typedef struct pooler pooler;

/* Checks all but the tokens, and fills in the pooling and the dimensions. `given` may be NULL. */
infer_status infer_pooler_read_request(infer_embedding_request *out, const infer_model_info *info,
                                       const infer_embedding_request *given, infer_error *error);

/* Also tells the job, which has its tokens, what rows to give. Free the pooler with infer_release. */
infer_status infer_pooler_create(pooler **out, job *j, const infer_model *model,
                                 const infer_embedding_request *request, infer_error *error);

void infer_pooler_add(pooler *p, const float *row);

/* Once, after the last row. The event then points into the pooler. Fails if a value is not finite. */
infer_status infer_pooler_finish(infer_event *event, pooler *p, infer_error *error);

#endif
