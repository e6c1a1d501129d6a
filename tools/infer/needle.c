/* infer needle: whether a model can still find a fact in a long text.
 *
 * Each haystack is a stretch of the text with several needles in it, at even depths, so each has the others
 * as distractors. The haystack is the request's context, so eviction acts before any cue is seen. A cue is a
 * needle's own sentence, and it counts if greedy decoding would complete all of the number. */
#include <math.h>
#include <stdio.h>

#include "base/memory.h"
#include "command.h"
#include "common/progress.h"
#include "common/series.h"
#include "input.h"
#include "output.h"
#include "random.h"

enum {
    N_NEEDLES = 5, /* in a haystack */
    DEFAULT_CONTEXT = 1024,
    DEFAULT_HAYSTACKS = 20,
    MAX_SENTENCE_SEARCH = 40 /* tokens */
};

static const char *const names[] = {"falcon",  "garden", "harbor", "island", "lantern", "mountain",
                                    "orchard", "piano",  "river",  "tiger",  "village", "window"};

typedef struct needle {
    infer_prompt *cue, *sentence;
    int32_t n_cue, n_sentence;
} needle;

typedef struct search {
    const char *text_path;
    int32_t max_haystacks;
    bool json;

    str_buffer text;
    infer_prompt *prompt;
    infer_model *model;
    infer_engine *engine;
    const adapter_flags *adapters;
    int32_t context_length;
    needle needles[N_NEEDLES];
    infer_token *tokens; /* [context_length] */
    int32_t n_haystack;
    uint64_t random_state;

    series recall, recall_by_depth[N_NEEDLES], logprob;
    uint64_t kv_bytes;
} search;

#define FIELD(name) offsetof(search, name)

static const flag needle_flags[] = {
    {"-f --file", "FILE", "the text to hide the needles in (default: stdin)", FLAG_TEXT, FIELD(text_path)},
    {"--chunks", "N", "most haystacks, each with 5 needles (default: 20)", FLAG_INT, FIELD(max_haystacks), 1,
     INT32_MAX},
    {"--json", NULL, "print one JSON object", FLAG_SWITCH, FIELD(json)},
    {NULL},
};

/* ---- A haystack ---- */

static void release_needles(search *s) {
    for (needle *n = s->needles; n < s->needles + N_NEEDLES; n++) {
        infer_prompt_free(n->cue);
        infer_prompt_free(n->sentence);
        *n = (needle){0};
    }
}

static infer_status tokenize(infer_prompt **out, int32_t *n_tokens, const search *s, const char *text,
                             infer_error *error) {
    TRY(infer_prompt_from_text(out, s->model, text, strlen(text), INFER_TEXT_NO_BOS, error));
    size_t n;
    infer_prompt_tokens(&n, *out);
    *n_tokens = (int32_t)n;
    return INFER_OK;
}

static infer_status make_needles(search *s, infer_error *error) {
    release_needles(s);
    const size_t first_name = random_below(&s->random_state, COUNT(names));
    for (size_t i = 0; i < N_NEEDLES; i++) {
        needle *n = &s->needles[i];
        char text[96];
        const int length = snprintf(text, sizeof text, " The secret number of the %s is",
                                    names[(first_name + i) % COUNT(names)]);
        TRY(tokenize(&n->cue, &n->n_cue, s, text, error));
        snprintf(text + length, sizeof text - (size_t)length, " %u",
                 10000 + random_below(&s->random_state, 90000));
        TRY(tokenize(&n->sentence, &n->n_sentence, s, text, error));
    }
    return INFER_OK;
}

static void append(search *s, const infer_token *tokens, int32_t n_tokens) {
    memcpy(s->tokens + s->n_haystack, tokens, (size_t)n_tokens * sizeof *tokens);
    s->n_haystack += n_tokens;
}

static bool ends_sentence(const search *s, infer_token token) {
    size_t length;
    const char *text = infer_token_text(&length, s->model, token);
    return length > 0 && (text[length - 1] == '.' || text[length - 1] == '\n');
}

/* The end of a sentence shortly before `wanted`, or else that. */
static int32_t find_gap(const search *s, const infer_token *hay, int32_t earliest, int32_t wanted) {
    for (int32_t end = wanted; end > earliest && end > wanted - MAX_SENTENCE_SEARCH; end--)
        if (ends_sentence(s, hay[end - 1]))
            return end;
    return wanted;
}

/* Leaves room for the longest needle after it. */
static infer_status build_haystack(search *s, const infer_token *hay, infer_error *error) {
    const infer_model_info *info = infer_model_get_info(s->model);
    int32_t n_taken = info->adds_bos != 0, n_longest = 0;
    for (const needle *n = s->needles; n < s->needles + N_NEEDLES; n++) {
        n_taken += n->n_sentence;
        n_longest = n->n_sentence > n_longest ? n->n_sentence : n_longest;
    }
    const int32_t n_hay = s->context_length - n_taken - n_longest;
    if (n_hay < n_taken)
        return FAIL(error, INFER_ERROR_ARGUMENT, "-c %d leaves too little room beside the needles",
                    s->context_length);
    s->n_haystack = 0;
    append(s, &info->bos_token, info->adds_bos != 0);
    int32_t n_used = 0;
    for (int32_t i = 0; i < N_NEEDLES; i++) {
        const int32_t gap =
            find_gap(s, hay, n_used, (int32_t)((int64_t)n_hay * (2 * i + 1) / (2 * N_NEEDLES)));
        append(s, hay + n_used, gap - n_used);
        append(s, infer_prompt_tokens(&(size_t){0}, s->needles[i].sentence), s->needles[i].n_sentence);
        n_used = gap;
    }
    append(s, hay + n_used, n_hay - n_used);
    return INFER_OK;
}

