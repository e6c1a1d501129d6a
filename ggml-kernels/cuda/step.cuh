/* What an op sees as it launches its kernels. */
#ifndef INFER_CUDA_STEP_CUH
#define INFER_CUDA_STEP_CUH

#include "cuda/common.cuh"

namespace infer {

struct gpu {
    int32_t ordinal;
    int32_t architecture; /* 80, 89, 90... */
    int32_t n_multiprocessors;
    int32_t max_shared_bytes; /* that a block may ask for */
    uint32_t families;        /* only those that it has */
    host_memory memory;
};

/* A page_list on the device. */
struct device_list {
    int32_t first_page; /* an index into device_batch::page_ids */
    int32_t first_slot, end_slot;
    int32_t n_chosen; /* with a choice */
    int32_t n_shared; /* pages at its start that all of its pack has */
    uint16_t *queries;
    page_choice *choice;
};

struct device_segment {
    int32_t first_row, n_rows;
};

/* An adapter_mix on the device, for one program. */
struct device_mix {
    const low_rank *terms[MAX_ADAPTERS];
    float scales[MAX_ADAPTERS];
    int32_t count;
};

/* A step_batch in device memory, all in place before the step's first kernel starts. */
struct device_batch {
    const int32_t *tokens, *positions, *token_types, *selected_rows;
    const bool *is_sparse; /* [n_rows] */
    const device_segment *segments;
    const device_segment *selected_segments; /* the range of selected_rows that each segment has */
    const int32_t *row_segments;             /* [n_rows] */
    const device_mix *mixes;                 /* [n_segments], unless none has adapters */
    int32_t n_rows, n_segments;
    /* If every segment has one row, those that start with the same pages form packs. */
    const int32_t *packed_rows;  /* pack by pack */
    const device_segment *packs; /* ranges of those */
    int32_t n_packs, n_packed_rows;
    const int32_t *page_ids;
    void *const *page_memory;
};

constexpr int32_t N_COUNTERS = 4096;

/* A hash set, which forgets when it is crowded. */
struct kernel_set {
    const void *handles[256];
};

/* Also clears the error, which the runtime would otherwise keep for the thread. */
inline device_fault fault_of(cudaError_t error) {
    if (error == cudaSuccess)
        return nullptr;
    cudaGetLastError();
    return cudaGetErrorString(error);
}

/* A step may be captured once and replayed for any batch with as many rows, selected rows, segments, packs
 * and packed rows, with sparse rows if it had some, and with the same `rank` in each op. So only that may
 * shape a launch; all else is read on the device.
 *
 * To size the workspace, ops are also called with `is_measuring`, when they take their scratch but launch
 * nothing, and no pointer is valid. That is done for up to 64 rows, each power of 2 and the most rows, with
 * one segment and with one per row, packed in pairs, with sparse rows and without, and with the highest rank
 * and none. Between those counts, scratch must not exceed that of the next above. */
struct step {
    const gpu *device;
    const ::program *program;
    int32_t n_rows; /* of this op */
    int32_t rank;   /* its total_rank */
    device_batch batch;
    bool has_sparse_rows;
    const device_list *lists; /* of this op's layer: [segment][head] */
    cudaStream_t stream;
    struct blas *blas; /* NULL without FAMILY_BLAS, or if the program has no use for it */
    int32_t *counters; /* N_COUNTERS zeros, which a kernel may count in if it leaves them 0 */
    uint8_t *scratch;  /* begins anew for each op */
    size_t scratch_used, scratch_bytes;
    bool is_measuring;
    device_fault fault; /* the first; nothing is launched after it */

    /* For launch_kernel. */
    kernel_set *configured_kernels; /* may be NULL, at a cost in speed */
    bool follows_kernel;

    bool has(kernel_family family) const {
        return device->families & family;
    }
    bool launches() const {
        return !is_measuring && !fault;
    }
    float *value(int32_t id) const {
        return program->values[id].data;
    }
    int32_t width(int32_t id) const {
        return program->values[id].width;
    }
    const int32_t *table_rows(const op &node) const {
        const table_index index = node.embed.index;
        return index == BY_TOKEN ? batch.tokens : index == BY_POSITION ? batch.positions : batch.token_types;
    }

    void check(cudaError_t error) {
        const device_fault latest = fault_of(error);
        fault = fault ? fault : latest;
    }

    /* Never NULL, so that code which asks whether it has an array goes the same way when it is measured. */
    template <class T> T *take(size_t count) {
        const size_t offset = scratch_used;
        scratch_used += round_up(count * sizeof(T), 256);
        if (launches() && scratch_used > scratch_bytes)
            fault = "a kernel needs more scratch memory than was planned";
        return static_cast<T *>(launches() ? static_cast<void *>(scratch + offset) : this);
    }
};

struct launch_shape {
    dim3 grid;
    int32_t n_threads;
    int32_t shared_bytes = 0;
    int32_t min_registers = 0; /* for a thread; a kernel that was compiled with fewer is refused */
};

void launch_kernel(step &s, const void *kernel, const launch_shape &shape, void *arguments);

/* Every kernel takes one struct, and follows the rules of dependent launch in ptx.cuh. */
template <class Arguments>
void launch(step &s, void (*kernel)(Arguments), const launch_shape &shape, Arguments arguments) {
    if (s.launches())
        launch_kernel(s, kernel_handle(kernel), shape, &arguments);
}

/* ---- The ops ---- */

void run_rowwise(step &s, const op &node); /* all that need neither a weight matrix nor a cache */
void run_embed(step &s, const op &node);
void run_linear(step &s, const op &node);
void run_linear_by_head(step &s, const op &node);
void run_experts(step &s, const op &node);
void run_attention(step &s, const op &node);
void run_convolve(step &s, const op &node);
void run_delta_scan(step &s, const op &node);

constexpr int32_t MAX_TOP = 256;

/* step_batch::top, for s.n_rows rows of this value. */
void find_top(step &s, int32_t value, top_logit *out, int32_t n_top);

size_t kv_page_bytes(const cache_spec &cache);
size_t state_bytes(const cache_spec &cache);

/* From a recurrent state's record to the host's copy of its page, or the other way. */
void move_state(float *to, const float *from, const cache_spec &cache, bool is_to_page);

} // namespace infer

#endif
