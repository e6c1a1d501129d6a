#include "quantize/calibrate.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>

#include "common/progress.h"
#include "cpu/machine.h"
#include "quantize/algebra.h"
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
static infer_status take_fingerprint(uint64_t *hash, const conversion *c, token_set text,
                                     infer_error *error) {
    *hash = hash_entries(METHOD_VERSION, c->source);
    const pruning *p = &c->options->pruning;
    *hash = infer_journal_hash(*hash + p->pattern, &p->share, sizeof p->share);
    *hash = infer_journal_hash(*hash, text.tokens, (size_t)count_tokens(text) * sizeof(int32_t));
    for (size_t i = 0; i < c->source->n_tensors; i++) {
        const gguf_tensor *tensor = &c->source->tensors[i];
        const uint32_t choice[] = {tensor->type->type, c->types[i]->type, c->is_free[i], is_dropped(c, i)};
        *hash = hash_text(*hash, str_from(tensor->name));
        *hash = infer_journal_hash(*hash, tensor->shape, sizeof tensor->shape);
        *hash = infer_journal_hash(*hash, choice, sizeof choice);
        if (tensor->type->is_supported)
            TRY(infer_convert_stream(c, i, infer_type_info(TYPE_F32), hash_bytes, hash, error));
    }
    return INFER_OK;
}

/* ---- Opening ---- */

/* A token's floats in an op's outputs, and in those of its inputs that no later op reads. */
static double count_made(const graph *g, const op *node) {
    double n_floats = 0;
    for (int i = 0; i < MAX_OP_VALUES && node->outputs[i]; i++)
        n_floats += g->widths[node->outputs[i]];
    return n_floats;
}

static double count_spent(const staged_model *model, const op *node) {
    double n_floats = 0;
    for (int i = 0; i < MAX_OP_VALUES; i++) {
        const int32_t id = node->inputs[i];
        bool is_spent = id && !infer_stage_is_read(model, id, (size_t)(node + 1 - model->graph->ops));
        for (int earlier = 0; earlier < i; earlier++)
            is_spent &= node->inputs[earlier] != id;
        n_floats += is_spent ? model->graph->widths[id] : 0;
    }
    return n_floats;
}

/* Roughly: both streams' live values before an op, one's outputs, and a square matrix as wide as the first
 * input. */
static void check_memory(const calibration *c) {
    const graph *g = c->model->graph;
    const machine here = infer_machine_here();
    const double room = (double)infer_machine_free_bytes(&here), n_tokens = (double)count_tokens(c->text);
    double need = 0, n_fitting = n_tokens, n_alive = 0;
    for (const op *node = g->ops; node < g->ops + infer_stage_output_op(c->model); node++) {
        const double width = node->inputs[0] ? g->widths[node->inputs[0]] : 0, n_made = count_made(g, node);
        const double per_token = N_STREAMS * n_alive + n_made;
        n_alive += n_made - count_spent(c->model, node);
        need = fmax(need, sizeof(float) * (n_tokens * per_token + width * width));
        n_fitting = fmin(n_fitting, (room / sizeof(float) - width * width) / per_token);
    }
    if (need > room)
        infer_convert_warn(c->conversion->options,
                           "calibration needs about %s of memory, and %s is free; try --calib-tokens %.0f",
                           infer_size_text((uint64_t)need).text, infer_size_text((uint64_t)room).text,
                           c->text.length * fmax(1, floor(n_fitting / 2 / c->text.length)));
}

infer_status infer_calibration_open(calibration *out, const conversion *c, const staged_model *model,
                                    const sublayer_list *sublayers, token_set text, const output_file *output,
                                    infer_error *error) {
    *out = (calibration){c, model, sublayers, text};
    TRY(infer_algebra_start(error));
    check_memory(out);
    /* A pipe or a device has no folder of its own to work in, so the current one serves. */
    const char *target = infer_output_target(output);
    char folder[PATH_MAX + 16];
    snprintf(folder, sizeof folder, "%s.calibration", target ? target : "quantize");
    return infer_journal_open(&out->journal, folder, model, error);
}

