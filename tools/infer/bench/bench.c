/* infer bench: tokens per second, in llama-bench's terms, alone or against a llama-bench. */
#include "bench.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "../output.h"
#include "base/memory.h"
#include "common/model_file.h"

enum {
    DEFAULT_STEP_TOKENS = 512,
    WARM_UP_GEN_TOKENS = 4
};

#define FIELD(name) offsetof(benchmark, name)

static const flag bench_flags[] = {
    {"-p --n-prompt", "N,...", "prompt tokens to time; 0 skips it (default: 512)", FLAG_LIST,
     FIELD(prompt_flags)},
    {"-n --n-gen", "N,...", "generated tokens to time; 0 skips it (default: 128)", FLAG_LIST,
     FIELD(gen_flags)},
    {"-d --n-depth", "N,...", "tokens already in the context (default: 0)", FLAG_LIST, FIELD(depth_flags)},
    {"-r --repetitions", "N", "timed runs of each test (default: 5)", FLAG_INT, FIELD(n_runs), 1, MAX_RUNS},
    {"-np --parallel", "N", "sequences at once; the tokens of all count", FLAG_INT, FIELD(n_parallel), 1,
     4096},
    {"-o --output", "md|json|jsonl", "a table, an array, or one object a line", FLAG_CHOICE, FIELD(format)},
    {"--no-warmup", NULL, "skip the untimed first run", FLAG_SWITCH, FIELD(no_warm_up)},
    {"--profile", NULL, "show the time of each op, and its share of the machine's limits", FLAG_SWITCH,
     FIELD(shows_profile)},
    {"--peer", "PATH", "also run this llama-bench, turn and turn about; may be repeated", FLAG_LIST,
     FIELD(peer_programs)},
    {"--peer-arg", "WORD", "pass one more argument to the peer named last; may be repeated", FLAG_LIST,
     FIELD(peer_arguments)},
    {NULL},
};

/* ---- What to run ---- */

static infer_status parse_counts(number_list *out, const flag_list *given, const char *name,
                                 const char *fallback, infer_error *error) {
    for (size_t i = 0; i < given->n_items; i++)
        TRY(input_parse_numbers(out, given->items[i], name, error));
    return given->n_items > 0 ? INFER_OK : input_parse_numbers(out, fallback, name, error);
}

static infer_status add_work(benchmark *b, workload work, infer_error *error) {
    if (work.n_prompt == 0 && work.n_gen == 0)
        return INFER_OK;
    if (!infer_reserve(NULL, &b->works, &b->work_capacity, b->n_works + 1, sizeof *b->works))
        return FAIL_MEMORY(error, "the tests");
    work.n_sequences = work.n_prompt > 0 && work.n_depth > 0 ? 1 : b->n_parallel;
    b->works[b->n_works++] = work;
    return INFER_OK;
}

static infer_status list_works(benchmark *b, infer_error *error) {
    TRY(parse_counts(&b->prompts, &b->prompt_flags, "-p", "512", error));
    TRY(parse_counts(&b->gens, &b->gen_flags, "-n", "128", error));
    TRY(parse_counts(&b->depths, &b->depth_flags, "-d", "0", error));
    for (size_t d = 0; d < b->depths.n_items; d++) {
        int32_t depth = b->depths.items[d];
        for (size_t i = 0; i < b->prompts.n_items; i++)
            TRY(add_work(b, (workload){.n_prompt = b->prompts.items[i], .n_depth = depth}, error));
        for (size_t i = 0; i < b->gens.n_items; i++)
            TRY(add_work(b, (workload){.n_gen = b->gens.items[i], .n_depth = depth}, error));
    }
    if (b->n_works == 0)
        return FAIL(error, INFER_ERROR_ARGUMENT, "nothing to measure: -p and -n are both 0");
    return INFER_OK;
}

/* Unless generating or a depth is asked for, an embedding model or a reranker does its own work. */
static infer_status choose_output(model_flags *model, benchmark *b, infer_error *error) {
    for (size_t i = 0; i < b->n_works; i++)
        if (b->works[i].n_depth > 0 || (b->works[i].n_gen > 0 && b->gen_flags.n_items > 0))
            return INFER_OK;
    TRY(command_locate_model(model, error));
    const infer_output usual = infer_usual_output(model->path, &model->overrides);
    if (usual == INFER_OUTPUT_LOGITS || b->works[0].n_prompt == 0)
        return INFER_OK;
    model->output = usual;
    size_t n_kept = 0;
    for (size_t i = 0; i < b->n_works; i++)
        if (b->works[i].n_prompt > 0)
            b->works[n_kept++] = b->works[i];
    b->n_works = n_kept;
    return INFER_OK;
}

