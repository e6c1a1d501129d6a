/* Attention over what an engine makes of a cache: quantized rows, heads of unequal length, shared pages,
 * sparse reading and tallies. The reference reads the pages back as records, and works in doubles from there.
 */
#include <stdlib.h>

#include "cache_rows.h"
#include "formats/half.h"
#include "integers.h"
#include "weights.h"

enum {
    N_HEADS = 2,
    MAX_SEGMENTS = 5,
    MAX_PAGES = 32, /* of a list */
    MAX_SLOTS = MAX_PAGES * PAGE_SLOTS,
    USUAL_MAX_SIZE = 256,
    MAX_SIZE = 576,
    MAX_GROUP = 16,
    MAX_ROWS = 80
};

enum { /* forms */
    SINKS = 1 << 0,
    CAP = 1 << 1
};

typedef struct sequence {
    page_list lists[N_HEADS];
    const page_list *layer;
    int32_t ids[N_HEADS][MAX_PAGES];
    bool is_read[N_HEADS][MAX_PAGES];              /* by the reference's last choice */
    double choosing[N_HEADS][MAX_GROUP][MAX_SIZE]; /* the queries that made it */
    int32_t n_pages_then[N_HEADS];
} sequence;

typedef struct bench {
    rig *rig;
    op node, borrower; /* which is the program's second op if the cache is lent */
    const op *reader;  /* the one that is checked */
    program program;
    float basis[N_HEADS * 2 * MAX_SIZE];
    sequence sequences[MAX_SEGMENTS];
    void *page_memory[MAX_SEGMENTS * N_HEADS * MAX_PAGES];
    int32_t n_pages;
    uint8_t *page, *records;
    double keys[MAX_SLOTS][MAX_SIZE],
        values[MAX_SLOTS][MAX_SIZE]; /* of the list last read; keys in their basis */
} bench;

static const float *basis_of(const bench *b, int32_t head) {
    return b->rig->cache.key_type == ROW_F16 ? NULL : basis_of_head(b->basis, b->rig->cache.key_size, head);
}

static void copy(const bench *b, void *to, const void *from, size_t n_bytes) {
    expect_no_fault(b->rig, b->rig->device->copy(b->rig->device, to, from, n_bytes));
}

static size_t page_bytes(const bench *b) {
    return b->rig->device->page_bytes(b->rig->device, &b->rig->cache);
}

static op add_reader(rig *r, uint32_t forms) {
    const cache_spec *cache = &r->cache;
    op node = {OP_ATTENTION, .attention.scores.scale = 1 / sqrtf((float)cache->key_size)};
    node.inputs[0] = add_random_value(r, N_HEADS * cache->group_size * cache->key_size, 2);
    if (forms & SINKS)
        node.attention.scores.sinks = add_floats(r, N_HEADS * cache->group_size, 1, 2, 8);
    if (forms & CAP)
        node.attention.scores.cap = 3;
    return node;
}

static bench *begin_with(rig *r, cache_spec cache, int32_t n_threads, uint32_t forms) {
    begin_scenario(r, MAX_ROWS, "keys %d of type %d, values %d of type %d, groups of %d, %d threads",
                   cache.key_size, cache.key_type, cache.value_size, cache.value_type, cache.group_size,
                   n_threads);
    static bench the_bench;
    bench *b = memset(&the_bench, 0, sizeof the_bench);
    b->rig = r;
    cache.kind = CACHE_FULL;
    cache.n_heads = N_HEADS;
    cache.max_pages = MAX_PAGES;
    for (int32_t i = 0; i < N_HEADS * 2 * cache.key_size; i++)
        b->basis[i] = i / cache.key_size % 2 ? random_between(r, 0.5f, 2) : random_between(r, -1, 1);
    for (int32_t head = 0; head < N_HEADS && forms & CAP; head++)
        memset(b->basis + head * 2 * cache.key_size, 0, (size_t)cache.key_size * sizeof(float));
    if (cache.key_type != ROW_F16) {
        float *on_device = take_device_memory(r, sizeof b->basis);
        copy(b, on_device, b->basis, sizeof b->basis);
        cache.key_basis = on_device;
    }
    r->cache = cache;
    r->options.n_threads = n_threads;
    b->node = add_reader(r, forms);
    b->node.inputs[1] = add_random_value(r, N_HEADS * cache.key_size, 2);
    if (!cache.is_latent)
        b->node.inputs[2] = add_random_value(r, N_HEADS * cache.value_size, 1);
    b->node.outputs[0] = add_value(r, N_HEADS * cache.group_size * cache.value_size);
    if (cache.is_lent) {
        b->borrower = add_reader(r, forms);
        b->borrower.layer = 1;
        b->borrower.outputs[0] = add_value(r, N_HEADS * cache.group_size * cache.value_size);
    }
    b->reader = cache.is_lent ? &b->borrower : &b->node;
    op *ops = take_memory(r, 2, sizeof *ops);
    ops[0] = b->node;
    ops[1] = b->borrower;
    b->program = build_program(r, ops, 1 + cache.is_lent);
    b->page = take_memory(r, 1, page_bytes(b));
    b->records = take_memory(r, PAGE_SLOTS, (size_t)record_layout_of(&cache).n_bytes);
    return b;
}

