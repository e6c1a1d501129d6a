/* quantize IN OUT TYPE: the command line and the report. common/convert.c does the work. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "common/convert.h"
#include "common/flags.h"
#include "common/progress.h"
#include "common/resolve.h"

enum {
    MAX_THREADS = 1024,
    MAX_TYPES = 64
};

typedef struct settings {
    const char *in, *out;
    convert_options convert;
    hub_options hub;
    flag_list tensor_types;
    bool allow_requantize;
} settings;

static const flag type_flags[] = {
    {"--imatrix", "FILE",
     "an importance matrix from llama-imatrix, in either format, to lose less at the same size", FLAG_TEXT,
     offsetof(settings, convert.imatrix)},
    {"--pure", NULL, "give every matrix TYPE's own tensor type, with no mix", FLAG_SWITCH,
     offsetof(settings, convert.pure)},
    {"--tensor-type", "PATTERN=TYPE",
     "the tensor type of the matrices whose names match a regular expression, as in ffn_down=Q8_0; may be "
     "repeated, and the first match wins",
     FLAG_LIST, offsetof(settings, tensor_types)},
    {"--token-embedding-type", "TYPE", "the tensor type of the token embedding", FLAG_TEXT,
     offsetof(settings, convert.embedding_type)},
    {"--output-tensor-type", "TYPE", "the tensor type of the output matrix", FLAG_TEXT,
     offsetof(settings, convert.output_type)},
    {"--allow-requantize", NULL, "do not warn when IN is already quantized", FLAG_SWITCH,
     offsetof(settings, allow_requantize)},
    {NULL},
};

static const flag run_flags[] = {
    {"--dry-run", NULL, "list each tensor's type and size, and write nothing; OUT may be left out",
     FLAG_SWITCH, offsetof(settings, convert.dry_run)},
    {"-t --threads", "N", "threads to use (default: all cores); the file does not depend on it", FLAG_INT,
     offsetof(settings, convert.n_threads), -1, MAX_THREADS},
    {NULL},
};

static const flag hub_flags[] = {
    {"-hff --hf-file", "PATH", "the GGUF file to take from the repository", FLAG_TEXT,
     offsetof(hub_options, file)},
    {"-hft --hf-token", "TOKEN", "the access token (default: $HF_TOKEN)", FLAG_TEXT,
     offsetof(hub_options, token)},
    {"--offline", NULL, "use the download cache alone", FLAG_SWITCH, offsetof(hub_options, offline)},
    {NULL},
};

static const char about[] =
    "Writes a model as a GGUF file that infer and llama.cpp both run.\n"
    "\n"
    "  IN    a GGUF file, a Hugging Face checkpoint's folder, or a repository as USER/REPO[:QUANT]\n"
    "  OUT   the file to write; it appears whole or not at all\n"
    "  TYPE  F32 F16 BF16 Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS\n"
    "        MXFP4_MOE Q3_K_L Q3_K_M Q3_K_S Q2_K Q2_K_S TQ2_0, in any case;\n"
    "        or W4A8 W4A4 NF4 HIGGS4 HIGGS3 HIGGS2, which llama.cpp cannot run;\n"
    "        Q3_K, Q4_K and Q5_K stand for the _M mixes, and MXFP4 for MXFP4_MOE";

/* ---- The report ---- */

typedef struct tally {
    const type_info *type;
    size_t n_tensors;
    uint64_t n_bytes;
} tally;

typedef struct report {
    bool lists_tensors;
    bool may_warn_of_requantizing;
    progress_bar bar;
    uint64_t n_weights, n_bytes_in, n_bytes_out;
    tally by_type[MAX_TYPES]; /* in the order of their first use */
} report;

static void print_warning(void *user, infer_log_level level, const char *message) {
    (void)user, (void)level;
    fprintf(stderr, "quantize: warning: %s\n", message);
}

static int show_progress(void *user, float fraction) {
    return infer_progress_callback(&((report *)user)->bar, fraction);
}

static void list_tensor(const gguf_tensor *stored, const gguf_tensor *written) {
    infer_error name; /* made printable, since it comes from the file */
    infer_error_set(&name, INFER_OK, "%s", written->name);
    char shape[GGUF_MAX_DIMS * 24] = "";
    for (int i = 0, at = 0; i < written->n_dims; i++)
        at += sprintf(shape + at, "%s%" PRId64, i > 0 ? " x " : "", written->shape[i]);
    printf("%-36s %-22s %-7s -> %-7s %10s\n", name.message, shape, stored->type->name, written->type->name,
           infer_size_text(written->n_bytes).text);
}

/* To fewer than 16 bits. */
static bool is_quantized(const type_info *type) {
    return type->block_bytes < 2 * type->block_size;
}

