#include "common/progress.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/utf8.h"
#include "common/clock.h"

#define ERASE_TO_END "\x1b[K"

enum {
    FIGURES_BYTES = 96,
    BAR_COLUMNS = 24,
    MIN_LABEL_COLUMNS = 20 /* on a narrow terminal the bar gives way before the label does */
};

static const double REDRAW_SECONDS = 0.1, LOG_SECONDS = 60;

size_text infer_size_text(uint64_t n_bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    double amount = (double)n_bytes;
    int unit = 0;
    for (; amount >= 999.95; unit++)
        amount /= 1000;
    size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit > 0, amount, units[unit]);
    return size;
}

/* 0 unless stderr is a terminal that can erase a line. */
static int terminal_columns(void) {
    const char *kind = getenv("TERM");
    if (!isatty(STDERR_FILENO) || (kind && strcmp(kind, "dumb") == 0))
        return 0;
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

/* " 37%  99.6 MB of 269.1 MB  24.9 MB/s  0:07 left", less whatever is unknown. Returns the length. */
static int format_figures(char *out, size_t size, const progress_bar *bar, uint64_t done, uint64_t total) {
    int length = total ? snprintf(out, size, " %3d%%", (int)(100.0 * (double)done / (double)total)) : 0;
    if (bar->counts_bytes)
        length += snprintf(out + length, size - length, "  %s", infer_size_text(done).text);
    if (bar->counts_bytes && total)
        length += snprintf(out + length, size - length, " of %s", infer_size_text(total).text);

    double elapsed = bar->updated_at - bar->started_at;
    if (elapsed < 1 || done <= bar->first_done)
        return length;
    double rate = (double)(done - bar->first_done) / elapsed;
    if (bar->counts_bytes)
        length += snprintf(out + length, size - length, "  %s/s", infer_size_text((uint64_t)rate).text);
    double left = total ? (double)(total - done) / rate : 0;
    int seconds = left < 1e6 ? (int)left : 0;
    if (seconds >= 3600)
        length += snprintf(out + length, size - length, "  %d:%02d:%02d left", seconds / 3600,
                           seconds / 60 % 60, seconds % 60);
    else if (seconds > 0)
        length += snprintf(out + length, size - length, "  %d:%02d left", seconds / 60, seconds % 60);
    return length;
}

static void draw(const progress_bar *bar, uint64_t done, uint64_t total, int n_columns) {
    char figures[FIGURES_BYTES] = "";
    int room = n_columns - 1; /* a line that wraps cannot be redrawn */
    int figures_length = format_figures(figures, sizeof figures, bar, done, total);
    if (figures_length > room)
        figures_length = room;
    room -= figures_length;

    char gauge[BAR_COLUMNS + sizeof " []"] = "";
    if (total && room >= MIN_LABEL_COLUMNS + (int)sizeof gauge) {
        char cells[BAR_COLUMNS];
        memset(cells, '-', sizeof cells);
        memset(cells, '#', (size_t)(BAR_COLUMNS * (double)done / (double)total));
        room -= snprintf(gauge, sizeof gauge, " [%.*s]", BAR_COLUMNS, cells);
    }

    /* Keep the label's end, where file names differ. No character has more columns than bytes. */
    const char *label = bar->label;
    if (strlen(label) > (size_t)room)
        label += strlen(label) - room;
    while (utf8_is_continuation(*label))
        label++;
    fprintf(stderr, "\r%s%s%.*s" ERASE_TO_END, label, gauge, figures_length, figures);
}

void infer_progress_update(progress_bar *bar, uint64_t done, uint64_t total) {
    double now = seconds_now();
    if (bar->is_started && now - bar->updated_at < REDRAW_SECONDS)
        return;
    if (!bar->is_started || done < bar->first_done) {
        bar->is_started = true;
        bar->first_done = done;
        bar->started_at = bar->logged_at = now;
    }
    bar->updated_at = now;
    int n_columns = terminal_columns();
    done = total && done > total ? total : done;
    if (n_columns > 0) {
        draw(bar, done, total, n_columns);
        bar->is_drawn = true;
    } else if (bar->logs && now - bar->logged_at >= LOG_SECONDS) {
        char figures[FIGURES_BYTES] = "";
        format_figures(figures, sizeof figures, bar, done, total);
        fprintf(stderr, "%s%s\n", bar->label, figures);
        bar->logged_at = now;
    }
}

int infer_progress_callback(void *bar, float fraction) {
    enum {
        N_STEPS = 1000000
    };
    infer_progress_update(bar, fraction > 0 ? (uint64_t)(fraction * N_STEPS) : 0, N_STEPS);
    return 0;
}

void infer_progress_end(progress_bar *bar) {
    if (bar->is_drawn)
        fputs("\r" ERASE_TO_END, stderr);
    bar->is_started = bar->is_drawn = false;
}