/* ---- The walk ---- */

static infer_status resume(size_t *next_op, calibrator *c, infer_error *error) {
    const convert_options *options = c->conversion->options;
    const char *folder = infer_journal_folder(c->journal);
    uint64_t fingerprint;
    journal_finding finding;
    TRY(take_fingerprint(&fingerprint, c->conversion, c->text, error));
    /* The journal numbers ops and values as this release's graph does. */
    const uint64_t counts[] = {c->model->graph->n_ops, c->model->graph->n_values};
    fingerprint = infer_journal_hash(fingerprint, counts, sizeof counts);
    TRY(infer_journal_resume(&finding, next_op, c->journal, fingerprint, c->streams, N_STREAMS, error));
    if (finding == JOURNAL_RESUMED)
        infer_convert_inform(options, "resuming the interrupted calibration");
    else if (finding == JOURNAL_FOREIGN)
        infer_convert_warn(
            options, "%s was for another model, text or type, or by another method; starting again", folder);
    else if (finding == JOURNAL_DAMAGED)
        infer_convert_warn(options, "%s is damaged; starting again", folder);
    return INFER_OK;
}

/* Between layers, the streams hold least. */
static bool is_worth_saving(const staged_model *model, size_t next_op) {
    const op *next = &model->graph->ops[next_op];
    return next_op >= infer_stage_output_op(model) || (next->layer != next[-1].layer && next->layer > 0);
}

static bool encodes_anything(const calibrator *c) {
    for (size_t i = 0; i <= infer_stage_output_op(c->model); i++)
        if (infer_calibrate_op_encodes(c, i))
            return true;
    return false;
}

static infer_status walk(calibration *out, calibrator *c, infer_error *error) {
    const size_t end_op = infer_stage_output_op(c->model) + 1;
    size_t first_op;
    for (int i = 0; i < N_STREAMS; i++)
        TRY(infer_stream_create(&c->streams[i], c->model, c->text, error));
    TRY(resume(&first_op, c, error));
    for (size_t i = first_op; i < end_op; i++)
        c->work += infer_calibrate_op_work(c, i);
    for (size_t i = first_op; i < end_op; i++) {
        TRY(infer_calibrate_op(c, i, error));
        if (is_worth_saving(c->model, i + 1))
            TRY(infer_journal_save(c->journal, i + 1, error));
    }
    return infer_journal_map(out->tensors, &out->file, c->journal, error);
}

infer_status infer_calibrate(calibration *c, infer_error *error) {
    calibrator walker = {c->conversion, c->model, c->sublayers, c->text, c->journal};
    if (!encodes_anything(&walker)) {
        infer_convert_warn(c->conversion->options, "no matrix is rounded, so calibration changes no weight");
        return INFER_OK;
    }
    const size_t n_tensors = c->conversion->source->n_tensors;
    walker.stand_ins = infer_alloc(NULL, n_tensors, sizeof *walker.stand_ins);
    c->tensors = infer_alloc(NULL, n_tensors, sizeof *c->tensors);
    const infer_status status =
        walker.stand_ins && c->tensors ? walk(c, &walker, error) : FAIL_MEMORY(error, "calibration");
    for (int i = 0; i < N_STREAMS; i++)
        infer_stream_release(&walker.streams[i], c->model);
    infer_release(NULL, walker.stand_ins);
    if (status == INFER_ERROR_FORMAT) { /* going on would only meet the same fault */
        infer_journal_close(c->journal, true);
        c->journal = NULL;
    }
    return status;
}

void infer_calibration_close(calibration *c, bool is_written) {
    infer_file_close(&c->file);
    infer_journal_close(c->journal, is_written);
    infer_release(NULL, c->tensors);
    *c = (calibration){0};
}
