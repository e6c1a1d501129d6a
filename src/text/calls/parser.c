/* Each state takes what it can be sure of from the front of the unread text, and otherwise waits for more.
 * What waits is shorter than MAX_MATCH_BYTES, and no decision depends on how much text has come, so the time
 * is linear and the result is the same wherever the reply is cut. */
#include "text/calls/parser.h"

#include "base/memory.h"
#include "text/calls/arguments.h"

typedef enum reply_place {
    BETWEEN_PARTS,
    BEFORE_REASONING,
    IN_REASONING,
    IN_CONTENT,
    IN_ARGUMENTS,
    AFTER_ARGUMENTS,
    AFTER_CALL
} reply_place;

/* A marker that is a control token is missing from the events' text, and is put back at its place there. */
typedef struct silent_marker {
    size_t offset;
    str spelling;
} silent_marker;

struct infer_reply_parser {
    reply_rules rules;
    const tokenizer *tokenizer;
    delta_queue out;

    size_t n_received; /* bytes of the events' text */
    silent_marker *markers;
    size_t n_markers, n_markers_placed, markers_capacity;
    str_buffer input;
    str unread; /* the end of `input` */
    bool is_finished;

    reply_place place;
    bool may_reason;
    bool follows_marker;
    str_buffer blanks; /* that a marker would swallow, if one came next */
    argument_reader arguments;
};

static str take(infer_reply_parser *p, size_t n_bytes) {
    const str taken = {p->unread.data, n_bytes};
    p->unread = str_after(p->unread, n_bytes);
    return taken;
}

static bool must_wait(const infer_reply_parser *p, const match *m) {
    return m->verdict == UNDECIDED && !p->is_finished;
}

/* Passes over a marker. */
static bool move_to(infer_reply_parser *p, reply_place place, size_t n_bytes) {
    take(p, n_bytes);
    p->place = place;
    p->blanks.length = 0;
    p->follows_marker = true;
    return true;
}

static void release_blanks(infer_reply_parser *p, infer_delta_kind kind) {
    infer_deltas_add(&p->out, kind, contents_of(&p->blanks));
    p->blanks.length = 0;
}

static void say(infer_reply_parser *p, infer_delta_kind kind, str text) {
    const size_t n_sure = str_trim_end(text).length;
    if (n_sure > 0)
        release_blanks(p, kind);
    infer_deltas_add(&p->out, kind, (str){text.data, n_sure});
    infer_deltas_hold(&p->out, &p->blanks, str_after(text, n_sure));
}

/* ---- Calls. Each function of a state returns false if it must wait. ---- */

/* Only the name of a tool that may be called makes a call. */
static match match_call(const infer_reply_parser *p, bool is_first) {
    const call_format *format = p->rules.format;
    match m = {p->unread};
    if (!format || (!is_first && !format->between) ||
        (infer_match_call_head(&m, format, is_first) && !infer_rules_find_function(&p->rules, m.name)))
        m.verdict = MISMATCHED;
    return m;
}

static bool begin_call(infer_reply_parser *p, const match *head) {
    infer_deltas_add(&p->out, INFER_DELTA_CALL, head->name);
    infer_deltas_add(&p->out, INFER_DELTA_CALL_ID, head->id);
    infer_arguments_begin(&p->arguments, &p->out, p->rules.format->syntax,
                          parameters_of(infer_rules_find_function(&p->rules, head->name)));
    return move_to(p, IN_ARGUMENTS, head->length);
}

static bool read_arguments(infer_reply_parser *p) {
    const size_t n_read = take(p, infer_arguments_read(&p->arguments, p->unread)).length;
    return p->arguments.is_done ? move_to(p, AFTER_ARGUMENTS, 0) : n_read > 0;
}

static bool read_tail(infer_reply_parser *p) {
    match tail = {p->unread};
    if (infer_match(&tail, p->rules.format->tail))
        infer_deltas_add(&p->out, INFER_DELTA_CALL_ID, tail.id);
    return tail.verdict != UNDECIDED && move_to(p, AFTER_CALL, tail.verdict == MATCHED ? tail.length : 0);
}

