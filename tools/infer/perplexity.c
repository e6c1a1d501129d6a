/* infer perplexity: how well a model predicts a text, and how far its predictions are from a base model's.
 *
 * The text is cut into whole chunks of one context, as llama-perplexity cuts it. Each starts from an empty
 * cache, with BOS in place of its first token if the vocabulary adds one. The predictions made at positions
 * n/2 to n - 2 are scored. With --context-shift the chunks are one stream, scored from n/2 to its end. */
#include <stdio.h>

#include "base/memory.h"
#include "command.h"
#include "common/clock.h"
#include "common/progress.h"
#include "common/scores.h"
#include "input.h"
#include "output.h"

enum {
    N_STRETCHES = 10
};

/* Of a stream, to show whether anything changes as it goes on. */
typedef struct stretch {
    double ppl, tokens_per_second;
    uint64_t kv_bytes; /* the most */
} stretch;

typedef struct predictor {
    infer_model *model;
    infer_engine *engine;
    adapter_flags adapters; /* borrowed */
} predictor;

typedef struct scoring {
    const char *text_path, *base_path;
    int32_t max_chunks;
    bool json;

    str_buffer text;
    infer_prompt *prompt;
    predictor subject, base; /* the base is all NULL without --base */
    infer_token *chunk;      /* [chunk_tokens] */
    int32_t chunk_tokens;

    scores scores;
    uint64_t kv_bytes;
    stretch stretches[N_STRETCHES];
    int32_t n_stretches;
} scoring;

#define FIELD(name) offsetof(scoring, name)

static const flag perplexity_flags[] = {
    {"-f --file", "FILE", "the text (default: stdin)", FLAG_TEXT, FIELD(text_path)},
    {"--chunks", "N", "most chunks to score (default: all)", FLAG_INT, FIELD(max_chunks), -1, INT32_MAX},
    {"--base", "FILE", "a model to compare with; it runs with 16-bit activations", FLAG_TEXT,
     FIELD(base_path)},
    {"--json", NULL, "print one JSON object", FLAG_SWITCH, FIELD(json)},
    {NULL},
};

/* ---- One chunk ---- */

/* An engine steps only when its rows have run out, so no more than one step's logits are ever held. */
static infer_status score_position(scoring *s, infer_token next_token, infer_error *error) {
    const infer_event *subject, *base = NULL;
    TRY(command_next_event(&subject, s->subject.engine, error));
    if (s->base.engine)
        TRY(command_next_event(&base, s->base.engine, error));
    int32_t n_vocab = infer_model_get_info(s->subject.model)->n_vocab;
    return infer_scores_add(
        &s->scores, infer_score_token(subject->logits, base ? base->logits : NULL, n_vocab, next_token),
        error);
}

/* The first half is a request of its own, whose cache the second then extends. Between the two, the engine
 * holds exactly the pages that the scored predictions start from. */
static infer_status begin_chunk(uint64_t *kv_bytes, const scoring *s, const predictor *p,
                                infer_error *error) {
    const int32_t n_context = first_scored_position(s->chunk_tokens);
    TRY(command_read_context(kv_bytes, p->engine, &p->adapters, s->chunk, n_context, error));
    const infer_request request = {.size = sizeof request,
                                   .tokens = s->chunk,
                                   .n_tokens = (size_t)s->chunk_tokens - 1,
                                   .flags = INFER_REQUEST_PROMPT_ONLY | INFER_REQUEST_PROMPT_LOGITS,
                                   .first_prompt_event = n_context,
                                   .n_context_tokens = n_context};
    return command_submit(p->engine, &p->adapters, request, error);
}

static infer_status score_chunk(scoring *s, const infer_token *tokens, infer_error *error) {
    const infer_model_info *info = infer_model_get_info(s->subject.model);
    memcpy(s->chunk, tokens, (size_t)s->chunk_tokens * sizeof *tokens);
    if (info->adds_bos)
        s->chunk[0] = info->bos_token;

    TRY(begin_chunk(&s->kv_bytes, s, &s->subject, error));
    if (s->base.engine)
        TRY(begin_chunk(&(uint64_t){0}, s, &s->base, error));
    for (int32_t position = first_scored_position(s->chunk_tokens); position < s->chunk_tokens - 1;
         position++)
        TRY(score_position(s, s->chunk[position + 1], error));

    const infer_event *finished;
    if (s->base.engine)
        TRY(command_next_event(&finished, s->base.engine, error));
    return command_next_event(&finished, s->subject.engine, error);
}

/* ---- The whole text ---- */

static infer_status score_chunks(scoring *s, const infer_token *tokens, size_t n_chunks, infer_error *error) {
    char label[48] = "scoring";
    progress_bar bar = {.label = label};
    infer_status status = INFER_OK;
    for (size_t i = 0; i < n_chunks && status == INFER_OK; i++) {
        infer_progress_update(&bar, i, n_chunks);
        status = score_chunk(s, tokens + i * (size_t)s->chunk_tokens, error);
        snprintf(label, sizeof label, "ppl %.6g", exp(s->scores.loss.mean));
    }
    infer_progress_end(&bar);
    return status;
}

