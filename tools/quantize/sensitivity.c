/* For each use of a matrix, a probe leaves the exact stream there, passes the matrix in a coarse type, and
 * runs through the rest of the exact model. A wave of probes shares each op's packed weights. */
#include "quantize/score.h"
#include "quantize/survey.h"

enum {
    WAVE_PROBES = 64,
    PROBE_SEQUENCES = 2,
    PROBE_TOKENS = 128 /* of each */
};

typedef struct wave {
    const survey *survey;
    matrix_use *uses;
    size_t n_uses, n_started;
    stream exact, probes[WAVE_PROBES];
    encoded_tensor *stand_ins; /* by tensor; zeroed between uses */
    output_head *exact_head;
    double work, work_done; /* of all waves, in ops that one probe passes */
} wave;

static void advance(wave *w, double work) {
    w->work_done += work;
    if (w->survey->progress)
        w->survey->progress(w->survey->user, (float)(w->work_done / w->work));
}

/* The output matrix counts as the number of ops that it equals. */
static double work_of_scoring(const staged_model *model) {
    const size_t output_op = infer_stage_output_op(model);
    return (double)output_op * infer_stage_work(model, output_op, output_op + 1) /
           (infer_stage_work(model, 0, output_op) + 1);
}

static infer_status encode_probe(arena *memory, wave *w, const matrix_use *use, infer_error *error) {
    return infer_convert_encode(&w->stand_ins[use->tensor], memory, w->survey->conversion, use->tensor,
                                use->probe, error);
}

static void forget_probe(arena *memory, wave *w, const matrix_use *use) {
    w->stand_ins[use->tensor] = (encoded_tensor){0};
    infer_arena_release(memory);
}

static infer_status start_probe(wave *w, infer_error *error) {
    const matrix_use *use = &w->uses[w->n_started];
    stream *probe = &w->probes[w->n_started++];
    TRY(infer_stream_copy(probe, w->survey->model, &w->exact, error));
    arena memory = {0};
    infer_status status = encode_probe(&memory, w, use, error);
    if (status == INFER_OK)
        status = infer_stage_step(probe, w->survey->model, use->op, w->stand_ins, false, error);
    forget_probe(&memory, w, use);
    return status;
}

static infer_status pass_op(wave *w, size_t index, infer_error *error) {
    const staged_model *model = w->survey->model;
    const size_t n_running = w->n_started;
    while (w->n_started < w->n_uses && w->uses[w->n_started].op == index)
        TRY(start_probe(w, error));

    bound_op *bound;
    infer_status status = infer_stage_bind(&bound, model, &model->graph->ops[index], NULL, false, error);
    for (size_t i = 0; status == INFER_OK && i <= n_running; i++) {
        stream *s = i < n_running ? &w->probes[i] : &w->exact;
        status = infer_stage_run(bound, s, error);
        infer_stream_drop_dead(s, model, index + 1);
    }
    infer_stage_unbind(bound);
    advance(w, (double)w->n_started);
    return status;
}

static infer_status score_probe(wave *w, size_t i, infer_error *error) {
    matrix_use *use = &w->uses[i];
    const bool is_output = i >= w->n_started;
    arena memory = {0};
    output_head *own_head = NULL;
    scores found = {0};
    infer_status status = is_output ? encode_probe(&memory, w, use, error) : INFER_OK;
    if (status == INFER_OK && is_output)
        status = infer_head_bind(&own_head, w->survey->model, w->stand_ins, false, error);
    if (status == INFER_OK)
        status = infer_score_streams(&found, is_output ? own_head : w->exact_head,
                                     is_output ? &w->exact : &w->probes[i], w->exact_head, &w->exact, NULL,
                                     NULL, error);
    use->divergence = found.divergence.mean;
    infer_head_unbind(own_head);
    forget_probe(&memory, w, use);
    advance(w, work_of_scoring(w->survey->model));
    return status;
}

static infer_status run_wave(wave *w, token_set text, infer_error *error) {
    const staged_model *model = w->survey->model;
    TRY(infer_stream_create(&w->exact, model, text, error));
    for (size_t index = 0; index < infer_stage_output_op(model); index++)
        TRY(pass_op(w, index, error));
    TRY(infer_head_bind(&w->exact_head, model, NULL, false, error));
    for (size_t i = 0; i < w->n_uses; i++)
        TRY(score_probe(w, i, error));
    return INFER_OK;
}

static void end_wave(wave *w) {
    infer_head_unbind(w->exact_head);
    w->exact_head = NULL;
    infer_stream_release(&w->exact, w->survey->model);
    while (w->n_started > 0)
        infer_stream_release(&w->probes[--w->n_started], w->survey->model);
}

/* The starts of sequences from different parts of the text. */
static token_set shorten(int32_t *tokens, token_set text) {
    const token_set out = {tokens, text.n_sequences < PROBE_SEQUENCES ? text.n_sequences : PROBE_SEQUENCES,
                           text.length < PROBE_TOKENS ? text.length : PROBE_TOKENS};
    for (int32_t i = 0; i < out.n_sequences; i++)
        memcpy(some_sequences(out, i, 1).tokens,
               some_sequences(text, i * text.n_sequences / out.n_sequences, 1).tokens,
               (size_t)out.length * sizeof *tokens);
    return out;
}

infer_status infer_survey_divergences(const survey *s, token_set text, infer_error *error) {
    int32_t tokens[PROBE_SEQUENCES * PROBE_TOKENS];
    wave w = {s, .stand_ins = infer_alloc(NULL, s->model->source->n_tensors, sizeof(encoded_tensor))};
    if (!w.stand_ins)
        return FAIL_MEMORY(error, "the list of tensors");
    for (size_t i = 0; i < s->n_uses; i++)
        w.work += (double)(infer_stage_output_op(s->model) - s->uses[i].op) + work_of_scoring(s->model);
    infer_status status = INFER_OK;
    for (size_t first = 0; status == INFER_OK && first < s->n_uses; first += WAVE_PROBES) {
        w.uses = s->uses + first;
        w.n_uses = s->n_uses - first < WAVE_PROBES ? s->n_uses - first : WAVE_PROBES;
        status = run_wave(&w, shorten(tokens, text), error);
        end_wave(&w);
    }
    infer_release(NULL, w.stand_ins);
    return status;
}
