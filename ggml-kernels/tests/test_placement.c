/* On a machine with several nodes, the thread that first touches a page of weights must be the one that reads
 * it in decoding. The pages are protected, and a fault handler notes who comes. */
#include <omp.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "cpu/numa.h"
#include "weights.h"

enum {
    PAGE_BYTES = 4096,
    MAX_PAGES = 1024,
    N_THREADS = 4,
    WIDTH = 256, /* a panel of F16 is then whole pages */
    N_EXPERTS = 4,
    NOBODY = -1
};

static struct watch {
    char *memory;
    size_t n_bytes;
    int visitors[MAX_PAGES];
    atomic_int n_visits[N_THREADS];
    double deadline;
    struct sigaction old_action;
} watch;

/* The threads go page by page together, as equally fast cores would, so none takes over another's work. */
static void note_visit(int signal_number, siginfo_t *fault, void *context) {
    (void)context;
    const size_t at = (uintptr_t)fault->si_addr - (uintptr_t)watch.memory;
    if (at >= watch.n_bytes) {
        sigaction(signal_number, &watch.old_action, NULL);
        return;
    }
    const int thread = omp_get_thread_num(), n_visits = ++watch.n_visits[thread];
    watch.visitors[at / PAGE_BYTES] = thread;
    mprotect(watch.memory + at / PAGE_BYTES * PAGE_BYTES, PAGE_BYTES, PROT_READ | PROT_WRITE);
    for (int other = 0; other < N_THREADS; other++)
        while (watch.n_visits[other] < n_visits && omp_get_wtime() < watch.deadline)
            sched_yield();
}

static void start_watching(char *memory, size_t n_bytes, double patience_seconds) {
    watch = (struct watch){memory, n_bytes, .deadline = omp_get_wtime() + patience_seconds};
    for (int page = 0; page < MAX_PAGES; page++)
        watch.visitors[page] = NOBODY;
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = note_visit, .sa_flags = SA_SIGINFO},
              &watch.old_action);
    assert_int_equal(mprotect(memory, n_bytes, PROT_NONE), 0);
}

static void stop_watching(void) {
    mprotect(watch.memory, watch.n_bytes, PROT_READ | PROT_WRITE);
    sigaction(SIGSEGV, &watch.old_action, NULL);
}

static numa_nodes make_nodes(int32_t n_nodes) {
    numa_nodes nodes = {n_nodes, true};
    for (int32_t i = 0; i < n_nodes; i++)
        add_processor(&nodes.processors[i], MAX_PROCESSORS - 1 - i);
    return nodes;
}

