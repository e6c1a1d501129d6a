#include "quantize/score.h"

/* ---- Logits ---- */

struct output_head {
    const staged_model *model;
    const op *ops;
    size_t n_ops;
    bound_op **bound; /* by op */
    stream outputs;   /* of those ops, for HEAD_ROWS rows */
};

static infer_status bind_head(output_head *head, const encoded_tensor *stand_ins, bool rounds_activations,
                              infer_error *error) {
    if (!(head->bound = infer_alloc(NULL, head->n_ops, sizeof(bound_op *))))
        return FAIL_MEMORY(error, "the output ops");
    TRY(infer_stream_create(&head->outputs, head->model, (token_set){NULL, 1, HEAD_ROWS}, error));
    for (size_t i = 0; i < head->n_ops; i++) {
        TRY(infer_stage_bind(&head->bound[i], head->model, &head->ops[i], stand_ins, rounds_activations,
                             error));
        TRY(infer_stream_allocate(&head->outputs, head->model, head->ops[i].outputs[0], error));
    }
    return INFER_OK;
}

infer_status infer_head_bind(output_head **out, const staged_model *model, const encoded_tensor *stand_ins,
                             bool rounds_activations, infer_error *error) {
    const size_t first = infer_stage_output_op(model);
    output_head *head = *out = infer_alloc(NULL, 1, sizeof *head);
    if (!head)
        return FAIL_MEMORY(error, "the output ops");
    *head = (output_head){model, model->graph->ops + first, model->graph->n_ops - first};
    infer_status status = bind_head(head, stand_ins, rounds_activations, error);
    if (status != INFER_OK) {
        infer_head_unbind(head);
        *out = NULL;
    }
    return status;
}

void infer_head_unbind(output_head *head) {
    if (!head)
        return;
    for (size_t i = 0; head->bound && i < head->n_ops; i++)
        infer_stage_unbind(head->bound[i]);
    infer_release(NULL, head->bound);
    infer_stream_release(&head->outputs, head->model);
    infer_release(NULL, head);
}

const float *infer_head_logits(output_head *head, const stream *s, int64_t first_row, int32_t n_rows) {
    const graph *g = head->model->graph;
    float **own = head->outputs.values;
    for (size_t i = 0; i < head->n_ops; i++) {
        const op *node = &head->ops[i];
        const float *inputs[MAX_OP_VALUES] = {0};
        for (int j = 0; j < MAX_OP_VALUES; j++) {
            const int32_t id = node->inputs[j];
            if (id)
                inputs[j] = own[id] ? own[id] : s->values[id] + first_row * g->widths[id];
        }
        infer_stage_apply((float *[MAX_OP_VALUES]){own[node->outputs[0]]}, head->bound[i], inputs, n_rows);
    }
    return own[g->logits];
}

/* ---- Two streams ---- */

typedef struct comparison {
    output_head *head, *base_head;
    const stream *subject, *base;
    float *base_copy; /* of its logits, if the heads are the same */
} comparison;

static infer_status score_rows(scores *totals, const comparison *c, int64_t first_row, int32_t n_rows,
                               infer_error *error) {
    const staged_model *model = c->head->model;
    const int32_t n_vocab = model->graph->widths[model->graph->logits];
    const float *base_logits = infer_head_logits(c->base_head, c->base, first_row, n_rows);
    if (c->base_copy)
        base_logits = memcpy(c->base_copy, base_logits, (size_t)n_rows * (size_t)n_vocab * sizeof(float));
    const float *logits = infer_head_logits(c->head, c->subject, first_row, n_rows);

    token_score by_row[HEAD_ROWS];
#pragma omp parallel for num_threads(model->n_threads)
    for (int64_t row = 0; row < n_rows; row++)
        by_row[row] = infer_score_token(logits + row * n_vocab, base_logits + row * n_vocab, n_vocab,
                                        c->subject->text.tokens[first_row + row + 1]);
    for (int32_t row = 0; row < n_rows; row++)
        TRY(infer_scores_add(totals, by_row[row], error));
    return INFER_OK;
}

