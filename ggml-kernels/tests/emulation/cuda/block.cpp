/* Runs a grid block by block, and schedules each block's threads. Blocks, warps and lanes take their turns
 * in orders that vary from launch to launch, but are the same in every run of a program.
 *
 * With dependent launch, one block of a kernel gets as far as it can while only one block of the previous
 * kernel has begun. So what it reads too soon is stale. */
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

#include <utility>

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

/* A kernel, and the one block of it that is under way. */
struct resident {
    kernel_launch launch;
    uint32_t n_blocks, first_block;
    bool blocks_descend;
    bool is_early; /* the previous kernel has not finished */

    uint64_t serial;
    dim3 block_index;
    int n_warps, n_alive;
    bool lanes_descend, block_has_waited;
    warp warps[MAX_WARPS];
    fiber fibers[MAX_THREADS];
    block_barrier barriers[N_BARRIERS];
    condition conditions[MAX_THREADS];
    shared_memory shared;
};

resident residents[N_RESIDENTS];
resident *running, *unfinished;
fiber host;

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
    for (int w = 0; w < running->n_warps; w++) {
        if (running->warps[w].meeting)
            fprintf(stderr, "warp %d: lanes %08x wait for other lanes\n", w, running->warps[w].meeting);
        if (running->warps[w].polling)
            fprintf(stderr, "warp %d: lanes %08x wait for %s\n", w, running->warps[w].polling,
                    running->conditions[w * N_LANES + __builtin_ctz(running->warps[w].polling)].what);
        for (int id = 0; id < N_BARRIERS; id++)
            if (running->barriers[id].waiting[w])
                fprintf(stderr, "warp %d: lanes %08x wait at barrier %d, line %d\n", w,
                        running->barriers[id].waiting[w], id, running->barriers[id].line);
    }
    fault("deadlock");
}

bool wake_pollers() {
    bool has_woken = false;
    for (int w = 0; w < running->n_warps; w++) {
        for_each_lane(running->warps[w].polling, [&](int lane) {
            threadIdx.x = (unsigned)(w * N_LANES + lane);
            const condition &c = running->conditions[threadIdx.x];
            if (c.holds(c.context)) {
                running->warps[w].polling &= ~(1u << lane);
                running->warps[w].runnable |= 1u << lane;
                has_woken = true;
            }
        });
    }
    return has_woken;
}

/* -1 if the block has ended, or can go no further before the previous kernel has. */
int choose_warp() {
    if (running->n_alive == 0)
        return -1;
    do {
        const int first = (int)random_below((uint32_t)running->n_warps);
        for (int i = 0; i < running->n_warps; i++)
            if (running->warps[(first + i) % running->n_warps].runnable)
                return (first + i) % running->n_warps;
    } while (wake_pollers());
    if (!running->is_early)
        report_deadlock();
    return -1;
}

inline fiber &take_thread(unsigned w) {
    const uint32_t runnable = running->warps[w].runnable;
    const int lane = running->lanes_descend ? 31 - __builtin_clz(runnable) : __builtin_ctz(runnable);
    running->warps[w].runnable = runnable & ~(1u << lane);
    threadIdx.x = w * N_LANES + (unsigned)lane;
    return running->fibers[threadIdx.x];
}

[[gnu::noinline]] void yield_to_any_warp() {
    fiber &self = running->fibers[threadIdx.x];
    const int w = choose_warp();
    fiber &next = w < 0 ? host : take_thread((unsigned)w);
    if (&next != &self)
        switch_fiber(self, next);
}

/* Returns once something has made this thread runnable. A warp keeps going for as long as it can. */
inline void yield() {
    const unsigned thread = threadIdx.x;
    if (running->warps[thread / N_LANES].runnable)
        switch_fiber(running->fibers[thread], take_thread(thread / N_LANES));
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
    if (b.n_arrived < (b.n_expected ? b.n_expected : running->n_alive))
        return;
    for (int w = 0; w < running->n_warps; w++) {
        running->warps[w].runnable |= b.waiting[w];
        b.waiting[w] = 0;
    }
    b.n_arrived = 0;
}

void reach_barrier(int id, int n_threads, int line) {
    if (id < 0 || id >= N_BARRIERS || n_threads % N_LANES != 0)
        fault("there is no barrier %d for %d threads", id, n_threads);
    block_barrier &b = running->barriers[id];
    if (b.n_arrived > 0 && b.line != line)
        fault("threads diverge to the barriers of lines %d and %d", b.line, line);
    if (b.n_arrived > 0 && b.n_expected != n_threads)
        fault("barrier %d is for both %d and %d threads", id, b.n_expected, n_threads);
    b.n_arrived++;
    b.n_expected = n_threads;
    b.line = line;
    b.waiting[threadIdx.x / N_LANES] |= 1u << threadIdx.x % N_LANES;
    release_if_complete(b);
    yield();
}

/* ---- Threads and blocks ---- */

/* Nothing waits for a thread that has returned. */
void leave_block() {
    warp &w = running->warps[threadIdx.x / N_LANES];
    w.alive &= ~(1u << threadIdx.x % N_LANES);
    for_each_lane(w.meeting, [&](int lane) {
        if (w.meeting >> lane & 1 && have_all_come(w, w.masks[lane]))
            w.runnable |= hold_meeting(w, lane);
    });
    running->n_alive--;
    if (running->barriers[0].n_arrived > 0)
        release_if_complete(running->barriers[0]);
}

