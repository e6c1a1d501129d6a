#include "engine/weights.h"

#include "base/resident.h"
#include "cluster/task.h"
#include "formats/sparse.h"
#include "integers.h"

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

static size_t count_rows(const tensor_rows *rows) {
    return (size_t)rows->n_rows * (size_t)rows->n_matrices;
}

static size_t file_bytes(const tensor_rows *rows) {
    return row_bytes(rows) * count_rows(rows);
}

size_t infer_weights_mapped_bytes(const split_graph *split, int32_t part, bool packs_matrices) {
    const graph_part *p = &split->parts[part];
    size_t n_bytes = 0;
    for (const op_weight *w = p->weights; w < p->weights + split->graph->n_weights; w++)
        if (is_used(w) && infer_weight_packed_bytes(w, p->device, packs_matrices) == 0)
            n_bytes += file_bytes(&w->rows);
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
    size_t n_done, n_total;      /* bytes of the file, for each time that they are visited */
    infer_error refusal;         /* to lock, after which nothing more is tried */
} loader;

/* ---- Pieces, between which loading shows that it goes on ---- */

/* Rows of one matrix of a weight. */
typedef struct piece {
    size_t index; /* of the weight */
    const tensor_rows *rows;
    int32_t matrix, row, n_rows;
    size_t first, end; /* the same rows, numbered through all matrices */
} piece;

typedef infer_status piece_visitor(loader *l, const piece *p, infer_error *error);

infer_status infer_report_progress(const infer_model_options *options, float fraction, infer_error *error) {
    if (options->progress && options->progress(options->user, fraction))
        return FAIL(error, INFER_ERROR_CANCELLED, "loading was cancelled");
    return infer_task_check_in(options->cluster, error);
}

static infer_status visit_pieces(loader *l, size_t index, piece_visitor *visit, infer_error *error) {
    const tensor_rows *rows = &l->split->graph->weights[index]->rows;
    const int32_t piece_rows = (int32_t)align_up(PIECE_BYTES / row_bytes(rows) + 1, PACK_ROW_MULTIPLE);
    const float start = l->options->cluster ? HASHING_SHARE : 0;
    for (piece p = {index, rows}; p.matrix < rows->n_matrices; p.matrix++)
        for (p.row = 0; p.row < rows->n_rows; p.row += p.n_rows) {
            p.n_rows = min_i32(rows->n_rows - p.row, piece_rows);
            p.first = p.end;
            p.end += (size_t)p.n_rows;
            TRY(visit(l, &p, error));
            l->n_done += (size_t)p.n_rows * row_bytes(rows);
            TRY(infer_report_progress(l->options,
                                      start + (1 - start) * ((float)l->n_done / (float)l->n_total), error));
        }
    return INFER_OK;
}

/* Of a piece's rows from `first` on, those that lie together. Between runs are other weights' or ranks'. */
static size_t end_of_run(const piece *p, size_t first) {
    const size_t run = (size_t)p->rows->run_rows, end = (first / run + 1) * run;
    return end < p->end ? end : p->end;
}

