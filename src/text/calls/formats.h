/* How models write their reasoning and their tool calls, as data. Strings are patterns (patterns.h). */
#ifndef INFER_TEXT_CALLS_FORMATS_H
#define INFER_TEXT_CALLS_FORMATS_H

#include "text/calls/patterns.h"

typedef struct reasoning_style {
    const char *open, *close; /* `close` is one marker */
    /* NULL unless a reply is a series of messages. Each then ends in `close`, the next begins with `resume`,
     * and content comes in an `answer`, or in an `aside` before a call. */
    const char *resume, *answer, *aside;
    unsigned rewrites; /* ADAPT_*: what its templates need of the messages that come back */
} reasoning_style;

typedef enum argument_syntax {
    SYNTAX_JSON,
    SYNTAX_TAGS, /* <parameter=KEY>\nVALUE\n</parameter>\n, with strings raw and other values in JSON */
    SYNTAX_BARE  /* JSON with bare keys, and raw strings between BARE_QUOTEs */
} argument_syntax;

#define TAG_KEY_OPEN    "<parameter="
#define TAG_KEY_CLOSE   ">\n"
#define TAG_VALUE_CLOSE "\n</parameter>"
#define BARE_QUOTE      "<|\"|>"

enum {
    CALL_ID_LENGTH = 9 /* Mistral's templates take no other */
};

/*     marker open   head ARGUMENTS tail   (between head ARGUMENTS tail)*   close     */
typedef struct call_format {
    const char *marker; /* NULL: a call can only begin a message */
    const char *open, *head, *tail;
    const char *between; /* NULL: a reply has one call at most */
    const char *close;
    const char *turn; /* without a marker: what precedes a call in a prompt */
    argument_syntax syntax;
    unsigned rewrites; /* ADAPT_* */
} call_format;

/* The style whose markers a template's source has, or NULL. */
const reasoning_style *infer_reasoning_style_of(str source);

/* A request whose conversation has one call. */
extern const char infer_sample_call_request[];

/* The format in which a template rendered that call, or NULL. */
const call_format *infer_call_format_of(str rendered_sample);

/* Whether it printed the call's arguments as Python does, and so meant to be given them as text. */
bool infer_sample_call_is_misprinted(str rendered_sample);

/* Matches what comes before the arguments of a reply's first call, or of a later one. */
bool infer_match_call_head(match *m, const call_format *format, bool is_first);

/* Whether either has a marker with this spelling. They may be NULL. */
bool infer_formats_have_marker(const reasoning_style *style, const call_format *format, str spelling);

#endif
