/* Asks a file what it was made for, where a command must know before loading it. */
#include "command.h"
#include "models/models.h"

infer_output command_usual_output(const model_flags *flags) {
    gguf_file *file = NULL;
    model_graph built = {0};
    const bool is_built = command_open_file(&file, flags, NULL) == INFER_OK &&
                          infer_models_build(&built, file, 0, OUTPUT_USUAL, NULL, NULL) == INFER_OK;
    infer_graph_free(built.graph);
    infer_gguf_close(file);
    return is_built ? (infer_output)built.output : INFER_OUTPUT_LOGITS;
}
