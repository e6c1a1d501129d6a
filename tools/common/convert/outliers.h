/* Chooses column maps (ops.h) and applies them to weights. A map is [COLUMN_MAP_ROWS][n_cols] floats.
 *
 * A rotation spreads a rounding error evenly over its span, where the largest inputs then multiply it. So a
 * rotated type cannot spare its important columns as the others do. A map does it instead: it sorts the
 * columns by their inputs, largest first, and moves half of each input's size, on a log scale, into the
 * weights. */
#ifndef INFER_TOOLS_OUTLIERS_H
#define INFER_TOOLS_OUTLIERS_H

#include "base/error.h"
#include "ops.h"

static inline bool type_wants_map(const type_info *type) {
    return type->is_rotated;
}

/* `squares` is [n_matrices][n_cols]: sums or means of the squared inputs, finite and not negative. Only the
 * ratios within a matrix matter, and one whose values are all equal is left out. Nothing else enters, so
 * matrices that share an input get one map. */
infer_status infer_outliers_choose_map(float *map, const float *squares, size_t n_cols, size_t n_matrices,
                                       infer_error *error);

/* Turns true weights into those to store: column c becomes weights[sources[c]] / factors[c]. In place. */
infer_status infer_outliers_map_rows(float *rows, size_t n_rows, size_t n_cols, const float *map,
                                     infer_error *error);
infer_status infer_outliers_unmap_rows(float *rows, size_t n_rows, size_t n_cols, const float *map,
                                       infer_error *error);

#endif
