/* One line of progress on stderr, with the time left. A bar is drawn only on a terminal. */
#ifndef INFER_TOOLS_PROGRESS_H
#define INFER_TOOLS_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>

/* Start from {.label = ...}, and finish with infer_progress_end. */
typedef struct progress_bar {
    const char *label; /* borrowed; may change between updates */
    bool counts_bytes; /* also show the amounts and the rate */
    bool logs;         /* without a terminal, print a plain line once a minute */

    bool is_started, is_drawn;
    uint64_t first_done; /* the rate leaves out what was done before the first update */
    double started_at, updated_at, logged_at;
} progress_bar;

/* Cheap to call often: it redraws ten times a second at most. `total` is 0 when unknown. */
void infer_progress_update(progress_bar *bar, uint64_t done, uint64_t total);

/* An infer_progress_fn whose `user` is a progress_bar. It never cancels. */
int infer_progress_callback(void *bar, float fraction);

/* Erases the line. Call it before printing anything else; a later update draws the bar again. */
void infer_progress_end(progress_bar *bar);

typedef struct size_text {
    char text[16];
} size_text;

/* "861 B", "269.1 MB": decimal units, as download pages show them. */
size_text infer_size_text(uint64_t n_bytes);

#endif
