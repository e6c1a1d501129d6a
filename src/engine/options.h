/* Structs that cross the API, whose size may be that of an older or a newer header. */
#ifndef INFER_ENGINE_OPTIONS_H
#define INFER_ENGINE_OPTIONS_H

#include "base/error.h"

/* Copies the caller's struct into ours. A shorter one, or NULL, is extended with zeros; a longer one is
 * refused unless the fields that we do not know are zero. */
infer_status infer_options_read(void *out, size_t size, const void *given, const char *name,
                                infer_error *error);

/* The other way: fills as much of the caller's struct as it has. */
infer_status infer_options_write(void *given, const void *ours, size_t size, const char *name,
                                 infer_error *error);

infer_status infer_options_check_range(const char *name, int64_t value, int64_t min, int64_t max,
                                       infer_error *error);

/* These refuse what only a later version could know. `highest_flag` is 0 if there is none yet. */
infer_status infer_options_check_constant(const char *name, int32_t value, int32_t highest,
                                          infer_error *error);
infer_status infer_options_check_reserved(const char *name, uint32_t reserved, infer_error *error);
infer_status infer_options_check_flags(const char *name, uint32_t flags, uint32_t highest_flag,
                                       infer_error *error);

#define REQUIRE_ARGUMENT(error, pointer)                                                                     \
    TRY((pointer) ? INFER_OK : FAIL(error, INFER_ERROR_ARGUMENT, "%s: %s is NULL", __func__, #pointer))

#endif
