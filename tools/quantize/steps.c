/* Whatever can be refused is refused first. The long steps follow, and the file is in place before it is
 * scored. */
#include "quantize/steps.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/convert/mix.h"
#include "common/process.h"
#include "common/progress.h"
#include "common/text_file.h"
#include "quantize/calibrate.h"
#include "quantize/choose.h"
#include "quantize/drop.h"
#include "quantize/importance.h"
#include "quantize/report.h"
#include "quantize/sample_text.h"
#include "quantize/score.h"
#include "quantize/sparse_types.h"
#include "quantize/thresholds.h"

enum {
    DEFAULT_CALIBRATION_TOKENS = 32768,
    DEFAULT_EVALUATION_TOKENS = 8192
};

typedef struct job {
    const settings *settings;
    convert_options options; /* its callbacks, whose `user` is `bar`, serve every phase */
    progress_bar bar;
    char *downloaded;
    conversion conversion;
    output_file *out, *imatrix_out;

    staged_model *model; /* NULL unless something runs it */
    sublayer_list sublayers;
    token_set calibration, evaluation; /* either may be empty */
    int32_t *evaluation_tokens;        /* NULL if they are borrowed from the calibration's text */
    const char *evaluation_remark;
    token_set sample; /* for "auto" without calibration */
    calibration calibrated;
} job;

static void print_warning(void *bar, infer_log_level level, const char *message) {
    infer_progress_end(bar);
    fprintf(stderr, "quantize: %s%s\n", level == INFER_LOG_INFO ? "" : "warning: ", message);
}

static void begin_phase(job *j, const char *label) {
    infer_progress_end(&j->bar);
    j->bar.label = label;
    infer_progress_callback(&j->bar, 0);
}

/* ---- Opening ---- */

/* USER/REPO, unless it is on the disk or looks like a mistyped path, which must not start a download. */
static bool names_repository(const char *in) {
    const char *slash = strchr(in, '/');
    if (!slash || slash == in || in[0] == '.' || in[0] == '~' || slash[1] == '\0' || strchr(slash + 1, '/') ||
        str_ends_with(str_from(in), str_from(".gguf")) ||
        str_ends_with(str_from(in), str_from(".safetensors")))
        return false;
    char user[256];
    snprintf(user, sizeof user, "%.*s", (int)(slash - in), in);
    return access(user, F_OK) != 0;
}

static infer_status open_files(job *j, infer_error *error) {
    const settings *s = j->settings;
    if (names_repository(s->in))
        TRY(infer_resolve_source(&j->downloaded, s->in, &s->hub, error));
    TRY(infer_convert_open(&j->conversion, j->downloaded ? j->downloaded : s->in, &j->options, error));
    if (s->out)
        TRY(infer_convert_open_output(&j->out, &j->conversion, s->out, error));
    if (s->imatrix_out)
        TRY(infer_convert_open_output(&j->imatrix_out, &j->conversion, s->imatrix_out, error));
    if (j->out && j->imatrix_out && infer_output_same_target(j->out, j->imatrix_out))
        return FAIL(error, INFER_ERROR_IO,
                    "%s: is the same file as the output %s; give --save-imatrix another name", s->imatrix_out,
                    s->out);
    return INFER_OK;
}

static infer_status open_model(staged_model **out, const model_source *source, const char *name, const job *j,
                               infer_error *error) {
    infer_status status = infer_stage_open(out, source, j->options.n_threads, error);
    if (status != INFER_OK)
        infer_error_prefix(error, "%s", name);
    return status;
}

/* ---- Texts ---- */

/* How many of the text's sequences to use for a number of tokens. */
static int32_t count_sequences(token_set text, int32_t n_tokens) {
    const int32_t count = n_tokens > text.length ? n_tokens / text.length : n_tokens > 0;
    return count < text.n_sequences ? count : text.n_sequences;
}

static token_set evaluated_part(const job *j, token_set text) {
    const int32_t given = j->settings->evaluation_tokens;
    return some_sequences(text, 0,
                          count_sequences(text, given == NOT_GIVEN ? DEFAULT_EVALUATION_TOKENS : given));
}

