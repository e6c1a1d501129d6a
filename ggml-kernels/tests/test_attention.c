/* OP_ATTENTION against a plain softmax, and with equal bits however the rows arrive. */
#include "reference.h"
#include "sequences.h"

enum {
    MAX_LENGTH = 8200
};

enum { /* forms */
    SINKS = 1 << 0,
    CAP = 1 << 1,
    GROWTH = 1 << 2,
    MUTUAL = 1 << 3,
    LATENT = 1 << 4
};

typedef struct attention_case {
    sequence_set set;
    int32_t n_heads, group_size; /* KV heads, and query heads for each */
    int32_t key_size, value_size;
    int32_t window;
    int32_t
        n_unchecked; /* rows between those that the reference takes the time for; the last are all checked */
    uint32_t forms;
} attention_case;

static int32_t add_queries(rig *r, const attention_case *c) {
    const int32_t id = add_random_value(r, c->n_heads * c->group_size * c->key_size, 2);
    /* Queries that F16 holds keep the bound tight where a kernel rounds them. */
    float *queries = row_of(r, id, 0);
    for (size_t i = 0; i < count_floats(r, id) && r->gpu; i++)
        queries[i] = f16_to_float(f16_from_float(queries[i]));
    return id;
}

static op begin_attention(rig *r, const attention_case *c) {
    begin_scenario(r, count_rows(&c->set), "%d x %d heads, keys %d, values %d, window %d, gap %d", c->n_heads,
                   c->group_size, c->key_size, c->value_size, c->window, c->set.position_gap);
    r->cache = (cache_spec){c->window ? CACHE_WINDOW : CACHE_FULL,
                            c->n_heads,
                            c->key_size,
                            c->value_size,
                            c->window,
                            .is_latent = c->forms & LATENT,
                            .is_mutual = c->forms & MUTUAL};
    op node = {OP_ATTENTION, .attention.scores.scale = 1 / sqrtf((float)c->key_size)};
    node.inputs[0] = add_queries(r, c);
    node.inputs[1] = add_random_value(r, c->n_heads * c->key_size, 2);
    if (!r->cache.is_latent)
        node.inputs[2] = add_random_value(r, c->n_heads * c->value_size, 1);
    node.outputs[0] = add_value(r, c->n_heads * c->group_size * c->value_size);

    score_step *scores = &node.attention.scores;
    if (c->forms & SINKS)
        scores->sinks = add_floats(r, c->n_heads * c->group_size, 1, -2, 6);
    if (c->forms & CAP)
        scores->cap = 1.5f; /* about as large as a score */
    if (c->forms & GROWTH) {
        scores->growth = 0.4f;
        scores->growth_period = 16;
    }
    return node;
}

static void add_rope(rig *r, op *node, rope_pairing pairing, int32_t n_pairs) {
    node->attention.rope = (rope_step){pairing, r->cache.key_size, n_pairs};
    node->inputs[3] = add_random_value(r, 2 * n_pairs, 1);
}

/* ---- The reference ---- */

static estimate *read_heads(rig *r, const op *node, int32_t id, const norm_step *norm) {
    estimate *heads = read_value(r, id);
    const int32_t width = r->values[id].width;
    for (int32_t row = 0; row < r->options.max_rows; row++) {
        normalize(heads + row * width, norm, width);
        if (node->inputs[3])
            rotate(heads + row * width, &node->attention.rope, row_of(r, node->inputs[3], row), width);
    }
    return heads;
}

/* The cache holds F16 and saturates. A number that is only roughly known may round either way. */
static const estimate *cached(estimate *x, size_t n) {
    for (size_t i = 0; i < n; i++) {
        if (x[i].error == 0)
            x[i].value = f16_to_float(f16_from_float((float)fmax(-F16_MAX, fmin(F16_MAX, x[i].value))));
        else
            x[i].error += F16_ROUNDOFF * (fabs(x[i].value) + x[i].error) + F16_UNDERFLOW;
    }
    return x;
}

