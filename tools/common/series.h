/* The mean and spread of a series. */
#ifndef INFER_TOOLS_SERIES_H
#define INFER_TOOLS_SERIES_H

#include <math.h>
#include <stdint.h>

/* Welford's running form, which loses no digits when the spread is small. Start from zero. */
typedef struct series {
    int64_t count;
    double mean, squared_deviations;
} series;

static inline void series_add(series *s, double value) {
    double deviation = value - s->mean;
    s->mean += deviation / (double)++s->count;
    s->squared_deviations += deviation * (value - s->mean);
}

static inline double series_stddev(const series *s) {
    return s->count > 1 ? sqrt(s->squared_deviations / (double)(s->count - 1)) : 0;
}

/* The standard error of the mean. */
static inline double series_stderr(const series *s) {
    return s->count > 1 ? series_stddev(s) / sqrt((double)s->count) : 0;
}

#endif
