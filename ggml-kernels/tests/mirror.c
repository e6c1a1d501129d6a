#include "mirror.h"

#include <stdlib.h>

#include "rig.h"

enum {
    NAN_BYTES = 8 << 20,
    MIN_CHUNK_BYTES = 4 << 20,
    WINDOW_BYTES = 128 << 10 /* the guards within this many bytes are fetched at once */
};

/* One allocation, which is NaN from `n_used` on. */
typedef struct chunk {
    struct chunk *older;
    uint8_t *memory;
    size_t n_bytes, n_used;
    struct guard {
        size_t start, end;
    } * guards;
    size_t n_guards;
} chunk;

struct mirror {
    const backend *device;
    bool is_exact;
    void *nans; /* on the device, where copies are quick */
    chunk *newest;
    uint8_t window[WINDOW_BYTES];
};

bool is_filled(const void *memory, uint8_t fill, size_t n_bytes) {
    const uint8_t *bytes = memory;
    return n_bytes == 0 || (bytes[0] == fill && memcmp(bytes, bytes + 1, n_bytes - 1) == 0);
}

static size_t at_most(size_t n, size_t limit) {
    return n < limit ? n : limit;
}

void mirror_copy(const mirror *m, void *to, const void *from, size_t n_bytes) {
    const device_fault fault = n_bytes ? m->device->copy(m->device, to, from, n_bytes) : NULL;
    if (fault)
        fail_msg("a copy failed: %s", fault);
}

void mirror_fill_with_nan(const mirror *m, void *memory, size_t n_bytes) {
    for (size_t done = 0; done < n_bytes; done += NAN_BYTES)
        mirror_copy(m, (uint8_t *)memory + done, m->nans, at_most(n_bytes - done, NAN_BYTES));
}

mirror *open_mirror(const backend *device) {
    mirror *m = calloc(1, sizeof *m);
    assert_non_null(m);
    m->device = device;
    m->is_exact = getenv("INFER_TEST_EXACT");
    m->nans = device->allocate(device, NAN_BYTES, true);
    assert_non_null(m->nans);
    mirror_copy(m, m->nans, memset(m->window, NAN_FILL, WINDOW_BYTES), WINDOW_BYTES);
    for (size_t done = WINDOW_BYTES; done < NAN_BYTES; done *= 2)
        mirror_copy(m, (uint8_t *)m->nans + done, m->nans, done);
    return m;
}

static void release_chunks(const mirror *m, chunk **list) {
    while (*list) {
        chunk *c = *list;
        *list = c->older;
        m->device->release(m->device, c->memory);
        free(c->guards);
        free(c);
    }
}

void close_mirror(mirror *m) {
    if (!m)
        return;
    release_chunks(m, &m->newest);
    m->device->release(m->device, m->nans);
    free(m);
}

static chunk *add_chunk(mirror *m, size_t n_bytes) {
    chunk *c = malloc(sizeof *c);
    assert_non_null(c);
    *c = (chunk){m->newest, m->device->allocate(m->device, n_bytes, true), n_bytes};
    m->newest = c;
    assert_non_null(c->memory);
    assert_int_equal((uintptr_t)c->memory % BACKEND_ALIGNMENT, 0);
    mirror_fill_with_nan(m, c->memory, n_bytes);
    return c;
}

/* It ends at an odd multiple of the alignment, so that no kernel can rely on more. */
static void add_guard(chunk *c) {
    const size_t start = c->n_used;
    c->n_used = align_up(start + GUARD_BYTES, BACKEND_ALIGNMENT) | BACKEND_ALIGNMENT;
    struct guard *guards = realloc(c->guards, (c->n_guards + 1) * sizeof *guards);
    assert_non_null(guards);
    c->guards = guards;
    guards[c->n_guards++] = (struct guard){start, c->n_used};
}

void *mirror_take(mirror *m, size_t n_bytes) {
    if (m->is_exact)
        return add_chunk(m, n_bytes ? n_bytes : 1)->memory;
    const size_t n_needed = n_bytes + 4 * GUARD_BYTES;
    chunk *c = m->newest;
    if (!c || c->n_used + n_needed > c->n_bytes)
        c = add_chunk(m, n_needed + (c ? 2 * c->n_bytes : MIN_CHUNK_BYTES));
    if (c->n_used == 0)
        add_guard(c);
    uint8_t *memory = c->memory + c->n_used;
    c->n_used += n_bytes;
    add_guard(c);
    return memory;
}

static bool has_intact_guards(mirror *m, const chunk *c) {
    size_t start = 0, end = 0; /* of the window */
    for (size_t i = 0; i < c->n_guards; i++) {
        const struct guard g = c->guards[i];
        if (g.end > end) {
            start = g.start, end = at_most(start + WINDOW_BYTES, c->n_used);
            mirror_copy(m, m->window, c->memory + start, end - start);
        }
        if (!is_filled(m->window + (g.start - start), NAN_FILL, g.end - g.start))
            return false;
    }
    return true;
}

bool clear_mirror(mirror *m) {
    bool is_intact = true;
    for (const chunk *c = m->newest; c; c = c->older)
        is_intact &= has_intact_guards(m, c);
    if (m->is_exact)
        release_chunks(m, &m->newest);
    chunk *kept = m->newest;
    if (kept) {
        release_chunks(m, &kept->older);
        mirror_fill_with_nan(m, kept->memory, kept->n_used);
        kept->n_used = kept->n_guards = 0;
    }
    return is_intact;
}
