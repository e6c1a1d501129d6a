#ifndef INFER_EMULATION_SHARED_H
#define INFER_EMULATION_SHARED_H

#include "runtime.h"

namespace emulation {

/* The shared memory of one kernel, which each block finds full of garbage. */
class shared_memory {
  public:
    void begin_kernel(size_t dynamic_bytes);
    void begin_block();
    void end_block();

    /* Around the turn of another kernel, which may have the same static variables. */
    void suspend();
    void resume();

    /* As many as the first block wrote. */
    size_t static_bytes() const {
        return n_written_bytes;
    }

  private:
    static constexpr size_t MARGIN_BYTES = 1024; /* on either side of the dynamic memory */

    alignas(1024) uint8_t window[MARGIN_BYTES + MOST_SHARED_BYTES + MARGIN_BYTES];
    size_t window_bytes; /* without the margins */
    /* The static variables of all kernels lie together, so the first block shows which are this one's. */
    uint8_t *static_start, *static_end;
    size_t n_written_bytes;
    bool is_first_block;
    std::vector<uint32_t> saved_statics;
};

} // namespace emulation

#endif
