/* The steps from a source to a whole GGUF file. */
#include "common/convert/convert.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/memory.h"
#include "common/convert/mix.h"
#include "engine/sparsity.h"
#include "models/column_map.h"
#include "ops.h"

enum {
    QUANTIZATION_VERSION = 2,             /* of the block layouts */
    MAP_ENTRY_BYTES = GGUF_MAX_NAME + 40, /* at most, in the header: a name, a shape, a type and an offset */
    COPY_BYTES = 4 << 20                  /* between two reports of progress */
};

const type_info infer_convert_dropped = {"dropped", .block_size = 1};

static void log_line(const convert_options *options, infer_log_level level, const char *format,
                     va_list arguments) {
    infer_error raw, printable;
    vsnprintf(raw.message, sizeof raw.message, format, arguments);
    infer_error_set(&printable, INFER_OK, "%s", raw.message);
    if (options->log)
        options->log(options->user, level, printable.message);
}

void infer_convert_warn(const convert_options *options, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    log_line(options, INFER_LOG_WARNING, format, arguments);
    va_end(arguments);
}

void infer_convert_inform(const convert_options *options, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    log_line(options, INFER_LOG_INFO, format, arguments);
    va_end(arguments);
}

int infer_convert_report_part(void *user, float fraction) {
    const progress_part *part = user;
    const convert_options *options = part->options;
    return options->progress
               ? options->progress(options->user, part->start + fraction * (part->end - part->start))
               : 0;
}

/* ---- Opening ---- */

static infer_status open_imatrix(conversion *c, infer_error *error) {
    size_t n_unused;
    TRY(infer_imatrix_open(&c->imatrix, c->options->imatrix, error));
    TRY(infer_imatrix_check(&n_unused, c->imatrix, c->source->tensors, c->source->n_tensors, error));
    if (n_unused > 0)
        infer_convert_warn(
            c->options, "entries of the importance matrix that fit no tensor of this model: %zu", n_unused);
    return INFER_OK;
}

infer_status infer_convert_open(conversion *out, const char *in, const convert_options *options,
                                infer_error *error) {
    *out = (conversion){in, options};
    TRY(infer_source_open(&out->source, in, error));
    infer_status status = infer_source_undo_maps(&out->source, error);
    if (status != INFER_OK) {
        infer_error_prefix(error, "%s", in);
        return status;
    }
    TRY(infer_gguf_writer_create(&out->new_keys, NULL, error));
    out->types = infer_alloc(NULL, out->source->n_tensors, sizeof(type_info *));
    out->is_free = infer_alloc(NULL, out->source->n_tensors, sizeof *out->is_free);
    return out->types && out->is_free ? INFER_OK : FAIL_MEMORY(error, "the list of types");
}

void infer_convert_close(conversion *c) {
    infer_release(NULL, c->types);
    infer_release(NULL, c->is_free);
    infer_imatrix_close(c->imatrix);
    infer_gguf_writer_free(c->new_keys);
    if (c->source)
        c->source->close(c->source);
    *c = (conversion){0};
}

/* ---- Types ---- */

infer_status infer_convert_choose_types(conversion *c, infer_error *error) {
    if (c->options->imatrix)
        TRY(open_imatrix(c, error));
    infer_status status = infer_mix_choose(c, error);
    if (status != INFER_OK)
        infer_error_prefix(error, "%s", c->in);
    return status;
}

/* Choosing the types has checked the key. */
str infer_convert_architecture(const conversion *c) {
    return infer_gguf_scan(c->source->entries, c->source->n_entries, str_from("general.architecture"))
        ->strings[0];
}

uint64_t infer_convert_count_weights(const conversion *c) {
    uint64_t n_weights = 0;
    for (size_t i = 0; i < c->source->n_tensors; i++)
        if (!is_dropped(c, i))
            n_weights +=
                (uint64_t)(c->source->tensors[i].shape[0] * count_tensor_rows(&c->source->tensors[i]));
    return n_weights;
}

/* Only the layers count: the embedding and the output matrix seldom have an entry. */
static void warn_of_missing_importance(const conversion *c) {
    size_t n_missing = 0;
    const char *first = NULL;
    for (size_t i = 0; i < c->source->n_tensors; i++) {
        const gguf_tensor *tensor = &c->source->tensors[i];
        if (type_dense(c->types[i])->codes.bits > 0 &&
            str_starts_with(str_from(tensor->name), str_from("blk.")) &&
            !infer_imatrix_find(c->imatrix, tensor) && n_missing++ == 0)
            first = tensor->name;
    }
    if (first)
        infer_convert_warn(c->options, "matrices that the importance matrix lacks, such as %s: %zu", first,
                           n_missing);
}

