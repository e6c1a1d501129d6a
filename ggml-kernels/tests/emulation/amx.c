#include "amx.h"

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "formats/half.h"

enum {
    N_TILES = 8,
    MAX_ROWS = 16,
    MAX_ROW_BYTES = 64,
    ROW_WORDS = MAX_ROW_BYTES / 4,
    /* The bytes of a configuration. */
    PALETTE_AT = 0,
    START_ROW_AT = 1,
    ROW_BYTES_AT = 16,
    N_ROWS_AT = 48,
    CONFIG_BYTES = 64
};

typedef union tile_row {
    uint8_t bytes[MAX_ROW_BYTES];
    uint32_t words[ROW_WORDS];
    float floats[ROW_WORDS];
} tile_row;

static _Thread_local struct {
    uint8_t config[CONFIG_BYTES];
    tile_row data[N_TILES][MAX_ROWS];
} state;

tile_counts *model_tile_counts(void) {
    static _Thread_local tile_counts counts;
    return &counts;
}

static void require(bool condition, const char *fault) {
    if (condition)
        return;
    fprintf(stderr, "AMX fault: %s\n", fault);
    abort();
}

/* ---- Configuration ---- */

typedef struct tile {
    tile_row *rows;
    int n_rows, row_bytes;
} tile;

static tile configured_tile(int index) {
    const uint8_t *row_bytes = state.config + ROW_BYTES_AT + 2 * index;
    return (tile){state.data[index], state.config[N_ROWS_AT + index], row_bytes[0] | row_bytes[1] << 8};
}

static bool is_reserved(int byte) {
    return byte > START_ROW_AT && !(byte >= ROW_BYTES_AT && byte < ROW_BYTES_AT + 2 * N_TILES) &&
           !(byte >= N_ROWS_AT && byte < N_ROWS_AT + N_TILES);
}

void model_ldtilecfg(const void *config) {
    uint8_t bytes[CONFIG_BYTES];
    memcpy(bytes, config, sizeof bytes);
    memset(&state, 0, sizeof state);
    if (bytes[PALETTE_AT] == 0)
        return;
    require(bytes[PALETTE_AT] == 1, "an unknown palette");
    for (int i = 0; i < CONFIG_BYTES; i++)
        require(!is_reserved(i) || bytes[i] == 0, "a reserved byte is set");
    memcpy(state.config, bytes, sizeof bytes);
    for (int i = 0; i < N_TILES; i++) {
        const tile t = configured_tile(i);
        require(t.n_rows <= MAX_ROWS && t.row_bytes <= MAX_ROW_BYTES, "a tile is too large");
        require((t.n_rows == 0) == (t.row_bytes == 0), "a tile has only one dimension");
    }
}

void model_sttilecfg(void *config) {
    memcpy(config, state.config, sizeof state.config);
}

static tile use_tile(int index) {
    require(state.config[PALETTE_AT] != 0, "tiles are not configured");
    require(index >= 0 && index < N_TILES && configured_tile(index).n_rows > 0, "an unused tile");
    return configured_tile(index);
}

static tile use_words(int index) {
    const tile t = use_tile(index);
    require(t.row_bytes % 4 == 0, "a row ends within a word");
    return t;
}

/* Every instruction that writes a tile ends so. */
static void zero_unused(tile t) {
    for (int row = 0; row < MAX_ROWS; row++) {
        const size_t n_used = row < t.n_rows ? (size_t)t.row_bytes : 0;
        if (n_used < MAX_ROW_BYTES)
            memset(t.rows[row].bytes + n_used, 0, MAX_ROW_BYTES - n_used);
    }
    state.config[START_ROW_AT] = 0;
}

/* ---- Moving tiles ---- */

void model_tilezero(int index) {
    zero_unused((tile){use_tile(index).rows});
}

/* An interrupted load or store resumes here. */
static int start_row(tile t) {
    require(state.config[START_ROW_AT] < t.n_rows, "the start row is past the tile");
    return state.config[START_ROW_AT];
}

void model_tileloadd(int index, const void *base, intptr_t stride) {
    const tile t = use_words(index);
    for (int row = start_row(t); row < t.n_rows; row++)
        memcpy(t.rows + row, (const char *)base + row * stride, (size_t)t.row_bytes);
    zero_unused(t);
}

