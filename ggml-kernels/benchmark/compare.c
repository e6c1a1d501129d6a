/* Compares types and layers on one product, or on an MLP. They take turns, and a lone thread is timed by its
 * own clock, so its ratios hold on a busy machine too. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "cpu/cpu.h"
#include "product.h"

static const char usage[] =
    "usage: bench_compare [--mlp] [-t THREADS] ROWS COLUMNS TOKENS ROUNDS TYPE[+pairs][+map][:LAYER]...\n";

enum {
    N_NUMBERS = 4, /* among the arguments, before the entrants */
    MAX_SHAPES = 2,
    MAX_ENTRANTS = 32,
    MAX_ROUNDS = 1000,
    MAX_TOKENS = 4096,
    MAX_THREADS = 1024,
    EXIT_USAGE = 2
};

typedef struct contest {
    product_shape shapes[MAX_SHAPES];
    int32_t n_shapes, n_tokens, n_rounds, n_threads;
} contest;

typedef struct entrant {
    const type_info *type;
    const cpu_layer *layer;
    bool has_map, is_in_pairs;
    backend *device;
    op_weight maps[MAX_SHAPES];
    timed_product products[MAX_SHAPES];
    bound_product bound[MAX_SHAPES];
    double seconds[MAX_ROUNDS];
} entrant;

/* Ends the text at the mark, and returns what followed it, or NULL. */
static char *cut_at(char *text, const char *mark) {
    char *found = strstr(text, mark);
    if (found)
        *found = '\0';
    return found ? found + strlen(mark) : NULL;
}

static bool parse_entrant(entrant *e, char *text, const contest *c) {
    e->layer = cpu_best_layer(cut_at(text, ":"));
    e->has_map = cut_at(text, "+map");
    e->is_in_pairs = cut_at(text, "+pairs");
    e->type = infer_type_named(text);
    for (int32_t s = 0; e->type && s < c->n_shapes; s++)
        if (c->shapes[s].n_cols % e->type->block_size != 0)
            return false;
    return e->type && e->type->is_supported && e->layer;
}

static void open_entrant(entrant *e, const contest *c) {
    e->device = open_cpu(e->layer);
    for (int32_t s = 0; s < c->n_shapes; s++) {
        timed_product *p = &e->products[s];
        product_shape shape = c->shapes[s];
        shape.is_in_pairs = e->is_in_pairs;
        product_create(p, e->device, (run_options){.n_threads = c->n_threads}, e->type, &shape);
        if (e->has_map)
            e->maps[s] = random_column_map(e->device, shape.n_cols);
        for (op *node = p->ops; e->has_map && node < p->ops + p->n_ops; node++)
            for (int32_t i = 0; i < node->linear.n_products; i++)
                node->linear.products[i].map = &e->maps[s];
        product_bind(&e->bound[s], p, c->n_tokens);
    }
}

static void close_entrant(entrant *e, const contest *c) {
    for (int32_t s = 0; s < c->n_shapes; s++) {
        product_unbind(&e->bound[s]);
        product_release(&e->products[s]);
        e->device->release(e->device, e->maps[s].packed);
    }
    e->device->close(e->device);
}

static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static double time_entrant(entrant *e, const contest *c) {
    const double start = thread_seconds();
    double wall_seconds = 0;
    for (int32_t s = 0; s < c->n_shapes; s++)
        wall_seconds += product_run(&e->bound[s]);
    return c->n_threads == 1 ? thread_seconds() - start : wall_seconds;
}

static void print_entrant(const entrant *e, const entrant *first, const contest *c) {
    const int32_t n_rounds = c->n_rounds;
    double seconds[MAX_ROUNDS], ratios[MAX_ROUNDS], gmacs = 0, n_bytes = 0;
    for (int32_t round = 0; round < n_rounds; round++) {
        seconds[round] = e->seconds[round];
        ratios[round] = first->seconds[round] / e->seconds[round];
    }
    for (int32_t s = 0; s < c->n_shapes; s++) {
        gmacs += giga_macs(&e->bound[s].cost);
        n_bytes += e->bound[s].cost.bytes;
    }
    const double typical = median(seconds, (size_t)n_rounds), ratio = median(ratios, (size_t)n_rounds);
    char name[64];
    snprintf(name, sizeof name, "%s%s%s", e->type->name, e->is_in_pairs ? "+pairs" : "",
             e->has_map ? "+map" : "");
    printf("%-18s %-10s %6.1f MB %7.1f GMAC/s %5.1f GB/s   ratio %.3f (quartiles %.3f, %.3f)\n", name,
           e->device->name, 1e-6 * n_bytes, gmacs / typical, 1e-9 * n_bytes / typical, ratio,
           ratios[n_rounds / 4], ratios[3 * n_rounds / 4]);
}

static int compare(const contest *c, char **texts, int n_entrants) {
    static entrant entrants[MAX_ENTRANTS];
    for (int i = 0; i < n_entrants; i++)
        if (!parse_entrant(&entrants[i], texts[i], c))
            return EXIT_USAGE;
    for (int i = 0; i < n_entrants; i++)
        open_entrant(&entrants[i], c);
    for (int32_t round = 0; round < c->n_rounds; round++)
        for (entrant *e = entrants; e < entrants + n_entrants; e++)
            e->seconds[round] = time_entrant(e, c);
    for (int i = 0; i < n_entrants; i++) {
        print_entrant(&entrants[i], &entrants[0], c);
        close_entrant(&entrants[i], c);
    }
    return EXIT_SUCCESS;
}

static int32_t number_up_to(const char *text, int32_t most) {
    const long number = strtol(text, NULL, 10);
    return number > 0 && number <= most ? (int32_t)number : 0;
}

static int parse_and_compare(char **args, char **end) {
    const bool is_mlp = args < end && strcmp(*args, "--mlp") == 0;
    args += is_mlp;
    const bool has_threads = end - args > 1 && strcmp(*args, "-t") == 0;
    const int32_t n_threads = has_threads ? number_up_to(args[1], MAX_THREADS) : 1;
    args += has_threads ? 2 : 0;
    const int n_entrants = (int)(end - args) - N_NUMBERS;
    if (n_entrants < 1 || n_entrants > MAX_ENTRANTS)
        return EXIT_USAGE;
    const int32_t n_rows = number_up_to(args[0], 1 << 20), n_cols = number_up_to(args[1], 1 << 20);
    const contest c = {
        .shapes = {{NULL, n_cols, {n_rows, is_mlp ? n_rows : 0}, is_mlp}, {NULL, n_rows, {n_cols}}},
        .n_shapes = 1 + is_mlp,
        .n_tokens = number_up_to(args[2], MAX_TOKENS),
        .n_rounds = number_up_to(args[3], MAX_ROUNDS),
        .n_threads = n_threads};
    if (!n_rows || !n_cols || !c.n_tokens || !c.n_rounds || !n_threads)
        return EXIT_USAGE;
    return compare(&c, args + N_NUMBERS, n_entrants);
}

int main(int argc, char **argv) {
    const int status = parse_and_compare(argv + 1, argv + argc);
    if (status == EXIT_USAGE)
        fputs(usage, stderr);
    return status;
}
