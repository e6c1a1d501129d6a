#include "text/calls/formats.h"

#include "base/memory.h"
#include "text/chat_rewrites.h"

static const reasoning_style reasoning_styles[] = {
    /* gpt-oss */
    {"<|channel|>analysis<|message|>", "<|end|>", .resume = "<|start|>assistant",
     .answer = "<|channel|>final( <|constrain|>~json;)<|message|>",
     .aside = "<|channel|>commentary<|message|>", .rewrites = ADAPT_CONTENT_TO_REASONING},
    /* Gemma 4 */
    {"<|channel>thought", "<channel|>"},
    /* Mistral */
    {"[THINK]", "[/THINK]", .rewrites = ADAPT_REASONING_TO_PART},
    /* Qwen, DeepSeek and most others */
    {"<think>", "</think>"},
};

#define NAME_AND(key) "~\"name\":~\"$\",~\"" key "\":~"

static const call_format call_formats[] = {
    /* Qwen2.5 and Qwen3 */
    {.marker = "<tool_call>",
     .open = "",
     .head = "~{" NAME_AND("arguments"),
     .tail = "~}~</tool_call>",
     .between = "~<tool_call>",
     .close = ""},
    /* Qwen3-Coder and Qwen3.5 */
    {.marker = "<tool_call>",
     .open = "",
     .head = "\n<function=$>\n",
     .syntax = SYNTAX_TAGS,
     .tail = "</function>\n</tool_call>",
     .between = "~<tool_call>",
     .close = ""},
    /* Llama 3 */
    {.turn = "<|end_header_id|>",
     .open = "(<|python_tag|>;)",
     .head = "~{(~\"type\":~\"function\",;)" NAME_AND("parameters"),
     .tail = "~}",
     .close = ""},
    /* Gemma 4 */
    {.marker = "<|tool_call>",
     .open = "",
     .head = "call:$",
     .syntax = SYNTAX_BARE,
     .tail = "<tool_call|>",
     .between = "~<|tool_call>",
     .close = ""},
    /* gpt-oss */
    {.turn = "<|start|>assistant",
     .open = "",
     .head = "(<|channel|>commentary to=functions.$;<|channel|>analysis to=functions.$;"
             " to=functions.$<|channel|>commentary; to=functions.$<|channel|>analysis)"
             "( <|constrain|>~json;<|constrain|>json; json;)<|message|>",
     .tail = "",
     .close = ""},
    /* Mistral Nemo */
    {.marker = "[TOOL_CALLS]",
     .open = "~[",
     .head = "~{" NAME_AND("arguments"),
     .tail = "(,~\"id\":~\"#\";)~}",
     .between = ",",
     .close = "~]",
     .rewrites = ADAPT_CALL_IDS},
    /* Mistral Small 3.2 and later */
    {.marker = "[TOOL_CALLS]",
     .open = "",
     .head = "$([CALL_ID]#;)[ARGS]",
     .tail = "",
     .between = "~[TOOL_CALLS]",
     .close = "",
     .rewrites = ADAPT_CALL_IDS},
    /* DeepSeek R1 */
    {.marker = "<｜tool▁calls▁begin｜>",
     .open = "",
     .head = "~<｜tool▁call▁begin｜>function<｜tool▁sep｜>$\n```json\n",
     .tail = "\n```~<｜tool▁call▁end｜>",
     .between = "",
     .close = "(~<｜tool▁calls▁end｜>;)", /* its template leaves this out after a lone call */
     .rewrites = ADAPT_CALLS_ALONE},
    /* DeepSeek V3.1 */
    {.marker = "<｜tool▁calls▁begin｜>",
     .open = "",
     .head = "~<｜tool▁call▁begin｜>$<｜tool▁sep｜>",
     .tail = "<｜tool▁call▁end｜>",
     .between = "",
     .close = "~<｜tool▁calls▁end｜>"},
};

static bool mentions(str text, const char *part) {
    return text.length > 0 && memmem(text.data, text.length, part, strlen(part));
}