static bench *begin(rig *r, cache_spec cache, int32_t n_threads) {
    return begin_with(r, cache, n_threads, 0);
}

/* Pages differ in the size of their keys, so that their best scores are far apart. */
static void fill_page(bench *b, int32_t id, int32_t head, int32_t first_slot) {
    const cache_spec *cache = &b->rig->cache;
    const record_layout fields = record_layout_of(cache);
    const float magnitude = random_between(b->rig, 0.5f, 4);
    for (int32_t slot = first_slot; slot < first_slot + PAGE_SLOTS; slot++) {
        uint8_t *record = memset(b->records + slot % PAGE_SLOTS * fields.n_bytes, 0, (size_t)fields.n_bytes);
        float key[MAX_SIZE], value[MAX_SIZE];
        for (int32_t i = 0; i < max_i32(cache->key_size, USUAL_MAX_SIZE); i++) {
            key[i] = random_between(b->rig, -magnitude, magnitude);
            value[i] = random_between(b->rig, -1, 1);
        }
        memcpy(record, &slot, sizeof slot);
        infer_row_store(record + fields.key_offset, cache->key_type, key, cache->key_size, basis_of(b, head));
        if (!cache->is_latent)
            infer_row_store(record + fields.value_offset, cache->value_type, value, cache->value_size, NULL);
    }
    b->rig->device->pack_page(b->page, cache, b->records);
    copy(b, b->page_memory[id], b->page, page_bytes(b));
    uint8_t *again = take_memory(b->rig, PAGE_SLOTS, (size_t)fields.n_bytes);
    b->rig->device->unpack_page(again, cache, b->page);
    assert_memory_equal(again, b->records, (size_t)(PAGE_SLOTS * fields.n_bytes));
}

/* The second head has `n_more` pages than the first. The first `n_shared` are those of the sequence before.
 */
static void add_sequence(bench *b, int32_t index, int32_t length, int32_t n_more, int32_t n_shared) {
    sequence *q = &b->sequences[index];
    q->layer = q->lists;
    for (int32_t head = 0; head < N_HEADS; head++) {
        const int32_t n_slots = length + head * n_more * PAGE_SLOTS;
        q->lists[head] = (page_list){q->ids[head], 0, n_slots};
        for (int32_t p = 0; p * PAGE_SLOTS < n_slots + MAX_ROWS + PAGE_SLOTS; p++) {
            q->ids[head][p] = p < n_shared ? q[-1].ids[head][p] : b->n_pages++;
            if (p >= n_shared)
                b->page_memory[q->ids[head][p]] = take_device_memory(b->rig, page_bytes(b));
            if (p >= n_shared && p * PAGE_SLOTS < n_slots)
                fill_page(b, q->ids[head][p], head, p * PAGE_SLOTS);
        }
    }
}

/* ---- The reference ---- */

static void read_row(double *out, row_type type, const uint8_t *row, int32_t size) {
    const int32_t n = stored_size(type, size);
    float stored[MAX_SIZE];
    infer_decode_row(stored,
                     infer_type_info(type == ROW_F16  ? TYPE_F16
                                     : type == ROW_Q8 ? TYPE_Q8_0
                                                      : TYPE_Q4_0),
                     row, (size_t)n);
    const int32_t span = type == ROW_F16 ? 1 : n % 128 == 0 ? 128 : n % 64 == 0 ? 64 : 32;
    for (int32_t i = 0; i < size; i++) {
        double sum = 0;
        for (int32_t k = 0; k < span; k++)
            sum += stored[i / span * span + k] * (__builtin_parity((unsigned)(i % span & k)) ? -1.0 : 1.0);
        out[i] = sum / sqrt(span);
    }
}

