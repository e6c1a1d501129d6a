#include "common/model_file.h"

#include "common/import/adapter.h"
#include "models/models.h"

static infer_status open_file(gguf_file **out, const char *path, const flag_list *overrides,
                              infer_error *error) {
    const gguf_options options = {.overrides = overrides->items, .n_overrides = overrides->n_items};
    return infer_gguf_open(out, path, &options, error);
}

infer_output infer_usual_output(const char *path, const flag_list *overrides) {
    gguf_file *file = NULL;
    model_graph built = {0};
    const bool is_built = open_file(&file, path, overrides, NULL) == INFER_OK &&
                          infer_models_build(&built, file, 0, OUTPUT_USUAL, NULL, NULL) == INFER_OK;
    infer_graph_free(built.graph);
    infer_gguf_close(file);
    return is_built ? (infer_output)built.output : INFER_OUTPUT_LOGITS;
}

infer_status infer_load_peft_folder(infer_adapter **out, const char *folder, const infer_model *model,
                                    const char *path, const flag_list *overrides, infer_error *error) {
    gguf_file *file;
    TRY(open_file(&file, path, overrides, error));
    str_buffer bytes = {0};
    infer_status status = infer_import_adapter(folder, file, infer_gguf_sink_buffer, &bytes, error);
    infer_gguf_close(file);
    if (status == INFER_OK) {
        status = infer_adapter_from_memory(out, model, bytes.data, bytes.length, 0, error);
        if (status != INFER_OK)
            infer_error_prefix(error, "%s", folder);
    }
    infer_str_release(&bytes);
    return status;
}
