/* For a checkpoint_decl's `complete`: reading and extending a config.json. Setters are false if memory ran
 * out. */
#ifndef INFER_MODELS_CONFIG_H
#define INFER_MODELS_CONFIG_H

#include <jansson.h>
#include <stdbool.h>
#include <string.h>

/* 0 unless the key holds a number. */
static inline double config_number(const json_t *config, const char *key) {
    return json_number_value(json_object_get(config, key));
}

static inline bool config_flag(const json_t *config, const char *key) {
    return json_is_true(json_object_get(config, key));
}

static inline bool is_config_word(const json_t *value, const char *word) {
    return json_is_string(value) && strcmp(json_string_value(value), word) == 0;
}

static inline bool set_config_number(json_t *config, const char *key, double number) {
    return json_object_set_new(config, key, json_real(number)) == 0;
}

#endif