static int32_t value_stride(const cache_spec *cache) {
    return cache->is_latent ? cache->key_size : cache->value_size;
}

static estimate capped(estimate score, double cap) {
    return cap > 0 ? times(activated(times(score, exactly(1 / cap)), ACTIVATION_TANH), exactly(cap)) : score;
}

/* `keys` and `values` start at the first of `n` visible rows of the query's KV head. */
static void attend(estimate *out, const rig *r, const score_step *scores, int32_t query_head,
                   const estimate *query, const estimate *keys, const estimate *values, int32_t n) {
    const cache_spec *cache = &r->cache;
    const bool is_flash = has_family(r, FAMILY_FLASH);
    const double n_roundings = is_flash ? tensor_roundings(cache->key_size) : cache->key_size;
    estimate weights[MAX_LENGTH];
    double largest = -INFINITY, total = 0, total_error = 0;
    for (int32_t j = 0; j < n; j++) {
        const estimate *key = keys + j * cache->n_heads * cache->key_size;
        estimate score = {0};
        for (int32_t i = 0; i < cache->key_size; i++) {
            const estimate term = rounded(times(query[i], key[i]), n_roundings - 1);
            score = (estimate){score.value + term.value, score.error + term.error};
        }
        weights[j] = capped(rounded(times(score, exactly(scores->scale)), 2), scores->cap);
    }
    int32_t n_logits = n;
    if (scores->sinks)
        weights[n_logits++] = rounded(exactly(weight_of(scores->sinks)->floats[query_head]), 2);
    for (int32_t j = 0; j < n_logits; j++)
        largest = fmax(largest, weights[j].value);
    /* A weight may come from two exponentials, one within its split and one as splits merge. On a GPU, every
     * later page may rescale it too. */
    const double n_exponentials = r->gpu ? 4 + n / (double)PAGE_SLOTS : 2;
    for (int32_t j = 0; j < n_logits; j++) {
        double exponent = weights[j].value - largest, weight = exp(exponent);
        weights[j] = (estimate){
            weight, weight * expm1(weights[j].error + (4 * n_exponentials - 2 * exponent) * ROUNDOFF)};
        total += weight;
        total_error += weights[j].error;
    }
    /* Tensor cores take the weights as F16, but they are added up before that. */
    for (int32_t j = 0; j < n && is_flash; j++)
        weights[j].error += F16_ROUNDOFF * weights[j].value + F16_UNDERFLOW;
    for (int32_t dim = 0; dim < cache->value_size; dim++) {
        double sum = 0, size = 0, error = 0;
        for (int32_t j = 0; j < n; j++) {
            double value = values[j * cache->n_heads * value_stride(cache) + dim].value;
            sum += weights[j].value * value;
            size += weights[j].value * fabs(value);
            error += weights[j].error * fabs(value);
        }
        error += total_error * fabs(sum / total) +
                 (n_logits + (is_flash ? tensor_roundings(n) : n) + 2) * ROUNDOFF * size;
        out[dim] = (estimate){sum / total, error / fmax(total - total_error, 0)};
    }
}

static estimate *read_queries(rig *r, const op *node, const sequence_set *set) {
    const score_step *scores = &node->attention.scores;
    const int32_t width = r->values[node->inputs[0]].width;
    estimate *queries = read_heads(r, node, node->inputs[0], &node->attention.query_norm), *x = queries;
    for (int32_t s = 0; s < MAX_SEQUENCES && scores->growth_period > 0; s++)
        for (int32_t slot = 0; slot < set->lengths[s]; slot++) {
            const double n_periods = floor((double)position_of(set, slot) / scores->growth_period);
            const estimate factor = rounded(exactly(1 + scores->growth * log(1 + n_periods)), 6);
            for (int32_t i = 0; i < width; i++, x++)
                *x = times(*x, factor);
        }
    if (has_family(r, FAMILY_FLASH))
        cached(queries, count_floats(r, node->inputs[0]));
    return queries;
}