static infer_status score_stretch(scoring *s, const infer_token *tokens, int64_t first, int64_t end,
                                  infer_error *error) {
    stretch *part = &s->stretches[s->n_stretches++];
    const double start = seconds_now(), earlier_loss = s->scores.loss.mean * (double)s->scores.loss.count;
    for (int64_t position = first; position < end; position++) {
        TRY(score_position(s, tokens[position + 1], error));
        const uint64_t held = infer_engine_get_stats(s->subject.engine)->cache_bytes;
        part->kv_bytes = held > part->kv_bytes ? held : part->kv_bytes;
    }
    part->ppl =
        exp((s->scores.loss.mean * (double)s->scores.loss.count - earlier_loss) / (double)(end - first));
    part->tokens_per_second = (double)(end - first) / (seconds_now() - start);
    s->kv_bytes = part->kv_bytes > s->kv_bytes ? part->kv_bytes : s->kv_bytes;
    return INFER_OK;
}

static infer_status score_stream(scoring *s, const infer_token *tokens, size_t n_tokens, infer_error *error) {
    const int32_t first = first_scored_position(s->chunk_tokens);
    const infer_request request = {.size = sizeof request,
                                   .tokens = tokens,
                                   .n_tokens = n_tokens - 1,
                                   .flags = INFER_REQUEST_PROMPT_ONLY | INFER_REQUEST_PROMPT_LOGITS,
                                   .first_prompt_event = first,
                                   .n_context_tokens = first};
    TRY(command_submit(s->subject.engine, &s->subject.adapters, request, error));
    const int64_t n_scored = (int64_t)n_tokens - 1 - first, n = n_scored < N_STRETCHES ? 1 : N_STRETCHES;
    progress_bar bar = {.label = "scoring"};
    infer_status status = INFER_OK;
    for (int64_t i = 0; i < n && status == INFER_OK; i++) {
        infer_progress_update(&bar, (uint64_t)i, (uint64_t)n);
        status = score_stretch(s, tokens, first + n_scored * i / n, first + n_scored * (i + 1) / n, error);
    }
    infer_progress_end(&bar);
    return status;
}

static infer_status load_predictor(predictor *p, model_flags *flags, infer_error *error) {
    TRY(command_load_model(&p->model, flags, 0, error));
    p->adapters = flags->adapters;
    return command_create_engine(&p->engine, p->model, flags, error);
}

/* Only the tokens in use are compared, because converters name the padding of a vocabulary differently. */
static infer_status check_vocabularies(const scoring *s, const infer_token *tokens, size_t n_tokens,
                                       infer_error *error) {
    int32_t n_vocab = infer_model_get_info(s->subject.model)->n_vocab;
    int32_t n_base_vocab = infer_model_get_info(s->base.model)->n_vocab;
    if (n_vocab != n_base_vocab)
        return FAIL(error, INFER_ERROR_FORMAT, "%s has another vocabulary: %d tokens, and the model %d",
                    s->base_path, n_base_vocab, n_vocab);
    for (size_t i = 0; i < n_tokens; i++) {
        str text, base_text;
        text.data = infer_token_text(&text.length, s->subject.model, tokens[i]);
        base_text.data = infer_token_text(&base_text.length, s->base.model, tokens[i]);
        if (!str_equal(text, base_text))
            return FAIL(error, INFER_ERROR_FORMAT,
                        "%s has another vocabulary: token %d is '%.*s', not '%.*s'", s->base_path, tokens[i],
                        STR_ARGS(base_text), STR_ARGS(text));
    }
    return INFER_OK;
}

static void report_stretches(json_t **object, const scoring *s) {
    json_t *all = s->json ? json_array() : NULL;
    if (!s->json)
        printf("\n%7s %10s %10s %12s\n", "stretch", "ppl", "tokens/s", "kv_bytes");
    for (int32_t i = 0; i < s->n_stretches; i++) {
        const stretch *part = &s->stretches[i];
        if (s->json)
            output_json_append(&all,
                               json_pack("{so so sI}", "ppl", output_json_number(part->ppl),
                                         "tokens_per_second", output_json_number(part->tokens_per_second),
                                         "kv_bytes", (json_int_t)part->kv_bytes));
        else
            printf("%7d %10.6g %10.1f %12llu\n", i + 1, part->ppl, part->tokens_per_second,
                   (unsigned long long)part->kv_bytes);
    }
    if (s->json)
        output_json_set(object, "stretches", all);
}