/* As in llama-bench, the context is as long as the tests need, whatever the model was trained for. */
static infer_status size_engine(model_flags *model, const benchmark *b, infer_error *error) {
    const bool embeds = model->output != INFER_OUTPUT_LOGITS;
    if (model->max_step_tokens == 0) {
        model->max_step_tokens = b->n_parallel > DEFAULT_STEP_TOKENS ? b->n_parallel : DEFAULT_STEP_TOKENS;
        for (size_t i = 0; embeds && i < b->n_works; i++)
            if (b->works[i].n_prompt > model->max_step_tokens)
                model->max_step_tokens = b->works[i].n_prompt;
    }
    if (model->max_step_tokens < b->n_parallel)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "-b %d is too low for --parallel %d, which needs a token each", model->max_step_tokens,
                    b->n_parallel);
    int64_t needed = 0, limit = model->context_length > 0 ? model->context_length : INT32_MAX;
    for (size_t i = 0; i < b->n_works; i++) {
        int64_t context = workload_context(b->works[i], model->max_step_tokens, embeds);
        needed = context > needed ? context : needed;
    }
    if (needed > limit)
        return FAIL(error, INFER_ERROR_CONTEXT,
                    "the tests need a context of %lld tokens, and the limit is %lld", (long long)needed,
                    (long long)limit);
    if (model->context_length == 0)
        model->context_length = (int32_t)needed;
    return INFER_OK;
}

/* ---- Running it ---- */

