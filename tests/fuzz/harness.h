/* What the fuzz targets share. A property is checked with cmocka's assertions, which abort here. */
#ifndef INFER_TESTS_FUZZ_HARNESS_H
#define INFER_TESTS_FUZZ_HARNESS_H

#include "support/support.h"

#include "base/memory.h"

/* Each target defines these. The first runs once. */
void set_up_target(void);
void fuzz_one(str input);

/* Nothing that it gave during an input may be left at that input's end. */
extern const infer_allocator *const fuzz_allocator;

/* Zeroed memory with exact bounds, which lasts until the input's end. */
void *scratch_memory(size_t count, size_t item_bytes);
str scratch_copy(str text);
char *scratch_string(str text); /* with a NUL */

/* A scratch file, which lasts as long. */
test_path put_file(const char *name, str contents);

/* 0 once the input is used up. */
uint8_t take_byte(str *input);

/* A scratch copy of the input up to the next separator, which seeds.py knows too, or else of all of it. */
str take_part(str *input);

/* Whether the status is INFER_OK. If not, the error must hold it and one line of valid UTF-8, and is cleared
 * for the next call. */
bool succeeded(infer_status status, infer_error *error);

/* Likewise for a constructor, which must have given an object or NULL as its status says. */
#define CREATED(object, call, error)                                                                         \
    (succeeded(call, error) ? (assert_non_null(object), true) : (assert_null(object), false))

bool is_utf8(str text);
void assert_same_text(str found, str expected);

#endif
