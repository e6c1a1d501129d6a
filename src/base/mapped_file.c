#include "base/mapped_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"

enum {
    COPY_ALIGNMENT = 64 /* a cache line, so that aligned offsets give aligned addresses as in a mapping */
};

static infer_status fail_system(infer_error *error, const char *action) {
    int cause = errno;
    return FAIL(error, cause == ENOMEM ? INFER_ERROR_MEMORY : INFER_ERROR_IO, "cannot %s: %s", action,
                strerror(cause));
}

static infer_status measure(size_t *n_bytes, int descriptor, infer_error *error) {
    struct stat status;
    if (fstat(descriptor, &status) != 0)
        return fail_system(error, "open");
    if (S_ISDIR(status.st_mode))
        return FAIL(error, INFER_ERROR_IO, "is a directory, not a file");
    if (!S_ISREG(status.st_mode))
        return FAIL(error, INFER_ERROR_IO, "is a pipe or a device, not a regular file");
    *n_bytes = (size_t)status.st_size;
    return INFER_OK;
}

static infer_status map_contents(mapped_file *file, int descriptor, infer_error *error) {
    void *data = mmap(NULL, file->n_bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED)
        return fail_system(error, "map the file");
    file->data = data;
    return INFER_OK;
}

static infer_status copy_contents(mapped_file *file, int descriptor, infer_error *error) {
    uint8_t *data = infer_alloc_aligned(file->allocator, file->n_bytes, COPY_ALIGNMENT);
    if (!data)
        return FAIL(error, INFER_ERROR_MEMORY, "out of memory for a copy of the file (%zu bytes)",
                    file->n_bytes);
    file->data = data;
    for (size_t n_done = 0; n_done < file->n_bytes;) {
        ssize_t n_read = read(descriptor, data + n_done, file->n_bytes - n_done);
        if (n_read > 0)
            n_done += (size_t)n_read;
        else if (n_read == 0)
            return FAIL(error, INFER_ERROR_IO, "the file shrank while it was being read");
        else if (errno != EINTR)
            return fail_system(error, "read");
    }
    return INFER_OK;
}

static infer_status load(mapped_file *file, const char *path, infer_error *error) {
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    infer_status status =
        descriptor < 0 ? fail_system(error, "open") : measure(&file->n_bytes, descriptor, error);
    if (status == INFER_OK && file->n_bytes > 0)
        status = (file->is_mapping ? map_contents : copy_contents)(file, descriptor, error);
    if (descriptor >= 0)
        close(descriptor);
    if (status != INFER_OK)
        infer_file_close(file);
    return status;
}

infer_status infer_file_map(mapped_file *out, const char *path, infer_error *error) {
    *out = (mapped_file){.is_mapping = true};
    return load(out, path, error);
}

infer_status infer_file_read(mapped_file *out, const char *path, const infer_allocator *allocator,
                             infer_error *error) {
    *out = (mapped_file){.allocator = allocator};
    return load(out, path, error);
}

void infer_file_close(mapped_file *file) {
    if (!file->is_mapping)
        infer_release(file->allocator, (void *)file->data);
    else if (file->data)
        munmap((void *)file->data, file->n_bytes);
    *file = (mapped_file){0};
}

void infer_file_discard(const mapped_file *file, const void *data, size_t n_bytes) {
    size_t start = (uintptr_t)data - (uintptr_t)file->data; /* wraps around for an earlier address */
    if (start >= file->n_bytes)
        return;
    if (n_bytes > file->n_bytes - start)
        n_bytes = file->n_bytes - start;
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE), n_before_page = -(uintptr_t)data % page_bytes;
    if (n_bytes >= n_before_page + page_bytes)
        madvise((char *)data + n_before_page, (n_bytes - n_before_page) / page_bytes * page_bytes,
                MADV_DONTNEED);
}

/* A fault fills no more than its own page table, which is a page of addresses of pages. */
void infer_file_discard_around(const mapped_file *file, const void *data, size_t n_bytes) {
    const size_t start = (uintptr_t)data - (uintptr_t)file->data;
    if (!file->is_mapping || start >= file->n_bytes)
        return;
    const size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE), reach = page_bytes / sizeof(void *) * page_bytes;
    const size_t n_before = start < reach ? start : reach;
    infer_file_discard(file, file->data + start - n_before, n_before + n_bytes + reach);
}
