/* Many requests on one engine: batch MODEL.gguf PROMPT...
 *
 * Continues all the prompts together, cancels the last one after a few tokens, and prints each reply with its
 * log-probability. A reply is the same as if its prompt had run alone. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "infer.h"

enum {
    MAX_TOKENS = 24,
    CANCEL_AFTER_TOKENS = 4
};

typedef struct job {
    const char *prompt;
    int is_doomed;
    char reply[4096];
    size_t reply_length;
    int n_tokens;
    double logprob; /* of the whole reply */
} job;

static infer_status submit(infer_engine *engine, const infer_model *model, job *job, infer_error *error) {
    infer_prompt *prompt;
    infer_status status = infer_prompt_from_text(&prompt, model, job->prompt, strlen(job->prompt), 0, error);
    if (status != INFER_OK)
        return status;
    infer_sampling greedy = {.size = sizeof greedy};
    infer_request request = {.size = sizeof request,
                             .sampling = &greedy,
                             .user = job,
                             .flags = INFER_REQUEST_LOGPROBS,
                             .max_tokens = MAX_TOKENS};
    request.tokens = infer_prompt_tokens(&request.n_tokens, prompt);
    status = infer_engine_submit(NULL, engine, &request, error);
    infer_prompt_free(prompt); /* the engine has its own copy */
    return status;
}

static void report(const job *job, const char *ending) {
    printf("[%s, %d tokens, log-probability %.4f] %s", ending, job->n_tokens, job->logprob, job->prompt);
    fwrite(job->reply, 1, job->reply_length, stdout);
    putchar('\n');
}

static void handle(infer_engine *engine, const infer_event *event) {
    job *job = event->user;
    if (event->text_length > 0 && event->text_length <= sizeof job->reply - job->reply_length) {
        memcpy(job->reply + job->reply_length, event->text, event->text_length);
        job->reply_length += event->text_length;
    }
    if (event->kind == INFER_EVENT_FINISHED) {
        const char *reason = event->finish_reason == INFER_FINISH_STOP ? "stop" : "length";
        report(job, event->error ? event->error->message : reason);
        return;
    }
    job->n_tokens++;
    job->logprob += event->logprob;
    if (job->is_doomed && job->n_tokens == CANCEL_AFTER_TOKENS) {
        infer_engine_cancel(engine, event->request); /* no further event names it */
        report(job, "cancelled");
    }
}

static infer_status run(const infer_model *model, job *jobs, int n_jobs, infer_error *error) {
    infer_engine *engine;
    infer_status status = infer_engine_create(&engine, model, NULL, error);
    for (int i = 0; i < n_jobs && status == INFER_OK; i++)
        status = submit(engine, model, &jobs[i], error);

    /* The loop is ours: a server would submit and cancel between any two steps. */
    while (status == INFER_OK && infer_engine_get_stats(engine)->n_requests > 0) {
        status = infer_engine_step(engine, error);
        for (const infer_event *event; status == INFER_OK && (event = infer_engine_next_event(engine));)
            handle(engine, event);
    }
    infer_engine_free(engine);
    return status;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s MODEL.gguf PROMPT...\n", argv[0]);
        return 2;
    }
    int n_jobs = argc - 2;
    job *jobs = calloc((size_t)n_jobs, sizeof *jobs);
    if (!jobs) {
        fputs("out of memory\n", stderr);
        return 1;
    }
    for (int i = 0; i < n_jobs; i++)
        jobs[i].prompt = argv[2 + i];
    jobs[n_jobs - 1].is_doomed = n_jobs > 1;

    infer_error error;
    infer_model *model;
    infer_status status = infer_model_load(&model, argv[1], NULL, &error);
    if (status == INFER_OK)
        status = run(model, jobs, n_jobs, &error);
    if (status != INFER_OK)
        fprintf(stderr, "%s\n", error.message);
    infer_model_free(model);
    free(jobs);
    return status != INFER_OK;
}
