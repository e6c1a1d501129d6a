/* Barriers in shared memory, bulk copies and wgmma, after the PTX manual. Whatever is asynchronous spoils its
 * destination as it starts, and reads its source only once a thread waits for it. */
#include <cuda_runtime.h>

#include "cuda/ptx_hopper.cuh"

#include <string.h>

#include <algorithm>
#include <vector>

namespace emulation {
namespace {

constexpr int MAX_COLS = 256, N_ROWS = 16, STEP_BYTES = 32;

struct bulk_copy {
    void *shared;
    const void *global;
    int n_bytes;
    uint64_t *barrier;
};

struct wgmma {
    uint32_t a[4];
    uint64_t descriptor;
    wgmma_form form;
    int group;
};

/* A thread's unfinished products. They all have the same sums, which are kept here meanwhile. */
struct wgmma_queue {
    std::vector<wgmma> products;
    int n_committed;
    bool is_fenced;
    void *registers;
    union {
        float floats[MAX_COLS / 2];
        int32_t integers[MAX_COLS / 2];
    } sums;
};

struct block_state {
    uint64_t serial;
    std::vector<bulk_copy> copies;
    wgmma_queue queues[MAX_THREADS];
};

block_state blocks[N_RESIDENTS];

block_state &enter() {
    block_state &block = blocks[resident_index()];
    if (architecture() != 90)
        fault("an instruction of sm_90a on sm_%d", architecture());
    if (block.serial == block_serial())
        return block;
    block.serial = block_serial();
    if (!block.copies.empty())
        fault("an earlier block ended before its bulk copies");
    for (wgmma_queue &queue : block.queues) {
        if (!queue.products.empty())
            fault("an earlier block ended before its wgmmas");
        queue.is_fenced = false;
    }
    return block;
}

/* ---- Barriers ---- */

struct [[gnu::may_alias]] barrier_state {
    int32_t n_bytes_missing;
    uint16_t n_arrivals, n_missing : 15, parity : 1;

