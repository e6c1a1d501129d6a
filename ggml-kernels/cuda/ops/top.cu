/* The highest logits of each row, so that a sampler need not fetch them all.
 *
 * A row is dealt out to groups, line by line, and the first kernel finds the best of each. The k best groups
 * hold all the k best logits, and the last of them sets a threshold that few others reach. The second kernel
 * gathers and sorts those. No two keys are equal, so the order in which they are gathered cannot show. */
#include "cuda/step.cuh"

namespace infer {
namespace {

constexpr int N_THREADS = 512, N_WARPS = N_THREADS / WARP_LANES;
constexpr int N_GROUPS = N_THREADS, GROUP_STRIDE = N_GROUPS * WARP_LANES;
constexpr int LINES_IN_FLIGHT = 8;

static_assert(2 * MAX_TOP <= N_THREADS, "a full list of candidates must raise the threshold well");

/* Orders logits by value and then by lower token. 0 is none. */
using rank_key = unsigned long long;

DEVICE rank_key key_of(float logit, int32_t token) {
    const uint32_t bits = logit == 0 ? 0 : __float_as_uint(logit); /* the two zeros tie */
    const uint32_t level = isnan(logit) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
    return (rank_key)level << 32 | ~(uint32_t)token;
}

DEVICE int32_t token_of(rank_key key) {
    return (int32_t) ~(uint32_t)key;
}

struct top_job {
    const float *logits;
    int32_t width, n_groups, n_top;
    rank_key *group_bests; /* [rows][N_GROUPS] */
    top_logit *out;

    DEVICE const float *row() const {
        return logits + (size_t)blockIdx.x * width;
    }

    /* Calls visit(key) for this lane's share of a group. */
    template <class Visitor> DEVICE void visit_group(int32_t group, Visitor &&visit) const {
        for (int32_t first = group * WARP_LANES + lane_index(); first < width;
             first += LINES_IN_FLIGHT * GROUP_STRIDE) {
            float values[LINES_IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < LINES_IN_FLIGHT; i++)
                values[i] = first + i * GROUP_STRIDE < width ? row()[first + i * GROUP_STRIDE] : 0;
#pragma unroll
            for (int i = 0; i < LINES_IN_FLIGHT; i++)
                if (first + i * GROUP_STRIDE < width)
                    visit(key_of(values[i], first + i * GROUP_STRIDE));
        }
    }
};

/* A warp for each group. */
__global__ void __launch_bounds__(N_THREADS) find_group_bests(top_job job) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int32_t group = (int32_t)blockIdx.y * N_WARPS + warp_index();
    rank_key best = 0;
    job.visit_group(group, [&](rank_key key) { best = larger(best, key); });
    for (int distance = WARP_LANES / 2; distance > 0; distance /= 2)
        best = larger(best, __shfl_xor_sync(ALL_LANES, best, distance));
    if (lane_index() == 0)
        job.group_bests[(size_t)blockIdx.x * N_GROUPS + group] = best;
}

/* A bitonic sort of the keys of the first `n_keys` threads, best first; the others give 0. The keys end in
 * `sorted`, behind a barrier. */
DEVICE void sort_keys(rank_key *sorted, rank_key mine, int n_keys) {
    const int thread = (int)threadIdx.x;
    for (int run = 2; run < 2 * n_keys; run *= 2) {
        for (int distance = run / 2; distance > 0; distance /= 2) {
            rank_key other;
            if (distance < WARP_LANES) {
                other = __shfl_xor_sync(ALL_LANES, mine, distance);
            } else {
                sorted[thread] = mine;
                __syncthreads();
                other = sorted[thread ^ distance];
                __syncthreads();
            }
            const bool keeps_better = ((thread & run) == 0) == ((thread & distance) == 0);
            mine = (other > mine) == keeps_better ? other : mine;
        }
    }
    sorted[thread] = mine;
    __syncthreads();
}

/* A block for each row. */
__global__ void __launch_bounds__(N_THREADS) pick_top(top_job job) {
    __shared__ rank_key groups[N_GROUPS], candidates[N_THREADS];
    __shared__ int n_candidates;
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int thread = (int)threadIdx.x;
    sort_keys(groups, thread < job.n_groups ? job.group_bests[(size_t)blockIdx.x * N_GROUPS + thread] : 0,
              job.n_groups);

    /* If there are too many candidates, those that fit give a higher threshold for another try. */
    const rank_key *best = groups;
    for (bool is_complete = job.n_top == 1; !is_complete; best = candidates) {
        const rank_key threshold = larger(best[job.n_top - 1], rank_key{1});
        if (thread == 0)
            n_candidates = 0;
        __syncthreads();
        for (int i = warp_index(); i < job.n_top && groups[i] >= threshold; i += N_WARPS) {
            job.visit_group(token_of(groups[i]) / WARP_LANES % N_GROUPS, [&](rank_key key) {
                const int place = key >= threshold ? atomicAdd(&n_candidates, 1) : N_THREADS;
                if (place < N_THREADS)
                    candidates[place] = key;
            });
        }
        __syncthreads();
        const int n_found = n_candidates;
        is_complete = n_found <= N_THREADS;
        sort_keys(candidates, thread < n_found ? candidates[thread] : 0, smaller(n_found, N_THREADS));
    }
    if (thread < job.n_top) {
        const int32_t token = token_of(best[thread]);
        job.out[(size_t)blockIdx.x * job.n_top + thread] = {token, job.row()[token]};
    }
}

} // namespace

void find_top(step &s, int32_t value, top_logit *out, int32_t n_top) {
    const int32_t width = s.width(value), n_groups = smaller(divide_up(width, WARP_LANES), N_GROUPS);
    const top_job job = {
        s.value(value), width, n_groups, n_top, s.take<rank_key>((size_t)s.n_rows * N_GROUPS), out};
    launch(s, find_group_bests, {dim3(s.n_rows, divide_up(n_groups, N_WARPS)), N_THREADS}, job);
    launch(s, pick_top, {dim3(s.n_rows), N_THREADS}, job);
}

} // namespace infer
