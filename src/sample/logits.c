#include "sample/logits.h"

#include <math.h>
#include <string.h>

#include "sample/sampler.h"

/* Four lanes are native to every target, so no run-time dispatch is needed and all CPUs give the same bits.
 */
typedef float floats __attribute__((vector_size(16)));
typedef int32_t masks __attribute__((vector_size(16)));
typedef uint32_t bits __attribute__((vector_size(16)));

enum {
    LANES = 4,
    BLOCK = 32 /* logits that are examined or summed together */
};

/* The block at `start`: in place, or in `spare` and padded with -infinity if the row ends inside it. */
static inline const float *block_at(float spare[BLOCK], const float *logits, int32_t n_vocab, int32_t start) {
    if (n_vocab - start >= BLOCK)
        return logits + start;
    for (int32_t i = 0; i < BLOCK; i++)
        spare[i] = i < n_vocab - start ? logits[start + i] : -INFINITY;
    return spare;
}

static inline floats load(const float *values) {
    floats lanes;
    memcpy(&lanes, values, sizeof lanes);
    return lanes;
}

/* False if the block holds a higher logit or a NaN. */
static inline int is_block_at_most(const float *block, float limit) {
    masks all = load(block) <= limit;
    for (int i = LANES; i < BLOCK; i += LANES)
        all &= load(block + i) <= limit;
    return all[0] & all[1] & all[2] & all[3];
}

infer_token infer_logits_argmax(const float *logits, int32_t n_vocab) {
    float spare[BLOCK], highest = -INFINITY;
    infer_token best = -1;
    for (int32_t start = 0; start < n_vocab; start += BLOCK) {
        const float *block = block_at(spare, logits, n_vocab, start);
        if (is_block_at_most(block, highest))
            continue;
        for (int32_t i = 0; i < BLOCK; i++) {
            if (!(block[i] < INFINITY))
                return -1;
            if (block[i] > highest) {
                highest = block[i];
                best = start + i;
            }
        }
    }
    return best;
}

/* e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. Exactly 1 at 0, and 0 where the result would not be a
 * normal number. */
static inline floats exp_lanes(floats x) {
    const float shifter = 0x1.8p23f; /* adding it leaves a rounded integer in the low bits */
    const float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f; /* n * ln2_high is exact */
    bits in_range = (bits)(x > -87.0f);
    x = (floats)((bits)x & in_range);
    floats shifted = x * 0x1.715476p0f + shifter, n = shifted - shifter;
    floats r = x - n * ln2_high - n * ln2_low, r2 = r * r;
    floats tail = (r * (1.0f / 6) + 0.5f) + r2 * ((r * (1.0f / 120) + 1.0f / 24) + r2 * (1.0f / 720));
    floats power = 1.0f + (r + r2 * tail);
    return (floats)(((bits)power + ((bits)shifted << 23)) & in_range);
}

double infer_logits_sum_exp(const float *logits, int32_t n_vocab, float highest) {
    float spare[BLOCK];
    double total = 0;
    for (int32_t start = 0; start < n_vocab; start += BLOCK) {
        const float *block = block_at(spare, logits, n_vocab, start);
        floats sum = {0};
        for (int i = 0; i < BLOCK; i += LANES)
            sum += exp_lanes(load(block + i) - highest);
        total += (sum[0] + sum[1]) + (sum[2] + sum[3]);
    }
    return total;
}

/* `heap` has its worst entry on top. Puts `entry` at or below the hole. */
static void sift_down(infer_logprob *heap, int32_t n_entries, int32_t hole, infer_logprob entry) {
    while (hole < n_entries / 2) {
        int32_t child = 2 * hole + 1;
        child += child + 1 < n_entries && ranks_before(heap[child], heap[child + 1]);
        if (!ranks_before(entry, heap[child]))
            break;
        heap[hole] = heap[child];
        hole = child;
    }
    heap[hole] = entry;
}

void infer_logits_top(infer_logprob *top, int32_t n_top, const float *logits, int32_t n_vocab) {
    if (n_top == 0)
        return;
    for (int32_t i = n_top - 1; i >= 0; i--)
        sift_down(top, n_top, i, (infer_logprob){i, logits[i]});

    float spare[BLOCK];
    for (int32_t start = n_top; start < n_vocab; start += BLOCK) {
        const float *block = block_at(spare, logits, n_vocab, start);
        if (is_block_at_most(block, top[0].logprob))
            continue;
        for (int32_t i = 0; i < BLOCK; i++)
            if (block[i] > top[0].logprob)
                sift_down(top, n_top, 0, (infer_logprob){start + i, block[i]});
    }

    for (int32_t n_left = n_top - 1; n_left > 0; n_left--) {
        infer_logprob worst = top[0];
        sift_down(top, n_left, 0, top[n_left]);
        top[n_left] = worst;
    }
}

double infer_log_sum_exp(const float *logits, int32_t n_vocab) {
    infer_token best = infer_logits_argmax(logits, n_vocab);
    return best < 0 ? NAN : logits[best] + log(infer_logits_sum_exp(logits, n_vocab, logits[best]));
}

void infer_top_logprobs(infer_logprob *top, int32_t n_top, const float *logits, int32_t n_vocab,
                        double log_sum_exp) {
    infer_logits_top(top, n_top, logits, n_vocab);
    for (int32_t i = 0; i < n_top; i++)
        top[i].logprob = (float)(top[i].logprob - log_sum_exp);
}
