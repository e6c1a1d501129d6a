/* The adapters that the server has loaded, and those that one request runs under. */
#ifndef INFER_SERVE_ADAPTERS_H
#define INFER_SERVE_ADAPTERS_H

#include "fields.h"
#include "writer.h"

/* It borrows all but the names. */
typedef struct adapter_list {
    const infer_scaled_adapter *items;
    const char *const *paths;
    size_t count;
    bool is_opt_in; /* not even a lone adapter applies unasked */
    char **names;
} adapter_list;

/* Each is named after its file or folder, or by its whole path if that name is taken. */
infer_status adapters_name(adapter_list *list, const char *base_model_name, infer_error *error);
void adapters_release(adapter_list *list);

/* As llama.cpp's /lora-adapters has them. */
void put_adapters(writer *w, const adapter_list *list);

typedef struct adapter_choice {
    const char *model_name; /* for the reply */
    infer_scaled_adapter items[INFER_MAX_ADAPTERS];
    size_t count;
} adapter_choice;

/* By the fields `model` and `lora`. Sets `*is_unknown` if it fails because no model has that name. */
infer_status adapters_choose(adapter_choice *out, bool *is_unknown, const adapter_list *list,
                             const char *base_model_name, const json_t *request, infer_error *error);

#endif
