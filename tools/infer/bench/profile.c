#include "profile.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "../output.h"
#include "base/memory.h"

typedef struct profile_row {
    const char *op, *kernel, *shape;
    double n_calls, n_rows, seconds, integer_macs, float_macs, bytes;
    size_t device;
} profile_row;

/* ---- Adding up ---- */

static void add_row(profile_row *sum, const profile_row *row) {
    sum->n_calls += row->n_calls;
    sum->n_rows += row->n_rows;
    sum->seconds += row->seconds;
    sum->integer_macs += row->integer_macs;
    sum->float_macs += row->float_macs;
    sum->bytes += row->bytes;
}

static double rows_per_call(const profile_row *row) {
    return row->n_rows / row->n_calls;
}

/* In a prompt, the last layer's products run on one row, and are unlike those of the other layers. */
static bool are_alike(const profile_row *a, const profile_row *b) {
    return a->device == b->device && strcmp(a->op, b->op) == 0 && strcmp(a->kernel, b->kernel) == 0 &&
           strcmp(a->shape, b->shape) == 0 && rows_per_call(a) == rows_per_call(b);
}

static int slowest_first(const void *a, const void *b) {
    double x = ((const profile_row *)a)->seconds, y = ((const profile_row *)b)->seconds;
    return (x < y) - (x > y);
}

infer_status profile_add(profile_table *table, const infer_engine *engine, infer_error *error) {
    const infer_profile_entry *entry;
    for (size_t index = 0; (entry = infer_engine_get_profile_entry(engine, index)); index++) {
        if (entry->n_calls == 0)
            continue;
        if (!infer_reserve(NULL, &table->rows, &table->capacity, table->n_rows + 1, sizeof *table->rows))
            return FAIL_MEMORY(error, "the profile");
        profile_row row = {entry->op,
                           entry->kernel,
                           entry->shape,
                           (double)entry->n_calls,
                           (double)entry->n_rows,
                           entry->seconds,
                           entry->integer_macs,
                           entry->float_macs,
                           entry->bytes,
                           entry->device};
        size_t i = 0;
        while (i < table->n_rows && !are_alike(&table->rows[i], &row))
            i++;
        if (i < table->n_rows)
            add_row(&table->rows[i], &row);
        else
            table->rows[table->n_rows++] = row;
    }
    if (table->n_rows > 0)
        qsort(table->rows, table->n_rows, sizeof *table->rows, slowest_first);
    return INFER_OK;
}

void profile_release(profile_table *table) {
    infer_release(NULL, table->rows);
    *table = (profile_table){0};
}

/* Its calls are the steps. */
static profile_row total_of(const profile_table *table) {
    profile_row total = {"total", "", ""};
    double n_steps = 0;
    for (const profile_row *row = table->rows; row < table->rows + table->n_rows; row++) {
        add_row(&total, row);
        n_steps = strcmp(row->op, "schedule") == 0 ? row->n_calls : n_steps;
    }
    total.n_calls = n_steps;
    total.n_rows = 0;
    return total;
}

double profile_reading_seconds(const profile_table *table, const device_rates *devices) {
    double seconds = 0;
    for (const profile_row *row = table->rows; row < table->rows + table->n_rows; row++)
        seconds += row->bytes > 0 ? row->bytes / devices[row->device].peak.bytes_per_second : 0;
    return seconds;
}

/* ---- Judging ---- */

/* The limit that allows the least speed, and the time that the work would take at that speed. */
typedef struct bound {
    const char *limit; /* NULL for a row without work */
    double seconds;
} bound;

static bound bound_of(const profile_row *row, const device_rates *devices) {
    if (row->bytes == 0 && row->integer_macs == 0 && row->float_macs == 0)
        return (bound){NULL, 0};
    const infer_peak_rates *limits = &devices[row->device].peak;
    double memory = row->bytes / limits->bytes_per_second;
    double compute = row->float_macs / limits->float_macs_per_second;
    if (row->integer_macs > 0)
        compute += row->integer_macs / limits->integer_macs_per_second;
    return compute > memory ? (bound){"compute", compute} : (bound){memory > 0 ? "memory" : NULL, memory};
}

static double macs_of(const profile_row *row) {
    return row->integer_macs + row->float_macs;
}

