/* Each use of a matrix has a probe, which passes it in a coarse type. */
#include "quantize/probes.h"
#include "quantize/survey.h"

typedef struct coarsening {
    const survey *survey;
    encoded_tensor *stand_ins; /* by tensor; only that of the latest use is set */
    size_t tensor;
    arena memory;
} coarsening;

static infer_status encode_probe(coarsening *c, const matrix_use *use, infer_error *error) {
    c->stand_ins[c->tensor] = (encoded_tensor){0};
    infer_arena_release(&c->memory);
    c->tensor = use->tensor;
    return infer_convert_encode(&c->stand_ins[c->tensor], &c->memory, c->survey->conversion, c->tensor,
                                use->probe, error);
}

static infer_status pass_coarsely(void *owner, size_t index, stream *s, infer_error *error) {
    coarsening *c = owner;
    const matrix_use *use = &c->survey->uses[index];
    TRY(encode_probe(c, use, error));
    return infer_stage_step(s, c->survey->model, use->op, c->stand_ins, false, error);
}

static infer_status bind_coarse_head(output_head **out, void *owner, size_t index, infer_error *error) {
    coarsening *c = owner;
    TRY(encode_probe(c, &c->survey->uses[index], error));
    return infer_head_bind(out, c->survey->model, c->stand_ins, false, error);
}

infer_status infer_survey_divergences(const survey *s, token_set text, infer_error *error) {
    coarsening c = {s, infer_alloc(NULL, s->model->source->n_tensors, sizeof(encoded_tensor))};
    const probing plan = {s->model,         .probes = infer_alloc(NULL, s->n_uses, sizeof(probe)),
                          s->n_uses,        pass_coarsely,
                          bind_coarse_head, &c,
                          s->progress,      s->user};
    for (size_t i = 0; plan.probes && i < s->n_uses; i++)
        plan.probes[i].op = s->uses[i].op;
    const infer_status status =
        c.stand_ins && plan.probes ? infer_probes_run(&plan, text, error) : FAIL_MEMORY(error, "the probes");
    for (size_t i = 0; status == INFER_OK && i < s->n_uses; i++)
        s->uses[i].divergence = plan.probes[i].divergence;
    infer_arena_release(&c.memory);
    infer_release(NULL, c.stand_ins);
    infer_release(NULL, plan.probes);
    return status;
}
