/* NEON with sdot: Cortex-A55 and A75, Neoverse N1, Apple M1, and all later cores. */
#define LAYER_NAME      "dotprod"
#define HAS_DOT_PRODUCT 1
#define DOT_IS_SIGNED   1

enum {
    TILE_TOKENS = 4 /* 16 chains, 4 vectors of codes and 4 of activations */
};

#include "cpu/layers/neon.h"
#include "cpu/vector/all.h"

void infer_cpu_layer_dotprod(cpu_kernels *table) {
    install_vector_kernels(table);
}
