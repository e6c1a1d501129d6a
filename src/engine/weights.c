#include "engine/weights.h"

#include "base/resident.h"
#include "cluster/task.h"
#include "formats/sparse.h"

enum {
    /* Each piece of the file is given back once packed, so loading never holds much of it twice. */
    PIECE_BYTES = 16 << 20,
    WORKING_BYTES = 128 << 20 /* of the host's, left free for activations and the first pages of cache */
};

static bool is_used(const op_weight *w) {
    return w->rows.data != NULL;
}

size_t infer_weight_packed_bytes(const op_weight *w, const compute_device *device, bool packs_matrices) {
    if (!is_used(w) || (w->use == WEIGHT_MATRIX && !packs_matrices && !device->backend->has_own_memory))
        return 0;
    return device_align(device, device->backend->packed_bytes(device->backend, w));
}

size_t infer_weights_packed_bytes(const split_graph *split, int32_t part, bool packs_matrices) {
    const graph_part *p = &split->parts[part];
    size_t n_bytes = 0;
    for (size_t i = 0; i < split->graph->n_weights; i++)
        n_bytes += infer_weight_packed_bytes(&p->weights[i], p->device, packs_matrices);
    return n_bytes;
}

static size_t row_bytes(const tensor_rows *rows) {
    return type_row_bytes(rows->type, (size_t)rows->n_cols);
}

size_t infer_weights_mapped_bytes(const split_graph *split, int32_t part, bool packs_matrices) {
    const graph_part *p = &split->parts[part];
    size_t n_bytes = 0;
    for (const op_weight *w = p->weights; w < p->weights + split->graph->n_weights; w++)
        if (is_used(w) && infer_weight_packed_bytes(w, p->device, packs_matrices) == 0)
            n_bytes += row_bytes(&w->rows) * (size_t)w->rows.n_rows * (size_t)w->rows.n_matrices;
    return n_bytes;
}

static void warn(const infer_model_options *options, const infer_error *warning) {
    if (options->log)
        options->log(options->user, INFER_LOG_WARNING, warning->message);
}

typedef struct loader {
    weight_storage *storage;
    split_graph *split;
    const gguf_file *file;
    const infer_model_options *options;
    bool packs_matrices;
    size_t offsets[MAX_DEVICES]; /* of each part's next weight */
    size_t n_done, n_total;      /* packed bytes */
} loader;

infer_status infer_report_progress(const infer_model_options *options, float fraction, infer_error *error) {
    if (options->progress && options->progress(options->user, fraction))
        return FAIL(error, INFER_ERROR_CANCELLED, "loading was cancelled");
    return infer_task_check_in(options->cluster, error);
}

/* ---- Memory ---- */

static bool allocate_part(loader *l, int32_t part) {
    const backend *device = l->split->parts[part].device->backend;
    const size_t n_bytes = infer_weights_packed_bytes(l->split, part, l->packs_matrices);
    l->storage->n_bytes[part] = n_bytes;
    if (n_bytes == 0)
        return true;
    /* The host's allocation could succeed, and touching it then kill the process. */
    const size_t n_ranks = l->options->cluster ? (size_t)l->options->cluster->n_on_host : 1;
    if (device->has_own_memory || !l->packs_matrices ||
        n_ranks * (n_bytes + WORKING_BYTES) <= device->free_bytes(device))
        l->storage->memory[part] = device->allocate(device, n_bytes, true);
    return l->storage->memory[part] != NULL;
}

static infer_status allocate_on_cpu(loader *l, infer_error *error) {
    if (l->packs_matrices && !allocate_part(l, 0)) {
        infer_error warning;
        infer_error_set(
            &warning, INFER_ERROR_MEMORY,
            "too little memory for %zu MB of repacked weights; running from the file, which is slower",
            l->storage->n_bytes[0] / 1000000);
        warn(l->options, &warning);
        l->packs_matrices = false;
    }
    return l->packs_matrices || allocate_part(l, 0) ? INFER_OK : FAIL_MEMORY(error, "the weights");
}

