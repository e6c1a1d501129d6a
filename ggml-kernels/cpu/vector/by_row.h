/* Reading the groups of a panel whose rows lie anywhere in a matrix that is packed by row (cpu/by_row.h). */
#ifndef INFER_CPU_VECTOR_BY_ROW_H
#define INFER_CPU_VECTOR_BY_ROW_H

#include "cpu/vector/codes.h"
#include "cpu/weave.h"

enum {
    FETCHED_LINES = 5 /* with each group, which is a little more than it reads */
};

typedef struct row_walk {
    const row_product *job;
    size_t at;                              /* in each row */
    size_t n_fetched_rows, n_fetched_bytes; /* of the upcoming rows, and of the next of those */
} row_walk;

/* No hardware foresees which rows come next. They are fetched at an even pace, since a burst would stall. */
static ALWAYS_INLINE void fetch_upcoming_rows(row_walk *walk) {
    const uint8_t *row = walk->job->upcoming[walk->n_fetched_rows % PANEL_ROWS];
    const size_t last = walk->job->row_bytes - 1;
    unrolled_for (size_t i = 0; i < FETCHED_LINES; i++) {
        const size_t at = walk->n_fetched_bytes + i * LINE_BYTES;
        __builtin_prefetch(row + (at < last ? at : last));
    }
    walk->n_fetched_bytes += FETCHED_LINES * LINE_BYTES;
    if (walk->n_fetched_bytes > last) {
        walk->n_fetched_bytes = 0;
        walk->n_fetched_rows++;
    }
}

static ALWAYS_INLINE const uint8_t *gather_next_group(spelled_group *room, row_walk *walk) {
    fetch_upcoming_rows(walk);
    unrolled_for (int part = 0; part < STRIP_VECS; part++) {
        uvec lines[4];
        unrolled_for (int i = 0; i < 4; i++)
            lines[i] = gather_pieces(walk->job->rows + part * LANES + i, walk->at);
        weave_twice(lines, 4);
        unrolled_for (int i = 0; i < 4; i++)
            room->lines[i][part] = lines[i];
    }
    walk->at += PIECE_BYTES;
    return (const uint8_t *)room;
}

#endif