/* `owner` has stored the keys and values that `node` reads. */
static void expect_borrowed(rig *r, const op *node, const op *owner, const attention_case *c) {
    const int32_t n_queries = c->n_heads * c->group_size;
    const estimate *queries = read_queries(r, node, &c->set);
    const estimate *keys = cached(read_heads(r, owner, owner->inputs[1], &owner->attention.key_norm),
                                  count_floats(r, owner->inputs[1]));
    const estimate *values = r->cache.is_latent
                                 ? keys + c->key_size - c->value_size
                                 : cached(read_value(r, owner->inputs[2]), count_floats(r, owner->inputs[2]));
    estimate *expected = take_memory(r, (size_t)n_queries * (size_t)c->value_size, sizeof *expected);
    for (int32_t s = 0, row = 0; s < MAX_SEQUENCES; s++) {
        const int32_t length = c->set.lengths[s];
        for (int32_t slot = 0, n_seen = 0; slot < length; slot++, row++) {
            if (!c->window || position_of(&c->set, n_seen) < c->window)
                n_seen++;
            if ((slot % (1 + c->n_unchecked) != 0 && slot < length - 2) ||
                (node->on_selected_rows && !is_selected(&c->set, slot)))
                continue;
            for (int32_t h = 0; h < n_queries; h++) {
                int32_t first = (row + 1 - n_seen) * c->n_heads + h / c->group_size;
                attend(expected + h * c->value_size, r, &node->attention.scores, h,
                       queries + (row * n_queries + h) * c->key_size, keys + first * c->key_size,
                       values + first * value_stride(&r->cache), r->cache.is_mutual ? length : n_seen);
            }
            expect_row(r, node->outputs[0], row, expected);
        }
    }
}

static void expect_attention(rig *r, const op *node, const attention_case *c) {
    expect_borrowed(r, node, node, c);
}

/* Of the last op, which may borrow the cache of the first. */
static void check_ops(rig *r, const op *ops, int32_t n_ops, const attention_case *c) {
    static const schedule others[] = {{1, 1}, {7, 1, .takes_back = true}, {32, 3}, {33, 11}};
    static const schedule quicker[] = {{33, 1, .n_decoded = 9}, {130, 1, .takes_back = true, .n_decoded = 2}};
    static const schedule whole[] = {{MAX_LENGTH, 1, .takes_back = true, .starts_together = true},
                                     {MAX_LENGTH, 3, .starts_together = true},
                                     {MAX_LENGTH, 11}};
    run_sequences(r, ops, n_ops, &c->set, (schedule){MAX_LENGTH, 1});
    expect_borrowed(r, &ops[n_ops - 1], ops, c);
    if (r->cache.is_mutual)
        expect_same_on_schedules(r, ops, n_ops, &c->set, whole, r->gpu ? 1 : COUNT(whole));
    else if (r->gpu && count_rows(&c->set) > 100)
        expect_same_on_schedules(r, ops, n_ops, &c->set, quicker, COUNT(quicker));
    else
        expect_same_on_schedules(r, ops, n_ops, &c->set, others, COUNT(others));
}

static void check_attention(rig *r, const op *node, const attention_case *c) {
    check_ops(r, node, 1, c);
}

static void check_case(rig *r, attention_case c) {
    op node = begin_attention(r, &c);
    check_attention(r, &node, &c);
}

/* ---- Cases ---- */

static void group_sizes(rig *r) {
    static const int32_t sizes[] = {1, 2, 3, 4, 5, 6, 7, 8, 13, 16};
    for (size_t i = 0; i < COUNT(sizes); i++)
        check_case(r, (attention_case){{{35, 2}}, 2, sizes[i], 16, 16});
}

static void head_sizes(rig *r) {
    static const int32_t sizes[][2] = {{1, 1},   {15, 17},   {17, 15}, {40, 40},
                                       {64, 64}, {192, 128}, {8, 72},  {256, 256}};
    for (size_t i = 0; i < COUNT(sizes); i++)
        check_case(r, (attention_case){{{34}}, 2, 1, sizes[i][0], sizes[i][1]});
}

