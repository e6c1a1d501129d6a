/* Compares types and layers on one product. They take turns on one thread and are timed by its own clock, so
 * the ratios hold on a busy machine too. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "cpu/cpu.h"
#include "product.h"

static const char usage[] = "usage: bench_compare ROWS COLUMNS TOKENS ROUNDS TYPE[+map][:LAYER]...\n";

enum {
    FIRST_ENTRANT = 5, /* among the arguments */
    MAX_ENTRANTS = 32,
    MAX_ROUNDS = 1000,
    MAX_TOKENS = 4096,
    EXIT_USAGE = 2
};

typedef struct entrant {
    const type_info *type;
    const cpu_layer *layer;
    bool has_map;
    op_weight map;
    backend *device;
    timed_product product;
    bound_product bound;
    double seconds[MAX_ROUNDS];
} entrant;

static bool parse_entrant(entrant *e, char *text) {
    char *colon = strchr(text, ':');
    if (colon)
        *colon = '\0';
    char *plus = strstr(text, "+map");
    e->has_map = plus;
    if (plus)
        *plus = '\0';
    e->type = infer_type_named(text);
    e->layer = cpu_best_layer(colon ? colon + 1 : NULL);
    return e->type && e->type->is_supported && e->layer;
}

static void open_entrant(entrant *e, const product_shape *shape, int32_t n_tokens) {
    e->device = open_cpu(e->layer);
    product_create(&e->product, e->device, (run_options){.n_threads = 1}, e->type, shape);
    if (e->has_map)
        e->map = random_column_map(e->device, shape->n_cols);
    for (int32_t i = 0; e->has_map && i < e->product.n_ops; i++)
        e->product.ops[i].linear.products[0].map = &e->map;
    product_bind(&e->bound, &e->product, n_tokens);
}

static void close_entrant(entrant *e) {
    product_unbind(&e->bound);
    product_release(&e->product);
    e->device->release(e->device, e->map.packed);
    e->device->close(e->device);
}

static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void print_entrant(const entrant *e, const entrant *first, int32_t n_rounds) {
    double seconds[MAX_ROUNDS], ratios[MAX_ROUNDS];
    for (int32_t round = 0; round < n_rounds; round++) {
        seconds[round] = e->seconds[round];
        ratios[round] = first->seconds[round] / e->seconds[round];
    }
    const double typical = median(seconds, (size_t)n_rounds), ratio = median(ratios, (size_t)n_rounds);
    const op_cost *cost = &e->bound.cost;
    printf("%-6s %-4s %-10s %7.1f GMAC/s %5.1f GB/s   ratio %.3f (quartiles %.3f, %.3f)\n", e->type->name,
           e->has_map ? "+map" : "", e->device->name, giga_macs(cost) / typical, 1e-9 * cost->bytes / typical,
           ratio, ratios[n_rounds / 4], ratios[3 * n_rounds / 4]);
}

static int32_t number_up_to(const char *text, int32_t most) {
    const long number = strtol(text, NULL, 10);
    return number > 0 && number <= most ? (int32_t)number : 0;
}

static int compare(char **argv, int n_entrants) {
    static entrant entrants[MAX_ENTRANTS];
    const product_shape shape = {NULL, number_up_to(argv[2], 1 << 20), {number_up_to(argv[1], 1 << 20)}};
    const int32_t n_tokens = number_up_to(argv[3], MAX_TOKENS), n_rounds = number_up_to(argv[4], MAX_ROUNDS);
    if (!shape.n_cols || !shape.n_rows[0] || !n_tokens || !n_rounds)
        return EXIT_USAGE;
    for (int i = 0; i < n_entrants; i++)
        if (!parse_entrant(&entrants[i], argv[FIRST_ENTRANT + i]) ||
            shape.n_cols % entrants[i].type->block_size != 0)
            return EXIT_USAGE;

    for (int i = 0; i < n_entrants; i++)
        open_entrant(&entrants[i], &shape, n_tokens);
    for (int32_t round = 0; round < n_rounds; round++) {
        for (entrant *e = entrants; e < entrants + n_entrants; e++) {
            const double start = thread_seconds();
            product_run(&e->bound);
            e->seconds[round] = thread_seconds() - start;
        }
    }
    for (int i = 0; i < n_entrants; i++) {
        print_entrant(&entrants[i], &entrants[0], n_rounds);
        close_entrant(&entrants[i]);
    }
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    const int n_entrants = argc - FIRST_ENTRANT;
    const int status = n_entrants > 0 && n_entrants <= MAX_ENTRANTS ? compare(argv, n_entrants) : EXIT_USAGE;
    if (status == EXIT_USAGE)
        fputs(usage, stderr);
    return status;
}