static int compare_doubles(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* The two runs of a pair meet the same state of the machine, which two means do not. */
static double median_ratio(const result *r, const peer_result *theirs) {
    double ratios[MAX_RUNS];
    size_t n = (size_t)theirs->speed.count;
    for (size_t i = 0; i < n; i++)
        ratios[i] = speed_of(r->runs[i]) / theirs->speeds[i];
    qsort(ratios, n, sizeof *ratios, compare_doubles);
    return n > 0 ? (ratios[(n - 1) / 2] + ratios[n / 2]) / 2 : NAN;
}

static void name_test(char *name, size_t capacity, workload work) {
    char depth[20] = "", sequences[16] = "";
    if (work.n_depth > 0)
        snprintf(depth, sizeof depth, " @ d%d", work.n_depth);
    if (work.n_sequences > 1)
        snprintf(sequences, sizeof sequences, " x%d", work.n_sequences);
    snprintf(name, capacity, "%s%d%s%s", work.n_prompt > 0 ? "pp" : "tg", work.n_prompt + work.n_gen, depth,
             sequences);
}

static infer_status warm_up(const benchmark *b, workload work, infer_error *error) {
    if (work.n_gen > WARM_UP_GEN_TOKENS)
        work.n_gen = WARM_UP_GEN_TOKENS;
    timing ignored;
    return workload_run(&ignored, NULL, work, b->model, b->engine, error);
}

static infer_status run_peer(peer_result *theirs, const peer *peer, workload work, infer_error *error) {
    if (!peer_can_run(peer, work))
        return INFER_OK;
    double *speed = &theirs->speeds[theirs->speed.count];
    TRY(peer_run(speed, peer, work, error));
    series_add(&theirs->speed, *speed);
    return INFER_OK;
}

static infer_status run_test(result *r, benchmark *b, infer_error *error) {
    workload work = r->work;
    b->bar = (progress_bar){.label = r->name};
    infer_progress_update(&b->bar, 0, (uint64_t)b->n_runs);
    if (!b->no_warm_up)
        TRY(warm_up(b, work, error));
    for (int32_t i = 0; i < b->n_runs; i++) {
        infer_progress_update(&b->bar, (uint64_t)i, (uint64_t)b->n_runs);
        TRY(workload_run(&r->runs[i], has_limits(b) ? &r->profile : NULL, work, b->model, b->engine, error));
        series_add(&r->speed, speed_of(r->runs[i]));
        series_add(&r->nanoseconds, 1e9 * r->runs[i].seconds);
        for (size_t p = 0; p < b->n_peers; p++)
            TRY(run_peer(&r->peers[p], &b->peers[p], work, error));
    }
    for (size_t p = 0; p < b->n_peers; p++)
        r->peers[p].ratio = median_ratio(r, &r->peers[p]);
    return INFER_OK;
}

/* ---- The command ---- */

/* Where on the command line a flag's value stands. */
static int position_of(const char *value, char **argv) {
    int at = 0;
    while ((uintptr_t)value - (uintptr_t)argv[at] > strlen(argv[at]))
        at++;
    return at;
}

/* A --peer-arg belongs to the last --peer before it, or else to the first. */
static infer_status list_peers(benchmark *b, infer_error *error) {
    const flag_list *programs = &b->peer_programs, *arguments = &b->peer_arguments;
    if (programs->n_items == 0 && arguments->n_items > 0)
        return FAIL(error, INFER_ERROR_ARGUMENT, "--peer-arg needs --peer");
    if (programs->n_items > 0 && b->n_parallel > 1)
        return FAIL(error, INFER_ERROR_ARGUMENT, "llama-bench runs one sequence; drop --parallel or --peer");
    if (programs->n_items > MAX_PEERS)
        return FAIL(error, INFER_ERROR_ARGUMENT, "--peer can be given at most %d times", MAX_PEERS);
    b->n_peers = programs->n_items;
    for (size_t p = 0, next = 0; p < b->n_peers; p++) {
        const size_t first = next;
        const int end = p + 1 < b->n_peers ? position_of(programs->items[p + 1], b->argv) : INT_MAX;
        while (next < arguments->n_items && position_of(arguments->items[next], b->argv) < end)
            next++;
        b->peers[p] =
            (peer){programs->items[p], next > first ? &arguments->items[first] : NULL, next - first};
        TRY(peer_probe(&b->peers[p], error));
    }
    return INFER_OK;
}

/* The timings are worth having without them. */
static infer_status measure_limits(benchmark *b, infer_error *error) {
    while (infer_model_get_device(b->model, b->n_devices))
        b->n_devices++;
    if (!(b->limits = infer_alloc(NULL, b->n_devices, sizeof *b->limits)))
        return FAIL_MEMORY(error, "the limits");
    for (size_t d = 0; d < b->n_devices; d++) {
        const infer_device_info *device = infer_model_get_device(b->model, d);
        infer_peak_rates peak = {sizeof peak};
        infer_error failure;
        b->limits[d] = (device_rates){device->name, {sizeof peak, NAN, NAN, NAN}};
        if (!*device->work)
            continue;
        if (infer_engine_measure_peak_rates(&peak, b->engine, d, &failure) == INFER_OK)
            b->limits[d].peak = peak;
        else
            output_note("%s; the limits are left out", failure.message);
    }
    return INFER_OK;
}

static infer_status run_and_report(benchmark *b, const model_flags *model, size_t index, infer_error *error) {
    result r = {.work = b->works[index]};
    r.work.adapters = &model->adapters;
    name_test(r.name, sizeof r.name, r.work);
    infer_status status = run_test(&r, b, error);
    infer_progress_end(&b->bar);
    if (status == INFER_OK && index == 0 && has_limits(b))
        status = measure_limits(b, error);
    if (status == INFER_OK)
        status = bench_report(&r, b, model, index, error);
    profile_release(&r.profile);
    return status;
}

static infer_status run_benchmark(void *state, model_flags *model, infer_error *error) {
    benchmark *b = state;
    TRY(list_works(b, error));
    if (b->peer_programs.n_items > 0 && model->adapters.count > 0)
        return FAIL(error, INFER_ERROR_ARGUMENT, "llama-bench runs no adapters; drop --lora or --peer");
    TRY(list_peers(b, error));
    TRY(choose_output(model, b, error));
    TRY(size_engine(model, b, error));
    TRY(command_load_model(&b->model, model, 0, error));
    infer_engine_options options = command_engine_options(model);
    options.max_running = b->n_parallel;
    TRY(infer_engine_create(&b->engine, b->model, &options, error));
    for (size_t p = 0; p < b->n_peers; p++) {
        b->peers[p].model_path = model->path;
        b->peers[p].n_threads = infer_engine_get_stats(b->engine)->n_threads;
    }

    b->rows = json_array();
    for (size_t i = 0; i < b->n_works; i++)
        TRY(run_and_report(b, model, i, error));
    return INFER_OK;
}

int bench_main(int argc, char **argv) {
    benchmark b = {.n_runs = 5, .n_parallel = 1, .format = "md", .argv = argv};
    const command bench = {
        .name = "infer bench",
        .synopsis = "-m FILE [-p 512] [-n 128] [flags]",
        .about = "Measures how fast prompts are read (pp) and text is generated (tg), on random tokens.",
        .groups = {{"Tests", bench_flags, &b}},
        .run = run_benchmark,
    };
    int exit_status = command_main(&bench, argc, argv);
    json_decref(b.rows);
    infer_engine_free(b.engine);
    infer_model_free(b.model);
    infer_release(NULL, b.limits);
    infer_release(NULL, b.works);
    infer_release(NULL, b.depths.items);
    infer_release(NULL, b.gens.items);
    infer_release(NULL, b.prompts.items);
    return exit_status;
}
