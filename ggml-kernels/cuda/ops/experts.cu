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
    const float *bias;   /* that of `rule` */
    int32_t n_tokens, n_experts;
    routing_step rule;
    chosen_experts chosen;
    /* As in `routing`. */
    int32_t *input_rows, *matrices;
    token_group *groups;
    int32_t *n_groups;
    int32_t group_tokens;
};

/* ---- Choosing ---- */

/* In the order of the numbers, with both zeros alike. A NaN gets some place too, so the order is total. */
DEVICE int32_t key_of(float merit) {
    const int32_t bits = (int32_t)__float_as_uint(merit);
    return bits < 0 ? -(bits & INT32_MAX) : bits;
}

DEVICE float merit_of(int32_t key) {
    return key < 0 ? -__uint_as_float(-key) : __uint_as_float(key);
}

constexpr int32_t LOSER = INT32_MIN; /* below every key */

/* How many beat this one; the lower index wins a tie. `keys` is padded with losers to whole fours. */
DEVICE int32_t rank_of(int32_t index, const int32_t *keys, int32_t n_keys) {
    const int32_t key = keys[index];
    int32_t rank = 0;
#pragma unroll 8
    for (int32_t other = 0; other < n_keys; other += 4) {
        const int4 four = *(const int4 *)(keys + other);
        const int32_t bar = other < index / 4 * 4 ? key - 1 : key;
        rank += (four.x > bar) + (four.y > bar) + (four.z > bar) + (four.w > bar);
    }
    for (int32_t other = index / 4 * 4; other < index; other++)
        rank += keys[other] == key;
    return rank;
}

/* An expert's score is raw(logit) / total. */
struct scoring {
    bool is_sigmoid;
    float largest = -INFINITY, total = 1;

    DEVICE float raw(float logit) const {
        return is_sigmoid ? 1 / (1 + expf(-logit)) : expf(logit - largest);
    }

    /* By a warp: makes the scores of some experts add up to 1. Without a list, they are the first `n`. */
    DEVICE void share_among(const float *logits, const int32_t *list, int32_t n) {
        constexpr float LEAST_TOTAL = 1e-20f; /* for sigmoids that have all underflowed */
        for (int32_t i = lane_index(); i < n; i += WARP_LANES)
            largest = fmaxf(largest, logits[list ? list[i] : i]);
        largest = warp_max(largest);
        float sum = 0;
        for (int32_t i = lane_index(); i < n; i += WARP_LANES)
            sum += raw(logits[list ? list[i] : i]);
        total = warp_sum(sum) + LEAST_TOTAL;
    }
};

/* Scores rise with their logits, which serve as long as nothing is added up. */
DEVICE void find_keys(int32_t *keys, const routing_arguments &a, const float *logits) {
    const bool needs_scores = a.bias || (a.rule.n_groups > 0 && a.rule.n_voters > 1);
    scoring scores = {a.rule.is_sigmoid};
    if (needs_scores && !a.rule.is_sigmoid)
        scores.share_among(logits, nullptr, a.n_experts);
    const auto merit = [&](int32_t expert) {
        return needs_scores ? scores.raw(logits[expert]) / scores.total + (a.bias ? a.bias[expert] : 0)
                            : logits[expert];
    };
    for (int32_t expert = (int32_t)threadIdx.x; expert < round_up(a.n_experts, 4);
         expert += (int32_t)blockDim.x)
        keys[expert] = expert < a.n_experts ? key_of(merit(expert)) : LOSER;
}

DEVICE int32_t key_of_group(const int32_t *keys, int32_t size, int32_t n_voters) {
    int32_t best = LOSER, second = LOSER;
    for (int32_t i = 0; i < size; i++) {
        second = larger(second, smaller(best, keys[i]));
        best = larger(best, keys[i]);
    }
    return n_voters == 1 ? best : key_of(merit_of(best) + merit_of(second));
}

