#include "engine/pooling.h"

#include <math.h>

#include "engine/options.h"

struct pooler {
    infer_pooling pooling;
    bool normalizes;
    int32_t relevant_label;
    size_t width, n_added;
    float *rows;   /* [1, or the tokens under INFER_POOLING_NONE][width], after the sums */
    double sums[]; /* [width] */
};

infer_status infer_pooler_read_request(infer_embedding_request *out, const infer_model_info *info,
                                       const infer_embedding_request *given, infer_error *error) {
    static const char name[] = "infer_embedding_request";
    TRY(infer_options_read(out, sizeof *out, given, name, error));
    TRY(infer_options_check_flags(name, out->flags, INFER_EMBEDDING_NO_NORMALIZE, error));
    TRY(infer_options_check_constant("pooling", out->pooling, INFER_POOLING_NONE, error));
    TRY(infer_options_check_reserved(name, out->reserved, error));
    out->pooling = out->pooling == INFER_POOLING_DEFAULT ? info->pooling : out->pooling;
    const bool ranks = out->pooling == INFER_POOLING_RANK;
    TRY(infer_model_require_output(info, ranks ? INFER_OUTPUT_SCORES : INFER_OUTPUT_EMBEDDINGS, error));
    if (ranks && out->n_dimensions != 0)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "only an embedding can be cut to fewer dimensions, not scores");
    TRY(infer_options_check_range("the number of dimensions", out->n_dimensions, 0, info->output_width,
                                  error));
    out->n_dimensions = out->n_dimensions > 0 ? out->n_dimensions : info->output_width;
    return INFER_OK;
}

static int32_t find_second_text(const job *j, const infer_model *model) {
    if (model->info.n_token_types < 2 || !model->tokenizer)
        return 0;
    const vocabulary_info *vocabulary = infer_tokenizer_info(model->tokenizer);
    const infer_token separator = vocabulary->adds_eos ? vocabulary->eos : vocabulary->sep;
    for (int32_t i = 0; i < j->n_tokens; i++)
        if (j->tokens[i] == separator)
            return i + 1;
    return 0;
}

static void choose_rows(job *j, const infer_model *model, infer_pooling pooling) {
    const bool is_mutual = model->info.is_bidirectional;
    if (pooling == INFER_POOLING_RANK) {
        j->second_text = find_second_text(j, model);
        pooling = is_mutual ? INFER_POOLING_FIRST : INFER_POOLING_LAST;
    }
    j->wants_only_first = pooling == INFER_POOLING_FIRST;
    j->next_output = pooling == INFER_POOLING_LAST ? j->n_tokens - 1 : 0;
    j->may_reuse = pooling == INFER_POOLING_LAST && !is_mutual;
    j->n_context = j->n_tokens; /* so no row is sparse */
}

infer_status infer_pooler_create(pooler **out, job *j, const infer_model *model,
                                 const infer_embedding_request *request, infer_error *error) {
    const infer_pooling pooling = request->pooling;
    const size_t width = (size_t)request->n_dimensions;
    const size_t n_rows = pooling == INFER_POOLING_NONE ? request->n_tokens : 1;
    pooler *p = *out =
        infer_alloc(model->allocator, 1, sizeof *p + width * (sizeof *p->sums + n_rows * sizeof *p->rows));
    if (!p)
        return FAIL_MEMORY(error, "the embedding");
    p->pooling = pooling;
    p->normalizes = pooling != INFER_POOLING_RANK && !(request->flags & INFER_EMBEDDING_NO_NORMALIZE);
    p->relevant_label = model->relevant_label;
    p->width = width;
    p->rows = (void *)(p->sums + width);
    choose_rows(j, model, pooling);
    return INFER_OK;
}

void infer_pooler_add(pooler *p, const float *row) {
    if (p->pooling == INFER_POOLING_MEAN)
        for (size_t i = 0; i < p->width; i++)
            p->sums[i] += row[i];
    else
        memcpy(p->rows + p->n_added * p->width, row, p->width * sizeof *row);
    p->n_added++;
}

static double euclidean_length(const float *row, size_t width) {
    double sum = 0;
    for (size_t i = 0; i < width; i++)
        sum += (double)row[i] * row[i];
    return sqrt(sum);
}

static float find_score(const pooler *p) {
    if (p->width == 1)
        return p->rows[0];
    double odds = 0; /* of all the labels against the relevant one */
    for (size_t i = 0; i < p->width; i++)
        odds += exp((double)p->rows[i] - p->rows[p->relevant_label]);
    return (float)(1 / odds);
}

infer_status infer_pooler_finish(infer_event *event, pooler *p, infer_error *error) {
    const bool averages = p->pooling == INFER_POOLING_MEAN;
    const size_t n_rows = averages ? 1 : p->n_added;
    for (size_t i = 0; averages && i < p->width; i++)
        p->rows[i] = (float)(p->sums[i] / (double)p->n_added);
    for (float *row = p->rows; row < p->rows + n_rows * p->width; row += p->width) {
        const double length = euclidean_length(row, p->width);
        if (!isfinite(length))
            return FAIL(error, INFER_ERROR_FORMAT,
                        "the model's output is not finite; its weights may be damaged");
        for (size_t i = 0; p->normalizes && length > 0 && i < p->width; i++)
            row[i] = (float)(row[i] / length);
    }
    event->score = p->pooling == INFER_POOLING_RANK ? find_score(p) : 0;
    event->embedding = p->rows;
    event->n_embedding_rows = (int32_t)n_rows;
    event->embedding_width = (int32_t)p->width;
    return INFER_OK;
}
