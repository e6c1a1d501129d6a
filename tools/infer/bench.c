/* infer bench: tokens per second, in llama-bench's terms, alone or against a llama-bench. */
#include <stdio.h>
#include <stdlib.h>

#include "bandwidth.h"
#include "base/memory.h"
#include "command.h"
#include "common/progress.h"
#include "engine/plan.h"
#include "input.h"
#include "measure.h"
#include "output.h"
#include "peer.h"

enum {
    MAX_RUNS = 1000,
    DEFAULT_STEP_TOKENS = 512,
    WARM_UP_GEN_TOKENS = 4
};

typedef struct benchmark {
    flag_list prompt_flags, gen_flags, depth_flags, peer_arguments;
    int32_t n_runs, n_parallel;
    const char *format;
    bool no_warm_up;
    peer peer; /* its program is NULL without --peer */

    number_list prompts, gens, depths;
    workload *works;
    size_t n_works, work_capacity;
    infer_model *model;
    infer_engine *engine;
    gguf_file *file;  /* with a peer */
    double bandwidth; /* likewise; in bytes per second */
    progress_bar bar;
    json_t *rows;
} benchmark;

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
    {"--peer", "PATH", "also run this llama-bench, turn and turn about", FLAG_TEXT, FIELD(peer.program)},
    {"--peer-arg", "WORD", "pass one more argument to it; may be repeated", FLAG_LIST, FIELD(peer_arguments)},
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