/* By the whole block: makes losers of the experts in all but the best groups. */
DEVICE void close_lesser_groups(int32_t *keys, int32_t *group_keys, const routing_arguments &a) {
    const int32_t n_groups = a.rule.n_groups, size = a.n_experts / n_groups;
    const int32_t first = (int32_t)threadIdx.x, stride = (int32_t)blockDim.x;
    for (int32_t group = first; group < round_up(n_groups, 4); group += stride)
        group_keys[group] =
            group < n_groups ? key_of_group(keys + group * size, size, a.rule.n_voters) : LOSER;
    __syncthreads();
    for (int32_t expert = first; expert < a.n_experts; expert += stride)
        if (rank_of(expert / size, group_keys, n_groups) >= a.rule.n_groups_used)
            keys[expert] = LOSER;
    __syncthreads();
}

/* The dynamic shared memory is  the keys of experts | those of groups | the best experts. */
ANYWHERE int32_t count_keys(const routing_arguments &a) {
    return round_up(a.n_experts, 4) + round_up(a.rule.n_groups, 4);
}

/* A block for each token. The uses of a lone token are in order as they stand, so it needs no sorting. */
__global__ void __launch_bounds__(N_THREADS) choose_experts(const __grid_constant__ routing_arguments a) {
    const int32_t n_used = a.rule.n_used, first = (int32_t)threadIdx.x, stride = (int32_t)blockDim.x;
    int32_t *const keys = (int32_t *)shared_memory(), *const best = keys + count_keys(a);
    const float *logits = a.logits + (size_t)blockIdx.x * a.n_experts;
    let_next_kernel_start();
    wait_for_previous_kernel();

    find_keys(keys, a, logits);
    __syncthreads();
    if (a.rule.n_groups > 0)
        close_lesser_groups(keys, keys + round_up(a.n_experts, 4), a);
    for (int32_t expert = first; expert < a.n_experts; expert += stride)
        if (const int32_t rank = keys[expert] == LOSER ? n_used : rank_of(expert, keys, a.n_experts);
            rank < n_used)
            best[rank] = expert;
    __syncthreads();
    if (warp_index() * WARP_LANES >= n_used)
        return;

    scoring scores = {a.rule.is_sigmoid};
    if (a.rule.renormalizes)
        scores.share_among(logits, best, n_used);
    else if (!a.rule.is_sigmoid)
        scores.share_among(logits, nullptr, a.n_experts);
    float zero = 0; /* a NaN must not go unnoticed, chosen or not */
    for (int32_t expert = lane_index(); expert < a.n_experts; expert += WARP_LANES)
        zero += logits[expert] * 0;
    const float factor = warp_sum(zero) + (a.rule.factor != 0 ? a.rule.factor : 1);

    for (int32_t rank = first; rank < n_used; rank += stride) {
        const int32_t expert = best[rank];
        int32_t use = (int32_t)blockIdx.x * n_used;
        for (int32_t other = 0; other < n_used; other++)
            use += best[other] < expert;
        a.chosen.experts[use] = expert;
        a.chosen.shares[use] = scores.raw(logits[expert]) / scores.total * factor;
        if (a.n_tokens == 1) {
            a.chosen.places[use] = use, a.input_rows[use] = 0, a.matrices[use] = expert;
            a.groups[use] = {expert, use, 1};
            *a.n_groups = n_used;
        }
    }
}

/* ---- Sorting ---- */

/* A warp for each expert. Each block counts for itself, which is quicker than another kernel. */
__global__ void __launch_bounds__(N_THREADS) sort_uses(const __grid_constant__ routing_arguments a) {
    int32_t *const counts = (int32_t *)shared_memory(); /* by expert */
    const int32_t n_used = a.rule.n_used, n_uses = a.n_tokens * n_used;
    const int32_t expert = (int32_t)blockIdx.x * N_WARPS + warp_index();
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
        for (int32_t use = token * n_used; token < a.n_tokens && use < (token + 1) * n_used; use++)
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
                                 floats_of(node.experts.routing.bias),
                                 s.n_rows,
                                 n_experts,
                                 node.experts.routing,
                                 chosen,
                                 s.take<int32_t>(n_uses),
                                 s.take<int32_t>(n_uses),
                                 s.take<token_group>(n_uses),
                                 s.take<int32_t>(1),
                                 group_tokens};
    launch(s, choose_experts,
           {dim3(s.n_rows), smaller(N_THREADS, round_up(n_experts, WARP_LANES)),
            (count_keys(a) + n_used) * (int32_t)sizeof(int32_t)},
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
