/* W4A16 and its siblings for a batch, on mma.sync, after Marlin. With routing it is the grouped GEMM of
 * experts and heads.
 *
 * An item is a group of tokens times a band of rows, of which each warp has two panels. A turn is one tile's
 * width of an item. All turns, item after item, are dealt to the blocks in equal stripes, so every block has
 * the same work whatever the shape. Where blocks share an item, each leaves its sums in scratch, and the last
 * to arrive adds them up in the order of the blocks.
 *
 * Of transposed tiles, a warp copies one group of columns for its whole sheaf. For a few tokens, it leaves
 * out those columns in which all of them are zero. */
#include <string.h>

#include "cuda/products/pipeline.cuh"
#include "cuda/products/rounding.cuh"
#include "cuda/products/transposed.cuh"

namespace infer {
namespace {

constexpr int WARP_PANELS = 2;            /* a gate and its partner, if there is one */
constexpr int MMA_TOKENS = 8;             /* in one instruction */
constexpr int ROW_CHUNKS = TILE_COLS / 8; /* of 16 bytes, in a token's share of a turn */
constexpr int MIN_STRIPE_TURNS = 2, MAX_WARPS = 8;
constexpr int32_t MAX_SKIPPED_COLS = 1 << 17; /* each has a bit in shared memory */

/* Neighbouring tokens are read together, so odd ones swap the halves of each 128 bytes to use the other
 * banks. */
DEVICE int place_chunk(int token, int chunk) {
    return token * ROW_CHUNKS + (chunk ^ token % 2 * 4);
}

/* ---- The ring ---- */

constexpr int MAX_STAGES = 5;
constexpr int HALF_OF_HOPPER_BYTES = 113 << 10; /* of an SM's shared memory */

/* As many as leave room for the next kernel's block, which fills its own ring while this one works. */
int32_t count_stages(const gpu &device, int32_t stage_bytes, int32_t other_bytes) {
    const int32_t share = smaller(device.max_shared_bytes, HALF_OF_HOPPER_BYTES);
    return smaller(MAX_STAGES, (share - other_bytes) / stage_bytes);
}

/* Until the oldest of the stages in flight has landed. The instruction takes only a constant. */
DEVICE void wait_for_stage(int32_t n_stages) {
    static_assert(MAX_STAGES == 5);
    if (n_stages > 3)
        n_stages == 5 ? wait_for_copies<3>() : wait_for_copies<2>();
    else
        n_stages == 3 ? wait_for_copies<1>() : wait_for_copies<0>();
}

/* ---- Work ---- */

/* A stage is  input | each warp's tiles. */
template <class TileLayout, int GROUP_TOKENS, bool TRANSPOSED> struct mma_shape {
    using Layout = TileLayout;
    static constexpr int TOKENS = GROUP_TOKENS, N_OCTAVES = TOKENS / MMA_TOKENS;
    static constexpr int INPUT_BYTES = TOKENS * ROW_CHUNKS * COPY_BYTES;
    static constexpr int WARP_BYTES = WARP_PANELS * Layout::TILE_BYTES;
    static constexpr int N_WARPS =
        smaller(MAX_WARPS,
                ((PORTABLE_SHARED_BYTES - Layout::TABLE_BYTES) / MIN_RING_STAGES - INPUT_BYTES) / WARP_BYTES);
    static constexpr int N_THREADS = N_WARPS * WARP_LANES, BAND_PANELS = N_WARPS * WARP_PANELS;
    static constexpr int STAGE_BYTES = INPUT_BYTES + N_WARPS * WARP_BYTES;

    static constexpr bool IS_TRANSPOSED = TRANSPOSED, CAN_SKIP = TRANSPOSED && TOKENS == NARROW_GROUP;
    static_assert(!TRANSPOSED || BAND_PANELS % SHEAF_PANELS == 0);

    using sums = float[N_OCTAVES][WARP_PANELS][4];
};

struct mma_arguments {
    product_job job;
    table_levels table;
    rounded_input input;
    float4 *shared_sums; /* [block][2][warp][panel][octave][lane]: for its first item and its last */
    int32_t *counters;   /* [the first block of an item][warp] */
    int32_t n_panels, n_bands, n_stages;
    bool skips_columns;
};

/* After the ring: a word for each group, with a bit for each column that is not zero in some token. */
template <class Shape> DEVICE uint32_t *loud_columns(const mma_arguments &a) {
    return (uint32_t *)(shared_memory() + a.n_stages * Shape::STAGE_BYTES);
}

/* By the whole block, for the tiles that its stripe meets. */
template <class Shape>
DEVICE void find_loud_columns(const mma_arguments &a, int32_t first_turn, int32_t n_turns) {
    constexpr int GROUP_PAIRS = GROUP_COLS / 2;
    const int32_t n_tiles = count_tiles(a.job.n_cols), n_groups = n_tiles * TILE_GROUPS;
    for (int32_t i = (int32_t)threadIdx.x; i < smaller(n_turns, n_tiles) * TILE_GROUPS;
         i += Shape::N_THREADS) {
        const int32_t group = (first_turn % n_tiles * TILE_GROUPS + i) % n_groups;
        half_pair any[GROUP_PAIRS] = {};
        for (int32_t token = 0; token < a.job.n_tokens; token++) {
            const uint4 *octets = (const uint4 *)a.input.values + (token * n_groups + group) * 4;
#pragma unroll
            for (int j = 0; j < GROUP_PAIRS; j += 4) {
                const uint4 x = octets[j / 4];
                any[j] |= x.x, any[j + 1] |= x.y, any[j + 2] |= x.z, any[j + 3] |= x.w;
            }
        }
        uint32_t columns = 0;
#pragma unroll
        for (int col = 0; col < GROUP_COLS; col++)
            columns |= (uint32_t)((any[col / 2] >> col % 2 * 16 & INT16_MAX) != 0) << col;
        loud_columns<Shape>(a)[group] = columns;
    }
    __syncthreads();
}

/* Where a block is in its stripe. */
template <class Shape> struct stripe_cursor {
    int32_t item, tile;
    token_group group;

    /* Of this warp. It may lie past the end. */
    DEVICE int32_t first_panel(const mma_arguments &a) const {
        return item % a.n_bands * Shape::BAND_PANELS + warp_index() * WARP_PANELS;
    }

    DEVICE void seek(const mma_arguments &a, int32_t new_item, int32_t new_tile) {
        item = new_item, tile = new_tile;
        const int32_t index = item / a.n_bands, first_token = index * Shape::TOKENS;
        group = is_routed(a.job)
                    ? group_at(a.job.routes, index)
                    : token_group{0, first_token, smaller(Shape::TOKENS, a.job.n_tokens - first_token)};
    }
};

/* Copies the turns of a stripe, one with each call. */
template <class Shape> struct turn_stream {
    using Layout = typename Shape::Layout;
    stripe_cursor<Shape> at;
    const uint8_t *tiles[WARP_PANELS];
    int32_t n_left;

    DEVICE void seek(const mma_arguments &a, int32_t item, int32_t tile) {
        at.seek(a, item, tile);
#pragma unroll
        for (int i = 0; i < WARP_PANELS; i++)
            tiles[i] = find_tile<Layout>(a.job, smaller(at.first_panel(a) + i, a.n_panels - 1),
                                         at.group.matrix, tile);
    }

    DEVICE void copy_weights(uint8_t *stage, const mma_arguments &a) const {
        uint8_t *mine = stage + Shape::INPUT_BYTES + warp_index() * Shape::WARP_BYTES;
        const uint32_t columns =
            Shape::CAN_SKIP && a.skips_columns
                ? loud_columns<Shape>(a)[at.tile * TILE_GROUPS + warp_index() % SHEAF_PAIRS]
                : UINT32_MAX;
#pragma unroll
        for (int i = 0; i < WARP_PANELS; i++)
            if constexpr (Shape::CAN_SKIP)
                copy_lines<Layout>(mine + i * Layout::TILE_BYTES, tiles[i], columns >> i * PANEL_ROWS);
            else
                copy_tile<Layout>(mine + i * Layout::TILE_BYTES, tiles[i]);
    }

    /* Rows without a token keep what they held. They feed only sums that nobody stores. */
    DEVICE void copy_input(uint8_t *stage, const mma_arguments &a) const {
        const int32_t row_chunks = count_tiles(a.job.n_cols) * ROW_CHUNKS,
                      chunk = (int)threadIdx.x % ROW_CHUNKS;
        const uint4 *first =
            (const uint4 *)a.input.values + (size_t)at.group.first_token * row_chunks + at.tile * ROW_CHUNKS;
#pragma unroll
        for (int start = 0; start < Shape::TOKENS; start += Shape::N_THREADS / ROW_CHUNKS) {
            const int token = start + (int)threadIdx.x / ROW_CHUNKS;
            if (token < at.group.n_tokens)
                copy_async((uint4 *)stage + place_chunk(token, chunk), first + token * row_chunks + chunk);
        }
    }

    DEVICE void advance(const mma_arguments &a) {
#pragma unroll
        for (const uint8_t *&tile : tiles)
            tile += Layout::TILE_BYTES;
        if (--n_left > 0 && ++at.tile == count_tiles(a.job.n_cols))
            seek(a, at.item + 1, 0);
    }
};

template <class Shape>
DEVICE void multiply_turn(typename Shape::sums &sums, const uint8_t *stage, const uint8_t *table,
                          int32_t n_tokens) {
    using Layout = typename Shape::Layout;
    const int lane = lane_index();
    const uint8_t *mine = stage + Shape::INPUT_BYTES + warp_index() * Shape::WARP_BYTES;
    lane_tile<Layout> weights[WARP_PANELS] = {{mine, lane}, {mine + Layout::TILE_BYTES, lane}};
#pragma unroll
    for (int group = 0; group < TILE_GROUPS; group++) {
        if constexpr (Shape::IS_TRANSPOSED) {
            const int pair = warp_index() % SHEAF_PAIRS;
            gather_codes(weights, mine - pair * Shape::WARP_BYTES, pair, group);
        }
        half_pair steps[WARP_PANELS][2][4];
#pragma unroll
        for (int i = 0; i < WARP_PANELS; i++)
            weights[i].decode(steps[i], group, table + 4 * lane);
#pragma unroll
        for (int octave = 0; octave < Shape::N_OCTAVES; octave++) {
            if (octave >= Shape::N_OCTAVES / 2 && n_tokens <= Shape::TOKENS / 2)
                break;
            const uint4 x =
                ((const uint4 *)stage)[place_chunk(octave * MMA_TOKENS + lane / 4, 4 * group + lane % 4)];
#pragma unroll
            for (int i = 0; i < WARP_PANELS; i++)
                mma_f16(sums[octave][i], steps[i][0], x.x, x.y);
#pragma unroll
            for (int i = 0; i < WARP_PANELS; i++)
                mma_f16(sums[octave][i], steps[i][1], x.z, x.w);
        }
    }
}

/* ---- Results ---- */

/* For an item that several blocks share. Returns whether this warp was the last, and so now has the whole
 * sums. */
template <class Shape>
DEVICE bool join_sums(typename Shape::sums &sums, const mma_arguments &a, const stripe_cursor<Shape> &at,
                      int32_t stripe_turns) {
    const int32_t n_tiles = count_tiles(a.job.n_cols), first_turn = at.item * n_tiles;
    const int32_t first_block = first_turn / stripe_turns,
                  last_block = (first_turn + n_tiles - 1) / stripe_turns;
    if (first_block == last_block)
        return true;
    const auto part = [&](int32_t block, int i, int octave) {
        const int32_t owner = (2 * block + (block == first_block)) * Shape::N_WARPS + warp_index();
        return a.shared_sums + ((owner * WARP_PANELS + i) * Shape::N_OCTAVES + octave) * WARP_LANES +
               lane_index();
    };
    const auto for_each_part = [&](auto visit) {
#pragma unroll
        for (int octave = 0; octave < Shape::N_OCTAVES; octave++)
#pragma unroll
            for (int i = 0; i < WARP_PANELS; i++)
                if (octave * MMA_TOKENS + lane_index() % 4 * 2 < at.group.n_tokens)
                    visit(i, octave, sums[octave][i]);
    };

    for_each_part([&](int i, int octave, float(&sum)[4]) {
        *part((int32_t)blockIdx.x, i, octave) = {sum[0], sum[1], sum[2], sum[3]};
        sum[0] = sum[1] = sum[2] = sum[3] = 0;
    });
    __syncwarp();
    int32_t *counter = a.counters + first_block * MAX_WARPS + warp_index();
    if (__shfl_sync(ALL_LANES, lane_index() == 0 ? count_arrival(counter) : 0, 0) < last_block - first_block)
        return false;
    __syncwarp();
    *counter = 0;
#pragma unroll 2
    for (int32_t block = first_block; block <= last_block; block++)
        for_each_part([&](int i, int octave, float(&sum)[4]) {
            const float4 other = __ldcg(part(block, i, octave));
            sum[0] += other.x, sum[1] += other.y, sum[2] += other.z, sum[3] += other.w;
        });
    return true;
}

/* What a lane needs of one panel in the epilogue. */
struct panel_rows {
    const product *source;
    int32_t rows[2]; /* g and g + 8, or the matrix's last */
    float units[2];
    bool stores[2];

