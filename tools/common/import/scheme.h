/* How a checkpoint says that its matrices are quantized: the settings of GPTQ, AWQ, FP8, MXFP4 and BitNet. */
#ifndef INFER_TOOLS_IMPORT_SCHEME_H
#define INFER_TOOLS_IMPORT_SCHEME_H

#include <jansson.h>

#include "formats/formats.h"
#include "infer.h"

/* Where AutoGPTQ and the first versions of AutoAWQ keep the settings that config.json may lack. */
#define GPTQ_SETTINGS_FILE "quantize_config.json"
#define AWQ_SETTINGS_FILE  "quant_config.json"

typedef enum packing {
    PACKING_NONE,
    PACKING_GPTQ_V1,          /* each zero point is stored less 1 */
    PACKING_GPTQ_V1_BORROWED, /* GPTQModel subtracts from whole words, so a 0 borrows from its neighbour */
    PACKING_GPTQ_V2,
    PACKING_AWQ_GEMM,
    PACKING_FP8,
    PACKING_MXFP4,
    PACKING_TERNARY_LATENT,     /* floats that are still to be rounded */
    PACKING_TERNARY_MULTIPLIED, /* by the stored scale */
    PACKING_TERNARY_DIVIDED
} packing;

static inline bool is_gptq_or_awq(packing kind) {
    return kind >= PACKING_GPTQ_V1 && kind <= PACKING_AWQ_GEMM;
}

static inline bool is_ternary_packing(packing kind) {
    return kind >= PACKING_TERNARY_LATENT;
}

typedef struct quant_scheme {
    packing packing;
    int32_t bits;
    int64_t group_size; /* -1: whole rows */
    int64_t block_rows; /* of FP8's groups */
    bool is_symmetric;  /* every zero point is said to be the middle code */
    bool is_act_order;  /* groups are said to be scattered over the row */
    bool varies;        /* some matrices have other bits, groups or symmetry */
} quant_scheme;

/* `config` is the contents of `folder`'s config.json. Fails on a scheme that cannot be read. */
infer_status infer_import_scheme_load(quant_scheme *out, const json_t *config, const char *folder,
                                      infer_error *error);

/* The smallest type that loses next to nothing of such a checkpoint. NULL if it is not quantized. */
const type_info *infer_import_scheme_type(const quant_scheme *scheme);

#endif
