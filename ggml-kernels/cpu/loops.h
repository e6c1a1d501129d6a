/* What the loops of the CPU backend are written with. */
#ifndef INFER_CPU_LOOPS_H
#define INFER_CPU_LOOPS_H

#include "integers.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))

/* For a loop whose count is a constant once its function is inlined. Given a number, clang would unroll
 * before that. */
#if defined(INFER_KEEP_LOOPS) /* for builds that must compile quickly rather than run so */
#define unrolled_for for
#elif defined(__clang__)
#define unrolled_for _Pragma("clang loop unroll(full)") for
#else
#define unrolled_for _Pragma("GCC unroll 16") for
#endif

#endif
