#include "support/support.h"

#include <ftw.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"

/* Models run on the CPU, whatever the machine has, unless a test names a plug-in. */
__attribute__((constructor)) static void hide_gpus(void) {
    setenv("INFER_CUDA_PLUGIN", "", 1);
}

void assert_contains(const char *text, const char *part) {
    if (!strstr(text, part))
        fail_msg("\"%s\" is not in \"%s\"", part, text);
}

static test_path join(const char *folder, const char *name) {
    test_path path;
    assert_true((size_t)snprintf(path.text, sizeof path.text, "%s/%s", folder, name) < sizeof path.text);
    return path;
}

test_path fixture_path(const char *relative) {
    return join(TESTS_DIR, relative);
}

test_path testdata_path(const char *relative) {
    const char *folder = getenv("INFER_TESTDATA");
    test_path path = join(folder ? folder : TESTS_DIR "/../../shared/testdata", relative);
    if (access(path.text, R_OK) != 0)
        skip();
    return path;
}

static test_path scratch_folder;

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void remove_scratch_folder(void) {
    nftw(scratch_folder.text, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

test_path scratch_path(const char *name) {
    if (!scratch_folder.text[0]) {
        const char *root = getenv("TMPDIR");
        scratch_folder = join(root ? root : "/tmp", "infer-test-XXXXXX");
        assert_non_null(mkdtemp(scratch_folder.text));
        atexit(remove_scratch_folder);
    }
    return join(scratch_folder.text, name);
}

str_buffer read_file(const char *path) {
    str_buffer contents = {0};
    FILE *file = fopen(path, "rb");
    if (!file) {
        fail_msg("cannot open %s", path);
        return contents;
    }
    char chunk[1 << 14];
    size_t n_read;
    do {
        n_read = fread(chunk, 1, sizeof chunk, file);
        assert_true(infer_str_append(&contents, chunk, n_read));
    } while (n_read == sizeof chunk);
    fclose(file);
    return contents;
}

void write_file(const char *path, const void *bytes, size_t n_bytes) {
    FILE *file = fopen(path, "wb");
    if (!file) {
        fail_msg("cannot create %s", path);
        return;
    }
    assert_int_equal(fwrite(bytes, 1, n_bytes, file), n_bytes);
    assert_int_equal(fclose(file), 0);
}

str_buffer nest(const char *const parts[5], int depth) {
    str_buffer text = {0};
    for (int part = 0; part < 5; part++)
        for (int i = 0; parts[part] && i < (part % 2 ? depth : 1); i++)
            assert_true(infer_str_append(&text, parts[part], strlen(parts[part])));
    return text;
}

/* AddressSanitizer pads every frame to several times its size. */
#if defined(__SANITIZE_ADDRESS__)
#define STACK_BYTES (1024 << 10)
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define STACK_BYTES (1024 << 10)
#endif
#endif
#ifndef STACK_BYTES
#define STACK_BYTES (256 << 10)
#endif

void run_on_small_stack(void *(*work)(void *), void *user) {
    pthread_attr_t attributes;
    pthread_t thread;
    assert_int_equal(pthread_attr_init(&attributes), 0);
    assert_int_equal(pthread_attr_setstacksize(&attributes, STACK_BYTES), 0);
    assert_int_equal(pthread_create(&thread, &attributes, work, user), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
    pthread_attr_destroy(&attributes);
}

static void *counting_allocate(void *user, size_t size, size_t alignment) {
    counting_allocator *self = user;
    self->n_calls++;
    if (self->fail_at &&
        (self->keep_failing ? self->n_calls >= self->fail_at : self->n_calls == self->fail_at))
        return NULL;
    void *memory = infer_alloc_aligned(NULL, size, alignment);
    self->n_live += memory != NULL;
    return memory;
}

static void counting_release(void *user, void *memory) {
    counting_allocator *self = user;
    self->n_live--;
    infer_release(NULL, memory);
}

void counting_allocator_init(counting_allocator *allocator) {
    *allocator = (counting_allocator){.hook = {counting_allocate, counting_release, allocator}};
}

void sweep_allocation_failures(infer_status (*attempt)(const infer_allocator *allocator, void *user),
                               void *user) {
    for (size_t run = 0;; run++) {
        counting_allocator allocator;
        counting_allocator_init(&allocator);
        allocator.fail_at = run / 2 + 1;
        allocator.keep_failing = run % 2;
        infer_status status = attempt(&allocator.hook, user);
        bool met_fault = allocator.n_calls >= allocator.fail_at;
        if (allocator.n_live != 0 || (status != INFER_OK && !(met_fault && status == INFER_ERROR_MEMORY)))
            fail_msg("failing allocation %zu: status %d, %zu leaked", allocator.fail_at, status,
                     allocator.n_live);
        if (!met_fault) {
            assert_true(allocator.n_calls > 0);
            return;
        }
    }
}

int append_bytes(void *buffer, const void *bytes, size_t n_bytes) {
    return !infer_str_append(buffer, bytes, n_bytes);
}

size_t take_bytes(void *user, void *bytes, size_t n_bytes) {
    str *rest = user;
    n_bytes = n_bytes < rest->length ? n_bytes : rest->length;
    memcpy(bytes, rest->data, n_bytes);
    *rest = (str){rest->data + n_bytes, rest->length - n_bytes};
    return n_bytes;
}
