/* The sparse types: their layouts against bytes worked out from docs/formats.md, and round trips. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>

#include <cmocka.h>

#include "formats/sparse.h"

enum {
    N_FAMILIES = 5,
    N_ROWS = 37,
    N_COLS = 576,
    N_WEIGHTS = N_ROWS * N_COLS
};

static const type_info *family_type(int family, int32_t capacity) {
    static const tensor_type twins[N_FAMILIES] = {TYPE_Q8_0, TYPE_F16, TYPE_BF16, TYPE_Q4_0, TYPE_Q8_0};
    return infer_sparse_type(family < 3 ? SPARSE_BITMASK : SPARSE_BLOCKS, infer_type_info(twins[family]),
                             capacity);
}

static void types_have_their_ids_names_and_sizes(void **state) {
    (void)state;
    static const struct {
        const char *name;
        uint32_t id;
        size_t row_bytes;
    } known[] = {{"Q8_0_MASK16", 0x20810, 72 + 36 + 288},
                 {"F16_MASK1", 0x20101, 72 + 36},
                 {"BF16_MASK32", 0x21E20, 72 + 1152},
                 {"Q4_0_BLOCKS8", 0x30208, 4 + 5 * 18},
                 {"q8_0_blocks31", 0x3081F, 4 + 18 * 34}};
    for (int i = 0; i < N_FAMILIES; i++) {
        const type_info *type = infer_type_named(known[i].name);
        assert_non_null(type);
        assert_ptr_equal(type, infer_type_info(known[i].id));
        assert_ptr_equal(type, family_type(i, known[i].id & 0xFF));
        assert_int_equal(type_row_bytes(type, N_COLS), known[i].row_bytes);
        assert_true(type_is_own(type) && !type_can_encode(type));
        assert_null(family_type(i, 0));
        assert_null(family_type(i, FULL_CAPACITY + 1));
    }
    assert_null(infer_sparse_type(SPARSE_BITMASK, infer_type_info(TYPE_Q4_0), 16));
    assert_null(infer_sparse_type(SPARSE_NONE, infer_type_info(TYPE_Q4_0), 0));
}

static void expect_row(const char *name, const uint8_t *row, size_t n_bytes, const float *wanted, size_t n) {
    const type_info *type = infer_type_named(name);
    assert_int_equal(type_row_bytes(type, n), n_bytes);
    float found[N_COLS];
    infer_decode_row(found, type, row, n);
    for (size_t i = 0; i < n; i++)
        if (found[i] != wanted[i])
            fail_msg("%s: weight %zu is %g, not %g", name, i, found[i], wanted[i]);
}

static void known_bytes_give_known_weights(void **state) {
    (void)state;
    /* Bits 1, 31, 32 and 42; scales 0.5 and 2. The last bit finds no room. */
    const uint8_t levels[] = {2, 0, 0, 0x80, 1, 4, 0, 0x80, 0x00, 0x38, 0x00, 0x40, 6, 0xFF, 0x80, 127};
    expect_row("Q8_0_MASK2", levels, sizeof levels, (float[64]){[1] = 3, [31] = -0.5f, -256, [42] = 254}, 64);

    const uint8_t floats[] = {1, 1, 0, 0, 0x00, 0x3C, 0x00, 0xC0};
    expect_row("F16_MASK2", floats, sizeof floats, (float[32]){1, [8] = -2}, 32);
    expect_row("BF16_MASK2", floats, sizeof floats, (float[32]){0x1p-7f, [8] = -2}, 32);

    /* Block 1 of 3, with a scale of 2. Block 2 finds no room, and there is no block 7. */
    uint8_t blocks[4 + 18] = {0x86, 0, 0, 0, 0x00, 0x40, 0xF0};
    memset(blocks + 7, 0x88, 15);
    expect_row("Q4_0_BLOCKS8", blocks, sizeof blocks, (float[96]){[32] = -16, [48] = 14}, 96);
}

/* Each row or tile keeps up to half of its units. One row of each tile is all zeros, and some are negative.
 */
static void fill_pruned(float *values, sparse_kind kind) {
    for (int i = 0; i < N_WEIGHTS; i++) {
        const int row = i / N_COLS, col = i % N_COLS;
        const int place = kind == SPARSE_BLOCKS ? col / 32 + row / 16 : col * 7 + row;
        const bool is_kept = place % 2 && (row < 16 || place % 3) && row % 16 != 0;
        values[i] = (float)is_kept * (float)(1 + drand48()) * (lrand48() % 2 ? 1.0f : -1.0f);
    }
}

static void pruned_rows_lose_nothing(void **state) {
    (void)state;
    static float values[N_WEIGHTS];
    static uint8_t dense[2 * N_WEIGHTS];
    for (int family = 0; family < N_FAMILIES; family++) {
        const sparse_kind kind = family_type(family, 1)->sparse.kind;
        const type_info *twin = type_dense(family_type(family, 1));
        fill_pruned(values, kind);
        infer_encode_row(dense, twin, values, N_WEIGHTS);
        infer_decode_row(values, twin, dense, N_WEIGHTS);

        const int32_t capacity = kind == SPARSE_BLOCKS ? 15 : 16; /* 15 / 32 of 18 rounds up to 9 */
        const type_info *type = family_type(family, capacity);
        const size_t row_bytes = type_row_bytes(type, N_COLS);
        uint8_t *rows = malloc(N_ROWS * row_bytes);
        assert_false(infer_sparse_compact(rows, family_type(family, capacity - 1), dense, N_ROWS, N_COLS));
        assert_true(infer_sparse_compact(rows, type, dense, N_ROWS, N_COLS));
        for (size_t r = 0; r < N_ROWS; r++) {
            expect_row(type->name, rows + r * row_bytes, row_bytes, values + r * N_COLS, N_COLS);
            if (kind == SPARSE_BLOCKS)
                assert_memory_equal(rows + r * row_bytes, rows + r / 16 * 16 * row_bytes, 4);
        }
        free(rows);
    }
}

/* The sanitizers watch the row's ends. */
static void any_bytes_are_a_row_from_any_group_on(void **state) {
    (void)state;
    for (int i = 0; i < N_FAMILIES * FULL_CAPACITY; i++) {
        const type_info *type = family_type(i % N_FAMILIES, 1 + i / N_FAMILIES);
        const size_t row_bytes = type_row_bytes(type, N_COLS), group_bytes = (size_t)type->block_bytes;
        uint8_t *row = malloc(row_bytes), whole[2 * N_COLS], group[MAX_SPARSE_GROUP_BYTES];
        for (size_t at = 0; at < row_bytes; at++)
            row[at] = (uint8_t)lrand48();
        infer_sparse_spread(whole, type, row, N_COLS);
        for (size_t g = 0; g < N_COLS / SPARSE_GROUP_COLS; g++) {
            sparse_reader reader = infer_sparse_open(type, row, N_COLS, g);
            infer_sparse_read(group, &reader, 1);
            assert_memory_equal(group, whole + g * group_bytes, group_bytes);
        }
        free(row);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(types_have_their_ids_names_and_sizes),
        cmocka_unit_test(known_bytes_give_known_weights),
        cmocka_unit_test(pruned_rows_lose_nothing),
        cmocka_unit_test(any_bytes_are_a_row_from_any_group_on),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
