#include "common/convert/prune.h"

#include <stdlib.h>

enum {
    FOUR = 4
};

bool infer_prune_parse(pruning *out, const char *text) {
    if (strcmp(text, "keep") == 0) {
        *out = (pruning){PRUNE_ZEROS};
        return true;
    }
    if (strcmp(text, "2:4") == 0) {
        *out = (pruning){PRUNE_FOURS, 0.5f};
        return true;
    }
    char *end;
    const double number = strtod(text, &end);
    const bool is_percent = strcmp(end, "%") == 0;
    const double share = is_percent ? number / 100 : number;
    if (end == text || (*end && !is_percent) || !(share >= 0 && share <= 1))
        return false;
    *out = (pruning){share > 0 ? PRUNE_ROWS : PRUNE_NOTHING, (float)share};
    return true;
}

/* ---- Units ---- */

static size_t unit_cols(const prune_rows *rows) {
    return rows->kind == SPARSE_BLOCKS ? SPARSE_GROUP_COLS : 1;
}

/* Of the tile whose weights start at `tile`. */
static bool is_zero(const float *tile, const prune_rows *rows, size_t unit) {
    const size_t width = unit_cols(rows);
    for (size_t row = 0; row < prune_tile_rows(rows->kind); row++)
        for (size_t col = unit * width; col < (unit + 1) * width; col++)
            if (tile[row * rows->n_cols + col] != 0)
                return false;
    return true;
}

/* Above 0, and in the order of what the unit's loss would be. */
static uint32_t rank_key(const float *tile, const prune_rows *rows, size_t unit) {
    const size_t width = unit_cols(rows);
    double sum = 0;
    for (size_t row = 0; row < prune_tile_rows(rows->kind); row++)
        for (size_t col = unit * width; col < (unit + 1) * width; col++) {
            const double weight = tile[row * rows->n_cols + col];
            sum += weight * weight * (rows->importance ? rows->importance[col] : 1);
        }
    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    return (uint32_t)(bits >> 32 & INT32_MAX) + 1;
}

size_t infer_prune_count_used(const prune_rows *rows) {
    size_t most = 0;
    for (size_t row = 0; row < rows->n_rows; row += prune_tile_rows(rows->kind)) {
        size_t n_used = 0;
        for (size_t unit = 0; unit < rows->n_cols / unit_cols(rows); unit++)
            n_used += !is_zero(rows->weights + row * rows->n_cols, rows, unit);
        most = n_used > most ? n_used : most;
    }
    return most;
}

/* ---- Choosing ---- */

static uint32_t count_below(const uint32_t *keys, size_t n, uint32_t limit) {
    uint32_t count = 0;
    for (size_t i = 0; i < n; i++)
        count += keys[i] < limit;
    return count;
}

/* The largest number that has at most `count` keys below it. Among a few, that is soonest found by trying
 * each. */
static uint32_t find_limit(const uint32_t *keys, size_t n, size_t count) {
    uint32_t limit = 0;
    for (size_t i = 0; i < (n > FOUR ? 32 : n); i++) {
        const uint32_t trial = n > FOUR ? limit | 1u << (31 - i) : keys[i];
        if (trial > limit && count_below(keys, n, trial) <= count)
            limit = trial;
    }
    return limit;
}

/* Turns the `count` least keys into 0, the earlier ones on ties. At most that many are 0 already. */
static void clear_least(uint32_t *keys, size_t n, size_t count) {
    const uint32_t limit = find_limit(keys, n, count);
    size_t n_ties = count - count_below(keys, n, limit);
    for (size_t i = 0; i < n; i++) {
        const bool takes_tie = keys[i] == limit && n_ties > 0;
        n_ties -= takes_tie;
        keys[i] = keys[i] < limit || takes_tie ? 0 : keys[i];
    }
}

static void mark_tile(bool *is_pruned, const float *tile, const prune_rows *rows, prune_pattern pattern,
                      float share) {
    const size_t width = unit_cols(rows), n_units = rows->n_cols / width;
    uint32_t *keys = rows->scratch;
    for (size_t unit = 0; unit < n_units; unit++)
        keys[unit] = is_pruned[unit * width]  ? 0
                     : pattern == PRUNE_ZEROS ? !is_zero(tile, rows, unit)
                                              : rank_key(tile, rows, unit);
    const size_t span = pattern == PRUNE_FOURS ? FOUR : n_units;
    for (size_t first = 0; first < n_units && pattern != PRUNE_ZEROS; first += span)
        clear_least(keys + first, span, count_pruned(share, span));
    for (size_t row = 0; row < prune_tile_rows(rows->kind); row++)
        for (size_t unit = 0; unit < n_units; unit++)
            for (size_t col = unit * width; col < (unit + 1) * width; col++)
                is_pruned[row * rows->n_cols + col] = keys[unit] == 0;
}

void infer_prune_mark(bool *is_pruned, const prune_rows *rows, prune_pattern pattern, float share) {
    for (size_t at = 0; at < rows->n_rows * rows->n_cols; at += prune_tile_rows(rows->kind) * rows->n_cols)
        mark_tile(is_pruned + at, rows->weights + at, rows, pattern, share);
}
