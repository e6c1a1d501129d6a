/* Streams a model from its source to a GGUF file. A tensor is cut into runs of rows. The threads read and
 * encode a batch of runs, which is then written in order, so memory stays small and the bytes do not depend
 * on the number of threads. */
#include "common/convert.h"

#include <dirent.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <omp.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/mapped_file.h"
#include "base/memory.h"
#include "common/imatrix.h"
#include "common/import.h"
#include "common/mix.h"
#include "common/output_file.h"

enum {
    RUN_WEIGHTS = 1 << 16, /* its floats stay in the L2 cache between reading and encoding */
    RUNS_PER_THREAD = 16,
    MAX_THREADS = 256,
    QUANTIZATION_VERSION = 2 /* of the block layouts */
};

void infer_convert_warn(const convert_options *options, const char *format, ...) {
    infer_error raw, printable;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw.message, sizeof raw.message, format, arguments);
    va_end(arguments);
    infer_error_set(&printable, INFER_OK, "%s", raw.message);
    if (options->log)
        options->log(options->user, INFER_LOG_WARNING, printable.message);
}

/* ---- A GGUF file as a source ---- */

typedef struct gguf_source {
    model_source source;
    gguf_file *file;
} gguf_source;

static infer_status read_gguf_rows(float *out, const model_source *source, size_t index, int64_t first_row,
                                   int64_t n_rows, infer_error *error) {
    (void)error;
    const gguf_tensor *tensor = &source->tensors[index];
    size_t n_cols = (size_t)tensor->shape[0], row_bytes = type_row_bytes(tensor->type, n_cols);
    for (int64_t row = first_row; row < first_row + n_rows; row++, out += n_cols)
        infer_decode_row(out, tensor->type, (const uint8_t *)tensor->data + (size_t)row * row_bytes, n_cols);
    return INFER_OK;
}

static void discard_gguf(const model_source *source) {
    infer_gguf_discard_all(((const gguf_source *)source)->file);
}

static void close_gguf(model_source *source) {
    infer_gguf_close(((gguf_source *)source)->file);
}

/* ---- Protecting the input ---- */

static infer_status fail_same_file(const char *out, const char *in, infer_error *error) {
    return FAIL(error, INFER_ERROR_IO, "%s: is the same file as the input %s; choose another output", out,
                in);
}

static bool is_gguf_or_empty(const char *path) {
    mapped_file file;
    if (infer_file_map(&file, path, NULL) != INFER_OK)
        return false;
    bool verdict = file.n_bytes == 0 ||
                   str_starts_with((str){(const char *)file.data, file.n_bytes}, str_from(GGUF_MAGIC));
    infer_file_close(&file);
    return verdict;
}

/* Every file in the folder counts as part of the checkpoint, except the output of an earlier run. */
static infer_status protect_folder(const char *out, const char *folder, infer_error *error) {
    if (is_gguf_or_empty(out))
        return INFER_OK;
    DIR *listing = opendir(folder);
    if (!listing)
        return FAIL(error, INFER_ERROR_IO, "%s: cannot list the folder", folder);
    infer_status status = INFER_OK;
    for (const struct dirent *entry; status == INFER_OK && (entry = readdir(listing));) {
        char path[PATH_MAX + NAME_MAX + 1];
        snprintf(path, sizeof path, "%s/%s", folder, entry->d_name);
        if (entry->d_type != DT_DIR && infer_same_file(out, path))
            status = fail_same_file(out, path, error);
    }
    closedir(listing);
    return status;
}

static infer_status protect_parts(const char *out, const gguf_file *file, infer_error *error) {
    for (int32_t i = 0; i < file->n_parts; i++)
        if (infer_same_file(out, file->part_paths[i]))
            return fail_same_file(out, file->part_paths[i], error);
    return INFER_OK;
}

/* ---- Tensor data ---- */

typedef struct conversion {
    const char *in;
    const model_source *source;
    const convert_options *options;
    imatrix *imatrix; /* or NULL */
    gguf_writer *writer;
    const gguf_tensor *written; /* one for each of the source's */
    int n_threads;
    uint64_t n_bytes, n_bytes_done; /* of tensor data */
    float *floats;                  /* [n_threads][run] */
    uint8_t *encoded;               /* [batch] */
    float *importance;              /* [n_matrices][n_cols] of the current tensor, if it `is_weighted` */
    bool is_weighted;
    size_t floats_capacity, encoded_capacity, importance_capacity;
} conversion;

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

/* Bytes that already have the right type are checked, but not encoded again. */
static infer_status convert_run(uint8_t *out, float *floats, const conversion *c, size_t index,
                                int64_t first_row, int64_t n_rows, infer_error *error) {
    const gguf_tensor *stored = &c->source->tensors[index], *written = &c->written[index];
    if (source_keeps_codes(c->source, stored, written->type)) {
        c->source->read_blocks(out, written->type, c->source, index, first_row, n_rows);
        return INFER_OK;
    }
    size_t n_cols = (size_t)written->shape[0], row_bytes = type_row_bytes(written->type, n_cols);
    bool is_copy = stored->data && stored->type == written->type;
    if (stored->type->is_supported) {
        TRY(c->source->read_rows(floats, c->source, index, first_row, n_rows, error));
        TRY(check_weights(floats, written, first_row, n_rows,
                          is_copy ? INFINITY : overflow_limit(written->type), error));
    }
    if (is_copy)
        memcpy(out, (const uint8_t *)stored->data + (size_t)first_row * row_bytes,
               (size_t)n_rows * row_bytes);
    else
        encode_rows(out, written, floats, c->is_weighted ? c->importance : NULL, first_row, n_rows);
    return INFER_OK;
}

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

