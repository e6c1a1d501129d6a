/* A list of PEFT's patterns for modules. Each is a regular expression that is to match the end of a module's
 * name, from a dot on. A search takes bounded work, however long the list is. */
#ifndef INFER_TOOLS_IMPORT_MODULE_PATTERNS_H
#define INFER_TOOLS_IMPORT_MODULE_PATTERNS_H

#include "base/str.h"
#include "infer.h"

enum {
    MAX_MODULE_PATTERNS = 4096,
    NO_PATTERN = MAX_MODULE_PATTERNS
};

typedef struct module_patterns module_patterns;

/* NULL if memory ran out. */
module_patterns *infer_module_patterns_create(void);
void infer_module_patterns_free(module_patterns *patterns); /* accepts NULL */

/* At most MAX_MODULE_PATTERNS times. They are numbered from 0. */
infer_status infer_module_patterns_add(module_patterns *patterns, const char *pattern, infer_error *error);

/* The number of the first that matches, or NO_PATTERN. */
infer_status infer_module_patterns_find(int32_t *out, const module_patterns *patterns, str module,
                                        infer_error *error);

#endif