static void find_latent_value(double *value, const cache_spec *cache, const double *key, const float *basis) {
    for (int32_t i = cache->key_size - cache->value_size; i < cache->key_size; i++)
        *value++ = basis ? key[i] / basis[cache->key_size + i] + basis[i] : key[i];
}

static void read_list(bench *b, const page_list *list, int32_t head) {
    const cache_spec *cache = &b->rig->cache;
    const record_layout fields = record_layout_of(cache);
    for (int32_t slot = 0; slot < list->end_slot; slot++) {
        if (slot % PAGE_SLOTS == 0) {
            copy(b, b->page, b->page_memory[list->pages[slot / PAGE_SLOTS]], page_bytes(b));
            b->rig->device->unpack_page(b->records, cache, b->page);
        }
        const uint8_t *record = b->records + slot % PAGE_SLOTS * fields.n_bytes;
        read_row(b->keys[slot], cache->key_type, record + fields.key_offset, cache->key_size);
        if (cache->is_latent)
            find_latent_value(b->values[slot], cache, b->keys[slot], basis_of(b, head));
        else
            read_row(b->values[slot], cache->value_type, record + fields.value_offset, cache->value_size);
    }
}

static void find_query(double *out, const bench *b, int32_t row, int32_t head, int32_t g) {
    const int32_t size = b->rig->cache.key_size;
    const float *query =
        row_of(b->rig, b->reader->inputs[0], row) + (head * b->rig->cache.group_size + g) * size;
    for (int32_t i = 0; i < size; i++)
        out[i] = (double)query[i] * b->node.attention.scores.scale /
                 (basis_of(b, head) ? basis_of(b, head)[size + i] : 1);
}

static double dot(const double *a, const double *b, int32_t n) {
    double sum = 0;
    for (int32_t i = 0; i < n; i++)
        sum += a[i] * b[i];
    return sum;
}

/* With the key as it was before it went into its basis. */
static double find_logit(const bench *b, const double *query, int32_t head, int32_t slot) {
    const int32_t size = b->rig->cache.key_size;
    const float *basis = basis_of(b, head);
    const double cap = b->node.attention.scores.cap;
    double score = dot(query, b->keys[slot], size);
    for (int32_t i = 0; basis && i < size; i++)
        score += query[i] * basis[size + i] * basis[i];
    return cap > 0 ? cap * tanh(score / cap) : score;
}

/* Over the slots from `first` up to `end`, in the pages that `is_read` marks, if it is not NULL. */
static void softmax(double *weights, const bench *b, const double *query, int32_t query_head, int32_t first,
                    int32_t end, const bool *is_read) {
    const op_weight *sinks = b->reader->attention.scores.sinks;
    const int32_t head = query_head / b->rig->cache.group_size;
    double total = sinks ? exp((double)weight_of(sinks)->floats[query_head]) : 0;
    for (int32_t slot = 0; slot < MAX_SLOTS; slot++) {
        const bool is_seen = slot >= first && slot < end && (!is_read || is_read[slot / PAGE_SLOTS]);
        total += weights[slot] = is_seen ? exp(find_logit(b, query, head, slot)) : 0;
    }
    for (int32_t slot = first; slot < end; slot++)
        weights[slot] /= total;
}

/* The highest score if each dimension of each key is moved to the nearest of four levels between its bounds.
 */
static double estimate_page(const bench *b, const double *query, int32_t page) {
    double scores[PAGE_SLOTS] = {0}, best = -INFINITY;
    for (int32_t i = 0; i < b->rig->cache.key_size; i++) {
        double highest = -INFINITY, lowest = INFINITY;
        for (int32_t slot = page * PAGE_SLOTS; slot < (page + 1) * PAGE_SLOTS; slot++) {
            highest = fmax(highest, b->keys[slot][i]);
            lowest = fmin(lowest, b->keys[slot][i]);
        }
        const double middle = (highest + lowest) / 2, step = (highest - lowest) / SKETCH_RANGE_STEPS;
        for (int32_t slot = 0; slot < PAGE_SLOTS; slot++) {
            const double level = floor((b->keys[page * PAGE_SLOTS + slot][i] - middle) / step) + 0.5;
            scores[slot] += query[i] * (middle + step * fmax(-1.5, fmin(1.5, level)));
        }
    }
    for (int32_t slot = 0; slot < PAGE_SLOTS; slot++)
        best = fmax(best, scores[slot]);
    return best;
}

