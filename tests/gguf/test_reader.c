/* The reader, on the files of make_fixtures.py and on damaged copies of them. */
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "gguf/gguf.h"
#include "support/support.h"

#define SAMPLE "gguf/sample.gguf"

/* A copy, unlike a mapping, ends where the address sanitizer can see it. */
static const gguf_options as_copy = {.no_mmap = true};

static gguf_file *open_path(const char *path, const gguf_options *options) {
    gguf_file *file;
    infer_error error;
    assert_ok(infer_gguf_open(&file, path, options, &error), error);
    return file;
}

static infer_error assert_refused(const char *path, infer_status status, const char *cause) {
    gguf_file *file;
    infer_error error;
    assert_int_equal(infer_gguf_open(&file, path, &as_copy, &error), status);
    assert_null(file);
    assert_true(str_starts_with(str_from(error.message), str_from(path)));
    assert_contains(error.message, cause);
    return error;
}

static test_path write_scratch(const void *bytes, size_t n_bytes) {
    test_path path = scratch_path("model.gguf");
    unlink(path.text); /* overwriting makes some file systems wait for the disk */
    write_file(path.text, bytes, n_bytes);
    return path;
}

/* The position just after the first occurrence of `text`. */
static size_t after(const str_buffer *bytes, const char *text) {
    const char *found = memmem(bytes->data, bytes->length, text, strlen(text));
    assert_non_null(found);
    return (size_t)(found - bytes->data) + strlen(text);
}

static void check_tensors(const gguf_file *file) {
    assert_int_equal(file->n_tensors, 3);
    const gguf_tensor *cube = infer_gguf_find_tensor(file, "cube"),
                      *blocks = infer_gguf_find_tensor(file, "blocks");
    assert_int_equal(cube->n_dims, 3);
    assert_memory_equal(cube->shape, ((int64_t[]){4, 3, 2, 1}), sizeof cube->shape);
    float values[24];
    infer_decode_row(values, cube->type, cube->data, COUNT(values));
    for (int i = 0; i < 24; i++)
        assert_true(values[i] == (float)i);
    assert_string_equal(blocks->type->name, "Q8_0");
    assert_int_equal(blocks->n_bytes, 68);
    assert_int_equal(((const uint8_t *)blocks->data)[67], 67);
    assert_null(infer_gguf_find_tensor(file, "cub"));
}

static void reads_every_kind_of_value(void **state) {
    (void)state;
    gguf_file *file = open_path(fixture_path(SAMPLE).text, NULL);
    const struct {
        const char *key;
        int64_t value;
    } integers[] = {{"u8", 200},         {"i8", -100},         {"u16", 60000},        {"i16", -30000},
                    {"u32", 4000000000}, {"i32", -2000000000}, {"i64", -(1LL << 40)}, {"bool", 1}};
    int64_t integer;
    double real;
    for (size_t i = 0; i < COUNT(integers); i++) {
        const gguf_entry *entry = infer_gguf_find(file, integers[i].key);
        assert_true(infer_gguf_item_int(&integer, entry, 0) && integer == integers[i].value);
        assert_true(infer_gguf_item_float(&real, entry, 0) && real == (double)integers[i].value);
    }
    assert_false(infer_gguf_item_int(&integer, infer_gguf_find(file, "u64"), 0));
    assert_true(infer_gguf_item_float(&real, infer_gguf_find(file, "f64"), 0) && real == 1e300);
    assert_true(infer_gguf_item_int(&integer, infer_gguf_find(file, "numbers"), 1) && integer == -2);
    const gguf_entry *words = infer_gguf_find(file, "words");
    assert_true(words->is_array && words->n_items == 3 && words->strings[1].length == 0);
    assert_true(str_equal(words->strings[2], (str){"b\0c", 3}));

    infer_gguf_discard_all(file);
    check_tensors(file);
    infer_gguf_close(file);
}

