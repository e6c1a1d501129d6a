/* One token of the gated delta rule. Columns of the state are independent, so each strip of them is read
 * twice while it is still in the first cache. */

static void delta_rule_step(const delta_step *step) {
    const int32_t key_size = step->key_size;
    const float *q = step->q, *k = step->k, decay = step->decay;
    float *state = step->state;
    for (int32_t dim = 0; dim < step->value_size; dim += STRIP, state += key_size * STRIP) {
        size_t n_bytes =
            (size_t)(step->value_size - dim < STRIP ? step->value_size - dim : STRIP) * sizeof(float);
        vec recalled[STRIP_VECS] = {0}, correction[STRIP_VECS] = {0}, out[STRIP_VECS] = {0};
        for (int32_t i = 0; i < key_size; i++)
            unrolled_for (int v = 0; v < STRIP_VECS; v++)
                recalled[v] = vec_madd(vec_load(state + i * STRIP + v * LANES), vec_splat(k[i]), recalled[v]);

        float values[STRIP] = {0};
        memcpy(values, step->v + dim, n_bytes);
        unrolled_for (int v = 0; v < STRIP_VECS; v++)
            correction[v] = (vec_load(values + v * LANES) - recalled[v] * decay) * step->beta;

        for (int32_t i = 0; i < key_size; i++) {
            unrolled_for (int v = 0; v < STRIP_VECS; v++) {
                float *cell = state + i * STRIP + v * LANES;
                vec updated = vec_madd(vec_splat(k[i]), correction[v], vec_load(cell) * decay);
                vec_store(cell, updated);
                out[v] = vec_madd(updated, vec_splat(q[i]), out[v]);
            }
        }
        unrolled_for (int v = 0; v < STRIP_VECS; v++)
            vec_store(values + v * LANES, out[v]);
        memcpy(step->out + dim, values, n_bytes);
    }
}
