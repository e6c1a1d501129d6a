/* Brings a step_batch to the device. */
#ifndef INFER_CUDA_BATCH_CUH
#define INFER_CUDA_BATCH_CUH

#include "cuda/step.cuh"

namespace infer {

/* Memory that grows with the context, and then loses its contents. */
struct growing_buffer {
    uint8_t *data;
    size_t n_bytes;
};

struct mirrored_layer {
    bool is_used; /* by an op of this step; the others' lists may be missing, or another device's */
    const device_list *lists;
};

/* Start from zeros. Until a buffer moves, the addresses in a device_batch depend only on the range of ops,
 * on the counts of rows, selected rows and segments, and on whether there are adapters, so a graph may hold
 * them. */
struct batch_mirror {
    /* Both are  tokens | positions | token types | selected rows | row segments | segments | selected
     * segments | marks | mixes | packs | lists | page ids. */
    growing_buffer pinned, on_device;
    size_t n_equal_bytes; /* from their start */

    growing_buffer page_memory;
    int32_t n_pages; /* that are there */

    growing_buffer top; /* pinned, and written by a kernel */

    mirrored_layer *layers;
    int32_t n_layers;
    bool has_moved; /* for the owner to clear */
};

device_fault open_mirror(batch_mirror &mirror, const gpu &device, const program &p);
void close_mirror(batch_mirror &mirror, const gpu &device);

/* Starts the copies on s.stream, and fills s.batch and mirror.layers. The step before must have ended. */
void send_batch(step &s, batch_mirror &mirror, const step_batch &batch);

/* After a fault, when the copies may not have arrived. */
inline void forget_contents(batch_mirror &mirror) {
    mirror.n_equal_bytes = 0;
    mirror.n_pages = 0;
}

} // namespace infer

#endif
