#include "quantize/adapter.h"

#include "common/import/adapter.h"
#include "common/output_file.h"

static infer_status write_adapter(output_file *file, const char *folder, const gguf_file *model,
                                  infer_error *error) {
    TRY(infer_import_adapter(folder, model, infer_output_write, file, error));
    return infer_output_commit(file, error);
}

static infer_status check_spares_model(const char *out, const gguf_file *model, infer_error *error) {
    for (int32_t i = 0; i < model->n_parts; i++)
        if (infer_same_file(out, model->part_paths[i]))
            return FAIL(error, INFER_ERROR_IO, "%s is the model itself; give the adapter another name", out);
    return INFER_OK;
}

infer_status infer_convert_adapter(const char *out, const char *folder, const char *model_path,
                                   infer_error *error) {
    gguf_file *model;
    TRY(infer_gguf_open(&model, model_path, NULL, error));
    output_file *file = NULL;
    infer_status status = check_spares_model(out, model, error);
    if (status == INFER_OK)
        status = infer_output_open(&file, out, error);
    if (status == INFER_OK)
        status = write_adapter(file, folder, model, error);
    infer_output_close(file);
    infer_gguf_close(model);
    return status;
}
