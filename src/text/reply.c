/* Bytes are first made into valid characters, and stop strings are then matched on those, one byte at a time.
 * So the text does not depend on where tokens divide it: the stop that ends first wins, and of several that
 * end together, the longest. */
#include "text/reply.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/utf8.h"

/* A Knuth-Morris-Pratt matcher. */
typedef struct stop_string {
    char *text;
    size_t length;
    size_t n_matched; /* the longest start of `text` that the reply ends with */
    size_t *fallback; /* [length + 1]: what is still matched when the byte after n matched ones differs */
} stop_string;

struct reply_stream {
    arena memory; /* holds this struct too */
    stop_string *stops;
    size_t n_stops;
    bool stopped;
    char partial[4]; /* the bytes of an unfinished character */
    size_t n_partial;
    char *text; /* `n_shown` bytes that pushes have returned, then those held back */
    size_t length, n_shown;
};

static size_t advance(const stop_string *stop, size_t n_matched, char byte) {
    while (n_matched > 0 && stop->text[n_matched] != byte)
        n_matched = stop->fallback[n_matched];
    return n_matched + (stop->text[n_matched] == byte);
}

static infer_status init_stop(stop_string *stop, str text, arena *memory, infer_error *error) {
    if (!infer_utf8_is_valid(text.data, text.length))
        return FAIL(error, INFER_ERROR_ARGUMENT, "the stop string \"%.*s\" is not valid UTF-8",
                    STR_ARGS(text));
    stop->text = infer_arena_alloc(memory, text.length, 1);
    stop->fallback = infer_arena_alloc(memory, text.length + 1, sizeof *stop->fallback);
    if (!stop->text || !stop->fallback)
        return FAIL_MEMORY(error, "the stop strings");
    memcpy(stop->text, text.data, text.length);
    stop->length = text.length;
    for (size_t n = 1; n < text.length; n++)
        stop->fallback[n + 1] = advance(stop, stop->fallback[n], text.data[n]);
    return INFER_OK;
}

static infer_status init_reply(reply_stream *reply, const char *const *stops, size_t n_stops,
                               size_t max_piece_bytes, infer_error *error) {
    reply->stops = infer_arena_alloc(&reply->memory, n_stops, sizeof *reply->stops);
    if (!reply->stops)
        return FAIL_MEMORY(error, "the stop strings");
    size_t max_held_bytes = 0;
    for (size_t i = 0; i < n_stops; i++) {
        str text = str_from(stops[i]);
        if (text.length > 0)
            TRY(init_stop(&reply->stops[reply->n_stops++], text, &reply->memory, error));
        if (text.length > max_held_bytes)
            max_held_bytes = text.length;
    }
    /* At worst, every byte becomes a U+FFFD. */
    size_t max_bytes = max_held_bytes + sizeof reply->partial + max_piece_bytes;
    reply->text = infer_arena_alloc(&reply->memory, max_bytes, strlen(UTF8_REPLACEMENT));
    return reply->text ? INFER_OK : FAIL_MEMORY(error, "the reply");
}

infer_status infer_reply_create(reply_stream **out, const char *const *stops, size_t n_stops,
                                size_t max_piece_bytes, const infer_allocator *allocator,
                                infer_error *error) {
    arena memory = {.allocator = allocator};
    reply_stream *reply = *out = infer_arena_alloc(&memory, 1, sizeof *reply);
    if (!reply)
        return FAIL_MEMORY(error, "the reply");
    reply->memory = memory;
    infer_status status = init_reply(reply, stops, n_stops, max_piece_bytes, error);
    if (status != INFER_OK) {
        infer_reply_free(reply);
        *out = NULL;
    }
    return status;
}

void infer_reply_free(reply_stream *reply) {
    if (!reply)
        return;
    arena memory = reply->memory;
    infer_arena_release(&memory);
}

/* Both the text and the stops are valid UTF-8, so a match starts and ends between characters. */
static void add_character(reply_stream *reply, str character) {
    for (size_t at = 0; at < character.length && !reply->stopped; at++) {
        reply->text[reply->length++] = character.data[at];
        size_t n_cut = 0;
        for (stop_string *stop = reply->stops; stop < reply->stops + reply->n_stops; stop++) {
            stop->n_matched = advance(stop, stop->n_matched, character.data[at]);
            if (stop->n_matched == stop->length && stop->length > n_cut)
                n_cut = stop->length;
        }
        reply->length -= n_cut;
        reply->stopped = n_cut > 0;
    }
}

static void add_byte(reply_stream *reply, char byte) {
    reply->partial[reply->n_partial++] = byte;
    while (reply->n_partial > 0) {
        int32_t code_point;
        size_t n_bytes = infer_utf8_decode(&code_point, reply->partial, reply->n_partial);
        if (code_point == UTF8_INCOMPLETE)
            return;
        add_character(reply, code_point < 0 ? str_from(UTF8_REPLACEMENT) : (str){reply->partial, n_bytes});
        reply->n_partial -= n_bytes;
        reply->partial[0] = byte; /* if anything is left, it is the byte that spoiled a character */
    }
}

static str show_up_to(reply_stream *reply, size_t end) {
    const str text = {reply->text + reply->n_shown, end - reply->n_shown};
    reply->n_shown = end;
    return text;
}

str infer_reply_push(reply_stream *reply, str piece) {
    for (size_t i = 0; i < piece.length; i++)
        add_byte(reply, piece.data[i]);

    size_t n_held = 0;
    for (size_t i = 0; i < reply->n_stops && !reply->stopped; i++)
        if (reply->stops[i].n_matched > n_held)
            n_held = reply->stops[i].n_matched;
    return show_up_to(reply, reply->length - n_held);
}

void infer_reply_recycle(reply_stream *reply) {
    reply->length -= reply->n_shown;
    memmove(reply->text, reply->text + reply->n_shown, reply->length);
    reply->n_shown = 0;
}

size_t infer_reply_count_held(const reply_stream *reply) {
    return reply->length - reply->n_shown;
}

bool infer_reply_stopped(const reply_stream *reply) {
    return reply->stopped;
}

str infer_reply_finish(reply_stream *reply) {
    if (reply->n_partial > 0)
        add_character(reply, str_from(UTF8_REPLACEMENT));
    reply->n_partial = 0;
    return show_up_to(reply, reply->length);
}
