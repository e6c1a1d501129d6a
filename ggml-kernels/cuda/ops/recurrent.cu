/* OP_CONVOLVE and OP_DELTA_SCAN. Both take their tokens one after another, so chunking changes nothing.
 *
 * A layer's state is  matrices f32[heads][value_size][keys, padded to a line] | last inputs f32[taps -
 * 1][channels]. */
#include "cuda/step.cuh"

namespace infer {
namespace {

constexpr int N_THREADS = 256;
constexpr int LINE_KEYS = 32;

ANYWHERE size_t matrices_floats(const cache_spec &cache) {
    return (size_t)cache.n_heads * cache.value_size * round_up(cache.key_size, LINE_KEYS);
}

struct recurrent_job {
    device_batch batch;
    const device_list *lists;
    cache_spec cache;
    const float *input;
    float *out;

    DEVICE float *state(int32_t segment) const {
        return (float *)batch.page_memory[batch.page_ids[lists[segment].first_page]];
    }
    DEVICE bool starts_sequence(device_segment segment) const {
        return batch.positions[segment.first_row] == 0;
    }
};

recurrent_job job_of(const step &s, const op &node) {
    return {s.batch, s.lists, s.program->caches[node.layer], s.value(node.inputs[0]),
            s.value(node.outputs[0])};
}

/* ---- The convolution ---- */

struct convolve_job : recurrent_job {
    const float *taps; /* [channels][taps] */
    activation function;
};

/* A thread has one row and channel. But that of a segment's first row has all the rows that reach back into
 * the history, since it then overwrites the history. */
__global__ void __launch_bounds__(N_THREADS) convolve(convolve_job job) {
    let_next_kernel_start();
    const int32_t width = job.cache.conv_channels, n_taps = job.cache.conv_taps, n_kept = n_taps - 1;
    const int32_t channel = (int32_t)(blockIdx.y * N_THREADS + threadIdx.x);
    const int32_t index = job.batch.row_segments[blockIdx.x];
    const device_segment segment = job.batch.segments[index];
    const int32_t first = (int32_t)blockIdx.x - segment.first_row;
    float *history = first == 0 ? job.state(index) + matrices_floats(job.cache) + channel : nullptr;
    const bool has_history = first == 0 && !job.starts_sequence(segment);
    wait_for_previous_kernel();
    if (channel >= width || (first > 0 && first < n_kept))
        return;

    const size_t start = (size_t)segment.first_row * width + channel;
    const auto input = [&](int32_t row) { /* rows below 0 are history */
                                          if (row >= 0)
                                              return job.input[start + (size_t)row * width];
                                          return has_history ? history[(size_t)(n_kept + row) * width] : 0;
    };
    for (int32_t row = first; row < larger(first + 1, smaller(n_kept, segment.n_rows)); row++) {
        float sum = 0;
#pragma unroll 4
        for (int32_t tap = 0; tap < n_taps; tap++)
            sum += input(row - n_kept + tap) * job.taps[channel * n_taps + tap];
        job.out[start + (size_t)row * width] = activate(sum, job.function);
    }
    for (int32_t kept = 0; kept < n_kept && history; kept++)
        history[(size_t)kept * width] = input(segment.n_rows - n_kept + kept);
}

/* ---- The delta rule ----
 *
 * The columns of a state, one for each value, are independent. A team of lanes keeps one in registers while
 * it goes through a segment. Tokens come in chunks through shared memory, each prepared by one team. */

constexpr int TEAM_LANES = LINE_KEYS / 4, N_TEAMS = N_THREADS / TEAM_LANES;
constexpr int CHUNK_TOKENS = N_TEAMS, BLOCK_COLUMNS = N_TEAMS;

struct scan_job : recurrent_job {
    const float *alpha, *beta, *alpha_bias, *decay_rate;
    int32_t width, n_key_heads; /* of the input */
    float epsilon;
};

DEVICE int team_lane() {
    return (int)threadIdx.x % TEAM_LANES;
}

/* A lane's share of a vector as long as a key: four values of each line. */
template <int N_LINES> struct key_vector {
    float values[4 * N_LINES];

    DEVICE void gather(const float *source, int32_t size) {
#pragma unroll
        for (int i = 0; i < 4 * N_LINES; i++) {
            const int key = i / 4 * LINE_KEYS + 4 * team_lane() + i % 4;
            values[i] = key < size ? source[key] : 0;
        }
    }

    DEVICE void load(const float4 *source, int n_lines = N_LINES) {
#pragma unroll
        for (int line = 0; line < N_LINES; line++) {
            const float4 four = line < n_lines ? source[line * TEAM_LANES + team_lane()] : float4{};
            float *v = values + 4 * line;
            v[0] = four.x, v[1] = four.y, v[2] = four.z, v[3] = four.w;
        }
    }

    DEVICE void store(float4 *target, float factor, int n_lines = N_LINES) const {
#pragma unroll
        for (int line = 0; line < N_LINES; line++) {
            const float *v = values + 4 * line;
            if (line < n_lines)
                target[line * TEAM_LANES + team_lane()] = {v[0] * factor, v[1] * factor, v[2] * factor,
                                                           v[3] * factor};
        }
    }

    DEVICE float dot(const key_vector &other) const {
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < 4 * N_LINES; i++)
            sums[i % 4] += values[i] * other.values[i];
        return team_sum<TEAM_LANES>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
};

template <int N_LINES> struct scan_token {
    float4 query[N_LINES * TEAM_LANES], key[N_LINES * TEAM_LANES];
    float values[BLOCK_COLUMNS];
    float decay, beta;
};

/* A token as a team reads it, a chunk ahead of its use. */
template <int N_LINES> struct raw_token {
    key_vector<N_LINES> query, key;
    key_vector<1> values;
    float alpha, beta;

    DEVICE void read(const scan_job &job, int32_t row, int32_t head, int32_t first_column) {
        const cache_spec &cache = job.cache;
        const int32_t keys_width = job.n_key_heads * cache.key_size;
        const float *qkv = job.input + (size_t)row * job.width;
        query.gather(qkv + head % job.n_key_heads * cache.key_size, cache.key_size);
        key.gather(qkv + keys_width + head % job.n_key_heads * cache.key_size, cache.key_size);
        values.gather(qkv + 2 * keys_width + head * cache.value_size + first_column,
                      cache.value_size - first_column);
        alpha = job.alpha[(size_t)row * cache.n_heads + head];
        beta = job.beta[(size_t)row * cache.n_heads + head];
    }

    DEVICE void prepare(scan_token<N_LINES> &out, const scan_job &job, float alpha_bias,
                        float decay_rate) const {
        query.store(out.query, rsqrtf((query.dot(query) + job.epsilon) * (float)job.cache.key_size));
        key.store(out.key, rsqrtf(key.dot(key) + job.epsilon));
        values.store((float4 *)out.values, 1);
        if (team_lane() == 0) {
            const float x = alpha + alpha_bias;
            out.decay = expf(decay_rate * (x > 20 ? x : log1pf(expf(x))));
            out.beta = sigmoid(beta);
        }
    }
};

static_assert(BLOCK_COLUMNS == LINE_KEYS, "a team reads a token's values as one line");

/* A block has one segment (x), one head (y) and some of its columns (z). */
template <int N_LINES> __global__ void __launch_bounds__(N_THREADS, 8 / N_LINES) scan_deltas(scan_job job) {
    let_next_kernel_start();
    auto *chunk = (scan_token<N_LINES> *)shared_memory();
    const cache_spec &cache = job.cache;
    const device_segment segment = job.batch.segments[blockIdx.x];
    const int32_t head = (int32_t)blockIdx.y, team = (int32_t)threadIdx.x / TEAM_LANES;
    const int32_t first_column = (int32_t)blockIdx.z * BLOCK_COLUMNS, column = first_column + team;
    const float alpha_bias = job.alpha_bias[head], decay_rate = job.decay_rate[head];

    /* Only an earlier step wrote the state, so it can be read early. */
    const int n_lines = column < cache.value_size ? divide_up(cache.key_size, LINE_KEYS) : 0;
    const auto stored = [&] { /* found twice, to spare registers */
                              return (float4 *)job.state((int32_t)blockIdx.x) +
                                     (head * cache.value_size + column) * n_lines * TEAM_LANES;
    };
    key_vector<N_LINES> state;
    state.load(stored(), job.starts_sequence(segment) ? 0 : n_lines);
    wait_for_previous_kernel();

    const int32_t end_row = segment.first_row + segment.n_rows;
    const int32_t out_width = cache.n_heads * cache.value_size;
    const bool is_writer = team_lane() == 0 && n_lines > 0;
    float *out = job.out + (size_t)segment.first_row * out_width + head * cache.value_size + column;
    raw_token<N_LINES> next;
    next.read(job, smaller(segment.first_row + team, end_row - 1), head, first_column);
    for (int32_t first_row = segment.first_row; first_row < end_row; first_row += CHUNK_TOKENS) {
        next.prepare(chunk[team], job, alpha_bias, decay_rate);
        __syncthreads();
        if (first_row + CHUNK_TOKENS < end_row)
            next.read(job, smaller(first_row + CHUNK_TOKENS + team, end_row - 1), head, first_column);
#pragma unroll 2
        for (int32_t i = 0; i < smaller(CHUNK_TOKENS, end_row - first_row); i++) {
            const scan_token<N_LINES> &token = chunk[i];
            key_vector<N_LINES> key, query;
            key.load(token.key);
            const float correction = token.beta * (token.values[team] - token.decay * state.dot(key));
#pragma unroll
            for (int j = 0; j < 4 * N_LINES; j++)
                state.values[j] = fmaf(key.values[j], correction, state.values[j] * token.decay);
            query.load(token.query);
            const float result = state.dot(query);
            if (is_writer)
                *out = result;
            out += out_width;
        }
        __syncthreads();
    }
    state.store(stored(), 1, n_lines);
}

template <int N_LINES> void launch_scan(step &s, const scan_job &job) {
    const dim3 grid(s.batch.n_segments, job.cache.n_heads, divide_up(job.cache.value_size, BLOCK_COLUMNS));
    launch(s, scan_deltas<N_LINES>, {grid, N_THREADS, CHUNK_TOKENS * (int32_t)sizeof(scan_token<N_LINES>)},
           job);
}

} // namespace

size_t state_bytes(const cache_spec &cache) {
    const size_t history_floats = (size_t)larger(cache.conv_taps - 1, 0) * cache.conv_channels;
    return (matrices_floats(cache) + history_floats) * sizeof(float);
}

void move_state(float *to, const float *from, const cache_spec &cache, bool is_to_page) {
    if (is_to_page)
        memset(to, 0, state_bytes(cache));
    size_t in_record = 0;
    for (size_t head = 0; head < (size_t)cache.n_heads; head++)
        for (int32_t key = 0; key < cache.key_size; key++)
            for (int32_t value = 0; value < cache.value_size; value++, in_record++) {
                const size_t in_page =
                    (head * cache.value_size + value) * round_up(cache.key_size, LINE_KEYS) + key;
                to[is_to_page ? in_page : in_record] = from[is_to_page ? in_record : in_page];
            }
    const size_t in_page = matrices_floats(cache);
    memcpy(to + (is_to_page ? in_page : in_record), from + (is_to_page ? in_record : in_page),
           state_bytes(cache) - in_page * sizeof(float));
}

void run_convolve(step &s, const op &node) {
    const convolve_job job = {job_of(s, node), floats_of(node.convolution.taps), node.convolution.function};
    launch(s, convolve, {dim3(s.n_rows, divide_up(job.cache.conv_channels, N_THREADS)), N_THREADS}, job);
}

void run_delta_scan(step &s, const op &node) {
    const scan_job job = {job_of(s, node),
                          s.value(node.inputs[1]),
                          s.value(node.inputs[2]),
                          floats_of(node.scan.alpha_bias),
                          floats_of(node.scan.decay_rate),
                          s.width(node.inputs[0]),
                          node.scan.n_key_heads,
                          node.scan.epsilon};
    if (job.cache.key_size <= 4 * LINE_KEYS)
        launch_scan<4>(s, job);
    else if (job.cache.key_size <= 8 * LINE_KEYS)
        launch_scan<8>(s, job);
    else if (s.launches())
        s.fault = "a recurrent layer has keys of more than 256 values, which only the CPU can run";
}

} // namespace infer