static void ragged_batches_around_pages_and_splits(rig *r) {
    check_case(r, (attention_case){{{31, 32, 33, 1}}, 3, 2, 8, 8});
    check_case(r, (attention_case){{{257, 3, 256, 255}}, 2, 1, 4, 4});
}

/* With few heads and many threads, the splits of one query go to different threads. */
static void long_sequences_decode_on_many_threads(rig *r) {
    for (int32_t window = 0; window <= 270; window += 270) {
        const attention_case c = {{{580}}, 1, 3, 4, 5, window};
        op node = begin_attention(r, &c);
        check_attention(r, &node, &c);
        expect_same_on_schedules(r, &node, 1, &c.set, &(schedule){1, 3}, 1);
    }
}

static void windows(rig *r) {
    static const int32_t sizes[] = {1, 2, 16, 31, 32, 33, 255, 256, 257};
    for (size_t i = 0; i < COUNT(sizes); i++)
        check_case(r, (attention_case){{{300, 40}}, 1, 2, 4, 4, sizes[i]});
}

static void windows_count_positions_not_slots(rig *r) {
    for (int32_t window = 59; window <= 61; window++)
        check_case(r, (attention_case){{{100, 30}, .position_gap = 2}, 2, 2, 4, 4, window});
}

static void check_turned(rig *r, attention_case c, int32_t n_pairs, bool by_halves, bool has_norms,
                         bool has_bias) {
    op node = begin_attention(r, &c);
    add_rope(r, &node, by_halves ? ROPE_HALVES : ROPE_ADJACENT, n_pairs);
    if (has_norms) {
        node.attention.query_norm = add_norm(r, c.key_size, false);
        node.attention.key_norm = add_norm(r, c.key_size, has_bias);
    }
    check_attention(r, &node, &c);
}

static void heads_are_normalized_then_turned(rig *r) {
    for (int32_t variant = 0; variant < 8; variant++) {
        const attention_case c = {{{36, 5}}, 2, 3, 24 + 2 * variant, 16};
        check_turned(r, c, variant & 1 ? 5 : c.key_size / 2, variant & 2, variant & 4, variant & 1);
    }
}

static void heads_of_real_models(rig *r) {
    static const int32_t shapes[][3] = {{64, 64, 1},   {64, 64, 8},    {80, 80, 1},   {96, 96, 2},
                                        {128, 128, 1}, {128, 128, 4},  {128, 128, 7}, {128, 128, 16},
                                        {64, 64, 20},  {192, 128, 13}, {256, 256, 2}, {256, 256, 8}};
    for (size_t i = 0; i < COUNT(shapes); i++) {
        attention_case c = {{{70, 35}}, 1, shapes[i][2], shapes[i][0], shapes[i][1], i % 3 == 2 ? 45 : 0, 4};
        if (is_real_gpu(r))
            c.set = (sequence_set){{290, 1, 131}}, c.n_heads = 2, c.n_unchecked = 16;
        check_case(r, c);
    }
}

static void real_heads_are_normalized_then_turned(rig *r) {
    for (int32_t variant = 0; variant < 12; variant++) {
        const int32_t size = variant % 5 < 2 ? 128 : 64;
        const attention_case c = {{{12, 3}}, 2, 3, size, size};
        check_turned(r, c, variant & 1 ? 16 : size / 2, variant & 2, variant / 4 > 0, variant / 4 > 1);
    }
}

/* With few heads, the context of one query is dealt to several blocks. */
static void long_contexts_are_split(rig *r) {
    const int32_t length = is_real_gpu(r) ? 4200 : 1130, size = is_real_gpu(r) ? 128 : 32;
    for (int32_t window = 0; window < length; window += length - 100) {
        const attention_case c = {{{length, 420}},         1, window ? 1 : 2, size, size, window,
                                  is_real_gpu(r) ? 60 : 12};
        const op node = begin_attention(r, &c);
        run_sequences(r, &node, 1, &c.set, (schedule){length / 2 - 50, 1, .n_decoded = 14});
        expect_attention(r, &node, &c);
        if (is_real_gpu(r))
            expect_same_on_schedules(r, &node, 1, &c.set, (schedule[]){{length, 1}, {70, 1, .n_decoded = 70}},
                                     2);
    }
}

