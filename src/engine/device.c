#include "engine/device.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/memory.h"
#include "base/plugin.h"
#include "base/str.h"
#include "cpu/cpu.h"
#include "cuda/plugin.h"

enum {
    MAX_SPARE_BYTES = 512 << 20,
    MAX_ORDINAL = 9999
};

static void *allocate_host(void *allocator, size_t n_bytes, size_t alignment) {
    return infer_alloc_aligned(allocator, n_bytes, alignment);
}

static void release_host(void *allocator, void *memory) {
    infer_release(allocator, memory);
}

void infer_devices_log(const device_set *devices, infer_log_level level, const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (devices->log)
        devices->log(devices->user, level, message);
}

static void log_warning(const void *devices, const char *message) {
    infer_devices_log(devices, INFER_LOG_WARNING, "%s", message);
}

/* ---- The CPU ---- */

static infer_status fail_on_isa(const char *isa, infer_error *error) {
    char names[128] = "";
    for (const cpu_layer *layer = infer_cpu_layers(); layer->name; layer++)
        infer_text_append(names, sizeof names, "%s%s", *names ? ", " : "", layer->name);
    return FAIL(error, INFER_ERROR_ARGUMENT, "unknown instruction set \"%s\"; choose from %s", isa, names);
}

infer_status infer_devices_open_cpu(device_set *devices, const infer_model_options *options,
                                    const infer_allocator *allocator, infer_error *error) {
    devices->memory = (host_memory){allocate_host, release_host, (void *)allocator};
    devices->log = options->log;
    devices->user = options->user;
    layer_request request = {infer_cpu_layers(), infer_cpu_features(), .warn = log_warning, .user = devices};
    request.first_choice = infer_cpu_choose_layer(request.layers, request.features, options->isa);
    if (!request.first_choice)
        return fail_on_isa(options->isa, error);
    backend *cpu = infer_cpu_open_checked(&request, devices->memory);
    if (!cpu)
        return FAIL_MEMORY(error, "the CPU backend");
    devices->all[devices->count++] = (compute_device){cpu, "CPU"};
    return INFER_OK;
}

/* ---- Names of GPUs ---- */

typedef struct gpu_list {
    int32_t ordinals[MAX_GPUS];
    int32_t count;
} gpu_list;

/* "CUDA1", "cuda:1", "1", or "cuda" for the first; else -1. */
static int32_t parse_ordinal(str name) {
    if (!str_take_any_case(&name, "cuda") && (name.length == 0 || name.data[0] == ':'))
        return -1;
    int32_t ordinal = 0;
    for (size_t i = name.length > 1 && name.data[0] == ':'; i < name.length; i++) {
        if (name.data[i] < '0' || name.data[i] > '9' || ordinal > MAX_ORDINAL / 10)
            return -1;
        ordinal = 10 * ordinal + name.data[i] - '0';
    }
    return ordinal;
}

static infer_status add_name(gpu_list *list, str name, infer_error *error) {
    if (str_is_any_case(name, "none") || str_is_any_case(name, "cpu")) /* the CPU always takes what is left */
        return INFER_OK;
    const int32_t ordinal = parse_ordinal(name);
    if (ordinal < 0)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "unknown device \"%.*s\"; give a list such as CUDA0,CUDA1, or none", STR_ARGS(name));
    for (int32_t i = 0; i < list->count; i++)
        if (list->ordinals[i] == ordinal)
            return FAIL(error, INFER_ERROR_ARGUMENT, "the device CUDA%d is named twice", ordinal);
    if (list->count == MAX_GPUS)
        return FAIL(error, INFER_ERROR_ARGUMENT, "at most %d GPUs can be used", MAX_GPUS);
    list->ordinals[list->count++] = ordinal;
    return INFER_OK;
}

static infer_status parse_names(gpu_list *out, const char *names, infer_error *error) {
    for (const char *rest = names;; rest++) {
        rest += strspn(rest, " ");
        str name = {rest, strcspn(rest, ",")};
        rest += name.length;
        while (name.length > 0 && name.data[name.length - 1] == ' ')
            name.length--;
        TRY(add_name(out, name, error));
        if (!*rest)
            return INFER_OK;
    }
}

infer_status infer_devices_check_names(const char *names, infer_error *error) {
    return names ? parse_names(&(gpu_list){0}, names, error) : INFER_OK;
}

bool infer_devices_names_gpu(const char *names) {
    gpu_list named = {0};
    return names && parse_names(&named, names, NULL) == INFER_OK && named.count > 0;
}

