/* What a kernel's threads ask of the emulated GPU. One block runs at a time, with its threads as fibers of
 * one host thread. A thread runs until it must wait, so lanes and warps drift as far apart as they may. */
#ifndef INFER_EMULATION_BLOCK_H
#define INFER_EMULATION_BLOCK_H

#include <stddef.h>
#include <stdint.h>

namespace emulation {

constexpr int N_LANES = 32, MAX_THREADS = 1024;

/* Names the kernel, block and thread, and aborts. */
[[noreturn]] void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

int architecture();

/* Two blocks may be under way, of successive kernels. The index is that of the one that runs. */
constexpr int N_RESIDENTS = 2;
int resident_index();
uint64_t block_serial(); /* differs for each block */

/* ---- Waiting ---- */

/* The lanes of `mask` meet, and the last runs the operation for all. It gets NULL for those that are absent.
 */
using warp_operation = void(void *const operands[N_LANES]);
void meet(warp_operation *operation, void *operands, uint32_t mask = 0xFFFFFFFF);

void synchronize_block(int line); /* every thread must come from the same line */
void barrier(int id, int n_threads);

/* Conditions are tried only when no thread can run. */
void wait_until(const char *what, bool (*holds)(const void *context), const void *context);

template <class Condition> void wait_until(const char *what, const Condition &condition) {
    wait_until(
        what, [](const void *context) -> bool { return (*static_cast<const Condition *>(context))(); },
        &condition);
}

void wait_for_previous_kernel();

/* ---- Memory ---- */

uint8_t *dynamic_shared_memory();
uint32_t shared_offset(const void *pointer);
uint8_t *shared_pointer(uint32_t offset);

void check_shared(const void *pointer, size_t n_bytes, size_t alignment);
void check_global(const void *pointer, size_t n_bytes, size_t alignment);

/* It reads as NaN in every float type, and as a huge integer. */
constexpr uint32_t GARBAGE = 0x7FFF7FFF;
void fill_with_garbage(void *memory, size_t n_bytes);

/* ---- Instructions that are too long to inline ---- */

struct shuffle_operands {
    uint64_t bits;
    int source;
};

struct mma_operands {
    void *sums;
    const uint32_t *a;
    uint32_t b[2];
};

struct ldmatrix_operands {
    uint32_t *out;
    const void *row;
};

warp_operation synchronize_warp, shuffle, ballot, mma_f16, mma_bf16, mma_int8, mma_int4, ldmatrix,
    ldmatrix_transposed;

void widen_halves(float *out, const void *halves, size_t count);
[[gnu::const]] float widen_half(uint16_t half);
[[gnu::const]] uint32_t narrow_pair(float low, float high);
[[gnu::const]] uint32_t narrow_bf16_pair(float low, float high);
[[gnu::const]] uint32_t pair_subtract(uint32_t a, uint32_t b);
[[gnu::const]] uint32_t pair_multiply(uint32_t a, uint32_t b);
[[gnu::const]] uint32_t pair_multiply_add(uint32_t a, uint32_t b, uint32_t c);

void copy_async(void *shared, const void *global, bool is_wanted);
void commit_copies();
void wait_for_copies(int n_pending);

/* ---- Kernels ---- */

struct kernel_type {
    const char *name;
    size_t argument_bytes;
    void (*call)(const void *kernel, const void *arguments);
};

const void *register_kernel(const void *kernel, const kernel_type &type);

} // namespace emulation

#endif