/* Steps of a few rows, as when drafts are checked and some are taken back, are cut into smaller parts. */
static void drafts_split_short_contexts(rig *r) {
    const attention_case c = {{{is_real_gpu(r) ? 900 : 200}}, 1, 2, 64, 64, 0, 6};
    const op node = begin_attention(r, &c);
    run_sequences(r, &node, 1, &c.set, (schedule){5, 1, .takes_back = true});
    expect_attention(r, &node, &c);
}

static void many_sequences_decode_together(rig *r) {
    attention_case c = {.n_heads = 2, 4, 64, 64, 0, 10};
    const int32_t n_sequences = is_real_gpu(r) ? MAX_SEQUENCES : 9;
    for (int32_t s = 0; s < n_sequences; s++)
        c.set.lengths[s] = n_sequences + 2 + s * 37 % (is_real_gpu(r) ? 200 : 50);
    const op node = begin_attention(r, &c);
    run_sequences(r, &node, 1, &c.set, (schedule){MAX_LENGTH, 1, .n_decoded = n_sequences + 2});
    expect_attention(r, &node, &c);
}

/* Scores reach the thousands, so an exponential overflows unless every maximum is carried along. */
static void sharp_scores(rig *r) {
    const attention_case c = {{{300}}, 1, 2, 4, 4};
    op node = begin_attention(r, &c);
    node.attention.scores.scale = 400;
    check_attention(r, &node, &c);
}

/* A kernel may put off rescaling until a score is far above all before it, which those of other cases never
 * are. */
static void real_heads_meet_ever_higher_scores(rig *r) {
    for (int32_t size = 64; size <= 256; size *= 2) {
        const attention_case c = {{{is_real_gpu(r) ? 700 : 150}}, 1, 3, size, size, 0, 2};
        op node = begin_attention(r, &c);
        node.attention.scores.scale *= 4;
        for (int32_t row = 0; row < r->options.max_rows; row++)
            for (int32_t i = 0; i < size; i++)
                row_of(r, node.inputs[1], row)[i] *= 2 * (float)row / (float)r->options.max_rows;
        check_attention(r, &node, &c);
    }
}

static void the_cache_saturates(rig *r) {
    const attention_case c = {{{20}}, 1, 1, 17, r->gpu ? 20 : 17};
    op node = begin_attention(r, &c);
    node.attention.scores.scale = 1e-5f;
    row_of(r, node.inputs[1], 3)[16] = row_of(r, node.inputs[2], 5)[0] = 1e6f;
    row_of(r, node.inputs[1], 9)[0] = row_of(r, node.inputs[2], 7)[16] = -1e30f;
    check_attention(r, &node, &c);
}

static void a_nan_reaches_later_rows_and_no_other_sequence(rig *r) {
    const attention_case c = {{{40, 40}}, 1, 2, 8, 8};
    for (int input = 1; input <= 2; input++) {
        op node = begin_attention(r, &c);
        row_of(r, node.inputs[input], 20)[0] = NAN;
        run_sequences(r, &node, 1, &c.set, (schedule){9, 1});
        for (int32_t row = 20; row < 80; row++)
            assert_true((bool)isnan(row_of(r, node.outputs[0], row)[0]) == (row < 40));
    }
}

/* ---- Other forms of attention ---- */

static void sinks_caps_and_growth(rig *r) {
    static const uint32_t forms[] = {SINKS, CAP, GROWTH, SINKS | CAP | GROWTH};
    for (int32_t i = 0; i < (int32_t)COUNT(forms); i++) {
        check_case(r, (attention_case){{{37, 3}, .position_gap = 1}, 2, 3, 16, 20, .forms = forms[i]});
        check_case(r, (attention_case){{{290}}, 1, 2, 4, 4, i % 2 * 128, .forms = forms[i]});
    }
}