    void count(int n_arrived, int n_bytes) {
        if (n_arrived > n_missing)
            fault("too many arrivals at an mbarrier");
        n_missing -= n_arrived;
        n_bytes_missing += n_bytes;
        if (abs(n_bytes_missing) >= 1 << 20)
            fault("an mbarrier was not initialized, or expects too many bytes");
        if (n_missing == 0 && n_bytes_missing == 0)
            n_missing = n_arrivals, parity ^= 1;
    }
};

barrier_state &state_of(uint64_t *barrier) {
    enter();
    check_shared(barrier, sizeof *barrier, sizeof *barrier);
    return *reinterpret_cast<barrier_state *>(barrier);
}

void land_copies(const uint64_t *barrier, barrier_state &state) {
    const auto land = [&](const bulk_copy &copy) {
        if (copy.barrier != barrier)
            return false;
        memcpy(copy.shared, copy.global, (size_t)copy.n_bytes);
        state.count(0, -copy.n_bytes);
        return true;
    };
    std::vector<bulk_copy> &copies = enter().copies;
    copies.erase(std::remove_if(copies.begin(), copies.end(), land), copies.end());
}

/* ---- Products ---- */

/* The depth runs along memory. Eight columns are a swizzle's width apart, and each eight are a stride apart.
 * Bits 7 and up of an address are XORed into bits 4 and up. */
void read_column(uint8_t (&out)[STEP_BYTES], uint64_t descriptor, int col) {
    const auto field = [&](int first_bit) { return (uint32_t)(descriptor >> first_bit & 0x3FFF) * 16; };
    const uint32_t mode = descriptor >> 62, width = mode == 0 ? 16 : 256 >> mode;
    if (descriptor >> 49 & 7)
        fault("a wgmma descriptor with a base offset is not modelled");
    for (size_t chunk = 0; chunk < 2; chunk++) {
        uint32_t address = field(0) + col / 8 * field(32) + col % 8 * width + chunk * (mode ? 16 : field(16));
        address ^= address >> 3 & (width - 16);
        check_shared(shared_pointer(address), 16, 16);
        memcpy(out + 16 * chunk, shared_pointer(address), 16);
    }
}

void widen(float *out, const void *bytes, int n_bytes, bool is_int8) {
    if (is_int8)
        std::copy_n(static_cast<const int8_t *>(bytes), n_bytes, out);
    else
        widen_halves(out, bytes, (size_t)n_bytes / 2);
}

/* A warp's 16 rows. The sums of one int8 step are exact in floats. */
void multiply(wgmma_queue *const (&lanes)[N_LANES], size_t index) {
    const wgmma &first = lanes[0]->products[index];
    const wgmma_form form = first.form;
    const int word_depth = form.is_int8 ? 4 : 2, depth = 8 * word_depth;
    float a[STEP_BYTES][N_ROWS];
    for (int lane = 0; lane < N_LANES; lane++) {
        const wgmma &mine = lanes[lane]->products[index];
        if (mine.descriptor != first.descriptor)
            fault("the lanes of a warp disagree on a wgmma descriptor");
        float values[16];
        widen(values, mine.a, sizeof mine.a, form.is_int8);
        for (int i = 0; i < 4; i++)
            for (int k = 0; k < word_depth; k++)
                a[(lane % 4 + i / 2 * 4) * word_depth + k][lane / 4 + i % 2 * 8] = values[i * word_depth + k];
    }
    for (int col = 0; col < form.n_cols; col++) {
        uint8_t bytes[STEP_BYTES];
        float b[STEP_BYTES], sums[N_ROWS] = {};
        read_column(bytes, first.descriptor, col);
        widen(b, bytes, STEP_BYTES, form.is_int8);
        for (int k = 0; k < depth; k++)
            for (int row = 0; row < N_ROWS; row++)
                sums[row] += a[k][row] * b[k];
        for (int row = 0; row < N_ROWS; row++) {
            auto &out = lanes[row % 8 * 4 + col % 8 / 2]->sums;
            const int i = col / 8 * 4 + row / 8 * 2 + col % 2;
            if (form.is_int8)
                out.integers[i] = (form.adds ? out.integers[i] : 0) + (int32_t)sums[row];
            else
                out.floats[i] = (form.adds ? out.floats[i] : 0) + sums[row];
        }
    }
}

size_t register_bytes(wgmma_form form) {
    return (size_t)form.n_cols / 2 * sizeof(float);
}

struct wait_operands {
    wgmma_queue *queue;
    size_t n_due;
};

void finish_wgmmas(void *const operands[N_LANES]) {
    const size_t n_due = static_cast<const wait_operands *>(operands[0])->n_due;
    wgmma_queue *lanes[N_LANES];
    for (int lane = 0; lane < N_LANES; lane++) {
        const auto *mine = static_cast<const wait_operands *>(operands[lane]);
        if (!mine || mine->n_due != n_due)
            fault("the lanes of a warp started different wgmmas");
        lanes[lane] = mine->queue;
    }
    for (size_t i = 0; i < n_due; i++)
        multiply(lanes, i);
    for (wgmma_queue *queue : lanes) {
        if (n_due > 0 && n_due == queue->products.size())
            memcpy(queue->registers, &queue->sums, register_bytes(queue->products[0].form));
        queue->products.erase(queue->products.begin(), queue->products.begin() + (ptrdiff_t)n_due);
    }
}

wgmma_queue &my_queue() {
    return enter().queues[threadIdx.x];
}

} // namespace

void init_barrier(uint64_t *barrier, int n_arrivals) {
    barrier_state &state = state_of(barrier);
    state = {};
    state.n_missing = state.n_arrivals = (uint16_t)n_arrivals;
}

void arrive_expecting(uint64_t *barrier, int n_bytes) {
    state_of(barrier).count(1, n_bytes);
}

void wait_for_phase(uint64_t *barrier, int parity) {
    barrier_state &state = state_of(barrier);
    if (state.parity != parity)
        return;
    wait_until("the phase of an mbarrier", [&] {
        if (state.parity == parity)
            land_copies(barrier, state);
        return state.parity != parity;
    });
}

void copy_bulk(void *shared, const void *global, int n_bytes, uint64_t *barrier) {
    state_of(barrier);
    if (n_bytes <= 0 || n_bytes % 16 != 0)
        fault("a bulk copy of %d bytes", n_bytes);
    check_shared(shared, (size_t)n_bytes, 16);
    check_global(global, (size_t)n_bytes, 16);
    fill_with_garbage(shared, (size_t)n_bytes);
    enter().copies.push_back({shared, global, n_bytes, barrier});
}

void begin_wgmmas() {
    my_queue().is_fenced = true;
}

void start_wgmma(void *sums, const uint32_t (&a)[4], uint64_t descriptor, wgmma_form form) {
    wgmma_queue &queue = my_queue();
    if (!queue.is_fenced)
        fault("a group of wgmmas without a fence before it");
    if (queue.products.empty()) {
        queue.registers = sums;
        memcpy(&queue.sums, sums, register_bytes(form));
        fill_with_garbage(sums, register_bytes(form));
    } else if (sums != queue.registers) {
        fault("wgmmas with two sets of sums at once are not modelled");
    }
    queue.products.push_back({{a[0], a[1], a[2], a[3]}, descriptor, form, queue.n_committed});
}

void commit_wgmmas() {
    wgmma_queue &queue = my_queue();
    queue.n_committed++;
    queue.is_fenced = false;
}

void wait_for_wgmmas(int n_pending) {
    wgmma_queue &queue = my_queue();
    wait_operands operands = {&queue, 0};
    for (const wgmma &product : queue.products)
        operands.n_due += product.group < queue.n_committed - n_pending;
    meet(finish_wgmmas, &operands);
}

} // namespace emulation
