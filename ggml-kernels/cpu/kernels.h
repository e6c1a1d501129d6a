/* The table of micro-kernels. Each layer fills all of it. Kernels own no memory or threads and cannot fail.
 *
 * Within a layer, every output is one fixed sequence of float operations, whichever kernel computes it and
 * whatever else is in the call. That is what makes logits independent of threads and batches. */
#ifndef INFER_CPU_KERNELS_H
#define INFER_CPU_KERNELS_H

#include "cpu/by_column.h"
#include "cpu/sparse_panel.h"
#include "cpu/splits.h"

enum {
    PREFETCH_BYTES = 2048,
    PREFETCH_STREAMS = 4,
    PREFETCH_STREAM_BYTES = 4096,
    PREFETCH_STEP = PREFETCH_STREAMS * LINE_BYTES,
    PREFETCH_REACH = (2 * PREFETCH_STREAMS + 1) * PREFETCH_STREAM_BYTES /* past what a kernel reads */
};

/* For a kernel that is about to read `n_bytes` of a long stream. Prefetching past its end is harmless. */
static ALWAYS_INLINE void prefetch_ahead(const void *stream, int32_t n_bytes) {
    unrolled_for (int32_t offset = 0; offset < n_bytes; offset += LINE_BYTES)
        __builtin_prefetch((const char *)stream + PREFETCH_BYTES + offset);
}

/* The same for a kernel that reads whole panels and does little else. The hardware runs only so far ahead
 * within a page, so while the kernel reads one window of four pages, this walks the next four side by side.
 */
static ALWAYS_INLINE void prefetch_streams(const void *weights, int32_t n_bytes) {
    const intptr_t window = PREFETCH_STREAMS * PREFETCH_STREAM_BYTES, lead = window + 1024;
    unrolled_for (int32_t offset = 0; offset < n_bytes; offset += PREFETCH_STEP) {
        const char *ahead = (const char *)weights + lead + offset;
        const uintptr_t within = (uintptr_t)ahead % window;
        unrolled_for (int i = 0; i < PREFETCH_STREAMS; i++)
            __builtin_prefetch(ahead - within + within / PREFETCH_STREAMS + i * PREFETCH_STREAM_BYTES);
    }
}

/* ---- Products with one panel ---- */

/* A row of activations, prepared once for all the panels of one shape that meet it. */
typedef struct input_row {
    const void *blocks;
    float scale; /* left for the caller of a product to apply */
    int32_t n_cols;
} input_row;

enum {
    MAX_TILE_PANELS = 8,
    /* Floats from one token's sums to the next. The spare line spreads them over the cache sets. */
    SUMS_STRIDE = (MAX_TILE_PANELS + 1) * PANEL_ROWS,
    MAX_EXPANDED_BYTES = 24 << 10
};

/* What a kernel has to put back for the program that called the library. */
typedef struct host_registers {
    _Alignas(64) uint8_t bytes[64];
} host_registers;

/* sums[token * SUMS_STRIDE + row] += some blocks of a panel times the same blocks of each input. `weights`
 * starts at the first of those, and that at a multiple of 256 columns or of the inputs' blocks. */
typedef void product_fn(float *sums, const panel_layout *layout, const void *weights, const input_row *inputs,
                        int32_t n_tokens, int32_t first_block, int32_t n_blocks);

/* The same for blocks of a listed_panel, each of which meets the block of the inputs at its place. */
typedef void listed_fn(float *sums, const panel_layout *layout, const void *weights, const input_row *inputs,
                       int32_t n_tokens, const int32_t *places, int32_t n_blocks);