void model_tilestored(int index, void *base, intptr_t stride) {
    const tile t = use_words(index);
    for (int row = start_row(t); row < t.n_rows; row++)
        memcpy((char *)base + row * stride, t.rows + row, (size_t)t.row_bytes);
    state.config[START_ROW_AT] = 0;
}

/* ---- Products: sums[m][n] += a[m][k] · b[k][n], in words ---- */

typedef struct operands {
    tile sums, a, b;
} operands;

static operands use_operands(int sums, int a, int b) {
    require(sums != a && sums != b && a != b, "a product names a tile twice");
    const operands p = {use_words(sums), use_words(a), use_words(b)};
    require(p.sums.n_rows == p.a.n_rows && p.sums.row_bytes == p.b.row_bytes &&
                p.a.row_bytes / 4 == p.b.n_rows,
            "the shapes of a product disagree");
    return p;
}

static int32_t byte_of(uint32_t word, int byte, bool is_signed) {
    const int32_t bits = (int32_t)(word >> 8 * byte & 0xFF);
    return is_signed ? (bits ^ 128) - 128 : bits;
}

static void multiply_bytes(operands p, bool is_b_signed) {
    int32_t b[MAX_ROW_BYTES][ROW_WORDS];
    for (int k = 0; k < p.a.row_bytes; k++)
        for (int n = 0; n < ROW_WORDS; n++)
            b[k][n] = byte_of(p.b.rows[k / 4].words[n], k % 4, is_b_signed);
    for (int m = 0; m < p.sums.n_rows; m++) {
        tile_row sums = p.sums.rows[m];
        for (int k = 0; k < p.a.row_bytes; k++) {
            const int32_t a = byte_of(p.a.rows[m].bytes[k], 0, true);
#pragma omp simd
            for (int n = 0; n < ROW_WORDS; n++)
                sums.words[n] += (uint32_t)(a * b[k][n]);
        }
        p.sums.rows[m] = sums;
    }
    zero_unused(p.sums);
}

void model_tdpbssd(int sums, int a, int b) {
    const operands p = use_operands(sums, a, b);
    multiply_bytes(p, true);
    model_tile_counts()->signed_bytes[p.b.n_rows]++;
}

void model_tdpbsud(int sums, int a, int b) {
    multiply_bytes(use_operands(sums, a, b), false);
    model_tile_counts()->mixed_bytes++;
}

/* ---- BF16. Each step rounds to nearest even, and takes subnormals for zero, both in and out. ---- */

static float flushed(float x) {
    return fabsf(x) < FLT_MIN ? copysignf(0, x) : x;
}

static float add_product(float sum, uint16_t a, uint16_t b) {
    return flushed(fmaf(flushed(bf16_to_float(a)), flushed(bf16_to_float(b)), flushed(sum)));
}

/* The even and the odd halves of the words are summed apart, from zero. */
void model_tdpbf16ps(int sums, int a, int b) {
    const operands p = use_operands(sums, a, b);
    for (int m = 0; m < p.sums.n_rows; m++) {
        float even[ROW_WORDS] = {0}, odd[ROW_WORDS] = {0}, *out = p.sums.rows[m].floats;
        for (int k = 0; k < p.b.n_rows; k++) {
            const uint32_t x = p.a.rows[m].words[k], *y = p.b.rows[k].words;
#pragma omp simd
            for (int n = 0; n < ROW_WORDS; n++) {
                even[n] = add_product(even[n], (uint16_t)x, (uint16_t)y[n]);
                odd[n] = add_product(odd[n], (uint16_t)(x >> 16), (uint16_t)(y[n] >> 16));
            }
        }
        for (int n = 0; n < ROW_WORDS; n++)
            out[n] = flushed(flushed(out[n]) + flushed(even[n] + odd[n]));
    }
    zero_unused(p.sums);
    model_tile_counts()->bf16++;
}

/* One product after the other, the odd one first. */
void model_vdpbf16ps(float sums[16], const uint16_t a[32], const uint16_t b[32]) {
    for (int i = 0; i < 16; i++)
        sums[i] = add_product(add_product(sums[i], a[2 * i + 1], b[2 * i + 1]), a[2 * i], b[2 * i]);
}

void model_vcvtne2ps2bf16(uint16_t out[32], const float high[16], const float low[16]) {
    for (int i = 0; i < 32; i++)
        out[i] = bf16_from_float(flushed(i < 16 ? low[i] : high[i - 16]));
}
