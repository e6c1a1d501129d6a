/* infer inspect: what a file holds and what running it would take. It reads only the header, and describes a
 * file that cannot be run as far as it can. */
#include <inttypes.h>
#include <stdio.h>

#include "base/memory.h"
#include "base/utf8.h"
#include "command.h"
#include "common/progress.h"
#include "engine/plan.h"
#include "output.h"

enum {
    /* Longer values are cut: vocabularies in both forms, and strings in the table. */
    TABLE_ITEMS = 8,
    TABLE_STRING_BYTES = 60,
    JSON_ITEMS = 1024
};

typedef struct totals {
    const type_info *type; /* NULL for the whole file */
    size_t n_tensors;
    uint64_t n_parameters, n_bytes;
} totals;

typedef struct inspection {
    bool json;

    const model_flags *flags;
    gguf_file *file;
    totals all;
    totals *types; /* in order of appearance */
    size_t n_types, type_capacity;
    model_plan plan;
    infer_error obstacle; /* its status is INFER_OK if the file can run, and then the plan is set */
} inspection;

static const flag inspect_flags[] = {
    {"--json", NULL, "print one JSON object", FLAG_SWITCH, offsetof(inspection, json)},
    {NULL},
};

/* ---- The facts ---- */

static void add_tensor(totals *sum, const gguf_tensor *tensor) {
    sum->n_tensors++;
    sum->n_parameters +=
        (uint64_t)(tensor->shape[0] * tensor->shape[1] * tensor->shape[2] * tensor->shape[3]);
    sum->n_bytes += tensor->n_bytes;
}

static infer_status add_up_tensors(inspection *s, infer_error *error) {
    for (size_t i = 0; i < s->file->n_tensors; i++) {
        const gguf_tensor *tensor = &s->file->tensors[i];
        size_t t = 0;
        while (t < s->n_types && s->types[t].type != tensor->type)
            t++;
        if (t == s->n_types) {
            if (!infer_reserve(NULL, &s->types, &s->type_capacity, t + 1, sizeof *s->types))
                return FAIL_MEMORY(error, "the tensor types");
            s->types[s->n_types++].type = tensor->type;
        }
        add_tensor(&s->types[t], tensor);
        add_tensor(&s->all, tensor);
    }
    return INFER_OK;
}

static double bits_per_weight(const totals *sum) {
    return sum->n_parameters > 0 ? 8.0 * (double)sum->n_bytes / (double)sum->n_parameters : 0;
}

static uint64_t needed_bytes(const memory_plan *plan) {
    return plan->packed_bytes + plan->mapped_bytes + plan->step_bytes + plan->cache_bytes;
}

static const char *output_name(const model_plan *plan) {
    static const char *const names[] = {[INFER_OUTPUT_LOGITS] = "logits",
                                        [INFER_OUTPUT_EMBEDDINGS] = "embeddings",
                                        [INFER_OUTPUT_SCORES] = "scores"};
    return names[plan->info.output];
}

static const char *kernel_for(const inspection *s, const type_info *type) {
    const char *layer = s->obstacle.status == INFER_OK ? s->plan.info.kernel_layer : s->flags->isa;
    return infer_plan_kernel(type, layer, command_engine_options(s->flags).activation_bits);
}

static const char *gpu_kernel_for(const inspection *s, const type_info *type) {
    return s->obstacle.status == INFER_OK ? infer_plan_gpu_kernel(&s->plan, type) : NULL;
}

/* Empty if the key is absent or holds something else. */
static str string_or_empty(const gguf_file *file, const char *key) {
    str value = str_from("");
    infer_gguf_get_string(&value, file, key, NULL);
    return value;
}

/* ---- As text ---- */

static void pad(int n_printed, int width) {
    printf("%*s", n_printed < width ? width - n_printed : 1, "");
}

static void print_string(str text, size_t max_bytes) {
    size_t length = text.length < max_bytes ? text.length : max_bytes;
    for (int i = 0; i < 3 && length < text.length && utf8_is_continuation(text.data[length]); i++)
        length++; /* to the end of the character */
    putchar('"');
    output_escaped((str){text.data, length});
    putchar('"');
    if (length < text.length)
        printf("... (%zu bytes)", text.length);
}

