/* PLAIN panels times tiles of 8-bit activations, with the very bits of vector/plain.h.
 *
 * Each run has its own scales, so its product is a shallow one that goes through memory to the vector
 * registers, where the float sums of 16 tokens stay for a whole chunk. That rescaling is the larger part of
 * the work, and the tiles run ahead of it. */
#include "cpu/layers/amx/tiles.h"
#include "cpu/vector/plain.h"

/* Runs alternate between two sets of registers, so that one need not wait for the last to be stored. */
#define PLAIN_EVEN_TOKENS  0
#define PLAIN_EVEN_WEIGHTS 1
#define PLAIN_EVEN_CHAINS  2
#define PLAIN_ODD_TOKENS   3
#define PLAIN_ODD_WEIGHTS  4
#define PLAIN_ODD_CHAINS   5

enum {
    RUNS_AHEAD = 2, /* a stored tile is slow to reach a load */
    N_RUN_BUFFERS = 2 * RUNS_AHEAD
};

typedef uvec run_buffer[TILE_HEIGHT];

static void begin_plain_tiles(host_registers *saved, const panel_layout *layout, int32_t n_tokens) {
    (void)n_tokens;
    const int run_cols = block_shapes[layout->id].run_cols;
    tile_config config = {0};
    for (int set = 0; set <= PLAIN_ODD_TOKENS; set += PLAIN_ODD_TOKENS) {
        shape_tile(&config, set + PLAIN_EVEN_TOKENS, TILE_HEIGHT, run_cols);
        shape_tile(&config, set + PLAIN_EVEN_WEIGHTS, run_cols / 4, LINE_BYTES);
        shape_tile(&config, set + PLAIN_EVEN_CHAINS, TILE_HEIGHT, LINE_BYTES);
    }
    borrow_tiles(saved, &config);
}

/* Tiles multiply signed bytes, so the weights are centred here and a chain starts from 0. */
static void expand_plain_tiles(void *expanded, const panel_layout *layout, const uint8_t *blocks,
                               int32_t n_blocks) {
    const block_shape shape = block_shapes[layout->id];
    plain_q8.expand(expanded, layout, blocks, n_blocks);
    for (intptr_t g = 0; g < n_blocks * count_groups(&shape); g++) {
        expanded_plain *w = (expanded_plain *)((char *)expanded + g * expanded_plain_bytes(&shape));
        unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++)
            w->digits->quads[quad][0] = add_to_bytes(w->digits->quads[quad][0], -shape.zero);
    }
}

/* One run of a tile of tokens. */
typedef struct plain_run {
    const expanded_plain *weights;
    const int8_t *inputs; /* the first token's plain_input */
    intptr_t stride;
    size_t in_group; /* 0 or 1 */
} plain_run;

static ALWAYS_INLINE plain_run find_run(token_span span, const char *expanded, const int32_t *places,
                                        size_t run, const block_shape *shape) {
    const size_t g = run / count_runs(shape), place = places ? (size_t)places[g] : g;
    return (plain_run){(const expanded_plain *)(expanded + g * expanded_plain_bytes(shape)),
                       last_tile(span) + place * sizeof(plain_input), span.stride, run % count_runs(shape)};
}

static ALWAYS_INLINE void multiply_run(run_buffer chains, plain_run run, bool is_odd,
                                       const block_shape *shape) {
    const int8_t *codes = run.inputs + run.in_group * shape->run_cols;
    const uvec *quads = run.weights->digits->quads[run.in_group * chain_quads(shape)];
    if (is_odd) {
        _tile_zero(PLAIN_ODD_CHAINS);
        _tile_loadd(PLAIN_ODD_TOKENS, codes, run.stride);
        _tile_loadd(PLAIN_ODD_WEIGHTS, quads, LINE_BYTES);
        _tile_dpbssd(PLAIN_ODD_CHAINS, PLAIN_ODD_TOKENS, PLAIN_ODD_WEIGHTS);
        _tile_stored(PLAIN_ODD_CHAINS, chains, LINE_BYTES);
    } else {
        _tile_zero(PLAIN_EVEN_CHAINS);
        _tile_loadd(PLAIN_EVEN_TOKENS, codes, run.stride);
        _tile_loadd(PLAIN_EVEN_WEIGHTS, quads, LINE_BYTES);
        _tile_dpbssd(PLAIN_EVEN_CHAINS, PLAIN_EVEN_TOKENS, PLAIN_EVEN_WEIGHTS);
        _tile_stored(PLAIN_EVEN_CHAINS, chains, LINE_BYTES);
    }
}