static void getters_check_kind_and_range(void **state) {
    (void)state;
    gguf_file *file = open_path(fixture_path(SAMPLE).text, NULL);
    infer_error error;
    int32_t integer = 7;
    float real = 0;
    bool truth = false;
    str text = {0};
    assert_ok(infer_gguf_get_int(&integer, file, "absent", 0, 1, &error), error);
    assert_int_equal(integer, 7);
    assert_ok(infer_gguf_get_int(&integer, file, "u8", 200, 200, &error), error);
    assert_ok(infer_gguf_get_float(&real, file, "f32", &error), error);
    assert_ok(infer_gguf_get_bool(&truth, file, "i16", &error), error);
    assert_ok(infer_gguf_get_string(&text, file, "text", &error), error);
    assert_true(integer == 200 && real == 0.25f && truth && str_is(text, "héllo"));

    assert_int_equal(infer_gguf_get_int(&integer, file, "u8", 0, 199, &error), INFER_ERROR_FORMAT);
    assert_string_equal(error.message, "u8: expected 0 to 199, found 200");
    const char *not_int32[] = {"u32", "u64", "i64", "f32", "text", "numbers"};
    for (size_t i = 0; i < COUNT(not_int32); i++) {
        assert_int_equal(infer_gguf_get_int(&integer, file, not_int32[i], INT32_MIN, INT32_MAX, &error),
                         INFER_ERROR_FORMAT);
        assert_contains(error.message, not_int32[i]);
    }
    assert_int_equal(infer_gguf_get_float(&real, file, "f64", NULL), INFER_ERROR_FORMAT);
    assert_int_equal(infer_gguf_get_bool(&truth, file, "text", NULL), INFER_ERROR_FORMAT);
    assert_int_equal(infer_gguf_get_string(&text, file, "words", NULL), INFER_ERROR_FORMAT);
    infer_gguf_close(file);
}

static const char *const overrides[] = {"u8=int:1",        "u8=int:-5",      "new=float:1e-5",
                                        "bool=bool:false", "text=str:a=b:c", "big=int:5000000000"};

static void overrides_replace_and_add(void **state) {
    (void)state;
    test_path path = fixture_path(SAMPLE);
    gguf_file *file =
        open_path(path.text, &(gguf_options){.overrides = overrides, .n_overrides = COUNT(overrides)});
    int64_t integer;
    double real;
    assert_int_equal(file->n_entries, 15 + 2);
    assert_true(infer_gguf_item_int(&integer, infer_gguf_find(file, "u8"), 0) && integer == -5);
    assert_true(infer_gguf_item_int(&integer, infer_gguf_find(file, "big"), 0) && integer == 5000000000);
    assert_true(infer_gguf_item_int(&integer, infer_gguf_find(file, "bool"), 0) && integer == 0);
    assert_true(infer_gguf_item_float(&real, infer_gguf_find(file, "new"), 0) && real == 1e-5f);
    assert_true(str_is(infer_gguf_find(file, "text")->strings[0], "a=b:c"));
    infer_gguf_close(file);

    const char *bad[] = {
        "k",         "k=1",         "=int:1",       "k=int:",  "k=int:1x", "k=int:99999999999999999999",
        "k=float:,", "k=float:inf", "k=bool:maybe", "k=list:1"};
    for (size_t i = 0; i < COUNT(bad); i++) {
        infer_error error;
        gguf_options options = {.overrides = &bad[i], .n_overrides = 1};
        assert_int_equal(infer_gguf_open(&file, path.text, &options, &error), INFER_ERROR_ARGUMENT);
        assert_contains(error.message, bad[i]);
    }
}

