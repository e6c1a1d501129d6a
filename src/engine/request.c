#include "engine/request.h"

#include "engine/options.h"

static infer_status check_prompt(const infer_token *tokens, size_t n_tokens, const infer_model *model,
                                 int32_t max_length, infer_error *error) {
    const infer_model_info *info = &model->info;
    if (n_tokens == 0 || !tokens)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the prompt is empty");
    if (n_tokens > (size_t)max_length)
        return FAIL(error, INFER_ERROR_CONTEXT, "the prompt has %zu tokens, but the context holds %d%s",
                    n_tokens, max_length,
                    model->placement.has_lowered_context ? " to fit in GPU memory" : "");
    for (size_t i = 0; i < n_tokens; i++)
        if (tokens[i] < 0 || tokens[i] >= info->n_vocab)
            return FAIL(error, INFER_ERROR_ARGUMENT,
                        "token %d at position %zu is outside the vocabulary of %d", tokens[i], i,
                        info->n_vocab);
    return INFER_OK;
}

static int32_t longest_request(const infer_model *model, bool is_endless) {
    return is_endless ? MAX_CONTEXT : model->info.context_length;
}

/* With a copy of the prompt. NULL if memory ran out. */
static request *allocate_request(const infer_model *model, const infer_token *tokens, size_t n_tokens,
                                 void *user) {
    request *r = infer_alloc(model->allocator, 1, sizeof *r);
    if (!r || !infer_reserve(model->allocator, &r->job.tokens, &r->job.tokens_capacity, n_tokens + 1,
                             sizeof *tokens)) {
        infer_release(model->allocator, r);
        return NULL;
    }
    r->model = model;
    r->user = user;
    r->job.n_tokens = r->job.n_prompt = (int32_t)n_tokens;
    memcpy(r->job.tokens, tokens, n_tokens * sizeof *tokens);
    return r;
}

static infer_status hand_over(request **out, request *r, infer_status status) {
    if (status == INFER_OK)
        *out = r;
    else
        infer_request_free(r);
    return status;
}

static infer_status check_request(const infer_request *given, const infer_model *model, int32_t max_length,
                                  infer_error *error) {
    TRY(infer_model_require_output(&model->info, INFER_OUTPUT_LOGITS, error));
    TRY(check_prompt(given->tokens, given->n_tokens, model, max_length, error));
    TRY(infer_options_check_flags("infer_request", given->flags, INFER_REQUEST_LOGITS, error));
    TRY(infer_options_check_range("max_tokens", given->max_tokens, 0, INT32_MAX, error));
    TRY(infer_options_check_range("n_top_logprobs", given->n_top_logprobs, 0, INFER_MAX_TOP_LOGPROBS, error));
    TRY(infer_options_check_range("first_prompt_event", given->first_prompt_event, 0,
                                  (int64_t)given->n_tokens, error));
    TRY(infer_options_check_range("n_context_tokens", given->n_context_tokens, 0, (int64_t)given->n_tokens,
                                  error));
    TRY(infer_options_check_reserved("infer_request", given->reserved, error));
    if (given->grammar && given->grammar->tokens != model->grammar_tokens)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the grammar was made for another model");
    for (size_t i = 0; i < given->n_stops; i++)
        if (!given->stops || !given->stops[i])
            return FAIL(error, INFER_ERROR_ARGUMENT, "infer_request.stops[%zu] is NULL", i);
    return INFER_OK;
}

static infer_status copy_sampling(request *r, const infer_sampling *given, infer_error *error) {
    infer_sampling full;
    TRY(infer_options_read(&full, sizeof full, given, "infer_sampling", error));
    TRY(infer_sampling_check(&full, error));
    TRY(infer_sampling_check_biases(&full, r->model->info.n_vocab, error));
    const size_t n_given = full.n_logit_biases, n_biases = n_given + r->model->n_bans;
    infer_logit_bias *biases = NULL;
    if (n_biases > 0 && !(biases = infer_alloc(r->model->allocator, n_biases, sizeof *biases)))
        return FAIL_MEMORY(error, "the logit biases");
    for (size_t i = 0; i < n_biases; i++)
        biases[i] = i < n_given ? full.logit_biases[i] : r->model->bans[i - n_given];
    r->sampling = full;
    r->sampling.n_logit_biases = n_biases;
    r->sampling.logit_biases = biases;
    return INFER_OK;
}

