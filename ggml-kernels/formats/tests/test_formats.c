/* The type table, decoders and encoders against the fixtures of make_fixtures.py, and the 16-bit floats
 * against their definitions. */
#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

#include "formats/formats.h"
#include "formats/half.h"

enum {
    N_SUPPORTED = 29,
    N_WRITABLE = 14, /* of the quantized types */
    N_DECODED = 512,
    N_DIGESTED = 1 << 18,
    N_ENCODED = 8192,
    MAX_TYPE_ID = 63
};

static FILE *open_fixture(const char *path) {
    FILE *file = fopen(path, "rb");
    assert_non_null(file);
    return file;
}

static void read_exactly(void *out, size_t n_bytes, FILE *file) {
    assert_int_equal(fread(out, 1, n_bytes, file), n_bytes);
}

static const type_info *read_type(FILE *file) {
    uint32_t id;
    read_exactly(&id, sizeof id, file);
    return infer_type_info(id);
}

static void table_matches_ggml(void **state) {
    (void)state;
    FILE *file = open_fixture(FIXTURES_DIR "/types.txt");
    char name[16];
    int id, block_size, block_bytes, n_supported = 0;
    while (fscanf(file, "%15s %d %d %d", name, &id, &block_size, &block_bytes) == 4) {
        const type_info *type = infer_type_info((uint32_t)id);
        assert_non_null(type);
        assert_ptr_equal(type, infer_type_named(name));
        assert_int_equal(type->block_size, block_size);
        assert_int_equal(type->block_bytes, block_bytes);
        n_supported += type->is_supported;
    }
    fclose(file);
    assert_int_equal(n_supported, N_SUPPORTED);
    assert_ptr_equal(infer_type_named("q4_k"), infer_type_info(TYPE_Q4_K));
    assert_null(infer_type_named("Q4"));
    assert_null(infer_type_named("Q4_K_M"));
    assert_null(infer_type_info(4));
    assert_null(infer_type_info(UINT32_MAX));
}

static void decoding_is_exact_and_packing_undoes_unpacking(void **state) {
    (void)state;
    FILE *file = open_fixture(FIXTURES_DIR "/decoded.bin");
    for (int t = 0; t < N_SUPPORTED; t++) {
        const type_info *type = read_type(file);
        size_t n_bytes = type_row_bytes(type, N_DECODED), n_blocks = N_DECODED / (size_t)type->block_size;
        uint8_t *allocation = malloc(1 + n_bytes), *bytes = allocation + 1; /* odd, and with no slack */
        float expected[N_DECODED], found[N_DECODED];
        read_exactly(bytes, n_bytes, file);
        read_exactly(expected, sizeof expected, file);
        infer_decode_row(found, type, bytes, N_DECODED);
        for (int i = 0; i < N_DECODED; i++)
            if (float_to_bits(found[i]) != float_to_bits(expected[i]))
                fail_msg("%s, weight %d: expected %a, found %a", type->name, i, expected[i], found[i]);

        block_codes blocks[N_DECODED / 32];
        if (type->unpack)
            type->unpack(blocks, bytes, n_blocks);
        for (size_t b = 0; type->unpack && b < n_blocks; b++) {
            uint8_t packed[MAX_BLOCK_SIZE];
            memset(packed, 0xA5, sizeof packed);
            type->pack(packed, &blocks[b]);
            infer_decode_row(found, type, packed, (size_t)type->block_size);
            assert_memory_equal(found, expected + b * (size_t)type->block_size,
                                (size_t)type->block_size * sizeof *found);
            if (type->type != TYPE_TQ1_0 &&
                type->type != TYPE_NVFP4) /* in which two bytes may mean the same */
                assert_memory_equal(packed, bytes + b * (size_t)type->block_bytes, type->block_bytes);
            assert_int_equal(packed[type->block_bytes], 0xA5);
        }
        free(allocation);
    }
    fclose(file);
}

/* Each byte holds four weights that are 32 apart, the first in its highest bits. */
static void i2_s_has_bitnets_order(void **state) {
    (void)state;
    const type_info *type = infer_type_info(36);
    uint8_t bytes[64], packed[64];
    memset(bytes, 0x55, sizeof bytes);
    bytes[0] = 0x92, bytes[31] = 0x15, bytes[34] = 0x59;
    const float expected[256] = {[0] = 1, [64] = -1, [96] = 1, [31] = -1, [128 + 64 + 2] = 1};
    float found[256];
    infer_decode_row(found, type, bytes, 256);
    assert_memory_equal(found, expected, sizeof found);
    block_codes fields;
    type->unpack(&fields, bytes, 1);
    type->pack(packed, &fields);
    assert_memory_equal(packed, bytes, sizeof bytes);
}