static void warn_of_own_types(const conversion *c) {
    const type_info *own_type = NULL;
    for (size_t i = 0; i < c->source->n_tensors; i++)
        own_type = type_is_own(c->types[i]) ? c->types[i] : own_type;
    if (own_type)
        infer_convert_warn(c->options, "%s is one of infer's own types, so llama.cpp cannot run this file",
                           own_type->name);
}

static void warn_of_unknown_outliers(const conversion *c) {
    size_t n_unmapped = 0;
    for (size_t i = 0; i < c->source->n_tensors; i++)
        n_unmapped += c->types[i]->type == TYPE_W4A4 &&
                      str_starts_with(str_from(c->source->tensors[i].name), str_from("blk.")) &&
                      !infer_convert_has_map(c, i, c->types[i]);
    if (n_unmapped > 0)
        infer_convert_warn(
            c->options,
            "W4A4 matrices whose outliers are unknown, which about doubles what they lose: %zu; "
            "quantize the F16 or BF16 model with --calib or --imatrix",
            n_unmapped);
}

void infer_convert_warn_of_losses(const conversion *c) {
    warn_of_own_types(c);
    if (c->imatrix)
        warn_of_missing_importance(c);
    warn_of_unknown_outliers(c);
    if (c->source->warn_of_losses)
        c->source->warn_of_losses(c->source, c->types, c->options);
}

/* ---- The header ---- */

/* The output is one file with the default alignment, which every reader accepts. */
static void copy_entries(gguf_writer *writer, const conversion *c) {
    for (size_t i = 0; i < c->source->n_entries; i++) {
        str key = c->source->entries[i].key;
        bool is_stale = (c->imatrix && str_starts_with(key, str_from(IMATRIX_KEY_PREFIX))) ||
                        (c->changes_model && str_is(key, MLP_THRESHOLDS_KEY));
        if (!is_stale && !str_starts_with(key, str_from("split.")) && !str_is(key, GGUF_ALIGNMENT_KEY))
            infer_gguf_add_entry(writer, &c->source->entries[i]);
    }
    infer_gguf_set_u32(writer, "general.quantization_version", QUANTIZATION_VERSION);
    infer_gguf_set_u32(writer, "general.file_type", infer_mix_file_type(c));
    if (c->imatrix)
        infer_imatrix_record(writer, c->imatrix);
    size_t n_new;
    const gguf_entry *new_entries = infer_gguf_writer_entries(&n_new, c->new_keys);
    for (size_t i = 0; i < n_new; i++)
        infer_gguf_set_entry(writer, &new_entries[i]);
}

static encoded_tensor finished_tensor(const encoded_tensor *finished, size_t index) {
    return finished && finished[index].type ? finished[index] : (encoded_tensor){0};
}

/* Each column map follows its matrix. Free the writer even if this fails. */
static infer_status declare_file(gguf_writer **out, const conversion *c, const encoded_tensor *finished,
                                 infer_error *error) {
    TRY(infer_gguf_writer_create(out, NULL, error));
    TRY(infer_gguf_writer_status(c->new_keys, error));
    copy_entries(*out, c);
    for (size_t i = 0; i < c->source->n_tensors; i++) {
        if (is_dropped(c, i))
            continue;
        const gguf_tensor *tensor = &c->source->tensors[i];
        const encoded_tensor given = finished_tensor(finished, i);
        infer_gguf_add_tensor(*out, tensor->name, given.type ? given.type : c->types[i], tensor->n_dims,
                              tensor->shape);
        if (given.type ? !given.column_map : !infer_convert_has_map(c, i, c->types[i]))
            continue;
        char name[GGUF_MAX_NAME];
        if (!infer_models_name_column_map(name, tensor->name))
            return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s cannot have a column map", tensor->name);
        infer_gguf_add_tensor(*out, name, infer_type_info(TYPE_F32), 2,
                              (int64_t[]){tensor->shape[0], COLUMN_MAP_ROWS});
    }
    return infer_gguf_writer_status(*out, error);
}

static infer_status count_bytes(void *count, const void *bytes, size_t n_bytes, infer_error *error) {
    (void)bytes, (void)error;
    *(uint64_t *)count += n_bytes;
    return INFER_OK;
}