static infer_status fill_request(request *r, const infer_request *given, int32_t max_length,
                                 int32_t max_drafted, infer_error *error) {
    const infer_model *model = r->model;
    const int32_t n_prompt = (int32_t)given->n_tokens, room = max_length - n_prompt;
    r->flags = given->flags | (given->n_top_logprobs > 0 ? INFER_REQUEST_LOGPROBS : 0) |
               (given->flags & INFER_REQUEST_PROMPT_LOGITS ? INFER_REQUEST_LOGITS : 0);
    r->n_top = given->n_top_logprobs < model->info.n_vocab ? given->n_top_logprobs : model->info.n_vocab;
    if (!(r->flags & INFER_REQUEST_PROMPT_ONLY))
        r->max_tokens = given->max_tokens > 0 && given->max_tokens < room ? given->max_tokens : room;

    job *j = &r->job;
    j->n_context = given->n_context_tokens > 0 ? given->n_context_tokens : n_prompt - 1;
    j->may_reuse = !(r->flags & INFER_REQUEST_NO_REUSE);
    j->next_output = r->max_tokens > 0 ? n_prompt - 1 : n_prompt;
    if (r->flags & INFER_REQUEST_PROMPT_LOGITS && given->first_prompt_event < j->next_output)
        j->next_output = given->first_prompt_event;

    TRY(infer_adapters_hold(&r->adapters, j, model, given->adapters, given->n_adapters, error));
    TRY(copy_sampling(r, given->sampling ? given->sampling : &model->sampling, error));
    if (given->grammar)
        TRY(infer_matcher_create(&r->matcher, given->grammar, error));
    return infer_reply_create(&r->reply, given->stops, given->n_stops,
                              model->max_token_bytes * (size_t)(1 + max_drafted), model->allocator, error);
}

infer_status infer_request_create(request **out, const infer_model *model, const infer_request *given,
                                  bool is_endless, int32_t max_drafted, infer_error *error) {
    const int32_t max_length = longest_request(model, is_endless);
    infer_request full;
    TRY(infer_options_read(&full, sizeof full, given, "infer_request", error));
    TRY(check_request(&full, model, max_length, error));
    request *r = allocate_request(model, full.tokens, full.n_tokens, full.user);
    return r ? hand_over(out, r, fill_request(r, &full, max_length, max_drafted, error))
             : FAIL_MEMORY(error, "the request");
}

static infer_status fill_embedding_request(request *r, const infer_embedding_request *given,
                                           infer_error *error) {
    TRY(infer_adapters_hold(&r->adapters, &r->job, r->model, given->adapters, given->n_adapters, error));
    return infer_pooler_create(&r->pooler, &r->job, r->model, given, error);
}

infer_status infer_request_create_embedding(request **out, const infer_model *model,
                                            const infer_embedding_request *given, bool is_endless,
                                            infer_error *error) {
    infer_embedding_request full;
    TRY(infer_pooler_read_request(&full, &model->info, given, error));
    TRY(check_prompt(full.tokens, full.n_tokens, model, longest_request(model, is_endless), error));
    request *r = allocate_request(model, full.tokens, full.n_tokens, full.user);
    return r ? hand_over(out, r, fill_embedding_request(r, &full, error)) : FAIL_MEMORY(error, "the request");
}

void infer_request_free(request *r) {
    infer_adapters_let_go(&r->adapters);
    infer_reply_free(r->reply);
    infer_matcher_free(r->matcher);
    infer_release(r->model->allocator, (void *)r->sampling.logit_biases);
    infer_release(r->model->allocator, r->pooler);
    infer_release(r->model->allocator, r->job.tokens);
    infer_release(r->model->allocator, r);
}

static int32_t count_generated(const request *r) {
    return r->job.n_tokens - r->job.n_prompt;
}

static infer_event make_event(const request *r, infer_event_kind kind, str text) {
    return (infer_event){.size = sizeof(infer_event),
                         .request = r->id,
                         .user = r->user,
                         .kind = kind,
                         .text = text.data ? text.data : "",
                         .text_length = text.length,
                         .token = -1,
                         .n_prompt_tokens = r->job.n_prompt,
                         .n_cached_tokens = r->job.n_reused,
                         .n_generated_tokens = count_generated(r),
                         .n_drafted_tokens = r->n_drafted,
                         .n_accepted_tokens = r->n_accepted};
}

/* Appends a token to the reply, and returns the text that this settles. */
static str accept_token(request *r, infer_token token) {
    const tokenizer *t = r->model->tokenizer;
    r->job.tokens[r->job.n_tokens++] = token;
    if (r->matcher)
        infer_matcher_accept(r->matcher, token);
    str text = {0};
    if (model_has_text_for(r->model, token)) {
        bool ends = infer_tokenizer_ends_generation(t, token) && !(r->flags & INFER_REQUEST_IGNORE_EOS);
        if (r->flags & INFER_REQUEST_SHOW_CONTROL || !(ends || infer_tokenizer_is_silent(t, token)))
            text = infer_reply_push(r->reply, infer_tokenizer_text(t, token));
        if (ends || infer_reply_stopped(r->reply))
            r->finish_reason = INFER_FINISH_STOP;
    }
    if (!r->finish_reason && count_generated(r) == r->max_tokens)
        r->finish_reason = INFER_FINISH_LENGTH;
    return text;
}

