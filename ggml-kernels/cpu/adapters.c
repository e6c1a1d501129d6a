#include "cpu/adapters.h"

#include <string.h>

#include "formats/half.h"
#include "low_rank.h"

enum {
    MAX_BUNDLE_ROWS = 8, /* their inputs stay in the second cache while the strips of A pass */
    TILE_OUTPUTS = MAX_TILE_PANELS * PANEL_ROWS
};

_Static_assert((int)STRIP_ROWS == PANEL_ROWS, "a strip is multiplied as a panel is");

static const adapter_mix *mix_of_row(const step_batch *batch, int32_t row) {
    if (batch->n_segments == 0)
        return NULL;
    int32_t low = 0;
    for (int32_t high = batch->n_segments; high - low > 1;) {
        const int32_t middle = (low + high) / 2;
        *(batch->segments[middle].first_row <= row ? &low : &high) = middle;
    }
    return batch->segments[low].adapters;
}

/* ---- Bundles ---- */

/* Their scales may differ. */
static bool have_same_adapters(const adapter_mix *a, const adapter_mix *b) {
    return a == b ||
           (a->count == b->count && memcmp(a->parts, b->parts, (size_t)a->count * sizeof(void *)) == 0);
}

static void bundle_rows(adapted_op *a, const worker *w) {
    for (int32_t row = 0; row < w->n_rows; row++) {
        const adapter_mix *mix = mix_of_row(w->batch, step_row(a->node, w->batch, row));
        if (mix)
            a->rows[a->n_rows++] = (adapted_row){mix, row};
    }
    adapted_row *const end = a->rows + a->n_rows;
    for (adapted_row *first = a->rows; first < end; first += first->n_bundled) {
        first->n_bundled = 1;
        for (adapted_row *other = first + 1; other < end && first->n_bundled < MAX_BUNDLE_ROWS; other++)
            if (have_same_adapters(first->mix, other->mix)) {
                const adapted_row displaced = first[first->n_bundled];
                first[first->n_bundled++] = *other;
                *other = displaced;
            }
    }
}

static float *reduced_row(const adapted_op *a, const worker *w, int32_t product_index, int32_t row) {
    return a->reduced + ((size_t)product_index * (size_t)w->n_rows + (size_t)row) * (size_t)a->rank;
}

/* ---- Reducing ---- */

/* One thread's walk through the strips of A, of which it multiplies those from `first` to `end`. */
typedef struct reduction {
    const worker *worker;
    const adapted_op *op;
    int64_t next, first, end;
    float *normalized;         /* [MAX_BUNDLE_ROWS][the input's width] */
    const adapted_row *bundle; /* whose inputs these are: */
    const float *inputs[MAX_BUNDLE_ROWS];
} reduction;

static void fetch_inputs(reduction *r, const adapted_row *bundle) {
    const op *node = r->op->node;
    const int32_t n_cols = value_width(r->worker, node->inputs[0]);
    for (int32_t t = 0; t < bundle->n_bundled; t++) {
        r->inputs[t] = value_row(r->worker, node->inputs[0], bundle[t].row);
        if (!node->linear.norm.gain)
            continue;
        float *room = r->normalized + (size_t)t * (size_t)n_cols;
        r->worker->kernels->normalize(room, r->inputs[t], &node->linear.norm, n_cols);
        r->inputs[t] = room;
    }
    r->bundle = bundle;
}