static void print_item(const gguf_entry *entry, size_t index) {
    int64_t integer;
    double real;
    if (entry->type == GGUF_STRING)
        print_string(entry->strings[index], TABLE_STRING_BYTES);
    else if (!infer_gguf_item_int(&integer, entry, index))
        printf("%.7g", infer_gguf_item_float(&real, entry, index) ? real : 0);
    else if (entry->type == GGUF_BOOL)
        fputs(integer ? "true" : "false", stdout);
    else
        printf("%" PRId64, integer);
}

static void print_value(const gguf_entry *entry) {
    if (!entry->is_array) {
        print_item(entry, 0);
        return;
    }
    size_t n_shown = entry->n_items > TABLE_ITEMS ? TABLE_ITEMS / 2 : entry->n_items;
    putchar('[');
    for (size_t i = 0; i < n_shown; i++) {
        fputs(i > 0 ? ", " : "", stdout);
        print_item(entry, i);
    }
    if (n_shown < entry->n_items)
        printf(", ...] (%zu items)", entry->n_items);
    else
        putchar(']');
}

static void print_metadata(const gguf_file *file) {
    puts("Metadata");
    for (size_t i = 0; i < file->n_entries; i++) {
        fputs("  ", stdout);
        pad(output_escaped(file->entries[i].key), 44);
        print_value(&file->entries[i]);
        putchar('\n');
    }
}

static void print_tensors(const gguf_file *file) {
    puts("\nTensors (row length first)");
    for (size_t i = 0; i < file->n_tensors; i++) {
        const gguf_tensor *tensor = &file->tensors[i];
        fputs("  ", stdout);
        pad(output_escaped(str_from(tensor->name)), 44);
        printf("%-14s", tensor->type->name);
        int width = 0;
        for (int32_t d = 0; d < tensor->n_dims; d++)
            width += printf("%s%" PRId64, d > 0 ? " x " : "", tensor->shape[d]);
        pad(width, 22);
        printf("%10s\n", infer_size_text(tensor->n_bytes).text);
    }
}

static void print_types(const inspection *s) {
    printf("\n%-16s%7s%15s%11s%7s  kernel\n", "Types", "tensors", "parameters", "size", "bits");
    for (size_t i = 0; i < s->n_types; i++) {
        const totals *sum = &s->types[i];
        const char *kernel = kernel_for(s, sum->type), *gpu_kernel = gpu_kernel_for(s, sum->type);
        printf("  %-14s%7zu%15" PRIu64 "%11s%7.2f  %s%s%s\n", sum->type->name, sum->n_tensors,
               sum->n_parameters, infer_size_text(sum->n_bytes).text, bits_per_weight(sum),
               kernel ? kernel : "none", gpu_kernel ? "; on the GPU: " : "", gpu_kernel ? gpu_kernel : "");
    }
}

static void print_fact(const char *name, str value) {
    printf("  %-17s", name);
    output_escaped(value);
    putchar('\n');
}

static void print_memory(const memory_plan *plan, int32_t context_length) {
    printf("  packed weights %10s\n", infer_size_text(plan->packed_bytes).text);
    printf("  mapped weights %10s\n", infer_size_text(plan->mapped_bytes).text);
    printf("  workspace      %10s  at most\n", infer_size_text(plan->step_bytes).text);
    printf("  cache          %10s  once all %d tokens are in use; it grows by %s a token\n",
           infer_size_text(plan->cache_bytes).text, context_length,
           infer_size_text(plan->cache_bytes_per_token).text);
    printf("  total          %10s\n", infer_size_text(needed_bytes(plan)).text);
}