static char *map_pages(size_t n_bytes) {
    if (infer_cpu_page_bytes() != PAGE_BYTES)
        skip();
    char *memory = mmap(NULL, n_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(memory != MAP_FAILED);
    return memory;
}

/* Moves the op's matrices into watched memory. `read_share` is the part of them that one token needs. */
static void expect_readers_to_own_their_pages(rig *r, const op *node, product_step *const *steps, int n_steps,
                                              double read_share) {
    char *memory = map_pages(MAX_PAGES * PAGE_BYTES);
    op_weight *moved = take_memory(r, (size_t)n_steps, sizeof *moved);
    size_t n_bytes = 0;
    for (int i = 0; i < n_steps; i++) {
        moved[i] = *steps[i]->matrix;
        moved[i].packed = memory + n_bytes;
        steps[i]->matrix = &moved[i];
        n_bytes += r->device->packed_bytes(r->device, &moved[i]);
    }
    assert_in_range(n_bytes, 1, MAX_PAGES * PAGE_BYTES);

    const numa_nodes nodes = make_nodes(2);
    start_watching(memory, n_bytes, 0);
    for (int i = 0; i < n_steps; i++)
        infer_numa_place(&nodes, &moved[i], r->device->packed_bytes(r->device, &moved[i]), node, 1,
                         N_THREADS);
    stop_watching();
    int owners[MAX_PAGES];
    memcpy(owners, watch.visitors, sizeof owners);

    r->options.n_threads = N_THREADS;
    const program p = build_program(r, node, 1);
    start_watching(memory, n_bytes, 60);
    r->device->run(r->device, &p, &(step_batch){.n_rows = 1});
    stop_watching();
    munmap(memory, MAX_PAGES * PAGE_BYTES);

    size_t n_read = 0;
    for (size_t page = 0; page < n_bytes / PAGE_BYTES; page++) {
        const int reader = watch.visitors[page];
        n_read += reader != NOBODY;
        if (owners[page] == NOBODY || (reader != NOBODY && reader != owners[page]))
            fail_msg("%s: thread %d placed page %zu, but %d read it", r->label, owners[page], page, reader);
    }
    assert_int_equal(n_read * PAGE_BYTES, (size_t)(read_share * (double)n_bytes));
}

static const op_weight *add_halves(rig *r, int32_t n_rows, int32_t n_matrices) {
    return add_matrix(r, (matrix_spec){infer_type_info(TYPE_F16), n_rows, WIDTH, n_matrices});
}

static void products_are_read_by_the_threads_that_placed_them(rig *r) {
    static const int32_t shapes[][3] = {{512}, {1024, 256, 256}, {512, 512}};
    for (size_t s = 0; s < COUNT(shapes); s++) {
        begin_scenario(r, 1, "shape %zu", s);
        op node = {OP_LINEAR, .inputs = {add_random_value(r, WIDTH, 1)}, .linear.is_gated = s == 2};
        product_step *steps[3];
        for (int i = 0; i < 3 && shapes[s][i] > 0; i++) {
            steps[i] = &node.linear.products[node.linear.n_products++];
            steps[i]->matrix = add_halves(r, shapes[s][i], 1);
            node.outputs[i] = node.linear.is_gated && i > 0 ? 0 : add_value(r, shapes[s][i]);
        }
        expect_readers_to_own_their_pages(r, &node, steps, node.linear.n_products, 1);
    }
}

static void experts_are_read_by_the_threads_that_placed_them(rig *r) {
    begin_scenario(r, 1, "experts");
    op node = {OP_EXPERTS, .inputs = {add_random_value(r, WIDTH, 1), 0, add_random_value(r, N_EXPERTS, 1)},
               .outputs = {add_value(r, WIDTH)}, .experts.routing.n_used = N_EXPERTS / 2};
    product_step *steps[] = {&node.experts.gate, &node.experts.up, &node.experts.down};
    for (size_t i = 0; i < COUNT(steps); i++)
        steps[i]->matrix = add_halves(r, WIDTH, N_EXPERTS);
    expect_readers_to_own_their_pages(r, &node, steps, COUNT(steps), 0.5);
}

static void heads_are_read_by_the_threads_that_placed_them(rig *r) {
    for (int32_t n_heads = 2; n_heads <= 8; n_heads += 3) {
        begin_scenario(r, 1, "%d heads", n_heads);
        op node = {OP_LINEAR_BY_HEAD, .inputs = {add_random_value(r, n_heads * WIDTH, 1)},
                   .outputs = {add_value(r, n_heads * 128)}, .by_head = {add_halves(r, 128, n_heads)}};
        expect_readers_to_own_their_pages(r, &node, &(product_step *){&node.by_head}, 1, 1);
    }
}

static void one_node_leaves_the_pages_alone(rig *r) {
    (void)r;
    const size_t n_bytes = 64 * PAGE_BYTES;
    const op_weight matrix = {{.n_rows = 512, .n_matrices = 1}, WEIGHT_MATRIX, .packed = map_pages(n_bytes)};
    const numa_nodes nodes = make_nodes(1);
    start_watching(matrix.packed, n_bytes, 0);
    infer_numa_place(&nodes, &matrix, n_bytes, NULL, 0, N_THREADS);
    stop_watching();
    munmap(matrix.packed, n_bytes);
    for (int thread = 0; thread < N_THREADS; thread++)
        assert_int_equal(watch.n_visits[thread], 0);
}

/* Whether the kernel lists a flag, such as " hg", for the mapping that holds an address. */
static bool has_advice(const char *address, const char *flag) {
    FILE *file = fopen("/proc/self/smaps", "r");
    bool is_inside = false, has_flag = false;
    for (char line[512], *end; file && fgets(line, sizeof line, file);) {
        const uintptr_t first = strtoull(line, &end, 16);
        if (*end == '-')
            is_inside = first <= (uintptr_t)address && (uintptr_t)address < strtoull(end + 1, NULL, 16);
        has_flag |= is_inside && strncmp(line, "VmFlags:", 8) == 0 && strstr(line, flag);
    }
    if (file)
        fclose(file);
    return has_flag;
}

static void no_huge_page_spans_two_nodes(rig *r) {
    (void)r;
    const size_t huge = HUGE_PAGE_BYTES, n_bytes = 5 * huge;
    char *mapping = map_pages(n_bytes + huge), *memory = mapping + -(uintptr_t)mapping % huge;
    infer_cpu_advise_huge_pages(memory, n_bytes);
    const bool is_heeded = has_advice(memory, " hg");
    const op_weight matrix = {{.n_rows = 512, .n_matrices = 1}, WEIGHT_MATRIX, .packed = memory};
    const numa_nodes nodes = make_nodes(2);
    infer_numa_place(&nodes, &matrix, n_bytes, NULL, 0, N_THREADS);
    for (size_t page = 0; page < 5 && is_heeded; page++)
        assert_true(has_advice(memory + page * huge, page == 2 ? " nh" : " hg"));
    munmap(mapping, n_bytes + huge);
    if (!is_heeded)
        skip();
}

int main(void) {
    const kernel_case cases[] = {
        KERNEL_CASE(products_are_read_by_the_threads_that_placed_them),
        KERNEL_CASE(experts_are_read_by_the_threads_that_placed_them),
        KERNEL_CASE(heads_are_read_by_the_threads_that_placed_them),
        KERNEL_CASE(one_node_leaves_the_pages_alone),
        KERNEL_CASE(no_huge_page_spans_two_nodes),
    };
    return run_on_every_layer(cases, COUNT(cases));
}