/* Of several faults it reports that of the first rows, as one thread would. */
static infer_status convert_batch(const conversion *c, size_t index, int64_t first_row, int64_t n_rows,
                                  int64_t run_rows, infer_error *error) {
    size_t n_cols = (size_t)c->written[index].shape[0],
           row_bytes = type_row_bytes(c->written[index].type, n_cols);
    int64_t failed_row = n_rows;
    infer_error first_fault = {INFER_OK};
#pragma omp parallel for schedule(dynamic) num_threads(c->n_threads) if (n_rows > run_rows)
    for (int64_t row = 0; row < n_rows; row += run_rows) {
        float *floats = c->floats + (size_t)omp_get_thread_num() * (size_t)run_rows * n_cols;
        infer_error fault;
        if (convert_run(c->encoded + (size_t)row * row_bytes, floats, c, index, first_row + row,
                        least(run_rows, n_rows - row), &fault) == INFER_OK)
            continue;
#pragma omp critical
        if (row < failed_row) {
            failed_row = row;
            first_fault = fault;
        }
    }
    if (failed_row == n_rows)
        return INFER_OK;
    return FAIL(error, first_fault.status, "%s: %s", c->in, first_fault.message);
}

static infer_status report_progress(conversion *c, size_t n_bytes, infer_error *error) {
    c->n_bytes_done += n_bytes;
    float fraction = (float)((double)c->n_bytes_done / (double)c->n_bytes);
    if (c->options->progress && c->options->progress(c->options->user, fraction) != 0)
        return FAIL(error, INFER_ERROR_CANCELLED, "the conversion was cancelled");
    return INFER_OK;
}

static bool has_codes(const gguf_tensor *tensor) {
    return tensor->type->codes.bits > 0;
}

static infer_status load_importance(conversion *c, const gguf_tensor *tensor, infer_error *error) {
    const imatrix_entry *entry =
        c->imatrix && has_codes(tensor) ? infer_imatrix_find(c->imatrix, tensor) : NULL;
    c->is_weighted = entry != NULL;
    if (!entry)
        return INFER_OK;
    size_t n_values = (size_t)(tensor->shape[0] * tensor->shape[2] * tensor->shape[3]);
    if (!infer_reserve(NULL, &c->importance, &c->importance_capacity, n_values, sizeof *c->importance))
        return FAIL_MEMORY(error, tensor->name);
    infer_imatrix_importance(c->importance, entry, tensor);
    return INFER_OK;
}

static infer_status write_tensor(conversion *c, size_t index, infer_error *error) {
    const gguf_tensor *tensor = &c->written[index];
    int64_t n_cols = tensor->shape[0], n_rows = tensor->shape[1] * tensor->shape[2] * tensor->shape[3];
    int64_t run_rows = (RUN_WEIGHTS + n_cols - 1) / n_cols;
    int64_t batch_rows = least(n_rows, run_rows * RUNS_PER_THREAD * c->n_threads);
    size_t row_bytes = type_row_bytes(tensor->type, (size_t)n_cols);
    size_t n_floats = (size_t)(n_rows > run_rows ? c->n_threads : 1) * (size_t)(run_rows * n_cols);
    if (!infer_reserve(NULL, &c->floats, &c->floats_capacity, n_floats, sizeof *c->floats) ||
        !infer_reserve(NULL, &c->encoded, &c->encoded_capacity, (size_t)batch_rows * row_bytes, 1))
        return FAIL_MEMORY(error, tensor->name);
    TRY(load_importance(c, tensor, error));
    for (int64_t row = 0; row < n_rows; row += batch_rows) {
        int64_t n_taken = least(batch_rows, n_rows - row);
        TRY(convert_batch(c, index, row, n_taken, run_rows, error));
        c->source->discard(c->source);
        TRY(infer_gguf_write_data(c->writer, c->encoded, (size_t)n_taken * row_bytes, error));
        TRY(report_progress(c, (size_t)n_taken * row_bytes, error));
    }
    return INFER_OK;
}

/* ---- The whole file ---- */

/* The output is one file with the default alignment, which every reader accepts. */
static void copy_entries(const conversion *c) {
    for (size_t i = 0; i < c->source->n_entries; i++) {
        str key = c->source->entries[i].key;
        bool is_stale = c->imatrix && str_starts_with(key, str_from(IMATRIX_KEY_PREFIX));
        if (!is_stale && !str_starts_with(key, str_from("split.")) && !str_is(key, GGUF_ALIGNMENT_KEY))
            infer_gguf_set_entry(c->writer, &c->source->entries[i]);
    }
    infer_gguf_set_u32(c->writer, "general.quantization_version", QUANTIZATION_VERSION);
    if (c->imatrix)
        infer_imatrix_record(c->writer, c->imatrix);
}

