/* Mutations besides libFuzzer's, nearly all of which make JSON invalid or sizes disagree. These keep the
 * syntax of JSON and of recipes, wherever in an input those stand. */
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/str.h"
#include "sample/vocabulary.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t n_bytes, size_t max_bytes);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t n_bytes, size_t max_bytes, unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *data, size_t n_bytes, const uint8_t *other,
                                 size_t n_other_bytes, uint8_t *out, size_t max_bytes, unsigned seed);

enum {
    MAX_PIECE_BYTES = 512
};

typedef struct mutant {
    uint8_t *data;
    size_t n_bytes, max_bytes;
    uint64_t random;
} mutant;

static size_t pick(mutant *m, size_t n_choices) {
    return next_random(&m->random) % n_choices;
}

static str text_of(const mutant *m) {
    return (str){(const char *)m->data, m->n_bytes};
}

/* `old` lies in the mutant, and `new` may. False if either has no data, or if there is no room. */
static bool replace(mutant *m, str old, str new) {
    char copy[MAX_PIECE_BYTES];
    if (!old.data || !new.data || new.length > sizeof copy ||
        m->n_bytes - old.length + new.length > m->max_bytes)
        return false;
    const size_t at = (size_t)(old.data - text_of(m).data);
    memcpy(copy, new.data, new.length);
    memmove(m->data + at + new.length, m->data + at + old.length, m->n_bytes - at - old.length);
    memcpy(m->data + at, copy, new.length);
    m->n_bytes += new.length - old.length;
    return true;
}

/* The empty text just after some occurrence of `mark`; without data if none was found. */
static str some_place_after(mutant *m, str text, const char *mark) {
    const size_t from = pick(m, text.length + 1);
    const char *found = memmem(text.data + from, text.length - from, mark, strlen(mark));
    found = found ? found : memmem(text.data, text.length, mark, strlen(mark));
    return (str){found ? found + strlen(mark) : NULL, 0};
}

/* ---- Numbers ---- */

/* The digits that start at `at`; none if that is inside a number. */
static str number_at(const mutant *m, size_t at) {
    size_t end = at;
    while (end < m->n_bytes && isdigit(m->data[end]) && (at == 0 || !isdigit(m->data[at - 1])))
        end++;
    return (str){(const char *)m->data + at, end - at};
}

static int64_t another_number(mutant *m, uint64_t old) {
    static const int64_t edges[] = {0,   1,   2,     3,       -1,        31,         33,        64,
                                    255, 256, 65536, 1 << 24, INT32_MAX, UINT32_MAX, INT64_MAX, INT64_MIN};
    const uint64_t near[] = {old + 1, old - 1, old * 2, old / 2, old * 3, old * 8, old + 32, -old};
    return pick(m, 2) ? (int64_t)near[pick(m, COUNT(near))] : edges[pick(m, COUNT(edges))];
}

static bool change_number(mutant *m) {
    size_t first = pick(m, m->n_bytes);
    while (first < m->n_bytes && number_at(m, first).length == 0)
        first++;
    if (first == m->n_bytes)
        return false;
    char old[24], new[24];
    snprintf(old, sizeof old, "%.*s", STR_ARGS(number_at(m, first)));
    snprintf(new, sizeof new, "%" PRId64, another_number(m, strtoull(old, NULL, 10)));
    const bool is_everywhere = pick(m, 2);
    for (size_t at = m->n_bytes; at-- > 0;)
        if ((is_everywhere || at == first) && isdigit(m->data[at]) && str_is(number_at(m, at), old))
            replace(m, number_at(m, at), str_from(new));
    return true;
}

/* ---- Lines ---- */

static str some_line(mutant *m, str text) {
    const char *start = some_place_after(m, text, "\n").data;
    const char *end = start ? memchr(start, '\n', (size_t)(text.data + text.length - start)) : NULL;
    return end ? (str){start, (size_t)(end + 1 - start)} : (str){0};
}

static bool remove_line(mutant *m) {
    return replace(m, some_line(m, text_of(m)), str_from(""));
}

/* ---- JSON ---- */