static uint32_t add_to_crc(uint32_t crc, uint32_t word) {
    crc ^= word;
    for (int bit = 0; bit < 32; bit++)
        crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
    return crc;
}

/* What kernels take for granted, whatever bytes a file holds. */
static void check_book_fields(const type_info *type, const block_codes *fields) {
    const codebook *book = type->codes.book;
    for (int e = 0; e < type->block_size / book->entry_size; e++) {
        assert_in_range(fields->indexes[e], 0, book->n_entries - 1);
        assert_int_equal(
            book->entries[fields->indexes[e]] & (book->entry_size == 4 ? 0xF8F8F8F8 : 0x88888888), 0);
    }
    for (int s = 0; type->codes.sub_block_size && s < type->block_size / type->codes.sub_block_size; s++)
        assert_int_equal(fields->sub_scales[s] & 0xE1, 1);
    for (int j = 0; j < type->block_size / 8; j++) {
        const uint8_t signs = fields->signs[j];
        switch (book->signs) {
        case SIGNS_NONE: assert_int_equal(signs, 0); break;
        case SIGNS_PER_WEIGHT: break;
        case SIGNS_EVEN: assert_int_equal(__builtin_parity(signs), 0); break;
        case SIGNS_PER_8: assert_int_equal(signs, signs & 1 ? 0xFF : 0); break;
        case SIGNS_PER_32: assert_int_equal(signs, fields->signs[j / 4 * 4] & 1 ? 0xFF : 0); break;
        }
    }
}

static uint32_t digest_generated_blocks(const type_info *type) {
    uint32_t state = 1, crc = UINT32_MAX;
    for (int first = 0; first < N_DIGESTED; first += type->block_size) {
        uint8_t bytes[MAX_BLOCK_SIZE];
        float values[MAX_BLOCK_SIZE];
        for (int i = 0; i < type->block_bytes; i++) {
            state = state * 1664525 + 1013904223;
            bytes[i] = (uint8_t)(state >> 24);
        }
        infer_decode_row(values, type, bytes, (size_t)type->block_size);
        for (int i = 0; i < type->block_size; i++)
            crc = add_to_crc(crc, isnan(values[i]) ? 0x7FC00000 : float_to_bits(values[i]));
        if (type->codes.book) {
            block_codes fields;
            type->unpack(&fields, bytes, 1);
            check_book_fields(type, &fields);
        }
    }
    return ~crc;
}

static void any_bytes_decode_to_ggmls_bits(void **state) {
    (void)state;
    FILE *file = open_fixture(FIXTURES_DIR "/digests.txt");
    for (int t = 0; t < N_SUPPORTED; t++) {
        char name[16];
        unsigned expected;
        assert_int_equal(fscanf(file, "%15s %x", name, &expected), 2);
        if (digest_generated_blocks(infer_type_named(name)) != expected)
            fail_msg("%s is not decoded as ggml decodes it", name);
    }
    fclose(file);
}

/* The first quantized type that can be written after `type`, which may be NULL. */
static const type_info *next_writable(const type_info *type) {
    for (uint32_t id = type ? type->type + 1 : 0; id <= MAX_TYPE_ID; id++) {
        type = infer_type_info(id);
        if (type && type->unpack && type_can_encode(type))
            return type;
    }
    return NULL;
}

static void round_trip(float *out, const type_info *type, const float *values, const float *importance,
                       size_t n) {
    uint8_t *allocation = malloc(1 + type_row_bytes(type, n));
    infer_encode_weighted_row(allocation + 1, type, values, importance, n);
    infer_decode_row(out, type, allocation + 1, n);
    free(allocation);
}

static double rms_error(const float *found, const float *values, const float *importance, int n) {
    double total = 0, total_importance = 0;
    for (int i = 0; i < n; i++) {
        double error = (double)found[i] - values[i], weight = importance ? importance[i] : 1;
        total += weight * error * error;
        total_importance += weight;
    }
    return sqrt(total / total_importance);
}

/* Leaves the file at its first type. */
static FILE *open_encoded(float weights[N_ENCODED], float importance[N_ENCODED]) {
    FILE *file = open_fixture(FIXTURES_DIR "/encoded.bin");
    static uint16_t halves[2][N_ENCODED];
    read_exactly(halves, sizeof halves, file);
    infer_decode_row(weights, infer_type_info(TYPE_F16), halves[0], N_ENCODED);
    infer_decode_row(importance, infer_type_info(TYPE_F16), halves[1], N_ENCODED);
    return file;
}

