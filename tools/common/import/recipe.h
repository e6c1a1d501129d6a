/* How one of the file's tensors is made from a checkpoint's. tensors.c plans that, and rows.c
 * reads. */
#ifndef INFER_TOOLS_IMPORT_RECIPE_H
#define INFER_TOOLS_IMPORT_RECIPE_H

#include "common/import/fp8.h"
#include "common/import/tensors.h"
#include "common/import/ternary.h"
#include "models/tensors.h"

/* A reordering of one axis: from `first` on, the source's [..][a][b][run] is wanted as [..][b][a][run].
 * Zeroed, it keeps the order. */
typedef struct regrouping {
    int64_t first, a, b, run;
} regrouping;

/* The rows or the columns of one matrix, as the file has them, within those of its source. */
typedef struct source_axis {
    int64_t length;      /* in the source */
    int64_t first, step; /* of those that are taken */
    regrouping order;
} source_axis;

struct tensor_recipe {
    const float *computed;      /* the values of a vector that has no source */
    const safetensor **sources; /* one for all matrices, or one for each */
    int64_t n_sources;
    source_axis rows, cols;
    uint32_t transforms;

    /* Unless the source is of plain floats, one of these is set. */
    packed_matrix *packed; /* one for each source, zeroed where that is of floats */
    uint32_t traits;       /* of all those */
    fp8_matrix *fp8;       /* one for each source, likewise */
    const safetensor *mxfp4_scales;
    ternary_matrix ternary;
};

/* Sets only the axes and the transforms, for the weight of a declaration. */
infer_status infer_import_plan_matrix(tensor_recipe *out, const expected_tensor *wanted,
                                      const tensor_decl *decl, const architecture *arch, const hparams *hp,
                                      infer_error *error);

#endif