    DEVICE panel_rows(const mma_arguments &a, int32_t panel, int32_t matrix) {
        const panel_place place = find_panel(a.job, smaller(panel, a.n_panels - 1));
        source = &a.job.products[place.product];
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            const int32_t row_in_panel = lane_index() / 4 + 8 * lower,
                          row = place.panel * PANEL_ROWS + row_in_panel;
            rows[lower] = smaller(row, source->n_rows - 1);
            units[lower] = unit_of_row(a.job, place, matrix, row_in_panel);
            stores[lower] = panel < a.n_panels && row < source->n_rows && source->out;
        }
    }
};

/* One instruction's sums for both panels. This lane's tokens are `token` and the next, if before `end_token`.
 */
DEVICE void write_octave(float (&sums)[WARP_PANELS][4], const mma_arguments &a,
                         const panel_rows (&panels)[WARP_PANELS], int32_t matrix, int32_t token,
                         int32_t end_token) {
    const int32_t tokens[2] = {token, smaller(token + 1, end_token - 1)};
    const float units[2] = {a.input.units[tokens[0]], a.input.units[tokens[1]]};
    result_terms terms[WARP_PANELS][4];
    const auto for_each_result = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < WARP_PANELS; i++)
#pragma unroll
            for (int k = 0; k < 4; k++)
                visit(i, k, *panels[i].source, panels[i].rows[k / 2],
                      panels[i].stores[k / 2] && token + k % 2 < end_token);
    };
    for_each_result([&](int i, int k, const product &p, int32_t row, bool) {
        terms[i][k] = fetch_terms(a.job, p, tokens[k % 2], row);
    });
    for_each_result([&](int i, int k, const product &p, int32_t row, bool) {
        sums[i][k] = finish_sum(p, matrix, row, sums[i][k] * panels[i].units[k / 2] * units[k % 2]);
    });
    for_each_result([&](int i, int k, const product &p, int32_t row, bool stores) {
        if (stores)
            store_result(p, place_of(a.job, matrix, tokens[k % 2]), row,
                         a.job.is_gated ? sums[0][k] * sums[1][k] : sums[i][k], terms[i][k]);
    });
}

