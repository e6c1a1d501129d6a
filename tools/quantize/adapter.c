#include "quantize/adapter.h"

#include "common/convert/convert.h"
#include "common/import/adapter.h"

static infer_status write_adapter(output_file *file, const char *folder, const gguf_file *model,
                                  infer_error *error) {
    TRY(infer_import_adapter(folder, model, infer_output_write, file, error));
    return infer_output_commit(file, error);
}

infer_status infer_convert_adapter(const char *out, const char *folder, const char *model_path,
                                   infer_error *error) {
    gguf_file *model;
    TRY(infer_gguf_open(&model, model_path, NULL, error));
    output_file *file = NULL;
    infer_status status = infer_convert_spare_inputs(out, model, folder, error);
    if (status == INFER_OK)
        status = infer_output_open(&file, out, error);
    if (status == INFER_OK)
        status = write_adapter(file, folder, model, error);
    infer_output_close(file);
    infer_gguf_close(model);
    return status;
}