/* As in llama-bench, the context is as long as the tests need, whatever the model was trained for. */
static infer_status size_engine(model_flags *model, const benchmark *b, infer_error *error) {
    if (model->max_step_tokens == 0)
        model->max_step_tokens = b->n_parallel > DEFAULT_STEP_TOKENS ? b->n_parallel : DEFAULT_STEP_TOKENS;
    if (model->max_step_tokens < b->n_parallel)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "-b %d is too low for --parallel %d, which needs a token each", model->max_step_tokens,
                    b->n_parallel);
    int64_t needed = 0, limit = model->context_length > 0 ? model->context_length : INT32_MAX;
    for (size_t i = 0; i < b->n_works; i++) {
        int64_t context = workload_context(b->works[i], model->max_step_tokens);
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

typedef struct result {
    workload work;
    char name[64];
    timing runs[MAX_RUNS];
    double peer_speeds[MAX_RUNS];
    series speed, nanoseconds, peer_speed;
    double ratio;           /* NaN without a peer's figures */
    double bandwidth_share; /* NaN too for a prompt */
} result;

static double speed_of(timing run) {
    return (double)run.n_tokens / run.seconds;
}

static int compare_doubles(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* The two runs of a pair meet the same state of the machine, which two means do not. */
static double median_ratio(const result *r) {
    double ratios[MAX_RUNS];
    size_t n = (size_t)r->peer_speed.count;
    for (size_t i = 0; i < n; i++)
        ratios[i] = speed_of(r->runs[i]) / r->peer_speeds[i];
    qsort(ratios, n, sizeof *ratios, compare_doubles);
    return n > 0 ? (ratios[(n - 1) / 2] + ratios[n / 2]) / 2 : NAN;
}

/* What one decode step reads of the weights: of an embedding table only a row, unless the table is the output
 * matrix too, and of the experts only those in use. */
static double weight_bytes_per_token(const gguf_file *file, const char *architecture) {
    char key[128];
    snprintf(key, sizeof key, "%s.expert_used_count", architecture);
    int32_t n_used = 0;
    infer_gguf_get_int(&n_used, file, key, 0, INT32_MAX, NULL);
    bool is_tied = !infer_gguf_find_tensor(file, "output.weight");

    double n_bytes = 0;
    for (size_t i = 0; i < file->n_tensors; i++) {
        const gguf_tensor *tensor = &file->tensors[i];
        double share = 1;
        if (strstr(tensor->name, "_exps."))
            share = (double)n_used / (double)tensor->shape[tensor->n_dims - 1];
        else if (strstr(tensor->name, "_embd.") &&
                 !(is_tied && strcmp(tensor->name, "token_embd.weight") == 0))
            share = 1 / (double)tensor->shape[1];
        n_bytes += share * (double)tensor->n_bytes;
    }
    return n_bytes;
}

/* A decode step reads the weights, and the cache as it stands on average: half way through the test. */
static infer_status find_bandwidth_share(result *r, const benchmark *b, const model_flags *model,
                                         infer_error *error) {
    infer_model_options options = command_model_options(model);
    options.context_length = r->work.n_depth + (r->work.n_gen + 1) / 2;
    model_plan plan;
    TRY(infer_plan_model(&plan, b->file, &options, error));
    double weight_bytes = weight_bytes_per_token(b->file, infer_model_get_info(b->model)->architecture);
    r->bandwidth_share = (weight_bytes + (double)plan.cache_bytes) * r->speed.mean / b->bandwidth;
    return INFER_OK;
}

static infer_status warm_up(const benchmark *b, workload work, infer_error *error) {
    if (work.n_gen > WARM_UP_GEN_TOKENS)
        work.n_gen = WARM_UP_GEN_TOKENS;
    timing ignored;
    return workload_run(&ignored, work, b->model, b->engine, error);
}

static infer_status run_test(result *r, benchmark *b, const model_flags *model, infer_error *error) {
    workload work = r->work;
    b->bar = (progress_bar){.label = r->name};
    infer_progress_update(&b->bar, 0, (uint64_t)b->n_runs);
    if (!b->no_warm_up)
        TRY(warm_up(b, work, error));
    for (int32_t i = 0; i < b->n_runs; i++) {
        infer_progress_update(&b->bar, (uint64_t)i, (uint64_t)b->n_runs);
        TRY(workload_run(&r->runs[i], work, b->model, b->engine, error));
        series_add(&r->speed, speed_of(r->runs[i]));
        series_add(&r->nanoseconds, 1e9 * r->runs[i].seconds);
        if (b->peer.program && peer_can_run(&b->peer, work)) {
            TRY(peer_run(&r->peer_speeds[i], &b->peer, work, error));
            series_add(&r->peer_speed, r->peer_speeds[i]);
        }
    }
    r->ratio = median_ratio(r);
    r->bandwidth_share = NAN;
    return b->peer.program && work.n_gen > 0 ? find_bandwidth_share(r, b, model, error) : INFER_OK;
}

/* ---- Reporting it ---- */

static void name_test(char *name, size_t capacity, workload work) {
    char depth[20] = "", sequences[16] = "";
    if (work.n_depth > 0)
        snprintf(depth, sizeof depth, " @ d%d", work.n_depth);
    if (work.n_sequences > 1)
        snprintf(sequences, sizeof sequences, " x%d", work.n_sequences);
    snprintf(name, capacity, "%s%d%s%s", work.n_prompt > 0 ? "pp" : "tg", work.n_prompt + work.n_gen, depth,
             sequences);
}

static void print_table_head(const benchmark *b, const model_flags *model) {
    const infer_model_info *info = infer_model_get_info(b->model);
    output_escaped(str_from(model->path));
    printf(": %s, kernels %s, threads %d", infer_size_text(info->weight_bytes).text, info->kernel_layer,
           info->n_threads);
    if (b->peer.program)
        printf(", memory reads %.1f GB/s", b->bandwidth / 1e9);
    printf("\n\n| test                 |                t/s |%s\n",
           b->peer.program ? "           peer t/s | ratio | bandwidth |" : "");
    printf("| -------------------- | -----------------: |%s\n",
           b->peer.program ? " -----------------: | ----: | --------: |" : "");
}

static void print_speed_cell(const series *speed) {
    printf(" %9.2f ± %6.2f |", speed->mean, series_stddev(speed));
}

static void print_table_row(const result *r, const benchmark *b) {
    printf("| %-20s |", r->name);
    print_speed_cell(&r->speed);
    if (b->peer.program) {
        if (r->peer_speed.count > 0) {
            print_speed_cell(&r->peer_speed);
            printf(" %5.2f |", r->ratio);
        } else {
            printf(" %18s | %5s |", "-", "-");
        }
        if (isnan(r->bandwidth_share))
            printf(" %9s |", "-");
        else
            printf(" %8.0f%% |", 100 * r->bandwidth_share);
    }
    putchar('\n');
}

static void add_peer_fields(json_t **row, const result *r, const benchmark *b) {
    json_t *samples = json_array();
    for (int64_t i = 0; i < r->peer_speed.count; i++)
        output_json_append(&samples, output_json_number(r->peer_speeds[i]));
    bool has_run = r->peer_speed.count > 0;
    output_json_set(row, "peer_avg_ts", output_json_number(has_run ? r->peer_speed.mean : NAN));
    output_json_set(row, "peer_stddev_ts", output_json_number(has_run ? series_stddev(&r->peer_speed) : NAN));
    output_json_set(row, "peer_samples_ts", samples);
    output_json_set(row, "ratio", output_json_number(r->ratio));
    output_json_set(row, "bandwidth_gbs", output_json_number(b->bandwidth / 1e9));
    output_json_set(row, "bandwidth_share", output_json_number(r->bandwidth_share));
}

/* Where llama-bench has a field for the same thing, this is its name. */
static json_t *json_row(const result *r, const benchmark *b, const model_flags *model) {
    const infer_model_info *info = infer_model_get_info(b->model);
    const infer_engine_stats *stats = infer_engine_get_stats(b->engine);
    json_t *samples_ns = json_array(), *samples_ts = json_array();
    for (int32_t i = 0; i < b->n_runs; i++) {
        output_json_append(&samples_ns, json_integer(llround(1e9 * r->runs[i].seconds)));
        output_json_append(&samples_ts, output_json_number(speed_of(r->runs[i])));
    }
    // clang-format off
    json_t *row = json_pack("{ss ss so so sI sI si si si si si si si sI sI so so so so}",
                            "backends", "CPU",
                            "kernel_layer", info->kernel_layer,
                            "model_filename", output_json_string(str_from(model->path)),
                            "model_type", output_json_string(str_from(info->architecture)),
                            "model_size", (json_int_t)info->weight_bytes,
                            "model_n_params", (json_int_t)info->n_parameters,
                            "n_batch", stats->max_step_tokens,
                            "n_ubatch", stats->max_step_tokens,
                            "n_threads", stats->n_threads,
                            "n_parallel", r->work.n_sequences,
                            "n_prompt", r->work.n_prompt,
                            "n_gen", r->work.n_gen,
                            "n_depth", r->work.n_depth,
                            "avg_ns", (json_int_t)llround(r->nanoseconds.mean),
                            "stddev_ns", (json_int_t)llround(series_stddev(&r->nanoseconds)),
                            "avg_ts", output_json_number(r->speed.mean),
                            "stddev_ts", output_json_number(series_stddev(&r->speed)),
                            "samples_ns", samples_ns,
                            "samples_ts", samples_ts);
    // clang-format on
    if (b->peer.program)
        add_peer_fields(&row, r, b);
    return row;
}

/* An array is printed whole at the end, so that a failure leaves no half of one. */
static infer_status report(const result *r, benchmark *b, const model_flags *model, size_t index,
                           infer_error *error) {
    if (strcmp(b->format, "jsonl") == 0)
        return output_json(json_row(r, b, model), error);
    if (strcmp(b->format, "json") == 0) {
        output_json_append(&b->rows, json_row(r, b, model));
        return index + 1 == b->n_works ? output_json(json_incref(b->rows), error) : INFER_OK;
    }
    if (index == 0)
        print_table_head(b, model);
    print_table_row(r, b);
    return output_flush(error);
}

/* ---- The command ---- */

static infer_status check_peer(benchmark *b, infer_error *error) {
    if (!b->peer.program)
        return b->peer_arguments.n_items ? FAIL(error, INFER_ERROR_ARGUMENT, "--peer-arg needs --peer")
                                         : INFER_OK;
    if (b->n_parallel > 1)
        return FAIL(error, INFER_ERROR_ARGUMENT, "llama-bench runs one sequence; drop --parallel or --peer");
    return peer_probe(&b->peer, error);
}

static infer_status prepare_comparison(benchmark *b, const model_flags *model, infer_error *error) {
    b->peer.arguments = b->peer_arguments.items;
    b->peer.n_arguments = b->peer_arguments.n_items;
    b->peer.model_path = model->path;
    b->peer.n_threads = infer_engine_get_stats(b->engine)->n_threads;
    TRY(command_open_file(&b->file, model, error));
    return bandwidth_measure(&b->bandwidth, b->peer.n_threads, error);
}

static infer_status run_benchmark(void *state, model_flags *model, infer_error *error) {
    benchmark *b = state;
    TRY(list_works(b, error));
    TRY(size_engine(model, b, error));
    TRY(check_peer(b, error));
    TRY(command_load_model(&b->model, model, 0, error));
    infer_engine_options options = command_engine_options(model);
    options.max_running = b->n_parallel;
    TRY(infer_engine_create(&b->engine, b->model, &options, error));
    if (b->peer.program)
        TRY(prepare_comparison(b, model, error));

    b->rows = json_array();
    for (size_t i = 0; i < b->n_works; i++) {
        result r = {.work = b->works[i]};
        name_test(r.name, sizeof r.name, r.work);
        infer_status status = run_test(&r, b, model, error);
        infer_progress_end(&b->bar);
        TRY(status);
        TRY(report(&r, b, model, i, error));
    }
    return INFER_OK;
}

int bench_main(int argc, char **argv) {
    benchmark b = {.n_runs = 5, .n_parallel = 1, .format = "md"};
    const command bench = {
        .name = "infer bench",
        .synopsis = "-m FILE [-p 512] [-n 128] [flags]",
        .about = "Measures how fast prompts are read (pp) and text is generated (tg), on random tokens.",
        .groups = {{"Tests", bench_flags, &b}},
        .run = run_benchmark,
    };
    int exit_status = command_main(&bench, argc, argv);
    json_decref(b.rows);
    infer_gguf_close(b.file);
    infer_engine_free(b.engine);
    infer_model_free(b.model);
    infer_release(NULL, b.works);
    infer_release(NULL, b.depths.items);
    infer_release(NULL, b.gens.items);
    infer_release(NULL, b.prompts.items);
    return exit_status;
}
