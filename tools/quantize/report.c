#include "quantize/report.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/error.h"
#include "common/progress.h"

enum {
    MAX_TYPES = 256 /* more than there are, with every capacity of the sparse ones */
};

/* To fewer than 16 bits. */
static bool is_quantized(const type_info *type) {
    return type != &infer_convert_dropped && type->block_bytes < 2 * type->block_size;
}

/* A checkpoint has warnings of its own. */
void infer_report_requantizing(const conversion *c) {
    bool is_requantized = false;
    for (size_t i = 0; i < c->source->n_tensors; i++) {
        const gguf_tensor *stored = &c->source->tensors[i];
        is_requantized |= c->source->file && is_quantized(stored->type) && is_quantized(c->types[i]) &&
                          stored->type != c->types[i] && !infer_convert_keeps_values(c, i, c->types[i]);
    }
    if (is_requantized)
        infer_convert_warn(c->options,
                           "the input is already quantized; starting from F16 or BF16 gives a better model");
}

/* Of a column of types. Those with a capacity have longer names. */
static int widen(int width, const type_info *type) {
    return type_is_sparse(type) && (int)strlen(type->name) > width ? (int)strlen(type->name) : width;
}

static void list_tensor(const gguf_tensor *tensor, const type_info *type, int width) {
    infer_error name; /* made printable, since it comes from the file */
    infer_error_set(&name, INFER_OK, "%s", tensor->name);
    char shape[GGUF_MAX_DIMS * 24] = "";
    for (int i = 0, at = 0; i < tensor->n_dims; i++)
        at += sprintf(shape + at, "%s%" PRId64, i > 0 ? " x " : "", tensor->shape[i]);
    printf("%-36s %-22s %-*s -> %-*s %10s\n", name.message, shape, width, tensor->type->name, width,
           type->name, infer_size_text(tensor_bytes_as(tensor, type)).text);
}

void infer_report_tensors(const conversion *c) {
    int width = 7;
    for (size_t i = 0; i < c->source->n_tensors; i++)
        width = widen(widen(width, c->source->tensors[i].type), c->types[i]);
    for (size_t i = 0; i < c->source->n_tensors; i++)
        list_tensor(&c->source->tensors[i], c->types[i], width);
}

typedef struct tally {
    const type_info *type;
    size_t n_tensors;
    uint64_t n_bytes;
} tally;

/* Types are listed in the order of their first use. */
static void count_tensor(tally by_type[MAX_TYPES], const type_info *type, uint64_t n_bytes) {
    tally *t = by_type;
    while (t->type && t->type != type)
        t++;
    *t = (tally){type, t->n_tensors + 1, t->n_bytes + n_bytes};
}

void infer_report_sizes(const conversion *c, const encoded_tensor *finished, const char *out) {
    tally by_type[MAX_TYPES] = {0};
    uint64_t n_bytes_in = 0, n_bytes_out = 0;
    for (size_t i = 0; i < c->source->n_tensors; i++) {
        const gguf_tensor *tensor = &c->source->tensors[i];
        const bool is_finished = finished && finished[i].type;
        const type_info *type = is_finished ? finished[i].type : c->types[i];
        n_bytes_in += tensor_bytes_as(tensor, tensor->type);
        if (!is_dropped(c, i))
            count_tensor(by_type, type, tensor_bytes_as(tensor, type));
        if (is_finished ? finished[i].column_map != NULL : infer_convert_has_map(c, i, type))
            count_tensor(by_type, infer_type_info(TYPE_F32), column_map_bytes(tensor));
    }
    int width = 6;
    for (const tally *t = by_type; t->type; t++)
        width = widen(width, t->type);
    for (const tally *t = by_type; t->type; t++) {
        fprintf(stderr, "%-*s %5zu tensor%s %10s\n", width, t->type->name, t->n_tensors,
                t->n_tensors == 1 ? " " : "s", infer_size_text(t->n_bytes).text);
        n_bytes_out += t->n_bytes;
    }
    fprintf(stderr, "%s: %s -> %s of weights, %.2f bits each; %s%s\n",
            infer_convert_type_named(c->options->type), infer_size_text(n_bytes_in).text,
            infer_size_text(n_bytes_out).text,
            8.0 * (double)n_bytes_out / (double)infer_convert_count_weights(c),
            out ? "wrote " : "nothing written", out ? out : "");
}

void infer_report_dropped(const sublayer_list *list) {
    const char *separator = "dropped ";
    for (const sublayer *s = list->items; s < list->items + list->n_items; s++)
        if (s->is_dropped) {
            fprintf(stderr, "%s%s.%d", separator, sublayer_name(s->kind), s->layer);
            separator = ",";
        }
    if (*separator == ',')
        fputs("; llama.cpp cannot run this file\n", stderr);
}

void infer_report_scores(const scores *found, const char *text_name, const char *remark) {
    fprintf(stderr, "KL divergence %.6g +/- %.3g, top-1 agreement %.2f%%, perplexity %.6g\n",
            found->divergence.mean, series_stderr(&found->divergence), 100 * found->agreement.mean,
            exp(found->loss.mean));
    fprintf(stderr, "scored against the input on %" PRId64 " tokens of %s%s\n", found->divergence.count,
            text_name, remark);
}