static infer_status open_imatrix(conversion *c, infer_error *error) {
    size_t n_unused;
    TRY(infer_imatrix_open(&c->imatrix, c->options->imatrix, error));
    TRY(infer_imatrix_check(&n_unused, c->imatrix, c->source->tensors, c->source->n_tensors, error));
    if (n_unused > 0)
        infer_convert_warn(
            c->options, "entries of the importance matrix that fit no tensor of this model: %zu", n_unused);
    return INFER_OK;
}

/* Only the layers count: the embedding and the output matrix seldom have an entry. */
static void warn_of_missing_importance(const conversion *c) {
    size_t n_missing = 0;
    const char *first = NULL;
    for (const gguf_tensor *tensor = c->written; tensor < c->written + c->source->n_tensors; tensor++)
        if (has_codes(tensor) && str_starts_with(str_from(tensor->name), str_from("blk.")) &&
            !infer_imatrix_find(c->imatrix, tensor) && n_missing++ == 0)
            first = tensor->name;
    if (first)
        infer_convert_warn(c->options, "matrices that the importance matrix lacks, such as %s: %zu", first,
                           n_missing);
}

static infer_status plan(conversion *c, infer_error *error) {
    if (c->options->imatrix)
        TRY(open_imatrix(c, error));
    TRY(infer_gguf_writer_create(&c->writer, NULL, error));
    copy_entries(c);
    infer_status status = infer_mix_declare(c->writer, c->source, c->options, error);
    if (status != INFER_OK) {
        infer_error_prefix(error, "%s", c->in);
        return status;
    }
    size_t n_tensors;
    c->written = infer_gguf_writer_tensors(&n_tensors, c->writer);
    if (c->imatrix)
        warn_of_missing_importance(c);
    if (c->source->warn_of_losses)
        c->source->warn_of_losses(c->source, c->written, c->options);
    for (size_t i = 0; i < n_tensors; i++) {
        c->n_bytes += c->written[i].n_bytes;
        if (c->options->on_tensor)
            c->options->on_tensor(c->options->user, &c->source->tensors[i], &c->written[i]);
    }
    return INFER_OK;
}

static infer_status write_model(conversion *c, output_file *file, infer_error *error) {
    TRY(infer_gguf_write_header(c->writer, infer_output_write, file, error));
    for (size_t i = 0; i < c->source->n_tensors; i++)
        TRY(write_tensor(c, i, error));
    TRY(infer_gguf_write_end(c->writer, error));
    return infer_output_commit(file, error);
}

/* `in` names the source in messages. */
static infer_status convert_source(const char *out, const char *in, const model_source *source,
                                   const convert_options *options, infer_error *error) {
    conversion c = {in, source, options};
    c.n_threads =
        (int)least(options->n_threads > 0 ? options->n_threads : omp_get_max_threads(), MAX_THREADS);
    output_file *file = NULL;
    infer_status status = options->dry_run ? INFER_OK : infer_output_open(&file, out, error);
    if (status == INFER_OK)
        status = plan(&c, error);
    if (status == INFER_OK && file)
        status = write_model(&c, file, error);
    infer_output_close(file);
    infer_gguf_writer_free(c.writer);
    infer_release(NULL, c.floats);
    infer_release(NULL, c.encoded);
    infer_release(NULL, c.importance);
    infer_imatrix_close(c.imatrix);
    return status;
}

static infer_status convert_folder(const char *out, const char *in, const convert_options *options,
                                   infer_error *error) {
    model_source *source;
    if (!options->dry_run)
        TRY(protect_folder(out, in, error));
    TRY(infer_import_open(&source, in, error));
    infer_status status = convert_source(out, in, source, options, error);
    source->close(source);
    return status;
}

static infer_status convert_file(const char *out, const char *in, const convert_options *options,
                                 infer_error *error) {
    gguf_file *file;
    TRY(infer_gguf_open(&file, in, NULL, error));
    gguf_source self = {{file->entries, file->n_entries, file->tensors, file->n_tensors, read_gguf_rows,
                         discard_gguf, close_gguf},
                        file};
    infer_status status = options->dry_run ? INFER_OK : protect_parts(out, file, error);
    if (status == INFER_OK)
        status = convert_source(out, in, &self.source, options, error);
    self.source.close(&self.source);
    return status;
}

infer_status infer_convert(const char *out, const char *in, const convert_options *options,
                           infer_error *error) {
    TRY(infer_convert_check(options, error));
    if (options->imatrix && !options->dry_run && infer_same_file(out, options->imatrix))
        return fail_same_file(out, options->imatrix, error);
    struct stat status;
    bool is_folder = stat(in, &status) == 0 && S_ISDIR(status.st_mode);
    return (is_folder ? convert_folder : convert_file)(out, in, options, error);
}