/* Returns whether it chose anew. */
static bool choose_pages(const bench *b, sequence *q, int32_t head, int32_t row) {
    const cache_spec *cache = &b->rig->cache;
    const int32_t n_pages = (q->lists[head].end_slot - 1) / PAGE_SLOTS + 1, size = cache->key_size;
    double queries[MAX_GROUP][MAX_SIZE], merits[MAX_PAGES], cosines = 0;
    for (int32_t g = 0; g < cache->group_size; g++) {
        const double *then = q->choosing[head][g];
        find_query(queries[g], b, row, head, g);
        cosines +=
            dot(queries[g], then, size) / sqrt(dot(queries[g], queries[g], size) * dot(then, then, size));
    }
    if (!cache->is_lent && q->n_pages_then[head] == n_pages &&
        cosines / cache->group_size >= MIN_CHOICE_COSINE)
        return false;
    q->n_pages_then[head] = n_pages;
    memcpy(q->choosing[head], queries, sizeof queries);
    for (int32_t p = 0; p < n_pages; p++)
        merits[p] = p == 0 || p >= n_pages - 2 ? INFINITY : -INFINITY;
    for (int32_t g = 0; g < cache->group_size; g++) {
        double scores[MAX_PAGES], best = -INFINITY;
        for (int32_t p = 0; p < n_pages - 1; p++)
            best = fmax(best, scores[p] = estimate_page(b, queries[g], p));
        for (int32_t p = 0; p < n_pages - 1; p++)
            merits[p] = fmax(merits[p], scores[p] - best);
    }
    for (int32_t p = 0; p < n_pages; p++) {
        int32_t n_better = 0;
        for (int32_t other = 0; other < n_pages; other++)
            n_better += merits[other] > merits[p] || (merits[other] == merits[p] && other > p);
        q->is_read[head][p] = n_better < fmax(4, ceil((1.0 - cache->sparsity) * n_pages));
    }
    return true;
}

/* Uniform rounding to n steps of the largest value leaves 1 / (n * sqrt(12)) of it. A turned row's largest is
 * below 4 times its RMS, and padding can spread a row over several times its size. */
static void expect_stored(const bench *b, const double *stored, const float *given, row_type type,
                          int32_t size, const float *basis) {
    double errors = 0, squares = 0;
    for (int32_t i = 0; i < size; i++) {
        const double x = basis ? ((double)given[i] - basis[i]) * basis[size + i] : given[i];
        errors += (stored[i] - x) * (stored[i] - x);
        squares += x * x;
    }
    const double allowed = type == ROW_F16 ? 0x1p-11 : 4 / sqrt(12) / (type == ROW_Q8 ? 127 : 8);
    if (!(sqrt(errors / squares) <= allowed))
        fail_msg("%s: a stored row is off by %g", b->rig->label, sqrt(errors / squares));
}

/* Values are about 1 at most, or 4 if they are keys. Tensor cores round queries, keys, weights and values to
 * F16. */
static void expect_output(const bench *b, int32_t row, int32_t head, int32_t end, const bool *is_read) {
    const cache_spec *cache = &b->rig->cache;
    const double allowed = (has_family(b->rig, FAMILY_FLASH) ? 0x1p-8 : 0x1p-16) * (cache->is_latent ? 4 : 1);
    for (int32_t g = 0; g < cache->group_size; g++) {
        double query[MAX_SIZE], weights[MAX_SLOTS];
        find_query(query, b, row, head, g);
        softmax(weights, b, query, head * cache->group_size + g, 0, end, is_read);
        const float *found =
            row_of(b->rig, b->reader->outputs[0], row) + (head * cache->group_size + g) * cache->value_size;
        for (int32_t i = 0; i < cache->value_size; i++) {
            double expected = 0;
            for (int32_t slot = 0; slot < end; slot++)
                expected += weights[slot] * b->values[slot][i];
            if (!(fabs(found[i] - expected) <= allowed))
                fail_msg("%s: row %d, head %d: %g instead of %g", b->rig->label, row, head, (double)found[i],
                         expected);
        }
    }
}

