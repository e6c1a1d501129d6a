/* The model of the GPU: that it computes what it should, and catches the mistakes that it is there to catch.
 */
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cuda/common.cuh"

#include <setjmp.h>
#include <stdarg.h>
extern "C" {
#include <cmocka.h>

#include "formats/half.h"
}

using namespace infer;

namespace {

constexpr size_t N_WORDS = 1024, N_BYTES = N_WORDS * sizeof(uint32_t);

using kernel = void(uint32_t *words);

uint32_t *device_words;
alignas(16) uint32_t words[N_WORDS];
cudaStream_t stream;

cudaError_t start(kernel *function, unsigned n_threads = 64, size_t shared_bytes = 0, unsigned n_blocks = 1) {
    cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {n_blocks, n_threads, shared_bytes, stream, &overlap, 1};
    void *arguments[] = {&device_words};
    return cudaLaunchKernelExC(&config, kernel_handle(function), arguments);
}

void fetch_words() {
    assert_int_equal(cudaMemcpyAsync(words, device_words, N_BYTES, cudaMemcpyDefault, stream), cudaSuccess);
}

void run(kernel *function, unsigned n_threads = 64, size_t shared_bytes = 0, unsigned n_blocks = 1) {
    assert_int_equal(cudaMemsetAsync(device_words, 0, N_BYTES, stream), cudaSuccess);
    assert_int_equal(start(function, n_threads, shared_bytes, n_blocks), cudaSuccess);
    fetch_words();
}

/* The sanitizers get to some mistakes first, and have words of their own. */
void expect_fault(const char *complaint, kernel *function, size_t shared_bytes = 0) {
    FILE *log = tmpfile();
    fflush(stdout);
    const pid_t child = fork();
    if (child == 0) {
        const rlimit no_core = {0, 0};
        setrlimit(RLIMIT_CORE, &no_core);
        dup2(fileno(log), STDERR_FILENO);
        start(function, 64, shared_bytes);
        cudaStreamSynchronize(stream);
        _exit(0);
    }
    int status = 0;
    waitpid(child, &status, 0);
    char text[4096] = {};
    rewind(log);
    text[fread(text, 1, sizeof text - 1, log)] = 0;
    fclose(log);
    if (status == 0 || !(strstr(text, complaint) || strstr(text, "use-after-poison")))
        fail_msg("expected \"%s\", got \"%s\"", complaint, text);
}

int set_up(void **) {
    return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) || cudaMalloc(&device_words, N_BYTES);
}

int tear_down(void **) {
    return cudaStreamDestroy(stream) || cudaFree(device_words);
}

/* ---- Arithmetic ---- */

int a_at(int row, int k) {
    return (row * 7 + k * k) % 23 - 11;
}

int b_at(int k, int column) {
    return (k * 5 + column * column * 3) % 17 - 8;
}