static void encoding_is_closer_than_ggmls(void **state) {
    (void)state;
    static float weights[N_ENCODED], importance[N_ENCODED], found[N_ENCODED];
    FILE *file = open_encoded(weights, importance);
    int n_writable = 0;
    for (const type_info *type = next_writable(NULL); type; type = next_writable(type))
        n_writable++;
    assert_int_equal(n_writable, N_WRITABLE);
    for (int t = 0; t < N_WRITABLE; t++) {
        const type_info *type = read_type(file);
        assert_true(type_can_encode(type));
        for (int is_weighted = 0; is_weighted < 2; is_weighted++) {
            const float *given = is_weighted ? importance : NULL;
            float bound;
            read_exactly(&bound, sizeof bound, file);
            round_trip(found, type, weights, given, N_ENCODED);
            double error = rms_error(found, weights, given, N_ENCODED);
            if (!(error <= bound))
                fail_msg("%s, weighted %d: RMS error %g, and ggml's is %g", type->name, is_weighted, error,
                         bound);
        }
    }
    fclose(file);
}

static void importance_helps_at_any_scale(void **state) {
    (void)state;
    static float weights[N_ENCODED], importance[N_ENCODED], scaled[N_ENCODED];
    static float plain[N_ENCODED], weighted[N_ENCODED], found[N_ENCODED];
    fclose(open_encoded(weights, importance));
    for (const type_info *type = next_writable(NULL); type; type = next_writable(type)) {
        round_trip(plain, type, weights, NULL, N_ENCODED);
        round_trip(weighted, type, weights, importance, N_ENCODED);
        if (!(rms_error(weighted, weights, importance, N_ENCODED) <
              rms_error(plain, weights, importance, N_ENCODED)))
            fail_msg("%s gains nothing from importance", type->name);
        for (int exponent = -125; exponent <= 115; exponent += 240) { /* the ends of a float's range */
            for (int i = 0; i < N_ENCODED; i++)
                scaled[i] = ldexpf(importance[i], exponent);
            round_trip(found, type, weights, scaled, N_ENCODED);
            assert_memory_equal(found, weighted, sizeof found);
        }
    }
}

typedef enum weighting {
    NO_IMPORTANCE,
    ALL_ZERO,
    ALL_TINY,
    ALL_HUGE,
    ONE_IN_37, /* and the others are zero */
    EVERY_SCALE,
    N_WEIGHTINGS
} weighting;

static const float *make_importance(float out[MAX_BLOCK_SIZE], weighting w) {
    for (int i = 0; i < MAX_BLOCK_SIZE; i++) {
        const float choices[N_WEIGHTINGS] = {[ALL_TINY] = FLT_TRUE_MIN,
                                             [ALL_HUGE] = FLT_MAX,
                                             [ONE_IN_37] = i % 37 == 0,
                                             [EVERY_SCALE] = ldexpf(1, i * 89 % 277 - 149)};
        out[i] = choices[w];
    }
    return w == NO_IMPORTANCE ? NULL : out;
}

static void check_exact(const type_info *type, const float values[MAX_BLOCK_SIZE]) {
    for (weighting w = 0; w < N_WEIGHTINGS; w++) {
        float importance[MAX_BLOCK_SIZE], found[MAX_BLOCK_SIZE];
        round_trip(found, type, values, make_importance(importance, w), MAX_BLOCK_SIZE);
        for (int i = 0; i < MAX_BLOCK_SIZE; i++)
            if (found[i] != values[i])
                fail_msg("%s, weighting %d, weight %d: %a became %a", type->name, w, i, values[i], found[i]);
    }
}

static uint32_t next_random(uint32_t *state) {
    *state = *state * 1664525 + 1013904223;
    return *state >> 16;
}

/* From dense blocks to those with a single weight, at scales across the range of F16. */
static void ternary_weights_come_back_exactly(void **state) {
    (void)state;
    uint32_t seed = 1;
    for (uint16_t scale = 1; scale < 0x7C00; scale += 1 + scale / 64) {
        float values[MAX_BLOCK_SIZE];
        uint32_t n_choices = 2u << scale % 9;
        for (int i = 0; i < MAX_BLOCK_SIZE; i++) {
            uint32_t choice = next_random(&seed) % n_choices;
            values[i] = f16_to_float(scale) * (float)((choice == 0) - (choice == 1));
        }
        check_exact(infer_type_info(TYPE_TQ2_0), values);
    }
}

