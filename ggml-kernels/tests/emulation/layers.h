/* The x86 layers, built from the same sources against immintrin.h of this folder. */
#ifndef INFER_KERNEL_TESTS_EMULATION_LAYERS_H
#define INFER_KERNEL_TESTS_EMULATION_LAYERS_H

#include "cpu/layers.h"

/* The last has no name. */
extern const cpu_layer emulated_layers[];

#endif