/* From the first row to the last, with whatever lies between them. */
static size_t spanned_bytes(const tensor_rows *rows, size_t first, size_t end) {
    return (size_t)(tensor_row(rows, end - 1) - tensor_row(rows, first)) + row_bytes(rows);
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

_Static_assert(PACK_ROW_MULTIPLE % SPARSE_TILE_ROWS == 0, "a piece starts with a tile");

/* Products skip blocks by the mask of a tile's first row. */
static infer_status check_tiles(const loader *l, const piece *p, infer_error *error) {
    const tensor_rows *rows = p->rows;
    if (l->split->graph->weights[p->index]->use != WEIGHT_MATRIX || rows->type->sparse.kind != SPARSE_BLOCKS)
        return INFER_OK;
    const size_t mask_bytes = sparse_mask_bytes(&rows->type->sparse, (size_t)rows->n_cols);
    for (size_t row = p->first; row < p->end; row++) {
        const size_t first = row - (row - p->first) % SPARSE_TILE_ROWS;
        if (memcmp(tensor_row(rows, row), tensor_row(rows, first), mask_bytes) != 0)
            return FAIL(error, INFER_ERROR_FORMAT,
                        "%s: corrupt: rows %zu and %zu are in one tile of %s, but keep different blocks",
                        name_of(l->file, rows), first, row, rows->type->name);
    }
    return INFER_OK;
}

/* ---- Packing ---- */

/* Gives a weight its place on each device that packs it. */
static void place_weight(loader *l, size_t index) {
    for (int32_t p = 0; p < l->split->n_parts; p++) {
        const graph_part *part = &l->split->parts[p];
        const backend *device = part->device->backend;
        op_weight *w = &part->weights[index];
        const size_t n_bytes = infer_weight_packed_bytes(w, part->device, l->packs_matrices);
        if (n_bytes == 0)
            continue;
        w->packed = (char *)l->storage->memory[p] + l->offsets[p];
        l->offsets[p] += n_bytes;
        if (device->place)
            device->place(device, w, part->ops, part->n_ops, l->options->n_threads);
    }
}

static void discard_piece(const loader *l, const piece *p) {
    /* The system maps the neighbours of what is read, and in a share those are other ranks' rows. */
    if (l->split->share) {
        infer_gguf_discard_around(l->file, tensor_row(p->rows, p->first),
                                  spanned_bytes(p->rows, p->first, p->end));
        return;
    }
    for (size_t row = p->first; row < p->end; row = end_of_run(p, row))
        infer_gguf_discard(l->file, tensor_row(p->rows, row),
                           spanned_bytes(p->rows, row, end_of_run(p, row)));
}

static infer_status pack_piece(loader *l, const piece *p, infer_error *error) {
    TRY(check_tiles(l, p, error));
    bool is_packed = false, is_read_from_file = false;
    for (const graph_part *part = l->split->parts; part < l->split->parts + l->split->n_parts; part++) {
        const backend *device = part->device->backend;
        const op_weight *w = &part->weights[p->index];
        if (w->packed)
            TRY(device_status(part->device,
                              device->pack(device, w, p->matrix, p->row, p->n_rows, l->options->n_threads),
                              error));
        is_packed |= w->packed != NULL;
        is_read_from_file |= is_used(w) && !w->packed;
    }
    if (is_packed && !is_read_from_file)
        discard_piece(l, p);
    return INFER_OK;
}

/* ---- Locking the CPU's ---- */

static infer_status lock_piece(loader *l, const piece *p, infer_error *error) {
    (void)error;
    for (size_t row = p->first; row < p->end && l->refusal.status == INFER_OK; row = end_of_run(p, row))
        (void)infer_memory_lock(tensor_row(p->rows, row), spanned_bytes(p->rows, row, end_of_run(p, row)),
                                &l->refusal);
    return INFER_OK;
}

static infer_status lock_weights(loader *l, infer_error *error) {
    weight_storage *storage = l->storage;
    const op_weight *weights = l->split->parts[0].weights;
    storage->is_locked = infer_memory_lock(storage->memory[0], storage->n_bytes[0], &l->refusal) == INFER_OK;
    for (size_t i = 0; i < l->split->graph->n_weights; i++)
        if (is_used(&weights[i]) && !weights[i].packed)
            TRY(visit_pieces(l, i, lock_piece, error));
    if (l->refusal.status != INFER_OK)
        warn(l->options, &l->refusal);
    return INFER_OK;
}

static void unlock_weights(const weight_storage *storage, const split_graph *split) {
    const op_weight *weights = split->parts[0].weights;
    infer_memory_unlock(storage->memory[0], storage->n_bytes[0]);
    for (const op_weight *w = weights; w < weights + split->graph->n_weights; w++)
        if (is_used(w) && !w->packed)
            infer_memory_unlock(w->rows.data, spanned_bytes(&w->rows, 0, count_rows(&w->rows)));
}

infer_status infer_weights_load(weight_storage *out, split_graph *split, const gguf_file *file,
                                const infer_model_options *options, infer_error *error) {
    loader l = {out, split, file, options, !(options->flags & INFER_MODEL_NO_REPACK)};
    for (int32_t part = 0; part < split->n_parts; part++)
        TRY(part == 0 ? allocate_on_cpu(&l, error) : allocate_on_gpu(&l, part, error));
    /* No rank may fill memory that another has yet to count. */
    TRY(infer_task_meet(options->cluster, error));
    const bool locks = options->flags & INFER_MODEL_MLOCK;
    l.n_total = locks ? infer_weights_mapped_bytes(split, 0, l.packs_matrices) : 0;
    for (size_t i = 0; i < split->graph->n_weights; i++)
        l.n_total += file_bytes(&split->graph->weights[i]->rows);
    for (size_t i = 0; i < split->graph->n_weights; i++) {
        place_weight(&l, i);
        TRY(visit_pieces(&l, i, pack_piece, error));
    }
    return locks ? lock_weights(&l, error) : INFER_OK;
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
