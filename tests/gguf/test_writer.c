/* The writer, against the bytes that the gguf package writes and through the reader. */
#include <stdio.h>

#include "base/error.h"
#include "base/memory.h"
#include "gguf/writer.h"
#include "support/support.h"

static infer_status write_copy(str_buffer *out, gguf_writer *writer, const gguf_file *file,
                               infer_error *error) {
    for (size_t i = 0; i < file->n_entries; i++)
        infer_gguf_set_entry(writer, &file->entries[i]);
    for (const gguf_tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++)
        infer_gguf_add_tensor(writer, t->name, t->type, t->n_dims, t->shape);
    TRY(infer_gguf_write_header(writer, infer_gguf_sink_buffer, out, error));
    for (const gguf_tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
        TRY(infer_gguf_write_data(writer, t->data, 3, error));
        TRY(infer_gguf_write_data(writer, (const char *)t->data + 3, t->n_bytes - 3, error));
    }
    return infer_gguf_write_end(writer, error);
}

static int open_sample(void **state) {
    return infer_gguf_open((gguf_file **)state, fixture_path("gguf/sample.gguf").text, NULL, NULL);
}

static int close_sample(void **state) {
    infer_gguf_close(*state);
    return 0;
}

static gguf_writer *new_writer(void) {
    gguf_writer *writer;
    assert_int_equal(infer_gguf_writer_create(&writer, NULL, NULL), INFER_OK);
    return writer;
}

/* Writes and frees the writer, and opens the result. */
static gguf_file *reopen(gguf_writer *writer, const gguf_file *sample) {
    str_buffer bytes = {0};
    gguf_file *file;
    infer_error error;
    assert_ok(write_copy(&bytes, writer, sample, &error), error);
    write_file(scratch_path("copy.gguf").text, bytes.data, bytes.length);
    assert_ok(infer_gguf_open(&file, scratch_path("copy.gguf").text, NULL, &error), error);
    infer_str_release(&bytes);
    infer_gguf_writer_free(writer);
    return file;
}

static void writes_the_bytes_of_the_gguf_package(void **state) {
    infer_gguf_close(reopen(new_writer(), *state));
    str_buffer expected = read_file(fixture_path("gguf/sample.gguf").text);
    str_buffer found = read_file(scratch_path("copy.gguf").text);
    assert_int_equal(found.length, expected.length);
    assert_memory_equal(found.data, expected.data, expected.length);
    infer_str_release(&expected);
    infer_str_release(&found);
}

static void any_alignment_round_trips(void **state) {
    const gguf_file *sample = *state;
    const uint32_t alignments[] = {1, 4, 8, 24, 64, 4096};
    for (size_t a = 0; a < COUNT(alignments); a++) {
        gguf_writer *writer = new_writer();
        infer_gguf_set_u32(writer, "general.alignment", alignments[a]);
        gguf_file *file = reopen(writer, sample);
        assert_int_equal(file->file_bytes % alignments[a], 0);
        for (size_t i = 0; i < sample->n_tensors; i++)
            assert_memory_equal(file->tensors[i].data, sample->tensors[i].data, sample->tensors[i].n_bytes);
        infer_gguf_close(file);
    }
}

static void many_keys_are_copied_replaced_and_found(void **state) {
    gguf_writer *writer = new_writer();
    char key[16];
    for (uint32_t i = 0; i < 2000; i++) {
        snprintf(key, sizeof key, "k%u", i * 7 % 1000);
        infer_gguf_set_u32(writer, key, i < 1000 ? 0 : i * 7 % 1000);
    }
    infer_gguf_set_array(writer, "none", GGUF_STRING, NULL, 0);
    gguf_file *file = reopen(writer, *state);
    for (int32_t i = 0; i < 1000; i++) {
        int32_t value = -1;
        snprintf(key, sizeof key, "k%d", i);
        assert_int_equal(infer_gguf_get_int(&value, file, key, 0, 999, NULL), INFER_OK);
        assert_int_equal(value, i);
    }
    assert_int_equal(infer_gguf_find(file, "none")->n_items, 0);
    infer_gguf_close(file);
}

static void assert_write_fails(gguf_writer *writer, const gguf_file *sample, const char *cause) {
    str_buffer bytes = {0};
    infer_error error;
    assert_int_not_equal(write_copy(&bytes, writer, sample, &error), INFER_OK);
    assert_contains(error.message, cause);
    infer_str_release(&bytes);
    infer_gguf_writer_free(writer);
}

static void refuses_what_the_reader_would(void **state) {
    const struct {
        const char *name, *cause;
        tensor_type type;
    } tensors[] = {
        {"cube", "the tensor cube occurs twice", TYPE_F32},
        {"odd", "odd: rows of 33 weights", TYPE_Q4_0},
        {"0123456789012345678901234567890123456789012345678901234567890123", "63 bytes", TYPE_F32},
        {"extra", "incomplete", TYPE_F32},
    };
    for (size_t i = 0; i < COUNT(tensors); i++) {
        gguf_writer *writer = new_writer();
        infer_gguf_add_tensor(writer, tensors[i].name, infer_type_info(tensors[i].type), 1, (int64_t[]){33});
        assert_write_fails(writer, *state, tensors[i].cause);
    }
    const uint32_t alignments[] = {0, 12};
    for (size_t i = 0; i < COUNT(alignments); i++) {
        gguf_writer *writer = new_writer();
        infer_gguf_set_u32(writer, "general.alignment", alignments[i]);
        assert_write_fails(writer, *state, "general.alignment");
    }
    gguf_writer *writer = new_writer();
    assert_int_equal(infer_gguf_write_data(writer, "x", 1, NULL), INFER_ERROR_ARGUMENT);
    assert_write_fails(writer, *state, "no tensor");
}

static infer_status copy_sample(const infer_allocator *allocator, void *sample) {
    static const char large[1 << 16]; /* makes the arena allocate again */
    gguf_writer *writer;
    TRY(infer_gguf_writer_create(&writer, allocator, NULL));
    infer_gguf_set_string(writer, "large", (str){large, sizeof large});
    str_buffer bytes = {allocator};
    infer_status status = write_copy(&bytes, writer, sample, NULL);
    infer_str_release(&bytes);
    infer_gguf_writer_free(writer);
    return status;
}

static void survives_allocation_failures(void **state) {
    sweep_allocation_failures(copy_sample, *state);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(writes_the_bytes_of_the_gguf_package),
        cmocka_unit_test(any_alignment_round_trips),
        cmocka_unit_test(many_keys_are_copied_replaced_and_found),
        cmocka_unit_test(refuses_what_the_reader_would),
        cmocka_unit_test(survives_allocation_failures),
    };
    return cmocka_run_group_tests(tests, open_sample, close_sample);
}