typedef struct matmul_kernel {
    const char *name;
    arithmetic arithmetic;
    int32_t input_cols, input_bytes; /* of a block of prepared activations */
    int32_t chunk_cols;              /* the most that `expand` takes; a multiple of 256 */
    int32_t min_tokens;              /* of a batch_matmul */
    bool needs_even_inputs;          /* `gemm` then gets rows that are evenly spaced, and copied if need be */

    /* Writes the blocks of a row of `n` values, and returns the row's scale. A value that is not finite makes
     * every product with the row not finite. */
    float (*prepare)(void *out, const panel_layout *layout, const float *x, int32_t n);

    /* Decodes packed blocks as it goes, for a token or a few: see count_gemv_tokens. May be NULL. */
    product_fn *gemv;
    bool is_thin_for_all;
    /* The same for one token and two whole consecutive panels, read by turns, since memory serves two streams
     * faster. May be NULL. */
    product_fn *paired_gemv;

    /* Unpacks some blocks of a panel into a form that is cheap to multiply. For the exact kernels that is
     * float[columns][16], with the very values of infer_decode_codes; the others keep theirs private. If it
     * is NULL, `gemm` reads the packed blocks. */
    void (*expand)(void *expanded, const panel_layout *layout, const uint8_t *blocks, int32_t n_blocks);

    product_fn *gemm; /* of the expanded blocks */
    /* The same for two consecutive panels, expanded MAX_EXPANDED_BYTES apart. May be NULL. */
    product_fn *paired_gemm;

    listed_fn *listed_gemv,
        *listed_gemm; /* for PLAIN_4 and PLAIN_8, wherever there is a `gemv` or a `gemm` */

    /* Fills what the others find in `layout->tables`, once for each op and thread. May be NULL. */
    void (*make_tables)(void *room, const panel_layout *layout);
    size_t table_bytes;

    /* Surround any number of products with one layout and `n_tokens` each. Both may be NULL. */
    void (*begin)(host_registers *saved, const panel_layout *layout, int32_t n_tokens);
    void (*end)(const host_registers *saved);
} matmul_kernel;

/* ---- Products that skip, with the inputs and the bits of a rounded kernel ---- */

/* Any 16 rows of a matrix that is packed by row. */
typedef struct row_product {
    float *sums; /* [n_tokens][SUMS_STRIDE], added to */
    const panel_layout *layout;
    const uint8_t *rows[PANEL_ROWS];
    const uint8_t *upcoming[PANEL_ROWS]; /* to be fetched meanwhile */
    size_t row_bytes;
    const uint8_t *headers; /* from infer_by_row_gather_headers */
    int32_t n_blocks;
    const input_row *inputs;
    int32_t n_tokens;
} row_product;

enum {
    MAX_COLUMN_TOKENS = 4,
    COLUMN_ROOM_BYTES = STRIP_BANDS * BAND_PANELS * 13 * LINE_BYTES,
    COLUMNS_AHEAD = GROUP_COLS /* in a list, of the column that is being fetched */
};

typedef struct listed_group {
    int32_t first; /* in the list */
    uint32_t centre;
} listed_group;

/* Room for the activations of a token that are not zero, and for where their columns are. */
typedef struct column_list {
    int8_t *codes;        /* [n_cols + COLUMNS_AHEAD] */
    uint32_t *offsets;    /* likewise */
    listed_group *groups; /* [n_cols / GROUP_COLS + 1] */
} column_list;

/* Some bands of one strip of a matrix that is packed by column. */
typedef struct column_product {
    float *sums; /* [n_bands][n_tokens][SUMS_STRIDE], added to */
    const panel_layout *layout;
    const uint8_t *matrix;
    band_place place;
    int32_t n_bands, n_blocks;
    const input_row *inputs;
    int32_t n_tokens;
    const column_list *lists; /* [n_tokens] */
    void *room;               /* of COLUMN_ROOM_BYTES */
} column_product;

/* ---- Adapters ---- */

/* sums[token][row] += inputs[token] times that row of some strips, which low_rank.h describes. */
typedef struct strip_product {
    float *const *sums;
    const float *const *inputs;
    int32_t n_tokens;
    const uint16_t *strips;
    int32_t n_strips, n_cols;
} strip_product;

/* ---- Recurrent layers ---- */

enum {
    USUAL_TAPS = 4,  /* of a convolution */
    DELTA_STRIPS = 2 /* of a state, that the kernel likes to have side by side */
};

typedef struct delta_token {
    const float *query, *key; /* [key_size], already scaled */
    const float *value;       /* [n_columns] */
    float *out;               /* likewise */
    float decay, beta;
} delta_token;

