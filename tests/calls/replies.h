/* What the suites of this folder share. In the JSON that they spell out, ' stands for ". */
#ifndef INFER_TESTS_CALLS_REPLIES_H
#define INFER_TESTS_CALLS_REPLIES_H

#include "support/support.h"

#include <jansson.h>

#include "base/memory.h"
#include "text/tokenizer.h"

/* A vocabulary has each byte, and the markers of every format as tokens of one of these kinds. */
typedef enum marker_kind {
    MARKERS_CONTROL,
    MARKERS_ADDED,
    MARKERS_PLAIN,
    N_MARKER_KINDS
} marker_kind;

infer_model *load_vocabulary(marker_kind kind, const infer_allocator *allocator);

/* The setup and teardown of a suite, which then has one of each. */
extern infer_model *vocabularies[N_MARKER_KINDS];
int load_vocabularies(void **state);
int free_vocabularies(void **state);

/* The names of the files in templates/. */
enum {
    N_FORMATS = 9
};
extern const char *const format_names[N_FORMATS];

str_buffer read_template(const char *format_name);

json_t *json_from(const char *text);

/* With INFER_CHAT_OPENAI. A request without messages gets one. */
infer_status try_prompt(infer_prompt **out, const infer_model *model, const char *source,
                        const json_t *request, infer_error *error);
infer_prompt *make_prompt(const infer_model *model, const char *format_name, const char *request);

/* The same with a template's source, which it releases. */
infer_prompt *make_prompt_under(const infer_model *model, str_buffer source, const char *request);

/* Release the tokens with infer_release. */
token_list tokens_of(const infer_model *model, const char *reply);

/* A message is {"reasoning": text, "content": text, "calls": [{"name", "arguments", perhaps "id"}]}.
 * Arguments that are not JSON stay a string. */
typedef struct reader {
    infer_reply_parser *parser;
    str_buffer reasoning, content, arguments;
    json_t *calls;
} reader;

reader begin_reading(const infer_prompt *prompt);
void read_event(reader *r, const infer_event *event);
json_t *end_reading(reader *r);

/* Feeds tokens as an engine would, under one stop string, which may be empty. */
json_t *parse_tokens(const infer_model *model, const infer_prompt *prompt, token_list tokens,
                     const char *stop);

/* The reply must give the message as tokens, and as text that is cut in two anywhere. Fields that the message
 * lacks must be empty. */
void assert_parses(const infer_model *model, const infer_prompt *prompt, const char *reply,
                   const json_t *message);

/* Whether the prompt's grammar allows the reply, and its end. */
bool is_allowed(const infer_model *model, const infer_prompt *prompt, const char *reply);

#endif
