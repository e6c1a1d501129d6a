#include "common/convert/outliers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* Of a mean square over the median one. A column that was quiet on one text may not be on another, so it is
 * amplified by 2 at most. Beyond the upper limit its weights would outgrow the integer steps of their row. */
#define MIN_RATIO 0x1p-4
#define MAX_RATIO 0x1p20

typedef struct column {
    double size;
    size_t index;
} column;

static int largest_first(const void *left, const void *right) {
    const column *a = left, *b = right;
    if (a->size != b->size)
        return a->size > b->size ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

/* Every expert that fired counts alike. */
static void add_shares(column *columns, const float *squares, size_t n_cols) {
    double total = 0;
    bool is_flat = true;
    for (size_t c = 0; c < n_cols; c++) {
        total += squares[c];
        is_flat &= squares[c] == squares[0];
    }
    for (size_t c = 0; c < n_cols && !is_flat; c++)
        columns[c].size += squares[c] / total;
}

/* Among the columns that are not dead. A mean would be set by a few outliers. */
static double median_size(const column *sorted, size_t n_cols) {
    while (n_cols > 0 && sorted[n_cols - 1].size == 0)
        n_cols--;
    return sorted[n_cols / 2].size;
}

infer_status infer_outliers_choose_map(float *map, const float *squares, size_t n_cols, size_t n_matrices,
                                       infer_error *error) {
    column *columns = infer_alloc(NULL, n_cols, sizeof *columns);
    if (!columns)
        return FAIL_MEMORY(error, "a column map");
    for (size_t c = 0; c < n_cols; c++)
        columns[c].index = c;
    for (size_t matrix = 0; matrix < n_matrices; matrix++)
        add_shares(columns, squares + matrix * n_cols, n_cols);
    qsort(columns, n_cols, sizeof *columns, largest_first);

    const double median = median_size(columns, n_cols);
    float *sources = map, *factors = map + n_cols;
    for (size_t c = 0; c < n_cols; c++) {
        const double ratio = median > 0 ? fmin(fmax(columns[c].size / median, MIN_RATIO), MAX_RATIO) : 1;
        sources[c] = (float)columns[c].index;
        factors[c] = (float)(1 / sqrt(sqrt(ratio)));
    }
    infer_release(NULL, columns);
    return INFER_OK;
}

typedef void row_change(float *restrict out, const float *restrict in, column_map map, size_t n_cols);

static void map_row(float *restrict stored, const float *restrict weights, column_map map, size_t n_cols) {
    for (size_t c = 0; c < n_cols; c++)
        stored[c] = weights[(int32_t)map.sources[c]] / map.factors[c];
}

static void unmap_row(float *restrict weights, const float *restrict stored, column_map map, size_t n_cols) {
    for (size_t c = 0; c < n_cols; c++)
        weights[(int32_t)map.sources[c]] = stored[c] * map.factors[c];
}

static infer_status change_rows(float *rows, size_t n_rows, size_t n_cols, const float *map,
                                row_change *change, infer_error *error) {
    float *copy = infer_alloc(NULL, n_cols, sizeof *copy);
    if (!copy)
        return FAIL_MEMORY(error, "a row of weights");
    for (float *row = rows; row < rows + n_rows * n_cols; row += n_cols) {
        memcpy(copy, row, n_cols * sizeof *copy);
        change(row, copy, (column_map){map, map + n_cols}, n_cols);
    }
    infer_release(NULL, copy);
    return INFER_OK;
}

infer_status infer_outliers_map_rows(float *rows, size_t n_rows, size_t n_cols, const float *map,
                                     infer_error *error) {
    return change_rows(rows, n_rows, n_cols, map, map_row, error);
}

infer_status infer_outliers_unmap_rows(float *rows, size_t n_rows, size_t n_cols, const float *map,
                                       infer_error *error) {
    return change_rows(rows, n_rows, n_cols, map, unmap_row, error);
}
