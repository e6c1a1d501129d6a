/* quantize IN OUT TYPE: the command line. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "common/convert/mix.h"
#include "common/process.h"
#include "quantize/adapter.h"
#include "quantize/drop.h"
#include "quantize/sparse_types.h"
#include "quantize/steps.h"

enum {
    MAX_THREADS = 1024,
    MAPPED_BLOCK_BYTES = 1 << 20
};

static const flag type_flags[] = {
    {"--imatrix", "FILE",
     "an importance matrix, in either of llama-imatrix's formats, to lose less at the same size", FLAG_TEXT,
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

static const flag budget_flags[] = {
    {"--size", "SIZE", "the largest size of OUT, as in 4GB, 700MB or 7.5GiB", FLAG_TEXT,
     offsetof(settings, size)},
    {"--bpw", "BITS", "or else the most bits per weight, on average", FLAG_FLOAT,
     offsetof(settings, budget.bits_per_weight), 1, 32},
    {"--own-types", NULL, "also choose among infer's own types, which llama.cpp cannot run", FLAG_SWITCH,
     offsetof(settings, budget.allows_own_types)},
    {NULL},
};

static const flag prune_flags[] = {
    {"--prune", "SHARE|2:4|keep",
     "set a share of the weights to zero, from 0 to 1, or 2 in every 4, and leave them out; keep leaves "
     "out the zeros that IN has",
     FLAG_TEXT, offsetof(settings, prune)},
    {"--prune-format", "bitmask|blocks",
     "single weights of all layers' matrices (the default for Q8_0, F16 and BF16), "
     "or tiles of the MLPs (for Q4_0 or Q8_0)",
     FLAG_CHOICE, offsetof(settings, prune_format)},
    {NULL},
};

static const flag drop_flags[] = {
    {"--drop", "LIST", "leave these sublayers out, as in attn.3,ffn.7-9; may be repeated", FLAG_LIST,
     offsetof(settings, dropped_names)},
    {"--drop-attention", "N",
     "leave out the N attention sublayers that their weights rank lowest (Gate-Norm)", FLAG_INT,
     offsetof(settings, n_dropped_attention), 0, MAX_LAYERS},
    {"--drop-kl", "LIMIT",
     "leave out the sublayers that matter least to --calib's text, up to this KL divergence", FLAG_FLOAT,
     offsetof(settings, drop_limit), 0, 100},
    {NULL},
};

static const flag text_flags[] = {
    {"--calib", "TEXT", "a text file to run the model on, so that rounding errors cancel where they matter",
     FLAG_TEXT, offsetof(settings, convert.calibration_text)},
    {"--calib-tokens", "N", "how many of its tokens to use (default: 32768)", FLAG_INT,
     offsetof(settings, calibration_tokens), 1, INT32_MAX},
    {"--eval", "TEXT", "a text file on which to compare OUT with IN (default: the rest of --calib's)",
     FLAG_TEXT, offsetof(settings, convert.evaluation_text)},
    {"--eval-tokens", "N", "how many of its tokens to use (default: 8192); 0 skips the comparison", FLAG_INT,
     offsetof(settings, evaluation_tokens), 0, INT32_MAX},
    {"--save-imatrix", "FILE",
     "write the importance matrix of --calib's tokens for llama-quantize; OUT and TYPE may be left out",
     FLAG_TEXT, offsetof(settings, imatrix_out)},
    {NULL},
};

static const flag adapter_flags[] = {
    {"--lora", "FOLDER", "write PEFT's adapter as a GGUF adapter for the GGUF model IN; leave out TYPE",
     FLAG_TEXT, offsetof(settings, adapter)},
    {NULL},
};

static const flag run_flags[] = {
    {"--dry-run", NULL, "list each tensor's type and size, and write nothing; OUT may be left out",
     FLAG_SWITCH, offsetof(settings, dry_run)},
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
    "        or auto, the best mix for --size or --bpw;\n"
    "        Q3_K, Q4_K and Q5_K stand for the _M mixes, and MXFP4 for MXFP4_MOE";

static int check_text_flags(const settings *s, const flag_command *command) {
    const char *calibration = s->convert.calibration_text, *evaluation = s->convert.evaluation_text;
    if (!calibration && (s->imatrix_out || s->calibration_tokens != NOT_GIVEN))
        return infer_usage_error(command, "%s needs --calib TEXT",
                                 s->imatrix_out ? "--save-imatrix" : "--calib-tokens");
    if (!calibration && !evaluation && s->evaluation_tokens > 0)
        return infer_usage_error(command, "--eval-tokens needs --eval TEXT or --calib TEXT");
    if (calibration && evaluation && strcmp(calibration, "-") == 0 && strcmp(evaluation, "-") == 0)
        return infer_usage_error(command, "only one of --calib and --eval can read stdin");
    if (s->imatrix_out && s->dry_run)
        return infer_usage_error(command, "--dry-run writes nothing, so it cannot go with --save-imatrix");
    return FLAGS_PARSED;
}

static int check_drop_flags(const settings *s, const flag_command *command) {
    infer_error error;
    for (size_t i = 0; i < s->dropped_names.n_items; i++)
        if (infer_drop_named(NULL, s->dropped_names.items[i], &error) != INFER_OK)
            return infer_usage_error(command, "%s", error.message);
    if (s->drop_limit != NOT_GIVEN && !s->convert.calibration_text)
        return infer_usage_error(command, "--drop-kl needs --calib TEXT");
    if (drops_sublayers(s) && !s->convert.type)
        return infer_usage_error(command, "dropping sublayers needs OUT and TYPE");
    return FLAGS_PARSED;
}

static int read_arguments(settings *s, const flag_command *command) {
    const char *const *arguments = command->positionals.items;
    size_t n_arguments = command->positionals.n_items;
    if (s->imatrix_out && n_arguments == 1) {
        s->in = arguments[0];
        return s->convert.evaluation_text ? infer_usage_error(command, "--eval needs OUT and TYPE")
                                          : FLAGS_PARSED;
    }
    bool omits_out = s->dry_run && n_arguments == 2;
    if (n_arguments < 3 && !omits_out)
        return infer_usage_error(command,
                                 "expected IN OUT TYPE, as in: quantize model.gguf small.gguf Q4_K_M");
    s->in = arguments[0];
    s->out = s->dry_run ? NULL : arguments[1];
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

static int read_budget(settings *s, const flag_command *command) {
    const bool has_bits = s->budget.bits_per_weight > 0;
    if (!infer_mix_is_automatic(s->convert.type)) {
        const char *given = s->size                      ? "--size"
                            : has_bits                   ? "--bpw"
                            : s->budget.allows_own_types ? "--own-types"
                                                         : NULL;
        return given ? infer_usage_error(command, "%s needs the type auto", given) : FLAGS_PARSED;
    }
    if (has_bits == (s->size != NULL))
        return infer_usage_error(command, "auto needs either --size or --bpw, as in --size 4GB or --bpw 3.5");
    if (s->convert.pure)
        return infer_usage_error(command, "auto chooses a mix, so it cannot go with --pure");
    if (s->size && !infer_budget_parse_size(&s->budget.file_bytes, s->size))
        return infer_usage_error(command, "--size expects a size such as 4GB, 700MB or 7.5GiB, not \"%s\"",
                                 s->size);
    return FLAGS_PARSED;
}

static int read_pruning(settings *s, const flag_command *command) {
    pruning *p = &s->convert.pruning;
    if (!s->prune)
        return s->prune_format ? infer_usage_error(command, "--prune-format needs --prune") : FLAGS_PARSED;
    if (!infer_prune_parse(p, s->prune))
        return infer_usage_error(command, "--prune expects a share from 0 to 1, 2:4 or keep, not \"%s\"",
                                 s->prune);
    if (!s->convert.type)
        return infer_usage_error(command, "--prune needs OUT and TYPE");
    if (s->prune_format)
        p->kind = strcmp(s->prune_format, "blocks") == 0 ? SPARSE_BLOCKS : SPARSE_BITMASK;
    infer_error error;
    if (infer_sparse_types_check(&s->convert, &error) != INFER_OK)
        return infer_usage_error(command, "%s", error.message);
    return FLAGS_PARSED;
}

/* No other flag applies, so the command line has just the flag, with or without "=", and two paths. */
static int read_adapter_arguments(settings *s, const flag_command *command, int argc) {
    if (command->positionals.n_items != 2 || argc > 5 || s->dry_run)
        return infer_usage_error(
            command, "expected only IN and OUT, as in: quantize --lora FOLDER model.gguf adapter.gguf");
    s->in = command->positionals.items[0];
    s->out = command->positionals.items[1];
    return FLAGS_PARSED;
}

