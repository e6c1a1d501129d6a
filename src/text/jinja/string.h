/* Strings that know, for each byte, who wrote it.
 *
 * A string is a view of a store, whose bytes never change once written. A store keeps free room at its ends,
 * and a view that touches the room may grow into it unseen by the others. So substrings cost nothing, and
 * `text = text + more` in a loop takes linear time and memory.
 *
 *     0        begin                   end        capacity
 *     | room   | written   [ a view ]  |   room   |
 *
 * The bytes may be invalid UTF-8. A character is one byte and the continuation bytes after it. */
#ifndef INFER_TEXT_JINJA_STRING_H
#define INFER_TEXT_JINJA_STRING_H

#include "base/str.h"
#include "text/jinja/characters.h"
#include "text/jinja/run.h"

typedef enum origin {
    FROM_REQUEST = 0,
    FROM_TEMPLATE = 1
} origin;

typedef struct string_store {
    uint32_t begin, end, capacity;
    bool has_non_ascii;
    char bytes[]; /* [capacity], then as many origins */
} string_store;

/* Zeroed, it is the empty string. */
typedef struct string {
    string_store *store;
    uint32_t start, length;
} string;

#define NOT_FOUND SIZE_MAX

static inline str bytes_of(string s) {
    return (str){s.store ? s.store->bytes + s.start : "", s.length};
}

static inline const uint8_t *origins_of(string s) {
    return (const uint8_t *)bytes_of(s).data + (s.store ? s.store->capacity : 0);
}

/* Offsets are in bytes, here and below. */
static inline string substring(string s, size_t begin, size_t end) {
    return (string){s.store, s.start + (uint32_t)begin, (uint32_t)(end - begin)};
}

/* 0 past the end. */
static inline char byte_at(string s, size_t at) {
    return (char)(s.store && at < s.length ? bytes_of(s).data[at] : 0);
}

static inline bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static inline bool is_one_of(char c, const char *set) {
    return c != '\0' && strchr(set, c);
}

string infer_jinja_string(jinja *j, str bytes, origin from);
void infer_jinja_append(jinja *j, string *s, string more);
void infer_jinja_append_bytes(jinja *j, string *s, str bytes, origin from);
void infer_jinja_append_text(jinja *j, string *s, const char *text, origin from);
void infer_jinja_append_code_point(jinja *j, string *s, int32_t code_point, origin from);
void infer_jinja_append_copies(jinja *j, string *s, string piece, int64_t count);
string infer_jinja_concatenate(jinja *j, string left, string right);

/* Marks that the interpreter adds, such as quotes and brackets, never count as the template's. */
static inline void punctuate(jinja *j, string *s, const char *marks) {
    infer_jinja_append_text(j, s, marks, FROM_REQUEST);
}

/* FROM_TEMPLATE only if every byte is. */
origin infer_jinja_origin(jinja *j, string s);

size_t infer_jinja_count_characters(jinja *j, string s);
size_t infer_jinja_character_offset(jinja *j, string s, size_t index); /* the length, if past the end */
size_t infer_jinja_character_end(string s, size_t at);

/* Both move *at over one code point and return it, or a negative number for invalid UTF-8. */
int32_t infer_jinja_next_code_point(string s, size_t *at);
int32_t infer_jinja_previous_code_point(string s, size_t *at);

/* The first match at or after `from`, and the last that ends by `until`; else NOT_FOUND. */
size_t infer_jinja_find(jinja *j, string s, str part, size_t from);
size_t infer_jinja_find_last(jinja *j, string s, str part, size_t until);

enum {
    LEFT_SIDE = 1,
    RIGHT_SIDE = 2,
    BOTH_SIDES = LEFT_SIDE | RIGHT_SIDE
};

/* With NULL `characters`, strips whitespace. */
string infer_jinja_strip(jinja *j, string s, int sides, const string *characters);

typedef enum letter_case {
    CASE_LOWER,
    CASE_UPPER,
    CASE_FOLDED,
    CASE_SWAPPED,
    CASE_CAPITALIZED,
    CASE_TITLE,      /* str.title: a word starts after anything but a cased letter */
    CASE_TITLE_WORDS /* the title filter: a word starts after a space, a hyphen or an opening bracket */
} letter_case;

string infer_jinja_change_case(jinja *j, string s, letter_case wanted);

#endif
