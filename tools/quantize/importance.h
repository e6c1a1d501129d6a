/* Makes an importance matrix, with the entries that llama-imatrix gives one: those of the layers' matrices.
 */
#ifndef INFER_QUANTIZE_IMPORTANCE_H
#define INFER_QUANTIZE_IMPORTANCE_H

#include "quantize/stage.h"

/* Runs the model once, with exact activations, and commits the file. The options give the text's path and the
 * progress. */
infer_status infer_importance_write(output_file *file, const staged_model *model, token_set text,
                                    const convert_options *options, infer_error *error);

#endif
