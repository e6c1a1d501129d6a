/* One run of the Jinja interpreter: its memory, its limits and its way out.
 *
 * All that a run allocates lives in one arena until the run ends. So a failure has nothing to clean up, and
 * jumps straight back to infer_jinja_protect: no other function of the interpreter returns a status. */
#ifndef INFER_TEXT_JINJA_RUN_H
#define INFER_TEXT_JINJA_RUN_H

#include <setjmp.h>

#include "base/error.h"
#include "base/memory.h"

enum {
    /* Counts recursion of every kind together, so that the interpreter fits a 256 KB stack. */
    JINJA_MAX_DEPTH = 400,
    JINJA_BYTES_PER_STEP = 32 /* copied, compared or searched */
};

typedef struct jinja_limits {
    uint64_t n_steps; /* a step is about the work of evaluating one node */
    size_t memory_bytes;
    uint32_t string_bytes; /* of any one string, the output included; at most 1 GB */
} jinja_limits;

/* Start from {.arena.allocator, .error, .limits, .unix_time}. */
typedef struct jinja {
    arena arena;
    infer_error *error;
    jinja_limits limits;
    int64_t unix_time;

    uint64_t n_steps;
    int depth;
    uint32_t line; /* of the template, for messages */
    bool is_final; /* the fault is a limit or a gap of this interpreter, where jinja2 might have gone on */
    infer_status status;
    jmp_buf escape;
    struct json_t *json;            /* the one thing held outside the arena, while it is being converted */
    struct dict *pending_arguments; /* a stack, for the calls whose arguments are being evaluated */
    struct scope *spare_scopes;
} jinja;

/* Calls `body`, then releases all the run's memory, whether it returned or failed. */
infer_status infer_jinja_protect(jinja *j, void (*body)(jinja *j, void *user), void *user);

/* Ends the run with an error that is already set, as in infer_jinja_escape(j, FAIL(j->error, ...)). */
_Noreturn void infer_jinja_escape(jinja *j, infer_status status);

/* These end the run with a fault of the template's current line. The last two are final. */
_Noreturn void infer_jinja_fail(jinja *j, const char *format, ...) PRINTF_LIKE(2);
_Noreturn void infer_jinja_unsupported(jinja *j, const char *what, ...) PRINTF_LIKE(2);
_Noreturn void infer_jinja_fail_limit(jinja *j, uint64_t limit, const char *unit);

/* Zeroed. */
void *infer_jinja_alloc(jinja *j, size_t count, size_t item_bytes) __attribute__((returns_nonnull));

static inline void spend(jinja *j, uint64_t n_steps) {
    j->n_steps += n_steps;
    if (j->n_steps > j->limits.n_steps)
        infer_jinja_fail_limit(j, j->limits.n_steps, "steps");
}

static inline void spend_bytes(jinja *j, size_t n_bytes) {
    spend(j, 1 + n_bytes / JINJA_BYTES_PER_STEP);
}

/* Every cycle of recursion passes through this pair. */
static inline void descend(jinja *j) {
    spend(j, 1);
    if (++j->depth > JINJA_MAX_DEPTH)
        infer_jinja_fail_limit(j, JINJA_MAX_DEPTH, "levels of nesting");
}

static inline void ascend(jinja *j) {
    j->depth--;
}

#endif
