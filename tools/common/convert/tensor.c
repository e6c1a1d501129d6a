/* Encodes one tensor. It is cut into runs of rows. The threads read and encode a batch of runs, which is then
 * passed on in order, so memory stays small and the bytes do not depend on the number of threads. */
#include <inttypes.h>
#include <math.h>
#include <omp.h>

#include "base/memory.h"
#include "common/convert/convert.h"
#include "common/convert/outliers.h"

enum {
    RUN_WEIGHTS = 1 << 16, /* its floats stay in the L2 cache between reading and encoding */
    RUNS_PER_THREAD = 16,
    MAX_THREADS = 256
};

typedef struct tensor_job {
    const char *in;
    const model_source *source;
    size_t index;
    gguf_tensor written; /* as it is encoded */
    int n_threads;
    const type_info *type;    /* that same type, or a sparse form into which it is then compacted */
    const pruning *pruning;   /* NULL unless weights are set to zero */
    const uint8_t *unchanged; /* the bytes to copy, or NULL */
    const float *map;         /* or NULL */
    float *floats;            /* [n_threads][run] */
    uint8_t *encoded;         /* [batch] */
    uint8_t *sparse_scratch;  /* [n_threads][sparse_scratch_bytes], for a sparse type */
    float *importance;        /* [n_matrices][n_cols], or NULL */
} tensor_job;

/* The least magnitude that rounds to infinity. The scales of quantized types are F16 too. */
static float overflow_limit(const type_info *type) {
    return type->type == TYPE_F32 ? INFINITY : type->type == TYPE_BF16 ? 0x1.FFp127f : 0x1.FFEp15f;
}

static infer_status check_weights(const float *weights, const gguf_tensor *tensor, int64_t first_row,
                                  int64_t n_rows, float limit, infer_error *error) {
    int64_t n_weights = n_rows * tensor->shape[0], at = 0;
    int all_fit = 1;
    for (int64_t i = 0; i < n_weights; i++)
        all_fit &= fabsf(weights[i]) < limit;
    if (all_fit)
        return INFER_OK;
    while (fabsf(weights[at]) < limit)
        at++;
    int64_t row = first_row + at / tensor->shape[0];
    if (!isfinite(weights[at]))
        return FAIL(error, INFER_ERROR_FORMAT, "%s has %s in row %" PRId64 "; the weights are damaged",
                    tensor->name, isnan(weights[at]) ? "a NaN" : "an infinity", row);
    return FAIL(error, INFER_ERROR_UNSUPPORTED,
                "%s has the value %g in row %" PRId64
                ", which overflows %s; keep it with --tensor-type %s=F32",
                tensor->name, weights[at], row, tensor->type->name, tensor->name);
}

infer_status infer_convert_compact(uint8_t *out, const type_info *type, const uint8_t *twin_rows,
                                   const gguf_tensor *tensor, size_t n_rows, infer_error *error) {
    if (!infer_sparse_compact(out, type, twin_rows, n_rows, (size_t)tensor->shape[0]))
        return FAIL(error, INFER_ERROR_FORMAT,
                    "%s has too few zeros for %s; the input may have changed while it was read", tensor->name,
                    type->name);
    return INFER_OK;
}

/* A run may cross from one expert into the next. `importance` may be NULL. */
static void encode_rows(uint8_t *out, const gguf_tensor *tensor, const float *floats, const float *importance,
                        int64_t first_row, int64_t n_rows) {
    size_t n_cols = (size_t)tensor->shape[0], row_bytes = type_row_bytes(tensor->type, n_cols);
    for (int64_t row = first_row; row < first_row + n_rows; row++, out += row_bytes, floats += n_cols) {
        size_t matrix = (size_t)(row / tensor->shape[1]);
        infer_encode_weighted_row(out, tensor->type, floats, importance ? importance + matrix * n_cols : NULL,
                                  n_cols);
    }
}

