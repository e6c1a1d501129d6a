/* The safetensors reader, on files spelled out here. */
#include <unistd.h>

#include "base/memory.h"
#include "common/import/safetensors.h"
#include "support/support.h"

#define SINGLE "model.safetensors"
#define INDEX  "model.safetensors.index.json"
#define TENSOR(name, dtype, shape, offsets)                                                                  \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":[" shape "],\"data_offsets\":[" offsets "]}"
#define HALVES TENSOR("halves", "F16", "2,1", "0,4")
#define OTHERS                                                                                               \
    TENSOR("brains", "BF16", "2", "4,8")                                                                     \
    "," TENSOR("float", "F32", "", "8,12") "," TENSOR("mask", "BOOL", "1", "12,13")

/* 1 and -2 as F16, the same as BF16, 0.5 as F32, and a bool. */
static const char data[] = "\x00\x3C\x00\xC0\x80\x3F\x00\xC0\x00\x00\x00\x3F\x01";

static int n_discards;
static str discarded;

/* The linker gives the reader this in place of infer_file_discard. */
void note_discard(const void *file, const char *first, size_t n_bytes) __asm__("__wrap_infer_file_discard");

void note_discard(const void *file, const char *first, size_t n_bytes) {
    (void)file;
    n_discards++;
    discarded = (str){first, n_bytes};
}

static size_t write_shard(const char *name, const char *header) {
    str_buffer bytes = {0};
    uint64_t length = strlen(header);
    assert_true(infer_str_append(&bytes, (const char *)&length, sizeof length) &&
                infer_str_append(&bytes, header, length) && infer_str_append(&bytes, data, sizeof data - 1));
    write_file(scratch_path(name).text, bytes.data, bytes.length);
    length = bytes.length;
    infer_str_release(&bytes);
    return length;
}

static void write_text(const char *name, const char *text) {
    write_file(scratch_path(name).text, text, strlen(text));
}

static void assert_refused(const char *cause) {
    safetensors *checkpoint;
    infer_error error;
    assert_int_not_equal(infer_safetensors_open(&checkpoint, scratch_path("").text, &error), INFER_OK);
    assert_null(checkpoint);
    assert_contains(error.message, cause);
}

static void check_contents(void) {
    safetensors *checkpoint;
    infer_error error;
    assert_ok(infer_safetensors_open(&checkpoint, scratch_path("").text, &error), error);
    assert_int_equal(checkpoint->n_tensors, 4);
    const safetensor *halves = infer_safetensors_find(checkpoint, "halves");
    assert_true(halves->n_dims == 2 && halves->shape[0] == 2 && halves->shape[1] == 1);
    float values[4];
    assert_ok(infer_safetensors_read(values, halves, 1, 1, &error), error);
    n_discards = 0;
    infer_safetensors_discard(checkpoint, halves);
    assert_int_equal(n_discards, 1); /* however many shards there are */
    assert_true((uintptr_t)halves->data - (uintptr_t)discarded.data < discarded.length);
    assert_ok(infer_safetensors_read(values + 1, infer_safetensors_find(checkpoint, "brains"), 0, 2, &error),
              error);
    assert_ok(infer_safetensors_read(values + 3, infer_safetensors_find(checkpoint, "float"), 0, 1, &error),
              error);
    assert_memory_equal(values, ((float[]){-2, 1, -2, 0.5f}), sizeof values);

    assert_int_equal(infer_safetensors_read(values, halves, 1, 2, NULL), INFER_ERROR_FORMAT);
    assert_int_equal(infer_safetensors_read(values, infer_safetensors_find(checkpoint, "mask"), 0, 1, &error),
                     INFER_ERROR_UNSUPPORTED);
    assert_contains(error.message, "mask has the dtype BOOL");
    assert_null(infer_safetensors_find(checkpoint, "absent"));
    infer_safetensors_close(checkpoint);
}

static void reads_one_file_and_refuses_every_cut(void **state) {
    (void)state;
    size_t length = write_shard(SINGLE, "{\"__metadata__\":{\"format\":\"pt\"}," HALVES "," OTHERS "}  ");
    check_contents();
    while (length-- > 0) {
        assert_int_equal(truncate(scratch_path(SINGLE).text, (off_t)length), 0);
        assert_refused("cut short");
    }
}

static void names_each_fault_of_a_file(void **state) {
    (void)state;
    const char *cases[][2] = {
        {"{" TENSOR("t", "F32", "2", "0,4") "}", "t has 4 bytes"},
        {"{" TENSOR("t", "F32", "4611686018427387905", "0,4") "}", "t has 4 bytes"},
        {"{" TENSOR("t", "F32", "4294967296,4294967296", "0,0") "}", "t has no valid"},
        {"{" TENSOR("t", "F32", "-1,-1", "0,4") "}", "t has no valid"},
        {"{" TENSOR("t", "F32", "1,1,1,1,1,1,1,1,1", "0,4") "}", "t has no valid"},
        {"{" TENSOR("t", "F32", "1", "4,0") "}", "t has no valid"},
        {"{" TENSOR("t", "F32", "1", "-4,0") "}", "t has no valid"},
        {"{\"t\":7}", "t has no valid"},
        {"{" HALVES "," HALVES "}", "duplicate"},
        {"[]", "not a JSON object"},
        {"{}", "no tensors"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        write_shard(SINGLE, cases[i][0]);
        assert_refused(cases[i][1]);
    }
    write_text(SINGLE, "version https://git-lfs.github.com/spec/v1\n");
    assert_refused("Git LFS pointer");
    write_text(SINGLE, "<!DOCTYPE html>");
    assert_refused("HTML");
}

static void joins_shards(void **state) {
    (void)state;
    unlink(scratch_path(SINGLE).text);
    write_text("pytorch_model.bin", "");
    assert_refused("save the model as safetensors");
    write_text(INDEX, "{\"weight_map\":{\"halves\":\"one\",\"brains\":\"two\",\"float\":\"two\"}}");
    write_shard("one", "{" HALVES "}");
    assert_refused("two: cannot open");
    write_shard("two", "{" TENSOR("halves", "F32", "", "8,12") "," OTHERS "}");
    check_contents();
    write_shard("one", "{}");
    assert_refused("one: lacks halves");
    write_shard("one", "{" HALVES "," OTHERS "}");
    assert_refused("mask is in two shards");
    write_text(INDEX, "{\"weight_map\":{\"halves\":\"../one\"}}");
    assert_refused("not the name of a file in the folder");
    write_text(INDEX, "{}");
    assert_refused("weight_map");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_one_file_and_refuses_every_cut),
        cmocka_unit_test(names_each_fault_of_a_file),
        cmocka_unit_test(joins_shards),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
