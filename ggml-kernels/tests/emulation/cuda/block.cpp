/* Runs a grid block by block, and schedules each block's threads. Blocks, warps and lanes take their turns
 * in orders that vary from launch to launch, but are the same in every run of a program. */
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

#include "fiber.h"
#include "runtime.h"
#include "shared.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {
namespace {

constexpr int MAX_WARPS = MAX_THREADS / N_LANES, N_BARRIERS = 16;

/* The masks have a bit for each lane. */
struct warp {
    uint32_t alive, runnable, meeting, polling;
    void *operands[N_LANES];
    warp_operation *operations[N_LANES];
    uint32_t masks[N_LANES];
};

struct block_barrier {
    int n_arrived, n_expected; /* all that are alive, if 0 */
    int line;
    uint32_t waiting[MAX_WARPS];
};

struct condition {
    const char *what;
    bool (*holds)(const void *context);
    const void *context;
};

const kernel_launch *running;
fiber host, fibers[MAX_THREADS];
warp warps[MAX_WARPS];
block_barrier barriers[N_BARRIERS];
condition conditions[MAX_THREADS];
int n_warps, n_alive;
bool lanes_descend, block_has_waited;
uint64_t serial;

uint32_t random_below(uint32_t limit) {
    static uint64_t state = (uint64_t)setting("INFER_EMULATED_SEED", 0);
    state = state * 6364136223846793005 + 1442695040888963407;
    return (uint32_t)((state >> 32) * limit >> 32);
}

template <class Visitor> void for_each_lane(uint32_t lanes, Visitor visit) {
    for (; lanes; lanes &= lanes - 1)
        visit(__builtin_ctz(lanes));
}

/* ---- Choosing the next thread ---- */

[[noreturn]] void report_deadlock() {
    for (int w = 0; w < n_warps; w++) {
        if (warps[w].meeting)
            fprintf(stderr, "warp %d: lanes %08x wait for other lanes\n", w, warps[w].meeting);
        if (warps[w].polling)
            fprintf(stderr, "warp %d: lanes %08x wait for %s\n", w, warps[w].polling,
                    conditions[w * N_LANES + __builtin_ctz(warps[w].polling)].what);
        for (int id = 0; id < N_BARRIERS; id++)
            if (barriers[id].waiting[w])
                fprintf(stderr, "warp %d: lanes %08x wait at barrier %d, line %d\n", w,
                        barriers[id].waiting[w], id, barriers[id].line);
    }
    fault("deadlock");
}

bool wake_pollers() {
    bool has_woken = false;
    for (int w = 0; w < n_warps; w++) {
        for_each_lane(warps[w].polling, [&](int lane) {
            threadIdx.x = (unsigned)(w * N_LANES + lane);
            const condition &c = conditions[threadIdx.x];
            if (c.holds(c.context)) {
                warps[w].polling &= ~(1u << lane);
                warps[w].runnable |= 1u << lane;
                has_woken = true;
            }
        });
    }
    return has_woken;
}

int choose_warp() {
    do {
        const int first = (int)random_below((uint32_t)n_warps);
        for (int i = 0; i < n_warps; i++)
            if (warps[(first + i) % n_warps].runnable)
                return (first + i) % n_warps;
    } while (wake_pollers());
    report_deadlock();
}

inline fiber &take_thread(unsigned w) {
    const uint32_t runnable = warps[w].runnable;
    const int lane = lanes_descend ? 31 - __builtin_clz(runnable) : __builtin_ctz(runnable);
    warps[w].runnable = runnable & ~(1u << lane);
    threadIdx.x = w * N_LANES + (unsigned)lane;
    return fibers[threadIdx.x];
}

[[gnu::noinline]] void yield_to_any_warp() {
    fiber &self = fibers[threadIdx.x];
    fiber &next = n_alive ? take_thread((unsigned)choose_warp()) : host;
    if (&next != &self)
        switch_fiber(self, next);
}

/* Returns once something has made this thread runnable. A warp keeps going for as long as it can. */
inline void yield() {
    const unsigned thread = threadIdx.x;
    if (warps[thread / N_LANES].runnable)
        switch_fiber(fibers[thread], take_thread(thread / N_LANES));
    else
        yield_to_any_warp();
}

/* ---- Meetings ---- */

/* Of those that wait with this lane, once all have come. */
[[gnu::noinline]] uint32_t hold_meeting(warp &w, int lane) {
    const uint32_t lanes = w.masks[lane] & w.alive;
    void *operands[N_LANES];
    bool agree = lanes >> lane & 1;
    for (int i = 0; i < N_LANES; i++) {
        const bool is_present = lanes >> i & 1;
        operands[i] = is_present ? w.operands[i] : nullptr;
        agree &= !is_present || (w.operations[i] == w.operations[lane] && w.masks[i] == w.masks[lane]);
    }
    if (!agree)
        fault("the lanes of a warp meet at different instructions, or with different masks");
    w.operations[lane](operands);
    w.meeting &= ~lanes;
    return lanes;
}

bool have_all_come(const warp &w, uint32_t mask) {
    return (mask & w.alive & ~w.meeting) == 0;
}

void release_if_complete(block_barrier &b) {
    if (b.n_arrived < (b.n_expected ? b.n_expected : n_alive))
        return;
    for (int w = 0; w < n_warps; w++) {
        warps[w].runnable |= b.waiting[w];
        b.waiting[w] = 0;
    }
    b.n_arrived = 0;
}

void reach_barrier(int id, int n_threads, int line, bool waits) {
    if (id < 0 || id >= N_BARRIERS || n_threads % N_LANES != 0)
        fault("there is no barrier %d for %d threads", id, n_threads);
    block_barrier &b = barriers[id];
    if (b.n_arrived > 0 && b.line != line)
        fault("threads diverge to the barriers of lines %d and %d", b.line, line);
    if (b.n_arrived > 0 && b.n_expected != n_threads)
        fault("barrier %d is for both %d and %d threads", id, b.n_expected, n_threads);
    b.n_arrived++;
    b.n_expected = n_threads;
    b.line = line;
    if (waits)
        b.waiting[threadIdx.x / N_LANES] |= 1u << threadIdx.x % N_LANES;
    release_if_complete(b);
    if (waits)
        yield();
}

/* ---- Threads and blocks ---- */

/* Nothing waits for a thread that has returned. */
void leave_block() {
    warp &w = warps[threadIdx.x / N_LANES];
    w.alive &= ~(1u << threadIdx.x % N_LANES);
    for_each_lane(w.meeting, [&](int lane) {
        if (w.meeting >> lane & 1 && have_all_come(w, w.masks[lane]))
            w.runnable |= hold_meeting(w, lane);
    });
    n_alive--;
    if (barriers[0].n_arrived > 0)
        release_if_complete(barriers[0]);
}

/* A fiber serves the same thread of block after block. */
[[noreturn]] void serve_blocks() {
    for (;;) {
        running->type.call(running->kernel, running->arguments);
        leave_block();
        yield();
    }
}

void run_block() {
    serial++;
    n_alive = running->n_threads;
    for (int w = 0; w < n_warps; w++)
        warps[w].alive = warps[w].runnable = 0xFFFFFFFF >> max(0, (w + 1) * N_LANES - n_alive);
    for (block_barrier &b : barriers)
        b.n_arrived = 0;
    forget_copies(n_alive);
    lanes_descend = random_below(2);
    block_has_waited = false;
    allow(running->device, access::READ);
    switch_fiber(host, take_thread((unsigned)choose_warp()));
}

void report_bad_access(int, siginfo_t *info, void *) {
    if (info->si_code == SEGV_PKUERR && !block_has_waited)
        fault("a write to %p before wait_for_previous_kernel, or another device's memory", info->si_addr);
    fault("%p is not in this device's memory", info->si_addr);
}

} // namespace

void fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("emulated GPU: ", stderr);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    if (running)
        fprintf(stderr, "\n  in thread %u of block (%u, %u, %u) of %s", threadIdx.x, blockIdx.x, blockIdx.y,
                blockIdx.z, running->type.name);
    fputc('\n', stderr);
    abort();
}

uint64_t block_serial() {
    return serial;
}

void meet(warp_operation *operation, void *operands, uint32_t mask) {
    warp &w = warps[threadIdx.x / N_LANES];
    const int lane = (int)(threadIdx.x % N_LANES);
    w.operations[lane] = operation;
    w.operands[lane] = operands;
    w.masks[lane] = mask;
    w.meeting |= 1u << lane;
    if (have_all_come(w, mask))
        w.runnable |= hold_meeting(w, lane) & ~(1u << lane);
    else
        yield();
}

void synchronize_block(int line) {
    reach_barrier(0, 0, line, true);
}

void barrier(int id, int n_threads) {
    reach_barrier(id, n_threads, 0, true);
}

void arrive(int id, int n_threads) {
    reach_barrier(id, n_threads, 0, false);
}

void wait_until(const char *what, bool (*holds)(const void *context), const void *context) {
    if (holds(context))
        return;
    conditions[threadIdx.x] = {what, holds, context};
    warps[threadIdx.x / N_LANES].polling |= 1u << threadIdx.x % N_LANES;
    yield();
}

void wait_for_previous_kernel() {
    if (!block_has_waited)
        allow(running->device, access::WRITE);
    block_has_waited = true;
}

size_t run_grid(const kernel_launch &launch) {
    for (int thread = 0; thread < launch.n_threads; thread++)
        if (!fibers[thread].stack_pointer)
            start_fiber(fibers[thread], serve_blocks);
    struct sigaction handler = {}, previous_handler;
    handler.sa_sigaction = report_bad_access;
    handler.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &handler, &previous_handler);

    running = &launch;
    gridDim = launch.grid;
    blockDim = dim3((unsigned)launch.n_threads);
    threadIdx = dim3(0, 0, 0);
    n_warps = (launch.n_threads + N_LANES - 1) / N_LANES;
    const uint32_t n_blocks = gridDim.x * gridDim.y * gridDim.z, first = random_below(n_blocks);
    const bool blocks_descend = random_below(2);
    bool has_waited = false;
    shared_memory shared(launch.shared_bytes);
    for (uint32_t i = 0; i < n_blocks; i++) {
        const uint32_t index = (first + (blocks_descend ? n_blocks - i : i)) % n_blocks;
        blockIdx = dim3(index % gridDim.x, index / gridDim.x % gridDim.y, index / gridDim.x / gridDim.y);
        shared.begin_block();
        run_block();
        shared.end_block();
        has_waited |= block_has_waited;
    }
    if (!has_waited)
        fault("no thread called wait_for_previous_kernel");
    running = nullptr;

    allow(launch.device, access::NONE);
    sigaction(SIGSEGV, &previous_handler, nullptr);
    return shared.static_bytes();
}

} // namespace emulation

/* Kernels are compiled with the sanitizer's alignment checks. Where its library is not linked, they end here.
 */
#ifndef EMULATION_HAS_UBSAN
struct source_location {
    const char *file;
    uint32_t line;
};

// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" void __ubsan_handle_type_mismatch_v1_abort(const source_location *where, void *pointer) {
    emulation::fault("%s:%u: %p is misaligned", where->file, where->line, pointer);
}
#endif
