/* Makes a plug-in of the fake GPUs: one, which faults after far more calls than loading takes. */
#include "engine/fake_gpus.h"

__attribute__((constructor)) static void plug_in(void) {
    fake_gpus = (fake_machine){.n_gpus = 1, .memory_bytes = 4ull << 30, .fail_at = 500};
}
