/* The kernel layers, and the choice among them. */
#ifndef INFER_CPU_LAYERS_H
#define INFER_CPU_LAYERS_H

#include "self_check.h"

struct cpu_kernels;

/* Fills the whole table. */
typedef void layer_installer(struct cpu_kernels *table);

typedef struct cpu_layer {
    const char *name;
    layer_installer *install; /* NULL if this build lacks the layer */
    uint32_t features;        /* that it needs, from features.h */
    bool needs_check;
    bool (*request_permission)(void); /* may be NULL */
} cpu_layer;

/* Those of this family of processors, from the generic one to the most preferred, then one without a name. A
 * layer does not need the features of all those before it. */
const cpu_layer *infer_cpu_layers(void);

/* The last of `layers` that is built in and needs no more than `features`, up to the one named `cap`, which
 * may be NULL. NULL for an unknown name. */
const cpu_layer *infer_cpu_choose_layer(const cpu_layer *layers, uint32_t features, const char *cap);

typedef struct layer_request {
    const cpu_layer *layers;
    uint32_t features;
    const cpu_layer *first_choice; /* from infer_cpu_choose_layer */
    void (*warn)(const void *user, const char *message);
    const void *user;
} layer_request;

/* Opens the first choice. A layer that is refused permission or fails its check yields to the next, with a
 * warning. NULL if memory ran out. */
backend *infer_cpu_open_checked(const layer_request *request, host_memory memory);

/* On a few small ops, which reach each primitive of a layer. */
check_verdict infer_cpu_compare_backends(const backend *tested, const backend *trusted, host_memory memory);

const char *infer_cpu_kernel_name(const cpu_layer *layer, const type_info *type, int32_t activation_bits);

layer_installer infer_cpu_layer_generic, infer_cpu_layer_avx2, infer_cpu_layer_avxvnni,
    infer_cpu_layer_avx512bw, infer_cpu_layer_avx512vnni, infer_cpu_layer_avx512, infer_cpu_layer_amx,
    infer_cpu_layer_neon, infer_cpu_layer_dotprod, infer_cpu_layer_i8mm;

#endif
