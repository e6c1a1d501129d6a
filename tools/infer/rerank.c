/* infer rerank: documents in order of their relevance to a query. */
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "input.h"
#include "output.h"
#include "ranking.h"
#include "texts.h"

typedef struct reranker {
    const char *typed_query;
    int32_t n_top;
    bool json;
    text_batch batch;

    str_buffer query;
    ranked_document *ranking;
} reranker;

#define FIELD(name) offsetof(reranker, name)

static const flag rerank_flags[] = {
    {"-q --query", "TEXT", "what the documents are judged against", FLAG_TEXT, FIELD(typed_query)},
    {"--top-n", "N", "print only the best N", FLAG_INT, FIELD(n_top), 1, INT32_MAX},
    {"--json", NULL, "print one array of index, relevance_score and document", FLAG_SWITCH, FIELD(json)},
    {NULL},
};

static infer_status make_prompt(infer_prompt **out, void *state, infer_text document, uint32_t flags,
                                infer_error *error) {
    const reranker *r = state;
    return infer_prompt_from_pair(out, r->batch.model, r->query.data, r->query.length, document.data,
                                  document.length, flags, error);
}

static infer_status take_score(void *state, size_t index, const infer_event *event, infer_error *error) {
    (void)error;
    ((reranker *)state)->ranking[index] = (ranked_document){index, event->score};
    return INFER_OK;
}

static str text_of(const reranker *r, const ranked_document *document) {
    const infer_text *text = &r->batch.texts[document->index];
    return (str){text->data, text->length};
}

static json_t *ranking_json(const reranker *r, size_t n_shown) {
    json_t *array = json_array();
    for (const ranked_document *d = r->ranking; d < r->ranking + n_shown; d++)
        output_json_append(&array,
                           json_pack("{sI sf so}", "index", (json_int_t)d->index, "relevance_score",
                                     (double)d->score, "document", output_json_string(text_of(r, d))));
    return array;
}

static infer_status rerank(void *state, model_flags *model, infer_error *error) {
    reranker *r = state;
    if (!r->typed_query)
        return FAIL(error, INFER_ERROR_ARGUMENT, "no query: give -q TEXT");
    TRY(input_append_argument(&r->query, r->typed_query, !r->batch.no_escape, error));
    TRY(texts_read(&r->batch, "document", error));
    TRY(texts_open(&r->batch, model, INFER_OUTPUT_SCORES, error));
    const size_t n_documents = r->batch.n_texts;
    if (!(r->ranking = infer_alloc(NULL, n_documents, sizeof *r->ranking)))
        return FAIL_MEMORY(error, "the scores");
    TRY(texts_run(&r->batch,
                  &(text_task){"document", {sizeof(infer_embedding_request)}, r, make_prompt, take_score},
                  error));

    qsort(r->ranking, n_documents, sizeof *r->ranking, best_first);
    const size_t n_shown = (size_t)r->n_top < n_documents ? (size_t)r->n_top : n_documents;
    if (r->json)
        return output_json(ranking_json(r, n_shown), error);
    for (const ranked_document *d = r->ranking; d < r->ranking + n_shown; d++) {
        printf("%.6g\t%zu\t", (double)d->score, d->index);
        output_escaped(text_of(r, d));
        putchar('\n');
    }
    return INFER_OK;
}

int rerank_main(int argc, char **argv) {
    reranker r = {.n_top = INT32_MAX};
    const command rerank_command = {
        .name = "infer rerank",
        .synopsis = "-m FILE -q QUERY -f DOCUMENTS [flags]",
        .about =
            "Prints the score, the index (from 0) and the text of each document, the most relevant first.",
        .groups = {{"Ranking", rerank_flags, &r}, {"Documents", text_batch_flags, &r.batch}},
        .run = rerank,
    };
    int exit_status = command_main(&rerank_command, argc, argv);
    infer_release(NULL, r.ranking);
    infer_str_release(&r.query);
    texts_release(&r.batch);
    return exit_status;
}