static bool read_after_call(infer_reply_parser *p) {
    const match next = match_call(p, false);
    if (next.verdict == MATCHED)
        return begin_call(p, &next);
    match close = {p->unread};
    infer_match(&close, p->rules.format->close);
    return !must_wait(p, &next) && !must_wait(p, &close) &&
           move_to(p, BETWEEN_PARTS, close.verdict == MATCHED ? close.length : 0);
}

/* ---- Reasoning and content ---- */

/* After a marker, the first line keeps its indentation. */
static bool begin_content(infer_reply_parser *p) {
    const str blanks = contents_of(&p->blanks);
    size_t n_dropped = p->follows_marker ? blanks.length : 0;
    while (n_dropped > 0 && blanks.data[n_dropped - 1] != '\n')
        n_dropped--;
    if (n_dropped > 0) {
        p->blanks.length -= n_dropped;
        memmove(p->blanks.data, blanks.data + n_dropped, p->blanks.length);
    }
    p->place = IN_CONTENT;
    return true;
}

static bool read_between_parts(infer_reply_parser *p) {
    infer_deltas_hold(&p->out, &p->blanks, take(p, count_leading_blanks(p->unread)));
    if (p->unread.length == 0)
        return false;
    const match call = match_call(p, true);
    if (call.verdict == MATCHED)
        return begin_call(p, &call);

    const reasoning_style style = p->rules.style ? *p->rules.style : (reasoning_style){0};
    const struct {
        const char *pattern;
        reply_place place;
    } openings[] = {{p->may_reason ? style.open : NULL, BEFORE_REASONING},
                    {style.resume, BETWEEN_PARTS},
                    {style.answer, IN_CONTENT},
                    {style.aside, IN_CONTENT}};
    bool waits = must_wait(p, &call);
    for (size_t i = 0; i < COUNT(openings); i++) {
        match m = {p->unread};
        if (openings[i].pattern && infer_match(&m, openings[i].pattern))
            return move_to(p, openings[i].place, m.length);
        waits |= must_wait(p, &m);
    }
    return !waits && begin_content(p);
}

static bool skip_to_reasoning(infer_reply_parser *p) {
    take(p, count_leading_blanks(p->unread));
    return p->unread.length > 0 && move_to(p, IN_REASONING, 0);
}

/* Text runs to its closing marker, or to a call. Either may be NULL. */
static bool read_text(infer_reply_parser *p, infer_delta_kind kind, const char *close, const char *marker) {
    say(p, kind, take(p, infer_find_marker(p->unread, close, marker)));
    if (p->unread.length == 0)
        return false;
    match end = {p->unread}, call = marker ? match_call(p, true) : (match){.verdict = MISMATCHED};
    if (close && infer_match(&end, close)) {
        p->may_reason = p->rules.style->resume;
        return move_to(p, BETWEEN_PARTS, end.length);
    }
    if (call.verdict == MATCHED)
        return begin_call(p, &call);
    if (must_wait(p, &end) || must_wait(p, &call))
        return false;
    say(p, kind, take(p, 1));
    return true;
}

/* An answer in JSON is all content, whatever its strings spell. */
static bool read_content(infer_reply_parser *p) {
    const reply_rules *rules = &p->rules;
    const char *close = rules->style && rules->style->resume ? rules->style->close : NULL;
    const char *marker = rules->format && !rules->answer_schema ? rules->format->marker : NULL;
    const bool goes_on = read_text(p, INFER_DELTA_CONTENT, close, marker);
    if (!close && !marker)
        release_blanks(p, INFER_DELTA_CONTENT);
    return goes_on;
}

static bool advance(infer_reply_parser *p) {
    switch (p->place) {
    case BETWEEN_PARTS: return read_between_parts(p);
    case BEFORE_REASONING: return skip_to_reasoning(p);
    case IN_REASONING: return read_text(p, INFER_DELTA_REASONING, p->rules.style->close, NULL);
    case IN_CONTENT: return read_content(p);
    case IN_ARGUMENTS: return read_arguments(p);
    case AFTER_ARGUMENTS: return read_tail(p);
    case AFTER_CALL: return read_after_call(p);
    }
    return false;
}

/* ---- Feeding ---- */