void products_of_matrices_from_shared_memory(void **) {
    run(
        [](uint32_t *out) {
            __shared__ __align__(16) uint16_t a[16][16], b[16][16];
            const int lane = lane_index();
            for (int i = lane; i < 256; i += WARP_LANES) {
                a[i / 16][i % 16] = f16_from_float((float)a_at(i / 16, i % 16));
                b[i / 16][i % 16] = f16_from_float((float)b_at(i / 16, i % 16));
            }
            __syncwarp();
            half_pair first[4], second[4];
            load_matrices(first, &a[lane % 16][lane / 16 * 8]);
            load_matrices_transposed(second, &b[lane % 16][lane / 16 * 8]);
            float sums[4] = {1, 1, 1, 1};
            mma_f16(sums, first, second[2], second[3]);
            wait_for_previous_kernel();
            for (int i = 0; i < 4; i++)
                out[(lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = (uint32_t)(int)sums[i];
        },
        WARP_LANES);
    for (int i = 0; i < 16 * 8; i++) {
        int sum = 1;
        for (int k = 0; k < 16; k++)
            sum += a_at(i / 8, k) * b_at(k, 8 + i % 8);
        assert_int_equal((int32_t)words[i], sum);
    }
}

/* 1.5 * (1 + 2^-10) lies halfway between two halves, so the least addend decides, though a float loses it. */
void a_multiply_add_rounds_once(void **) {
    assert_int_equal(pair_multiply_add(0x3E003E00, 0x3C013C01, 0x00018001), 0x3E023E01);
    assert_int_equal(pair_multiply_add(0xBE00BE00, 0x3C033C03, 0x00018001), 0xBE04BE05);
}

void threads_that_return_hold_nobody_up(void **) {
    run([](uint32_t *out) {
        wait_for_previous_kernel();
        if (threadIdx.x >= 40)
            return;
        __syncthreads();
        out[threadIdx.x] = __ballot_sync(ALL_LANES, true);
    });
    assert_int_equal(words[0], 0xFFFFFFFF);
    assert_int_equal(words[39], 0xFF);
}

/* ---- What a careless kernel sees ---- */

void memory_starts_as_garbage(void **) {
    fetch_words();
    assert_int_equal(words[N_WORDS - 1], emulation::GARBAGE);
    run(
        [](uint32_t *out) {
            __shared__ uint32_t word;
            uint32_t *dynamic = (uint32_t *)shared_memory();
            wait_for_previous_kernel();
            out[2 * blockIdx.x] = word;
            out[2 * blockIdx.x + 1] = *dynamic;
            word = *dynamic = blockIdx.x;
        },
        1, 4, 3);
    for (int i = 0; i < 6; i++)
        assert_int_equal(words[i], emulation::GARBAGE);
}

void a_copy_lands_when_it_is_waited_for(void **) {
    run(
        [](uint32_t *out) {
            uint32_t *shared = (uint32_t *)shared_memory();
            wait_for_previous_kernel();
            for (int group = 0; group < 2; group++) {
                shared[4 * group] = 1;
                copy_async(shared + 4 * group, out + 16);
                commit_copies();
            }
            wait_for_copies<1>();
            out[0] = shared[0];
            out[1] = shared[4];
        },
        1, 32);
    assert_int_equal(words[0], 0);
    assert_int_equal(words[1], emulation::GARBAGE);
}

void what_is_read_before_the_wait_is_stale(void **) {
    kernel *pass_on = [](uint32_t *out) {
        __shared__ uint32_t early;
        early = out[0] + (uint32_t)gridDim.x;
        wait_for_previous_kernel();
        out[1] = early;
        out[0] += 10;
    };
    cudaMemsetAsync(device_words, 0, N_BYTES, stream);
    start(pass_on, 1, 0, 3);
    start(pass_on, 1);
    fetch_words();
    assert_int_equal(words[0], 40);
    assert_int_equal(words[1], 1);
}

void any_block_or_warp_may_come_first(void **) {
    uint32_t firsts = 0;
    for (int i = 0; i < 64; i++) {
        run(
            [](uint32_t *out) {
                wait_for_previous_kernel();
                if (!*out)
                    *out = 1u << (2 * blockIdx.x + warp_index());
            },
            64, 0, 2);
        firsts |= words[0];
    }
    assert_int_equal(firsts, 15);
}

/* ---- Faults ---- */

void faults_of_synchronization(void **) {
    expect_fault("no thread called", [](uint32_t *) {});
    expect_fault("diverge", [](uint32_t *) {
        if (warp_index() == 0) // NOLINT(bugprone-branch-clone)
            __syncthreads();
        else
            __syncthreads();
    });
    expect_fault("deadlock", [](uint32_t *) { lane_index() ? __syncthreads() : __syncwarp(); });
    expect_fault("wait for Godot", [](uint32_t *) { emulation::wait_until("Godot", [] { return false; }); });
    expect_fault("different instructions",
                 [](uint32_t *) { lane_index() ? (void)__ballot_sync(ALL_LANES, 1) : __syncwarp(); });
    expect_fault("lane 0 is missing", [](uint32_t *) {
        float sums[4] = {};
        if (lane_index() > 0)
            mma_f16(sums, {0, 0, 0, 0}, 0, 0);
    });
}

void faults_of_memory(void **) {
    expect_fault("misaligned", [](uint32_t *out) {
        wait_for_previous_kernel();
        *(uint4 *)out = *(const uint4 *)(out + 6);
    });
    expect_fault(
        "misaligned", [](uint32_t *out) { copy_async(shared_memory(), out + 2); }, 16);
    expect_fault(
        "not in one allocation", [](uint32_t *) { copy_async(shared_memory(), words); }, 16);
    expect_fault(
        "not in shared memory", [](uint32_t *out) { copy_async(shared_memory() + 16, out); }, 16);
    expect_fault(
        "outside the 16 bytes", [](uint32_t *) { shared_memory()[16] = 0; }, 16);
    expect_fault("not in this device's memory", [](uint32_t *out) {
        wait_for_previous_kernel();
        out[N_WORDS] = 0;
    });
    expect_fault(
        "exceed",
        [](uint32_t *out) {
            __shared__ uint32_t per_thread[64];
            per_thread[threadIdx.x] = 0;
            __syncthreads();
            wait_for_previous_kernel();
            *out = per_thread[0];
        },
        48 << 10);
}

void faults_of_protection(void **) {
    const int key = pkey_alloc(0, 0);
    if (key < 0)
        skip();
    pkey_free(key);
    expect_fault("before wait_for_previous_kernel", [](uint32_t *out) { *out = 0; });

    FILE *file = tmpfile();
    assert_int_equal(write(fileno(file), device_words, 4), -1);
    fclose(file);
}

/* ---- The runtime ---- */

void count_up(uint32_t *out) {
    wait_for_previous_kernel();
    atomicAdd(out, 1);
}

void launches_have_limits(void **) {
    const void *handle = kernel_handle(count_up);
    assert_int_equal(start(count_up, 1025), cudaErrorInvalidConfiguration);
    assert_int_equal(start(count_up, 32, 0, 0), cudaErrorInvalidConfiguration);
    assert_int_equal(start(count_up, 32, 49 << 10), cudaErrorInvalidValue);
    setenv("INFER_EMULATED_ARCHITECTURE", "89", 1);
    assert_int_equal(cudaFuncSetAttribute(handle, cudaFuncAttributeMaxDynamicSharedMemorySize, 100 << 10),
                     cudaErrorInvalidValue);
    unsetenv("INFER_EMULATED_ARCHITECTURE");
    assert_int_equal(cudaFuncSetAttribute(handle, cudaFuncAttributeMaxDynamicSharedMemorySize, 100 << 10),
                     cudaSuccess);
    run(count_up, 1024, 100 << 10);
    assert_int_equal(words[0], 1024);
}

void results_come_only_to_those_who_wait(void **) {
    uint32_t *pinned = nullptr;
    assert_int_equal(cudaMallocHost(&pinned, 4), cudaSuccess);
    run(count_up);
    cudaMemcpyAsync(pinned, device_words, 4, cudaMemcpyDefault, stream);
    assert_int_equal(*pinned, emulation::GARBAGE);
    cudaStreamSynchronize(stream);
    assert_int_equal(*pinned, 64);
    cudaFreeHost(pinned);
}

void a_graph_keeps_the_arguments_of_its_capture(void **) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    void *memory = nullptr;
    run(count_up, 1);
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    device_words++;
    start(count_up, 5);
    device_words--;
    assert_int_equal(cudaMalloc(&memory, 1), cudaErrorStreamCaptureUnsupported);
    cudaStreamEndCapture(stream, &graph);
    assert_int_equal(cudaGraphInstantiateWithFlags(&executable, graph, 0), cudaSuccess);
    cudaGraphDestroy(graph);
    cudaGraphLaunch(executable, stream);
    cudaGraphLaunch(executable, stream);
    cudaGraphExecDestroy(executable);
    fetch_words();
    assert_int_equal(words[0], 1);
    assert_int_equal(words[1], 10);
}

void calls_fail_on_request(void **) {
    setenv("INFER_EMULATED_FAIL", "2", 1);
    for (int i = 1; i <= 3; i++)
        assert_int_equal(cudaSetDevice(0) != cudaSuccess, i == 2);
    setenv("INFER_EMULATED_FAIL", "2+", 1);
    for (int i = 1; i <= 3; i++)
        assert_int_equal(cudaSetDevice(0) != cudaSuccess, i >= 2);
    unsetenv("INFER_EMULATED_FAIL");
}

} // namespace

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main() {
    const CMUnitTest tests[] = {
        TEST(products_of_matrices_from_shared_memory),
        TEST(a_multiply_add_rounds_once),
        TEST(threads_that_return_hold_nobody_up),
        TEST(memory_starts_as_garbage),
        TEST(a_copy_lands_when_it_is_waited_for),
        TEST(what_is_read_before_the_wait_is_stale),
        TEST(any_block_or_warp_may_come_first),
        TEST(faults_of_synchronization),
        TEST(faults_of_memory),
        TEST(faults_of_protection),
        TEST(launches_have_limits),
        TEST(results_come_only_to_those_who_wait),
        TEST(a_graph_keeps_the_arguments_of_its_capture),
        TEST(calls_fail_on_request),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