/* Calibration takes the start of its text, and leaves the rest for scoring. */
static infer_status read_calibration_text(job *j, infer_error *error) {
    const int32_t given = j->settings->calibration_tokens,
                  n_wanted = given == NOT_GIVEN ? DEFAULT_CALIBRATION_TOKENS : given;
    token_set all;
    TRY(infer_stage_read_text(&all, j->model, j->options.calibration_text, error));
    if (n_wanted - count_tokens(all) >= all.length)
        infer_convert_warn(&j->options, "%s has only %" PRId64 " tokens in whole chunks, of the %d %s",
                           infer_input_name(j->options.calibration_text), count_tokens(all), n_wanted,
                           given == NOT_GIVEN ? "that calibration should have" : "asked for");
    const int32_t n_used = count_sequences(all, n_wanted), n_left = all.n_sequences - n_used;
    j->calibration = some_sequences(all, 0, n_used);
    j->evaluation = evaluated_part(j, n_left > 0 ? some_sequences(all, n_used, n_left) : all);
    j->evaluation_remark =
        n_left > 0 ? " that calibration did not use"
                   : " that calibration used too, which flatters the result; give another text with --eval";
    return INFER_OK;
}

static bool starts_alike(token_set a, token_set b) {
    return a.tokens && memcmp(a.tokens, b.tokens, (size_t)b.length * sizeof *b.tokens) == 0;
}

static infer_status read_evaluation_text(job *j, infer_error *error) {
    token_set all;
    TRY(infer_stage_read_text(&all, j->model, j->options.evaluation_text, error));
    j->evaluation_tokens = all.tokens;
    j->evaluation = evaluated_part(j, all);
    j->evaluation_remark =
        starts_alike(j->calibration, all) ? ", which calibration used too; that flatters the result" : "";
    return INFER_OK;
}

static bool can_be_read_back(const char *out) {
    struct stat status;
    return stat(out, &status) != 0 || S_ISREG(status.st_mode);
}

static infer_status read_texts(job *j, infer_error *error) {
    const bool is_automatic = infer_mix_is_automatic(j->options.type);
    if (!j->options.calibration_text && !j->options.evaluation_text && !is_automatic &&
        !drops_sublayers(j->settings))
        return INFER_OK;
    TRY(open_model(&j->model, j->conversion.source, j->conversion.in, j, error));
    TRY(infer_sublayers_list(&j->sublayers, j->model, error));
    j->options.n_threads = j->model->n_threads; /* loading OpenBLAS may change OpenMP's default */
    if (j->options.calibration_text)
        TRY(read_calibration_text(j, error));
    else if (is_automatic)
        TRY(infer_sample_text(&j->sample, j->model, error));
    if (j->options.evaluation_text)
        TRY(read_evaluation_text(j, error));
    if (!j->out || j->evaluation.n_sequences == 0 || can_be_read_back(j->settings->out))
        return INFER_OK;
    if (j->options.evaluation_text)
        return FAIL(error, INFER_ERROR_IO, "%s: cannot be read back, which --eval needs; write to a file",
                    j->settings->out);
    j->evaluation.n_sequences = 0;
    return INFER_OK;
}

/* ---- The long steps ---- */

static infer_status save_imatrix(job *j, infer_error *error) {
    begin_phase(j, "measuring importance");
    TRY(infer_importance_write(j->imatrix_out, j->model, j->calibration, &j->options, error));
    infer_progress_end(&j->bar);
    fprintf(stderr, "importance matrix of %" PRId64 " tokens; wrote %s\n", count_tokens(j->calibration),
            j->settings->imatrix_out);
    return INFER_OK;
}

static infer_status drop_sublayers(job *j, infer_error *error) {
    const settings *s = j->settings;
    for (size_t i = 0; i < s->dropped_names.n_items; i++)
        TRY(infer_drop_named(&j->sublayers, s->dropped_names.items[i], error));
    if (s->n_dropped_attention > 0) {
        begin_phase(j, "ranking attention");
        TRY(infer_drop_by_gate_norm(&j->sublayers, j->model, s->n_dropped_attention, &j->options, error));
    }
    if (s->drop_limit != NOT_GIVEN) {
        begin_phase(j, "trying sublayers");
        TRY(infer_drop_by_divergence(&j->sublayers, j->model, j->calibration, s->drop_limit, &j->options,
                                     error));
    }
    infer_progress_end(&j->bar);
    infer_report_dropped(&j->sublayers);
    infer_drop_apply(&j->conversion, &j->sublayers);
    return INFER_OK;
}

static infer_status choose_by_measuring(job *j, infer_error *error) {
    if (infer_mix_is_automatic(j->options.type)) {
        begin_phase(j, "measuring sensitivity");
        return infer_choose_mix(&j->conversion, j->model, j->sample.tokens ? j->sample : j->calibration,
                                &j->settings->budget, error);
    }
    if (!j->options.calibration_text)
        return INFER_OK;
    begin_phase(j, "trying output types");
    return infer_choose_output_type(&j->conversion, j->model, j->calibration, error);
}