static void a_sink_may_be_far_from_all_scores(rig *r) {
    const attention_case c = {{{35}}, 1, 2, 8, 8, .forms = SINKS};
    op node = begin_attention(r, &c);
    node.attention.scores.sinks = add_floats(r, 2, 1, -201, -200);
    check_attention(r, &node, &c);
    node.attention.scores.sinks = add_floats(r, 2, 1, 200, 201);
    run_sequences(r, &node, 1, &c.set, (schedule){9, 1});
    for (size_t i = 0; i < count_floats(r, node.outputs[0]); i++)
        assert_true(fabsf(row_of(r, node.outputs[0], 0)[i]) < 1e-30f);
}

static void mutual_rows_see_their_whole_text(rig *r) {
    check_case(r, (attention_case){{{31, 1, 32, 33, 2, 1, 17, 65}}, 3, 1, 32, 32, 0, 2, MUTUAL});
    check_case(r, (attention_case){{{257, 9, 512}}, 1, 2, 4, 4, 0, 2, MUTUAL});
}

/* RoPE turns what is not the value. */
static void check_latent(rig *r, attention_case c) {
    c.forms |= LATENT;
    op node = begin_attention(r, &c);
    add_rope(r, &node, ROPE_ADJACENT, (c.key_size - c.value_size) / 2);
    check_attention(r, &node, &c);
}

static void latent_values_are_the_ends_of_keys(rig *r) {
    check_latent(r, (attention_case){{{290, 3}}, 1, 4, 48, 32, 0, 6});
    check_latent(r, (attention_case){{{35}}, 2, 3, 27, 21});
    check_latent(r, (attention_case){{{70}}, 1, 2, 12, 8, 33, 0, SINKS | CAP});
}

/* Groups this wide are cut into slices, and into more of them for more threads. */
static void wide_groups_are_divided(rig *r) {
    check_latent(r, (attention_case){{{33, 2}}, 1, 21, 576, 512, 0, 15});
    const attention_case c = {{{260}}, 1, 9, 256, 256, 0, 258, SINKS};
    const op node = begin_attention(r, &c);
    run_sequences(r, &node, 1, &c.set, (schedule){MAX_LENGTH, 1});
    expect_attention(r, &node, &c);
    expect_same_on_schedules(r, &node, 1, &c.set, &(schedule){250, 5, .n_decoded = 10}, 1);
}

/* The borrower has queries, a norm and angles of its own. */
static void check_borrower(rig *r, attention_case c) {
    op ops[2] = {begin_attention(r, &c)};
    ops[1] = (op){OP_ATTENTION, 1, c.set.selection_period > 0, .attention.scores = ops->attention.scores};
    ops[1].inputs[0] = add_queries(r, &c);
    ops[1].outputs[0] = add_value(r, r->values[ops->outputs[0]].width);
    ops[1].attention.query_norm = add_norm(r, c.key_size, false);
    add_rope(r, &ops[1], ROPE_HALVES, c.key_size / 4);
    r->cache.is_lent = true;
    check_ops(r, ops, 2, &c);
}

static void borrowers_read_for_all_rows_or_any_selected(rig *r) {
    static const int32_t periods[] = {0, 1, 3, 45};
    for (size_t i = 0; i < COUNT(periods); i++)
        for (int32_t window = 0; window <= 70; window += 70)
            check_borrower(r, (attention_case){{{40, 2, 271}, 1, periods[i]}, 2, 2, 8, 4, window, 0, GROWTH});
    check_borrower(r, (attention_case){{{40, 5}, 0, 2}, 1, 3, 24, 16, .forms = LATENT});
}

static void other_forms_in_real_models(rig *r) {
    const sequence_set set = {{is_real_gpu(r) ? 290 : 70, 35}};
    check_case(r, (attention_case){set, 1, 2, 256, 256, 45, 4, CAP});
    check_case(r, (attention_case){set, 2, 8, 64, 64, 45, 4, SINKS});
    check_case(r, (attention_case){set, 1, 4, 128, 128, 0, 4, GROWTH});
    check_case(r, (attention_case){set, 2, 1, 64, 64, 0, 4, MUTUAL});
    check_case(r, (attention_case){set, 1, 8, 512, 512, 0, 16});
    check_borrower(r, (attention_case){{{70, 35}, 0, 5}, 1, 8, 512, 512, 0, 3});
    check_borrower(r, (attention_case){{{70, 35}, 0, 5}, 1, 8, 256, 256, 45, 3});
}