/* The twin's rows of a run. Before those are encoded, it holds a key for each column and a tile's marks. */
static size_t sparse_scratch_bytes(const tensor_job *job, int64_t run_rows) {
    return (size_t)run_rows * (size_t)job->written.shape[0] * sizeof(uint16_t);
}

static void prune_run(float *floats, uint8_t *scratch, const tensor_job *job, int64_t first_row,
                      int64_t n_rows) {
    const sparse_kind kind = job->type->sparse.kind;
    const size_t n_cols = (size_t)job->written.shape[0], height = prune_tile_rows(kind);
    bool *is_pruned = (bool *)scratch + n_cols * sizeof(uint32_t);
    for (int64_t row = first_row; row < first_row + n_rows;
         row += (int64_t)height, floats += height * n_cols) {
        const size_t matrix = (size_t)(row / job->written.shape[1]);
        const float *importance = job->importance ? job->importance + matrix * n_cols : NULL;
        const prune_rows tile = {floats, importance, height, n_cols, kind, (uint32_t *)scratch};
        memset(is_pruned, false, height * n_cols);
        infer_prune_mark(is_pruned, &tile, job->pruning->pattern, job->pruning->share);
        for (size_t i = 0; i < height * n_cols; i++)
            floats[i] = is_pruned[i] ? 0 : floats[i];
    }
}

/* Bytes that already have the right type are checked, but not encoded again. */
static infer_status encode_run(uint8_t *out, float *floats, const tensor_job *job, int64_t first_row,
                               int64_t n_rows, infer_error *error) {
    const gguf_tensor *stored = &job->source->tensors[job->index], *written = &job->written;
    if (!job->pruning && source_keeps_codes(job->source, stored, written->type)) {
        job->source->read_blocks(out, written->type, job->source, job->index, first_row, n_rows);
        return INFER_OK;
    }
    size_t n_cols = (size_t)written->shape[0], row_bytes = type_row_bytes(written->type, n_cols);
    const bool is_copy = job->unchanged;
    if (stored->type->is_supported) {
        TRY(job->source->read_rows(floats, job->source, job->index, first_row, n_rows, error));
        TRY(check_weights(floats, written, first_row, n_rows,
                          is_copy ? INFINITY : overflow_limit(written->type), error));
    }
    if (is_copy) {
        memcpy(out, job->unchanged + (size_t)first_row * row_bytes, (size_t)n_rows * row_bytes);
        return INFER_OK;
    }
    if (job->pruning) {
        prune_run(floats, out, job, first_row, n_rows);
    } else if (holds_sparse_form(stored, written->type)) {
        const size_t stored_bytes = type_row_bytes(stored->type, n_cols);
        for (size_t row = (size_t)first_row; row < (size_t)(first_row + n_rows); row++, out += row_bytes)
            infer_sparse_spread(out, stored->type, (const uint8_t *)stored->data + row * stored_bytes,
                                n_cols);
        return INFER_OK;
    }
    if (job->map)
        TRY(infer_outliers_map_rows(floats, (size_t)n_rows, n_cols, job->map, error));
    encode_rows(out, written, floats, job->importance, first_row, n_rows);
    return INFER_OK;
}

/* With the calling thread's buffers. */
static infer_status convert_run(uint8_t *out, const tensor_job *job, int64_t first_row, int64_t n_rows,
                                int64_t run_rows, infer_error *error) {
    const size_t thread = (size_t)omp_get_thread_num(), n_cols = (size_t)job->written.shape[0];
    float *floats = job->floats + thread * (size_t)run_rows * n_cols;
    if (job->type == job->written.type)
        return encode_run(out, floats, job, first_row, n_rows, error);
    uint8_t *twin = job->sparse_scratch + thread * sparse_scratch_bytes(job, run_rows);
    TRY(encode_run(twin, floats, job, first_row, n_rows, error));
    return infer_convert_compact(out, job->type, twin, &job->written, (size_t)n_rows, error);
}

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

