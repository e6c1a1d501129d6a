/* The portable layer: vectors of four lanes, which the compiler maps to whatever the baseline offers.
 * vector/types.h says what each function must do. */
#include "formats/half.h"

#define LAYER_NAME      "generic"
#define HAS_DOT_PRODUCT 0

enum {
    LANES = 4,
    TILE_ROWS = 2,
    TILE_TOKENS = 2
};

#include "cpu/vector/types.h"
#include "cpu/weave.h"

/* Not fused, since a baseline processor would have to emulate that. */
static inline vec vec_madd(vec a, vec b, vec c) {
    return a * b + c;
}

static inline vec vec_max(vec a, vec b) {
    return vec_select(a > b, a, b);
}

static inline vec vec_min(vec a, vec b) {
    return vec_select(a < b, a, b);
}

static inline vec vec_load_f16(const uint16_t *halves) {
    uvec bits = {halves[0], halves[1], halves[2], halves[3]};
    ivec magnitude = (ivec)bits & 0x7FFF;
    ivec rebiased = ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude >= 0x7C00) & 0x7F800000);
    vec subnormal = vec_from_ints(magnitude) * 0x1p-24f;
    return (vec)((uvec)vec_select(magnitude < 0x0400, subnormal, (vec)rebiased) | (bits & 0x8000) << 16);
}

static inline void vec_store_f16(uint16_t *halves, vec v) {
    for (int i = 0; i < LANES; i++)
        halves[i] = f16_from_float(v[i]);
}

static inline void round_group(int8_t codes[32], const float *x, float factor) {
    for (int i = 0; i < 32; i += LANES) {
        ivec rounded = (ivec)(vec_load(x + i) * factor + ROUNDING_BIAS);
        for (int lane = 0; lane < LANES; lane++)
            codes[i + lane] = (int8_t)rounded[lane];
    }
}

static inline ivec vec_load_i8(const int8_t *bytes) {
    return (ivec){bytes[0], bytes[1], bytes[2], bytes[3]};
}

static inline uvec multiply_bytes(uvec codes, uvec activations) {
    svec even = (svec)((usvec)activations << 8) >> 8, odd = (svec)activations >> 8;
    return (uvec)(((usvec)codes & 0xFF) * (usvec)even + ((usvec)codes >> 8) * (usvec)odd);
}

static inline uvec multiply_signed(uvec levels, uvec codes) {
    const svec even_levels = (svec)((usvec)levels << 8) >> 8, even_codes = (svec)((usvec)codes << 8) >> 8;
    return (uvec)(even_levels * even_codes + ((svec)levels >> 8) * ((svec)codes >> 8));
}

static inline uvec multiply_pairs(uvec a, uvec b) {
    return (uvec)((ivec)(a << 16) >> 16) * (uvec)((ivec)(b << 16) >> 16) +
           (uvec)((ivec)a >> 16) * (uvec)((ivec)b >> 16);
}

/* A copy at each use would take long to compile and gain nothing. */
__attribute__((noinline)) static uvec look_up_bytes(uvec table, uvec indexes) {
    uint8_t entries[16], bytes[16];
    memcpy(entries, &table, sizeof entries);
    memcpy(bytes, &indexes, sizeof bytes);
    for (int i = 0; i < 16; i++)
        bytes[i] = entries[bytes[i]];
    memcpy(&indexes, bytes, sizeof bytes);
    return indexes;
}

static ALWAYS_INLINE uvec weave_items(uvec a, uvec b, int item_bytes, bool is_high) {
    return weave(a, b, item_bytes, is_high);
}

static inline uvec gather_pieces(const uint8_t *const *rows, size_t at) {
    return load_bytes(rows[0] + at);
}

static inline uvec select_by_bit(uvec v, int bit, uvec yes, uvec no) {
    return (uvec)vec_select((v & 1u << bit) != 0, (vec)yes, (vec)no);
}

__attribute__((noinline)) static uvec look_up_windows(const lane_window *window) {
    const uint64_t halves[] = {*window->low_indexes, *window->high_indexes};
    const bvec indexes = (bvec)load_bytes(halves);
    return look_up_bytes(load_bytes(window->bytes), (uvec)(indexes & 15)) & (uvec)(indexes < 16);
}

static inline uvec gather_words(const any_word *table, const uint32_t *indexes) {
    return (uvec){table[indexes[0]], table[indexes[1]], table[indexes[2]], table[indexes[3]]};
}

#include "cpu/vector/all.h"

void infer_cpu_layer_generic(cpu_kernels *table) {
    install_vector_kernels(table);
}
