/* Turns the bytes of generated tokens into text that is safe to show: valid UTF-8 in whole characters, ending
 * before the first stop string. Bytes that can never be a character become U+FFFD. */
#ifndef INFER_TEXT_REPLY_H
#define INFER_TEXT_REPLY_H

#include "base/str.h"

typedef struct reply_stream reply_stream;

/* Copies the stop strings; empty ones are ignored, and invalid UTF-8 is INFER_ERROR_ARGUMENT. All memory is
 * taken here, so no more than `max_piece_bytes` may be pushed between calls of `recycle`. */
infer_status infer_reply_create(reply_stream **out, const char *const *stops, size_t n_stops,
                                size_t max_piece_bytes, const infer_allocator *allocator, infer_error *error);
void infer_reply_free(reply_stream *reply);

/* Adds one token's bytes and returns the text that is now certain. */
str infer_reply_push(reply_stream *reply, str piece);

/* Takes back the room of all text that was returned, which is valid until then. */
void infer_reply_recycle(reply_stream *reply);

/* The bytes that might still become a stop string. */
size_t infer_reply_count_held(const reply_stream *reply);

/* Whether a stop string has been met. No more text comes after that. */
bool infer_reply_stopped(const reply_stream *reply);

/* Ends the reply and returns what was held back. */
str infer_reply_finish(reply_stream *reply);

#endif
