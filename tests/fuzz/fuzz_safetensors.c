/* The folder of a checkpoint or an adapter. An input is what to import, a number that chooses a vocabulary's
 * size or an adapter's model, and then files, each as its name, a newline and its contents. For a
 * repository's listing, a tag and the hub's answers take their place. */
#include "fuzz/harness.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/hub/choice.h"
#include "common/import/adapter.h"
#include "common/import/import.h"
#include "common/import/vocab.h"
#include "common/json_file.h"
#include "engine/host.h"
#include "text/tokenizer.h"

enum {
    MAX_DATA_BYTES = 5 << 20,
    MAX_ROW_VALUES = 1 << 16
};

typedef enum subject {
    CHECKPOINT,
    VOCABULARY,
    ADAPTER,
    LISTING,
    N_SUBJECTS
} subject;

static const char *const base_names[] = {"qwen3",         "gpt2",         "phi3",  "qwen35",
                                         "gemma3-vision", "deepseek2-v3", "gemma3"};
static gguf_file *bases[COUNT(base_names)];

void set_up_target(void) {
    infer_error error;
    assert_int_equal(mkdir(scratch_path("1_Pooling").text, 0700), 0);
    for (size_t i = 0; i < COUNT(bases); i++)
        assert_ok(infer_gguf_open(&bases[i], tiny_model_path(base_names[i]).text, NULL, &error), error);
}

/* ---- The folder ---- */

static json_int_t count_bytes(const json_t *tensor) {
    const json_t *shape = json_object_get(tensor, "shape");
    const char *dtype = json_string_value(json_object_get(tensor, "dtype"));
    json_int_t n_bytes = !dtype ? 0 : strstr(dtype, "32") ? 4 : strstr(dtype, "16") ? 2 : 1;
    for (size_t i = 0; i < json_array_size(shape); i++)
        if (__builtin_mul_overflow(n_bytes, json_integer_value(json_array_get(shape, i)), &n_bytes))
            return 0;
    return n_bytes > 0 && n_bytes <= MAX_DATA_BYTES ? n_bytes : 0;
}

static void fill(int file, off_t start, size_t n_bytes, str pattern) {
    char *bytes = scratch_memory(n_bytes, 1);
    for (size_t i = 0; i < n_bytes; i++)
        bytes[i] = pattern.data[i % pattern.length];
    assert_int_equal(pwrite(file, bytes, n_bytes, start), n_bytes);
}

/* Adds the length, the offsets that the header lacks, and the data. A tensor repeats the text in its "data",
 * or else is zeros. */
static void put_weights(const char *name, json_t *header) {
    json_int_t *starts = scratch_memory(json_object_size(header) + 1, sizeof *starts), *end = starts;
    const char *key;
    json_t *tensor;
    json_object_foreach(header, key, tensor) {
        end[1] = end[0] + (end[0] <= MAX_DATA_BYTES ? count_bytes(tensor) : 0);
        if (!json_object_get(tensor, "data_offsets"))
            json_object_set_new(tensor, "data_offsets", json_pack("[II]", end[0], end[1]));
        end++;
    }
    char *text = json_dumps(header, JSON_COMPACT);
    const uint64_t length = strlen(text);
    const int file = open(put_file(name, (str){(const char *)&length, sizeof length}).text, O_WRONLY);
    const off_t data_start = (off_t)(sizeof length + length);
    assert_int_equal(pwrite(file, text, length, sizeof length), length);
    assert_int_equal(ftruncate(file, data_start + *end), 0);
    json_object_foreach(header, key, tensor) {
        const str pattern = json_text(json_object_get(tensor, "data"));
        if (pattern.length > 0)
            fill(file, data_start + starts[0], (size_t)(starts[1] - starts[0]), pattern);
        starts++;
    }
    close(file);
    free(text);
}

static bool is_plain_name(const char *name) {
    const char *rest =
        name + (str_starts_with(str_from(name), str_from("1_Pooling/")) ? strlen("1_Pooling/") : 0);
    return strlen(name) < 64 && *rest != '.' && strchr(rest, '.') && !strchr(rest, '/');
}

static void put_named_file(str part) {
    const char *line_end = memchr(part.data, '\n', part.length);
    const size_t name_length = line_end ? (size_t)(line_end - part.data) : 0;
    const char *name = scratch_string((str){part.data, name_length});
    if (!is_plain_name(name))
        return;
    const str contents = {part.data + name_length + 1, part.length - name_length - 1};
    json_t *header = str_ends_with(str_from(name), str_from(".safetensors"))
                         ? json_loadb(contents.data, contents.length, 0, NULL)
                         : NULL;
    if (header)
        put_weights(name, header);
    else
        put_file(name, contents);
    json_decref(header);
}

/* ---- Importing ---- */