static infer_status list_types(const job *j, infer_error *error) {
    infer_report_tensors(&j->conversion);
    TRY(infer_flush_stdout(error));
    infer_report_sizes(&j->conversion, NULL, NULL);
    return INFER_OK;
}

static infer_status calibrate(job *j, infer_error *error) {
    begin_phase(j, "calibrating");
    TRY(infer_calibrate(&j->calibrated, error));
    begin_phase(j, "finding quiet neurons");
    return infer_thresholds_measure(&j->conversion, &j->calibrated, error);
}

static infer_status write_model(job *j, infer_error *error) {
    begin_phase(j, "writing");
    TRY(infer_convert_write(j->out, &j->conversion, j->calibrated.tensors, error));
    infer_progress_end(&j->bar);
    infer_report_sizes(&j->conversion, j->calibrated.tensors, j->settings->out);
    infer_calibration_close(&j->calibrated, true);
    return INFER_OK;
}

static infer_status score_model(job *j, infer_error *error) {
    const char *out = j->settings->out;
    model_source *source;
    staged_model *written = NULL;
    scores found;
    begin_phase(j, "scoring");
    infer_status status = infer_source_open(&source, out, error);
    if (status == INFER_OK)
        status = open_model(&written, source, out, j, error);
    if (status == INFER_OK)
        status = infer_score_models(&found, written, j->model, j->evaluation, j->options.progress,
                                    j->options.user, error);
    infer_stage_close(written);
    if (source)
        source->close(source);
    infer_progress_end(&j->bar);

    const char *text = j->options.evaluation_text ? j->options.evaluation_text : j->options.calibration_text;
    if (status == INFER_OK)
        infer_report_scores(&found, infer_input_name(text), j->evaluation_remark);
    else
        infer_error_prefix(error, "%s is written, but could not be scored", out);
    return status;
}

/* ---- The whole ---- */

static infer_status prepare(job *j, infer_error *error) {
    conversion *c = &j->conversion;
    TRY(open_files(j, error));
    TRY(read_texts(j, error));
    if (j->options.type) {
        TRY(infer_convert_choose_types(c, error));
        TRY(infer_sparse_types_choose(c, error));
    }
    if (j->options.calibration_text)
        TRY(infer_thresholds_reserve(c, j->model, error));
    const bool drops = drops_sublayers(j->settings);
    if (infer_mix_is_automatic(j->options.type) && !drops) /* else choosing the mix will tell */
        TRY(infer_budget_check(&j->settings->budget, c, error));
    if (j->out && j->options.calibration_text)
        TRY(infer_calibration_open(&j->calibrated, c, j->model, &j->sublayers, j->calibration, j->out,
                                   error));
    return j->calibration.tokens || j->sample.tokens || drops ? infer_convert_check_weights(c, error)
                                                              : INFER_OK;
}

static infer_status run_steps(job *j, infer_error *error) {
    conversion *c = &j->conversion;
    TRY(prepare(j, error));
    if (j->imatrix_out)
        TRY(save_imatrix(j, error));
    if (!j->options.type)
        return INFER_OK;
    if (drops_sublayers(j->settings))
        TRY(drop_sublayers(j, error));
    TRY(choose_by_measuring(j, error));
    infer_progress_end(&j->bar);
    infer_convert_warn_of_losses(c);
    if (!j->settings->allow_requantize)
        infer_report_requantizing(c);
    if (j->settings->dry_run)
        return list_types(j, error);
    if (j->options.calibration_text)
        TRY(calibrate(j, error));
    TRY(write_model(j, error));
    return j->evaluation.n_sequences > 0 ? score_model(j, error) : INFER_OK;
}

infer_status infer_quantize(const settings *s, infer_error *error) {
    job j = {s, s->convert, {.logs = true}};
    j.options.log = print_warning;
    j.options.progress = infer_progress_callback;
    j.options.user = &j.bar;
    infer_status status = run_steps(&j, error);
    infer_progress_end(&j.bar);
    infer_calibration_close(&j.calibrated, false);
    infer_release(NULL, j.calibration.tokens);
    infer_release(NULL, j.evaluation_tokens);
    infer_release(NULL, j.sample.tokens);
    infer_release(NULL, j.sublayers.items);
    infer_stage_close(j.model);
    infer_output_close(j.out);
    infer_output_close(j.imatrix_out);
    infer_convert_close(&j.conversion);
    free(j.downloaded);
    return status;
}
