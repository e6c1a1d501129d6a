/* The shapes of the blocks in panel.h. Each type has one, and code is specialized for shapes, never for
 * types. */
#ifndef INFER_CPU_SHAPES_H
#define INFER_CPU_SHAPES_H

#include "cpu/loops.h"
#include "formats/formats.h"

enum {
    PANEL_ROWS = 16,
    GROUP_COLS = 32,
    GROUP_QUADS = GROUP_COLS / 4,
    SUPER_COLS = 256,
    SUPER_GROUPS = SUPER_COLS / GROUP_COLS,
    STEPPED_COLS = 64,
    STEPPED_GROUPS = STEPPED_COLS / GROUP_COLS,
    LINE_BYTES = PANEL_ROWS * 4,
    MAX_GEMV_TOKENS = 4
};

typedef enum panel_family {
    PANEL_FLOAT,
    PANEL_PLAIN,
    PANEL_SUPER,
    PANEL_STEPPED
} panel_family;

/* What a kernel needs to know of a layout at compile time. Kernels multiply unsigned values: the codes
 * themselves, or `zero` plus the levels that they index. */
typedef struct block_shape {
    panel_family family;
    int block_cols;
    int bits;     /* of a code or a float */
    int zero;     /* the middle of the values, which means 0; or 0 if they count up from an offset */
    int run_cols; /* that share a scale; outside STEPPED blocks, 32 if more do */
    bool has_offset, has_table, has_book;
    bool was_folded; /* no type's shape: what is left of one whose integer scales are in its values */
    scale_kind scales;
} block_shape;

typedef enum shape_id {
    FLOAT_32,
    FLOAT_16,
    FLOAT_B16,
    FLOAT_8,
    PLAIN_1,
    PLAIN_2,
    PLAIN_4,
    PLAIN_4_OFFSET,
    PLAIN_5,
    PLAIN_5_OFFSET,
    PLAIN_8,
    PLAIN_TABLE,
    PLAIN_TABLE_64,
    PLAIN_MX,
    PLAIN_NV,
    SUPER_TERNARY,
    SUPER_2,
    SUPER_3,
    SUPER_4,
    SUPER_5,
    SUPER_6,
    SUPER_TABLE,
    SUPER_BOOK_5, /* values of 5 bits */
    SUPER_BOOK_6,
    SUPER_BOOK_7,
    STEPPED_4,
    STEPPED_4_OFFSET,
    STEPPED_TABLE_2,
    STEPPED_TABLE_3,
    STEPPED_TABLE_4,
    N_SHAPES
} shape_id;

