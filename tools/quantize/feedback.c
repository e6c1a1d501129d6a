/* Feedback moves the weights of a group while it is being rounded, so a grid that was fitted to them
 * beforehand no longer fits. Here many storable grids each round the whole group, feedback included, one per
 * vector lane, and the least loss wins. A flipped code changes all that follows it, so even close grids end
 * far apart, and the best of them is well below their mean. */
#include "quantize/feedback.h"

#include <stdlib.h>

#ifdef __has_feature
#define HAS_THREAD_SANITIZER __has_feature(thread_sanitizer)
#endif

/* The lanes do the same arithmetic at any width. ThreadSanitizer starts too late for the code that chooses.
 */
#if defined(__x86_64__) && !HAS_THREAD_SANITIZER
#define WIDE_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WIDE_VECTORS
#endif

enum {
    N_LANES = 32,
    SIDE = 6 /* of the square of lanes, where a grid has an origin too */
};

typedef float eight_floats __attribute__((vector_size(32)));

typedef union lanes {
    float at[N_LANES];
    eight_floats parts[N_LANES / 8];
} lanes;

typedef struct block_state {
    const type_info *type;
    const encoder *e;
    const block_loss *loss;
    const float *weights, *carried;
    const bool *is_pruned;
    float aims[MAX_BLOCK_SIZE]; /* if each earlier weight is stored as expected */
    /* What a weight is stored as, once it is rounded. Before, its aim, or 0 if it is pruned. */
    float expected[MAX_BLOCK_SIZE];
    block_codes codes;
} block_state;

/* The weights that share a grid. */
typedef struct group {
    int first, sub_block;
    float min, max;
} group;

typedef struct choice {
    grid grid;
    float loss;
    float aims[MAX_BLOCK_SIZE];
} choice;

static const float *pulls_on(const block_loss *loss, int j) {
    return loss->pulls + (size_t)j * loss->stride;
}

static int place_in_block(const block_state *b, int j) {
    return b->loss->columns[j] % b->type->block_size;
}

static bool is_kept(const block_state *b, int j) {
    return !b->is_pruned || !b->is_pruned[b->loss->columns[j]];
}

static inline float dot(const float *a, const float *b, int n) {
    float sums[8] = {0};
    int i = 0;
    for (; i + 8 <= n; i += 8)
        for (int lane = 0; lane < 8; lane++)
            sums[lane] += a[i + lane] * b[i + lane];
    for (; i < n; i++)
        sums[0] += a[i] * b[i];
    return ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
}

static void expect(block_state *b, int first, int end) {
    float errors[MAX_BLOCK_SIZE];
    for (int j = 0; j < end; j++) {
        if (j >= first) {
            float aim = b->weights[j] + b->carried[j] + dot(pulls_on(b->loss, j), errors, j);
            b->aims[j] = clamp(aim, -F16_MAX, F16_MAX);
            b->expected[j] = is_kept(b, j) ? b->aims[j] : 0;
        }
        errors[j] = b->weights[j] - b->expected[j];
    }
}

/* ---- The grids to try ---- */

static float between(float low, float high, int i, int n) {
    return low + (high - low) * (float)i / (float)(n - 1);
}

/* Each end of the group's range lies some steps past the grid's end, or short of it. */
static void span_range(grid trials[N_LANES], const encoder *e, const group *g) {
    for (int t = 0; t < N_LANES; t++) {
        float below = between(-0.7f, 1, t % SIDE, SIDE), above = between(-0.7f, 1, t / SIDE, SIDE);
        float step = (g->max - g->min) / (e->highest - e->lowest + below + above);
        trials[t] = (grid){step, g->min + (below - e->lowest) * step};
    }
}

/* The largest weight lies near the lowest level, which is the furthest from 0, or else near the highest. */
static void span_extreme(grid trials[N_LANES], const encoder *e, const group *g) {
    const int n_lowest = N_LANES * 3 / 4;
    float extreme = g->max > -g->min ? g->max : g->min, stride = e->format.bits == 2 ? 0.5f : e->gap;
    float shortest = fminf(-1.2f * stride, 0.1f * e->lowest);
    for (int t = 0; t < N_LANES; t++) {
        float end = t < n_lowest
                        ? e->lowest - between(shortest, 1.5f * stride, t, n_lowest)
                        : e->highest + between(-0.6f, 0.8f, t - n_lowest, N_LANES - n_lowest) * stride;
        trials[t] = (grid){extreme / end, 0};
    }
}

