#include "fuzz/harness.h"

#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/utf8.h"

typedef struct made_file {
    struct made_file *next;
    test_path path;
} made_file;

static counting_allocator counter;
static arena scratch;
static made_file *made_files;
static bool shows_refusals;

const infer_allocator *const fuzz_allocator = &counter.hook;

void *scratch_memory(size_t count, size_t item_bytes) {
    void *memory = infer_arena_alloc(&scratch, count, item_bytes);
    assert_non_null(memory);
    return memory;
}

str scratch_copy(str text) {
    char *copy = scratch_memory(text.length, 1);
    if (text.length > 0)
        memcpy(copy, text.data, text.length);
    return (str){copy, text.length};
}

char *scratch_string(str text) {
    char *copy = scratch_memory(text.length + 1, 1);
    return memcpy(copy, text.data, text.length);
}

test_path put_file(const char *name, str contents) {
    made_file *file = scratch_memory(1, sizeof *file);
    *file = (made_file){made_files, scratch_path(name)};
    made_files = file;
    write_file(file->path.text, contents.data, contents.length);
    return file->path;
}

static void clear_scratch(void) {
    for (; made_files; made_files = made_files->next)
        remove(made_files->path.text);
    infer_arena_release(&scratch);
}

uint8_t take_byte(str *input) {
    uint8_t byte = 0;
    take_bytes(input, &byte, 1);
    return byte;
}

str take_part(str *input) {
    const str all = *input, separator = str_from("\n-8<-\n");
    const char *found = memmem(all.data, all.length, separator.data, separator.length);
    const size_t length = found ? (size_t)(found - all.data) : all.length;
    const size_t n_taken = found ? length + separator.length : length;
    *input = (str){all.data + n_taken, all.length - n_taken};
    return scratch_copy((str){all.data, length});
}

bool is_utf8(str text) {
    int32_t code_point = 0;
    for (size_t at = 0; at < text.length && code_point >= 0;)
        at += infer_utf8_decode(&code_point, text.data + at, text.length - at);
    return code_point >= 0;
}

void assert_same_text(str found, str expected) {
    if (!str_equal(found, expected))
        fail_msg("found \"%.*s\", expected \"%.*s\"", STR_ARGS(found), STR_ARGS(expected));
}

bool succeeded(infer_status status, infer_error *error) {
    if (status == INFER_OK)
        return true;
    const str message = {error->message, strnlen(error->message, sizeof error->message)};
    assert_int_equal(error->status, status);
    assert_in_range(message.length, 1, sizeof error->message - 1);
    if (!is_utf8(message) || strpbrk(message.data, "\r\n"))
        fail_msg("not one line of UTF-8: %s", message.data);
    if (shows_refusals)
        fprintf(stderr, "refused: %s\n", message.data);
    *error = (infer_error){0};
    return false;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): libFuzzer and AddressSanitizer choose these names. */
int LLVMFuzzerInitialize(const int *n_arguments, char ***arguments);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t n_bytes);

int LLVMFuzzerInitialize(const int *n_arguments, char ***arguments) {
    (void)n_arguments, (void)arguments;
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    shows_refusals = getenv("INFER_FUZZ_REFUSALS");
    counting_allocator_init(&counter);
    set_up_target();
    clear_scratch();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t n_bytes) {
    const size_t n_live = counter.n_live;
    fuzz_one((str){(const char *)data, n_bytes});
    clear_scratch();
    assert_int_equal(counter.n_live, n_live);
    return 0;
}

/* Both would otherwise take most of the time. */
__attribute__((visibility("default"))) const char *__asan_default_options(void) {
    return "malloc_context_size=2:quarantine_size_mb=16";
}

/* NOLINTEND(bugprone-reserved-identifier) */