/* ---- Steps ---- */

/* Each sequence in turn gets its count of rows, which may be 0. */
static void run_step(bench *b, const int32_t n_rows[MAX_SEGMENTS]) {
    static const int32_t positions[MAX_ROWS];
    batch_segment segments[MAX_SEGMENTS];
    step_batch batch = {
        .positions = positions, .segments = segments, .page_memory = b->page_memory, .n_pages = b->n_pages};
    for (int32_t s = 0; s < MAX_SEGMENTS; batch.n_rows += n_rows[s++])
        if (n_rows[s] > 0)
            segments[batch.n_segments++] = (batch_segment){batch.n_rows, n_rows[s], &b->sequences[s].layer};
    run_program(b->rig, &b->program, &batch);
}

/* Returns how many lists had their pages chosen anew. */
static int32_t check_step(bench *b, const int32_t n_rows[MAX_SEGMENTS]) {
    const cache_spec *cache = &b->rig->cache;
    int32_t n_chosen = 0;
    run_step(b, n_rows);
    for (int32_t s = 0, first_row = 0; s < MAX_SEGMENTS; first_row += n_rows[s++])
        for (int32_t head = 0; head < N_HEADS && n_rows[s] > 0; head++) {
            sequence *q = &b->sequences[s];
            page_list *list = &q->lists[head];
            list->end_slot += n_rows[s];
            read_list(b, list, head);
            n_chosen += list->choice && choose_pages(b, q, head, first_row);
            for (int32_t row = first_row, slot = list->end_slot - n_rows[s]; slot < list->end_slot;
                 row++, slot++) {
                expect_stored(b, b->keys[slot],
                              row_of(b->rig, b->node.inputs[1], row) + head * cache->key_size,
                              cache->key_type, cache->key_size, basis_of(b, head));
                if (!cache->is_latent)
                    expect_stored(b, b->values[slot],
                                  row_of(b->rig, b->node.inputs[2], row) + head * cache->value_size,
                                  cache->value_type, cache->value_size, NULL);
                expect_output(b, row, head, slot + 1, list->choice ? q->is_read[head] : NULL);
            }
        }
    return n_chosen;
}

/* ---- Cases ---- */

static const cache_spec shapes[] = {
    {.key_size = 64, 64, .key_type = ROW_Q8, ROW_Q8, .group_size = 3},
    {.key_size = 128, 128, .key_type = ROW_Q4, ROW_Q4, .group_size = 2},
    {.key_size = 80, 40, .key_type = ROW_Q8, ROW_Q4, .group_size = 1},
    {.key_size = 24, 17, .key_type = ROW_Q4, ROW_F16, .group_size = 7},
    {.key_size = 17, 24, .key_type = ROW_F16, ROW_Q8, .group_size = 2},
    {.key_size = 256, 256, .key_type = ROW_Q4, ROW_Q8, .group_size = 1},
    {.key_size = 20, 20, .group_size = 2},
    {.key_size = 48, 32, .is_latent = true, .key_type = ROW_Q8, ROW_Q8, .group_size = 4},
    {.key_size = 96, 50, .is_latent = true, .key_type = ROW_Q4, ROW_Q4, .group_size = 3},
    {.key_size = 24, 16, .is_latent = true, .group_size = 2},
};

static void every_type_in_heads_of_unequal_length(rig *r) {
    for (int32_t i = 0; i < (int32_t)COUNT(shapes); i++) {
        bench *b = begin(r, shapes[i], 1 + i % 2 * 4);
        add_sequence(b, 0, 59, shapes[i].key_size < 128 ? 8 : 1, 0);
        add_sequence(b, 1, 0, 0, 0);
        check_step(b, (int32_t[MAX_SEGMENTS]){37, 3});
        check_step(b, (int32_t[MAX_SEGMENTS]){1, 1});
    }
}

