/* compare_logits BASE OTHER POSITIONS LIMIT: succeeds if the mean KL(base ‖ other) of two outputs of
 * `infer logits` is below the limit. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/mapped_file.h"

static size_t find_best(const float *logits, size_t n) {
    size_t best = 0;
    for (size_t i = 1; i < n; i++)
        best = logits[i] > logits[best] ? i : best;
    return best;
}

static double log_of_total(const float *logits, size_t n) {
    const double largest = logits[find_best(logits, n)];
    double total = 0;
    for (size_t i = 0; i < n; i++)
        total += exp(logits[i] - largest);
    return largest + log(total);
}

static double divergence(const float *base, const float *other, size_t n) {
    const double base_total = log_of_total(base, n), other_total = log_of_total(other, n);
    double sum = 0;
    for (size_t i = 0; i < n; i++)
        sum += exp(base[i] - base_total) * (base[i] - base_total - (other[i] - other_total));
    return sum;
}

static bool are_close(const float *base, const float *other, size_t n_positions, size_t n_vocab,
                      double limit) {
    double mean = 0, worst = 0;
    size_t n_agreed = 0;
    for (size_t i = 0; i < n_positions; i++, base += n_vocab, other += n_vocab) {
        const double kl = divergence(base, other, n_vocab);
        mean += kl / (double)n_positions;
        worst = fmax(worst, kl);
        n_agreed += find_best(base, n_vocab) == find_best(other, n_vocab);
    }
    printf("mean KL %.3g, at most %.3g; the same best token at %zu of %zu positions\n", mean, worst, n_agreed,
           n_positions);
    return mean < limit; /* which a NaN is not */
}

int main(int argc, char **argv) {
    const size_t n_positions = argc == 5 ? strtoul(argv[3], NULL, 10) : 0;
    if (n_positions == 0) {
        fputs("usage: compare_logits BASE OTHER POSITIONS LIMIT\n", stderr);
        return 2;
    }
    mapped_file base = {0}, other = {0};
    infer_error error;
    bool is_close = false;
    if (infer_file_map(&base, argv[1], &error) != INFER_OK ||
        infer_file_map(&other, argv[2], &error) != INFER_OK)
        fprintf(stderr, "compare_logits: %s\n", error.message);
    else if (base.n_bytes == 0 || base.n_bytes != other.n_bytes ||
             base.n_bytes % (n_positions * sizeof(float)))
        fprintf(stderr, "compare_logits: the files do not both hold the logits of %zu positions\n",
                n_positions);
    else
        is_close = are_close((const float *)base.data, (const float *)other.data, n_positions,
                             base.n_bytes / n_positions / sizeof(float), strtod(argv[4], NULL));
    infer_file_close(&base);
    infer_file_close(&other);
    return !is_close;
}