/* ---- The GPUs ---- */

/* INFER_ERROR_UNSUPPORTED is the ordinary lack of a plug-in, a driver or a GPU. */
static infer_status find_gpus(const cuda_plugin **plugin, int32_t *count, infer_error *error) {
    const void *symbol;
    TRY(infer_plugin_open(&symbol, "libinfer-cuda.so", "nvcc", "INFER_CUDA_PLUGIN", CUDA_PLUGIN_SYMBOL,
                          error));
    *plugin = symbol;
    if ((*plugin)->version != CUDA_PLUGIN_VERSION)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "the CUDA plug-in has version %u, and this library needs %d; install both from one build",
                    (*plugin)->version, CUDA_PLUGIN_VERSION);
    const device_fault fault = (*plugin)->count_devices(count);
    if (fault || *count == 0)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s", fault ? fault : "no GPU was found");
    return INFER_OK;
}

static device_fault open_gpu(device_set *devices, const cuda_plugin *plugin, int32_t ordinal,
                             bool checks_kernels) {
    const cuda_request request = {ordinal,      devices->memory,
                                  ALL_FAMILIES, checks_kernels ? devices->all[0].backend : NULL,
                                  log_warning,  devices};
    backend *gpu;
    const device_fault fault = plugin->open(&gpu, &request);
    if (fault)
        return fault;
    const uint64_t eighth = gpu->free_bytes(gpu) / 8;
    compute_device *added = &devices->all[devices->count++];
    *added = (compute_device){gpu, .spare_bytes = eighth < MAX_SPARE_BYTES ? eighth : MAX_SPARE_BYTES};
    snprintf(added->name, sizeof added->name, "CUDA%d", ordinal);
    return NULL;
}

static void open_all(device_set *devices, bool checks_kernels) {
    const cuda_plugin *plugin;
    int32_t n_present;
    infer_error absence;
    if (find_gpus(&plugin, &n_present, &absence) != INFER_OK) {
        infer_devices_log(devices,
                          absence.status == INFER_ERROR_UNSUPPORTED ? INFER_LOG_INFO : INFER_LOG_WARNING,
                          "no GPU is used: %s", absence.message);
        return;
    }
    for (int32_t ordinal = 0; ordinal < n_present && devices->count < MAX_DEVICES; ordinal++) {
        const device_fault fault = open_gpu(devices, plugin, ordinal, checks_kernels);
        if (fault)
            infer_devices_log(devices, INFER_LOG_WARNING, "CUDA%d is not used: %s", ordinal, fault);
    }
}

static infer_status fail_on_gpu(int32_t ordinal, const char *reason, infer_error *error) {
    return FAIL(error, INFER_ERROR_DEVICE, "cannot use CUDA%d: %s", ordinal, reason);
}

static infer_status open_named(device_set *devices, const gpu_list *named, bool checks_kernels,
                               infer_error *error) {
    const cuda_plugin *plugin;
    int32_t n_present;
    infer_error absence;
    if (find_gpus(&plugin, &n_present, &absence) != INFER_OK)
        return fail_on_gpu(named->ordinals[0], absence.message, error);
    for (const int32_t *ordinal = named->ordinals; ordinal < named->ordinals + named->count; ordinal++) {
        if (*ordinal >= n_present)
            return FAIL(error, INFER_ERROR_DEVICE, "cannot use CUDA%d: the last GPU here is CUDA%d", *ordinal,
                        n_present - 1);
        const device_fault fault = open_gpu(devices, plugin, *ordinal, checks_kernels);
        if (fault)
            return fail_on_gpu(*ordinal, fault, error);
    }
    return INFER_OK;
}

infer_status infer_devices_open_gpus(device_set *devices, const char *names, bool checks_kernels,
                                     infer_error *error) {
    gpu_list named = {0};
    if (names)
        TRY(parse_names(&named, names, error));
    else
        open_all(devices, checks_kernels);
    return named.count > 0 ? open_named(devices, &named, checks_kernels, error) : INFER_OK;
}

void infer_devices_close_one(device_set *devices, int32_t index) {
    compute_device *device = &devices->all[index];
    device->backend->close(device->backend);
    memmove(device, device + 1, (size_t)(--devices->count - index) * sizeof *device);
}

void infer_devices_close(device_set *devices) {
    while (devices->count > 0)
        infer_devices_close_one(devices, devices->count - 1);
}