/* The nearest grids that are likely to round differently. */
static void surround(grid trials[N_LANES], const block_state *b, grid centre) {
    const encoder *e = b->e;
    const float span = (e->highest - e->lowest) / e->gap;
    const grid unit = infer_fit_unit(e, &b->codes);
    const grid apart = {
        fmaxf(fabsf(unit.step), fabsf(centre.step) * (e->format.has_offset ? 0.1f : 0.04f) / span),
        fmaxf(fabsf(unit.origin), 0.06f * centre.step)};
    for (int t = 0; t < N_LANES; t++) {
        int steps = e->format.has_offset ? t % SIDE - SIDE / 2 : t - N_LANES / 2;
        int origins = e->format.has_offset ? t / SIDE - SIDE / 2 + 1 : 0;
        trials[t] =
            (grid){centre.step + (float)steps * apart.step, centre.origin + (float)origins * apart.origin};
    }
}

/* ---- Trying them ---- */

static ALWAYS_INLINE void round_in_lanes(float losses[N_LANES], lanes *aims, const block_state *b, int first,
                                         const grid trials[N_LANES], bool has_table) {
    float steps[N_LANES], per_step[N_LANES], origins[N_LANES];
    lanes errors[MAX_BLOCK_SIZE];
    for (int t = 0; t < N_LANES; t++) {
        steps[t] = trials[t].step, per_step[t] = reciprocal(trials[t].step), origins[t] = trials[t].origin;
        losses[t] = 0;
    }
    for (int j = 0; j < b->e->group_size; j++) {
        const float *pulls = pulls_on(b->loss, first + j) + first;
        const float expected = b->expected[first + j], cost = b->loss->costs[first + j];
        const float kept = is_kept(b, first + j);
        eight_floats pulled[N_LANES / 8] = {0};
        for (int i = 0; i < j; i++)
            for (int part = 0; part < N_LANES / 8; part++)
                pulled[part] += pulls[i] * errors[i].parts[part];
        for (int part = 0; part < N_LANES / 8; part++)
            aims[j].parts[part] = b->aims[first + j] + pulled[part];
        const float *aim = aims[j].at;

#pragma GCC unroll 1
        for (int t = 0; t < N_LANES; t++) {
            float level = nearest_level(b->e, (aim[t] - origins[t]) * per_step[t], has_table);
            float stored = kept * level * steps[t] + origins[t];
            errors[j].at[t] = expected - stored;
            losses[t] += cost * (aim[t] - stored) * (aim[t] - stored);
        }
    }
}

WIDE_VECTORS static void keep_best(choice *best, block_state *b, const group *g, grid trials[N_LANES]) {
    for (int t = 0; t < N_LANES; t++)
        trials[t] = infer_fit_store(&b->codes, g->sub_block, b->e, trials[t]);
    float losses[N_LANES];
    lanes aims[MAX_BLOCK_SIZE];
    if (b->e->format.levels)
        round_in_lanes(losses, aims, b, g->first, trials, true);
    else
        round_in_lanes(losses, aims, b, g->first, trials, false);
    int winner = N_LANES - 1;
    for (int t = 0; t < N_LANES; t++)
        winner = losses[t] < losses[winner] ? t : winner;
    if (losses[winner] >= best->loss && isfinite(best->loss))
        return;
    best->grid = trials[winner];
    best->loss = losses[winner];
    for (int j = 0; j < b->e->group_size; j++)
        best->aims[j] = is_kept(b, g->first + j) ? aims[j].at[winner] : 0;
}

static float level_of(const code_format *format, uint8_t code) {
    return (float)(format->levels ? format->levels[code] : code - format->zero);
}

static void round_group(block_state *b, int first) {
    const encoder *e = b->e;
    expect(b, first, first + e->group_size);
    group g = {first, place_in_block(b, first) / e->group_size, F16_MAX, -F16_MAX};
    for (int j = first; j < first + e->group_size; j++) {
        g.min = clamp(b->expected[j], -F16_MAX, g.min);
        g.max = clamp(b->expected[j], g.max, F16_MAX);
    }
    choice best;
    best.loss = INFINITY;
    grid trials[N_LANES];
    (e->format.has_offset ? span_range : span_extreme)(trials, e, &g);
    /* The plain fit wins ties, as it knows zeros, constants and weights that are on a grid already. */
    trials[N_LANES - 1] = stored_grid(&e->format, &b->codes, g.sub_block);
    keep_best(&best, b, &g, trials);
    if (e->format.has_offset || !e->format.sub_block_size) { /* else there are no grids in between */
        surround(trials, b, best.grid);
        keep_best(&best, b, &g, trials);
    }

    uint8_t codes[MAX_BLOCK_SIZE];
    grid stored = infer_fit_store(&b->codes, g.sub_block, e, best.grid);
    round_to_grid(codes, e, best.aims, e->group_size, stored);
    for (int j = 0; j < e->group_size; j++) {
        b->codes.codes[place_in_block(b, first + j)] = codes[j];
        b->expected[first + j] = level_of(&e->format, codes[j]) * stored.step + stored.origin;
    }
}