/* `offset` is the place of the strip's values in a reduced row. */
static void reduce_strip(reduction *r, const adapted_row *bundle, int32_t product_index, int32_t adapter,
                         int32_t first_row, int32_t offset) {
    const worker *w = r->worker;
    const low_rank *term = find_low_rank(bundle->mix, adapter, w->program, r->op->node, product_index);
    const int32_t n_cols = value_width(w, r->op->node->inputs[0]);
    if (r->bundle != bundle)
        fetch_inputs(r, bundle);
    _Alignas(BACKEND_ALIGNMENT) float values[MAX_BUNDLE_ROWS][STRIP_ROWS] = {0};
    float *sums[MAX_BUNDLE_ROWS];
    for (int32_t t = 0; t < MAX_BUNDLE_ROWS; t++)
        sums[t] = values[t];
    w->kernels->multiply_strips(&(strip_product){sums, r->inputs, bundle->n_bundled,
                                                 term->a + strip_index(first_row, 0, n_cols), 1, n_cols});
    for (int32_t t = 0; t < bundle->n_bundled; t++)
        w->kernels->scale(reduced_row(r->op, w, product_index, bundle[t].row) + offset, values[t],
                          bundle[t].mix->scales[adapter] * term->factor, NULL, STRIP_ROWS);
}

static void reduce_bundle(reduction *r, const adapted_row *bundle, int32_t product_index) {
    for (int32_t adapter = 0, offset = 0; adapter < bundle->mix->count; adapter++) {
        const int32_t rank =
            find_low_rank(bundle->mix, adapter, r->worker->program, r->op->node, product_index)->rank;
        for (int32_t row = 0; row < rank; row += STRIP_ROWS, offset += STRIP_ROWS, r->next++)
            if (r->next >= r->first && r->next < r->end)
                reduce_strip(r, bundle, product_index, adapter, row, offset);
    }
}

/* Returns how many strips there are in all. */
static int64_t reduce_range(reduction r, int64_t first, int64_t end) {
    r.first = first;
    r.end = end;
    for (const adapted_row *bundle = r.op->rows; bundle < r.op->rows + r.op->n_rows;
         bundle += bundle->n_bundled)
        for (int32_t i = 0; i < r.op->node->linear.n_products; i++)
            reduce_bundle(&r, bundle, i);
    return r.next;
}

/* The shares are fixed, since the phase's one set of items is that of preparing the inputs. */
bool infer_cpu_reduce_inputs(adapted_op *out, worker *w, const op *node, product *products) {
    const int32_t n_products = node->linear.n_products;
    *out = (adapted_op){node, products,
                        .rank = is_measuring(w) ? MAX_TOTAL_RANK : total_rank(w->program, node, w->batch)};
    if (out->rank == 0)
        return false;
    const size_t n_normalized = node->linear.norm.gain ? (size_t)min_i32(w->n_rows, MAX_BUNDLE_ROWS) : 0;
    out->rows = scratch_take(&w->own, (size_t)w->n_rows, sizeof *out->rows);
    out->reduced =
        scratch_take(&w->shared, (size_t)n_products * (size_t)w->n_rows, (size_t)out->rank * sizeof(float));
    float *normalized =
        scratch_take(&w->own, n_normalized * (size_t)value_width(w, node->inputs[0]), sizeof(float));
    if (is_measuring(w))
        return false;

    bundle_rows(out, w);
    const reduction walk = {w, out, .normalized = normalized};
    const int64_t n_strips = reduce_range(walk, 0, 0), thread = w->team.thread, n_threads = w->team.n_threads;
    reduce_range(walk, n_strips * thread / n_threads, n_strips * (thread + 1) / n_threads);
    for (int32_t i = 0; i < n_products; i++)
        products[i].adapted = out;
    return true;
}

/* ---- Expanding ---- */

/* Rows from all over B are gathered into strips, a group of columns at a time, which gives the same bits. */
static void expand_listed_rows(const worker *w, const strip_product *job, const low_rank *term,
                               const tile_range *range) {
    for (int32_t first = 0; first < range->n_rows; first += STRIP_ROWS)
        for (int32_t col = 0; col < term->rank; col += GROUP_COLS) {
            const int32_t n_cols = min_i32(GROUP_COLS, term->rank - col);
            _Alignas(BACKEND_ALIGNMENT) uint16_t strip[GROUP_COLS][STRIP_ROWS] = {0};
            for (int32_t i = 0; i < min_i32(STRIP_ROWS, range->n_rows - first); i++)
                for (int32_t c = 0; c < n_cols; c++)
                    strip[c][i] = term->b[strip_index(range->listed_rows[first + i], col + c, term->rank)];
            float *sums[MAX_BUNDLE_ROWS];
            const float *inputs[MAX_BUNDLE_ROWS];
            for (int32_t t = 0; t < job->n_tokens; t++) {
                sums[t] = job->sums[t] + first;
                inputs[t] = job->inputs[t] + col;
            }
            w->kernels->multiply_strips(&(strip_product){sums, inputs, job->n_tokens, strip[0], 1, n_cols});
        }
}

