/* OP_EXPERTS. Each *use* of an expert by a token is a token of the routed products. Uses are sorted by
 * expert, and within an expert by token, all on the device. A token adds its experts in ascending order. */
#include "cuda/products/job.cuh"

namespace infer {
namespace {

constexpr int N_THREADS = 256, N_WARPS = N_THREADS / WARP_LANES;

/* A token's uses are in ascending order of expert. */
struct chosen_experts {
    int32_t *experts; /* [token][use] */
    float *shares;    /* [token][use] */
    int32_t *places;  /* [token][use]: among the sorted uses */
};

struct routing_arguments {
    const float *logits; /* [token][expert] */
    int32_t n_tokens, n_experts, n_used;
    bool renormalizes;
    chosen_experts chosen;
    /* As in `routing`. */
    int32_t *input_rows, *matrices;
    token_group *groups;
    int32_t *n_groups;
    int32_t group_tokens;
};

/* ---- Choosing ---- */

/* In the order of the numbers, with both zeros alike. A NaN gets some place too, so the order is total. */
DEVICE int32_t key_of(float logit) {
    const int32_t bits = (int32_t)__float_as_uint(logit);
    return bits < 0 ? -(bits & INT32_MAX) : bits;
}

/* How many experts beat this one; the lower index wins a tie. `keys` is padded with losers to whole fours. */
DEVICE int32_t rank_of(int32_t expert, const int32_t *keys, int32_t n_experts) {
    const int32_t key = keys[expert];
    int32_t rank = 0;
#pragma unroll 8
    for (int32_t other = 0; other < n_experts; other += 4) {
        const int4 four = *(const int4 *)(keys + other);
        const int32_t bar = other < expert / 4 * 4 ? key - 1 : key;
        rank += (four.x > bar) + (four.y > bar) + (four.z > bar) + (four.w > bar);
    }
    for (int32_t other = expert / 4 * 4; other < expert; other++)
        rank += keys[other] == key;
    return rank;
}

/* A block for each token. The uses of a lone token are in order as they stand, so it needs no sorting. */
__global__ void __launch_bounds__(N_THREADS) choose_experts(const __grid_constant__ routing_arguments a) {
    __shared__ sum_and_max per_warp[WARP_LANES];
    const int32_t n_keys = round_up(a.n_experts, 4), first = (int32_t)threadIdx.x,
                  stride = (int32_t)blockDim.x;
    int32_t *const keys = (int32_t *)shared_memory(), *const best = keys + n_keys;
    const float *logits = a.logits + (size_t)blockIdx.x * a.n_experts;
    let_next_kernel_start();
    wait_for_previous_kernel();

    for (int32_t expert = first; expert < n_keys; expert += stride)
        keys[expert] = expert < a.n_experts ? key_of(logits[expert]) : INT32_MIN;
    __syncthreads();
    for (int32_t expert = first; expert < a.n_experts; expert += stride)
        if (const int32_t rank = rank_of(expert, keys, a.n_experts); rank < a.n_used)
            best[rank] = expert;
    __syncthreads();

    const float largest = logits[best[0]];
    float total = 0;
    for (int32_t i = first; i < a.n_experts; i += stride) {
        total += logits[i] * 0; /* a NaN must not go unnoticed, chosen or not */
        if (!a.renormalizes || i < a.n_used)
            total += expf(logits[a.renormalizes ? best[i] : i] - largest);
    }
    total = block_reduce({total, 0}, per_warp).sum;

    for (int32_t rank = first; rank < a.n_used; rank += stride) {
        const int32_t expert = best[rank];
        int32_t use = (int32_t)blockIdx.x * a.n_used;
        for (int32_t other = 0; other < a.n_used; other++)
            use += best[other] < expert;
        a.chosen.experts[use] = expert;
        a.chosen.shares[use] = expf(logits[expert] - largest) / total;
        if (a.n_tokens == 1) {
            a.chosen.places[use] = use, a.input_rows[use] = 0, a.matrices[use] = expert;
            a.groups[use] = {expert, use, 1};
            *a.n_groups = a.n_used;
        }
    }
}

/* ---- Sorting ---- */

/* A warp for each expert. Each block counts for itself, which is quicker than another kernel. */
__global__ void __launch_bounds__(N_THREADS) sort_uses(const __grid_constant__ routing_arguments a) {
    int32_t *const counts = (int32_t *)shared_memory(); /* by expert */
    const int32_t n_uses = a.n_tokens * a.n_used, expert = (int32_t)blockIdx.x * N_WARPS + warp_index();
    const int lane = lane_index();
    let_next_kernel_start();
    for (int32_t i = (int32_t)threadIdx.x; i < a.n_experts; i += N_THREADS)
        counts[i] = 0;
    wait_for_previous_kernel();
    __syncthreads();
#pragma unroll 8
    for (int32_t use = (int32_t)threadIdx.x; use < n_uses; use += N_THREADS)
        atomicAdd(counts + a.chosen.experts[use], 1);
    __syncthreads();
    if (expert >= a.n_experts)
        return;

    int32_t place = 0, first_group = 0;
    for (int32_t lower = lane; lower < expert; lower += WARP_LANES)
        place += counts[lower], first_group += divide_up(counts[lower], a.group_tokens);
    place = warp_sum(place), first_group = warp_sum(first_group);
    const int32_t count = counts[expert], n_groups = divide_up(count, a.group_tokens), end = place + count;
    for (int32_t i = lane; i < n_groups; i += WARP_LANES)
        a.groups[first_group + i] = {expert, place + i * a.group_tokens,
                                     smaller(a.group_tokens, count - i * a.group_tokens)};
    if (expert == a.n_experts - 1 && lane == 0)
        *a.n_groups = first_group + n_groups;

    /* A token has at most one use of this expert. */
    for (int32_t token = lane; place < end; token += WARP_LANES) {
        int32_t found = -1;
#pragma unroll 8
        for (int32_t use = token * a.n_used; token < a.n_tokens && use < (token + 1) * a.n_used; use++)
            found = a.chosen.experts[use] == expert ? use : found;
        const uint32_t finders = __ballot_sync(ALL_LANES, found >= 0);
        if (found >= 0) {
            const int32_t mine = place + __popc(finders & ((1u << lane) - 1));
            a.chosen.places[found] = mine, a.input_rows[mine] = token, a.matrices[mine] = expert;
        }
        place += __popc(finders);
    }
}

/* ---- Combining ---- */

struct combining_arguments {
    chosen_experts chosen;
    const float *results; /* [sorted use][width] */
    const float *residual;
    float *out;
    int32_t width, n_used;
};

__global__ void __launch_bounds__(N_THREADS) combine_experts(const __grid_constant__ combining_arguments a) {
    const int32_t col = (int32_t)(blockIdx.y * N_THREADS + threadIdx.x),
                  first = (int32_t)blockIdx.x * a.n_used;
    const size_t index = (size_t)blockIdx.x * a.width + col;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (col >= a.width)
        return;
    float sum = a.residual ? a.residual[index] : 0;
#pragma unroll 8
    for (int32_t use = first; use < first + a.n_used; use++)
        sum += a.results[(size_t)a.chosen.places[use] * a.width + col] * a.chosen.shares[use];
    a.out[index] = sum;
}

routing route_tokens(step &s, const op &node, const chosen_experts &chosen) {
    const int32_t n_experts = s.width(node.inputs[2]), n_used = node.experts.routing.n_used,
                  n_uses = s.n_rows * n_used;
    const int32_t group_tokens = n_uses <= NARROW_GROUP * n_experts ? NARROW_GROUP : WIDE_GROUP;
    const routing_arguments a = {s.value(node.inputs[2]),
                                 s.n_rows,
                                 n_experts,
                                 n_used,
                                 node.experts.routing.renormalizes,
                                 chosen,
                                 s.take<int32_t>(n_uses),
                                 s.take<int32_t>(n_uses),
                                 s.take<token_group>(n_uses),
                                 s.take<int32_t>(1),
                                 group_tokens};
    launch(s, choose_experts,
           {dim3(s.n_rows), smaller(N_THREADS, round_up(n_experts, WARP_LANES)),
            (round_up(n_experts, 4) + n_used) * (int32_t)sizeof(int32_t)},
           a);
    if (s.n_rows > 1)
        launch(s, sort_uses,
               {dim3(divide_up(n_experts, N_WARPS)), N_THREADS, n_experts * (int32_t)sizeof(int32_t)}, a);

    /* An expert's first use opens a group, and it takes a full one to open the next. */
    const int32_t n_active = smaller(n_experts, n_uses);
    const int32_t max_groups = n_active + (s.n_rows > group_tokens ? (n_uses - n_active) / group_tokens : 0);
    return {a.input_rows, a.matrices, a.groups, a.n_groups, max_groups, group_tokens, s.n_rows};
}

} // namespace

void run_experts(step &s, const op &node) {
    const int32_t n_used = node.experts.routing.n_used, n_uses = s.n_rows * n_used;
    const int32_t n_hidden = node.experts.up.matrix->rows.n_rows, width = s.width(node.outputs[0]);
    const chosen_experts chosen = {s.take<int32_t>(n_uses), s.take<float>(n_uses), s.take<int32_t>(n_uses)};
    float *const hidden = s.take<float>((size_t)n_uses * n_hidden);
    float *const results = s.take<float>((size_t)n_uses * width);

    product_job job = {};
    job.routes = route_tokens(s, node, chosen);
    job.input = s.value(node.inputs[0]), job.n_cols = s.width(node.inputs[0]), job.n_tokens = n_uses;
    job.is_gated = true;
    const size_t scratch_start = s.scratch_used;
    const product_step gate_and_up[] = {node.experts.gate, node.experts.up};
    run_products(s, job, gate_and_up, &hidden, 2);

    /* The first product's scratch is free again. */
    const size_t scratch_end = s.scratch_used;
    s.scratch_used = scratch_start;
    job.input = hidden, job.n_cols = n_hidden, job.is_gated = false, job.routes.input_rows = nullptr;
    run_products(s, job, &node.experts.down, &results, 1);
    s.scratch_used = larger(s.scratch_used, scratch_end);

    launch(s, combine_experts, {dim3(s.n_rows, divide_up(width, N_THREADS)), N_THREADS},
           combining_arguments{chosen, results, node.inputs[1] ? s.value(node.inputs[1]) : nullptr,
                               s.value(node.outputs[0]), width, n_used});
}

} // namespace infer