/* Some consecutive tokens of the gated delta rule, on some columns of one head's state. */
typedef struct delta_tile {
    int32_t key_size, n_columns;
    float *state;          /* [strips][key_size][16] */
    const float *upcoming; /* the next call's state, to be fetched meanwhile */
    const delta_token *tokens;
    int32_t n_tokens; /* at least 1 */
} delta_tile;

/* In the row kernels, `out` may be one of the inputs, and a bias may be NULL. */
typedef struct cpu_kernels {
    const matmul_kernel *exact_matmul[N_SHAPES]; /* activations stay floats */
    /* They become bytes or BF16. NULL where that gains nothing. */
    const matmul_kernel *rounded_matmul[N_SHAPES];
    /* The same kernels, with activations rounded to 4 bits. Only for the types that product_bits allows. */
    const matmul_kernel *four_bit_matmul[N_SHAPES];
    /* May take over from a rounded kernel at `min_tokens`, with the same inputs and the same bits. */
    const matmul_kernel *batch_matmul[N_SHAPES];

    void (*multiply_by_row)(const row_product *job);
    void (*multiply_by_column)(const column_product *job); /* reads no column that meets a zero */
    void (*multiply_strips)(const strip_product *job);

    /* Writes some blocks of the twin's panel. */
    void (*spread_bitmask)(uint8_t *out, const panel_layout *layout, const bitmask_panel *panel,
                           int32_t first_block, int32_t n_blocks);
    product_fn *bitmask_gemv; /* stands in for that and PLAIN_8's `gemv`; its `weights` are the whole panel */

    /* The bare inner loops of float and integer products, as a yardstick. They return the multiply-adds that
     * they did. */
    int64_t (*peak_float)(int32_t n_rounds);
    int64_t (*peak_integer)(int32_t n_rounds);

    void (*attend)(const attention_split *split);
    int32_t max_queries; /* in one such call */
    void (*estimate_page)(const page_estimate *job);

    /* out[i] = the sum of inputs[tap][i] * taps[tap * n + i] */
    void (*convolve)(float *restrict out, const float *const *inputs, const float *taps, int32_t n_taps,
                     int32_t n);
    void (*delta_rule)(const delta_tile *tile);

    void (*add)(float *out, const float *a, const float *b, int32_t n);
    void (*multiply)(float *out, const float *a, const float *b, int32_t n);
    void (*scale)(float *out, const float *x, float factor, const float *bias, int32_t n);
    void (*blend)(float *out, float out_factor, const float *x, float x_factor, int32_t n);
    void (*activate)(float *out, const float *x, activation function, int32_t n);
    void (*silence)(float *x, neuron_mask mask, int32_t n); /* one group, of at most MASK_GROUP */
    /* Like `multiply`, but 0 wherever the gate is, whatever x holds there. */
    void (*gate)(float *out, const float *gates, const float *x, int32_t n);
    float (*sum_squares)(const float *x, int32_t n);
    void (*normalize)(float *out, const float *x, const norm_step *norm, int32_t n);
    void (*map_columns)(float *restrict out, const float *restrict x, column_map map, int32_t n);
    void (*rotate)(float *out, const float *x, int32_t n);       /* as formats/rotation.h has it */
    void (*to_halves)(uint16_t *out, const float *x, int32_t n); /* saturates instead of overflowing */
} cpu_kernels;

typedef struct matmul_choice {
    const matmul_kernel *kernel, *batch_kernel; /* the second may be NULL */
} matmul_choice;

static inline matmul_choice choose_matmul(const cpu_kernels *table, const panel_layout *layout,
                                          int32_t activation_bits) {
    const int32_t bits = product_bits(layout->type, activation_bits, 8);
    const matmul_kernel *rounded = (bits == 4 ? table->four_bit_matmul : table->rounded_matmul)[layout->id];
    if (bits == 16 || !rounded)
        return (matmul_choice){table->exact_matmul[layout->id]};
    return (matmul_choice){rounded, table->batch_matmul[layout->id]};
}

/* A kernel and the one that takes over its batches go by the name of the second. */
static inline const char *matmul_name(matmul_choice choice) {
    return (choice.batch_kernel ? choice.batch_kernel : choice.kernel)->name;
}

#endif
