/* The linker puts these in front of the library's functions, so that a fuzzer sees more and waits less. */
#include <sanitizer/asan_interface.h>

#include "base/mapped_file.h"
#include "sample/grammar/builder.h"
#include "text/jinja/run.h"

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses the names. */
#define WRAP(name) __typeof__(name) __real_##name, __wrap_##name
WRAP(infer_arena_alloc);
WRAP(infer_file_map);
WRAP(infer_file_discard);
WRAP(infer_jinja_protect);
WRAP(infer_grammar_spend);

/* ---- Exact bounds. To AddressSanitizer an arena's chunk is one object, and a mapping has no end. ---- */

void *__wrap_infer_arena_alloc(arena *arena, size_t count, size_t item_bytes) {
    const size_t guard_bytes = 32;
    size_t n_bytes;
    if (__builtin_mul_overflow(count, item_bytes, &n_bytes) || n_bytes > PTRDIFF_MAX)
        return NULL;
    char *memory = __real_infer_arena_alloc(arena, 1, n_bytes + guard_bytes);
    if (memory)
        ASAN_POISON_MEMORY_REGION(memory + n_bytes, guard_bytes);
    return memory;
}

infer_status __wrap_infer_file_map(mapped_file *out, const char *path, infer_error *error) {
    return infer_file_read(out, path, NULL, error);
}

/* The bytes of a mapping stay readable, so those of its stand-in must too. */
void __wrap_infer_file_discard(const mapped_file *file, const void *data, size_t n_bytes) {
    (void)file, (void)data, (void)n_bytes;
}

/* ---- Lower limits. An input that is still slow does work that no step counts. ---- */

infer_status __wrap_infer_jinja_protect(jinja *j, void (*body)(jinja *j, void *user), void *user) {
    j->limits = (jinja_limits){.n_steps = 30000, .memory_bytes = 4 << 20, .string_bytes = 256 << 10};
    return __real_infer_jinja_protect(j, body, user);
}

bool __wrap_infer_grammar_spend(grammar_builder *b, size_t n_steps) {
    const size_t max_steps = 400000;
    b->max_steps = b->max_steps < max_steps ? b->max_steps : max_steps;
    return __real_infer_grammar_spend(b, n_steps);
}
/* NOLINTEND(bugprone-reserved-identifier) */