/* Of several faults it reports that of the first rows, as one thread would. */
static infer_status convert_batch(const tensor_job *job, int64_t first_row, int64_t n_rows, int64_t run_rows,
                                  infer_error *error) {
    size_t row_bytes = type_row_bytes(job->type, (size_t)job->written.shape[0]);
    int64_t failed_row = n_rows;
    infer_error first_fault = {INFER_OK};
#pragma omp parallel for schedule(dynamic) num_threads(job->n_threads) if (n_rows > run_rows)
    for (int64_t row = 0; row < n_rows; row += run_rows) {
        infer_error fault;
        if (convert_run(job->encoded + (size_t)row * row_bytes, job, first_row + row,
                        least(run_rows, n_rows - row), run_rows, &fault) == INFER_OK)
            continue;
#pragma omp critical
        if (row < failed_row) {
            failed_row = row;
            first_fault = fault;
        }
    }
    if (failed_row == n_rows)
        return INFER_OK;
    return FAIL(error, first_fault.status, "%s: %s", job->in, first_fault.message);
}

static infer_status load_importance(tensor_job *job, const imatrix *given, infer_error *error) {
    const gguf_tensor *tensor = &job->written;
    const imatrix_entry *entry =
        given && (tensor->type->codes.bits > 0 || job->pruning) ? infer_imatrix_find(given, tensor) : NULL;
    if (!entry)
        return INFER_OK;
    size_t n_values = (size_t)(tensor->shape[0] * tensor->shape[2] * tensor->shape[3]);
    if (!(job->importance = infer_alloc(NULL, n_values, sizeof *job->importance)))
        return FAIL_MEMORY(error, tensor->name);
    infer_imatrix_importance(job->importance, entry, tensor);
    return INFER_OK;
}

static infer_status convert_tensor(tensor_job *job, gguf_sink_fn *sink, void *user, infer_error *error) {
    const gguf_tensor *tensor = &job->written;
    int64_t n_cols = tensor->shape[0], n_rows = count_tensor_rows(tensor);
    int64_t run_rows = (RUN_WEIGHTS + n_cols - 1) / n_cols;
    if (job->type != tensor->type) {
        run_rows = (run_rows + SPARSE_TILE_ROWS - 1) / SPARSE_TILE_ROWS * SPARSE_TILE_ROWS;
        if (!(job->sparse_scratch =
                  infer_alloc(NULL, (size_t)job->n_threads, sparse_scratch_bytes(job, run_rows))))
            return FAIL_MEMORY(error, tensor->name);
    }
    int64_t batch_rows = least(n_rows, run_rows * RUNS_PER_THREAD * job->n_threads);
    size_t row_bytes = type_row_bytes(job->type, (size_t)n_cols);
    size_t n_floats = (size_t)(n_rows > run_rows ? job->n_threads * run_rows : n_rows) * (size_t)n_cols;
    job->floats = infer_alloc(NULL, n_floats, sizeof *job->floats);
    job->encoded = infer_alloc(NULL, (size_t)batch_rows, row_bytes);
    if (!job->floats || !job->encoded)
        return FAIL_MEMORY(error, tensor->name);
    for (int64_t row = 0; row < n_rows; row += batch_rows) {
        int64_t n_taken = least(batch_rows, n_rows - row);
        TRY(convert_batch(job, row, n_taken, run_rows, error));
        job->source->discard(job->source, job->index);
        TRY(sink(user, job->encoded, (size_t)n_taken * row_bytes, error));
    }
    return INFER_OK;
}