/* clang-format off */
static const block_shape block_shapes[N_SHAPES] = {
    /*                              columns bits zero run */
    [FLOAT_32]       = {PANEL_FLOAT,  32,   32},
    [FLOAT_16]       = {PANEL_FLOAT,  32,   16},
    [FLOAT_B16]      = {PANEL_FLOAT,  32,   16},
    [FLOAT_8]        = {PANEL_FLOAT,  32,    8},
    [PLAIN_1]        = {PANEL_PLAIN, 128,    1,    1, 32, .has_table = true},
    [PLAIN_2]        = {PANEL_PLAIN,  64,    2,    1, 32},
    [PLAIN_4]        = {PANEL_PLAIN,  32,    4,    8, 32},
    [PLAIN_4_OFFSET] = {PANEL_PLAIN,  32,    4,    8, 32, .has_offset = true},
    [PLAIN_5]        = {PANEL_PLAIN,  32,    5,   16, 32},
    [PLAIN_5_OFFSET] = {PANEL_PLAIN,  32,    5,   16, 32, .has_offset = true},
    [PLAIN_8]        = {PANEL_PLAIN,  32,    8,  128, 32},
    [PLAIN_TABLE]    = {PANEL_PLAIN,  32,    4,  128, 32, .has_table = true},
    [PLAIN_TABLE_64] = {PANEL_PLAIN,  64,    4,  128, 32, .has_table = true},
    [PLAIN_MX]       = {PANEL_PLAIN,  32,    4,   16, 32, .has_table = true, .scales = SCALE_E8M0},
    [PLAIN_NV]       = {PANEL_PLAIN,  64,    4,   16, 16, .has_table = true, .scales = SCALE_E4M3},
    [SUPER_TERNARY]  = {PANEL_SUPER, 256,    2,    1, 32},
    [SUPER_2]        = {PANEL_SUPER, 256,    2,    0, 16, .has_offset = true},
    [SUPER_3]        = {PANEL_SUPER, 256,    3,    4, 16},
    [SUPER_4]        = {PANEL_SUPER, 256,    4,    0, 32, .has_offset = true},
    [SUPER_5]        = {PANEL_SUPER, 256,    5,    0, 32, .has_offset = true},
    [SUPER_6]        = {PANEL_SUPER, 256,    6,   32, 16},
    [SUPER_TABLE]    = {PANEL_SUPER, 256,    4,  128, 32, .has_table = true},
    [SUPER_BOOK_5]   = {PANEL_SUPER, 256,    4,   16, 32, .has_table = true, .has_book = true},
    [SUPER_BOOK_6]   = {PANEL_SUPER, 256,    4,   32, 16, .has_table = true, .has_book = true},
    [SUPER_BOOK_7]   = {PANEL_SUPER, 256,    4,   64, 16, .has_table = true, .has_book = true},
    [STEPPED_4]        = {PANEL_STEPPED, 64, 4,    8, 64, .scales = SCALE_ROW},
    [STEPPED_4_OFFSET] = {PANEL_STEPPED, 64, 4,    8, 64, .scales = SCALE_ROW, .has_offset = true},
    [STEPPED_TABLE_2]  = {PANEL_STEPPED, 64, 2,   32, 64, .scales = SCALE_ROW, .has_table = true},
    [STEPPED_TABLE_3]  = {PANEL_STEPPED, 64, 3,   32, 64, .scales = SCALE_ROW, .has_table = true},
    [STEPPED_TABLE_4]  = {PANEL_STEPPED, 64, 4,   32, 64, .scales = SCALE_ROW, .has_table = true},
};
/* clang-format on */

/* These call function(arguments..., shape) with a shape that the compiler can see. */
#define SHAPE_CASE(id, function, ...)                                                                        \
    case id:                                                                                                 \
        function(__VA_ARGS__, &block_shapes[id]);                                                            \
        break

#define WITH_PLAIN_SHAPE(id, ...)                                                                            \
    switch (id) {                                                                                            \
        SHAPE_CASE(PLAIN_1, __VA_ARGS__);                                                                    \
        SHAPE_CASE(PLAIN_2, __VA_ARGS__);                                                                    \
        SHAPE_CASE(PLAIN_4, __VA_ARGS__);                                                                    \
        SHAPE_CASE(PLAIN_4_OFFSET, __VA_ARGS__);                                                             \
        SHAPE_CASE(PLAIN_5, __VA_ARGS__);                                                                    \
        SHAPE_CASE(PLAIN_5_OFFSET, __VA_ARGS__);                                                             \
        SHAPE_CASE(PLAIN_8, __VA_ARGS__);                                                                    \
        SHAPE_CASE(PLAIN_TABLE, __VA_ARGS__);                                                                \
        SHAPE_CASE(PLAIN_TABLE_64, __VA_ARGS__);                                                             \
        SHAPE_CASE(PLAIN_MX, __VA_ARGS__);                                                                   \
        SHAPE_CASE(PLAIN_NV, __VA_ARGS__);                                                                   \
    default: break;                                                                                          \
    }

/* Those of the types whose blocks can be dropped. */
#define WITH_LISTED_SHAPE(id, ...)                                                                           \
    switch (id) {                                                                                            \
        SHAPE_CASE(PLAIN_4, __VA_ARGS__);                                                                    \
        SHAPE_CASE(PLAIN_8, __VA_ARGS__);                                                                    \
    default: break;                                                                                          \
    }

