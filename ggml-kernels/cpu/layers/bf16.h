/* Activations rounded to BF16. The instructions round to nearest even and take subnormals for zero. */
#ifndef INFER_CPU_LAYERS_BF16_H
#define INFER_CPU_LAYERS_BF16_H

enum {
    GROUP_PAIRS = GROUP_COLS / 2, /* each is a line of the panel, and a word of the activations */
    BF16_GROUP_BYTES = GROUP_PAIRS * LINE_BYTES,
    BF16_INPUT_BYTES = GROUP_COLS * 2,
    BF16_CHUNK_COLS = 512 /* 16 KB of the panel, which needs no expanding */
};

/* Pads with zeros to a whole group. */
static float prepare_bf16(void *out, const panel_layout *layout, const float *x, int32_t n) {
    (void)layout;
    for (uint8_t *group = out; n > 0; group += BF16_INPUT_BYTES, x += GROUP_COLS, n -= GROUP_COLS) {
        const vec first = vec_load_upto(x, n);
        const vec second = n > LANES ? vec_load_upto(x + LANES, n - LANES) : (vec){0};
        store_bytes(group, (uvec)_mm512_cvtne2ps_pbh(second, first));
    }
    return 1;
}

#endif
