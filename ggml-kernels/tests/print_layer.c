/* Prints the layer that a model would get on this processor, after any warnings. */
#include <stdio.h>

#include "rig.h"

static void print_warning(const void *user, const char *message) {
    (void)user;
    puts(message);
}

int main(void) {
    const layer_request request = {infer_cpu_layers(), infer_cpu_features(), cpu_best_layer(NULL),
                                   print_warning};
    backend *device = infer_cpu_open_checked(&request, system_memory());
    if (!device)
        return 1;
    puts(device->name);
    device->close(device);
    return 0;
}
