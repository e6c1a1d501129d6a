/* Hints that keep gcc from spoiling a loop that needs every register. They emit no instruction. Clang
 * does better without them, and an emulated layer has no registers of its width. */
#ifndef INFER_CPU_VECTOR_REGISTERS_H
#define INFER_CPU_VECTOR_REGISTERS_H

#if defined(__x86_64__) && !defined(__clang__)
#define VECTOR_REGISTER "v"
#elif defined(__aarch64__) && !defined(__clang__)
#define VECTOR_REGISTER "w"
#endif

/* `v` must be computed here. Otherwise a sum's steps sink to its last use, and their inputs are spilled. */
static ALWAYS_INLINE uvec pinned(uvec v) {
#ifdef VECTOR_REGISTER
    if (sizeof v <= __BIGGEST_ALIGNMENT__)
        __asm__ volatile("" : : VECTOR_REGISTER(v));
#endif
    return v;
}

/* Hides that `v` is also in memory. Otherwise each use loads it again. */
static ALWAYS_INLINE uvec held(uvec v) {
#ifdef VECTOR_REGISTER
    if (sizeof v <= __BIGGEST_ALIGNMENT__)
        __asm__("" : "+" VECTOR_REGISTER(v));
#endif
    return v;
}

/* Hides where a pointer came from. Otherwise each offset from it gets a counter, and those are spilled. */
static ALWAYS_INLINE const int8_t *opaque(const int8_t *pointer) {
#ifdef VECTOR_REGISTER
    __asm__("" : "+r"(pointer));
#endif
    return pointer;
}

/* Hides how narrow a number is. Otherwise it is worked on in parts of registers, which is slow. */
static ALWAYS_INLINE size_t opaque_bits(size_t bits) {
#ifdef VECTOR_REGISTER
    __asm__("" : "+r"(bits));
#endif
    return bits;
}

#endif
