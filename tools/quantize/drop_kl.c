/* TrimLLM's search, without its fine-tuning. To measure every sublayer in every round would take half a pass
 * for each. But what one adds changes little when another goes. So all are probed once, on a short sample,
 * and after that only the most promising is measured, until that one is still the best when it has been. */
#include "quantize/drop.h"
#include "quantize/probes.h"

enum {
    MAX_SEQUENCES = 4 /* of the text, on which the limit is held */
};

typedef struct candidate {
    double cost;   /* what it added to the divergence, when it was last measured */
    bool is_fresh; /* that was on the text, and nothing has been dropped since */
} candidate;

typedef struct search {
    sublayer_list *list;
    const staged_model *model;
    const convert_options *options;
    candidate *candidates; /* by sublayer */
    probe *probes;         /* likewise */
    output_head *head;
    stream whole, trial; /* with nothing dropped, and with what is being tried */
    stream trunk;        /* before `trunk_op`, with what is dropped so far */
    size_t trunk_op;
} search;

/* ---- First estimates ---- */

/* A probe changes one op, so any that follow the sum still run. */
static infer_status pass_around(void *owner, size_t index, stream *s, infer_error *error) {
    const search *self = owner;
    sublayer skipped = self->list->items[index];
    if (!skipped.is_dropped)
        skipped.after = self->model->graph->ops[skipped.sum_op].outputs[0];
    return infer_sublayers_bypass(s, self->model, &skipped, skipped.sum_op, error);
}

static infer_status estimate_costs(search *self, token_set text, infer_error *error) {
    const size_t n_items = self->list->n_items;
    for (size_t i = 0; i < n_items; i++)
        self->probes[i].op = self->list->items[i].sum_op;
    progress_part part = {self->options, 0, 0.5f};
    const probing plan = {self->model, self->list,    .probes = self->probes,    n_items,
                          pass_around, .owner = self, infer_convert_report_part, &part};
    TRY(infer_probes_run(&plan, text, error));
    for (size_t i = 0; i < n_items; i++)
        self->candidates[i].cost = self->probes[i].divergence;
    return INFER_OK;
}

/* ---- Measuring on the text ---- */

static infer_status run_ops(stream *s, const search *self, const sublayer_list *list, size_t first,
                            size_t end, infer_error *error) {
    for (size_t index = first; index < end; index++)
        TRY(infer_sublayers_step(s, self->model, list, index, NULL, false, error));
    return INFER_OK;
}

static infer_status restart_trunk(search *self, infer_error *error) {
    infer_stream_release(&self->trunk, self->model);
    self->trunk_op = 0;
    return infer_stream_create(&self->trunk, self->model, self->whole.text, error);
}

/* The divergence if this sublayer goes too. */
static infer_status measure(double *out, search *self, sublayer *s, infer_error *error) {
    if (self->trunk_op > s->first_op)
        TRY(restart_trunk(self, error));
    TRY(run_ops(&self->trunk, self, self->list, self->trunk_op, s->first_op, error));
    self->trunk_op = s->first_op;

    infer_stream_release(&self->trial, self->model);
    TRY(infer_stream_copy(&self->trial, self->model, &self->trunk, error));
    const bool was_dropped = s->is_dropped;
    s->is_dropped = true;
    TRY(run_ops(&self->trial, self, self->list, s->first_op, infer_stage_output_op(self->model), error));
    s->is_dropped = was_dropped;

    scores found = {0};
    TRY(infer_score_streams(&found, self->head, &self->trial, self->head, &self->whole, NULL, NULL, error));
    *out = found.divergence.mean;
    return INFER_OK;
}

/* `divergence` is that of what was dropped before the search. */
static infer_status start_on_text(double *divergence, search *self, token_set text, infer_error *error) {
    TRY(infer_head_bind(&self->head, self->model, NULL, false, error));
    TRY(infer_stream_create(&self->whole, self->model, text, error));
    TRY(run_ops(&self->whole, self, NULL, 0, infer_stage_output_op(self->model), error));
    TRY(restart_trunk(self, error));
    *divergence = 0;
    for (sublayer *s = self->list->items; s < self->list->items + self->list->n_items; s++)
        if (s->is_dropped)
            return measure(divergence, self, s, error);
    return INFER_OK;
}

/* ---- The search ---- */

static candidate *find_cheapest(const search *self) {
    const bool needs_attention = infer_drop_count_attention(self->list) == 1;
    candidate *best = NULL;
    for (size_t i = 0; i < self->list->n_items; i++) {
        const sublayer *s = &self->list->items[i];
        const bool may_go =
            !s->is_dropped && !s->lends_cache && !(needs_attention && s->kind == SUBLAYER_ATTENTION);
        if (may_go && (!best || self->candidates[i].cost < best->cost))
            best = &self->candidates[i];
    }
    return best;
}

static infer_status drop_greedily(search *self, token_set text, float limit, infer_error *error) {
    double divergence, with_it;
    TRY(estimate_costs(self, text, error));
    TRY(start_on_text(&divergence, self, first_sequences(text, MAX_SEQUENCES), error));
    for (candidate *best; (best = find_cheapest(self));) {
        sublayer *s = &self->list->items[best - self->candidates];
        if (!best->is_fresh) {
            TRY(measure(&with_it, self, s, error));
            *best = (candidate){with_it - divergence, true};
            continue;
        }
        divergence += best->cost;
        if (divergence > limit) {
            infer_convert_inform(self->options,
                                 "keeping the rest: without %s.%d, the KL divergence would be %.4g",
                                 sublayer_name(s->kind), s->layer, divergence);
            break;
        }
        s->is_dropped = true;
        infer_convert_inform(self->options, "dropping %s.%d, which brings the KL divergence to %.4g",
                             sublayer_name(s->kind), s->layer, divergence);
        infer_convert_report_part(&(progress_part){self->options, 0.5f, 1},
                                  divergence > 0 ? (float)divergence / limit : 0);
        if (self->trunk_op > s->first_op)
            TRY(restart_trunk(self, error));
        for (size_t i = 0; i < self->list->n_items; i++)
            self->candidates[i].is_fresh = false;
    }
    return INFER_OK;
}

infer_status infer_drop_by_divergence(sublayer_list *list, const staged_model *model, token_set text,
                                      float limit, const convert_options *options, infer_error *error) {
    search self = {list, model, options, infer_alloc(NULL, list->n_items, sizeof(candidate)),
                   infer_alloc(NULL, list->n_items, sizeof(probe))};
    const infer_status status = self.candidates && self.probes ? drop_greedily(&self, text, limit, error)
                                                               : FAIL_MEMORY(error, "the list of sublayers");
    infer_stream_release(&self.whole, model);
    infer_stream_release(&self.trial, model);
    infer_stream_release(&self.trunk, model);
    infer_head_unbind(self.head);
    infer_release(NULL, self.candidates);
    infer_release(NULL, self.probes);
    return status;
}
