/* Opening the CPU and the GPUs. */
#ifndef INFER_ENGINE_DEVICE_H
#define INFER_ENGINE_DEVICE_H

#include "base/device.h"

/* Start from zero. It must not move while it is open. */
typedef struct device_set {
    compute_device all[MAX_DEVICES]; /* the CPU, then the GPUs in the order that they take layers */
    int32_t count;
    host_memory memory;
    infer_log_fn *log;
    void *user;
} device_set;

/* The allocator must outlive the devices. Close them even after a failure. */
infer_status infer_devices_open_cpu(device_set *devices, const infer_model_options *options,
                                    const infer_allocator *allocator, infer_error *error);

/* Whether a list as in infer_model_options is well spelled. It may be NULL. */
infer_status infer_devices_check_names(const char *names, infer_error *error);
bool infer_devices_names_gpu(const char *names);

/* Adds the GPUs in `names`, each of which must open. If that is NULL, adds
 * all that do. With `checks_kernels`, each must first agree with the CPU. */
infer_status infer_devices_open_gpus(device_set *devices, const char *names, bool checks_kernels,
                                     infer_error *error);

/* The later ones move up. */
void infer_devices_close_one(device_set *devices, int32_t index);
void infer_devices_close(device_set *devices);

void infer_devices_log(const device_set *devices, infer_log_level level, const char *format, ...)
    PRINTF_LIKE(3);

#endif