/* A fiber serves the same thread of block after block. */
[[noreturn]] void serve_blocks() {
    for (;;) {
        running->launch.type.call(running->launch.kernel, running->launch.arguments.data());
        leave_block();
        yield();
    }
}

void begin_block(uint32_t turn) {
    static uint64_t n_begun;
    resident &r = *running;
    const uint32_t index = (r.first_block + (r.blocks_descend ? r.n_blocks - turn : turn)) % r.n_blocks;
    blockIdx = r.block_index =
        dim3(index % gridDim.x, index / gridDim.x % gridDim.y, index / gridDim.x / gridDim.y);
    r.serial = ++n_begun;
    r.n_alive = r.launch.n_threads;
    for (int w = 0; w < r.n_warps; w++)
        r.warps[w].alive = r.warps[w].runnable = 0xFFFFFFFF >> max(0, (w + 1) * N_LANES - r.n_alive);
    for (block_barrier &b : r.barriers)
        b.n_arrived = 0;
    r.lanes_descend = random_below(2);
    r.block_has_waited = false;
    r.shared.begin_block();
    forget_copies(r.n_alive);
}

void run_block() {
    allow(running->launch.device, access::READ);
    const int w = choose_warp();
    if (w >= 0)
        switch_fiber(host, take_thread((unsigned)w));
}

void report_bad_access(int, siginfo_t *info, void *) {
    if (info->si_code == SEGV_PKUERR && !running->block_has_waited)
        fault("a write to %p before wait_for_previous_kernel, or another device's memory", info->si_addr);
    if (info->si_code == SI_KERNEL)
        fault("a misaligned vector, or a wild pointer");
    fault("%p is not in this device's memory", info->si_addr);
}

/* While one of these lives, the kernel is the one that runs. */
class turn_of {
  public:
    explicit turn_of(resident &r) {
        running = &r;
        gridDim = r.launch.grid;
        blockDim = dim3((unsigned)r.launch.n_threads);
        blockIdx = r.block_index;
        threadIdx = dim3(0, 0, 0);
        struct sigaction handler = {};
        handler.sa_sigaction = report_bad_access;
        handler.sa_flags = SA_SIGINFO;
        sigaction(SIGSEGV, &handler, &previous_handler);
    }

    ~turn_of() {
        sigaction(SIGSEGV, &previous_handler, nullptr);
        allow(running->launch.device, access::NONE);
        running = nullptr;
    }

  private:
    struct sigaction previous_handler;
};

} // namespace

void fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("emulated GPU: ", stderr);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    if (running)
        fprintf(stderr, "\n  in thread %u of block (%u, %u, %u) of %s", threadIdx.x, blockIdx.x, blockIdx.y,
                blockIdx.z, running->launch.type.name);
    fputc('\n', stderr);
    abort();
}

int resident_index() {
    return running != residents;
}

uint64_t block_serial() {
    return running->serial;
}

void meet(warp_operation *operation, void *operands, uint32_t mask) {
    warp &w = running->warps[threadIdx.x / N_LANES];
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
    reach_barrier(0, 0, line);
}

void barrier(int id, int n_threads) {
    reach_barrier(id, n_threads, 0);
}

void wait_until(const char *what, bool (*holds)(const void *context), const void *context) {
    if (holds(context))
        return;
    running->conditions[threadIdx.x] = {what, holds, context};
    running->warps[threadIdx.x / N_LANES].polling |= 1u << threadIdx.x % N_LANES;
    yield();
}

void wait_for_previous_kernel() {
    wait_until("the previous kernel", [] { return !running->is_early; });
    if (!running->block_has_waited)
        allow(running->launch.device, access::WRITE);
    running->block_has_waited = true;
}

void start_kernel(const kernel_launch &launch) {
    if (!launch.overlaps)
        finish_kernel();
    resident &r = residents[unfinished == residents];
    r.launch = launch;
    r.n_blocks = launch.grid.x * launch.grid.y * launch.grid.z;
    r.first_block = random_below(r.n_blocks);
    r.blocks_descend = random_below(2);
    r.n_warps = (launch.n_threads + N_LANES - 1) / N_LANES;
    r.is_early = true;
    for (int thread = 0; thread < launch.n_threads; thread++)
        if (!r.fibers[thread].stack_pointer)
            start_fiber(r.fibers[thread], serve_blocks);
    {
        const turn_of turn(r);
        r.shared.begin_kernel(launch.shared_bytes);
        begin_block(0);
        run_block();
        r.shared.suspend();
    }
    finish_kernel();
    r.is_early = false;
    unfinished = &r;
}

void finish_kernel() {
    if (!unfinished)
        return;
    resident &r = *std::exchange(unfinished, nullptr);
    const turn_of turn(r);
    r.shared.resume();
    bool has_waited = false;
    for (uint32_t i = 0; i < r.n_blocks; i++) {
        if (i > 0)
            begin_block(i);
        run_block();
        r.shared.end_block();
        has_waited |= r.block_has_waited;
    }
    if (!has_waited)
        fault("no thread called wait_for_previous_kernel");
    const size_t static_bytes = r.shared.static_bytes();
    if (static_bytes + r.launch.shared_bytes > r.launch.shared_limit)
        fault("%zu static and %zu dynamic bytes of shared memory exceed %zu", static_bytes,
              r.launch.shared_bytes, r.launch.shared_limit);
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