static infer_status allocate_on_gpu(loader *l, int32_t part, infer_error *error) {
    const compute_device *device = l->split->parts[part].device;
    if (allocate_part(l, part))
        return INFER_OK;
    return FAIL(error, INFER_ERROR_MEMORY,
                "the weights need %zu MB on %s, which has %llu MB free; put fewer layers there (-ngl)",
                (l->storage->n_bytes[part] + 999999) / 1000000, device->name,
                (unsigned long long)device->backend->free_bytes(device->backend) / 1000000);
}

/* ---- Checking ---- */

static const char *name_of(const gguf_file *file, const tensor_rows *rows) {
    for (const gguf_tensor *tensor = file->tensors; tensor < file->tensors + file->n_tensors; tensor++)
        if ((uintptr_t)rows->data - (uintptr_t)tensor->data < tensor->n_bytes)
            return tensor->name;
    return "a matrix";
}

/* Products skip blocks by the mask of a tile's first row. */
static infer_status check_tiles(const gguf_file *file, const op_weight *w, infer_error *error) {
    const tensor_rows *rows = &w->rows;
    if (w->use != WEIGHT_MATRIX || rows->type->sparse.kind != SPARSE_BLOCKS)
        return INFER_OK;
    const size_t n_rows = (size_t)rows->n_rows;
    const size_t mask_bytes = sparse_mask_bytes(&rows->type->sparse, (size_t)rows->n_cols);
    for (size_t row = 0; row < n_rows * (size_t)rows->n_matrices; row++) {
        const size_t first = row - row % n_rows % SPARSE_TILE_ROWS;
        if (memcmp(tensor_row(rows, row), tensor_row(rows, first), mask_bytes) != 0)
            return FAIL(error, INFER_ERROR_FORMAT,
                        "%s: corrupt: rows %zu and %zu are in one tile of %s, but keep different blocks",
                        name_of(file, rows), first, row, rows->type->name);
    }
    return INFER_OK;
}

/* ---- Packing ---- */

/* Run by run, since the rows in between belong to other weights. */
static void discard_rows(const gguf_file *file, const tensor_rows *rows, size_t first, size_t end) {
    for (size_t run = (size_t)rows->run_rows, next; first < end; first = next) {
        next = (first / run + 1) * run < end ? (first / run + 1) * run : end;
        infer_gguf_discard(file, tensor_row(rows, first), (next - first) * row_bytes(rows));
    }
}

/* Gives a weight its place on each device that packs it, and returns the bytes that this takes. */
static size_t place_weight(loader *l, size_t index) {
    size_t total = 0;
    for (int32_t p = 0; p < l->split->n_parts; p++) {
        const graph_part *part = &l->split->parts[p];
        const backend *device = part->device->backend;
        op_weight *w = &part->weights[index];
        const size_t n_bytes = infer_weight_packed_bytes(w, part->device, l->packs_matrices);
        if (n_bytes == 0)
            continue;
        w->packed = (char *)l->storage->memory[p] + l->offsets[p];
        l->offsets[p] += n_bytes;
        total += n_bytes;
        if (device->place)
            device->place(device, w, part->ops, part->n_ops, l->options->n_threads);
    }
    return total;
}

static infer_status pack_piece(const loader *l, size_t index, int32_t matrix, int32_t row, int32_t n_rows,
                               infer_error *error) {
    bool is_read_from_file = false;
    for (const graph_part *part = l->split->parts; part < l->split->parts + l->split->n_parts; part++) {
        const backend *device = part->device->backend;
        const op_weight *w = &part->weights[index];
        if (w->packed)
            TRY(device_status(part->device,
                              device->pack(device, w, matrix, row, n_rows, l->options->n_threads), error));
        is_read_from_file |= is_used(w) && !w->packed;
    }
    const tensor_rows *rows = &l->split->graph->weights[index]->rows;
    const size_t first = (size_t)matrix * (size_t)rows->n_rows + (size_t)row;
    if (!is_read_from_file)
        discard_rows(l->file, rows, first, first + (size_t)n_rows);
    return INFER_OK;
}