static infer_status report(const scoring *s, size_t n_chunks, infer_error *error) {
    double ppl = exp(s->scores.loss.mean);
    const struct {
        const char *name;
        double value;
        bool is_count, needs_base;
    } figures[] = {
        {"ppl", ppl},
        {"ppl_stderr", ppl * series_stderr(&s->scores.loss)},
        {"tokens", (double)s->scores.loss.count, .is_count = true},
        {"chunks", (double)n_chunks, .is_count = true},
        {"kv_bytes", (double)s->kv_bytes, .is_count = true},
        {"kld", s->scores.divergence.mean, .needs_base = true},
        {"kld_stderr", series_stderr(&s->scores.divergence), .needs_base = true},
        {"top1", s->scores.agreement.mean, .needs_base = true},
    };
    json_t *object = s->json ? json_object() : NULL;
    for (size_t i = 0; i < COUNT(figures); i++) {
        double value = figures[i].value;
        if (figures[i].needs_base && !s->base.model)
            continue;
        if (s->json)
            output_json_set(&object, figures[i].name,
                            figures[i].is_count ? json_integer((json_int_t)value)
                                                : output_json_number(value));
        else
            printf("%-11s %.*g\n", figures[i].name, figures[i].is_count ? 17 : 6, value);
    }
    if (s->n_stretches > 0)
        report_stretches(&object, s);
    return s->json ? output_json(object, error) : INFER_OK;
}

static infer_status score_text(void *state, model_flags *model, infer_error *error) {
    scoring *s = state;
    if (model->context_length == 0)
        model->context_length = DEFAULT_CHUNK_TOKENS;
    s->chunk_tokens = model->context_length;
    if (s->chunk_tokens < MIN_CHUNK_TOKENS)
        return FAIL(error, INFER_ERROR_ARGUMENT, "-c must be at least %d", MIN_CHUNK_TOKENS);
    if (s->max_chunks == 0)
        return FAIL(error, INFER_ERROR_ARGUMENT, "--chunks must be at least 1, or -1 for all");
    if (s->base_path && model->cache.is_endless)
        return FAIL(error, INFER_ERROR_ARGUMENT, "--base cannot follow --context-shift past the context");
    TRY(input_default_to_stdin(&s->text_path, "no text: give -f FILE", error));
    TRY(infer_input_read_prompt(&s->text, s->text_path, error));
    TRY(load_predictor(&s->subject, model, error));
    TRY(infer_prompt_from_text(&s->prompt, s->subject.model, s->text.data, s->text.length, 0, error));

    size_t n_tokens;
    const infer_token *tokens = infer_prompt_tokens(&n_tokens, s->prompt);
    size_t n_chunks = n_tokens / (size_t)s->chunk_tokens;
    if (n_chunks == 0)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "%s has %zu tokens, and a chunk takes %d; give a longer text or a lower -c",
                    infer_input_name(s->text_path), n_tokens, s->chunk_tokens);
    if (s->max_chunks > 0 && n_chunks > (size_t)s->max_chunks)
        n_chunks = (size_t)s->max_chunks;

    if (s->base_path) {
        /* Listed one by one, so that no lossy option or override reaches the base. */
        model_flags base = {.path = s->base_path,
                            .output = INFER_OUTPUT_LOGITS,
                            .activation_bits = "16",
                            .isa = model->isa,
                            .devices = model->devices,
                            .cpu_experts = model->cpu_experts,
                            .n_cpu_expert_layers = model->n_cpu_expert_layers,
                            .context_length = model->context_length,
                            .n_threads = model->n_threads,
                            .max_step_tokens = model->max_step_tokens,
                            .no_repack = model->no_repack,
                            .no_mmap = model->no_mmap,
                            .verbose = model->verbose};
        TRY(load_predictor(&s->base, &base, error));
        TRY(check_vocabularies(s, tokens, n_chunks * (size_t)s->chunk_tokens, error));
    }
    if (!(s->chunk = infer_alloc(NULL, (size_t)s->chunk_tokens, sizeof *s->chunk)))
        return FAIL_MEMORY(error, "a chunk");
    TRY(model->cache.is_endless ? score_stream(s, tokens, n_chunks * (size_t)s->chunk_tokens, error)
                                : score_chunks(s, tokens, n_chunks, error));
    return report(s, n_chunks, error);
}

int perplexity_main(int argc, char **argv) {
    scoring s = {.max_chunks = -1};
    const command perplexity = {
        .name = "infer perplexity",
        .synopsis = "-m FILE -f TEXT [--base FILE] [flags]",
        .about = "Cuts a text into chunks of -c tokens (default: 512) and scores the second half of each.",
        .groups = {{"Scoring", perplexity_flags, &s}},
        .run = score_text,
    };
    int exit_status = command_main(&perplexity, argc, argv);
    infer_release(NULL, s.chunk);
    infer_engine_free(s.base.engine);
    infer_model_free(s.base.model);
    infer_prompt_free(s.prompt);
    infer_engine_free(s.subject.engine);
    infer_model_free(s.subject.model);
    infer_str_release(&s.text);
    return exit_status;
}