static void print_summary(const inspection *s) {
    puts("\nSummary");
    print_fact("file", str_from(s->flags->path));
    print_fact("name", string_or_empty(s->file, "general.name"));
    print_fact("architecture", string_or_empty(s->file, "general.architecture"));
    printf("  size             %s in %d file%s, GGUF version %u\n", infer_size_text(s->file->file_bytes).text,
           s->file->n_parts, s->file->n_parts == 1 ? "" : "s", s->file->version);
    printf("  parameters       %" PRIu64 " in %zu tensors\n", s->all.n_parameters, s->all.n_tensors);
    printf("  bits per weight  %.2f\n", bits_per_weight(&s->all));
    if (s->obstacle.status != INFER_OK) {
        print_fact("cannot run", str_from(s->obstacle.message));
        return;
    }
    const model_plan *plan = &s->plan;
    printf("  output           %s, of %d values\n", output_name(plan), plan->info.output_width);
    print_fact("kernel layer", str_from(plan->info.kernel_layer));
    print_fact("runs on", str_from(plan->info.placement));
    if (plan->four_bit_share > 0)
        printf("  activations      4 bits in %.1f%% of the layers' multiply-adds\n",
               100 * plan->four_bit_share);
    for (int32_t d = 0; d < plan->placement.devices.count; d++) {
        const infer_device_info *device = &plan->placement.infos[d];
        if (!*device->work)
            continue;
        printf("\nMemory needed on %s%s\n", d == 0 ? "the " : "", device->name);
        print_memory(&plan->memory[d], plan->info.context_length);
    }
}

/* The summary comes last, where it is still on the screen. */
static void print_inspection(const inspection *s) {
    print_metadata(s->file);
    if (s->file->n_tensors > 0) {
        print_tensors(s->file);
        print_types(s);
    }
    print_summary(s);
}

/* ---- As JSON ---- */

static json_t *item_json(const gguf_entry *entry, size_t index) {
    int64_t integer;
    double real;
    if (entry->type == GGUF_STRING)
        return output_json_string(entry->strings[index]);
    if (infer_gguf_item_int(&integer, entry, index))
        return entry->type == GGUF_BOOL ? json_boolean(integer) : json_integer(integer);
    return infer_gguf_item_float(&real, entry, index) ? output_json_number(real) : json_null();
}

static json_t *value_json(const gguf_entry *entry) {
    if (!entry->is_array)
        return item_json(entry, 0);
    bool is_cut = entry->n_items > JSON_ITEMS;
    json_t *items = json_array();
    for (size_t i = 0; i < (is_cut ? TABLE_ITEMS : entry->n_items); i++)
        output_json_append(&items, item_json(entry, i));
    return is_cut ? json_pack("{sI so}", "n_items", (json_int_t)entry->n_items, "first_items", items) : items;
}

static json_t *metadata_json(const gguf_file *file) {
    json_t *object = json_object();
    for (size_t i = 0; i < file->n_entries; i++) {
        json_t *key = output_json_string(file->entries[i].key);
        output_json_set(&object, json_string_value(key), value_json(&file->entries[i]));
        json_decref(key);
    }
    return object;
}

static json_t *tensors_json(const gguf_file *file) {
    json_t *array = json_array();
    for (size_t i = 0; i < file->n_tensors; i++) {
        const gguf_tensor *tensor = &file->tensors[i];
        json_t *shape = json_array();
        for (int32_t d = 0; d < tensor->n_dims; d++)
            output_json_append(&shape, json_integer(tensor->shape[d]));
        output_json_append(
            &array, json_pack("{so ss so sI}", "name", output_json_string(str_from(tensor->name)), "type",
                              tensor->type->name, "shape", shape, "bytes", (json_int_t)tensor->n_bytes));
    }
    return array;
}

// clang-format off
static json_t *types_json(const inspection *s) {
    json_t *array = json_array();
    for (size_t i = 0; i < s->n_types; i++) {
        const totals *sum = &s->types[i];
        output_json_append(&array, json_pack("{ss sI sI sI sf ss? ss?}",
                                             "type", sum->type->name,
                                             "n_tensors", (json_int_t)sum->n_tensors,
                                             "n_parameters", (json_int_t)sum->n_parameters,
                                             "bytes", (json_int_t)sum->n_bytes,
                                             "bits_per_weight", bits_per_weight(sum),
                                             "kernel", kernel_for(s, sum->type),
                                             "gpu_kernel", gpu_kernel_for(s, sum->type)));
    }
    return array;
}

