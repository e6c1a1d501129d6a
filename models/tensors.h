/* Matches a file's tensors with their declarations. */
#ifndef INFER_MODELS_TENSORS_H
#define INFER_MODELS_TENSORS_H

#include "models/architecture.h"

enum {
    NO_LAYER = -1
};

/* NULL if absent. */
const tensor_decl *infer_models_find_tensor_decl(const tensor_tables tables, str name);

/* Declarations are numbered through their tables. NULL past the last. */
const tensor_decl *infer_models_tensor_decl(const tensor_tables tables, size_t index);
size_t infer_models_count_tensor_decls(const tensor_tables tables);

/* One tensor that a declaration calls for: its weight or its bias, in some layer. */
typedef struct expected_tensor {
    char name[GGUF_MAX_NAME];
    int32_t n_dims;
    int64_t shape[GGUF_MAX_DIMS]; /* 1 past n_dims */
    bool is_required;
    bool is_idle; /* it may be there, but takes no part */
} expected_tensor;

/* False if there can be no such tensor in a layer with these hyperparameters. */
bool infer_models_expect_tensor(expected_tensor *out, const tensor_decl *decl, bool is_bias,
                                const hparams *hp, int32_t layer);

typedef struct shape_text {
    char text[128];
} shape_text;

/* As in "[8192, 2048]". */
shape_text infer_models_shape_text(const int64_t *shape, int32_t n_dims);

static inline float vector_item(weight vector, int32_t index) {
    float item;
    infer_decode_row(&item, vector.rows.type, tensor_row(&vector.rows, (size_t)index), 1);
    return item;
}

typedef struct parameter {
    weight weight, bias;
} parameter;

/* The tensors of a sublayer, or those outside the layers. */
typedef struct tensor_set {
    const tensor_decl *const *tables;
    parameter *parameters; /* one for each declaration */
} tensor_set;

typedef struct tensor_binder {
    const gguf_file *file;
    graph *g;
    arena *memory;
    bool *is_bound; /* [file->n_tensors] */
} tensor_binder;

/* Finds every tensor of `tables`, alone or inside a fused one, and checks its type and shape. A matrix
 * that is multiplied gets its NAME.scale and NAME.column_map too. */
infer_status infer_models_bind(tensor_set *out, const tensor_binder *binder, const tensor_tables tables,
                               const hparams *hp, int32_t layer, infer_error *error);

/* Fails on a tensor that was left unbound, unless it belongs to a draft layer or only calibrates rounding. */
infer_status infer_models_check_all_bound(const tensor_binder *binder, const architecture *arch,
                                          const hparams *hp, infer_error *error);

/* Zeroed if the set does not have it. */
parameter infer_models_parameter(const tensor_set *set, const char *name);

/* A model's file with what its architecture declares of it. */
typedef struct declared_model {
    const gguf_file *file;
    const architecture *arch;
    model_hparams hp;
} declared_model;

infer_status infer_models_declare(declared_model *out, const gguf_file *file, arena *memory,
                                  infer_error *error);

/* Some rows of one of the file's matrices. */
typedef struct matrix_place {
    const gguf_tensor *tensor;
    int32_t first_row, n_rows;
    bool is_table; /* the name stands for its rows being looked up, and not for a product with it */
} matrix_place;

/* Finds a single matrix by its name, even inside a fused one, or tied to the token embedding. */
infer_status infer_models_find_matrix(matrix_place *out, const declared_model *model, const char *name,
                                      infer_error *error);

#endif