/* That of some member. */
static str some_value(mutant *m, str text) {
    const char *start = some_place_after(m, text, "\":").data, *end = text.data + text.length;
    int depth = 0;
    bool is_in_string = false;
    for (const char *at = start; start && at < end; at++) {
        if (is_in_string && *at == '\\' && at + 1 < end)
            at++;
        else if (*at == '"')
            is_in_string = !is_in_string;
        else if (!is_in_string && depth == 0 && strchr(",]}", *at))
            return (str){start, (size_t)(at - start)};
        else if (!is_in_string)
            depth += (*at == '[' || *at == '{') - (*at == ']' || *at == '}');
    }
    return (str){0};
}

static str some_member(mutant *m, str text) {
    const str value = some_value(m, text);
    const char *start = value.data ? memrchr(text.data, '"', (size_t)(value.data - 2 - text.data)) : NULL;
    return start ? (str){start, (size_t)(value.data + value.length - start)} : (str){0};
}

static bool change_value(mutant *m) {
    static const char *const values[] = {"null",
                                         "true",
                                         "false",
                                         "0",
                                         "-1.5",
                                         "1e300",
                                         "\"\"",
                                         "\"\\u0000\"",
                                         "[]",
                                         "[null]",
                                         "[[]]",
                                         "{}",
                                         "[{}]",
                                         "[\"\",0]",
                                         "1e-320",
                                         "4294967296",
                                         "-18446744073709551617",
                                         "{\"\":0}",
                                         "{\"$ref\":\"#\"}"};
    const str old = some_value(m, text_of(m));
    return replace(m, old, pick(m, 2) ? some_value(m, text_of(m)) : str_from(values[pick(m, COUNT(values))]));
}

/* In an empty string, libFuzzer is likely to put a word of the dictionary. */
static bool change_string(mutant *m) {
    static const char *const openings[] = {"{\"", ",\"", ":\"", "[\""};
    const char *start = some_place_after(m, text_of(m), openings[pick(m, COUNT(openings))]).data;
    const char *end = start ? memchr(start, '"', m->n_bytes - (size_t)(start - text_of(m).data)) : NULL;
    if (!end || end - start > MAX_PIECE_BYTES)
        return false;
    const str old = {start, (size_t)(end - start)};
    char new[MAX_PIECE_BYTES];
    memcpy(new, old.data, old.length);
    const size_t length = LLVMFuzzerMutate((uint8_t *)new, pick(m, 2) ? old.length : 0, sizeof new);
    return replace(m, old, (str){new, length});
}

static bool add_member(mutant *m, str member) {
    const str after = some_value(m, text_of(m)), place = {after.data ? after.data + after.length : NULL, 0};
    return replace(m, place, member) && replace(m, place, str_from(","));
}

/* ---- What libFuzzer calls ---- */

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t n_bytes, size_t max_bytes, unsigned seed) {
    static bool (*const mutations[])(mutant *) = {change_number, change_number, change_value,
                                                  change_string, change_string, remove_line};
    mutant m = {data, n_bytes, max_bytes, seed};
    const size_t choice = pick(&m, COUNT(mutations) + 3);
    const bool is_done =
        n_bytes > 0 && n_bytes <= max_bytes && choice < COUNT(mutations) && mutations[choice](&m);
    return is_done ? m.n_bytes : LLVMFuzzerMutate(data, n_bytes, max_bytes);
}

/* Takes a member, a value or a line from the other input. */
size_t LLVMFuzzerCustomCrossOver(const uint8_t *data, size_t n_bytes, const uint8_t *other,
                                 size_t n_other_bytes, uint8_t *out, size_t max_bytes, unsigned seed) {
    if (n_bytes == 0 || n_bytes > max_bytes)
        return 0;
    mutant m = {memcpy(out, data, n_bytes), n_bytes, max_bytes, seed};
    const str donor = {(const char *)other, n_other_bytes};
    const size_t choice = pick(&m, 4);
    const str piece = choice < 2 ? some_member(&m, donor) : some_value(&m, donor);
    if (choice < 2 ? add_member(&m, piece) : choice == 2 && replace(&m, some_value(&m, text_of(&m)), piece))
        return m.n_bytes;
    const str line = some_line(&m, donor);
    return replace(&m, some_place_after(&m, text_of(&m), "\n"), line) ? m.n_bytes : 0;
}