static void quantized_heads_of_real_models(rig *r) {
    static const cache_spec widest[] = {
        {.key_size = 576, 512, .is_latent = true, .key_type = ROW_Q8, ROW_Q8, .group_size = 16},
        {.key_size = 576, 512, .is_latent = true, .key_type = ROW_Q4, ROW_Q4, .group_size = 4},
        {.key_size = 512, 512, .key_type = ROW_Q8, ROW_Q8, .group_size = 8, .is_lent = true},
    };
    for (size_t i = 0; i < COUNT(widest); i++) {
        bench *b = begin(r, widest[i], 6);
        add_sequence(b, 0, 30, 0, 0);
        check_step(b, (int32_t[MAX_SEGMENTS]){3});
        check_step(b, (int32_t[MAX_SEGMENTS]){1});
    }
}

static void a_latent_page_holds_no_values(rig *r) {
    const cache_spec cache = {CACHE_FULL, 1, 576, 512, .is_latent = true};
    assert_int_equal(record_layout_of(&cache).n_bytes, 4 + 2 * 576);
    assert_in_range(r->device->page_bytes(r->device, &cache), PAGE_SLOTS * 2 * 576, PAGE_SLOTS * 2 * 580);
}

static void sinks_and_caps_meet_keys_in_a_basis(rig *r) {
    for (uint32_t forms = SINKS; forms <= (SINKS | CAP); forms++) {
        bench *b = begin_with(r, shapes[forms == CAP ? 3 : 0], 3, forms);
        add_sequence(b, 0, 290, 1, 0);
        add_sequence(b, 1, 270, 0, 8);
        check_step(b, (int32_t[MAX_SEGMENTS]){1, 1});
        check_step(b, (int32_t[MAX_SEGMENTS]){7, 1});
    }
}

static void a_context_is_split_among_blocks(rig *r) {
    bench *b = begin(r, shapes[0], 3);
    add_sequence(b, 0, 850, -20, 0);
    check_step(b, (int32_t[MAX_SEGMENTS]){1});
}

static void sequences_that_share_pages_get_their_own_results(rig *r) {
    for (int32_t n_threads = 1; n_threads <= 16; n_threads *= 4) {
        bench *b = begin(r, shapes[n_threads == 4 ? 3 : 6], n_threads);
        static const int32_t lengths[] = {530, 600, 270, 257, 40}, n_shared[] = {0, 16, 8, 8, 0};
        for (int32_t s = 0; s < MAX_SEGMENTS; s++)
            add_sequence(b, s, lengths[s], 0, n_shared[s]);
        const size_t n = (size_t)r->values[b->node.outputs[0]].width;
        float *alone = take_memory(r, MAX_SEGMENTS * n, sizeof *alone);
        for (int32_t s = 0; s < MAX_SEGMENTS; s++) {
            for (int i = 0; i < 3; i++) /* all rows alike, so that a row's place does not matter */
                memmove(row_of(r, b->node.inputs[i], s), row_of(r, b->node.inputs[i], 0),
                        (size_t)r->values[b->node.inputs[i]].width * sizeof(float));
            int32_t n_rows[MAX_SEGMENTS] = {0};
            n_rows[s] = 1;
            run_step(b, n_rows);
            memcpy(alone + (size_t)s * n, row_of(r, b->node.outputs[0], 0), n * sizeof *alone);
        }
        check_step(b, (int32_t[MAX_SEGMENTS]){1, 1, 1, 1, 1});
        if (!r->gpu)
            expect_same_bits(r, "together", row_of(r, b->node.outputs[0], 0), alone, MAX_SEGMENTS * n);
    }
}

/* Steps of one shape are replayed on a GPU, though their packs differ. */
static void packs_need_not_be_neighbours_or_share_in_every_head(rig *r) {
    bench *b = begin(r, shapes[0], 2);
    add_sequence(b, 0, 300, 0, 0);
    add_sequence(b, 1, 290, 0, 9);
    add_sequence(b, 2, 880, -18, 0);
    add_sequence(b, 3, 850, -18, 8);
    add_sequence(b, 4, 260, 0, 0);
    memcpy(b->sequences[4].ids[0], b->sequences[0].ids[0], 8 * sizeof(int32_t));
    memcpy(b->sequences[3].ids[0], b->sequences[2].ids[0], 26 * sizeof(int32_t));
    check_step(b, (int32_t[MAX_SEGMENTS]){1, 1, 1, 1, 1});
    check_step(b, (int32_t[MAX_SEGMENTS]){1, 1});
    check_step(b, (int32_t[MAX_SEGMENTS]){0, 0, 1, 1});
    check_step(b, (int32_t[MAX_SEGMENTS]){0, 1, 1});
}