static infer_status pack_weight(loader *l, size_t index, infer_error *error) {
    const size_t n_bytes = place_weight(l, index);
    if (n_bytes == 0)
        return INFER_OK;
    const tensor_rows *rows = &l->split->graph->weights[index]->rows;
    const int32_t piece_rows = (int32_t)align_up(PIECE_BYTES / row_bytes(rows) + 1, PACK_ROW_MULTIPLE);
    for (int32_t matrix = 0; matrix < rows->n_matrices; matrix++)
        for (int32_t row = 0, n_rows; row < rows->n_rows; row += n_rows) {
            n_rows = rows->n_rows - row < piece_rows ? rows->n_rows - row : piece_rows;
            TRY(pack_piece(l, index, matrix, row, n_rows, error));
            TRY(infer_task_check_in(l->options->cluster, error));
        }
    if (l->split->share) /* the system maps the neighbours of what is read, and those are other ranks' rows */
        infer_gguf_discard_all(l->file);
    l->n_done += n_bytes;
    const float start = l->options->cluster ? HASHING_SHARE : 0;
    return infer_report_progress(l->options, start + (1 - start) * ((float)l->n_done / (float)l->n_total),
                                 error);
}

/* ---- Locking the CPU's ---- */

/* From the first row to the last, with whatever lies between them. */
static size_t spanned_bytes(const tensor_rows *rows) {
    const uint8_t *last = tensor_row(rows, (size_t)rows->n_rows * (size_t)rows->n_matrices - 1);
    return (size_t)(last - rows->data) + row_bytes(rows);
}

/* Run by run, since the rows in between may be another rank's. A refusal goes to `refusal`, and ends it. */
static infer_status lock_rows(const tensor_rows *rows, infer_cluster *cluster, infer_error *refusal,
                              infer_error *error) {
    const size_t run = (size_t)rows->run_rows, end = (size_t)rows->n_rows * (size_t)rows->n_matrices;
    for (size_t first = 0; first < end && refusal->status == INFER_OK; first += run) {
        (void)infer_memory_lock(tensor_row(rows, first), run * row_bytes(rows), refusal);
        TRY(infer_task_check_in(cluster, error));
    }
    return INFER_OK;
}

static infer_status lock_weights(weight_storage *storage, const split_graph *split,
                                 const infer_model_options *options, infer_error *error) {
    const op_weight *weights = split->parts[0].weights;
    infer_error refusal = {INFER_OK};
    storage->is_locked = infer_memory_lock(storage->memory[0], storage->n_bytes[0], &refusal) == INFER_OK;
    for (size_t i = 0; i < split->graph->n_weights; i++)
        if (is_used(&weights[i]) && !weights[i].packed)
            TRY(lock_rows(&weights[i].rows, options->cluster, &refusal, error));
    if (refusal.status != INFER_OK)
        warn(options, &refusal);
    return INFER_OK;
}

static void unlock_weights(const weight_storage *storage, const split_graph *split) {
    const op_weight *weights = split->parts[0].weights;
    infer_memory_unlock(storage->memory[0], storage->n_bytes[0]);
    for (size_t i = 0; i < split->graph->n_weights; i++)
        if (is_used(&weights[i]) && !weights[i].packed)
            infer_memory_unlock(weights[i].rows.data, spanned_bytes(&weights[i].rows));
}

infer_status infer_weights_load(weight_storage *out, split_graph *split, const gguf_file *file,
                                const infer_model_options *options, infer_error *error) {
    loader l = {out, split, file, options, !(options->flags & INFER_MODEL_NO_REPACK)};
    for (int32_t part = 0; part < split->n_parts; part++) {
        TRY(part == 0 ? allocate_on_cpu(&l, error) : allocate_on_gpu(&l, part, error));
        l.n_total += out->n_bytes[part];
    }
    TRY(infer_task_meet(options->cluster,
                        error)); /* so that none has filled memory that another has yet to count */
    for (size_t i = 0; i < split->graph->n_weights; i++) {
        TRY(check_tiles(file, split->graph->weights[i], error));
        TRY(infer_task_check_in(options->cluster, error));
        TRY(pack_weight(&l, i, error));
    }
    return options->flags & INFER_MODEL_MLOCK ? lock_weights(out, split, options, error) : INFER_OK;
}

void infer_weights_release(weight_storage *storage, const split_graph *split) {
    if (storage->is_locked)
        unlock_weights(storage, split);
    for (int32_t part = 0; part < split->n_parts; part++)
        if (storage->memory[part]) {
            const backend *device = split->parts[part].device->backend;
            device->release(device, storage->memory[part]);
        }
}