/* The sums move down an octave each time, so that the loop can stay rolled and they can stay in registers. */
template <class Shape>
DEVICE void write_results(typename Shape::sums &sums, const mma_arguments &a,
                          const stripe_cursor<Shape> &at) {
    const int32_t matrix = at.group.matrix, end_token = at.group.first_token + at.group.n_tokens;
    const panel_rows panels[WARP_PANELS] = {{a, at.first_panel(a), matrix},
                                            {a, at.first_panel(a) + 1, matrix}};
#pragma unroll 1
    for (int32_t token = at.group.first_token + lane_index() % 4 * 2; token < end_token;
         token += MMA_TOKENS) {
        write_octave(sums[0], a, panels, matrix, token, end_token);
#pragma unroll
        for (int octave = 1; octave < Shape::N_OCTAVES; octave++)
            memcpy(sums[octave - 1], sums[octave], sizeof sums[octave]);
    }
}

/* ---- The kernel ---- */

template <class Shape>
__global__ void __launch_bounds__(Shape::N_THREADS, Shape::TOKENS == NARROW_GROUP ? RESIDENT_BLOCKS : 1)
    mma_gemm(const __grid_constant__ mma_arguments a) {
    const product_job &job = a.job;
    uint8_t *const table = shared_memory(), *const ring = table + Shape::Layout::TABLE_BYTES;
    let_next_kernel_start();
    fill_table<typename Shape::Layout>(table, a.table);
    if (job.routes.groups)
        wait_for_previous_kernel();

    const int32_t n_tiles = count_tiles(job.n_cols);
    const int32_t n_groups =
        is_routed(job) ? count_groups(job.routes) : divide_up(job.n_tokens, Shape::TOKENS);
    const int32_t n_turns = n_groups * a.n_bands * n_tiles;
    const int32_t stripe_turns = larger(MIN_STRIPE_TURNS, divide_up(n_turns, (int)gridDim.x));
    const int32_t first_turn = (int32_t)blockIdx.x * stripe_turns,
                  n_mine = smaller(stripe_turns, n_turns - first_turn);
    if (n_mine <= 0)
        return wait_for_previous_kernel();

    if (Shape::CAN_SKIP && a.skips_columns) {
        wait_for_previous_kernel();
        find_loud_columns<Shape>(a, first_turn, n_mine);
    }

    /* The ring is filled in two passes, since the weights need not wait. */
    turn_stream<Shape> stream;
    stream.n_left = n_mine;
    stream.seek(a, first_turn / n_tiles, first_turn % n_tiles);

    turn_stream<Shape> early = stream;
#pragma unroll 1
    for (int32_t stage = 0; stage < a.n_stages - 1 && early.n_left > 0; stage++, early.advance(a))
        early.copy_weights(ring + stage * Shape::STAGE_BYTES, a);
    wait_for_previous_kernel();
#pragma unroll 1
    for (int32_t stage = 0; stage < a.n_stages - 1; stage++) {
        if (stream.n_left > 0) {
            stream.copy_input(ring + stage * Shape::STAGE_BYTES, a);
            stream.advance(a);
        }
        commit_copies();
    }

    int32_t stage = 0;
    for (int32_t turn = first_turn; turn < first_turn + n_mine;) {
        stripe_cursor<Shape> at;
        at.seek(a, turn / n_tiles, 0);
        if (lane_index() < WARP_PANELS && at.first_panel(a) + lane_index() < a.n_panels) /* for their units */
            prefetch_to_l2(
                panel_data(job, find_panel(job, at.first_panel(a) + lane_index()), at.group.matrix));
        typename Shape::sums sums = {};
        for (const int32_t end = smaller(first_turn + n_mine, (at.item + 1) * n_tiles); turn < end; turn++) {
            wait_for_stage(a.n_stages);
            __syncthreads();
            if (stream.n_left > 0) {
                uint8_t *spent = ring + ((stage == 0 ? a.n_stages : stage) - 1) * Shape::STAGE_BYTES;
                stream.copy_weights(spent, a);
                stream.copy_input(spent, a);
                stream.advance(a);
            }
            commit_copies();
            multiply_turn<Shape>(sums, ring + stage * Shape::STAGE_BYTES, table, at.group.n_tokens);
            stage = stage + 1 == a.n_stages ? 0 : stage + 1;
        }
        at.seek(a, (turn - 1) / n_tiles, 0); /* again, which frees registers in the loop */
        if (join_sums<Shape>(sums, a, at, stripe_turns))
            write_results<Shape>(sums, a, at);
    }
}

