#include "engine/fit.h"

#include <string.h>

enum {
    WHOLE = 1 << 30 /* of a GPU's room, in shares */
};

typedef struct attempt {
    int32_t n_stages; /* on the GPUs */
    int32_t context_length, n_shares;
} attempt;

/* Doubles hold any real size exactly, and the others without overflow. */
static double stage_bytes(const stage_size *stage, int32_t context_length) {
    const int32_t n_pages = (context_length + PAGE_SLOTS - 1) / PAGE_SLOTS;
    return (double)stage->weight_bytes +
           (double)stage->page_bytes * (n_pages < stage->max_pages ? n_pages : stage->max_pages);
}

double infer_fit_bytes(const fit_problem *p, int32_t n_gpu_layers, int32_t context_length) {
    double n_bytes = 0;
    for (int32_t i = p->n_stages - n_gpu_layers; i < p->n_stages; i++)
        n_bytes += stage_bytes(&p->stages[i], context_length);
    return n_bytes;
}

/* Fills the GPUs from the last one back, which succeeds if any division in order does. */
static bool fits(uint8_t *devices, const fit_problem *p, attempt a) {
    const int32_t last = p->n_stages - 1;
    const bool has_embedding = a.n_stages == p->n_stages;
    memset(devices, 0, (size_t)p->n_stages);
    int32_t device = p->n_gpus;
    double used = 0;
    for (int32_t i = last; i > 0 && i > last - a.n_stages;) {
        if (device == 0)
            return false;
        double n_bytes = stage_bytes(&p->stages[i], a.context_length);
        if (i == 1 && has_embedding) /* it goes with the first layer */
            n_bytes += (double)(p->stages[0].weight_bytes - (device == devices[last] ? p->tied_bytes : 0));
        if (used + n_bytes <= (double)p->room[device - 1] * a.n_shares / WHOLE) {
            used += n_bytes;
            devices[i--] = (uint8_t)device;
        } else {
            used = 0;
            device--;
        }
    }
    devices[0] = has_embedding ? devices[1] : 0;
    return true;
}

/* Moves one of the attempt's fields, at which it fits, as far toward `goal` as it still does. */
static void push(uint8_t *devices, const fit_problem *p, attempt *a, int32_t *field, int32_t goal) {
    int32_t reached = *field, beyond = goal + (goal < reached ? -1 : 1);
    while (beyond - reached > 1 || reached - beyond > 1) {
        *field = reached + (beyond - reached) / 2;
        *(fits(devices, p, *a) ? &reached : &beyond) = *field;
    }
    *field = reached;
}

fit_result infer_fit(uint8_t *devices, const fit_problem *p) {
    const int32_t n_layers = p->n_stages - 1;
    attempt a = {0, p->min_context, WHOLE};
    push(devices, p, &a, &a.n_stages, p->max_gpu_layers < n_layers ? p->max_gpu_layers : p->n_stages);
    push(devices, p, &a, &a.context_length, p->max_context);
    push(devices, p, &a, &a.n_shares, 1);
    fits(devices, p, a);
    return (fit_result){a.n_stages < n_layers ? a.n_stages : n_layers, a.context_length};
}
