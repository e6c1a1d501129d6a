/* The host's floating-point mode, such as flushing to zero, must sway no result. */
#ifndef INFER_BASE_FLOAT_MODE_H
#define INFER_BASE_FLOAT_MODE_H

#include <fenv.h>

/* Returns the host's, which fesetenv restores. */
static inline fenv_t enter_default_mode(void) {
    fenv_t host_mode;
    fegetenv(&host_mode);
    fesetenv(FE_DFL_ENV);
    return host_mode;
}

#endif
