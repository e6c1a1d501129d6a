/* What commands need of a model's file itself, besides the model that the library loads from it. `overrides`
 * are those of infer_model_options. */
#ifndef INFER_TOOLS_MODEL_FILE_H
#define INFER_TOOLS_MODEL_FILE_H

#include "common/flags.h"

/* What INFER_OUTPUT_DEFAULT would mean, for a command that must know before it loads. Logits, if loading is
 * going to fail. */
infer_output infer_usual_output(const char *path, const flag_list *overrides);

/* Converts PEFT's folder for the model that was loaded from `path`, and loads the result. */
infer_status infer_load_peft_folder(infer_adapter **out, const char *folder, const infer_model *model,
                                    const char *path, const flag_list *overrides, infer_error *error);

#endif