static void real_latent_heads(rig *r) {
    for (int32_t group_size = 16; group_size <= 52; group_size += 36) {
        const int32_t length = is_real_gpu(r) ? 900 : group_size == 16 ? 200 : 37;
        const attention_case c = {{{length, 3}}, 1, group_size, 576, 512, 0, length / 3, LATENT};
        op node = begin_attention(r, &c);
        add_rope(r, &node, ROPE_ADJACENT, 32);
        run_sequences(r, &node, 1, &c.set, (schedule){length, 1, .n_decoded = 3});
        expect_attention(r, &node, &c);
    }
}

/* Heads of over 256 have a kernel of their own, which pads them, up to a limit. */
static void wide_heads_in_every_form(rig *r) {
    check_case(r, (attention_case){{{70, 3}}, 2, 3, 300, 260, 40, 16, SINKS | CAP | GROWTH});
    check_case(r, (attention_case){{{40, 1, 7}}, 1, 2, 64, 320, 0, 8, MUTUAL});
    check_case(r, (attention_case){{{5}}, 1, 1, 584, 516});
    check_latent(r, (attention_case){{{34}}, 1, 2, 320, 256, 0, 8});
    check_latent(r, (attention_case){{{34}}, 1, 2, 360, 260, 0, 8});

    /* The last rows have more pages than a warp has lanes, and are split when they come in a step of 40. */
    const attention_case c = {{{1140}}, 1, 1, 264, 256, 0, 36, LATENT | SINKS};
    const op node = begin_attention(r, &c);
    run_sequences(r, &node, 1, &c.set, (schedule){1099, 1, .n_decoded = 1});
    expect_attention(r, &node, &c);
}

int main(void) {
    const kernel_case cases[] = {
        KERNEL_CASE(group_sizes),
        KERNEL_CASE(head_sizes),
        KERNEL_CASE(ragged_batches_around_pages_and_splits),
        KERNEL_CASE_ON(ON_CPU, long_sequences_decode_on_many_threads),
        KERNEL_CASE(windows),
        KERNEL_CASE(windows_count_positions_not_slots),
        KERNEL_CASE(heads_are_normalized_then_turned),
        KERNEL_CASE_ON(ON_GPU, heads_of_real_models),
        KERNEL_CASE_ON(ON_GPU, real_heads_are_normalized_then_turned),
        KERNEL_CASE_ON(ON_GPU, long_contexts_are_split),
        KERNEL_CASE_ON(ON_GPU, drafts_split_short_contexts),
        KERNEL_CASE_ON(ON_GPU, many_sequences_decode_together),
        KERNEL_CASE(sharp_scores),
        KERNEL_CASE_ON(ON_GPU, real_heads_meet_ever_higher_scores),
        KERNEL_CASE(the_cache_saturates),
        KERNEL_CASE(a_nan_reaches_later_rows_and_no_other_sequence),
        KERNEL_CASE(sinks_caps_and_growth),
        KERNEL_CASE(a_sink_may_be_far_from_all_scores),
        KERNEL_CASE(mutual_rows_see_their_whole_text),
        KERNEL_CASE(latent_values_are_the_ends_of_keys),
        KERNEL_CASE_ON(ON_CPU, wide_groups_are_divided),
        KERNEL_CASE(borrowers_read_for_all_rows_or_any_selected),
        KERNEL_CASE_ON(ON_GPU, other_forms_in_real_models),
        KERNEL_CASE_ON(ON_GPU, real_latent_heads),
        KERNEL_CASE_ON(ON_GPU, wide_heads_in_every_form),
    };
    return run_on_every_device(cases, COUNT(cases));
}
