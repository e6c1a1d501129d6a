#include "quantize/drop.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "models/models.h"

/* ---- By name ---- */

typedef struct sublayer_range {
    sublayer_kind kind;
    long first, last;
} sublayer_range;

/* Each of these moves `text` past what it takes. */
static bool take_word(const char **text, const char *word) {
    const bool is_there = str_starts_with(str_from(*text), str_from(word));
    *text += is_there ? strlen(word) : 0;
    return is_there;
}

static bool take_layer(long *out, const char **text) {
    if (!isdigit((unsigned char)**text))
        return false;
    char *end;
    *out = strtol(*text, &end, 10);
    *text = end;
    return true;
}

static bool take_range(sublayer_range *out, const char **text) {
    out->kind = 0;
    while (out->kind < N_SUBLAYERS && !take_word(text, sublayer_name(out->kind)))
        out->kind++;
    if (out->kind == N_SUBLAYERS || !take_word(text, ".") || !take_layer(&out->first, text))
        return false;
    out->last = out->first;
    return !take_word(text, "-") || (take_layer(&out->last, text) && out->last >= out->first);
}

static infer_status mark_range(sublayer_list *list, sublayer_range range, infer_error *error) {
    if (range.last >= list->n_layers)
        return FAIL(error, INFER_ERROR_ARGUMENT, "--drop: the model's layers are 0 to %d",
                    list->n_layers - 1);
    for (sublayer *s = list->items; s < list->items + list->n_items; s++) {
        if (s->kind != range.kind || s->layer < range.first || s->layer > range.last)
            continue;
        if (s->lends_cache)
            return FAIL(error, INFER_ERROR_ARGUMENT,
                        "--drop: attn.%d must stay, as later layers read its cache", s->layer);
        s->is_dropped = true;
    }
    return INFER_OK;
}

infer_status infer_drop_named(sublayer_list *list, const char *names, infer_error *error) {
    const char *rest = names;
    do {
        sublayer_range range;
        if (!take_range(&range, &rest) || (*rest && *rest != ','))
            return FAIL(error, INFER_ERROR_ARGUMENT,
                        "--drop expects a list such as attn.3,ffn.7-9, not \"%.200s\"", names);
        if (list)
            TRY(mark_range(list, range, error));
    } while (take_word(&rest, ","));
    if (list && infer_drop_count_attention(list) == 0)
        return FAIL(error, INFER_ERROR_ARGUMENT, "--drop: at least one attention sublayer must stay");
    return INFER_OK;
}

int32_t infer_drop_count_attention(const sublayer_list *list) {
    int32_t count = 0;
    for (const sublayer *s = list->items; s < list->items + list->n_items; s++)
        count += s->kind == SUBLAYER_ATTENTION && !s->is_dropped;
    return count;
}

/* ---- The file ---- */

/* What the source has dropped already is not in the list, and stays dropped. */
static void set_key(conversion *c, const sublayer_list *list, sublayer_kind kind) {
    uint8_t is_gone[MAX_LAYERS];
    memset(is_gone, true, sizeof is_gone);
    for (const sublayer *s = list->items; s < list->items + list->n_items; s++)
        if (s->kind == kind)
            is_gone[s->layer] = s->is_dropped;
    const char *key = kind == SUBLAYER_ATTENTION ? DROPPED_ATTENTION_KEY : DROPPED_MLP_KEY;
    infer_gguf_set_array(c->new_keys, key, GGUF_BOOL, is_gone, (size_t)list->n_layers);
}

static bool belongs_to(const conversion *c, size_t tensor, const sublayer *s) {
    sublayer_place place;
    return infer_models_find_sublayer(&place, infer_convert_architecture(c),
                                      c->source->tensors[tensor].name) &&
           place.layer == s->layer && place.kind == s->kind;
}

void infer_drop_apply(conversion *c, const sublayer_list *list) {
    for (const sublayer *s = list->items; s < list->items + list->n_items; s++) {
        if (!s->is_dropped)
            continue;
        for (size_t i = 0; i < c->source->n_tensors; i++)
            if (belongs_to(c, i, s)) {
                c->types[i] = &infer_convert_dropped;
                c->is_free[i] = false;
            }
        set_key(c, list, s->kind);
        c->changes_model = true;
    }
}