static void make_sparse(bench *b, sequence *q) {
    for (page_list *list = q->lists; list < q->lists + N_HEADS; list++) {
        list->choice = take_device_memory(b->rig, page_choice_bytes(&b->rig->cache));
        copy(b, list->choice, &(page_choice){0}, sizeof(page_choice));
    }
}

static void move_queries(const bench *b, float distance) {
    for (int32_t i = 0; i < b->rig->values[b->node.inputs[0]].width; i++)
        row_of(b->rig, b->node.inputs[0], 0)[i] += random_between(b->rig, -distance, distance);
}

static void sparse_rows_read_the_best_pages_until_their_queries_drift(rig *r) {
    static const size_t chosen_shapes[] = {0, 3, 4, 6, 7};
    for (size_t i = 0; i < COUNT(chosen_shapes); i++) {
        cache_spec cache = shapes[chosen_shapes[i]];
        cache.sparsity = 0.625f;
        bench *b = begin(r, cache, i % 2 ? 6 : 1);
        add_sequence(b, 0, 399, 3, 0);
        add_sequence(b, 1, 0, 0, 0);
        for (size_t k = 0; k < count_floats(r, b->node.inputs[1]);
             k++) /* so that the new pages are contenders */
            row_of(r, b->node.inputs[1], 0)[k] *= 2;
        check_step(b, (int32_t[MAX_SEGMENTS]){78});
        make_sparse(b, &b->sequences[0]);
        assert_int_equal(check_step(b, (int32_t[MAX_SEGMENTS]){1, 9}), N_HEADS);
        move_queries(b, 0.5f);
        assert_int_equal(check_step(b, (int32_t[MAX_SEGMENTS]){1}), 0);
        move_queries(b, 2.5f);
        assert_int_equal(check_step(b, (int32_t[MAX_SEGMENTS]){1}), N_HEADS);
        make_sparse(b, &b->sequences[1]); /* it has fewer pages than are always read */
        assert_int_equal(check_step(b, (int32_t[MAX_SEGMENTS]){1, 1}), 2 * N_HEADS); /* on a new page */
    }
}

/* Its queries are so near the lender's that a choice would otherwise stand. */
static void a_borrower_chooses_its_own_pages(rig *r) {
    cache_spec cache = shapes[0];
    cache.sparsity = 0.625f;
    cache.is_lent = true;
    bench *b = begin(r, cache, 2);
    add_sequence(b, 0, 790, -3, 0);
    make_sparse(b, &b->sequences[0]);
    for (int step = 0; step < 2; step++) {
        memcpy(row_of(r, b->node.inputs[0], 0), row_of(r, b->borrower.inputs[0], 0),
               (size_t)r->values[b->node.inputs[0]].width * sizeof(float));
        move_queries(b, 0.8f);
        check_step(b, (int32_t[MAX_SEGMENTS]){1});
    }
}

/* The queries are kept as F16, which moves a score by up to 2^-11 of the sum of its terms' sizes. */
static void expect_tally(bench *b, const attention_tally *tally, int32_t first_row) {
    const int32_t group_size = b->rig->cache.group_size;
    for (int32_t h = 0; h < N_HEADS * group_size; h++) {
        const int32_t end = tally->lists[h / group_size].end_slot, first = end - tally->n_rows;
        double expected[MAX_SLOTS] = {0}, query[MAX_SIZE], weights[MAX_SLOTS];
        read_list(b, &tally->lists[h / group_size], h / group_size);
        for (int32_t i = 0; i < tally->n_rows; i++) {
            find_query(query, b, first_row + i, h / group_size, h % group_size);
            softmax(weights, b, query, h, tally->is_mutual ? first : 0,
                    tally->is_mutual ? end : first + i + 1, NULL);
            for (int32_t slot = 0; slot < end; slot++)
                expected[slot] =
                    tally->takes_max ? fmax(expected[slot], weights[slot]) : expected[slot] + weights[slot];
        }
        for (int32_t slot = 0; slot < tally->max_slots; slot++) {
            const double found = tally->out[h * tally->max_slots + slot];
            if (!(fabs(found - expected[slot]) <= 0x1p-6 * expected[slot]))
                fail_msg("%s: slot %d has a tally of %g instead of %g", b->rig->label, slot, found,
                         expected[slot]);
        }
    }
}

