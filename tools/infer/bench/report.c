/* A benchmark's results, as a table or as llama-bench's JSON. */
#include <stdio.h>

#include "../output.h"
#include "bench.h"
#include "common/process.h"

/* The peer against which the ratio is lowest, or the first if none has run. */
static const peer_result *fastest_peer(const result *r, const benchmark *b) {
    const peer_result *fastest = r->peers;
    for (const peer_result *theirs = r->peers; theirs < r->peers + b->n_peers; theirs++)
        if (theirs->speed.count > 0 && (fastest->speed.count == 0 || theirs->ratio < fastest->ratio))
            fastest = theirs;
    return fastest;
}

/* NaN for a prompt, which bandwidth does not bound. */
static double bandwidth_share(const result *r, const benchmark *b) {
    double seconds = 1e-9 * r->nanoseconds.mean * b->n_runs;
    return r->work.n_gen > 0 ? profile_reading_seconds(&r->profile, b->limits) / seconds : NAN;
}

/* ---- As a table ---- */

static void print_setting(const benchmark *b, const model_flags *model) {
    const infer_model_info *info = infer_model_get_info(b->model);
    output_escaped(str_from(model->path));
    printf(": %s, kernels %s, threads %d\n", infer_size_text(info->weight_bytes).text, info->kernel_layer,
           info->n_threads);
    if (model->adapters.count > 0)
        printf("adapters: %zu, shared out among the sequences\n", model->adapters.count);
    if (info->n_gpu_layers > 0)
        printf("runs on %s\n", info->placement);
    for (const device_rates *d = b->limits; d && d < b->limits + b->n_devices; d++)
        if (d->peak.bytes_per_second > 0)
            printf("limits%s%s: %.1f GB/s from memory, %.0f GMAC/s in integers, %.0f GMAC/s in floats\n",
                   b->n_devices > 1 ? " of " : "", b->n_devices > 1 ? d->name : "",
                   1e-9 * d->peak.bytes_per_second, 1e-9 * d->peak.integer_macs_per_second,
                   1e-9 * d->peak.float_macs_per_second);
    for (size_t p = 0; p < b->n_peers; p++) {
        printf("peer %zu: ", p + 1);
        output_escaped(str_from(b->peers[p].program));
        for (size_t i = 0; i < b->peers[p].n_arguments; i++) {
            putchar(' ');
            output_escaped(str_from(b->peers[p].arguments[i]));
        }
        putchar('\n');
    }
}

static void print_table_head(const benchmark *b) {
    printf("\n| test                 |                t/s |");
    for (size_t p = 0; p < b->n_peers; p++)
        printf("         peer %zu t/s | ratio |", p + 1);
    printf("%s\n| -------------------- | -----------------: |", has_limits(b) ? " bandwidth |" : "");
    for (size_t p = 0; p < b->n_peers; p++)
        printf(" -----------------: | ----: |");
    puts(has_limits(b) ? " --------: |" : "");
}

static void print_speed_cell(const series *speed) {
    printf(" %9.2f ± %6.2f |", speed->mean, series_stddev(speed));
}

static void print_table_row(const result *r, const benchmark *b) {
    printf("| %-20s |", r->name);
    print_speed_cell(&r->speed);
    for (const peer_result *theirs = r->peers; theirs < r->peers + b->n_peers; theirs++) {
        if (theirs->speed.count > 0) {
            print_speed_cell(&theirs->speed);
            printf(" %5.2f |", theirs->ratio);
        } else {
            printf(" %18s | %5s |", "-", "-");
        }
    }
    if (has_limits(b) && isfinite(bandwidth_share(r, b)))
        printf(" %8.0f%% |", 100 * bandwidth_share(r, b));
    else if (has_limits(b))
        printf(" %9s |", "-");
    putchar('\n');
}

/* ---- As JSON ---- */

static void add_peer_fields(json_t **object, const peer_result *theirs) {
    json_t *samples = json_array();
    for (int64_t i = 0; i < theirs->speed.count; i++)
        output_json_append(&samples, output_json_number(theirs->speeds[i]));
    bool has_run = theirs->speed.count > 0;
    output_json_set(object, "peer_avg_ts", output_json_number(has_run ? theirs->speed.mean : NAN));
    output_json_set(object, "peer_stddev_ts",
                    output_json_number(has_run ? series_stddev(&theirs->speed) : NAN));
    output_json_set(object, "peer_samples_ts", samples);
    output_json_set(object, "ratio", output_json_number(theirs->ratio));
}