/* Under every exponent that keeps them finite, and with each magnitude as a block's largest. */
static void fp4_weights_come_back_exactly(void **state) {
    (void)state;
    static const float magnitudes[8] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    uint32_t seed = 1;
    for (int exponent = -127; exponent <= 125; exponent++) {
        float values[MAX_BLOCK_SIZE];
        for (uint32_t i = 0; i < MAX_BLOCK_SIZE; i++) {
            float magnitude = ldexpf(magnitudes[next_random(&seed) % (i / 32 + 1)], exponent);
            values[i] = next_random(&seed) % 2 ? magnitude : -magnitude;
        }
        check_exact(infer_type_info(TYPE_MXFP4), values);
    }
}

typedef enum pattern {
    CONSTANT,
    ONE_OUTLIER,
    FAR_FROM_ZERO,
    RAMP,
    UNEVEN_SUB_BLOCKS,
    N_PATTERNS
} pattern;

/* In [-1, 1]. */
static float pattern_value(pattern p, int i) {
    float noise = (float)(i * 37 % 101) / 100;
    switch (p) {
    case CONSTANT: return 1;
    case ONE_OUTLIER: return i == 77;
    case FAR_FROM_ZERO: return 1 - noise / 64;
    case RAMP: return (float)i / 128 - 1;
    default: return ldexpf(2 * noise - 1, -i / 32 * 3);
    }
}

/* The bound is two steps of a grid over [-1, 1], or four if uneven importance gives up a weight for the
 * others. To that comes the finest step of an F16 scale, of which a table leaves up to 12 between its inner
 * levels. */
static void check_pattern(const type_info *type, pattern p, float magnitude, weighting w) {
    float values[MAX_BLOCK_SIZE], importance[MAX_BLOCK_SIZE], found[MAX_BLOCK_SIZE];
    for (int i = 0; i < MAX_BLOCK_SIZE; i++)
        values[i] = magnitude * pattern_value(p, i);
    round_trip(found, type, values, make_importance(importance, w), MAX_BLOCK_SIZE);
    float step = 2 * fabsf(magnitude) / (float)(1 << type->codes.bits), n_steps = w < ONE_IN_37 ? 2 : 4;
    float bound = magnitude == 0 ? 0 : n_steps * step + (type->codes.levels ? 6 : 1) * 0x1p-24f;
    for (int i = 0; i < MAX_BLOCK_SIZE; i++)
        if (!isfinite(found[i]) || (fabsf(magnitude) <= F16_MAX && fabsf(found[i] - values[i]) > bound))
            fail_msg("%s, pattern %d, weighting %d, weight %d: %g became %g", type->name, p, w, i, values[i],
                     found[i]);
}

static void awkward_blocks_stay_close_and_finite(void **state) {
    (void)state;
    const float magnitudes[] = {0, 1e-42f, 1e-20f, 1e-7f, 3e-6f, 1e-4f, 1, 3000, F16_MAX, FLT_MAX};
    for (const type_info *type = next_writable(NULL); type; type = next_writable(type)) {
        for (size_t m = 0; m < sizeof magnitudes / sizeof *magnitudes; m++) {
            for (pattern p = 0; p < N_PATTERNS; p++) {
                for (weighting w = 0; w < N_WEIGHTINGS; w++) {
                    check_pattern(type, p, magnitudes[m], w);
                    check_pattern(type, p, -magnitudes[m], w);
                }
            }
        }
    }
}

/* A column that calibration never saw used may yet be. The bound is that of check_pattern. */
static void unimportant_weights_stay_close(void **state) {
    (void)state;
    static float weights[N_ENCODED], importance[N_ENCODED], found[N_ENCODED];
    fclose(open_encoded(weights, importance));
    for (int i = 0; i < N_ENCODED; i++)
        importance[i] = (float)(i % 37 == 0);
    for (const type_info *type = next_writable(NULL); type; type = next_writable(type)) {
        round_trip(found, type, weights, importance, N_ENCODED);
        for (int first = 0; first < N_ENCODED; first += type->block_size) {
            float largest = 0, worst = 0;
            for (int i = first; i < first + type->block_size; i++) {
                largest = fmaxf(largest, fabsf(weights[i]));
                worst = fmaxf(worst, fabsf(found[i] - weights[i]));
            }
            if (worst > 4 * 2 * largest / (float)(1 << type->codes.bits))
                fail_msg("%s, from weight %d: an error of %g in weights up to %g", type->name, first, worst,
                         largest);
        }
    }
}

