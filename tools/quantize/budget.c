#include "quantize/budget.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "common/progress.h"

/* TQ2_0 is left out as it ruins all but ternary models, and W4A4 as it trades quality for speed. */
static const tensor_type candidates[] = {TYPE_Q2_K, TYPE_Q3_K,   TYPE_IQ4_XS, TYPE_MXFP4, TYPE_Q4_K,
                                         TYPE_Q4_0, TYPE_IQ4_NL, TYPE_Q4_1,   TYPE_Q5_K,  TYPE_Q5_0,
                                         TYPE_Q5_1, TYPE_Q6_K,   TYPE_Q8_0,   TYPE_F16,   TYPE_W4A8,
                                         TYPE_NF4,  TYPE_HIGGS2, TYPE_HIGGS3, TYPE_HIGGS4};
_Static_assert(COUNT(candidates) <= MAX_OPTIONS, "an item cannot hold them all");

bool infer_budget_parse_size(uint64_t *out, const char *text) {
    static const char prefixes[] = "KMGT";
    char *unit;
    double size = strtod(text, &unit);
    if (unit != text + strspn(text, "0123456789."))
        return false;
    unit += *unit == ' ';
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    if (prefix) {
        const bool is_binary = tolower((unsigned char)unit[1]) == 'i';
        size *= pow(is_binary ? 1024 : 1000, (double)(prefix - prefixes + 1));
        unit += 1 + is_binary;
    }
    if ((*unit && strcasecmp(unit, "B") != 0) || size < 1 || size > 0x1p60)
        return false;
    *out = (uint64_t)llround(size);
    return true;
}

type_list infer_budget_candidates(const budget *b, const conversion *c, size_t tensor) {
    if (!c->is_free[tensor])
        return (type_list){{c->types[tensor]}, 1};
    type_list list = {0};
    for (size_t i = 0; i < COUNT(candidates); i++) {
        const type_info *type = infer_type_info(candidates[i]);
        if (c->source->tensors[tensor].shape[0] % type->block_size == 0 &&
            (b->allows_own_types || !type_is_own(type)))
            list.types[list.n_types++] = type;
    }
    return list;
}

/* To the tenth of a unit that messages show, so that the user can give it back. */
static uint64_t rounded_up(uint64_t n_bytes) {
    uint64_t unit = 100;
    while (n_bytes >= 10000 * unit)
        unit *= 1000;
    return (n_bytes + unit - 1) / unit * unit;
}

infer_status infer_budget_list_items(knapsack_item **items, uint64_t *capacity, const budget *b,
                                     const conversion *c, infer_error *error) {
    if (!(*items = infer_alloc(NULL, c->source->n_tensors, sizeof **items)))
        return FAIL_MEMORY(error, "the list of types");
    for (size_t i = 0; i < c->source->n_tensors; i++) {
        const type_list list = infer_budget_candidates(b, c, i);
        (*items)[i].n_options = list.n_types;
        for (int32_t option = 0; option < list.n_types; option++)
            (*items)[i].bytes[option] = infer_convert_tensor_bytes(c, i, list.types[option]);
    }
    uint64_t header_bytes;
    TRY(infer_convert_header_bytes(&header_bytes, c, error));
    const double n_weights = (double)infer_convert_count_weights(c);
    const uint64_t least = infer_knapsack_least_bytes(*items, c->source->n_tensors);
    if (b->file_bytes == 0)
        *capacity = (uint64_t)(b->bits_per_weight * n_weights / 8);
    else
        *capacity = b->file_bytes > header_bytes ? b->file_bytes - header_bytes : 0;
    if (least > *capacity)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "%s: no mix is that small; the smallest takes %s, or %.2f bits per weight%s", c->in,
                    infer_size_text(rounded_up(header_bytes + least)).text,
                    floor(800 * (double)least / n_weights + 1) / 100,
                    b->allows_own_types ? "" : ", without --own-types");
    return INFER_OK;
}

infer_status infer_budget_check(const budget *b, const conversion *c, infer_error *error) {
    knapsack_item *items;
    uint64_t capacity;
    const infer_status status = infer_budget_list_items(&items, &capacity, b, c, error);
    infer_release(NULL, items);
    return status;
}
