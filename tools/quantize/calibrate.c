#include "quantize/calibrate.h"

#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>

#include "quantize/calibrate_op.h"

enum {
    METHOD_VERSION = 1 /* raise it when a change would mix two methods in one resumed file */
};

/* ---- All that the result depends on ---- */

static uint64_t hash_text(uint64_t hash, str text) {
    return infer_journal_hash(hash + text.length, text.data, text.length);
}

static uint64_t hash_entries(uint64_t hash, const model_source *source) {
    for (const gguf_entry *entry = source->entries; entry < source->entries + source->n_entries; entry++) {
        hash = hash_text(hash, entry->key);
        if (entry->type != GGUF_STRING)
            hash =
                infer_journal_hash(hash, entry->numbers, entry->n_items * infer_gguf_type_bytes(entry->type));
        for (size_t i = 0; entry->type == GGUF_STRING && i < entry->n_items; i++)
            hash = hash_text(hash, entry->strings[i]);
    }
    return hash;
}

static infer_status hash_bytes(void *hash, const void *bytes, size_t n_bytes, infer_error *error) {
    (void)error;
    *(uint64_t *)hash = infer_journal_hash(*(uint64_t *)hash, bytes, n_bytes);
    return INFER_OK;
}

/* Weights are read as F32, whose pieces have the same hash however they are cut. */
static infer_status take_fingerprint(uint64_t *hash, const calibration_request *request, infer_error *error) {
    const conversion *c = request->conversion;
    *hash = hash_entries(METHOD_VERSION, c->source);
    *hash = infer_journal_hash(*hash, request->text.tokens,
                               (size_t)count_tokens(request->text) * sizeof(int32_t));
    for (size_t i = 0; i < c->source->n_tensors; i++) {
        const gguf_tensor *tensor = &c->source->tensors[i];
        const uint32_t choice[] = {tensor->type->type, c->types[i]->type, c->is_free[i]};
        *hash = hash_text(*hash, str_from(tensor->name));
        *hash = infer_journal_hash(*hash, tensor->shape, sizeof tensor->shape);
        *hash = infer_journal_hash(*hash, choice, sizeof choice);
        if (tensor->type->is_supported)
            TRY(infer_convert_stream(c, i, infer_type_info(TYPE_F32), hash_bytes, hash, error));
    }
    return INFER_OK;
}

/* ---- The walk ---- */

/* A pipe or a device has no folder of its own to work in, so the current one serves. */
static void name_folder(char *folder, size_t size, const char *out) {
    struct stat status;
    const bool is_special =
        strncmp(out, "/dev/", 5) == 0 || (stat(out, &status) == 0 && !S_ISREG(status.st_mode));
    snprintf(folder, size, "%s.calibration", is_special ? "quantize" : out);
}

static infer_status resume(size_t *next_op, calibration *out, calibrator *c, infer_error *error) {
    const calibration_request *request = c->request;
    const convert_options *options = request->conversion->options;
    char folder[PATH_MAX + 16];
    uint64_t fingerprint;
    journal_finding finding;
    name_folder(folder, sizeof folder, request->out);
    TRY(take_fingerprint(&fingerprint, request, error));
    TRY(infer_journal_open(&out->journal, folder, fingerprint, request->model, c->streams, N_STREAMS, error));
    c->journal = out->journal;
    TRY(infer_journal_resume(&finding, next_op, c->journal, error));
    if (finding == JOURNAL_RESUMED)
        infer_convert_inform(options, "resuming the interrupted calibration");
    else if (finding == JOURNAL_FOREIGN)
        infer_convert_warn(options, "%s was for another model, text or type; starting again", folder);
    else if (finding == JOURNAL_DAMAGED)
        infer_convert_warn(options, "%s is damaged; starting again", folder);
    return INFER_OK;
}

/* Between layers, the streams hold least. */
static bool is_worth_saving(const staged_model *model, size_t next_op) {
    const op *next = &model->graph->ops[next_op];
    return next_op >= infer_stage_output_op(model) || (next->layer != next[-1].layer && next->layer > 0);
}

static infer_status walk(calibration *out, calibrator *c, infer_error *error) {
    const staged_model *model = c->request->model;
    const size_t end_op = infer_stage_output_op(model) + 1;
    size_t first_op;
    for (int i = 0; i < N_STREAMS; i++)
        TRY(infer_stream_create(&c->streams[i], model, c->request->text, error));
    TRY(resume(&first_op, out, c, error));
    for (size_t i = 0; i < end_op; i++) {
        c->work += infer_calibrate_op_work(c, i);
        c->work_done = i < first_op ? c->work : c->work_done;
    }
    for (size_t i = first_op; i < end_op; i++) {
        TRY(infer_calibrate_op(c, i, error));
        if (is_worth_saving(model, i + 1))
            TRY(infer_journal_save(c->journal, i + 1, error));
    }
    return infer_journal_map(out->tensors, &out->file, c->journal, error);
}

infer_status infer_calibrate(calibration *out, const calibration_request *request, infer_error *error) {
    const size_t n_tensors = request->conversion->source->n_tensors;
    calibrator c = {request, .stand_ins = infer_alloc(NULL, n_tensors, sizeof(encoded_tensor))};
    out->tensors = infer_alloc(NULL, n_tensors, sizeof *out->tensors);
    const infer_status status =
        c.stand_ins && out->tensors ? walk(out, &c, error) : FAIL_MEMORY(error, "calibration");
    for (int i = 0; i < N_STREAMS; i++)
        infer_stream_release(&c.streams[i], request->model);
    infer_release(NULL, c.stand_ins);
    if (status == INFER_ERROR_FORMAT) { /* going on would only meet the same fault */
        infer_journal_close(out->journal, true);
        out->journal = NULL;
    }
    return status;
}

void infer_calibration_close(calibration *c, bool is_written) {
    infer_file_close(&c->file);
    infer_journal_close(c->journal, is_written);
    infer_release(NULL, c->tensors);
    *c = (calibration){0};
}