static void read_row(const model_source *source, size_t index, int64_t row) {
    const gguf_tensor *tensor = &source->tensors[index];
    const size_t n_cols = (size_t)tensor->shape[0];
    infer_error error = {0};
    if (n_cols > MAX_ROW_VALUES)
        return;
    succeeded(source->read_rows(scratch_memory(n_cols, sizeof(float)), source, index, row, 1, &error),
              &error);
    static const tensor_type keepers[] = {TYPE_Q4_0, TYPE_Q4_1, TYPE_Q5_1, TYPE_Q8_0, TYPE_MXFP4, TYPE_TQ2_0};
    for (size_t i = 0; i < COUNT(keepers); i++) {
        const type_info *type = infer_type_info(keepers[i]);
        if (n_cols % (size_t)type->block_size == 0 && source_keeps_codes(source, tensor, type))
            source->read_blocks(scratch_memory(type_row_bytes(type, n_cols), 1), type, source, index, row, 1);
    }
}

static void import_checkpoint(const char *folder) {
    model_source *source;
    infer_error error = {0};
    if (!CREATED(source, infer_import_open(&source, folder, &error), &error))
        return;
    for (size_t i = 0; i < source->n_tensors; i++)
        read_row(source, i, count_tensor_rows(&source->tensors[i]) - 1);
    source->close(source);
}

/* What was imported must load. */
static void assert_tokenizer_loads(const gguf_writer *writer) {
    size_t n_entries;
    const gguf_entry *entries = infer_gguf_writer_entries(&n_entries, writer);
    gguf_file *file;
    tokenizer *t;
    token_list list = {fuzz_allocator};
    infer_error error = {0};
    assert_ok(infer_gguf_assemble(&file, entries, n_entries, NULL, 0, &error), error);
    assert_ok(infer_tokenizer_load(&t, file, fuzz_allocator, &error), error);
    succeeded(infer_tokenizer_encode(&list, t, str_from("<s>the é\n"), &(encode_options){true, true}, &error),
              &error);
    infer_release(fuzz_allocator, list.tokens);
    infer_tokenizer_free(t);
    infer_gguf_close(file);
}

static void import_vocabulary(const char *folder, int32_t n_rows) {
    gguf_writer *writer;
    infer_error error = {0};
    assert_ok(infer_gguf_writer_create(&writer, fuzz_allocator, &error), error);
    if (succeeded(infer_import_vocab(writer, folder, n_rows, &error), &error))
        assert_tokenizer_loads(writer);
    infer_gguf_writer_free(writer);
}

static void import_adapter(const char *folder, const gguf_file *base) {
    str_buffer bytes = {0};
    infer_error error = {0};
    if (succeeded(infer_import_adapter(folder, base, infer_gguf_sink_buffer, &bytes, &error), &error)) {
        gguf_file *file;
        assert_ok(infer_gguf_open_bytes(&file, bytes.data, bytes.length, fuzz_allocator, &error), error);
        infer_gguf_close(file);
    }
    infer_str_release(&bytes);
}

/* ---- Listing ---- */

static str answers; /* a body and a Link header for each */

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker puts it in place of infer_hub_request. */
__typeof__(infer_hub_request) __wrap_infer_hub_request;

infer_status __wrap_infer_hub_request(hub_response *response, hub_client *client, const char *url,
                                      hub_sink *sink, infer_error *error) {
    (void)client;
    assert_true(str_starts_with(str_from(url), str_from("hub/")));
    const str body = take_part(&answers);
    *response = (hub_response){.status = 200, .n_bytes = -1};
    infer_text_append(response->link, sizeof response->link, "%s", scratch_string(take_part(&answers)));
    return sink ? sink->write(sink->user, body.data, body.length, error) : INFER_OK;
}
/* NOLINTEND(bugprone-reserved-identifier) */

static void choose_from_listing(str input) {
    static const hub_settings settings = {.endpoint = {"hub"}};
    static const hub_cache cache = {"cache", "user", "model"};
    const char *tag = scratch_string(take_part(&input));
    answers = input;
    hub_repo repo = {&settings, &cache};
    hub_location path;
    infer_error error = {0};
    if (succeeded(infer_hub_repo_open_remote(&repo, NULL, &error), &error) && repo.is_listed) {
        assert_ok(infer_hub_choose_gguf(&path, &repo, (const char *[]){tag, NULL}, &error), error);
        assert_true(!*path.text || (infer_hub_is_gguf(path.text) && *path.text != '/'));
        assert_true(!strstr(path.text, "/../") && !str_starts_with(str_from(path.text), str_from("../")));
        infer_hub_list_tags(&repo);
    }
    infer_hub_repo_release(&repo);
}

void fuzz_one(str input) {
    const subject kind = take_byte(&input) % N_SUBJECTS;
    const uint8_t number = take_byte(&input);
    while (kind != LISTING && input.length > 0)
        put_named_file(take_part(&input));
    const test_path folder = scratch_path("");
    if (kind == CHECKPOINT)
        import_checkpoint(folder.text);
    else if (kind == VOCABULARY)
        import_vocabulary(folder.text, 4 * (number + 1));
    else if (kind == ADAPTER)
        import_adapter(folder.text, bases[number % COUNT(bases)]);
    else
        choose_from_listing(input);
}
