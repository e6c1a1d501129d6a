#ifndef INFER_EMULATION_SHARED_H
#define INFER_EMULATION_SHARED_H

#include <stddef.h>
#include <stdint.h>

namespace emulation {

/* The shared memory of one launch, which each block finds full of garbage. */
class shared_memory {
  public:
    explicit shared_memory(size_t dynamic_bytes);
    void begin_block();
    void end_block();

    /* What the first block wrote of it. */
    size_t static_bytes() const {
        return n_written_bytes;
    }

  private:
    /* The static variables of all kernels lie together, so the first block shows which are this one's. */
    uint8_t *static_start, *static_end;
    size_t n_written_bytes = 0;
    bool is_first_block = true;
};

} // namespace emulation

#endif