static void tallies_are_sums_or_maxima_of_attention(rig *r) {
    static const size_t chosen_shapes[] = {2, 3, 6, 8};
    for (size_t i = 0; i < COUNT(chosen_shapes); i++) {
        cache_spec cache = shapes[chosen_shapes[i]];
        cache.n_watched = 24;
        bench *b = begin(r, cache, 2);
        add_sequence(b, 0, 230, -4, 0);
        page_list *lists = b->sequences[0].lists;
        for (int32_t head = 0; head < N_HEADS; head++)
            lists[head].queries =
                take_device_memory(r, (size_t)(cache.n_watched * cache.group_size *
                                               stored_size(cache.key_type, cache.key_size)) *
                                          2);
        check_step(b, (int32_t[MAX_SEGMENTS]){40});
        for (int kind = 0; kind < 3; kind++) {
            attention_tally tally = {&r->cache, lists,     b->page_memory, b->n_pages,       24 - 5 * kind,
                                     kind == 1, kind == 2, 1 + kind,       lists[0].end_slot};
            tally.out = take_memory(r, (size_t)(N_HEADS * cache.group_size * tally.max_slots), sizeof(float));
            tally.workspace = take_device_memory(r, r->device->tally_bytes(&tally));
            expect_no_fault(r, r->device->tally(r->device, &tally));
            expect_tally(b, &tally, 40 - tally.n_rows);
        }
    }
}

static void zero_rows_stay_zero_and_a_nan_spreads(rig *r) {
    for (int input = 1; input <= 2; input++) {
        bench *b = begin(r, shapes[input], 1);
        add_sequence(b, 0, 0, 0, 0);
        memset(row_of(r, b->node.inputs[2], 0), 0,
               (size_t)r->values[b->node.inputs[2]].width * sizeof(float));
        row_of(r, b->node.inputs[input], 33)[0] = NAN;
        run_step(b, (int32_t[MAX_SEGMENTS]){35});
        assert_true(row_of(r, b->node.outputs[0], 0)[0] == 0);
        assert_true(isnan(row_of(r, b->node.outputs[0], 34)[0]));
    }
}

static void wide_heads_share_pages_and_choose_them(rig *r) {
    cache_spec cache = {.key_size = 576, 512, .is_latent = true, .key_type = ROW_Q8, ROW_Q8, .group_size = 3};
    bench *b = begin_with(r, cache, 1, SINKS);
    add_sequence(b, 0, 290, 1, 0);
    add_sequence(b, 1, 270, 0, 8);
    check_step(b, (int32_t[MAX_SEGMENTS]){1, 1});

    cache.sparsity = 0.5f;
    b = begin(r, cache, 1);
    add_sequence(b, 0, 330, 0, 0);
    make_sparse(b, &b->sequences[0]);
    check_step(b, (int32_t[MAX_SEGMENTS]){1});
}

int main(void) {
    const kernel_case cases[] = {
        KERNEL_CASE(every_type_in_heads_of_unequal_length),
        KERNEL_CASE(quantized_heads_of_real_models),
        KERNEL_CASE(a_latent_page_holds_no_values),
        KERNEL_CASE(sinks_and_caps_meet_keys_in_a_basis),
        KERNEL_CASE(a_context_is_split_among_blocks),
        KERNEL_CASE(sequences_that_share_pages_get_their_own_results),
        KERNEL_CASE(packs_need_not_be_neighbours_or_share_in_every_head),
        KERNEL_CASE(sparse_rows_read_the_best_pages_until_their_queries_drift),
        KERNEL_CASE(a_borrower_chooses_its_own_pages),
        KERNEL_CASE(tallies_are_sums_or_maxima_of_attention),
        KERNEL_CASE(zero_rows_stay_zero_and_a_nan_spreads),
        KERNEL_CASE_ON(ON_GPU, wide_heads_share_pages_and_choose_them),
    };
    return run_on_every_device(cases, COUNT(cases));
}