static int read_model_arguments(settings *s, const flag_command *command) {
    int status = check_text_flags(s, command);
    if (status == FLAGS_PARSED)
        status = read_arguments(s, command);
    if (status == FLAGS_PARSED)
        status = read_budget(s, command);
    if (status == FLAGS_PARSED)
        status = read_pruning(s, command);
    return status == FLAGS_PARSED ? check_drop_flags(s, command) : status;
}

static int run(const settings *s) {
    infer_error error;
    const infer_status status =
        s->adapter ? infer_convert_adapter(s->out, s->adapter, s->in, &error) : infer_quantize(s, &error);
    if (status == INFER_OK)
        return EXIT_SUCCESS;
    fprintf(stderr, "quantize: %s\n", error.message);
    return EXIT_FAILURE;
}

/* Left alone, glibc serves ever larger blocks from its heap. There an op's aligned weights do not fit the
 * hole that the last op's left, so memory would grow with the model's depth. */
static void keep_large_blocks_off_the_heap(void) {
#ifdef M_MMAP_THRESHOLD
    mallopt(M_MMAP_THRESHOLD, MAPPED_BLOCK_BYTES);
#endif
}

int main(int argc, char **argv) {
    infer_process_start();
    keep_large_blocks_off_the_heap();
    settings s = {.calibration_tokens = NOT_GIVEN, .evaluation_tokens = NOT_GIVEN, .drop_limit = NOT_GIVEN};
    const flag_group groups[] = {{"Types", type_flags, &s},
                                 {"The type auto", budget_flags, &s},
                                 {"Pruning, which llama.cpp cannot run", prune_flags, &s},
                                 {"Dropping sublayers, which llama.cpp cannot run", drop_flags, &s},
                                 {"Texts", text_flags, &s},
                                 {"Adapters", adapter_flags, &s},
                                 {"Running", run_flags, &s},
                                 {"Downloading", hub_flags, &s.hub}};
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
        status = s.adapter ? read_adapter_arguments(&s, &command, argc) : read_model_arguments(&s, &command);
    if (status == FLAGS_PARSED)
        status = run(&s);
    infer_flags_release(&command);
    return status;
}
