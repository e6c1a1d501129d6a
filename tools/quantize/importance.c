/* The graph is walked twice, to declare the entries and then to measure them, so each is written as soon as
 * it is known. */
#include "quantize/importance.h"

#include "quantize/inputs.h"

typedef struct recording {
    const staged_model *model;
    size_t n_ops;
    const product_step **owners; /* by tensor: the product that its entry is measured at, or NULL */
    gguf_writer *writer;
    stream stream;
    routing routes;
    float *entry;
    size_t entry_capacity;
} recording;

/* The parts of a fused tensor meet the same inputs, so the first speaks for all. */
static void declare_entries(recording *s) {
    for (const op *node = s->model->graph->ops; node < s->model->graph->ops + s->n_ops; node++) {
        const product_step *products[MAX_OP_VALUES];
        for (int32_t i = 0, n_products = infer_stage_products(products, node); i < n_products; i++) {
            const size_t tensor = infer_stage_tensor_of(s->model, products[i]->matrix);
            if (!s->owners[tensor]) {
                s->owners[tensor] = products[i];
                infer_imatrix_declare(s->writer, &s->model->source->tensors[tensor]);
            }
        }
    }
}

static infer_status write_entry(recording *s, const op *node, int32_t product, const gguf_tensor *tensor,
                                infer_error *error) {
    const size_t n_cols = (size_t)tensor->shape[0], n_matrices = (size_t)tensor->shape[2],
                 n_sums = n_matrices * n_cols;
    if (!infer_reserve(NULL, &s->entry, &s->entry_capacity, n_sums + n_matrices, sizeof *s->entry))
        return FAIL_MEMORY(error, "the importance matrix");
    for (size_t matrix = 0; matrix < n_matrices; matrix++) {
        input_rows rows;
        infer_status status = infer_inputs_gather(
            &rows, &(input_query){s->model, node, product, (int32_t)matrix, &s->routes}, &s->stream, error);
        if (status == INFER_OK)
            status = infer_inputs_sum_squares(s->entry + matrix * n_cols, &rows, tensor, s->model->n_threads,
                                              error);
        s->entry[n_sums + matrix] = (float)rows.n_rows;
        infer_inputs_release(&rows);
        TRY(status);
    }
    return infer_gguf_write_data(s->writer, s->entry, (n_sums + n_matrices) * sizeof *s->entry, error);
}

static infer_status write_entries(recording *s, const op *node, infer_error *error) {
    infer_inputs_release_routing(&s->routes);
    TRY(infer_inputs_route(&s->routes, s->model, node, &s->stream, error));
    const product_step *products[MAX_OP_VALUES];
    for (int32_t i = 0, n_products = infer_stage_products(products, node); i < n_products; i++) {
        const size_t tensor = infer_stage_tensor_of(s->model, products[i]->matrix);
        if (s->owners[tensor] == products[i])
            TRY(write_entry(s, node, i, &s->model->source->tensors[tensor], error));
    }
    return INFER_OK;
}

static infer_status run_recording(recording *s, output_file *file, token_set text,
                                  const convert_options *options, infer_error *error) {
    if (!(s->owners = infer_alloc(NULL, s->model->source->n_tensors, sizeof(product_step *))))
        return FAIL_MEMORY(error, "the importance matrix");
    TRY(infer_gguf_writer_create(&s->writer, NULL, error));
    infer_imatrix_describe(s->writer, options->calibration_text, text.n_sequences, text.length);
    declare_entries(s);
    TRY(infer_gguf_write_header(s->writer, infer_output_write, file, error));

    TRY(infer_stream_create(&s->stream, s->model, text, error));
    const double all_work = infer_stage_work(s->model, 0, s->n_ops);
    for (size_t i = 0; i < s->n_ops; i++) {
        TRY(write_entries(s, &s->model->graph->ops[i], error));
        TRY(infer_stage_step(&s->stream, s->model, i, NULL, false, error));
        if (options->progress)
            options->progress(options->user, (float)(infer_stage_work(s->model, 0, i + 1) / all_work));
    }
    TRY(infer_gguf_write_end(s->writer, error));
    return infer_output_commit(file, error);
}

infer_status infer_importance_write(output_file *file, const staged_model *model, token_set text,
                                    const convert_options *options, infer_error *error) {
    recording s = {model, infer_stage_output_op(model)};
    infer_status status = run_recording(&s, file, text, options, error);
    infer_release(NULL, s.entry);
    infer_inputs_release_routing(&s.routes);
    infer_stream_release(&s.stream, model);
    infer_gguf_writer_free(s.writer);
    infer_release(NULL, s.owners);
    return status;
}