/* ---- Asking ---- */

static infer_status ask(search *s, int32_t depth, infer_error *error) {
    const needle *n = &s->needles[depth];
    memcpy(s->tokens + s->n_haystack, infer_prompt_tokens(&(size_t){0}, n->sentence),
           (size_t)n->n_sentence * sizeof *s->tokens);
    const infer_request request = {.size = sizeof request,
                                   .tokens = s->tokens,
                                   .n_tokens = (size_t)(s->n_haystack + n->n_sentence),
                                   .flags = INFER_REQUEST_PROMPT_ONLY | INFER_REQUEST_PROMPT_LOGITS,
                                   .n_top_logprobs = 1,
                                   .first_prompt_event = s->n_haystack + n->n_cue - 1,
                                   .n_context_tokens = s->n_haystack};
    TRY(command_submit(s->engine, s->adapters, request, error));
    bool is_found = true;
    double logprob = 0;
    const infer_event *event;
    do {
        TRY(command_next_event(&event, s->engine, error));
        if (event->kind == INFER_EVENT_PROMPT && event->token >= 0) {
            is_found &= event->top[0].token == event->token;
            logprob += event->logprob;
        }
    } while (event->kind != INFER_EVENT_FINISHED);
    series_add(&s->recall, is_found);
    series_add(&s->recall_by_depth[depth], is_found);
    series_add(&s->logprob, logprob);
    return INFER_OK;
}

static infer_status search_haystack(search *s, const infer_token *hay, infer_error *error) {
    TRY(make_needles(s, error));
    TRY(build_haystack(s, hay, error));
    TRY(command_read_context(&s->kv_bytes, s->engine, s->adapters, s->tokens, s->n_haystack, error));
    for (int32_t depth = 0; depth < N_NEEDLES; depth++)
        TRY(ask(s, depth, error));
    return INFER_OK;
}

static infer_status report(const search *s, infer_error *error) {
    if (!s->json) {
        printf("recall        %.6g\nrecall_stderr %.6g\nby_depth     ", s->recall.mean,
               series_stderr(&s->recall));
        for (int32_t depth = 0; depth < N_NEEDLES; depth++)
            printf(" %.3g", s->recall_by_depth[depth].mean);
        printf("\nlogprob       %.6g\ntrials        %lld\nkv_bytes      %llu\n", s->logprob.mean,
               (long long)s->recall.count, (unsigned long long)s->kv_bytes);
        return INFER_OK;
    }
    json_t *object = json_object(), *by_depth = json_array();
    for (int32_t depth = 0; depth < N_NEEDLES; depth++)
        output_json_append(&by_depth, output_json_number(s->recall_by_depth[depth].mean));
    output_json_set(&object, "recall", output_json_number(s->recall.mean));
    output_json_set(&object, "recall_stderr", output_json_number(series_stderr(&s->recall)));
    output_json_set(&object, "by_depth", by_depth);
    output_json_set(&object, "logprob", output_json_number(s->logprob.mean));
    output_json_set(&object, "trials", json_integer((json_int_t)s->recall.count));
    output_json_set(&object, "kv_bytes", json_integer((json_int_t)s->kv_bytes));
    return output_json(object, error);
}

static infer_status search_text(void *state, model_flags *model, infer_error *error) {
    search *s = state;
    s->context_length = model->context_length =
        model->context_length > 0 ? model->context_length : DEFAULT_CONTEXT;
    TRY(input_default_to_stdin(&s->text_path, "no text: give -f FILE", error));
    TRY(infer_input_read_prompt(&s->text, s->text_path, error));
    TRY(command_load_model(&s->model, model, 0, error));
    s->adapters = &model->adapters;
    TRY(command_create_engine(&s->engine, s->model, model, error));
    TRY(infer_prompt_from_text(&s->prompt, s->model, s->text.data, s->text.length, INFER_TEXT_NO_BOS, error));
    size_t n_tokens;
    const infer_token *tokens = infer_prompt_tokens(&n_tokens, s->prompt);
    const size_t stride = (size_t)s->context_length, n_possible = n_tokens / stride;
    const size_t n_haystacks = n_possible < (size_t)s->max_haystacks ? n_possible : (size_t)s->max_haystacks;
    if (n_haystacks == 0)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "%s has %zu tokens, and a haystack takes %zu; give a longer text or a lower -c",
                    infer_input_name(s->text_path), n_tokens, stride);
    if (!(s->tokens = infer_alloc(NULL, stride, sizeof *s->tokens)))
        return FAIL_MEMORY(error, "a haystack");

    progress_bar bar = {.label = "searching"};
    infer_status status = INFER_OK;
    for (size_t i = 0; i < n_haystacks && status == INFER_OK; i++) {
        infer_progress_update(&bar, i, n_haystacks);
        status = search_haystack(s, tokens + i * stride, error);
    }
    infer_progress_end(&bar);
    TRY(status);
    return report(s, error);
}

int needle_main(int argc, char **argv) {
    search s = {.max_haystacks = DEFAULT_HAYSTACKS};
    const command needle_command = {
        .name = "infer needle",
        .synopsis = "-m FILE -f TEXT [flags]",
        .about =
            "Hides numbers in stretches of -c tokens (default: 1024) of a text, and asks for each again.",
        .groups = {{"Searching", needle_flags, &s}},
        .run = search_text,
    };
    int exit_status = command_main(&needle_command, argc, argv);
    release_needles(&s);
    infer_release(NULL, s.tokens);
    infer_prompt_free(s.prompt);
    infer_engine_free(s.engine);
    infer_model_free(s.model);
    infer_str_release(&s.text);
    return exit_status;
}