static void note_token(infer_reply_parser *p, infer_token token, size_t offset) {
    const tokenizer *t = p->tokenizer;
    if (token < 0 || token >= infer_tokenizer_info(t)->n_tokens || !infer_tokenizer_is_silent(t, token) ||
        !infer_formats_have_marker(p->rules.style, p->rules.format, infer_tokenizer_text(t, token)))
        return;
    if (infer_reserve(p->input.allocator, &p->markers, &p->markers_capacity, p->n_markers + 1,
                      sizeof *p->markers))
        p->markers[p->n_markers++] = (silent_marker){offset, infer_tokenizer_text(t, token)};
    else
        p->out.lacks_memory = true;
}

static void receive(infer_reply_parser *p, str text) {
    for (; p->n_markers_placed < p->n_markers; p->n_markers_placed++) {
        const silent_marker marker = p->markers[p->n_markers_placed];
        const size_t n_before = marker.offset - p->n_received;
        if (n_before > text.length)
            break;
        infer_deltas_hold(&p->out, &p->input, (str){text.data, n_before});
        infer_deltas_hold(&p->out, &p->input, marker.spelling);
        text = str_after(text, n_before);
        p->n_received += n_before;
    }
    infer_deltas_hold(&p->out, &p->input, text);
    p->n_received += text.length;
}

static void parse_input(infer_reply_parser *p) {
    p->unread = contents_of(&p->input);
    while (p->unread.length > 0 && !p->out.lacks_memory && advance(p))
        continue;
    if (p->is_finished && p->place == IN_ARGUMENTS)
        infer_arguments_cut_off(&p->arguments, p->unread);
    else if (p->is_finished && (p->place == IN_CONTENT || !p->follows_marker))
        release_blanks(p, INFER_DELTA_CONTENT);
    if (p->unread.length > 0)
        memmove(p->input.data, p->unread.data, p->unread.length);
    p->input.length = p->unread.length;
}

infer_status infer_reply_parser_feed(infer_reply_parser *parser, const infer_event *event,
                                     infer_error *error) {
    if (!parser || !event || (!event->text && event->text_length > 0))
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s: %s is NULL", __func__,
                    !parser ? "parser"
                    : event ? "the event's text"
                            : "event");
    infer_deltas_clear(&parser->out);
    if (parser->is_finished)
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s: the reply has already finished", __func__);
    if (event->kind == INFER_EVENT_TOKEN)
        note_token(parser, event->token, parser->n_received + event->text_length + event->n_held_bytes);
    parser->is_finished = event->kind == INFER_EVENT_FINISHED;
    receive(parser, (str){event->text ? event->text : "", event->text_length});
    parse_input(parser);
    return parser->out.lacks_memory ? FAIL_MEMORY(error, "parsing the reply") : INFER_OK;
}

const infer_delta *infer_reply_parser_next(infer_reply_parser *parser) {
    return parser ? infer_deltas_take(&parser->out) : NULL;
}

infer_status infer_reply_parser_make(infer_reply_parser **out, const reply_rules *rules,
                                     const tokenizer *tokenizer, const infer_allocator *allocator,
                                     infer_error *error) {
    infer_reply_parser *p = *out = infer_alloc(allocator, 1, sizeof *p);
    if (!p)
        return FAIL_MEMORY(error, "parsing the reply");
    p->rules = infer_rules_copy(rules);
    if (json_object_size(rules->callable) == 0)
        p->rules.format = NULL;
    p->tokenizer = tokenizer;
    p->out.text.allocator = p->input.allocator = p->blanks.allocator = allocator;
    p->place = rules->reasoning == REASONING_OPEN ? BEFORE_REASONING : BETWEEN_PARTS;
    p->may_reason = rules->reasoning == REASONING_MAY_OPEN;
    p->follows_marker = rules->style && !p->may_reason;
    return INFER_OK;
}

void infer_reply_parser_free(infer_reply_parser *parser) {
    if (!parser)
        return;
    const infer_allocator *allocator = parser->input.allocator;
    infer_rules_release(&parser->rules);
    infer_deltas_release(&parser->out);
    infer_arguments_release(&parser->arguments);
    infer_str_release(&parser->input);
    infer_str_release(&parser->blanks);
    infer_release(allocator, parser->markers);
    infer_release(allocator, parser);
}