static json_t *memory_json(const memory_plan *plan, int32_t context_length) {
    return json_pack("{sI sI sI sI sI si sI}",
                     "packed_bytes", (json_int_t)plan->packed_bytes,
                     "mapped_bytes", (json_int_t)plan->mapped_bytes,
                     "workspace_bytes", (json_int_t)plan->step_bytes,
                     "cache_bytes", (json_int_t)plan->cache_bytes,
                     "cache_bytes_per_token", (json_int_t)plan->cache_bytes_per_token,
                     "context_length", context_length,
                     "total_bytes", (json_int_t)needed_bytes(plan));
}

static json_t *devices_json(const model_plan *plan) {
    json_t *array = json_array();
    for (int32_t d = 0; d < plan->placement.devices.count; d++) {
        const infer_device_info *device = &plan->placement.infos[d];
        output_json_append(&array, json_pack("{ss so ss si si so}",
                                             "name", device->name,
                                             "description", output_json_string(str_from(device->description)),
                                             "work", device->work,
                                             "first_layer", device->first_layer,
                                             "n_layers", device->n_layers,
                                             "memory", memory_json(&plan->memory[d], plan->info.context_length)));
    }
    return array;
}

static json_t *inspection_json(const inspection *s) {
    bool runs = s->obstacle.status == INFER_OK;
    return json_pack("{so so so sI si sI sI sI sf ss? ss? si ss? si sf so so so so so}",
                     "file", output_json_string(str_from(s->flags->path)),
                     "name", output_json_string(string_or_empty(s->file, "general.name")),
                     "architecture", output_json_string(string_or_empty(s->file, "general.architecture")),
                     "version", (json_int_t)s->file->version,
                     "n_parts", s->file->n_parts,
                     "file_bytes", (json_int_t)s->file->file_bytes,
                     "n_parameters", (json_int_t)s->all.n_parameters,
                     "weight_bytes", (json_int_t)s->all.n_bytes,
                     "bits_per_weight", bits_per_weight(&s->all),
                     "cannot_run", runs ? NULL : s->obstacle.message,
                     "output", runs ? output_name(&s->plan) : NULL,
                     "output_width", s->plan.info.output_width,
                     "kernel_layer", runs ? s->plan.info.kernel_layer : NULL,
                     "n_gpu_layers", s->plan.info.n_gpu_layers,
                     "four_bit_share", s->plan.four_bit_share,
                     "devices", runs ? devices_json(&s->plan) : json_null(),
                     "memory", runs ? memory_json(&s->plan.total, s->plan.info.context_length) : json_null(),
                     "types", types_json(s),
                     "metadata", metadata_json(s->file),
                     "tensors", tensors_json(s->file));
}
// clang-format on

/* ---- The command ---- */

static infer_status inspect(void *state, model_flags *model, infer_error *error) {
    inspection *s = state;
    s->flags = model;
    if (model->mpi.is_on)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "inspect plans for one process; drop --mpi, and divide by the ranks");
    TRY(command_locate_model(model, error));
    const gguf_options file_options = {.overrides = model->overrides.items,
                                       .n_overrides = model->overrides.n_items};
    TRY(infer_gguf_open(&s->file, model->path, &file_options, error));
    TRY(add_up_tensors(s, error));

    const infer_engine_options engine = command_engine_options(model);
    infer_model_options options = command_model_options(model, &engine);
    options.output = INFER_OUTPUT_DEFAULT;
    infer_status status = infer_plan_model(&s->plan, s->file, &options, error);
    if (status == INFER_ERROR_ARGUMENT)
        return status;
    if (status != INFER_OK)
        s->obstacle = *error;
    if (s->json)
        return output_json(inspection_json(s), error);
    print_inspection(s);
    return INFER_OK;
}

int inspect_main(int argc, char **argv) {
    inspection s = {0};
    const command inspect_command = {
        .name = "infer inspect",
        .synopsis = "FILE [--json] [flags]",
        .about = "Prints a file's metadata and tensors, and where it would run, in what memory and on which "
                 "kernels.",
        .groups = {{"Output", inspect_flags, &s}},
        .takes_model_argument = true,
        .run = inspect,
    };
    int exit_status = command_main(&inspect_command, argc, argv);
    infer_release(NULL, s.types);
    infer_plan_release(&s.plan);
    infer_gguf_close(s.file);
    return exit_status;
}
