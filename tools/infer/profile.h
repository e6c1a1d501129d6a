/* An engine's profiles, added up over runs and over the ops that are alike, and judged against the limits. */
#ifndef INFER_TOOL_PROFILE_H
#define INFER_TOOL_PROFILE_H

#include <jansson.h>

#include "infer.h"

/* Start from zero. */
typedef struct profile_table {
    struct profile_row *rows; /* the slowest first */
    size_t n_rows, capacity;
} profile_table;

/* Adds the profile that the engine last recorded. The table borrows its labels from the engine. */
infer_status profile_add(profile_table *table, const infer_engine *engine, infer_error *error);
void profile_release(profile_table *table);

/* The bytes of weights and cache that all its steps read. */
double profile_bytes(const profile_table *table);

/* Times are per step. */
void profile_print(const profile_table *table, const infer_peak_rates *limits);
json_t *profile_json(const profile_table *table, const infer_peak_rates *limits);

#endif
