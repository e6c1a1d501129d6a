/* Reporting failures. The code that finds a fault writes the message; callers pass the status up. */
#ifndef INFER_BASE_ERROR_H
#define INFER_BASE_ERROR_H

#include "infer.h"

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* `error` may be NULL. Control characters become spaces and invalid UTF-8 becomes '?', so names taken from a
 * file are safe to include. */
void infer_error_set(infer_error *error, infer_status status, const char *format, ...) PRINTF_LIKE(3);

/* Puts "context: " before the message of an error that is already set. */
void infer_error_prefix(infer_error *error, const char *format, ...) PRINTF_LIKE(2);

/* These are macros so that compilers and analyzers see which status results. */
#define FAIL(error, status, ...) (infer_error_set(error, status, __VA_ARGS__), status)
#define FAIL_MEMORY(error, what) FAIL(error, INFER_ERROR_MEMORY, "out of memory for %s", what)

/* Returns from the calling function unless `call` succeeds. */
#define TRY(call)                                                                                            \
    do {                                                                                                     \
        infer_status try_status = (call);                                                                    \
        if (try_status != INFER_OK)                                                                          \
            return try_status;                                                                               \
    } while (0)

#endif