/* ---- Reporting ---- */

typedef struct column_widths {
    int op, device, kernel, shape;
} column_widths;

static int widen(int width, const char *text) {
    return (int)strlen(text) > width ? (int)strlen(text) : width;
}

static void print_figure(double figure, int width, int n_decimals) {
    if (figure > 0)
        printf(" %*.*f |", width, n_decimals, figure);
    else
        printf(" %*s |", width, "");
}

static void print_row(const profile_row *row, const char *device, const profile_row *total, bound least,
                      column_widths widths) {
    printf("| %-*s | %-*s | %-*s | %-*s |", widths.op, row->op, widths.device, device, widths.kernel,
           row->kernel, widths.shape, row->shape);
    print_figure(rows_per_call(row), 4, 0);
    printf(" %5.3g | %9.3f | %5.1f%% |", row->n_calls / total->n_calls, 1e3 * row->seconds / total->n_calls,
           100 * row->seconds / total->seconds);
    print_figure(1e-9 * macs_of(row) / row->seconds, 7, 1);
    print_figure(1e-9 * row->bytes / row->seconds, 6, 1);
    if (least.limit && !isnan(least.seconds))
        printf(" %3.0f%% %-7s |\n", 100 * least.seconds / row->seconds, least.limit);
    else
        printf(" %12s |\n", "");
}

static void print_rule(column_widths widths) {
    const int left[] = {widths.op, widths.device, widths.kernel, widths.shape};
    for (size_t column = 0; column < COUNT(left); column++) {
        fputs("| ", stdout);
        for (int i = 0; i < left[column]; i++)
            putchar('-');
        putchar(' ');
    }
    puts("| ---: | ----: | --------: | -----: | ------: | -----: | ------------ |");
}

void profile_print(const profile_table *table, const device_rates *devices) {
    const profile_row total = total_of(table), *end = table->rows + table->n_rows;
    column_widths widths = {widen(0, total.op), widen(0, "device"), widen(0, "kernel"), widen(0, "shape")};
    for (const profile_row *row = table->rows; row < end; row++)
        widths = (column_widths){widen(widths.op, row->op), widen(widths.device, devices[row->device].name),
                                 widen(widths.kernel, row->kernel), widen(widths.shape, row->shape)};
    printf("| %-*s | %-*s | %-*s | %-*s | rows | calls |   ms/step |  share |  GMAC/s |   GB/s | of the "
           "limit |\n",
           widths.op, "op", widths.device, "device", widths.kernel, "kernel", widths.shape, "shape");
    print_rule(widths);
    bound all = {""};
    for (const profile_row *row = table->rows; row < end; row++) {
        print_row(row, devices[row->device].name, &total, bound_of(row, devices), widths);
        all.seconds += bound_of(row, devices).seconds;
    }
    print_row(&total, "", &total, all, widths);
}

static json_t *json_row(const profile_row *row, const char *device, const profile_row *total, bound least) {
    // clang-format off
    return json_pack("{ss ss ss ss so so so so so so so so ss? so}",
                     "op", row->op,
                     "device", device,
                     "kernel", row->kernel,
                     "shape", row->shape,
                     "rows", output_json_number(rows_per_call(row)),
                     "calls", output_json_number(row->n_calls / total->n_calls),
                     "macs", output_json_number(macs_of(row) / total->n_calls),
                     "bytes", output_json_number(row->bytes / total->n_calls),
                     "ms", output_json_number(1e3 * row->seconds / total->n_calls),
                     "share", output_json_number(row->seconds / total->seconds),
                     "gmacs", output_json_number(1e-9 * macs_of(row) / row->seconds),
                     "gbs", output_json_number(1e-9 * row->bytes / row->seconds),
                     "limit", least.limit,
                     "limit_share", output_json_number(least.limit ? least.seconds / row->seconds : NAN));
    // clang-format on
}

json_t *profile_json(const profile_table *table, const device_rates *devices) {
    const profile_row total = total_of(table);
    json_t *rows = json_array();
    for (const profile_row *row = table->rows; row < table->rows + table->n_rows; row++)
        output_json_append(&rows, json_row(row, devices[row->device].name, &total, bound_of(row, devices)));
    return rows;
}