static void count_tensor(void *user, const gguf_tensor *stored, const gguf_tensor *written) {
    report *r = user;
    size_t n_weights =
        (size_t)(written->shape[0] * written->shape[1] * written->shape[2] * written->shape[3]);
    r->n_weights += n_weights;
    r->n_bytes_in +=
        n_weights / (size_t)written->shape[0] * type_row_bytes(stored->type, (size_t)written->shape[0]);
    r->n_bytes_out += written->n_bytes;
    tally *t = r->by_type;
    while (t->type && t->type != written->type)
        t++;
    *t = (tally){written->type, t->n_tensors + 1, t->n_bytes + written->n_bytes};

    /* A checkpoint, whose codes are not `data`, has warnings of its own. */
    if (r->may_warn_of_requantizing && stored->data && is_quantized(stored->type) &&
        is_quantized(written->type) && stored->type != written->type) {
        print_warning(r, INFER_LOG_WARNING,
                      "the input is already quantized; starting from F16 or BF16 gives a better model");
        r->may_warn_of_requantizing = false;
    }
    if (r->lists_tensors)
        list_tensor(stored, written);
}

static void print_summary(const report *r, const settings *s) {
    for (const tally *t = r->by_type; t->type; t++)
        fprintf(stderr, "%-6s %5zu tensor%s %10s\n", t->type->name, t->n_tensors,
                t->n_tensors == 1 ? " " : "s", infer_size_text(t->n_bytes).text);
    fprintf(stderr, "%s: %s -> %s of weights, %.2f bits each; %s%s\n",
            infer_convert_type_named(s->convert.type), infer_size_text(r->n_bytes_in).text,
            infer_size_text(r->n_bytes_out).text, 8.0 * (double)r->n_bytes_out / (double)r->n_weights,
            s->convert.dry_run ? "nothing written" : "wrote ", s->convert.dry_run ? "" : s->out);
}

/* ---- The command ---- */

/* USER/REPO, unless it is on the disk or looks like a mistyped path, which must not start a download. */
static bool names_repository(const char *in) {
    const char *slash = strchr(in, '/');
    if (!slash || slash == in || in[0] == '.' || in[0] == '~' || slash[1] == '\0' || strchr(slash + 1, '/') ||
        str_ends_with(str_from(in), str_from(".gguf")) ||
        str_ends_with(str_from(in), str_from(".safetensors")))
        return false;
    char user[256];
    snprintf(user, sizeof user, "%.*s", (int)(slash - in), in);
    return access(user, F_OK) != 0;
}

static int read_arguments(settings *s, const flag_command *command) {
    const char *const *arguments = command->positionals.items;
    size_t n_arguments = command->positionals.n_items;
    bool omits_out = s->convert.dry_run && n_arguments == 2;
    if (n_arguments < 3 && !omits_out)
        return infer_usage_error(command,
                                 "expected IN OUT TYPE, as in: quantize model.gguf small.gguf Q4_K_M");
    s->in = arguments[0];
    s->out = omits_out ? NULL : arguments[1];
    s->convert.type = arguments[omits_out ? 1 : 2];
    s->convert.tensor_types = s->tensor_types.items;
    s->convert.n_tensor_types = s->tensor_types.n_items;
    infer_error error;
    if (infer_convert_check(&s->convert, &error) != INFER_OK)
        return infer_usage_error(command, "%s", error.message);
    int64_t n_threads = s->convert.n_threads;
    if (n_arguments == 4 && !infer_parse_int(&n_threads, arguments[3], 0, MAX_THREADS))
        return infer_usage_error(command, "expected a number of threads after TYPE, not \"%s\"",
                                 arguments[3]);
    s->convert.n_threads = (int32_t)n_threads;
    return FLAGS_PARSED;
}

static int run(const settings *s) {
    report r = {s->convert.dry_run, !s->allow_requantize, {.label = "quantizing"}};
    convert_options options = s->convert;
    options.on_tensor = count_tensor;
    options.log = print_warning;
    options.progress = show_progress;
    options.user = &r;

    infer_error error;
    char *downloaded = NULL;
    infer_status status =
        names_repository(s->in) ? infer_resolve_source(&downloaded, s->in, &s->hub, &error) : INFER_OK;
    if (status == INFER_OK)
        status = infer_convert(s->out, downloaded ? downloaded : s->in, &options, &error);
    free(downloaded);
    infer_progress_end(&r.bar);
    if (status == INFER_OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = FAIL(&error, INFER_ERROR_IO, "cannot write to standard output");
    if (status != INFER_OK) {
        fprintf(stderr, "quantize: %s\n", error.message);
        return EXIT_FAILURE;
    }
    print_summary(&r, s);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    settings s = {0};
    const flag_group groups[] = {
        {"Types", type_flags, &s}, {"Running", run_flags, &s}, {"Downloading", hub_flags, &s.hub}};
    flag_command command = {
        .name = "quantize",
        .synopsis = "[FLAGS] IN OUT TYPE [THREADS]",
        .about = about,
        .groups = groups,
        .n_groups = COUNT(groups),
        .max_positionals = 4,
    };
    int status = infer_flags_parse(&command, argc, argv);
    if (status == FLAGS_PARSED)
        status = read_arguments(&s, &command);
    if (status == FLAGS_PARSED)
        status = run(&s);
    infer_flags_release(&command);
    return status;
}