infer_status infer_score_streams(scores *totals, output_head *head, const stream *s, output_head *base_head,
                                 const stream *base, infer_progress_fn *progress, void *user,
                                 infer_error *error) {
    const graph *g = head->model->graph;
    const int32_t length = s->text.length;
    comparison c = {head, base_head, s, base};
    if (head == base_head &&
        !(c.base_copy = infer_alloc(NULL, HEAD_ROWS * (size_t)g->widths[g->logits], sizeof(float))))
        return FAIL_MEMORY(error, "the logits");
    infer_status status = INFER_OK;
    for (int64_t sequence = 0; sequence < s->text.n_sequences && status == INFER_OK; sequence++) {
        for (int32_t at = first_scored_position(length); at < length - 1 && status == INFER_OK;
             at += HEAD_ROWS)
            status = score_rows(totals, &c, sequence * length + at,
                                length - 1 - at < HEAD_ROWS ? length - 1 - at : HEAD_ROWS, error);
        if (progress)
            progress(user, (float)(sequence + 1) / (float)s->text.n_sequences);
    }
    infer_release(NULL, c.base_copy);
    return status;
}

/* ---- Two models ---- */

/* Work is counted in multiply-adds for each token. */
typedef struct work_meter {
    double done, in_heads, total;
    infer_progress_fn *progress;
    void *user;
} work_meter;

static int report_work(void *meter, float share_of_heads) {
    const work_meter *m = meter;
    return m->progress ? m->progress(m->user, (float)((m->done + share_of_heads * m->in_heads) / m->total))
                       : 0;
}

typedef struct contender {
    const staged_model *model;
    bool rounds_activations;
    stream stream;
    size_t next_op;
    output_head *head;
} contender;

static void add_work(work_meter *meter, const staged_model *model) {
    const size_t output_op = infer_stage_output_op(model);
    const double in_head = infer_stage_work(model, output_op, output_op + 1) / 2; /* only half is scored */
    meter->in_heads += in_head;
    meter->total += infer_stage_work(model, 0, output_op) + in_head;
}

static infer_status take_step(contender *c, work_meter *meter, infer_error *error) {
    if (c->next_op == infer_stage_output_op(c->model))
        return INFER_OK;
    TRY(infer_stage_step(&c->stream, c->model, c->next_op, NULL, c->rounds_activations, error));
    meter->done += infer_stage_work(c->model, c->next_op, c->next_op + 1);
    c->next_op++;
    report_work(meter, 0);
    return INFER_OK;
}

/* The two take turns. Their speeds differ, and this keeps the pace even for the estimate of the time left. */
static infer_status compare(scores *out, contender *subject, contender *base, token_set text,
                            work_meter *meter, infer_error *error) {
    TRY(infer_stream_create(&subject->stream, subject->model, text, error));
    TRY(infer_stream_create(&base->stream, base->model, text, error));
    while (subject->next_op < infer_stage_output_op(subject->model) ||
           base->next_op < infer_stage_output_op(base->model)) {
        TRY(take_step(subject, meter, error));
        TRY(take_step(base, meter, error));
    }
    TRY(infer_head_bind(&subject->head, subject->model, NULL, subject->rounds_activations, error));
    TRY(infer_head_bind(&base->head, base->model, NULL, base->rounds_activations, error));
    return infer_score_streams(out, subject->head, &subject->stream, base->head, &base->stream, report_work,
                               meter, error);
}

infer_status infer_score_models(scores *out, const staged_model *model, const staged_model *base,
                                token_set text, infer_progress_fn *progress, void *user, infer_error *error) {
    contender both[] = {{model, .rounds_activations = true}, {base}};
    work_meter meter = {.progress = progress, .user = user};
    add_work(&meter, model);
    add_work(&meter, base);
    *out = (scores){0};
    infer_status status = compare(out, &both[0], &both[1], text, &meter, error);
    for (size_t i = 0; i < COUNT(both); i++) {
        infer_head_unbind(both[i].head);
        infer_stream_release(&both[i].stream, both[i].model);
    }
    return status;
}