static ALWAYS_INLINE void rescale_run(vec sums[TILE_HEIGHT], const run_buffer chains, plain_run run,
                                      const block_shape *shape) {
    const plain_factors *w = &run.weights->factors;
    const vec scales = run.in_group == 0 ? w->scales[0] : w->second_scales[0];
    const int8_t *input = run.inputs;
    unrolled_for (int t = 0; t < TILE_HEIGHT; t++) {
        input += t > 0 ? run.stride : 0;
        __asm__ volatile("" : "+r"(input)); /* or the compiler keeps 16 addresses, and spills them */
        const plain_input *x = (const plain_input *)input;
        sums[t] = vec_madd(vec_from_ints((ivec)chains[t]) * x->step, scales, sums[t]);
        if (shape->has_offset)
            sums[t] = vec_madd(vec_splat(x->sum), w->offsets[0], sums[t]);
    }
}

/* Without `places`, the groups meet consecutive inputs. */
static ALWAYS_INLINE void multiply_plain_span(token_span span, const char *expanded, const int32_t *places,
                                              size_t n_groups, const block_shape *shape) {
    const int n_done = TILE_HEIGHT - span.n_tokens; /* see last_tile */
    float *out = span.sums - n_done * SUMS_STRIDE;
    vec sums[TILE_HEIGHT];
    unrolled_for (int t = 0; t < TILE_HEIGHT; t++)
        sums[t] = vec_load(out + t * SUMS_STRIDE);

    run_buffer buffers[N_RUN_BUFFERS];
    const size_t n_runs = n_groups * count_runs(shape);
    for (size_t ahead = 0; ahead < n_runs + RUNS_AHEAD; ahead++) {
        const size_t behind = ahead - RUNS_AHEAD;
        if (ahead < n_runs)
            multiply_run(buffers[ahead % N_RUN_BUFFERS], find_run(span, expanded, places, ahead, shape),
                         ahead % 2, shape);
        if (ahead >= RUNS_AHEAD)
            rescale_run(sums, buffers[behind % N_RUN_BUFFERS],
                        find_run(span, expanded, places, behind, shape), shape);
    }

    unrolled_for (int t = 0; t < TILE_HEIGHT; t++)
        if (t >= n_done)
            vec_store(out + t * SUMS_STRIDE, sums[t]);
}

static void gemm_plain_tiles(float *sums, const panel_layout *layout, const void *expanded,
                             const input_row *inputs, int32_t n_tokens, int32_t first_block,
                             int32_t n_blocks) {
    const block_shape *shape = &block_shapes[layout->id];
    const size_t first_group = (size_t)first_block * count_groups(shape);
    const size_t n_groups = (size_t)n_blocks * count_groups(shape);
    token_span rest = span_tokens(sums, inputs, n_tokens, first_group * sizeof(plain_input));
    disturb(expanded);
    while (rest.n_tokens > 0) {
        const token_span span = take_tokens(&rest, TILE_HEIGHT);
        if (shape->has_offset)
            multiply_plain_span(span, expanded, NULL, n_groups, &block_shapes[PLAIN_4_OFFSET]);
        else if (shape->run_cols == 16)
            multiply_plain_span(span, expanded, NULL, n_groups, &block_shapes[PLAIN_NV]);
        else
            multiply_plain_span(span, expanded, NULL, n_groups, &block_shapes[PLAIN_4]);
    }
}

static void listed_gemm_plain_tiles(float *sums, const panel_layout *layout, const void *expanded,
                                    const input_row *inputs, int32_t n_tokens, const int32_t *places,
                                    int32_t n_blocks) {
    (void)layout;
    token_span rest = span_tokens(sums, inputs, n_tokens, 0);
    disturb(expanded);
    while (rest.n_tokens > 0)
        multiply_plain_span(take_tokens(&rest, TILE_HEIGHT), expanded, places, (size_t)n_blocks,
                            &block_shapes[PLAIN_4]);
}

static const matmul_kernel plain_tiles = {.name = "plain_q8_amx",
                                          .input_cols = GROUP_COLS,
                                          .input_bytes = sizeof(plain_input),
                                          .chunk_cols = INTEGER_CHUNK_COLS,
                                          .min_tokens = TILE_HEIGHT,
                                          .needs_even_inputs = true,
                                          .expand = expand_plain_tiles,
                                          .gemm = gemm_plain_tiles,
                                          .listed_gemm = listed_gemm_plain_tiles,
                                          .begin = begin_plain_tiles,
                                          .end = return_tiles};