/* `map` has room for the tensor's, or is NULL if it has none. */
static infer_status encode_tensor(float *map, const conversion *c, size_t index, const type_info *type,
                                  gguf_sink_fn *sink, void *user, infer_error *error) {
    const int32_t n_threads = c->options->n_threads;
    tensor_job job = {c->in, c->source, index, c->source->tensors[index],
                      (int)least(n_threads > 0 ? n_threads : omp_get_max_threads(), MAX_THREADS)};
    job.type = type;
    job.pruning = is_pruned_as(c, index, type) ? &c->options->pruning : NULL;
    job.written.type = !job.pruning && infer_convert_unchanged(c, index, type).data ? type : type_dense(type);
    job.unchanged = job.pruning ? NULL : infer_convert_unchanged(c, index, job.written.type).data;
    job.map = map;
    infer_status status =
        map ? infer_convert_choose_map(map, c, index, type, error) : load_importance(&job, c->imatrix, error);
    if (status == INFER_OK)
        status = convert_tensor(&job, sink, user, error);
    infer_release(NULL, job.floats);
    infer_release(NULL, job.encoded);
    infer_release(NULL, job.sparse_scratch);
    infer_release(NULL, job.importance);
    return status;
}

infer_status infer_convert_stream(const conversion *c, size_t index, const type_info *type,
                                  gguf_sink_fn *sink, void *user, infer_error *error) {
    if (!infer_convert_has_map(c, index, type))
        return encode_tensor(NULL, c, index, type, sink, user, error);
    const size_t map_bytes = column_map_bytes(&c->source->tensors[index]);
    float *map = infer_alloc(NULL, map_bytes, 1);
    infer_status status =
        map ? encode_tensor(map, c, index, type, sink, user, error) : FAIL_MEMORY(error, "a column map");
    if (status == INFER_OK)
        status = sink(user, map, map_bytes, error);
    infer_release(NULL, map);
    return status;
}

static infer_status append(void *end, const void *bytes, size_t n_bytes, infer_error *error) {
    (void)error;
    uint8_t **at = end;
    *at = (uint8_t *)memcpy(*at, bytes, n_bytes) + n_bytes;
    return INFER_OK;
}

infer_status infer_convert_encode(encoded_tensor *out, arena *memory, const conversion *c, size_t index,
                                  const type_info *type, infer_error *error) {
    const gguf_tensor *tensor = &c->source->tensors[index];
    const bool has_map = infer_convert_has_map(c, index, type);
    uint8_t *end = infer_arena_alloc(memory, tensor_bytes_as(tensor, type), 1);
    float *map = has_map ? infer_arena_alloc(memory, column_map_bytes(tensor), 1) : NULL;
    if (!end || (has_map && !map))
        return FAIL_MEMORY(error, tensor->name);
    *out = (encoded_tensor){type, end, map};
    return encode_tensor(map, c, index, type, append, &end, error);
}

static infer_status check_tensor(const conversion *c, size_t index, float *floats, int64_t run_rows,
                                 infer_error *error) {
    gguf_tensor written = c->source->tensors[index];
    const bool is_copy = !c->types[index] || infer_convert_unchanged(c, index, c->types[index]).data;
    written.type = is_copy ? written.type : type_dense(c->types[index]);
    for (int64_t row = 0, n_rows = count_tensor_rows(&written); row < n_rows; row += run_rows) {
        TRY(c->source->read_rows(floats, c->source, index, row, least(run_rows, n_rows - row), error));
        TRY(check_weights(floats, &written, row, least(run_rows, n_rows - row),
                          is_copy ? INFINITY : overflow_limit(written.type), error));
        c->source->discard(c->source, index);
    }
    return INFER_OK;
}

infer_status infer_convert_check_weights(const conversion *c, infer_error *error) {
    infer_status status = INFER_OK;
    for (size_t i = 0; i < c->source->n_tensors && status == INFER_OK; i++) {
        const gguf_tensor *tensor = &c->source->tensors[i];
        if (!tensor->type->is_supported)
            continue;
        const int64_t run_rows =
            least(RUN_WEIGHTS / tensor->shape[0] * RUNS_PER_THREAD + 1, count_tensor_rows(tensor));
        float *floats = infer_alloc(NULL, (size_t)(run_rows * tensor->shape[0]), sizeof *floats);
        status = floats ? check_tensor(c, i, floats, run_rows, error) : FAIL_MEMORY(error, tensor->name);
        infer_release(NULL, floats);
    }
    if (status != INFER_OK)
        infer_error_prefix(error, "%s", c->in);
    return status;
}