const reasoning_style *infer_reasoning_style_of(str source) {
    for (const reasoning_style *s = reasoning_styles; s < reasoning_styles + COUNT(reasoning_styles); s++)
        if (mentions(source, s->open) || (!s->resume && mentions(source, s->close)))
            return s;
    return NULL;
}

bool infer_match_call_head(match *m, const call_format *format, bool is_first) {
    if (is_first && format->marker)
        infer_match(m, format->marker);
    infer_match(m, is_first ? format->open : format->between);
    infer_match(m, format->head);
    if (format->syntax != SYNTAX_TAGS && infer_match(m, "~{"))
        m->length--; /* the brace is the arguments' own */
    return m->verdict == MATCHED;
}

/* ---- Recognizing a format by what a template makes of a call ---- */

const char infer_sample_call_request[] =
    "{\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"sample\", \"description\": \"A tool.\","
    " \"parameters\": {\"type\": \"object\", \"required\": [\"key\"],"
    " \"properties\": {\"key\": {\"type\": \"string\", \"description\": \"A text.\"}}}}}],"
    " \"messages\": [{\"role\": \"user\", \"content\": \"Call it.\"},"
    " {\"role\": \"assistant\", \"tool_calls\": [{\"id\": \"sample001\", \"type\": \"function\","
    " \"function\": {\"name\": \"sample\", \"arguments\": \"{\\\"key\\\": \\\"value\\\"}\"}}]},"
    " {\"role\": \"tool\", \"tool_call_id\": \"sample001\", \"name\": \"sample\", \"content\": \"Done.\"}]}";

static bool begins_with_sample_call(str text, const call_format *format) {
    static const char *const arguments[] = {
        [SYNTAX_JSON] = "{~\"key\":~\"value\"~}",
        [SYNTAX_TAGS] = TAG_KEY_OPEN "key" TAG_KEY_CLOSE "value" TAG_VALUE_CLOSE "\n",
        [SYNTAX_BARE] = "{key:" BARE_QUOTE "value" BARE_QUOTE "}",
    };
    match m = {text};
    infer_match(&m, format->marker ? "" : format->turn);
    return infer_match_call_head(&m, format, true) && str_is(m.name, "sample") &&
           infer_match(&m, arguments[format->syntax]) && infer_match(&m, format->tail);
}

const call_format *infer_call_format_of(str rendered_sample) {
    for (const call_format *f = call_formats; f < call_formats + COUNT(call_formats); f++) {
        for (str rest = rendered_sample; rest.length > 0; rest = str_after(rest, rest.length > 0)) {
            rest = str_after(rest, infer_find_marker(rest, f->marker, f->turn));
            if (begins_with_sample_call(rest, f))
                return f;
        }
    }
    return NULL;
}

bool infer_sample_call_is_misprinted(str rendered_sample) {
    return mentions(rendered_sample, "{'key': 'value'}");
}

/* ---- Markers ---- */

static bool pattern_has_marker(str pattern, str spelling) {
    for (pattern_piece piece; infer_pattern_take_piece(&piece, &pattern);)
        if (piece.kind == PIECE_OPTIONS ? pattern_has_marker(piece.text, spelling)
                                        : piece.kind == PIECE_MARKER && str_equal(piece.text, spelling))
            return true;
    return false;
}

bool infer_formats_have_marker(const reasoning_style *style, const call_format *format, str spelling) {
    const reasoning_style s = style ? *style : (reasoning_style){0};
    const call_format f = format ? *format : (call_format){0};
    const char *const patterns[] = {s.open,   s.close, s.resume, s.answer, s.aside,
                                    f.marker, f.open,  f.head,   f.tail,   f.close};
    for (size_t i = 0; i < COUNT(patterns); i++)
        if (patterns[i] && pattern_has_marker(str_from(patterns[i]), spelling))
            return true;
    return f.syntax == SYNTAX_BARE && str_is(spelling, BARE_QUOTE);
}