infer_status infer_convert_header_bytes(uint64_t *out, const conversion *c, infer_error *error) {
    gguf_writer *writer = NULL;
    *out = 0;
    infer_status status = declare_file(&writer, c, NULL, error);
    if (status == INFER_OK)
        status = infer_gguf_write_header(writer, count_bytes, out, error);
    infer_gguf_writer_free(writer);
    return status;
}

static uint64_t padded(uint64_t n_bytes) {
    return (n_bytes + GGUF_DEFAULT_ALIGNMENT - 1) / GGUF_DEFAULT_ALIGNMENT * GGUF_DEFAULT_ALIGNMENT;
}

uint64_t infer_convert_tensor_bytes(const conversion *c, size_t index, const type_info *type) {
    const gguf_tensor *tensor = &c->source->tensors[index];
    const bool has_map = infer_convert_has_map(c, index, type);
    return padded(tensor_bytes_as(tensor, type)) +
           (has_map ? padded(MAP_ENTRY_BYTES) + padded(column_map_bytes(tensor)) : 0);
}

/* ---- The data ---- */

typedef struct data_sink {
    gguf_writer *writer;
    const convert_options *options;
    uint64_t n_bytes, n_bytes_done;
} data_sink;

static infer_status write_data(void *user, const void *bytes, size_t n_bytes, infer_error *error) {
    data_sink *sink = user;
    TRY(infer_gguf_write_data(sink->writer, bytes, n_bytes, error));
    sink->n_bytes_done += n_bytes;
    float fraction = (float)((double)sink->n_bytes_done / (double)sink->n_bytes);
    if (sink->options->progress && sink->options->progress(sink->options->user, fraction) != 0)
        return FAIL(error, INFER_ERROR_CANCELLED, "the conversion was cancelled");
    return INFER_OK;
}

static infer_status copy_tensor(data_sink *sink, const gguf_tensor *tensor, encoded_tensor given,
                                infer_error *error) {
    const size_t n_bytes = tensor_bytes_as(tensor, given.type);
    for (size_t at = 0; at < n_bytes; at += COPY_BYTES) {
        const uint8_t *piece = (const uint8_t *)given.data + at;
        const size_t piece_bytes = n_bytes - at < COPY_BYTES ? n_bytes - at : COPY_BYTES;
        TRY(write_data(sink, piece, piece_bytes, error));
        if (given.mapping)
            infer_file_discard(given.mapping, piece, piece_bytes);
    }
    return given.column_map ? write_data(sink, given.column_map, column_map_bytes(tensor), error) : INFER_OK;
}

static infer_status write_file(output_file *file, data_sink *sink, const conversion *c,
                               const encoded_tensor *finished, infer_error *error) {
    TRY(declare_file(&sink->writer, c, finished, error));
    size_t n_declared;
    const gguf_tensor *declared = infer_gguf_writer_tensors(&n_declared, sink->writer);
    for (size_t i = 0; i < n_declared; i++)
        sink->n_bytes += declared[i].n_bytes;

    TRY(infer_gguf_write_header(sink->writer, infer_output_write, file, error));
    for (size_t i = 0; i < c->source->n_tensors; i++) {
        if (is_dropped(c, i))
            continue;
        const encoded_tensor given = finished_tensor(finished, i);
        TRY(given.type ? copy_tensor(sink, &c->source->tensors[i], given, error)
                       : infer_convert_stream(c, i, c->types[i], write_data, sink, error));
    }
    TRY(infer_gguf_write_end(sink->writer, error));
    return infer_output_commit(file, error);
}

infer_status infer_convert_write(output_file *file, const conversion *c, const encoded_tensor *finished,
                                 infer_error *error) {
    data_sink sink = {.options = c->options};
    infer_status status = write_file(file, &sink, c, finished, error);
    infer_gguf_writer_free(sink.writer);
    return status;
}

/* ---- All steps at once ---- */

static infer_status convert(conversion *c, output_file **file, const char *out, infer_error *error) {
    TRY(infer_convert_open_output(file, c, out, error));
    TRY(infer_convert_choose_types(c, error));
    infer_convert_warn_of_losses(c);
    return infer_convert_write(*file, c, NULL, error);
}

infer_status infer_convert(const char *out, const char *in, const convert_options *options,
                           infer_error *error) {
    TRY(infer_convert_check(options, error));
    conversion c;
    output_file *file = NULL;
    infer_status status = infer_convert_open(&c, in, options, error);
    if (status == INFER_OK)
        status = convert(&c, &file, out, error);
    infer_output_close(file);
    infer_convert_close(&c);
    return status;
}