/* ---- The block's own factors ---- */

static void fit_plainly(block_state *b) {
    float values[MAX_BLOCK_SIZE], importance[MAX_BLOCK_SIZE];
    for (int j = 0; j < b->type->block_size; j++) {
        values[place_in_block(b, j)] = b->expected[j];
        importance[place_in_block(b, j)] = b->loss->costs[j];
    }
    infer_fit_block(&b->codes, b->e, values, importance);
}

/* With the codes chosen, a weight is scale * a + offset * b, and the loss is a quadratic in those two. Its
 * least lets a block meet a weight that matters far more than the others almost exactly. */
static void refit_floats(block_state *block) {
    const code_format *format = &block->e->format;
    block_codes *codes = &block->codes;
    float as[MAX_BLOCK_SIZE], bs[MAX_BLOCK_SIZE], errors[MAX_BLOCK_SIZE];
    double aa = 0, ab = 0, bb = 0, ar = 0, br = 0; /* r is what is missed of the aim */
    for (int j = 0; j < block->type->block_size; j++) {
        int place = place_in_block(block, j), s = place / block->e->group_size;
        as[j] = level_of(format, codes->codes[place]) *
                (float)(format->sub_block_size ? codes->sub_scales[s] : 1);
        bs[j] = (float)(!format->has_offset ? 0 : format->sub_block_size ? codes->sub_offsets[s] : 1);
        errors[j] = block->weights[j] - block->expected[j];
        const float *pulls = pulls_on(block->loss, j);
        double a = dot(pulls, as, j + 1), b = dot(pulls, bs, j + 1), cost = block->loss->costs[j];
        double r = block->carried[j] + dot(pulls, errors, j + 1);
        aa += cost * a * a, ab += cost * a * b, bb += cost * b * b;
        ar += cost * a * r, br += cost * b * r;
    }
    if (!(aa > 0))
        return;
    const grid old = {f16_to_float(codes->scale), format->has_offset ? f16_to_float(codes->offset) : 0};
    const double determinant = aa * bb - ab * ab;
    const bool moves_both = determinant > 1e-6 * aa * bb;
    const uint16_t scale =
        nearest_half(old.step + (float)(moves_both ? (ar * bb - br * ab) / determinant : ar / aa));
    const double ds = f16_to_float(scale) - old.step;
    const uint16_t offset = nearest_half(old.origin + (float)(moves_both ? (br - ds * ab) / bb : 0));
    const double dm = f16_to_float(offset) - old.origin;
    if (ds * ds * aa + 2 * ds * dm * ab + dm * dm * bb < 2 * (ds * ar + dm * br)) {
        codes->scale = scale;
        codes->offset = offset;
    }
}

/* ---- Blocks without a grid ---- */

static void round_floats(uint8_t *out, float *values, const block_state *b) {
    const float largest = b->type->type == TYPE_F16 ? F16_MAX : 0x1.FEp127f;
    for (int j = 0; j < SPARSE_GROUP_COLS; j++) {
        const float aim = values[j] + b->carried[j] + dot(pulls_on(b->loss, j), values, j);
        float stored = is_kept(b, j) ? clamp(aim, -largest, largest) : 0;
        uint8_t *bytes = out + (size_t)(b->loss->columns[j] % SPARSE_GROUP_COLS * b->type->block_bytes);
        infer_encode_row(bytes, b->type, &stored, 1);
        infer_decode_row(&stored, b->type, bytes, 1);
        values[j] -= stored;
    }
}

static bool is_all_pruned(const block_state *b) {
    for (int j = 0; j < b->type->block_size; j++)
        if (is_kept(b, j))
            return false;
    return true;
}

void infer_feedback_encode(uint8_t *out, float *values, const float *carried, const bool *is_pruned,
                           const type_info *type, const encoder *e, const block_loss *loss) {
    block_state b = {type, e, loss, values, carried, is_pruned};
    if (type->codes.bits == 0) {
        round_floats(out, values, &b);
        return;
    }
    if (is_all_pruned(&b)) {
        memset(out, 0, (size_t)type->block_bytes);
        return;
    }
    expect(&b, 0, type->block_size);
    fit_plainly(&b);
    for (int first = 0; first < type->block_size; first += e->group_size)
        round_group(&b, first);
    if (e->format.scales == SCALE_F16)
        refit_floats(&b);
    type->pack(out, &b.codes);

    float stored[MAX_BLOCK_SIZE];
    infer_decode_codes(stored, type, &b.codes);
    for (int j = 0; j < type->block_size; j++)
        values[j] -= stored[place_in_block(&b, j)];
}
