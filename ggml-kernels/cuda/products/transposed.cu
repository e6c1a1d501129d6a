/* From ordinary tiles to transposed ones on the host, and back on the device. */
#include "cuda/products/transposed.cuh"

#include <string.h>

#include "cuda/products/pipeline.cuh"

namespace infer {
namespace {

static_assert(PACK_ROW_MULTIPLE % SHEAF_ROWS == 0, "a sheaf is packed in one go");

constexpr int CODE_BYTES = PANEL_ROWS * CODE_LINE_BYTES;

/* `tiles` is the first panel's. */
void transpose_codes(uint8_t *tiles, size_t panel_bytes) {
    uint32_t codes[SHEAF_PANELS][2][WARP_LANES][TILE_GROUPS];
    for (int panel = 0; panel < SHEAF_PANELS; panel++)
        memcpy(codes[panel], tiles + panel * panel_bytes, CODE_BYTES);
    for (int pair = 0; pair < SHEAF_PAIRS; pair++)
        for (int lane = 0; lane < WARP_LANES; lane++)
            for (int group = 0; group < TILE_GROUPS; group++) {
                uint32_t words[4];
                for (int i = 0; i < 4; i++)
                    words[i] = codes[2 * pair + i / 2][i % 2][lane][group];
                transpose_nibbles(words);
                for (int i = 0; i < 8; i++) {
                    const int col = group * GROUP_COLS + lane % 4 * 8 + i;
                    ((uint16_t *)(tiles + column_offset(col, pair, panel_bytes)))[lane / 4] =
                        (uint16_t)(words[i / 2] >> i % 2 * 16);
                }
            }
}

struct restoring_arguments {
    const uint8_t *panels;
    size_t panel_bytes;
    uint8_t *out;
};

/* A block for each tile of a sheaf, and a warp for each pair of panels. */
template <class Layout>
__global__ void __launch_bounds__(SHEAF_PAIRS *WARP_LANES)
    restore(const __grid_constant__ restoring_arguments a) {
    const int lane = lane_index(), pair = warp_index();
    const size_t first_panel = ((size_t)blockIdx.y * SHEAF_PANELS + 2 * pair) * a.panel_bytes;
    const size_t tile = sizeof(panel_header) + blockIdx.x * Layout::TILE_BYTES;
    uint8_t *const mine = shared_memory() + 2 * pair * Layout::TILE_BYTES;
#pragma unroll
    for (int i = 0; i < 2; i++)
        copy_tile<Layout>(mine + i * Layout::TILE_BYTES, a.panels + first_panel + i * a.panel_bytes + tile);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();

    lane_tile<Layout> weights[2];
#pragma unroll
    for (int group = 0; group < TILE_GROUPS; group++)
        gather_codes(weights, shared_memory(), pair, group);
    wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const size_t panel = first_panel + i * a.panel_bytes;
        const uint32_t *codes = weights[i].codes;
        uint4 *const out = (uint4 *)(a.out + panel + tile);
        out[lane] = {codes[0], codes[2], codes[4], codes[6]};
        out[WARP_LANES + lane] = {codes[1], codes[3], codes[5], codes[7]};
        if (CODE_BYTES + lane * COPY_BYTES < Layout::TILE_BYTES)
            out[2 * WARP_LANES + lane] = ((const uint4 *)(mine + i * Layout::TILE_BYTES + CODE_BYTES))[lane];
        if (blockIdx.x == 0 && lane * sizeof(uint4) < sizeof(panel_header))
            ((uint4 *)(a.out + panel))[lane] = ((const uint4 *)(a.panels + panel))[lane];
    }
}

} // namespace

bool is_transposed(const gpu &device, const op_weight &weight) {
    bool can_be = false;
    with_tile_layout(weight.rows.type->type,
                     [&](auto layout) { can_be = CAN_BE_TRANSPOSED<decltype(layout)>; });
    return can_be && weight.skips == SKIPS_COLUMNS && skips_neurons(device);
}

void transpose_sheaf(uint8_t *panels, const type_info &type, int32_t n_cols) {
    const size_t panel_bytes = tiled_panel_bytes(type, n_cols),
                 tile_bytes = tiled_panel_bytes(type, 1) - sizeof(panel_header);
    for (size_t tile = sizeof(panel_header); tile < panel_bytes; tile += tile_bytes)
        transpose_codes(panels + tile, panel_bytes);
}

product_job restore_tiles(step &s, const product_job &job) {
    const int32_t n_sheaves = divide_up(job.products[0].n_rows, SHEAF_ROWS);
    uint8_t *panels = s.take<uint8_t>((size_t)n_sheaves * SHEAF_PANELS * job.panel_bytes);
    with_tile_layout(job.type->type, [&](auto layout) {
        using Layout = decltype(layout);
        if constexpr (CAN_BE_TRANSPOSED<Layout>)
            launch(s, restore<Layout>,
                   {dim3(count_tiles(job.n_cols), n_sheaves), SHEAF_PAIRS * WARP_LANES,
                    SHEAF_PANELS * Layout::TILE_BYTES},
                   restoring_arguments{job.products[0].panels, job.panel_bytes, panels});
    });
    s.follows_kernel = false; /* a kernel that overlapped this one would read its weights too soon */
    product_job restored = job;
    restored.products[0].panels = panels, restored.is_transposed = false;
    return restored;
}

} // namespace infer
