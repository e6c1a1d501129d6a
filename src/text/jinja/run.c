#include "text/jinja/run.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdarg.h>
#include <stdio.h>

infer_status infer_jinja_protect(jinja *j, void (*body)(jinja *j, void *user), void *user) {
    if (setjmp(j->escape) == 0)
        body(j, user);
    json_decref(j->json);
    infer_arena_release(&j->arena);
    return j->status;
}

void infer_jinja_escape(jinja *j, infer_status status) {
    j->status = status;
    longjmp(j->escape, 1);
}

void infer_jinja_fail(jinja *j, const char *format, ...) {
    char cause[sizeof j->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    infer_jinja_escape(
        j, FAIL(j->error, INFER_ERROR_TEMPLATE, "chat template, line %" PRIu32 ": %s", j->line, cause));
}

void infer_jinja_unsupported(jinja *j, const char *what, ...) {
    char construct[sizeof j->error->message];
    va_list arguments;
    va_start(arguments, what);
    vsnprintf(construct, sizeof construct, what, arguments);
    va_end(arguments);
    j->is_final = true;
    infer_jinja_fail(j, "%s is not supported", construct);
}

void infer_jinja_fail_limit(jinja *j, uint64_t limit, const char *unit) {
    j->is_final = true;
    infer_jinja_fail(j, "exceeded the limit of %" PRIu64 " %s", limit, unit);
}

void *infer_jinja_alloc(jinja *j, size_t count, size_t item_bytes) {
    size_t limit = j->limits.memory_bytes;
    if (j->arena.n_bytes > limit || count > (limit - j->arena.n_bytes) / item_bytes)
        infer_jinja_fail_limit(j, limit, "bytes of memory");
    void *memory = infer_arena_alloc(&j->arena, count, item_bytes);
    if (!memory)
        infer_jinja_escape(j, FAIL_MEMORY(j->error, "the chat template"));
    return memory;
}