static json_t *json_peers(const result *r, const benchmark *b) {
    json_t *peers = json_array();
    for (size_t p = 0; p < b->n_peers; p++) {
        json_t *object = json_object(), *words = json_array();
        output_json_append(&words, output_json_string(str_from(b->peers[p].program)));
        for (size_t i = 0; i < b->peers[p].n_arguments; i++)
            output_json_append(&words, output_json_string(str_from(b->peers[p].arguments[i])));
        output_json_set(&object, "command", words);
        add_peer_fields(&object, &r->peers[p]);
        output_json_append(&peers, object);
    }
    return peers;
}

/* The rates are those of the last device, which has the output. */
static void add_limit_fields(json_t **row, const result *r, const benchmark *b) {
    const infer_peak_rates *peak = &b->limits[b->n_devices - 1].peak;
    output_json_set(row, "integer_gmacs", output_json_number(1e-9 * peak->integer_macs_per_second));
    output_json_set(row, "float_gmacs", output_json_number(1e-9 * peak->float_macs_per_second));
    output_json_set(row, "bandwidth_gbs", output_json_number(1e-9 * peak->bytes_per_second));
    output_json_set(row, "bandwidth_share", output_json_number(bandwidth_share(r, b)));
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
    json_t *row = json_pack("{ss ss so so so sI sI si si si si si si si si so sI sI so so so so}",
                            "backends", info->n_gpu_layers > 0 ? "CUDA" : "CPU",
                            "kernel_layer", info->kernel_layer,
                            "placement", output_json_string(str_from(info->placement)),
                            "model_filename", output_json_string(str_from(model->path)),
                            "model_type", output_json_string(str_from(info->architecture)),
                            "model_size", (json_int_t)info->weight_bytes,
                            "model_n_params", (json_int_t)info->n_parameters,
                            "n_gpu_layers", info->n_gpu_layers,
                            "n_batch", stats->max_step_tokens,
                            "n_ubatch", stats->max_step_tokens,
                            "n_threads", stats->n_threads,
                            "n_parallel", r->work.n_sequences,
                            "n_prompt", r->work.n_prompt,
                            "n_gen", r->work.n_gen,
                            "n_depth", r->work.n_depth,
                            "mlp_sparsity", output_json_number(model->mlp_sparsity),
                            "avg_ns", (json_int_t)llround(r->nanoseconds.mean),
                            "stddev_ns", (json_int_t)llround(series_stddev(&r->nanoseconds)),
                            "avg_ts", output_json_number(r->speed.mean),
                            "stddev_ts", output_json_number(series_stddev(&r->speed)),
                            "samples_ns", samples_ns,
                            "samples_ts", samples_ts);
    // clang-format on
    if (b->n_peers > 0) {
        add_peer_fields(&row, fastest_peer(r, b));
        output_json_set(&row, "peers", json_peers(r, b));
    }
    if (has_limits(b))
        add_limit_fields(&row, r, b);
    if (b->shows_profile)
        output_json_set(&row, "profile", profile_json(&r->profile, b->limits));
    return row;
}

/* An array is printed whole at the end, so that a failure leaves no half of one. */
infer_status bench_report(const result *r, benchmark *b, const model_flags *model, size_t index,
                          infer_error *error) {
    if (strcmp(b->format, "jsonl") == 0)
        return output_json(json_row(r, b, model), error);
    if (strcmp(b->format, "json") == 0) {
        output_json_append(&b->rows, json_row(r, b, model));
        return index + 1 == b->n_works ? output_json(json_incref(b->rows), error) : INFER_OK;
    }
    if (index == 0)
        print_setting(b, model);
    if (index == 0 || b->shows_profile)
        print_table_head(b);
    print_table_row(r, b);
    if (b->shows_profile) {
        putchar('\n');
        profile_print(&r->profile, b->limits);
    }
    return infer_flush_stdout(error);
}
