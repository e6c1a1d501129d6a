/* A wave of probes shares each op's packed weights. */
#include "quantize/probes.h"

enum {
    WAVE_PROBES = 64,
    PROBE_SEQUENCES = 2,
    PROBE_TOKENS = 128 /* of each */
};

typedef struct wave {
    const probing *plan;
    size_t first, n_probes, n_started;
    stream trunk, branches[WAVE_PROBES];
    output_head *head;
    double work, work_done; /* of all waves, in ops that one probe passes */
} wave;

static void advance(wave *w, double work) {
    w->work_done += work;
    if (w->plan->progress)
        w->plan->progress(w->plan->user, (float)(w->work_done / w->work));
}

/* The output matrix counts as the number of ops that it equals. */
static double work_of_scoring(const staged_model *model) {
    const size_t output_op = infer_stage_output_op(model);
    return (double)output_op * infer_stage_work(model, output_op, output_op + 1) /
           (infer_stage_work(model, 0, output_op) + 1);
}

static infer_status pass_op(wave *w, size_t index, infer_error *error) {
    const probing *p = w->plan;
    stream *running[WAVE_PROBES + 1] = {&w->trunk};
    size_t n_running = 1;
    for (size_t i = 0; i < w->n_started; i++)
        running[n_running++] = &w->branches[i];
    while (w->n_started < w->n_probes && p->probes[w->first + w->n_started].op == index) {
        const size_t i = w->n_started++;
        TRY(infer_stream_copy(&w->branches[i], p->model, &w->trunk, error));
        TRY(p->pass(p->owner, w->first + i, &w->branches[i], error));
    }

    const sublayer *dropped = infer_sublayers_dropping(p->sublayers, p->model, index);
    bound_op *bound = NULL;
    infer_status status = dropped ? INFER_OK
                                  : infer_stage_bind(&bound, p->model, &p->model->graph->ops[index],
                                                     p->stand_ins, false, error);
    for (size_t i = 0; status == INFER_OK && i < n_running; i++) {
        status = dropped ? infer_sublayers_bypass(running[i], p->model, dropped, index, error)
                         : infer_stage_run(bound, running[i], error);
        infer_stream_drop_dead(running[i], p->model, index + 1);
    }
    infer_stage_unbind(bound);
    advance(w, (double)w->n_started);
    return status;
}

static infer_status score_probe(wave *w, size_t i, infer_error *error) {
    const probing *p = w->plan;
    const bool is_output = i >= w->n_started;
    output_head *own_head = NULL;
    scores found = {0};
    if (is_output)
        TRY(p->bind_head(&own_head, p->owner, w->first + i, error));
    const infer_status status =
        infer_score_streams(&found, is_output ? own_head : w->head, is_output ? &w->trunk : &w->branches[i],
                            w->head, &w->trunk, NULL, NULL, error);
    p->probes[w->first + i].divergence = found.divergence.mean;
    infer_head_unbind(own_head);
    advance(w, work_of_scoring(p->model));
    return status;
}

static infer_status run_wave(wave *w, token_set text, infer_error *error) {
    const staged_model *model = w->plan->model;
    TRY(infer_stream_create(&w->trunk, model, text, error));
    for (size_t index = 0; index < infer_stage_output_op(model); index++)
        TRY(pass_op(w, index, error));
    TRY(infer_head_bind(&w->head, model, w->plan->stand_ins, false, error));
    for (size_t i = 0; i < w->n_probes; i++)
        TRY(score_probe(w, i, error));
    return INFER_OK;
}

static void end_wave(wave *w) {
    infer_head_unbind(w->head);
    w->head = NULL;
    infer_stream_release(&w->trunk, w->plan->model);
    while (w->n_started > 0)
        infer_stream_release(&w->branches[--w->n_started], w->plan->model);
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

infer_status infer_probes_run(const probing *p, token_set text, infer_error *error) {
    int32_t tokens[PROBE_SEQUENCES * PROBE_TOKENS];
    wave w = {p};
    for (size_t i = 0; i < p->n_probes; i++)
        w.work += (double)(infer_stage_output_op(p->model) - p->probes[i].op) + work_of_scoring(p->model);
    infer_status status = INFER_OK;
    for (; status == INFER_OK && w.first < p->n_probes; w.first += WAVE_PROBES) {
        w.n_probes = p->n_probes - w.first < WAVE_PROBES ? p->n_probes - w.first : WAVE_PROBES;
        status = run_wave(&w, shorten(tokens, text), error);
        end_wave(&w);
    }
    return status;
}
