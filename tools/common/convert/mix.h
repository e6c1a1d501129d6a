/* Which type each tensor gets when a model is written as a named type such as Q4_K_M. */
#ifndef INFER_TOOLS_MIX_H
#define INFER_TOOLS_MIX_H

#include "common/convert/convert.h"

#define AUTOMATIC_MIX "auto"

/* Accepts NULL. */
bool infer_mix_is_automatic(const char *name);

/* The tensor type of a mix's ordinary matrices. The name is a known one. */
const type_info *infer_mix_base_type(const char *name);

/* Fills in the conversion's `types` and `is_free`. */
infer_status infer_mix_choose(conversion *c, infer_error *error);

/* The value of general.file_type. For AUTOMATIC_MIX it is that of the mix whose own type holds the most
 * weights. */
uint32_t infer_mix_file_type(const conversion *c);

#endif