/* Its fourth code would mean twice the scale, which a ternary kernel need not expect. */
static void tq2_0_stays_ternary(void **state) {
    (void)state;
    static float weights[N_ENCODED], importance[N_ENCODED];
    fclose(open_encoded(weights, importance));
    const type_info *type = infer_type_info(TYPE_TQ2_0);
    for (int first = 0; first < N_ENCODED; first += type->block_size) {
        uint8_t bytes[MAX_BLOCK_SIZE];
        block_codes block;
        infer_encode_row(bytes, type, weights + first, (size_t)type->block_size);
        type->unpack(&block, bytes, 1);
        assert_null(memchr(block.codes, 3, sizeof block.codes));
    }
}

static void q8_0_leaves_minus_128_unused(void **state) {
    (void)state;
    for (int first = 0; first < 1000; first++) {
        float values[32];
        int8_t block[34];
        for (int i = 0; i < 32; i++)
            values[i] = sinf((float)(first * i));
        infer_encode_row(block, infer_type_info(TYPE_Q8_0), values, 32);
        assert_null(memchr(block + 2, 0x80, 32));
    }
}

/* The value of a non-negative bit pattern by IEEE 754, reading infinity as the next power of two. */
static double defined_value(uint32_t bits, int n_fraction_bits, int bias) {
    int exponent = (int)(bits >> n_fraction_bits);
    double fraction = bits & ((1u << n_fraction_bits) - 1);
    if (exponent == 0)
        return ldexp(fraction, 1 - bias - n_fraction_bits);
    return ldexp(1 + ldexp(fraction, -n_fraction_bits), exponent - bias);
}

/* Every bit pattern, and each side of every point at which rounding changes its result. */
static void check_float_type(float (*widen)(uint16_t), uint16_t (*narrow)(float), int n_fraction_bits,
                             int bias) {
    uint32_t infinity = 0x7FFFu >> n_fraction_bits << n_fraction_bits;
    for (uint32_t sign_bit = 0; sign_bit <= 0x8000; sign_bit += 0x8000) {
        float sign = sign_bit ? -1 : 1;
        for (uint32_t bits = 0; bits < infinity; bits++) {
            double value = defined_value(bits, n_fraction_bits, bias);
            float middle = sign * (float)((value + defined_value(bits + 1, n_fraction_bits, bias)) / 2);
            uint16_t half = (uint16_t)(sign_bit | bits);
            assert_int_equal(float_to_bits(widen(half)), float_to_bits(sign * (float)value));
            assert_int_equal(narrow(widen(half)), half);
            assert_int_equal(narrow(nextafterf(middle, 0)), half);
            assert_int_equal(narrow(middle), half + (bits & 1));
            assert_int_equal(narrow(nextafterf(middle, sign * INFINITY)), half + 1);
        }
        assert_true(widen((uint16_t)(sign_bit | infinity)) == sign * INFINITY);
        assert_int_equal(narrow(sign * INFINITY), sign_bit | infinity);
        assert_int_equal(narrow(sign * FLT_MAX), sign_bit | infinity);
        for (uint32_t bits = infinity + 1; bits <= 0x7FFF; bits++)
            assert_true(isnan(widen((uint16_t)(sign_bit | bits))));
    }
    assert_true(isnan(widen(narrow(float_from_bits(0x7F800001)))));
    assert_true(isnan(widen(narrow(float_from_bits(0xFFFFFFFF)))));
}

static void short_floats_follow_ieee(void **state) {
    (void)state;
    check_float_type(f16_to_float, f16_from_float, 10, 15);
    check_float_type(bf16_to_float, bf16_from_float, 7, 127);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(table_matches_ggml),
        cmocka_unit_test(decoding_is_exact_and_packing_undoes_unpacking),
        cmocka_unit_test(i2_s_has_bitnets_order),
        cmocka_unit_test(any_bytes_decode_to_ggmls_bits),
        cmocka_unit_test(encoding_is_closer_than_ggmls),
        cmocka_unit_test(importance_helps_at_any_scale),
        cmocka_unit_test(ternary_weights_come_back_exactly),
        cmocka_unit_test(fp4_weights_come_back_exactly),
        cmocka_unit_test(tq2_0_stays_ternary),
        cmocka_unit_test(awkward_blocks_stay_close_and_finite),
        cmocka_unit_test(unimportant_weights_stay_close),
        cmocka_unit_test(q8_0_leaves_minus_128_unused),
        cmocka_unit_test(short_floats_follow_ieee),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
