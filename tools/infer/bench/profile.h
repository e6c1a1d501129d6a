/* An engine's profiles, added up over runs and over the ops that are alike, and judged against the limits. */
#ifndef INFER_TOOL_PROFILE_H
#define INFER_TOOL_PROFILE_H

#include <jansson.h>

#include "infer.h"

/* Of each device that a model uses, as infer_model_get_device counts them. NaN where unknown. */
typedef struct device_rates {
    const char *name;
    infer_peak_rates peak;
} device_rates;

/* Start from zero. */
typedef struct profile_table {
    struct profile_row *rows; /* the slowest first */
    size_t n_rows, capacity;
} profile_table;

/* Adds the profile that the engine last recorded. The table borrows its labels from the engine. */
infer_status profile_add(profile_table *table, const infer_engine *engine, infer_error *error);
void profile_release(profile_table *table);

/* The least time in which all its steps could read their weights and cache. */
double profile_reading_seconds(const profile_table *table, const device_rates *devices);

/* Times are per step. */
void profile_print(const profile_table *table, const device_rates *devices);
json_t *profile_json(const profile_table *table, const device_rates *devices);

#endif
