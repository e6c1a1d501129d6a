#include "engine/weights.h"

#include "base/resident.h"
#include "graph/compiled.h"

enum {
    /* Each piece of the file is given back once packed, so loading never holds much of it twice. */
    PIECE_BYTES = 16 << 20,
    WORKING_BYTES = 128 << 20 /* left free for activations and the first pages of cache */
};

size_t infer_weight_packed_bytes(const op_weight *w, const backend *device, bool packs_matrices) {
    if (w->use == WEIGHT_MATRIX && !packs_matrices)
        return 0;
    return align_up(device->packed_bytes(device, w), BACKEND_ALIGNMENT);
}

size_t infer_weights_packed_bytes(const graph *g, const backend *device, bool packs_matrices) {
    size_t n_bytes = 0;
    for (size_t i = 0; i < g->n_weights; i++)
        n_bytes += infer_weight_packed_bytes(g->weights[i], device, packs_matrices);
    return n_bytes;
}

static size_t row_bytes(const tensor_rows *rows) {
    return type_row_bytes(rows->type, (size_t)rows->n_cols);
}

size_t infer_weight_file_bytes(const op_weight *w) {
    return row_bytes(&w->rows) * (size_t)w->rows.n_rows * (size_t)w->rows.n_matrices;
}

static void warn(const infer_model_options *options, const infer_error *warning) {
    if (options->log)
        options->log(options->user, INFER_LOG_WARNING, warning->message);
}

/* Run by run, since the rows in between belong to other weights. */
static void discard_rows(const gguf_file *file, const tensor_rows *rows, size_t first, size_t end) {
    for (size_t run = (size_t)rows->run_rows, next; first < end; first = next) {
        next = (first / run + 1) * run < end ? (first / run + 1) * run : end;
        infer_gguf_discard(file, tensor_row(rows, first), (next - first) * row_bytes(rows));
    }
}

typedef struct loader {
    const backend *device;
    const gguf_file *file;
    const infer_model_options *options;
    size_t n_done, n_total; /* packed bytes */
} loader;

static infer_status pack_weight(loader *l, const op_weight *w, size_t n_bytes, infer_error *error) {
    const tensor_rows *rows = &w->rows;
    const int32_t piece_rows = (int32_t)align_up(PIECE_BYTES / row_bytes(rows) + 1, PACK_ROW_MULTIPLE);
    for (int32_t matrix = 0; matrix < rows->n_matrices; matrix++) {
        for (int32_t row = 0, n_rows; row < rows->n_rows; row += n_rows) {
            n_rows = rows->n_rows - row < piece_rows ? rows->n_rows - row : piece_rows;
            l->device->pack(l->device, w, matrix, row, n_rows, l->options->n_threads);
            size_t first = (size_t)matrix * (size_t)rows->n_rows + (size_t)row;
            discard_rows(l->file, rows, first, first + (size_t)n_rows);
        }
    }
    l->n_done += n_bytes;
    if (l->options->progress && l->options->progress(l->options->user, (float)l->n_done / (float)l->n_total))
        return FAIL(error, INFER_ERROR_CANCELLED, "loading was cancelled");
    return INFER_OK;
}

/* From the first row to the last, with whatever lies between them. */
static size_t spanned_bytes(const tensor_rows *rows) {
    const uint8_t *last = tensor_row(rows, (size_t)rows->n_rows * (size_t)rows->n_matrices - 1);
    return (size_t)(last - rows->data) + row_bytes(rows);
}

static void lock_weights(weight_storage *storage, const graph *g, const infer_model_options *options) {
    infer_error refusal;
    infer_status status = infer_memory_lock(storage->memory, storage->n_bytes, &refusal);
    storage->is_locked = status == INFER_OK;
    for (size_t i = 0; i < g->n_weights && status == INFER_OK; i++) {
        const tensor_rows *rows = &g->weights[i]->rows;
        if (!g->weights[i]->packed)
            status = infer_memory_lock(rows->data, spanned_bytes(rows), &refusal);
    }
    if (status != INFER_OK)
        warn(options, &refusal);
}

static bool allocate_storage(weight_storage *out, const graph *g, const backend *device,
                             bool packs_matrices) {
    out->n_bytes = infer_weights_packed_bytes(g, device, packs_matrices);
    if (!packs_matrices || out->n_bytes + WORKING_BYTES <= device->free_bytes(device))
        out->memory = device->allocate(device, out->n_bytes, true);
    return out->memory != NULL;
}

infer_status infer_weights_load(weight_storage *out, graph *g, const backend *device, const gguf_file *file,
                                const infer_model_options *options, infer_error *error) {
    bool packs_matrices = !(options->flags & INFER_MODEL_NO_REPACK);
    if (packs_matrices && !allocate_storage(out, g, device, true)) {
        infer_error warning;
        infer_error_set(
            &warning, INFER_ERROR_MEMORY,
            "too little memory for %zu MB of repacked weights; running from the file, which is slower",
            out->n_bytes / 1000000);
        warn(options, &warning);
        packs_matrices = false;
    }
    if (!packs_matrices && !allocate_storage(out, g, device, false))
        return FAIL_MEMORY(error, "the weights");

    loader l = {device, file, options, 0, out->n_bytes};
    for (size_t i = 0; i < g->n_weights; i++) {
        size_t n_bytes = infer_weight_packed_bytes(g->weights[i], device, packs_matrices);
        if (n_bytes == 0)
            continue;
        g->weights[i]->packed = (char *)out->memory + l.n_done;
        device->place(device, g->weights[i], g->ops, (int32_t)g->n_ops, options->n_threads);
        TRY(pack_weight(&l, g->weights[i], n_bytes, error));
    }
    if (options->flags & INFER_MODEL_MLOCK)
        lock_weights(out, g, options);
    return INFER_OK;
}

void infer_weights_release(weight_storage *storage, const graph *g, const backend *device) {
    if (storage->is_locked)
        infer_memory_unlock(storage->memory, storage->n_bytes);
    for (size_t i = 0; storage->is_locked && i < g->n_weights; i++)
        if (!g->weights[i]->packed)
            infer_memory_unlock(g->weights[i]->rows.data, spanned_bytes(&g->weights[i]->rows));
    if (storage->memory)
        device->release(device, storage->memory);
}