#define WITH_SUPER_SHAPE(id, ...)                                                                            \
    switch (id) {                                                                                            \
        SHAPE_CASE(SUPER_TERNARY, __VA_ARGS__);                                                              \
        SHAPE_CASE(SUPER_2, __VA_ARGS__);                                                                    \
        SHAPE_CASE(SUPER_3, __VA_ARGS__);                                                                    \
        SHAPE_CASE(SUPER_4, __VA_ARGS__);                                                                    \
        SHAPE_CASE(SUPER_5, __VA_ARGS__);                                                                    \
        SHAPE_CASE(SUPER_6, __VA_ARGS__);                                                                    \
        SHAPE_CASE(SUPER_TABLE, __VA_ARGS__);                                                                \
        SHAPE_CASE(SUPER_BOOK_5, __VA_ARGS__);                                                               \
        SHAPE_CASE(SUPER_BOOK_6, __VA_ARGS__);                                                               \
        SHAPE_CASE(SUPER_BOOK_7, __VA_ARGS__);                                                               \
    default: break;                                                                                          \
    }

#define WITH_STEPPED_SHAPE(id, ...)                                                                          \
    switch (id) {                                                                                            \
        SHAPE_CASE(STEPPED_4, __VA_ARGS__);                                                                  \
        SHAPE_CASE(STEPPED_4_OFFSET, __VA_ARGS__);                                                           \
        SHAPE_CASE(STEPPED_TABLE_2, __VA_ARGS__);                                                            \
        SHAPE_CASE(STEPPED_TABLE_3, __VA_ARGS__);                                                            \
        SHAPE_CASE(STEPPED_TABLE_4, __VA_ARGS__);                                                            \
    default: break;                                                                                          \
    }

/* The shapes that can also be packed by row or by column. */
#define WITH_SKIPPING_SHAPE(id, ...)                                                                         \
    switch (id) {                                                                                            \
        SHAPE_CASE(PLAIN_4, __VA_ARGS__);                                                                    \
        SHAPE_CASE(PLAIN_4_OFFSET, __VA_ARGS__);                                                             \
        SHAPE_CASE(PLAIN_TABLE, __VA_ARGS__);                                                                \
        SHAPE_CASE(SUPER_4, __VA_ARGS__);                                                                    \
        SHAPE_CASE(SUPER_TABLE, __VA_ARGS__);                                                                \
    default: break;                                                                                          \
    }

static inline void find_shape(const block_shape **out, const block_shape *shape) {
    *out = shape;
}

static inline bool is_skipping_shape(shape_id id) {
    const block_shape *found = NULL;
    WITH_SKIPPING_SHAPE(id, find_shape, &found)
    return found;
}

enum {
    REORDERED_COLS = 256,                                     /* of a panel, at a time */
    MAX_REORDERED_BYTES = REORDERED_COLS * PANEL_ROWS * 5 / 8 /* Q4_1 has the most bits */
};

static ALWAYS_INLINE int count_groups(const block_shape *shape) {
    return shape->block_cols / GROUP_COLS;
}

/* One for each 4 columns, which negates their levels. */
static ALWAYS_INLINE bool has_quad_signs(const block_shape *shape) {
    return shape->family == PANEL_STEPPED && shape->has_table;
}

/* In one group. */
static ALWAYS_INLINE int count_runs(const block_shape *shape) {
    return GROUP_COLS / shape->run_cols;
}

static ALWAYS_INLINE int group_bytes(const block_shape *shape) {
    return shape->bits * LINE_BYTES;
}

/* The most tokens that a `gemv` takes at once. Each count is compiled for each shape, so most kernels take
 * several only for the common shapes. */
static ALWAYS_INLINE int count_gemv_tokens(const block_shape *shape, bool is_thin_for_all) {
    const bool is_common = shape->family != PANEL_STEPPED && shape->bits >= 4 && !shape->has_table;
    return is_common || is_thin_for_all ? MAX_GEMV_TOKENS : 1;
}

/* In a SUPER block. */
static ALWAYS_INLINE int count_block_runs(const block_shape *shape) {
    return SUPER_COLS / shape->run_cols;
}

#endif