template <class Shape> void launch_mma(step &s, product_job job, rounded_input input) {
    if (routing &r = job.routes; r.n_heads) { /* their groups are cut to size */
        r.group_tokens = Shape::TOKENS;
        r.max_groups = r.n_heads * divide_up(r.max_matrix_tokens, Shape::TOKENS);
    }
    const int32_t n_panels = round_up(count_panels(job), Shape::IS_TRANSPOSED ? SHEAF_PANELS : 1);
    const int32_t n_bands = divide_up(n_panels, Shape::BAND_PANELS);
    const int32_t n_groups = is_routed(job) ? job.routes.max_groups : divide_up(job.n_tokens, Shape::TOKENS);
    const int64_t n_turns = (int64_t)n_groups * n_bands * count_tiles(job.n_cols);
    const int32_t max_blocks = smaller(s.device->n_multiprocessors, N_COUNTERS / MAX_WARPS);
    const int32_t n_blocks = (int32_t)smaller<int64_t>(max_blocks, divide_up(n_turns, MIN_STRIPE_TURNS));
    const bool skips_columns =
        Shape::CAN_SKIP && job.n_tokens <= MAX_SKIPPING_TOKENS && job.n_cols <= MAX_SKIPPED_COLS;
    const int32_t other_bytes =
        Shape::Layout::TABLE_BYTES + (skips_columns ? count_tiles(job.n_cols) * TILE_COLS / 8 : 0);
    const int32_t n_stages = count_stages(*s.device, Shape::STAGE_BYTES, other_bytes);
    float4 *shared_sums =
        s.take<float4>((size_t)n_blocks * 2 * Shape::N_THREADS * WARP_PANELS * Shape::N_OCTAVES);
    if (n_turns > INT32_MAX / 2 && s.launches())
        s.fault = "a product is too large for one step";
    launch(s, mma_gemm<Shape>,
           {dim3(n_blocks), Shape::N_THREADS, other_bytes + n_stages * Shape::STAGE_BYTES},
           mma_arguments{job, levels_of(*job.type), input, shared_sums, s.counters, n_panels, n_bands,
                         n_stages, skips_columns});
}

template <class Layout, bool TRANSPOSED>
void launch_for_tokens(step &s, const product_job &job, rounded_input input) {
    if ((is_routed(job) ? job.routes.group_tokens : job.n_tokens) <= NARROW_GROUP)
        launch_mma<mma_shape<Layout, NARROW_GROUP, TRANSPOSED>>(s, job, input);
    else
        launch_mma<mma_shape<Layout, WIDE_GROUP, TRANSPOSED>>(s, job, input);
}

} // namespace

void multiply_by_mma(step &s, const product_job &job) {
    const rounded_input input =
        round_input(s, job, TYPE_F16, round_up(job.n_cols, TILE_COLS), input_order::BY_TOKEN);
    with_tile_layout(job.type->type, [&](auto layout) {
        using Layout = decltype(layout);
        if (job.is_transposed)
            launch_for_tokens<Layout, CAN_BE_TRANSPOSED<Layout>>(s, job, input);
        else
            launch_for_tokens<Layout, false>(s, job, input);
    });
}

} // namespace infer