static void expand_bundle(const worker *w, float *tile, const product *p, const tile_range *range,
                          const adapted_row *bundle) {
    const int32_t product_index = (int32_t)(p - p->adapted->products);
    float *sums[MAX_BUNDLE_ROWS];
    const float *inputs[MAX_BUNDLE_ROWS];
    strip_product job = {sums, inputs, .n_strips = count_strips(range->n_rows)};
    for (const adapted_row *r = bundle; r < bundle + bundle->n_bundled; r++) {
        const int32_t token = r->row - range->first_token;
        if (token < 0 || token >= range->n_tokens)
            continue;
        sums[job.n_tokens] = tile + token * SUMS_STRIDE;
        inputs[job.n_tokens++] = reduced_row(p->adapted, w, product_index, r->row);
    }
    for (int32_t adapter = 0; job.n_tokens > 0 && adapter < bundle->mix->count; adapter++) {
        const low_rank *term =
            find_low_rank(bundle->mix, adapter, w->program, p->adapted->node, product_index);
        if (term->rank == 0)
            continue;
        job.strips = term->b + strip_index(range->first_row, 0, term->rank);
        job.n_cols = term->rank;
        if (range->listed_rows)
            expand_listed_rows(w, &job, term, range);
        else
            w->kernels->multiply_strips(&job);
        for (int32_t t = 0; t < job.n_tokens; t++)
            inputs[t] += count_strips(term->rank) * STRIP_ROWS;
    }
}

void infer_cpu_adapt_tile(const worker *w, float *sums, const product *p, const tile_range *range) {
    const adapted_op *a = p->adapted;
    for (const adapted_row *bundle = a->rows; bundle < a->rows + a->n_rows; bundle += bundle->n_bundled)
        expand_bundle(w, sums, p, range, bundle);
}

/* ---- Tables ---- */

/* The kernel writes whole strips, which the end of a value's row has no room for. */
static void expand_row(const worker *w, float *out, int32_t width, const low_rank *term,
                       const float *reduced) {
    for (int32_t first = 0; first < width; first += TILE_OUTPUTS) {
        const int32_t n = min_i32(TILE_OUTPUTS, width - first);
        float sums[TILE_OUTPUTS] = {0};
        w->kernels->multiply_strips(&(strip_product){&(float *){sums}, &reduced, 1,
                                                     term->b + strip_index(first, 0, term->rank),
                                                     count_strips(n), term->rank});
        w->kernels->add(out + first, out + first, sums, n);
    }
}

void infer_cpu_adapt_embedding(const worker *w, const op *node, int32_t row) {
    const adapter_mix *mix = mix_of_row(w->batch, row);
    const int32_t n_entries = node->embed.table->rows.n_rows, entry = table_rows(node, w->batch)[row];
    for (int32_t adapter = 0; mix && adapter < mix->count; adapter++) {
        const low_rank *term = find_low_rank(mix, adapter, w->program, node, 0);
        float reduced[MAX_TOTAL_RANK];
        for (int32_t i = 0; i < term->rank; i++)
            reduced[i] = f16_to_float(term->a[strip_index(i, entry, n_entries)]) *
                         (mix->scales[adapter] * term->factor);
        if (term->rank > 0)
            expand_row(w, value_row(w, node->outputs[0], row), value_width(w, node->outputs[0]), term,
                       reduced);
    }
}