int32_t infer_request_top_needed(const request *r, const sampler *s) {
    if (r->pooler || r->matcher || r->flags & (INFER_REQUEST_LOGITS | INFER_REQUEST_LOGPROBS))
        return INT32_MAX;
    return infer_sampler_top_needed(s, &r->sampling, (size_t)r->job.n_tokens + (size_t)r->job.n_drafted);
}

static infer_token choose_token(const request *r, sampler *s, prediction p) {
    const job *j = &r->job;
    return p.logits ? infer_sampler_choose_matching(s, &r->sampling, r->matcher, p.logits, j->tokens,
                                                    (size_t)j->n_tokens)
                    : infer_sampler_choose_from_top(s, &r->sampling, p.top, p.n_top, j->tokens,
                                                    (size_t)j->n_tokens);
}

static infer_finish_reason explain_no_token(request *r, infer_token outcome, int32_t position) {
    if (outcome == NO_FINITE_LOGITS)
        infer_error_set(&r->error, INFER_ERROR_FORMAT,
                        "the logits at position %d are not finite; the model's weights may be damaged",
                        position);
    else if (!r->matcher)
        infer_error_set(&r->error, INFER_ERROR_ARGUMENT, "the logit biases ban every token");
    else if (infer_matcher_is_complete(
                 r->matcher)) /* but the tokens that would say so are banned or absent */
        return INFER_FINISH_STOP;
    else if (infer_matcher_status(r->matcher, &r->error) == INFER_OK)
        infer_error_set(&r->error, INFER_ERROR_ARGUMENT,
                        "after %d tokens, the grammar allows none that the vocabulary has%s",
                        count_generated(r),
                        r->sampling.n_logit_biases > 0 ? " and the logit biases do not ban" : "");
    return INFER_FINISH_ERROR;
}

bool infer_request_advance(infer_event *event, infer_logprob *top, request *r, sampler *s,
                           prediction predicted, int32_t position) {
    job *j = &r->job;
    const float *logits = predicted.logits;
    if (r->pooler) {
        infer_pooler_add(r->pooler, logits);
        return false;
    }
    if (position == j->n_tokens - 1 && r->max_tokens > 0) {
        const infer_token token = choose_token(r, s, predicted);
        const bool was_drafted = position + 1 < j->next_output && j->tokens[position + 1] == token;
        r->n_accepted += was_drafted;
        if (token < 0) {
            r->finish_reason = explain_no_token(r, token, position);
            j->next_output = position + 1;
            return false;
        }
        str text = accept_token(r, token);
        if (!was_drafted || r->finish_reason)
            j->next_output = position + 1;
        *event = make_event(r, INFER_EVENT_TOKEN, text);
        event->n_held_bytes = infer_reply_count_held(r->reply);
    } else {
        *event = make_event(r, INFER_EVENT_PROMPT, (str){0});
    }
    event->logits = r->flags & INFER_REQUEST_LOGITS ? logits : NULL;
    event->position = position;
    event->token = position + 1 < j->n_tokens ? j->tokens[position + 1] : -1;
    if (r->flags & INFER_REQUEST_LOGPROBS) {
        double log_sum = infer_log_sum_exp(logits, r->model->info.n_vocab);
        event->logprob = event->token < 0 ? 0 : (float)(logits[event->token] - log_sum);
        infer_top_logprobs(top, r->n_top, logits, r->model->info.n_vocab, log_sum);
        event->top = top;
        event->n_top = r->n_top;
    }
    return true;
}

bool infer_request_finish(infer_event *event, request *r, const compute_device *full_device) {
    const job *j = &r->job;
    if (j->is_too_large) {
        if (full_device)
            infer_error_set(&r->error, INFER_ERROR_MEMORY,
                            "%s has no room for the cache of more than %d tokens; %s", full_device->name,
                            infer_kv_length(j->cache),
                            full_device->is_remote ? "use more ranks" : "put fewer layers there (-ngl)");
        else
            infer_error_set(&r->error, INFER_ERROR_MEMORY,
                            "max_cache_bytes is too small for more than %d tokens",
                            infer_kv_length(j->cache));
        r->finish_reason = INFER_FINISH_ERROR;
    }
    if (!r->finish_reason && r->max_tokens == 0 && infer_kv_length(j->cache) == j->n_prompt &&
        !j->needs_tending)
        r->finish_reason = INFER_FINISH_LENGTH;
    if (!r->finish_reason)
        return false;
    *event = make_event(r, INFER_EVENT_FINISHED, r->reply ? infer_reply_finish(r->reply) : (str){0});
    if (r->pooler && r->finish_reason != INFER_FINISH_ERROR &&
        infer_pooler_finish(event, r->pooler, &r->error) != INFER_OK)
        r->finish_reason = INFER_FINISH_ERROR;
    event->finish_reason = r->finish_reason;
    event->error = r->finish_reason == INFER_FINISH_ERROR ? &r->error : NULL;
    return true;
}