static void names_what_a_file_is_instead(void **state) {
    (void)state;
#define BYTES(text)                                                                                          \
    { text, sizeof(text) - 1 }
    const struct {
        str bytes;
        const char *cause;
    } cases[] = {
        {BYTES(""), "empty"},
        {BYTES("<!DOCTYPE html>"), "HTML"},
        {BYTES("\xEF\xBB\xBF\r\n  <html>"), "HTML"},
        {BYTES("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"), "Git LFS pointer"},
        {BYTES("{\"error\": \"Invalid credentials\"}"), "JSON"},
        {BYTES("<\0\0\0\0\0\0\0{\"a\""), "safetensors"},
        {BYTES("tjgg\3\0\0\0"), "old GGML"},
        {BYTES("PK\3\4...."), "zip"},
        {BYTES("\x1F\x8B\x08"), "compressed"},
        {BYTES("\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"), "zeros"},
        {BYTES("Entry not found"), "not a GGUF file"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_refused(write_scratch(cases[i].bytes.data, cases[i].bytes.length).text, INFER_ERROR_FORMAT,
                       cases[i].cause);
    assert_refused(fixture_path("gguf/big-endian.gguf").text, INFER_ERROR_UNSUPPORTED, "big-endian");
    assert_refused(fixture_path("gguf").text, INFER_ERROR_IO, "directory");
    assert_refused(scratch_path("absent").text, INFER_ERROR_IO, "No such file");
    assert_int_equal(mkfifo(scratch_path("pipe").text, 0600), 0);
    assert_refused(scratch_path("pipe").text, INFER_ERROR_IO, "pipe");
}

static void names_each_kind_of_damage(void **state) {
    (void)state;
    /* After the name "cube" come n_dims at 0, the shape at 4, the type at 28 and the offset at 32. */
    const struct {
        const char *anchor;
        int offset, n_bytes;
        uint64_t value;
        infer_status status;
        const char *cause;
    } cases[] = {
        {"GGUF", 0, 4, 1, INFER_ERROR_UNSUPPORTED, "version 1"},
        {"GGUF", 0, 4, 4, INFER_ERROR_UNSUPPORTED, "version 4"},
        {"GGUF", 4, 8, UINT64_MAX, INFER_ERROR_FORMAT, "tensors, and the limit"},
        {"GGUF", 12, 8, 1 << 20, INFER_ERROR_FORMAT, "keys, and the limit"},
        {"text", 0, 4, 13, INFER_ERROR_FORMAT, "text has the unknown value type 13"},
        {"text", 4, 8, UINT64_MAX - 7, INFER_ERROR_FORMAT, "corrupt"},
        {"numbers", 4, 4, GGUF_ARRAY, INFER_ERROR_UNSUPPORTED, "arrays of arrays"},
        {"numbers", 8, 8, 1ULL << 62, INFER_ERROR_FORMAT, "array items"},
        {"i16", -3, 1, 'u', INFER_ERROR_FORMAT, "the key u16 occurs twice"},
        {"vector", -6, 6, 0x736B636F6C62, INFER_ERROR_FORMAT, "the tensor blocks occurs twice"},
        {"cube", -1, 1, 0, INFER_ERROR_FORMAT, "NUL"},
        {"cube", -12, 8, 64, INFER_ERROR_FORMAT, "more than 63 bytes"},
        {"cube", 0, 4, 5, INFER_ERROR_FORMAT, "cube has 5 dimensions"},
        {"cube", 12, 8, 0, INFER_ERROR_FORMAT, "cube: dimension 1"},
        {"cube", 12, 8, 1ULL << 62, INFER_ERROR_FORMAT, "cube: dimension 1"},
        {"cube", 20, 8, UINT64_MAX, INFER_ERROR_FORMAT, "cube: dimension 2"},
        {"cube", 28, 4, TYPE_Q4_K, INFER_ERROR_FORMAT, "cube: rows of 4 weights cannot be Q4_K"},
        {"cube", 28, 4, 31, INFER_ERROR_UNSUPPORTED, "cube has the retired tensor type 31"},
        {"cube", 28, 4, 133, INFER_ERROR_UNSUPPORTED, "cube has the unknown tensor type 133"},
        {"cube", 32, 8, 33, INFER_ERROR_FORMAT, "alignment"},
        {"cube", 32, 8, 64, INFER_ERROR_FORMAT, "cube and blocks overlap"},
        {"cube", 32, 8, 4096, INFER_ERROR_FORMAT, "cube lies outside the file"},
        {"cube", 32, 8, UINT64_MAX - 31, INFER_ERROR_FORMAT, "cube lies outside the file"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        str_buffer bytes = read_file(fixture_path(SAMPLE).text);
        memcpy(bytes.data + after(&bytes, cases[i].anchor) + cases[i].offset, &cases[i].value,
               (size_t)cases[i].n_bytes);
        assert_refused(write_scratch(bytes.data, bytes.length).text, cases[i].status, cases[i].cause);
        infer_str_release(&bytes);
    }
}

static void takes_version_2_and_files_without_padding(void **state) {
    (void)state;
    str_buffer bytes = read_file(fixture_path(SAMPLE).text);
    bytes.data[4] = 2;
    gguf_file *file = open_path(write_scratch(bytes.data, bytes.length - (96 - 68)).text, &as_copy);
    assert_int_equal(file->version, 2);
    check_tensors(file);
    infer_gguf_close(file);

    bytes.data[8] = 0; /* no tensors */
    size_t header_bytes = after(&bytes, "vector") - strlen("vector") - 8;
    assert_int_not_equal(header_bytes % GGUF_DEFAULT_ALIGNMENT, 0);
    file = open_path(write_scratch(bytes.data, header_bytes).text, &as_copy);
    assert_int_equal(file->n_entries, 15);
    infer_gguf_close(file);
    infer_str_release(&bytes);
}

static void every_cut_is_reported_with_the_size(void **state) {
    (void)state;
    str_buffer bytes = read_file(fixture_path(SAMPLE).text);
    size_t n_needed = bytes.length - (96 - 68), header_bytes = after(&bytes, "blocks") + 32;
    for (size_t length = 1; length < n_needed; length++) {
        infer_error error =
            assert_refused(write_scratch(bytes.data, length).text, INFER_ERROR_FORMAT, "cut short");
        char sizes[64];
        if (length < header_bytes)
            snprintf(sizes, sizeof sizes, "it has %zu bytes", length);
        else
            snprintf(sizes, sizeof sizes, "expected %zu bytes, found %zu", n_needed, length);
        assert_contains(error.message, sizes);
    }
    infer_str_release(&bytes);
}

/* Reads all that the file describes, for the address sanitizer to check. */
static void touch_everything(const gguf_file *file) {
    str_buffer copy = {0};
    for (const gguf_entry *entry = file->entries; entry < file->entries + file->n_entries; entry++) {
        assert_true(infer_str_append(&copy, entry->key.data, entry->key.length));
        double real;
        for (size_t i = 0; i < entry->n_items; i++)
            assert_true(infer_gguf_item_float(&real, entry, i) ||
                        infer_str_append(&copy, entry->strings[i].data, entry->strings[i].length));
    }
    for (const gguf_tensor *tensor = file->tensors; tensor < file->tensors + file->n_tensors; tensor++) {
        assert_ptr_equal(infer_gguf_find_tensor(file, tensor->name), tensor);
        assert_true(infer_str_append(&copy, tensor->data, tensor->n_bytes));
    }
    infer_str_release(&copy);
}

static void any_changed_byte_is_safe(void **state) {
    (void)state;
    str_buffer bytes = read_file(fixture_path(SAMPLE).text);
    const uint8_t flips[] = {1, 2, 4, 8, 16, 32, 64, 128, 255};
    for (size_t at = 0, end = after(&bytes, "blocks") + 32; at < end; at++) {
        for (size_t i = 0; i < COUNT(flips); i++) {
            ((uint8_t *)bytes.data)[at] ^= flips[i];
            gguf_file *file;
            infer_status status =
                infer_gguf_open(&file, write_scratch(bytes.data, bytes.length).text, &as_copy, NULL);
            if (status == INFER_OK)
                touch_everything(file);
            else
                assert_true(status == INFER_ERROR_FORMAT || status == INFER_ERROR_UNSUPPORTED);
            infer_gguf_close(file);
            ((uint8_t *)bytes.data)[at] ^= flips[i];
        }
    }
    infer_str_release(&bytes);
}

/* ---- Split files ---- */

static test_path part_path(test_path (*in_folder)(const char *), const char *stem, int part) {
    char name[64];
    snprintf(name, sizeof name, "%s-%05d-of-00003.gguf", stem, part);
    return in_folder(name);
}

/* Copies part `from` as part `to`, with the low byte of a split key changed unless `key` is NULL. */
static test_path copy_part(int to, int from, const char *key, char value) {
    str_buffer bytes = read_file(part_path(fixture_path, "gguf/split", from).text);
    if (key)
        bytes.data[after(&bytes, key) + 4] = value;
    test_path path = part_path(scratch_path, "copy", to);
    write_file(path.text, bytes.data, bytes.length);
    infer_str_release(&bytes);
    return path;
}

static void joins_the_parts_of_a_split_model(void **state) {
    (void)state;
    gguf_file *file = open_path(part_path(fixture_path, "gguf/split", 1).text, NULL);
    assert_int_equal(file->n_parts, 3);
    assert_string_equal(file->part_paths[2], part_path(fixture_path, "gguf/split", 3).text);
    assert_non_null(infer_gguf_find(file, "text"));
    check_tensors(file);
    infer_gguf_close(file);
}

static void names_the_part_at_fault(void **state) {
    (void)state;
    test_path first = copy_part(1, 1, NULL, 0), second = copy_part(2, 2, NULL, 0);
    assert_refused(second.text, INFER_ERROR_FORMAT, "name the first part, copy-00001-of-00003.gguf");
    assert_refused(first.text, INFER_ERROR_IO, "copy-00003-of-00003.gguf: cannot open");
    copy_part(3, 2, NULL, 0);
    assert_refused(first.text, INFER_ERROR_FORMAT, "copy-00003-of-00003.gguf: calls itself part 2 of 3");
    copy_part(3, 3, "split.tensors.count", 9);
    assert_refused(first.text, INFER_ERROR_FORMAT,
                   "copy-00003-of-00003.gguf: belongs to a model of 9 tensors");
    copy_part(3, 2, "split.no", 2);
    assert_refused(first.text, INFER_ERROR_FORMAT, "should hold 3 tensors, but hold 4");
    assert_int_equal(truncate(second.text, 100), 0);
    assert_refused(first.text, INFER_ERROR_FORMAT, "copy-00002-of-00003.gguf: the file is cut short");

    test_path renamed = scratch_path("renamed.gguf");
    assert_int_equal(rename(first.text, renamed.text), 0);
    assert_refused(renamed.text, INFER_ERROR_FORMAT, "NAME-00001-of-00003.gguf");
    /* Merging leaves the keys behind, with a count of 0. */
    infer_gguf_close(open_path(copy_part(1, 1, "split.count", 0).text, NULL));
}

static infer_status open_split_model(const infer_allocator *allocator, void *user) {
    (void)user;
    gguf_file *file;
    gguf_options options = {allocator, true, overrides, COUNT(overrides)};
    infer_status status =
        infer_gguf_open(&file, part_path(fixture_path, "gguf/split", 1).text, &options, NULL);
    infer_gguf_close(file);
    return status;
}

static void survives_allocation_failures(void **state) {
    (void)state;
    sweep_allocation_failures(open_split_model, NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_every_kind_of_value),
        cmocka_unit_test(getters_check_kind_and_range),
        cmocka_unit_test(overrides_replace_and_add),
        cmocka_unit_test(names_what_a_file_is_instead),
        cmocka_unit_test(names_each_kind_of_damage),
        cmocka_unit_test(takes_version_2_and_files_without_padding),
        cmocka_unit_test(every_cut_is_reported_with_the_size),
        cmocka_unit_test(any_changed_byte_is_safe),
        cmocka_unit_test(joins_the_parts_of_a_split_model),
        cmocka_unit_test(names_the_part_at_fault),
        cmocka_unit_test(survives_allocation_failures),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
